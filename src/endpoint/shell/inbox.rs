//! Messages that wait for a receive, the room that they take, and receives that wait for them.

use super::{
    super::{Peer, Received},
    peers::{Health, Peers},
    rails::PACKET_SIZE,
};
use crate::{
    Result,
    buffers::{Buffer, BufferList},
    poller::{Io, WaitList},
    proto::endpoint::{
        ALLOWANCE, Overflow, Record,
        matching::{Label, Pattern, Posted, Unexpected},
        transport::PeerIndex,
    },
};
use slab::Slab;

/// What an entry of the queue counts for, beside its bytes.
const ENTRY_CHARGE: usize = 128;

/// `count` messages of one peer and one tag, of `len` bytes each.
pub struct Run<B = Buffer> {
    pub source: Peer,
    pub tag: u64,
    /// The place of its first message among all that have arrived.
    pub order: u64,
    pub len: u32,
    pub count: u16,
    pub body: B,
}

pub enum Body {
    Bytes(Buffer),
    /// A large message, by its key among the [transfers](super::incoming::Incoming).
    Large(usize),
}

impl<B> Run<B> {
    #[inline]
    pub fn filter_map<C>(self, convert: impl FnOnce(B) -> Option<C>) -> Option<Run<C>> {
        let Self { source, tag, order, len, count, body } = self;
        Some(Run { source, tag, order, len, count, body: convert(body)? })
    }
}

impl Run {
    #[inline]
    fn wrapper(&self) -> impl Fn(Buffer) -> Received + use<> {
        let Self { source, tag, len, .. } = *self;
        move |buffers| Received { buffers, source, tag, sent_len: len, truncated: false }
    }

    /// Its one message.
    #[inline]
    pub fn into_message(mut self) -> Received {
        self.body.limit(self.len as usize);
        self.wrapper()(self.body)
    }

    /// Takes off the first of several messages.
    #[inline]
    pub fn split_first(&mut self) -> Received {
        self.count -= 1;
        self.order += 1;
        self.wrapper()(self.body.split_to(self.len as usize))
    }

    #[inline]
    pub fn append_to(mut self, messages: &mut Vec<Received>) {
        if self.count > 1 {
            let wrap = self.wrapper();
            messages.extend(self.body.split_run(self.len as usize, self.count - 1).map(wrap));
        }
        messages.push(self.into_message());
    }
}

impl Run<Body> {
    #[inline]
    fn label(&self) -> Label {
        Label { source: self.source.index.0, tag: self.tag }
    }

    #[inline]
    fn byte_len(&self) -> usize {
        if let Body::Bytes(bytes) = &self.body { bytes.len() } else { 0 }
    }

    #[inline]
    pub fn transfer(&self) -> Option<usize> {
        if let Body::Large(key) = self.body { Some(key) } else { None }
    }

    /// Its bytes, unless it is a large message.
    #[inline]
    pub fn into_ready(self) -> Option<Run> {
        self.filter_map(|body| if let Body::Bytes(bytes) = body { Some(bytes) } else { None })
    }

    /// Takes the first `most` messages off, if it has more.
    #[inline]
    fn split_front(&mut self, most: usize) -> Option<Self> {
        let count = u16::try_from(most).ok().filter(|&most| most < self.count)?;
        let Body::Bytes(bytes) = &mut self.body else { return None };
        let body = Body::Bytes(bytes.split_to(most * self.len as usize));
        let front = Self { count, body, ..*self };
        self.count -= count;
        self.order += u64::from(count);
        Some(front)
    }
}

/// A receive that was not served at once.
pub struct Receive {
    pub outcome: Option<Result<Run<Body>>>,
    /// The key of the caller's buffers, if it was called with any.
    pub own: Option<u32>,
    pub waiters: WaitList,
}

impl Receive {
    /// The transfer of the large message that it was given.
    pub fn transfer(&self) -> Option<usize> {
        self.outcome.as_ref()?.as_ref().ok()?.transfer()
    }
}

#[derive(Default)]
pub struct Inbox {
    pub posted: Posted<Receive>,
    /// The buffers that receives were called with. An entry is empty while a transfer has them.
    pub own: Slab<BufferList>,
    unexpected: Unexpected<Run<Body>>,
    /// How much of the pool they may keep.
    pool_share: usize,
    /// The messages that have arrived so far.
    pub arrived: u64,
    /// What the unexpected messages count for.
    pub charged: usize,
    limit: usize,
    overflowing: Vec<PeerIndex>,
    /// Receives that were given a large message, which is yet to be fetched.
    pub to_fetch: Vec<usize>,
}

impl Inbox {
    /// Waiting messages keep about `pool_share` bytes of the pool at most.
    pub fn new(limit: usize, pool_share: usize) -> Self {
        Self { limit, pool_share, ..Self::default() }
    }

    /// Takes new messages.
    #[inline]
    pub fn arrive(&mut self, io: &mut Io, peers: &mut Peers, run: Run<Body>) {
        self.arrived += u64::from(run.count);
        if let Some(run) = self.serve_posted(io, peers, run) {
            self.queue(io, peers, run);
        }
    }

