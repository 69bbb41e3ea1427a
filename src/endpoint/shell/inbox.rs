//! Messages that wait for a receive, the room that they take, and receives that wait for them.

use super::{
    super::{Peer, Received},
    peers::Peers,
    rails::PACKET_SIZE,
};
use crate::{
    Result,
    buffers::{Buffer, BufferList},
    poller::{Io, WaitList},
    proto::endpoint::{
        ALLOWANCE, Overflow, Record,
        matching::{Label, Message, Pattern, Posted, Unexpected},
        transport::PeerIndex,
    },
    sync::fill,
};
use slab::Slab;
use std::collections::VecDeque;

/// What an entry of the queue counts for, beside its bytes.
const ENTRY_CHARGE: usize = 128;

/// `count` messages of one peer and one tag, of `len` bytes each.
#[derive(Debug)]
pub struct Run {
    pub source: Peer,
    pub tag: u64,
    /// The place of its first message among all that have arrived.
    pub order: u64,
    pub len: u32,
    pub count: u16,
    /// The messages that were split off its front. It keeps their part of its buffer too.
    taken: u16,
    pub body: Body,
}

#[derive(Debug)]
pub enum Body {
    Bytes(Buffer),
    /// A large message, by the key of its [transfer](super::transfer::Transfer).
    Large(usize),
}

impl Run {
    #[inline]
    pub fn transfer(&self) -> Option<usize> {
        if let Body::Large(key) = self.body { Some(key) } else { None }
    }

    #[inline]
    fn byte_len(&self) -> usize {
        if let Body::Bytes(bytes) = &self.body { bytes.len() } else { 0 }
    }

    #[inline]
    fn taken_len(&self) -> usize {
        usize::from(self.taken) * self.len as usize
    }

    /// Takes the first `most` messages off, if it has more.
    #[inline]
    pub fn split_front(&mut self, most: usize) -> Option<Self> {
        let count = u16::try_from(most).ok().filter(|&most| most < self.count)?;
        let Body::Bytes(bytes) = &mut self.body else { return None };
        let front = Self {
            count,
            taken: 0,
            body: Body::Bytes(bytes.split_to(most * self.len as usize)),
            ..*self
        };
        (self.count, self.taken) = (self.count - count, self.taken + count);
        self.order += u64::from(count);
        Some(front)
    }

    /// Its one message.
    #[inline]
    pub fn into_message(self) -> Option<Received> {
        let Self { source, tag, len, body: Body::Bytes(mut buffers), .. } = self else {
            return None;
        };
        buffers.limit(len as usize);
        Some(Received { buffers, source, tag, sent_len: len, truncated: false })
    }

    #[inline]
    pub fn append_to(mut self, messages: &mut Vec<Received>) {
        if let Self {
            source, tag, len, count: count @ 2.., body: Body::Bytes(ref mut bytes), ..
        } = self
        {
            let wrap = |buffers| Received { buffers, source, tag, sent_len: len, truncated: false };
            messages.extend(bytes.split_run(len as usize, count - 1).map(wrap));
        }
        messages.extend(self.into_message());
    }
}

impl Message for Run {
    #[inline]
    fn label(&self) -> Label {
        Label { source: self.source.index.0, tag: self.tag }
    }

    fn order(&self) -> u64 {
        self.order
    }
}

/// A receive that was not served at once.
pub struct Receive {
    pub outcome: Option<Result<Run>>,
    /// The key of the caller's buffers, if it was called with any, unless a transfer has them.
    pub own: Option<u32>,
    pub waiters: WaitList,
}

impl Receive {
    /// The transfer of the large message that it was given.
    #[inline]
    pub fn transfer(&self) -> Option<usize> {
        self.outcome.as_ref()?.as_ref().ok()?.transfer()
    }
}

#[derive(Default)]
pub struct Inbox {
    pub posted: Posted<Receive>,
    /// The buffers that receives were called with, which would make each receive large.
    pub own: Slab<BufferList>,
    pub unexpected: Unexpected<Run>,
    /// How much of the pool they may keep.
    pool_share: usize,
    /// The messages that have arrived so far.
    pub arrived: u64,
    /// What the unexpected messages count for.
    pub charged: usize,
    /// The bytes that they keep of messages that were taken.
    taken_len: usize,
    limit: usize,
    overflowing: Vec<PeerIndex>,
    /// Receives whose large message may be due for its next step. A stale key does no harm.
    pub to_advance: VecDeque<usize>,
    /// Receives from any peer that were given a large message of a stalled one.
    pub held_up: Vec<usize>,
}

impl Inbox {
    /// Waiting messages keep about `pool_share` bytes of the pool at most.
    pub fn new(limit: usize, pool_share: usize) -> Self {
        Self { limit, pool_share, ..Self::default() }
    }

    /// Takes new messages.
    #[inline(always)]
    pub fn arrive(
        &mut self,
        io: &mut Io,
        peers: &mut Peers,
        (source, tag): (Peer, u64),
        (len, count): (u32, u16),
        body: Body,
    ) {
        let order = self.arrived;
        self.arrived += u64::from(count);
        // Built only where it goes, the run is not copied on its way there.
        let run = || Run { source, tag, order, len, count, taken: 0, body };
        match self.posted.find(Label { source: source.index.0, tag }) {
            Some(key) if count == 1 => self.settle(io, peers, key, Ok(run())),
            _ => self.share_out(io, peers, run()),
        }
    }

