//! The small values of the interface: peers, filters and messages.

use crate::{
    buffers::Buffer,
    proto::endpoint::{matching::Pattern, transport::PeerIndex},
    queue::stands_for_buffers,
};

/// Another endpoint, as one [`Endpoint`](super::Endpoint) knows it: from
/// [`peer`](super::Endpoint::peer), a [`Received`] or an [event](super::PeerEvent).
///
/// It stays the same when the peer restarts. It becomes invalid only if the peer is gone and a full
/// table needs its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer {
    pub(super) index: PeerIndex,
    pub(super) generation: u32,
}

/// Something that has happened to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PeerEvent {
    /// It is heard for the first time, or for the first time since any other event of it.
    Seen(Peer),
    /// It has closed or dropped its endpoint, or forgotten this one.
    SaidGoodbye(Peer),
    /// It did not answer in time, took this end for lost, or broke the protocol.
    Lost(Peer),
    /// A new endpoint has its identity. What was under way to the old one is lost.
    Restarted(Peer),
    /// The stream fell over 4,096 events behind, and so many were dropped.
    Missed(u64),
}

/// The messages that a receive takes. A `u64` stands for [`Filter::tag`].
///
/// ```
/// use verbline::endpoint::Filter;
/// let any_request = Filter::tag(0x100).mask(0xff00);
/// assert_ne!(any_request, Filter::from(0x100));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Filter {
    pub(super) source: Option<Peer>,
    tag: u64,
    mask: u64,
}

impl Filter {
    /// Every message.
    pub const fn any() -> Self {
        Self { source: None, tag: 0, mask: 0 }
    }

    /// Messages with this tag, from any peer.
    pub const fn tag(tag: u64) -> Self {
        Self { source: None, tag, mask: u64::MAX }
    }

    /// Compares only these bits of the tag. Such a receive searches the waiting messages one by one.
    pub const fn mask(self, mask: u64) -> Self {
        Self { mask, ..self }
    }

    /// Takes only messages from `peer`, and fails if it goes away.
    pub const fn source(self, peer: Peer) -> Self {
        Self { source: Some(peer), ..self }
    }

    #[inline]
    pub(super) fn pattern(&self) -> Pattern {
        Pattern { source: self.source.map(|peer| peer.index.0), tag: self.tag, mask: self.mask }
    }
}

impl From<u64> for Filter {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

/// A message that has arrived. It derefs to its buffers, and can be sent on as it is.
///
/// It may be a slice of a buffer that brought its neighbours too, which returns to the pool with its
/// last slice. When the pool is short it lies in ordinary memory instead, so any number may be kept.
#[derive(Debug)]
pub struct Received<B = Buffer> {
    pub(super) buffers: B,
    pub(super) source: Peer,
    pub(super) tag: u64,
    pub(super) sent_len: u32,
    pub(super) truncated: bool,
}

impl<B> Received<B> {
    /// Who sent it.
    #[inline]
    pub fn source(&self) -> Peer {
        self.source
    }

    /// The tag that it was sent under.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// Its length as it was sent, which is above that of its buffers if it is truncated.
    #[inline]
    pub fn sent_len(&self) -> usize {
        self.sent_len as usize
    }

    /// Whether its end did not fit into the buffers of [`recv_into`](super::Endpoint::recv_into).
    #[inline]
    pub fn is_truncated(&self) -> bool {
        self.truncated
    }

    /// Takes the buffers.
    #[inline]
    pub fn into_buffers(self) -> B {
        self.buffers
    }
}

stands_for_buffers!(Received<B>, buffers);
