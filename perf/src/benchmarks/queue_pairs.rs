//! Making queue pairs as the flags say, and connecting them to a verbline or a stock peer.

use crate::{
    cli::spelling,
    control::{Key, dial, perftest::Moment},
    session::Session,
};
use anyhow::{Context, Result, bail};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use verbline::{
    address::{QKey, QueuePairAddress},
    info::FabricKind,
    memory::{Access, RemoteWindow, SharedBuffer, Window},
    queue::{
        AddressHandle, CmListener, Datagram, QueuePair, QueuePairBuilder, Rc, RequestOn, Transport,
        Uc, Ud,
    },
};

const PERFTEST_QKEY: QKey = QKey::new(0x1111_1111);

/// What differs between the transports.
pub trait Wiring: Transport + Sized {
    /// What a send needs beside its payload.
    type Route;
    type Send: RequestOn<Self>;

    fn tune(builder: QueuePairBuilder<Self>, _: &Session<'_>) -> QueuePairBuilder<Self> {
        builder
    }

    async fn attach(pair: &QueuePair<Self>, peer: &QueuePairAddress) -> Result<Self::Route>;

    /// Makes all the lanes' queue pairs, connected through rdma_cm.
    async fn connect_by_cm(
        _: &mut Session<'_>,
        _: &QueuePairBuilder<Self>,
    ) -> Result<Vec<(QueuePair<Self>, Self::Route)>> {
        bail!("-R needs -c RC")
    }

    fn send(route: &Self::Route, payload: SharedBuffer) -> Self::Send;
}

impl Wiring for Rc {
    type Route = ();
    type Send = SharedBuffer;

    fn tune(builder: QueuePairBuilder<Self>, session: &Session<'_>) -> QueuePairBuilder<Self> {
        let most = session.device.capabilities().max_reads;
        builder.max_reads(session.settings.flags.outs.unwrap_or(most))
    }

    async fn attach(pair: &QueuePair<Self>, peer: &QueuePairAddress) -> Result<()> {
        Ok(pair.connect(peer).await?)
    }

    async fn connect_by_cm(
        session: &mut Session<'_>,
        builder: &QueuePairBuilder<Self>,
    ) -> Result<Vec<(QueuePair<Self>, ())>> {
        let (server, lanes) = (session.control.channel.server, session.settings.lanes());
        let listener = match session.settings.is_client() {
            true => None,
            false => Some(CmListener::<Rc>::bind(session.device, server).await?),
        };
        session.control.barrier().await?;
        let mut pairs = Vec::new();
        let connecting = async {
            while pairs.len() < lanes {
                let pair = match &listener {
                    None => dial(|| builder.build(), server).await?,
                    Some(listener) => {
                        let pair = builder.build()?;
                        listener.accept().await?.accept(&pair, &[]).await?;
                        pair
                    }
                };
                pairs.push((pair, ()));
            }
            Ok(())
        };
        session.while_peer_lives(connecting).await?;
        session.control.barrier().await?;
        Ok(pairs)
    }

    #[inline]
    fn send((): &(), payload: SharedBuffer) -> SharedBuffer {
        payload
    }
}

impl Wiring for Uc {
    type Route = ();
    type Send = SharedBuffer;

    async fn attach(pair: &QueuePair<Self>, peer: &QueuePairAddress) -> Result<()> {
        Ok(pair.connect(peer).await?)
    }

    #[inline]
    fn send((): &(), payload: SharedBuffer) -> SharedBuffer {
        payload
    }
}

impl Wiring for Ud {
    type Route = AddressHandle;
    type Send = Datagram<SharedBuffer>;

    fn tune(builder: QueuePairBuilder<Self>, _: &Session<'_>) -> QueuePairBuilder<Self> {
        builder.qkey(PERFTEST_QKEY)
    }

    async fn attach(pair: &QueuePair<Self>, peer: &QueuePairAddress) -> Result<AddressHandle> {
        Ok(pair.address_handle(peer).await?)
    }

    #[inline]
    fn send(route: &AddressHandle, payload: SharedBuffer) -> Self::Send {
        Datagram::new(payload, route)
    }
}

/// A queue pair that is ready to reach its peer.
pub struct Lane<T: Wiring> {
    pub pair: QueuePair<T>,
    pub route: T::Route,
}

/// A queue pair with a window at each end.
pub struct WindowLane<T: Wiring> {
    pub pair: QueuePair<T>,
    pub local: Window,
    pub remote: RemoteWindow,
}

/// A lane, as told to a verbline peer.
#[derive(Serialize, Deserialize)]
struct Introduction {
    address: String,
    window: Option<String>,
}

