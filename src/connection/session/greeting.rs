//! The hellos with which two ends meet.

use super::{
    super::{
        greeter::{read_hello, refuse},
        resources::Env,
        stream::{is_local, lost},
    },
    routes::{MOST_ROUTES, Route, Routes},
    state::{Phase, Session},
    steering::Greeting,
};
use crate::{
    Error, ErrorKind, Result,
    address::Mtu,
    fabric::{CmAddresses, Interest},
    info::FabricKind,
    proto::connection::{Candidate, Hello, Refusal},
};
use rustix::io::Errno;
use std::{
    cmp::Reverse,
    io::IoSlice,
    net::{Ipv4Addr, SocketAddr},
};

/// How far `connect` has come at one address.
pub(in crate::connection) enum Dialled {
    Calling,
    Answered,
    Connected,
    /// The listener closed the socket without a word.
    HungUp(Error),
    Failed(Error),
}

impl Session {
    /// Begins as the end whose socket is connecting to `peer`.
    pub fn call(&mut self, env: &mut Env<'_>, peer: SocketAddr) {
        self.addresses.peer = Some(peer);
        self.steering.greeting = Some(Greeting::default());
        self.steering.routes = Some(Routes::new(Vec::new(), env.io.now()));
        // On one host it is connected already.
        self.greet(env, false).unwrap_or_else(|error| self.fail(env, error));
    }

    /// Begins as the end that has been greeted with `peer`.
    pub fn answer(
        &mut self,
        env: &mut Env<'_>,
        peer: &Hello,
        on_settled: Box<dyn FnOnce(bool) + Send>,
    ) {
        self.steering.on_settled = Some(on_settled);
        self.addresses =
            self.stream.as_mut().map(|stream| stream.on_connected()).unwrap_or_default();
        let (own, common) = (self.settings.fabrics, self.settings.fabrics.and(peer.fabrics));
        // Only the kernel can tell who shares this host, but asking costs time.
        let offers_shm = common.has(FabricKind::Shm)
            && (is_local(self.addresses) || !common.has(FabricKind::Net));
        // A card that would make the connection plain must not slow down shm.
        let has_card = own.has(FabricKind::Verbs) || peer.fabrics.has(FabricKind::Verbs);
        self.on_hello(peer, (self.settings.plain || peer.plain) && !(offers_shm && has_card));
        let is_offered = |&(_, fabric): &(u8, FabricKind)| {
            common.has(fabric) && (fabric != FabricKind::Shm || offers_shm)
        };
        let members: Vec<_> = self.members(env).into_iter().filter(is_offered).collect();
        let (owner, local) = (env.shared.owner, self.addresses.local);
        let candidates = local
            .map(|local| env.shared.offers.candidates(env.io, owner, members.into_iter(), local));
        let candidates = candidates.unwrap_or_default();
        if candidates.is_empty() && env.shared.offers.is_exhausted && !self.may_use_tcp() {
            self.stream.iter().for_each(|stream| refuse(&stream.socket, Refusal::OutOfResources));
            self.fail(
                env,
                Error::new(ErrorKind::OutOfResources, Refusal::OutOfResources.to_string()),
            );
        } else if let Err(cause) = self.say_hello(self.steering.is_plain, candidates) {
            self.fail(env, lost(Some(cause)));
        }
    }

    /// The members that it can have queue pairs on.
    fn members(&self, env: &Env<'_>) -> Vec<(u8, FabricKind)> {
        let has = |member| &env.io.allocator.fabric().member(member).info().capabilities;
        let fits = |&(member, _): &(u8, FabricKind)| {
            self.steering.is_plain || has(member).connect_by_address
        };
        self.settings.members.iter().copied().filter(fits).collect()
    }

    /// A socket that has sent nothing yet takes all of it, or nothing.
    fn say_hello(&self, plain: bool, candidates: Vec<Candidate>) -> Result<(), Errno> {
        let (fabrics, max_message_size) =
            (self.settings.fabrics, self.receiver.max_message_size() as u32);
        let hello =
            Hello { plain, fabrics, max_message_size, secret: self.steering.secret, candidates }
                .encode();
        self.stream
            .iter()
            .try_for_each(|stream| stream.socket.send(&[IoSlice::new(&hello)]).map(drop))
    }

    fn on_hello(&mut self, peer: &Hello, is_plain: bool) {
        let steering = &mut self.steering;
        (steering.peer_secret, steering.peer_fabrics, steering.is_plain) =
            (peer.secret, peer.fabrics, is_plain);
        self.sender.on_hello(peer.max_message_size as usize, is_plain);
    }

