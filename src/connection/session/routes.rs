//! The ways to the peer over queue pairs that the dialling end knows, and when to try each.

use crate::{Error, ErrorKind, address::Mtu, fabric::CmId, info::FabricKind};
use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

/// How long the best route is tried alone, if it is on shm and if it is on a card.
const HEAD_STARTS: [Duration; 2] = [Duration::from_millis(300), Duration::from_millis(100)];
/// A path that has lasted this long makes its failure a new trouble, which is retried soon.
const PROVEN: Duration = Duration::from_secs(5);
pub(super) const MOST_ROUTES: usize = 16;

/// A connection moves only to a path of a lower rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    Shm,
    /// The card's path that it was first on, and until then any.
    Home,
    OtherCard,
    Tcp,
    Nothing,
}

#[derive(Clone, Copy)]
pub(super) enum Attempt {
    NotBefore(Instant),
    Resolving(CmId),
    /// It has queue pairs.
    Made,
}

pub(super) struct Route {
    pub member: u8,
    pub fabric: FabricKind,
    /// The peer's connection manager. Without it, the home path is joined by address.
    pub address: Option<SocketAddr>,
    pub mtu: Mtu,
    pub rank: Rank,
    pub attempt: Attempt,
    pub failure: Option<Error>,
}

pub(super) struct Routes {
    pub list: Vec<Route>,
    has_home: bool,
    troubled_since: Instant,
}

impl Route {
    pub fn new(
        member: u8,
        fabric: FabricKind,
        address: Option<SocketAddr>,
        mtu: Mtu,
        now: Instant,
    ) -> Self {
        let rank = if fabric == FabricKind::Shm { Rank::Shm } else { Rank::Home };
        Self { member, fabric, address, mtu, rank, attempt: Attempt::NotBefore(now), failure: None }
    }
}

/// A neighbour may miss the first questions for its address.
fn may_pass(cause: &Error) -> bool {
    cause.kind() == ErrorKind::TimedOut
}

impl Routes {
    /// `list` has the best first.
    pub fn new(list: Vec<Route>, now: Instant) -> Self {
        let mut routes = Self { list, has_home: false, troubled_since: now };
        routes.stagger(now);
        routes
    }

    /// Lets the best of those that are untried start now, and the others a little later.
    fn stagger(&mut self, now: Instant) {
        let is_untried = |route: &&mut Route| {
            route.failure.is_none() && matches!(route.attempt, Attempt::NotBefore(_))
        };
        let mut start = now;
        for (place, route) in self.list.iter_mut().filter(is_untried).enumerate() {
            route.attempt = Attempt::NotBefore(start);
            if place < 2 {
                start += HEAD_STARTS[usize::from(route.fabric == FabricKind::Verbs)];
            }
        }
    }

    pub fn have_all_failed(&self) -> bool {
        self.list.iter().all(|route| route.failure.as_ref().is_some_and(|cause| !may_pass(cause)))
    }

    /// An attempt or a path has ended. Retries grow rarer, unless the connection `is_stranded`.
    pub fn on_failure(&mut self, index: usize, cause: Error, is_stranded: bool, now: Instant) {
        let (age, second) = (now - self.troubled_since, Duration::from_secs(1));
        let pause = match (self.has_home, is_stranded) {
            (true, true) => (age / 4).clamp(second / 10, second / 2),
            (true, false) => (age / 4).clamp(second / 10, second * 30),
            (false, true) if may_pass(&cause) => second / 10,
            (false, _) => age.clamp(second * 5, second * 300),
        };
        let route = &mut self.list[index];
        (route.attempt, route.failure) = (Attempt::NotBefore(now + pause), Some(cause));
        if !self.has_home {
            self.stagger(now);
        }
    }

    /// The path that carried the connection for `lasted` has failed, so all others are due.
    pub fn on_loss(&mut self, lasted: Duration, now: Instant) {
        if lasted >= PROVEN {
            self.troubled_since = now;
        }
        for route in self.list.iter_mut().filter(|route| route.rank != Rank::Home) {
            if let Attempt::NotBefore(at) = &mut route.attempt {
                *at = now;
            }
        }
    }

    /// A card's route carries the connection. The first becomes its home.
    pub fn on_carrying(&mut self, index: usize, can_rejoin: bool, now: Instant) {
        self.list[index].failure = None;
        if std::mem::replace(&mut self.has_home, true) {
            return;
        }
        for (other, route) in self.list.iter_mut().enumerate() {
            if other != index && route.rank == Rank::Home {
                route.rank = Rank::OtherCard;
            }
        }
        let Route { member, fabric, mtu, .. } = self.list[index];
        self.list.extend(can_rejoin.then(|| Route::new(member, fabric, None, mtu, now)));
    }
}
