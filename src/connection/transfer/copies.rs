//! This end's slices that no card carries. They go in the connection's frames, and their receiver
//! copies them into place under the poller's lock, so a read that has ended gets nothing more.

use super::{
    job::JobId,
    jobs::Jobs,
    payload::{Outgoing, Way, first_bytes, place},
    rail::Direction,
    route::{Route, refused},
};
use crate::{
    buffers::Buffer,
    poller::Io,
    proto::{
        connection::Violation,
        transfer::{Channel, Frame, Record, Slice, SliceId, Source, Window},
    },
};
use std::{collections::VecDeque, time::Instant};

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

#[derive(Default)]
pub(super) struct Copies {
    /// Made anew for each path.
    window: Option<Window>,
    flights: VecDeque<Flight>,
    made: u64,
}

impl Copies {
    /// The old path brings nothing more, so all that was under way on it starts again.
    pub fn restart(&mut self, jobs: &mut Jobs) {
        for Flight { job, slice, .. } in std::mem::take(&mut self.flights).into_iter().rev() {
            jobs.on_landed(job, slice.bytes.clone(), slice.bytes.start);
        }
        *self = Self { made: self.made, ..Self::default() };
    }

    pub fn has_frames(&self, jobs: &Jobs) -> bool {
        jobs.has_queued(Route::Frames) && self.has_room()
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
