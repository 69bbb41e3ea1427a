//! Posted datagrams to the socket. A run of equal ones to one peer is a single message, which
//! the kernel or the network card cuts apart (UDP segmentation offload).

use super::{
    group,
    header::{self, Header},
};
use crate::{
    address::QueuePairNumber,
    fabric::{
        SendRequest, Verb,
        net::{
            interface::Interface,
            message::Message,
            output::Output,
            sends::SendQueue,
            sockets::{SocketId, Sockets},
        },
        soft::{Cursor, Outbox},
    },
};
use rustix::io::Errno;
use std::{net::SocketAddr, ops::Range};

const MOST_SEGMENTS: usize = 64;
const MOST_BYTES: usize = 65_000;
const MOST_RUNS: usize = 128;

/// Whether the kernel has taken a datagram, or lost it.
#[derive(Default)]
pub(super) struct Sent(bool);

pub(super) struct Sender {
    /// The longest UDP payload that segmentation is still tried for.
    segment_limit: usize,
    output: Output,
    runs: Vec<Run>,
    messages: Vec<Message>,
}

/// Consecutive requests that go as one message.
struct Run {
    to: SocketAddr,
    requests: Range<usize>,
    /// The length of each UDP payload, although the last may be shorter.
    segment: usize,
    bytes: usize,
    parts: Range<usize>,
}

/// What is left after an attempt.
#[derive(PartialEq, Eq)]
pub(super) enum Left {
    Nothing,
    More,
    NoRoom,
}

impl Sender {
    /// `segments` says whether the kernel knows segmentation at all.
    pub fn new(segments: bool) -> Self {
        let segment_limit = if segments { usize::MAX } else { 0 };
        Self { segment_limit, output: Output::default(), runs: Vec::new(), messages: Vec::new() }
    }

    /// Sends a batch from the front of `queue`, and completes what has gone.
    pub fn send(
        &mut self,
        queue: &mut SendQueue<Sent>,
        (source, from): (QueuePairNumber, &Interface),
        (socket, sockets): (SocketId, &mut Sockets),
        outbox: &mut Outbox,
    ) -> Left {
        self.gather(queue, source, from);
        self.messages.clear();
        self.messages.extend(self.runs.iter().map(|run| {
            let segment = (run.requests.len() > 1).then_some(run.segment as u16);
            let parts = &self.output.parts()[run.parts.clone()];
            Message::new(sockets.fd(socket), parts).to(run.to, segment)
        }));
        // SAFETY: the socket, the output and the requests in it are as they were just now.
        unsafe { sockets.send(&mut self.messages) };
        self.output.clear();
        let mut left = Left::More;
        for (run, message) in self.runs.drain(..).zip(&self.messages) {
            match message.outcome {
                Err(Errno::AGAIN | Errno::INTR) => {
                    left = Left::NoRoom;
                    continue;
                }
                // The path's MTU is smaller, or its card cannot segment: they go singly next.
                Err(cause @ (Errno::IO | Errno::INVAL | Errno::MSGSIZE))
                    if run.requests.len() > 1 =>
                {
                    let limit = if cause == Errno::IO { 0 } else { run.segment - 1 };
                    self.segment_limit = self.segment_limit.min(limit);
                    continue;
                }
                // As on a card, a datagram that cannot be delivered is lost without an error.
                Err(cause) => crate::log::debug!(%cause, to = %run.to, "a datagram was lost"),
                Ok(_) => {}
            }
            for index in run.requests {
                if let Some((posted, _)) = queue.get_mut(index) {
                    posted.note = Sent(true);
                }
            }
        }
        queue.retire(usize::MAX, |sent| sent.0, source, outbox);
        if queue.len() == 0 { Left::Nothing } else { left }
    }

    fn gather(&mut self, queue: &mut SendQueue<Sent>, source: QueuePairNumber, from: &Interface) {
        for index in 0..queue.len() {
            let Some((posted, sges)) = queue.get_mut(index) else { break };
            let SendRequest { verb, len, flags, immediate, .. } = posted.request;
            let (Verb::SendTo { route, number, qkey }, false) = (verb, posted.note.0) else {
                posted.note = Sent(true);
                continue;
            };
            if self.output.is_full() || self.runs.len() == MOST_RUNS {
                break;
            }
            // SAFETY: a route outlives the requests that name it.
            let target = unsafe { route.as_ref() }.target;
            let (to, destination) = match target.gid.to_ip() {
                ip if ip.is_multicast() => {
                    (group::socket_address(target.gid, target.lid, from), group::tag(target.gid))
                }
                ip => (from.scoped(ip, target.lid.get()), number.get()),
            };
            self.place(index, to, header::LEN + len as usize);
            let immediate = (flags & SendRequest::IMMEDIATE != 0).then_some(immediate);
            Header { destination, source, qkey, immediate }.encode(self.output.own());
            // SAFETY: the output is cleared before any of these requests completes.
            unsafe { self.output.append(sges, &mut Cursor::default(), len as usize) };
        }
        self.end_run();
        self.output.seal();
    }

    /// Adds a request of `size` bytes to the last run, or starts one with it.
    fn place(&mut self, index: usize, to: SocketAddr, size: usize) {
        if let Some(run) = self.runs.last_mut()
            && (run.to, run.requests.end) == (to, index)
            && run.bytes == run.requests.len() * run.segment
            && size <= run.segment
            && run.segment <= self.segment_limit
            && run.requests.len() < MOST_SEGMENTS
            && run.bytes + size <= MOST_BYTES
        {
            run.requests.end += 1;
            run.bytes += size;
            return;
        }
        let start = self.end_run();
        let (requests, parts) = (index..index + 1, start..start);
        self.runs.push(Run { to, requests, segment: size, bytes: size, parts });
    }

    fn end_run(&mut self) -> usize {
        let end = self.output.cut();
        if let Some(run) = self.runs.last_mut() {
            run.parts.end = end;
        }
        end
    }
}
