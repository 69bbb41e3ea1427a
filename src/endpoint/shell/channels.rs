//! A bounded pool of RC queue pairs for large messages.
//!
//! An endpoint has one pool for sending and one for receiving. A sender takes a queue pair only for
//! a receiver that has its own ready, so no two full pools can wait for each other.

use super::super::protocol::{PeerIndex, Time};
use crate::{
    Error, ErrorKind, Result,
    address::{Psn, QueuePairAddress},
    poller::{Engine, Owner, QueueKey, QueueSettings},
};

/// If no queue pair comes free for this long, those who wait go in pieces instead, so that dead
/// peers delay nobody for their whole time-out.
const PATIENCE: Time = 1_000_000_000;

pub struct Channel<J> {
    pub queue: QueueKey,
    /// Whom it serves, or served last.
    pub peer: Option<PeerIndex>,
    /// The queue pair that it is connected to.
    pub remote: Option<QueuePairAddress>,
    /// It must be reset before it serves anybody else.
    pub used: bool,
    pub job: Option<J>,
    taken_at: Time,
}

impl<J> Channel<J> {
    /// Makes it as new. `None` while the device has not let go of it.
    pub fn renew(&mut self, engine: &mut Engine) -> Option<Result<()>> {
        if self.used {
            self.abort(engine);
            engine.stopped(self.queue)?;
            if let Err(error) = engine.reset(self.queue) {
                return Some(Err(error));
            }
        }
        self.used = true;
        Some(Ok(()))
    }

    pub fn abort(&mut self, engine: &mut Engine) {
        (self.remote, self.used) = (None, true);
        engine.fail(self.queue, Error::new(ErrorKind::Closed, "the transfer was given up"));
    }

    pub fn is_warm(&self, engine: &Engine) -> bool {
        self.remote.is_some() && engine.failure(self.queue).is_none()
    }
}

/// What a transfer is told that asks for a channel.
pub enum Turn<'a, J> {
    Take(&'a mut Channel<J>),
    Wait,
    /// It is to go in pieces.
    Never,
}

pub struct Channels<J> {
    pub all: Vec<Channel<J>>,
    limit: usize,
    /// `None` on a device that cannot connect RC queue pairs by address.
    settings: Option<QueueSettings>,
    owner: Owner,
    /// Since when transfers have waited with none getting a turn.
    stuck_since: Option<Time>,
    max_len: usize,
}

impl<J> Channels<J> {
    pub fn new(
        limit: usize,
        settings: Option<QueueSettings>,
        owner: Owner,
        engine: &Engine,
    ) -> Self {
        let max_len = engine.allocator().fabric().info().capabilities.max_message_size;
        Self { all: Vec::new(), limit, settings, owner, stuck_since: None, max_len }
    }

    /// Whether one request can move so many bytes in so many parts.
    pub fn can_carry(&self, len: usize, parts: usize) -> bool {
        let segments = |settings: &QueueSettings| settings.spec.send_segments;
        len <= self.max_len && self.settings.as_ref().is_some_and(|found| parts <= segments(found))
    }

    /// A peer gets the channel that it had last, and no second one. Otherwise a new one is made,
    /// or the one that has rested longest is taken over.
    pub fn ask(&mut self, peer: PeerIndex, now: Time, engine: &mut Engine) -> Turn<'_, J> {
        let own = self.all.iter().position(|channel| channel.peer == Some(peer));
        let found = own.or_else(|| self.grow(engine)).or_else(|| {
            let idle = (0..self.all.len()).filter(|&place| self.all[place].job.is_none());
            idle.min_by_key(|&place| self.all[place].taken_at)
        });
        let Some(place) = found.filter(|&place| self.all[place].job.is_none()) else {
            let stuck = now >= *self.stuck_since.get_or_insert(now) + PATIENCE;
            return if stuck || self.all.is_empty() { Turn::Never } else { Turn::Wait };
        };
        self.stuck_since = None;
        let channel = &mut self.all[place];
        if channel.peer.replace(peer) != Some(peer) {
            channel.remote = None;
        }
        channel.taken_at = now;
        Turn::Take(channel)
    }

    fn grow(&mut self, engine: &mut Engine) -> Option<usize> {
        let mut settings = self.settings.clone().filter(|_| self.all.len() < self.limit)?;
        let made = crate::random::bytes().and_then(|random| {
            settings.spec.psn = Psn::new(u32::from_ne_bytes(random));
            engine.create_queue(settings)
        });
        let queue =
            made.inspect_err(|error| crate::log::warn!(%error, "no data queue pair")).ok()?;
        engine.set_owner(queue, self.owner);
        let (peer, remote, job) = Default::default();
        self.all.push(Channel { queue, peer, remote, used: false, job, taken_at: 0 });
        Some(self.all.len() - 1)
    }

    /// When those who still wait must ask again.
    pub fn deadline(&mut self, anybody_waits: bool) -> Option<Time> {
        self.stuck_since = self.stuck_since.filter(|_| anybody_waits);
        Some(self.stuck_since? + PATIENCE)
    }

    pub fn of_peer(&mut self, peer: PeerIndex) -> Option<&mut Channel<J>> {
        self.all.iter_mut().find(|channel| channel.peer == Some(peer))
    }

    pub fn close(&mut self, engine: &mut Engine) {
        self.all.drain(..).for_each(|channel| engine.close_queue(channel.queue));
    }
}
