//! One call, from its first poll to its reply or its cancellation.

use super::{
    body::Body,
    lending::Lending,
    outgoing::{Outgoing, Route},
    shared::{Handle, Role, State},
    table::failure_of,
};
use crate::{
    Error, ErrorKind, Result,
    connection::{Departure, lease::Lease},
    defer::contain,
    memory::Buffer,
    poller::{PollerRef, Waiting},
    proto::call::{CallId, Failure, Kind, Options, Trailer},
};
use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

/// The future of [`Client::call`](super::Client::call). It starts when it is first polled, and
/// dropping it cancels the handler.
#[must_use = "a call starts when it is polled"]
pub struct Call<B> {
    progress: Progress,
    /// Until it is sent.
    body: Option<B>,
    method: u32,
    lending: Option<Box<Lending>>,
}

// It never gives out a pinned reference to its body.
impl<B> Unpin for Call<B> {}

struct Progress {
    handle: Arc<Handle>,
    deadline: Option<Instant>,
    /// Until it has started, its own limit. Then all the time that it has, until it has waited.
    timeout: Option<Duration>,
    /// Its entry in the table, from its first poll to its end.
    key: Option<u32>,
    messages_sent: u32,
    outgoing: Option<Box<Outgoing>>,
    /// Its place among the poller's waiters, while it drives that.
    waiting: Option<Waiting<Arc<PollerRef>>>,
}

/// What a call is to do next.
#[derive(Clone, Copy)]
enum Step {
    Send(CallId, Departure, Role),
    Wait(Role),
    /// It has an outcome, but must first give up its place.
    Cancel,
    End,
}

/// What a call takes out of the table. The wakers are the executor's, and so leave the lock first.
#[derive(Default)]
struct Ending {
    outcome: Option<Result<Buffer>>,
    waker: Option<Waker>,
    /// That of a call which is to drive the poller in its stead.
    successor: Option<Waker>,
}

impl<B> Call<B> {
    #[inline]
    pub(super) fn new(handle: Arc<Handle>, method: u32, body: B) -> Self {
        let (deadline, key, outgoing, messages_sent, waiting) = Default::default();
        let timeout = handle.timeout;
        let progress =
            Progress { handle, deadline, timeout, key, outgoing, messages_sent, waiting };
        Self { progress, body: Some(body), method, lending: None }
    }

    /// Has it fail with `TimedOut` at `deadline`, or when an earlier limit is reached. The deadline
    /// travels with the request, and the server drops the handler when it has passed.
    ///
    /// It has no effect on a call that has been polled.
    #[inline]
    pub fn deadline(mut self, deadline: Instant) -> Self {
        let Progress { key, deadline: own, .. } = &mut self.progress;
        if key.is_none() {
            *own = Some(own.map_or(deadline, |own| own.min(deadline)));
        }
        self
    }

    /// Gives it a [`deadline`](Self::deadline) of `timeout` after its first poll. This replaces the
    /// [client's](super::Client::with_timeout).
    #[inline]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        if self.progress.key.is_none() {
            self.progress.timeout = Some(timeout);
        }
        self
    }

    /// Has it carry a lease of its own connection, so that the handler can read or write that memory
    /// when it is ready: see [`Request::ticket`](super::Request::ticket). Add it before the call is
    /// polled. A second lease replaces the first.
    ///
    /// The lease ends with the call. With any outcome, the call is ready only once the lease is
    /// [reclaimed](Lease::reclaim). Dropping the call drops the lease, which starts the same.
    pub fn lease(mut self, lease: Lease) -> Self {
        self.lending = Some(Box::new(Lending::new(lease)));
        self
    }
}

impl<B: Body> Call<B> {
    #[inline]
    fn send(&mut self, id: CallId, departure: Departure) -> Result<()> {
        let progress = &mut self.progress;
        let left = |at: Instant| at.saturating_duration_since(Instant::now());
        let options = Options {
            ticket: self.lending.as_ref().map(|lending| &lending.ticket),
            timeout: progress.timeout.or_else(|| progress.deadline.map(left)),
        };
        let kind = Kind::Request { method: self.method, flags: options.flags() };
        let route = Route { connection: &progress.handle.shared.connection, id, departure };
        match B::send(&mut self.body, &(options, Trailer { id, kind }), route)? {
            None => progress.messages_sent = 1,
            outgoing => progress.outgoing = outgoing,
        }
        Ok(())
    }

