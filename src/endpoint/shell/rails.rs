//! The datagram queue pairs that packets are striped over, and the sending of one packet.

use super::{
    super::address::RailAddress,
    peers::{Destination, PeerState, Peers},
    reference::Way,
};
use crate::{
    Error, ErrorKind, Result,
    address::{Mtu, QKey},
    buffers::{Buffer, Gathered, SharedBuffer},
    fabric::{GRH_LEN, QueueSpec, Route, RouteTarget, Verb},
    poller::{Io, OwnerId, PendingRoute, Target},
    proto::endpoint::transport::{PeerIndex, wire::DATA_HEADER_LEN},
    qp::{Chain, Keeper, QueuePair, QueueSettings, Refusal, Staged},
};
use std::{
    collections::VecDeque,
    ptr::NonNull,
    sync::Arc,
    time::{Duration, Instant},
};

/// Room for a packet's headers, and for a payload that is small enough to be copied behind them.
pub const HEAD_SIZE: usize = 192;
/// The pool memory of one receive: a size class is up to a quarter larger than what was asked for.
pub const PACKET_SIZE: usize = (Mtu::MAX.bytes() + GRH_LEN) * 5 / 4;
/// So many packets in a row take one rail, and so share a doorbell.
const STRIPE: usize = 8;
/// A rail whose port has fallen looks at it this often.
const RESET_PAUSE: Duration = Duration::from_millis(100);
/// For this long after a port is up again, its fall is taken for the cause of any failure.
const AFTERMATH: Duration = Duration::from_secs(5);

pub struct Rail {
    pub qp: QueuePair,
    spec: QueueSpec,
    /// One for each place in the send queue, used in turn. They are taken from the pool once, so
    /// that a spent pool cannot hold up the acks that would free it.
    heads: Vec<Buffer>,
    next_head: usize,
    /// When its port last fell and was found up again, and when that is next looked at.
    fell_at: Instant,
    rose_at: Option<Instant>,
    reset_at: Option<Instant>,
    /// When it failed, if that was for no known fall of its port.
    doubted_at: Option<Instant>,
}

impl Rail {
    /// Brings back a queue pair that has failed with its port. It keeps its number, so to the transport
    /// that was only a loss of packets. Fails for any other cause, and once the port has been down for
    /// longer than `patience`.
    #[cold]
    pub(super) fn revive(&mut self, io: &mut Io, cause: Error, patience: Duration) -> Result<()> {
        io.check_device()?;
        if !io.device_info().capabilities.reset_in_place {
            return Err(cause);
        }
        let now = io.now();
        match self.reset_at {
            Some(at) if now < at || self.qp.stopped().is_none() => return Ok(()),
            Some(_)
                if self.qp.fallen_port(io, Instant::now()).is_none()
                    && self.qp.reset(io).is_ok() =>
            {
                (self.reset_at, self.doubted_at, self.rose_at) = (None, None, Some(now));
                return Ok(());
            }
            Some(_) if now - self.fell_at >= patience => return Err(cause),
            Some(_) => {}
            None if cause.kind() == ErrorKind::PortDown
                || self.qp.fallen_port(io, self.doubted_at.unwrap_or(now)).is_some() =>
            {
                self.fell_at = now
            }
            None if self.rose_at.is_some_and(|at| now - at < AFTERMATH)
                && now - self.fell_at < patience => {}
            // A send can fail before its port is known to be down, which is asked after this turn.
            None if self.doubted_at.is_none() => {
                self.qp.set_deadline(io, *self.doubted_at.insert(now) + RESET_PAUSE);
                return Ok(());
            }
            None if self.doubted_at.is_some_and(|at| now < at + RESET_PAUSE) => return Ok(()),
            None => return Err(cause),
        }
        self.qp.set_deadline(io, *self.reset_at.insert(now + RESET_PAUSE));
        Ok(())
    }

    fn route_to(&self, to: &RailAddress) -> RouteTarget {
        RouteTarget { from: self.spec.port, gid: to.gid, lid: to.lid, path: self.spec.path }
    }
}

struct Packet<'a> {
    head: &'a Buffer,
    tail: &'a [SharedBuffer],
    route: &'a Arc<Route>,
    to: &'a RailAddress,
    qkey: QKey,
}

// SAFETY: `keep` shares the tail and the route. The rail keeps the head, unchanged, until the
// request has ended or the queue pair has stopped.
unsafe impl Staged for Packet<'_> {
    #[inline(always)]
    fn stage(&self, chain: &mut Chain) -> Result<(), Refusal> {
        let route = NonNull::from(&**self.route);
        let verb = Verb::SendTo { route, number: self.to.number, qkey: self.qkey };
        chain.include(self.head);
        self.tail.iter().for_each(|part| chain.include(part));
        chain.gather(&(), verb, 0, 0)
    }

    #[inline]
    fn keep(self, keeper: &mut Keeper<'_>) {
        keeper.route(self.route);
        self.tail.iter().for_each(|part| keeper.share(part));
    }
}

