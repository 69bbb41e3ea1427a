use super::{InformInfo, Mad, MadCounters, Received, Status, TransactionId, exchange::Exchange};
use crate::{
    Device, Error, ErrorKind, Result,
    address::{Gid, Lid, QKey, QueuePairAddress, QueuePairNumber},
    info::{FabricKind, LinkLayer},
    poller::{Core, Io, Key, PollerRef, Waiting},
    queue::{AddressHandle, Datagram, Local, deadline_after},
};
use futures_core::{FusedStream, Stream};
use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

/// With the subnet's prefix, it names the subnet administrator wherever that runs.
const ADMINISTRATOR_GUID: u64 = 0x0200_0000_0000_0002;

/// Sends and receives management datagrams. Clones share it, from any task or thread.
///
/// ```
#[doc = include_str!("example_agents.txt")]
/// let query = Mad::new(Class::PERFORMANCE, Method::GET, AttributeId::CLASS_PORT_INFO);
/// let (response, ()) = futures::try_join!(client.request(&to_server, query), async {
///     let request = server.recv().await?;
///     server.respond(&request, Status::SUCCESS, &[7; Mad::DATA_LEN]).await
/// })?;
/// assert_eq!((response.header.method, response.data[0]), (Method::GET_RESPONSE, 7));
/// # Ok::<(), verbline::Error>(()) }).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct MadAgent(pub(super) Arc<Handle>);

#[derive(Debug)]
pub(super) struct Handle {
    pub device: Device,
    pub key: Key<Exchange>,
    pub local: Local,
    pub timeout: Duration,
    pub retries: u32,
}

impl MadAgent {
    /// The Q_Key of every general service.
    pub const QKEY: QKey = QKey::new(0x8001_0000);

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The address at which it receives.
    pub fn address(&self) -> QueuePairAddress {
        self.0.local.address
    }

    /// What it has sent again, and what it has dropped.
    pub fn counters(&self) -> MadCounters {
        self.0.poller().inspect(|core| core.owner(self.0.key).0.counters)
    }

    /// A handle for another agent, or for a service that a redirection names.
    ///
    /// ```
    #[doc = include_str!("example_agents.txt")]
    /// let mad = Mad::new(Class::DEVICE, Method::SEND, AttributeId::new(0x10));
    /// client.send(&to_server, &mad).await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`QueuePair::address_handle`](crate::queue::QueuePair::address_handle).
    ///
    /// # Cancel safety
    /// Cancelling changes nothing.
    pub async fn address_handle(&self, peer: &QueuePairAddress) -> Result<AddressHandle> {
        AddressHandle::resolve(self.device(), &self.0.local, peer).await
    }

    /// A handle for QP1 of a port: by its LID on InfiniBand, and by its GID on RoCE.
    ///
    /// ```no_run
    /// # futures::executor::block_on(async {
    /// use verbline::{Device, address::Lid, mad::*};
    /// let agent = Device::open_default()?.mad_agent().build()?;
    /// let port = agent.general_services(Lid::default(), "192.0.2.2".parse()?).await?;
    /// let query = Mad::new(Class::PERFORMANCE, Method::GET, AttributeId::CLASS_PORT_INFO);
    /// println!("{:?}", agent.request(&port, query).await?.header.status);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `Unsupported` on a software fabric, which has no QP1. Otherwise as for
    /// [`QueuePair::address_handle`](crate::queue::QueuePair::address_handle).
    ///
    /// # Cancel safety
    /// Cancelling changes nothing.
    pub async fn general_services(&self, lid: Lid, gid: Gid) -> Result<AddressHandle> {
        let device = self.device();
        if device.fabric() != FabricKind::Verbs {
            return Err(Error::unsupported(device.name(), "general services (QP1)"));
        }
        self.address_handle(&Self::qp1(lid, gid)).await
    }

    /// A handle for the subnet administrator, where the port finds it now.
    ///
    /// ```no_run
    /// # futures::executor::block_on(async {
    /// use verbline::{Device, mad::*};
    /// let agent = Device::open_default()?.mad_agent().build()?;
    /// let administrator = agent.subnet_administrator().await?;
    /// let query = Mad::administration(Method::GET, AttributeId::CLASS_PORT_INFO, 0, &[]);
    /// println!("{:?}", agent.request(&administrator, query).await?.record());
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `Unsupported` unless the port is an InfiniBand one. Otherwise as for
    /// [`QueuePair::address_handle`](crate::queue::QueuePair::address_handle).
    ///
    /// # Cancel safety
    /// Cancelling changes nothing.
    pub async fn subnet_administrator(&self) -> Result<AddressHandle> {
        let (device, number) = (self.device(), self.0.local.port.number);
        let port = (device.ports()?.into_iter())
            .find(|port| port.number == number && port.link_layer == LinkLayer::InfiniBand)
            .ok_or_else(|| Error::unsupported(device.name(), "a subnet administrator"))?;
        // The GID is sent only from a port that demands one, such as a virtual function's.
        let mut gid = port.gids.first().map_or(Gid::UNSPECIFIED, |own| own.gid).to_bytes();
        gid[8..].copy_from_slice(&ADMINISTRATOR_GUID.to_be_bytes());
        let to = Self::qp1(port.subnet_manager_lid, Gid::from_bytes(gid));
        let mut from = self.0.local;
        from.path.service_level = port.subnet_manager_service_level;
        AddressHandle::resolve(device, &from, &to).await
    }

