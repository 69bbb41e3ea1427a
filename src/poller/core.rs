//! All that is under the poller's lock, and one turn of its event loop.

use super::{
    event_log::EventLog,
    io::Io,
    owner::{Flow, Key, Owner, Owners, QueueEvent},
    schedule::OwnerId,
    spin::{BURST, SpinPolicy, Wait},
    table::Target,
    task::Task,
    timers::{RETRY_PAUSE, Timer},
    watch::Watched,
};
use crate::{
    Error, ErrorKind, Result,
    fabric::{Completion, DeadDriver},
    info::DeviceEvent,
};
use std::time::{Duration, Instant};

/// The clock is read once in so many turns.
const TURNS_A_TICK: u32 = 64;
/// How often a spinning poller looks at its descriptors, for connection requests and the like.
const SERVICE_INTERVAL: Duration = Duration::from_micros(500);
/// A task whose operations are always ready yields no more often than this. In tokio each yield wakes
/// an idle worker.
const SLICE: Duration = Duration::from_millis(1);
const EVENTS_KEPT: usize = 256;

pub(crate) struct Core {
    pub io: Io,
    pub device_events: EventLog<DeviceEvent>,
    pub(super) owners: Owners,
    completions: Box<[Completion]>,
    next_service: Instant,
    yield_at: Instant,
    pub(super) spin: SpinPolicy,
    pub(super) backing: Backing,
    /// Loops that drive the poller by hand. While there is one, the reactor stands back.
    pub(super) hosts: usize,
    /// A host may be waiting on the descriptor, whose readiness nobody else may then consume.
    pub(super) host_asleep: bool,
    /// The driver is armed and was not touched since, so the descriptor announces what comes next.
    pub(super) armed: bool,
    pub(super) armed_at: Instant,
    pub(super) touches: u8,
    /// The reactor is the default, which reports a descriptor that became readable while it was awake.
    pub(super) keeps_edges: bool,
    pub(super) task: Task,
    /// What the reactor waits for may have changed from what it was last told.
    pub(super) rewatch: bool,
    pub(super) told: Option<(Watched, Option<Instant>)>,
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
    pub(super) fn new(
        io: Io,
        wait: Wait,
        backing: Backing,
        is_default: bool,
        poll_batch: usize,
    ) -> Self {
        Self {
            device_events: EventLog::new(EVENTS_KEPT),
            owners: Owners::default(),
            completions: vec![Completion::default(); poll_batch].into(),
            next_service: io.now,
            yield_at: io.now,
            spin: SpinPolicy::new(wait, io.now),
            backing,
            hosts: usize::from(backing == Backing::Host),
            host_asleep: false,
            armed: true,
            armed_at: io.now,
            touches: 0,
            keeps_edges: is_default,
            task: Task::new(is_default),
            rewatch: false,
            told: None,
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
        self.add_owner_on_any_member(make)
    }

    /// Likewise for one that can do without the primary of a composite device.
    pub fn add_owner_on_any_member<T: Owner>(
        &mut self,
        make: impl FnOnce(&mut Io, OwnerId) -> Result<T>,
    ) -> Result<Key<T>> {
        self.check_any_member()?;
        let id = self.io.schedule.add();
        let owner = make(&mut self.io, id).inspect_err(|_| self.io.schedule.remove(id))?;
        Ok(self.owners.insert(id, owner))
    }

    /// The poller's one owner of type `T`, which is made on first use and stays.
    pub fn singleton<T: Owner>(&mut self, make: fn(&Io, OwnerId) -> T) -> Result<Key<T>> {
        self.io.check_device()?;
        self.singleton_on_any_member(make)
    }

    pub fn singleton_on_any_member<T: Owner>(
        &mut self,
        make: fn(&Io, OwnerId) -> T,
    ) -> Result<Key<T>> {
        self.check_any_member()?;
        self.owners
            .find()
            .map_or_else(|| self.add_owner_on_any_member(|io, id| Ok(make(io, id))), Ok)
    }

    /// Fails if the poller has, or its device and that has no other member.
    pub fn check_any_member(&self) -> Result<()> {
        let has_others = !self.is_aborted && self.io.allocator.fabric().members().is_some();
        if has_others { Ok(()) } else { self.io.check_device() }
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
        let progress = (self.has_due_work() && self.run_due())
            | (self.io.sockets.urgent > 0 && self.poll_sockets())
            | self.poll_up_to(completions);
        self.spin.progressed |= progress;
        progress
    }

    /// Asks for sockets that are ready, unless the reactor is about to.
    #[inline(never)]
    fn poll_sockets(&mut self) -> bool {
        let (now, turns) = (self.io.now, self.io.turns);
        let (mut progress, mut period) =
            (false, if self.io.sockets.are_busy(now) { 1 } else { 16 });
        if let Some((_, Target { owner, token })) = self.io.sockets.hot {
            let owner = self.owners.any(owner).filter(|_| !self.is_aborted);
            (progress, period) = (owner.is_some_and(|it| it.poll_socket(&mut self.io, token)), 8);
        }
        let is_spinning = self.may_spin() || !self.is_watched();
        self.io.sockets.is_spinning = is_spinning;
        if let Some(left) = self.io.sockets.unserved.checked_sub(1) {
            self.io.sockets.unserved = left;
            return progress;
        }
        progress
            | (is_spinning && turns.is_multiple_of(period) && !self.host_asleep && self.service())
    }

    /// Turns it for a while, until something happens or `is_wanted` by another thread.
    pub(super) fn burst(&mut self, is_wanted: impl Fn() -> bool) -> bool {
        self.spin.has_spun = true;
        // Turns that make no system call are far quicker than the clock.
        let turns = if self.io.sockets.urgent > 0 { 4 } else { 32 };
        let mut end = None;
        while !is_wanted() {
            if (0..turns).any(|_| self.turn()) {
                return true;
            }
            let now = Instant::now();
            if now >= *end.get_or_insert(now + BURST) {
                self.spin.on_vain_burst();
                break;
            }
        }
        false
    }

    /// A spin that yields after each turn has found nothing in this one.
    pub(super) fn on_vain_turn(&mut self) {
        self.spin.has_spun = true;
        self.tick();
        self.spin.on_vain_burst();
    }

    /// A turn that does not count as a future's, and reads no clock.
    pub(super) fn work(&mut self) -> bool {
        self.tell_of_sockets();
        let progress = (self.has_due_work() && self.run_due()) | self.poll();
        self.spin.progressed |= progress;
        progress
    }

    /// Counts an operation that was ready at once. False means that its task is to yield.
    #[inline]
    pub fn spend_budget(&mut self) -> bool {
        self.io.budget -= 1;
        self.io.budget > 0 || self.renew_budget()
    }

    #[cold]
    fn renew_budget(&mut self) -> bool {
        let now = Instant::now();
        self.io.budget = u8::MAX;
        let goes_on = !std::mem::take(&mut self.io.must_yield) && now < self.yield_at;
        if !goes_on {
            self.yield_at = now + SLICE;
        }
        goes_on
    }

    #[inline]
    fn has_due_work(&self) -> bool {
        self.io.wakeup.is_raised() || self.io.deferred.len() | self.io.schedule.ready_count() != 0
    }

    /// Whether a turn has work that no descriptor will announce.
    pub(super) fn has_work(&self) -> bool {
        let Io { wants_poll, events, sockets, .. } = &self.io;
        self.has_due_work() || *wants_poll || !events.is_empty() || !sockets.ready.is_empty()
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

    #[cold]
    fn tick(&mut self) {
        self.io.now = Instant::now();
        self.spin.tick(self.io.now, self.io.counters.doorbells, self.io.waiters.yielding > 0);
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
        self.tell_of_sockets();
        if self.io.sockets.hot.is_some() && !self.io.sockets.are_busy(self.io.now) {
            // One that cannot be watched stays hot, and is read all the same.
            let _ = self.io.sockets.cool();
        }
        self.fire_timers();
        any_ready
    }

    fn tell_of_sockets(&mut self) {
        let mut told = 0;
        while let Some(&(Target { owner, token }, flags)) = self.io.sockets.ready.get(told) {
            if let Some(owner) = self.owners.any(owner).filter(|_| !self.is_aborted) {
                owner.on_ready(&mut self.io, token, flags);
            }
            told += 1;
        }
        if told > 1 {
            self.io.sockets.unserved = told;
        }
        self.io.sockets.ready.clear();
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

    /// Likewise in a runtime, whose idle workers hear of nothing while the poller is not armed.
    pub(super) fn may_spin_in_task(&self) -> bool {
        self.may_spin() && !self.task.is_late(self.io.now)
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
