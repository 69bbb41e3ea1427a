//! The life of queue pairs and of their links.

use super::{
    super::{
        control::{End, Message, Pairing, Role},
        link::Link,
        receives::Receives,
        ring::news,
    },
    GROUP_NUMBER, ShmDriver,
    queue_pair::{Datagrams, Ending, Offer, Queue},
};
use crate::{
    Error, ErrorKind, Result,
    address::{Lid, Psn, QueuePairAddress, QueuePairNumber},
    fabric::{Event, QueueId, QueueSpec},
    info::FabricKind,
};
use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering},
};

/// The most offers that wait for one queue pair, which will take only one of them.
const MOST_OFFERS: usize = 4;

fn end_of(address: &QueuePairAddress) -> End {
    End { number: address.number, proof: address.psn.get() }
}

impl ShmDriver {
    pub(super) fn add_queue(&mut self, spec: &QueueSpec) -> QueueId {
        static NEXT_NUMBER: AtomicU32 = AtomicU32::new(2);
        // 0 and 1 belong to management on a card.
        let number = std::iter::repeat_with(|| NEXT_NUMBER.fetch_add(1, Ordering::Relaxed))
            .map(QueuePairNumber::new)
            .find(|n| n.get() > 1 && *n != GROUP_NUMBER && !self.by_number.contains_key(n))
            .unwrap_or_default();
        let QueueSpec { psn, mtu, qkey, max_reads, transport, rnr_retries, rnr_delay, .. } = *spec;
        let (fabric, gid, lid) = (FabricKind::Shm, self.gid, Lid::default());
        let address = QueuePairAddress { fabric, gid, lid, number, psn, mtu, qkey, max_reads };
        let receives = match spec.shared_receives {
            Some(shared) => shared.0,
            None => self.receives.insert(Receives::new(None)),
        };
        let index = self.queues.insert(Queue {
            address,
            transport,
            receives,
            stopped: false,
            link: None,
            datagrams: Datagrams::default(),
            groups: Vec::new(),
            offers: Vec::new(),
            rnr_retries,
            rnr_delay,
        });
        self.by_number.insert(number, index);
        self.connector.register(QueueId(index), address, transport);
        QueueId(index)
    }

