//! All that is under the poller's lock, and its rhythm of turns, clock readings and sleep.

use super::{Agent, Engine, Wait};
use std::time::{Duration, Instant};

/// The clock is read once in so many turns.
const TURNS_A_TICK: u32 = 64;
/// Turns that make a system call take longer than this for a tick.
const QUICK_TICK: Duration = Duration::from_micros(4);
/// How often a spinning poller looks at its descriptors, for connection requests and the like.
const SERVICE_INTERVAL: Duration = Duration::from_micros(500);

pub(crate) struct Core {
    pub engine: Engine,
    pub(super) agents: Vec<Option<Box<dyn Agent>>>,
    pub(super) wait: Wait,
    pub(super) backing: Backing,
    /// Loops that drive the poller by hand. While there is one, the reactor stands back.
    pub(super) hosts: usize,
    /// A host may be waiting on the descriptor, whose readiness nobody else may then consume.
    pub(super) host_asleep: bool,
    /// The driver is armed and was not touched since, so the descriptor announces what comes next.
    pub(super) armed: bool,
    /// The reactor must be told what to wait for.
    pub(super) rewatch: bool,
    ticks: u32,
    turns_to_tick: u32,
    /// Polls that may still be ready at once before one yields to other tasks.
    pub(super) budget: u8,
    /// A turn got somewhere since the clock was last read.
    active: bool,
    /// The count of doorbells at that time. Posting is a reason to spin too.
    doorbells_seen: u64,
    last_active: Instant,
    /// The last tick took no more than [`QUICK_TICK`].
    pub(super) turns_are_quick: bool,
    /// The time to spin ran out.
    tired: bool,
    next_service: Instant,
}

/// What drives the poller when no future does.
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
    pub(super) fn new(engine: Engine, wait: Wait, backing: Backing) -> Self {
        let now = engine.now;
        Self {
            engine,
            agents: Vec::new(),
            wait,
            backing,
            hosts: usize::from(backing == Backing::Host),
            host_asleep: false,
            armed: true,
            rewatch: false,
            ticks: 0,
            turns_to_tick: TURNS_A_TICK,
            budget: u8::MAX,
            active: false,
            doorbells_seen: 0,
            last_active: now,
            turns_are_quick: false,
            tired: false,
            next_service: now,
        }
    }

    /// Does what can be done without blocking, and says whether anything happened.
    #[inline(never)]
    pub fn turn(&mut self) -> bool {
        self.turn_up_to(usize::MAX)
    }

    #[inline(always)]
    pub(super) fn turn_up_to(&mut self, completions: usize) -> bool {
        self.turns_to_tick -= 1;
        if self.turns_to_tick == 0 {
            self.tick();
        }
        self.work_up_to(completions)
    }

    /// The turns so far, modulo 2³².
    pub(super) fn turns(&self) -> u32 {
        self.ticks.wrapping_mul(TURNS_A_TICK).wrapping_add(TURNS_A_TICK - self.turns_to_tick)
    }

    /// A turn that does not count as a future's.
    pub(super) fn work(&mut self) -> bool {
        self.work_up_to(usize::MAX)
    }

    #[inline(always)]
    fn work_up_to(&mut self, completions: usize) -> bool {
        let progress = self.engine.turn(completions);
        if progress {
            self.active = true;
        }
        if self.engine.agenda.is_empty() & self.engine.doorbells_due.is_empty() {
            return progress;
        }
        self.follow_up();
        true
    }

    #[inline(never)]
    fn follow_up(&mut self) {
        self.run_agents();
        self.engine.ring_due_doorbells();
    }

    pub(super) fn was_active(&self) -> bool {
        self.active || self.engine.counters.doorbells != self.doorbells_seen
    }

    #[cold]
    fn tick(&mut self) {
        (self.ticks, self.turns_to_tick) = (self.ticks.wrapping_add(1), TURNS_A_TICK);
        let now = Instant::now();
        self.turns_are_quick = now - std::mem::replace(&mut self.engine.now, now) <= QUICK_TICK;
        if self.was_active() {
            (self.active, self.doorbells_seen) = (false, self.engine.counters.doorbells);
            self.last_active = now;
        }
        self.tired =
            matches!(self.wait, Wait::SpinThenSleep(spin) if now - self.last_active >= spin);
        if now >= self.next_service && !self.host_asleep {
            self.service();
        } else {
            self.engine.fire_alarms();
        }
    }

    /// Handles descriptors and timers, and says whether a descriptor was ready.
    pub(super) fn service(&mut self) -> bool {
        let any_ready = self.engine.service_driver();
        self.next_service = self.engine.now + SERVICE_INTERVAL;
        self.engine.fire_alarms();
        any_ready
    }

    /// Whether the policy has a waiter spin now rather than sleep.
    #[inline]
    pub(super) fn may_spin(&self) -> bool {
        match self.wait {
            Wait::Spin => true,
            Wait::Sleep => false,
            Wait::SpinThenSleep(_) => self.was_active() || !self.tired,
        }
    }

    /// Arms, then looks once more. True means that nothing came, and the descriptor or the deadline
    /// announces whatever comes next.
    pub(super) fn try_arm(&mut self) -> bool {
        // An edge-triggered reactor would not hear again of what is ready already.
        if (self.service() && self.service()) || self.engine.has_work() {
            self.work();
            return false;
        }
        if let Err(error) = self.engine.driver.arm() {
            // The timer keeps the poller going until arming works again.
            crate::log::warn!(%error, "cannot arm the completion queues");
            self.engine.add_chore(Box::new(|| true));
        }
        self.engine.notice.fall_asleep();
        if self.work() || self.engine.has_work() {
            self.engine.notice.wake_up();
            return false;
        }
        self.engine.counters.sleeps += 1;
        self.set_armed(true);
        true
    }

    pub(super) fn set_armed(&mut self, armed: bool) {
        self.armed = armed;
        self.rewatch = true;
        self.engine.waiters.chores_due = true;
    }

    /// The first touch after arming: from here on the descriptor cannot be relied on.
    #[cold]
    pub(super) fn disturb(&mut self) {
        self.engine.notice.wake_up();
        self.set_armed(false);
        if self.host_asleep {
            self.engine.selector.ring();
        }
    }

    /// Whether the reactor is the one to drive the poller when no future does.
    #[inline]
    pub(super) fn is_watched(&self) -> bool {
        self.backing == Backing::Reactor && self.hosts == 0
    }
}
