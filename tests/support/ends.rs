//! The devices of a test's two ends, and the far one's IP addresses.

use super::{eventually, require, skip, standin};
use std::{
    env,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};
use verbline::{
    Device, DeviceBuilder,
    address::QueuePairAddress,
    info::{Capabilities, FabricKind, GidKind},
    queue::{Rc, Ud},
};

/// Two devices, each with its own pool and poller. The near end calls and the far end listens.
#[derive(Clone, Debug)]
pub struct Ends {
    pub near: Device,
    pub far: Device,
}

fn builder_for(card: u8) -> DeviceBuilder {
    match standin::hides_addresses() {
        true => Device::builder().address([127, 77, 0, card + 1].into()),
        false => Device::builder(),
    }
}

pub fn near_builder() -> DeviceBuilder {
    builder_for(0)
}

pub fn far_builder() -> DeviceBuilder {
    match env::var("VERBLINE_TEST_PEER_DEVICE") {
        Ok(name) => builder_for(1).name(name),
        Err(_) => near_builder(),
    }
}

/// The near end's device, for a test that needs only one.
pub fn open_device() -> Device {
    near_builder().open().expect("the near device opens")
}

/// What some cards lack. iWARP lacks all of it.
#[derive(Clone, Copy, Debug)]
pub enum Feature {
    Datagrams,
    ConnectByAddress,
    ImmediateData,
    RnrRetry,
    AcknowledgedSends,
}

/// Skips the test unless the near end's device has `feature`.
#[track_caller]
pub fn needs(feature: Feature) {
    let device = open_device();
    let has = device.capabilities();
    let present = match feature {
        Feature::Datagrams => has.unreliable_datagram,
        Feature::ConnectByAddress => has.connect_by_address,
        Feature::ImmediateData => has.immediate_data,
        Feature::RnrRetry => has.rnr_retry,
        Feature::AcknowledgedSends => has.acknowledged_sends,
    };
    require(&device, present, &format!("{feature:?}"));
}

/// The address of a new queue pair, of a transport that the device has.
pub fn any_address(device: &Device) -> verbline::Result<QueuePairAddress> {
    Ok(match device.capabilities().reliable_connected {
        true => device.queue_pair::<Rc>().build()?.address(),
        false => device.queue_pair::<Ud>().build()?.address(),
    })
}

impl Ends {
    pub fn open() -> Self {
        Self::with(|builder| builder)
    }

    /// Opens both so that they can meet at [`far_ipv6`](Self::far_ipv6).
    pub fn open_for_ipv6() -> Self {
        if !standin::hides_addresses() {
            return Self::open();
        }
        let open = |builder: DeviceBuilder, host| {
            builder.address([0xfd77, 0, 0, 0, 0, 0, 0, host].into()).open().expect("it opens")
        };
        Self { near: open(near_builder(), 1), far: open(far_builder(), 2) }
    }

    /// Opens both with the same further settings.
    pub fn with(set: impl Fn(DeviceBuilder) -> DeviceBuilder) -> Self {
        Self {
            near: set(near_builder()).open().expect("the near device opens"),
            far: set(far_builder()).open().expect("the far device opens"),
        }
    }

    /// Skips the test unless both devices have `feature`; see [`require`].
    #[track_caller]
    pub fn require(&self, feature: &str, present: impl Fn(&Capabilities) -> bool) -> &Self {
        for device in [&self.near, &self.far] {
            require(device, present(device.capabilities()), feature);
        }
        self
    }

    /// The address at which the near end reaches the far one. Skips the test if there is none.
    pub fn far_ip(&self) -> IpAddr {
        // The cards that lack RC have no connection manager either.
        self.require("a connection manager", |has| has.reliable_connected);
        // Some tests put both ends on the near device.
        let is_peer =
            env::var("VERBLINE_TEST_PEER_DEVICE").map_or(true, |name| name == self.far.name());
        let variable = if is_peer { "VERBLINE_TEST_PEER_ADDRESS" } else { "VERBLINE_TEST_ADDRESS" };
        if let Ok(text) = env::var(variable) {
            return text.parse().unwrap_or_else(|_| panic!("{variable} is an IP address"));
        }
        let standin = Ipv4Addr::new(127, 77, 0, self.far_host()).into();
        self.find_ip(Ipv4Addr::LOCALHOST.into(), standin, IpAddr::is_ipv4)
    }

    /// Like [`far_ip`](Self::far_ip), for IPv6.
    pub fn far_ipv6(&self) -> IpAddr {
        self.require("a connection manager", |has| has.reliable_connected);
        if self.far.fabric() == FabricKind::Net && std::net::UdpSocket::bind("[::1]:0").is_err() {
            skip("this machine has no IPv6 loopback address");
        }
        let standin = Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, self.far_host().into()).into();
        let routable = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if !ip.is_unicast_link_local());
        self.find_ip(Ipv6Addr::LOCALHOST.into(), standin, routable)
    }

    /// Where the far end listens, on a free port. Dial the listener's `local_addr`.
    pub fn listen_address(&self) -> SocketAddr {
        (self.far_ip(), 0).into()
    }

    /// On the stand-in, the last byte of the far card's addresses.
    fn far_host(&self) -> u8 {
        self.far.name().strip_prefix("standin").and_then(|card| card.parse().ok()).unwrap_or(0) + 1
    }

    fn find_ip(&self, software: IpAddr, standin: IpAddr, fits: impl Fn(&IpAddr) -> bool) -> IpAddr {
        if self.far.fabric() != FabricKind::Verbs {
            return software;
        } else if standin::is_in_use() {
            return standin;
        }
        let ports = self.far.info().ports.iter().filter(|port| port.number == self.far.port());
        let gids = ports.flat_map(|port| &port.gids).filter(|gid| gid.kind == GidKind::RoceV2);
        gids.map(|entry| entry.gid.to_ip()).find(fits).unwrap_or_else(|| {
            skip("no GID gives the far end's address (VERBLINE_TEST_PEER_ADDRESS)")
        })
    }

    /// Waits until both pools have all their buffers back.
    pub async fn all_buffers_return(&self) {
        let in_use = |device: &Device| device.pool().usage().in_use;
        eventually("all buffers are back", || in_use(&self.near) + in_use(&self.far) == 0).await;
    }
}
