//! A client's calls: which have a place in the server's window, and what has become of each.
//!
//! Each request gets exactly one answer, also if it is cancelled. Only that frees its place, so the
//! server never has to stop reading, and a cancellation always gets through.

use crate::{
    Error, ErrorKind, Result,
    buffers::Buffer,
    connection::Locked,
    poller::Waiters,
    proto::{
        call::{CallId, Failure, Hello, Joiner, Kind, Trailer},
        connection::Violation,
    },
};
use std::{collections::VecDeque, task::Waker, time::Instant};

/// A call whose future lives. Entries are filled and emptied in place, as moving them costs more than
/// all the rest.
#[derive(Default)]
pub(super) struct Entry {
    /// Its place, from when it is given one until its answer.
    pub id: Option<CallId>,
    pub outcome: Option<Result<Buffer>>,
    pub waker: Option<Waker>,
    deadline: Option<Instant>,
    /// The batch that brought its outcome.
    batch: u64,
    is_live: bool,
}

#[derive(Default)]
struct Place {
    /// That of its last call.
    id: CallId,
    is_taken: bool,
    /// `None` once the call is cancelled.
    call: Option<u32>,
    reply: Joiner,
}

#[derive(Default)]
pub(super) struct Table {
    calls: Vec<Entry>,
    vacant: Vec<u32>,
    places: Vec<Place>,
    free: Vec<usize>,
    /// As the server's hello has told it. Until then there is one place.
    window: Option<usize>,
    /// The calls that wait for a place, oldest first.
    line: VecDeque<u32>,
    /// No call's deadline is earlier.
    next_deadline: Option<Instant>,
    /// Why no call can start.
    pub refusal: Option<Error>,
    has_ended: bool,
    messages: Vec<Buffer>,

    batch: u64,
    /// The calls that the last batch has woken, and that have not run yet. Their callers are likely
    /// to call again, so requests wait for them.
    pub woken: usize,
    /// The call that drives the poller. Each batch takes the role away.
    pub driver: Option<u32>,
}

impl Table {
    /// Adds a call. It has a place at once, unless the window is full.
    #[inline]
    pub fn insert(&mut self, waker: Waker, deadline: Option<Instant>) -> (u32, Option<CallId>) {
        let key = self.vacant.pop().unwrap_or_else(|| self.add_entry());
        let id = self.take_place(key);
        if id.is_none() {
            self.line.push_back(key);
        }
        if deadline.is_some_and(|at| self.next_deadline.is_none_or(|next| at < next)) {
            self.next_deadline = deadline;
        }
        let entry = self.entry(key);
        (entry.id, entry.waker, entry.deadline) = (id, Some(waker), deadline);
        (entry.batch, entry.is_live) = (u64::MAX, true);
        (key, id)
    }

    #[cold]
    fn add_entry(&mut self) -> u32 {
        self.calls.push(Entry::default());
        self.calls.len() as u32 - 1
    }

    #[inline]
    pub fn entry(&mut self, key: u32) -> &mut Entry {
        &mut self.calls[key as usize]
    }

    /// How many calls live.
    #[inline]
    pub fn len(&self) -> usize {
        self.calls.len() - self.vacant.len()
    }

    /// Takes a call out of the line, or out of its place. The caller must cancel the call with that id.
    pub fn withdraw(&mut self, key: u32) -> Option<CallId> {
        let id = self.entry(key).id.take();
        match id {
            Some(id) => self.places[id.index()].call = None,
            None => _ = self.line.iter().position(|&it| it == key).map(|at| self.line.remove(at)),
        }
        id
    }

    /// Removes a call that has no place. The caller takes its outcome and its waker.
    #[inline]
    pub fn remove(&mut self, key: u32) -> &mut Entry {
        self.vacant.push(key);
        self.driver.take_if(|driver| *driver == key);
        let entry = &mut self.calls[key as usize];
        self.woken -= usize::from(entry.batch == self.batch);
        entry.is_live = false;
        entry
    }

