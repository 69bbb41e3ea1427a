//! The transport's way out: it takes payloads from a peer's outbox, and writes packets to the rails.

use super::{
    super::address::RailAddress,
    peers::{PeerState, Work},
    rails::Rails,
    reference::References,
};
use crate::{
    poller::Io,
    proto::endpoint::{
        Alike, Payload,
        transport::{MAX_REFERENCED, PeerIndex, Referenced, Sender, Tail},
    },
};

pub struct Output<'a> {
    pub rails: &'a mut Rails,
    pub references: &'a mut References,
    pub io: &'a mut Io,
    /// A pack that is not full stays for more messages.
    pub keeps_pack: bool,
}

impl Sender<PeerState> for Output<'_> {
    #[inline]
    fn has_room(&mut self) -> bool {
        self.rails.can_bounce() && self.rails.has_room()
    }

    #[inline]
    fn next_payload(
        &mut self,
        peer: &mut PeerState,
        work: &mut Work,
        paused: bool,
    ) -> Option<Payload> {
        work.outbox.next_payload(self.rails.room(peer), paused, !self.keeps_pack)
    }

    #[inline]
    fn prepare_reference(
        &mut self,
        peer: &mut PeerState,
        work: &mut Work,
        packets: usize,
    ) -> Option<Referenced> {
        self.rails.sends_references.then_some(())?;
        let (alike @ Alike { fragments, .. }, entries) =
            work.outbox.next_alike(self.rails.room(peer))?;
        let messages = match packets / fragments {
            0 => (fragments <= MAX_REFERENCED).then_some(0)?,
            most => {
                let way = self.rails.way_to(peer)?;
                self.references.prepare(self.io, way, &mut work.guard, alike, entries.take(most))?
            }
        };
        Some(Referenced { messages, fragments })
    }

    #[inline]
    fn next_referenced(&mut self, _: &mut PeerState, work: &mut Work) -> Option<Payload> {
        work.outbox.take_whole()
    }

    fn transmit(
        &mut self,
        to: PeerIndex,
        peer: &mut PeerState,
        head: &[u8],
        tail: Tail<'_, Payload>,
    ) {
        let (room, fragment) = (self.rails.room(peer).0, &mut None);
        let payload = match tail {
            Tail::Payload(payload) => Some(payload),
            Tail::Fragment(message, number) => {
                Some(&*fragment.insert(message.fragment(number, room)))
            }
            _ => None,
        };
        let address =
            matches!(tail, Tail::Address).then(|| RailAddress::to_wire(&self.rails.addresses));
        let packet = self.rails.next_head();
        packet.extend_from_slice(head);
        address.iter().for_each(|address| packet.extend_from_slice(address));
        if matches!(tail, Tail::Reference) {
            packet.extend_from_slice(&self.references.prepared);
        }
        payload.iter().flat_map(|it| &it.record).for_each(|record| record.write(packet));
        self.rails.transmit::<false>(self.io, (to, peer), payload.map_or(&[], |it| &it.parts));
    }
}
