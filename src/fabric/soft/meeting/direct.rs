//! Connecting by address, through each driver's own listener.
//!
//! Both ends dial. The call from the lower address is accepted, once the other end has connected
//! too, and carries the traffic. The other call only finds out whether the peer is there.

use super::{
    Medium, Meeting, Met,
    frame::{Frame, Purpose},
    line::Line,
    state::{Callee, State},
};
use crate::{
    Error, ErrorKind, Result,
    address::QueuePairAddress,
    fabric::{CmId, Descriptor, Event, QueueId},
};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

/// The most callers that wait for one queue pair, which only one of them can get.
const MOST_PARKED: usize = 4;

/// What tells queue pairs apart, and orders them.
fn identity(address: &QueuePairAddress) -> impl Ord + use<> {
    (address.number, address.psn, address.gid, address.lid)
}

impl<M: Medium> Meeting<M> {
    /// Takes the driver's own listening socket, at which [`Medium::dial_direct`] arrives.
    pub fn listen_direct(&mut self, socket: Descriptor) -> Result<()> {
        self.add_listener(socket, Purpose::Direct, usize::MAX, None).map(drop)
    }

    /// As `Driver::connect`. It ends in a [`Met`] or in `QueueFailed`.
    pub fn connect_direct(&mut self, queue: QueueId, peer: &QueuePairAddress) -> Result<()> {
        peer.expect_fabric(M::FABRIC)?;
        let id = self.new_id();
        let enrolled = self.unconnected(queue)?;
        if identity(&enrolled.address) == identity(peer) {
            let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
            let pair = || socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None);
            let [socket, far_end] = Descriptor::open_all(|| pair().map(Into::into))
                .map_err(|cause| Error::os("connect a queue pair to itself", cause))?;
            enrolled.peer = Some(*peer);
            self.met.push_back(Met { queue, peer: *peer, socket, far_end: Some(far_end) });
            return Ok(());
        }
        (enrolled.peer, enrolled.id) = (Some(*peer), Some(id));
        let mut hello = Frame::new(Purpose::Direct, Some((enrolled.address, enrolled.transport)));
        hello.target = (peer.number, peer.psn);
        for parked in std::mem::take(&mut enrolled.parked) {
            if let State::Parked { line, queue, caller } = self.take(parked) {
                self.match_caller(parked, line, queue, caller);
            }
        }
        if self.queues.get(&queue.0).is_some_and(|enrolled| enrolled.id == Some(id)) {
            self.call(id, Callee::Queue(*peer), Some(queue), hello);
        }
        Ok(())
    }

    pub(super) fn hear_direct_caller(&mut self, id: CmId, line: Line, hello: &Frame) {
        let wanted = hello.sender.and_then(|(caller, transport)| {
            let (&queue, _) = self.queues.iter().find(|(_, enrolled)| {
                (enrolled.address.number, enrolled.address.psn) == hello.target
                    && enrolled.transport == transport
            })?;
            Some((QueueId(queue), caller))
        });
        match wanted {
            Some((queue, caller)) => self.match_caller(id, line, queue, caller),
            None => self.turn_away(id, &line),
        }
    }

    /// Accepts, parks or turns away a caller that has named `queue` rightly.
    fn match_caller(&mut self, id: CmId, line: Line, queue: QueueId, caller: QueuePairAddress) {
        let Some(enrolled) = self.queues.get_mut(&queue.0) else {
            return self.turn_away(id, &line);
        };
        enrolled.parked.retain(|parked| self.entries.contains_key(&parked.0));
        let expected = match enrolled.peer {
            Some(peer) => identity(&peer) == identity(&caller),
            None => enrolled.id.is_none(),
        };
        if !expected || enrolled.parked.len() >= MOST_PARKED {
            return self.turn_away(id, &line);
        }
        let carries_traffic = identity(&caller) < identity(&enrolled.address);
        let (Some(peer), Some(own_call), true) = (enrolled.peer, enrolled.id, carries_traffic)
        else {
            enrolled.parked.push(id);
            self.set(id, State::Parked { line, queue, caller });
            return;
        };
        let answer = Frame::new(Purpose::Accept, Some((enrolled.address, enrolled.transport)));
        if let Ok(true) = line.say(&answer, M::FABRIC) {
            enrolled.id = None;
            self.close(own_call);
            self.hand_over(queue, peer, line);
        }
        self.close(id);
    }

    /// Fails the queue pairs that wait for their peer's call.
    pub(super) fn give_up_awaiting_calls(&mut self, error: &Error) {
        let awaiting = self.queues.iter().filter_map(|(&queue, enrolled)| {
            let (peer, own_call) = enrolled.peer.zip(enrolled.id)?;
            let is_calling = matches!(self.state(own_call), Some(State::Calling(_)));
            (is_calling && identity(&peer) < identity(&enrolled.address)).then_some((
                QueueId(queue),
                peer,
                own_call,
            ))
        });
        for (queue, peer, own_call) in awaiting.collect::<Vec<_>>() {
            self.entries.remove(&own_call.0);
            self.end_direct_call(queue, peer, Err(error.clone()));
        }
    }

    pub(super) fn end_direct_call(
        &mut self,
        queue: QueueId,
        peer: QueuePairAddress,
        answer: Result<(Frame, Option<Line>)>,
    ) {
        if let Some(enrolled) = self.queues.get_mut(&queue.0) {
            enrolled.id = None;
        }
        let (kind, why) = match answer {
            Ok((Frame { purpose: Purpose::Accept, sender: Some((sender, _)), .. }, Some(line)))
                if identity(&sender) == identity(&peer) =>
            {
                return self.hand_over(queue, peer, line);
            }
            Ok(_) => (
                ErrorKind::PeerLost,
                "it is closed, reset, of another transport or connected elsewhere".into(),
            ),
            Err(error) if error.kind() == ErrorKind::Rejected => {
                (ErrorKind::PeerLost, "its device is closed, or its process has ended".into())
            }
            Err(error) => (error.kind(), error.to_string()),
        };
        let error = Error::new(kind, format!("cannot connect to the queue pair {peer}: {why}"));
        self.events.push(Event::QueueFailed(queue, error));
    }
}
