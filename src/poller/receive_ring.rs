//! Receives from the pool: a ring of posted buffers that is refilled in chains.

use super::{
    Engine, Envelope, QueueKey, Receiving, SharedKey, WaitList,
    fifo::Fifo,
    queue::{State, Tag},
};
use crate::{
    Error, Result,
    fabric::{Completion, ReceiveRequest, ReceiveTarget, Sge, Status},
    memory::Buffer,
};
use std::{mem::ManuallyDrop, ops::Range};

#[derive(Clone, Copy, Debug)]
pub(crate) struct RingSettings {
    /// Each buffer's capacity, with the GRH's room for datagrams.
    pub size: usize,
    /// The most buffers posted; with a `refill`, the most that are posted or unread.
    pub depth: usize,
    /// So many are posted together, as soon as they are missing. With `None` the owner posts them
    /// itself, with [`Engine::post_receives`].
    pub refill: Option<usize>,
}

/// A message in a pool buffer. A datagram's buffer still starts with its GRH.
#[derive(Debug)]
pub(crate) struct Arrival<B = Buffer> {
    pub buffer: B,
    pub envelope: Envelope,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RingOwner {
    Queue(QueueKey),
    Shared(SharedKey),
}

/// When a ring needs buffers.
pub(super) struct Ring {
    pub settings: RingSettings,
    /// It is on one of the engine's lists of rings to refill.
    listed: bool,
    /// Why the last refill got nothing, if waiting will not help.
    pub error: Option<Error>,
}

impl Ring {
    pub fn new(settings: RingSettings) -> Self {
        Self { settings, listed: false, error: None }
    }

    /// Notes that `held` buffers are posted or unread. Refilling is left to the next turn, so that
    /// the reader gets its message first, unless half of the ring is gone.
    #[inline]
    pub fn note_held(&mut self, held: usize, owner: RingOwner, due: &mut Vec<RingOwner>) -> bool {
        let missing = self.settings.depth.saturating_sub(held);
        if self.settings.refill.is_none_or(|batch| missing < batch) {
            return false;
        }
        if !std::mem::replace(&mut self.listed, true) {
            due.push(owner);
        }
        missing > self.settings.depth / 2
    }
}

/// A queue pair's messages in pool buffers.
pub(super) struct Inbox {
    pub receiving: Receiving,
    pub ring: Option<Ring>,
    /// First the messages that have arrived, then the ring's buffers that the device still has.
    pub entries: Fifo<Arrival>,
    pub arrived: usize,
    pub waiters: WaitList,
    /// It is on its shared queue's list of queue pairs with messages.
    pub listed: bool,
}

impl Inbox {
    pub fn new(receiving: Receiving) -> Self {
        let ring = match receiving {
            Receiving::Ring(settings) => Some(Ring::new(settings)),
            _ => None,
        };
        let (entries, waiters) = Default::default();
        Self { receiving, ring, entries, arrived: 0, waiters, listed: false }
    }

    #[inline]
    pub fn posted(&self) -> usize {
        self.entries.len() - self.arrived
    }
}

impl Engine {
    /// The next message of a queue pair with a ring or a shared queue.
    #[inline(always)]
    pub fn next_arrival(&mut self, queue: QueueKey) -> Option<Arrival> {
        let inbox = &mut self.queues[queue].inbox;
        inbox.arrived = inbox.arrived.checked_sub(1)?;
        let arrival = inbox.entries.pop_front();
        self.note_taken(queue, 1);
        arrival
    }

    /// How many messages wait to be taken.
    pub fn arrivals(&self, queue: QueueKey) -> usize {
        self.queues[queue].inbox.arrived
    }

    /// Appends up to `limit` messages to `messages`, and says how many.
    #[inline]
    pub fn take_arrivals<T>(
        &mut self,
        queue: QueueKey,
        limit: usize,
        messages: &mut Vec<T>,
        convert: impl FnMut(Arrival) -> T,
    ) -> usize {
        let inbox = &mut self.queues[queue].inbox;
        let count = inbox.arrived.min(limit);
        if count > 0 {
            inbox.arrived -= count;
            inbox.entries.move_front(count, messages, convert);
            self.note_taken(queue, count);
        }
        count
    }

