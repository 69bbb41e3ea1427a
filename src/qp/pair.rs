//! A queue pair's life: made, connected, used, stopped, and then reset or destroyed.

use super::{
    chain::{Chain, Limits, Refusal, Stage, Staged, Staging},
    envelope::Arrival,
    kept::Keeper,
    lists::{Lists, ReceiveId},
    ring::{self, Inbox, NotPosted, Refill, RingSettings},
    send_queue::SendQueue,
};
use crate::{
    Error, ErrorKind, Failed, Result,
    address::{Gid, Lid, Psn, QueuePairAddress},
    buffers::{Buffer, BufferList, Gathered},
    fabric::{CmId, Completion, QueueId, QueueSpec, Status, TransportKind},
    info::{PortInfo, PortState},
    poller::{Established, Io, QueueEvent, QueueKind, Tag, Target},
};
use std::time::{Duration, Instant};

/// How long a stopped queue pair may take to flush before it is reset by force. Not every card
/// flushes all that it was given, and a removed one flushes nothing.
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

/// A queue pair to make, already checked against the device's capabilities.
#[derive(Clone, Debug)]
pub(crate) struct QueueSettings {
    pub spec: QueueSpec,
    pub receiving: Receiving,
    /// The most requests for one doorbell.
    pub doorbell_batch: usize,
    /// The most requests for one completion.
    pub signal_interval: usize,
}

/// Where a queue pair's receive buffers come from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Receiving {
    /// The owner posts its own, with [`QueuePair::receive_into`].
    Lists,
    Ring(RingSettings),
    /// The shared queue that its `spec` names.
    Shared,
}

#[repr(u8)]
enum State {
    /// Takes receives, but has no peer yet.
    New,
    /// Takes sends too, and holds them.
    Connecting,
    Ready,
    /// Waits for the device to let go of what was posted, and at the deadline makes it.
    Stopping {
        cause: Error,
        /// The cause is a bare flush, which a later completion may explain.
        is_unexplained: bool,
        deadline: Instant,
        takes_shared_receives: bool,
    },
    /// The device touches none of its memory.
    Stopped(Error),
}

/// It holds what is posted to it until the device is done. To be rid of one, [`fail`](Self::fail)
/// it, wait until it has [stopped](Self::stopped), and [`destroy`](Self::destroy) it: dropped any
/// sooner, it leaks that memory.
pub(crate) struct QueuePair {
    id: QueueId,
    tag: Tag,
    state: State,
    pub sends: SendQueue,
    /// Its doorbell is due in the next turn.
    deferred: bool,
    inbox: Inbox,
    refill: Option<Refill>,
    pub lists: Lists,
    is_shared: bool,
    /// The driver has destroyed it already, as the only way to stop it.
    is_gone: bool,
    address: QueuePairAddress,
    peer: Option<QueuePairAddress>,
    port: u8,
    cm: Option<CmId>,
    established: Option<Box<Established>>,
    /// The groups that it hears, each with the number of its memberships.
    groups: Vec<(Gid, Lid, usize)>,
}

/// Making, connecting and asking.
impl QueuePair {
    /// Its completions and events go to `target`. A ring that refills itself starts full.
    pub fn new(io: &mut Io, settings: &QueueSettings, target: Target) -> Result<Self> {
        io.check_device()?;
        io.queues.check_room()?;
        let spec = &settings.spec;
        let (id, grant) = io.driver.create_queue(spec)?;
        let capabilities = &io.allocator.fabric().info().capabilities;
        let datagrams = spec.transport == TransportKind::UnreliableDatagram;
        let limits = Limits {
            domain: io.allocator.domain(),
            segments: spec.send_segments.max(1),
            read_segments: spec.send_segments.min(capabilities.max_read_segments),
            len: match datagrams {
                true => grant.address.mtu.bytes(),
                false => capabilities.max_message_size.min(1 << 31),
            },
            inline: grant.inline_limit.min(spec.inline_limit),
            copies_inline: grant.copies_inline,
            datagrams,
            atomics: capabilities.atomics,
        };
        let ring = if let Receiving::Ring(ring) = settings.receiving { Some(ring) } else { None };
        let mut pair = Self {
            id,
            tag: io.queues.add_pair(id, spec.port.number, target),
            state: if datagrams { State::Ready } else { State::New },
            sends: SendQueue::new(
                limits,
                spec.send_depth,
                settings.doorbell_batch,
                settings.signal_interval,
            ),
            deferred: false,
            inbox: Inbox::default(),
            refill: ring.map(Refill::new),
            lists: Lists::new(spec.receive_depth, spec.receive_segments),
            is_shared: matches!(settings.receiving, Receiving::Shared),
            is_gone: false,
            address: grant.address,
            peer: None,
            port: spec.port.number,
            cm: None,
            established: None,
            groups: Vec::new(),
        };
        let fill = |ring| ring::fill(io, ring, |io, count| pair.post_receives(io, count));
        if let Some(Err(error)) = ring.map(fill) {
            // Nobody knows its address yet, so there is nothing to wait for.
            pair.fail(io, error.clone());
            pair.force_stop(io);
            pair.destroy(io);
            return Err(error);
        }
        Ok(pair)
    }

