//! One round of each feature. Both ends run the same code, and each checks what it gets.

use super::line::Line;
use crate::payload::Pattern;
use anyhow::{Context, Result, ensure};
use async_io::Timer;
use futures_util::future::{Either, select, try_join};
use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    pin::pin,
    sync::atomic::Ordering,
    time::Duration,
};
use verbline::{
    Device, Error, ErrorKind,
    info::LinkLayer,
    mad::{AttributeId, Mad, Method, Status},
    memory::{Access, Buffer, RemoteWindow},
    queue::{CmListener, ConnectOptions, Message, QueuePair, QueuePairBuilder, Rc, Uc, Ud},
};

/// It fits the smallest MTU.
const SMALL: usize = 256;
const LARGE: usize = 256 << 10;
/// Nothing, inline, around a packet and a frame, and many packets.
const SIZES: [usize; 8] = [0, 1, 40, 1024, 4097, 8192, 8193, LARGE];
const BURST: usize = 200;

pub struct End {
    pub device: Device,
    pub ip: Option<IpAddr>,
    pub line: Line,
    pub is_server: bool,
    pub round: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Feature {
    Sends,
    Batches,
    Immediate,
    SharedReceives,
    Windows,
    Atomics,
    UnreliableConnected,
    Datagrams,
    Multicast,
    ConnectionManager,
    Connection,
    Endpoint,
    Administrator,
}

use Feature::*;

impl Feature {
    pub const ALL: [Self; 13] = [
        Sends,
        Batches,
        Immediate,
        SharedReceives,
        Windows,
        Atomics,
        UnreliableConnected,
        Datagrams,
        Multicast,
        ConnectionManager,
        Connection,
        Endpoint,
        Administrator,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Sends => "RC sends",
            Batches => "batches of sends",
            Immediate => "immediate data",
            SharedReceives => "shared receive queue",
            Windows => "WRITE and READ",
            Atomics => "atomics",
            UnreliableConnected => "UC sends",
            Datagrams => "datagrams",
            Multicast => "multicast",
            ConnectionManager => "rdma_cm",
            Connection => "Connection",
            Endpoint => "Endpoint",
            Administrator => "subnet administrator",
        }
    }

    /// Why this end cannot try it.
    pub fn obstacle(self, End { device, ip, is_server, .. }: &End) -> Option<&'static str> {
        let has = device.capabilities();
        let is_infiniband =
            device.info().ports.iter().any(|it| it.link_layer == LinkLayer::InfiniBand);
        let by_ip = *is_server && has.reliable_connected && !has.connect_by_address;
        let (is_present, needs_ip) = match self {
            Sends | Batches | Windows => (has.reliable_connected, by_ip),
            Immediate => (has.reliable_connected && has.immediate_data, by_ip),
            SharedReceives => (has.reliable_connected && has.shared_receive_queues, by_ip),
            Atomics => (has.atomics, by_ip),
            UnreliableConnected => (has.unreliable_connected, false),
            Datagrams | Endpoint => (has.unreliable_datagram, false),
            Multicast => (has.multicast, true),
            ConnectionManager | Connection => (has.reliable_connected, *is_server),
            Administrator => (is_infiniband, false),
        };
        let is_denied = |error: Error| error.kind() == ErrorKind::PermissionDenied;
        if !is_present {
            Some("the device lacks it")
        } else if needs_ip && ip.is_none() {
            Some("it needs the card's IP address: give --address")
        } else if self == Administrator && device.mad_agent().build().is_err_and(is_denied) {
            Some("it needs CAP_NET_RAW")
        } else {
            None
        }
    }

    pub async fn run(self, end: &mut End) -> Result<()> {
        match self {
            Sends => end.sends(false).await,
            ConnectionManager => end.sends(true).await,
            Batches => end.batches().await,
            Immediate => end.immediate().await,
            SharedReceives => end.shared_receives().await,
            Windows => end.windows().await,
            Atomics => end.atomics().await,
            UnreliableConnected => end.unreliable_connected().await,
            Datagrams => end.datagrams().await,
            Multicast => end.multicast().await,
            Connection => end.connection().await,
            Endpoint => end.endpoint().await,
            Administrator => end.administrator().await,
        }
    }
}

