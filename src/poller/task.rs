//! What a poller knows of its task in a tokio runtime.
//!
//! The task waits for the descriptor in that runtime's reactor, so no wake-up crosses a thread. It
//! also turns the poller once a future has left it. The poller's own reactor only checks now and
//! then that the task runs, and stands in while the runtime is blocked or gone.

use crate::{
    defer,
    reactor::runtime::{self, Place},
};
use std::{
    task::Waker,
    time::{Duration, Instant},
};

/// The reactor stands in for this long after a future has waited outside the runtime.
const SHARED_FOR: Duration = Duration::from_secs(1);
/// A task that waits longer than this, twice in a row, is behind tasks that compute, unless they
/// turned the poller often meanwhile. It then counts as late for a multiple of that wait.
const LATE: Duration = Duration::from_micros(100);
const OFTEN: Duration = Duration::from_micros(5);
const LATE_FACTOR: u32 = 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The user chose a reactor, or the runtime has none.
    Barred,
    /// With the runtime whose end has ended it, which would still accept a task and drop it.
    Absent(Option<Place>),
    Starting(Place),
    Running(Place),
}

pub(super) struct Task {
    state: State,
    /// Present while it waits to be woken.
    waker: Option<Waker>,
    /// When it was woken, and the poller's count of turns then.
    woken_at: Option<(Instant, u32)>,
    has_waited_long: bool,
    is_responsive: bool,
    has_run: bool,
    shared_until: Option<Instant>,
    late_until: Option<Instant>,
    /// A future has yielded, and so is sure to turn the poller again.
    pub stands_back: bool,
}

impl Task {
    pub fn new(is_wanted: bool) -> Self {
        Self {
            state: if is_wanted { State::Absent(None) } else { State::Barred },
            waker: None,
            woken_at: None,
            has_waited_long: false,
            is_responsive: false,
            has_run: false,
            shared_until: None,
            late_until: None,
            stands_back: false,
        }
    }

    /// Whether the task is to be spawned now, as this thread is in a runtime.
    pub fn begin(&mut self) -> bool {
        let State::Absent(ended) = self.state else { return false };
        let place =
            runtime::place().filter(|here| ended.is_none_or(|it| it.runtime != here.runtime));
        place.inspect(|&place| self.state = State::Starting(place)).is_some()
    }

    /// It has ended. One that never ran is not tried again.
    pub fn end(&mut self) {
        let state = match self.state {
            State::Running(place) => State::Absent(Some(place)),
            _ => State::Barred,
        };
        *self = Self::new(false);
        self.state = state;
    }

    /// Whether the reactor may leave the descriptor to it.
    #[inline]
    pub fn is_in_charge(&self) -> bool {
        self.is_responsive && self.shared_until.is_none()
    }

    /// Whether it is in charge, and will turn the poller without being woken.
    #[inline]
    pub fn is_coming(&self) -> bool {
        self.is_in_charge() && self.waker.is_none()
    }

    /// Whether this thread is a worker of its runtime, or `None` if it is outside that.
    fn is_on_worker(&self) -> Option<bool> {
        let State::Running(own) = self.state else { return None };
        runtime::place().filter(|here| here.runtime == own.runtime).map(|here| here.is_worker)
    }

    /// A future on this thread has to wait. Says whether the task does that for it.
    pub fn takes_over(&mut self, now: Instant, to_wake: &mut Vec<Waker>) -> bool {
        if !matches!(self.state, State::Running(_)) {
            return false;
        }
        let Some(is_worker) = self.is_on_worker() else {
            self.shared_until = Some(now + SHARED_FOR);
            return false;
        };
        self.shared_until.take_if(|until| *until <= now);
        self.stands_back = false;
        if !self.is_responsive {
            // If the runtime is running again, this shows it.
            to_wake.extend(self.waker.take());
        }
        is_worker && self.is_in_charge()
    }

    /// Has it turn the poller once the running task has yielded, and says whether it will. From
    /// another thread that is done only `at_any_cost`.
    pub fn wake(&mut self, at_any_cost: bool, turns: u32, to_wake: &mut Vec<Waker>) -> bool {
        let is_due = self.is_in_charge() && self.is_on_worker().is_some_and(|it| it || at_any_cost);
        if is_due {
            to_wake.extend(self.waker.take());
            self.woken_at = Some((Instant::now(), turns));
        }
        is_due
    }

    pub fn on_run(&mut self, now: Instant, turns: u32) {
        if let State::Starting(place) = self.state {
            self.state = State::Running(place);
        }
        (self.is_responsive, self.has_run) = (true, true);
        let Some((woken_at, turns_then)) = self.woken_at.take() else { return };
        let wait = now.saturating_duration_since(woken_at);
        let is_long = wait > LATE.max(OFTEN * turns.wrapping_sub(turns_then));
        if std::mem::replace(&mut self.has_waited_long, is_long)
            && is_long
            && runtime::workers() > 1
        {
            self.late_until = Some(now + wait.min(LATE * 10) * LATE_FACTOR);
        }
    }

    /// Whether other workers may be idle while it waits for its turn.
    pub fn is_late(&self, now: Instant) -> bool {
        self.late_until.is_some_and(|until| now < until)
    }

    pub fn rest(&mut self, waker: &Waker) {
        self.waker.get_or_insert_with(|| waker.clone());
    }

    /// It comes again by itself.
    pub fn stay_awake(&mut self) {
        self.waker = None;
    }

    /// Takes it for blocked, unless it has run since this was last called.
    pub fn check(&mut self) {
        self.is_responsive &= std::mem::take(&mut self.has_run);
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        // It then finds that its poller is gone.
        if let Some(waker) = self.waker.take() {
            defer::until_unlocked(|| waker.wake());
        }
    }
}
