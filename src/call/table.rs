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
use slab::Slab;
use std::{collections::VecDeque, task::Waker, time::Instant};

/// The most messages that are handled under one lock.
const BATCH: usize = 64;

/// A call whose future lives.
pub(super) struct Entry {
    /// Its place, from when it is given one until its answer.
    pub id: Option<CallId>,
    pub outcome: Option<Result<Buffer>>,
    pub waker: Option<Waker>,
    pub deadline: Option<Instant>,
    /// The batch that brought its outcome.
    batch: Option<u32>,
}

#[derive(Default)]
struct Place {
    generation: u8,
    is_taken: bool,
    /// `None` once the call is cancelled.
    call: Option<usize>,
    reply: Joiner,
}

#[derive(Default)]
pub(super) struct Table {
    pub calls: Slab<Entry>,
    places: Vec<Place>,
    free: Vec<u16>,
    /// As the server's hello has told it. Until then there is one place.
    window: Option<usize>,
    /// The calls that wait for a place, oldest first.
    line: VecDeque<usize>,
    /// No call's deadline is earlier.
    next_deadline: Option<Instant>,
    /// Why no call can start.
    pub refusal: Option<Error>,
    has_ended: bool,
    messages: Vec<Buffer>,

    batch: u32,
    /// The calls that the last batch has woken, and that have not run yet. Their callers are likely
    /// to call again, so requests wait for them.
    pub woken: usize,
    /// The call that drives the poller. Each batch takes the role away.
    pub driver: Option<usize>,
}

impl Table {
    /// Adds a call. It has a place at once, unless the window is full.
    #[inline]
    pub fn insert(
        &mut self,
        waker: &mut Option<Waker>,
        deadline: Option<Instant>,
    ) -> Result<(usize, Option<CallId>)> {
        if let Some(refusal) = &self.refusal {
            return Err(refusal.clone());
        }
        let key = self.calls.vacant_key();
        let id = self.take_place(key);
        if id.is_none() {
            self.line.push_back(key);
        }
        if deadline.is_some_and(|at| self.next_deadline.is_none_or(|next| at < next)) {
            self.next_deadline = deadline;
        }
        self.calls.insert(Entry { id, outcome: None, waker: waker.take(), deadline, batch: None });
        Ok((key, id))
    }

    /// Removes a call. If it still has a place, the caller must send its cancellation.
    #[inline]
    pub fn remove(&mut self, key: usize) -> Entry {
        let entry = self.calls.remove(key);
        self.woken -= usize::from(entry.batch == Some(self.batch) && self.woken > 0);
        self.driver.take_if(|driver| *driver == key);
        match entry.id {
            Some(id) => self.places[usize::from(id.index)].call = None,
            None if entry.outcome.is_none() => self.line.retain(|other| *other != key),
            None => {}
        }
        entry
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
    pub fn receive(&mut self, connection: &mut Locked<'_, '_>, reader: Option<usize>) -> bool {
        let expired = self.next_deadline.filter(|&at| connection.io().is_past(at));
        let arrived = (!self.has_ended).then(|| connection.recv(&mut self.messages, BATCH));
        let arrived = arrived.flatten();
        if arrived.is_none() && expired.is_none() {
            return false;
        }
        (self.batch, self.woken, self.driver) = (self.batch.wrapping_add(1), 0, None);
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
        for (_, entry) in &mut self.calls {
            entry.id = None;
            entry.outcome.get_or_insert_with(|| Err(cause.clone()));
            entry.wake(&mut connection.io().waiters);
        }
        (self.places, self.free, self.line, self.next_deadline) = Default::default();
        (self.refusal, self.has_ended) = (Some(cause), true);
    }

    #[inline]
    fn take_place(&mut self, call: usize) -> Option<CallId> {
        let index = self.free.pop().or_else(|| self.add_place())?;
        let place = &mut self.places[usize::from(index)];
        place.generation = place.generation.wrapping_add(1);
        (place.is_taken, place.call) = (true, Some(call));
        Some(CallId { index, generation: place.generation })
    }

    #[cold]
    fn add_place(&mut self) -> Option<u16> {
        let index = Some(self.places.len()).filter(|&len| len < self.window.unwrap_or(1))?;
        self.places.push(Place::default());
        Some(index as u16)
    }

    #[inline]
    fn on_messages(
        &mut self,
        connection: &mut Locked<'_, '_>,
        reader: Option<usize>,
    ) -> Result<()> {
        let mut messages = std::mem::take(&mut self.messages);
        messages.drain(..).try_for_each(|message| self.on_message(connection, message, reader))?;
        self.messages = messages;
        while let Some(&key) = self.line.front()
            && let Some(id) = self.take_place(key)
        {
            self.line.pop_front();
            self.calls[key].id = Some(id);
            self.calls[key].wake(&mut connection.io().waiters);
        }
        Ok(())
    }

    #[inline]
    fn on_message(
        &mut self,
        connection: &mut Locked<'_, '_>,
        mut message: Buffer,
        reader: Option<usize>,
    ) -> Result<()> {
        if self.window.is_none() {
            self.window = Some(Hello::of_server(&message)?.get().into());
            return Ok(());
        }
        let (Trailer { id, kind }, len) = Trailer::decode(&message)?;
        message.truncate(len);
        if kind == Kind::Drained {
            // A large reply may still be landing, so the other calls fail only at the end.
            self.refusal = Some(failure_of(Failure::Draining, b""));
            return Ok(());
        }
        let place = self.places.get_mut(usize::from(id.index));
        let place = place.filter(|place| place.is_taken && place.generation == id.generation);
        let place = place.ok_or(Violation("an answer to no call"))?;
        let outcome = match kind {
            Kind::Reply if place.call.is_some() => Ok(place.reply.finish(message)?),
            Kind::Piece { total } if place.call.is_some() => {
                let limit = connection.max_recv_size();
                return place.reply.add(&message, total, limit, &connection.io().allocator);
            }
            Kind::Piece { .. } => return Ok(()),
            Kind::Reply => Ok(message),
            Kind::Failure(failure) => Err(failure_of(failure, &message)),
            _ => return Err(Violation("a request, although it is the server").into()),
        };
        (place.is_taken, place.reply) = (false, Joiner::default());
        self.free.push(id.index);
        let Some(key) = place.call.take() else { return Ok(()) };
        let entry = &mut self.calls[key];
        entry.id = None;
        if entry.outcome.is_none() {
            (entry.outcome, entry.batch) = (Some(outcome), Some(self.batch));
            self.woken += 1;
            if reader != Some(key) {
                entry.wake(&mut connection.io().waiters);
            }
        }
        Ok(())
    }

    #[cold]
    fn expire(&mut self, connection: &mut Locked<'_, '_>) {
        let io = connection.io();
        self.next_deadline = None;
        for (_, entry) in self.calls.iter_mut().filter(|(_, entry)| entry.outcome.is_none()) {
            if entry.deadline.is_some_and(|at| at <= io.now()) {
                entry.outcome = Some(Err(failure_of(Failure::Expired, b"")));
                entry.wake(&mut io.waiters);
            } else {
                self.next_deadline = self.next_deadline.into_iter().chain(entry.deadline).min();
            }
        }
        self.line.retain(|&key| self.calls[key].outcome.is_none());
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