    /// Offers the peer this end's half, which is all that the peer needs of this process.
    pub(super) fn link_queue(&mut self, id: QueueId, peer: &QueuePairAddress) -> Result<()> {
        let queue = &self.queues[id.0];
        let Some(role) = queue.connected_role().filter(|_| queue.link.is_none() && !queue.stopped)
        else {
            return Err(Error::invalid("the queue pair is connected or stopped: reset it first"));
        };
        let pairing = Pairing { role, local: end_of(&queue.address), remote: end_of(peer) };
        let peer = match self.reach_peer(peer.gid) {
            Ok(peer) => peer,
            Err(error) if error.kind() == ErrorKind::PeerLost => {
                let foreign = self.names.of_another_user(&self.names.driver(peer.gid), peer);
                let error = foreign.unwrap_or(error);
                self.outbox.report(Event::QueueFailed(id, error));
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        self.admit(peer);
        let link = self.add_link(id.0, peer, pairing).inspect_err(|error| {
            if let (ErrorKind::OutOfResources, Some(channel)) =
                (error.kind(), &self.peers[peer].channel)
            {
                channel.send(Message::ExhaustedFor(pairing), None);
            }
        });
        self.queues[id.0].link = Some(link?);
        for offer in std::mem::take(&mut self.queues[id.0].offers) {
            self.take_offer(offer);
        }
        self.catch_up(peer);
        Ok(())
    }

    pub(super) fn add_link(
        &mut self,
        queue: usize,
        peer: usize,
        pairing: Pairing,
    ) -> Result<usize> {
        let Queue { receives, rnr_retries, rnr_delay, .. } = self.queues[queue];
        let (link, half) = Link::new(pairing, [queue, peer, receives], rnr_retries)?;
        link.grant(self.receives[receives].credit());
        let index = self.links.insert(link);
        self.peers[peer].links += 1;
        if let Some(channel) = &self.peers[peer].channel {
            channel.send(
                Message::Offer { pairing, slot: index as u32, rnr_delay },
                Some(Arc::new(half)),
            );
        }
        self.activate(index);
        Ok(index)
    }

    /// The link that this end made for `pairing` with `peer`, if that has not been answered.
    pub(super) fn unanswered_link(&self, peer: usize, pairing: Pairing) -> Option<usize> {
        let queue = &self.queues[*self.by_number.get(&pairing.local.number)?];
        let destination = (self.peers[peer].gid, pairing.remote.number);
        let index = queue.link.or_else(|| queue.datagrams.outgoing.get(&destination).copied())?;
        let link = &self.links[index];
        (link.pairing == pairing && link.peer == peer && !link.is_attached()).then_some(index)
    }

    /// Attaches an offer, keeps it for later, or refuses it.
    pub(super) fn take_offer(&mut self, offer: Offer) {
        let Offer { peer, pairing, .. } = offer;
        let mut link = self.unanswered_link(peer, pairing);
        if link.is_none()
            && let Some(&index) = self.by_number.get(&pairing.local.number)
            && let queue @ Queue { stopped: false, link: None, .. } = &mut self.queues[index]
        {
            match queue.connected_role() {
                Some(role)
                    if (role, end_of(&queue.address)) == (pairing.role, pairing.local)
                        && queue.offers.len() < MOST_OFFERS =>
                {
                    return queue.offers.push(offer);
                }
                None if pairing.role == Role::DatagramReceiver => {
                    // A sender that has gone needs no answer, and its datagrams are still good.
                    let _ = self.open_channel(peer);
                    link = self.add_link(index, peer, pairing).ok();
                    self.queues[index].datagrams.incoming.extend(link);
                }
                _ => {}
            }
        }
        let Some(index) = link else { return self.refuse(peer, pairing) };
        self.links[index].attach(offer.half, offer.slot, offer.rnr_delay);
        // The peer may have asked to be rung while this end could not see that.
        self.links[index].halves.announce(&self.peers[peer], u64::MAX);
        self.activate(index);
    }

    fn refuse(&mut self, peer: usize, pairing: Pairing) {
        if let Ok(channel) = self.open_channel(peer) {
            channel.send(Message::Refuse(pairing), None);
        }
    }

    /// Moves a queue pair to the error state, and ends each of its requests.
    pub(super) fn stop(&mut self, index: usize, ending: Ending) {
        if self.queues[index].stopped {
            return;
        }
        if let Some(link) = self.queues[index].link {
            self.close_link(link, ending);
        }
        let queue = &mut self.queues[index];
        queue.stopped = true;
        let (number, offers) = (queue.address.number, std::mem::take(&mut queue.offers));
        queue.datagrams.backlog.flush(number, &mut self.outbox);
        if !self.receives[queue.receives].is_shared() {
            self.receives[queue.receives].queue.flush(number, &mut self.outbox);
        }
        for link in queue.datagrams.links() {
            self.close_link(link, Ending::Abrupt);
        }
        for offer in offers {
            self.refuse(offer.peer, offer.pairing);
        }
        self.connector.withdraw(QueueId(index));
    }

    pub(super) fn close_link(&mut self, index: usize, ending: Ending) {
        if ending != Ending::AfterFailure {
            self.links[index].settle();
        }
        self.links[index].begin_closing();
        let refused = match ending {
            Ending::Orderly | Ending::AfterFailure => self.deliver_last_messages(index),
            _ => ending == Ending::Refusing,
        };
        self.links[index].finish_closing(refused, &mut self.outbox);
        if !self.links[index].is_attached() {
            // The peer's half may be in the socket, and say that the peer must be rung.
            self.catch_up(self.links[index].peer);
        }
        let link = &self.links[index];
        link.halves.announce(&self.peers[link.peer], news::CLOSING);
        let mut link = self.links.remove(index);
        if link.active {
            self.active.retain(|&active| active != index);
        }
        if link.set_starved(false) {
            self.receives[link.receives].starved.retain(|&starved| starved != index);
        }
        let queue = &mut self.queues[link.queue];
        queue.link = None;
        queue.datagrams.forget(index, (self.peers[link.peer].gid, link.pairing.remote.number));
        self.release_peer(link.peer);
    }

    pub(super) fn reset(&mut self, id: QueueId, psn: Psn) -> QueuePairAddress {
        self.stop(id.0, Ending::Abrupt);
        self.outbox.forget(id);
        let queue = &mut self.queues[id.0];
        if !self.receives[queue.receives].is_shared() {
            self.receives[queue.receives] = Receives::new(None);
        }
        (queue.stopped, queue.address.psn) = (false, psn);
        self.connector.register(id, queue.address, queue.transport);
        queue.address
    }

    pub(super) fn remove_queue(&mut self, id: QueueId) {
        self.stop(id.0, Ending::Abrupt);
        self.outbox.forget(id);
        let queue = self.queues.remove(id.0);
        self.by_number.remove(&queue.address.number);
        if !self.receives[queue.receives].is_shared() {
            self.receives.remove(queue.receives);
        }
    }
}
