//! What the calls that send and flush do under the lock.

use super::{super::Peer, peers::History, rails::HEAD_SIZE, state::Shell};
use crate::{
    Error, ErrorKind, Failed, Result,
    address::Mtu,
    buffers::Gather,
    copy::prefetch_for_write,
    error::ByteSize,
    poller::Io,
    proto::{
        Label, Mark, Packer, SOCKET_BUFFER,
        endpoint::{
            MAX_MESSAGE_LEN, PACK_LIMIT, RUN_LEN, Tag,
            transport::{PeerIndex, wire::DATA_HEADER_LEN},
        },
    },
};
use std::collections::VecDeque;

/// Sends that follow one another ring the doorbell once for so many packets.
const PACKETS_A_DOORBELL: usize = 8;
/// A sender that never has to wait turns the poller after so many entries, to hear their acks.
const ENTRIES_A_TURN: usize = 32;
/// The longest message that fits into a packet's head.
const MAX_INLINE: usize = HEAD_SIZE - DATA_HEADER_LEN - RUN_LEN;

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
        if self.corked_in != Some(io.turns()) && self.send_lone(io, to, slot).is_some() {
            return Some(Ok(()));
        }
        match self.queue_one(io, to, slot).transpose()? {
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
        let (message, peer) = (slot.as_ref()?, self.peers.get(to)?);
        let is_usual = !peer.history.has_untold_loss
            && self.closing.refusal.is_none()
            && message.is_admitted_by(io.allocator.domain());
        let len = message.byte_len();
        (len <= MAX_INLINE && is_usual && self.rails.has_room()).then_some(())?;
        self.follow_clock(io);
        let head = self.peers.begin_lone(
            to.index,
            #[inline(always)]
            |work| {
                work.outbox.is_empty()
                    && work.paused_tags.is_empty()
                    && work.outbox.backlog.charged() < self.settings.send_backlog
                    && work.woken_at.is_none()
            },
        )?;
        let packet = self.rails.next_head().grow(DATA_HEADER_LEN + RUN_LEN + len);
        let (front, run) = packet.split_at_mut(DATA_HEADER_LEN);
        front.copy_from_slice(head.bytes());
        Tag(tag).write_header(len as u16, 1, run);
        message.copy_to(&mut run[RUN_LEN..]);
        self.rails.transmit::<true>(io, (to.index, &mut self.peers[to.index]), &[]);
        self.peers.end_lone(to.index, |work| work.outbox.count_lone(tag, len as u16, slot.take()));
        self.take_changes(io);
        self.corked_in = Some(io.turns());
        self.counters.messages_sent += 1;
        Some(())
    }

    #[inline(never)]
    fn queue_one<B: Gather>(
        &mut self,
        io: &mut Io,
        to: (Peer, u64),
        slot: &mut Option<B>,
    ) -> Result<Option<()>> {
        let before = self.begin_queueing(io, to.0)?;
        match self.admit(io, to, slot.as_slice())? {
            Admitted::Packed(_) => {}
            Admitted::Whole(len) => {
                slot.take().into_iter().for_each(|it| self.hand_over(io, to, len, it))
            }
            Admitted::Later => {
                self.note_waiting(io, to.0.index, slot.as_mut_slice());
                return Ok(None);
            }
        }
        self.push_out(io, to.0.index, before);
        Ok(Some(()))
    }

    /// Queues messages from the front of `batch` while there is room, until none is left but
    /// those that were packed, which the caller frees.
    pub fn send_batch<B: Gather>(
        &mut self,
        io: &mut Io,
        to: (Peer, u64),
        batch: &mut Vec<B>,
    ) -> Option<Result<()>> {
        let before = match self.begin_queueing(io, to.0) {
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
            self.push_out(io, to.0.index, before);
        }
        if packed < batch.len() {
            batch.drain(..packed);
        }
        if outcome.is_none() {
            self.note_waiting(io, to.0.index, batch);
        }
        outcome
    }

    /// Whether the caller is to turn the poller now.
    #[inline]
    pub fn wants_turn(&mut self) -> bool {
        self.burst >= ENTRIES_A_TURN && std::mem::take(&mut self.burst) > 0
    }

    /// Fails if nothing can be sent to `peer`, and otherwise gives its backlog's unsent entries and charge.
    #[inline]
    fn begin_queueing(&mut self, io: &Io, peer: Peer) -> Result<(usize, usize)> {
        self.check_running()?;
        let history = self.peers.history(peer)?;
        if history.is_gone || std::mem::take(&mut history.has_untold_loss) {
            let ending = history.ending;
            return Err(self.error_of(ending));
        } else if self.corked_in != Some(io.turns()) {
            // The peer's time-out may start now.
            self.read_clock();
        }
        let backlog = &self.peers.work(peer.index).outbox.backlog;
        Ok((backlog.unsent(), backlog.charged()))
    }

    /// Packs what it can from the front of `messages`, which is not empty.
    #[inline]
    fn admit<B: Gather>(
        &mut self,
        io: &mut Io,
        (peer, tag): (Peer, u64),
        messages: &[B],
    ) -> Result<Admitted> {
        let (len, domain) = (messages[0].byte_len(), io.allocator.domain());
        if !messages[0].is_admitted_by(domain) {
            return Err(Error::foreign_buffer());
        }
        check_len(len)?;
        let (room, _) = self.rails.room(&self.peers[peer.index]);
        let work = self.peers.work(peer.index);
        let limit = self.settings.backlog_limit(work.is_clogged);
        if let Some((_, waiters)) = work.paused_tags.iter_mut().find(|entry| entry.0 == tag) {
            io.waiters.register_for(waiters, 0);
            return Ok(Admitted::Later);
        }
        let (backlog, longest) =
            (&mut work.outbox.backlog, PACK_LIMIT.min(Packer::<Tag>::longest(room)));
        let is_lone =
            self.corked_in != Some(io.turns()) && messages.len() == 1 && backlog.unsent() == 0;
        let add = |pack: &mut Packer<Tag>| pack.add_many(Tag(tag), messages, longest, domain).0;
        let mut packed = backlog.open_pack().map_or(0, add);
        if packed == 0 {
            if backlog.charged() >= limit {
                io.waiters.register_for(&mut work.senders, 0);
                return Ok(Admitted::Later);
            }
            // With the pool spent, a small message travels in its own buffers.
            if !is_lone
                && len <= longest
                && let Ok(Some(frame)) = io.allocator.take(room)
            {
                if work.guard.is_some() {
                    // A peer that copies from the pool has the frame's cache lines. Left to the stores,
                    // they would come back a few at a time.
                    (0..room)
                        .step_by(64)
                        .for_each(|at| prefetch_for_write(frame.as_ptr().wrapping_add(at)));
                }
                (packed, work.pack_len) = (add(backlog.start_pack(frame)), room);
            } else if len <= self.settings.eager_limit
                || work.outbox.takes_large(tag, large_limit(io, work.is_clogged), limit)
            {
                return Ok(Admitted::Whole(len));
            } else {
                io.waiters.register_for(&mut work.large_senders, 0);
                return Ok(Admitted::Later);
            }
        }
        self.counters.messages_sent += packed as u64;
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
        let outbox = &mut self.peers.work(peer.index).outbox;
        self.counters.messages_sent += 1;
        if len <= self.settings.eager_limit {
            outbox.push_message(tag, len, message);
        } else {
            let direct = self.channels.can_carry(io, len, &message);
            outbox.push_large(tag, len, message, self.counters.messages_sent, direct);
        }
        self.note_pool_use(io, len);
    }

    /// After messages have joined a backlog that had so many `entries` and so much `charged`: the first
    /// of a turn leave now. Later ones leave when they fill enough packets, or in the next turn.
    #[inline]
    fn push_out(&mut self, io: &mut Io, index: PeerIndex, (entries, charged): (usize, usize)) {
        let corked = self.corked_in.replace(io.turns()) == Some(io.turns());
        let work = self.peers.work(index);
        let backlog = &work.outbox.backlog;
        let (entries, bytes) = (backlog.unsent() - entries, backlog.charged() - charged);
        if work.woken_at.take().is_some() {
            self.wake_waiters(io, index, true);
        }
        if !corked || entries > 0 {
            self.peers.touch(index);
            self.burst += entries;
            self.corked_packets += entries.max(bytes / Mtu::MAX.bytes());
        }
        if !corked || self.corked_packets >= PACKETS_A_DOORBELL {
            self.corked_packets = 0;
            self.stage_packets(io, corked);
            self.rails.ring_doorbell(io);
        }
    }

    /// Wakes the flushes, and one send if the backlog has room. Once accepted, that wakes the next.
    pub fn wake_waiters(&mut self, io: &mut Io, index: PeerIndex, large: bool) {
        let (now, work) = (self.peers.now(), self.peers.work(index));
        io.waiters.notify(&mut work.flushers);
        let has_room = work.outbox.backlog.charged() < self.settings.backlog_limit(work.is_clogged);
        let woke = (has_room && io.waiters.notify_one(&mut work.senders))
            | (large && io.waiters.notify_one(&mut work.large_senders));
        if woke {
            work.woken_at.get_or_insert(now);
            self.schedule_review(io);
        }
    }

    /// Ends when the peer has all that was queued before the first call, which sets `point`.
    pub fn flush(
        &mut self,
        io: &mut Io,
        peer: Peer,
        point: &mut Option<(History, Mark)>,
    ) -> Result<Option<()>> {
        self.check_intact()?;
        let history = self.peers.history(peer)?;
        let now = *history;
        if point.map_or(now.has_untold_loss, |(before, _)| before.losses != now.losses) {
            history.has_untold_loss &= now.is_gone;
            return Err(self.error_of(now.ending));
        }
        let Some(active) = self.peers.active(peer.index) else { return Ok(Some(())) };
        io.waiters.register(&mut active.work.flushers);
        let backlog = &active.work.outbox.backlog;
        let (before, mark) = *point.get_or_insert((now, backlog.mark()));
        active.work.has_waiters = true;
        Ok((before.outboxes != now.outboxes || backlog.has_passed(mark)).then_some(()))
    }
}

/// The bytes of large messages that may wait for one peer.
fn large_limit(io: &Io, is_clogged: bool) -> usize {
    (io.allocator.limit() / 4).max(if is_clogged { SOCKET_BUFFER } else { 0 })
}

#[inline]
pub fn check_len(len: usize) -> Result<()> {
    if len > MAX_MESSAGE_LEN {
        let message = format!("a message of {} is above the limit, 1 GiB", ByteSize(len));
        return Err(Error::new(ErrorKind::TooLarge, message));
    }
    Ok(())
}
