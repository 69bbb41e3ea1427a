//! Slices that no card carries. They go in the connection's frames, and their receiver copies them
//! into place under the poller's lock, so a lease or a read that has ended gets nothing more.

use super::{
    job::JobId,
    jobs::Jobs,
    leases::{Leases, Lent},
    rail::Direction,
    route::{Route, refused},
};
use crate::{
    Result,
    address::LocalKey,
    buffers::{Allocator, Buffer},
    copy::{RawSlice, copy_shared, prefetch, prefetch_for_write},
    fabric::{Access, QueueId},
    memory::Memory,
    poller::Io,
    proto::{
        connection::Violation,
        transfer::{
            Channel, Frame, LeaseId, Record, Slice, SliceId, Source, Stretch, Stretches, Window,
        },
    },
};
use std::{collections::VecDeque, time::Instant};

/// What the connection's frames go over.
#[derive(Clone, Copy)]
pub(in crate::connection) enum Way {
    Card,
    /// The peer of this queue pair can map memory, so frames need only name it.
    Shm(QueueId),
    Stream,
}

impl Way {
    fn window(self) -> Window {
        Window::new(match self {
            Self::Card => 64 << 10..=128 << 10,
            Self::Shm(_) => 1 << 20..=1 << 20,
            Self::Stream => 128 << 10..=8 << 20,
        })
    }

    /// The most bytes and stretches of a slice.
    fn limits(self, wanted: usize) -> (usize, usize) {
        match self {
            Self::Card => Frame::SMALL_SLICE,
            _ => (Frame::SLICE.0.min(wanted), Frame::SLICE.1),
        }
    }
}

/// A frame that is about to leave. It names claimed bytes, and so is used up before the next call.
#[derive(Default)]
pub(in crate::connection) struct Outgoing {
    pub(super) head: Vec<u8>,
    /// After two places for the header and the head.
    body: Vec<RawSlice>,
}

impl Outgoing {
    pub(super) fn clear(&mut self) {
        self.body.clear();
        self.body.extend([RawSlice::default(); 2]);
    }

    /// The payload, after a place for its header.
    pub fn slices(&mut self) -> &mut [RawSlice] {
        self.body[..2].copy_from_slice(&[
            RawSlice::default(),
            RawSlice::new(self.head.as_ptr(), self.head.len()),
        ]);
        &mut self.body
    }

    pub fn len(&self) -> usize {
        self.head.len() + RawSlice::total_len(&self.body[2..])
    }

    /// A copy of the payload.
    pub fn copy_to_buffer(&mut self, allocator: &Allocator) -> Result<Buffer> {
        let len = self.len();
        let mut buffer = allocator.take_for_copy(len)?;
        // SAFETY: it was made of claimed bytes, and nothing has ended a claim since.
        unsafe { RawSlice::copy_end(self.slices(), buffer.grow(len)) };
        Ok(buffer)
    }

    /// Takes claimed bytes of `memory`, and says how the peer finds them. `None` means that they are too
    /// many for a queue pair's frame. Offsets count from `start`.
    fn take(
        &mut self,
        (io, way): (&mut Io, Way),
        (memory, start): (&Memory, u64),
        stretches: impl Iterator<Item = (u64, u32)>,
    ) -> Option<(Source<'static>, Option<Buffer>)> {
        self.clear();
        self.body
            .extend(stretches.map(|(at, len)| RawSlice::new(memory.at(start + at), len as usize)));
        let (count, len) = (self.body.len() - 2, RawSlice::total_len(&self.body));
        let is_small = len <= Frame::SMALL_SLICE.0 && count <= Frame::SMALL_SLICE.1;
        let queue = match way {
            _ if is_small || matches!(way, Way::Stream) => {
                return Some((Source::Inline(&[]), None));
            }
            Way::Shm(queue) => queue,
            _ => return None,
        };
        let share = |io: &mut Io, key: &LocalKey| io.driver.share(queue, None, *key);
        let shared = match memory.on(queue.member()).map(|it| it.key).filter(|key| share(io, key)) {
            Some(key) => (Source::InPlace(key, memory.address + start), None),
            None => {
                let mut staged = io.allocator.take_spare(len)?;
                let known =
                    io.allocator.fabric().registered_with(queue.member(), staged.local_key());
                let key = Some(known.ok()?.key).filter(|key| share(io, key))?;
                // SAFETY: the caller has a claim on these bytes.
                unsafe { RawSlice::copy_end(&self.body, staged.grow(len)) };
                (Source::Staged(key, staged.as_ptr().addr() as u64), Some(staged))
            }
        };
        self.clear();
        Some(shared)
    }
}

