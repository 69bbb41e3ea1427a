//! Reaching a peer by IP address, through the connection manager (rdma_cm on a card).

use super::{QueuePair, Rc, Ud, pair::Handle};
use crate::{
    Error, ErrorKind, HostPort, Poller, Result,
    address::QueuePairAddress,
    device::resolve_host,
    fabric::{CmEvent, CmId, Service},
    poller::Io,
    qp,
};
use std::{
    fmt::Display,
    net::SocketAddr,
    time::{Duration, Instant},
};

/// How long the connection manager may take unless told otherwise.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// What goes with a connection request or a look-up.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct ConnectOptions {
    private_data: Vec<u8>,
    timeout: Duration,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self { private_data: Vec::new(), timeout: DEFAULT_TIMEOUT }
    }
}

impl ConnectOptions {
    /// No private data, and a timeout of 10 s.
    pub fn new() -> Self {
        Self::default()
    }

    /// Up to 56 bytes for the listener, which may get them padded with zeros.
    pub fn private_data(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { private_data: bytes.into(), ..self }
    }

    /// How long the whole may take, once the host's name is resolved.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }
}

/// The instant at which `timeout` runs out, or one that is as good as never.
pub(crate) fn deadline_after(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(Duration::from_secs(1 << 30))
}

#[cold]
pub(crate) fn timed_out(attempt: impl Display) -> Error {
    Error::new(ErrorKind::TimedOut, format!("cannot {attempt}: no answer came in time"))
}

/// An id of the connection manager, closed on drop unless a queue pair has taken it over.
#[derive(Debug)]
pub(crate) struct OwnedId {
    pub poller: Poller,
    pub id: CmId,
    taken: bool,
}

impl OwnedId {
    pub fn new(poller: &Poller, id: CmId) -> Self {
        Self { poller: poller.clone(), id, taken: false }
    }

    /// Finds the route to the first of `host`'s addresses that has one. Gives the deadline too.
    pub async fn resolve(
        poller: &Poller,
        host: impl HostPort,
        service: Service,
        timeout: Duration,
    ) -> Result<(Self, SocketAddr, Instant)> {
        let addresses = resolve_host(poller, host).await?;
        let deadline = deadline_after(timeout);
        let mut first_error = None;
        for address in addresses {
            match Self::find_route(poller, address, service, deadline).await {
                Ok(id) => return Ok((id, address, deadline)),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        Err(first_error.expect("a host has at least one address"))
    }

    /// The kernel can miss a neighbour's prompt answer, and then looks again only when its time is
    /// up. So it is given a little time first, and then more.
    async fn find_route(
        poller: &Poller,
        address: SocketAddr,
        service: Service,
        deadline: Instant,
    ) -> Result<Self> {
        let mut patience = Duration::from_millis(250);
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            let id =
                poller.0.with(|core| core.io.cm().resolve(address, service, left.min(patience)))?;
            let id = Self::new(poller, id);
            match id.next(deadline, format!("find a route to {address}")).await {
                Err(error) if error.kind() == ErrorKind::TimedOut && Instant::now() < deadline => {
                    patience = left.min(patience * 2)
                }
                outcome => return outcome.map(|_| id),
            }
        }
    }

    /// The id's next step. `attempt` completes the words "cannot …" for a time-out.
    pub async fn next(&self, deadline: Instant, attempt: String) -> Result<CmEvent> {
        let event = self.poller.0.until_deadline(deadline, |core| core.io.cm().next(self.id)).await;
        event.unwrap_or_else(|| Err(timed_out(attempt)))
    }

    /// Passes it to `start`, whose queue pair owns it if that succeeds.
    pub fn hand_over(mut self, start: impl FnOnce(CmId) -> Result<()>) -> Result<()> {
        start(self.id).inspect(|()| self.taken = true)
    }

    /// Connects a queue pair with `start`, and gives the peer's private data. If this fails or is
    /// cancelled, so does the queue pair.
    pub(super) async fn establish(
        self,
        handle: &Handle,
        deadline: Instant,
        attempt: String,
        start: impl FnOnce(&mut qp::QueuePair, &mut Io, CmId) -> Result<()>,
    ) -> Result<Vec<u8>> {
        struct Unfinished<'a>(&'a Handle, Option<Error>);
        impl Drop for Unfinished<'_> {
            fn drop(&mut self) {
                if let Some(cause) = self.1.take() {
                    self.0.clean_up(|pair, io| pair.fail(io, cause));
                }
            }
        }