    fn queue(&mut self, io: &Io, peers: &mut Peers, mut run: Run<Body>) {
        // Each entry may keep a whole packet's buffer.
        if self.charged.max(self.unexpected.len() * PACKET_SIZE) > self.pool_share
            && let Body::Bytes(bytes) = &mut run.body
        {
            bytes.limit(bytes.len());
            io.allocator.move_out(bytes);
        }
        self.charge(peers, &run);
        self.unexpected.push(run.label(), run.order, run);
    }

    /// Takes back what a receive had been given.
    pub fn restore(&mut self, io: &mut Io, peers: &mut Peers, run: Run<Body>) {
        if let Some(run) = self.serve_posted(io, peers, run) {
            self.charge(peers, &run);
            self.unexpected.restore(run.label(), run.order, run);
        }
    }

    /// Gives a message to each receive that waits for one, and returns the rest.
    #[inline]
    fn serve_posted(
        &mut self,
        io: &mut Io,
        peers: &mut Peers,
        mut run: Run<Body>,
    ) -> Option<Run<Body>> {
        while let Some(key) = self.posted.find(run.label()) {
            let Some(first) = run.split_front(1) else {
                if let Body::Large(_) = run.body {
                    self.to_fetch.push(key);
                }
                self.settle(io, peers, key, Ok(run));
                return None;
            };
            self.settle(io, peers, key, Ok(first));
        }
        Some(run)
    }

    /// Ends the wait of a posted receive.
    #[inline(always)]
    pub fn settle(
        &mut self,
        io: &mut Io,
        peers: &mut Peers,
        key: usize,
        outcome: Result<Run<Body>>,
    ) {
        let (pattern, receive) = self.posted.retire(key);
        if let Some(source) = pattern.source {
            peers[PeerIndex(source)].awaited -= 1;
        }
        receive.outcome = Some(outcome);
        io.waiters.notify(&mut receive.waiters);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.unexpected.is_empty()
    }

    /// The key of the oldest waiting message that `pattern` takes. If that is a large one whose
    /// sender is stalled, another peer's goes first.
    #[inline]
    pub fn find(&mut self, peers: &Peers, pattern: &Pattern) -> Option<usize> {
        let oldest = self.unexpected.find(pattern)?;
        let (_, run) = self.unexpected.get(oldest);
        let is_stalled =
            run.transfer().is_some() && peers[run.source.index].health == Health::Stalled;
        if is_stalled && pattern.source.is_none() {
            return self.find_of_responsive(peers, pattern).or(Some(oldest));
        }
        Some(oldest)
    }

    #[cold]
    pub fn find_of_responsive(&mut self, peers: &Peers, pattern: &Pattern) -> Option<usize> {
        self.unexpected.find_where(pattern, |run| peers[run.source.index].health != Health::Stalled)
    }

    #[inline]
    pub fn is_large(&mut self, key: usize) -> bool {
        self.unexpected.get(key).1.transfer().is_some()
    }

    /// Takes up to `most` of the waiting messages under `key`.
    #[inline]
    pub fn take(&mut self, peers: &mut Peers, key: usize, most: usize) -> Run<Body> {
        let (order, run) = self.unexpected.get(key);
        let (run, charge) = match run.split_front(most) {
            Some(front) => {
                *order = run.order;
                (front, 0)
            }
            None => (self.unexpected.remove(key), ENTRY_CHARGE),
        };
        self.discharge(peers, (run.source, run.tag), run.byte_len() + charge);
        run
    }

    /// Takes out the waiting messages that are `unwanted`.
    pub fn purge(
        &mut self,
        peers: &mut Peers,
        unwanted: impl Fn(&Run<Body>) -> bool,
    ) -> Vec<Run<Body>> {
        let keys = self.unexpected.keys(unwanted);
        keys.into_iter().map(|key| self.take(peers, key, usize::MAX)).collect()
    }

    #[inline]
    fn charge(&mut self, peers: &mut Peers, run: &Run<Body>) {
        let (index, charge) = (run.source.index, run.byte_len() + ENTRY_CHARGE);
        self.charged += charge;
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

    #[inline]
    fn discharge(&mut self, peers: &mut Peers, (source, tag): (Peer, u64), charge: usize) {
        self.charged -= charge;
        if let Some(peer) = peers.get(source) {
            peer.unexpected = peer.unexpected.saturating_sub(charge as u32);
        }
        if !self.overflowing.is_empty() {
            self.resume(peers, (source, tag), charge);
        }
    }

    /// Lifts the pauses that have lost their cause.
    #[cold]
    fn resume(&mut self, peers: &mut Peers, (source, tag): (Peer, u64), charge: usize) {
        if let Some(overflow) = peers.get(source).and_then(|peer| peer.overflow.as_mut()) {
            let (paused_peer, resumes_tag) = (overflow.pauses_peer(), overflow.remove(tag, charge));
            if paused_peer && !overflow.pauses_peer() {
                peers.touched.push((source.index, true));
            }
            if resumes_tag {
                peers.send_control(source.index, Record::Pause { tag, paused: false });
            }
        }
        while self.charged <= self.limit
            && let Some(index) = self.overflowing.pop()
        {
            let Some(mut overflow) = peers[index].overflow.take() else { continue };
            peers.touched.push((index, overflow.pauses_peer()));
            for tag in overflow.resume_tags() {
                peers.send_control(index, Record::Pause { tag, paused: false });
            }
        }
    }
}
