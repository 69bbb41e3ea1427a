//! The side of a handshake that listens.

use super::{
    Connector, SocketTransport,
    frame::{Frame, Purpose, loopback},
    state::{Listener, State},
    stream::HandshakeStream,
};
use crate::{
    Error, ErrorKind, Result,
    fabric::{CmEvent, CmId, Descriptor, Event, Interest, QueueId, Service},
};
use rustix::{
    io::Errno,
    net::{SocketFlags, accept_with},
};
use std::{
    collections::BTreeSet,
    net::SocketAddr,
    os::fd::AsFd,
    time::{Duration, Instant},
};

/// How long a client may take to send its first frame, the hello.
pub(super) const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// The most clients that may owe their hello at once. Then the oldest gets only [`BUSY_HELLO_TIMEOUT`].
pub(super) const MAX_AWAITING_HELLO: usize = 128;
const BUSY_HELLO_TIMEOUT: Duration = Duration::from_millis(500);
/// How long clients stay in the kernel's queue when there is no room for them.
const PAUSE: Duration = Duration::from_millis(10);
const ACCEPTS_A_TURN: usize = 64;

impl<M: SocketTransport> Connector<M> {
    /// As `cm_listen`.
    pub fn listen(
        &mut self,
        address: SocketAddr,
        service: Service,
        backlog: usize,
    ) -> Result<CmId> {
        let (socket, local) = self.sockets.listen(address, service)?;
        let serves = match service {
            Service::Connected => Purpose::Connect,
            Service::Datagram => Purpose::LookUp,
        };
        self.add_listener(socket, serves, backlog.max(1), Some(local))
    }

    pub(super) fn add_listener(
        &mut self,
        socket: Descriptor,
        serves: Purpose,
        backlog: usize,
        local: Option<SocketAddr>,
    ) -> Result<CmId> {
        let id = self.new_id();
        let stream = HandshakeStream::new(socket, &self.selector, id.0)?;
        self.set(id, State::Listening(Listener { stream, serves, backlog, has_warned: false }))
            .addresses
            .local = local;
        Ok(id)
    }

    /// As `cm_accept`.
    pub fn accept(&mut self, id: CmId, queue: QueueId, private_data: &[u8]) -> Result<()> {
        let hello = self.request(id)?;
        let (purpose, client) = match hello.purpose {
            Purpose::LookUp => (Purpose::Found, None),
            _ => (Purpose::Accept, hello.sender.map(|(address, _)| address)),
        };
        let mut answer = Frame::new(purpose, None).with_private_data(private_data)?;
        answer.client = self.addresses(id).peer.filter(|_| !M::CLIENTS_HAVE_ADDRESSES);
        let local_queue = self.unconnected(queue)?;
        answer.sender = Some((local_queue.address, local_queue.transport));
        local_queue.id = client.map(|_| id);
        let stream = match self.take(id) {
            State::Requested { stream, .. } => stream,
            _ => None,
        };
        let answered =
            stream.filter(|stream| matches!(stream.send_frame(&answer, M::FABRIC), Ok(true)));
        let Some(peer) = client else { return Ok(()) };
        let event = match answered {
            Some(stream) => {
                self.hand_over(queue, peer, stream);
                CmEvent::Established { peer, private_data: Vec::new() }
            }
            None => {
                let message = "cannot accept the connection: the peer has given up";
                CmEvent::Failed(Error::new(ErrorKind::Disconnected, message))
            }
        };
        self.events.push(Event::Cm(id, event));
        Ok(())
    }

    /// As `cm_reject`.
    pub fn reject(&mut self, id: CmId, private_data: &[u8]) -> Result<()> {
        let answer = Frame::new(Purpose::Reject, None).with_private_data(private_data)?;
        self.request(id)?;
        if let State::Requested { stream: Some(stream), .. } = self.take(id) {
            // A client that is gone needs no answer.
            let _ = stream.send_frame(&answer, M::FABRIC);
        }
        Ok(())
    }

    /// When [`Self::service`] is next due.
    pub fn deadline(&self) -> Option<Instant> {
        let oldest = self.awaiting_hello.first_key_value().map(|(_, &since)| since + HELLO_TIMEOUT);
        oldest.into_iter().chain(self.resume_at).min()
    }

    fn request(&self, id: CmId) -> Result<&Frame> {
        match self.state(id) {
            Some(State::Requested { hello, .. }) => Ok(hello),
            _ => Err(Error::invalid("the request has been answered already")),
        }
    }

