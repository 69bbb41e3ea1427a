use super::{Connection, key::SessionKey, owner::Connections, settings::Settings};
use crate::{
    Device, Result,
    poller::{Core, Key, PollerRef, Waiting},
};
use futures_core::{FusedStream, Stream};
use std::{
    fmt,
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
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
    owner: Key<Connections>,
    index: u32,
    local: SocketAddr,
    stream: Waiting<Arc<PollerRef>>,
    ended: bool,
}

impl Listener {
    pub(super) fn new(device: Device, at: SocketAddr, settings: Arc<Settings>) -> Result<Self> {
        let poller = device.poller().0.clone();
        let (owner, (index, local)) = poller.with(|core| {
            let owner = core.singleton(Connections::new)?;
            let (connections, io) = core.owner(owner);
            connections.listen(io, at, settings).map(|listening| (owner, listening))
        })?;
        Ok(Self { device, owner, index, local, stream: Waiting::new(poller), ended: false })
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
        let key = self.stream.poller.until(|core| accept(core, self.owner, self.index)).await?;
        Ok(Connection::new(self.device.clone(), key))
    }
}

fn accept(core: &mut Core, owner: Key<Connections>, listener: u32) -> Option<Result<SessionKey>> {
    let (connections, io) = core.owner(owner);
    Some(connections.accept(io, listener)?.map(|index| SessionKey { owner, index }))
}

impl Stream for Listener {
    type Item = Result<Connection>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { device, owner, index, stream, ended, .. } = self.get_mut();
        if *ended {
            return Poll::Ready(None);
        }
        let key = ready!(stream.poll(cx, |core| accept(core, *owner, *index)));
        *ended = key.is_err();
        Poll::Ready(Some(key.map(|key| Connection::new(device.clone(), key))))
    }
}

impl FusedStream for Listener {
    fn is_terminated(&self) -> bool {
        self.ended
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.stream.poller.clean_up(|core| {
            let (connections, io) = core.owner(self.owner);
            connections.stop_listening(io, self.index);
            // Most devices flush at once, and then the buffers are back before this returns.
            (0..2).for_each(|_| _ = core.turn());
        });
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local).finish()
    }
}
