//! The owner of a poller's public queue pairs and shared receive queues.

use super::sends::Sends;
use crate::{
    Error, ErrorKind, Result,
    address::QueuePairAddress,
    fabric::{Completion, Status},
    poller::{
        Core, DEFAULT_PATIENCE, Flow, Io, Key, Linger, Owner, OwnerId, QueueEvent, QueueKind,
        Target, WaitList, WaitQueue,
    },
    qp::{Arrival, Envelope, QueuePair, QueueSettings, ReceiveId, RingSettings, SharedRing},
};
use slab::Slab;
use std::collections::VecDeque;

/// Tells a shared queue's token from a queue pair's.
const SHARED: u32 = 1 << 31;

pub(super) struct Pair {
    pub qp: QueuePair,
    pub sends: Sends,
    /// Those that wait for a message in a pool buffer, for their own receive, and for a new state.
    pub readers: WaitList,
    pub receivers: WaitQueue,
    pub watchers: WaitList,
    /// Receives whose futures were dropped, oldest first. The next caller gets a copy of the message.
    pub orphans: VecDeque<ReceiveId>,
    pub has_sink: bool,
    pub received: Received,
    shared: Option<u32>,
    /// It is on its shared queue's list of members with messages.
    listed: bool,
    /// It waits for what its sink took, as it was dropped or the process is exiting.
    linger: Option<Linger>,
    dropped: bool,
}

/// The messages that a queue pair has had.
#[derive(Default)]
pub(super) struct Received {
    pub messages: u64,
    pub bytes: u64,
}

impl Received {
    /// Counts a run of completions, which are all alike.
    #[inline]
    fn count(&mut self, run: &[Completion]) {
        if QueueKind::of(run[0].id) == QueueKind::Receive && run[0].status == Status::SUCCESS {
            self.messages += run.len() as u64;
            self.bytes += run.iter().map(|completion| u64::from(completion.len)).sum::<u64>();
        }
    }
}

impl Pair {
    /// Passes on what has become of the queue pair. It follows whatever may have changed that.
    #[inline]
    pub fn update(&mut self, io: &mut Io) {
        if io.waiters.any_parked() {
            self.notify(io);
        }
    }

    #[inline(never)]
    fn notify(&mut self, io: &mut Io) {
        self.sends.update(&self.qp, io);
        io.waiters.notify_up_to(&mut self.receivers, self.qp.lists.ended());
        if self.qp.arrivals() > 0 || self.qp.no_arrival_can_come() {
            io.waiters.notify(&mut self.readers);
        }
        if self.qp.failure().is_some() {
            io.waiters.notify(&mut self.watchers);
        }
    }

    /// Has the future that is being polled wait for a message, unless none can come.
    #[inline]
    pub fn wait_for_arrival(&mut self, io: &mut Io) -> Option<Error> {
        io.waiters.register(&mut self.readers);
        self.qp.end_of_arrivals()
    }

    pub fn fail(&mut self, io: &mut Io, cause: Error) {
        self.qp.fail(io, cause);
        self.update(io);
    }

    /// Frees the messages that nobody has read, once it has stopped. Says how many were in its inbox.
    pub fn discard_unread(&mut self) -> usize {
        if self.qp.stopped().is_none() {
            return 0;
        }
        self.orphans.drain(..).for_each(|orphan| drop(self.qp.lists.take(orphan)));
        self.qp.discard_arrivals()
    }

    /// Begins to wait for what its sink took, if that is anything.
    fn begin_linger(&mut self) {
        if self.has_sink && self.qp.sends.outstanding() > 0 {
            self.linger.get_or_insert(Linger::new(DEFAULT_PATIENCE, self.qp.sends.succeeded()));
        }
    }
}

struct Shared {
    ring: SharedRing,
    /// Members that may have messages, each served in its turn.
    with_messages: VecDeque<u32>,
    readers: WaitList,
    /// It is destroyed with its last member.
    dropped: bool,
}

pub(super) struct Queues {
    id: OwnerId,
    pairs: Slab<Box<Pair>>,
    shared: Slab<Shared>,
}

/// Where a handle finds its queue pair or shared queue.
#[derive(Clone, Copy, Debug)]
pub(super) struct QueueKey {
    owner: Key<Queues>,
    index: u32,
}

impl QueueKey {
    fn vacant(
        core: &mut Core,
        index: fn(&Queues) -> usize,
    ) -> Result<(Self, &mut Queues, &mut Io)> {
        let owner =
            core.singleton(|_, id| Queues { id, pairs: Slab::new(), shared: Slab::new() })?;
        let (queues, io) = core.owner(owner);
        Ok((Self { owner, index: index(queues) as u32 }, queues, io))
    }

