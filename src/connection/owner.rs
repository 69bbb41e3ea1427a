//! The owner of all connections and listeners of one poller. It passes each completion and event to
//! its session, runs the listeners' handshakes side by side, and removes sessions that have ended.

use super::{
    resources::{Env, Resources},
    session::{Phase, Session},
    settings::Settings,
    token::Token,
};
use crate::{
    Error, Result,
    fabric::{CmEvent, CmId, Completion, Service},
    poller::{Flow, Io, Owner, OwnerId, QueueEvent, WaitList},
    proto::connection::{Hello, Refusal},
};
use slab::Slab;
use std::{collections::VecDeque, net::SocketAddr, sync::Arc, time::Instant};

struct Listening {
    id: CmId,
    settings: Arc<Settings>,
    /// The sessions whose handshakes are under way, oldest first, and those that wait for `accept`.
    pending: VecDeque<u32>,
    ready: VecDeque<u32>,
    failure: Option<Error>,
    waiters: WaitList,
}

pub(super) struct Connections {
    sessions: Slab<Box<Session>>,
    listeners: Slab<Listening>,
    shared: Resources,
    next_tick: Option<Instant>,
    /// Swapped with the list of due sessions, so that neither allocates.
    running: Vec<u32>,
}

/// Sessions.
impl Connections {
    pub fn new(io: &Io, id: OwnerId) -> Self {
        let (sessions, listeners, next_tick, running) = Default::default();
        let shared = Resources::new(id, io.allocator.limit());
        Self { sessions, listeners, shared, next_tick, running }
    }

    #[inline]
    pub fn session<'a>(&'a mut self, io: &'a mut Io, index: u32) -> (&'a mut Session, Env<'a>) {
        (&mut self.sessions[index as usize], Env { io, shared: &mut self.shared })
    }

    /// The session, unless it has been closed and removed.
    pub fn get(&mut self, index: u32) -> Option<&mut Session> {
        self.sessions.get_mut(index as usize).map(|session| &mut **session)
    }

    pub fn add(&mut self, io: &mut Io, settings: Arc<Settings>) -> Result<u32> {
        let index = self.sessions.vacant_key() as u32;
        let env = &mut Env { io, shared: &mut self.shared };
        let mut session = Box::new(Session::new(env, index, settings)?);
        let next_tick = session.tick(env);
        self.sessions.insert(session);
        self.tick_by(io, next_tick);
        Ok(index)
    }

    /// Ends a session that has no handle. It is removed once the device has let go of it.
    pub fn close(&mut self, io: &mut Io, index: u32) {
        let (session, mut env) = self.session(io, index);
        session.close(&mut env);
    }

    #[inline]
    fn progress(&mut self, io: &mut Io, index: u32, flush: bool) {
        let (session, mut env) = self.session(io, index);
        session.progress(&mut env, flush);
        if session.phase != Phase::Held || session.is_lingering() {
            self.review(io, index);
        }
    }

    /// Looks after a session that has no handle, or whose process is exiting.
    #[cold]
    fn review(&mut self, io: &mut Io, index: u32) {
        let (session, mut env) = self.session(io, index);
        if session.is_lingering()
            && let Some(deadline) = session.check_linger(&mut env)
        {
            return self.tick_by(io, deadline);
        }
        match session.phase {
            Phase::Accepting { listener, deadline } => {
                self.review_handshake(io, index, listener, deadline);
            }
            Phase::Lingering => session.close(&mut env),
            Phase::Closing if session.path.queue_pairs().all(|pair| pair.stopped().is_some()) => {
                session.path.queue_pairs_mut().for_each(|pair| pair.destroy(env.io));
                env.leave_shared_ring(index);
                // It may have been the one to refill the shared queue when memory comes back.
                if session.is_starved {
                    self.resume_starved(io);
                }
                self.sessions.remove(index as usize);
                if self.sessions.is_empty() {
                    self.shared.release();
                }
            }
            _ => {}
        }
    }

    fn tick_by(&mut self, io: &mut Io, at: Instant) {
        let at = self.next_tick.map_or(at, |next| next.min(at));
        self.next_tick = Some(at);
        io.run_by(self.shared.owner, at);
    }

    #[cold]
    fn tick(&mut self, io: &mut Io) {
        if self.shared.is_dry() {
            let (connections, pool) = (self.shared.starved.len(), io.allocator.usage());
            crate::log::debug!(connections, ?pool, "connections wait for the pool");
            // The system may have memory again although no buffer came back.
            self.resume_starved(io);
        }
        self.next_tick = None;
        let env = &mut Env { io, shared: &mut self.shared };
        env.check_pool();
        if let Some(next) = self.sessions.iter_mut().map(|(_, session)| session.tick(env)).min() {
            self.tick_by(io, next);
        }
    }

    #[cold]
    fn resume_starved(&mut self, io: &mut Io) {
        self.shared.lacks_bounce_frame = false;
        // The first may take all that there is, so each is first in its turn.
        let first = self.shared.starved.len().min(1);
        self.shared.starved.rotate_left(first);
        for index in self.shared.starved.drain(..) {
            self.sessions[index as usize].is_starved = false;
            self.shared.due.push(index);
        }
        io.run_soon(self.shared.owner);
    }
}

