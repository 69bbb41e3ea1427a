use super::{
    duplex::Connection,
    handle::Handle,
    path::Rail,
    transfer::{Direction, JobId, Order, Outcome},
};
use crate::{
    Error, ErrorKind, Result,
    memory::{Claim, Extent, Region},
    poller::{PollerRef, Waiting},
    proto::transfer::{Pages, Ticket},
};
use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

/// How long after its deadline a transfer waits for the peer to confirm that nothing more lands.
const GRACE: Duration = Duration::from_millis(100);

/// A read or write of a peer's [`Lease`](crate::transfer::Lease), from [`Connection::read`] or
/// [`Connection::write`]. It starts when it is first polled, and finishes when all its bytes are in place.
/// It keeps its connection open.
///
/// Dropping it starts what [`cancel`](Self::cancel) waits for.
///
/// # Errors
/// With nothing sent: `OutOfBounds` if a page lies outside the lease or the region; `RemoteAccess` if the
/// ticket forbids it or is another connection's; `Busy` if the program has borrowed the bytes;
/// `InvalidInput` for a read into a read-only region; `ForeignBuffer` for another device's region.
///
/// With any part of it in place: `RemoteAccess` if the lease was reclaimed; `TimedOut`; `Unsupported` if
/// no card can reach a dma-buf; or what broke the connection.
#[must_use = "a transfer starts only when it is polled"]
pub struct Transfer {
    handle: Handle,
    state: State,
    deadline: Option<Instant>,
    is_overdue: bool,
    waiting: Waiting<Arc<PollerRef>>,
}

enum State {
    New(Request),
    /// Another lease or transfer of its bytes is ending.
    Claiming(Request, Pin<Box<dyn Future<Output = Result<Claim>> + Send + Sync>>),
    Running(JobId),
    Ended(Outcome),
}

#[derive(Clone)]
struct Request {
    direction: Direction,
    ticket: Ticket,
    region: Region,
    pages: Pages,
    notification: Option<u64>,
}

/// How a [`Transfer`] that was cancelled has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ended {
    /// Any part of it may be in place, and the peer is not notified.
    Cancelled,
    /// It had finished already, with its notification.
    Completed,
}

impl Connection {
    /// Writes `pages` of `region` into the lease that the peer has sent the `ticket` of.
    ///
    /// Transfers are not ordered with each other or with messages. Where two of them write the same bytes
    /// at once, either may win.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// use {std::time::Duration, verbline::transfer::{Access, Pages}};
    /// let (ours, theirs) = (device.register(*b"head body"), device.alloc_region(16)?);
    /// let lease = server.lend(&theirs, .., Access::WRITE).await?;
    /// let pages = Pages::new([5..9, 0..4], [0..8])?;
    /// client.write(&lease.ticket(), &ours, &pages).timeout(Duration::from_secs(10)).await?;
    /// lease.reclaim().await;
    /// assert_eq!(&*theirs.bytes(..8).await?, b"bodyhead");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Cancel safety
    /// Dropping the [`Transfer`] stops it, with any part of it in place.
    pub fn write(&self, ticket: &Ticket, region: &Region, pages: &Pages) -> Transfer {
        Transfer::new(self, Direction::Write, ticket, region, pages)
    }

    /// Like [`write`](Self::write), from the peer's lease into `pages` of `region`.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// # use verbline::transfer::{Access, Pages};
    /// let (ours, theirs) = (device.alloc_region(4)?, device.register(*b"head body"));
    /// let lease = server.lend(&theirs, .., Access::READ).await?;
    /// client.read(&lease.ticket(), &ours, &Pages::contiguous(0..4, 5)?).await?;
    /// assert_eq!(&*ours.bytes(..).await?, b"body");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Cancel safety
    /// Dropping the [`Transfer`] stops it, with any part of it in place.
    pub fn read(&self, ticket: &Ticket, region: &Region, pages: &Pages) -> Transfer {
        Transfer::new(self, Direction::Read, ticket, region, pages)
    }

    /// The pairs of cards that carry its transfers now. They are made when the first needs them; until
    /// then, and where there are none, transfers are copied through the connection's own path.
    pub fn rails(&self) -> Vec<Rail> {
        self.handle().with(|session, env| session.rails(env))
    }
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Closed, "the transfer was cancelled")
}

fn timed_out() -> Error {
    Error::new(ErrorKind::TimedOut, "the transfer did not finish by its deadline")
}

impl Request {
    fn check(&self, handle: &Handle) -> Result<()> {
        let Self { direction, ticket, pages, .. } = self;
        if !ticket.access.contains(direction.access()) {
            let (wanted, held) = (direction.access(), ticket.access);
            let message = format!("the transfer needs {wanted:?}, but the lease has {held:?}");
            return Err(Error::new(ErrorKind::RemoteAccess, message));
        } else if pages.remote_end() > ticket.len {
            let (end, len) = (pages.remote_end(), ticket.len);
            let message =
                format!("a range of the transfer ends at {end}, outside a lease of {len} bytes");
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        handle.check_region(&self.region)
    }

    /// The bytes to claim, and whether they are written.
    fn extent(&self) -> (Extent, bool) {
        (Extent::Pages(self.pages.clone()), self.direction == Direction::Read)
    }

    fn start(&self, handle: &Handle, claim: Claim) -> Result<JobId> {
        let Self { direction, ticket, notification, .. } = *self;
        let needs_card = ticket.is_on_device || claim.memory.is_on_device;
        let order = Order {
            direction,
            lease: ticket.lease,
            pages: self.pages.clone(),
            needs_card,
            notification,
        };
        handle.with(|session, env| session.start_transfer(env, ticket.lender, order, claim))
    }
}

impl Transfer {
    fn new(
        connection: &Connection,
        direction: Direction,
        ticket: &Ticket,
        region: &Region,
        pages: &Pages,
    ) -> Self {
        let handle = connection.handle().clone();
        let poller = handle.device.poller().0.clone();
        poller.inspect(|core| handle.call(core, |session, _| session.add_handle()));
        let (region, pages) = (region.clone(), pages.clone());
        let state =
            State::New(Request { direction, ticket: *ticket, region, pages, notification: None });
        Self { handle, state, deadline: None, is_overdue: false, waiting: Waiting::new(poller) }
    }