    pub(super) fn accept_sockets(&mut self, id: CmId, now: Instant) {
        for taken in 0..ACCEPTS_A_TURN {
            if self.awaiting_hello.len() >= MAX_AWAITING_HELLO {
                self.expire_oldest(now, BUSY_HELLO_TIMEOUT);
            }
            let Some(State::Listening(listener)) = self.state(id) else { return };
            let has_room = self.awaiting_hello.len() < MAX_AWAITING_HELLO
                && (listener.serves == Purpose::Direct || self.unanswered(id) < listener.backlog);
            let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
            match has_room.then(|| Descriptor::open(|| accept_with(&listener.stream, flags))) {
                Some(Ok(socket)) => self.await_hello(socket, id, now),
                Some(Err(Errno::AGAIN)) => return,
                Some(Err(Errno::INTR | Errno::CONNABORTED)) => {}
                // No room, or no descriptor. The listener stays readable, so it is not watched.
                refusal => {
                    listener.stream.wait_for(Interest::empty());
                    self.paused.insert(id.0);
                    self.resume_at.get_or_insert(now + PAUSE);
                    // `accept` lacks a descriptor even if no client waits. Only on the first
                    // try is one known to wait, since the listener was readable.
                    if let (Some(Err(cause)), 0) = (refusal, taken) {
                        self.report_shortage(id, &Error::os("take a peer's call", cause));
                    }
                    return;
                }
            }
        }
    }

    /// The connection manager's clients time out by themselves. Connecting by address has no
    /// timeout, so it is failed here.
    fn report_shortage(&mut self, id: CmId, error: &Error) {
        let Some(State::Listening(listener)) = self.entries.get_mut(&id.0).map(|it| &mut it.state)
        else {
            return;
        };
        if !std::mem::replace(&mut listener.has_warned, true) {
            crate::log::warn!(%error, "clients are kept waiting");
        }
        if listener.serves == Purpose::Direct {
            self.fail_passive_ends(error);
        }
    }

    fn unanswered(&self, id: CmId) -> usize {
        let states = self.entries.values().map(|entry| &entry.state);
        states
            .filter(|state| matches!(state, State::Requested { listener, .. } if *listener == id))
            .count()
    }

    pub(super) fn clients_awaiting_hello(&self, id: CmId) -> Vec<CmId> {
        let called = |client: &CmId| matches!(self.state(*client), Some(State::AwaitingHello { listener, .. }) if *listener == id);
        self.awaiting_hello.keys().copied().map(CmId).filter(called).collect()
    }

    fn await_hello(&mut self, socket: Descriptor, listener: CmId, now: Instant) {
        let id = self.new_id();
        if self.sockets.admits(socket.as_fd())
            && let Ok(stream) = HandshakeStream::new(socket, &self.selector, id.0)
        {
            self.set(id, State::AwaitingHello { stream, listener });
            self.awaiting_hello.insert(id.0, now);
            self.read_hello(id);
        }
    }

    pub(super) fn read_hello(&mut self, id: CmId) {
        let State::AwaitingHello { mut stream, listener } = self.take(id) else { return };
        let received = stream.recv_frame(M::FABRIC);
        let serves = match self.state(listener) {
            Some(State::Listening(listener)) => Some(listener.serves),
            _ => None,
        };
        let hello = match received {
            Ok(None) => {
                self.set(id, State::AwaitingHello { stream, listener });
                return;
            }
            Ok(Some(hello)) if Some(hello.purpose) == serves => hello,
            _ => return self.refuse(id, &stream),
        };
        self.awaiting_hello.remove(&id.0);
        let Some(local) = self.addresses(listener).local else {
            return self.on_direct_hello(id, stream, &hello);
        };
        let mut addresses = self.sockets.addresses(stream.as_fd(), local, false);
        if !M::CLIENTS_HAVE_ADDRESSES {
            addresses.peer = Some(loopback(local.is_ipv4(), self.next_client_port()));
        }
        let request = CmEvent::Request { id, private_data: hello.private_data.clone() };
        self.events.push(Event::Cm(listener, request));
        self.set(id, State::Requested { stream: Some(stream), listener, hello }).addresses =
            addresses;
    }

    /// A port that no present peer has, while there is one.
    fn next_client_port(&mut self) -> u16 {
        let peers = self.entries.values().filter_map(|entry| entry.addresses.peer);
        let taken: BTreeSet<_> = peers.map(|peer| peer.port()).collect();
        let mut ports = (1..=u16::MAX).map(|step| self.client_port.wrapping_add(step));
        self.client_port = ports.find(|port| *port != 0 && !taken.contains(port)).unwrap_or(1);
        self.client_port
    }

    /// Sends a rejection, which also shows this end's version to a client of another.
    pub(super) fn refuse(&mut self, id: CmId, stream: &HandshakeStream) {
        // A client that is gone needs no answer.
        let _ = stream.send_frame(&Frame::new(Purpose::Reject, None), M::FABRIC);
        self.close(id);
    }

    /// Ends the wait for the oldest missing hello if that has lasted for `timeout`.
    fn expire_oldest(&mut self, now: Instant, timeout: Duration) -> bool {
        let Some((&id, &since)) = self.awaiting_hello.first_key_value() else { return false };
        if now < since + timeout {
            return false;
        }
        // It may be this end that was slow.
        self.read_hello(CmId(id));
        if self.awaiting_hello.contains_key(&id) {
            self.close(CmId(id));
        }
        true
    }

    pub(super) fn run_timers(&mut self, now: Instant) {
        while self.expire_oldest(now, HELLO_TIMEOUT) {}
        if self.resume_at.take_if(|at| *at <= now).is_some() {
            for id in std::mem::take(&mut self.paused) {
                if let Some(State::Listening(listener)) = self.state(CmId(id)) {
                    listener.stream.wait_for(Interest::IN);
                }
            }
        }
    }
}
