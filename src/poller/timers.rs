use super::{AgentKey, Engine, QueueKey, waiters::Spell};
use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    time::{Duration, Instant},
};

/// Who is told that a time has come. Each checks for itself whether it still cares.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Alarm {
    Waiter(Spell),
    Agent(AgentKey),
    StopDeadline(QueueKey),
    Chores,
}

pub(super) type Timers = BinaryHeap<Reverse<(Instant, Alarm)>>;

/// How soon something is tried again when nothing announces its change.
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(1);

impl Engine {
    /// The time at which the clock was last read: a few turns ago at most.
    #[inline]
    pub fn now(&self) -> Instant {
        self.now
    }

    /// Whether `deadline` has passed. If not, the future that is parking is woken then.
    pub fn is_past(&mut self, deadline: Instant) -> bool {
        let past = self.now >= deadline;
        if let (false, Some(spell)) = (past, self.waiters.parking()) {
            self.set_alarm(deadline, Alarm::Waiter(spell));
        }
        past
    }

    /// Calls `chore`, under the lock, now and then until it returns true.
    pub(super) fn add_chore(&mut self, chore: Box<dyn FnMut() -> bool + Send>) {
        if self.chores.is_empty() {
            self.set_alarm(Instant::now() + RETRY_PAUSE, Alarm::Chores);
        }
        self.chores.push(chore);
    }

    pub(super) fn set_alarm(&mut self, at: Instant, alarm: Alarm) {
        if self.timers.len() == self.timers.capacity() {
            self.timers.retain(|&Reverse((at, alarm))| match alarm {
                Alarm::Waiter(spell) => self.waiters.is_current(spell),
                Alarm::Agent(agent) => self.agenda.is_due_at(agent, at),
                Alarm::StopDeadline(_) | Alarm::Chores => true,
            });
            self.timers.reserve(self.timers.len());
        }
        self.timers.push(Reverse((at, alarm)));
    }

    /// When the poller must next run although no descriptor is ready.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let timer = self.timers.peek().map(|Reverse((at, _))| *at);
        timer.into_iter().chain(self.driver.deadline()).min()
    }

    pub(super) fn fire_alarms(&mut self) {
        while let Some(&Reverse((at, alarm))) = self.timers.peek()
            && at <= self.now
        {
            self.timers.pop();
            match alarm {
                Alarm::Waiter(spell) => self.waiters.wake(spell),
                Alarm::Agent(agent) => self.agenda.ring(agent, at),
                Alarm::StopDeadline(queue) => self.check_stop_deadline(queue),
                Alarm::Chores => {
                    self.chores.retain_mut(|chore| !chore());
                    if !self.chores.is_empty() {
                        self.set_alarm(self.now + 10 * RETRY_PAUSE, Alarm::Chores);
                    }
                }
            }
        }
    }
}
