use super::{
    Endpoint,
    address::MAX_RAILS,
    shell::{CHANNEL_DEPTH, Settings},
};
use crate::{
    Device, Error, Result,
    address::Mtu,
    proto::endpoint::{MAX_EAGER_LEN, PACK_LIMIT},
    qp::{QueueSettings, Receiving},
    queue::{Rc, Ud, check_range},
};
use std::time::Duration;

const LEAST_RECEIVE_DEPTH: usize = 8;
const MOST_RECEIVE_DEPTH: usize = 512;
const USUAL_BACKLOG: usize = 1 << 20;

/// The settings of an [`Endpoint`], from [`Device::endpoint`]. Defaults shrink to fit the pool.
///
/// ```
/// use std::time::Duration;
/// let device = verbline::Device::open_default()?;
/// let endpoint = device.endpoint().identity(3).peer_timeout(Duration::from_secs(5)).build()?;
/// assert_eq!(endpoint.address().identity(), 3);
/// # Ok::<(), verbline::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct EndpointBuilder {
    device: Device,
    ports: Vec<u8>,
    queue_pairs: Option<usize>,
    receive_depth: Option<usize>,
    /// Its queue pairs are added by `build`.
    settings: Settings,
}

impl Device {
    /// Starts building an [`Endpoint`].
    pub fn endpoint(&self) -> EndpointBuilder {
        let settings = Settings {
            rails: Vec::new(),
            channel: None,
            channel_limit: 4,
            identity: None,
            peer_timeout: Duration::from_secs(90),
            max_peers: 1 << 16,
            eager_limit: 32 << 10,
            send_backlog: (self.pool().allocator.limit() / 16).min(USUAL_BACKLOG),
            clogged_backlog: USUAL_BACKLOG,
            unexpected_limit: 16 << 20,
        };
        let (device, ports) = (self.clone(), vec![self.port()]);
        EndpointBuilder { device, ports, queue_pairs: None, receive_depth: None, settings }
    }
}

impl EndpointBuilder {
    /// The number that peers know it by, such as a rank; no two of them may share one. An endpoint
    /// that is built later with the same identity is that peer, restarted, wherever it is. By
    /// default it is made from the address of its queue pair.
    pub fn identity(self, identity: u64) -> Self {
        Self { settings: Settings { identity: Some(identity), ..self.settings }, ..self }
    }

    /// How long a peer that something is awaited from may stay silent before it is lost, from 1 ms
    /// on. By default 90 s, so that one which does not turn its poller for a minute survives.
    pub fn peer_timeout(self, peer_timeout: Duration) -> Self {
        Self { settings: Settings { peer_timeout, ..self.settings }, ..self }
    }

    /// The most peers. Beyond that, new ones take the places of those that are gone, or are not
    /// answered. By default 65,536.
    pub fn max_peers(self, peers: usize) -> Self {
        Self { settings: Settings { max_peers: peers, ..self.settings }, ..self }
    }

    /// The ports to stripe packets over, each of which must reach every port of every peer. By
    /// default the device's one.
    pub fn ports(self, numbers: impl IntoIterator<Item = u8>) -> Self {
        Self { ports: numbers.into_iter().collect(), ..self }
    }

    /// The datagram queue pairs to stripe packets over, up to 4. They take the ports in turn. By
    /// default one for each port.
    pub fn queue_pairs(self, count: usize) -> Self {
        Self { queue_pairs: Some(count), ..self }
    }

    /// The most RC queue pairs for sending large messages, and as many again for receiving them, up
    /// to 64. They are made when needed. With 0, large messages go as datagrams. By default 4.
    pub fn data_queue_pairs(self, count: usize) -> Self {
        Self { settings: Settings { channel_limit: count, ..self.settings }, ..self }
    }

    /// The packets that each datagram queue pair has room for, which senders share. By default 512,
    /// or what fits into a quarter of the pool and into half of what is free.
    pub fn receive_depth(self, packets: usize) -> Self {
        Self { receive_depth: Some(packets), ..self }
    }

    /// Messages above this size are large: they leave only when the peer receives them. From 512
    /// bytes to 1 MiB; by default 32 KiB.
    pub fn eager_limit(self, bytes: usize) -> Self {
        Self { settings: Settings { eager_limit: bytes, ..self.settings }, ..self }
    }