    /// Like [`Self::new`], with a first sequence number of its own.
    pub fn with_new_psn(io: &mut Io, mut settings: QueueSettings, target: Target) -> Result<Self> {
        settings.spec.psn = Psn::new(u32::from_ne_bytes(crate::random::bytes()?));
        Self::new(io, &settings, target)
    }

    /// Starts connecting by address. Sends are taken from now on; see [`Self::connected`].
    pub fn connect(&mut self, io: &mut Io, peer: &QueuePairAddress) -> Result<()> {
        self.check_new()?;
        let info = io.allocator.fabric().info();
        peer.expect_fabric(info.fabric)?;
        if !info.capabilities.connect_by_address {
            return Err(Error::unsupported(&info.name, "connecting by queue pair address"));
        }
        let job = io.driver.connect(self.id, peer)?;
        (self.peer, self.state) = (Some(*peer), State::Connecting);
        match job {
            Some(job) => io.connect_later(self.tag, job),
            None => self.state = State::Ready,
        }
        Ok(())
    }

    /// Starts connecting on a resolved id. On success it owns the id: wait with
    /// [`Self::connected`], and give up with [`Self::fail`].
    pub fn cm_connect(&mut self, io: &mut Io, id: CmId, private_data: &[u8]) -> Result<()> {
        self.check_new()?;
        io.driver.cm_connect(id, Some(self.id), private_data)?;
        self.take_id(io, id);
        Ok(())
    }

    /// Accepts a request, on the terms of [`Self::cm_connect`].
    pub fn cm_accept(&mut self, io: &mut Io, id: CmId, private_data: &[u8]) -> Result<()> {
        io.cm().check(id)?;
        self.check_new()?;
        io.driver.cm_accept(id, self.id, private_data)?;
        self.take_id(io, id);
        Ok(())
    }

    fn take_id(&mut self, io: &mut Io, id: CmId) {
        io.cm().set_queue(id, self.tag);
        (self.cm, self.state) = (Some(id), State::Connecting);
    }

    fn check_new(&self) -> Result<()> {
        self.live_id()?;
        match self.state {
            State::New => Ok(()),
            _ => Err(Error::invalid("the queue pair is connected already: `reset` it first")),
        }
    }

    /// Whether connecting has ended, and how.
    pub fn connected(&self) -> Option<Result<()>> {
        // A peer that connected, sent and left has left messages to read.
        let was_connected =
            |cause: &&Error| cause.kind() == ErrorKind::Disconnected && self.peer.is_some();
        let failure = self.failure().filter(|cause| !was_connected(cause));
        (!matches!(self.state, State::Connecting)).then(|| failure.cloned().map_or(Ok(()), Err))
    }

    /// Has its owner get the event `Deadline` at that time.
    pub fn set_deadline(&self, io: &mut Io, at: Instant) {
        io.set_queue_deadline(self.tag, at);
    }

    /// What the connection manager said when it connected the queue pair.
    pub fn take_established(&mut self) -> Option<Box<Established>> {
        self.established.take()
    }

    /// The driver's id, while requests may be posted.
    pub fn live_id(&self) -> Result<QueueId> {
        self.failure().cloned().map_or(Ok(self.id), Err)
    }

    pub fn address(&self) -> QueuePairAddress {
        self.address
    }