    pub fn new_pair(
        core: &mut Core,
        mut settings: QueueSettings,
        shared: Option<Self>,
    ) -> Result<Self> {
        let (key, queues, io) = Self::vacant(core, |queues| queues.pairs.vacant_key())?;
        let shared = shared.map(|shared| shared.index);
        let ring = shared.map(|index| &mut queues.shared[index as usize].ring);
        settings.spec.shared_receives = ring.as_ref().map(|ring| ring.id());
        let qp = QueuePair::new(io, &settings, Target { owner: queues.id, token: key.index })?;
        ring.into_iter().for_each(|ring| ring.join(qp.address().number, key.index));
        let (sends, readers, receivers, watchers, orphans) = Default::default();
        let (has_sink, listed, linger, dropped) = Default::default();
        queues.pairs.insert(Box::new(Pair {
            qp,
            sends,
            readers,
            receivers,
            watchers,
            orphans,
            has_sink,
            received: Received::default(),
            shared,
            listed,
            linger,
            dropped,
        }));
        Ok(key)
    }

    pub fn new_shared(core: &mut Core, settings: RingSettings) -> Result<Self> {
        let (key, queues, io) = Self::vacant(core, |queues| queues.shared.vacant_key())?;
        let ring =
            SharedRing::new(io, settings, Target { owner: queues.id, token: SHARED | key.index })?;
        let (with_messages, readers, dropped) = Default::default();
        queues.shared.insert(Shared { ring, with_messages, readers, dropped });
        Ok(key)
    }

    #[inline]
    pub fn pair(self, core: &mut Core) -> (&mut Pair, &mut Io) {
        let (queues, io) = core.owner(self.owner);
        (&mut queues.pairs[self.index as usize], io)
    }

    /// Has `take` take messages from the queue pair and say how many, which its shared queue replaces.
    #[inline(always)]
    pub fn read<T>(
        self,
        core: &mut Core,
        take: impl FnOnce(&mut Pair, &mut Io) -> (usize, T),
    ) -> T {
        let (queues, io) = core.owner(self.owner);
        let pair = &mut queues.pairs[self.index as usize];
        let (count, value) = take(pair, io);
        if let Some(shared) = pair.shared.filter(|_| count > 0) {
            queues.shared[shared as usize].ring.note_read(io, count);
        }
        value
    }

    /// Makes a queue pair that has stopped as new, perhaps under a new number.
    pub fn reset(self, core: &mut Core) -> Result<()> {
        self.read(core, |pair, io| {
            pair.sends.before_reset(&pair.qp);
            (pair.discard_unread(), pair.qp.reset(io))
        })?;
        let (queues, _) = core.owner(self.owner);
        let pair = &queues.pairs[self.index as usize];
        if let Some(shared) = pair.shared {
            let ring = &mut queues.shared[shared as usize].ring;
            ring.leave(self.index);
            ring.join(pair.qp.address().number, self.index);
        }
        Ok(())
    }

    /// The next message of any member of a shared queue, with that one's address.
    pub fn read_shared(self, core: &mut Core) -> Option<Result<(QueuePairAddress, Arrival)>> {
        let (queues, io) = core.owner(self.owner);
        let shared = &mut queues.shared[self.index as usize];
        while let Some(member) = shared.with_messages.pop_front() {
            let pair = &mut queues.pairs[member as usize];
            let arrival = pair.qp.next_arrival(io);
            pair.listed = pair.qp.arrivals() > 0;
            shared.with_messages.extend(pair.listed.then_some(member));
            if let Some(arrival) = arrival {
                shared.ring.note_read(io, 1);
                return Some(Ok((pair.qp.address(), arrival)));
            }
        }
        io.waiters.register(&mut shared.readers);
        shared.ring.failure().map(Err)
    }

    pub fn drop_pair(self, core: &mut Core) {
        let (pair, _) = self.pair(core);
        pair.begin_linger();
        if pair.linger.is_some() {
            core.turn();
        }
        let (queues, io) = core.owner(self.owner);
        queues.pairs[self.index as usize].dropped = true;
        queues.wind_down(io, self.index);
        // Most devices flush at once, and then the buffers are back before this returns.
        core.poll_backlog();
    }

    pub fn drop_shared(self, core: &mut Core) {
        let (queues, io) = core.owner(self.owner);
        queues.shared[self.index as usize].dropped = true;
        queues.destroy_if_unused(io, self.index);
    }
}

