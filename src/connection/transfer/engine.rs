//! Joins the parts: it hands each what has arrived, and asks each what is to be sent.

use super::{
    super::{path, resources::Env},
    copies::Copies,
    job::{JobId, Order, Outcome},
    jobs::{Jobs, MOST_NOTIFICATIONS},
    leases::Leases,
    lender::Lender,
    payload::{Outgoing, Way},
    rail::Task,
    rails::{Demand, RailTerms, Rails},
    route::Route,
    striping::Striping,
};
use crate::{
    Error, Result,
    buffers::Buffer,
    fabric::Access,
    memory::Claim,
    poller::{Io, WaitList},
    proto::{
        Parts,
        connection::Violation,
        transfer::{Channel, Frame, LeaseId, Record},
    },
    qp::QueuePair,
};
use std::{collections::VecDeque, ops::Range, time::Instant};

/// The peer hears of notifications that were read after so many.
const READS_A_REPORT: u32 = 1024;

/// What the peer says about the connection's messages.
pub(in crate::connection) enum MessageEvent {
    /// It wants the oldest one that was announced written into this lease.
    Fetch(LeaseId),
    Taken,
}

#[derive(Default)]
pub(in crate::connection) struct Transfers {
    channel: Channel,
    jobs: Jobs,
    leases: Leases,
    rails: Rails,
    copies: Copies,
    lender: Lender,
    striping: Striping,
    notifications: VecDeque<u64>,
    unreported_reads: u32,
    listeners: WaitList,
    outgoing: Outgoing,
    /// Whether this end's slices or the peer's reads are next.
    serves_next: bool,
    /// Scratch space for the records of a frame.
    arrived: Vec<Record>,
}

impl Transfers {
    pub fn rail_in(&mut self, slot: u8) -> Option<&mut QueuePair> {
        self.rails.list.iter_mut().find(|rail| rail.slot == slot).map(|rail| &mut rail.queue)
    }

    pub fn has_rails(&self) -> bool {
        !self.rails.list.is_empty()
    }

    pub fn describe_rails(&self, io: &Io) -> Vec<path::Rail> {
        let up = self.rails.list.iter().filter(|rail| rail.is_up());
        up.filter_map(|rail| {
            Some(path::Rail {
                device: io.allocator.fabric().member(rail.member()).info().name.clone(),
                gid: rail.queue.address().gid,
                peer_gid: rail.queue.peer()?.gid,
                bytes: rail.bytes,
            })
        })
        .collect()
    }

    /// Whether the peer's frames cannot wait for the program to ask for a message.
    pub fn is_active(&self) -> bool {
        self.jobs.is_active() || !self.leases.is_empty() || self.rails.are_coming()
    }

    pub fn has_records(&self) -> bool {
        self.channel.has_frame()
    }

    /// Whether closing now would cut off an answer, or free memory that a frame has named.
    pub fn is_lingering(&self) -> bool {
        self.has_records() || self.copies.has_flights()
    }

    pub fn has_frames(&self) -> bool {
        self.has_records() || self.lender.has_frames() || self.copies.has_frames(&self.jobs)
    }

    /// The bytes of this end's transfers that have landed.
    pub fn moved(&self) -> u64 {
        self.jobs.moved
    }

    /// The connection is on a new path.
    pub fn restart(&mut self) {
        self.channel.restart();
        self.copies.restart(&mut self.jobs);
        self.lender = Lender::default();
    }

    /// The connection has failed. What rails still hold ends when they have stopped.
    pub fn fail(&mut self, io: &mut Io, cause: &Error) {
        for at in 0..self.rails.list.len() {
            self.take_done(io, at, io.now());
            self.rails.list[at].queue.fail(io, cause.clone());
        }
        // The last answers may have come just ahead of the end.
        self.jobs.review(io, &mut self.rails, &mut self.channel);
        (self.copies, self.lender) = Default::default();
        self.jobs.fail(io, cause);
        self.jobs.review(io, &mut self.rails, &mut self.channel);
        self.striping.give_up(io, &mut self.leases, &mut self.channel);
        io.waiters.notify(&mut self.listeners);
    }

    /// # Safety
    /// The driver has been destroyed.
    pub unsafe fn abort(mut self, cause: &Error) {
        // SAFETY: the caller's promise.
        self.rails.list.iter_mut().for_each(|rail| unsafe { rail.queue.abort(cause) });
    }

