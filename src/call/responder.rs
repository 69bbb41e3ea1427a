//! The server's side of one connection: it reads requests, runs their handlers, and answers each once.

use super::{
    control::{Control, Member},
    outgoing::{self, Outgoing},
    ready::ReadyQueue,
    request::{BoxError, Request},
};
use crate::{
    Connection, ErrorKind, Result,
    connection::Departure,
    defer::contain,
    memory::{Buffer, Gather},
    poller::{PollerRef, Waiting},
    proto::{
        call::{CallId, Failure, Hello, Joiner, Kind, Trailer},
        connection::Violation,
    },
    reactor::runtime,
    sync::Process,
};
use std::{
    collections::VecDeque,
    num::NonZeroU16,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

/// The most requests whose replies leave together.
const BATCH: usize = 64;
/// Other tasks get to run after so many requests and polls of handlers.
const WORK_A_POLL: usize = 256;
/// The most of an error's text that goes to the caller.
const LONGEST_TEXT: usize = 1024;
/// The key of the server's signals in the ready queue. Those of the slots follow.
const SIGNALS: usize = 0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub window: NonZeroU16,
    pub handlers: Option<usize>,
}

enum Stage {
    Answered,
    /// With the messages that have come, and those after which it is cancelled.
    Arriving {
        body: Joiner,
        messages: u32,
        cancel_after: Option<u32>,
    },
    /// It waits for a permit.
    Queued(Request),
    Running,
    Answering(Box<Outgoing>),
}

/// A place in the window.
struct Slot<F> {
    generation: u8,
    stage: Stage,
    deadline: Option<Instant>,
    /// Each handler in this place takes the same memory.
    handler: Pin<Box<Option<F>>>,
    waker: Waker,
}

struct Responder<H, F> {
    connection: Arc<Connection>,
    handler: Arc<H>,
    window: NonZeroU16,
    member: Member,
    slots: Vec<Slot<F>>,
    /// The calls that are queued, running or being answered.
    unanswered: usize,
    queued: VecDeque<u16>,
    /// No handler's deadline is earlier.
    next_deadline: Option<Instant>,
    is_greeted: bool,
    /// That of the next answer, and whether an earlier one waits for company.
    departure: Departure,
    is_holding_back: bool,

    ready: Arc<ReadyQueue>,
    keys: Vec<usize>,
    messages: Vec<Buffer>,
    waiting: Waiting<Arc<PollerRef>>,
    process: Process,
}

/// Serves `connection` until its client has gone or the server has drained.
pub(super) async fn respond<H, F, B>(
    connection: Connection,
    handler: Arc<H>,
    control: Arc<Control>,
    limits: Limits,
) -> Result<()>
where
    H: Fn(Request) -> F,
    F: Future<Output = Result<B, BoxError>>,
    B: Gather,
{
    let (connection, ready) = (Arc::new(connection), Arc::<ReadyQueue>::default());
    let mut responder = Responder {
        connection: connection.clone(),
        handler,
        window: limits.window,
        member: control.join(ready.waker(SIGNALS), limits.handlers),
        slots: Vec::new(),
        unanswered: 0,
        queued: VecDeque::new(),
        next_deadline: None,
        is_greeted: false,
        departure: Departure::Now,
        is_holding_back: false,
        ready,
        keys: Vec::new(),
        messages: Vec::new(),
        waiting: Waiting::new(connection.device().poller().0.clone()),
        process: Process::current(),
    };
    let say = |bytes: &[u8]| connection.with_lock(|locked| locked.send((), bytes, Departure::Now));
    let outcome = async {
        say(&Hello::Server(limits.window).encode())?;
        if std::future::poll_fn(|cx| responder.poll(cx)).await? == End::Drained {
            say(&Trailer { id: CallId { index: 0, generation: 0 }, kind: Kind::Drained }.encode())?;
            drop(responder);
            connection.shutdown().await?;
        }
        Result::<()>::Ok(())
    };
    // A client may leave whenever it likes.
    outcome.await.or_else(|it| if it.kind() == ErrorKind::Disconnected { Ok(()) } else { Err(it) })
}

#[derive(PartialEq, Eq)]
enum End {
    ClientLeft,
    Drained,
}

