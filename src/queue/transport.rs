use super::grh::source_of;
use crate::{
    address::QueuePairAddress,
    fabric::{Service, TransportKind},
    qp::Envelope,
};
use std::fmt::Debug;

/// Reliable connected: one peer; every message arrives once and in order. It has all operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rc {}

/// Unreliable connected: one peer; messages may be lost. It has sends and WRITE.
///
/// ```compile_fail,E0599
/// # use verbline::{memory::*, queue::*};
/// fn read(pair: QueuePair<Uc>, buffer: Buffer, remote: RemoteWindow) {
///     let _ = pair.read(buffer, remote);
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Uc {}

/// Unreliable datagram: any number of peers; messages fit the MTU and may be lost.
///
/// ```compile_fail,E0277
/// # use verbline::{memory::*, queue::*};
/// fn write(pair: QueuePair<Ud>, buffer: Buffer, remote: RemoteWindow) {
///     let _ = pair.post(Write::new(buffer, remote));
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ud {}

/// [`Rc`], [`Uc`] or [`Ud`]. It is sealed.
pub trait Transport: sealed::Kind + Debug + Send + Sync + Unpin + 'static {
    /// What a message tells of its sender: an address on [`Ud`], else nothing.
    type Source: Copy + Debug + Send + Sync + Unpin + sealed::Source;
}

/// A transport with one peer: [`Rc`] or [`Uc`].
pub trait Connected: Transport<Source = ()> {}

/// A transport that the connection manager serves by IP address: [`Rc`] or [`Ud`].
pub trait Managed: Transport {}

pub(super) mod sealed {
    use super::*;

    pub(crate) trait Kind {
        const KIND: TransportKind;
    }

    pub(crate) trait Source {
        fn of(grh: &[u8], envelope: &Envelope, local: &QueuePairAddress) -> Self;
    }

    impl Source for () {
        #[inline]
        fn of(_: &[u8], _: &Envelope, _: &QueuePairAddress) {}
    }

    impl Source for QueuePairAddress {
        #[inline]
        fn of(grh: &[u8], envelope: &Envelope, local: &QueuePairAddress) -> Self {
            source_of(grh, envelope, local)
        }
    }
}

pub(super) const fn is_datagram<T: Transport>() -> bool {
    matches!(T::KIND, TransportKind::UnreliableDatagram)
}

pub(super) const fn service<T: Managed>() -> Service {
    if is_datagram::<T>() { Service::Datagram } else { Service::Connected }
}

macro_rules! transport {
    ($name:ident, $kind:ident, $source:ty $(, $marker:ident)*) => {
        impl sealed::Kind for $name {
            const KIND: TransportKind = TransportKind::$kind;
        }

        impl Transport for $name {
            type Source = $source;
        }

        $(impl $marker for $name {})*
    };
}

transport!(Rc, ReliableConnected, (), Connected, Managed);
transport!(Uc, UnreliableConnected, (), Connected);
transport!(Ud, UnreliableDatagram, QueuePairAddress, Managed);
