//! A bounded set of RC queue pairs for large messages: one set for sending, and one for receiving.
//!
//! Nobody waits for another peer's channel, and one that was used lately is not taken over. A peer
//! without one is served in fragments, so many peers cause no churn of connections.

use crate::{
    Error, ErrorKind,
    buffers::Gather,
    poller::{Io, OwnerId, Target},
    proto::endpoint::transport::{PeerIndex, Time},
    qp::{QueuePair, QueueSettings, ReceiveId},
};
use slab::Slab;
use std::collections::VecDeque;

/// The most messages that are asked for at once on a channel.
pub const CHANNEL_DEPTH: usize = 16;
/// A channel is replaced no sooner than this after its last use, also if it has failed.
const MIN_IDLE: Time = 250_000_000;
/// Added to a channel's key to make its token.
pub const INCOMING: u32 = 1 << 16;
pub const OUTGOING: u32 = 1 << 17;

pub struct Channel {
    pub qp: QueuePair,
    /// `None` once it is retired, and only waits to be destroyed.
    pub peer: Option<PeerIndex>,
    pub id: u32,
    pub used_at: Time,
    /// At the receiver: the transfers whose receives it has. The first `requested` had their CTS.
    pub transfers: VecDeque<(usize, ReceiveId)>,
    pub requested: usize,
}

impl Channel {
    pub fn fail(&mut self, io: &mut Io) {
        self.qp.fail(io, Error::new(ErrorKind::Closed, "the channel was given up"));
    }

    pub fn retire(&mut self, io: &mut Io) {
        self.peer = None;
        self.fail(io);
    }

    pub fn is_sending(&self) -> bool {
        self.qp.sends.outstanding() > 0 && self.qp.failure().is_none()
    }

    pub fn is_idle(&self, now: Time) -> bool {
        self.transfers.is_empty() && !self.is_sending() && now >= self.used_at + MIN_IDLE
    }
}

pub struct Channels {
    pub all: Slab<Channel>,
    /// `None` if there are to be none, or the device cannot connect RC queue pairs by address.
    settings: Option<QueueSettings>,
    limit: usize,
    max_len: usize,
    first: Target,
}

impl Channels {
    pub fn new(
        io: &Io,
        settings: Option<QueueSettings>,
        limit: usize,
        owner: OwnerId,
        token: u32,
    ) -> Self {
        let max_len = io.allocator.fabric().info().capabilities.max_message_size;
        let settings = settings.filter(|_| limit > 0);
        Self { all: Slab::new(), settings, limit, max_len, first: Target { owner, token } }
    }

    /// Whether one request can move `len` bytes from these buffers, or into them.
    pub fn can_carry(&self, io: &Io, len: usize, buffers: &impl Gather) -> bool {
        let mut parts = 0;
        buffers.each_span(&mut |_| parts += 1);
        len <= self.max_len
            && buffers.is_of(io.allocator.domain())
            && self.settings.as_ref().is_some_and(|it| parts <= it.spec.send_segments)
    }

    pub fn key_of(&self, peer: PeerIndex) -> Option<usize> {
        self.all.iter().find(|(_, channel)| channel.peer == Some(peer)).map(|(key, _)| key)
    }

    pub fn of_peer(&mut self, peer: PeerIndex) -> Option<&mut Channel> {
        self.all.get_mut(self.key_of(peer)?)
    }

    pub fn retire_of(&mut self, io: &mut Io, peer: PeerIndex) {
        self.of_peer(peer).into_iter().for_each(|channel| channel.retire(io));
    }

    /// Makes one for a peer that has none, if need be in place of the one that is idle longest.
    pub fn open(&mut self, io: &mut Io, peer: PeerIndex, id: u32, now: Time) -> Option<usize> {
        // Retired ones count until the device has let go of them.
        let settings = self.settings.as_ref().filter(|_| self.all.len() < 2 * self.limit)?;
        if self.all.iter().filter(|(_, channel)| channel.peer.is_some()).count() >= self.limit {
            let channels = self.all.iter_mut().map(|(_, channel)| channel);
            let idle = channels.filter(|channel| channel.peer.is_some() && channel.is_idle(now));
            idle.min_by_key(|channel| channel.used_at)?.retire(io);
        }
        let target =
            Target { token: self.first.token + self.all.vacant_key() as u32, ..self.first };
        let qp = QueuePair::with_new_psn(io, settings.clone(), target);
        let qp = qp.inspect_err(|error| crate::log::warn!(%error, "no data queue pair")).ok()?;
        let (peer, transfers) = (Some(peer), VecDeque::new());
        Some(self.all.insert(Channel { qp, peer, id, used_at: now, transfers, requested: 0 }))
    }

    /// Destroys a channel if it is retired and has stopped.
    pub fn reap(&mut self, io: &mut Io, key: usize) {
        let Channel { qp, peer, transfers, .. } = &self.all[key];
        if peer.is_none() && transfers.is_empty() && qp.stopped().is_some() {
            self.all.remove(key).qp.destroy(io);
        }
    }
}