    /// A task that has started several calls may now wait for only one, which must then drive.
    pub fn depose_driver_of(&mut self, task: &Waker) {
        let is_own = |waker: &Waker| waker.will_wake(task);
        self.driver.take_if(|key| self.calls[*key as usize].waker.as_ref().is_some_and(is_own));
    }

    /// How many answers the server owes, or will once their requests are sent.
    #[inline]
    pub fn unanswered(&self) -> usize {
        self.places.len() - self.free.len()
    }

    /// Whether a message is to come that somebody must read.
    pub fn expects_more(&self) -> bool {
        !self.has_ended && (self.window.is_none() || self.unanswered() > 0)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline
    }

    /// Handles one batch of messages, and the deadlines. Says whether anything has happened; if
    /// not, the future that is being polled waits for that. The `reader`'s own call is not woken.
    #[inline]
    pub fn receive(&mut self, connection: &mut Locked<'_, '_>, reader: Option<u32>) -> bool {
        let expired = self.next_deadline.filter(|&at| connection.io().is_past(at));
        let arrived = (!self.has_ended).then(|| connection.recv(&mut self.messages));
        let arrived = arrived.flatten();
        if arrived.is_none() && expired.is_none() {
            return false;
        }
        (self.batch, self.woken, self.driver) = (self.batch + 1, 0, None);
        let outcome = match arrived {
            Some(Ok(0)) => Err(self.refusal.clone().unwrap_or_else(hung_up)),
            Some(Ok(_)) => self.on_messages(connection, reader),
            Some(Err(error)) => Err(error),
            None => Ok(()),
        };
        if let Err(cause) = outcome {
            self.end(connection, cause);
        } else if expired.is_some() {
            self.expire(connection);
        }
        true
    }

    /// Fails all calls, now and later.
    #[cold]
    pub fn end(&mut self, connection: &mut Locked<'_, '_>, cause: Error) {
        connection.close();
        for entry in self.calls.iter_mut().filter(|entry| entry.is_live) {
            entry.id = None;
            entry.outcome.get_or_insert_with(|| Err(cause.clone()));
            entry.wake(&mut connection.io().waiters);
        }
        (self.places, self.free, self.line, self.next_deadline) = Default::default();
        (self.refusal, self.has_ended) = (Some(cause), true);
    }

    #[inline]
    fn take_place(&mut self, call: u32) -> Option<CallId> {
        let index = self.free.pop().or_else(|| self.add_place())?;
        let place = &mut self.places[index];
        let id = place.id.next();
        (place.id, place.is_taken, place.call) = (id, true, Some(call));
        Some(id)
    }

    #[cold]
    fn add_place(&mut self) -> Option<usize> {
        let index = Some(self.places.len()).filter(|&len| len < self.window.unwrap_or(1))?;
        self.places.push(Place { id: CallId::new(index as u16, 0), ..Place::default() });
        Some(index)
    }

    #[inline]
    fn on_messages(&mut self, connection: &mut Locked<'_, '_>, reader: Option<u32>) -> Result<()> {
        let mut messages = std::mem::take(&mut self.messages);
        for message in messages.drain(..) {
            self.on_message(connection, message, reader)?;
        }
        self.messages = messages;
        while let Some(&key) = self.line.front()
            && let Some(id) = self.take_place(key)
        {
            self.line.pop_front();
            self.entry(key).id = Some(id);
            self.entry(key).wake(&mut connection.io().waiters);
        }
        Ok(())
    }