    fn qp1(lid: Lid, gid: Gid) -> QueuePairAddress {
        QueuePairAddress::new(lid, gid, QueuePairNumber::new(1)).with_qkey(Self::QKEY)
    }

    /// Sends `mad` under a new transaction id, again if need be, and gives its response, whatever
    /// the [status](super::Header::status).
    ///
    /// ```
    #[doc = include_str!("example_agents.txt")]
    /// # let serve = async { server.respond(&server.recv().await?, Status::BUSY, &[0; 232]).await };
    /// let query = Mad::new(Class::PERFORMANCE, Method::GET, AttributeId::CLASS_PORT_INFO);
    /// let (response, ()) = futures::try_join!(client.request(&to_server, query), serve)?;
    /// assert_eq!(response.header.status, Status::BUSY);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `TimedOut` after the last retry; `InvalidInput` for a method that has no response; or what
    /// stopped the queue pair, such as `PortDown`, after which a new agent is needed.
    ///
    /// # Cancel safety
    /// The peer may or may not get the request. Its response is dropped.
    pub async fn request(&self, to: &AddressHandle, mut mad: Mad) -> Result<Mad> {
        let handle = &*self.0;
        let (class, method) = (mad.header.class, response_method(&mad)?);
        let id = handle
            .poller()
            .until(|core| handle.with(core, |exchange, io| exchange.begin(io, class, method)));
        let open = OpenTransaction { handle, id: id.await };
        mad.header.transaction_id = open.id;
        for retry in 0..=handle.retries {
            if retry > 0 {
                handle.poller().with(|core| core.owner(handle.key).0.counters.retries += 1);
            }
            self.send(to, &mad).await?;
            let response = handle.poller().until_deadline(deadline_after(handle.timeout), |core| {
                handle.with(core, |exchange, io| exchange.take_response(io, open.id))
            });
            if let Some(outcome) = response.await {
                return outcome;
            }
        }
        let (tries, timeout) = (u64::from(handle.retries) + 1, handle.timeout);
        let message = format!(
            "a MAD of class {class} to {to:?} had no response in {tries} tries of {timeout:?}. \
             Check the address, the partition, and that the class is served there"
        );
        Err(Error::new(ErrorKind::TimedOut, message))
    }

    /// Sends `mad` once, as it is, and waits for no response.
    ///
    /// ```
    #[doc = include_str!("example_agents.txt")]
    /// let mad = Mad::new(Class::DEVICE, Method::SEND, AttributeId::new(0x10));
    /// client.send(&to_server, &mad).await?;
    /// assert_eq!(*server.recv().await?, mad);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`QueuePair::send_to`](crate::queue::QueuePair::send_to).
    ///
    /// # Cancel safety
    /// The peer may or may not get it.
    pub async fn send(&self, to: &AddressHandle, mad: &Mad) -> Result<()> {
        let datagram =
            Datagram::new(self.device().pool().copy_from_slice(&mad.to_bytes()).await?, to);
        let (handle, poller) = (&self.0, self.0.poller());
        let mark =
            poller.with(|core| handle.with(core, |exchange, io| exchange.send(io, datagram)))?;
        poller.until(|core| handle.with(core, |exchange, io| exchange.sent(io, mark))).await
    }

    /// The next MAD that is no response, such as a Report. A sender whose response was late or lost
    /// sends the same MAD again.
    ///
    /// ```
    #[doc = include_str!("example_agents.txt")]
    /// client.send(&to_server, &Notice::generic(TrapNumber::GID_IN_SERVICE).to_mad()).await?;
    /// let report = server.recv().await?;
    /// assert_eq!(Notice::from_mad(&report).unwrap().trap, TrapNumber::GID_IN_SERVICE);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// What stopped the queue pair, once all that came before has been read.
    ///
    /// # Cancel safety
    /// Cancelling loses no MAD.
    pub async fn recv(&self) -> Result<Received> {
        self.0.poller().until(|core| self.0.with(core, Exchange::take_incoming)).await
    }

    /// What [`recv`](Self::recv) gives, as a `Stream`.
    ///
    /// ```
    #[doc = include_str!("example_agents.txt")]
    /// use futures::TryStreamExt;
    /// client.send(&to_server, &Notice::generic(TrapNumber::GID_IN_SERVICE).to_mad()).await?;
    /// assert_eq!(server.messages().try_next().await?.unwrap().header.method, Method::REPORT);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Cancel safety
    /// Cancelling `next`, or dropping the stream, loses no MAD.
    pub fn messages(&self) -> Messages {
        let waiting = Waiting::new(self.device().poller().0.clone());
        Messages { agent: self.clone(), waiting, ended: false }
    }

