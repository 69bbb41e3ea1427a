//! The transfers that this end has started: whose turn it is, and when each has ended.

use super::{
    job::{Job, JobId, Order, Outcome, Stage},
    leases::PATIENCE,
    rail::{Direction, Flight, MOST_REQUESTS},
    rails::{Demand, Rails},
    route::{Borrowed, Route, refused},
};
use crate::{
    Error, ErrorKind, Result,
    memory::{Claim, Memory},
    poller::Io,
    proto::transfer::{Channel, Keys, LeaseId, RailId, Record, Slice},
};
use foldhash::HashMap;
use std::{collections::VecDeque, ops::Range, time::Instant};

/// The most notifications that wait for the peer's program.
pub(super) const MOST_NOTIFICATIONS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Jobs {
    all: HashMap<JobId, Job>,
    made: JobId,
    borrowed: HashMap<LeaseId, Borrowed>,
    last_lease: Option<LeaseId>,
    /// By [`Route`]. They take turns a slice at a time, so a short one is not stuck behind a long one.
    queues: [VecDeque<JobId>; 3],
    changed: VecDeque<JobId>,
    /// The writes of stopped rails, until the peer says that its end has stopped too.
    unfenced: Vec<(RailId, Flight)>,
    /// Stopped jobs whose bytes the peer may be copying, each with the end of the wait for that.
    withheld: VecDeque<(Instant, JobId)>,
    landed: VecDeque<JobId>,
    /// Each with the count of records up to its notification.
    notified: VecDeque<(u64, JobId)>,
    unread_notifications: usize,
    failure: Option<Error>,
    /// The bytes of all slices that have landed.
    pub moved: u64,
}

impl Jobs {
    pub fn is_active(&self) -> bool {
        !self.borrowed.is_empty()
    }

    pub fn has_queued(&self, route: Route) -> bool {
        !self.queues[route as usize].is_empty()
    }

    /// `claim` is on the order's pages, and for writing if it reads.
    pub fn start(&mut self, order: Order, claim: Claim) -> JobId {
        let is_reused = self.last_lease.replace(order.lease) == Some(order.lease);
        self.borrowed.entry(order.lease).or_default().jobs += 1;
        self.made += 1;
        self.all.insert(self.made, Job::new(order, claim, is_reused));
        self.changed.push_back(self.made);
        // Those that were cancelled leave a queue only when it moves.
        for queue in self.queues.iter_mut().chain([&mut self.landed]) {
            if queue.len() > 2 * self.all.len() + 64 {
                queue.retain(|id| self.all.contains_key(id));
            }
        }
        self.made
    }

    /// Sends no more of a job, unless its notification has left.
    pub fn stop(&mut self, id: JobId, cause: Error) {
        let Some(job) = self.all.get_mut(&id) else { return };
        if matches!(job.stage, Stage::Moving | Stage::Landed) {
            job.stage = Stage::Stopping(cause);
            job.claim.iter().for_each(Claim::begin_ending);
            self.withheld.extend(job.is_shared.then(|| (Instant::now() + PATIENCE, id)));
            if let Some(lease) = self.borrowed.get_mut(&job.order.lease) {
                lease.unfenced += usize::from(job.order.direction == Direction::Write);
            }
            self.changed.push_back(id);
        }
    }

    /// Its outcome, with which it is forgotten. Without one, the future that is being polled waits.
    pub fn take_outcome(&mut self, io: &mut Io, id: JobId) -> Option<Outcome> {
        let job = self.all.get_mut(&id)?;
        let Stage::Ended(outcome) = &job.stage else {
            io.waiters.register(&mut job.waiters);
            return None;
        };
        let outcome = outcome.clone();
        self.all.remove(&id).map(|_| outcome)
    }

    pub fn has(&self, id: JobId) -> bool {
        self.all.contains_key(&id)
    }

    pub fn has_ended(&self, id: JobId) -> bool {
        self.all.get(&id).is_none_or(|job| matches!(job.stage, Stage::Ended(_)))
    }