/// A slice of this end's that awaits its answer.
struct Flight {
    id: SliceId,
    job: JobId,
    direction: Direction,
    slice: Slice,
    sent_at: Instant,
    _staged: Option<Buffer>,
    /// The bytes that were copied from the lender's memory, for which it has yet to vouch.
    copied: Option<u32>,
}

struct Get {
    id: SliceId,
    lease: LeaseId,
    stretches: Vec<Stretch>,
}

#[derive(Default)]
pub(super) struct Copies {
    /// Made anew for each path.
    window: Option<Window>,
    flights: VecDeque<Flight>,
    made: u64,
    /// The peer's reads that wait for an answer, and the answers that it has yet to copy.
    gets: VecDeque<Get>,
    served: VecDeque<(SliceId, LeaseId, Option<Buffer>)>,
}

impl Copies {
    /// The old path brings nothing more, so all that was under way on it starts again.
    pub fn restart(&mut self, jobs: &mut Jobs) {
        for Flight { job, slice, .. } in std::mem::take(&mut self.flights).into_iter().rev() {
            jobs.on_landed(job, slice.bytes.clone(), slice.bytes.start);
        }
        *self = Self { made: self.made, ..Self::default() };
    }

    /// The connection has failed, and nothing will be answered.
    pub fn discard(&mut self) {
        *self = Self::default();
    }

    pub fn has_frames(&self, jobs: &Jobs) -> bool {
        !self.gets.is_empty() || (jobs.has_queued(Route::Frames) && self.has_room())
    }

    /// Whether the peer may yet copy a slice out of this end's memory, or owes an answer for one.
    pub fn has_flights(&self) -> bool {
        !self.flights.is_empty()
    }

    fn has_room(&self) -> bool {
        self.flights.len() < Frame::MOST_SLICES && self.window.as_ref().is_none_or(Window::has_room)
    }

    /// Makes the frame of this end's next slice, if there is one.
    pub fn request(
        &mut self,
        io: &mut Io,
        way: Way,
        jobs: &mut Jobs,
        out: &mut Outgoing,
    ) -> Option<()> {
        let job = self.has_room().then(|| jobs.front(Route::Frames))??;
        let (order, memory) = jobs.moving(job)?;
        let window = self.window.get_or_insert_with(|| way.window());
        let mut slice = jobs.peek(job, way.limits(window.slice_len()))?;
        let (mut source, mut staged) = (None, None);
        out.clear();
        while order.direction == Direction::Write && source.is_none() {
            let local = order.pages.stretches(&slice).map(|it| (it.local, it.len));
            match out.take((io, way), (memory, 0), local) {
                Some(taken) => (source, staged) = (Some(taken.0), taken.1),
                None => slice = jobs.peek(job, Frame::SMALL_SLICE)?,
            }
        }
        self.made += 1;
        let (id, direction) = (SliceId(self.made), order.direction);
        Frame::request(&mut out.head, (id, order.lease), order.pages.stretches(&slice), source);
        jobs.take_for_frames(job, &slice, matches!(source, Some(Source::InPlace(..))));
        window.on_send(slice.len());
        let sent_at = Instant::now();
        self.flights.push_back(Flight {
            id,
            job,
            direction,
            slice,
            sent_at,
            _staged: staged,
            copied: None,
        });
        Some(())
    }

