//! All that is under the poller's lock, and one turn of its event loop.

use super::{
    cm::Recipient,
    event_log::EventLog,
    io::Io,
    owner::{Flow, Key, Owner, Owners, QueueEvent},
    schedule::OwnerId,
    spin::{SpinPolicy, Wait},
    table::{Tag, Target},
    timers::{RETRY_PAUSE, Timer},
};
use crate::{
    Error, ErrorKind, Result,
    fabric::{CmEvent, CmId, Completion, DeadDriver, Event},
    info::DeviceEvent,
};
use std::time::{Duration, Instant};

/// The clock is read once in so many turns.
const TURNS_A_TICK: u32 = 64;
/// How often a spinning poller looks at its descriptors, for connection requests and the like.
const SERVICE_INTERVAL: Duration = Duration::from_micros(500);
const EVENTS_KEPT: usize = 256;

pub(crate) struct Core {
    pub io: Io,
    pub device_events: EventLog<DeviceEvent>,
    owners: Owners,
    completions: Box<[Completion]>,
    next_service: Instant,
    pub(super) spin: SpinPolicy,
    /// Polls that may still be ready at once before one yields to other tasks.
    pub(super) budget: u8,
    pub(super) backing: Backing,
    /// Loops that drive the poller by hand. While there is one, the reactor stands back.
    pub(super) hosts: usize,
    /// A host may be waiting on the descriptor, whose readiness nobody else may then consume.
    pub(super) host_asleep: bool,
    /// The driver is armed and was not touched since, so the descriptor announces what comes next.
    pub(super) armed: bool,
    /// The reactor must be told what to wait for.
    pub(super) rewatch: bool,
    pub(super) is_aborted: bool,
}

/// What turns the poller when no future does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Backing {
    Reactor,
    Host,
    /// Nothing, so every future spins.
    Nothing,
    /// The thread that is exiting. Other threads' futures are not woken to find their handles closed.
    Exit,
}

impl Core {
    pub(super) fn new(io: Io, wait: Wait, backing: Backing, poll_batch: usize) -> Self {
        Self {
            device_events: EventLog::new(EVENTS_KEPT),
            owners: Owners::default(),
            completions: vec![Completion::default(); poll_batch].into(),
            next_service: io.now,
            spin: SpinPolicy::new(wait, io.now),
            budget: u8::MAX,
            backing,
            hosts: usize::from(backing == Backing::Host),
            host_asleep: false,
            armed: true,
            rewatch: false,
            is_aborted: false,
            io,
        }
    }

    /// Adds the owner that `make` builds, unless that fails.
    pub fn add_owner<T: Owner>(
        &mut self,
        make: impl FnOnce(&mut Io, OwnerId) -> Result<T>,
    ) -> Result<Key<T>> {
        self.io.check_device()?;
        let id = self.io.schedule.add();
        let owner = make(&mut self.io, id).inspect_err(|_| self.io.schedule.remove(id))?;
        Ok(self.owners.insert(id, owner))
    }

    /// The poller's one owner of type `T`, which is made on first use and stays.
    pub fn singleton<T: Owner>(&mut self, make: fn(&Io, OwnerId) -> T) -> Result<Key<T>> {
        self.io.check_device()?;
        self.owners.find().map_or_else(|| self.add_owner(|io, id| Ok(make(io, id))), Ok)
    }

    #[inline]
    pub fn owner<T: Owner>(&mut self, key: Key<T>) -> (&mut T, &mut Io) {
        (self.owners.get(key), &mut self.io)
    }

    /// Runs what is due and polls once, without blocking. Says whether anything happened.
    #[inline(never)]
    pub fn turn(&mut self) -> bool {
        self.turn_up_to(usize::MAX)
    }

