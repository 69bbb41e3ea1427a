//! Receives from the pool: a ring of posted buffers that is refilled in chains.

use super::{
    envelope::{Arrival, Envelope},
    fifo::Fifo,
};
use crate::{
    Error, ErrorKind, Result,
    buffers::Buffer,
    error::ByteSize,
    fabric::{Completion, QueueId, ReceiveRequest, ReceiveTarget, Sge, Status},
    poller::{Io, QueueKind, Tag},
};
use std::mem::ManuallyDrop;

#[derive(Clone, Copy, Debug)]
pub(crate) struct RingSettings {
    /// Each buffer's capacity, with the GRH's room for datagrams.
    pub size: usize,
    /// The most buffers posted; with a `refill`, the most that are posted or unread.
    pub depth: usize,
    /// So many are posted together, as soon as they are missing. With `None` the owner posts them.
    pub refill: Option<usize>,
    /// A queue pair's first buffers are registered beside a pool that has no room for them.
    pub is_vital: bool,
}

/// When a ring that refills itself needs buffers.
pub(super) struct Refill {
    pub settings: RingSettings,
    /// A refill is due with no more than this posted or unread.
    low: Option<usize>,
    scheduled: bool,
    pub starved: bool,
    /// Why the last refill got nothing, if waiting will not help.
    pub error: Option<Error>,
}

impl Refill {
    pub fn new(settings: RingSettings) -> Self {
        let low = settings.refill.map(|batch| settings.depth - batch);
        Self { settings, low, scheduled: false, starved: false, error: None }
    }

    /// Notes that `held` buffers are posted or unread, and says whether to refill now. That is left
    /// to the next turn, so that the reader gets its message first, unless half of the ring is gone.
    #[inline]
    pub fn is_urgent(&mut self, io: &mut Io, tag: Tag, held: usize) -> bool {
        if self.low.is_none_or(|low| held > low) {
            return false;
        }
        if !std::mem::replace(&mut self.scheduled, true) {
            io.resume_soon(tag);
        }
        held * 2 < self.settings.depth
    }

    /// How many buffers to post in a refill.
    pub fn missing(&mut self, held: usize) -> usize {
        self.scheduled = false;
        let is_due = std::mem::take(&mut self.starved) || self.low.is_some_and(|low| held <= low);
        if is_due { self.settings.depth - held } else { 0 }
    }

    /// If the pool gave less than was `missing`, the refill goes on when memory comes back.
    pub fn note_outcome(&mut self, io: &mut Io, tag: Tag, missing: usize, posted: Result<usize>) {
        if posted.as_ref().ok() != Some(&missing) {
            self.starved = true;
            io.resume_on_wakeup(tag);
        }
        self.error = posted.err();
    }
}

/// Fills a new ring that refills itself, with `post`, or fails.
pub(super) fn fill(
    io: &mut Io,
    settings: RingSettings,
    mut post: impl FnMut(&mut Io, usize) -> Result<usize>,
) -> Result<()> {
    let depth = if settings.refill.is_some() { settings.depth } else { return Ok(()) };
    let posted = post(io, depth)?;
    if posted == depth || post(io, 1)? + posted == depth {
        return Ok(());
    }
    let (size, limit) = (ByteSize(settings.size), ByteSize(io.allocator.limit()));
    let origin = match io.allocator.fabric().info().capabilities.locks_memory {
        true => ", which by default follows the locked-memory limit (`ulimit -l`)",
        false => "",
    };
    let message = format!(
        "cannot post {depth} receive buffers of {size}: the pool's {limit} have room for {posted} \
         now. Lower the receive depth, or raise the pool's limit{origin}"
    );
    Err(Error::new(ErrorKind::PoolExhausted, message))
}

/// Posts up to `count` buffers in as few chains as the pool allows. `post_chain` takes all or none.
pub(super) fn post_in_chains(
    count: usize,
    mut post_chain: impl FnMut(usize) -> Result<usize>,
) -> Result<usize> {
    let (mut posted, mut step) = (0, count);
    while posted < count && step > 0 {
        step = step.min(count - posted);
        match post_chain(step) {
            Ok(taken @ 1..) => posted += taken,
            Err(error) if step == 1 && posted == 0 => return Err(error),
            Ok(0) | Err(_) => step /= 2,
        }
    }
    Ok(posted)
}

/// A queue pair's messages in pool buffers.
#[derive(Default)]
pub(super) struct Inbox {
    /// First the messages that have arrived, then the buffers that the device still has.
    entries: Fifo<Arrival>,
    arrived: usize,
}

impl Inbox {
    #[inline]
    pub fn arrived(&self) -> usize {
        self.arrived
    }

    #[inline]
    pub fn posted(&self) -> usize {
        self.entries.len() - self.arrived
    }

    #[inline]
    pub fn held(&self) -> usize {
        self.entries.len()
    }

    /// Adds a message that came through a shared queue.
    #[inline]
    pub fn push(&mut self, arrival: Arrival) {
        self.entries.push_back(arrival);
        self.arrived += 1;
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Arrival> {
        self.arrived = self.arrived.checked_sub(1)?;
        self.entries.pop_front()
    }

    #[inline]
    pub fn take<T>(
        &mut self,
        limit: usize,
        to: &mut Vec<T>,
        mut convert: impl FnMut(Arrival) -> T,
    ) -> usize {
        let count = self.arrived.min(limit);
        self.arrived -= count;
        self.entries.take_front(count, |run| to.extend(run.map(&mut convert)));
        count
    }

    /// Takes `buffers`, and puts their requests into `requests` for the [`Self::post`] that must follow.
    #[inline]
    pub fn stage(
        &mut self,
        requests: &mut Vec<ReceiveRequest>,
        tag: Tag,
        buffers: impl ExactSizeIterator<Item = Buffer>,
    ) {
        let id = tag.work_id(QueueKind::Receive, 0);
        requests.resize(buffers.len(), ReceiveRequest { id, sge: Sge::EMPTY });
        self.entries.fill_from(requests.iter_mut().zip(buffers).map(move |(request, buffer)| {
            *request = ReceiveRequest { id, sge: buffer.span().room() };
            Arrival { buffer, envelope: Envelope::default() }
        }));
    }

    /// Posts what was staged, and frees those that the device refuses.
    pub fn post(&mut self, io: &mut Io, queue: QueueId) -> Result<()> {
        let requests = &io.receive_requests;
        io.counters.receive_doorbells += 1;
        // SAFETY: the inbox holds each buffer until it completes or the device has let go.
        let posted = unsafe { io.driver.post_receives(ReceiveTarget::Queue(queue), requests) };
        posted.map_err(|(posted, error)| {
            self.entries.truncate(self.entries.len() - (requests.len() - posted));
            error
        })
    }

    /// Takes the successes of this queue from the front of `completions`, and counts them.
    #[inline]
    pub fn complete(&mut self, completions: &[Completion], datagrams: bool) -> usize {
        let count = match (completions, datagrams) {
            ([_], false) => land::<false>(self.entries.only(self.arrived), completions),
            (_, false) => land::<false>(self.entries.from(self.arrived), completions),
            (_, true) => land::<true>(self.entries.from(self.arrived), completions),
        };
        self.arrived += count;
        count
    }

    /// Frees the oldest posted buffer, whose receive has failed.
    pub fn drop_oldest_posted(&mut self) {
        self.entries.remove(self.arrived);
    }

    /// Frees the posted buffers, which the device no longer touches.
    pub fn release(&mut self) {
        self.entries.truncate(self.arrived);
    }
}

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
