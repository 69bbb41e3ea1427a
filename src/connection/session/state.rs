//! A session's parts, its credits, and its failure.

use super::{
    super::{
        counters::ConnectionCounters,
        queue_path::QueuePath,
        resources::{Env, ON_STREAM},
        settings::Settings,
        stream::Stream,
        token::Token,
        transfer::Transfers,
    },
    burst::Burst,
    routes::Attempt,
    steering::Steering,
};
use crate::{
    Error, ErrorKind, Result,
    fabric::{CmAddresses, tcp::Socket},
    poller::{Linger, WaitList, WaitQueue},
    proto::connection::{Receiver, Secret, Sender},
    qp::QueuePair,
};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// Who looks after a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::connection) enum Phase {
    /// `connect`, or its listener, until it is on a path.
    Meeting,
    /// The same, until its halves are made.
    Waiting,
    /// Any of its halves, leases and transfers.
    Held,
    /// Nobody: it delivers what is left.
    Lingering,
    /// Nobody: it waits for the device to let go of its buffers.
    Closing,
}

/// What it sends its frames on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Carrier {
    None,
    Stream,
    Queue,
}

/// How far a session's end has come.
#[derive(Default)]
pub(super) struct Ending {
    /// The main queue pair's requests up to the probe behind the FIN, or the socket's bytes up to the FIN.
    pub fin_posted: Option<u64>,
    /// When the kernel is next asked whether it has delivered all, and the pause before that.
    pub next_check: Option<(Instant, Duration)>,
    pub linger: Option<Linger>,
    /// Frames by which the peer showed that it reads.
    pub signs_of_reading: u64,
}

#[derive(Default)]
pub(super) struct Stall {
    pub of_sending: bool,
    pub of_reading: bool,
    pub deadline: Option<Instant>,
    /// Counts of sending and of reading, as they were when that was set.
    pub movement: [u64; 2],
}

/// When the next tick is, and some counts at the last.
pub(super) struct Tick {
    pub next: Instant,
    pub messages_read: u64,
    pub requests: u64,
    pub succeeded: u64,
    /// The ticks in a row at which the card has owed a completion and brought none.
    pub unanswered: u32,
    pub frames: u64,
}

pub(in crate::connection) struct Session {
    pub(super) index: u32,
    pub phase: Phase,
    pub(super) sender: Sender,
    pub(super) receiver: Receiver,
    /// Why nothing more is sent or arrives.
    pub(super) failure: Option<Error>,
    pub(super) addresses: CmAddresses,
    pub(super) settings: Arc<Settings>,

    pub(super) carrier: Carrier,
    /// The path whose frames the receiver takes is `active`, or else the stream if it `reads_stream`.
    /// That goes on for a while after the path has ceased to be the carrier.
    pub(super) active: Option<QueuePath>,
    pub(super) reads_stream: bool,
    /// That path's place among the poller's receives.
    pub(super) place: usize,
    pub(super) stream: Option<Box<Stream>>,
    /// Paths that are joining, or stopping.
    pub(super) spares: Vec<QueuePath>,
    pub(super) steering: Box<Steering>,
    /// Made for the first lease or transfer of either end.
    pub(super) transfers: Option<Box<Transfers>>,
    /// Its two halves, and its leases and transfers.
    pub(super) handles: usize,
    /// A route or a deadline needs a look.
    pub(super) must_steer: bool,
    /// It is counted among the poller's urgent sockets.
    is_urgent: bool,

    pub burst: Burst,
    pub(super) frames_since_poll: u8,
    /// The messages sent when the reader last ended a run, and when a long copy was last taken.
    pub(super) sent_before_run: u64,
    pub(super) sent_with_long_copy: u64,
    /// Its share of the allowances for queued and for fetched bytes.
    charges: [usize; 2],
    /// It is on the list of sessions for the next turn, and on that of those that wait for memory.
    pub is_due: bool,
    pub is_starved: bool,
    pub(super) timer: Option<Instant>,

    pub(super) readers: WaitList,
    pub(super) room_waiters: WaitQueue,
    /// Those that wait for the handshake, a flush or a shutdown.
    pub(super) watchers: WaitList,
    pub(super) ending: Ending,
    pub(super) stall: Stall,
    pub(super) tick: Tick,
    pub(super) counters: ConnectionCounters,
    /// What is to be added to the requests and doorbells of the paths that it has now.
    pub(super) past_counts: [u64; 2],
}

