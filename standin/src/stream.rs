//! iWARP's data path. A send or a WRITE completes when TCP has its bytes, and arrives later.
//!
//! Nothing is retried and nothing times out. What the responder cannot take ends the connection.

use crate::{
    abi::{CmId, Qp, completed, event, send_flag, state, status, verb},
    handle::Handle,
    port::Port,
    profile::{Link, Order},
    wire::{Access, Arrival, Setback},
    world::World,
};
use std::collections::VecDeque;

/// What TCP takes before a send has to wait.
const SOCKET_BUFFER: usize = 256 << 10;

pub struct Stream {
    id: Handle<CmId>,
    peer: Handle<Qp>,
    /// Written, and not yet at the peer. Each has its length.
    segments: VecDeque<(Segment, usize)>,
}

enum Segment {
    Message(Vec<u8>, Arrival<'static>),
    Write(Access),
    /// A READ or an atomic, with the sequence number of its request.
    Question(Access, u64),
}

impl World {
    /// Connects two queue pairs, each with its id and its port.
    pub fn open_streams(&mut self, ends: [(Handle<Qp>, Handle<CmId>, Port); 2]) {
        for (own, peer) in [(ends[0], ends[1]), (ends[1], ends[0])] {
            let queue = &mut self.queue_pairs[own.0];
            (queue.attributes.qp_state, queue.attributes.port_num) = (state::RTS, own.2.number);
            queue.stream = Some(Stream { id: own.1, peer: peer.0, segments: VecDeque::new() });
        }
    }

    /// The queue pair that an id has connected.
    pub fn queue_of(&self, id: Handle<CmId>) -> Option<Handle<Qp>> {
        self.queue_pairs.select(|queue| queue.stream.as_ref().is_some_and(|it| it.id == id)).pop()
    }

    /// Resets a queue pair's TCP connection. What is on its way is lost. The peer hears of it only
    /// if a packet can reach it.
    pub fn close_stream(&mut self, handle: Handle<Qp>) {
        let Some(Stream { id, peer, segments }) = self.queue_pairs[handle].stream.take() else {
            return;
        };
        for (segment, _) in segments {
            if let Segment::Question(_, number) = segment {
                self.answer(handle, number, Err(status::FLUSHED));
            }
        }
        self.manager.part(id);
        self.stop(handle);
        let port = self.queue_pairs[handle].port();
        if self.queue_pairs.get(&peer).is_some_and(|peer| self.joins([port, peer.port()])) {
            self.close_stream(peer);
        }
    }

    /// Delivers what was written before, and then writes what has been posted.
    pub fn run_stream(&mut self, handle: Handle<Qp>) {
        while self.deliver_segment(handle) {}
        while self.write_segment(handle) {}
        let queue = &self.queue_pairs[handle];
        if queue.stream.as_ref().is_some_and(|stream| !stream.segments.is_empty()) {
            self.busy.insert(handle);
        }
    }

    fn write_segment(&mut self, handle: Handle<Qp>) -> bool {
        let queue = &self.queue_pairs[handle];
        let (Some(stream), Some(send)) = (&queue.stream, queue.sends.get(queue.sends_done)) else {
            return false;
        };
        let asks = stream.segments.iter().any(|it| matches!(it.0, Segment::Question(..)));
        let may_overtake =
            queue.profile().order == Order::ReadsLate && send.flags & send_flag::FENCE == 0;
        let unsent: usize = stream.segments.iter().map(|segment| segment.1).sum();
        if (asks && !may_overtake) || unsent >= SOCKET_BUFFER {
            return false;
        }
        if send.inline.is_none() && send.posted.buffers.is_none() {
            self.finish_send(handle, status::LOCAL_PROTECTION);
            self.stop(handle);
            return false;
        }
        let number = queue.sends_retired + queue.sends_done as u64;
        let (opcode, len) = (send.opcode, send.len);
        let segment = match opcode {
            verb::SEND | verb::SEND_WITH_IMM => {
                Segment::Message(send.payload(), send.arrival(Link::Iwarp, completed::RECEIVE, &[]))
            }
            verb::WRITE | verb::WRITE_WITH_IMM => Segment::Write(Access::of(send, Link::Iwarp)),
            _ => Segment::Question(Access::of(send, Link::Iwarp), number),
        };
        let queue = &mut self.queue_pairs[handle];
        queue.stream.as_mut().expect("it was there above").segments.push_back((segment, len));
        match opcode {
            verb::READ.. => queue.sends_done += 1,
            _ => self.finish_send(handle, status::SUCCESS),
        }
        true
    }

    fn deliver_segment(&mut self, handle: Handle<Qp>) -> bool {
        let queue = &self.queue_pairs[handle];
        let Some(stream) = queue.stream.as_ref().filter(|it| !it.segments.is_empty()) else {
            return false;
        };
        let (port, target) = (queue.port(), stream.peer);
        let peer = self.queue_pairs.get(&target);
        if !self.joins([port, peer.map_or(port, |peer| peer.port())]) {
            return false;
        } else if peer.is_none_or(|peer| peer.stream.is_none()) {
            // The peer went while it was out of reach, and its host answers with a reset.
            self.close_stream(handle);
            return false;
        }
        let stream = self.queue_pairs[handle].stream.as_mut().expect("it was there above");
        let outcome = match stream.segments.pop_front().expect("it is not empty").0 {
            Segment::Message(bytes, arrival) => {
                self.deliver(target, &Arrival { bytes: &bytes, ..arrival })
            }
            Segment::Write(access) => self.access_remotely(target, &access).map(drop),
            Segment::Question(access, number) => {
                // A refusal flushes the later requests, so this one completes first.
                let stream = self.queue_pairs[handle].stream.take();
                let answer = self.access_remotely(target, &access);
                self.queue_pairs[handle].stream = stream;
                let (answer, outcome) = match answer {
                    Ok(bytes) => (Ok(bytes), Ok(())),
                    Err(setback) => (Err(status::REMOTE_ACCESS), Err(setback)),
                };
                self.answer(handle, number, answer);
                outcome
            }
        };
        if let Err(Setback::NotReady(_)) = outcome {
            self.overruns += 1;
            self.refuse(target, event::QP_FATAL, status::FLUSHED);
        }
        outcome.inspect_err(|_| self.close_stream(handle)).is_ok()
    }

    /// Completes a READ or an atomic.
    fn answer(&mut self, handle: Handle<Qp>, number: u64, answer: Result<Vec<u8>, u32>) {
        let queue = &mut self.queue_pairs[handle];
        // An unsignalled one goes with a later completion, although it may not have ended.
        let Some(place) = number.checked_sub(queue.sends_retired) else { return };
        let filled = answer.map(|bytes| queue.sends[place as usize].posted.fill(&bytes));
        self.report_send(handle, place as usize, filled.err().unwrap_or(status::SUCCESS));
    }
}
