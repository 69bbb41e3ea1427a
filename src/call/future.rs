//! One call, from its first poll to its reply or its cancellation.

use super::{
    outgoing::{self, Outgoing},
    shared::{Shared, State},
    table::{Entry, failure_of},
};
use crate::{
    Error, ErrorKind, Result,
    connection::Departure,
    defer::contain,
    memory::{Buffer, Gather},
    poller::{PollerRef, Waiting},
    proto::call::{CallId, Failure, Kind, Trailer},
};
use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

/// Fewer requests than this are not worth a frame of their own while others are coming.
const LEAST_PACK: usize = 16;

/// The future of [`Client::call`](super::Client::call). It starts when it is first polled, and
/// dropping it cancels the handler.
#[must_use = "a call starts when it is polled"]
pub struct Call<B> {
    method: u32,
    /// The body until it is sent, or why there is none.
    body: Option<Result<B>>,
    progress: Progress,
}

// It never gives out a pinned reference to its body.
impl<B> Unpin for Call<B> {}

struct Progress {
    shared: Arc<Shared>,
    deadline: Option<Instant>,
    /// Its entry in the table, from its first poll to its end.
    key: Option<usize>,
    outgoing: Option<Box<Outgoing>>,
    messages_sent: u32,
    /// Its place among the poller's waiters, while it drives that.
    waiting: Option<Waiting<Arc<PollerRef>>>,
}

/// What a call is to do next.
enum Step {
    Send(CallId, Departure, Role),
    Wait(Role),
    /// It has an outcome, but must first give up its place.
    Cancel,
    End(Ended),
}

/// How a call waits.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Driver,
    Follower,
    /// Likewise, once it has started the reader.
    Uncovered,
}

/// What is left to do outside the locks for a call that has left the table.
struct Ended {
    entry: Entry,
    /// A call that is to drive the poller in its stead.
    successor: Option<Waker>,
}

impl<B> Call<B> {
    pub(super) fn new(shared: Arc<Shared>, method: u32, body: Result<B>) -> Self {
        let (deadline, key, outgoing, messages_sent, waiting) = Default::default();
        let progress = Progress { shared, deadline, key, outgoing, messages_sent, waiting };
        Self { method, body: Some(body), progress }
    }

    /// Has it fail with `TimedOut` at `deadline`, or at an earlier one that it has already. The
    /// deadline travels with the request, and the server drops the handler when it has passed.
    ///
    /// It has no effect on a call that has been polled.
    pub fn deadline(mut self, deadline: Instant) -> Self {
        let own = &mut self.progress.deadline;
        if self.progress.key.is_none() {
            *own = Some(own.map_or(deadline, |own| own.min(deadline)));
        }
        self
    }

    /// Sets the [`deadline`](Self::deadline) to `timeout` from now.
    pub fn timeout(self, timeout: Duration) -> Self {
        Instant::now().checked_add(timeout).into_iter().fold(self, Self::deadline)
    }
}

impl<B: Gather> Call<B> {
    #[inline]
    fn send(&mut self, id: CallId, departure: Departure) -> Result<()> {
        let (progress, Some(body)) = (&mut self.progress, self.body.take()) else { return Ok(()) };
        let timeout = progress.deadline.map(|at| at.saturating_duration_since(Instant::now()));
        let trailer = Trailer { id, kind: Kind::Request { method: self.method, timeout } }.encode();
        progress.outgoing =
            outgoing::send(&progress.shared.connection, body?, (id, &trailer), departure)?;
        progress.messages_sent = u32::from(progress.outgoing.is_none());
        Ok(())
    }
}

