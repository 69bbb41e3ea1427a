//! Datagrams: where they go, and where they came from.

use super::{
    Post, QueuePair, RequestOn, Ud,
    request::{Extras, extras, request},
};
use crate::{
    Error, Result,
    address::{Gid, Psn, QKey, QueuePairAddress, QueuePairNumber},
    fabric::{GRH_LEN, Route, RouteTarget, Verb},
    memory::{Domain, Gather},
    poller::{Chain, Envelope, Refusal, Staged},
};
use std::{
    fmt,
    net::{IpAddr, Ipv4Addr},
    ptr::NonNull,
    sync::Arc,
};

/// A destination for datagrams, from [`QueuePair::address_handle`]. Clones are cheap.
#[derive(Clone)]
pub struct AddressHandle {
    route: Arc<Route>,
    number: QueuePairNumber,
    qkey: QKey,
    domain: Domain,
}

impl AddressHandle {
    /// `route` is of the device with this `domain`, and leads to `peer`'s port.
    #[inline]
    pub(crate) fn new(route: Arc<Route>, peer: &QueuePairAddress, domain: Domain) -> Self {
        Self { route, number: peer.number, qkey: peer.qkey, domain }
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
        Self::with_handle(buffers, to.clone())
    }

    /// Like [`Self::new`], with no clone of the handle.
    #[inline]
    pub(crate) fn with_handle(buffers: B, to: AddressHandle) -> Self {
        Self { buffers, to, extras: Extras::default() }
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
}

request!(Datagram: Gather);
impl<B: Gather> RequestOn<Ud> for Datagram<B> {}

impl QueuePair<Ud> {
    /// A handle for sending to `peer`. The first one for a port asks the device, off the executor
    /// where that can block; later ones come from a cache. Keep it rather than ask for each message.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let device = verbline::Device::open_default()?;
    /// # use verbline::queue::*;
    /// # let peer = device.queue_pair::<Ud>().receive_ring(4096).build()?;
    /// let ud = device.queue_pair::<Ud>().build()?;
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
        let pair = &self.handle;
        peer.expect_fabric(pair.local.fabric)?;
        let nowhere = peer.gid == Gid::UNSPECIFIED && peer.lid.get() == 0;
        if nowhere && !pair.device.capabilities().datagram_sources {
            return Err(Error::unsupported(pair.device.name(), "replies to a datagram's source"));
        }
        let target = RouteTarget { from: pair.port, gid: peer.gid, lid: peer.lid, path: pair.path };
        let mut pending = None;
        let route = self.poller().until(|core| {
            let cached = core.engine.cached_route(&target).map(Ok);
            cached.or_else(|| {
                let pending = pending.get_or_insert_with(|| core.engine.start_route(target));
                core.engine.take_route(pending)
            })
        });
        Ok(AddressHandle::new(route.await?, peer, pair.device.pool().allocator.domain()))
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

/// The sender of the datagram that starts with `grh`. The rest of the address is the receiver's.
#[inline]
pub(crate) fn source_of(
    grh: &[u8],
    envelope: &Envelope,
    local: &QueuePairAddress,
) -> QueuePairAddress {
    let gid = grh.first_chunk().filter(|_| envelope.has_grh()).map_or(Gid::UNSPECIFIED, source_gid);
    // Where ports have no LID, as on RoCE, some cards leave junk in its place.
    let lid = if local.lid.get() == 0 { local.lid } else { envelope.source_lid };
    let number = QueuePairNumber::new(envelope.source_number.get());
    QueuePairAddress { gid, lid, number, psn: Psn::default(), ..*local }
}

/// RoCE v2 puts an IPv4 header into the last 20 bytes and leaves junk before it, so only that
/// header's checksum tells it from an IPv6 one.
#[inline]
pub(super) fn source_gid(grh: &[u8; GRH_LEN]) -> Gid {
    let ipv4 = &grh[20..];
    let checksum_holds = || {
        let words = ipv4.chunks_exact(2).map(|word| u32::from(word[0]) << 8 | u32::from(word[1]));
        words.sum::<u32>().is_multiple_of(0xffff)
    };
    if ipv4[0] == 0x45 && (grh[0] >> 4 != 6 || checksum_holds()) {
        return IpAddr::from(Ipv4Addr::new(ipv4[12], ipv4[13], ipv4[14], ipv4[15])).into();
    }
    Gid::from_bytes(std::array::from_fn(|index| grh[8 + index]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn junk_that_looks_like_ipv6_does_not_hide_an_ipv4_source() {
        let mut grh = [0x66; GRH_LEN];
        let header =
            [0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 0x40, 0x11, 0xb6, 0x76, 192, 0, 2, 1, 192, 0, 2, 2];
        grh[20..].copy_from_slice(&header);
        assert_eq!(source_gid(&grh).to_string(), "::ffff:192.0.2.1");
        // With the checksum wrong, these bytes are the end of an IPv6 header.
        grh[31] ^= 1;
        assert_eq!(source_gid(&grh).to_bytes(), grh[8..24]);
    }
}
