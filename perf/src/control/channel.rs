//! The byte stream that carries the handshake: TCP, or with `-R` or `-z` a queue pair of its own.

use crate::{report, settings::Settings};
use anyhow::{Context, Result, anyhow, bail};
use async_io::{Async, Timer};
use futures_util::future::{Either, select};
use rustix::net::sockopt;
use socket2::{Domain, Socket, Type};
use std::{
    io::{self, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    pin::pin,
    task::Poll,
    time::{Duration, Instant},
};
use verbline::{
    Device, ErrorKind, Poller,
    info::GidKind,
    queue::{CmListener, ConnectOptions, QueuePair, Rc},
};

/// How long a client tries again, since scripts start it together with its server.
const SERVER_START: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(20);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A read spins for so long first, so that both ends leave a barrier together.
const SPIN: Duration = Duration::from_millis(5);
const CHUNK: usize = 4096;

enum Carrier {
    Tcp(Async<TcpStream>),
    QueuePair(QueuePair<Rc>),
}

/// What the peer has done that this end has not yet read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    Nothing,
    Wrote,
    HungUp,
}

/// The error of a peer that closed the channel too early.
#[derive(Debug)]
pub struct HungUp;

impl std::fmt::Display for HungUp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the peer hung up before the end of the run")
    }
}

impl std::error::Error for HungUp {}

pub struct Channel {
    carrier: Carrier,
    inbox: Vec<u8>,
    hung_up: bool,
    /// The address at which the peer reaches this end.
    pub local_ip: IpAddr,
    pub server: SocketAddr,
    /// How long a read waits.
    pub patience: Option<Duration>,
    /// Driven during a read, as the peer may still need its help.
    pub poller: Option<Poller>,
}

impl Channel {
    /// Connects to the server, or waits for a client. `device` carries the channel through rdma_cm.
    pub fn open(settings: &Settings, device: &Device) -> Result<Self> {
        let flags = &settings.flags;
        let Some(host) = &flags.server else {
            return match settings.meets_by_cm() {
                true => async_io::block_on(Self::accept_by_cm(settings, device)),
                false => Self::accept(settings),
            };
        };
        let addresses: Vec<_> = (host.as_str(), flags.port)
            .to_socket_addrs()
            .with_context(|| format!("cannot resolve {host}"))?
            .collect();
        match settings.meets_by_cm() {
            true => async_io::block_on(Self::connect_by_cm(&addresses, device)),
            false => Self::connect(&addresses, flags.source_ip),
        }
        .with_context(|| format!("cannot reach a server at {host}, port {}", flags.port))
    }

    fn new(carrier: Carrier, local_ip: IpAddr, server: SocketAddr) -> Self {
        let (inbox, local_ip) = (Vec::new(), local_ip.to_canonical());
        Self { carrier, inbox, hung_up: false, local_ip, server, patience: None, poller: None }
    }

