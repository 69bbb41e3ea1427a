//! Reading and writing a session's socket.
//!
//! A future that waits makes these calls itself, outside the poller's lock. The poller makes them when
//! no future would.

use super::{
    super::{
        resources::Env,
        stream::{Reader, SocketCall, Stream},
        token::Token,
    },
    state::{Carrier, Phase, Session},
};
use crate::{Error, Result, fabric::Interest, proto::connection::Header};

impl Session {
    /// Gives a future the call that is due, or that could end its wait. Says whether there is one.
    #[inline(always)]
    pub fn lend_call(&mut self, is_waiting: bool, call: &mut Option<SocketCall>) -> bool {
        let is_wanted = |stream: &&mut Stream| is_waiting || stream.is_due;
        self.carrier == Carrier::Stream
            && self.stream.as_deref_mut().filter(is_wanted).is_some_and(|stream| {
                *call = stream.lend_call(is_waiting);
                call.is_some()
            })
    }

    /// Takes what a call has done, and says whether that has left work.
    pub fn finish_call(&mut self, env: &mut Env<'_>, call: SocketCall) -> bool {
        let Some(stream) = &mut self.stream else { return false };
        let outcome = match call {
            SocketCall::Read(reader) => self.take_frames(env, reader),
            SocketCall::Write(writer) => {
                let (frames, outcome) = (stream.frames_written, stream.take_back_writer(writer));
                env.io.counters.requests += stream.frames_written - frames;
                env.io.counters.doorbells += 1;
                let is_awaited =
                    env.io.waiters.any_waits(&self.watchers) || !self.room_waiters.is_empty();
                let leaves_work = is_awaited
                    || stream.unwritten() > 0
                    || self.sender.can_transmit()
                    || self.transfers.as_ref().is_some_and(|transfers| transfers.has_frames());
                self.confirm();
                self.burst.resume();
                outcome.map(|()| leaves_work || self.ending.fin_posted.is_some())
            }
        };
        outcome.unwrap_or_else(|cause| {
            self.on_stream_end(env, cause);
            true
        })
    }

    fn take_frames(&mut self, env: &mut Env<'_>, mut reader: Box<Reader>) -> Result<bool> {
        let mut leaves_work = false;
        env.io.counters.receives += reader.frames.len() as u64;
        if !reader.frames.is_empty() {
            env.io.waiters.notify(&mut self.readers);
        }
        while let Some((bits, payload)) = reader.frames.pop_front() {
            leaves_work |= self
                .on_stream_frame(env, bits, payload)
                .inspect_err(|it| self.fail(env, it.clone()))?;
        }
        reader.end.take().map_or(Ok(()), Err)?;
        if let Some((bits, frame)) = &reader.partial {
            self.receiver.check_coming(Header::decode(*bits)?.frame, frame.capacity())?;
        }
        let Some(stream) = &mut self.stream else { return Ok(true) };
        if reader.got > 0 && self.reads_stream {
            let (target, now) = (Token::Session(self.index).target(env.shared.owner), env.io.now());
            env.io.sockets.note_arrival(&stream.socket, target, now);
        }
        stream.take_back_reader(reader);
        Ok(leaves_work | self.find_reader(env))
    }

    /// A queue pair may still have frames to bring, or even go on working.
    pub(super) fn on_stream_end(&mut self, env: &mut Env<'_>, cause: Error) {
        if self.reads_stream || cause.kind() == crate::ErrorKind::Protocol {
            return self.fail(env, cause);
        }
        self.close_stream(env);
        self.steering.stream_end = Some((cause, env.io.now()));
        if let Some(path) = self.active.as_mut().filter(|path| path.is_card) {
            path.probe(env.io);
        }
    }

    /// Whether the socket may hold something that cannot wait for the program to ask for a message.
    pub(super) fn must_read(&self) -> bool {
        let is_held_back = self.sender.has_large()
            || (self.sender.unsent() > 0 && !self.sender.can_transmit())
            || self.transfers.as_ref().is_some_and(|transfers| transfers.is_active());
        self.stream.as_ref().is_some_and(|stream| {
            let is_usual =
                self.carrier == Carrier::Stream && self.phase == Phase::Held && !stream.has_hung_up;
            let has_reader = self.receiver.is_open() && !self.stall.of_reading;
            stream.can_read() && (!is_usual || !has_reader || is_held_back || self.needs_steering())
        })
    }

    /// Sees to it that a readable socket is read. True means that the poller is to do it now.
    pub(super) fn find_reader(&mut self, env: &mut Env<'_>) -> bool {
        if self.stream.as_ref().is_none_or(|stream| !stream.can_read()) {
            return false;
        }
        if self.must_read() {
            return true;
        }
        if !env.io.waiters.any_waits(&self.readers) {
            self.watch_for_stall(env);
        }
        env.io.waiters.notify(&mut self.readers);
        false
    }

    /// Makes a call under the lock, and says whether that has left work.
    pub(super) fn call_now(&mut self, env: &mut Env<'_>, call: Option<SocketCall>) -> bool {
        call.is_some_and(|mut call| {
            call.run(&env.io.allocator);
            self.finish_call(env, call)
        })
    }

    /// Tries a socket that nothing watches. Says whether it has moved, and whether that leaves work.
    pub fn poll_socket(&mut self, env: &mut Env<'_>) -> (bool, bool) {
        let Some(stream) = &mut self.stream else { return (false, false) };
        stream.on_ready(Interest::IN | Interest::OUT);
        let (before, reader) = (stream.bytes_read, stream.lend_reader());
        let leaves_work = self.call_now(env, reader);
        let stream = self.stream.as_ref();
        (
            stream.is_none_or(|it| it.bytes_read != before),
            leaves_work || stream.is_some_and(|it| it.unwritten() > 0),
        )
    }
}