    #[inline]
    fn on_message(
        &mut self,
        connection: &mut Locked<'_, '_>,
        message: Buffer,
        reader: Option<u32>,
    ) -> Result<()> {
        if self.window.is_none() {
            self.window = Some(Hello::of_server(&message)?.get().into());
            return Ok(());
        }
        let mut body = &message[..];
        let Trailer { id, kind } = Trailer::decode(&mut body)?;
        if kind == Kind::Drained {
            // A large reply may still be landing, so the other calls fail only at the end.
            self.refusal = Some(failure_of(Failure::Draining, b""));
            return Ok(());
        }
        let place = self.places.get_mut(id.index()).filter(|it| it.is_taken && it.id == id);
        let (place, len) = (place.ok_or(Violation("an answer to no call"))?, body.len());
        let other = match kind == Kind::Reply && place.reply.is_empty() {
            true => None,
            false => match place.on_other_message(connection, kind, body)? {
                None => return Ok(()),
                outcome => outcome,
            },
        };
        place.is_taken = false;
        self.free.push(id.index());
        let Some(key) = place.call.take() else { return Ok(()) };
        let entry = &mut self.calls[key as usize];
        entry.id = None;
        if entry.outcome.is_some() {
            return Ok(());
        } else if other.is_some() {
            entry.outcome = other;
        } else if let Ok(reply) = entry.outcome.insert(Ok(message)) {
            reply.truncate(len);
        }
        (entry.batch, self.woken) = (self.batch, self.woken + 1);
        if reader != Some(key) {
            entry.wake(&mut connection.io().waiters);
        }
        Ok(())
    }

    #[cold]
    fn expire(&mut self, connection: &mut Locked<'_, '_>) {
        let io = connection.io();
        self.next_deadline = None;
        for entry in self.calls.iter_mut().filter(|it| it.is_live && it.outcome.is_none()) {
            if entry.deadline.is_some_and(|at| at <= io.now()) {
                entry.outcome = Some(Err(failure_of(Failure::Expired, b"")));
                entry.wake(&mut io.waiters);
            } else {
                self.next_deadline = self.next_deadline.into_iter().chain(entry.deadline).min();
            }
        }
        self.line.retain(|&key| self.calls[key as usize].outcome.is_none());
    }
}

impl Place {
    /// Takes anything but a whole reply. Gives the call's outcome, if that is its answer.
    #[cold]
    fn on_other_message(
        &mut self,
        connection: &mut Locked<'_, '_>,
        kind: Kind,
        body: &[u8],
    ) -> Result<Option<Result<Buffer>>> {
        let failed = match kind {
            Kind::Piece { total } if self.call.is_some() => {
                let limit = connection.max_recv_size();
                return self
                    .reply
                    .add(body, total, limit, &connection.io().allocator)
                    .map(|()| None);
            }
            Kind::Piece { .. } => return Ok(None),
            Kind::Reply if self.call.is_some() => return Ok(self.reply.finish(body)?.map(Ok)),
            Kind::Reply => Failure::Cancelled,
            Kind::Failure(failure) => failure,
            _ => return Err(Violation("a request, although it is the server").into()),
        };
        self.reply = Joiner::default();
        Ok(Some(Err(failure_of(failed, body))))
    }
}

impl Entry {
    #[inline]
    fn wake(&mut self, waiters: &mut Waiters) {
        self.waker.take().into_iter().for_each(|waker| waiters.wake_later(waker));
    }
}

/// The error of a call that has no reply. `text` is that of the handler's error.
#[cold]
pub(super) fn failure_of(failure: Failure, text: &[u8]) -> Error {
    let (kind, message) = match failure {
        Failure::Error => {
            let message = format!("the call's handler failed: {}", String::from_utf8_lossy(text));
            return Error::new(ErrorKind::RemoteOperation, message).with_rejection(text.into());
        }
        Failure::Panic => (ErrorKind::RemoteOperation, "the call's handler panicked"),
        Failure::Expired => (ErrorKind::TimedOut, "the call's deadline has passed"),
        Failure::Cancelled => (ErrorKind::Closed, "the call was cancelled"),
        Failure::Draining => {
            (ErrorKind::Rejected, "the server is draining, and has not started the call")
        }
    };
    Error::new(kind, message)
}

fn hung_up() -> Error {
    Error::new(ErrorKind::Disconnected, "the server has closed the connection without answering")
}
