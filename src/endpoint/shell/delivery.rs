//! The records of a packet that has come in its turn.

use super::{
    inbox::{Body, Run},
    peers::{PeerState, error_of},
    state::{Assembly, State},
};
use crate::{
    buffers::Buffer,
    poller::{Io, WaitQueue},
    proto::endpoint::{
        MAX_EAGER_LEN, MAX_MESSAGE_LEN, MAX_PAUSED_TAGS, RUN_LEN, Record,
        matching::Label,
        transport::{Ending, PeerIndex, wire::DATA_HEADER_LEN},
    },
};

/// A peer that asks for more answers than this without taking them is faulty.
const MAX_CONTROL_RECORDS: usize = 1 << 18;

impl State {
    /// `None` if the packet breaks the protocol, or the system has no memory for its message.
    #[inline]
    pub fn deliver(&mut self, io: &mut Io, index: PeerIndex, mut packet: Buffer) -> Option<()> {
        // A packet of one message goes straight to the receive that waits for it.
        if !self.is_short
            && let Some((1, len, tag)) = Record::read_run(packet.get(DATA_HEADER_LEN..)?)
            && packet.len() == DATA_HEADER_LEN + RUN_LEN + usize::from(len)
            && let PeerState { overflow: None, assembly: None, .. } = self.peers[index]
            && let Some(key) = self.inbox.posted.find(Label { source: index.0, tag })
        {
            packet.skip(DATA_HEADER_LEN + RUN_LEN);
            let (source, order) = (self.peers.handle(index), self.inbox.arrived);
            let run =
                Run { source, tag, order, len: len.into(), count: 1, body: Body::Bytes(packet) };
            self.inbox.arrived += 1;
            self.inbox.settle(io, &mut self.peers, key, Ok(run));
            return Some(());
        }
        self.deliver_records(io, index, packet)
    }

    #[inline(never)]
    fn deliver_records(&mut self, io: &mut Io, index: PeerIndex, mut packet: Buffer) -> Option<()> {
        packet.skip(DATA_HEADER_LEN);
        let peer = &mut self.peers[index];
        if let Some(overflow) = &mut peer.overflow
            && Record::read(&packet)?.0.obeys_pause()
        {
            overflow.admits_packet().then_some(())?;
        }
        let is_assembling = peer.assembly.is_some();
        loop {
            let Some((count, len, tag)) = Record::read_run(&packet) else {
                return self.deliver_other(io, index, &packet);
            };
            packet.skip(RUN_LEN);
            let total = usize::from(count) * usize::from(len);
            if count == 0 || total > packet.len() || is_assembling {
                return None;
            }
            let (mut bytes, rest) = match total == packet.len() {
                true => (packet, None),
                false => (packet.split_to(total), Some(packet)),
            };
            if self.is_short {
                bytes.limit(total);
                io.allocator.move_out(&mut bytes);
            }
            self.arrive(io, (index, tag), (len.into(), count.into()), Body::Bytes(bytes));
            let Some(rest) = rest else { return Some(()) };
            packet = rest;
        }
    }

    #[inline]
    fn arrive(
        &mut self,
        io: &mut Io,
        (index, tag): (PeerIndex, u64),
        (len, count): (u32, u16),
        body: Body,
    ) {
        if self.refusal.is_none() {
            let (source, order) = (self.peers.handle(index), self.inbox.arrived);
            self.inbox.arrive(io, &mut self.peers, Run { source, tag, order, len, count, body });
        } else if let Body::Large(key) = body {
            self.incoming.remove(&mut self.peers, key);
        }
    }

