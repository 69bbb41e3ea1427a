//! One queue pair between two cards, for one-sided requests and the windows that admit the peer's.

use crate::{
    Result,
    address::{LocalKey, RemoteAddress},
    fabric::{Binding, MemoryWindow, Sge, Verb},
    memory::Memory,
    poller::Io,
    proto::transfer::{CardPair, Keys, LeaseId, Pages, RailId, Slice, Stretch, Window},
    qp::{Chain, Keeper, QueuePair, Refusal, Staged},
};
use std::{collections::VecDeque, ops::Range, ptr::NonNull, time::Instant};

/// The requests of a slice, which go with one doorbell and have one completion.
pub(super) const MOST_REQUESTS: usize = 256;
pub(super) const LONGEST_SLICE: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::connection) enum Direction {
    Read,
    Write,
}

/// A slice of the job with this number.
pub(super) struct Flight {
    pub job: u64,
    pub bytes: Range<u64>,
    sent_at: Instant,
}

impl Flight {
    fn len(&self) -> usize {
        (self.bytes.end - self.bytes.start) as usize
    }
}

/// What some requests were posted for.
pub(super) enum Task {
    Slice(Flight),
    Bind(LeaseId),
    Invalidate(LeaseId),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// At the end that dialled: the peer has its address, and has not answered.
    Offered,
    Connecting,
    /// The end that dialled tests it, and the other waits to hear how that went.
    Probing,
    Up,
}

pub(super) struct Rail {
    pub id: RailId,
    pub slot: u8,
    pub cards: CardPair,
    pub queue: QueuePair,
    pub stage: Stage,
    pub peer_has_stopped: bool,
    pub window: Window,
    /// Each with the count of requests up to its last.
    tasks: VecDeque<(u64, Task)>,
    /// Memory windows that are not bound. Making one is a system call.
    spare: Vec<MemoryWindow>,
    pub bytes: u64,
    /// A request other than its probe has succeeded.
    pub has_worked: bool,
}

/// The reads or writes of a slice.
struct Accesses<I>(I);

// SAFETY: only `Rail::post` stages them, whose caller keeps what they name.
unsafe impl<I: ExactSizeIterator<Item = (Verb, Sge)> + Clone> Staged for Accesses<I> {
    #[inline]
    fn count(&self) -> usize {
        self.0.len()
    }

    #[inline]
    fn stage(&self, chain: &mut Chain) -> Result<(), Refusal> {
        chain.add_checked(self.0.clone());
        Ok(())
    }

    fn keep(self, _: &mut Keeper<'_>) {}
}

/// A request for each of a lease's bindings.
struct OnWindows<'a>(&'a [Binding], fn(&Binding) -> Verb);

// SAFETY: as for `Accesses`.
unsafe impl Staged for OnWindows<'_> {
    fn count(&self) -> usize {
        self.0.len()
    }

    fn stage(&self, chain: &mut Chain) -> Result<(), Refusal> {
        self.0.iter().map(self.1).try_for_each(|verb| chain.add_window_request(verb))
    }

    fn keep(self, _: &mut Keeper<'_>) {}
}

impl Rail {
    pub fn new(id: RailId, slot: u8, cards: CardPair, queue: QueuePair, stage: Stage) -> Self {
        let (peer_has_stopped, tasks, spare, bytes, has_worked) = Default::default();
        let window = Window::new(256 << 10..=4 * LONGEST_SLICE);
        Self {
            id,
            slot,
            cards,
            queue,
            stage,
            peer_has_stopped,
            window,
            tasks,
            spare,
            bytes,
            has_worked,
        }
    }

    #[inline]
    pub fn member(&self) -> u8 {
        self.cards.0
    }

    #[inline]
    pub fn is_up(&self) -> bool {
        self.stage == Stage::Up && self.queue.is_ready()
    }

    /// Whether it takes a slice now. Short chains would cost a doorbell each.
    #[inline]
    pub fn has_room(&self) -> bool {
        let sends = &self.queue.sends;
        self.window.has_room() && (sends.room() >= MOST_REQUESTS || sends.outstanding() == 0)
    }

