//! Making queue pairs and joining them to the peer's: through the connection manager, or by
//! addresses that go over TCP. The second needs nothing of the card but the path itself, and a card's
//! connection manager may not survive a fallen link.

use super::{
    super::{
        queue_path::{Joining, QueuePath},
        resources::Env,
        token::{PathId, Token},
    },
    routes::{Attempt, Route},
    state::{Phase, Session},
    steering::{CardPath, Way},
    transmit::payload_of,
};
use crate::{
    Error, ErrorKind, Result,
    address::{Mtu, QueuePairAddress},
    fabric::{CmEvent, CmId, Service},
    proto::connection::{Frame, Join, Violation},
    qp::QueueSettings,
};
use std::time::Duration;

/// How long the dialling end gives an attempt, once the connection is made. A fresh one then stands
/// a better chance than the connection manager's own retry.
const PATIENCE: Duration = Duration::from_secs(2);
/// The kernel does not ask a neighbour again within one resolution.
const RESOLVE_LIMIT: Duration = Duration::from_millis(500);

impl Session {
    fn patience(&self) -> Duration {
        let is_retry = self.steering.has_dialled() && self.phase != Phase::Meeting;
        if is_retry { PATIENCE } else { self.settings.handshake_timeout.max(PATIENCE) }
    }

    fn add_spare(
        &mut self,
        env: &mut Env<'_>,
        member: u8,
        settings: QueueSettings,
    ) -> Result<&mut QueuePath> {
        let slot = (0..PathId::SLOTS).find(|&slot| self.path_in(slot).is_none());
        let slot = slot.ok_or(Violation("too many queue pairs"))?;
        let (id, deadline) = (PathId { session: self.index, slot }, env.io.now() + self.patience());
        let mut path = QueuePath::new(env, id, member, settings, self.steering.is_plain, deadline)?;
        if !path.refill(env, 0, 0) {
            self.starve(env);
        }
        self.spares.reserve_exact(1);
        self.spares.push(path);
        Ok(self.spares.last_mut().expect("it was just added"))
    }

    fn add_managed_spare(
        &mut self,
        env: &mut Env<'_>,
        member: u8,
        mtu: Mtu,
    ) -> Result<&mut QueuePath> {
        let device = env.io.allocator.fabric().member(member);
        let settings = self.settings.main_queue(device, mtu);
        self.add_spare(env, member, settings)
    }

    /// One on the home path, whose GID may have moved in the port's table.
    fn add_home_spare(&mut self, env: &mut Env<'_>, attempt: u16) -> Result<&mut QueuePath> {
        let no_home = || Error::invalid("the connection has not been on a card");
        let CardPath { member, mut settings, gid } =
            self.steering.home.as_deref().cloned().ok_or_else(no_home)?;
        if let Some(gid) = gid {
            let gone =
                || Error::new(ErrorKind::InvalidAddress, format!("the GID {} is gone", gid.gid));
            let (card, port) = (env.shared.offers.card(env.io, member), &mut settings.spec.port);
            port.gid_index = card.index_of(port.number, &gid).ok_or_else(gone)?;
        }
        let path = self.add_spare(env, member, settings)?;
        path.joining = Joining::Rejoining(attempt);
        Ok(path)
    }

    /// Takes an attempt on `route` one step further, and says where it stands.
    pub(super) fn try_route(
        &mut self,
        env: &mut Env<'_>,
        index: usize,
        route: &Route,
    ) -> Result<Attempt> {
        match (route.attempt, route.address) {
            (Attempt::NotBefore(_), Some(address)) => {
                let id = env.io.with_member(route.member, |io| {
                    io.cm().resolve(address, Service::Connected, RESOLVE_LIMIT)
                })?;
                env.io.cm().set_target(id, Token::Session(self.index).target(env.shared.owner));
                Ok(Attempt::Resolving(id))
            }
            (Attempt::NotBefore(_), None) => {
                self.steering.rejoins = self.steering.rejoins.wrapping_add(1);
                let attempt = self.steering.rejoins;
                let path = self.add_home_spare(env, attempt)?;
                path.route = index;
                let address = path.main.address();
                self.tell_address(env, attempt, address);
                Ok(Attempt::Made)
            }
            (Attempt::Resolving(id), _) => match env.io.cm().next(id) {
                Some(Ok(CmEvent::Resolved)) => {
                    self.connect(env, id, index, route).inspect_err(|_| env.io.cm().close(id))
                }
                Some(Err(error)) => {
                    env.io.cm().close(id);
                    Err(error)
                }
                _ => Ok(route.attempt),
            },
            (Attempt::Made, _) => Ok(Attempt::Made),
        }
    }

