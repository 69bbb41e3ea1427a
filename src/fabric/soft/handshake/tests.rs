use super::{
    frame::{Frame, Purpose},
    server::*,
    *,
};
use crate::{
    Error, ErrorKind, Result,
    address::{Gid, Lid, Psn, QueuePairAddress, QueuePairNumber},
    fabric::{
        CmAddresses, CmEvent, CmId, Descriptor, Event, QueueId, Selector, Service, TransportKind,
    },
    info::FabricKind,
};
use std::{
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    os::{fd::BorrowedFd, unix::net::UnixStream},
    sync::Arc,
    time::{Duration, Instant},
};

const ANY_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
const QUEUE: QueueId = QueueId(0);

struct Loopback;

impl SocketTransport for Loopback {
    const FABRIC: FabricKind = FabricKind::Net;

    fn listen(&self, address: SocketAddr, _: Service) -> Result<(Descriptor, SocketAddr)> {
        let listener = TcpListener::bind(address).unwrap();
        listener.set_nonblocking(true).unwrap();
        let local = listener.local_addr().unwrap();
        Ok((Descriptor::open(|| Ok(listener.into())).unwrap(), local))
    }

    fn resolve(&self, _: SocketAddr) -> Result<()> {
        Ok(())
    }

    fn dial(&self, peer: SocketAddr, _: Service) -> Result<Descriptor> {
        let stream = TcpStream::connect(peer).map_err(|cause| Error::os("dial", cause))?;
        Ok(Descriptor::open(|| Ok(stream.into())).unwrap())
    }

    fn dial_direct(&self, peer: &QueuePairAddress) -> Result<Descriptor> {
        self.dial(SocketAddr::new(peer.gid.to_ip(), peer.lid.get()), Service::Connected)
    }

    fn addresses(&self, _: BorrowedFd<'_>, _: SocketAddr, _: bool) -> CmAddresses {
        CmAddresses::default()
    }
}

/// A meeting with one enrolled queue pair.
struct End {
    connector: Connector<Loopback>,
    address: QueuePairAddress,
}

impl End {
    fn new(number: u32) -> Self {
        let mut connector = Connector::new(Loopback, Arc::new(Selector::new().unwrap()));
        let (socket, local) = Loopback.listen(ANY_PORT, Service::Connected).unwrap();
        connector.listen_direct(socket).unwrap();
        let (lid, gid) = (Lid::new(local.port()), Gid::from(local.ip()));
        let address = QueuePairAddress::new(lid, gid, QueuePairNumber::new(number));
        let address = QueuePairAddress { fabric: FabricKind::Net, psn: Psn::new(7), ..address };
        connector.register(QUEUE, address, TransportKind::ReliableConnected);
        Self { connector, address }
    }

    fn turn(&mut self, now: Instant) {
        let mut ready = Vec::new();
        self.connector.selector.collect(&mut ready);
        self.connector.service(&ready, now);
    }

    /// Runs both ends until this one has news.
    fn wait(&mut self, other: &mut Self) {
        let start = Instant::now();
        while !self.connector.has_news() {
            assert!(start.elapsed() < Duration::from_secs(60), "nothing happened");
            other.turn(Instant::now());
            self.turn(Instant::now());
        }
    }

    fn event(&mut self, other: &mut Self) -> Event {
        self.wait(other);
        self.connector.events.remove(0)
    }

    fn stream(&mut self, other: &mut Self) -> UnixStream {
        self.wait(other);
        let connected = self.connector.next_connected().expect("a connection");
        assert_eq!(connected.peer, other.address);
        let stream = connected.socket.into_plain::<UnixStream>();
        stream.set_nonblocking(false).unwrap();
        stream
    }

    fn listen(&mut self) -> SocketAddr {
        let listener = self.connector.listen(ANY_PORT, Service::Connected, 4).unwrap();
        self.connector.addresses(listener).local.unwrap()
    }

