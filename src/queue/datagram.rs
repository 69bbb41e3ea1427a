//! Datagrams, and where they go.

use super::{
    Post, QueuePair, RequestOn, Ud,
    pair::Local,
    request::{Extras, extras, request},
};
use crate::{
    Device, Error, Result,
    address::{Gid, QKey, QueuePairAddress, QueuePairNumber},
    buffers::{Domain, Gather},
    fabric::{Route, RouteTarget, Verb},
    qp::{Chain, Keeper, Refusal, Staged},
};
use std::{fmt, ptr::NonNull, sync::Arc};

/// A destination for datagrams, from [`QueuePair::address_handle`]. Clones are cheap.
#[derive(Clone)]
pub struct AddressHandle {
    route: Arc<Route>,
    number: QueuePairNumber,
    qkey: QKey,
    domain: Domain,
}

impl AddressHandle {
    /// The way from a queue pair of `device` to `peer`.
    pub(crate) async fn resolve(
        device: &Device,
        from: &Local,
        peer: &QueuePairAddress,
    ) -> Result<Self> {
        peer.expect_fabric(from.address.fabric)?;
        let nowhere = peer.gid == Gid::UNSPECIFIED && peer.lid.get() == 0;
        if nowhere && !device.capabilities().datagram_sources {
            return Err(Error::unsupported(device.name(), "replies to a datagram's source"));
        }
        let target = RouteTarget { from: from.port, gid: peer.gid, lid: peer.lid, path: from.path };
        let mut pending = None;
        let route = device.poller().0.until(|core| {
            core.io.routes.get(&target).map(Ok).or_else(|| {
                let pending = pending.get_or_insert_with(|| core.io.start_route(target));
                core.io.take_route(pending)
            })
        });
        let domain = device.pool().allocator.domain();
        Ok(Self { route: route.await?, number: peer.number, qkey: peer.qkey, domain })
    }
}

impl fmt::Debug for AddressHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let RouteTarget { gid, lid, .. } = self.route.target;
        f.debug_tuple("AddressHandle").field(&gid).field(&lid).field(&self.number).finish()
    }
}

/// A send on [`Ud`]: a payload of up to the MTU, and its destination.
#[derive(Clone, Debug)]
#[must_use]
pub struct Datagram<B> {
    buffers: B,
    to: AddressHandle,
    extras: Extras,
}

impl<B: Gather> Datagram<B> {
    /// A datagram of `buffers`.
    #[inline]
    pub fn new(buffers: B, to: &AddressHandle) -> Self {
        Self { buffers, to: to.clone(), extras: Extras::default() }
    }

    extras!(immediate);
}

// SAFETY: the buffers own their bytes, which a send only reads, and the handle owns the route.
unsafe impl<B: Gather> Staged for Datagram<B> {
    #[inline]
    fn stage(&self, chain: &mut Chain) -> Result<(), Refusal> {
        let AddressHandle { ref route, number, qkey, domain } = self.to;
        if domain != chain.domain() {
            return Err(Refusal::ForeignHandle);
        }
        let verb = Verb::SendTo { route: NonNull::from(&**route), number, qkey };
        chain.gather(&self.buffers, verb, self.extras.flags, self.extras.immediate)
    }

    #[inline]
    fn keep(self, keeper: &mut Keeper<'_>) {
        keeper.route(&self.to.route);
        keeper.buffers(self.buffers);
    }
}

request!(Datagram: Gather);
impl<B: Gather> RequestOn<Ud> for Datagram<B> {}

impl QueuePair<Ud> {
    /// A handle for sending to `peer`. The first one for a port asks the device, off the executor
    /// where that can block; later ones come from a cache. Keep it rather than ask for each message.
    ///
    /// ```
    #[doc = include_str!("example_group.txt")]
    /// # let peer = device.queue_pair::<Ud>().receive_ring(4096).build()?;
    /// let to_peer = ud.address_handle(&peer.address()).await?;
    /// ud.send_to((), &to_peer).await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `InvalidAddress` if the peer is on another fabric; `Unsupported` for a datagram's source on
    /// a device that does not tell it; the device's error if it finds no path.
    ///
    /// # Cancel safety
    /// Cancelling changes nothing.
    pub async fn address_handle(&self, peer: &QueuePairAddress) -> Result<AddressHandle> {
        AddressHandle::resolve(self.device(), &self.handle.local, peer).await
    }

    /// Sends `buffers` as one datagram, with no copy.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// use verbline::{Device, queue::Ud};
    /// let device = Device::open_default()?;
    /// let ud = device.queue_pair::<Ud>().receive_ring(4096).build()?;
    /// let myself = ud.address_handle(&ud.address()).await?;
    /// ud.send_to(device.pool().copy_from_slice(b"ping").await?, &myself).await?;
    ///
    /// let datagram = ud.recv().await?;
    /// let sender = ud.address_handle(datagram.source()).await?;
    /// ud.send_to(datagram.into_buffers(), &sender).await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`post`](Self::post); `TooLarge` above the MTU.
    ///
    /// # Cancel safety
    /// As for [`post`](Self::post).
    #[inline]
    pub fn send_to<B: Gather>(&self, buffers: B, to: &AddressHandle) -> Post<'_, Datagram<B>> {
        self.post(Datagram::new(buffers, to))
    }
}