    fn connect(
        &mut self,
        env: &mut Env<'_>,
        id: CmId,
        index: usize,
        route: &Route,
    ) -> Result<Attempt> {
        let join = Join { secret: self.steering.peer_secret, mtu: route.mtu };
        let path = self.add_managed_spare(env, route.member, route.mtu)?;
        path.route = index;
        if let Err(error) = path.main.cm_connect(env.io, id, &join.encode()) {
            path.fail(env.io, &error);
            env.io.cm().close(id);
        }
        Ok(Attempt::Made)
    }

    /// Accepts a queue pair that has shown this end's secret. The id is the caller's if that fails.
    pub fn on_join(&mut self, env: &mut Env<'_>, id: CmId, mtu: Mtu) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        if self.steering.has_dialled()
            || self.settings.members.iter().all(|&(member, _)| member != id.member())
        {
            return Err(Error::invalid("the connection does not take that path"));
        }
        self.run_soon(env);
        let join = Join { secret: self.steering.peer_secret, mtu };
        let path = self.add_managed_spare(env, id.member(), mtu)?;
        path.main
            .cm_accept(env.io, id, &join.encode())
            .inspect_err(|error| path.fail(env.io, error))
    }

    /// If there is no memory for that, the attempt runs out of time.
    fn tell_address(&mut self, env: &mut Env<'_>, attempt: u16, address: QueuePairAddress) {
        if let Ok(payload) = payload_of(env, &address.to_wire()) {
            self.tell(env, Frame::Rejoin(attempt), payload);
        }
    }

    /// Takes the address of the peer's queue pair on the home path. An empty one is a refusal.
    pub(super) fn on_rejoin(
        &mut self,
        env: &mut Env<'_>,
        attempt: u16,
        payload: &[u8],
    ) -> Result<()> {
        let address = payload.try_into().ok().and_then(QueuePairAddress::from_wire);
        if self.steering.has_dialled() {
            let refused = Error::new(ErrorKind::Rejected, "the peer's end of the path is down");
            match (
                self.spares.iter_mut().find(|path| path.joining == Joining::Rejoining(attempt)),
                address,
            ) {
                (Some(path), Some(address)) => path.connect(env.io, &address),
                (Some(path), None) => path.fail(env.io, &refused),
                (None, _) => {}
            }
            return Ok(());
        }
        let address = address.ok_or(Violation("a malformed address"))?;
        // Nothing else tells this end that an earlier attempt was given up.
        let steering = &self.steering;
        let is_earlier = |path: &&mut QueuePath| {
            matches!(path.joining, Joining::Rejoining(_) | Joining::Rejoined)
                && !steering.is_changing_to(Way::Queue(path.slot))
        };
        self.spares
            .iter_mut()
            .filter(is_earlier)
            .for_each(|path| path.fail(env.io, &super::resume::left()));
        match self.add_home_spare(env, attempt) {
            Ok(path) => path.connect(env.io, &address),
            Err(_) => self.tell(env, Frame::Rejoin(attempt), Default::default()),
        }
        Ok(())
    }

    /// Takes a spare's joining one step further.
    pub(super) fn advance_spare(&mut self, env: &mut Env<'_>, at: usize) {
        let (steering, path) = (&self.steering, &mut self.spares[at]);
        match path.joining {
            Joining::Managed if steering.has_dialled() && path.main.is_ready() => {
                let answer =
                    path.main.take_established().and_then(|it| Join::decode(&it.private_data));
                path.joining = Joining::Joined;
                if answer.is_none_or(|answer| answer.secret != steering.secret) {
                    path.fail(
                        env.io,
                        &Error::new(ErrorKind::Rejected, "another host has that address"),
                    );
                }
            }
            // Nothing has gone that way yet, and a path that works must not be left for one that does not.
            Joining::Rejoining(_) if steering.has_dialled() && path.main.is_ready() => {
                path.joining = Joining::Rejoined;
                path.probe(env.io);
                path.main.ring_doorbell(env.io);
            }
            Joining::Rejoining(attempt) if path.main.is_ready() => {
                path.joining = Joining::Rejoined;
                let address = path.main.address();
                self.tell_address(env, attempt, address);
            }
            Joining::Rejoined if steering.has_dialled() && path.main.sends.succeeded() > 0 => {
                path.joining = Joining::Joined;
            }
            _ => {}
        }
    }
}
