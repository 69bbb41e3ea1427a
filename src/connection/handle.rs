//! How a handle reaches its session, under the poller's lock.

use super::{owner::Connections, resources::Env, session::Session, stream::SocketCall};
use crate::{
    Device, Poller,
    poller::{Core, Key, Listening, PollerRef, Waiting},
};
use std::{
    borrow::Borrow,
    task::{Context, Poll, Waker, ready},
};

#[derive(Clone, Copy, Debug)]
pub(super) struct SessionKey {
    pub owner: Key<Connections>,
    pub index: u32,
}

impl SessionKey {
    /// Does `work` on the session, and then the poll that it asks for, if any.
    #[inline(always)]
    pub fn call<T>(self, core: &mut Core, work: impl FnOnce(&mut Session, &mut Env<'_>) -> T) -> T {
        let (connections, io) = core.owner(self.owner);
        let (session, mut env) = connections.session(io, self.index);
        let outcome = work(session, &mut env);
        if core.io.wants_poll {
            self.poll_device(core);
        }
        outcome
    }

    #[inline(never)]
    fn poll_device(self, core: &mut Core) {
        core.poll();
        let (connections, _) = core.owner(self.owner);
        connections.get(self.index).into_iter().for_each(|session| session.burst.resume());
    }

    /// Does `work` under the lock, and the write to a socket that it asks for outside.
    #[inline]
    pub fn with<T>(self, device: &Device, work: impl FnOnce(&mut Session, &mut Env<'_>) -> T) -> T {
        let mut call = None;
        let outcome = device.poller().0.with(|core| {
            self.call(core, |session, env| {
                let outcome = work(session, env);
                session.lend_call(false, &mut call);
                outcome
            })
        });
        if let Some(call) = call {
            self.make_call(device, call);
        }
        outcome
    }

    /// See [`Waiting::try_now`]. `attempt` must ask for no poll and no call on a socket.
    #[inline(always)]
    pub fn try_now<T>(
        self,
        waiting: &mut Waiting<impl Borrow<PollerRef>>,
        attempt: impl FnOnce(&mut Session, &mut Env<'_>) -> Option<T>,
    ) -> Option<T> {
        waiting.try_now(
            #[inline(always)]
            |core| {
                let (connections, io) = core.owner(self.owner);
                let (session, mut env) = connections.session(io, self.index);
                attempt(session, &mut env)
            },
        )
    }

    /// Drives the poller until `attempt` gives a value. The calls on a socket that it asks for, or
    /// that could help it, are made outside the lock.
    #[inline(always)]
    pub fn poll<T>(
        self,
        (device, waiting): (&Device, &mut Waiting<impl Borrow<PollerRef>>),
        cx: &mut Context<'_>,
        mut attempt: impl FnMut(&mut Session, &mut Env<'_>) -> Option<T>,
    ) -> Poll<T> {
        loop {
            // Each move of a value that was just written stalls, so it is put in its place at once.
            let (mut outcome, mut call) = (None, None);
            ready!(waiting.poll(
                cx,
                #[inline(always)]
                |core| {
                    self.call(
                        core,
                        #[inline(always)]
                        |session, env| {
                            outcome = attempt(session, env);
                            session.lend_call(outcome.is_none(), &mut call);
                        },
                    );
                    (outcome.is_some() || call.is_some()).then_some(())
                }
            ));
            if let Some(call) = call {
                self.make_call(device, call);
            }
            if let Some(outcome) = outcome {
                return Poll::Ready(outcome);
            }
        }
    }

    /// [`Self::poll`] as a future.
    #[inline]
    pub fn until<T>(
        self,
        device: &Device,
        mut attempt: impl FnMut(&mut Session, &mut Env<'_>) -> Option<T> + Send,
    ) -> std::future::PollFn<impl FnMut(&mut Context<'_>) -> Poll<T> + Send> {
        let mut waiting = Waiting::new(&*device.poller().0);
        std::future::poll_fn(
            #[inline(always)]
            move |cx| {
                self.poll(
                    (device, &mut waiting),
                    cx,
                    #[inline(always)]
                    |session, env| attempt(session, env),
                )
            },
        )
    }

    /// See [`Waiting::listen`]. Says whether it has then made a call on the socket, after which
    /// another attempt may get further.
    pub fn listen(
        self,
        (device, waiting): (&Device, &mut Waiting<impl Borrow<PollerRef>>),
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
        call.map(|call| self.make_call(device, call)).is_some()
    }

    #[inline(never)]
    fn make_call(self, device: &Device, mut call: SocketCall) {
        call.run(&device.pool().allocator);
        self.finish_call(device, call);
    }

    #[inline]
    pub fn finish_call(self, device: &Device, call: SocketCall) {
        device.poller().0.clean_up(|core| {
            let (connections, io) = core.owner(self.owner);
            connections.finish_call(io, self.index, call);
        });
    }

    /// Lets go of one half with `release`. With both gone, the session winds down by itself.
    pub fn release(self, poller: &Poller, release: fn(&mut Session, &mut Env<'_>)) {
        poller.0.clean_up(|core| {
            self.call(core, |session, env| {
                release(session, env);
                session.run_soon(env);
                session.lose_handle(env);
            });
            // The last frames leave in the first turn, and most devices flush in the next.
            (0..3).for_each(|_| _ = core.turn());
        });
    }
}

/// A session that has no halves yet. Dropping this ends it.
pub(super) struct Unclaimed(Option<(Device, SessionKey)>);

impl Unclaimed {
    pub fn new(device: Device, key: SessionKey) -> Self {
        Self(Some((device, key)))
    }

    pub fn key(&self) -> SessionKey {
        self.0.as_ref().expect("it is not claimed").1
    }

    pub fn claim(mut self) -> (Device, SessionKey) {
        self.0.take().expect("it is claimed once")
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        let Some((device, key)) = &self.0 else { return };
        device.poller().0.clean_up(|core| {
            key.call(core, Session::close);
            (0..2).for_each(|_| _ = core.turn());
        });
    }
}