    /// Answers `request` under its own header, with the method that responds to it.
    ///
    /// ```
    #[doc = include_str!("example_agents.txt")]
    /// client.send(&to_server, &Notice::generic(TrapNumber::GID_IN_SERVICE).to_mad()).await?;
    /// let report = server.recv().await?;
    /// server.respond(&report, Status::SUCCESS, &report.data).await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` for a method that has no response. Otherwise as for [`send`](Self::send).
    ///
    /// # Cancel safety
    /// The peer may or may not get it.
    pub async fn respond(
        &self,
        request: &Received,
        status: Status,
        data: &[u8; Mad::DATA_LEN],
    ) -> Result<()> {
        let mut response = Mad { header: request.header, data: *data };
        (response.header.method, response.header.status) = (response_method(request)?, status);
        self.send(&self.address_handle(request.source()).await?, &response).await
    }

    /// Asks the administrator at `to` to report events to this agent. Answer each Report, or it is
    /// sent again. The subscription outlasts the agent: [`unsubscribe`](Self::unsubscribe) first.
    ///
    /// ```
    #[doc = include_str!("example_agents.txt")]
    /// # let request = server.recv();
    /// # let serve = async { server.respond(&request.await?, Status::SUCCESS, &[0; 232]).await };
    /// let info = InformInfo::generic(TrapNumber::GID_IN_SERVICE);
    /// futures::try_join!(client.subscribe(&to_server, info), serve)?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `Rejected`, with the status, if it refuses. Otherwise as for [`request`](Self::request).
    ///
    /// # Cancel safety
    /// The subscription may or may not have begun.
    pub async fn subscribe(&self, to: &AddressHandle, info: InformInfo) -> Result<()> {
        self.inform(to, InformInfo { subscribe: true, ..info }).await
    }

    /// Ends the subscription that [`subscribe`](Self::subscribe) began with the same `info`.
    ///
    /// ```
    #[doc = include_str!("example_agents.txt")]
    /// # let request = server.recv();
    /// # let serve = async { server.respond(&request.await?, Status::SUCCESS, &[0; 232]).await };
    /// let info = InformInfo::generic(TrapNumber::GID_IN_SERVICE);
    /// futures::try_join!(client.unsubscribe(&to_server, info), serve)?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`subscribe`](Self::subscribe).
    ///
    /// # Cancel safety
    /// The subscription may or may not have ended.
    pub async fn unsubscribe(&self, to: &AddressHandle, info: InformInfo) -> Result<()> {
        self.inform(to, InformInfo { subscribe: false, ..info }).await
    }

    async fn inform(&self, to: &AddressHandle, info: InformInfo) -> Result<()> {
        let info = InformInfo { queue_pair: self.address().number(), ..info };
        match self.request(to, info.to_mad()).await?.header.status {
            Status::SUCCESS => Ok(()),
            status => {
                let verb = if info.subscribe { "subscribe to" } else { "unsubscribe from" };
                let trap = info.trap.get();
                let message =
                    format!("cannot {verb} trap {trap}: the response has status {status}");
                Err(Error::new(ErrorKind::Rejected, message))
            }
        }
    }
}

fn response_method(mad: &Mad) -> Result<super::Method> {
    let method = mad.header.method;
    let none = || Error::invalid(format!("a MAD of method {method} has no response: use `send`"));
    method.response().ok_or_else(none)
}

impl Handle {
    fn poller(&self) -> &PollerRef {
        &self.device.poller().0
    }

    fn with<T>(&self, core: &mut Core, act: impl FnOnce(&mut Exchange, &mut Io) -> T) -> T {
        let (exchange, io) = core.owner(self.key);
        act(exchange, io)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.poller().clean_up(|core| {
            self.with(core, Exchange::close);
            // Most devices flush at once, and then the buffers are back before this returns.
            core.poll_backlog();
            core.turn();
        });
    }
}

/// Gives a request's place back, however its future ends.
struct OpenTransaction<'a> {
    handle: &'a Handle,
    id: TransactionId,
}

impl Drop for OpenTransaction<'_> {
    fn drop(&mut self) {
        let Self { handle, id } = *self;
        handle.poller().clean_up(|core| handle.with(core, |exchange, io| exchange.end(io, id)));
    }
}

/// Unsolicited MADs, from [`MadAgent::messages`]. It ends after the error that stopped the agent.
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct Messages {
    agent: MadAgent,
    waiting: Waiting<Arc<PollerRef>>,
    ended: bool,
}

impl Stream for Messages {
    type Item = Result<Received>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { agent, waiting, ended } = self.get_mut();
        if *ended {
            return Poll::Ready(None);
        }
        let next = ready!(waiting.poll(cx, |core| agent.0.with(core, Exchange::take_incoming)));
        *ended = next.is_err();
        Poll::Ready(Some(next))
    }
}

impl FusedStream for Messages {
    fn is_terminated(&self) -> bool {
        self.ended
    }
}