impl<B: Gather> Future for Call<B> {
    type Output = Result<Buffer>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let mut step = match (this.progress.key, &this.body) {
            (Some(key), body) => this.progress.look(key, body.is_some(), cx),
            (None, Some(Ok(_))) => this.progress.start(cx)?,
            (None, Some(Err(error))) => return Poll::Ready(Err(error.clone())),
            (None, None) => return Poll::Ready(Err(Error::invalid("the call has ended already"))),
        };
        let outcome = loop {
            let role = match step {
                Step::Send(id, departure, role) => match this.send(id, departure) {
                    Ok(()) => role,
                    Err(error) => break Err(this.progress.give_up(error)),
                },
                Step::Wait(role) => role,
                Step::Cancel => break this.progress.cancel().expect("it has an outcome"),
                Step::End(ended) => break this.progress.end(ended).expect("it has an outcome"),
            };
            step = match this.progress.wait(role, this.body.is_some(), cx) {
                Poll::Ready(Ok(step)) => step,
                Poll::Ready(Err(error)) => break Err(this.progress.give_up(error)),
                Poll::Pending => return Poll::Pending,
            };
        };
        this.body = None;
        Poll::Ready(outcome)
    }
}

impl Progress {
    #[inline]
    fn start(&mut self, cx: &Context<'_>) -> Result<Step> {
        if self.deadline.is_some_and(|at| at <= Instant::now()) {
            return Err(failure_of(Failure::Expired, b""));
        }
        let mut waker = Some(cx.waker().clone());
        let state = &mut *self.shared.state.lock();
        let (key, id) = state.table.insert(&mut waker, self.deadline)?;
        self.key = Some(key);
        Ok(go_on(state, key, id, self.deadline))
    }

    /// Finds out what has become of it, and leaves the task's waker if it is to wait.
    #[inline]
    fn look(&self, key: usize, is_unsent: bool, cx: &Context<'_>) -> Step {
        // Cloning and dropping a waker are the executor's code, and so happen outside the lock.
        let mut waker = None;
        loop {
            let mut state = self.shared.state.lock();
            if let Some(step) = conclude(&mut state, key) {
                return step;
            }
            let entry = &mut state.table.calls[key];
            if waker.is_some() {
                std::mem::swap(&mut entry.waker, &mut waker);
            } else if !entry.waker.as_ref().is_some_and(|own| own.will_wake(cx.waker())) {
                drop(state);
                waker = Some(cx.waker().clone());
                continue;
            }
            let (id, table) = (entry.id.filter(|_| is_unsent), &mut state.table);
            // A task that has started several calls may now wait for only one of them.
            let is_own = |waker: &Waker| waker.will_wake(cx.waker());
            table.driver.take_if(|driver| table.calls[*driver].waker.as_ref().is_some_and(is_own));
            return go_on(&mut state, key, id, self.deadline);
        }
    }

    /// Goes on with sending and, as the driver, with reading.
    #[inline]
    fn wait(&mut self, role: Role, is_unsent: bool, cx: &mut Context<'_>) -> Poll<Result<Step>> {
        let (shared, key) = (&*self.shared, self.key.expect("it has started"));
        if let Some(outgoing) = &mut self.outgoing {
            let sent = outgoing.poll(&shared.connection, cx);
            self.messages_sent = outgoing.messages_sent();
            if let Poll::Ready(sent) = sent {
                self.outgoing = None;
                sent?;
            }
        }
        if role != Role::Driver {
            self.waiting = None;
            if role == Role::Uncovered {
                shared.run_reader();
            }
            return Poll::Pending;
        }
        let poller = &shared.connection.device().poller().0;
        let waiting = self.waiting.get_or_insert_with(|| Waiting::new(poller.clone()));
        let concluded = shared.connection.poll_with_lock(waiting, cx, |locked| {
            let state = &mut *shared.state.lock();
            // Whoever else has read a batch has taken the role away.
            let is_deposed = state.table.driver != Some(key) && !state.is_unbacked;
            let has_read = !is_deposed && state.table.receive(locked, Some(key));
            let has_place = is_unsent && state.table.calls[key].id.is_some();
            conclude(state, key).map(Some).or((is_deposed || has_read || has_place).then_some(None))
        });
        concluded.map(|step| Ok(step.unwrap_or_else(|| self.look(key, is_unsent, cx))))
    }