    pub fn peer(&self) -> Option<QueuePairAddress> {
        self.peer
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        matches!(self.state, State::Ready)
    }

    /// Why it takes no more requests. What arrived before can still be taken.
    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        match &self.state {
            State::Stopping { cause, .. } | State::Stopped(cause) => Some(cause),
            _ => None,
        }
    }

    /// The same, once all its requests have ended and nothing more can arrive.
    #[inline]
    pub fn stopped(&self) -> Option<&Error> {
        if let State::Stopped(cause) = &self.state { Some(cause) } else { None }
    }

    /// The `ibv_qp` and its two `ibv_cq`s.
    pub fn raw_handles(&self, io: &Io) -> Option<[std::ptr::NonNull<std::ffi::c_void>; 3]> {
        io.driver.raw_handles(Some(self.id).filter(|_| !self.is_gone)?)
    }

    /// Lets it hear a group, until [`Self::detach`] has been called as often.
    pub fn attach(&mut self, io: &mut Io, gid: Gid, lid: Lid) -> Result<()> {
        let id = self.live_id()?;
        match self.groups.iter_mut().find(|group| (group.0, group.1) == (gid, lid)) {
            Some((_, _, memberships)) => *memberships += 1,
            None => {
                io.driver.attach(id, gid, lid)?;
                self.groups.push((gid, lid, 1));
            }
        }
        Ok(())
    }

    pub fn detach(&mut self, io: &mut Io, gid: Gid, lid: Lid) {
        self.groups.retain_mut(|group| {
            group.2 -= usize::from((group.0, group.1) == (gid, lid));
            if group.2 == 0
                && !self.is_gone
                && let Err(error) = io.driver.detach(self.id, gid, lid)
            {
                crate::log::warn!(%error, "a queue pair stays attached to its group");
            }
            group.2 > 0
        });
    }
}

/// Sending: requests are pushed, and a doorbell posts them.
impl QueuePair {
    /// Stages the `count` requests that `stage` makes, or none. A full queue holds them, in order,
    /// until there is room.
    ///
    /// # Safety
    /// The caller holds all that they name until they have succeeded or the queue pair has stopped,
    /// or else passes that to [`Self::keep`].
    #[inline(always)]
    pub unsafe fn push(&mut self, io: &Io, count: usize, stage: impl Stage) -> Result<()> {
        self.check_open()?;
        self.sends.push(count, stage).map_err(|refusal| self.explain(io, refusal))
    }

    /// Like [`Self::push`], for requests that were checked earlier.
    ///
    /// # Safety
    /// As for [`Self::push`].
    pub unsafe fn append(&mut self, requests: &mut Staging) -> Result<()> {
        self.check_open().map(|()| self.sends.append(requests))
    }

    /// Like [`Self::push`] for one request, with the doorbell now. With `may_skip_signal` a small one
    /// may go inline and unsignalled, and this then says that the device has copied it.
    ///
    /// # Safety
    /// As for [`Self::push`].
    #[inline(always)]
    pub unsafe fn post_one(
        &mut self,
        io: &mut Io,
        may_skip_signal: bool,
        stage: impl Stage,
    ) -> Result<bool> {
        if !(self.is_ready() && self.sends.is_clear()) {
            // SAFETY: the caller's promise is the same.
            return unsafe { self.post_behind_others(io, stage) }.map(|()| false);
        }
        // SAFETY: the caller's promise is the same.
        match unsafe { self.sends.post_one(io, (self.id, self.tag), may_skip_signal, stage) } {
            Ok(Ok(is_copied)) => return Ok(is_copied),
            Ok(Err(error)) => self.fail(io, error),
            Err(refusal) => return Err(self.explain(io, refusal)),
        }
        Ok(false)
    }