    /// Handles a record that ends its packet.
    #[inline(never)]
    fn deliver_other(&mut self, io: &mut Io, index: PeerIndex, packet: &[u8]) -> Option<()> {
        let (record, rest) = Record::read(packet).map(|(record, len)| (record, &packet[len..]))?;
        let peers = &mut self.peers;
        let is_assembling = peers[index].assembly.is_some();
        let answers = peers[index].send.as_ref().map_or(0, |send| send.outbox.control.len());
        (answers <= MAX_CONTROL_RECORDS).then_some(())?;
        match record {
            Record::First { len, tag } if !is_assembling && len as usize <= MAX_EAGER_LEN => {
                self.begin_assembly(io, index, tag, len as usize)?;
                self.assemble(io, index, rest)?;
            }
            Record::Next => self.assemble(io, index, rest)?,
            Record::Rts { len, tag, id, direct }
                if !is_assembling && (1..=MAX_MESSAGE_LEN).contains(&(len as usize)) =>
            {
                let key = self.incoming.on_rts(peers, index, id, len, direct);
                peers.touched.push((index, false));
                self.arrive(io, (index, tag), (len, 1), Body::Large(key));
            }
            Record::Run { .. } | Record::First { .. } | Record::Rts { .. } => return None,
            Record::Cts { request, len, channel } => self.on_cts(io, index, request, len, channel),
            Record::Fragment { request } => {
                self.incoming.on_fragment(io, peers, (index, request), rest).then_some(())?;
            }
            Record::Fin { id, declined } => self.on_fin(io, index, id, declined),
            Record::Connect { channel, address } => self.on_connect(io, index, channel, address),
            Record::Accept { channel, address } => {
                self.incoming.on_answer(io, peers, (index, channel), Some(address));
            }
            Record::Disconnect { channel } => {
                self.incoming.on_answer(io, peers, (index, channel), None)
            }
            Record::Pause { tag, paused } => self.on_pause(io, index, tag, paused)?,
        }
        Some(())
    }

    fn on_fin(&mut self, io: &mut Io, index: PeerIndex, id: u64, declined: bool) {
        let peer = &mut self.peers[index];
        let Some(send) = &mut peer.send else { return };
        send.outbox.finish_large(id);
        io.waiters.notify(&mut send.flushers);
        // The peer is closing, so a flush must not say that it has the message.
        if declined {
            (peer.dropped, peer.dropped_serial, peer.ending) = (true, send.serial, Ending::Goodbye);
            if self.refusal.is_some() {
                self.loss.get_or_insert_with(|| error_of(Ending::Goodbye));
            }
        }
        self.peers.progress += 1;
        self.wake_sender(io, index, true);
    }

    fn on_pause(&mut self, io: &mut Io, index: PeerIndex, tag: u64, paused: bool) -> Option<()> {
        self.peers.touched.push((index, false));
        let send = self.peers.send_state(index);
        match (send.paused_tags.iter().position(|entry| entry.0 == tag), paused) {
            (None, true) if send.paused_tags.len() == MAX_PAUSED_TAGS => return None,
            (None, true) => send.paused_tags.push((tag, WaitQueue::default())),
            (Some(place), false) => {
                send.senders.append(send.paused_tags.swap_remove(place).1);
                self.wake_sender(io, index, false);
            }
            _ => {}
        }
        Some(())
    }

    fn begin_assembly(&mut self, io: &Io, index: PeerIndex, tag: u64, len: usize) -> Option<()> {
        let bytes = io.allocator.take_for_copy(len).ok()?;
        let peer = &mut self.peers[index];
        peer.assembly = Some(self.assemblies.insert(Assembly { tag, bytes }) as u32);
        peer.awaited += 1;
        self.peers.touched.push((index, false));
        Some(())
    }

    fn assemble(&mut self, io: &mut Io, index: PeerIndex, fragment: &[u8]) -> Option<()> {
        let assembly = &mut self.assemblies[self.peers[index].assembly? as usize];
        let missing =
            (assembly.bytes.capacity() - assembly.bytes.len()).checked_sub(fragment.len())?;
        assembly.bytes.extend_from_slice(fragment);
        if missing == 0 {
            let Assembly { tag, bytes } = self.take_assembly(index)?;
            self.arrive(io, (index, tag), (bytes.len() as u32, 1), Body::Bytes(bytes));
        }
        Some(())
    }

    pub fn take_assembly(&mut self, index: PeerIndex) -> Option<Assembly> {
        let peer = &mut self.peers[index];
        let assembly = self.assemblies.remove(peer.assembly.take()? as usize);
        peer.awaited -= 1;
        Some(assembly)
    }
}