    fn on_tcp(stream: TcpStream, server: SocketAddr) -> Result<Self> {
        stream.set_nodelay(true)?;
        // A passive end waits without a limit, so this is how it learns of a host that fell silent.
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, Duration::from_secs(10))?;
        sockopt::set_tcp_keepintvl(&stream, Duration::from_secs(2))?;
        let local_ip = stream.local_addr()?.ip();
        Ok(Self::new(Carrier::Tcp(Async::new(stream)?), local_ip, server))
    }

    fn accept(settings: &Settings) -> Result<Self> {
        let port = settings.flags.port;
        let listener = match settings.flags.source_ip {
            Some(ip) => TcpListener::bind((ip, port)),
            None => TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))
                .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))),
        }
        .with_context(|| format!("cannot listen on port {port}"))?;
        let server = listener.local_addr()?;
        report::announce(settings, server)?;
        Self::on_tcp(listener.accept().context("cannot accept a client")?.0, server)
    }

    fn connect(addresses: &[SocketAddr], source: Option<IpAddr>) -> Result<Self> {
        let started = Instant::now();
        loop {
            let mut failure = io::Error::other("it has no address");
            for address in addresses {
                match connect_from(source, *address) {
                    // With no server there, the kernel may pick that very port for this end.
                    Ok(stream) if stream.local_addr()? == stream.peer_addr()? => {
                        failure = io::ErrorKind::ConnectionRefused.into();
                    }
                    Ok(stream) => return Self::on_tcp(stream, *address),
                    Err(error) => failure = error,
                }
            }
            if started.elapsed() > SERVER_START {
                return Err(failure.into());
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    async fn accept_by_cm(settings: &Settings, device: &Device) -> Result<Self> {
        let flags = &settings.flags;
        let takes_ipv6 = flags.path.ipv6 && flags.rdma_cm;
        let any =
            if takes_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let ip = flags.source_ip.unwrap_or(any);
        let ip = if flags.pair { card_ip(device).unwrap_or(ip) } else { ip };
        let listener = CmListener::<Rc>::bind(device, SocketAddr::new(ip, flags.port)).await?;
        let server = listener.local_addr();
        report::announce(settings, server)?;
        let pair = small_pair(device)?;
        listener.accept().await?.accept(&pair, &[]).await?;
        Ok(Self::new(Carrier::QueuePair(pair), ip, server))
    }

    async fn connect_by_cm(addresses: &[SocketAddr], device: &Device) -> Result<Self> {
        let server = addresses.iter().find(|address| address.is_ipv4()).or(addresses.first());
        let server = *server.context("it has no address")?;
        let pair = dial(|| small_pair(device), server).await?;
        Ok(Self::new(Carrier::QueuePair(pair), Ipv4Addr::UNSPECIFIED.into(), server))
    }

    /// Sends `bytes` in one piece. A failure shows in the next read, after what the peer had sent.
    pub async fn write(&mut self, bytes: &[u8]) {
        let written = async {
            for chunk in bytes.chunks(CHUNK) {
                match &self.carrier {
                    Carrier::Tcp(stream) => {
                        let mut left = chunk;
                        while !left.is_empty() {
                            left = &left[stream.write_with(|mut to| to.write(left)).await?..];
                        }
                    }
                    Carrier::QueuePair(pair) => {
                        pair.send(pair.device().pool().copy_from_slice(chunk).await?).await?;
                    }
                }
            }
            io::Result::Ok(())
        };
        let limit = self.patience.map_or_else(Timer::never, Timer::after);
        let failed = !matches!(select(pin!(written), limit).await, Either::Left((Ok(()), _)));
        self.hung_up |= failed;
    }

    pub async fn read(&mut self, len: usize) -> Result<Vec<u8>> {
        let started = Instant::now();
        loop {
            while self.inbox.len() < len && self.take_in() {}
            if self.inbox.len() >= len {
                return Ok(self.inbox.drain(..len).collect());
            } else if self.hung_up {
                bail!(HungUp);
            } else if started.elapsed() < SPIN {
                std::thread::yield_now();
                self.poller.as_ref().map(|poller| poller.turn(64));
                yield_now().await;
            } else {
                self.sleep(started).await?;
            }
        }
    }

    /// Looks without waiting.
    pub fn news(&mut self) -> News {
        while self.inbox.len() < CHUNK && self.take_in() {}
        match (self.hung_up, self.inbox.is_empty()) {
            (true, _) => News::HungUp,
            (false, true) => News::Nothing,
            (false, false) => News::Wrote,
        }
    }

    /// Moves what has arrived to the inbox. Says whether there was any.
    fn take_in(&mut self) -> bool {
        let before = self.inbox.len();
        match &self.carrier {
            Carrier::Tcp(stream) => {
                let mut chunk = [0; CHUNK];
                match stream.get_ref().read(&mut chunk) {
                    Ok(len @ 1..) => self.inbox.extend_from_slice(&chunk[..len]),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    _ => self.hung_up = true,
                }
            }
            Carrier::QueuePair(pair) => match pair.try_recv() {
                Ok(Some(message)) => self.inbox.extend_from_slice(&message),
                Ok(None) => {}
                Err(_) => self.hung_up = true,
            },
        }
        self.inbox.len() > before
    }

    /// Sleeps until there may be something to take in.
    async fn sleep(&mut self, since: Instant) -> Result<()> {
        let Self { carrier, inbox, poller, patience, .. } = self;
        let arrival = async {
            // An error stays, and `take_in` meets it again.
            match carrier {
                Carrier::Tcp(stream) => _ = stream.readable().await,
                Carrier::QueuePair(pair) => {
                    _ = pair.recv().await.map(|message| inbox.extend_from_slice(&message));
                }
            }
        };
        let driving = async {
            match poller {
                Some(poller) => poller.run().await,
                None => std::future::pending().await,
            }
        };
        let limit = patience.map_or_else(Timer::never, |patience| Timer::at(since + patience));
        match select(pin!(arrival), select(limit, pin!(driving))).await {
            Either::Left(_) => Ok(()),
            Either::Right(_) => {
                Err(anyhow!("the peer has said nothing for {:?}", patience.unwrap_or_default()))
            }
        }
    }
}

fn connect_from(source: Option<IpAddr>, server: SocketAddr) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(server), Type::STREAM, None)?;
    if let Some(ip) = source {
        let blame = |cause| io::Error::other(format!("cannot use --source_ip {ip}: {cause}"));
        socket.bind(&SocketAddr::new(ip, 0).into()).map_err(blame)?;
    }
    socket.connect_timeout(&server.into(), CONNECT_TIMEOUT)?;
    Ok(socket.into())
}

fn small_pair(device: &Device) -> verbline::Result<QueuePair<Rc>> {
    device.queue_pair::<Rc>().send_depth(4).receive_ring(CHUNK).receive_depth(4).build()
}

/// Connects a new queue pair to `server`, which may be about to listen.
pub async fn dial(
    build: impl Fn() -> verbline::Result<QueuePair<Rc>>,
    server: SocketAddr,
) -> Result<QueuePair<Rc>> {
    until_listening(async || {
        let pair = build()?;
        pair.connect_to(server, &ConnectOptions::new()).await.map(|_| pair)
    })
    .await
}

/// Repeats `attempt` for a while if it is rejected.
pub async fn until_listening<T>(attempt: impl AsyncFn() -> verbline::Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt().await {
            Ok(answer) => return Ok(answer),
            Err(error)
                if error.kind() == ErrorKind::Rejected && started.elapsed() < SERVER_START =>
            {
                Timer::after(RETRY_PAUSE).await;
            }
            Err(error) => return Err(error.into()),
        }
    }
}

/// The IP address of a RoCE card, which need not be the one that the handshake came by.
pub fn card_ip(device: &Device) -> Option<IpAddr> {
    let port = device.info().ports.iter().find(|port| port.number == device.port())?;
    let entry = port.gids.iter().find(|entry| entry.index == device.gid_index())?;
    let ip = entry.gid.to_ip();
    let link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    (matches!(entry.kind, GidKind::RoceV1 | GidKind::RoceV2) && !link_local).then_some(ip)
}

/// Lets the executor run other futures.
pub async fn yield_now() {
    let mut yielded = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
