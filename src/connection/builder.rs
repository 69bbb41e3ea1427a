use super::{Connection, Listener, dial::dial, settings::Settings};
use crate::{
    Device, Error, ErrorKind, HostPort, Result,
    device::resolve_host,
    info::{DeviceInfo, FabricKind},
    proto::connection::{Fabrics, Liveness, MAX_DEPTH, MAX_MESSAGE_SIZE},
    queue::check_range,
    reactor::runtime,
};
use std::{sync::Arc, time::Duration};

/// The settings of a [`Connection`], or of all that a [`Listener`] accepts.
///
/// ```
/// # futures::executor::block_on(async {
/// use std::time::Duration;
/// let device = verbline::Device::open_default()?;
/// let settings = device.connection().max_message_size(4096).peer_timeout(Duration::from_secs(3));
/// let listener = settings.listen("127.0.0.1:0").await?;
/// let connection = settings.connect(listener.local_addr()).await?;
/// assert_eq!(connection.max_send_size(), 4096);
/// # Ok::<(), verbline::Error>(()) }).unwrap();
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ConnectionBuilder {
    device: Device,
    max_message_size: Option<usize>,
    depth: usize,
    peer_timeout: Duration,
    handshake_timeout: Duration,
    backlog: usize,
    fabrics: Option<Fabrics>,
    pub(super) plain: bool,
}

impl Device {
    /// Connects to a [`Listener`], with the default [settings](Self::connection).
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let device = verbline::Device::open_default()?;
    /// # let listener = device.listen("127.0.0.1:0").await?;
    /// # let port = listener.local_addr().port();
    /// let connection = device.connect(("127.0.0.1", port)).await?;
    /// connection.send_copy(b"hello").await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`ConnectionBuilder::connect`].
    ///
    /// # Cancel safety
    /// Cancelling gives up the attempt.
    pub async fn connect(&self, host: impl HostPort) -> Result<Connection> {
        self.connection().connect(host).await
    }

    /// Listens for [`Connection`]s, with the default [settings](Self::connection). Port 0 picks a
    /// free one.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let device = verbline::Device::open_default()?;
    /// let listener = device.listen("127.0.0.1:0").await?;
    /// assert_ne!(listener.local_addr().port(), 0);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`ConnectionBuilder::listen`].
    ///
    /// # Cancel safety
    /// Cancelling changes nothing.
    pub async fn listen(&self, address: impl HostPort) -> Result<Listener> {
        self.connection().listen(address).await
    }

    /// Chooses limits and deadlines before connecting or listening.
    pub fn connection(&self) -> ConnectionBuilder {
        ConnectionBuilder {
            device: self.clone(),
            max_message_size: None,
            depth: 64,
            peer_timeout: Duration::from_secs(10),
            handshake_timeout: Duration::from_secs(10),
            backlog: 1024,
            fabrics: None,
            plain: false,
        }
    }
}

impl ConnectionBuilder {
    /// The largest message that this end receives; the peer's `send` refuses a larger one. By
    /// default 1 GiB, whatever the pool's limit.
    pub fn max_message_size(self, bytes: usize) -> Self {
        Self { max_message_size: Some(bytes), ..self }
    }

    /// The most frames of 8 KiB that may be on their way to this end or unread, from 1 to 1,024.
    /// By default 64. A connection takes more than one only while it is busy. On TCP, where nothing is
    /// set aside for them, it takes eight times as many, up to 1,024.
    pub fn receive_depth(self, frames: usize) -> Self {
        Self { depth: frames, ..self }
    }

    /// The time within which calls fail once the peer is dead or cut off, from 2 s to an hour. By
    /// default 10 s.
    pub fn peer_timeout(self, peer_timeout: Duration) -> Self {
        Self { peer_timeout, ..self }
    }

    /// How long connecting may take, and how long a listener waits for a peer that has begun to
    /// connect; up to an hour. By default 10 s.
    pub fn handshake_timeout(self, handshake_timeout: Duration) -> Self {
        Self { handshake_timeout, ..self }
    }

    /// The most connections that wait to be accepted; more are rejected. By default 1,024.
    pub fn backlog(self, connections: usize) -> Self {
        Self { backlog: connections, ..self }
    }

