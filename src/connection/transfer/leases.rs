//! The leases that this end has given, and the memory windows that open them on rails.

use super::{
    rail::{LONGEST_SLICE, Rail},
    rails::Rails,
};
use crate::{
    Error, ErrorKind,
    fabric::{Access, Binding, MemoryWindow},
    memory::{Claim, Memory},
    poller::{Io, WaitList},
    proto::transfer::{Channel, Keys, LeaseId, RailId, Record},
};
use foldhash::HashMap;
use std::{
    collections::VecDeque,
    ops::Range,
    time::{Duration, Instant},
};

/// How long a peer may take to let go of memory, before that is taken back by force.
pub(super) const PATIENCE: Duration = Duration::from_millis(100);
/// Windows overlap, so that no request has to be cut between two.
const WINDOW_LEN: u64 = Keys::STRIDE + LONGEST_SLICE as u64;
const _: () = assert!(WINDOW_LEN <= MemoryWindow::MAX_LEN);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Open,
    /// The peer may have requests under way, which a closed window would fail its rail over.
    Revoked,
    Invalidating,
}

struct Lease {
    claim: Claim,
    range: Range<u64>,
    access: Access,
    stage: Stage,
    /// The peer has asked for keys, and remembers it until it hears of its end.
    is_known: bool,
    bound: Vec<(RailId, Vec<Binding>)>,
    waiters: WaitList,
}

/// The bytes of an open lease.
#[derive(Clone, Copy)]
pub(super) struct Lent<'a> {
    pub memory: &'a Memory,
    pub start: u64,
    pub len: u64,
}

#[derive(Default)]
pub(super) struct Leases {
    all: HashMap<LeaseId, Lease>,
    made: u64,
    /// Those that are revoked, each with the end of its patience.
    revoked: VecDeque<(Instant, LeaseId)>,
}

impl Leases {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// `claim` is on `range`, and for writing if `access` allows that.
    pub fn lend(&mut self, claim: Claim, range: Range<u64>, access: Access) -> LeaseId {
        self.made += 1;
        let (is_known, bound, waiters) = Default::default();
        let lease = Lease { claim, range, access, stage: Stage::Open, is_known, bound, waiters };
        self.all.insert(LeaseId(self.made), lease);
        LeaseId(self.made)
    }

