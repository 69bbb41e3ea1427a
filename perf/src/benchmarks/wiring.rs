//! What differs between the transports when a queue pair is made and connected.

use crate::{
    control::{dial, until_listening},
    session::Session,
};
use anyhow::{Result, bail};
use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};
use verbline::{
    address::{QKey, QueuePairAddress},
    info::{FabricKind, LinkLayer},
    memory::SharedBuffer,
    queue::{
        AddressHandle, CmListener, CmRequest, ConnectOptions, Datagram, Managed, Membership,
        QueuePair, QueuePairBuilder, Rc, RequestOn, Transport, Uc, Ud,
    },
};

const PERFTEST_QKEY: QKey = QKey::new(0x1111_1111);

/// The multicast groups of `-g`. Each direction has its own, since a member hears itself.
#[derive(Clone, Copy, Debug)]
pub struct Groups {
    incoming: IpAddr,
    outgoing: IpAddr,
}

impl Session<'_> {
    /// The groups for a queue pair with the address `local`, with `-g`.
    pub fn groups(&self, local: &QueuePairAddress) -> Option<Groups> {
        let path = &self.settings.flags.path;
        let is_on_ip = self.device.fabric() == FabricKind::Net
            || self.device.info().ports.iter().all(|port| port.link_layer == LinkLayer::Ethernet);
        // Runs on different ports must not hear each other.
        let run = u32::from(self.control.channel.server.port()) << 1;
        let first = path.group.unwrap_or(match is_on_ip && local.gid().to_ip().is_ipv6() {
            true => Ipv6Addr::from_bits(0xff15 << 112 | u128::from(run)).into(),
            false => Ipv4Addr::from_bits(0xefc0 << 16 | run).into(),
        });
        let second = match first {
            IpAddr::V4(ip) => Ipv4Addr::from_bits(ip.to_bits() ^ 1).into(),
            IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() ^ 1).into(),
        };
        let (outgoing, incoming) =
            if self.settings.leads() { (first, second) } else { (second, first) };
        path.multicast.then_some(Groups { incoming, outgoing })
    }

    /// Makes a queue pair for each lane through rdma_cm: by `call` on the client, and by `answer`
    /// on the server.
    async fn each_by_cm<T: Managed, L>(
        &mut self,
        call: impl AsyncFn(SocketAddr) -> Result<L>,
        answer: impl AsyncFn(CmRequest<T>) -> Result<L>,
    ) -> Result<Vec<L>> {
        let (server, count) = (self.control.channel.server, self.settings.lanes());
        let listener = match self.settings.is_client() {
            true => None,
            false => Some(CmListener::<T>::bind(self.device, server).await?),
        };
        self.control.barrier().await?;
        let mut lanes = Vec::new();
        let connecting = async {
            while lanes.len() < count {
                lanes.push(match &listener {
                    None => call(server).await?,
                    Some(listener) => answer(listener.accept().await?).await?,
                });
            }
            Ok(())
        };
        self.while_peer_lives(connecting).await?;
        self.control.barrier().await?;
        Ok(lanes)
    }
}

/// A queue pair from rdma_cm, and its route if that came with it.
pub type Dialled<T> = (QueuePair<T>, Option<<T as Wiring>::Route>);

pub trait Wiring: Transport + Clone {
    /// What a send needs beside its payload.
    type Route;
    type Send: RequestOn<Self>;

    fn tune(builder: QueuePairBuilder<Self>, _: &Session<'_>) -> QueuePairBuilder<Self> {
        builder
    }

    async fn attach(
        pair: &QueuePair<Self>,
        peer: &QueuePairAddress,
        groups: Option<Groups>,
    ) -> Result<Self::Route>;

    /// Makes all the lanes' queue pairs, and has them meet the peer's through rdma_cm.
    async fn connect_by_cm(
        _: &mut Session<'_>,
        _: &QueuePairBuilder<Self>,
    ) -> Result<Vec<Dialled<Self>>> {
        bail!("-R needs -c RC or -c UD")
    }

