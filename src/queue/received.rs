use super::{
    Transport,
    transport::{is_datagram, sealed::Source},
};
use crate::{
    address::QueuePairAddress,
    fabric::GRH_LEN,
    memory::Buffer,
    poller::{Arrival, Envelope},
};
use std::ops::{Deref, DerefMut};

/// A message: the buffers that the device wrote into, which it derefs to, and what came with them.
///
/// `S` is the sender's address on [`Ud`](super::Ud).
#[derive(Debug)]
pub struct Received<B = Buffer, S = ()> {
    buffers: B,
    envelope: Envelope,
    source: S,
}

impl<B, S> Received<B, S> {
    #[inline]
    pub(super) fn new(buffers: B, envelope: Envelope, source: S) -> Self {
        Self { buffers, envelope, source }
    }

    /// Takes the buffers. They hold the payload alone, with no GRH before it.
    #[inline]
    pub fn into_buffers(self) -> B {
        self.buffers
    }

    /// The immediate data, if the sender gave any.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.envelope.immediate()
    }

    /// If this stands for a WRITE with immediate: how many bytes that put into the window. The
    /// buffers are then empty.
    #[inline]
    pub fn written(&self) -> Option<usize> {
        self.envelope.written()
    }
}

impl<B> Received<B, QueuePairAddress> {
    /// The sender, to [reply](super::QueuePair::address_handle) to. A datagram does not tell its
    /// sender's Q_Key, so this has the receiver's.
    #[inline]
    pub fn source(&self) -> &QueuePairAddress {
        &self.source
    }
}

/// A message from a ring, as the user gets it.
#[inline]
pub(super) fn unwrap_arrival<T: Transport>(
    Arrival { mut buffer, envelope }: Arrival,
    local: &QueuePairAddress,
) -> Received<Buffer, T::Source> {
    let source = Source::of(&buffer, &envelope, local);
    if is_datagram::<T>() {
        buffer.skip(GRH_LEN);
    }
    Received::new(buffer, envelope, source)
}

impl<B, S> Deref for Received<B, S> {
    type Target = B;

    #[inline]
    fn deref(&self) -> &B {
        &self.buffers
    }
}

impl<B, S> DerefMut for Received<B, S> {
    #[inline]
    fn deref_mut(&mut self) -> &mut B {
        &mut self.buffers
    }
}
