//! What the calls that send, flush and ping do under the lock.

use super::{super::Peer, pressure::large_limit, rails::HEAD_SIZE, state::Shell};
use crate::{
    Error, ErrorKind, Failed, Result,
    buffers::{Buffer, Gather},
    error::ByteSize,
    poller::Io,
    proto::{
        Label, Mark, Packer,
        endpoint::{
            MAX_MESSAGE_LEN, PACK_LIMIT, RUN_LEN, Tag,
            transport::{Want, wire::DATA_HEADER_LEN},
        },
    },
};
use std::{collections::VecDeque, time::Duration};

/// Sends that follow one another ring the doorbell once for so many packets.
const PACKETS_A_DOORBELL: usize = 8;
/// A sender that never has to wait turns the poller after so many entries, to hear their acks.
const ENTRIES_A_TURN: usize = 16;
/// The longest message that fits into a packet's head.
const MAX_INLINE: usize = HEAD_SIZE - DATA_HEADER_LEN - RUN_LEN;

/// The point that a flush waits for, and the serial of the send state that it is in.
#[derive(Default)]
pub struct Flush(Option<(u32, Mark)>);

/// What became of messages that were looked at.
enum Admitted {
    Packed(usize),
    /// The first must be handed over as it is. It has this length.
    Whole(usize),
    Later,
}

impl Shell {
    /// Sends the message in `slot` or queues it, unless it has to wait. One that was packed stays there.
    #[inline]
    pub fn send<B: Gather>(
        &mut self,
        io: &mut Io,
        to: (Peer, u64),
        slot: &mut Option<B>,
    ) -> Option<Result<(), Failed<B>>> {
        if self.state.corked_in != Some(io.turns()) && self.send_lone(io, to, slot).is_some() {
            return Some(Ok(()));
        }
        match self.queue_one(io, to, slot)? {
            Ok(()) => Some(Ok(())),
            Err(error) => Some(Err(Failed::new(error, slot.take()?))),
        }
    }

    /// Posts a small message straight to a rail, if nothing is ahead of it and nothing is unusual.
    #[inline]
    fn send_lone<B: Gather>(
        &mut self,
        io: &mut Io,
        (to, tag): (Peer, u64),
        slot: &mut Option<B>,
    ) -> Option<()> {
        let Self { transport, state } = self;
        let (message, index) = (slot.as_ref()?, to.index);
        let (len, peer) = (message.byte_len(), state.peers.get(to)?);
        let is_clear = peer.send.as_ref().is_none_or(|send| {
            send.outbox.want() < Want::Send
                && send.paused_tags.is_empty()
                && send.outbox.backlog.charged() < state.settings.send_backlog
                && send.woken_at.is_none()
        });
        let is_usual = !peer.dropped
            && state.refusal.is_none()
            && message.is_admitted_by(io.allocator.domain());
        (len <= MAX_INLINE && is_clear && is_usual && state.rails.has_room()).then_some(())?;
        let now = state.clock.follow(io);
        let head = transport.begin_lone(index, now, &state.host(io))?;
        let write = |to: &mut Buffer| {
            let (front, rest) =
                to.grow(DATA_HEADER_LEN + RUN_LEN + len).split_at_mut(DATA_HEADER_LEN);
            let (run, bytes) = rest.split_at_mut(RUN_LEN);
            front.copy_from_slice(&head);
            Tag(tag).write_header(len as u16, 1, run);
            message.copy_to(bytes);
        };
        state.rails.transmit::<true>(io, (index, &mut state.peers[index]), write, &[]);

        // The message is on its way, and the rest adds nothing to its latency.
        let payload =
            state.peers.send_state(index).outbox.count_lone(tag, len as u16, slot.take()?);
        transport.end_lone(index, payload, now, &mut state.host(io));
        if transport.needs_flush() {
            io.run_soon(state.id);
        }
        state.run_by(io, transport.deadline());
        state.corked_in = Some(io.turns());
        state.messages_sent += 1;
        if state.rails.is_resolving() {
            io.run_on_wakeup(state.id);
        }
        Some(())
    }

