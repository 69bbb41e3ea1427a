//! The driver, all that is posted to it, and one turn of the work between them.

use super::{
    QueueKey, RingOwner, WaitList,
    agent::Agenda,
    cm::Meeting,
    event_log::EventLog,
    events::EVENTS_KEPT,
    operations::Operations,
    queue::{Generations, Queues, Tag},
    routes::Routes,
    shared_receives::SharedQueues,
    timers::Timers,
    waiters::Waiters,
};
use crate::{
    Error,
    fabric::{CmId, Completion, Driver, Event, Ready, ReceiveRequest, Selector},
    info::DeviceEvent,
    memory::{Allocator, Notice},
};
use std::{collections::HashMap, sync::Arc, time::Instant};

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

pub(crate) struct Engine {
    /// Dropped first, so that the device lets go of all memory before that is freed.
    pub(super) driver: Box<dyn Driver>,
    pub(super) queues: Queues,
    pub(super) shared: SharedQueues,
    pub(super) operations: Operations,
    pub(super) waiters: Waiters,
    pub(super) agenda: Agenda,
    pub(super) allocator: Arc<Allocator>,
    pub(super) counters: PollerCounters,
    pub(super) now: Instant,

    pub(super) doorbells_due: Vec<QueueKey>,
    pub(super) refills_due: Vec<RingOwner>,
    /// Rings that wait for memory to come back.
    pub(super) starved: Vec<RingOwner>,
    /// Queues that wait for an offloaded step.
    pub(super) connecting: Vec<QueueKey>,
    pub(super) events: Vec<Event>,
    pub(super) jobs: Vec<crate::reactor::MustRun>,
    pub(super) chores: Vec<Box<dyn FnMut() -> bool + Send>>,
    pub(super) timers: Timers,

    pub(super) notice: Arc<Notice>,
    pub(super) notice_waiters: WaitList,
    pub(super) selector: Arc<Selector>,
    pub(super) meetings: HashMap<CmId, Meeting>,
    pub(super) routes: Routes,
    pub(super) log: EventLog<DeviceEvent>,
    pub(super) device_failure: Option<Error>,
    pub(super) is_aborted: bool,
    pub(super) queue_generations: Generations,
    pub(super) shared_generations: Generations,

    /// The last poll's.
    pub(super) completions: Box<[Completion]>,
    ready: Vec<Ready>,
    pub(super) receive_requests: Vec<ReceiveRequest>,
}

impl Engine {
    pub(super) fn new(
        driver: Box<dyn Driver>,
        allocator: Arc<Allocator>,
        selector: Arc<Selector>,
        notice: Arc<Notice>,
        poll_batch: usize,
    ) -> Self {
        Self {
            driver,
            queues: Queues::default(),
            shared: SharedQueues::default(),
            operations: Operations::default(),
            waiters: Waiters::default(),
            agenda: Agenda::default(),
            allocator,
            counters: PollerCounters::default(),
            now: Instant::now(),
            doorbells_due: Vec::new(),
            refills_due: Vec::new(),
            starved: Vec::new(),
            connecting: Vec::new(),
            events: Vec::new(),
            jobs: Vec::new(),
            chores: Vec::new(),
            timers: Timers::new(),
            notice,
            notice_waiters: WaitList::default(),
            selector,
            meetings: HashMap::new(),
            routes: Routes::default(),
            log: EventLog::new(EVENTS_KEPT),
            device_failure: None,
            is_aborted: false,
            queue_generations: Generations::default(),
            shared_generations: Generations::default(),
            completions: vec![Completion::default(); poll_batch].into(),
            ready: Vec::with_capacity(64),
            receive_requests: Vec::new(),
        }
    }

    /// The pool, for agents. When it is spent, see [`Self::wake_agent_on_notice`].
    #[inline]
    pub fn allocator(&self) -> &Allocator {
        &self.allocator
    }