    #[inline(always)]
    pub(super) fn turn_up_to(&mut self, completions: usize) -> bool {
        self.io.turns = self.io.turns.wrapping_add(1);
        if self.io.turns.is_multiple_of(TURNS_A_TICK) {
            self.tick();
        }
        let progress = (self.has_due_work() && self.run_due()) | self.poll_up_to(completions);
        self.spin.progressed |= progress;
        progress
    }

    /// A turn that does not count as a future's, and reads no clock.
    pub(super) fn work(&mut self) -> bool {
        let progress = (self.has_due_work() && self.run_due()) | self.poll();
        self.spin.progressed |= progress;
        progress
    }

    /// Counts an operation that was ready at once. False means that its task is to yield.
    #[inline]
    pub fn spend_budget(&mut self) -> bool {
        self.budget -= 1;
        if self.budget == 0 {
            self.budget = u8::MAX;
            return false;
        }
        true
    }

    #[inline]
    fn has_due_work(&self) -> bool {
        self.io.wakeup.is_raised() || self.io.deferred.len() | self.io.schedule.ready_count() != 0
    }

    /// Whether a turn has work that no descriptor will announce.
    pub(super) fn has_work(&self) -> bool {
        self.has_due_work() || self.io.wants_poll || !self.io.events.is_empty()
    }

    #[inline(never)]
    fn run_due(&mut self) -> bool {
        if self.io.wakeup.take() {
            self.on_wakeup();
        }
        for _ in 0..self.io.schedule.ready_count() {
            let Some(id) = self.io.schedule.pop() else { break };
            let Some(owner) = self.owners.any(id).filter(|_| !self.is_aborted) else { continue };
            if owner.run(&mut self.io) == Flow::Finished {
                self.owners.remove(id);
                self.io.schedule.remove(id);
            }
        }
        while let Some(queue) = self.io.deferred.pop() {
            self.notify(queue, QueueEvent::Resume);
        }
        true
    }

    #[cold]
    fn on_wakeup(&mut self) {
        self.io.deferred.append(&mut self.io.starved);
        for (queue, job) in std::mem::take(&mut self.io.connecting) {
            match job.take() {
                Some(Ok(())) => self.notify(queue, QueueEvent::Connected(None)),
                Some(Err(error)) => self.notify(queue, QueueEvent::Failed(error)),
                None => self.io.connecting.push((queue, job)),
            }
        }
        self.io.waiters.notify(&mut self.io.wakeup_waiters);
        self.io.schedule.on_wakeup();
    }

    /// The second half of a turn: polls the device, and hands on what it has.
    #[inline(never)]
    pub fn poll(&mut self) -> bool {
        self.poll_up_to(usize::MAX)
    }

    #[inline(always)]
    fn poll_up_to(&mut self, limit: usize) -> bool {
        let progress = self.poll_completions(limit);
        if self.io.events.is_empty() {
            return progress;
        }
        self.handle_events();
        true
    }

    #[inline(always)]
    fn poll_completions(&mut self, limit: usize) -> bool {
        let Self { io, owners, completions, .. } = self;
        let room = completions.len().min(limit);
        io.wants_poll = false;
        let polled = io.driver.poll(&mut completions[..room], &mut io.events);
        if polled.completions == 0 {
            return polled.busy;
        }
        io.counters.completions += polled.completions as u64;
        owners.dispatch(io, &completions[..polled.completions]);
        true
    }

    /// Hands on a completion that its poller did not want.
    #[inline(never)]
    pub fn dispatch(&mut self, completion: &Completion) {
        self.owners.dispatch(&mut self.io, std::slice::from_ref(completion));
        self.spin.progressed = true;
    }

    /// Handles the completions that are there now. Traffic that never pauses cuts this short.
    pub fn poll_backlog(&mut self) {
        for _ in 0..1024 {
            let before = self.io.counters.completions;
            self.io.driver.look_everywhere();
            self.poll_completions(usize::MAX);
            if self.io.counters.completions == before {
                break;
            }
        }
    }