impl Session<'_> {
    pub fn queue_pair<T: Wiring>(&self) -> QueuePairBuilder<T> {
        let flags = &self.settings.flags;
        let mut builder = (self.device.queue_pair::<T>())
            .mtu(self.control.mtu)
            .send_depth(self.settings.send_depth())
            .send_segments(1);
        if let Some(level) = flags.service_level {
            builder = builder.service_level(level);
        }
        if let Some(class) = flags.traffic_class {
            builder = builder.traffic_class(class);
        }
        if let Some(bytes) = flags.inline_size {
            builder = builder.inline_limit(bytes);
        }
        if let Some(requests) = flags.post_list {
            builder = builder.doorbell_batch(requests);
        }
        if let Some(requests) = flags.cq_mod {
            builder = builder.signal_interval(requests);
        }
        T::tune(builder, self)
    }

    pub async fn lanes<T: Wiring>(
        &mut self,
        builder: &QueuePairBuilder<T>,
    ) -> Result<Vec<Lane<T>>> {
        Ok(self.connect(builder, &[]).await?.0)
    }

    /// Lanes whose windows start as zeros and have at least `len` bytes.
    pub async fn window_lanes<T: Wiring>(
        &mut self,
        len: usize,
        access: Access,
    ) -> Result<Vec<WindowLane<T>>> {
        let (pool, len) = (self.device.pool(), len.max(self.control.page));
        let mut windows = Vec::new();
        for _ in 0..self.settings.lanes() {
            let mut buffer = pool.try_alloc(len)?;
            buffer.resize(len, 0);
            windows.push(pool.open_window(buffer, access).map_err(verbline::Error::from)?);
        }
        let (lanes, remotes) = self.connect(&self.queue_pair().receive_depth(1), &windows).await?;
        let parts = lanes.into_iter().zip(windows).zip(remotes);
        Ok(parts
            .map(|((lane, local), remote)| WindowLane { pair: lane.pair, local, remote })
            .collect())
    }

    /// Gives the lanes, and the peer's window for each of `windows`.
    async fn connect<T: Wiring>(
        &mut self,
        builder: &QueuePairBuilder<T>,
        windows: &[Window],
    ) -> Result<(Vec<Lane<T>>, Vec<RemoteWindow>)> {
        let (pairs, mut routes): (Vec<_>, Vec<_>) = if self.settings.flags.rdma_cm {
            T::connect_by_cm(self, builder).await?.into_iter().unzip()
        } else {
            let pairs = (0..self.settings.lanes()).map(|_| builder.build());
            (pairs.collect::<Result<_, _>>()?, Vec::new())
        };
        let (mut addresses, mut remotes) = (Vec::new(), Vec::new());
        let ours = (0..).zip(&pairs).map(|(index, pair): (usize, _)| {
            (pair.address(), windows.get(index).map(Window::remote))
        });
        for (address, window) in self.introduce(ours.collect()).await? {
            addresses.push(address);
            remotes.extend(window);
        }
        if routes.is_empty() {
            let attaching = pairs.iter().zip(&addresses).map(|(pair, peer)| T::attach(pair, peer));
            routes = self.while_peer_lives(try_join_all(attaching)).await?;
        }
        match self.control.is_stock {
            true => _ = self.control.follow(Moment::Connected, self.latest).await?,
            false => self.control.barrier().await?,
        }
        self.note_queue_pairs(pairs[0].inline_limit());
        let lanes = pairs.into_iter().zip(routes).map(|(pair, route)| Lane { pair, route });
        Ok((lanes.collect(), remotes))
    }

    /// Trades each lane's address and window for the peer's.
    async fn introduce(
        &mut self,
        ours: Vec<(QueuePairAddress, Option<RemoteWindow>)>,
    ) -> Result<Vec<(QueuePairAddress, Option<RemoteWindow>)>> {
        if self.control.is_stock {
            let keys = ours.iter().map(|(address, window)| Key::new(address, *window));
            let keys = self.control.swap_keys(keys.collect()).await?;
            let theirs = keys.iter().zip(&ours).map(|(key, (address, window))| {
                (key.address(address), window.map(|window| key.window(window.len())))
            });
            return Ok(theirs.collect());
        }
        let mut theirs = Vec::new();
        for (address, window) in ours {
            let text = window.map(|window| window.to_string());
            let told = Introduction { address: address.to_string(), window: text };
            let heard = self.control.exchange(&told).await?;
            let remote = window.map(|_| heard.window.context("the peer opened no window"));
            let remote = remote.transpose()?.map(|text| text.parse()).transpose()?;
            theirs.push((heard.address.parse()?, remote));
        }
        Ok(theirs)
    }

    fn note_queue_pairs(&mut self, inline_limit: usize) {
        let (flags, report) = (&self.settings.flags, &mut self.report);
        let switch = |on| if on { "ON" } else { "OFF" };
        report.note("Connection type", spelling(flags.connection));
        report.note("Number of qps", flags.queue_pairs);
        report.note("TX depth", self.settings.send_depth());
        report.note("Max inline data", inline_limit);
        report.note("Using SRQ", switch(flags.use_srq));
        report.note("rdma_cm QPs", switch(flags.rdma_cm));
        if self.device.fabric() == FabricKind::Verbs {
            report.note("GID index", self.device.gid_index());
        }
    }
}