    pub fn lend(&mut self, claim: Claim, range: Range<u64>, access: Access) -> LeaseId {
        self.leases.lend(claim, range, access)
    }

    pub fn revoke(&mut self, io: &mut Io, lease: LeaseId) {
        self.leases.revoke(io, lease, &mut self.channel);
    }

    pub fn is_reclaimed(&mut self, io: &mut Io, lease: LeaseId) -> bool {
        self.leases.has_ended(io, lease)
    }

    pub fn start(&mut self, order: Order, claim: Claim) -> JobId {
        self.jobs.start(order, claim)
    }

    pub fn stop(&mut self, job: JobId, cause: Error) {
        self.jobs.stop(job, cause);
    }

    pub fn abandon(&mut self, job: JobId, cause: Error) {
        self.jobs.abandon(job, cause);
    }

    pub fn has_job(&self, job: JobId) -> bool {
        self.jobs.has(job)
    }

    pub fn take_outcome(&mut self, io: &mut Io, job: JobId) -> Option<Outcome> {
        self.jobs.take_outcome(io, job)
    }

    /// Without one, the future that is being polled waits.
    pub fn take_notification(&mut self, io: &mut Io) -> Option<u64> {
        let Some(value) = self.notifications.pop_front() else {
            io.waiters.register(&mut self.listeners);
            return None;
        };
        self.unreported_reads += 1;
        if self.unreported_reads == READS_A_REPORT {
            self.channel
                .push(Record::NotificationsRead(std::mem::take(&mut self.unreported_reads)));
        }
        Some(value)
    }

    /// Whether a message would gain by being striped now. If not, rails are sought for the next.
    pub fn can_stripe(&mut self) -> bool {
        self.rails.ask_for(Demand::Wanted);
        self.rails.list.iter().filter(|rail| rail.is_up()).count() > 1
    }

    pub fn fetch_message(&mut self, io: &Io, buffer: Buffer) -> Result<()> {
        self.striping.fetch(io, buffer, &mut self.leases, &mut self.channel)
    }

    /// The message that was fetched, once it is whole. Unless it `is_wanted`, it is given up.
    pub fn take_message(&mut self, io: &mut Io, is_wanted: bool) -> Option<Buffer> {
        if !is_wanted {
            self.striping.give_up(io, &mut self.leases, &mut self.channel);
        }
        self.striping.take_message(io, &mut self.leases, &mut self.channel)
    }

    pub fn send_message(&mut self, io: &Io, lease: LeaseId, parts: Parts) -> Result<()> {
        self.striping.send(io, lease, parts, &mut self.jobs)
    }