/// A rail's token is its place. They must be [destroyed](Self::destroy) or aborted before the drop.
#[derive(Default)]
pub struct Rails {
    pub all: Vec<Rail>,
    pub addresses: Vec<RailAddress>,
    owner: OwnerId,
    /// The bytes and the buffers that each takes in a packet.
    least_mtu: usize,
    segments: usize,
    /// Peers can map the pool, and packets reach them in order.
    pub sends_references: bool,
    /// Bytes that the device does not know are copied into these, in turn. One is free if it is unique.
    bounce_buffers: VecDeque<SharedBuffer>,
    current: usize,
    stripe_left: usize,
    /// Packets wait for a doorbell.
    has_staged: bool,
    resolving: Vec<(PeerIndex, usize, PendingRoute)>,
    /// Says which packets to drop.
    #[cfg(test)]
    pub loses: Option<Box<dyn FnMut() -> bool + Send>>,
}

impl Rails {
    /// After a failure, those that were added must still be stopped.
    pub fn add(&mut self, io: &mut Io, settings: &QueueSettings, owner: OwnerId) -> Result<()> {
        let take = |size, count| {
            (0..count).map(|_| io.allocator.take_vital(size)).collect::<Result<Vec<_>>>()
        };
        let heads = take(HEAD_SIZE, settings.spec.send_depth)?;
        // Only on a card do messages usually come to need them.
        let count = if io.allocator.locks_memory() { settings.spec.send_depth / 8 } else { 0 };
        let bounce_buffers = take(Mtu::MAX.bytes(), count.max(1))?;
        self.bounce_buffers.extend(bounce_buffers.into_iter().map(Buffer::freeze));
        let qp = QueuePair::new(io, settings, Target { owner, token: self.all.len() as u32 })?;
        self.addresses.push(RailAddress::of(qp.address()));
        self.least_mtu = self.addresses.iter().map(|it| it.mtu).fold(Mtu::MAX, Ord::min).bytes();
        (self.owner, self.segments) = (owner, settings.spec.send_segments);
        // A reference counts only in its turn, and striping reorders packets.
        self.sends_references =
            self.all.is_empty() && io.allocator.fabric().member(0).shares_arenas();
        self.all.push(Rail {
            qp,
            spec: settings.spec.clone(),
            heads,
            next_head: 0,
            fell_at: io.now(),
            rose_at: None,
            reset_at: None,
            doubted_at: None,
        });
        Ok(())
    }

    /// The bytes and the buffers that a packet for this peer has room for, beside its header.
    #[inline]
    pub fn room(&self, peer: &PeerState) -> (usize, usize) {
        (peer.mtu().bytes().min(self.least_mtu) - DATA_HEADER_LEN, self.segments - 1)
    }

    /// How the driver finds a peer's memory.
    pub fn way_to(&self, peer: &mut PeerState) -> Option<Way> {
        Some((self.all.first()?.qp.live_id().ok()?, peer.destination(0).address.gid))
    }

    /// Whether all packets have left. One that went unsignalled was acknowledged, or given up.
    pub fn is_drained(&self) -> bool {
        let mut queues = self.all.iter().map(|rail| &rail.qp.sends);
        queues.all(|sends| sends.outstanding() == 0 || sends.ends_unsignalled())
    }

    /// Whether a packet in ordinary memory would find a bounce buffer.
    #[inline]
    pub fn can_bounce(&self) -> bool {
        self.bounce_buffers.front().is_none_or(|buffer| buffer.0.is_unique())
    }

    /// Picks the rail for the next packet, if any has room.
    #[inline]
    pub fn has_room(&mut self) -> bool {
        for _ in 0..=self.all.len() {
            let Some(rail) = self.all.get(self.current) else { break };
            if self.stripe_left > 0 && rail.qp.is_ready() && rail.qp.sends.room() > 0 {
                return true;
            }
            self.current = if self.current + 1 == self.all.len() { 0 } else { self.current + 1 };
            self.stripe_left = STRIPE;
        }
        false
    }

    /// An empty head for the next packet, on the rail that [`Self::has_room`] picked.
    #[inline(always)]
    pub fn next_head(&mut self) -> &mut Buffer {
        let rail = &mut self.all[self.current];
        let head = &mut rail.heads[rail.next_head];
        head.clear();
        head
    }

