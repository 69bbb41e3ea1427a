//! The RC queue pairs for large messages: so many for sending, and as many for receiving.
//!
//! Nobody waits for another peer's channel, and one that was used lately is not taken over. A peer
//! without one is served in fragments, so many peers cause no churn of connections.

use super::super::address::MAX_RAILS;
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    In,
    Out,
}

pub struct Channel {
    pub qp: QueuePair,
    pub direction: Direction,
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
        if self.qp.stopped().is_some() {
            // It is destroyed at its next event, and one that has stopped has none to come.
            self.qp.set_deadline(io, io.now());
        }
        self.fail(io);
    }

    pub fn is_sending(&self) -> bool {
        self.qp.sends.outstanding() > 0 && self.qp.failure().is_none()
    }

    pub fn is_idle(&self, now: Time) -> bool {
        self.transfers.is_empty() && !self.is_sending() && now >= self.used_at + MIN_IDLE
    }
}

/// A channel's token is its key, counted on from those of the rails.
pub struct Channels {
    pub all: Slab<Channel>,
    /// `None` if there are to be none.
    settings: Option<QueueSettings>,
    limit: usize,
    owner: OwnerId,
    last_id: u32,
}

impl Channels {
    pub fn new(settings: Option<QueueSettings>, limit: usize, owner: OwnerId) -> Self {
        Self {
            all: Slab::new(),
            settings: settings.filter(|_| limit > 0),
            limit,
            owner,
            last_id: 0,
        }
    }

    /// Whether one request can move `len` bytes from these buffers, or into them.
    pub fn can_carry(&self, io: &Io, len: usize, buffers: &impl Gather) -> bool {
        let mut parts = 0;
        buffers.each_span(&mut |_| parts += 1);
        len <= io.allocator.fabric().info().capabilities.max_message_size
            && buffers.is_of(io.allocator.domain())
            && self.settings.as_ref().is_some_and(|it| parts <= it.spec.send_segments)
    }

    pub fn find(&mut self, peer: PeerIndex, direction: Direction) -> Option<(usize, &mut Channel)> {
        self.all.iter_mut().find(|(_, it)| it.peer == Some(peer) && it.direction == direction)
    }

    pub fn retire(&mut self, io: &mut Io, is_over: impl Fn(&Channel) -> bool) {
        self.all.iter_mut().filter(|(_, it)| is_over(it)).for_each(|(_, it)| it.retire(io));
    }

    pub fn next_id(&mut self) -> u32 {
        self.last_id = self.last_id.wrapping_add(1).max(1);
        self.last_id
    }

    /// Makes one for a peer that has none, if need be in place of the one that is idle longest.
    pub fn open(
        &mut self,
        io: &mut Io,
        (peer, direction): (PeerIndex, Direction),
        id: u32,
        now: Time,
    ) -> Option<(usize, &mut Channel)> {
        let alike = || self.all.iter().filter(|(_, channel)| channel.direction == direction);
        // Retired ones count until the device has let go of them.
        let settings = self.settings.clone().filter(|_| alike().count() < 2 * self.limit)?;
        let in_use = || alike().filter(|(_, channel)| channel.peer.is_some());
        if in_use().count() >= self.limit {
            let (key, _) =
                in_use().filter(|(_, it)| it.is_idle(now)).min_by_key(|(_, it)| it.used_at)?;
            self.all[key].retire(io);
        }
        let key = self.all.vacant_key();
        let target = Target { owner: self.owner, token: (MAX_RAILS + key) as u32 };
        let qp = QueuePair::with_new_psn(io, settings, target);
        let qp = qp.inspect_err(|error| crate::log::warn!(%error, "no data queue pair")).ok()?;
        let (peer, transfers) = (Some(peer), VecDeque::new());
        self.all.insert(Channel { qp, direction, peer, id, used_at: now, transfers, requested: 0 });
        Some((key, &mut self.all[key]))
    }

    /// Destroys a channel if it is retired and has stopped.
    pub fn reap(&mut self, io: &mut Io, key: usize) {
        let Channel { qp, peer, transfers, .. } = &self.all[key];
        if peer.is_none() && transfers.is_empty() && qp.stopped().is_some() {
            self.all.remove(key).qp.destroy(io);
        }
    }
}
