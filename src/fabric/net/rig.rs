//! The net driver behind the seam, and a peer that meets it properly and then sends what it likes.

use super::{
    driver::NetDriver,
    stream::frame::{Frame, Header},
    transport::Tcp,
    *,
};
use crate::{
    address::{Lid, QueuePairNumber},
    fabric::{
        QueueId, QueueSpec, Service,
        TransportKind::ReliableConnected,
        soft::{
            Connector, SocketTransport,
            rig::{self, spec},
        },
    },
};
use std::{io::Write, net::TcpStream, time::Instant};

pub type End = rig::End<Net>;

impl rig::Rigged for Net {
    type Driver = NetDriver;
    const MEMORY: usize = 64 << 20;

    fn open() -> Self {
        net(Engine::probe())
    }

    fn own_driver(&self, selector: Arc<Selector>) -> NetDriver {
        self.new_driver(selector).unwrap()
    }
}

pub fn net(engine: Engine) -> Net {
    let interface = Interface::loopback();
    Net { info: info(&interface, &engine), interface, engine, windows: Arc::default() }
}

pub fn reliable(_: &mut NetDriver) -> QueueSpec {
    QueueSpec { max_reads: 16, ..spec(ReliableConnected) }
}

/// A socket on which the channel of a new queue pair of `victim` has been greeted.
pub fn rogue_peer_of(victim: &mut End) -> TcpStream {
    let (queue, grant) = victim.driver.create_queue(&spec(ReliableConnected)).unwrap();
    (victim.queue, victim.address) = (queue, grant.address);
    let (selector, tcp) = (Arc::new(Selector::new().unwrap()), Tcp(Interface::loopback()));
    let any_port = "127.0.0.1:0".parse().unwrap();
    let (listener, local) = tcp.listen(any_port, Service::Connected).unwrap();
    let mut own = victim.address.with_number(QueuePairNumber::new(2));
    own.lid = Lid::new(local.port());
    let mut connector = Connector::new(tcp, selector.clone());
    connector.listen_direct(listener).unwrap();
    connector.register(QueueId(0), own, ReliableConnected);
    connector.connect_direct(QueueId(0), &victim.address).unwrap();
    victim.driver.connect(queue, &own).unwrap();
    let mut ready = Vec::new();
    let mut socket = victim.turn_until(|_| {
        selector.collect(&mut ready);
        connector.service(&ready, Instant::now());
        connector.next_connected().map(|connected| connected.socket.into_plain::<TcpStream>())
    });
    let (from, from_psn, to_psn) = (own.number, own.psn, victim.address.psn);
    let hello = Frame::Hello { from, from_psn, to_psn, reliable: true, answer: false };
    socket.write_all(&encode(victim, 0, hello)).unwrap();
    // The victim's answer shows that its channel is open.
    victim.turn_until(|_| socket.peek(&mut [0; 512]).ok().filter(|&len| len >= 64));
    socket
}

pub fn encode(to: &End, payload: u32, frame: Frame) -> Vec<u8> {
    let mut bytes = Vec::new();
    Header { channel: to.address.number, payload, frame }.encode(&mut bytes);
    bytes
}
