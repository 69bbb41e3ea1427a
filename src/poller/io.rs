//! What the owner of a queue pair works through: the driver, the pool, wakers, timers and jobs.

use super::{
    cm::{self, Cm, CmIds},
    offload::Offloaded,
    routes::{PendingRoute, Routes},
    schedule::{OwnerId, Schedule},
    sockets::Sockets,
    table::{QueueTable, Tag},
    timers::{RETRY_PAUSE, Timer, Timers},
    waiters::{WaitList, Waiters},
};
use crate::{
    Error, ErrorKind, Result,
    buffers::{Allocator, Wakeup},
    fabric::{
        CmId, Completion, Driver, Event, Job, QueueId, Ready, ReceiveRequest, Route, RouteTarget,
        Selector,
    },
    info::{DeviceEvent, DeviceInfo},
    reactor::MustRun,
};
use std::{sync::Arc, time::Instant};

/// What a poller has done since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PollerCounters {
    /// Sends and one-sided requests posted.
    pub requests: u64,
    /// Receives that completed with a message.
    pub receives: u64,
    /// The chains in which requests were posted.
    pub doorbells: u64,
    /// The chains in which receives were posted.
    pub receive_doorbells: u64,
    /// Completions polled, of sends and receives alike.
    pub completions: u64,
    /// Times that it armed its descriptor in order to sleep.
    pub sleeps: u64,
}

pub(crate) struct Io {
    pub driver: Box<dyn Driver>,
    pub allocator: Arc<Allocator>,
    pub queues: QueueTable,
    pub routes: Routes,
    pub waiters: Waiters,
    pub sockets: Sockets,
    pub counters: PollerCounters,
    /// A poll should follow soon: the fabric sends only then, or a sender needs to hear of credits.
    pub wants_poll: bool,
    /// Scratch space for a chain of receives.
    pub receive_requests: Vec<ReceiveRequest>,

    /// Polls that may still be ready at once before the poller considers a yield to other tasks.
    pub(super) budget: u8,
    pub(super) must_yield: bool,
    pub(super) now: Instant,
    pub(super) turns: u32,
    pub(super) timers: Timers,
    pub(super) schedule: Schedule,
    pub(super) cm_ids: CmIds,
    /// The driver's, which are handled after the completions before them.
    pub(super) events: Vec<Event>,
    /// The primary's, or the whole poller's.
    pub(super) device_failure: Option<Error>,
    /// The member of a composite device on which queues and ids are made.
    member: u8,
    /// Queues to resume in the next turn, and those to resume after the next wake-up.
    pub(super) deferred: Vec<Tag>,
    pub(super) starved: Vec<Tag>,
    pub(super) connecting: Vec<(Tag, Offloaded<Result<()>>)>,
    pub(super) jobs: Vec<MustRun>,
    pub(super) retries: Vec<Box<dyn FnMut() -> bool + Send>>,
    pub(super) wakeup: Arc<Wakeup>,
    pub(super) wakeup_waiters: WaitList,
    pub(super) selector: Arc<Selector>,
    /// The selector may be readable with no edge to come.
    pub(super) may_be_ready: bool,
    ready: Vec<Ready>,
}

impl Io {
    pub(super) fn new(
        driver: Box<dyn Driver>,
        allocator: Arc<Allocator>,
        selector: Arc<Selector>,
        wakeup: Arc<Wakeup>,
    ) -> Self {
        Self {
            driver,
            allocator,
            queues: QueueTable::default(),
            routes: Routes::default(),
            waiters: Waiters::default(),
            sockets: Sockets::new(selector.clone()),
            counters: PollerCounters::default(),
            wants_poll: false,
            receive_requests: Vec::new(),
            budget: u8::MAX,
            must_yield: false,
            now: Instant::now(),
            turns: 0,
            timers: Timers::default(),
            schedule: Schedule::default(),
            cm_ids: CmIds::default(),
            events: Vec::new(),
            device_failure: None,
            member: 0,
            may_be_ready: false,
            deferred: Vec::new(),
            starved: Vec::new(),
            connecting: Vec::new(),
            jobs: Vec::new(),
            retries: Vec::new(),
            wakeup,
            wakeup_waiters: WaitList::default(),
            selector,
            ready: Vec::with_capacity(64),
        }
    }