    /// Has the peer's [`notification`](Connection::notification) give `value` once all the bytes are in
    /// place, and never before. The transfer then finishes when the peer's side has that.
    ///
    /// # Panics
    /// If it has been polled.
    #[track_caller]
    pub fn notify(mut self, value: u64) -> Self {
        let State::New(request) = &mut self.state else {
            panic!("the transfer has started already")
        };
        request.notification = Some(value);
        self
    }

    /// Has it cancelled at `deadline`, if it is being awaited, and then fail with `TimedOut`.
    ///
    /// By then nothing more of it lands, unless the peer has been silent for 100 ms, as a stopped process is.
    /// The error says so, and [`cancel`](Self::cancel) can still wait for it.
    pub fn deadline(mut self, deadline: Instant) -> Self {
        self.deadline = Some(deadline);
        self
    }

    /// A [`deadline`](Self::deadline) that counts from now.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.deadline = Instant::now().checked_add(limit);
        self
    }

    /// Stops it, and waits until nothing more of it lands and its bytes of the region are free.
    ///
    /// A read waits only for this end's cards. A write that no card carries waits for the peer's process.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// # use verbline::transfer::{Access, Ended, Pages};
    /// # let (region, theirs) = (device.alloc_region(1 << 20)?, device.alloc_region(1 << 20)?);
    /// # let lease = server.lend(&theirs, .., Access::READ).await?;
    /// let mut transfer = client.read(&lease.ticket(), &region, &Pages::contiguous(0..1 << 20, 0)?);
    /// let _ = futures::poll!(&mut transfer);
    /// transfer.cancel().await?;
    /// region.bytes_mut(..).await?.fill(0);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// What broke the connection under a write or a notification. The region is free, but the peer may
    /// have been notified, and only its `reclaim` is sure to keep late bytes out.
    ///
    /// # Cancel safety
    /// Cancelling is like dropping it.
    pub async fn cancel(self) -> Result<Ended> {
        let mut this = self;
        if let State::Running(job) = this.state {
            let mut cause = Some(cancelled());
            let outcome = this.handle.until(|session, env| {
                cause.take().into_iter().for_each(|cause| session.stop_transfer(env, job, cause));
                session.transfer_outcome(env, job)
            });
            this.state = State::Ended(outcome.await);
        }
        match &this.state {
            State::Ended(Outcome::Completed) => Ok(Ended::Completed),
            State::Ended(Outcome::Lost(cause)) => Err(cause.clone()),
            _ => Ok(Ended::Cancelled),
        }
    }

    fn poll_start(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if let State::New(request) = &self.state {
            request.check(&self.handle)?;
            if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return Poll::Ready(Err(timed_out()));
            }
            let (extent, writes) = request.extent();
            self.state = match request.region.memory.claim(extent, writes)? {
                Some(claim) => State::Running(request.start(&self.handle, claim)?),
                None => {
                    let ((extent, writes), region) = (request.extent(), request.region.clone());
                    State::Claiming(
                        request.clone(),
                        Box::pin(async move { region.claim(extent, writes).await }),
                    )
                }
            };
        }
        if let State::Claiming(request, claiming) = &mut self.state {
            let claim = ready!(claiming.as_mut().poll(cx))?;
            self.state = State::Running(request.start(&self.handle, claim)?);
        }
        Poll::Ready(Ok(()))
    }

    /// `None` means that the peer has not confirmed its end in time.
    fn poll_job(&mut self, cx: &mut Context<'_>, job: JobId) -> Poll<Option<Outcome>> {
        let Self { handle, deadline, is_overdue, waiting, .. } = self;
        handle.poll(waiting, cx, |session, env| {
            if !*is_overdue && deadline.is_some_and(|deadline| env.io.is_past(deadline)) {
                (*is_overdue, *deadline) = (true, Some(env.io.now() + GRACE));
                session.stop_transfer(env, job, timed_out());
            }
            let outcome = session.transfer_outcome(env, job);
            (outcome.is_some() || (*is_overdue && deadline.is_some_and(|end| env.io.is_past(end))))
                .then_some(outcome)
        })
    }
}

impl Future for Transfer {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if let Err(error) = ready!(self.poll_start(cx)) {
            self.state = State::Ended(Outcome::Stopped(error));
        }
        if let State::Running(job) = self.state {
            let Some(outcome) = ready!(self.poll_job(cx, job)) else {
                let message = "the transfer did not finish by its deadline, and the peer has not \
                               confirmed that nothing more of it lands";
                return Poll::Ready(Err(Error::new(ErrorKind::TimedOut, message)));
            };
            self.state = State::Ended(outcome);
        }
        Poll::Ready(match &self.state {
            State::Ended(Outcome::Stopped(cause) | Outcome::Lost(cause)) => Err(cause.clone()),
            _ => Ok(()),
        })
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        let running = if let State::Running(job) = self.state { Some(job) } else { None };
        self.handle.release(|session, env| {
            running.into_iter().for_each(|job| session.abandon_transfer(env, job, cancelled()));
        });
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("deadline", &self.deadline).finish_non_exhaustive()
    }
}
