use super::{
    Connection,
    hub::{Hub, ListenerKey, Terms},
};
use crate::{
    Device, Poller, Result,
    poller::{AgentKey, Core, Waiting},
};
use futures_core::Stream;
use std::{
    fmt,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll, ready},
};

/// Accepts [`Connection`]s, also as a `Stream`. Get one from [`Device::listen`].
///
/// Handshakes go on side by side whether or not [`accept`](Self::accept) is being awaited, so a
/// silent or foreign peer holds up nobody. Dropping it fails the connections that were not accepted.
pub struct Listener {
    device: Device,
    hub: AgentKey,
    key: ListenerKey,
    local: SocketAddr,
    stream: Waiting<Poller>,
}

impl Listener {
    pub(super) fn new(device: Device, address: SocketAddr, terms: Terms) -> Result<Self> {
        let (hub, key, local) = Hub::listen(&mut device.poller().lock(), address, terms)?;
        Ok(Self { stream: Waiting::new(device.poller().clone()), device, hub, key, local })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The next connection. See the [module](super) for an example.
    ///
    /// # Errors
    /// If the device has failed. What one peer does never shows here.
    ///
    /// # Cancel safety
    /// Cancelling loses no connection.
    pub async fn accept(&self) -> Result<Connection> {
        let place = self.device.poller().until(|core| take(core, self.hub, self.key)).await?;
        Ok(Connection::new(self.device.clone(), place))
    }
}

fn take(core: &mut Core, hub: AgentKey, key: ListenerKey) -> Option<Result<super::hub::Place>> {
    let (hub, engine) = core.agent::<Hub>(hub);
    hub.accept(engine, key)
}

impl Stream for Listener {
    type Item = Result<Connection>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { device, hub, key, stream, .. } = self.get_mut();
        let place = ready!(stream.poll(cx, |core| take(core, *hub, *key)));
        Poll::Ready(Some(place.map(|place| Connection::new(device.clone(), place))))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(mut core) = self.device.poller().lock_to_drop() {
            let (hub, engine) = core.agent::<Hub>(self.hub);
            hub.stop_listening(engine, self.key);
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local).finish()
    }
}