/// Listeners.
impl Connections {
    /// Gives the listener's index and address.
    pub fn listen(
        &mut self,
        io: &mut Io,
        at: SocketAddr,
        settings: Arc<Settings>,
    ) -> Result<(u32, SocketAddr)> {
        let id = io.cm().listen(at, Service::Connected, settings.backlog.max(1024))?;
        let (pending, ready, failure, waiters) = Default::default();
        let listening = Listening { id, settings, pending, ready, failure, waiters };
        let index = self.listeners.insert(listening) as u32;
        io.cm().set_listener(id, Token::Listener(index).target(self.shared.owner));
        Ok((index, io.driver.cm_addresses(id).local.unwrap_or(at)))
    }

    /// The oldest session that is ready. If there is none, the future that is being polled waits.
    pub fn accept(&mut self, io: &mut Io, listener: u32) -> Option<Result<u32>> {
        let listener = &mut self.listeners[listener as usize];
        let Some(index) = listener.ready.pop_front() else {
            io.waiters.register(&mut listener.waiters);
            return listener.failure.clone().map(Err);
        };
        self.sessions[index as usize].phase = Phase::Held;
        Some(Ok(index))
    }

    pub fn stop_listening(&mut self, io: &mut Io, listener: u32) {
        let Listening { id, pending, ready, .. } = self.listeners.remove(listener as usize);
        io.cm().close(id);
        pending.into_iter().chain(ready).for_each(|index| self.close(io, index));
    }

    fn admit(&mut self, io: &mut Io, listener: u32, id: CmId, hello: &[u8]) -> Result<(), Refusal> {
        let hello = Hello::decode(hello)?;
        let Listening { settings, pending, ready, .. } = &mut self.listeners[listener as usize];
        let (settings, deadline) = (settings.clone(), Instant::now() + settings.handshake_timeout);
        if pending.len() + ready.len() >= settings.backlog {
            // Peers that stay silent must not keep others out: the oldest makes way.
            let oldest = pending.pop_front().ok_or(Refusal::BacklogFull)?;
            self.close(io, oldest);
        }
        let out_of_resources = |error: Error| {
            crate::log::warn!(%error, "cannot accept a connection");
            Refusal::OutOfResources
        };
        let index = self.add(io, settings).map_err(out_of_resources)?;
        let (session, mut env) = self.session(io, index);
        session.addresses = env.io.driver.cm_addresses(id);
        session.on_hello(hello, false);
        let answer = session.hello(&mut env).encode();
        if let Err(error) = session.path.main.cm_accept(env.io, id, &answer) {
            session.close(&mut env);
            return Err(out_of_resources(error));
        }
        session.phase = Phase::Accepting { listener, deadline };
        self.listeners[listener as usize].pending.push_back(index);
        self.tick_by(io, deadline);
        Ok(())
    }

    fn review_handshake(&mut self, io: &mut Io, index: u32, listener: u32, deadline: Instant) {
        let session = &mut self.sessions[index as usize];
        let is_muted = session.path.plain.as_ref().is_some_and(|plain| plain.muted);
        let is_established = !is_muted && matches!(session.path.main.connected(), Some(Ok(())));
        if !is_established && session.failure.is_none() && io.now() < deadline {
            return;
        }
        let (listener, peer) = (&mut self.listeners[listener as usize], session.addresses.peer);
        listener.pending.retain(|&other| other != index);
        if is_established {
            crate::log::debug!(?peer, "accepted a connection");
            session.phase = Phase::Waiting;
            listener.ready.push_back(index);
            io.waiters.notify(&mut listener.waiters);
        } else {
            crate::log::debug!(?peer, cause = ?session.failure, "a handshake did not finish");
            self.close(io, index);
        }
    }
}

