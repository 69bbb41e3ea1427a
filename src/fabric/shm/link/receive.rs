//! Taking messages from the peer's ring into posted receives.

use super::{
    super::{
        control::Role,
        peer::{Peer, Unreachable},
        record::{GROUP_PREFIX, Header, Kind, LARGEST_MESSAGE, State, precedes},
        ring::{ACCEPTED, LAP, WORD, Words, news},
    },
    COPY_BUDGET, Link, LinkError,
    receive_state::{Assembly, Batch, Inbox, Pause, ReceiveState},
};
use crate::{
    address::{Gid, LocalKey, QueuePairAddress, QueuePairNumber},
    copy::copy_raw,
    fabric::{
        Completion, GRH_LEN, Status, WorkId,
        soft::{Landing, ReceiveQueue, synthetic_grh},
    },
};
use std::{
    sync::atomic::{
        Ordering::{Acquire, Relaxed, Release},
        fence,
    },
    time::{Duration, Instant},
};

/// How long an unreliable message may wait for a receive while it holds something up.
const STALE: Duration = Duration::from_millis(250);
/// A sender that waits for room has filled far more of the ring than this.
const ROOM_WORTH_ANNOUNCING: u64 = LAP as u64 / 8;

/// What became of one record.
enum Step {
    /// It is used up.
    Next,
    Pause(Pause),
}

impl Link {
    /// How many receives it has used up.
    #[inline]
    pub fn accepted(&self) -> u32 {
        self.receiving.accepted
    }

    /// Notes whether it is listed as starved, and returns whether it was.
    pub fn set_starved(&mut self, starved: bool) -> bool {
        std::mem::replace(&mut self.receiving.starved, starved)
    }

    /// Delivers messages, given the peer's state as it was read before. Returns whether it got
    /// anywhere, and why it paused. The peer hears of it in [`Self::report_progress`].
    pub fn receive(
        &mut self,
        state: State,
        peer: &Peer,
        inbox: &mut Inbox<'_>,
        batch: &mut Batch<'_>,
    ) -> Result<(bool, Pause), LinkError> {
        let connected = self.is_connected();
        let plain = connected && state == State::Open;
        let (mut worked, mut budget) = (false, COPY_BUDGET);
        let pause = loop {
            if plain && self.receiving.assembly.is_none() {
                worked |= self.receive_small(inbox.receives, batch);
            }
            let Some((at, room)) = self.receiving.reader.peek(&self.halves.other)? else {
                break Pause::Drained;
            };
            if batch.is_full() || budget == 0 {
                break Pause::Busy;
            }
            let header = Header::decode(self.halves.other.load(at, Relaxed), room)?;
            let body = at + WORD;
            let step = match (header.kind, self.receiving.assembly.is_some(), self.pairing.role) {
                (Kind::Whole | Kind::Written | Kind::Begin, false, _) if connected => {
                    self.begin_message(header, body, state, inbox.receives, batch)?
                }
                (Kind::Piece | Kind::Reference, true, _) => {
                    self.continue_message(header, body, peer, &mut budget, batch)?
                }
                (Kind::Datagram | Kind::GroupDatagram, _, Role::DatagramReceiver) => {
                    self.receive_datagram(header, body, state, peer.gid, inbox, batch)?
                }
                _ => return Err("a record is out of place".into()),
            };
            if let Step::Pause(pause) = step {
                break pause;
            }
            self.receiving.reader.advance(header.size());
            (worked, budget) = (true, budget.saturating_sub(header.size()));
        };
        Ok((worked, pause))
    }

    /// Takes a receive. `Ok(false)` says to drop the message, which only one that `expires` does.
    fn take_receive(&mut self, receives: &mut ReceiveQueue, expires: bool) -> Result<bool, Pause> {
        if receives.take(&mut self.receiving.landing) {
            self.receiving.starved_since = None;
            return Ok(true);
        }
        if expires {
            let now = Instant::now();
            let end = *self.receiving.starved_since.get_or_insert(now) + STALE;
            if end <= now {
                return Ok(false);
            }
            self.deadline = Some(end);
        }
        Err(Pause::Starved)
    }

    /// Fails the receive that was just taken unless it holds `len` bytes.
    fn expect_room(&self, len: usize, batch: &mut Batch<'_>) -> Result<(), LinkError> {
        let Landing { id, capacity, .. } = self.receiving.landing;
        if len <= capacity {
            return Ok(());
        }
        let (status, queue_number) = (Status::LOCAL_LENGTH, self.pairing.local.number);
        batch.push(Completion { id, status, queue_number, ..Completion::default() });
        Err(LinkError::Refused)
    }

