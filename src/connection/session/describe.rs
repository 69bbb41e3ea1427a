//! What a program can ask about a session.

use super::{
    super::{
        counters::ConnectionCounters,
        path::{PassedOver, Path},
        resources::Env,
        stream::is_local,
    },
    routes::{Rank, Route},
    state::{Carrier, Session},
};
use crate::info::FabricKind;

impl Session {
    pub fn counters(&self) -> ConnectionCounters {
        let ([requests, doorbells], credit_waits) = (self.counts(), self.sender.credit_waits);
        let pool_bytes = self.unsent_bytes() + self.receiver.held_bytes();
        ConnectionCounters { requests, doorbells, credit_waits, pool_bytes, ..self.counters }
    }

    pub fn path(&self, env: &Env<'_>) -> Path {
        let card = self.steering.card.as_deref();
        let fabric = match card {
            Some(_) => FabricKind::Verbs,
            None if self.steering.is_on_shm => FabricKind::Shm,
            None => FabricKind::Net,
        };
        let better =
            [FabricKind::Shm, FabricKind::Verbs].into_iter().take_while(|&it| it != fabric);
        let mut passed_over: Vec<_> = better.flat_map(|it| self.why_not(env, it)).collect();
        if card.is_some() && self.rank() == Rank::OtherCard {
            passed_over.extend(self.why_not(env, FabricKind::Verbs).into_iter().take(1));
        }
        Path {
            fabric,
            device: card.map_or(fabric.name(), |card| name_of(env, card.member)).into(),
            port: card.map(|card| card.settings.spec.port.number),
            gid: card.and_then(|card| Some(card.gid.as_ref()?.gid)),
            is_up: self.carrier != Carrier::None && self.failure.is_none(),
            passed_over,
        }
    }

    /// Why `fabric` does not carry it: a reason for each route, if there are any.
    pub(super) fn why_not(&self, env: &Env<'_>, fabric: FabricKind) -> Vec<PassedOver> {
        let routes = self.steering.routes.iter().flat_map(|routes| &routes.list);
        let explain = |route: &Route| {
            let cause = route.failure.as_ref().map_or("no answer yet".into(), ToString::to_string);
            match route.address.filter(|_| route.fabric == fabric)? {
                _ if fabric == FabricKind::Shm => Some(cause),
                address => Some(format!(
                    "from {} to {}: {cause}",
                    name_of(env, route.member),
                    address.ip()
                )),
            }
        };
        let mut reasons: Vec<_> = routes.filter_map(explain).collect();
        if reasons.is_empty() {
            reasons.push(match &self.steering.loss {
                _ if !self.settings.fabrics.has(fabric) => {
                    "this end lacks it, or may not use it".into()
                }
                _ if !self.steering.peer_fabrics.has(fabric) => {
                    "the peer lacks it, or may not use it".into()
                }
                _ if fabric == FabricKind::Shm && !is_local(self.addresses) => {
                    "the peer is on another host".into()
                }
                Some(loss) if fabric == FabricKind::Verbs => loss.to_string(),
                _ if self.steering.has_dialled() => "the peer has offered no address on it".into(),
                _ => "the peer, which chooses the path, could not use it".into(),
            });
        }
        reasons.into_iter().map(|reason| PassedOver { fabric, reason }).collect()
    }

    /// That of the carrier, at the end that dialled.
    pub(super) fn rank(&self) -> Rank {
        match (self.carrier, &self.active, &self.steering.routes) {
            (Carrier::Queue, Some(path), Some(routes)) => routes.list[path.route].rank,
            (Carrier::Stream, ..) => Rank::Tcp,
            _ => Rank::Nothing,
        }
    }
}

fn name_of<'a>(env: &'a Env<'_>, member: u8) -> &'a str {
    &env.io.allocator.fabric().member(member).info().name
}