    /// For a reader that found nothing: why nothing more will come. Otherwise the future that is
    /// parking is woken by the next message.
    #[inline]
    pub fn end_of_arrivals(&mut self, queue: QueueKey) -> Option<Error> {
        let queue = &mut self.queues[queue];
        if let State::Stopped(cause) = &queue.state {
            return Some(cause.clone());
        }
        self.waiters.enlist(&mut queue.inbox.waiters);
        match (&mut queue.inbox.ring, queue.inbox.receiving) {
            (Some(ring), _) if queue.inbox.entries.is_empty() => ring.error.clone(),
            (None, Receiving::Lists) => Some(no_ring()),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn note_taken(&mut self, queue: QueueKey, count: usize) {
        let inbox = &mut self.queues[queue].inbox;
        let (owner, ring, held) = match (&mut inbox.ring, inbox.receiving) {
            (Some(ring), _) => (RingOwner::Queue(queue), ring, inbox.entries.len()),
            (None, Receiving::Shared(key)) => {
                let shared = &mut self.shared[key];
                shared.unread -= count;
                (RingOwner::Shared(key), &mut shared.ring, shared.posted.len() + shared.unread)
            }
            (None, _) => return,
        };
        if ring.note_held(held, owner, &mut self.refills_due) {
            self.refill(owner);
        }
    }

    /// A ring and how many of its buffers are posted or unread, unless it takes no more.
    fn ring_of(&mut self, owner: RingOwner) -> Option<(&mut Ring, usize)> {
        match owner {
            RingOwner::Queue(key) => {
                let queue = self.queues.get(key)?;
                let live = queue.failure().is_none();
                let ring = queue.inbox.ring.as_mut()?;
                ring.listed &= live;
                live.then_some((ring, queue.inbox.entries.len()))
            }
            RingOwner::Shared(key) => {
                let shared = self.shared.get(key)?;
                Some((&mut shared.ring, shared.posted.len() + shared.unread))
            }
        }
    }

    pub(super) fn refill_due_rings(&mut self) {
        while let Some(owner) = self.refills_due.pop() {
            if let Some((ring, _)) = self.ring_of(owner) {
                ring.listed = false;
            }
            self.refill(owner);
        }
    }

    /// Tops up a ring that refills itself. If the pool is spent, it goes on when memory comes back.
    pub(super) fn refill(&mut self, owner: RingOwner) {
        let Some((ring, held)) = self.ring_of(owner) else { return };
        let missing = ring.settings.depth.saturating_sub(held);
        if missing == 0 || ring.settings.refill.is_none() {
            return;
        }
        let posted = self.post_receives(owner, missing);
        if !matches!(posted, Ok(count) if count == missing) {
            self.note_starved(owner, posted.err());
        } else if let Some((ring, _)) = self.ring_of(owner) {
            ring.error = None;
        }
    }

    #[cold]
    fn note_starved(&mut self, owner: RingOwner, error: Option<Error>) {
        let Some((ring, _)) = self.ring_of(owner) else { return };
        ring.error = error;
        if let (Some(_), RingOwner::Queue(key)) = (&ring.error, owner) {
            self.waiters.notify(&mut self.queues[key].inbox.waiters);
        }
        if !self.starved.contains(&owner) {
            self.starved.push(owner);
        }
    }

    /// How many of a ring's buffers are posted, as far as completions have been polled.
    #[inline]
    pub fn receives_posted(&self, owner: RingOwner) -> usize {
        match owner {
            RingOwner::Queue(key) => self.queues[key].inbox.posted(),
            RingOwner::Shared(key) => self.shared[key].posted.len(),
        }
    }

    /// Posts up to `count` pool buffers with one doorbell, and says how many the pool had. The
    /// caller keeps within the ring's depth.
    pub fn post_receives(&mut self, owner: RingOwner, count: usize) -> Result<usize> {
        let mut posted = 0;
        let mut step = count;
        while posted < count && step > 0 {
            step = step.min(count - posted);
            match self.post_chain(owner, step) {
                Ok(taken @ 1..) => posted += taken,
                Err(error) if step == 1 && posted == 0 => return Err(error),
                Ok(0) | Err(_) => step /= 2,
            }
        }
        Ok(posted)
    }

    /// Posts `count` buffers, or none if the pool lacks them, and says how many the device took.
    fn post_chain(&mut self, owner: RingOwner, count: usize) -> Result<usize> {
        let key = match owner {
            RingOwner::Queue(key) => key,
            RingOwner::Shared(key) => return self.post_shared_chain(key, count),
        };
        let queue = &mut self.queues[key];
        let (target, id) = (ReceiveTarget::Queue(queue.live_id()?), queue.tag.id(Tag::RECEIVE, 0));
        let inbox = &mut queue.inbox;
        let ring = inbox.ring.as_ref().expect("a queue pair with a ring");
        assert!(inbox.posted() + count <= ring.settings.depth, "a ring keeps within its depth");
        let requests = &mut self.receive_requests;
        if requests.len() < count {
            requests.resize(count, ReceiveRequest { id, sge: Sge::EMPTY });
        }
        let requests = &mut requests[..count];
        inbox.entries.reserve(count);
        let Some(reserved) = self.allocator.reserve(ring.settings.size, count)? else {
            return Ok(0);
        };
        inbox.entries.fill_from(requests.iter_mut().zip(reserved.buffers()).map(
            move |(request, buffer)| {
                *request = ReceiveRequest { id, sge: buffer.span().room() };
                Arrival { buffer, envelope: Envelope::default() }
            },
        ));
        self.counters.receive_doorbells += 1;
        // SAFETY: the inbox holds each buffer until it completes or the driver has let go.
        if let Err((posted, error)) = unsafe { self.driver.post_receives(target, requests) } {
            inbox.entries.truncate(inbox.entries.len() - (count - posted));
            self.fail(key, error.clone());
            return Err(error);
        }
        Ok(count)
    }

    /// Handles the run of one queue's receives at the front of this part of the last poll, and says
    /// how long it is.
    #[inline(never)]
    pub(super) fn complete_receives(&mut self, tag: Tag, part: Range<usize>) -> usize {
        self.complete_run(tag, part)
    }

    #[inline(always)]
    pub(super) fn complete_run(&mut self, tag: Tag, part: Range<usize>) -> usize {
        let Some(queue) = self.queues.tagged(tag) else { return 1 };
        let (completions, index) = (&self.completions[part.clone()], part.start);
        let (key, inbox) = (queue.key(), &mut queue.inbox);
        if inbox.ring.is_none() {
            self.complete_list(key, &{ self.completions[index] });
            return 1;
        }
        let entries = match completions {
            [_] => inbox.entries.only(inbox.arrived),
            _ => inbox.entries.from(inbox.arrived),
        };
        let count = match queue.sends.limits().datagrams {
            true => land::<true>(entries, completions),
            false => land::<false>(entries, completions),
        };
        inbox.arrived += count;
        self.counters.receives += count as u64;
        self.waiters.notify(&mut inbox.waiters);
        self.agenda.tell(queue.owner);
        if count == 0 || queue.failure().is_some() {
            self.complete_receive_of_failed(
                key,
                (count == 0).then_some(&{ self.completions[index] }),
            );
        }
        count.max(1)
    }

    #[cold]
    fn complete_receive_of_failed(&mut self, key: QueueKey, failed: Option<&Completion>) {
        if let Some(completion) = failed
            && self.queues[key].inbox.posted() > 0
        {
            self.note_failure(key, completion, true);
            let inbox = &mut self.queues[key].inbox;
            inbox.entries.remove(inbox.arrived);
        }
        self.check_stopped(key);
    }

    /// Frees the messages that have arrived and were not read.
    pub(super) fn discard_arrivals(&mut self, queue: QueueKey) {
        let inbox = &mut self.queues[queue].inbox;
        let count = std::mem::take(&mut inbox.arrived);
        (0..count).for_each(|_| drop(inbox.entries.pop_front()));
        self.note_taken(queue, count);
    }
}

/// Fills in entries from the successes of one queue at the front of `completions`, and counts them.
#[inline(always)]
fn land<const DATAGRAMS: bool>(
    entries: &mut [ManuallyDrop<Arrival>],
    completions: &[Completion],
) -> usize {
    let (id, most) = (completions[0].id, entries.len().min(completions.len()));
    let stranger = entries.iter_mut().zip(completions).position(|(entry, completion)| {
        if completion.id != id || completion.status != Status::SUCCESS {
            return true;
        }
        let entry = &mut **entry;
        let plain = !DATAGRAMS && completion.flags & Completion::HAS_IMMEDIATE == 0;
        if plain && completion.len as usize <= entry.buffer.capacity() {
            // The empty envelope that it was posted with says all there is to say.
            entry.buffer.set_received(completion.len as usize);
        } else {
            if !DATAGRAMS {
                crate::sync::unlikely();
            }
            entry.envelope = Envelope::of(completion);
            entry.buffer.set_received(entry.envelope.received_len());
        }
        false
    });
    stranger.unwrap_or(most)
}

#[cold]
fn no_ring() -> Error {
    Error::invalid(
        "this queue pair has no receive ring: build it with `receive_ring`, or call `recv_into`",
    )
}
