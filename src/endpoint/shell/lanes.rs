//! The datagram queue pairs, and the sending of one packet.

use super::{
    super::{
        address::LaneAddress,
        protocol::{PeerIndex, Tail},
    },
    contacts::{Contact, Contacts},
    outbox::Payload,
    parts::Parts,
};
use crate::{
    Error, ErrorKind, Result,
    address::{Mtu, QueuePairAddress},
    fabric::{Path, PortChoice, RouteTarget},
    memory::{Buffer, SharedBuffer},
    poller::{Engine, Owner, PendingRoute, QueueKey, QueueSettings},
    queue::{AddressHandle, Datagram},
};
use std::collections::VecDeque;

/// Room for the longest header with the longest record or address.
const HEAD_SIZE: usize = 192;
/// So many packets in a row take one lane, and so share a doorbell.
const STRIPE: usize = 8;

struct Lane {
    queue: QueueKey,
    local: QueuePairAddress,
    from: (PortChoice, Path),
    /// One for each place in the send queue, oldest first. They are taken from the pool once, so
    /// that a spent pool cannot hold up the acks that would free it.
    heads: VecDeque<SharedBuffer>,
    next_head: Option<Buffer>,
    posted: u64,
}

impl Lane {
    #[inline]
    fn has_room(&mut self) -> bool {
        if self.next_head.is_none()
            && let Some(oldest) = self.heads.pop_front()
        {
            match oldest.try_into_mut() {
                Ok(head) => self.next_head = Some(head),
                Err(in_use) => self.heads.push_front(in_use),
            }
        }
        self.next_head.is_some()
    }

    fn route_to(&self, to: &LaneAddress) -> RouteTarget {
        RouteTarget { from: self.from.0, gid: to.gid, lid: to.lid, path: self.from.1 }
    }
}

#[derive(Default)]
pub struct Lanes {
    lanes: Vec<Lane>,
    /// This end's address, as hellos carry it.
    address: Vec<u8>,
    current: usize,
    stripe_left: usize,
    /// Packets since the last doorbell.
    pub unrung: usize,
    resolving: Vec<(PeerIndex, usize, PendingRoute)>,
    /// Says which packets to drop.
    #[cfg(test)]
    pub loses: Option<Box<dyn FnMut() -> bool + Send>>,
}

impl Lanes {
    pub fn open(settings: Vec<QueueSettings>, owner: Owner, engine: &mut Engine) -> Result<Self> {
        let mut lanes = Self::default();
        for settings in settings {
            lanes.add(settings, owner, engine).inspect_err(|_| lanes.close(engine))?;
        }
        lanes.address = LaneAddress::to_wire(&lanes.addresses());
        Ok(lanes)
    }

    fn add(&mut self, settings: QueueSettings, owner: Owner, engine: &mut Engine) -> Result<()> {
        let (from, depth) = ((settings.spec.port, settings.spec.path), settings.spec.send_depth);
        let Some(reserved) = engine.allocator().reserve(HEAD_SIZE, depth)? else {
            let message = "the pool has no room for an endpoint's headers now: raise its limit";
            return Err(Error::new(ErrorKind::PoolExhausted, message));
        };
        let heads = reserved.buffers().map(|head| head.freeze()).collect();
        let queue = engine.create_queue(settings)?;
        engine.set_owner(queue, owner);
        let local = engine.address(queue);
        self.lanes.push(Lane { queue, local, from, heads, next_head: None, posted: 0 });
        Ok(())
    }

    pub fn addresses(&self) -> Vec<LaneAddress> {
        self.lanes.iter().map(|lane| LaneAddress::of(lane.local)).collect()
    }

    /// How many there are, and their smallest MTU.
    pub fn shape(&self) -> (usize, Mtu) {
        (self.lanes.len(), self.lanes.iter().map(|lane| lane.local.mtu).fold(Mtu::MAX, Ord::min))
    }

    #[inline]
    pub fn queue(&self, lane: usize) -> Option<QueueKey> {
        self.lanes.get(lane).map(|lane| lane.queue)
    }

    #[inline]
    pub fn failure(&self, engine: &Engine) -> Option<Error> {
        self.lanes.iter().find_map(|lane| engine.failure(lane.queue).cloned())
    }

    /// Whether all packets have left.
    pub fn is_drained(&self, engine: &Engine) -> bool {
        self.lanes.iter().all(|lane| engine.sends_retired(lane.queue) >= lane.posted)
    }