    /// Its bytes, if it is open for that and the host can reach them.
    pub fn open(&self, id: LeaseId, access: Access) -> Option<Lent<'_>> {
        let lease =
            self.all.get(&id).filter(|it| it.stage == Stage::Open && it.access.contains(access))?;
        let (memory, Range { start, end }) = (&*lease.claim.memory, lease.range.clone());
        (!memory.is_on_device).then_some(Lent { memory, start, len: end - start })
    }

    /// Opens a lease on a rail, or says that it cannot be.
    pub fn on_ask(
        &mut self,
        io: &mut Io,
        (id, rail_id): (LeaseId, RailId),
        rails: &mut Rails,
        channel: &mut Channel,
    ) {
        let Some(lease) = self.all.get_mut(&id).filter(|lease| lease.stage == Stage::Open) else {
            channel.push(Record::Revoke(id));
            return;
        };
        lease.is_known = true;
        let is_new = lease.bound.iter().all(|(rail, _)| *rail != rail_id);
        let rail = rails.find(rail_id).filter(|rail| is_new && rail.is_up());
        let Some((bindings, rail)) = rail.and_then(|rail| Some((lease.bindings(io, rail)?, rail)))
        else {
            channel.push(Record::Keys(id, rail_id, Keys::NONE));
            return;
        };
        // SAFETY: the lease keeps its claim and these bindings until they are invalid or their rail is gone.
        unsafe { rail.bind(io, id, &bindings) };
        lease.bound.push((rail_id, bindings));
    }

    pub fn on_bound(&self, id: LeaseId, rail: RailId, channel: &mut Channel) {
        let Some(lease) = self.all.get(&id).filter(|lease| lease.stage == Stage::Open) else {
            return;
        };
        let bindings =
            lease.bound.iter().filter(|bound| bound.0 == rail).flat_map(|bound| &bound.1);
        let keys = Keys {
            address: lease.claim.memory.address + lease.range.start,
            len: lease.range.end - lease.range.start,
            access: lease.access,
            keys: bindings.map(|binding| binding.window.next_key()).collect(),
        };
        channel.push(Record::Keys(id, rail, keys));
    }

    /// Refuses every slice in frames from now on, and starts closing its windows.
    pub fn revoke(&mut self, io: &mut Io, id: LeaseId, channel: &mut Channel) {
        let Some(lease) = self.all.get_mut(&id).filter(|lease| lease.stage == Stage::Open) else {
            return;
        };
        lease.stage = Stage::Revoked;
        if lease.is_known {
            channel.push(Record::Revoke(id));
        }
        if !lease.bound.is_empty() {
            lease.claim.begin_ending();
            self.revoked.push_back((Instant::now() + PATIENCE, id));
        }
        self.review(io, id);
    }

    /// The peer has let go of one that is revoked, or with `is_unasked` of one that is open.
    pub fn on_released(&mut self, io: &mut Io, id: LeaseId, is_unasked: bool, rails: &mut Rails) {
        let expected = if is_unasked { Stage::Open } else { Stage::Revoked };
        let Some(lease) = self.all.get_mut(&id).filter(|lease| lease.stage == expected) else {
            return;
        };
        lease.stage = Stage::Invalidating;
        for (rail, bindings) in &lease.bound {
            rails.find(*rail).into_iter().for_each(|rail| rail.invalidate(io, id, bindings));
        }
        self.review(io, id);
    }

    pub fn on_invalidated(&mut self, io: &mut Io, id: LeaseId, rail: &mut Rail) {
        let Some(lease) = self.all.get_mut(&id) else { return };
        if let Some(at) = lease.bound.iter().position(|bound| bound.0 == rail.id) {
            let windows = lease.bound.swap_remove(at).1.into_iter().map(|binding| binding.window);
            rail.give_back(windows.map(|window| MemoryWindow { key: window.next_key(), ..window }));
        }
        self.review(io, id);
    }

    /// Its windows have gone with it.
    pub fn on_rail_gone(&mut self, io: &mut Io, rail: RailId) {
        self.all.values_mut().for_each(|lease| lease.bound.retain(|bound| bound.0 != rail));
        let ids: Vec<_> = self.all.keys().copied().collect();
        ids.into_iter().for_each(|id| self.review(io, id));
    }

    /// Stops the rails of those that the peer keeps for too long, and says when to look again.
    pub fn enforce(&mut self, io: &mut Io, rails: &mut Rails) -> Option<Instant> {
        while let Some(&(deadline, id)) = self.revoked.front() {
            let lease = self.all.get(&id).filter(|lease| lease.stage == Stage::Revoked);
            if lease.is_some() && io.now() < deadline {
                return Some(deadline);
            }
            for (rail, _) in lease.iter().flat_map(|lease| &lease.bound) {
                let cause = Error::new(ErrorKind::TimedOut, "the peer has not let go of a lease");
                rails.find(*rail).into_iter().for_each(|rail| rail.queue.fail(io, cause.clone()));
            }
            self.revoked.pop_front();
        }
        None
    }

    fn review(&mut self, io: &mut Io, id: LeaseId) {
        if self.all.get(&id).is_some_and(|it| it.stage != Stage::Open && it.bound.is_empty()) {
            self.all.remove(&id).into_iter().for_each(|mut it| io.waiters.notify(&mut it.waiters));
        }
    }

    /// Whether nothing can reach it any more. If not, the future that is being polled waits for that.
    pub fn has_ended(&mut self, io: &mut Io, id: LeaseId) -> bool {
        self.all.get_mut(&id).map(|lease| io.waiters.register(&mut lease.waiters)).is_none()
    }
}

impl Lease {
    /// What would open it on `rail`, if that card can.
    fn bindings(&self, io: &mut Io, rail: &mut Rail) -> Option<Vec<Binding>> {
        let (memory, access) = (&self.claim.memory, self.access);
        let region = memory.on(rail.member())?.handle?;
        let mut bindings = Vec::new();
        for start in self.range.clone().step_by(Keys::STRIDE as usize) {
            let Ok(window) = rail.take_window(io) else {
                rail.give_back(bindings.into_iter().map(|unused: Binding| unused.window));
                return None;
            };
            let (address, len) = (memory.address + start, WINDOW_LEN.min(self.range.end - start));
            bindings.push(Binding { window, region, address, len, access });
        }
        Some(bindings).filter(|bindings| !bindings.is_empty())
    }
}