    /// In an attempt that finds nothing: has its future woken by the next [`Self::notify`] of
    /// `list`. It does nothing while the future spins.
    #[inline]
    pub fn enlist(&mut self, list: &mut WaitList) {
        self.waiters.enlist(list);
    }

    /// Wakes the futures on `list`, after the lock is left.
    #[inline]
    pub fn notify(&mut self, list: &mut WaitList) {
        self.waiters.notify(list);
    }

    /// Whether a turn has work that no descriptor will announce.
    #[inline]
    pub(super) fn has_work(&self) -> bool {
        !(self.doorbells_due.is_empty()
            && self.refills_due.is_empty()
            && self.events.is_empty()
            && self.agenda.is_empty())
    }

    /// Posts what is due and handles up to `limit` completions. Says whether anything happened.
    #[inline(always)]
    pub(super) fn turn(&mut self, limit: usize) -> bool {
        if self.notice.is_raised() || self.doorbells_due.len() | self.refills_due.len() != 0 {
            return self.turn_with_more_due(limit);
        }
        self.reap_and_handle_events(limit)
    }

    #[inline(never)]
    fn turn_with_more_due(&mut self, limit: usize) -> bool {
        self.do_what_is_due() | self.reap_and_handle_events(limit)
    }

    #[inline(always)]
    fn reap_and_handle_events(&mut self, limit: usize) -> bool {
        let progress = self.reap(limit);
        if self.events.is_empty() {
            return progress;
        }
        crate::sync::unlikely();
        self.handle_events();
        true
    }

    fn do_what_is_due(&mut self) -> bool {
        let noticed = self.notice.take();
        if noticed {
            self.pass_on_notice();
        }
        self.ring_due_doorbells();
        self.refill_due_rings();
        noticed
    }

    #[cold]
    fn pass_on_notice(&mut self) {
        self.refills_due.append(&mut self.starved);
        self.finish_connect_jobs();
        self.waiters.notify(&mut self.notice_waiters);
        self.agenda.pass_on_notice();
    }

    #[inline(always)]
    fn reap(&mut self, limit: usize) -> bool {
        let room = self.completions.len().min(limit);
        let polled = self.driver.poll(&mut self.completions[..room], &mut self.events);
        if polled.completions == 0 {
            return polled.busy;
        }
        self.counters.completions += polled.completions as u64;
        if polled.completions > 1 {
            self.dispatch(polled.completions);
        } else if !self.complete_lone() {
            self.dispatch_one();
        }
        true
    }

    /// Handles the completions that are there now. Traffic that never pauses cuts this short.
    pub fn reap_backlog(&mut self) {
        for _ in 0..1024 {
            let before = self.counters.completions;
            self.driver.look_everywhere();
            self.reap(usize::MAX);
            if self.counters.completions == before {
                break;
            }
        }
    }

    /// A message that comes alone is waited for, so it gets code with no loops.
    #[inline(never)]
    fn dispatch_one(&mut self) {
        match Tag::split(self.completions[0].id) {
            (Tag::RECEIVE, tag, _) => _ = self.complete_run(tag, 0..1),
            (Tag::SHARED, tag, place) => self.complete_shared(tag, place, 0),
            _ => self.dispatch(1),
        }
    }

    #[inline(never)]
    fn dispatch(&mut self, count: usize) {
        let mut index = 0;
        while index < count {
            index += match Tag::split(self.completions[index].id) {
                (Tag::SEND, tag, place) => {
                    self.complete_send(tag, place, index);
                    1
                }
                (Tag::RECEIVE, tag, _) => self.complete_receives(tag, index..count),
                (Tag::SHARED, tag, place) => {
                    self.complete_shared(tag, place, index);
                    1
                }
                // Posted by hand through the raw handles.
                _ => 1,
            };
        }
    }

    /// Lets the driver handle its descriptors, and says whether any was ready.
    pub(super) fn service_driver(&mut self) -> bool {
        self.selector.collect(&mut self.ready);
        self.now = Instant::now();
        self.driver.service(&self.ready, self.now, &mut self.events);
        !self.ready.is_empty()
    }
}
