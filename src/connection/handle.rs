//! How a half, a lease or a transfer reaches its session, under the poller's lock.

use super::{owner::Connections, resources::Env, session::Session, stream::SocketCall};
use crate::{
    Device, Error, ErrorKind, Result,
    memory::Region,
    poller::{Core, Key, Listening, PollerRef, Waiting},
    sync::fill,
};
use std::{
    borrow::Borrow,
    task::{Context, Poll, Waker, ready},
};

/// The session lives until all who keep one have [released](Self::release) it. A clone is not counted
/// by itself: its maker tells the session.
#[derive(Clone, Debug)]
pub(super) struct Handle {
    pub device: Device,
    pub owner: Key<Connections>,
    pub index: u32,
}

impl Handle {
    #[inline]
    pub fn poller(&self) -> &PollerRef {
        &self.device.poller().0
    }

    /// Does `work` on the session, and then the poll that it asks for, if any.
    #[inline(always)]
    pub fn call<T>(
        &self,
        core: &mut Core,
        work: impl FnOnce(&mut Session, &mut Env<'_>) -> T,
    ) -> T {
        let (connections, io) = core.owner(self.owner);
        let (session, mut env) = connections.session(io, self.index);
        let outcome = work(session, &mut env);
        if core.io.wants_poll {
            self.poll_device(core);
        }
        outcome
    }

    #[inline(never)]
    fn poll_device(&self, core: &mut Core) {
        core.poll();
        let (connections, _) = core.owner(self.owner);
        connections.get(self.index).into_iter().for_each(|session| session.burst.resume());
    }

    /// Does `work` under the lock, and the write to a socket that it asks for outside.
    #[inline]
    pub fn with<T>(&self, work: impl FnOnce(&mut Session, &mut Env<'_>) -> T) -> T {
        let mut call = None;
        let outcome = self.poller().with(|core| {
            self.call(core, |session, env| {
                let outcome = work(session, env);
                session.lend_call(false, &mut call);
                outcome
            })
        });
        if let Some(call) = call {
            self.make_call(call);
        }
        outcome
    }

    /// Drives the poller until `attempt` gives a value. The calls on a socket that it asks for, or
    /// that could help it, are made outside the lock.
    #[inline(always)]
    pub fn poll<T>(
        &self,
        waiting: &mut Waiting<impl Borrow<PollerRef>>,
        cx: &mut Context<'_>,
        mut attempt: impl FnMut(&mut Session, &mut Env<'_>) -> Option<T>,
    ) -> Poll<T> {
        loop {
            let (mut outcome, mut call) = (None, None);
            ready!(waiting.poll(
                cx,
                #[inline(always)]
                |core| {
                    self.call(
                        core,
                        #[inline(always)]
                        |session, env| {
                            let Some(value) = attempt(session, env) else {
                                return session.lend_call(true, &mut call).then_some(());
                            };
                            fill(&mut outcome, Some(value));
                            session.lend_call(false, &mut call);
                            Some(())
                        },
                    )
                }
            ));
            if let Some(call) = call {
                self.make_call(call);
            }
            if let Some(outcome) = outcome {
                return Poll::Ready(outcome);
            }
        }
    }

    /// [`Self::poll`] as a future.
    #[inline]
    pub fn until<T>(
        &self,
        mut attempt: impl FnMut(&mut Session, &mut Env<'_>) -> Option<T> + Send,
    ) -> std::future::PollFn<impl FnMut(&mut Context<'_>) -> Poll<T> + Send> {
        let mut waiting = Waiting::new(self.poller());
        std::future::poll_fn(move |cx| self.poll(&mut waiting, cx, &mut attempt))
    }

    /// See [`Waiting::listen`]. Says whether it has then made a call on the socket, after which
    /// another attempt may get further.
    pub fn listen(
        &self,
        waiting: &mut Waiting<impl Borrow<PollerRef>>,
        waker: &Waker,
        attempt: impl FnOnce(&mut Session, &mut Env<'_>) -> Listening,
    ) -> bool {
        let mut call = None;
        waiting.listen(waker, |core| {
            self.call(core, |session, env| {
                let listening = attempt(session, env);
                session.lend_call(listening == Listening::On, &mut call);
                listening
            })
        });
        call.map(|call| self.make_call(call)).is_some()
    }

    #[inline(never)]
    fn make_call(&self, mut call: SocketCall) {
        call.run(&self.device.pool().allocator);
        self.finish_call(call);
    }

    #[inline]
    pub fn finish_call(&self, call: SocketCall) {
        self.poller().clean_up(|core| {
            let (connections, io) = core.owner(self.owner);
            connections.finish_call(io, self.index, call);
        });
    }

    pub fn check_region(&self, region: &Region) -> Result<()> {
        if region.memory.domain == self.device.pool().allocator.domain() {
            return Ok(());
        }
        let message = "the region is registered with another device than the connection's";
        Err(Error::new(ErrorKind::ForeignBuffer, message))
    }

    /// Lets go after `last_call`. With the last handle gone, the session winds down by itself.
    pub fn release(&self, last_call: impl FnOnce(&mut Session, &mut Env<'_>)) {
        self.poller().clean_up(|core| {
            self.call(core, |session, env| {
                last_call(session, env);
                session.lose_handle(env);
            })
        });
    }

    /// Likewise for a half, which `end` ends.
    pub fn release_half(&self, end: fn(&mut Session, &mut Env<'_>)) {
        self.poller().clean_up(|core| {
            self.call(core, |session, env| {
                end(session, env);
                session.run_soon(env);
                session.lose_handle(env);
            });
            // The last frames leave in the first turn, and most devices flush in the next.
            (0..3).for_each(|_| _ = core.turn());
        });
    }
}

/// A session that has no halves yet. Dropping this ends it.
pub(super) struct Unclaimed(Option<Handle>);

impl Unclaimed {
    pub fn new(handle: Handle) -> Self {
        Self(Some(handle))
    }

    pub fn handle(&self) -> &Handle {
        self.0.as_ref().expect("it is not claimed")
    }

    pub fn claim(mut self) -> Handle {
        self.0.take().expect("it is claimed once")
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        let Some(handle) = &self.0 else { return };
        handle.poller().clean_up(|core| {
            handle.call(core, Session::close);
            (0..2).for_each(|_| _ = core.turn());
        });
    }
}
