//! The owner of all connections of one poller. It passes each completion and event to its session,
//! and removes sessions that have ended.

use super::{
    counters::PathCounters,
    resources::{Env, Resources},
    session::{Phase, Session},
    settings::Settings,
    stream::SocketCall,
    token::{PathId, Token},
};
use crate::{
    Device, Error, Result,
    fabric::{CmId, Completion, Interest, tcp::Socket},
    poller::{Flow, Io, Owner, OwnerId, QueueEvent},
    proto::connection::{Hello, Join},
    qp::{Envelope, QueuePair},
    sync::unlikely,
};
use slab::Slab;
use std::{net::SocketAddr, sync::Arc, time::Instant};

pub(super) struct Connections {
    sessions: Slab<Box<Session>>,
    shared: Resources,
    next_tick: Option<Instant>,
    /// Swapped with the list of due sessions, so that neither allocates.
    running: Vec<u32>,
}

impl Connections {
    pub fn new(io: &Io, id: OwnerId) -> Self {
        let (sessions, next_tick, running) = Default::default();
        Self { sessions, shared: Resources::new(id, &io.allocator), next_tick, running }
    }

    #[inline]
    pub fn session<'a>(&'a mut self, io: &'a mut Io, index: u32) -> (&'a mut Session, Env<'a>) {
        (&mut self.sessions[index as usize], Env { io, shared: &mut self.shared })
    }

    /// The session, unless it has been closed and removed.
    pub fn get(&mut self, index: u32) -> Option<&mut Session> {
        self.sessions.get_mut(index as usize).map(|session| &mut **session)
    }

    /// Adds a session on a socket that is connecting to `peer`.
    pub fn dial(
        &mut self,
        io: &mut Io,
        settings: Arc<Settings>,
        socket: Socket,
        peer: SocketAddr,
    ) -> Result<u32> {
        self.add(io, settings, &mut Some(socket), |session, env| session.call(env, peer))
    }

    /// Adds one for a caller that has said `hello`, and takes its socket unless that fails.
    /// `on_settled` is told whether the handshake succeeds.
    pub fn accept(
        &mut self,
        io: &mut Io,
        settings: Arc<Settings>,
        socket: &mut Option<Socket>,
        hello: &Hello,
        on_settled: Box<dyn FnOnce(bool) + Send>,
    ) -> Result<u32> {
        self.add(io, settings, socket, |session, env| session.answer(env, hello, on_settled))
    }

    fn add(
        &mut self,
        io: &mut Io,
        settings: Arc<Settings>,
        socket: &mut Option<Socket>,
        begin: impl FnOnce(&mut Session, &mut Env<'_>),
    ) -> Result<u32> {
        let index = self.sessions.vacant_key() as u32;
        let env = &mut Env { io, shared: &mut self.shared };
        let mut session = Box::new(Session::new(env, index, settings, socket)?);
        begin(&mut session, env);
        let next_tick = session.tick(env);
        self.sessions.insert(session);
        self.tick_by(io, next_tick);
        Ok(index)
    }

    pub fn finish_call(&mut self, io: &mut Io, index: u32, call: SocketCall) {
        let (session, mut env) = self.session(io, index);
        if session.finish_call(&mut env, call) {
            self.progress(io, index, false);
        }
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
            Phase::Lingering => session.close(&mut env),
            Phase::Closing => {
                if !session.release_paths(&mut env) {
                    return;
                }
                session.book(&mut env);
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
        match self.sessions.iter_mut().map(|(_, session)| session.tick(env)).min() {
            Some(next) => self.tick_by(io, next),
            None => self.shared.offers.withdraw(io),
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

    /// Takes a completion of a member's shared ring.
    #[inline(always)]
    fn complete_shared(&mut self, io: &mut Io, member: u8, completions: &[Completion]) {
        let (first, ring) = (&completions[0], self.shared.receives_of(member).ring.as_mut());
        let Some((token, frame)) = ring.and_then(|ring| ring.complete(io, first)) else {
            return unlikely();
        };
        let PathId { session: index, slot } = Token::path(token);
        let Some(frame) = frame else { return self.fail_receive(io, index, slot, first) };
        let (session, mut env) = self.session(io, index);
        if session.on_arrival(&mut env, slot, frame, Envelope::of(first).immediate_of_send()) {
            self.follow_up(io, index, completions.len() > 1);
        }
    }

    #[cold]
    fn fail_receive(&mut self, io: &mut Io, index: u32, slot: u8, completion: &Completion) {
        if let Some(path) = self.sessions[index as usize].path_in(slot) {
            path.main.fail_shared_receive(io, completion);
        }
        self.progress(io, index, false);
    }

    /// Takes completions of one of a session's queue pairs.
    #[inline(never)]
    fn complete_own(&mut self, io: &mut Io, token: u32, completions: &[Completion]) -> usize {
        let token = Token::decode(token);
        let (Token::Main(id) | Token::Bulk(id) | Token::Rail(id)) = token else { return 1 };
        let (session, mut env) = self.session(io, id.session);
        let complete = |pair: &mut QueuePair| pair.complete(env.io, completions);
        let (count, leaves_work) = match token {
            Token::Main(_) => session.complete(&mut env, id.slot, completions),
            _ => (session.queue_pair(token).map_or(1, complete), true),
        };
        if self.shared.lacks_bounce_frame && matches!(token, Token::Main(_)) {
            self.resume_starved(io);
            self.shared.due.push(id.session);
        } else if leaves_work {
            self.follow_up(io, id.session, count < completions.len());
        }
        count
    }

    /// Does the work that completions have left. If `more` follow, those may be the session's too, and
    /// one CTS or doorbell then serves for all.
    #[inline(never)]
    fn follow_up(&mut self, io: &mut Io, index: u32, more: bool) {
        let (session, mut env) = self.session(io, index);
        if more { session.run_soon(&mut env) } else { self.progress(io, index, false) }
    }

    /// Gives a queue pair's request to the session whose secret it shows.
    fn admit(&mut self, io: &mut Io, id: CmId, private_data: &[u8]) -> Result<()> {
        let unknown = || Error::invalid("it names no connection");
        let join = Join::decode(private_data).ok_or_else(unknown)?;
        let index = Session::index_in(join.secret);
        self.get(index).filter(|session| session.has_secret(join.secret)).ok_or_else(unknown)?;
        let (session, mut env) = self.session(io, index);
        session.on_join(&mut env, id, join.mtu)
    }
}

/// Those of the connections on `device`'s own poller.
pub(crate) fn path_counters(device: &Device) -> Vec<PathCounters> {
    device.poller().0.inspect(|core| {
        let Ok(key) = core.singleton_on_any_member(Connections::new) else { return Vec::new() };
        let (Connections { sessions, shared, .. }, io) = core.owner(key);
        shared.paths.iter_mut().for_each(|path| path.connections = 0);
        let env = &mut Env { io, shared };
        for (_, session) in sessions {
            let is_open = session.phase != Phase::Closing;
            session.book(env).into_iter().for_each(|path| path.connections += usize::from(is_open));
        }
        env.shared.paths.clone()
    })
}

impl Owner for Connections {
    fn complete(&mut self, io: &mut Io, token: u32, completions: &[Completion]) -> usize {
        let Token::SharedRing(member) = Token::decode(token) else {
            return self.complete_own(io, token, completions);
        };
        self.complete_shared(io, member, completions);
        1
    }

    fn on_event(&mut self, io: &mut Io, token: u32, event: QueueEvent) {
        match (Token::decode(token), event) {
            (token @ (Token::Main(id) | Token::Bulk(id) | Token::Rail(id)), event) => {
                if let Some(pair) = self.sessions[id.session as usize].queue_pair(token) {
                    pair.on_event(io, event);
                }
                self.progress(io, id.session, false);
            }
            (Token::SharedRing(member), QueueEvent::Failed(cause)) => {
                let paths = self.sessions.iter_mut().flat_map(|(_, session)| session.queue_paths());
                paths.filter(|path| path.member == member).for_each(|it| it.fail(io, &cause));
                if let Some(ring) = &mut self.shared.receives_of(member).ring {
                    ring.on_event(io, QueueEvent::Failed(cause));
                }
            }
            _ => {}
        }
    }

    fn on_request(&mut self, io: &mut Io, token: u32) {
        if let Token::Session(index) = Token::decode(token) {
            return self.progress(io, index, false);
        }
        while let Some((id, private_data)) = self.shared.offers.next_request(io) {
            if let Err(error) = self.admit(io, id, &private_data) {
                crate::log::info!(peer = ?io.driver.cm_addresses(id).peer, %error, "refused a queue pair");
                io.cm().close(id);
            }
        }
    }

    fn on_ready(&mut self, io: &mut Io, token: u32, flags: Interest) {
        let index = Token::path(token).session;
        let Some(session) = self.sessions.get_mut(index as usize) else { return };
        if session.on_ready(&mut Env { io, shared: &mut self.shared }, flags) {
            self.progress(io, index, false);
        }
    }

    fn poll_socket(&mut self, io: &mut Io, token: u32) -> bool {
        let index = Token::path(token).session;
        let (session, mut env) = self.session(io, index);
        let (has_moved, leaves_work) = session.poll_socket(&mut env);
        if leaves_work {
            self.progress(io, index, false);
        }
        has_moved
    }

    fn run(&mut self, io: &mut Io) -> Flow {
        if self.shared.is_dry() && !io.awaits_wakeup(self.shared.owner) {
            self.resume_starved(io);
        }
        if self.next_tick.is_some_and(|at| io.now() >= at) {
            self.tick(io);
        }
        while let Some(index) = self.shared.pop_timer(io.now()) {
            if let Some(session) = self.sessions.get_mut(index as usize) {
                session.on_timer(&mut Env { io, shared: &mut self.shared });
            }
        }
        // The poller keeps only the earliest time.
        if let Some(at) = self.next_tick.into_iter().chain(self.shared.next_timer()).min() {
            io.run_by(self.shared.owner, at);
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
        let rings = self.shared.receives.iter_mut().filter_map(|receives| receives.ring.as_mut());
        // SAFETY: the caller's promise is the same.
        unsafe {
            self.sessions.iter_mut().for_each(|(_, session)| session.abort(cause));
            rings.for_each(|ring| ring.abort(cause));
        }
    }
}