    /// Makes the frame that answers the peer's oldest read, if there is one.
    pub fn serve(
        &mut self,
        io: &mut Io,
        way: Way,
        leases: &Leases,
        channel: &mut Channel,
        out: &mut Outgoing,
    ) -> Option<()> {
        loop {
            let Get { id, lease, stretches } = self.gets.pop_front()?;
            let Some(lent) = allowed(leases, lease, Access::READ, stretches.iter().copied()) else {
                channel.push(Record::Refused(id));
                continue;
            };
            let may_share = self.served.len() < 2 * Frame::MOST_SLICES;
            for (most_bytes, most) in [Frame::SLICE, Frame::SMALL_SLICE] {
                let front = first_bytes(stretches.iter().copied().take(most), most_bytes as u32);
                let (len, remote) = (
                    front.clone().map(|it| it.len as usize).sum(),
                    front.map(|it| (it.remote, it.len)),
                );
                let way = if may_share { way } else { Way::Card };
                let Some((source, staged)) = out.take((io, way), (lent.memory, lent.start), remote)
                else {
                    continue;
                };
                if !matches!(source, Source::Inline(_)) {
                    self.served.push_back((id, lease, staged));
                }
                Frame::got(&mut out.head, id, len, source);
                return Some(());
            }
        }
    }

    pub fn on_put(
        io: &mut Io,
        way: Way,
        leases: &Leases,
        (id, lease): (SliceId, LeaseId),
        (stretches, source): (Stretches<'_>, Source<'_>),
    ) -> Record {
        let placed = allowed(leases, lease, Access::WRITE, stretches.iter()).and_then(|lent| {
            let stretches = stretches.iter().map(|it| (lent.start + it.remote, it.local, it.len));
            // SAFETY: the lease has a claim for writing these bytes, and the frame holds as many.
            unsafe { place(io, way, source, lent.memory, stretches) }
        });
        if placed.is_some() { Record::Done(id) } else { Record::Refused(id) }
    }

    pub fn on_get(
        &mut self,
        id: SliceId,
        lease: LeaseId,
        stretches: Stretches<'_>,
    ) -> Result<(), Violation> {
        self.gets.push_back(Get { id, lease, stretches: stretches.iter().collect() });
        if self.gets.len() > Frame::MOST_SLICES {
            Err(Violation("too many reads at once"))
        } else {
            Ok(())
        }
    }