        self.hand_over(|id| handle.with(|pair, io| start(&mut pair.qp, io, id)))?;
        let cancelled = Error::new(ErrorKind::Closed, "connecting was cancelled");
        let mut unfinished = Unfinished(handle, Some(cancelled));
        let outcome = handle.poller().until_deadline(deadline, |core| {
            let (pair, io) = handle.key.pair(core);
            io.waiters.register(&mut pair.watchers);
            Some(pair.qp.connected()?.map(|()| pair.qp.take_established()))
        });
        let outcome = outcome.await.unwrap_or_else(|| Err(timed_out(attempt)));
        unfinished.1 = outcome.as_ref().err().cloned();
        Ok(outcome?.map(|established| established.private_data).unwrap_or_default())
    }
}

impl Drop for OwnedId {
    fn drop(&mut self) {
        if !self.taken {
            self.poller.0.clean_up(|core| core.io.cm().close(self.id));
        }
    }
}

impl QueuePair<Rc> {
    /// Connects to a [`CmListener`](super::CmListener), or any rdma_cm server, and gives the private
    /// data that it accepted with, which may be padded with zeros.
    ///
    /// ```
    #[doc = include_str!("example_listener.txt")]
    /// let accept = async { listener.accept().await?.accept(&server, b"welcome").await };
    /// let connect = client.connect_to(listener.local_addr(), &options);
    /// let (reply, ()) = futures::try_join!(connect, accept)?;
    /// assert!(reply.starts_with(b"welcome"));
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `Rejected`, with [`Error::rejection_data`], if the peer says no or nothing listens;
    /// `TimedOut`; `NotFound` or `InvalidAddress` if the host has no route from this device.
    ///
    /// # Cancel safety
    /// Cancelling or failing may leave the queue pair closed: [`reset`](Self::reset) it to try again.
    pub async fn connect_to(
        &self,
        host: impl HostPort,
        options: &ConnectOptions,
    ) -> Result<Vec<u8>> {
        let (id, address, deadline) =
            OwnedId::resolve(self.device().poller(), host, Service::Connected, options.timeout)
                .await?;
        let connect =
            |qp: &mut qp::QueuePair, io: &mut Io, id| qp.cm_connect(io, id, &options.private_data);
        id.establish(&self.handle, deadline, format!("connect to {address}"), connect).await
    }
}

impl QueuePair<Ud> {
    /// Asks a datagram [`CmListener`](super::CmListener) for its queue pair's address, and gives
    /// that with the private data of the answer.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// use verbline::{Device, queue::*};
    /// let device = Device::open_default()?;
    /// let server = device.queue_pair::<Ud>().receive_ring(4096).build()?;
    /// let listener = CmListener::<Ud>::bind(&device, "127.0.0.1:0").await?;
    /// let client = device.queue_pair::<Ud>().build()?;
    /// let options = ConnectOptions::new();
    /// let ((found, _), ()) = futures::try_join!(
    ///     client.look_up(listener.local_addr(), &options),
    ///     async { listener.accept().await?.answer(&server, b"") },
    /// )?;
    /// assert_eq!(found.number(), server.address().number());
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`connect_to`](QueuePair::connect_to).
    ///
    /// # Cancel safety
    /// Cancelling changes nothing here.
    pub async fn look_up(
        &self,
        host: impl HostPort,
        options: &ConnectOptions,
    ) -> Result<(QueuePairAddress, Vec<u8>)> {
        let (id, address, deadline) =
            OwnedId::resolve(self.device().poller(), host, Service::Datagram, options.timeout)
                .await?;
        self.handle.with(|_, io| io.driver.cm_connect(id.id, None, &options.private_data))?;
        loop {
            let event = id.next(deadline, format!("look up {address}")).await?;
            if let CmEvent::Established { peer, private_data } = event {
                return Ok((peer, private_data));
            }
        }
    }
}