    /// # Safety
    /// As for [`Self::push`].
    #[inline(never)]
    unsafe fn post_behind_others(&mut self, io: &mut Io, stage: impl Stage) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.push(io, 1, stage) }.map(|()| self.ring(io))
    }

    /// Takes `completion` if it says that the last request has succeeded.
    #[inline]
    pub fn complete_last_send(&mut self, io: &Io, completion: &Completion) -> bool {
        let end = self.sends.queued();
        let is_it = completion.id == self.tag.work_id(QueueKind::Send, (end - 1) as u32)
            && completion.status == Status::SUCCESS
            && self.is_ready();
        if is_it {
            self.sends.retire(io, end);
        }
        is_it
    }

    /// Takes what `hand_over` gives it, until the first `end` requests have ended.
    pub fn keep(&mut self, end: u64, hand_over: impl FnOnce(&mut Keeper<'_>)) {
        if self.stopped().is_none() {
            self.sends.keep(end, false, hand_over);
        }
    }

    /// Stages a request for the doorbell that the caller rings. Its buffers are freed at its end.
    #[inline]
    pub fn stage<R: Staged>(&mut self, io: &mut Io, request: R) -> Result<(), Failed<R>> {
        // SAFETY: it is kept at once.
        if let Err(error) = unsafe { self.push(io, 1, |chain: &mut Chain| request.stage(chain)) } {
            return Err(Failed::new(error, request));
        }
        self.sends.keep(self.sends.queued(), false, |keeper| request.keep(keeper));
        Ok(())
    }

    /// Like [`Self::stage`], with the doorbell in the next turn at the latest.
    #[inline]
    pub fn send<R: Staged>(&mut self, io: &mut Io, request: R) -> Result<(), Failed<R>> {
        self.stage(io, request).inspect(|()| self.ring_soon(io))
    }

    /// Like [`Self::send`], with the doorbell now. A small request goes inline and unsignalled, and
    /// is freed at once, so its success shows only with that of a later one.
    #[inline(always)]
    pub fn send_now<R: Staged>(&mut self, io: &mut Io, request: R) -> Result<(), Failed<R>> {
        // A panic in the driver must not free it.
        let request = std::mem::ManuallyDrop::new(request);
        // SAFETY: it is kept below, unless the device is done with it by then.
        let posted = unsafe { self.post_one(io, true, |chain: &mut Chain| request.stage(chain)) };
        let request = std::mem::ManuallyDrop::into_inner(request);
        match posted {
            Ok(is_copied) if self.sends.outstanding() > 0 && self.stopped().is_none() => {
                self.sends.keep(self.sends.queued(), is_copied, |keeper| request.keep(keeper));
            }
            Ok(_) => {}
            Err(error) => return Err(Failed::new(error, request)),
        }
        Ok(())
    }

    /// Rings the doorbell for what is staged.
    #[inline]
    pub fn ring(&mut self, io: &mut Io) {
        if self.sends.staged() > 0 {
            self.post(io);
        }
    }

    /// Rings it when a chain is full, or else in the next turn.
    #[inline]
    pub fn ring_soon(&mut self, io: &mut Io) {
        if self.sends.has_full_chain() {
            self.post(io);
        } else if !std::mem::replace(&mut self.deferred, true) {
            io.resume_soon(self.tag);
        }
    }

    #[inline(never)]
    fn post(&mut self, io: &mut Io) {
        if self.is_ready()
            // SAFETY: the terms of `push`.
            && let Err(error) = unsafe { self.sends.post(io, (self.id, self.tag)) }
        {
            self.fail(io, error);
        }
    }

    #[inline]
    fn check_open(&self) -> Result<()> {
        let is_open = matches!(self.state, State::Ready | State::Connecting);
        if is_open { Ok(()) } else { Err(self.not_ready()) }
    }

    #[cold]
    fn not_ready(&self) -> Error {
        let message = "the queue pair is not connected: call `connect` first";
        self.failure().cloned().unwrap_or_else(|| Error::new(ErrorKind::NotConnected, message))
    }

    #[cold]
    pub fn explain(&self, io: &Io, refusal: Refusal) -> Error {
        refusal.to_error(self.sends.limits(), io.device_name())
    }
}

/// Receiving.
impl QueuePair {
    /// How many messages in pool buffers wait to be taken.
    #[inline]
    pub fn arrivals(&self) -> usize {
        self.inbox.arrived()
    }

    /// How many of its ring's buffers are posted, as far as completions have been polled.
    #[inline]
    pub fn receives_posted(&self) -> usize {
        self.inbox.posted()
    }

    #[inline(always)]
    pub fn next_arrival(&mut self, io: &mut Io) -> Option<Arrival> {
        let arrival = self.inbox.pop()?;
        self.note_taken(io);
        Some(arrival)
    }