    /// The fabrics that may carry its messages, for a program that must not fall back to a slower
    /// one. By default those in `VERBLINE_FABRICS`, such as `verbs,shm`, and else all of the device's.
    ///
    /// ```no_run
    /// # futures::executor::block_on(async {
    /// use verbline::{Device, info::FabricKind};
    /// let rdma_only = Device::open_default()?.connection().fabrics([FabricKind::Verbs]);
    /// let connection = rdma_only.connect("db1:7471").await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    pub fn fabrics(self, fabrics: impl IntoIterator<Item = FabricKind>) -> Self {
        Self { fabrics: Some(fabrics.into_iter().collect()), ..self }
    }

    /// Connects to a [`Listener`], at the first of the host's addresses that answers, and over the
    /// best [path](Connection::path) that works.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let device = verbline::Device::open_default()?;
    /// # let listener = device.listen("127.0.0.1:0").await?;
    /// let settings = device.connection().handshake_timeout(std::time::Duration::from_secs(30));
    /// let connection = settings.connect(listener.local_addr()).await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `Rejected` if nothing listens there, or the listener refuses and says why; `Protocol` if it
    /// is not verbline's; `TimedOut`; `NotFound` or `PeerLost` if the host is unknown or out of reach;
    /// if TCP may not carry it, what kept the other paths from working; `InvalidInput` for a setting
    /// out of range; `Unsupported` if the device has none of the fabrics;
    /// `PoolExhausted` if the pool is below 1 MiB.
    ///
    /// # Cancel safety
    /// Cancelling gives up the attempt. The listener may accept a connection that has failed.
    pub async fn connect(&self, host: impl HostPort) -> Result<Connection> {
        let settings = self.settings()?;
        let addresses = resolve_host(self.device.poller(), host).await?;
        let device = self.device.next_shard(runtime::workers());
        Ok(Connection::new(dial(&device, &settings, &addresses).await?))
    }

    /// Listens on `address`. Port 0 picks a free one.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let device = verbline::Device::open_default()?;
    /// let listener = device.connection().max_message_size(4096).listen("127.0.0.1:0").await?;
    /// assert_eq!(device.connect(listener.local_addr()).await?.max_send_size(), 4096);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `AddressInUse`; `InvalidAddress` if the address is not this host's; `InvalidInput` for a
    /// setting out of range; `Unsupported` if the device has none of the fabrics;
    /// `PoolExhausted` if the pool is below 1 MiB.
    ///
    /// # Cancel safety
    /// Cancelling changes nothing.
    pub async fn listen(&self, address: impl HostPort) -> Result<Listener> {
        let settings = self.settings()?;
        let address = resolve_host(self.device.poller(), address).await?[0];
        Listener::new(self.device.clone(), address, settings)
    }

    fn settings(&self) -> Result<Arc<Settings>> {
        let (device, hour) = (&self.device, Duration::from_secs(3600));
        if !(Duration::from_secs(2)..=hour).contains(&self.peer_timeout) {
            return Err(Error::invalid("a peer timeout is from 2 s to an hour"));
        }
        if self.handshake_timeout > hour {
            return Err(Error::invalid("a handshake timeout is at most an hour"));
        }
        device.pool().allocator.check_room_for("connections")?;
        let allowed = self.fabrics.map_or_else(fabrics_from_environment, Ok)?;
        let has_queues = |member: &DeviceInfo| {
            member.fabric != FabricKind::Net && member.capabilities.reliable_connected
        };
        let members = device.seam().each_member().map(|(number, member)| (number, member.info()));
        let mut members: Vec<_> = members.filter(|(_, member)| has_queues(member)).collect();
        let has_tcp = device.seam().members().is_some() || device.fabric() == FabricKind::Net;
        let present = members.iter().map(|(_, member)| member.fabric);
        let present: Fabrics = present.chain(has_tcp.then_some(FabricKind::Net)).collect();
        if present.is_empty() {
            return Err(Error::unsupported(device.name(), "RC queue pairs"));
        } else if present.and(allowed).is_empty() {
            let message =
                format!("connections may use only {allowed}, and this device has only {present}");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        members.retain(|(_, member)| allowed.has(member.fabric));

        // A message that is queued must fit whichever path it comes to leave on.
        let all = || members.iter().map(|(_, member)| &member.capabilities);
        let cards = members.iter().filter(|(_, member)| member.fabric == FabricKind::Verbs);
        let cards = || cards.clone().map(|(_, card)| &card.capabilities);
        let segments = all().map(|has| has.max_segments).fold(16, usize::min);
        let device_message_size =
            all().map(|has| has.max_message_size).fold(MAX_MESSAGE_SIZE, usize::min);
        let size = self.max_message_size.unwrap_or(device_message_size);
        Ok(Arc::new(Settings {
            fabrics: present.and(allowed),
            members: members.iter().map(|(number, member)| (*number, member.fabric)).collect(),
            parts: segments.min(4),
            bulk_parts: segments,
            plain: self.plain
                || (cards().next().is_some() && cards().all(|it| !it.connect_by_address)),
            depth: check_range(device, "a connection's depth", self.depth, 1..=MAX_DEPTH)?,
            max_message_size: check_range(
                device,
                "the message size",
                size,
                0..=device_message_size,
            )?,
            device_message_size,
            liveness: Liveness::within(self.peer_timeout),
            peer_timeout: self.peer_timeout,
            handshake_timeout: self.handshake_timeout,
            backlog: check_range(device, "the backlog", self.backlog, 1..=1 << 20)?,
        }))
    }
}

fn fabrics_from_environment() -> Result<Fabrics> {
    let text = std::env::var_os("VERBLINE_FABRICS").unwrap_or_default();
    let text = text.to_string_lossy();
    let names =
        text.split(|it: char| it == ',' || it.is_whitespace()).filter(|name| !name.is_empty());
    let fabric = |name: &str| {
        let found =
            FabricKind::ALL.into_iter().find(|fabric| fabric.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| {
            Error::invalid(format!(
                "VERBLINE_FABRICS has {name:?}, but the fabrics are verbs, shm and net"
            ))
        })
    };
    let named: Fabrics = names.map(fabric).collect::<Result<_>>()?;
    Ok(if named.is_empty() { FabricKind::ALL.into_iter().collect() } else { named })
}
