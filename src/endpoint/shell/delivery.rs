//! The records of a packet that has come in its turn.

use super::{
    super::{
        protocol::{Ending, MAX_WINDOW, PeerIndex, wire::DATA_HEADER_LEN},
        record::Record,
    },
    MAX_EAGER_LEN, MAX_MESSAGE_LEN,
    contacts::error_of,
    inbox::{Content, Pin},
    office::Office,
    parts::Kept,
};
use crate::poller::Engine;

/// A peer that asks for more answers than this without taking them is faulty.
const MOST_CONTROL_RECORDS: usize = 1 << 18;

/// A message of which some fragments have come.
pub struct Assembly {
    tag: u64,
    len: usize,
    bytes: Kept,
    pin: Pin,
}

impl Office {
    /// Says whether the packet kept to the protocol.
    #[inline]
    pub fn deliver(&mut self, index: PeerIndex, mut packet: Kept, engine: &mut Engine) -> bool {
        packet.advance(DATA_HEADER_LEN);
        if let Some(since) = &mut self.contacts[index].pause
            && Record::read(packet.as_ref()).is_some_and(|(first, _)| first.obeys_pause())
        {
            // It can have had no more than one window under way. Nothing is kept of a packet
            // beyond that, or each new session would add one.
            *since = since.saturating_add(1);
            if usize::from(*since) > MAX_WINDOW {
                return false;
            }
        }
        let mut pin = Pin::new(self.packet_size);
        let outcome = self.read_records(index, packet, &mut pin, engine);
        self.inbox.pins.release(pin);
        outcome.is_some()
    }

    /// `None` at a fault.
    #[inline]
    fn read_records(
        &mut self,
        index: PeerIndex,
        mut packet: Kept,
        pin: &mut Pin,
        engine: &mut Engine,
    ) -> Option<()> {
        loop {
            let (record, record_len) = Record::read(packet.as_ref())?;
            packet.advance(record_len);
            let Record::Run { count, len, tag } = record else {
                return self.read_other(index, record, packet.as_ref(), engine);
            };
            let total = usize::from(count) * usize::from(len);
            if count == 0 || total > packet.len() || self.contacts[index].assembly.is_some() {
                return None;
            }
            let run = |bytes| Content::Run { bytes, len: len.into(), count: count.into() };
            if total == packet.len() {
                self.arrive((index, tag), run(packet), pin, engine);
                return Some(());
            }
            self.arrive((index, tag), run(packet.split_to(total)), pin, engine);
        }
    }

    #[inline]
    fn arrive(
        &mut self,
        label: (PeerIndex, u64),
        content: Content,
        pin: &mut Pin,
        engine: &mut Engine,
    ) {
        if self.refusal.is_none() {
            self.inbox.arrive(label, content, pin, &mut self.contacts, engine);
        } else if let Content::Offer(key) = content {
            self.transfers.remove(key, &mut self.contacts);
        }
    }

    /// Handles a record that ends its packet, of which `rest` is left.
    fn read_other(
        &mut self,
        index: PeerIndex,
        record: Record,
        rest: &[u8],
        engine: &mut Engine,
    ) -> Option<()> {
        let contact = &self.contacts[index];
        let assembling = contact.assembly.is_some();
        if contact.outbox.as_ref().is_some_and(|outbox| outbox.control_len() > MOST_CONTROL_RECORDS)
        {
            return None;
        }
        match record {
            Record::Start { len, tag } if !assembling && len as usize <= MAX_EAGER_LEN => {
                self.begin_assembly(index, tag, len as usize, engine);
                return self.assemble(index, rest, engine);
            }
            Record::More => return self.assemble(index, rest, engine),
            Record::Offer { len, tag, offer }
                if !assembling && (1..=MAX_MESSAGE_LEN).contains(&(len as usize)) =>
            {
                let key = self.transfers.add(index, offer, len, &mut self.contacts);
                self.arrive((index, tag), Content::Offer(key), &mut Pin::new(0), engine);
                return Some(());
            }
            Record::Accept { claim, len, way } => {
                self.outgoing.accept(index, (claim, len, way), &mut self.contacts, engine);
            }
            Record::Link { claim, address } => self.transfers.link(index, claim, address, engine),
            Record::Refuse { claim, for_good } => {
                self.transfers.refused(index, claim, for_good, engine)
            }
            Record::Piece { claim } => {
                self.transfers
                    .piece((index, claim), rest, &mut self.contacts, engine)
                    .then_some(())?;
            }
            Record::Done { offer, declined } => {
                if declined {
                    self.note_declined(index);
                }
                self.outgoing.release(index, offer);
                self.contacts[index]
                    .outbox
                    .iter_mut()
                    .for_each(|outbox| outbox.finish_offer(offer));
                self.contacts.note_progress(index, engine);
            }
            Record::Run { .. } | Record::Start { .. } | Record::Offer { .. } => return None,
        }
        Some(())
    }

    /// The peer is closing, so a flush must not say that it has the message.
    fn note_declined(&mut self, index: PeerIndex) {
        let contact = &mut self.contacts[index];
        let Some(outbox) = &contact.outbox else { return };
        (contact.dropped, contact.dropped_serial) = (true, outbox.serial);
        contact.ending = Ending::Goodbye;
        if self.refusal.is_some() {
            self.loss.get_or_insert_with(|| error_of(Ending::Goodbye));
        }
    }

    fn begin_assembly(&mut self, index: PeerIndex, tag: u64, len: usize, engine: &Engine) {
        let mut pin = Pin::new(len);
        let pooled =
            self.inbox.pins.reserve(&mut pin).and_then(|_| engine.allocator().take(len).ok()?);
        let bytes = pooled.map_or_else(|| Kept::Heap(Vec::new()), Kept::Pool);
        let contact = &mut self.contacts[index];
        contact.assembly = Some(self.assemblies.insert(Assembly { tag, len, bytes, pin }) as u32);
        contact.awaited += 1;
        self.contacts.touched.push(index);
    }

    fn assemble(&mut self, index: PeerIndex, fragment: &[u8], engine: &mut Engine) -> Option<()> {
        let assembly = &mut self.assemblies[self.contacts[index].assembly? as usize];
        let missing = (assembly.len - assembly.bytes.len()).checked_sub(fragment.len())?;
        assembly.bytes.extend(fragment);
        if missing == 0 {
            let Assembly { tag, len, bytes, mut pin } = self.take_assembly(index)?;
            let content = Content::Run { bytes, len: len as u32, count: 1 };
            self.arrive((index, tag), content, &mut pin, engine);
            self.inbox.pins.release(pin);
        }
        Some(())
    }

    fn take_assembly(&mut self, index: PeerIndex) -> Option<Assembly> {
        let contact = &mut self.contacts[index];
        let key = contact.assembly.take()?;
        contact.awaited -= 1;
        Some(self.assemblies.remove(key as usize))
    }

    pub fn drop_assembly(&mut self, index: PeerIndex) {
        if let Some(assembly) = self.take_assembly(index) {
            self.inbox.pins.release(assembly.pin);
        }
    }
}