    /// A send waits while this much is unacknowledged by its peer; a large message counts as 4 KiB.
    /// Up to 256 MiB; by default 1 MiB, or a sixteenth of the pool while the peer keeps up. A large
    /// message also waits while the peer has yet to receive a quarter of the pool's worth of them,
    /// and at least 4 MiB if it has stopped taking them.
    pub fn send_backlog(self, bytes: usize) -> Self {
        Self {
            settings: Settings { send_backlog: bytes, clogged_backlog: bytes, ..self.settings },
            ..self
        }
    }

    /// While more than this waits for a receive, a peer that adds over 16 KiB under a tag has
    /// that tag paused. Up to 2 GiB; by default 16 MiB.
    pub fn unexpected_limit(self, bytes: usize) -> Self {
        Self { settings: Settings { unexpected_limit: bytes, ..self.settings }, ..self }
    }

    /// Makes the endpoint, which answers peers from now on.
    ///
    /// # Errors
    /// `Unsupported` if the device has no UD; `InvalidInput`, naming the setting that is out of
    /// range; `NotFound` or `PortDown` for a port; `PoolExhausted` if the pool is below 1 MiB, or
    /// has no room for a `receive_depth` that was set.
    pub fn build(&self) -> Result<Endpoint> {
        let (device, capabilities) = (&self.device, self.device.capabilities());
        if self.settings.peer_timeout < Duration::from_millis(1) {
            return Err(Error::invalid("a peer timeout is at least 1 ms"));
        }
        device.pool().allocator.check_room_for("endpoints")?;
        let ports = check_range(device, "the number of ports", self.ports.len(), 1..=MAX_RAILS)?;
        let rails = self.queue_pairs.unwrap_or(ports);
        check_range(device, "the number of queue pairs", rails, ports..=MAX_RAILS)?;
        let segments = capabilities.max_segments.min(capabilities.max_receive_segments).min(8);
        let depth = CHANNEL_DEPTH.min(capabilities.max_queue_depth);
        let channel = device.queue_pair::<Rc>().exclusive(true).port(self.ports[0]).inline_limit(0);
        let channel = channel.send_depth(depth).receive_depth(depth);
        let channel = channel.send_segments(segments).receive_segments(segments);
        let has_channels = capabilities.reliable_connected && capabilities.connect_by_address;
        let mut settings = self.settings.clone();
        settings.channel = has_channels.then(|| channel.settings()).transpose()?;
        for rail in 0..rails {
            settings.rails.push(self.rail(self.ports[rail % ports], rails)?);
        }
        check_range(device, "the number of data queue pairs", settings.channel_limit, 0..=64)?;
        check_range(device, "the limit on peers", settings.max_peers, 1..=1 << 24)?;
        check_range(device, "the eager limit", settings.eager_limit, PACK_LIMIT..=MAX_EAGER_LEN)?;
        check_range(device, "the send backlog", settings.send_backlog, 1..=256 << 20)?;
        check_range(device, "the unexpected limit", settings.unexpected_limit, 0..=1 << 31)?;
        Endpoint::open(device.clone(), settings)
    }

    fn rail(&self, port: u8, rails: usize) -> Result<QueueSettings> {
        let (device, capabilities) = (&self.device, self.device.capabilities());
        // A header and at least one part of a message.
        let segments = capabilities.max_segments.clamp(2, 4);
        let rail = device.queue_pair::<Ud>().exclusive(true).port(port).send_segments(segments);
        // Whatever the port's MTU: a stray datagram that is larger than its receive would stop the
        // queue pair, and a link may carry more than the MTU that it is rounded down to.
        let size = Mtu::MAX.bytes();
        let pool = device.pool().usage();
        let share = (pool.limit / 4).min(pool.limit.saturating_sub(pool.in_use) / 2);
        let fitting = share / rails / (size + size / 4);
        let usual = fitting
            .clamp(LEAST_RECEIVE_DEPTH, MOST_RECEIVE_DEPTH)
            .min(capabilities.max_queue_depth);
        let depth = self.receive_depth.unwrap_or(usual);
        let send_depth = usual.min(256);
        let mut rail =
            rail.receive_ring(size).receive_depth(depth).send_depth(send_depth).settings()?;
        if let Receiving::Ring(ring) = &mut rail.receiving {
            ring.is_vital = self.receive_depth.is_none();
        }
        Ok(rail)
    }
}
