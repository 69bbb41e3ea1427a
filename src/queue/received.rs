use super::{
    Transport,
    transport::{is_datagram, sealed::Source},
};
use crate::{
    address::QueuePairAddress,
    buffers::Buffer,
    fabric::GRH_LEN,
    qp::{Arrival, Envelope},
};

/// A message: the buffers that the device wrote into, which it derefs to, and what came with them.
///
/// `S` is the sender's address on [`Ud`](super::Ud). It can be sent on as it is, which sends its
/// payload alone.
#[derive(Debug)]
pub struct Received<B = Buffer, S = ()> {
    arrival: Arrival<B>,
    source: S,
}

impl<B, S> Received<B, S> {
    #[inline]
    pub(super) fn new(buffers: B, envelope: Envelope, source: S) -> Self {
        Self { arrival: Arrival { buffer: buffers, envelope }, source }
    }

    /// Takes the buffers. They hold the payload alone, with no GRH before it.
    #[inline]
    pub fn into_buffers(self) -> B {
        self.arrival.buffer
    }

    /// The immediate data, if the sender gave any.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.arrival.envelope.immediate()
    }

    /// If this stands for a WRITE with immediate: how many bytes that put into the window. The
    /// buffers are then empty.
    #[inline]
    pub fn written(&self) -> Option<usize> {
        self.arrival.envelope.written()
    }
}

impl<B> Received<B, QueuePairAddress> {
    /// The sender, to [reply](super::QueuePair::address_handle) to. A datagram does not tell its
    /// sender's Q_Key, so this has the receiver's. Some cards
    /// [do not tell](crate::info::Capabilities::datagram_sources) the sender's port either.
    #[inline]
    pub fn source(&self) -> &QueuePairAddress {
        &self.source
    }
}

/// A message from a ring, as the user gets it.
#[inline]
pub(crate) fn unwrap_arrival<T: Transport>(
    arrival: Arrival,
    local: &QueuePairAddress,
) -> Received<Buffer, T::Source> {
    if const { !is_datagram::<T>() } {
        let source = Source::of(&[], &Envelope::default(), local);
        return Received { arrival, source };
    }
    let Arrival { mut buffer, envelope } = arrival;
    let source = Source::of(&buffer, &envelope, local);
    buffer.skip(GRH_LEN);
    Received::new(buffer, envelope, source)
}

/// Lets a received message stand for its buffers `B`, which are in this field.
macro_rules! stands_for_buffers {
    ($name:ident<B $(, $other:ident)?>, $($field:ident).+) => {
        impl<B: crate::buffers::Gathered $(, $other: Copy + Send + 'static)?> crate::buffers::Gathered
            for $name<B $(, $other)?>
        {
            const SINGLE: bool = B::SINGLE;

            #[inline]
            fn each_span(&self, visit: &mut impl FnMut(&crate::buffers::Span)) {
                self.$($field).+.each_span(visit);
            }

            fn each_span_mut(&mut self, visit: &mut impl FnMut(&mut crate::buffers::Span)) {
                self.$($field).+.each_span_mut(visit);
            }

            #[inline]
            fn into_each(self, take: &mut impl FnMut(crate::buffers::SharedBuffer)) {
                self.$($field).+.into_each(take);
            }

            #[inline]
            fn only_span(&self) -> Option<&crate::buffers::Span> {
                self.$($field).+.only_span()
            }
        }

        impl<B: AsRef<[u8]> $(, $other)?> AsRef<[u8]> for $name<B $(, $other)?> {
            #[inline]
            fn as_ref(&self) -> &[u8] {
                self.$($field).+.as_ref()
            }
        }

        impl<B $(, $other)?> std::ops::Deref for $name<B $(, $other)?> {
            type Target = B;

            #[inline]
            fn deref(&self) -> &B {
                &self.$($field).+
            }
        }

        impl<B $(, $other)?> std::ops::DerefMut for $name<B $(, $other)?> {
            #[inline]
            fn deref_mut(&mut self) -> &mut B {
                &mut self.$($field).+
            }
        }
    };
}
pub(crate) use stands_for_buffers;

stands_for_buffers!(Received<B, S>, arrival.buffer);