    pub fn cm(&mut self) -> Cm<'_> {
        let Self { cm_ids: ids, driver, waiters, device_failure, member, .. } = self;
        let device_failure = device_failure.as_ref().filter(|_| *member == 0);
        Cm { ids, driver: &mut **driver, waiters, device_failure }
    }

    /// Fails if the device has.
    pub fn check_device(&self) -> Result<()> {
        self.device_failure.clone().filter(|_| self.member == 0).map_or(Ok(()), Err)
    }

    /// Has `call` work on one member of a composite device, rather than on the primary.
    pub fn with_member<T>(&mut self, member: u8, call: impl FnOnce(&mut Self) -> T) -> T {
        let before = std::mem::replace(&mut self.member, member);
        self.driver.select_member(member);
        let value = call(self);
        self.driver.select_member(before);
        self.member = before;
        value
    }

    pub fn device_info(&self) -> &DeviceInfo {
        self.allocator.fabric().member(self.member).info()
    }

    /// The time at which the clock was last read: a few turns ago at most.
    #[inline]
    pub fn now(&self) -> Instant {
        self.now
    }

    /// The turns so far, modulo 2³².
    #[inline]
    pub fn turns(&self) -> u32 {
        self.turns
    }

    /// Has the next operation on this poller yield to other tasks first.
    pub fn spend_all_budget(&mut self) {
        (self.budget, self.must_yield) = (1, true);
    }

    /// Polls the device for one completion, and says whether there was one. The caller takes it, or
    /// passes it to the poller.
    #[inline]
    pub fn poll_one(&mut self, completion: &mut Completion) -> bool {
        let count =
            self.driver.poll(std::slice::from_mut(completion), &mut self.events).completions;
        self.counters.completions += count as u64;
        count > 0
    }

    /// Whether `deadline` has passed. If not, the future that is being polled waits for it.
    pub fn is_past(&mut self, deadline: Instant) -> bool {
        let past = self.now >= deadline;
        if let (false, Some(registration)) = (past, self.waiters.parking()) {
            self.set_timer(deadline, Timer::Waiter(registration));
        }
        past
    }

    /// Runs `owner` in the next turn. The poller does not sleep before that.
    #[inline]
    pub fn run_soon(&mut self, owner: OwnerId) {
        self.waiters.on_work_left();
        self.schedule.wake(owner);
    }

    /// Runs `owner` no later than `at`. Only the earliest time is kept, so the owner asks for a
    /// later one again whenever it runs.
    #[inline]
    pub fn run_by(&mut self, owner: OwnerId, at: Instant) {
        if self.schedule.advance_timer(owner, at) {
            self.set_timer(at, Timer::Owner(owner));
        }
    }

    /// Runs `owner` once when memory has come back to a spent pool, or an offloaded job is done.
    pub fn run_on_wakeup(&mut self, owner: OwnerId) {
        self.schedule.await_wakeup(owner);
    }

    /// Whether that is still to come.
    #[inline]
    pub fn awaits_wakeup(&self, owner: OwnerId) -> bool {
        self.schedule.awaits_wakeup(owner)
    }

    /// Has the future that is being polled wait for the same.
    pub fn register_for_wakeup(&mut self) {
        self.waiters.register(&mut self.wakeup_waiters);
    }

    /// Sends a queue the event `Resume` in the next turn.
    #[inline]
    pub fn resume_soon(&mut self, queue: Tag) {
        self.waiters.on_work_left();
        self.deferred.push(queue);
    }

    /// Likewise, when memory has come back.
    pub fn resume_on_wakeup(&mut self, queue: Tag) {
        if !self.starved.contains(&queue) {
            self.starved.push(queue);
        }
    }

    /// Sends a queue the event `Deadline` at that time.
    pub fn set_queue_deadline(&mut self, queue: Tag, at: Instant) {
        self.set_timer(at, Timer::Queue(queue));
    }

    pub(super) fn set_timer(&mut self, at: Instant, timer: Timer) {
        self.timers.add(at, timer, |at, timer| match timer {
            Timer::Waiter(registration) => self.waiters.is_current(registration),
            Timer::Owner(owner) => self.schedule.has_timer(owner, at),
            Timer::Queue(queue) => self.queues.target(queue).is_some(),
            Timer::Retries => true,
        });
    }

    /// When the poller must next run although no descriptor is ready.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timers.next().into_iter().chain(self.driver.deadline()).min()
    }

    /// Calls `attempt`, under the lock, now and then until it returns true.
    pub fn retry(&mut self, attempt: Box<dyn FnMut() -> bool + Send>) {
        if self.retries.is_empty() {
            self.set_timer(Instant::now() + RETRY_PAUSE, Timer::Retries);
        }
        self.retries.push(attempt);
    }

    pub(super) fn offload<T: Send + 'static>(
        &mut self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Offloaded<T> {
        let (result, job) = Offloaded::new(job, self.wakeup.clone());
        self.jobs.push(job);
        self.waiters.slow_unlock = true;
        result
    }

    /// Runs a queue pair's blocking step, such as that of connecting. It then gets `Connected` or `Failed`.
    pub fn connect_later(&mut self, queue: Tag, job: Job) {
        let job = self.offload(job);
        self.connecting.push((queue, job));
    }

    pub fn cancel_connect(&mut self, queue: Tag) {
        self.connecting.retain(|(other, _)| *other != queue);
    }

    pub fn start_route(&mut self, target: RouteTarget) -> PendingRoute {
        let fabric = self.allocator.fabric().clone();
        PendingRoute(if fabric.routes_block() {
            self.offload(move || fabric.route(&target))
        } else {
            Offloaded::done(fabric.route(&target))
        })
    }

    /// The route, once it is made. Until then the future that is being polled waits for it, while
    /// an owner calls [`Self::run_on_wakeup`].
    pub fn take_route(&mut self, pending: &PendingRoute) -> Option<Result<Arc<Route>>> {
        self.register_for_wakeup();
        Some(pending.0.take()?.map(|route| {
            // A handle tells its device by that one's address, which no other may take meanwhile.
            let fabric = Arc::downgrade(self.allocator.fabric());
            self.routes.insert(Route { _owner: Box::new((route._owner, fabric)), ..route })
        }))
    }

    /// Lets the driver handle its descriptors, and says whether any, or any socket, was ready.
    pub(super) fn service_driver(&mut self) -> bool {
        let is_cut_short = self.selector.collect(&mut self.ready);
        let any_ready = !self.ready.is_empty();
        self.sockets.claim(&mut self.ready);
        // The driver's descriptors are level-triggered, and it does a bounded amount of work.
        self.may_be_ready = is_cut_short || !self.ready.is_empty();
        self.now = Instant::now();
        self.driver.service(&self.ready, self.now, &mut self.events);
        any_ready
    }

    /// Raising it ends a [wait for the wake-up](Self::register_for_wakeup), from any thread.
    pub fn wakeup(&self) -> Arc<Wakeup> {
        self.wakeup.clone()
    }

    /// Drops the events of a queue pair that is reset or destroyed, as they would strike its successor.
    pub fn discard_events(&mut self, id: QueueId) {
        self.events.retain(|event| !event.is_about(id));
    }

    /// A flush says nothing of its cause, but an event that is not handled yet may.
    pub fn cause_of_flush(&mut self, queue: QueueId, cm: Option<CmId>) -> Option<Error> {
        self.service_driver();
        // A sleeping host may not have seen what that consumed.
        self.selector.ring();
        self.events.iter().find_map(|event| match event {
            Event::QueueFailed(id, cause) if *id == queue => Some(cause.clone()),
            Event::Device(DeviceEvent::DeviceFailed(cause)) => Some(cause.clone()),
            Event::Cm(id, event) if Some(*id) == cm => cm::error_of(event),
            _ => None,
        })
    }

    pub fn device_name(&self) -> &str {
        &self.device_info().name
    }

    pub fn port_down(&self, port: u8) -> Error {
        Error::new(ErrorKind::PortDown, format!("port {port} of {} went down", self.device_name()))
    }
}