    /// # Safety
    /// What the requests name stays valid until `task` is [done](Self::next_done), or the rail has stopped.
    #[inline]
    unsafe fn post(&mut self, io: &mut Io, requests: impl Staged, task: Task) {
        // SAFETY: the caller's promise is the same.
        let is_taken = unsafe { self.queue.push(io, &requests) }.is_ok();
        // Only a queue pair that has failed refuses them, and its tasks then end with it.
        self.tasks.push_back((if is_taken { self.queue.sends.queued() } else { u64::MAX }, task));
        self.queue.ring_doorbell(io);
    }

    /// Posts a slice that lies within `memory`, whose key here is `key`, and within `keys`.
    ///
    /// # Safety
    /// The caller has a claim on those bytes, and keeps it until the slice is done or the rail has stopped.
    #[inline]
    pub unsafe fn post_slice(
        &mut self,
        io: &mut Io,
        (job, direction, now): (u64, Direction, Instant),
        (pages, slice): (&Pages, Slice),
        (memory, key): (&Memory, LocalKey),
        keys: &Keys,
    ) {
        let (start, remote_start, keys) = (memory.address, keys.address, &keys.keys[..]);
        let request = move |Stretch { local, remote, len }| {
            let sge = Sge { address: start + local, len, key };
            let address = RemoteAddress::new(remote_start.wrapping_add(remote));
            (address, keys[(remote / Keys::STRIDE) as usize], sge)
        };
        self.window.on_send(slice.len());
        let requests = pages.stretches(&slice).map(request);
        let task = Task::Slice(Flight { job, bytes: slice.bytes.clone(), sent_at: now });
        let write = |(address, key, sge)| (Verb::Write { address, key }, sge);
        let read = |(address, key, sge)| (Verb::Read { address, key }, sge);
        // SAFETY: the caller's promise.
        unsafe {
            match direction {
                Direction::Write => self.post(io, Accesses(requests.map(write)), task),
                Direction::Read => self.post(io, Accesses(requests.map(read)), task),
            }
        }
    }

    pub fn take_window(&mut self, io: &mut Io) -> Result<MemoryWindow> {
        let made = || io.driver.create_window(self.queue.live_id()?);
        self.spare.pop().map_or_else(made, Ok)
    }

    pub fn give_back(&mut self, windows: impl Iterator<Item = MemoryWindow>) {
        self.spare.extend(windows);
    }

    /// # Safety
    /// The bindings stay where they are, and their memory may be used as they allow, until they have been
    /// invalidated or the rail has stopped.
    pub unsafe fn bind(&mut self, io: &mut Io, lease: LeaseId, bindings: &[Binding]) {
        let requests = OnWindows(bindings, |binding| Verb::Bind(NonNull::from(binding)));
        // SAFETY: the caller's promise.
        unsafe { self.post(io, requests, Task::Bind(lease)) }
    }

    pub fn invalidate(&mut self, io: &mut Io, lease: LeaseId, bindings: &[Binding]) {
        let requests = OnWindows(bindings, |binding| Verb::Invalidate(binding.window.next_key()));
        // SAFETY: they name no memory.
        unsafe { self.post(io, requests, Task::Invalidate(lease)) }
    }

    /// The oldest task, if all its requests have succeeded.
    #[inline]
    pub fn next_done(&mut self, now: Instant) -> Option<Task> {
        self.tasks.front().filter(|(end, _)| *end <= self.queue.sends.succeeded())?;
        let (_, task) = self.tasks.pop_front()?;
        if let Task::Slice(flight) = &task {
            self.window.on_delivery(flight.len(), now.saturating_duration_since(flight.sent_at));
            self.bytes += flight.len() as u64;
        }
        self.has_worked = true;
        Some(task)
    }

    /// The slices of one that has stopped, which may or may not have landed.
    pub fn into_flights(self) -> impl Iterator<Item = Flight> {
        self.tasks.into_iter().filter_map(|(_, task)| match task {
            Task::Slice(flight) => Some(flight),
            _ => None,
        })
    }
}
