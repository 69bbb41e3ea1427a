//! A driver's completion queues: room in them, polling them, and being woken by them.

use super::{
    context::{Context, limit},
    handle::{Owned, Plain, check, is_empty, is_unsupported, set_nonblocking},
    mailbox::Tag,
    notices::Subscription,
    sys::*,
    thread_domain::ThreadDomain,
    watch::{Source, Watch},
};
use crate::{
    Error, Result,
    fabric::{Completion, Selector},
};
use std::{
    collections::VecDeque,
    ffi::c_int,
    io,
    mem::offset_of,
    os::fd::BorrowedFd,
    ptr::{NonNull, null_mut},
    sync::Arc,
    time::{Duration, Instant},
};

macro_rules! assert_same_offsets {
    ($($ours:ident = $theirs:ident),*) => {
        const _: () = {
            assert!(size_of::<Completion>() == size_of::<ibv_wc>());
            assert!(align_of::<Completion>() == align_of::<ibv_wc>());
            $(assert!(offset_of!(Completion, $ours) == offset_of!(ibv_wc, $theirs));)*
        };
    };
}
assert_same_offsets! {
    id = wr_id, status = status, opcode = opcode, vendor_error = vendor_err, len = byte_len,
    immediate = imm_data_invalidated_rkey_union, queue_number = qp_num, source_number = src_qp,
    flags = wc_flags, pkey_index = pkey_index, source_lid = slid, service_level = sl,
    path_bits = dlid_path_bits
}

/// Shared queues start small, as they count as locked memory, and each new one is twice the last.
/// Cards round a size up to one below a power of two.
const SHARED_SIZES: (usize, usize) = (1023, 65535);
/// After so many empty polls in a row a queue is cold.
const COLD_AFTER: u32 = 512;
/// While the hot queues have work, one poll in so many also looks at a cold one.
const COLD_PERIOD: usize = 32;
/// The shortest and the longest sleep on a card that cannot wake its poller.
const NAPS: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(20));

pub(super) const CANNOT_BE_POLLED: &str = "its completion queue cannot be polled";

/// Entries set aside in one completion queue.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub tag: Tag,
    pub raw: NonNull<ibv_cq>,
    entries: usize,
}

// SAFETY: the pointer is only handed to libibverbs, which is thread-safe.
unsafe impl Send for Room {}

struct Queue {
    handle: Owned<ibv_cq>,
    empty_polls: u32,
    /// Notification was asked for, and its event has not been taken.
    armed: bool,
    /// Why it is of no more use.
    failure: Option<String>,
    is_shared: bool,
    tag: Tag,
    capacity: usize,
    reserved: usize,
}

impl Queue {
    fn poll(&mut self, into: &mut [Completion], failed: &mut Vec<Tag>) -> usize {
        usize::try_from(self.ask(into)).unwrap_or_else(|_| self.fail(failed))
    }

    /// Polls, and gives the provider's status.
    #[inline(always)]
    fn ask(&self, into: &mut [Completion]) -> c_int {
        // SAFETY: the queue is live; a `Completion` is laid out as an `ibv_wc`, and any bits will
        // do for it. A length that wraps only asks for less.
        unsafe { ibv_poll_cq(self.handle.as_ptr(), into.len() as i32, into.as_mut_ptr().cast()) }
    }

    #[cold]
    fn fail(&mut self, failed: &mut Vec<Tag>) -> usize {
        if self.failure.is_none() {
            self.failure = Some(CANNOT_BE_POLLED.into());
            failed.push(self.tag);
        }
        0
    }
}

pub(super) struct Completions {
    /// The first `hot` are polled every time, the rest in rotation.
    queues: Vec<Queue>,
    hot: usize,
    polls: usize,
    /// So many more polls may look at the first queue alone, while it has work.
    direct_polls: isize,
    next_cold: usize,
    /// Taken out of their queues early. They are older than what is still there.
    early: VecDeque<Completion>,
    /// Queues whose polling has failed, for the driver to take.
    pub failed: Vec<Tag>,
    /// Whether anything has completed since the last arming.
    was_active: bool,
    nap: Duration,
    deadline: Option<Instant>,
    /// `None` on a card that cannot notify. Dropped in this order.
    watch: Option<Watch>,
    channel: Option<Owned<ibv_comp_channel>>,
    /// The completion vector, if the user has chosen it.
    vector: Option<u16>,
    /// It is made with the first queue, as a card has few.
    pub thread_domain: Option<ThreadDomain>,
    context: Arc<Context>,
}