    /// Appends up to `limit` messages to `messages`, and says how many.
    #[inline]
    pub fn take_arrivals<T>(
        &mut self,
        io: &mut Io,
        limit: usize,
        messages: &mut Vec<T>,
        convert: impl FnMut(Arrival) -> T,
    ) -> usize {
        let count = self.inbox.take(limit, messages, convert);
        self.note_taken(io);
        count
    }

    /// Adds a message that came for it through its shared queue.
    pub fn push_arrival(&mut self, arrival: Arrival) {
        self.inbox.push(arrival);
    }

    pub fn no_arrival_can_come(&self) -> bool {
        self.stopped().is_some()
            || self.refill.as_ref().is_some_and(|refill| refill.error.is_some())
    }

    /// For a reader that found no message: why none will come.
    pub fn end_of_arrivals(&self) -> Option<Error> {
        match (self.stopped(), &self.refill) {
            (Some(cause), _) => Some(cause.clone()),
            (None, Some(refill)) => refill.error.clone().filter(|_| self.inbox.held() == 0),
            (None, None) if self.is_shared => None,
            (None, None) => Some(Error::invalid(
                "this queue pair has no receive ring: build it with `receive_ring`, or call `recv_into`",
            )),
        }
    }

    #[inline(always)]
    fn note_taken(&mut self, io: &mut Io) {
        if self.refill.as_mut().is_some_and(|it| it.is_urgent(io, self.tag, self.inbox.held())) {
            self.top_up(io);
        }
    }

    #[inline(never)]
    fn top_up(&mut self, io: &mut Io) {
        let Some(refill) = &mut self.refill else { return };
        let missing = refill.missing(self.inbox.held());
        if missing > 0 && self.failure().is_none() {
            let posted = self.post_receives(io, missing);
            if let Some(refill) = &mut self.refill {
                refill.note_outcome(io, self.tag, missing, posted);
            }
        }
    }

    /// Posts up to `count` buffers to its ring, and says how many the pool had.
    pub fn post_receives(&mut self, io: &mut Io, count: usize) -> Result<usize> {
        let ring = self.refill.as_ref().expect("a queue pair with a ring").settings;
        assert!(self.inbox.posted() + count <= ring.depth, "a ring keeps within its depth");
        ring::post_in_chains(count, |count| {
            match self.inbox.post_chain(io, (self.live_id()?, self.tag), ring.size, count) {
                Ok(count) => Ok(count),
                Err(NotPosted::Pool(error)) => Err(error),
                Err(NotPosted::Device(error)) => {
                    self.fail(io, error.clone());
                    Err(error)
                }
            }
        })
    }

    /// Posts a buffer of its ring's size again, without giving the pool a chance to lose it.
    pub fn repost(&mut self, io: &mut Io, buffer: Buffer) {
        let has_room =
            self.refill.as_ref().is_some_and(|it| self.inbox.posted() < it.settings.depth);
        if has_room
            && self.failure().is_none()
            && let Err(error) = self.inbox.post_one(io, (self.id, self.tag), buffer)
        {
            self.fail(io, error);
        }
    }

    /// Posts a receive, or holds it in order until the queue has room. A datagram queue pair needs
    /// `grh`, a buffer for that header. Take it from [`Self::lists`] at its end.
    pub fn receive_into(
        &mut self,
        io: &mut Io,
        grh: Option<Buffer>,
        buffers: BufferList,
    ) -> Result<ReceiveId, Failed<BufferList>> {
        let count = buffers.iter().filter(|buffer| buffer.capacity() > 0).count();
        let limit = self.lists.segments - usize::from(grh.is_some());
        let error = if let Some(cause) = self.failure() {
            cause.clone()
        } else if self.refill.is_some() || self.is_shared {
            Error::invalid("this queue pair receives into pool buffers: call `recv`")
        } else if !buffers.is_of(self.sends.limits().domain) {
            Error::foreign_buffer()
        } else if count > limit {
            self.explain(io, Refusal::TooManySegments { count, limit })
        } else {
            let id = self.lists.push(grh, buffers);
            self.post_lists(io);
            return Ok(id);
        };
        Err(Failed::new(error, buffers))
    }

    fn post_lists(&mut self, io: &mut Io) {
        if self.failure().is_none()
            && let Err(error) = self.lists.post(io, (self.id, self.tag))
        {
            self.fail(io, error);
        }
    }
}