    #[inline]
    fn end(&mut self, Ended { entry, successor }: Ended) -> Option<Result<Buffer>> {
        (self.key, self.outgoing, self.waiting) = (None, None, None);
        successor.into_iter().for_each(|waker| contain(|| waker.wake()));
        entry.outcome
    }

    /// Ends a call whose request cannot be sent. A server that has closed may have said why.
    #[cold]
    fn give_up(&mut self, error: Error) -> Error {
        let told = self.shared.connection.with_lock(|locked| {
            let table = &mut self.shared.state.lock().table;
            while error.kind() == ErrorKind::Disconnected && table.receive(locked, None) {}
            table.refusal.clone()
        });
        self.cancel();
        told.unwrap_or(error)
    }

    /// Leaves the table, and tells the server if it has a place there. Gives its outcome, if any.
    #[cold]
    fn cancel(&mut self) -> Option<Result<Buffer>> {
        let (shared, key) = (&*self.shared, self.key.filter(|_| self.shared.process.is_current())?);
        let kind = Kind::Cancel { messages: self.messages_sent };
        // Under the poller's lock no answer can free the place, so this precedes its next request.
        let (ended, needs_reader) = shared.connection.with_lock(|locked| {
            let state = &mut *shared.state.lock();
            let ended = leave(state, key);
            if let Some(id) = ended.entry.id {
                // If that fails, so has the connection, as the reader finds.
                _ = locked.send((), &Trailer { id, kind }.encode(), Departure::Unknown);
            }
            (ended, state.table.expects_more() && !state.is_covered(None))
        });
        if needs_reader {
            shared.run_reader();
        }
        self.end(ended)
    }
}

/// Gives a call with no outcome its role. With an `id`, it is to send its request.
#[inline]
fn go_on(state: &mut State, key: usize, id: Option<CallId>, deadline: Option<Instant>) -> Step {
    let table = &mut state.table;
    let has_company = table.woken > 0;
    let drives = !has_company && *table.driver.get_or_insert(key) == key;
    let role = if drives || state.is_unbacked {
        Role::Driver
    } else {
        state.last_follower = key;
        if state.is_covered(deadline) { Role::Follower } else { Role::Uncovered }
    };
    let Some(id) = id else { return Step::Wait(role) };
    // With half of the calls on their way, the server works while this end deals with the others.
    let is_half = state.held_back + 1 >= LEAST_PACK.max(state.table.calls.len() / 2);
    let departure = match has_company {
        true if !is_half => Departure::Later,
        false if !drives => Departure::Unknown,
        _ => Departure::Now,
    };
    state.held_back = if departure == Departure::Later { state.held_back + 1 } else { 0 };
    Step::Send(id, departure, role)
}

/// The last step of a call that has an outcome.
#[inline]
fn conclude(state: &mut State, key: usize) -> Option<Step> {
    let entry = Some(&state.table.calls[key]).filter(|entry| entry.outcome.is_some())?;
    Some(if entry.id.is_some() { Step::Cancel } else { Step::End(leave(state, key)) })
}

#[inline]
fn leave(state: &mut State, key: usize) -> Ended {
    let (entry, table) = (state.table.remove(key), &mut state.table);
    let is_vacant = table.woken == 0 && table.driver.is_none();
    let successor = table.calls.get_mut(state.last_follower).filter(|_| is_vacant);
    Ended { entry, successor: successor.and_then(|entry| entry.waker.take()) }
}

impl Drop for Progress {
    #[inline]
    fn drop(&mut self) {
        if self.key.is_some() {
            self.cancel();
        }
    }
}

impl<B> fmt::Debug for Call<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("method", &self.method).finish_non_exhaustive()
    }
}
