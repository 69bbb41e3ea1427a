//! Connecting by address, through each driver's own listener.
//!
//! Both ends open a socket. The one from the lower address is accepted, once the other end has connected
//! too, and carries the traffic. The other socket only finds out whether the peer is there.

use super::{
    ConnectedSocket, Connector, SocketTransport,
    frame::{Frame, Purpose},
    state::{Destination, State},
    stream::HandshakeStream,
};
use crate::{
    Error, ErrorKind, Result,
    address::QueuePairAddress,
    fabric::{CmId, Descriptor, Event, QueueId},
};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

/// The most clients that wait for one queue pair, which only one of them can get.
const MOST_PARKED: usize = 4;

/// What tells queue pairs apart, and orders them.
fn identity(address: &QueuePairAddress) -> impl Ord + use<> {
    (address.number, address.psn, address.gid, address.lid)
}

impl<M: SocketTransport> Connector<M> {
    /// Takes the driver's own listening socket, at which [`SocketTransport::dial_direct`] arrives.
    pub fn listen_direct(&mut self, socket: Descriptor) -> Result<()> {
        self.add_listener(socket, Purpose::Direct, usize::MAX, None).map(drop)
    }

    /// As `Driver::connect`. It ends in a [`ConnectedSocket`] or in `QueueFailed`.
    pub fn connect_direct(&mut self, queue: QueueId, peer: &QueuePairAddress) -> Result<()> {
        peer.expect_fabric(M::FABRIC)?;
        let id = self.new_id();
        let local_queue = self.unconnected(queue)?;
        if identity(&local_queue.address) == identity(peer) {
            let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
            let pair = || socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None);
            let [socket, far_end] = Descriptor::open_all(|| pair().map(Into::into))
                .map_err(|cause| Error::os("connect a queue pair to itself", cause))?;
            local_queue.peer = Some(*peer);
            self.connected.push_back(ConnectedSocket {
                queue,
                peer: *peer,
                socket,
                far_end: Some(far_end),
            });
            return Ok(());
        }
        (local_queue.peer, local_queue.id) = (Some(*peer), Some(id));
        let mut hello =
            Frame::new(Purpose::Direct, Some((local_queue.address, local_queue.transport)));
        hello.target = (peer.number, peer.psn);
        for parked in std::mem::take(&mut local_queue.parked) {
            if let State::Parked { stream, queue, client } = self.take(parked) {
                self.match_client(parked, stream, queue, client);
            }
        }
        if self.queues.get(&queue.0).is_some_and(|local_queue| local_queue.id == Some(id)) {
            self.start_attempt(id, Destination::Queue(*peer), Some(queue), hello);
        }
        Ok(())
    }

    pub(super) fn on_direct_hello(&mut self, id: CmId, stream: HandshakeStream, hello: &Frame) {
        let wanted = hello.sender.and_then(|(client, transport)| {
            let (&queue, _) = self.queues.iter().find(|(_, local_queue)| {
                (local_queue.address.number, local_queue.address.psn) == hello.target
                    && local_queue.transport == transport
            })?;
            Some((QueueId(queue), client))
        });
        match wanted {
            Some((queue, client)) => self.match_client(id, stream, queue, client),
            None => self.refuse(id, &stream),
        }
    }

    /// Accepts, parks or refuses a client that has named `queue` rightly.
    fn match_client(
        &mut self,
        id: CmId,
        stream: HandshakeStream,
        queue: QueueId,
        client: QueuePairAddress,
    ) {
        let Some(local_queue) = self.queues.get_mut(&queue.0) else {
            return self.refuse(id, &stream);
        };
        local_queue.parked.retain(|parked| self.entries.contains_key(&parked.0));
        let expected = match local_queue.peer {
            Some(peer) => identity(&peer) == identity(&client),
            None => local_queue.id.is_none(),
        };
        if !expected || local_queue.parked.len() >= MOST_PARKED {
            return self.refuse(id, &stream);
        }
        let carries_traffic = identity(&client) < identity(&local_queue.address);
        let (Some(peer), Some(own_attempt), true) =
            (local_queue.peer, local_queue.id, carries_traffic)
        else {
            local_queue.parked.push(id);
            self.set(id, State::Parked { stream, queue, client });
            return;
        };
        let answer =
            Frame::new(Purpose::Accept, Some((local_queue.address, local_queue.transport)));
        if let Ok(true) = stream.send_frame(&answer, M::FABRIC) {
            local_queue.id = None;
            self.close(own_attempt);
            self.hand_over(queue, peer, stream);
        }
        self.close(id);
    }

    /// Fails the queue pairs that wait for their peer to open the socket.
    pub(super) fn fail_passive_ends(&mut self, error: &Error) {
        let awaiting = self.queues.iter().filter_map(|(&queue, local_queue)| {
            let (peer, own_attempt) = local_queue.peer.zip(local_queue.id)?;
            let is_calling = matches!(self.state(own_attempt), Some(State::Connecting(_)));
            (is_calling && identity(&peer) < identity(&local_queue.address)).then_some((
                QueueId(queue),
                peer,
                own_attempt,
            ))
        });
        for (queue, peer, own_attempt) in awaiting.collect::<Vec<_>>() {
            self.entries.remove(&own_attempt.0);
            self.end_direct_attempt(queue, peer, Err(error.clone()));
        }
    }

    pub(super) fn end_direct_attempt(
        &mut self,
        queue: QueueId,
        peer: QueuePairAddress,
        answer: Result<(Frame, Option<HandshakeStream>)>,
    ) {
        if let Some(local_queue) = self.queues.get_mut(&queue.0) {
            local_queue.id = None;
        }
        let (kind, why) = match answer {
            Ok((
                Frame { purpose: Purpose::Accept, sender: Some((sender, _)), .. },
                Some(stream),
            )) if identity(&sender) == identity(&peer) => {
                return self.hand_over(queue, peer, stream);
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
