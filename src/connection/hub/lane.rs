//! Large messages. They go over a second queue pair, the lane, which is made on first need.
//!
//! The sender announces a length. The receiver posts one buffer of that size on the lane and pulls,
//! and the sender sends from the caller's buffers. No remote key is involved.

use super::{Around, Link, link::create_queue, outbox::Parts};
use crate::{
    Error, ErrorKind, Result,
    address::QueuePairAddress,
    connection::protocol::{Frame, MAX_PULLS, Violation},
    memory::{Buffer, SharedBuffer},
    poller::{Engine, OperationKey, QueueKey, QueueSettings},
};
use bytes::Buf;
use std::{collections::VecDeque, sync::Arc};

/// A large message on its way out.
pub(super) struct Outbound {
    parts: Parts,
    /// The first part that is not sent yet.
    next: usize,
    pub len: usize,
}

impl Outbound {
    pub fn new(parts: Parts, len: usize) -> Self {
        Self { parts, next: 0, len }
    }

    pub fn announcement(&self, in_parts: bool) -> Frame {
        Frame::Large { len: self.len as u32, in_parts }
    }

    pub fn is_sent(&self) -> bool {
        self.next == self.parts.len()
    }

    pub fn next_piece(&mut self, most: usize) -> SharedBuffer {
        let part = &mut self.parts[self.next];
        let piece = part.slice(..most.min(part.len()));
        part.advance(piece.len());
        self.next += usize::from(part.is_empty());
        piece
    }

    fn next_list(&mut self, most: usize) -> Parts {
        if self.next == 0 && self.parts.len() <= most {
            return std::mem::take(&mut self.parts);
        }
        let list: Parts = self.parts[self.next..].iter().take(most).cloned().collect();
        self.next += list.len();
        list
    }
}

/// A large message on its way in.
struct Inbound {
    len: usize,
    in_parts: bool,
    /// The receive for the rest of it.
    receive: Option<OperationKey>,
    /// What has arrived of it.
    front: Option<Buffer>,
}

pub(super) struct Lane {
    settings: Arc<QueueSettings>,
    pub queue: Option<QueueKey>,
    /// The buffer in which its address will go to the peer.
    address_buffer: Option<Buffer>,
    address_sent: bool,
    peer_known: bool,

    /// Announced, and not yet pulled in full.
    unpulled: VecDeque<Outbound>,
    /// Messages that were ever queued for it, and those that are posted in full.
    pub accepted: u64,
    pub dispatched: u64,
    pub posted: u64,

    /// Announced and unread. Up to `landed` they are complete, and up to `pulled` have a buffer.
    inbound: VecDeque<Inbound>,
    landed: usize,
    pulled: usize,
    pub fetched_bytes: usize,
    /// Receives that the peer has not been told of.
    unsaid_pulls: u16,
    /// The reader waits for the first, which is then fetched whatever it costs.
    wanted: bool,
}

impl Lane {
    pub fn new(settings: Arc<QueueSettings>, address_buffer: Option<Buffer>) -> Self {
        Self {
            settings,
            queue: None,
            address_buffer,
            address_sent: false,
            peer_known: false,
            unpulled: VecDeque::new(),
            accepted: 0,
            dispatched: 0,
            posted: 0,
            inbound: VecDeque::new(),
            landed: 0,
            pulled: 0,
            fetched_bytes: 0,
            unsaid_pulls: 0,
            wanted: false,
        }
    }

    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.queue.is_some()
    }

    pub fn succeeded(&self, engine: &Engine) -> u64 {
        self.queue.map_or(0, |queue| engine.sends_succeeded(queue))
    }

    pub fn has_sent_all(&self, engine: &Engine) -> bool {
        self.unpulled.is_empty() && self.succeeded(engine) == self.posted
    }

    pub fn expect(&mut self, len: usize, in_parts: bool) {
        self.inbound.push_back(Inbound { len, in_parts, receive: None, front: None });
    }

    /// Whether an announced message has no buffer yet.
    pub fn has_unfetched(&self) -> bool {
        self.pulled < self.inbound.len()
    }

    pub fn is_fetching(&self) -> bool {
        self.landed < self.pulled
    }

    pub fn discard_unpulled(&mut self) {
        self.unpulled = VecDeque::new();
    }

    pub fn rest(&mut self) {
        self.unpulled.shrink_to_fit();
        self.inbound.shrink_to_fit();
    }

    pub fn destroy(self, engine: &mut Engine) {
        self.queue.into_iter().for_each(|queue| engine.close_queue(queue));
    }
}