    fn begin_message(
        &mut self,
        header: Header,
        body: usize,
        state: State,
        receives: &mut ReceiveQueue,
        batch: &mut Batch<'_>,
    ) -> Result<Step, LinkError> {
        let withdrawn = match state {
            State::Closed { completed, .. } => !precedes(self.receiving.accepted, completed),
            _ => state == State::Closing && header.kind == Kind::Begin,
        };
        if withdrawn {
            return Ok(Step::Pause(Pause::Drained));
        }
        let len = match header.kind {
            Kind::Whole => header.len as u64,
            _ => self.halves.other.load(body, Relaxed),
        };
        if len > LARGEST_MESSAGE as u64 || (len == 0 && header.kind == Kind::Begin) {
            return Err("a message has an impossible length".into());
        }
        let len = len as usize;
        let lands = match self.take_receive(receives, self.pairing.role == Role::Unreliable) {
            Ok(lands) => lands,
            Err(pause) => return Ok(Step::Pause(pause)),
        };
        if lands && header.kind != Kind::Written {
            self.expect_room(len, batch)?;
        }
        if header.kind == Kind::Begin {
            self.receiving.assembly =
                Some(Assembly { first: header, len, left: len, copied: 0, searched: false, lands });
            return Ok(Step::Next);
        }
        if lands && header.kind == Kind::Whole {
            // SAFETY: the receive was just taken, and the body lies in the segment.
            unsafe { self.receiving.landing.write(self.halves.other.bytes(body, len), len) };
        }
        self.end_message(header, len, lands, batch);
        Ok(Step::Next)
    }

    fn continue_message(
        &mut self,
        header: Header,
        body: usize,
        peer: &Peer,
        budget: &mut usize,
        batch: &mut Batch<'_>,
    ) -> Result<Step, LinkError> {
        let ReceiveState { assembly: Some(assembly), landing, .. } = &mut self.receiving else {
            return Ok(Step::Next);
        };
        let other = &self.halves.other;
        let (from, len) = if header.kind == Kind::Piece {
            (other.bytes(body, header.len), header.len)
        } else {
            let (name, address) = (other.load(body, Relaxed), other.load(body + WORD, Relaxed));
            let len = (name >> 32) as usize;
            match peer.reach(LocalKey::new(name as u32), address, len) {
                _ if !self.halves.peer_is_open() => return Ok(Step::Pause(Pause::Drained)),
                Ok(from) => (from, len),
                Err(Unreachable::Unknown) if peer.lost => return Ok(Step::Pause(Pause::Drained)),
                // The arena was in the socket before the record was in the ring.
                Err(Unreachable::Unknown) if !std::mem::replace(&mut assembly.searched, true) => {
                    self.lacks_arena = true;
                    return Ok(Step::Pause(Pause::Busy));
                }
                Err(_) => return Err("a message lies outside its shared memory".into()),
            }
        };
        assembly.searched = false;
        let Some(rest) = len.checked_sub(assembly.copied).filter(|&rest| rest <= assembly.left)
        else {
            return Err("a message is longer than it said".into());
        };
        let step = rest.min(*budget);
        if assembly.lands {
            // SAFETY: the receive has not completed, and `from` is mapped for `len` bytes.
            unsafe { landing.write(from.add(assembly.copied), step) };
        }
        // A sender that has begun to close may have reused its buffer during the copy.
        fence(Acquire);
        if header.kind == Kind::Reference && !self.halves.peer_is_open() {
            return Ok(Step::Pause(Pause::Drained));
        }
        (*budget, assembly.left) = (*budget - step, assembly.left - step);
        if step < rest {
            assembly.copied += step;
            return Ok(Step::Pause(Pause::Busy));
        }
        assembly.copied = 0;
        if let Some(whole) = self.receiving.assembly.take_if(|assembly| assembly.left == 0) {
            self.end_message(whole.first, whole.len, whole.lands, batch);
        }
        Ok(Step::Next)
    }

    fn end_message(&mut self, header: Header, len: usize, lands: bool, batch: &mut Batch<'_>) {
        let receiving = &mut self.receiving;
        if lands {
            batch.push(completion(receiving.landing.id, self.pairing.local.number, header, len));
        }
        receiving.accepted = receiving.accepted.wrapping_add(1);
        receiving.awaited |= header.flags & Header::UNAWAITED == 0;
    }