impl<H, F, B> Responder<H, F>
where
    H: Fn(Request) -> F,
    F: Future<Output = Result<B, BoxError>>,
    B: Gather,
{
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<End>> {
        let mut work = 0;
        while work < WORK_A_POLL {
            work += 1 + self.poll_woken()?;
            if self.unanswered == 0 && self.member.is_draining() {
                return Poll::Ready(Ok(End::Drained));
            }
            let Self { connection, waiting, messages, next_deadline, .. } = self;
            let next = connection.poll_with_lock(waiting, cx, |locked| match *next_deadline {
                Some(at) if locked.io().is_past(at) => Some(Err(locked.io().now())),
                _ => locked.recv(messages, BATCH).map(Ok),
            });
            match next {
                Poll::Ready(Ok(count)) => match count? {
                    0 => return Poll::Ready(Ok(End::ClientLeft)),
                    count => work += self.on_messages().map(|()| count - 1)?,
                },
                Poll::Ready(Err(now)) => self.expire(now)?,
                Poll::Pending if self.ready.park(cx.waker()) => return Poll::Pending,
                Poll::Pending => {}
            }
        }
        runtime::yield_now(cx);
        Poll::Pending
    }

    /// Polls the handlers and answers that were woken, and says how many.
    #[inline]
    fn poll_woken(&mut self) -> Result<usize> {
        self.ready.take(&mut self.keys);
        let count = self.keys.len();
        for at in 0..count {
            self.departure = if at + 1 == count { Departure::Now } else { Departure::Later };
            match self.keys[at].checked_sub(SIGNALS + 1) {
                Some(index) => self.poll_slot(index as u16)?,
                None => self.start_queued()?,
            }
        }
        self.keys.clear();
        if std::mem::take(&mut self.is_holding_back) {
            self.connection.with_lock(|locked| locked.push());
        }
        Ok(count)
    }

    #[inline]
    fn on_messages(&mut self) -> Result<()> {
        let mut messages = std::mem::take(&mut self.messages);
        let mut left = messages.len();
        for message in messages.drain(..) {
            left -= 1;
            self.departure = if left == 0 { Departure::Now } else { Departure::Later };
            self.on_message(message)?;
        }
        self.messages = messages;
        Ok(())
    }

    #[inline]
    fn on_message(&mut self, mut message: Buffer) -> Result<()> {
        if !std::mem::replace(&mut self.is_greeted, true) {
            return Hello::of_client(&message);
        }
        let (Trailer { id: CallId { index, generation }, kind }, len) = Trailer::decode(&message)?;
        message.truncate(len);
        if usize::from(index) >= self.slots.len() {
            self.add_slots(index)?;
        }
        let slot = &mut self.slots[usize::from(index)];
        if std::mem::replace(&mut slot.generation, generation) != generation {
            if !matches!(slot.stage, Stage::Answered) {
                return Err(Violation("a call in the place of one that is not answered").into());
            }
            if let Kind::Request { method, timeout } = kind {
                return self.on_request(index, method, timeout, message);
            }
            slot.stage =
                Stage::Arriving { body: Joiner::default(), messages: 0, cancel_after: None };
        }
        self.on_further_message(index, kind, message)
    }

    #[cold]
    fn add_slots(&mut self, up_to: u16) -> Result<(), Violation> {
        if up_to >= self.window.get() {
            return Err(Violation("more calls than it may have at once"));
        }
        let new = (self.slots.len()..=up_to.into()).map(|index| Slot {
            generation: 0,
            stage: Stage::Answered,
            deadline: None,
            handler: Box::pin(None),
            waker: self.ready.waker(SIGNALS + 1 + index),
        });
        self.slots.extend(new);
        Ok(())
    }

    /// Takes a piece of a request, its end, or a cancellation.
    #[inline(never)]
    fn on_further_message(&mut self, index: u16, kind: Kind, message: Buffer) -> Result<()> {
        let stage = &mut self.slots[usize::from(index)].stage;
        let Stage::Arriving { body, messages, cancel_after } = stage else {
            let Kind::Cancel { .. } = kind else {
                return Err(Violation("a call that it had sent already").into());
            };
            return self.abort(index, Failure::Cancelled);
        };
        match kind {
            Kind::Cancel { messages } => *cancel_after = Some(messages),
            Kind::Request { method, timeout } if cancel_after.is_none() => {
                let body = body.finish(message)?;
                return self.on_request(index, method, timeout, body);
            }
            Kind::Piece { total } if cancel_after.is_none() => {
                let limit = self.connection.with_lock(|locked| locked.max_recv_size());
                body.add(&message, total, limit, &self.connection.device().pool().allocator)?;
                *messages = messages.saturating_add(1);
            }
            Kind::Request { .. } | Kind::Piece { .. } => *messages = messages.saturating_add(1),
            _ => return Err(Violation("an answer, although it is the client").into()),
        }
        if cancel_after.is_some_and(|count| count <= *messages) {
            self.unanswered += 1;
            return self.fail(index, Failure::Cancelled, "");
        }
        Ok(())
    }

    #[inline]
    fn on_request(
        &mut self,
        index: u16,
        method: u32,
        timeout: Option<Duration>,
        body: Buffer,
    ) -> Result<()> {
        self.unanswered += 1;
        if self.member.is_draining() {
            return self.fail(index, Failure::Draining, "");
        }
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        if deadline.is_some_and(|at| self.next_deadline.is_none_or(|next| at < next)) {
            self.next_deadline = deadline;
        }
        let request = Request { method, body, deadline, connection: self.connection.clone() };
        let slot = &mut self.slots[usize::from(index)];
        slot.deadline = deadline;
        if self.queued.is_empty() && self.member.acquire() {
            return self.start(index, request);
        }
        slot.stage = Stage::Queued(request);
        self.queued.push_back(index);
        Ok(())
    }

    #[cold]
    fn start_queued(&mut self) -> Result<()> {
        while let Some(&index) = self.queued.front()
            && self.member.acquire()
        {
            self.queued.pop_front();
            let stage = &mut self.slots[usize::from(index)].stage;
            if let Stage::Queued(request) = std::mem::replace(stage, Stage::Running) {
                self.start(index, request)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn start(&mut self, index: u16, request: Request) -> Result<()> {
        let slot = &mut self.slots[usize::from(index)];
        slot.stage = Stage::Running;
        contain(|| slot.handler.set(Some((self.handler)(request))));
        self.poll_handler(index)
    }

    fn poll_slot(&mut self, index: u16) -> Result<()> {
        let slot = &mut self.slots[usize::from(index)];
        let outgoing = match &mut slot.stage {
            Stage::Running => return self.poll_handler(index),
            Stage::Answering(outgoing) => outgoing,
            _ => return Ok(()),
        };
        if outgoing.poll(&self.connection, &mut Context::from_waker(&slot.waker))?.is_ready() {
            slot.stage = Stage::Answered;
            self.unanswered -= 1;
        }
        Ok(())
    }

    #[inline]
    fn poll_handler(&mut self, index: u16) -> Result<()> {
        let slot = &mut self.slots[usize::from(index)];
        // It stays `None` if the handler panics, now or when it was made.
        let mut polled = None;
        contain(|| {
            let Some(handler) = slot.handler.as_mut().as_pin_mut() else { return };
            let poll = handler.poll(&mut Context::from_waker(&slot.waker));
            polled = Some(poll.map_err(|error| error.to_string()));
        });
        let outcome = match polled {
            Some(Poll::Pending) => return Ok(()),
            Some(Poll::Ready(outcome)) => Some(outcome),
            None => None,
        };
        contain(|| slot.handler.set(None));
        self.member.release();
        match outcome {
            Some(Ok(reply)) => self.reply(index, reply),
            Some(Err(text)) => self.fail(index, Failure::Error, &text),
            None => self.fail(index, Failure::Panic, ""),
        }
    }

    #[cold]
    fn expire(&mut self, now: Instant) -> Result<()> {
        (self.next_deadline, self.departure) = (None, Departure::Later);
        for index in 0..self.slots.len() {
            let Slot { stage: Stage::Queued(_) | Stage::Running, deadline: Some(at), .. } =
                self.slots[index]
            else {
                continue;
            };
            match at <= now {
                true => self.abort(index as u16, Failure::Expired)?,
                false => self.next_deadline = Some(self.next_deadline.map_or(at, |it| it.min(at))),
            }
        }
        Ok(())
    }

    /// Ends a call that has no answer yet.
    fn abort(&mut self, index: u16, failure: Failure) -> Result<()> {
        let slot = &mut self.slots[usize::from(index)];
        match slot.stage {
            Stage::Running => {
                contain(|| slot.handler.set(None));
                self.member.release();
            }
            Stage::Queued(_) => {
                self.queued.retain(|&other| other != index);
                if self.queued.is_empty() {
                    self.member.withdraw();
                }
            }
            _ => return Ok(()),
        }
        self.fail(index, failure, "")
    }

    #[inline]
    fn reply(&mut self, index: u16, body: B) -> Result<()> {
        let id = CallId { index, generation: self.slots[usize::from(index)].generation };
        match self.answer(id, body, &Trailer { id, kind: Kind::Reply }.encode()) {
            Err(it) if matches!(it.kind(), ErrorKind::TooLarge | ErrorKind::ForeignBuffer) => {
                self.fail(index, Failure::Error, &it.to_string())
            }
            outcome => outcome,
        }
    }

    #[cold]
    fn fail(&mut self, index: u16, failure: Failure, text: &str) -> Result<()> {
        let id = CallId { index, generation: self.slots[usize::from(index)].generation };
        let room = LONGEST_TEXT.min(self.connection.max_send_size().saturating_sub(Trailer::LEN));
        let trailer = Trailer { id, kind: Kind::Failure(failure) }.encode();
        self.answer(id, (), &[&text.as_bytes()[..text.len().min(room)], &trailer].concat())
    }

    #[inline]
    fn answer(&mut self, id: CallId, body: impl Gather, end: &[u8]) -> Result<()> {
        let outgoing = outgoing::send(&self.connection, body, (id, end), self.departure)?;
        let stage = &mut self.slots[usize::from(id.index)].stage;
        let Some(outgoing) = outgoing else {
            (*stage, self.is_holding_back) = (Stage::Answered, self.departure == Departure::Later);
            self.unanswered -= 1;
            return Ok(());
        };
        *stage = Stage::Answering(outgoing);
        self.poll_slot(id.index)
    }
}

impl<H, F> Drop for Responder<H, F> {
    fn drop(&mut self) {
        self.slots.iter_mut().for_each(|slot| contain(|| slot.handler.set(None)));
        // A request that a handler has kept must not keep the client waiting.
        if self.process.is_current() {
            self.connection.with_lock(|locked| locked.close());
        }
    }
}