    fn notify(&mut self, queue: Tag, event: QueueEvent) {
        if let Some(Target { owner, token }) = self.io.queues.target(queue)
            && let Some(owner) = self.owners.any(owner).filter(|_| !self.is_aborted)
        {
            owner.on_event(&mut self.io, token, event);
        }
    }

    #[cold]
    fn handle_events(&mut self) {
        // The completions that came before an event are handled before it.
        self.poll_backlog();
        // A queue is found now, as an earlier event may destroy it and its id may be reused.
        let queues = &self.io.queues;
        let find = |event: Event| match event {
            Event::QueueFailed(id, _) | Event::LastReceiveTaken(id) => (queues.of_pair(id), event),
            Event::SharedQueueFailed(id, _) => (queues.of_shared(id), event),
            _ => (None, event),
        };
        for found in self.io.events.drain(..).map(find).collect::<Vec<_>>() {
            match found {
                (_, Event::Device(event)) => self.handle_device_event(event),
                (_, Event::Cm(id, event)) => self.handle_cm_event(id, event),
                (Some(queue), Event::QueueFailed(_, why) | Event::SharedQueueFailed(_, why)) => {
                    self.notify(queue, QueueEvent::Failed(why));
                }
                (Some(queue), Event::LastReceiveTaken(_)) => {
                    self.notify(queue, QueueEvent::LastReceive);
                }
                (None, _) => {}
            }
        }
    }

    fn handle_cm_event(&mut self, id: CmId, event: CmEvent) {
        match self.io.cm().handle(id, event) {
            Some(Recipient::Queue(queue, outcome)) => {
                let connected = |established| QueueEvent::Connected(Some(established));
                self.notify(queue, outcome.map_or_else(QueueEvent::Failed, connected));
            }
            Some(Recipient::Listener(Target { owner, token })) => {
                self.owners
                    .any(owner)
                    .into_iter()
                    .for_each(|it| it.on_request(&mut self.io, token));
            }
            None => {}
        }
    }

    fn handle_device_event(&mut self, event: DeviceEvent) {
        crate::log::info!(?event, "device event");
        match &event {
            DeviceEvent::DeviceFailed(_) if self.io.device_failure.is_some() => return,
            DeviceEvent::DeviceFailed(cause) => {
                self.io.device_failure = Some(cause.clone());
                self.fail_queues(None, cause);
                for id in self.io.cm().all_ids() {
                    self.handle_cm_event(id, CmEvent::Failed(cause.clone()));
                }
            }
            // Left alone, a receive on a fallen port would wait for ever.
            &DeviceEvent::PortDown(port) => self.fail_queues(Some(port), &self.io.port_down(port)),
            // The port's addresses may have changed.
            DeviceEvent::PortActive(_) | DeviceEvent::PortChanged(_) => {
                self.io.routes = Default::default();
            }
            DeviceEvent::QueuePairFailed(..) | DeviceEvent::Missed(_) => {}
        }
        self.device_events.push(event);
        self.io.waiters.notify(&mut self.device_events.waiters);
    }

    fn fail_queues(&mut self, port: Option<u8>, cause: &Error) {
        for queue in self.io.queues.on_port(port) {
            self.notify(queue, QueueEvent::Failed(cause.clone()));
        }
    }

    #[cold]
    fn tick(&mut self) {
        self.io.now = Instant::now();
        self.spin.tick(self.io.now, self.io.counters.doorbells);
        if self.io.now >= self.next_service && !self.host_asleep {
            self.service();
        } else {
            self.fire_timers();
        }
    }

    /// Handles descriptors and timers, and says whether a descriptor was ready.
    pub(super) fn service(&mut self) -> bool {
        let any_ready = self.io.service_driver();
        self.next_service = self.io.now + SERVICE_INTERVAL;
        self.fire_timers();
        any_ready
    }