    fn receive_datagram(
        &mut self,
        header: Header,
        body: usize,
        state: State,
        source: Gid,
        inbox: &mut Inbox<'_>,
        batch: &mut Batch<'_>,
    ) -> Result<Step, LinkError> {
        let word = |index: usize| self.halves.other.load(body + index * WORD, Relaxed);
        let (prefix, destination, wanted) = if header.kind == Kind::Datagram {
            (header.qkey_len(), inbox.address.gid, true)
        } else {
            let group = Gid::from_bytes(zerocopy::transmute!([word(1), word(2)]));
            (GROUP_PREFIX, group, inbox.groups.iter().any(|member| member.group == group))
        };
        let len = header.len - prefix;
        if !wanted || !self.admits_datagram(header, body, prefix, inbox.address) {
            return Ok(Step::Next);
        }
        let (payload, grh) =
            (self.halves.other.bytes(body + prefix, len), synthetic_grh(source, destination, len));
        // What a sender left behind must not be kept for ever.
        match self.take_receive(inbox.receives, state != State::Open || self.lost.is_some()) {
            Ok(true) => self.expect_room(GRH_LEN + len, batch)?,
            Ok(false) => return Ok(Step::Next),
            Err(pause) => return Ok(Step::Pause(pause)),
        }
        let landing = &mut self.receiving.landing;
        // SAFETY: the receive was just taken, and the payload lies in the segment.
        unsafe {
            landing.write(grh.as_ptr(), GRH_LEN);
            landing.write(payload, len);
        }
        batch.push(self.datagram_completion(self.receiving.landing.id, header, len));
        Ok(Step::Next)
    }

    /// Delivers the next record of an open peer if that is a sound datagram and has a plain receive.
    #[inline(always)]
    pub fn receive_one_datagram(
        &mut self,
        source: Gid,
        address: &QueuePairAddress,
        receives: &mut ReceiveQueue,
    ) -> Option<Completion> {
        let other = &self.halves.other;
        let (at, room) = self.receiving.reader.peek(other).ok()??;
        let header = Header::decode_datagram(other.load(at, Relaxed), room)?;
        let (prefix, len) = (header.qkey_len(), header.len - header.qkey_len());
        self.admits_datagram(header, at + WORD, prefix, address).then_some(())?;
        let receive = receives.take_plain(GRH_LEN + len)?;
        let (payload, to) = (other.bytes(at + WORD + prefix, len), receive.sge.as_ptr());
        // SAFETY: the receive holds both, and the payload lies in the segment.
        unsafe {
            to.cast::<[u8; GRH_LEN]>().write(synthetic_grh(source, address.gid, len));
            copy_raw(payload, to.add(GRH_LEN), len);
        }
        self.receiving.reader.advance(header.size());
        self.receiving.starved_since = None;
        Some(self.datagram_completion(receive.id, header, len))
    }

    /// Whether a datagram has the Q_Key of `address` and fits its MTU. Its payload begins `prefix`
    /// bytes into its `body`.
    #[inline(always)]
    fn admits_datagram(
        &self,
        header: Header,
        body: usize,
        prefix: usize,
        address: &QueuePairAddress,
    ) -> bool {
        let qkey = if prefix == 0 {
            header.immediate
        } else {
            self.halves.other.load(body, Relaxed) as u32
        };
        qkey == address.qkey.get() && header.len - prefix <= address.mtu.bytes()
    }

    #[inline(always)]
    fn datagram_completion(&self, id: WorkId, header: Header, len: usize) -> Completion {
        let plain = completion(id, self.pairing.local.number, header, GRH_LEN + len);
        let flags = plain.flags | Completion::HAS_GRH;
        Completion { flags, source_number: self.pairing.remote.number, ..plain }
    }

    #[inline]
    pub(super) fn acknowledge(&self) {
        self.halves.own.store(ACCEPTED, self.receiving.accepted.into(), Release);
    }

    /// Whether the peer can be waiting for an acknowledgement, or for room.
    #[inline]
    pub fn owes_report(&self) -> bool {
        let ReceiveState { awaited, reader, announced, .. } = self.receiving;
        awaited || reader.position() - announced >= ROOM_WORTH_ANNOUNCING
    }

    /// Acknowledges messages and frees their room.
    pub fn report_progress(&mut self, peer: &Peer) {
        let receiving = &mut self.receiving;
        (receiving.awaited, receiving.announced) = (false, receiving.reader.position());
        receiving.reader.release(&self.halves.own);
        self.acknowledge();
        self.halves.announce(peer, news::PROGRESS);
    }
}

#[inline]
pub(super) fn completion(
    id: WorkId,
    queue_number: QueuePairNumber,
    header: Header,
    len: usize,
) -> Completion {
    const RECEIVED: u32 = 128;
    Completion {
        id,
        opcode: if header.kind == Kind::Written { Completion::WRITTEN } else { RECEIVED },
        len: len as u32,
        immediate: header.immediate.to_be(),
        queue_number,
        flags: if header.flags & Header::IMMEDIATE != 0 { Completion::HAS_IMMEDIATE } else { 0 },
        ..Completion::default()
    }
}