    /// Picks the lane for the next packet, if any has room.
    #[inline]
    pub fn has_room(&mut self) -> bool {
        for _ in 0..=self.lanes.len() {
            if self.stripe_left > 0 && self.lanes[self.current].has_room() {
                return true;
            }
            self.current = if self.current + 1 == self.lanes.len() { 0 } else { self.current + 1 };
            self.stripe_left = STRIPE;
        }
        false
    }

    /// Stages a packet on the lane that [`Self::has_room`] picked. Without a route it is dropped.
    #[inline]
    pub fn transmit(
        &mut self,
        (index, contact): (PeerIndex, &mut Contact),
        head: &[u8],
        tail: Tail<'_, Payload>,
        engine: &mut Engine,
    ) {
        #[cfg(test)]
        if self.loses.as_mut().is_some_and(|loses| loses()) {
            return;
        }
        if contact.target(self.current).route.is_none() {
            self.resolve(index, contact, engine);
        }
        let (lane, target) = (&mut self.lanes[self.current], contact.target(self.current));
        let Some(route) = target.route.clone() else { return };
        let Some(mut first) = lane.next_head.take() else { return };
        first.clear();
        first.extend_from_slice(head);
        let mut parts: &[SharedBuffer] = &[];
        match tail {
            Tail::Nothing => {}
            Tail::Address => first.extend_from_slice(&self.address),
            Tail::Payload(payload) => {
                payload.record.iter().for_each(|record| record.write(&mut first));
                parts = &payload.parts;
            }
        }
        let (first, mut buffers) = (first.freeze(), Parts::new());
        buffers.push(first.clone());
        lane.heads.push_back(first);
        parts.iter().for_each(|part| buffers.push(part.clone()));
        let peer = lane.local.with_number(target.address.number);
        let to = AddressHandle::new(route, &peer, engine.allocator().domain());
        // A lane that has failed stops the endpoint in the agent's next run.
        if engine.send_detached(lane.queue, Datagram::with_handle(buffers, to)).is_ok() {
            lane.posted += 1;
        }
        self.stripe_left -= 1;
        self.unrung += 1;
    }

    #[inline]
    pub fn ring_doorbells(&mut self, engine: &mut Engine) {
        if std::mem::take(&mut self.unrung) > 0 {
            self.lanes.iter().for_each(|lane| engine.ring_doorbell(lane.queue));
        }
    }

    #[cold]
    fn resolve(&mut self, index: PeerIndex, contact: &mut Contact, engine: &mut Engine) {
        for (place, lane) in self.lanes.iter().enumerate() {
            let target = contact.target(place);
            let wanted = lane.route_to(&target.address);
            target.route = target.route.take().or_else(|| engine.cached_route(&wanted));
            let begun = || self.resolving.iter().any(|job| (job.0, job.1) == (index, place));
            if target.route.is_none() && !begun() {
                let pending = engine.start_route(wanted);
                match engine.take_route(&pending) {
                    Some(route) => target.route = route.inspect_err(note_no_route).ok(),
                    None => self.resolving.push((index, place, pending)),
                }
            }
        }
    }

    #[inline]
    pub fn is_resolving(&self) -> bool {
        !self.resolving.is_empty()
    }

    /// Takes the routes that are ready, and has their peers greeted.
    pub fn finish_resolving(&mut self, contacts: &mut Contacts, engine: &mut Engine) {
        self.resolving.retain(|(index, place, pending)| {
            let Some(route) = engine.take_route(pending) else { return true };
            let target = contacts[*index].target(*place);
            let wanted = self.lanes[*place].route_to(&target.address);
            // The peer may have moved meanwhile.
            target.route = route.inspect_err(note_no_route).ok().filter(|r| r.target == wanted);
            if target.route.is_some() {
                contacts.resumed.push(*index);
            }
            false
        });
    }

    /// Stops the queue pairs, and frees what they hold.
    pub fn stop(&mut self, cause: &Error, engine: &mut Engine) {
        for lane in &mut self.lanes {
            engine.fail(lane.queue, cause.clone());
            (lane.heads, lane.next_head) = Default::default();
        }
        self.resolving.clear();
    }

    pub fn close(&mut self, engine: &mut Engine) {
        self.lanes.drain(..).for_each(|lane| engine.close_queue(lane.queue));
    }
}

fn note_no_route(error: &Error) {
    crate::log::warn!(%error, "no route to a peer; the next probe tries again");
}
