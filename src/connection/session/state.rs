//! A session's parts, its handshake, and its failure.

use super::{
    super::{counters::ConnectionCounters, path::Path, resources::Env, settings::Settings},
    burst::Burst,
};
use crate::{
    Error, ErrorKind, Result,
    fabric::CmAddresses,
    poller::{Linger, WaitList, WaitQueue},
    proto::connection::{Hello, Level, Receiver, Sender},
};
use std::{sync::Arc, time::Instant};

/// Who looks after a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::connection) enum Phase {
    /// `connect`, until the peer's hello comes.
    Dialling,
    Accepting {
        listener: u32,
        deadline: Instant,
    },
    /// Its listener, until `accept` takes it.
    Waiting,
    /// One or both of its halves, or a `connect` that is about to return them.
    Held,
    /// Nobody: it delivers what is left.
    Lingering,
    /// Nobody: it waits for the device to let go of its buffers.
    Closing,
}

/// How far a session's end has come.
#[derive(Default)]
pub(super) struct Ending {
    /// The requests of the main queue pair up to the probe behind the FIN.
    pub fin_posted: Option<u64>,
    /// Requests of the two queue pairs that the peer has read, whatever became of their acks.
    pub read_by_peer: [u64; 2],
    pub handles_lost: u8,
    pub linger: Option<Linger>,
    /// Frames by which the peer showed that it reads.
    pub signs_of_reading: u64,
}

#[derive(Default)]
pub(super) struct Stall {
    pub of_sending: bool,
    pub of_reading: bool,
    pub has_timer: bool,
    /// Counts of sending and of reading, as they were when the timer was set.
    pub movement: [u64; 2],
}

/// When the next tick is, and some counts at the last.
pub(super) struct Tick {
    pub next: Instant,
    /// The driver notices a lost peer by itself, so no heartbeat is needed. It is asked once.
    pub is_watched: Option<bool>,
    pub messages_read: u64,
    pub requests: u64,
    pub frames: u64,
}

pub(in crate::connection) struct Session {
    pub(super) index: u32,
    pub phase: Phase,
    pub path: Path,
    pub(super) sender: Sender,
    pub(super) receiver: Receiver,
    /// Why nothing more is sent or arrives.
    pub failure: Option<Error>,
    pub addresses: CmAddresses,
    pub(super) settings: Arc<Settings>,

    /// The main queue pair's requests up to the last data frame.
    pub(super) data_posted: u64,
    pub burst: Burst,
    pub(super) frames_since_poll: u8,
    /// Its share of the allowances for queued and for fetched bytes.
    charges: [usize; 2],
    /// It is on the list of sessions for the next turn, and on that of those that wait for memory.
    pub is_due: bool,
    pub is_starved: bool,

    pub(super) readers: WaitList,
    pub(super) room_waiters: WaitQueue,
    /// Those that wait for the handshake, a flush or a shutdown.
    pub(super) watchers: WaitList,
    pub(super) ending: Ending,
    pub(super) stall: Stall,
    pub(super) tick: Tick,
    pub(super) counters: ConnectionCounters,
}

impl Session {
    pub fn new(env: &mut Env<'_>, index: u32, settings: Arc<Settings>) -> Result<Self> {
        let path = Path::new(env, index, &settings)?;
        let Settings { main, bulk, .. } = &*settings;
        let (parts, bulk_parts) = (main.spec.send_segments, bulk.spec.send_segments);
        let depth = settings.depth.min(path.supply.capacity());
        let next = Instant::now() + settings.tick_interval;
        Ok(Self {
            index,
            phase: Phase::Dialling,
            path,
            sender: Sender::new(
                env.io.allocator.domain(),
                settings.device_message_size,
                parts,
                bulk_parts,
            ),
            receiver: Receiver::new(settings.max_message_size, depth, &mut env.shared.budget),
            failure: None,
            addresses: CmAddresses::default(),
            settings,
            data_posted: 0,
            burst: Burst::new(),
            frames_since_poll: 0,
            charges: [0; 2],
            is_due: false,
            is_starved: false,
            readers: WaitList::default(),
            room_waiters: WaitQueue::default(),
            watchers: WaitList::default(),
            ending: Ending::default(),
            stall: Stall::default(),
            tick: Tick { next, is_watched: None, messages_read: 0, requests: 0, frames: 0 },
            counters: ConnectionCounters::default(),
        })
    }

    /// This end's hello, with its first credits.
    pub fn hello(&mut self, env: &mut Env<'_>) -> Hello {
        self.refill(env, self.receiver.window.due());
        Hello {
            plain: self.settings.plain || self.path.plain.is_some(),
            lends: env.shared.ring.is_some(),
            credits: self.grant(env),
            max_message_size: self.receiver.max_message_size() as u32,
        }
    }

    pub fn on_hello(&mut self, peer: Hello, dialled: bool) {
        let plain = self.settings.plain || peer.plain;
        if plain {
            self.path.make_plain(dialled, self.settings.main.spec.send_segments);
        }
        self.sender.on_hello(peer, plain);
    }