impl Owner for Connections {
    fn complete(&mut self, io: &mut Io, token: u32, completions: &[Completion]) -> usize {
        let (index, (count, leaves_work)) = match Token::decode(token) {
            Token::SharedRing => {
                let ring = self.shared.ring.as_mut();
                let found = ring.and_then(|ring| ring.complete(io, &completions[0]));
                let Some((index, arrival)) = found else { return 1 };
                let (session, mut env) = self.session(io, index);
                let Some(arrival) = arrival else {
                    session.path.main.fail_shared_receive(env.io, &completions[0]);
                    self.progress(io, index, false);
                    return 1;
                };
                (index, (1, session.on_arrival(&mut env, arrival)))
            }
            Token::Main(index) => {
                let (session, mut env) = self.session(io, index);
                let (count, leaves_work) = session.complete(&mut env, completions);
                if self.shared.lacks_bounce_frame {
                    self.resume_starved(io);
                    self.shared.due.push(index);
                    return count;
                }
                (index, (count, leaves_work))
            }
            Token::Bulk(index) => {
                let bulk = self.sessions[index as usize].path.bulk.as_mut();
                (index, (bulk.map_or(1, |bulk| bulk.queue_pair.complete(io, completions)), true))
            }
            Token::Listener(_) => return 1,
        };
        if leaves_work && count < completions.len() {
            // The rest may be its own too, and one CTS or doorbell then serves for all.
            let (session, mut env) = self.session(io, index);
            session.run_soon(&mut env);
        } else if leaves_work {
            self.progress(io, index, false);
        }
        count
    }

    fn on_event(&mut self, io: &mut Io, token: u32, event: QueueEvent) {
        match (Token::decode(token), event) {
            (Token::Main(index), event) => {
                let (session, mut env) = self.session(io, index);
                session.on_event(&mut env, event);
                self.progress(io, index, false);
            }
            (Token::Bulk(index), event) => {
                if let Some(bulk) = &mut self.sessions[index as usize].path.bulk {
                    bulk.queue_pair.on_event(io, event);
                }
                self.progress(io, index, false);
            }
            (Token::SharedRing, QueueEvent::Failed(cause)) => {
                for (_, session) in &mut self.sessions {
                    session.path.main.fail(io, cause.clone());
                }
                if let Some(ring) = &mut self.shared.ring {
                    ring.on_event(io, QueueEvent::Failed(cause));
                }
            }
            _ => {}
        }
    }

    fn on_request(&mut self, io: &mut Io, token: u32) {
        let Token::Listener(index) = Token::decode(token) else { return };
        while let Some(listener) = self.listeners.get_mut(index as usize)
            && let Some(event) = io.cm().next(listener.id)
        {
            match event {
                Ok(CmEvent::Request { id, private_data }) => {
                    if let Err(refusal) = self.admit(io, index, id, &private_data) {
                        let peer = io.driver.cm_addresses(id).peer;
                        crate::log::warn!(?peer, %refusal, "refused a connection");
                        // Closing rejects it too, only without the reason.
                        let _ = io.driver.cm_reject(id, &refusal.encode());
                        io.cm().close(id);
                    }
                }
                Ok(_) => {}
                Err(error) => {
                    listener.failure = Some(error);
                    return io.waiters.notify(&mut listener.waiters);
                }
            }
        }
    }

    fn run(&mut self, io: &mut Io) -> Flow {
        if self.shared.is_dry() && !io.awaits_wakeup(self.shared.owner) {
            self.resume_starved(io);
        }
        if self.next_tick.is_some_and(|at| io.now() >= at) {
            self.tick(io);
        }
        std::mem::swap(&mut self.running, &mut self.shared.due);
        for at in 0..self.running.len() {
            let index = self.running[at];
            if let Some(session) = self.sessions.get_mut(index as usize) {
                session.is_due = false;
                self.progress(io, index, true);
            }
        }
        self.running.clear();
        Flow::Continue
    }

    fn is_lingering(&self) -> bool {
        self.sessions.iter().any(|(_, session)| session.is_lingering())
    }

    fn begin_exit(&mut self, io: &mut Io) {
        let env = &mut Env { io, shared: &mut self.shared };
        self.sessions.iter_mut().for_each(|(_, session)| session.begin_exit(env));
    }

    unsafe fn abort(&mut self, cause: &Error) {
        // SAFETY: the caller's promise is the same.
        unsafe {
            self.sessions.iter_mut().for_each(|(_, session)| session.abort(cause));
            self.shared.ring.iter_mut().for_each(|ring| ring.abort(cause));
        }
        for (_, listener) in &mut self.listeners {
            listener.ready.clear();
            listener.failure = Some(cause.clone());
        }
    }
}
