//! The sender's side of a large message, from the receiver's accept to its done.

use super::{
    super::{
        protocol::{PeerIndex, Time},
        record::{Claim, Record, Way},
    },
    channels::{Channel, Channels, Turn},
    contacts::Contacts,
    parts::Remainder,
};
use crate::{address::QueuePairAddress, poller::Engine};
use std::collections::VecDeque;

pub struct Job {
    claim: Claim,
    /// The receiver's queue pair, until the channel is connected to it.
    to_connect: Option<QueuePairAddress>,
}

pub struct Outgoing {
    pub channels: Channels<Job>,
    waiting: VecDeque<(PeerIndex, Claim, QueuePairAddress)>,
}

impl Outgoing {
    pub fn new(channels: Channels<Job>) -> Self {
        Self { channels, waiting: VecDeque::new() }
    }

    /// Handles an accept of `len` bytes. One that names no offered bytes is ignored.
    pub fn accept(
        &mut self,
        index: PeerIndex,
        (claim, len, way): (Claim, u32, Way),
        contacts: &mut Contacts,
        engine: &mut Engine,
    ) {
        let Some(outbox) = &mut contacts[index].outbox else { return };
        let Some(mut parts) = outbox.accepted(claim.offer, len) else { return };
        self.release(index, claim.offer);
        let refusal = |for_good| Record::Refuse { claim, for_good };
        match way {
            Way::Pieces => outbox.push_pieces(claim, parts),
            _ if !self.channels.can_carry(len as usize, parts.part_count()) => {
                outbox.push_control(refusal(true));
            }
            Way::Unlinked(address) => {
                // A receiver has one channel for this end, so an earlier wish for one is void.
                self.waiting.retain(|(peer, ..)| *peer != index);
                self.channels.of_peer(index).into_iter().for_each(|channel| channel.job = None);
                self.waiting.push_back((index, claim, address));
            }
            Way::Linked(address) => {
                let channel = self.channels.of_peer(index);
                let linked = channel.filter(|channel| channel.remote == Some(address));
                if !linked.is_some_and(|channel| send(channel, claim, &mut parts, engine)) {
                    outbox.push_control(refusal(false));
                }
            }
        }
        contacts.touched.push(index);
    }

    /// Frees the channel of an offer that is done, or is tried anew.
    pub fn release(&mut self, index: PeerIndex, offer: u64) {
        self.waiting.retain(|(peer, claim, _)| (*peer, claim.offer) != (index, offer));
        if let Some(channel) = self.channels.of_peer(index) {
            channel.job.take_if(|job| job.claim.offer == offer);
        }
    }

    pub fn end_peer(&mut self, index: PeerIndex, engine: &mut Engine) {
        self.waiting.retain(|(peer, ..)| *peer != index);
        if let Some(channel) = self.channels.of_peer(index) {
            channel.job = None;
            channel.abort(engine);
        }
    }

    /// Hands out channels and connects them. Says when it is next due.
    #[inline]
    pub fn advance(
        &mut self,
        now: Time,
        contacts: &mut Contacts,
        engine: &mut Engine,
    ) -> Option<Time> {
        if self.waiting.is_empty() && self.channels.all.is_empty() {
            return None;
        }
        self.channels.all.iter_mut().for_each(|channel| step(channel, contacts, engine));
        while let Some(&(index, claim, address)) = self.waiting.front() {
            match self.channels.ask(index, now, engine) {
                Turn::Wait => break,
                Turn::Never => {
                    contacts.send_control(index, Record::Refuse { claim, for_good: true })
                }
                Turn::Take(channel) => {
                    channel.job = Some(Job { claim, to_connect: Some(address) });
                    step(channel, contacts, engine);
                }
            }
            self.waiting.pop_front();
        }
        self.channels.deadline(!self.waiting.is_empty())
    }
}

fn send(
    channel: &mut Channel<Job>,
    claim: Claim,
    parts: &mut Remainder,
    engine: &mut Engine,
) -> bool {
    // A receiver takes one at a time, so only one that accepts and posts no receive fills the queue.
    let sent = engine.send_room(channel.queue) > 0
        && engine.send_detached(channel.queue, parts.take(usize::MAX, usize::MAX)).is_ok();
    channel.job = sent.then_some(Job { claim, to_connect: None });
    sent
}

fn step(channel: &mut Channel<Job>, contacts: &mut Contacts, engine: &mut Engine) {
    let (Some(index), Some(Job { claim, to_connect })) = (channel.peer, &channel.job) else {
        return;
    };
    let (claim, mut healthy) = (*claim, true);
    if let Some(remote) = *to_connect {
        let Some(renewed) = channel.renew(engine) else { return };
        healthy = renewed.and_then(|()| engine.connect(channel.queue, &remote)).is_ok();
        if healthy {
            channel.remote = Some(remote);
            channel.job = Some(Job { claim, to_connect: None });
            let address = engine.address(channel.queue);
            contacts.send_control(index, Record::Link { claim, address });
        }
    }
    if !healthy || engine.failure(channel.queue).is_some() {
        channel.job = None;
        contacts.send_control(index, Record::Refuse { claim, for_good: false });
    }
}