/// Each round ends with a meeting, as a queue pair that is dropped acknowledges nothing more.
impl End {
    /// The message `index` of this round that this end sends, or that the `other` does.
    fn pattern(&self, index: usize, other: bool) -> Pattern {
        Pattern {
            lane: usize::from(self.is_server != other),
            number: self.round << 16 | index as u64,
        }
    }

    async fn message(&self, index: usize, len: usize) -> Result<Buffer> {
        let mut buffer = self.device.pool().alloc(len).await?;
        self.pattern(index, false).fill(&mut buffer, len);
        Ok(buffer)
    }

    fn check(&self, index: usize, len: usize, bytes: &[u8]) -> Result<()> {
        ensure!(bytes.len() == len, "{} bytes came in place of {len}", bytes.len());
        self.pattern(index, true).check(bytes)
    }

    fn listen_address(&self) -> Result<SocketAddr> {
        Ok((self.ip.context("the card has no IP address")?, 0).into())
    }

    async fn connect(
        &mut self,
        builder: QueuePairBuilder<Rc>,
        by_ip: bool,
    ) -> Result<QueuePair<Rc>> {
        let pair = builder.build()?;
        if self.device.capabilities().connect_by_address && !by_ip {
            pair.connect(&self.line.swap(pair.address()).await?).await?;
        } else if self.is_server {
            let listener = CmListener::<Rc>::bind(&self.device, self.listen_address()?).await?;
            self.line.swap::<String>(listener.local_addr()).await?;
            listener.accept().await?.accept(&pair, &[]).await?;
        } else {
            pair.connect_to(self.line.swap::<SocketAddr>("").await?, &ConnectOptions::new())
                .await?;
        }
        self.line.meet().await.map(|()| pair)
    }

    fn with_ring(&self, len: usize, depth: usize) -> QueuePairBuilder<Rc> {
        self.device.queue_pair().receive_ring(len).receive_depth(depth)
    }

    /// Runs `send` and `receive`. The end that dialled sends first, as iWARP demands.
    async fn in_turn(
        &self,
        send: impl Future<Output = Result<()>>,
        receive: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        if self.is_server {
            receive.await?;
            return send.await;
        }
        send.await?;
        receive.await
    }

    async fn sends(&mut self, by_ip: bool) -> Result<()> {
        let pair = self.connect(self.with_ring(LARGE, SIZES.len()), by_ip).await?;
        let send = async {
            for (index, len) in SIZES.into_iter().enumerate() {
                let mut body = self.message(index, len).await?;
                pair.send((body.split_to(len / 3), body)).await.map_err(Error::from)?;
            }
            Ok(())
        };
        let receive = async {
            for (index, len) in SIZES.into_iter().enumerate() {
                self.check(index, len, &pair.recv().await?)?;
            }
            Ok(())
        };
        self.in_turn(send, receive).await?;
        self.line.meet().await
    }

    /// Chains of requests, most of them inline and unsignalled.
    async fn batches(&mut self) -> Result<()> {
        let pair = self.connect(self.with_ring(SMALL, BURST), false).await?;
        let send = async {
            let mut batch = Vec::new();
            for index in 0..BURST {
                batch.push(self.message(index, index).await?);
            }
            pair.post_batch(batch).await.map(drop).map_err(|failed| Error::from(failed).into())
        };
        let receive = async {
            for index in 0..BURST {
                self.check(index, index, &pair.recv().await?)?;
            }
            Ok(())
        };
        self.in_turn(send, receive).await?;
        self.line.meet().await
    }

