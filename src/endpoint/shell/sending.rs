//! What the calls that send, flush and ping do under the lock.

use super::{
    super::{Peer, record::RUN_LEN},
    MAX_MESSAGE_LEN, PACK_LIMIT, Shell,
    contacts::Contact,
    outbox::Mark,
};
use crate::{Error, ErrorKind, Failed, Result, error::ByteSize, memory::Gather, poller::Engine};
use std::{collections::VecDeque, time::Duration};

/// Sends that follow one another ring the doorbell once for so many packets.
const PACKETS_A_DOORBELL: usize = 8;

/// A sender that never has to wait turns the poller after so many packets, to hear their acks.
const PACKETS_A_TURN: usize = 16;

/// A flush that has begun.
#[derive(Default)]
pub struct Flush(Option<Mark>);

/// What became of messages that were looked at.
enum Admitted {
    Packed(usize),
    /// The first must be handed over as it is. It has this length.
    Whole(usize),
    /// The backlog is full.
    Later,
}

impl Shell {
    /// Fails if nothing can be sent to `peer`.
    #[inline]
    fn check_reachable(&mut self, peer: Peer) -> Result<()> {
        self.office.refusal.clone().map_or(Ok(()), Err)?;
        let contact = self.office.contacts.check(peer)?;
        if contact.gone || std::mem::take(&mut contact.dropped) {
            let ending = contact.ending;
            return Err(self.office.error_of(ending));
        }
        Ok(())
    }

