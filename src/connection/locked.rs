//! A connection under its poller's lock, for a protocol that is built on it within this crate.

use super::{
    Connection,
    resources::Env,
    session::{Departure, Flush, Session},
};
use crate::{
    Result,
    buffers::{Buffer, Gather},
    poller::{Io, Listening, PollerRef, Waiting},
    proto::Suffix,
};
use std::{
    borrow::Borrow,
    task::{Context, Poll, Waker},
};

/// The most messages that are taken under one lock, and so the most whose replies leave together.
const BATCH: usize = 64;

/// A method that gives `None` has made the future that is being polled wait.
pub(crate) struct Locked<'a, 'b> {
    session: &'a mut Session,
    env: &'a mut Env<'b>,
}

impl Connection {
    #[inline]
    pub(crate) fn with_lock<T>(&self, work: impl FnOnce(&mut Locked<'_, '_>) -> T) -> T {
        self.handle().with(|session, env| work(&mut Locked { session, env }))
    }

    /// Drives the poller until `attempt` gives a value.
    #[inline]
    pub(crate) fn poll_with_lock<T>(
        &self,
        waiting: &mut Waiting<impl Borrow<PollerRef>>,
        cx: &mut Context<'_>,
        mut attempt: impl FnMut(&mut Locked<'_, '_>) -> Option<T>,
    ) -> Poll<T> {
        let attempt = |session: &mut _, env: &mut Env<'_>| attempt(&mut Locked { session, env });
        self.handle().poll(waiting, cx, attempt)
    }

    /// See [`Waiting::listen`]. Says whether another attempt may get further at once.
    pub(crate) fn listen_with_lock(
        &self,
        waiting: &mut Waiting<impl Borrow<PollerRef>>,
        waker: &Waker,
        attempt: impl FnOnce(&mut Locked<'_, '_>) -> Listening,
    ) -> bool {
        let attempt = |session: &mut _, env: &mut Env<'_>| attempt(&mut Locked { session, env });
        self.handle().listen(waiting, waker, attempt)
    }
}

impl Locked<'_, '_> {
    /// The poller's timers, wakers and pool.
    #[inline]
    pub fn io(&mut self) -> &mut Io {
        self.env.io
    }

    /// See [`Session::has_room_for`].
    #[inline]
    pub fn has_room_for(&mut self, len: usize) -> bool {
        self.session.has_room_for(self.env, len)
    }

    /// See [`Session::pack_with_suffix`].
    #[inline]
    pub fn pack(&mut self, body: &impl Gather, suffix: &impl Suffix) -> bool {
        self.session.pack_with_suffix(self.env, body, suffix)
    }

    /// See [`Session::send_with_suffix`].
    #[inline]
    pub fn send(
        &mut self,
        body: &mut Option<impl Gather>,
        suffix: &impl Suffix,
        departure: Departure,
    ) -> Result<()> {
        self.session.send_with_suffix(self.env, body, suffix, departure)
    }

    /// Sends what waits for company.
    #[inline]
    pub fn push(&mut self) {
        self.session.push(self.env);
    }

    pub fn flush(&mut self, flush: &mut Option<Flush>) -> Option<Result<()>> {
        self.session.flush(self.env, flush)
    }

    /// Takes a body that waits for room out of a pool that is short.
    pub fn relieve_pool_of(&mut self, body: &mut impl Gather) {
        self.session.relieve_pool_of(self.env, [body]);
    }

    /// Appends up to [`BATCH`] messages. See [`Session::recv_any`].
    #[inline]
    pub fn recv(&mut self, messages: &mut Vec<Buffer>) -> Option<Result<usize>> {
        self.session.recv_any(self.env, messages, BATCH)
    }

    /// See [`Session::has_one_lane`].
    pub fn has_one_lane(&self) -> bool {
        self.session.has_one_lane()
    }

    pub fn max_recv_size(&self) -> usize {
        self.session.max_recv_size()
    }

    /// Ends both directions, as dropping the connection would.
    pub fn close(&mut self) {
        self.session.stop_reading(self.env);
        self.session.finish(self.env);
    }
}