impl Link {
    /// Makes the lane unless there is one. If that fails, so does the link.
    pub(super) fn open_lane(&mut self, around: &mut Around<'_>) -> Option<QueueKey> {
        if self.lane.queue.is_none() {
            let settings =
                QueueSettings { beside: Some(self.main), ..(*self.lane.settings).clone() };
            match create_queue(around, self.key, settings) {
                Ok(queue) => self.lane.queue = Some(queue),
                Err(error) => around.engine.fail(self.main, error),
            }
            crate::log::debug!(peer = ?self.addresses.peer, "opening a lane for large messages");
            self.send_lane_address(around);
        }
        self.lane.queue
    }

    fn send_lane_address(&mut self, around: &mut Around<'_>) {
        let Some(queue) = self.lane.queue else { return };
        let take = || around.engine.allocator().take(QueuePairAddress::WIRE_LEN).ok().flatten();
        let Some(mut buffer) = self.lane.address_buffer.take().or_else(take) else {
            return self.starve(around);
        };
        buffer.extend_from_slice(&around.engine.address(queue).to_wire());
        self.post(around, Frame::Lane, buffer);
        self.lane.address_sent = true;
    }

    pub(super) fn on_lane_address(
        &mut self,
        around: &mut Around<'_>,
        payload: &[u8],
    ) -> Result<(), Violation> {
        let address = payload.try_into().ok().and_then(QueuePairAddress::from_wire);
        let address = address.filter(|_| !self.plain && !self.lane.peer_known);
        let address = address.ok_or(Violation("a lane's address that is wrong or not due"))?;
        self.lane.peer_known = true;
        if around.engine.failure(self.main).is_none()
            && let Some(queue) = self.open_lane(around)
            && let Err(error) = around.engine.connect(queue, &address)
        {
            around.engine.fail(self.main, error);
        }
        Ok(())
    }

    pub(super) fn announce(&mut self, around: &mut Around<'_>, message: Outbound) {
        self.open_lane(around);
        let in_parts = message.parts.len() > self.lane.settings.spec.send_segments;
        self.post_data(around, message.announcement(in_parts), ());
        self.lane.unpulled.push_back(message);
    }