    fn fire_timers(&mut self) {
        while let Some((at, timer)) = self.io.timers.pop_due(self.io.now) {
            match timer {
                Timer::Waiter(registration) => self.io.waiters.wake(registration),
                Timer::Owner(owner) => self.io.schedule.fire_timer(owner, at),
                Timer::Queue(queue) if self.io.queues.target(queue).is_some() => {
                    // Completions may be waiting in a poller that nobody turned.
                    self.poll_backlog();
                    self.notify(queue, QueueEvent::Deadline);
                }
                Timer::Queue(_) => {}
                Timer::Retries => {
                    self.io.retries.retain_mut(|attempt| !attempt());
                    if !self.io.retries.is_empty() {
                        self.io.set_timer(self.io.now + 10 * RETRY_PAUSE, Timer::Retries);
                    }
                }
            }
        }
    }

    #[inline]
    pub(super) fn may_spin(&self) -> bool {
        self.spin.may_spin(self.io.counters.doorbells)
    }

    /// Arms, then looks once more. True means that nothing came, and the descriptor or the deadline
    /// announces whatever comes next.
    pub(super) fn try_arm(&mut self) -> bool {
        // An edge-triggered reactor would not hear again of what is ready already.
        if (self.service() && self.service()) || self.has_work() {
            self.work();
            return false;
        }
        if let Err(error) = self.io.driver.arm() {
            // The timer keeps the poller going until arming works again.
            crate::log::warn!(%error, "cannot arm the completion queues");
            self.io.retry(Box::new(|| true));
        }
        self.io.wakeup.fall_asleep();
        if self.work() || self.has_work() {
            self.io.wakeup.wake_up();
            return false;
        }
        self.io.counters.sleeps += 1;
        self.set_armed(true);
        true
    }

    pub(super) fn set_armed(&mut self, armed: bool) {
        self.armed = armed;
        self.rewatch = true;
        self.io.waiters.slow_unlock = true;
    }

    /// The first touch after arming: from here on the descriptor cannot be relied on.
    #[cold]
    pub(super) fn disarm(&mut self) {
        self.io.now = Instant::now();
        self.io.wakeup.wake_up();
        self.set_armed(false);
        if self.host_asleep {
            self.io.selector.ring();
        }
    }

    /// Whether the reactor is the one to turn the poller when no future does.
    #[inline]
    pub(super) fn is_watched(&self) -> bool {
        self.backing == Backing::Reactor && self.hosts == 0
    }

    pub(super) fn is_lingering(&mut self) -> bool {
        !self.is_aborted && self.owners.all().any(|owner| owner.is_lingering())
    }

    pub(super) fn begin_exit(&mut self) {
        self.backing = Backing::Exit;
        if !self.is_aborted {
            self.owners.all().for_each(|owner| owner.begin_exit(&mut self.io));
        }
    }

    /// Fails every operation, after our own code has unwound under the lock.
    #[cold]
    pub(super) fn abort(&mut self) {
        let cause = Error::new(
            ErrorKind::DeviceFailed,
            "the poller has stopped after a panic inside verbline. Open the device again, and \
             please report the panic's message",
        );
        self.io.driver.abort();
        self.destroy_driver(&cause);
        self.io.cm_ids = Default::default();
        self.io.events.clear();
        self.device_events.push(DeviceEvent::DeviceFailed(cause));
        self.io.waiters.end_parking();
        self.io.waiters.wake_everyone();
    }

    /// Once the driver is gone nothing touches posted memory, so that can be given back.
    fn destroy_driver(&mut self, cause: &Error) {
        self.io.driver = Box::new(DeadDriver(cause.clone()));
        (self.io.device_failure, self.is_aborted) = (Some(cause.clone()), true);
        // SAFETY: the driver has just been dropped.
        self.owners.all().for_each(|owner| unsafe { owner.abort(cause) });
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        self.destroy_driver(&Error::new(ErrorKind::Closed, "the device was closed"));
    }
}
