use super::{
    Managed, QueuePair, Rc, Transport, Ud,
    cm::{DEFAULT_TIMEOUT, OwnedId, deadline_after},
    transport::service,
};
use crate::{
    Device, Error, HostPort, Result, device::resolve_host, fabric::CmEvent, poller::Io, qp,
};
use std::{marker::PhantomData, net::SocketAddr};

/// The most requests that wait to be taken. More are rejected.
pub(crate) const BACKLOG: usize = 1024;

/// Listens by IP address for connections ([`Rc`]) or for look-ups ([`Ud`]), through rdma_cm on a
/// card. Dropping it rejects the requests that were not taken.
///
/// [`CmRequest::accept`] and [`QueuePair::look_up`] have examples of the two.
#[derive(Debug)]
#[must_use = "dropping it stops the listening"]
pub struct CmListener<T: Managed> {
    id: OwnedId,
    local: SocketAddr,
    transport: PhantomData<T>,
}

/// A peer's request to a [`CmListener`]. Dropping it rejects it.
#[derive(Debug)]
#[must_use = "dropping it rejects it"]
pub struct CmRequest<T: Managed> {
    id: OwnedId,
    peer: Option<SocketAddr>,
    private_data: Vec<u8>,
    transport: PhantomData<T>,
}

impl<T: Managed> CmListener<T> {
    /// Listens on `address`. Port 0 picks a free one.
    ///
    /// ```
    #[doc = include_str!("example_listener.txt")]
    /// let listener = CmListener::<Rc>::bind(&device, "127.0.0.1:0").await?;
    /// assert_ne!(listener.local_addr().port(), 0);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `AddressInUse`, or `InvalidAddress` if the address is not this device's.
    ///
    /// # Cancel safety
    /// Cancelling changes nothing.
    pub async fn bind(device: &Device, address: impl HostPort) -> Result<Self> {
        let poller = device.poller();
        let address = resolve_host(poller, address).await?[0];
        let (id, local) = poller.0.with(|core| {
            let id = core.io.cm().listen(address, service::<T>(), BACKLOG)?;
            Ok::<_, Error>((id, core.io.driver.cm_addresses(id).local.unwrap_or(address)))
        })?;
        Ok(Self { id: OwnedId::new(poller, id), local, transport: PhantomData })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The next request.
    ///
    /// ```
    #[doc = include_str!("example_listener.txt")]
    /// let refuse = async { listener.accept().await?.reject(b"busy") };
    /// let connect = client.connect_to(listener.local_addr(), &options);
    /// let (outcome, refused) = futures::join!(connect, refuse);
    /// refused?;
    /// assert!(outcome.unwrap_err().rejection_data().unwrap().starts_with(b"busy"));
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// If the device has failed.
    ///
    /// # Cancel safety
    /// Cancelling loses no request.
    pub async fn accept(&self) -> Result<CmRequest<T>> {
        let poller = &self.id.poller;
        loop {
            let event = poller.0.until(|core| core.io.cm().next(self.id.id)).await?;
            if let CmEvent::Request { id, private_data } = event {
                let peer = poller.0.inspect(|core| core.io.driver.cm_addresses(id).peer);
                let id = OwnedId::new(poller, id);
                return Ok(CmRequest { id, peer, private_data, transport: PhantomData });
            }
        }
    }
}

impl<T: Managed> CmRequest<T> {
    /// What the peer sent along, perhaps padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// The peer's address, where the fabric tells it.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.peer
    }

    /// Says no, with up to 148 bytes of private data (136 to a look-up).
    ///
    /// # Errors
    /// `InvalidInput` if there is more. The request is rejected all the same.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.id.poller.0.with(|core| core.io.driver.cm_reject(self.id.id, private_data))
    }

    fn check_poller<U: Transport>(&self, pair: &QueuePair<U>) -> Result<()> {
        if self.id.poller.is(pair.device().poller()) {
            return Ok(());
        }
        Err(Error::invalid("the queue pair is on another device or sibling than the listener"))
    }
}

impl CmRequest<Rc> {
    /// Connects `pair`, a new queue pair, to the peer, with up to 196 bytes of private data.
    ///
    /// ```
    #[doc = include_str!("example_listener.txt")]
    /// let options = options.private_data("hello");
    /// let accept = async {
    ///     let request = listener.accept().await?;
    ///     assert!(request.private_data().starts_with(b"hello"));
    ///     request.accept(&server, b"").await
    /// };
    /// futures::try_join!(accept, client.connect_to(listener.local_addr(), &options))?;
    /// assert!(server.peer_address().is_some());
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if `pair` is not new, or is on another device. `Rejected`, `PeerLost`, or
    /// `TimedOut` after 10 s, if the peer does not go through with it.
    ///
    /// # Cancel safety
    /// Cancelling or failing rejects or ends the connection, and may leave `pair` closed.
    pub async fn accept(self, pair: &QueuePair<Rc>, private_data: &[u8]) -> Result<()> {
        self.check_poller(pair)?;
        let start = |qp: &mut qp::QueuePair, io: &mut Io, id| qp.cm_accept(io, id, private_data);
        let deadline = deadline_after(DEFAULT_TIMEOUT);
        self.id
            .establish(&pair.handle, deadline, "accept a connection".into(), start)
            .await
            .map(drop)
    }
}

impl CmRequest<Ud> {
    /// Tells the peer the address of `pair`, with up to 136 bytes of private data.
    ///
    /// # Errors
    /// `InvalidInput` if `pair` is on another device, or on a card has another Q_Key than the default.
    pub fn answer(self, pair: &QueuePair<Ud>, private_data: &[u8]) -> Result<()> {
        self.check_poller(pair)?;
        pair.handle
            .with(|pair, io| io.driver.cm_accept(self.id.id, pair.qp.live_id()?, private_data))
    }
}
