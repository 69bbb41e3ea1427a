use super::{
    Connection, Listener, key::SessionKey, owner::Connections, session::Session, settings::Settings,
};
use crate::{
    Device, Error, ErrorKind, HostPort, Poller, Result,
    device::resolve_host,
    fabric::Service,
    proto::connection::{Liveness, MAX_DEPTH, MAX_FETCHES, MAX_MESSAGE_SIZE, Refusal},
    queue::{OwnedId, Rc, check_range, timed_out},
};
use std::{net::SocketAddr, sync::Arc, time::Duration};

/// Requests that a queue pair has on the device at once. More wait in the poller.
const SEND_DEPTH: usize = 32;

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
            plain: !self.capabilities().connect_by_address,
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
    /// By default 64. A connection takes more than one only while it is busy.
    pub fn receive_depth(self, frames: usize) -> Self {
        Self { depth: frames, ..self }
    }

    /// The time within which calls fail once the peer is dead or cut off, from 2 s to an hour. By
    /// default 10 s. A shorter one also resends lost packets sooner.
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

    /// Connects to a [`Listener`].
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
    /// is not verbline's; `TimedOut`; `NotFound` or `InvalidAddress` if the host has no route from
    /// this device; `InvalidInput` for a setting out of range; `Unsupported` without RC;
    /// `PoolExhausted` if the pool is below 1 MiB.
    ///
    /// # Cancel safety
    /// Cancelling gives up the attempt. The listener may accept a connection that has failed.
    pub async fn connect(&self, host: impl HostPort) -> Result<Connection> {
        struct Unfinished<'a>(&'a Poller, SessionKey);
        impl Drop for Unfinished<'_> {
            fn drop(&mut self) {
                self.1.close(self.0);
            }
        }

        let (settings, poller) = (self.settings()?, self.device.poller());
        let (id, address, deadline) =
            OwnedId::resolve(poller, host, Service::Connected, settings.handshake_timeout).await?;
        let key = poller.0.with(|core| {
            let owner = core.singleton(Connections::new)?;
            let (connections, io) = core.owner(owner);
            connections.add(io, settings).map(|index| SessionKey { owner, index })
        })?;
        let unfinished = Unfinished(poller, key);
        id.hand_over(|id| {
            poller.0.with(|core| {
                key.call(core, |session, env| {
                    let hello = session.hello(env).encode();
                    session.path.main.cm_connect(env.io, id, &hello)
                })
            })
        })?;
        let dialled = poller.0.until_deadline(deadline, |core| key.call(core, Session::dialled));
        let dialled = dialled.await.ok_or_else(|| timed_out(format!("connect to {address}")))?;
        dialled.map_err(|error| explain(address, error))?;
        std::mem::forget(unfinished);
        crate::log::debug!(peer = %address, "connected");
        Ok(Connection::new(self.device.clone(), key))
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
    /// `AddressInUse`; `InvalidAddress` if the address is not this device's; `InvalidInput` for a
    /// setting out of range; `Unsupported` without RC;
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
        let (device, capabilities) = (&self.device, self.device.capabilities());
        let hour = Duration::from_secs(3600);
        if !(Duration::from_secs(2)..=hour).contains(&self.peer_timeout) {
            return Err(Error::invalid("a peer timeout is from 2 s to an hour"));
        }
        if self.handshake_timeout > hour {
            return Err(Error::invalid("a handshake timeout is at most an hour"));
        }
        device.pool().allocator.check_room_for("connections")?;
        let liveness = Liveness::within(self.peer_timeout);
        let queue = device.queue_pair::<Rc>().send_depth(SEND_DEPTH).receive_segments(1);
        let queue = queue.ack_timeout(liveness.ack_timeout).retries(Liveness::RETRIES);
        let bulk = queue.clone().receive_depth(MAX_FETCHES).inline_limit(0);
        let bulk = bulk.send_segments(capabilities.max_segments.min(16));

        let device_message_size = capabilities.max_message_size.min(MAX_MESSAGE_SIZE);
        let size = self.max_message_size.unwrap_or(device_message_size);
        let mut main = queue.settings()?;
        main.spec.managed = true;
        Ok(Arc::new(Settings {
            main,
            bulk: bulk.settings()?,
            shared_depth: capabilities
                .shared_receive_queues
                .then_some(capabilities.max_shared_queue_depth),
            plain: self.plain,
            depth: check_range(device, "a connection's depth", self.depth, 1..=MAX_DEPTH)?,
            max_message_size: check_range(
                device,
                "the message size",
                size,
                0..=device_message_size,
            )?,
            device_message_size,
            tick_interval: liveness.interval,
            peer_timeout: self.peer_timeout,
            handshake_timeout: self.handshake_timeout,
            backlog: check_range(device, "the backlog", self.backlog, 1..=1 << 20)?,
        }))
    }
}

/// Puts a listener's refusal, or a hello that is not ours, into words.
fn explain(address: SocketAddr, error: Error) -> Error {
    let cause = match error.rejection_data().and_then(Refusal::decode) {
        Some(refusal) => refusal.to_string(),
        None if error.kind() == ErrorKind::Protocol => error.to_string(),
        None => return error,
    };
    Error::new(error.kind(), format!("cannot connect to {address}: {cause}"))
}