    /// Packs what it can from the front of `messages`, which is not empty.
    #[inline]
    fn admit<B: Gather>(
        &mut self,
        (peer, tag): (Peer, u64),
        messages: &[B],
        engine: &mut Engine,
    ) -> Result<Admitted> {
        let (len, domain) = (messages[0].byte_len(), engine.allocator().domain());
        if !messages[0].is_of(domain) {
            return Err(Error::foreign_buffer());
        } else if len > MAX_MESSAGE_LEN {
            let message = format!("a message of {} is above the limit, 1 GiB", ByteSize(len));
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        let room = self.office.room(peer.index);
        let outbox = self.office.contacts.outbox(peer.index);
        let lone = !self.corked && messages.len() == 1 && outbox.unsent() == 0;
        let packs = !lone && len <= PACK_LIMIT.min(room.bytes - RUN_LEN);
        let mut packed = if packs { outbox.pack(tag, len, messages, domain) } else { 0 };
        if packed == 0 {
            let offers_full = len > self.eager_limit && outbox.on_offer >= self.offer_limit;
            if offers_full || outbox.backlog >= self.send_backlog {
                engine.enlist(&mut outbox.waiters);
                return Ok(Admitted::Later);
            }
            // With the pool spent, a small message travels in its own buffers.
            if !packs || !outbox.open_pack(room, engine.allocator()) {
                return Ok(Admitted::Whole(len));
            }
            packed = outbox.pack(tag, len, messages, domain);
        }
        self.messages_sent += packed as u64;
        Ok(Admitted::Packed(packed))
    }

    #[inline]
    fn hand_over(&mut self, (peer, tag): (Peer, u64), len: usize, buffers: impl Gather) {
        let outbox = self.office.contacts.outbox(peer.index);
        self.messages_sent += 1;
        if len <= self.eager_limit {
            outbox.push_message(tag, len, buffers);
        } else {
            self.last_number += 1;
            outbox.push_offer(tag, len, buffers, self.last_number);
        }
    }

    #[inline]
    fn unsent(&self, peer: Peer) -> usize {
        self.office.contacts[peer.index].outbox.as_ref().map_or(0, |outbox| outbox.unsent())
    }

    /// After messages were queued behind `before` unsent entries: the first since the last turn
    /// leave now. Of later ones, full packets do, and the rest waits for the next turn.
    #[inline]
    fn push_out(&mut self, peer: Peer, before: usize, ring: bool, engine: &mut Engine) {
        let corked = std::mem::replace(&mut self.corked, true);
        let new_entries = self.unsent(peer) - before;
        if !corked || new_entries > 0 {
            self.burst += new_entries;
            self.office.keep_open = corked;
            self.protocol.touch(peer.index);
            self.pump(self.now(), engine);
            if !corked || ring || self.office.lanes.unrung >= PACKETS_A_DOORBELL {
                self.office.lanes.ring_doorbells(engine);
            }
            if self.unsent(peer) > 0 {
                self.protocol.touch(peer.index);
            }
            engine.wake_agent(self.key);
        }
    }

    #[inline]
    pub fn wants_turn(&self) -> bool {
        self.burst >= PACKETS_A_TURN
    }

    /// Queues the message in `slot`, unless the backlog is full. One that was copied stays there.
    #[inline]
    pub fn send<B: Gather>(
        &mut self,
        to: (Peer, u64),
        slot: &mut Option<B>,
        engine: &mut Engine,
    ) -> Option<Result<(), Failed<B>>> {
        let admitted = self.check_reachable(to.0).and_then(|()| {
            let before = self.unsent(to.0);
            Ok((before, self.admit(to, slot.as_slice(), engine)?))
        });
        match admitted {
            Err(error) => return Some(Err(Failed::new(error, slot.take()?))),
            Ok((_, Admitted::Later)) => return None,
            Ok((before, admitted)) => {
                if let Admitted::Whole(len) = admitted {
                    self.hand_over(to, len, slot.take()?);
                }
                self.push_out(to.0, before, false, engine);
            }
        }
        Some(Ok(()))
    }

    /// Queues messages from the front of `batch` while there is room, until none is left but
    /// those that were copied, which the caller frees.
    #[inline]
    pub fn send_batch<B: Gather>(
        &mut self,
        to: (Peer, u64),
        batch: &mut Vec<B>,
        engine: &mut Engine,
    ) -> Option<Result<()>> {
        if let Err(error) = self.check_reachable(to.0) {
            return Some(Err(error));
        }
        let (before, count) = (self.unsent(to.0), batch.len());
        let mut left = VecDeque::from(std::mem::take(batch));
        let mut packed = 0;
        let outcome = loop {
            let admitted = match &left.make_contiguous()[packed..] {
                [] => break Some(Ok(())),
                messages => self.admit(to, messages, engine),
            };
            match admitted {
                Ok(Admitted::Packed(more)) => packed += more,
                Ok(Admitted::Whole(len)) => {
                    left.drain(..std::mem::take(&mut packed));
                    left.pop_front().into_iter().for_each(|whole| self.hand_over(to, len, whole));
                }
                Ok(Admitted::Later) => break None,
                Err(error) => break Some(Err(error)),
            }
        };
        *batch = left.into();
        if batch.len() - packed < count {
            self.push_out(to.0, before, true, engine);
        }
        if packed < batch.len() {
            batch.drain(..packed);
        }
        outcome
    }

    /// Ends when the peer has all that was queued before the first call.
    pub fn flush(
        &mut self,
        peer: Peer,
        flush: &mut Flush,
        engine: &mut Engine,
    ) -> Option<Result<()>> {
        let usable = engine.aborted().cloned().map_or(Ok(()), Err);
        let contact = match usable.and_then(|()| self.office.contacts.check(peer)) {
            Ok(contact) => contact,
            Err(error) => return Some(Err(error)),
        };
        // A later outbox's failure may have hidden that of this flush's.
        let hit = |mark: Mark| contact.dropped_serial.wrapping_sub(mark.serial) < 1 << 30;
        if flush.0.map_or(contact.dropped, |mark| contact.dropped_serial != 0 && hit(mark)) {
            contact.dropped &= contact.gone;
            let ending = contact.ending;
            return Some(Err(self.office.error_of(ending)));
        }
        let Some(outbox) = &mut contact.outbox else { return Some(Ok(())) };
        engine.enlist(&mut outbox.waiters);
        outbox.has_passed(*flush.0.get_or_insert(outbox.mark())).then_some(Ok(()))
    }

    /// Starts a ping, and gives its number.
    pub fn start_ping(&mut self, peer: Peer, engine: &mut Engine) -> Result<u64> {
        self.office.refusal.clone().map_or(Ok(()), Err)?;
        if let &mut Contact { gone: true, ending, .. } = self.office.contacts.check(peer)? {
            return Err(self.office.error_of(ending));
        }
        self.last_number += 1;
        self.office.pings.insert((peer.index, self.last_number), Default::default());
        self.protocol.ping(peer.index, self.now());
        engine.wake_agent(self.key);
        Ok(self.last_number)
    }

    pub fn ping_outcome(
        &mut self,
        peer: Peer,
        number: u64,
        engine: &mut Engine,
    ) -> Option<Result<Duration>> {
        let ping = self.office.pings.get_mut(&(peer.index, number))?;
        engine.enlist(&mut ping.waiters);
        ping.outcome.take().or_else(|| engine.aborted().cloned().map(Err))
    }

    pub fn end_ping(&mut self, peer: Peer, number: u64) {
        self.office.pings.remove(&(peer.index, number));
    }
}