    /// Goes on until it has to wait, or has put its outcome into `ending`.
    #[inline]
    fn advance(&mut self, cx: &mut Context<'_>, ending: &mut Ending) -> Result<()> {
        let mut step = match (self.progress.key, self.body.is_some()) {
            (Some(key), is_unsent) => self.progress.look(key, is_unsent, cx, ending),
            (None, true) => self.progress.start(cx)?,
            (None, false) => return Err(Error::invalid("the call has ended already")),
        };
        loop {
            let role = match step {
                Step::Send(id, departure, role) => self.send(id, departure).map(|()| role)?,
                Step::Wait(role) => role,
                Step::Cancel => {
                    self.progress.cancel(ending);
                    return Ok(());
                }
                Step::End => return Ok(()),
            };
            let progress = &mut self.progress;
            if role == Role::Follower && progress.outgoing.is_none() && progress.waiting.is_none() {
                return Ok(());
            }
            let Poll::Ready(next) = progress.wait(role, self.body.is_some(), cx, ending)? else {
                return Ok(());
            };
            step = next;
        }
    }
}

impl<B: Body> Future for Call<B> {
    type Output = Result<Buffer>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (this, mut ending) = (self.get_mut(), Ending::default());
        if this.lending.as_ref().is_none_or(|lending| !lending.is_ending()) {
            if let Err(error) = this.advance(cx, &mut ending) {
                this.progress.give_up(error, &mut ending);
            }
            if ending.outcome.is_none() {
                return Poll::Pending;
            }
            this.body = None;
            this.progress.end(&mut ending);
        }
        match &mut this.lending {
            None => ending.outcome.map_or(Poll::Pending, Poll::Ready),
            Some(lending) => {
                let outcome = lending.poll_end(ending.outcome, cx);
                this.lending.take_if(|_| outcome.is_ready());
                outcome
            }
        }
    }
}

impl Progress {
    #[inline]
    fn start(&mut self, cx: &Context<'_>) -> Result<Step> {
        if self.timeout.is_some() || self.deadline.is_some() {
            self.start_clock()?;
        }
        let waker = cx.waker().clone();
        let state = &mut *self.handle.shared.state.lock();
        if let Some(refusal) = &state.table.refusal {
            return Err(refusal.clone());
        }
        let (key, id) = state.table.insert(waker, self.deadline);
        self.key = Some(key);
        self.timeout.take_if(|_| id.is_none());
        Ok(go_on(state, key, id, self.deadline))
    }

    /// Makes both limits the earlier of the two, with one look at the clock.
    fn start_clock(&mut self) -> Result<()> {
        let now = Instant::now();
        let left = self.deadline.map(|at| at.saturating_duration_since(now));
        let timeout = self.timeout.into_iter().chain(left).min().unwrap_or(Duration::MAX);
        self.deadline = now.checked_add(timeout);
        self.timeout = self.deadline.map(|_| timeout);
        if timeout.is_zero() { Err(failure_of(Failure::Expired, b"")) } else { Ok(()) }
    }

    /// Finds out what has become of it, and leaves the task's waker if it is to wait.
    #[inline]
    fn look(&self, key: u32, is_unsent: bool, cx: &Context<'_>, ending: &mut Ending) -> Step {
        let concluded = conclude(&mut self.handle.shared.state.lock(), key, ending);
        concluded.unwrap_or_else(|| self.register(key, is_unsent, cx, ending))
    }

    #[inline(never)]
    fn register(&self, key: u32, is_unsent: bool, cx: &Context<'_>, ending: &mut Ending) -> Step {
        // Cloning and dropping a waker are the executor's code, and so happen outside the lock.
        let mut waker = Some(cx.waker().clone());
        let state = &mut *self.handle.shared.state.lock();
        conclude(state, key, ending).unwrap_or_else(|| {
            let entry = state.table.entry(key);
            std::mem::swap(&mut entry.waker, &mut waker);
            let id = entry.id.filter(|_| is_unsent);
            state.table.depose_driver_of(cx.waker());
            go_on(state, key, id, self.deadline)
        })
    }

