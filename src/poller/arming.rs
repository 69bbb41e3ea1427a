//! Arming the poller, and deciding who turns it while it is not armed.

use super::{
    core::{Backing, Core},
    watch::Watched,
};
use std::time::{Duration, Instant};

/// Arming again as soon as a future has touched the poller spares a timer and a wake-up. It is given
/// up after so many touches in a row that each follow the last within this time.
const MOST_TOUCHES: u8 = 32;
const TOUCH_GAP: Duration = Duration::from_micros(10);

impl Core {
    /// The descriptor has ended a sleep.
    pub(super) fn wake_up(&mut self) {
        self.touches = 0;
        self.spin.on_wake_up();
        self.spin.progressed |= self.service();
    }

    /// Arms, then looks once more. True means that nothing came, and the descriptor or the deadline
    /// announces whatever comes next.
    pub(super) fn try_arm(&mut self) -> bool {
        let (woken, cooled) = (self.io.waiters.to_wake.len(), self.io.sockets.cool());
        // An edge-triggered reactor would not hear again of what is ready already.
        let is_unsure = self.io.may_be_ready || !(self.keeps_edges && self.is_watched());
        let must_look = is_unsure || matches!(cooled, Ok(true));
        if (must_look && self.service() && self.io.may_be_ready && self.service())
            || self.has_work()
        {
            self.work();
            return false;
        }
        if let Err(error) = cooled.and(self.io.driver.arm()) {
            // The timer keeps the poller going until arming works again.
            crate::log::warn!(%error, "cannot arm the completion queues");
            self.io.retry(Box::new(|| true));
        }
        self.io.wakeup.fall_asleep();
        if self.work() || self.has_work() || self.io.waiters.to_wake.len() > woken {
            self.io.wakeup.wake_up();
            return false;
        }
        self.io.counters.sleeps += 1;
        self.io.now = Instant::now();
        self.set_armed(true);
        true
    }

    pub(super) fn set_armed(&mut self, armed: bool) {
        (self.armed, self.armed_at) = (armed, self.io.now);
        self.rewatch = true;
        self.io.waiters.slow_unlock = true;
    }

    /// The first touch after arming: from here on the descriptor cannot be relied on.
    #[cold]
    pub(super) fn disarm(&mut self) {
        self.io.now = Instant::now();
        let rest = self.io.now - self.armed_at;
        self.spin.on_rest(rest);
        self.touches = if rest < TOUCH_GAP { self.touches.saturating_add(1) } else { 0 };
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

    /// Whether nothing but futures turns it, so that each must spin.
    #[inline]
    pub fn is_unbacked(&self) -> bool {
        matches!(self.backing, Backing::Nothing | Backing::Exit) && self.hosts == 0
    }

    /// A future is about to wait. Says whether the poller's task turns the poller for it.
    pub(super) fn leave_to_task(&mut self) -> bool {
        let (is_watched, waiters) = (self.is_watched(), &mut self.io.waiters);
        let was_in_charge = self.task.is_in_charge();
        let takes_over = is_watched && self.task.takes_over(self.io.now, &mut waiters.to_wake);
        // The leader may be a future that nobody polls any more. If not, it comes forward again.
        waiters.leader = waiters.leader.filter(|_| !takes_over);
        self.rewatch |= was_in_charge != self.task.is_in_charge();
        waiters.slow_unlock |= self.rewatch || !waiters.to_wake.is_empty();
        takes_over
    }

    /// Sees to it that somebody turns a poller which is being left awake, or arms it.
    pub(super) fn hand_over(&mut self) {
        if self.armed || !self.is_watched() || self.io.waiters.leader.is_some() {
            return;
        }
        // Behind tasks that compute, the task would keep idle workers from hearing of more.
        let is_calm = !self.may_spin_in_task();
        let is_cheap = self.keeps_edges && self.touches < MOST_TOUCHES && !self.has_work();
        if (is_calm && is_cheap && self.try_arm()) || self.task.is_coming() {
            return;
        }
        let is_needed = self.io.waiters.needs_leader();
        // An idle poller is armed on the spot: a leader might be the very task that touches it after
        // each parking, and would then never rest.
        if !self.task.wake(is_needed, self.io.turns, &mut self.io.waiters.to_wake)
            && is_needed
            && (self.may_spin()
                || self.spin.is_active(self.io.counters.doorbells)
                || !self.try_arm())
        {
            self.io.waiters.promote();
        }
    }

    /// What the reactor is to wait for, if anything.
    pub(super) fn watched(&self) -> Option<(Watched, Option<Instant>)> {
        let watched = match (self.armed, self.task.is_in_charge()) {
            (true, false) => (Watched::Descriptor, self.io.deadline()),
            (true, true) => (Watched::Task, self.io.deadline()),
            (false, has_task) => (Watched::Futures { has_task }, None),
        };
        self.is_watched().then_some(watched)
    }

    /// Whether the reactor would miss something if it went on as it was last told.
    pub(super) fn must_tell_reactor(&mut self) -> bool {
        let Some((watched, deadline)) = self.watched() else {
            self.told = None;
            return false;
        };
        let is_sooner =
            |told: Option<Instant>| deadline.is_some_and(|at| told.is_none_or(|it| at < it));
        self.told.is_none_or(|told| told.0 != watched || is_sooner(told.1))
    }

    pub(super) fn end_task(&mut self) {
        self.task.end();
        // It may have taken an edge with it.
        (self.io.may_be_ready, self.rewatch, self.io.waiters.slow_unlock) = (true, true, true);
    }
}