    async fn immediate(&mut self) -> Result<()> {
        const DATA: u32 = 0x0102_0304;
        let pair = self.connect(self.with_ring(SMALL, 2), false).await?;
        let message = Message::new(self.message(0, SMALL).await?).immediate(DATA);
        let send = async { Ok(pair.post(message).await.map(drop).map_err(Error::from)?) };
        let receive = async {
            let received = pair.recv().await?;
            ensure!(received.immediate() == Some(DATA), "it came as {:x?}", received.immediate());
            self.check(0, SMALL, &received)
        };
        self.in_turn(send, receive).await?;
        self.line.meet().await
    }

    async fn shared_receives(&mut self) -> Result<()> {
        let shared = self.device.shared_receive_queue::<Rc>(SMALL, 8)?;
        let builder = self.device.queue_pair().shared_receives(&shared);
        let pairs =
            [self.connect(builder.clone(), false).await?, self.connect(builder, false).await?];
        for (index, pair) in pairs.iter().enumerate() {
            let message = self.message(index, SMALL).await?;
            let send = async { Ok(pair.send(message).await.map(drop).map_err(Error::from)?) };
            let receive = async {
                let (number, received) = shared.recv().await?;
                ensure!(number == pair.address().number(), "it came on queue pair {number}");
                self.check(index, SMALL, &received)
            };
            self.in_turn(send, receive).await?;
        }
        self.line.meet().await
    }

    async fn windows(&mut self) -> Result<()> {
        let pair = self.connect(self.with_ring(SMALL, 2), false).await?;
        let (bytes, pool) = (self.message(0, LARGE).await?, self.device.pool().clone());
        let window = pool.open_window(bytes, Access::READ | Access::WRITE).map_err(Error::from)?;
        let remote: RemoteWindow = self.line.swap(window.remote()).await?;
        for is_servers_turn in [false, true] {
            if self.is_server == is_servers_turn {
                let read =
                    pair.read(pool.alloc(LARGE).await?, remote).await.map_err(Error::from)?;
                self.check(0, LARGE, &read).context("READ")?;
                pair.write(self.message(1, LARGE).await?, remote).await.map_err(Error::from)?;
                // On iWARP only this shows that the WRITE has landed.
                pair.read(pool.alloc(1).await?, remote.slice(0, 1)?).await.map_err(Error::from)?;
            }
            self.line.meet().await?;
        }
        self.check(1, LARGE, &window.revoke().await?).context("WRITE")
    }

    async fn atomics(&mut self) -> Result<()> {
        let pair = self.connect(self.with_ring(SMALL, 2), false).await?;
        let zero = self.device.pool().copy_from_slice(&[0; 8]).await?;
        let window = self.device.pool().open_window(zero, Access::ATOMIC).map_err(Error::from)?;
        let remote: RemoteWindow = self.line.swap(window.remote()).await?;
        if !self.is_server {
            let found = [
                pair.fetch_add(remote, 5).await?,
                pair.compare_swap(remote, 4, 100).await?,
                pair.compare_swap(remote, 5, 9).await?,
            ];
            ensure!(found == [0, 5, 5], "they found {found:?} in place of [0, 5, 5]");
        }
        self.line.meet().await?;
        let left = window.atomic_u64(0)?.load(Ordering::Acquire);
        ensure!(!self.is_server || left == 9, "they left {left:#x} in place of 9");
        Ok(())
    }

    /// Sends again and again, as it may be lost, until the other end's message has come at both.
    async fn repeat(
        &mut self,
        send: impl AsyncFn(Buffer) -> Result<Buffer, Error>,
        receive: impl AsyncFn() -> Result<Buffer, Error>,
    ) -> Result<()> {
        self.line.meet().await?;
        let (mut message, expected) = (self.message(0, SMALL).await?, self.pattern(0, true));
        let own = message.to_vec();
        let sending = async {
            loop {
                message = send(message).await?;
                Timer::after(Duration::from_millis(50)).await;
            }
        };
        let receiving = async {
            // A group's member hears itself.
            let mut received = receive().await?;
            while received[..] == own {
                received = receive().await?;
            }
            ensure!(received.len() == SMALL, "{} bytes came in place of {SMALL}", received.len());
            expected.check(&received)?;
            self.line.meet().await
        };
        let (Either::Left((outcome, _)) | Either::Right((outcome, _))) =
            select(pin!(sending), pin!(receiving)).await;
        outcome
    }