    /// Goes on with sending and, as the driver, with reading.
    fn wait(
        &mut self,
        role: Role,
        is_unsent: bool,
        cx: &mut Context<'_>,
        ending: &mut Ending,
    ) -> Poll<Result<Step>> {
        let (shared, key) = (&*self.handle.shared, self.key.expect("it has started"));
        if let Some(outgoing) = &mut self.outgoing {
            let sent = outgoing.poll(&shared.connection, cx);
            self.messages_sent = outgoing.messages_sent();
            if let Poll::Ready(sent) = sent {
                self.outgoing = None;
                sent?;
            }
        }
        if !role.drives() {
            self.waiting = None;
            if role == Role::Uncovered {
                shared.run_reader();
            }
            return Poll::Pending;
        }
        let poller = &shared.connection.device().poller().0;
        let waiting = self.waiting.get_or_insert_with(|| Waiting::new(poller.clone()));
        waiting.set_yielding(role == Role::SharedDriver);
        let concluded = shared.connection.poll_with_lock(waiting, cx, |locked| {
            let state = &mut *shared.state.lock();
            // Whoever else has read a batch has taken the role away.
            let is_deposed = state.table.driver != Some(key) && !state.is_unbacked;
            let has_read = !is_deposed && state.table.receive(locked, Some(key));
            let has_place = is_unsent && state.table.entry(key).id.is_some();
            let must_look = is_deposed || has_read || has_place;
            conclude(state, key, ending).map(Some).or(must_look.then_some(None))
        });
        concluded.map(|step| Ok(step.unwrap_or_else(|| self.register(key, is_unsent, cx, ending))))
    }

    /// It has left the table.
    #[inline]
    fn end(&mut self, ending: &mut Ending) {
        (self.key, self.outgoing, self.waiting) = (None, None, None);
        ending.successor.take().into_iter().for_each(|waker| contain(|| waker.wake()));
    }

    /// Ends a call whose request cannot be sent. A server that has closed may have said why.
    #[cold]
    fn give_up(&mut self, mut error: Error, ending: &mut Ending) {
        let shared = &self.handle.shared;
        if error.kind() == ErrorKind::Disconnected {
            shared.connection.with_lock(|locked| {
                let table = &mut shared.state.lock().table;
                while table.receive(locked, None) {}
                error = table.refusal.clone().unwrap_or(error.clone());
            });
        }
        self.cancel(ending);
        ending.outcome = Some(Err(error));
    }

    /// Leaves the table, and tells the server if it has a place there.
    #[cold]
    fn cancel(&mut self, ending: &mut Ending) {
        let shared = &*self.handle.shared;
        let Some(key) = self.key.take().filter(|_| shared.process.is_current()) else { return };
        let kind = Kind::Cancel { messages: self.messages_sent };
        // Under the poller's lock no answer can free the place, so this precedes its next request.
        let needs_reader = shared.connection.with_lock(|locked| {
            let state = &mut *shared.state.lock();
            if let Some(id) = state.table.withdraw(key) {
                // If that fails, so has the connection, as the reader finds.
                _ = locked.send(&mut Some(()), &Trailer { id, kind }, Departure::Unknown);
            }
            leave(state, key, ending);
            state.table.expects_more() && !state.is_covered(None)
        });
        if needs_reader {
            shared.run_reader();
        }
    }
}

/// Gives a call with no outcome its role. With an `id`, it is to send its request.
#[inline]
fn go_on(state: &mut State, key: u32, id: Option<CallId>, deadline: Option<Instant>) -> Step {
    let role = state.role_of(key, deadline);
    id.map_or(Step::Wait(role), |id| Step::Send(id, state.next_departure(role), role))
}

/// The last step of a call that has an outcome.
#[inline]
fn conclude(state: &mut State, key: u32, ending: &mut Ending) -> Option<Step> {
    let entry = Some(state.table.entry(key)).filter(|entry| entry.outcome.is_some())?;
    if entry.id.is_some() {
        return Some(Step::Cancel);
    }
    leave(state, key, ending);
    Some(Step::End)
}

#[inline]
fn leave(state: &mut State, key: u32, ending: &mut Ending) {
    let entry = state.table.remove(key);
    std::mem::swap(&mut ending.outcome, &mut entry.outcome);
    std::mem::swap(&mut ending.waker, &mut entry.waker);
    if let Some(successor) = state.successor() {
        std::mem::swap(&mut ending.successor, &mut successor.waker);
    }
}

impl Drop for Progress {
    #[inline]
    fn drop(&mut self) {
        if self.key.is_some() {
            let ending = &mut Ending::default();
            self.cancel(ending);
            self.end(ending);
        }
    }
}

impl<B> fmt::Debug for Call<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("method", &self.method).finish_non_exhaustive()
    }
}
