//! The side of a handshake that connects.

use super::{
    Connector, SocketTransport,
    frame::{Frame, Purpose},
    state::{Attempt, Destination, State},
    stream::HandshakeStream,
};
use crate::{
    Error, ErrorKind, Result,
    fabric::{CmEvent, CmId, Event, Interest, QueueId, Service},
};
use std::{net::SocketAddr, os::fd::AsFd};

/// A listener closes a socket whose first frame is late, so the client tries again before it fails.
const MOST_DIALS: u8 = 3;

impl<M: SocketTransport> Connector<M> {
    /// As `cm_resolve`.
    pub fn resolve(&mut self, peer: SocketAddr, service: Service) -> CmId {
        if let Err(error) = self.sockets.resolve(peer) {
            return self.announce(CmEvent::Failed(error));
        }
        let id = self.announce(CmEvent::Resolved);
        self.set(id, State::Resolved(service)).addresses.peer = Some(peer);
        id
    }

    /// As `cm_connect`.
    pub fn connect(&mut self, id: CmId, queue: Option<QueueId>, private_data: &[u8]) -> Result<()> {
        let (Some(&State::Resolved(service)), Some(peer)) =
            (self.state(id), self.addresses(id).peer)
        else {
            return Err(Error::invalid("cannot connect: the peer's address is not resolved"));
        };
        let purpose = if queue.is_some() { Purpose::Connect } else { Purpose::LookUp };
        let mut hello = Frame::new(purpose, None).with_private_data(private_data)?;
        if let Some(queue) = queue {
            let local_queue = self.unconnected(queue)?;
            local_queue.id = Some(id);
            hello.sender = Some((local_queue.address, local_queue.transport));
        }
        self.start_attempt(id, Destination::Listener(peer, service), queue, hello);
        Ok(())
    }

    pub(super) fn start_attempt(
        &mut self,
        id: CmId,
        destination: Destination,
        queue: Option<QueueId>,
        hello: Frame,
    ) {
        let attempt =
            Attempt { destination, queue, hello, stream: None, has_sent: false, dials: 0 };
        self.set(id, State::Connecting(attempt));
        self.continue_attempt(id);
    }

    /// Ends an attempt whose queue pair has gone.
    pub(super) fn abandon_attempt(&mut self, id: CmId) {
        if let State::Connecting(_) = self.take(id) {
            let error = Error::new(ErrorKind::Closed, "the queue pair was closed while connecting");
            self.events.push(Event::Cm(id, CmEvent::Failed(error)));
        }
    }

    pub(super) fn continue_attempt(&mut self, id: CmId) {
        let State::Connecting(mut attempt) = self.take(id) else { return };
        let answer = loop {
            match self.step(id, &mut attempt) {
                Ok(None) => {
                    self.set(id, State::Connecting(attempt));
                    return;
                }
                Ok(Some(frame)) => break Ok(frame),
                Err(error) if error.kind() == ErrorKind::PeerLost && attempt.dials < MOST_DIALS => {
                    attempt.stream = None;
                }
                Err(error) => break Err(error),
            }
        };
        match (attempt.destination, attempt.queue) {
            (Destination::Queue(peer), Some(queue)) => {
                self.entries.remove(&id.0);
                self.end_direct_attempt(queue, peer, answer.map(|frame| (frame, attempt.stream)));
            }
            _ => {
                let event = self.end_attempt(id, attempt, answer);
                self.events.push(Event::Cm(id, event));
            }
        }
    }

    /// Connects, sends the hello and reads the answer, as far as that goes without blocking.
    fn step(&mut self, id: CmId, attempt: &mut Attempt) -> Result<Option<Frame>> {
        let stream = match &mut attempt.stream {
            Some(stream) => stream,
            none => {
                attempt.dials += 1;
                attempt.has_sent = false;
                let socket = match attempt.destination {
                    Destination::Listener(peer, service) => self.sockets.dial(peer, service)?,
                    Destination::Queue(peer) => self.sockets.dial_direct(&peer)?,
                };
                none.insert(HandshakeStream::new(socket, &self.selector, id.0)?)
            }
        };
        if attempt.has_sent {
            return stream.recv_frame(M::FABRIC);
        }
        attempt.has_sent = stream.send_frame(&attempt.hello, M::FABRIC)?;
        stream.wait_for(if attempt.has_sent { Interest::IN } else { Interest::OUT });
        Ok(None)
    }

    fn end_attempt(&mut self, id: CmId, attempt: Attempt, answer: Result<Frame>) -> CmEvent {
        let Destination::Listener(listener, _) = attempt.destination else {
            unreachable!("a call by address")
        };
        let rejected = |why: &str, private_data| {
            let error =
                Error::new(ErrorKind::Rejected, format!("cannot connect to {listener}: {why}"));
            CmEvent::Rejected { error, private_data }
        };
        match (answer, attempt.stream) {
            (
                Ok(Frame {
                    purpose: Purpose::Accept | Purpose::Found,
                    sender: Some((peer, _)),
                    private_data,
                    client,
                    ..
                }),
                Some(stream),
            ) => {
                let mut addresses = self.sockets.addresses(stream.as_fd(), listener, true);
                if !M::CLIENTS_HAVE_ADDRESSES {
                    addresses.local = client;
                }
                self.set(id, State::Idle).addresses = addresses;
                if let Some(queue) = attempt.queue {
                    self.hand_over(queue, peer, stream);
                }
                CmEvent::Established { peer, private_data }
            }
            (Ok(Frame { purpose: Purpose::Reject, private_data, .. }), _) => {
                rejected("the peer rejected the request", private_data)
            }
            (Ok(_), _) => {
                let message = format!("cannot connect to {listener}: its answer makes no sense");
                CmEvent::Failed(Error::new(ErrorKind::Protocol, message))
            }
            (Err(error), _) if error.kind() == ErrorKind::Rejected => {
                let why = format!(
                    "nothing listens there on the {} fabric. If the peer is running, it may be on \
                     another fabric: open the same kind of device on both ends (see VERBLINE_DEVICE)",
                    M::FABRIC
                );
                rejected(&why, Vec::new())
            }
            (Err(error), _) => CmEvent::Failed(error),
        }
    }
}