impl Queues {
    #[inline]
    fn update(&mut self, io: &mut Io, index: u32) {
        let pair = &mut self.pairs[index as usize];
        pair.update(io);
        if pair.dropped || pair.linger.is_some() || !pair.qp.is_ready() {
            self.wind_down(io, index);
        }
    }

    /// Frees what a queue pair that has stopped or was dropped no longer needs, and then itself.
    #[cold]
    fn wind_down(&mut self, io: &mut Io, index: u32) {
        let Pair { qp, linger, dropped, shared, orphans, .. } = &mut *self.pairs[index as usize];
        if qp.stopped().is_some() {
            orphans.retain(|&orphan| {
                !matches!(qp.lists.peek(orphan), Some(Err(_))) || qp.lists.take(orphan).is_none()
            });
        }
        let is_done = qp.failure().is_some() || qp.sends.outstanding() == 0;
        linger.take_if(|linger| is_done || linger.has_expired(qp.sends.succeeded(), io.now()));
        if let Some(linger) = linger {
            return io.run_by(self.id, linger.deadline);
        } else if !*dropped {
            return;
        }
        qp.fail(io, Error::new(ErrorKind::Closed, "the queue pair was closed"));
        if qp.stopped().is_none() {
            return;
        }
        let (member_of, unread) = (*shared, qp.arrivals());
        self.pairs.remove(index as usize).qp.destroy(io);
        if let Some(member_of) = member_of {
            let shared = &mut self.shared[member_of as usize];
            shared.ring.leave(index);
            shared.ring.note_read(io, unread);
            shared.with_messages.retain(|&member| member != index);
            self.destroy_if_unused(io, member_of);
        }
    }

    fn destroy_if_unused(&mut self, io: &mut Io, index: u32) {
        let shared = &self.shared[index as usize];
        if shared.dropped && !shared.ring.has_members() {
            self.shared.remove(index as usize).ring.destroy(io);
        }
    }

    #[inline(never)]
    fn complete_shared(&mut self, io: &mut Io, index: u32, completion: &Completion) {
        let shared = &mut self.shared[index as usize];
        let Some((member, buffer)) = shared.ring.complete(io, completion) else { return };
        let pair = &mut self.pairs[member as usize];
        match buffer {
            Some(buffer) => {
                pair.qp.push_arrival(Arrival { buffer, envelope: Envelope::of(completion) });
                pair.received.count(std::slice::from_ref(completion));
                shared.ring.note_unread();
                shared.with_messages.extend((!pair.listed).then_some(member));
                pair.listed = true;
                io.waiters.notify(&mut shared.readers);
            }
            None => pair.qp.fail_shared_receive(io, completion),
        }
        self.update(io, member);
    }
}

impl Owner for Queues {
    fn complete(&mut self, io: &mut Io, token: u32, completions: &[Completion]) -> usize {
        let Some(pair) = self.pairs.get_mut(token as usize) else {
            self.complete_shared(io, token & !SHARED, &completions[0]);
            return 1;
        };
        let count = pair.qp.complete(io, completions);
        pair.received.count(&completions[..count]);
        self.update(io, token);
        count
    }

    fn on_event(&mut self, io: &mut Io, token: u32, event: QueueEvent) {
        let Some(pair) = self.pairs.get_mut(token as usize) else {
            let shared = &mut self.shared[(token & !SHARED) as usize];
            shared.ring.on_event(io, event);
            if shared.ring.failure().is_some() {
                io.waiters.notify(&mut shared.readers);
            }
            return;
        };
        if let QueueEvent::Connected(_) = event {
            io.waiters.notify(&mut pair.watchers);
        }
        pair.qp.on_event(io, event);
        self.update(io, token);
    }

    fn run(&mut self, io: &mut Io) -> Flow {
        let lingering = self.pairs.iter().filter(|(_, pair)| pair.linger.is_some());
        for index in lingering.map(|(index, _)| index as u32).collect::<Vec<_>>() {
            self.wind_down(io, index);
        }
        Flow::Continue
    }

    fn is_lingering(&self) -> bool {
        self.pairs.iter().any(|(_, pair)| pair.linger.is_some())
    }

    fn begin_exit(&mut self, io: &mut Io) {
        self.pairs.iter_mut().for_each(|(_, pair)| pair.begin_linger());
        io.run_soon(self.id);
    }

    unsafe fn abort(&mut self, cause: &Error) {
        for (_, pair) in &mut self.pairs {
            // SAFETY: the caller's promise.
            unsafe { pair.qp.abort(cause) };
        }
        for (_, shared) in &mut self.shared {
            // SAFETY: the caller's promise.
            unsafe { shared.ring.abort(cause) };
            shared.with_messages.clear();
        }
    }
}
