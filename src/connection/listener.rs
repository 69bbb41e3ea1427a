use super::{
    Connection,
    acceptor::Acceptor,
    greeter::{Admit, Greeter},
    handle::Unclaimed,
    settings::Settings,
};
use crate::{
    Device, Result,
    fabric::tcp::Socket,
    poller::{Core, Key, PollerRef, Waiting},
    reactor::runtime,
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
/// It listens on a TCP port, whichever fabric comes to carry a connection.
/// Handshakes go on side by side whether or not [`accept`](Self::accept) is being awaited, so a
/// silent or foreign peer holds up nobody. Dropping it fails the connections that were not accepted.
#[must_use = "dropping it stops the listening"]
pub struct Listener {
    acceptor: Arc<Acceptor>,
    greeter: Key<Greeter>,
    local: SocketAddr,
    stream: Waiting<Arc<PollerRef>>,
    ended: bool,
}

impl Listener {
    pub(super) fn new(device: Device, at: SocketAddr, settings: Arc<Settings>) -> Result<Self> {
        let (poller, patience) = (device.poller().0.clone(), settings.handshake_timeout);
        poller.inspect(|core| core.check_any_member())?;
        let (socket, local) = Socket::listen(at)?;
        let acceptor = Arc::new(Acceptor::new(device, settings, runtime::workers()));
        let weak = Arc::downgrade(&acceptor);
        let admit: Admit =
            Arc::new(move |socket, hello| _ = weak.upgrade().map(|it| it.admit(socket, hello)));
        let greeter = poller.with(|core| {
            core.add_owner_on_any_member(|io, id| Greeter::new(io, id, socket, patience, admit))
        })?;
        Ok(Self { acceptor, greeter, local, stream: Waiting::in_background(poller), ended: false })
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.acceptor.device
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
        let mut waiting = Waiting::in_background(&*self.stream.poller);
        let next = std::future::poll_fn(|cx| waiting.poll(cx, |core| accept(core, &self.acceptor)));
        next.await.map(Connection::new)
    }
}

fn accept(core: &mut Core, acceptor: &Acceptor) -> Option<Result<Unclaimed>> {
    core.io.register_for_wakeup();
    core.io.waiters.register(&mut core.device_events.waiters);
    acceptor.next().map(Ok).or_else(|| core.check_any_member().err().map(Err))
}

impl Stream for Listener {
    type Item = Result<Connection>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { acceptor, stream, ended, .. } = self.get_mut();
        if *ended {
            return Poll::Ready(None);
        }
        let next = ready!(stream.poll(cx, |core| accept(core, acceptor)));
        *ended = next.is_err();
        Poll::Ready(Some(next.map(Connection::new)))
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
            let (greeter, io) = core.owner(self.greeter);
            greeter.close(io);
        });
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local).finish()
    }
}