/// What the poller brings, and stopping.
impl QueuePair {
    /// Takes completions from the front, at least one, and says how many.
    #[inline(always)]
    pub fn complete(&mut self, io: &mut Io, completions: &[Completion]) -> usize {
        let first = &completions[0];
        let count = match QueueKind::of(first.id) {
            QueueKind::Send => {
                if self.sends.complete(io, first) {
                    self.note_failure(io, first, QueueKind::Send);
                } else if self.sends.staged() > 0 && !std::mem::replace(&mut self.deferred, true) {
                    io.resume_soon(self.tag);
                }
                1
            }
            QueueKind::Receive => self.complete_receives(io, completions),
        };
        if !self.is_ready() {
            self.check_stopped();
        }
        count
    }

    #[inline]
    fn complete_receives(&mut self, io: &mut Io, completions: &[Completion]) -> usize {
        let count = self.inbox.complete(completions, self.sends.limits().datagrams);
        io.counters.receives += count as u64;
        if count == 0 {
            self.complete_other_receive(io, &completions[0]);
        }
        count.max(1)
    }

    #[inline(never)]
    fn complete_other_receive(&mut self, io: &mut Io, completion: &Completion) {
        if self.inbox.posted() > 0 {
            self.note_failure(io, completion, QueueKind::Receive);
            self.inbox.drop_oldest_posted();
        } else if self.lists.posted() > 0 && completion.status == Status::SUCCESS {
            io.counters.receives += 1;
            self.lists.complete(Ok(completion));
            self.post_lists(io);
        } else if self.lists.posted() > 0 {
            let cause = self.note_failure(io, completion, QueueKind::Receive);
            self.lists.complete(Err(cause));
        }
    }

    /// Takes the failure of a receive from its shared queue.
    #[cold]
    pub fn fail_shared_receive(&mut self, io: &mut Io, completion: &Completion) {
        self.note_failure(io, completion, QueueKind::Receive);
        self.check_stopped();
    }

    pub fn on_event(&mut self, io: &mut Io, event: QueueEvent) {
        match (event, &mut self.state) {
            (QueueEvent::Resume, _) => {
                self.deferred = false;
                self.ring(io);
                self.top_up(io);
            }
            (QueueEvent::Connected(established), State::Connecting) => {
                self.peer = established.as_ref().map(|it| it.peer).or(self.peer);
                (self.state, self.established) = (State::Ready, established);
                self.ring(io);
            }
            (QueueEvent::Failed(cause), _) => self.fail(io, cause),
            (QueueEvent::LastReceive, State::Stopping { takes_shared_receives, .. }) => {
                *takes_shared_receives = false;
                self.check_stopped();
            }
            (QueueEvent::Deadline, State::Stopping { deadline, .. }) if *deadline <= io.now() => {
                self.force_stop(io);
            }
            _ => {}
        }
    }

    /// Stops it: what is outstanding ends with `cause`, unless it has failed already.
    #[cold]
    pub fn fail(&mut self, io: &mut Io, cause: Error) {
        self.begin_stopping(io, cause, false);
        self.check_stopped();
    }

    fn begin_stopping(&mut self, io: &mut Io, cause: Error, is_unexplained: bool) {
        if self.failure().is_some() {
            return;
        }
        crate::log::debug!(queue = %self.address.number, %cause, "stopping a queue pair");
        self.sends.drop_staged();
        io.cancel_connect(self.tag);
        let flushes = io.driver.stop_queue(self.id).is_ok() && io.check_device().is_ok();
        let deadline = Instant::now() + if flushes { FLUSH_PATIENCE } else { Duration::ZERO };
        let takes_shared_receives = self.is_shared;
        self.state = State::Stopping { cause, is_unexplained, deadline, takes_shared_receives };
        self.cm.take().into_iter().for_each(|id| io.cm().close(id));
        io.set_queue_deadline(self.tag, deadline);
        // Its owner hears of this in the next turn, whoever has called.
        io.resume_soon(self.tag);
    }

