use super::{
    answering::*,
    frame::{Frame, Purpose},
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

impl Medium for Loopback {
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
    meeting: Meeting<Loopback>,
    address: QueuePairAddress,
}

impl End {
    fn new(number: u32) -> Self {
        let mut meeting = Meeting::new(Loopback, Arc::new(Selector::new().unwrap()));
        let (socket, local) = Loopback.listen(ANY_PORT, Service::Connected).unwrap();
        meeting.listen_direct(socket).unwrap();
        let (lid, gid) = (Lid::new(local.port()), Gid::from(local.ip()));
        let address = QueuePairAddress::new(lid, gid, QueuePairNumber::new(number));
        let address = QueuePairAddress { fabric: FabricKind::Net, psn: Psn::new(7), ..address };
        meeting.enrol(QUEUE, address, TransportKind::ReliableConnected);
        Self { meeting, address }
    }

    fn turn(&mut self, now: Instant) {
        let mut ready = Vec::new();
        self.meeting.selector.collect(&mut ready);
        self.meeting.service(&ready, now);
    }

    /// Runs both ends until this one has news.
    fn wait(&mut self, other: &mut Self) {
        let start = Instant::now();
        while !self.meeting.has_news() {
            assert!(start.elapsed() < Duration::from_secs(60), "nothing happened");
            other.turn(Instant::now());
            self.turn(Instant::now());
        }
    }

    fn event(&mut self, other: &mut Self) -> Event {
        self.wait(other);
        self.meeting.events.remove(0)
    }

    fn stream(&mut self, other: &mut Self) -> UnixStream {
        self.wait(other);
        let met = self.meeting.next_met().expect("a connection");
        assert_eq!(met.peer, other.address);
        let stream = met.socket.into_plain::<UnixStream>();
        stream.set_nonblocking(false).unwrap();
        stream
    }

    fn listen(&mut self) -> SocketAddr {
        let listener = self.meeting.listen(ANY_PORT, Service::Connected, 4).unwrap();
        self.meeting.addresses(listener).local.unwrap()
    }

    fn request(&mut self, server: &mut Self) -> CmId {
        let id = self.meeting.resolve(server.listen(), Service::Connected);
        assert!(matches!(self.event(server), Event::Cm(_, CmEvent::Resolved)));
        let error = self.meeting.connect(id, Some(QUEUE), &[1; 57]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        self.meeting.connect(id, Some(QUEUE), &[1; 56]).unwrap();
        match server.event(self) {
            Event::Cm(_, CmEvent::Request { id, private_data }) if private_data == [1; 56] => id,
            other => panic!("{other:?}"),
        }
    }
}

fn assert_joined(a: &mut End, b: &mut End) {
    a.stream(b).write_all(b"first").unwrap();
    let mut heard = [0; 5];
    b.stream(a).read_exact(&mut heard).unwrap();
    assert_eq!(&heard, b"first");
}

#[test]
fn an_accepted_request_joins_both_ends_and_carries_private_data() {
    let (mut client, mut server) = (End::new(1), End::new(2));
    let request = client.request(&mut server);
    server.meeting.accept(request, QUEUE, &[2; 196]).unwrap();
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
    server.meeting.reject(request, b"no").unwrap();
    server.meeting.close(request);
    let event = client.event(&mut server);
    assert!(
        matches!(event, Event::Cm(_, CmEvent::Rejected { private_data, .. }) if private_data == b"no")
    );
}

#[test]
fn either_end_may_connect_by_address_long_before_the_other() {
    for (first, second) in [(1, 2), (2, 1)] {
        let (mut early, mut late) = (End::new(first), End::new(second));
        early.meeting.connect_direct(QUEUE, &late.address).unwrap();
        while late.meeting.queues[&QUEUE.0].parked.is_empty() {
            early.turn(Instant::now());
            late.turn(Instant::now());
        }
        late.turn(Instant::now() + 100 * PATIENCE);
        late.meeting.connect_direct(QUEUE, &early.address).unwrap();
        assert_joined(&mut early, &mut late);
    }
}

#[test]
fn a_caller_with_the_wrong_sequence_number_is_turned_away() {
    let (mut caller, mut other) = (End::new(1), End::new(2));
    caller.meeting.connect_direct(QUEUE, &other.address.with_psn(Psn::new(8))).unwrap();
    let event = caller.event(&mut other);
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
    let mut callers = vec![junk];
    let start = Instant::now();
    for _ in 0..MOST_SILENT + 8 {
        callers.push(TcpStream::connect(address).unwrap());
        server.turn(start);
        assert!(server.meeting.silent.len() <= MOST_SILENT);
    }
    for step in 1..=4 {
        server.turn(start + step * PATIENCE);
    }
    assert!(!server.meeting.has_news() && server.meeting.deadline().is_none());
    for mut caller in callers {
        caller.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        caller.read_to_end(&mut Vec::new()).unwrap();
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