    /// Sends that head and `tail`: at once if the packet is `LONE`, or else with the next doorbell.
    /// Without a route it is dropped.
    #[inline(always)]
    pub fn transmit<const LONE: bool>(
        &mut self,
        io: &mut Io,
        (index, peer): (PeerIndex, &mut PeerState),
        tail: &[SharedBuffer],
    ) {
        #[cfg(test)]
        if self.loses.as_mut().is_some_and(|loses| loses()) {
            return;
        }
        if peer.destination(self.current).route.is_none() {
            self.resolve(io, index, peer);
        }
        let Destination { address, route: Some(route) } = peer.destination(self.current) else {
            return;
        };
        let rail = &mut self.all[self.current];
        let head = &mut rail.heads[rail.next_head];
        let tail = if LONE {
            tail
        } else if head.len() + tail.iter().map(|part| part.len()).sum::<usize>() <= HEAD_SIZE {
            tail.iter().for_each(|part| head.extend_from_slice(part));
            &[]
        } else if tail.iter().all(|part| part.is_of(io.allocator.domain())) {
            tail
        } else {
            let Some(copy) = bounce(&mut self.bounce_buffers, tail) else { return };
            std::slice::from_ref(copy)
        };
        let packet = Packet { head, tail, route, to: address, qkey: rail.spec.qkey };
        // A refusal is a loss like any other. A rail that has failed is revived, or stops the endpoint.
        let sent = if LONE { rail.qp.send_now(io, packet) } else { rail.qp.stage(io, packet) };
        if sent.is_ok() {
            rail.next_head =
                if rail.next_head + 1 == rail.heads.len() { 0 } else { rail.next_head + 1 };
        }
        self.stripe_left -= 1;
        self.has_staged |= !LONE;
    }

    #[inline]
    pub fn ring_doorbell(&mut self, io: &mut Io) {
        if std::mem::take(&mut self.has_staged) {
            self.all.iter_mut().for_each(|rail| rail.qp.ring_doorbell(io));
        }
    }

    #[cold]
    fn resolve(&mut self, io: &mut Io, index: PeerIndex, peer: &mut PeerState) {
        for (place, rail) in self.all.iter().enumerate() {
            let destination = peer.destination(place);
            let wanted = rail.route_to(&destination.address);
            destination.route = destination.route.take().or_else(|| io.routes.get(&wanted));
            let begun = || self.resolving.iter().any(|job| (job.0, job.1) == (index, place));
            if destination.route.is_none() && !begun() {
                let pending = io.start_route(wanted);
                match io.take_route(&pending) {
                    Some(route) => destination.route = route.inspect_err(note_no_route).ok(),
                    None => {
                        self.resolving.push((index, place, pending));
                        io.run_on_wakeup(self.owner);
                    }
                }
            }
        }
    }

    #[inline]
    pub fn is_resolving(&self) -> bool {
        !self.resolving.is_empty()
    }

    /// Takes the routes that are ready, and has their peers greeted.
    pub fn finish_resolving(&mut self, io: &mut Io, peers: &mut Peers) {
        self.resolving.retain(|(index, place, pending)| {
            let Some(route) = io.take_route(pending) else {
                io.run_on_wakeup(self.owner);
                return true;
            };
            let destination = peers[*index].destination(*place);
            let wanted = self.all[*place].route_to(&destination.address);
            // The peer may have moved meanwhile.
            destination.route =
                route.inspect_err(note_no_route).ok().filter(|it| it.target == wanted);
            if destination.route.is_some() {
                peers.ack_now(*index);
            }
            false
        });
    }

    pub fn fail(&mut self, io: &mut Io, cause: &Error) {
        self.all.iter_mut().for_each(|rail| rail.qp.fail(io, cause.clone()));
        self.resolving.clear();
    }

    /// Destroys them if all have stopped, and says whether they are gone.
    pub fn destroy(&mut self, io: &mut Io) -> bool {
        if self.all.iter().all(|rail| rail.qp.stopped().is_some()) {
            self.all.drain(..).for_each(|mut rail| rail.qp.destroy(io));
            self.bounce_buffers.clear();
        }
        self.all.is_empty()
    }
}

/// Copies `parts` into the first of `buffers`, if that is free, and makes it the last.
#[cold]
fn bounce<'a>(
    buffers: &'a mut VecDeque<SharedBuffer>,
    parts: &[SharedBuffer],
) -> Option<&'a SharedBuffer> {
    buffers.front().filter(|buffer| buffer.0.is_unique())?;
    let mut buffer = buffers.pop_front()?.try_into_mut().ok()?;
    buffer.clear();
    parts.iter().for_each(|part| buffer.extend_from_slice(part));
    buffers.push_back(buffer.freeze());
    buffers.back()
}

fn note_no_route(error: &Error) {
    crate::log::warn!(%error, "no route to a peer; the next probe tries again");
}