    pub fn on_got(
        &mut self,
        (io, way): (&mut Io, Way),
        (jobs, channel): (&mut Jobs, &mut Channel),
        (id, len, source): (SliceId, u32, Source<'_>),
    ) -> Result<(), Violation> {
        let Some(flight) = self.flights.iter_mut().find(|flight| flight.id == id) else {
            return Ok(());
        };
        let is_due = flight.direction == Direction::Read && flight.copied.is_none();
        if !is_due || !(1..=flight.slice.len()).contains(&(len as usize)) {
            return Err(Violation("an answer that does not fit its read"));
        }
        if let Some((order, memory)) = jobs.moving(flight.job) {
            let stretches = first_bytes(order.pages.stretches(&flight.slice), len);
            let stretches = stretches.map(|it| (it.local, it.remote, it.len));
            // SAFETY: the job has a claim for writing these bytes, and the frame holds as many.
            if unsafe { place(io, way, source, memory, stretches) }.is_none() {
                jobs.stop(flight.job, refused());
            }
        }
        flight.copied = Some(len);
        if matches!(source, Source::Inline(_)) {
            return self.on_answer(id, true, jobs);
        }
        // The lender may have taken that memory back, and changed it, during the copy.
        channel.push(Record::Copied(id));
        Ok(())
    }

    pub fn on_copied(&mut self, id: SliceId, leases: &Leases, channel: &mut Channel) {
        let found = self.served.iter().position(|served| served.0 == id);
        if let Some((_, lease, staged)) = found.and_then(|at| self.served.remove(at)) {
            let is_intact = staged.is_some() || leases.open(lease, Access::READ).is_some();
            channel.push(if is_intact { Record::Done(id) } else { Record::Refused(id) });
        }
    }

    /// Ends a slice. One that is not known was sent over an earlier path.
    pub fn on_answer(
        &mut self,
        id: SliceId,
        is_done: bool,
        jobs: &mut Jobs,
    ) -> Result<(), Violation> {
        let found = self.flights.iter().position(|flight| flight.id == id);
        let Some(Flight { job, direction, slice, sent_at, copied, .. }) =
            found.and_then(|at| self.flights.remove(at))
        else {
            return Ok(());
        };
        self.window
            .iter_mut()
            .for_each(|window| window.on_delivery(slice.len(), sent_at.elapsed()));
        let landed = match (is_done, direction) {
            (false, _) => 0,
            (true, Direction::Write) => slice.len() as u64,
            (true, Direction::Read) => {
                copied.ok_or(Violation("the end of a read before its bytes"))?.into()
            }
        };
        if !is_done {
            jobs.stop(job, refused());
        }
        jobs.on_landed(job, slice.bytes.clone(), slice.bytes.start + landed);
        Ok(())
    }
}

/// The lease, if it allows this to all of the stretches.
fn allowed(
    leases: &Leases,
    lease: LeaseId,
    access: Access,
    mut stretches: impl Iterator<Item = Stretch>,
) -> Option<Lent<'_>> {
    let lent = leases.open(lease, access)?;
    let fits =
        |it: Stretch| it.remote.checked_add(it.len.into()).is_some_and(|end| end <= lent.len);
    stretches.all(fits).then_some(lent)
}

fn first_bytes(
    stretches: impl Iterator<Item = Stretch> + Clone,
    len: u32,
) -> impl Iterator<Item = Stretch> + Clone {
    stretches.scan(len, |left, stretch| {
        let len = stretch.len.min(*left);
        *left -= len;
        (len > 0).then_some(Stretch { len, ..stretch })
    })
}

/// Copies stretches into `memory`. Each is its offset there, its offset at the peer, and its length.
/// `None` means that the peer has not shared them.
///
/// # Safety
/// The caller has a claim for writing them, and an inline source has as many bytes.
unsafe fn place(
    io: &mut Io,
    way: Way,
    source: Source<'_>,
    memory: &Memory,
    stretches: impl Iterator<Item = (u64, u64, u32)>,
) -> Option<()> {
    let (mut stretches, mut done) = (stretches.peekable(), 0);
    while let Some((to, offset, len)) = stretches.next() {
        let mut reach = |key, address: u64, offset| match way {
            Way::Shm(queue) => {
                io.driver.reach(queue, None, key, address.wrapping_add(offset), len as usize)
            }
            _ => None,
        };
        let from = match source {
            Source::Inline(bytes) => bytes[done as usize..].as_ptr(),
            Source::Staged(key, address) => reach(key, address, done)?.as_ptr(),
            Source::InPlace(key, address) => reach(key, address, offset)?.as_ptr(),
        };
        // The processor cannot guess where the next page is, and would stall at its start.
        if let Some(&(next_to, next_offset, _)) = stretches.peek() {
            let step = if let Source::InPlace(..) = source {
                next_offset.wrapping_sub(offset)
            } else {
                len.into()
            };
            for line in (0..256).step_by(64) {
                prefetch(from.wrapping_add(step as usize).wrapping_add(line));
                prefetch_for_write(memory.at(next_to).wrapping_add(line));
            }
        }
        // SAFETY: the caller's promise, and the driver has checked what it has mapped.
        unsafe { copy_shared(from, memory.at(to), len as usize) };
        done += u64::from(len);
    }
    Some(())
}
