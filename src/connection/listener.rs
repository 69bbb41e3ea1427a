use super::{
    Connection,
    hub::{Hub, ListenerKey, Terms},
};
use crate::{
    Device, Poller, Result,
    poller::{AgentKey, Core, Waiting},
};
use futures_core::{FusedStream, Stream};
use std::{
    fmt,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll, ready},
};

/// Accepts [`Connection`]s, also as a `Stream` that ends after an error. Get one from
/// [`Device::listen`].
///
/// Handshakes go on side by side whether or not [`accept`](Self::accept) is being awaited, so a
/// silent or foreign peer holds up nobody. Dropping it fails the connections that were not accepted.
#[must_use = "dropping it stops the listening"]
pub struct Listener {
    device: Device,
    hub: AgentKey,
    key: ListenerKey,
    local: SocketAddr,
    stream: Waiting<Poller>,
    ended: bool,
}

impl Listener {
    pub(super) fn new(device: Device, address: SocketAddr, terms: Terms) -> Result<Self> {
        let (hub, key, local) = Hub::listen(&mut device.poller().lock(), address, terms)?;
        let stream = Waiting::new(device.poller().clone());
        Ok(Self { device, hub, key, local, stream, ended: false })
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The next connection.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let device = verbline::Device::open_default()?;
    /// # let listener = device.listen("127.0.0.1:0").await?;
    /// # let client = device.connect(listener.local_addr()).await?;
    /// let connection = listener.accept().await?;
    /// connection.send_copy(b"welcome").await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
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
        let Self { device, hub, key, stream, ended, .. } = self.get_mut();
        if *ended {
            return Poll::Ready(None);
        }
        let place = ready!(stream.poll(cx, |core| take(core, *hub, *key)));
        *ended = place.is_err();
        Poll::Ready(Some(place.map(|place| Connection::new(device.clone(), place))))
    }
}

impl FusedStream for Listener {
    fn is_terminated(&self) -> bool {
        self.ended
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