    /// How `connect` has ended. Until it has, the future that is being polled waits.
    pub fn dialled(&mut self, env: &mut Env<'_>) -> Option<Result<()>> {
        env.io.waiters.register(&mut self.watchers);
        if self.phase == Phase::Held { Some(Ok(())) } else { self.failure.clone().map(Err) }
    }

    /// Has it run in the next turn.
    #[inline]
    pub fn run_soon(&mut self, env: &mut Env<'_>) {
        if !std::mem::replace(&mut self.is_due, true) {
            env.shared.due.push(self.index);
            env.io.run_soon(env.shared.owner);
        }
    }

    /// Has it run when memory has come back.
    #[cold]
    pub(super) fn starve(&mut self, env: &mut Env<'_>) {
        if !std::mem::replace(&mut self.is_starved, true) {
            env.shared.starved.push(self.index);
        }
        env.io.run_on_wakeup(env.shared.owner);
    }

    #[inline]
    pub(super) fn level(&self, env: &Env<'_>) -> Level {
        self.path.level(env, self.receiver.window.promised())
    }

    /// Posts the receives that are missing for `credits` more.
    #[inline]
    pub(super) fn refill(&mut self, env: &mut Env<'_>, credits: usize) {
        if let Some(count) = self.path.supply.shortfall(self.level(env), credits)
            && (env.shared.is_dry() || !self.path.post_receives(env, count))
        {
            self.on_failed_refill(env);
        }
    }

    /// From here on frames go straight back into the ring, so a few are enough.
    #[cold]
    fn on_failed_refill(&mut self, env: &mut Env<'_>) {
        env.shared.is_short = true;
        self.starve(env);
        while let posted = self.level(env).posted
            && self.path.supply.is_low(posted)
            && let Some(frame) = env.vital_frame()
        {
            self.path.repost(env, frame);
            if self.level(env).posted == posted {
                break;
            }
        }
    }

    /// Grants the credits that are due and have a receive.
    #[inline]
    pub(super) fn grant(&mut self, env: &mut Env<'_>) -> u16 {
        let due = self.receiver.window.due();
        if due == 0 || !self.receiver.is_open() {
            return 0;
        }
        let level = self.level(env);
        let mut credits = self.path.supply.can_promise(level, due);
        if credits == 0 && level.posted > 0 && self.receiver.window.promised() == 0 {
            // Without one it could wait for ever. The transport retries a frame that finds no receive.
            credits = 1;
        }
        self.receiver.window.grant(credits, &mut env.shared.budget);
        credits as u16
    }

    /// Brings its share of the allowances up to date.
    #[inline]
    pub(super) fn update_charges(&mut self, env: &mut Env<'_>) {
        // What a stalled session holds leaves the pool when that is short, and must not limit others.
        let queued = if self.stall.of_sending { 0 } else { self.sender.queued_bytes() };
        let fetched = if self.stall.of_reading { 0 } else { self.receiver.fetches.bytes() };
        env.shared.queued.update(&mut self.charges[0], queued);
        env.shared.fetched.update(&mut self.charges[1], fetched);
    }

    /// Ends it in both directions. What has arrived can still be read.
    #[cold]
    pub(super) fn fail(&mut self, env: &mut Env<'_>, cause: Error) {
        if self.failure.is_some() {
            return;
        }
        let peer = self.addresses.peer;
        match cause.kind() {
            ErrorKind::Protocol => crate::log::warn!(?peer, %cause, "a connection failed"),
            _ if self.receiver.is_open() => crate::log::info!(?peer, %cause, "a connection failed"),
            _ => crate::log::debug!(?peer, "a connection ended"),
        }
        self.path.queue_pairs_mut().for_each(|pair| pair.fail(env.io, cause.clone()));
        self.sender.discard(cause.clone());
        self.receiver.on_failure(&mut env.shared.budget);
        self.failure = Some(cause);
        self.update_charges(env);
        env.io.waiters.notify(&mut self.readers);
        env.io.waiters.notify(&mut self.watchers);
        env.io.waiters.notify_up_to(&mut self.room_waiters, u64::MAX);
    }

    /// # Safety
    /// The driver has been destroyed.
    pub unsafe fn abort(&mut self, cause: &Error) {
        // SAFETY: the caller's promise.
        self.path.queue_pairs_mut().for_each(|pair| unsafe { pair.abort(cause) });
        self.failure = Some(cause.clone());
        self.sender.discard(cause.clone());
        self.receiver.abort();
    }

    pub fn max_send_size(&self) -> usize {
        self.sender.max_message_size()
    }

    pub fn counters(&self) -> ConnectionCounters {
        ConnectionCounters {
            requests: self.path.queue_pairs().map(|pair| pair.sends.queued()).sum(),
            doorbells: self.path.queue_pairs().map(|pair| pair.sends.doorbells()).sum(),
            credit_waits: self.sender.credit_waits,
            pool_bytes: self.sender.queued_bytes() + self.receiver.held_bytes(),
            ..self.counters
        }
    }
}