impl Session {
    /// Takes the socket, unless it fails.
    pub fn new(
        env: &mut Env<'_>,
        index: u32,
        settings: Arc<Settings>,
        socket: &mut Option<Socket>,
    ) -> Result<Self> {
        let (mut secret, now): (Secret, _) = (crate::random::bytes()?, Instant::now());
        secret[..4].copy_from_slice(&index.to_le_bytes());
        let target = Token::Session(index).target(env.shared.owner);
        socket.iter().try_for_each(|socket| env.io.sockets.watch(socket, target))?;
        let Settings { max_message_size, device_message_size, parts, bulk_parts, .. } = *settings;
        let next = now + settings.liveness.interval;
        let mut session = Self {
            index,
            phase: Phase::Meeting,
            sender: Sender::new(env.io.allocator.domain(), device_message_size, parts, bulk_parts),
            receiver: Receiver::new(max_message_size),
            failure: None,
            addresses: CmAddresses::default(),
            settings,
            carrier: Carrier::None,
            active: None,
            reads_stream: false,
            place: ON_STREAM,
            stream: socket.take().map(|socket| Box::new(Stream::new(socket, max_message_size))),
            spares: Vec::new(),
            steering: Box::new(Steering::new(secret, now)),
            transfers: None,
            handles: 2,
            must_steer: false,
            is_urgent: false,
            burst: Burst::new(),
            frames_since_poll: 0,
            sent_before_run: 0,
            sent_with_long_copy: 0,
            charges: [0; 2],
            is_due: false,
            is_starved: false,
            timer: None,
            readers: WaitList::default(),
            room_waiters: WaitQueue::default(),
            watchers: WaitList::default(),
            ending: Ending::default(),
            stall: Stall::default(),
            tick: Tick {
                next,
                messages_read: 0,
                requests: 0,
                succeeded: 0,
                unanswered: 0,
                frames: 0,
            },
            counters: ConnectionCounters::default(),
            past_counts: [0; 2],
        };
        session.set_carrier(env, Carrier::None);
        Ok(session)
    }

    /// The session that a secret would be of.
    pub fn index_in([a, b, c, d, ..]: Secret) -> u32 {
        u32::from_le_bytes([a, b, c, d])
    }

    pub fn has_secret(&self, secret: Secret) -> bool {
        u128::from_ne_bytes(secret) == u128::from_ne_bytes(self.steering.secret)
    }

    pub fn queue_paths(&mut self) -> impl Iterator<Item = &mut QueuePath> {
        self.active.iter_mut().chain(&mut self.spares)
    }

    #[inline]
    pub fn path_in(&mut self, slot: u8) -> Option<&mut QueuePath> {
        self.queue_paths().find(|path| path.slot == slot)
    }

    /// The queue pair that a completion or an event is of.
    pub fn queue_pair(&mut self, token: Token) -> Option<&mut QueuePair> {
        match token {
            Token::Main(id) => Some(&mut self.path_in(id.slot)?.main),
            Token::Bulk(id) => Some(&mut self.path_in(id.slot)?.bulk.as_mut()?.queue_pair),
            Token::Rail(id) => self.transfers.as_mut()?.rail_in(id.slot),
            _ => None,
        }
    }

    pub(super) fn set_carrier(&mut self, env: &mut Env<'_>, carrier: Carrier) {
        let is_urgent = carrier != Carrier::Queue && self.stream.is_some();
        let was_urgent = std::mem::replace(&mut self.is_urgent, is_urgent);
        env.io.sockets.urgent =
            env.io.sockets.urgent + usize::from(is_urgent) - usize::from(was_urgent);
        self.carrier = carrier;
    }

    /// Has it run in the next turn.
    #[inline]
    pub fn run_soon(&mut self, env: &mut Env<'_>) {
        if !std::mem::replace(&mut self.is_due, true) {
            env.shared.due.push(self.index);
            env.io.run_soon(env.shared.owner);
        }
    }