    #[inline(never)]
    fn queue_one<B: Gather>(
        &mut self,
        io: &mut Io,
        to: (Peer, u64),
        slot: &mut Option<B>,
    ) -> Option<Result<()>> {
        let admitted = self
            .check_reachable(to.0)
            .and_then(|before| Ok((before, self.admit(io, to, slot.as_slice())?)));
        let before = match admitted {
            Err(error) => return Some(Err(error)),
            Ok((_, Admitted::Later)) => {
                self.state.note_waiting(io, to.0.index, slot.as_mut_slice());
                return None;
            }
            Ok((before, Admitted::Packed(_))) => before,
            Ok((before, Admitted::Whole(len))) => {
                self.hand_over(io, to, len, slot.take()?);
                before
            }
        };
        self.push_out(io, to.0, before, false);
        Some(Ok(()))
    }

    /// Queues messages from the front of `batch` while there is room, until none is left but
    /// those that were packed, which the caller frees.
    pub fn send_batch<B: Gather>(
        &mut self,
        io: &mut Io,
        to: (Peer, u64),
        batch: &mut Vec<B>,
    ) -> Option<Result<()>> {
        let before = match self.check_reachable(to.0) {
            Ok(before) => before,
            Err(error) => return Some(Err(error)),
        };
        let (count, mut packed) = (batch.len(), 0);
        let mut left = VecDeque::from(std::mem::take(batch));
        let outcome = loop {
            let admitted = match &left.make_contiguous()[packed..] {
                [] => break Some(Ok(())),
                messages => self.admit(io, to, messages),
            };
            match admitted {
                Ok(Admitted::Packed(more)) => packed += more,
                Ok(Admitted::Whole(len)) => {
                    left.drain(..std::mem::take(&mut packed));
                    left.pop_front()
                        .into_iter()
                        .for_each(|whole| self.hand_over(io, to, len, whole));
                }
                Ok(Admitted::Later) => break None,
                Err(error) => break Some(Err(error)),
            }
        };
        *batch = left.into();
        if batch.len() - packed < count {
            self.push_out(io, to.0, before, true);
        }
        if packed < batch.len() {
            batch.drain(..packed);
        }
        if outcome.is_none() {
            self.state.note_waiting(io, to.0.index, batch);
        }
        outcome
    }

    /// Whether the caller is to turn the poller now.
    #[inline]
    pub fn wants_turn(&mut self) -> bool {
        self.state.burst >= ENTRIES_A_TURN && std::mem::take(&mut self.state.burst) > 0
    }

    /// Fails if nothing can be sent to `peer`, and otherwise gives the entries that are unsent.
    #[inline]
    fn check_reachable(&mut self, peer: Peer) -> Result<usize> {
        self.state.check_running()?;
        let peer = self.state.peers.check(peer)?;
        if peer.gone || std::mem::take(&mut peer.dropped) {
            let ending = peer.ending;
            return Err(self.state.error_of(ending));
        }
        Ok(peer.send.as_ref().map_or(0, |send| send.outbox.backlog.unsent()))
    }

    /// Packs what it can from the front of `messages`, which is not empty.
    #[inline]
    fn admit<B: Gather>(
        &mut self,
        io: &mut Io,
        (peer, tag): (Peer, u64),
        messages: &[B],
    ) -> Result<Admitted> {
        let (state, len, domain) = (&mut self.state, messages[0].byte_len(), io.allocator.domain());
        if !messages[0].is_admitted_by(domain) {
            return Err(Error::foreign_buffer());
        }
        check_len(len)?;
        let (room, _) = state.packet_room(peer.index);
        let send = state.peers.send_state(peer.index);
        let limit = state.settings.backlog_limit(send.is_clogged);
        if let Some((_, waiters)) = send.paused_tags.iter_mut().find(|entry| entry.0 == tag) {
            io.waiters.register_for(waiters, 0);
            return Ok(Admitted::Later);
        }
        let (backlog, longest) =
            (&mut send.outbox.backlog, PACK_LIMIT.min(Packer::<Tag>::longest(room)));
        let is_lone =
            state.corked_in != Some(io.turns()) && messages.len() == 1 && backlog.unsent() == 0;
        let add = |pack: &mut Packer<Tag>| pack.add_many(Tag(tag), messages, longest, domain).0;
        let mut packed = backlog.open_pack().map_or(0, add);
        if packed == 0 {
            if backlog.charged() >= limit {
                io.waiters.register_for(&mut send.senders, 0);
                return Ok(Admitted::Later);
            }
            // With the pool spent, a small message travels in its own buffers.
            if !is_lone
                && len <= longest
                && let Ok(Some(frame)) = io.allocator.take(room)
            {
                packed = add(backlog.start_pack(frame));
            } else if len <= state.settings.eager_limit
                || send.outbox.takes_large(tag, large_limit(io, send.is_clogged), limit)
            {
                return Ok(Admitted::Whole(len));
            } else {
                io.waiters.register_for(&mut send.large_senders, 0);
                return Ok(Admitted::Later);
            }
        }
        state.messages_sent += packed as u64;
        Ok(Admitted::Packed(packed))
    }