    /// Stops a job whose outcome nobody wants.
    pub fn abandon(&mut self, id: JobId, cause: Error) {
        self.stop(id, cause);
        match self.has_ended(id) {
            true => _ = self.all.remove(&id),
            false => self.all.get_mut(&id).into_iter().for_each(|job| job.is_held = false),
        }
    }

    /// The connection has failed, so only this end's cards are waited for.
    pub fn fail(&mut self, io: &mut Io, cause: &Error) {
        self.failure = Some(cause.clone());
        for id in self.all.keys().copied().collect::<Vec<_>>() {
            if let Some(Job { stage: Stage::Notified, .. }) = self.all.get(&id) {
                self.end(io, id, Outcome::Lost(cause.clone()));
            }
            self.stop(id, cause.clone());
            self.changed.push_back(id);
        }
    }

    /// Frees the bytes of stopped jobs that a silent peer would hold for ever.
    pub fn enforce(&mut self, now: Instant) {
        while let Some(&(deadline, id)) = self.withheld.front() {
            if let Some(job @ Job { claim: Some(_), .. }) = self.all.get_mut(&id) {
                if now < deadline {
                    return;
                }
                job.is_shared = false;
                self.changed.push_back(id);
            }
            self.withheld.pop_front();
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.withheld.front().map(|(deadline, _)| *deadline)
    }

    /// Has the jobs on a route choose anew.
    pub fn reroute(&mut self, route: Route) {
        for id in self.queues[route as usize].drain(..) {
            self.all.get_mut(&id).into_iter().for_each(|job| job.is_queued = false);
            self.changed.push_back(id);
        }
    }

    pub fn on_keys(&mut self, lease: LeaseId, rail: RailId, keys: Keys) {
        self.borrowed
            .get_mut(&lease)
            .into_iter()
            .zip([keys])
            .for_each(|(it, keys)| it.on_keys(rail, keys));
        self.reroute(Route::Parked);
    }

    pub fn on_revoke(&mut self, lease: LeaseId, channel: &mut Channel) {
        self.borrowed.entry(lease).or_default().on_revoke();
        self.review_lease(lease, channel);
        self.reroute(Route::Parked);
    }

    /// Forgets the keys of a lease that no job uses.
    pub fn forget(&mut self, lease: LeaseId) {
        self.borrowed.retain(|id, it| *id != lease || it.jobs > 0);
    }

    pub fn on_notifications_read(&mut self, count: u32) {
        self.unread_notifications = self.unread_notifications.saturating_sub(count as usize);
    }

    /// A slice has landed up to `end`. The rest goes again.
    pub fn on_landed(&mut self, id: JobId, bytes: Range<u64>, end: u64) {
        self.moved += end - bytes.start;
        let Some(job) = self.all.get_mut(&id) else { return };
        job.in_flight -= 1;
        job.put_back(end..bytes.end);
        job.has_sought_rails &= end == bytes.start;
        if !(job.is_queued && matches!(job.stage, Stage::Moving)) {
            self.changed.push_back(id);
        }
    }

    /// A slice has left its rail. Says which way it went.
    fn leave_rail(&mut self, id: JobId) -> Option<Direction> {
        let job = self.all.get_mut(&id)?;
        job.on_rails -= 1;
        let lease = self.borrowed.get_mut(&job.order.lease)?;
        lease.on_rails -= 1;
        if lease.owes_release || !matches!(job.stage, Stage::Moving) {
            self.changed.push_back(id);
        }
        Some(job.order.direction)
    }

    pub fn on_carried(&mut self, Flight { job, bytes, .. }: Flight) {
        self.leave_rail(job);
        self.on_landed(job, bytes.clone(), bytes.end);
    }

    /// This end of a rail has stopped. Its writes may land until the peer's has too.
    pub fn on_rail_gone(&mut self, rail: RailId, flights: impl Iterator<Item = Flight>) {
        for flight in flights {
            match self.leave_rail(flight.job) {
                Some(Direction::Write) => self.unfenced.push((rail, flight)),
                _ => self.on_landed(flight.job, flight.bytes.clone(), flight.bytes.start),
            }
        }
        self.borrowed.retain(|_, lease| {
            lease.on_rail_gone(rail);
            lease.is_needed()
        });
    }

    pub fn on_fenced(&mut self, rail: RailId) {
        let fenced: Vec<_> = self.unfenced.extract_if(.., |it| it.0 == rail).collect();
        for (_, Flight { job, bytes, .. }) in fenced {
            self.on_landed(job, bytes.clone(), bytes.start);
        }
    }

    /// The first job of a queue that still has something to send.
    pub fn front(&mut self, route: Route) -> Option<JobId> {
        let queue = &mut self.queues[route as usize];
        while !matches!(self.all.get(queue.front()?), Some(Job { stage: Stage::Moving, .. })) {
            queue.pop_front();
        }
        queue.front().copied()
    }

    /// Lets the next job of a queue have its turn.
    fn rotate(&mut self, route: Route) {
        let queue = &mut self.queues[route as usize];
        let Some((id, job)) = queue.pop_front().and_then(|id| Some((id, self.all.get_mut(&id)?)))
        else {
            return;
        };
        job.is_queued = !job.unsent.is_empty();
        queue.extend(job.is_queued.then_some(id));
    }

    /// Gives each rail what it has room for.
    pub fn fill_rails(&mut self, io: &mut Io, rails: &mut Rails, now: Instant) {
        while let Some(id) = self.front(Route::Rails)
            && let Some(job) = self.all.get_mut(&id)
            && let Some(needs) = job.needs()
            && let Some(lease) = self.borrowed.get_mut(&needs.lease)
        {
            let mut usable = rails
                .list
                .iter_mut()
                .filter_map(|rail| Some((lease.keys_on(rail, needs.memory)?, rail)))
                .peekable();
            if usable.peek().is_none() {
                job.is_queued = false;
                self.changed.extend(self.queues[Route::Rails as usize].pop_front());
                continue;
            }
            let emptiest = usable.filter(|it| it.1.has_room()).min_by_key(|it| it.1.window.load());
            let Some((keys, rail)) = emptiest else { return };
            if !needs.fits(keys) {
                self.stop(id, refused());
                continue;
            }
            let most = rail.queue.sends.room().min(MOST_REQUESTS);
            if let Some(slice) = job.cut(rail.window.slice_len(), most)
                && let Some(Claim { memory, .. }) = &job.claim
                && let Some(registered) = memory.on(rail.member())
            {
                let (terms, pages) = ((id, job.order.direction, now), &job.order.pages);
                // SAFETY: the job keeps its claim while it has slices on rails.
                unsafe {
                    rail.post_slice(io, terms, (pages, slice), (memory, registered.key), keys)
                };
                (job.on_rails, lease.on_rails) = (job.on_rails + 1, lease.on_rails + 1);
            }
            self.rotate(Route::Rails);
        }
    }

    /// What a job would send next.
    pub fn peek(&self, id: JobId, (most_bytes, most_stretches): (usize, usize)) -> Option<Slice> {
        let job = self.all.get(&id)?;
        Some(job.order.pages.slice(job.unsent.last()?.clone(), most_bytes, most_stretches))
    }

    /// The first job of those that go in frames sends `slice`.
    pub fn take_for_frames(&mut self, id: JobId, slice: &Slice, is_shared: bool) {
        if let Some(job) = self.all.get_mut(&id) {
            job.cut(slice.len(), slice.stretch_count());
            job.is_shared |= is_shared;
        }
        self.rotate(Route::Frames);
    }

    /// A job's order and the memory that it has a claim on, unless it has been stopped.
    pub fn moving(&self, id: JobId) -> Option<(&Order, &Memory)> {
        let job = self.all.get(&id)?;
        Some((&job.order, job.needs()?.memory))
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    /// Routes, notifies and ends the jobs that something has happened to.
    pub fn review(&mut self, io: &mut Io, rails: &mut Rails, channel: &mut Channel) {
        while let Some(id) = self.changed.pop_front() {
            let Some(lease) = self.all.get(&id).map(|job| job.order.lease) else { continue };
            self.review_job(io, id, rails, channel);
            self.review_lease(lease, channel);
        }
        while self.unread_notifications < MOST_NOTIFICATIONS
            && let Some(id) = self.landed.pop_front()
        {
            if let Some(job @ Job { stage: Stage::Landed, .. }) = self.all.get_mut(&id)
                && let Some(value) = job.order.notification
            {
                (job.stage, self.unread_notifications) =
                    (Stage::Notified, self.unread_notifications + 1);
                self.notified.push_back((channel.push(Record::Notify(value)), id));
            }
        }
        while let Some(&(count, id)) = self.notified.front()
            && count <= channel.acknowledged()
        {
            self.notified.pop_front();
            if let Some(job @ Job { stage: Stage::Notified, .. }) = self.all.get(&id) {
                let lease = job.order.lease;
                self.end(io, id, Outcome::Completed);
                self.review_lease(lease, channel);
            }
        }
    }

    fn review_job(&mut self, io: &mut Io, id: JobId, rails: &mut Rails, channel: &mut Channel) {
        let Some(job) = self.all.get_mut(&id) else { return };
        match &job.stage {
            Stage::Moving if !job.unsent.is_empty() && !job.is_queued => {
                match self.route(id, rails, channel) {
                    Ok(route) => self.queues[route as usize].push_back(id),
                    Err(cause) => self.stop(id, cause),
                }
            }
            Stage::Moving if job.unsent.is_empty() && job.in_flight == 0 => {
                (job.claim, job.stage) = (None, Stage::Landed);
                match job.order.notification {
                    Some(_) => self.landed.push_back(id),
                    None => self.end(io, id, Outcome::Completed),
                }
            }
            Stage::Stopping(cause) if job.on_rails == 0 => {
                let is_write = job.order.direction == Direction::Write;
                let outcome = match &self.failure {
                    _ if !is_write || job.in_flight == 0 => Outcome::Stopped(cause.clone()),
                    Some(failure) => Outcome::Lost(failure.clone()),
                    None if job.is_shared => return,
                    None => return job.claim = None,
                };
                if let Some(lease) = self.borrowed.get_mut(&job.order.lease).filter(|_| is_write) {
                    lease.unfenced -= 1;
                    self.reroute(Route::Parked);
                }
                self.end(io, id, outcome);
            }
            _ => {}
        }
    }

    /// Chooses the queue that a job is about to join.
    fn route(&mut self, id: JobId, rails: &mut Rails, channel: &mut Channel) -> Result<Route> {
        let job = self.all.get_mut(&id).ok_or_else(refused)?;
        job.is_queued = true;
        let needs = job.needs().ok_or_else(refused)?;
        let lease = self.borrowed.entry(needs.lease).or_default();
        // The late bytes of a cancelled write must not land on newer ones.
        if lease.unfenced > 0 && needs.direction == Direction::Write && !job.has_started {
            return Ok(Route::Parked);
        } else if let Some(route) = lease.route(&needs, rails, channel)? {
            return Ok(route);
        } else if !std::mem::replace(&mut job.has_sought_rails, true) {
            rails.ask_for(Demand::Needed);
        }
        let message = "cannot transfer a dma-buf: no cards with memory windows join the two ends, or \
                       the other memory is not registered with them for it";
        rails
            .are_coming()
            .then_some(Route::Parked)
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, message))
    }

    fn end(&mut self, io: &mut Io, id: JobId, outcome: Outcome) {
        let Some(job) = self.all.get_mut(&id) else { return };
        (job.stage, job.claim) = (Stage::Ended(outcome), None);
        io.waiters.notify(&mut job.waiters);
        self.borrowed.get_mut(&job.order.lease).into_iter().for_each(|lease| lease.jobs -= 1);
        if !job.is_held {
            self.all.remove(&id);
        }
    }

    fn review_lease(&mut self, id: LeaseId, channel: &mut Channel) {
        let Some(lease) = self.borrowed.get_mut(&id) else { return };
        if lease.on_rails == 0 && std::mem::take(&mut lease.owes_release) {
            channel.push(Record::Released(id));
        }
        if !lease.is_needed() {
            self.borrowed.remove(&id);
        }
    }
}