    /// Gives messages to the receives that wait for them, and queues the rest.
    #[inline(never)]
    fn share_out(&mut self, io: &mut Io, peers: &mut Peers, run: Run) {
        let Some(mut run) = self.serve_posted(io, peers, run) else { return };
        // Each entry may keep a whole packet's buffer.
        let kept = (self.charged + self.taken_len).max(self.unexpected.all.len() * PACKET_SIZE);
        if kept > self.pool_share
            && let Body::Bytes(bytes) = &mut run.body
        {
            bytes.limit(bytes.len());
            io.allocator.move_out(bytes);
        }
        self.charge(peers, &run);
        self.unexpected.push(run);
    }

    /// Takes back what a receive had been given.
    pub fn restore(&mut self, io: &mut Io, peers: &mut Peers, run: Run) {
        if let Some(run) = self.serve_posted(io, peers, run) {
            self.charge(peers, &run);
            self.unexpected.restore(run);
        }
    }

    /// Gives a message to each receive that waits for one, and returns the rest.
    fn serve_posted(&mut self, io: &mut Io, peers: &mut Peers, mut run: Run) -> Option<Run> {
        while let Some(key) = self.posted.find(run.label()) {
            let Some(first) = run.split_front(1) else {
                self.settle(io, peers, key, Ok(run));
                return None;
            };
            self.settle(io, peers, key, Ok(first));
        }
        Some(run)
    }

    /// Has a receive wait for no further message.
    #[inline(always)]
    pub fn retire(&mut self, peers: &mut Peers, key: usize) -> &mut Receive {
        let (was_waiting, receive) = (self.posted.retire(key), &mut self.posted.all[key]);
        if let Some(source) = receive.pattern.source.filter(|_| was_waiting) {
            peers[PeerIndex(source)].awaited -= 1;
        }
        &mut receive.state
    }

    /// Gives a receive its message, or its error.
    #[inline(always)]
    pub fn settle(&mut self, io: &mut Io, peers: &mut Peers, key: usize, outcome: Result<Run>) {
        if outcome.as_ref().is_ok_and(|run| run.transfer().is_some()) {
            self.to_advance.push_back(key);
        }
        let receive = self.retire(peers, key);
        fill(&mut receive.outcome, Some(outcome));
        io.waiters.notify(&mut receive.waiters);
    }

    /// The key of the oldest waiting message that `pattern` takes. If that is a large one whose
    /// sender is stalled, another peer's goes first.
    #[inline]
    pub fn find(&mut self, peers: &Peers, pattern: &Pattern) -> Option<usize> {
        let oldest = self.unexpected.find(pattern, |_| true)?;
        let run = &self.unexpected.all[oldest];
        if run.transfer().is_some()
            && pattern.source.is_none()
            && peers.is_stalled(run.source.index)
        {
            return self.find_of_responsive(peers, pattern).or(Some(oldest));
        }
        Some(oldest)
    }

    #[cold]
    pub fn find_of_responsive(&mut self, peers: &Peers, pattern: &Pattern) -> Option<usize> {
        self.unexpected.find(pattern, |run| !peers.is_stalled(run.source.index))
    }

    /// Takes up to `most` of the waiting messages under `key`.
    #[inline]
    pub fn take(&mut self, peers: &mut Peers, key: usize, most: usize) -> Run {
        let (run, charge) = match self.unexpected.all[key].split_front(most) {
            Some(front) => {
                self.taken_len += front.byte_len();
                (front, 0)
            }
            None => {
                let last = self.unexpected.remove(key);
                self.taken_len -= last.taken_len();
                (last, ENTRY_CHARGE)
            }
        };
        let charge = charge + run.byte_len();
        self.charged -= charge;
        if let Some(peer) = peers.get(run.source) {
            peer.unexpected = peer.unexpected.saturating_sub(charge as u32);
        }
        if !self.overflowing.is_empty() {
            self.resume(peers, run.source, run.tag, charge);
        }
        run
    }

    #[inline]
    fn charge(&mut self, peers: &mut Peers, run: &Run) {
        let (index, charge) = (run.source.index, run.byte_len() + ENTRY_CHARGE);
        self.charged += charge;
        self.taken_len += run.taken_len();
        let Some(peer) = peers.get(run.source) else { return };
        peer.unexpected = peer.unexpected.saturating_add(charge as u32);
        if self.charged > self.limit && peer.unexpected as usize > ALLOWANCE {
            let overflow = peer.overflow.get_or_insert_with(|| {
                self.overflowing.push(index);
                Box::<Overflow>::default()
            });
            if overflow.add(run.tag, charge) {
                peers.send_control(index, Record::Pause { tag: run.tag, paused: true });
            }
        }
    }

    /// Lifts the pauses that have lost their cause, as a message was taken.
    #[cold]
    fn resume(&mut self, peers: &mut Peers, source: Peer, tag: u64, charge: usize) {
        if let Some(overflow) = peers.get(source).and_then(|peer| peer.overflow.as_mut()) {
            let (paused_peer, resumes_tag) = (overflow.pauses_peer(), overflow.remove(tag, charge));
            if paused_peer && !overflow.pauses_peer() {
                peers.ack_now(source.index);
            }
            if resumes_tag {
                peers.send_control(source.index, Record::Pause { tag, paused: false });
            }
        }
        while self.charged <= self.limit
            && let Some(index) = self.overflowing.pop()
        {
            let Some(mut overflow) = peers[index].overflow.take() else { continue };
            if overflow.pauses_peer() {
                peers.ack_now(index);
            }
            for tag in overflow.resume_tags() {
                peers.send_control(index, Record::Pause { tag, paused: false });
            }
        }
    }
}