    #[inline]
    fn hand_over(
        &mut self,
        io: &mut Io,
        (peer, tag): (Peer, u64),
        len: usize,
        message: impl Gather,
    ) {
        let state = &mut self.state;
        let outbox = &mut state.peers.send_state(peer.index).outbox;
        state.messages_sent += 1;
        if len <= state.settings.eager_limit {
            outbox.push_message(tag, len, message);
        } else {
            state.last_id += 1;
            let direct = state.outgoing.can_carry(io, len, &message);
            outbox.push_large(tag, len, message, state.last_id, direct);
        }
        state.note_pool_use(io, len);
    }

    /// After messages were queued behind `before` unsent entries: the first of a turn leave now.
    /// Of later ones, full packets do, and the rest leaves in the next turn.
    #[inline]
    fn push_out(&mut self, io: &mut Io, peer: Peer, before: usize, ring: bool) {
        let corked = self.state.corked_in.replace(io.turns()) == Some(io.turns());
        let send = self.state.peers.send_state(peer.index);
        let new_entries = send.outbox.backlog.unsent() - before;
        if send.woken_at.take().is_some() {
            self.state.wake_sender(io, peer.index, true);
        }
        if !corked || new_entries > 0 {
            self.state.burst += new_entries;
            if corked {
                self.state.clock.follow(io)
            } else {
                self.state.clock.read()
            };
            self.transport.touch(peer.index);
            self.stage_packets(io, corked);
            if !corked || ring || self.state.rails.staged >= PACKETS_A_DOORBELL {
                self.state.rails.ring_doorbell(io);
            }
            if corked {
                self.transport.touch(peer.index);
                io.run_soon(self.state.id);
            }
        }
    }

    /// Ends when the peer has all that was queued before the first call.
    pub fn flush(
        &mut self,
        io: &mut Io,
        peer: Peer,
        Flush(point): &mut Flush,
    ) -> Option<Result<()>> {
        let usable = self.state.aborted.clone().map_or(Ok(()), Err);
        let peer = match usable.and_then(|()| self.state.peers.check(peer)) {
            Ok(peer) => peer,
            Err(error) => return Some(Err(error)),
        };
        // A later send state's loss may have hidden that of this flush's.
        let dropped = peer.dropped_serial;
        if point.map_or(peer.dropped, |(serial, _)| {
            dropped != 0 && dropped.wrapping_sub(serial) < 1 << 30
        }) {
            peer.dropped &= peer.gone;
            let ending = peer.ending;
            return Some(Err(self.state.error_of(ending)));
        }
        let Some(send) = &mut peer.send else { return Some(Ok(())) };
        io.waiters.register(&mut send.flushers);
        let (serial, mark) = *point.get_or_insert((send.serial, send.outbox.backlog.mark()));
        (serial != send.serial || send.outbox.backlog.has_passed(mark)).then_some(Ok(()))
    }

    /// Starts a ping, and gives its id.
    pub fn start_ping(&mut self, io: &mut Io, peer: Peer) -> Result<u64> {
        let state = &mut self.state;
        state.check_running()?;
        if state.peers.check(peer)?.gone {
            return Err(state.error_of(state.peers[peer.index].ending));
        }
        state.last_id += 1;
        state.pings.insert((peer.index, state.last_id), Default::default());
        self.transport.ping(peer.index, state.clock.read());
        io.run_soon(state.id);
        Ok(state.last_id)
    }

    pub fn ping_outcome(&mut self, io: &mut Io, peer: Peer, id: u64) -> Option<Result<Duration>> {
        let ping = self.state.pings.get_mut(&(peer.index, id))?;
        io.waiters.register(&mut ping.waiters);
        ping.outcome.take().or_else(|| self.state.aborted.clone().map(Err))
    }
}

#[inline]
pub fn check_len(len: usize) -> Result<()> {
    if len > MAX_MESSAGE_LEN {
        let message = format!("a message of {} is above the limit, 1 GiB", ByteSize(len));
        return Err(Error::new(ErrorKind::TooLarge, message));
    }
    Ok(())
}