    /// Takes a frame, and adds to `events` what it says about messages.
    pub fn on_frame(
        &mut self,
        env: &mut Env<'_>,
        (terms, way): (RailTerms<'_>, Way),
        payload: &[u8],
        events: &mut Vec<MessageEvent>,
    ) -> Result<(), Violation> {
        match Frame::decode(payload).ok_or(Violation("a malformed transfer frame"))? {
            Frame::Records { first, heard, records } => {
                let mut arrived = std::mem::take(&mut self.arrived);
                self.channel.receive((first, heard), records, &mut arrived)?;
                arrived
                    .drain(..)
                    .try_for_each(|record| self.on_record(env, terms, record, events))?;
                self.arrived = arrived;
            }
            Frame::Put { slice, lease, stretches, source } => {
                let answer =
                    Lender::on_put(env.io, way, &self.leases, (slice, lease), (stretches, source));
                self.channel.push(answer);
            }
            Frame::Get { slice, lease, stretches } => {
                self.lender.on_get(slice, lease, stretches)?
            }
            Frame::Got { slice, len, source } => {
                let parts = (&mut self.jobs, &mut self.channel);
                self.copies.on_got((env.io, way), parts, (slice, len, source))?;
            }
        }
        self.channel.check_backlog()
    }

    fn on_record(
        &mut self,
        env: &mut Env<'_>,
        terms: RailTerms<'_>,
        record: Record,
        events: &mut Vec<MessageEvent>,
    ) -> Result<(), Violation> {
        let Self { channel, jobs, leases, rails, copies, lender, .. } = self;
        match record {
            Record::Done(slice) => copies.on_answer(slice, true, jobs)?,
            Record::Refused(slice) => copies.on_answer(slice, false, jobs)?,
            Record::Copied(slice) => lender.on_copied(slice, leases, channel),
            Record::Notify(_) if self.notifications.len() == MOST_NOTIFICATIONS => {
                return Err(Violation("too many notifications"));
            }
            Record::Notify(value) => {
                self.notifications.push_back(value);
                env.io.waiters.notify(&mut self.listeners);
            }
            Record::NotificationsRead(count) => jobs.on_notifications_read(count),
            Record::AskKeys(lease, rail) => leases.on_ask(env.io, (lease, rail), rails, channel),
            Record::Keys(lease, rail, keys) => jobs.on_keys(lease, rail, keys),
            Record::Revoke(lease) => jobs.on_revoke(lease, channel),
            Record::Released(lease) => leases.on_released(env.io, lease, false, rails),
            Record::Filled(lease) if self.striping.inbound_lease() == Some(lease) => {
                leases.on_released(env.io, lease, true, rails)
            }
            // Its reader has gone meanwhile.
            Record::Filled(lease) => leases.on_released(env.io, lease, false, rails),
            Record::Fetch(lease) => events.push(MessageEvent::Fetch(lease)),
            Record::Taken => events.push(MessageEvent::Taken),
            Record::Down(rail) => {
                jobs.on_fenced(rail);
                rails.on_record(env, terms, channel, record);
            }
            _ => rails.on_record(env, terms, channel, record),
        }
        Ok(())
    }

    /// Does all that needs no frame, and says when to call again at the latest.
    pub fn advance(&mut self, env: &mut Env<'_>, terms: RailTerms<'_>) -> Option<Instant> {
        let deadline = self.leases.enforce(env.io, &mut self.rails);
        self.jobs.enforce(env.io.now());
        let now = if self.has_rails() { Instant::now() } else { env.io.now() };
        (0..self.rails.list.len()).rev().for_each(|at| self.advance_rail(env.io, at, terms, now));
        if self.jobs.has_queued(Route::Rails) || self.jobs.has_queued(Route::Frames) {
            self.rails.ask_for(Demand::Wanted);
        }
        loop {
            self.rails.look(env, terms, &mut self.channel);
            if std::mem::take(&mut self.rails.has_changed) {
                [Route::Rails, Route::Frames, Route::Parked]
                    .into_iter()
                    .for_each(|it| self.jobs.reroute(it));
            }
            self.jobs.review(env.io, &mut self.rails, &mut self.channel);
            self.jobs.fill_rails(env.io, &mut self.rails, now);
            if !(self.rails.has_demand() || self.jobs.has_changed()) {
                break;
            }
        }
        self.striping.review(env.io, &mut self.jobs, &mut self.channel);
        deadline.into_iter().chain(self.jobs.next_deadline()).min()
    }

    fn take_done(&mut self, io: &mut Io, at: usize, now: Instant) {
        let rail = &mut self.rails.list[at];
        while let Some(task) = rail.next_done(now) {
            match task {
                Task::Slice(flight) => self.jobs.on_carried(flight),
                Task::Bind(lease) => self.leases.on_bound(lease, rail.id, &mut self.channel),
                Task::Invalidate(lease) => self.leases.on_invalidated(io, lease, rail),
            }
        }
    }

    fn advance_rail(&mut self, io: &mut Io, at: usize, terms: RailTerms<'_>, now: Instant) {
        self.rails.advance(io, at, terms.has_dialled, &mut self.channel);
        self.take_done(io, at, now);
        if self.rails.list[at].queue.stopped().is_some() {
            let rail = self.rails.retire(io, at, &mut self.channel);
            let (id, is_fenced) = (rail.id, rail.peer_has_stopped);
            self.leases.on_rail_gone(io, id);
            self.jobs.on_rail_gone(id, rail.into_flights());
            if is_fenced {
                self.jobs.on_fenced(id);
            }
        }
    }

    /// The next frame of records.
    pub fn next_records(&mut self) -> Option<&mut Outgoing> {
        self.has_records().then(|| {
            self.outgoing.clear();
            self.channel.transmit(&mut self.outgoing.head);
            &mut self.outgoing
        })
    }

    /// The next frame of a slice, this end's or the peer's in turn.
    pub fn next_slice(&mut self, io: &mut Io, way: Way) -> Option<&mut Outgoing> {
        let Self { copies, lender, jobs, leases, channel, outgoing, serves_next, .. } = self;
        let mut next = || {
            *serves_next = !*serves_next;
            match serves_next {
                true => copies.request(io, way, jobs, outgoing),
                false => lender.serve(io, way, leases, channel, outgoing),
            }
        };
        next().or_else(next).map(|()| outgoing)
    }
}