    fn send(route: &Self::Route, payload: SharedBuffer) -> Self::Send;
}

impl Wiring for Rc {
    type Route = ();
    type Send = SharedBuffer;

    fn tune(mut builder: QueuePairBuilder<Self>, session: &Session<'_>) -> QueuePairBuilder<Self> {
        let flags = &session.settings.flags;
        if let Some(exponent) = flags.path.qp_timeout {
            // On the wire 0 means for ever, and the library has no such wait.
            let exponent = if exponent == 0 { 31 } else { exponent };
            builder = builder.ack_timeout(Duration::from_nanos(4096 << exponent));
        }
        if let Some(count) = flags.path.retry_count {
            builder = builder.retries(count);
        }
        builder.max_reads(flags.outs.unwrap_or(session.device.capabilities().max_reads))
    }

    async fn attach(
        pair: &QueuePair<Self>,
        peer: &QueuePairAddress,
        _: Option<Groups>,
    ) -> Result<()> {
        Ok(pair.connect(peer).await?)
    }

    async fn connect_by_cm(
        session: &mut Session<'_>,
        builder: &QueuePairBuilder<Self>,
    ) -> Result<Vec<Dialled<Self>>> {
        let call = async |server| Ok((dial(|| builder.build(), server).await?, Some(())));
        let answer = async |request: CmRequest<Self>| {
            let pair = builder.build()?;
            request.accept(&pair, &[]).await?;
            Ok((pair, Some(())))
        };
        session.each_by_cm(call, answer).await
    }

    #[inline]
    fn send((): &(), payload: SharedBuffer) -> SharedBuffer {
        payload
    }
}

impl Wiring for Uc {
    type Route = ();
    type Send = SharedBuffer;

    async fn attach(
        pair: &QueuePair<Self>,
        peer: &QueuePairAddress,
        _: Option<Groups>,
    ) -> Result<()> {
        Ok(pair.connect(peer).await?)
    }

    #[inline]
    fn send((): &(), payload: SharedBuffer) -> SharedBuffer {
        payload
    }
}

/// Where a lane's datagrams go.
pub struct Destination {
    handle: AddressHandle,
    _memberships: Option<[Membership; 2]>,
}

impl Wiring for Ud {
    type Route = Destination;
    type Send = Datagram<SharedBuffer>;

    fn tune(builder: QueuePairBuilder<Self>, session: &Session<'_>) -> QueuePairBuilder<Self> {
        let flags = &session.settings.flags;
        // Look-ups and groups go by rdma_cm's Q_Key, which is the default.
        if flags.rdma_cm || flags.path.multicast { builder } else { builder.qkey(PERFTEST_QKEY) }
    }

    async fn attach(
        pair: &QueuePair<Self>,
        peer: &QueuePairAddress,
        groups: Option<Groups>,
    ) -> Result<Destination> {
        let Some(Groups { incoming, outgoing }) = groups else {
            return Ok(Destination {
                handle: pair.address_handle(peer).await?,
                _memberships: None,
            });
        };
        let memberships = [pair.join_send_only(outgoing).await?, pair.join(incoming).await?];
        let handle = memberships[0].address_handle().clone();
        Ok(Destination { handle, _memberships: Some(memberships) })
    }

    async fn connect_by_cm(
        session: &mut Session<'_>,
        builder: &QueuePairBuilder<Self>,
    ) -> Result<Vec<Dialled<Self>>> {
        let call = async |server| {
            let (pair, options) = (builder.build()?, ConnectOptions::new());
            let (peer, _) = until_listening(async || pair.look_up(server, &options).await).await?;
            let route = Self::attach(&pair, &peer, None).await?;
            Ok((pair, Some(route)))
        };
        let answer = async |request: CmRequest<Self>| {
            let pair = builder.build()?;
            request.answer(&pair, &[])?;
            Ok((pair, None))
        };
        session.each_by_cm(call, answer).await
    }

    #[inline]
    fn send(route: &Destination, payload: SharedBuffer) -> Self::Send {
        Datagram::new(payload, &route.handle)
    }
}
