//! The server's side of one connection: it reads requests, runs their handlers, and answers each once.

use super::{
    control::{Control, Member},
    outgoing::{Outgoing, Route},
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
        Suffix,
        call::{CallId, Failure, Hello, Joiner, Kind, Options, Trailer},
        connection::Violation,
        transfer::Ticket,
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
    time::Instant,
};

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

/// Where a call is that is neither running nor answered.
enum Stage {
    /// With the messages that have come, and those after which it is cancelled.
    Arriving {
        body: Joiner,
        messages: u32,
        cancel_after: Option<u32>,
    },
    /// It waits for a permit.
    Queued(Request),
    Answering(Box<Outgoing>),
}

/// A place in the window. With no handler and no stage, its last call is answered.
struct Slot<F> {
    id: CallId,
    deadline: Option<Instant>,
    /// Each handler in this place takes the same memory.
    handler: Pin<Box<Option<F>>>,
    stage: Option<Box<Stage>>,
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
    queued: VecDeque<usize>,
    /// No handler's deadline is earlier.
    next_deadline: Option<Instant>,
    /// When the requests at hand arrived, if one of them has needed to know.
    arrival: Option<Instant>,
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
        arrival: None,
        is_greeted: false,
        departure: Departure::Now,
        is_holding_back: false,
        ready,
        keys: Vec::new(),
        messages: Vec::new(),
        waiting: Waiting::new(connection.device().poller().0.clone()),
        process: Process::current(),
    };
    let say = |bytes: &[u8]| {
        connection.with_lock(|locked| locked.send(&mut Some(()), &bytes, Departure::Now))
    };
    let outcome = async {
        say(&Hello::Server(limits.window).encode())?;
        if std::future::poll_fn(|cx| responder.poll(cx)).await? == End::Drained {
            say(&Trailer { id: CallId::default(), kind: Kind::Drained }.to_vec())?;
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
            // A handler may be waiting for a task that it has just woken.
            self.waiting.set_yielding(self.unanswered > 0);
            let Self { connection, waiting, messages, next_deadline, .. } = self;
            let next = connection.poll_with_lock(waiting, cx, |locked| match *next_deadline {
                Some(at) if locked.io().is_past(at) => Some(Err(locked.io().now())),
                _ => locked.recv(messages).map(Ok),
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
                Some(index) => self.poll_slot(index)?,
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
        self.arrival = None;
        for message in messages.drain(..) {
            left -= 1;
            self.departure = if left == 0 { Departure::Now } else { Departure::Later };
            self.on_message(message)?;
        }
        self.messages = messages;
        Ok(())
    }

    #[inline]
    fn on_message(&mut self, message: Buffer) -> Result<()> {
        if !std::mem::replace(&mut self.is_greeted, true) {
            return Hello::of_client(&message);
        }
        let mut rest = &message[..];
        let Trailer { id, kind } = Trailer::decode(&mut rest)?;
        if id.index() >= self.slots.len() {
            self.add_slots(id.index())?;
        }
        let slot = &mut self.slots[id.index()];
        let is_new = std::mem::replace(&mut slot.id, id) != id;
        if is_new && (slot.stage.is_some() || slot.handler.is_some()) {
            return Err(Violation("a call in the place of one that is not answered").into());
        }
        let Kind::Request { method, flags } = kind else {
            return self.on_other_message(id.index(), is_new, kind, rest).map(drop);
        };
        let Options { ticket, timeout } = Options::decode(&mut rest, flags)?;
        let ticket = ticket.map(|bytes| Ticket::from_bytes(bytes).map(Box::new)).transpose();
        let ticket = ticket.map_err(|_| Violation("a malformed ticket"))?;
        let deadline =
            timeout.and_then(|it| self.arrival.get_or_insert_with(Instant::now).checked_add(it));
        let (len, body) = match is_new {
            true => (rest.len(), message),
            false => match self.on_other_message(id.index(), false, kind, rest)? {
                Some(body) => (body.len(), body),
                None => return Ok(()),
            },
        };
        let connection = self.connection.clone();
        let mut request = Request { method, body, deadline, ticket, connection };
        request.body.truncate(len);
        self.on_request(id.index(), request)
    }

    #[cold]
    fn add_slots(&mut self, up_to: usize) -> Result<(), Violation> {
        if up_to >= self.window.get().into() {
            return Err(Violation("more calls than it may have at once"));
        }
        let new = (self.slots.len()..=up_to).map(|index| Slot {
            id: CallId::new(index as u16, 0),
            deadline: None,
            handler: Box::pin(None),
            stage: None,
            waker: self.ready.waker(SIGNALS + 1 + index),
        });
        self.slots.extend(new);
        Ok(())
    }

    /// Takes anything but a whole request. Gives the body of one whose last piece that is.
    #[inline(never)]
    fn on_other_message(
        &mut self,
        index: usize,
        is_new: bool,
        kind: Kind,
        bytes: &[u8],
    ) -> Result<Option<Buffer>> {
        let stage = &mut self.slots[index].stage;
        if is_new {
            let (body, messages, cancel_after) = Default::default();
            *stage = Some(Box::new(Stage::Arriving { body, messages, cancel_after }));
        }
        let Some(Stage::Arriving { body, messages, cancel_after }) = stage.as_deref_mut() else {
            let Kind::Cancel { .. } = kind else {
                return Err(Violation("a call that it had sent already").into());
            };
            return self.abort(index, Failure::Cancelled).map(|()| None);
        };
        match kind {
            Kind::Cancel { messages } => *cancel_after = Some(messages),
            Kind::Request { .. } if cancel_after.is_none() => {
                let body = body.finish(bytes)?;
                *stage = None;
                return Ok(body);
            }
            Kind::Piece { total } if cancel_after.is_none() => {
                let limit = self.connection.with_lock(|locked| locked.max_recv_size());
                body.add(bytes, total, limit, &self.connection.device().pool().allocator)?;
                *messages = messages.saturating_add(1);
            }
            Kind::Request { .. } | Kind::Piece { .. } => *messages = messages.saturating_add(1),
            _ => return Err(Violation("an answer, although it is the client").into()),
        }
        if cancel_after.is_some_and(|count| count <= *messages) {
            (*stage, self.unanswered) = (None, self.unanswered + 1);
            self.fail(index, Failure::Cancelled, "")?;
        }
        Ok(None)
    }

    #[inline]
    fn on_request(&mut self, index: usize, request: Request) -> Result<()> {
        self.unanswered += 1;
        if self.member.is_draining() {
            return self.fail(index, Failure::Draining, "");
        }
        if request.deadline.is_some_and(|at| self.next_deadline.is_none_or(|next| at < next)) {
            self.next_deadline = request.deadline;
        }
        self.slots[index].deadline = request.deadline;
        if self.queued.is_empty() && self.member.acquire() {
            return self.run(index, Some(request));
        }
        self.slots[index].stage = Some(Box::new(Stage::Queued(request)));
        self.queued.push_back(index);
        Ok(())
    }

    #[cold]
    fn start_queued(&mut self) -> Result<()> {
        while let Some(&index) = self.queued.front()
            && self.member.acquire()
        {
            self.queued.pop_front();
            if let Some(Stage::Queued(request)) = self.slots[index].stage.take().map(|it| *it) {
                self.run(index, Some(request))?;
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn poll_slot(&mut self, index: usize) -> Result<()> {
        let slot = &mut self.slots[index];
        if slot.handler.is_some() {
            return self.run(index, None);
        }
        if let Some(Stage::Answering(outgoing)) = slot.stage.as_deref_mut()
            && outgoing.poll(&self.connection, &mut Context::from_waker(&slot.waker))?.is_ready()
        {
            slot.stage = None;
            self.unanswered -= 1;
        }
        Ok(())
    }

    /// Polls the handler, which with a `request` it first makes.
    #[inline]
    fn run(&mut self, index: usize, request: Option<Request>) -> Result<()> {
        let slot = &mut self.slots[index];
        let (mut is_pending, mut reply, mut text) = (false, None, None);
        contain(|| {
            if let Some(request) = request {
                slot.handler.set(Some((self.handler)(request)));
            }
            let Some(handler) = slot.handler.as_mut().as_pin_mut() else { return };
            match handler.poll(&mut Context::from_waker(&slot.waker)) {
                Poll::Pending => is_pending = true,
                Poll::Ready(Ok(body)) => reply = Some(body),
                Poll::Ready(Err(error)) => text = Some(error.to_string()),
            }
        });
        if is_pending {
            return Ok(());
        }
        contain(|| slot.handler.set(None));
        self.member.release();
        if reply.is_none() {
            let failure = if text.is_some() { Failure::Error } else { Failure::Panic };
            return self.fail(index, failure, &text.unwrap_or_default());
        }
        let trailer = Trailer { id: slot.id, kind: Kind::Reply };
        match self.answer(trailer.id, &mut reply, &trailer) {
            Err(it) if matches!(it.kind(), ErrorKind::TooLarge | ErrorKind::ForeignBuffer) => {
                self.fail(index, Failure::Error, &it.to_string())
            }
            outcome => outcome,
        }
    }

    #[cold]
    fn expire(&mut self, now: Instant) -> Result<()> {
        (self.next_deadline, self.departure) = (None, Departure::Later);
        for index in 0..self.slots.len() {
            let Slot { deadline: Some(at), ref handler, ref stage, .. } = self.slots[index] else {
                continue;
            };
            if at <= now {
                self.abort(index, Failure::Expired)?;
            } else if handler.is_some() || stage.is_some() {
                self.next_deadline = Some(self.next_deadline.map_or(at, |next| next.min(at)));
            }
        }
        Ok(())
    }

    /// Ends a call that is queued or running.
    fn abort(&mut self, index: usize, failure: Failure) -> Result<()> {
        let slot = &mut self.slots[index];
        if slot.handler.is_some() {
            contain(|| slot.handler.set(None));
            self.member.release();
        } else if slot.stage.take_if(|stage| matches!(**stage, Stage::Queued(_))).is_some() {
            self.queued.retain(|&other| other != index);
            if self.queued.is_empty() {
                self.member.withdraw();
            }
        } else {
            return Ok(());
        }
        self.fail(index, failure, "")
    }

    #[cold]
    fn fail(&mut self, index: usize, failure: Failure, text: &str) -> Result<()> {
        let room = LONGEST_TEXT.min(self.connection.max_send_size().saturating_sub(Trailer::LEN));
        let trailer = Trailer { id: self.slots[index].id, kind: Kind::Failure(failure) };
        self.answer(trailer.id, &mut Some(()), &(&text.as_bytes()[..text.len().min(room)], trailer))
    }

    #[inline]
    fn answer(
        &mut self,
        id: CallId,
        body: &mut Option<impl Gather>,
        suffix: &impl Suffix,
    ) -> Result<()> {
        let route = Route { connection: &self.connection, id, departure: self.departure };
        let Some(outgoing) = route.send(body, suffix)? else {
            self.is_holding_back = self.departure == Departure::Later;
            self.unanswered -= 1;
            return Ok(());
        };
        self.slots[id.index()].stage = Some(Box::new(Stage::Answering(outgoing)));
        self.poll_slot(id.index())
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