    /// Stops it over a failed completion, and gives the first cause of its failure.
    #[cold]
    fn note_failure(&mut self, io: &mut Io, completion: &Completion, queue: QueueKind) -> Error {
        let flushed = completion.status == Status::FLUSHED;
        let reported =
            || completion.status.to_error(queue == QueueKind::Receive, completion.vendor_error);
        // With two completion queues, a flush can be polled before the failure that caused it.
        if let State::Stopping { cause, is_unexplained: unexplained @ true, .. } = &mut self.state
            && !flushed
        {
            (*cause, *unexplained) = (reported(), false);
        }
        if let Some(cause) = self.failure() {
            return cause.clone();
        }
        let is_vague = flushed || completion.status == Status::RETRIES_EXCEEDED;
        let found = flushed.then(|| io.cause_of_flush(self.id, self.cm)).flatten();
        let found = found.or_else(|| is_vague.then(|| self.fallen_port(io))?);
        let (is_unexplained, cause) = (flushed && found.is_none(), found.unwrap_or_else(reported));
        self.begin_stopping(io, cause.clone(), is_unexplained);
        cause
    }

    /// Requests can fail before the device announces that their port fell.
    fn fallen_port(&self, io: &Io) -> Option<Error> {
        let is_down = |port: &PortInfo| port.number == self.port && port.state != PortState::Active;
        io.allocator.fabric().ports().ok()?.iter().any(is_down).then(|| io.port_down(self.port))
    }

    #[cold]
    fn check_stopped(&mut self) {
        if let State::Stopping { takes_shared_receives: false, cause, .. } = &self.state
            && self.sends.is_flushed()
            && self.inbox.posted() + self.lists.posted() == 0
        {
            self.release(cause.clone());
        }
    }

    /// Makes the device let go by a reset, or else by destroying the queue pair.
    fn force_stop(&mut self, io: &mut Io) {
        let State::Stopping { cause, .. } = &self.state else { return };
        io.discard_events(self.id);
        if io.driver.reset_queue(self.id, self.address.psn).is_err() {
            if let Err(error) = io.driver.destroy_queue(self.id) {
                crate::log::error!(%error, "the device will not let go of a queue pair's buffers");
                return io.set_queue_deadline(self.tag, io.now() + FLUSH_PATIENCE);
            }
            self.is_gone = true;
        }
        self.release(cause.clone());
        self.renew_tag(io);
    }

    /// Late completions and events then find nobody.
    fn renew_tag(&mut self, io: &mut Io) {
        (self.tag, self.deferred) = (io.queues.renew(self.tag), false);
    }

    fn release(&mut self, cause: Error) {
        self.sends.release();
        self.inbox.release();
        self.lists.release(&cause);
        self.state = State::Stopped(cause);
    }

    /// # Safety
    /// The driver has been destroyed.
    pub unsafe fn abort(&mut self, cause: &Error) {
        // After a panic, its count of arrivals may be wrong.
        (self.inbox, self.is_gone) = (Inbox::default(), true);
        self.release(cause.clone());
    }

    /// Frees the messages that nobody has read, and says how many they were.
    pub fn discard_arrivals(&mut self) -> usize {
        std::iter::from_fn(|| self.inbox.pop()).count()
    }

    /// Makes one that has stopped as new, with a new first sequence number so that old packets stay
    /// out. Unread messages are dropped.
    pub fn reset(&mut self, io: &mut Io) -> Result<()> {
        io.check_device()?;
        if self.stopped().is_none() || self.is_gone {
            return self.live_id().map(drop);
        }
        let psn = Psn::new(u32::from_ne_bytes(crate::random::bytes()?));
        self.discard_arrivals();
        (self.address, self.peer) = (io.driver.reset_queue(self.id, psn)?, None);
        io.discard_events(self.id);
        self.renew_tag(io);
        self.sends.restart();
        self.state = if self.sends.limits().datagrams { State::Ready } else { State::New };
        self.top_up(io);
        Ok(())
    }

    /// Destroys one that has stopped, which is then only dropped.
    pub fn destroy(&mut self, io: &mut Io) {
        io.queues.remove(self.tag);
        if !self.is_gone {
            io.discard_events(self.id);
            if let Err(error) = io.driver.destroy_queue(self.id) {
                crate::log::warn!(%error, "a stopped queue pair stays on the device");
            }
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.stopped().is_none() {
            self.sends.leak();
            self.lists.leak();
            std::mem::forget(std::mem::take(&mut self.inbox));
        }
    }
}