    async fn unreliable_connected(&mut self) -> Result<()> {
        let pair = self.device.queue_pair::<Uc>().receive_ring(SMALL).build()?;
        pair.connect(&self.line.swap(pair.address()).await?).await?;
        let send = async |message: Buffer| Ok(pair.send(message).await?);
        self.repeat(send, async || Ok(pair.recv().await?.into_buffers())).await
    }

    async fn datagrams(&mut self) -> Result<()> {
        let pair = self.device.queue_pair::<Ud>().receive_ring(SMALL).build()?;
        let to = pair.address_handle(&self.line.swap(pair.address()).await?).await?;
        let send = async |message: Buffer| Ok(pair.send_to(message, &to).await?);
        self.repeat(send, async || Ok(pair.recv().await?.into_buffers())).await
    }

    async fn multicast(&mut self) -> Result<()> {
        // A new group each round, so that no datagram of the last is still on its way.
        let own = Ipv4Addr::new(239, 77, fastrand::u8(..), self.round as u8);
        let other = self.line.swap(own).await?;
        let pair = self.device.queue_pair::<Ud>().receive_ring(SMALL).build()?;
        let membership = pair.join(if self.is_server { own } else { other }.into()).await?;
        let send =
            async |message: Buffer| Ok(pair.send_to(message, membership.address_handle()).await?);
        self.repeat(send, async || Ok(pair.recv().await?.into_buffers())).await
    }

    async fn connection(&mut self) -> Result<()> {
        let connection = if self.is_server {
            let listener = self.device.listen(self.listen_address()?).await?;
            self.line.swap::<String>(listener.local_addr()).await?;
            listener.accept().await?
        } else {
            self.device.connect(self.line.swap::<SocketAddr>("").await?).await?
        };
        let lengths = || SIZES.into_iter().chain(0..BURST).enumerate();
        let send = async {
            for (index, len) in lengths() {
                connection.send(self.message(index, len).await?).await.map_err(Error::from)?;
            }
            anyhow::Ok(connection.shutdown().await?)
        };
        let receive = async {
            for (index, len) in lengths() {
                self.check(index, len, &connection.recv().await?.context("it ended early")?)?;
            }
            Ok(())
        };
        try_join(send, receive).await?;
        let path = connection.path();
        ensure!(path.fabric == self.device.fabric(), "it ran on {path}");
        self.line.meet().await
    }

    async fn endpoint(&mut self) -> Result<()> {
        let endpoint = self.device.endpoint().build()?;
        let peer = endpoint.peer(&self.line.swap(endpoint.address()).await?)?;
        let send = async {
            for (index, len) in SIZES.into_iter().enumerate() {
                endpoint
                    .send(peer, index as u64, self.message(index, len).await?)
                    .await
                    .map_err(Error::from)?;
            }
            anyhow::Ok(endpoint.flush(peer).await?)
        };
        let receive = async {
            for (index, len) in SIZES.into_iter().enumerate() {
                self.check(index, len, &endpoint.recv(index as u64).await?)?;
            }
            Ok(())
        };
        try_join(send, receive).await?;
        self.line.meet().await
    }

    async fn administrator(&mut self) -> Result<()> {
        let agent = self.device.mad_agent().build()?;
        let query = Mad::administration(Method::GET, AttributeId::CLASS_PORT_INFO, 0, &[]);
        let status =
            agent.request(&agent.subnet_administrator().await?, query).await?.header.status;
        ensure!(status == Status::SUCCESS, "it answered with status {status}");
        // It serves the whole subnet.
        Timer::after(Duration::from_millis(500)).await;
        Ok(())
    }
}