    pub(super) fn on_pull(&mut self, around: &mut Around<'_>) -> Result<(), Violation> {
        let lane = &mut self.lane;
        let (Some(message), true) = (lane.unpulled.front_mut(), lane.peer_known) else {
            return Err(Violation("a pull for a message that was not announced"));
        };
        let Some(queue) = lane.queue else { return Ok(()) };
        // Those on the device may have arrived without this end knowing yet.
        let most = (MAX_PULLS + lane.settings.spec.send_depth) as u64;
        if lane.posted - around.engine.sends_succeeded(queue) >= most {
            return Err(Violation("pulls for messages that it does not take"));
        }
        lane.posted += 1;
        let list = message.next_list(lane.settings.spec.send_segments);
        if let Err(failed) = around.engine.send_detached(queue, list) {
            around.engine.fail(queue, failed.into());
        }
        if message.is_sent() {
            let len = message.len;
            lane.unpulled.pop_front();
            lane.dispatched += 1;
            self.unqueue(around, len);
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn run_lane(&mut self, around: &mut Around<'_>) {
        let Some(queue) = self.lane.queue else { return };
        let outcome = self.land(around, queue).and_then(|()| self.fetch(around, queue));
        if self.failure.is_some() {
            // A receive that failed ends the reader's wait.
            return around.engine.notify(&mut self.inbox.readers);
        }
        // A peer that leaves closes both queue pairs, and the main one may have more to deliver.
        let lost =
            around.engine.failure(queue).filter(|cause| cause.kind() != ErrorKind::Disconnected);
        if let Some(error) = lost.cloned().or(outcome.err()) {
            return self.fail(around, error);
        }
        if !self.lane.address_sent {
            self.send_lane_address(around);
        }
        if self.lane.address_sent && self.lane.unsaid_pulls > 0 && !self.inbox.is_stopped() {
            let pulls = std::mem::take(&mut self.lane.unsaid_pulls);
            self.post(around, Frame::Pull(pulls), ());
        }
    }

    /// Takes the receives that are done. One that failed leaves its message without a buffer.
    fn land(&mut self, around: &mut Around<'_>, queue: QueueKey) -> Result<()> {
        let lane = &mut self.lane;
        while let Some(message) = lane.inbound.get_mut(lane.landed)
            && let Some(receive) = message.receive
            && let Some(outcome) = around.engine.take_received::<Buffer>(receive)
        {
            message.receive = None;
            let Ok(landed) = outcome else { break };
            let mut part = landed.buffers;
            let short = part.len() < part.capacity();
            if short && (!message.in_parts || part.is_empty()) {
                return Err(Violation("a large message that is shorter than announced").into());
            }
            let rest = short.then(|| part.split_off(part.len()));
            match &mut message.front {
                Some(front) => front.try_unsplit(part).expect("the parts of one buffer"),
                None => message.front = Some(part),
            }
            if let Some(rest) = rest {
                message.receive = around.engine.receive_into(queue, None, rest).ok();
                // A peer can send part after part while no pull is said.
                lane.unsaid_pulls = lane.unsaid_pulls.saturating_add(1);
            } else {
                lane.landed += 1;
                around.engine.notify(&mut self.inbox.readers);
            }
        }
        if self.inbox.is_stopped() {
            while self.take_landed(around).is_some() {}
        }
        Ok(())
    }

    /// Posts buffers for announced messages, as far as the allowance or the reader's wish goes.
    fn fetch(&mut self, around: &mut Around<'_>, queue: QueueKey) -> Result<()> {
        let connected = self.lane.peer_known && around.engine.is_ready(queue);
        if !connected || self.failure.is_some() || self.inbox.is_stopped() {
            return Ok(());
        }
        let lane = &mut self.lane;
        while let Some(&Inbound { len, .. }) = lane.inbound.get(lane.pulled) {
            let under_way = lane.pulled - lane.landed;
            // The receives for a message's later parts must come next in the queue.
            let blocked = under_way > 0 && lane.inbound[lane.pulled - 1].in_parts;
            let needed = lane.wanted && lane.pulled == 0;
            let allowed =
                !around.commons.dry && around.commons.fetched.allows(lane.fetched_bytes, len);
            if blocked || under_way == lane.settings.spec.receive_depth || !(needed || allowed) {
                break;
            }
            let buffer = match around.engine.allocator().take(len) {
                Ok(Some(buffer)) => buffer,
                Err(error) if needed => return Err(error),
                _ => {
                    self.starve(around);
                    break;
                }
            };
            let Ok(receive) = around.engine.receive_into(queue, None, buffer) else { break };
            lane.inbound[lane.pulled].receive = Some(receive);
            lane.pulled += 1;
            lane.unsaid_pulls = lane.unsaid_pulls.saturating_add(1);
            lane.fetched_bytes += len;
            around.commons.fetched.used += len;
        }
        Ok(())
    }

    fn take_landed(&mut self, around: &mut Around<'_>) -> Option<Buffer> {
        let lane = &mut self.lane;
        lane.landed = lane.landed.checked_sub(1)?;
        (lane.pulled, lane.wanted) = (lane.pulled - 1, false);
        let message = lane.inbound.pop_front()?;
        if !self.inbox.is_stopped() {
            lane.fetched_bytes -= message.len;
            around.commons.fetched.used -= message.len;
        }
        message.front
    }

    /// The large message that the reader has come to, or why it will never arrive.
    pub(super) fn take_large(&mut self, around: &mut Around<'_>) -> Option<Result<Buffer, Error>> {
        let message = self.take_landed(around);
        let asks = message.is_none() && !std::mem::replace(&mut self.lane.wanted, true);
        if self.lane.has_unfetched() && (asks || message.is_some()) {
            self.wake(around);
            // Fetching goes on while the reader is busy with this one.
            self.wants_turn = message.is_some() && self.lane.landed == 0;
        }
        let under_way = self.lane.inbound.front().is_some_and(|next| next.receive.is_some());
        message.map(Ok).or_else(|| self.failure.clone().filter(|_| !under_way).map(Err))
    }
}