impl Completions {
    pub fn new(
        context: &Arc<Context>,
        selector: &Arc<Selector>,
        vector: Option<u16>,
    ) -> Result<Self> {
        let (name, last) = (&context.name, context.completion_vectors() - 1);
        if let Some(vector) = vector.filter(|&vector| usize::from(vector) > last) {
            let message = format!("the completion vector is {vector}, but {name} has 0 to {last}");
            return Err(crate::Error::invalid(message));
        }
        let failed = |cause| context.error("create a completion channel", cause);
        // SAFETY: the context is live, and the channel is new.
        let channel = match unsafe { Owned::new(ibv_create_comp_channel(context.handle.as_ptr())) }
        {
            Err(cause) if is_unsupported(&cause) => None,
            channel => Some(channel.map_err(failed)?),
        };
        // SAFETY: the channel keeps its descriptor open, and is dropped after the watch.
        let watch = channel.as_ref().map(|channel| unsafe {
            let fd = BorrowedFd::borrow_raw((*channel.as_ptr()).fd);
            set_nonblocking(fd).map_err(failed)?;
            Watch::new(selector, fd, Source::Completions)
        });
        Ok(Self {
            queues: Vec::new(),
            vector,
            hot: 0,
            polls: 0,
            direct_polls: 0,
            next_cold: 0,
            early: VecDeque::new(),
            failed: Vec::new(),
            was_active: false,
            nap: NAPS.0,
            deadline: None,
            watch: watch.transpose()?,
            channel,
            thread_domain: None,
            context: Arc::clone(context),
        })
    }

    /// Sets room aside in a queue that others share, so that none can overrun.
    pub fn share(&mut self, entries: usize, mail: &Subscription) -> Result<Room> {
        let shared = |queue: &Queue| queue.is_shared && queue.failure.is_none();
        let fits = |queue: &Queue| shared(queue) && queue.capacity - queue.reserved >= entries;
        if let Some(index) = self.queues.iter().position(fits) {
            return Ok(self.reserve(index, entries));
        }
        let largest =
            self.queues.iter().filter(|queue| shared(queue)).map(|queue| queue.capacity).max();
        let generous = (largest.unwrap_or(0) * 2 + 1)
            .clamp(SHARED_SIZES.0, SHARED_SIZES.1)
            .min(limit(self.context.attributes.max_cqe));
        let index = match self.create(generous.max(entries), mail) {
            Err(_) if generous > entries => self.create(entries, mail),
            outcome => outcome,
        }?;
        self.queues[index].is_shared = true;
        Ok(self.reserve(index, entries))
    }

    /// Makes a queue for one user.
    pub fn dedicate(&mut self, entries: usize, mail: &Subscription) -> Result<Room> {
        let index = self.create(entries, mail)?;
        Ok(self.reserve(index, entries))
    }

    fn reserve(&mut self, index: usize, entries: usize) -> Room {
        let queue = &mut self.queues[index];
        queue.reserved += entries;
        Room { tag: queue.tag, raw: queue.handle.raw(), entries }
    }

