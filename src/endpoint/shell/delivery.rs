//! The records of a packet that has come in its turn.

use super::{super::Peer, inbox::Body, state::Shell, transfer::Transfer};
use crate::{
    buffers::Buffer,
    poller::{Io, WaitQueue},
    proto::endpoint::{
        MAX_EAGER_LEN, MAX_MESSAGE_LEN, MAX_PAUSED_TAGS, RUN_LEN, Record, transport::PeerIndex,
    },
};

/// A peer that asks for more answers than this without taking them is faulty.
const MAX_CONTROL_RECORDS: usize = 1 << 18;

impl Shell {
    /// Takes the records that begin `at` that byte of `packet`. `None` if they break the protocol, or
    /// the system has no memory for their message.
    #[inline(always)]
    pub fn deliver(
        &mut self,
        io: &mut Io,
        index: PeerIndex,
        mut packet: Buffer,
        mut at: usize,
    ) -> Option<()> {
        let (source, peer) = (self.peers.handle(index), &mut self.peers[index]);
        if let Some(overflow) = &mut peer.overflow
            && Record::read(packet.get(at..)?)?.0.obeys_pause()
        {
            overflow.admits_packets(1).then_some(())?;
        }
        let is_assembling = peer.is_assembling;
        while let Some((count, len, tag)) = Record::read_run(packet.get(at..)?) {
            let (start, total) = (at + RUN_LEN, usize::from(count) * usize::from(len));
            (count > 0 && start + total <= packet.len() && !is_assembling).then_some(())?;
            packet.skip(start);
            if total == packet.len() && !self.is_short {
                self.arrive(io, source, tag, len.into(), count, Body::Bytes(packet));
                return Some(());
            }
            self.deliver_run(io, source, (count, len, tag), packet.split_to(total));
            if packet.is_empty() {
                return Some(());
            }
            at = 0;
        }
        self.deliver_other(io, source, &packet[at..])
    }

    /// Takes a run that shares its packet with others, or must not keep it.
    #[inline(never)]
    fn deliver_run(
        &mut self,
        io: &mut Io,
        source: Peer,
        (count, len, tag): (u8, u16, u64),
        mut bytes: Buffer,
    ) {
        if self.is_short {
            io.allocator.move_out(&mut bytes);
        }
        self.arrive(io, source, tag, len.into(), count, Body::Bytes(bytes));
    }

    #[inline(always)]
    pub fn arrive(&mut self, io: &mut Io, source: Peer, tag: u64, len: u32, count: u8, body: Body) {
        if self.closing.refusal.is_none() {
            self.inbox.arrive(io, &mut self.peers, (source, tag), (len, count.into()), body);
        } else if let Body::Large(key) = body {
            self.remove_transfer(key);
        }
    }

    /// Handles a record that ends its packet.
    #[inline(never)]
    fn deliver_other(&mut self, io: &mut Io, source: Peer, packet: &[u8]) -> Option<()> {
        let (record, rest) = Record::read(packet).map(|(record, len)| (record, &packet[len..]))?;
        let (index, work) = (source.index, self.peers.work(source.index));
        let is_assembling = work.assembly.is_some();
        (work.outbox.control.len() <= MAX_CONTROL_RECORDS).then_some(())?;
        match record {
            Record::First { len, tag } if !is_assembling && len as usize <= MAX_EAGER_LEN => {
                work.assembly = Some((tag, io.allocator.take_for_copy(len as usize).ok()?));
                self.assemble(io, source, rest)?;
            }
            Record::Next => self.assemble(io, source, rest)?,
            Record::Rts { len, tag, id, direct }
                if !is_assembling && (1..=MAX_MESSAGE_LEN).contains(&(len as usize)) =>
            {
                self.peers[index].awaited += 1;
                let key = self.transfers.vacant_key();
                self.transfers.insert(Transfer::new(index, (id, key), len, direct));
                self.arrive(io, source, tag, len, 1, Body::Large(key));
            }
            Record::Run { .. } | Record::First { .. } | Record::Rts { .. } => return None,
            Record::Cts { request, len, channel } => self.on_cts(io, index, request, len, channel),
            Record::Fragment { request } => self.on_fragment(index, request, rest)?,
            Record::Fin { id, declined } => self.on_fin(io, index, id, declined),
            Record::Connect { channel, address } => self.on_connect(io, index, channel, address),
            Record::Accept { channel, address } => {
                self.on_answer(io, index, channel, Some(address))
            }
            Record::Disconnect { channel } => self.on_answer(io, index, channel, None),
            Record::Pause { tag, paused } => {
                match (work.paused_tags.iter().position(|entry| entry.0 == tag), paused) {
                    (None, true) if work.paused_tags.len() == MAX_PAUSED_TAGS => return None,
                    (None, true) => work.paused_tags.push((tag, WaitQueue::default())),
                    (Some(place), false) => {
                        work.senders.append(work.paused_tags.swap_remove(place).1)
                    }
                    _ => {}
                }
                self.wake_waiters(io, index, false);
            }
        }
        Some(())
    }

    fn assemble(&mut self, io: &mut Io, source: Peer, fragment: &[u8]) -> Option<()> {
        let assembly = &mut self.peers.work(source.index).assembly;
        let (_, bytes) = assembly.as_mut()?;
        let missing = (bytes.capacity() - bytes.len()).checked_sub(fragment.len())?;
        bytes.extend_from_slice(fragment);
        let whole = assembly.take_if(|_| missing == 0);
        self.peers[source.index].is_assembling = whole.is_none();
        if let Some((tag, bytes)) = whole {
            self.arrive(io, source, tag, bytes.len() as u32, 1, Body::Bytes(bytes));
        }
        Some(())
    }
}