    /// Takes what the selector says of the socket, and says whether that leaves work.
    pub fn on_ready(&mut self, env: &mut Env<'_>, flags: Interest) -> bool {
        if self.steering.greeting.is_some() {
            self.greet(env, flags != Interest::OUT).unwrap_or_else(|error| self.fail(env, error));
            if self.steering.greeting.is_some()
                || !flags.intersects(Interest::RDHUP | Interest::HUP)
            {
                return true;
            }
        }
        let Some(stream) = &mut self.stream else { return false };
        stream.on_ready(flags);
        (stream.unwritten() > 0) | self.find_reader(env)
    }

    fn greet(&mut self, env: &mut Env<'_>, is_readable: bool) -> Result<()> {
        let (Some(peer), Some(greeting)) = (self.addresses.peer, &self.steering.greeting) else {
            return Ok(());
        };
        let failed = |cause| match cause {
            None | Some(Errno::CONNRESET | Errno::PIPE) => {
                Error::new(ErrorKind::Disconnected, format!("it hung up: {}", Refusal::NotVerbline))
            }
            Some(cause) => Error::os(format_args!("connect to {peer}"), cause),
        };
        match if greeting.is_sent {
            Ok(())
        } else {
            self.say_hello(self.settings.plain, Vec::new())
        } {
            Err(Errno::AGAIN) => return Ok(()),
            outcome => outcome.map_err(|cause| failed(Some(cause)))?,
        }
        let (Some(stream), Some(greeting)) = (&mut self.stream, &mut self.steering.greeting) else {
            return Ok(());
        };
        greeting.is_sent = true;
        let heard = if is_readable {
            read_hello(&stream.socket, &mut greeting.answer)
        } else {
            Ok(Ok(None))
        };
        let hello = heard.map_err(failed)?.map_err(|refusal| match refusal {
            Refusal::NotVerbline | Refusal::Version(_) => {
                Error::new(ErrorKind::Protocol, refusal.to_string())
            }
            _ => Error::new(ErrorKind::Rejected, refusal.to_string()),
        })?;
        let Some(hello) = hello else { return Ok(()) };
        self.addresses = CmAddresses { peer: Some(peer), ..stream.on_connected() };
        self.on_hello(&hello, hello.plain);
        let (routes, now) = (self.plan(env, &hello.candidates, peer), env.io.now());
        (self.steering.routes, self.steering.greeting, self.steering.changed_at) =
            (Some(Routes::new(routes, now)), None, now);
        Ok(())
    }

    /// The routes from its members to the peer's `candidates`, best first.
    fn plan(&self, env: &mut Env<'_>, candidates: &[Candidate], dialled: SocketAddr) -> Vec<Route> {
        let mut routes = Vec::new();
        for (member, fabric) in self.members(env) {
            for candidate in candidates.iter().filter(|candidate| candidate.fabric == fabric) {
                let is_dialled = candidate.address.ip().is_unspecified();
                let mut address = if is_dialled { dialled } else { candidate.address };
                address.set_ip(if fabric == FabricKind::Shm {
                    Ipv4Addr::LOCALHOST.into()
                } else {
                    address.ip().to_canonical()
                });
                address.set_port(candidate.address.port());
                let now = env.io.now();
                let card =
                    (fabric == FabricKind::Verbs).then(|| env.shared.offers.card(env.io, member));
                let (nearness, mtu) =
                    card.map_or((0, Mtu::MAX), |card| (card.nearness(address.ip()), card.mtu));
                let order = (fabric != FabricKind::Shm, !is_dialled, Reverse(nearness));
                routes.push((
                    order,
                    Route::new(member, fabric, Some(address), mtu.min(candidate.mtu), now),
                ));
            }
        }
        routes.sort_by_key(|(order, _)| *order);
        routes.into_iter().map(|(_, route)| route).take(MOST_ROUTES).collect()
    }

    /// The future that is being polled waits for the next step.
    pub fn dialled(&mut self, env: &mut Env<'_>) -> Dialled {
        env.io.waiters.register(&mut self.watchers);
        match (self.failure.clone(), self.steering.greeting.is_some()) {
            _ if self.phase == Phase::Waiting => Dialled::Connected,
            (Some(error), true) if error.kind() == ErrorKind::Disconnected => {
                Dialled::HungUp(Error::new(ErrorKind::Protocol, error.to_string()))
            }
            (Some(error), _) => Dialled::Failed(error),
            (None, true) => Dialled::Calling,
            (None, false) => Dialled::Answered,
        }
    }

    /// Its halves are being made. Gives its addresses, and the largest message that the peer takes.
    pub fn claim(&mut self) -> (CmAddresses, usize) {
        self.phase = Phase::Held;
        (self.addresses, self.sender.max_message_size())
    }
}