    /// Has it run no later than `at`. Only the earliest time is kept, so each run asks anew.
    pub(super) fn run_by(&mut self, env: &mut Env<'_>, at: Instant) {
        if self.timer.is_none_or(|timer| at < timer) {
            self.timer = Some(at);
            env.set_timer(self.index, at);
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

    /// Posts the receives that are missing for `credits` more.
    #[inline]
    pub(super) fn refill(&mut self, env: &mut Env<'_>, credits: usize) {
        let promised = self.receiver.window.promised();
        if self.active.as_mut().is_some_and(|path| !path.refill(env, promised, credits)) {
            self.starve(env);
        }
    }

    /// Grants the credits that are due and have a receive.
    #[inline(always)]
    pub(super) fn grant(&mut self, env: &mut Env<'_>) -> u16 {
        let (mut credits, promised) = (self.receiver.window.due(), self.receiver.window.promised());
        if credits == 0 || !self.receiver.is_open() {
            return 0;
        }
        let receives = &mut env.shared.receives[self.place];
        if let Some(path) = &self.active {
            let level = path.level(receives, promised);
            credits = path.supply.can_promise(level, credits);
            if credits == 0 {
                // Without one it could wait for ever. A frame that finds no receive is retried, or paced.
                credits = usize::from(level.posted > 0 && promised == 0);
            }
        }
        self.receiver.window.grant(credits, &mut receives.budget);
        credits as u16
    }

    /// Lets the sender forget what the carrier has delivered.
    #[inline]
    pub(super) fn confirm(&mut self) {
        match (self.carrier, &self.active, &self.stream) {
            (Carrier::Queue, Some(path), _) => self.sender.confirm(path.succeeded()),
            (Carrier::Stream, _, Some(stream)) => self.sender.confirm([stream.frames_written, 0]),
            _ => {}
        }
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

    pub(super) fn close_stream(&mut self, env: &mut Env<'_>) {
        let Some(stream) = self.stream.take() else { return };
        env.io.sockets.unwatch(&stream.socket);
        stream.socket.hang_up();
        self.add_past_counts([stream.frames, stream.writes]);
        self.set_carrier(env, self.carrier);
    }

    /// Destroys a path that has stopped.
    pub(super) fn destroy_path(&mut self, env: &mut Env<'_>, path: QueuePath) {
        self.add_past_counts(path.counts());
        path.destroy(env);
    }

    fn add_past_counts(&mut self, counts: [u64; 2]) {
        self.past_counts = [0, 1].map(|at| self.past_counts[at].wrapping_add(counts[at]));
    }

    /// Its requests and doorbells. On TCP those are frames and writes.
    pub(super) fn counts(&self) -> [u64; 2] {
        let paths = self.active.iter().chain(&self.spares).map(QueuePath::counts);
        let all = paths.chain(self.stream.iter().map(|stream| [stream.frames, stream.writes]));
        all.fold(self.past_counts, |sum, counts| [0, 1].map(|at| sum[at].wrapping_add(counts[at])))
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
        self.confirm();
        self.queue_paths().for_each(|path| path.fail(env.io, &cause));
        for route in self.steering.routes.iter_mut().flat_map(|routes| &mut routes.list) {
            if let Attempt::Resolving(id) = std::mem::replace(&mut route.attempt, Attempt::Made) {
                env.io.cm().close(id);
            }
        }
        self.transfers.iter_mut().for_each(|transfers| transfers.fail(env.io, &cause));
        self.close_stream(env);
        self.steering.on_settled.take().into_iter().for_each(|tell| tell(false));
        self.sender.discard(cause.clone());
        self.receiver.on_failure(env.budget(self.place));
        self.failure = Some(cause);
        self.update_charges(env);
        env.io.waiters.notify(&mut self.readers);
        env.io.waiters.notify(&mut self.watchers);
        env.io.waiters.notify_up_to(&mut self.room_waiters, u64::MAX);
    }

    /// # Safety
    /// The driver has been destroyed.
    pub unsafe fn abort(&mut self, cause: &Error) {
        let pairs = self.queue_paths().flat_map(QueuePath::queue_pairs_mut);
        // SAFETY: the caller's promise.
        pairs.for_each(|pair| unsafe { pair.abort(cause) });
        // SAFETY: likewise.
        self.transfers.take().into_iter().for_each(|transfers| unsafe { transfers.abort(cause) });
        self.stream.take().inspect(|stream| stream.socket.hang_up());
        self.failure = Some(cause.clone());
        self.sender.discard(cause.clone());
        self.receiver.abort();
    }
}