    fn request(&mut self, server: &mut Self) -> CmId {
        let id = self.connector.resolve(server.listen(), Service::Connected);
        assert!(matches!(self.event(server), Event::Cm(_, CmEvent::Resolved)));
        let error = self.connector.connect(id, Some(QUEUE), &[1; 57]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        self.connector.connect(id, Some(QUEUE), &[1; 56]).unwrap();
        match server.event(self) {
            Event::Cm(_, CmEvent::Request { id, private_data }) if private_data == [1; 56] => id,
            other => panic!("{other:?}"),
        }
    }
}

fn assert_joined(a: &mut End, b: &mut End) {
    a.stream(b).write_all(b"first").unwrap();
    let mut received = [0; 5];
    b.stream(a).read_exact(&mut received).unwrap();
    assert_eq!(&received, b"first");
}

#[test]
fn an_accepted_request_joins_both_ends_and_carries_private_data() {
    let (mut client, mut server) = (End::new(1), End::new(2));
    let request = client.request(&mut server);
    server.connector.accept(request, QUEUE, &[2; 196]).unwrap();
    assert_joined(&mut server, &mut client);
    let event = client.event(&mut server);
    assert!(
        matches!(event, Event::Cm(_, CmEvent::Established { private_data, .. }) if private_data == [2; 196])
    );
}

#[test]
fn a_rejection_carries_private_data_although_the_request_is_closed_next() {
    let (mut client, mut server) = (End::new(1), End::new(2));
    let request = client.request(&mut server);
    server.connector.reject(request, b"no").unwrap();
    server.connector.close(request);
    let event = client.event(&mut server);
    assert!(
        matches!(event, Event::Cm(_, CmEvent::Rejected { private_data, .. }) if private_data == b"no")
    );
}

#[test]
fn either_end_may_connect_by_address_long_before_the_other() {
    for (first, second) in [(1, 2), (2, 1)] {
        let (mut early, mut late) = (End::new(first), End::new(second));
        early.connector.connect_direct(QUEUE, &late.address).unwrap();
        while late.connector.queues[&QUEUE.0].parked.is_empty() {
            early.turn(Instant::now());
            late.turn(Instant::now());
        }
        late.turn(Instant::now() + 100 * HELLO_TIMEOUT);
        late.connector.connect_direct(QUEUE, &early.address).unwrap();
        assert_joined(&mut early, &mut late);
    }
}

#[test]
fn a_caller_with_the_wrong_sequence_number_is_turned_away() {
    let (mut client, mut other) = (End::new(1), End::new(2));
    client.connector.connect_direct(QUEUE, &other.address.with_psn(Psn::new(8))).unwrap();
    let event = client.event(&mut other);
    assert!(
        matches!(event, Event::QueueFailed(QUEUE, error) if error.kind() == ErrorKind::PeerLost)
    );
}

#[test]
fn junk_and_silent_callers_are_dismissed_unreported() {
    let mut server = End::new(1);
    let address = server.listen();
    let mut junk = TcpStream::connect(address).unwrap();
    junk.write_all(b"GET").unwrap();
    let mut clients = vec![junk];
    let start = Instant::now();
    for _ in 0..MAX_AWAITING_HELLO + 8 {
        clients.push(TcpStream::connect(address).unwrap());
        server.turn(start);
        assert!(server.connector.awaiting_hello.len() <= MAX_AWAITING_HELLO);
    }
    for step in 1..=4 {
        server.turn(start + step * HELLO_TIMEOUT);
    }
    assert!(!server.connector.has_news() && server.connector.deadline().is_none());
    for mut client in clients {
        client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        client.read_to_end(&mut Vec::new()).unwrap();
    }
}

#[test]
fn a_frame_survives_its_wire_form_and_no_damage_to_it_panics() {
    let sender = Some((End::new(1).address, TransportKind::UnreliableConnected));
    let frame = Frame::new(Purpose::Accept, sender).with_private_data(b"data").unwrap();
    let wire = frame.encode(FabricKind::Net);
    assert_eq!(Frame::decode(&wire, FabricKind::Net), Ok(Some(frame.clone())));
    assert_eq!(Frame::decode(&wire[..255], FabricKind::Net), Ok(None));
    assert!(Frame::decode(&wire, FabricKind::Shm).is_err());
    for at in [0, 4, 5, 6, 7, 46, 48] {
        let mut damaged = wire;
        damaged[at] = 0xff;
        assert!(Frame::decode(&damaged, FabricKind::Net).is_err(), "byte {at}");
    }
}
