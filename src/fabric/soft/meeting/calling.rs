//! The end that dials.

use super::{
    Medium, Meeting,
    frame::{Frame, Purpose},
    line::Line,
    state::{Call, Callee, State},
};
use crate::{
    Error, ErrorKind, Result,
    fabric::{CmEvent, CmId, Event, Interest, QueueId, Service},
};
use std::{net::SocketAddr, os::fd::AsFd};

/// A listener hangs up on a caller that was slow to speak, so a hang-up is not yet a refusal.
const MOST_DIALS: u8 = 3;

impl<M: Medium> Meeting<M> {
    /// As `cm_resolve`.
    pub fn resolve(&mut self, peer: SocketAddr, service: Service) -> CmId {
        if let Err(error) = self.medium.resolve(peer) {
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
            let enrolled = self.unconnected(queue)?;
            enrolled.id = Some(id);
            hello.sender = Some((enrolled.address, enrolled.transport));
        }
        self.call(id, Callee::Listener(peer, service), queue, hello);
        Ok(())
    }

    pub(super) fn call(&mut self, id: CmId, callee: Callee, queue: Option<QueueId>, hello: Frame) {
        let call = Call { callee, queue, hello, line: None, said: false, dials: 0 };
        self.set(id, State::Calling(call));
        self.continue_call(id);
    }

    /// Ends a call whose queue pair has gone.
    pub(super) fn abandon_call(&mut self, id: CmId) {
        if let State::Calling(_) = self.take(id) {
            let error = Error::new(ErrorKind::Closed, "the queue pair was closed while connecting");
            self.events.push(Event::Cm(id, CmEvent::Failed(error)));
        }
    }

    pub(super) fn continue_call(&mut self, id: CmId) {
        let State::Calling(mut call) = self.take(id) else { return };
        let answer = loop {
            match self.step(id, &mut call) {
                Ok(None) => {
                    self.set(id, State::Calling(call));
                    return;
                }
                Ok(Some(frame)) => break Ok(frame),
                Err(error) if error.kind() == ErrorKind::PeerLost && call.dials < MOST_DIALS => {
                    call.line = None;
                }
                Err(error) => break Err(error),
            }
        };
        match (call.callee, call.queue) {
            (Callee::Queue(peer), Some(queue)) => {
                self.entries.remove(&id.0);
                self.end_direct_call(queue, peer, answer.map(|frame| (frame, call.line)));
            }
            _ => {
                let event = self.end_call(id, call, answer);
                self.events.push(Event::Cm(id, event));
            }
        }
    }

    /// Dials, speaks and listens, as far as that goes now.
    fn step(&mut self, id: CmId, call: &mut Call) -> Result<Option<Frame>> {
        let line = match &mut call.line {
            Some(line) => line,
            none => {
                call.dials += 1;
                call.said = false;
                let socket = match call.callee {
                    Callee::Listener(peer, service) => self.medium.dial(peer, service)?,
                    Callee::Queue(peer) => self.medium.dial_direct(&peer)?,
                };
                none.insert(Line::new(socket, &self.selector, id.0)?)
            }
        };
        if call.said {
            return line.hear(M::FABRIC);
        }
        call.said = line.say(&call.hello, M::FABRIC)?;
        line.wait_for(if call.said { Interest::IN } else { Interest::OUT });
        Ok(None)
    }

    fn end_call(&mut self, id: CmId, call: Call, answer: Result<Frame>) -> CmEvent {
        let Callee::Listener(listener, _) = call.callee else { unreachable!("a call by address") };
        let rejected = |why: &str, private_data| {
            let error =
                Error::new(ErrorKind::Rejected, format!("cannot connect to {listener}: {why}"));
            CmEvent::Rejected { error, private_data }
        };
        match (answer, call.line) {
            (
                Ok(Frame {
                    purpose: Purpose::Accept | Purpose::Found,
                    sender: Some((peer, _)),
                    private_data,
                    caller,
                    ..
                }),
                Some(line),
            ) => {
                let mut addresses = self.medium.addresses(line.as_fd(), listener, true);
                if !M::CALLERS_HAVE_ADDRESSES {
                    addresses.local = caller;
                }
                self.set(id, State::Idle).addresses = addresses;
                if let Some(queue) = call.queue {
                    self.hand_over(queue, peer, line);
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
