//! Packets that have arrived: the transport judges each, and it is delivered, held or fetched.

use super::{
    inbox::Body,
    rails::PACKET_SIZE,
    reference::{Fetched, fetch},
    state::{Phase, Shell},
};
use crate::{
    buffers::Buffer,
    fabric::GRH_LEN,
    poller::Io,
    proto::endpoint::transport::{
        Ending, PeerIndex, Verdict,
        wire::{DATA_HEADER_LEN, REFERENCE_HEADER_LEN},
    },
};

impl Shell {
    /// Takes the packets that a rail has received.
    #[inline(always)]
    pub fn read_packets(&mut self, io: &mut Io, rail: usize) {
        // The user is told a ping's time, which must be exact.
        match self.peers.common.pings {
            0 => self.follow_clock(io),
            _ => self.read_clock(),
        }
        let mut slot = None;
        while self.rails.all[rail].qp.take_arrival(io, &mut slot)
            && let Some(arrival) = slot.take()
        {
            let (qp, mut packet) = (&mut self.rails.all[rail].qp, arrival.buffer);
            if qp.is_starved() {
                // The pool may never replace this buffer. Without a copy the packet counts as lost.
                let copy = io.allocator.copy_out(&packet);
                qp.repost(io, packet);
                let Ok(copy) = copy else { continue };
                packet = copy;
            }
            if self.closing.phase != Phase::Stopped {
                self.read_packet(io, packet);
            }
        }
    }

    /// `packet` still begins with its GRH.
    #[inline(always)]
    fn read_packet(&mut self, io: &mut Io, packet: Buffer) {
        let verdict = self.peers.receive(packet.get(GRH_LEN..).unwrap_or_default());
        self.take_changes(io);
        self.note_pool_use(io, PACKET_SIZE);
        match verdict {
            Verdict::Drop => {}
            Verdict::Deliver(index) => {
                if self.deliver(io, index, packet, GRH_LEN + DATA_HEADER_LEN).is_none() {
                    self.end_faulty(io, index);
                }
                if self.peers.common.credits.held > 0 {
                    self.deliver_held(io, index);
                }
            }
            Verdict::Hold(index, sequence) => self.hold(io, index, sequence, packet),
            Verdict::Fetch { index, count, flags } => {
                let reference = &packet[GRH_LEN + REFERENCE_HEADER_LEN..];
                self.fetch_referenced(io, (index, count, flags), reference);
            }
        }
    }

    /// Copies the messages that stand for so many `packets`, or else has those sent.
    #[inline(never)]
    fn fetch_referenced(
        &mut self,
        io: &mut Io,
        (index, packets, flags): (PeerIndex, u8, u8),
        reference: &[u8],
    ) {
        let peer = &mut self.peers[index];
        let (room, way) = ((packets.into(), peer.mtu().bytes()), self.rails.way_to(peer));
        let Some(fetched) = way.and_then(|way| fetch(io, way, reference, room)) else {
            return self.peers.ack_now(index);
        };
        self.peers.accept(index, packets, flags);
        self.note_pool_use(io, usize::from(packets) * PACKET_SIZE);
        let delivered = match fetched {
            Fetched::Packs(packs) => {
                packs.into_iter().flatten().try_for_each(|it| self.deliver(io, index, it, 0))
            }
            Fetched::Run { tag, len, count, bytes } => {
                let (source, peer) = (self.peers.handle(index), &mut self.peers[index]);
                let is_admitted = !peer.is_assembling
                    && peer.overflow.as_mut().is_none_or(|it| it.admits_packets(packets.into()));
                is_admitted.then(|| self.arrive(io, source, tag, len, count, Body::Bytes(bytes)))
            }
        };
        if delivered.is_none() {
            self.end_faulty(io, index);
        }
        // Copies take long, and during the next ones the sender can fill its window again.
        if self.peers.needs_flush() {
            self.send_due(io);
        }
    }

    #[cold]
    fn hold(&mut self, io: &mut Io, index: PeerIndex, sequence: u32, mut packet: Buffer) {
        packet.skip(GRH_LEN + DATA_HEADER_LEN);
        let common = &self.peers.common;
        if self.is_short || common.credits.held >= common.settings.ring_depth / 2 {
            packet.limit(packet.len());
            io.allocator.move_out(&mut packet);
        }
        self.peers.hold(index, sequence, packet);
    }

    #[inline(never)]
    fn deliver_held(&mut self, io: &mut Io, index: PeerIndex) {
        while let Some(packet) = self.peers.next_held(index) {
            if self.deliver(io, index, packet, 0).is_none() {
                self.end_faulty(io, index);
            }
        }
    }

    #[cold]
    fn end_faulty(&mut self, io: &mut Io, index: PeerIndex) {
        self.peers.end(index, Ending::Faulty);
        self.take_changes(io);
    }
}