    fn create(&mut self, capacity: usize, mail: &Subscription) -> Result<usize> {
        let (tag, context) = (mail.new_tag(), self.context.handle.as_ptr());
        // Pollers should not share an interrupt, nor should the first ones of all processes.
        let in_turn =
            (std::process::id() as usize + mail.index()) % self.context.completion_vectors();
        let vector = self.vector.map_or(in_turn as i32, i32::from);
        if self.queues.is_empty() && self.thread_domain.is_none() {
            self.thread_domain = ThreadDomain::new(&self.context);
        }
        let size = capacity.try_into().unwrap_or(i32::MAX);
        let (domain, cq_context) = (self.thread_domain.as_ref(), tag.as_context());
        // SAFETY: the context, the channel and the thread domain outlive the new queue.
        let create = |channel, vector: i32| unsafe {
            let (cqe, comp_vector) = (size as u32, vector as u32);
            let wish =
                ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Plain::zeroed() };
            let plain = || Owned::new(ibv_create_cq(context, size, cq_context, channel, vector));
            domain.and_then(|domain| domain.create_cq(wish)).map_or_else(plain, Ok)
        };
        let handle = match self.watch.as_ref().and(self.channel.as_ref()) {
            None => create(null_mut(), 0),
            Some(channel) => create(channel.as_ptr(), vector).or_else(|cause| {
                if !is_unsupported(&cause) {
                    return Err(cause);
                }
                create(null_mut(), 0).inspect(|_| self.watch = None)
            }),
        };
        let handle = handle.map_err(|cause| {
            let attempt = format!("create a completion queue of {capacity} entries");
            self.context.pinning_error(attempt, cause)
        })?;
        self.queues.push(Queue {
            handle,
            empty_polls: 0,
            armed: false,
            failure: None,
            is_shared: false,
            tag,
            capacity,
            reserved: 0,
        });
        (self.hot, self.direct_polls) = (self.hot.max(1), 0);
        Ok(self.queues.len() - 1)
    }

    /// Gives room back once its user is destroyed, and frees a queue that nobody uses.
    pub fn release(&mut self, room: Room) {
        // Some providers leave a destroyed queue pair's completions in place.
        self.take_early(room.tag);
        let Some(index) = self.position(room.tag) else { return };
        self.queues[index].reserved -= room.entries;
        if self.queues[index].reserved == 0 {
            self.queues.remove(index);
            self.hot -= usize::from(index < self.hot);
            self.hot = self.hot.max(1).min(self.queues.len());
        }
    }

    /// Notes that the card has given up on a queue, which need not make polling it fail.
    pub fn condemn(&mut self, tag: Tag, reason: &str) {
        if let Some(index) = self.position(tag) {
            self.queues[index].failure.get_or_insert_with(|| reason.into());
        }
    }

    pub fn failure(&self, tag: Tag) -> Option<&str> {
        self.queues[self.position(tag)?].failure.as_deref()
    }

    fn position(&self, tag: Tag) -> Option<usize> {
        self.queues.iter().position(|queue| queue.tag == tag)
    }

    /// Empties one queue now, keeping its completions for [`Self::give_early`].
    pub fn take_early(&mut self, tag: Tag) {
        if let Some(index) = self.position(tag) {
            self.empty(index);
        }
    }

    /// Likewise for every queue.
    pub fn take_all_early(&mut self) {
        (0..self.queues.len()).for_each(|index| self.empty(index));
    }

    fn empty(&mut self, index: usize) {
        let mut batch = [Completion::default(); 32];
        // This ends, since nothing is posted meanwhile.
        while let count @ 1.. = self.queues[index].poll(&mut batch, &mut self.failed) {
            self.early.extend(&batch[..count]);
        }
    }

    /// Hands out what was taken early. [`Self::poll`] must wait until there is none.
    pub fn give_early(&mut self, into: &mut [Completion]) -> usize {
        let count = into.len().min(self.early.len());
        into.iter_mut().zip(self.early.drain(..count)).for_each(|(slot, early)| *slot = early);
        count
    }

    pub fn has_early(&self) -> bool {
        !self.early.is_empty()
    }

    /// Polls the one busy queue and gives the provider's status, unless [`Self::poll`] is due.
    /// Anything but a count above 0 goes to [`Self::note_nothing`].
    #[inline(always)]
    pub fn poll_directly(&mut self, into: &mut [Completion]) -> Option<c_int> {
        self.direct_polls -= 1;
        if self.direct_polls < 0 {
            return None;
        }
        let status = self.queues.first()?.ask(into);
        if status > 0 {
            self.was_active = true;
        }
        Some(status)
    }

    /// Notes a direct poll that brought nothing, and says whether other queues are still to be asked.
    #[inline(always)]
    pub fn note_nothing(&mut self, status: c_int) -> bool {
        if status < 0 {
            self.queues[0].fail(&mut self.failed);
        }
        let others = self.queues.len() > 1;
        if others {
            self.direct_polls = 0;
        }
        others
    }

    /// Polls the hot queues, and perhaps a cold one.
    #[inline]
    pub fn poll(&mut self, into: &mut [Completion]) -> usize {
        let count = match &mut self.queues[..] {
            [only] => only.poll(into, &mut self.failed),
            _ => self.poll_several(into),
        };
        self.was_active |= count > 0;
        self.direct_polls = 0;
        if self.queues.len() == 1 {
            self.direct_polls = isize::MAX;
        } else if self.hot == 1 && count > 0 {
            // Up to the next turn of a cold queue.
            let skipped = COLD_PERIOD - 1 - self.polls % COLD_PERIOD;
            (self.direct_polls, self.polls) = (skipped as isize, self.polls + skipped);
        }
        count
    }

    #[inline(never)]
    fn poll_several(&mut self, into: &mut [Completion]) -> usize {
        self.polls = self.polls.wrapping_add(1);
        // A cold queue goes first on its turn, or busy hot ones could leave it no space.
        let is_cold_turn = self.polls.is_multiple_of(COLD_PERIOD);
        let mut count = if is_cold_turn { self.poll_cold(into) } else { 0 };
        let mut cooled = None;
        let mut index = if self.hot > 1 { self.polls % self.hot } else { 0 };
        for _ in 0..self.hot {
            if count == into.len() {
                break;
            }
            let queue = &mut self.queues[index];
            let found = queue.poll(&mut into[count..], &mut self.failed);
            queue.empty_polls = if found > 0 { 0 } else { queue.empty_polls.saturating_add(1) };
            if queue.empty_polls > COLD_AFTER {
                cooled = Some(index);
            }
            count += found;
            index = if index + 1 == self.hot { 0 } else { index + 1 };
        }
        if let Some(index) = cooled.filter(|_| self.hot > 1) {
            self.hot -= 1;
            self.queues.swap(index, self.hot);
        }
        if count == 0 { self.poll_cold(into) } else { count }
    }

    #[inline(never)]
    fn poll_cold(&mut self, into: &mut [Completion]) -> usize {
        self.next_cold += 1;
        if !(self.hot..self.queues.len()).contains(&self.next_cold) {
            self.next_cold = self.hot;
        }
        self.poll_and_heat(self.next_cold, into)
    }

    fn poll_and_heat(&mut self, index: usize, into: &mut [Completion]) -> usize {
        let count =
            self.queues.get_mut(index).map_or(0, |queue| queue.poll(into, &mut self.failed));
        if count > 0 {
            self.heat(index);
        }
        count
    }

    fn heat(&mut self, index: usize) {
        self.queues[index].empty_polls = 0;
        if index >= self.hot {
            self.queues.swap(index, self.hot);
            self.hot += 1;
        }
    }

    /// Polls until something is found or every queue is known to be empty.
    pub fn poll_all(&mut self, into: &mut [Completion]) -> usize {
        let mut count = self.poll(into);
        if self.queues.len() > 1 {
            for index in self.hot..self.queues.len() {
                if count < into.len() {
                    count += self.poll_and_heat(index, &mut into[count..]);
                }
            }
        }
        self.was_active |= count > 0;
        count
    }

    /// Asks every queue to notify, or on a card that cannot, sets the time of the next look.
    pub fn arm(&mut self) -> Result<(), Error> {
        if self.watch.is_some() {
            match self.request_notification() {
                Err(cause) if is_unsupported(&cause) => self.watch = None,
                outcome => {
                    return outcome
                        .map_err(|cause| self.context.error("arm a completion queue", cause));
                }
            }
        }
        let was_active = std::mem::take(&mut self.was_active);
        self.nap = if was_active { NAPS.0 } else { NAPS.1.min(self.nap * 2) };
        self.deadline = (!self.queues.is_empty()).then(|| Instant::now() + self.nap);
        Ok(())
    }

    fn request_notification(&mut self) -> io::Result<()> {
        for queue in self.queues.iter_mut().filter(|queue| !queue.armed && queue.failure.is_none())
        {
            // SAFETY: the queue is live.
            check(unsafe { ibv_req_notify_cq(queue.handle.as_ptr(), 0) })?;
            queue.armed = true;
        }
        Ok(())
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn note_time(&mut self, now: Instant) {
        self.deadline.take_if(|deadline| *deadline <= now);
    }

    /// Takes and acknowledges the channel's events. Only the library may read the descriptor.
    pub fn take_notifications(&mut self) {
        let Some(channel) = self.channel.as_ref().map(Owned::as_ptr) else { return };
        // Each queue has one event at most, so with one queue no read comes back empty.
        for _ in 0..self.queues.len().max(1) {
            let (mut raw, mut unused) = (null_mut(), null_mut());
            // SAFETY: the channel is live.
            match check(unsafe { ibv_get_cq_event(channel, &mut raw, &mut unused) }) {
                Ok(()) => {}
                Err(cause) if is_empty(&cause) => return,
                Err(cause) => {
                    crate::log::warn!(%cause, "the completion channel failed; polling on a timer");
                    self.watch = None;
                    return self.context.read_events();
                }
            }
            // SAFETY: the unacknowledged event keeps its queue alive.
            unsafe { ibv_ack_cq_events(raw, 1) };
            if let Some(index) = self.queues.iter().position(|queue| queue.handle.as_ptr() == raw) {
                self.queues[index].armed = false;
                self.heat(index);
            }
        }
    }

    /// In a forked child: forgets the queues, since polling them would rob the parent.
    pub fn disown(&mut self) {
        self.queues.clear();
        self.hot = 0;
    }
}
