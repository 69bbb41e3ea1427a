//! Making queue pairs as the flags say, and connecting them to a verbline or a stock peer.

use super::{memory::Use, wiring::Wiring};
use crate::{
    cli::spelling,
    control::{Key, perftest::Moment},
    report::End,
    session::Session,
};
use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use verbline::{
    address::{Lid, QueuePairAddress},
    info::FabricKind,
    memory::{Access, RemoteWindow, Window},
    queue::{QueuePair, QueuePairBuilder},
};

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
            .signal_interval(self.settings.signal_interval())
            .send_segments(1);
        // A software fabric takes it only from its queue pairs.
        if let Some(class) = self.settings.traffic_class() {
            builder = builder.traffic_class(class);
        }
        if let Some(hops) = flags.path.hop_limit {
            builder = builder.hop_limit(hops);
        }
        if let Some(megabits) = self.settings.static_rate() {
            builder = builder.static_rate(megabits);
        }
        if let Some(bytes) = flags.inline_size {
            builder = builder.inline_limit(bytes);
        }
        if let Some(requests) = flags.post_list {
            builder = builder.doorbell_batch(requests);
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
            let own = self.own_buffers(Use::Target, len, 1)?.and_then(|mut one| one.pop());
            let mut buffer = own.map_or_else(|| pool.try_alloc(len), Ok)?;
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
        let (pairs, routes): (Vec<_>, Vec<_>) = match self.settings.flags.rdma_cm {
            true => T::connect_by_cm(self, builder).await?.into_iter().unzip(),
            false => self.build_pairs(builder)?.into_iter().map(|pair| (pair, None)).unzip(),
        };
        let ours = (0..).zip(&pairs).map(|(index, pair): (usize, _)| {
            (pair.address(), windows.get(index).map(Window::remote))
        });
        let ours: Vec<_> = ours.collect();
        let mut theirs = self.introduce(&ours).await?;
        theirs.iter_mut().for_each(|(address, _)| *address = self.redirect(*address));
        let groups = self.groups(&ours[0].0);
        let attaching = pairs.iter().zip(&theirs).zip(routes).map(
            async |((pair, (peer, _)), route)| match route {
                Some(route) => Ok(route),
                None => T::attach(pair, peer, groups).await,
            },
        );
        let routes = self.while_peer_lives(try_join_all(attaching)).await?;
        let remotes = theirs.iter().filter_map(|(_, window)| *window).collect();
        self.report.note_ends(ours, theirs);
        match self.control.is_stock {
            true => _ = self.control.follow(Moment::Connected, self.latest).await?,
            false => self.control.barrier().await?,
        }
        self.note_queue_pairs(pairs[0].inline_limit());
        let lanes = pairs.into_iter().zip(routes).map(|(pair, route)| Lane { pair, route });
        Ok((lanes.collect(), remotes))
    }

    /// A queue pair for each lane. With `-O`, the second half is on the other port.
    fn build_pairs<T: Wiring>(&self, builder: &QueuePairBuilder<T>) -> Result<Vec<QueuePair<T>>> {
        let flags = &self.settings.flags;
        let second = self.settings.second_port(self.device)?.map(|port| {
            let builder = builder.clone().port(port.number);
            flags.gid_index.into_iter().fold(builder, QueuePairBuilder::gid_index)
        });
        let builders = [builder].into_iter().chain(&second);
        let pairs = builders.flat_map(|builder| (0..flags.queue_pairs).map(|_| builder.build()));
        Ok(pairs.collect::<Result<_, _>>()?)
    }

    /// The peer's address, with the LID of `--dlid`.
    fn redirect(&self, peer: QueuePairAddress) -> QueuePairAddress {
        match self.settings.flags.path.dlid {
            Some(lid) if peer.lid().get() != 0 && peer.fabric() == FabricKind::Verbs => {
                QueuePairAddress::new(Lid::new(lid), peer.gid(), peer.number())
                    .with_psn(peer.psn())
                    .with_mtu(peer.mtu())
                    .with_qkey(peer.qkey())
                    .with_max_reads(peer.max_reads())
            }
            _ => peer,
        }
    }

    /// Trades each lane's address and window for the peer's.
    async fn introduce(&mut self, ours: &[End]) -> Result<Vec<End>> {
        if self.control.is_stock {
            let keys = ours.iter().map(|(address, window)| Key::new(address, *window));
            let keys = self.control.swap_keys(keys.collect()).await?;
            let theirs = keys.iter().zip(ours).map(|(key, (address, window))| {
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
        report.note("Number of qps", self.settings.lanes());
        report.note("TX depth", self.settings.send_depth());
        report.note("Max inline data", inline_limit);
        report.note("Using SRQ", switch(flags.use_srq));
        report.note("rdma_cm QPs", switch(flags.rdma_cm));
        if self.device.fabric() == FabricKind::Verbs {
            report.note("GID index", self.device.gid_index());
        }
    }
}
