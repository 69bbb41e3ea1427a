//! Those who wait for the pool, served in order so that small requests cannot starve a large one.
//!
//! The first may be waiting for memory that a task holds until its own, later request is met. So the
//! line is closed and open by turns, for ever longer times, and in the end stays open.

use crate::{
    buffers::Allocator,
    poller::{Io, PollerRef, WaitQueue, Waiting},
    sync::Mutex,
};
use std::{
    collections::BTreeSet,
    task::{Context, Poll},
    time::{Duration, Instant},
};

const FIRST_PERIOD: Duration = Duration::from_millis(10);
/// After so many periods, about 5 s, the line stays open.
const PERIODS: u32 = 9;

#[derive(Default)]
pub(super) struct Line {
    places: BTreeSet<u64>,
    next: u64,
    /// When the first became the first.
    since: Option<Instant>,
    waiters: WaitQueue,
}

/// Whether others may overtake a first that has `waited` so long, and when that changes.
fn period(waited: Duration) -> (bool, Option<Duration>) {
    let number = (waited.as_micros() / FIRST_PERIOD.as_micros() + 1).ilog2();
    let end = (number < PERIODS).then(|| FIRST_PERIOD * ((2 << number) - 1));
    (number % 2 == 1 || end.is_none(), end)
}

/// A place in the line, which is left on drop.
pub(super) struct Place<'a> {
    line: &'a Mutex<Line>,
    allocator: &'a Allocator,
    number: u64,
    waiting: Waiting<&'a PollerRef>,
}

impl<'a> Place<'a> {
    pub fn new(line: &'a Mutex<Line>, allocator: &'a Allocator, poller: &'a PollerRef) -> Self {
        let mut locked = line.lock();
        let number = locked.next;
        locked.next += 1;
        locked.places.insert(number);
        locked.since.get_or_insert_with(Instant::now);
        allocator.set_has_waiters(true);
        Self { line, allocator, number, waiting: Waiting::new(poller) }
    }

    /// Makes `attempt` whenever this place may. It is told how long the first has waited.
    pub fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut attempt: impl FnMut(Duration) -> Option<T>,
    ) -> Poll<T> {
        let (line, number) = (self.line, self.number);
        self.waiting.poll(cx, |core| attempt(line.lock().turn(&mut core.io, number)?))
    }
}

impl Line {
    fn turn(&mut self, io: &mut Io, place: u64) -> Option<Duration> {
        let since = self.since?;
        let waited = io.now().saturating_duration_since(since);
        let (is_open, end) = period(waited);
        let is_first = self.places.first() == Some(&place);
        // Memory that another pool gives up is not announced, so the first keeps looking.
        let again = end.or(is_first.then_some(waited + Duration::from_secs(1)));
        again.into_iter().for_each(|again| _ = io.is_past(since + again));
        if !is_first {
            io.waiters.register_for(&mut self.waiters, place);
        }
        (is_first || is_open).then(|| io.register_for_wakeup()).map(|()| waited)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        // The lock of a poller that has failed is not taken, and its waiters have all been woken.
        self.waiting.poller.clean_up(|core| {
            let mut line = self.line.lock();
            let was_first = line.places.first() == Some(&self.number);
            line.places.remove(&self.number);
            if was_first {
                let next = line.places.first().copied();
                line.since = next.map(|_| Instant::now());
                core.io.waiters.notify_up_to(&mut line.waiters, next.unwrap_or(u64::MAX));
                self.allocator.set_has_waiters(next.is_some());
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_line_opens_and_closes_by_turns_and_then_stays_open() {
        let (mut waited, mut states) = (Duration::ZERO, Vec::new());
        while let (is_open, Some(end)) = period(waited) {
            assert!(end > waited && period(end - Duration::from_micros(1)).0 == is_open);
            states.push(is_open);
            waited = end;
        }
        assert!(states.iter().enumerate().all(|(number, &is_open)| is_open == (number % 2 == 1)));
        assert!(period(waited).0 && period(Duration::from_secs(1 << 30)).0);
    }
}
