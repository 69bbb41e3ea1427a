//! What this end knows of the peer's leases, and which way a transfer to one takes.

use super::{
    rail::{Direction, Rail},
    rails::{Demand, Rails},
};
use crate::{
    Error, ErrorKind, Result,
    fabric::Access,
    memory::Memory,
    proto::transfer::{Channel, Keys, LeaseId, RailId, Record},
};
use smallvec::SmallVec;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    Rails,
    Frames,
    /// It waits for keys, for a rail, or for a cancelled write to be fenced.
    Parked,
}

/// One of the peer's leases, while a job uses it or the peer will tell of its end.
#[derive(Default)]
pub(super) struct Borrowed {
    pub jobs: usize,
    /// Slices on rails that have not stopped.
    pub on_rails: usize,
    /// Writes that were stopped, and whose slices may still land.
    pub unfenced: usize,
    /// `None` while they are asked for.
    keys: SmallVec<[(RailId, Option<Keys>); 2]>,
    pub is_revoked: bool,
    pub owes_release: bool,
}

/// What decides a job's route.
pub(super) struct Needs<'a> {
    pub lease: LeaseId,
    pub direction: Direction,
    pub memory: &'a Memory,
    pub remote_end: u64,
    pub demand: Demand,
}

impl Direction {
    pub(in crate::connection) fn access(self) -> Access {
        match self {
            Self::Read => Access::READ,
            Self::Write => Access::WRITE,
        }
    }
}

pub(super) fn refused() -> Error {
    let message =
        "the peer refused the transfer: it has reclaimed the lease, or the ticket was altered";
    Error::new(ErrorKind::RemoteAccess, message)
}

impl Borrowed {
    /// Its keys on a rail that can carry a slice of `memory`.
    #[inline]
    pub fn keys_on(&self, rail: &Rail, memory: &Memory) -> Option<&Keys> {
        let keys = self.keys.iter().find(|known| known.0 == rail.id)?.1.as_ref()?;
        (rail.is_up() && !keys.keys.is_empty() && memory.on(rail.member()).is_some())
            .then_some(keys)
    }

    pub fn on_keys(&mut self, rail: RailId, keys: Keys) {
        if let Some((_, asked @ None)) = self.keys.iter_mut().find(|known| known.0 == rail) {
            *asked = Some(keys);
        }
    }

    pub fn on_revoke(&mut self) {
        self.keys.clear();
        (self.is_revoked, self.owes_release) = (true, true);
    }

    pub fn on_rail_gone(&mut self, rail: RailId) {
        self.keys.retain(|known| known.0 != rail);
    }

    pub fn is_needed(&self) -> bool {
        self.jobs > 0 || !self.keys.is_empty()
    }

    /// Asks for the keys that a job could use. `None` means that it needs a card, and has none.
    pub fn route(
        &mut self,
        job: &Needs<'_>,
        rails: &mut Rails,
        channel: &mut Channel,
    ) -> Result<Option<Route>> {
        if self.is_revoked {
            return Err(refused());
        }
        let (mut has_keys, mut is_asking) = (false, false);
        for rail in
            rails.list.iter().filter(|it| it.is_up() && job.memory.on(it.member()).is_some())
        {
            match self.keys.iter().find(|known| known.0 == rail.id) {
                Some((_, Some(keys))) => has_keys |= !keys.keys.is_empty(),
                Some((_, None)) => is_asking = true,
                None if job.demand == Demand::None => {}
                None => {
                    self.keys.push((rail.id, None));
                    channel.push(Record::AskKeys(job.lease, rail.id));
                    is_asking = true;
                }
            }
        }
        rails.ask_for(job.demand.min(Demand::Wanted));
        Ok(match job.demand {
            _ if has_keys => Some(Route::Rails),
            _ if is_asking => Some(Route::Parked),
            Demand::Needed => None,
            _ => Some(Route::Frames),
        })
    }
}

impl Needs<'_> {
    /// A ticket can be altered, and the card would stop the rail over a request that its window forbids.
    #[inline]
    pub fn fits(&self, keys: &Keys) -> bool {
        self.remote_end <= keys.len && keys.access.contains(self.direction.access())
    }
}
