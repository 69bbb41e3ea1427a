use super::{
    future::Call,
    shared::{Handle, Shared},
};
use crate::{
    Connection, Error, Result,
    memory::{Buffer, Gather, Pool},
};
use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

/// Makes calls to a [`Server`](super::Server); also a `tower::Service` of a method and a body.
///
/// Clones are cheap and share the connection, on which any number of tasks may call at once. Replies
/// come in any order. The connection closes when the last clone and the last call are dropped.
pub struct Client(Arc<Handle>);

impl Clone for Client {
    fn clone(&self) -> Self {
        Self(Arc::new(Handle::clone(&self.0)))
    }
}

impl Client {
    /// Takes over a connection whose other end is given to a server. It waits for nothing: a peer
    /// that speaks another protocol or version fails the calls.
    pub fn new(connection: Connection) -> Self {
        Self(Arc::new(Handle { shared: Shared::new(connection), timeout: None }))
    }

    /// Gives each call of this handle, and of its later clones, a [`timeout`](Call::timeout).
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self(Arc::new(Handle { shared: self.0.shared.clone(), timeout: Some(timeout) }))
    }

    /// Calls `method` with one buffer, a list of them or `()`. It gives the reply in the buffer that
    /// the device wrote it into.
    ///
    /// A call waits its turn while the server has as many of this connection's as it allows.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// # let _serving = smol::spawn(echo.serve(listener));
    /// let client = Client::new(device.connect(address).await?);
    /// let key = client.pool().copy_from_slice(b"key=").await?;
    /// let value = client.pool().copy_from_slice(b"value").await?;
    /// let reply = client.call(7, (key, value)).timeout(std::time::Duration::from_secs(60)).await?;
    /// assert_eq!(reply, b"key=value");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// | kind | cause | the handler |
    /// |---|---|---|
    /// | `RemoteOperation` | it failed or panicked; [`Error::rejection_data`] has its error's text | ran |
    /// | `TimedOut` | the deadline has passed | may have run |
    /// | `TooLarge`, `ForeignBuffer` | as for [`Connection::send`] | did not run |
    /// | `Rejected` | the server is draining | did not run |
    /// | `Disconnected`, `PeerLost`, `Protocol` and others | the connection has ended | may have run |
    ///
    /// # Cancel safety
    /// Dropping the call drops its handler, which may have done any part of its work. Other calls
    /// go on.
    #[inline]
    pub fn call<B: Gather>(&self, method: u32, body: B) -> Call<B> {
        Call::new(self.0.clone(), method, body)
    }

    /// Like [`call`](Self::call), with a copy of bytes that are not in the pool.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// # let _serving = smol::spawn(echo.serve(listener));
    /// let client = Client::new(device.connect(address).await?);
    /// assert_eq!(client.call_copy(7, b"hello").await?, b"hello");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`call`](Self::call), and `OutOfResources` if the system has no memory for the copy.
    ///
    /// # Cancel safety
    /// As for [`call`](Self::call).
    #[inline]
    pub fn call_copy<'a>(&self, method: u32, bytes: &'a [u8]) -> Call<&'a [u8]> {
        Call::new(self.0.clone(), method, bytes)
    }

    /// The pool for the bodies of requests.
    #[inline]
    pub fn pool(&self) -> &Pool {
        self.connection().device().pool()
    }

    /// Its connection, to [lend](Connection::lend) memory, or to ask for its path, counters or
    /// [end](Connection::closed). Sending or receiving messages on it breaks the calls.
    #[inline]
    pub fn connection(&self) -> &Connection {
        &self.0.shared.connection
    }
}

/// It is always ready: a call that finds the server's window full waits in its own future.
impl<B: Gather> tower_service::Service<(u32, B)> for Client {
    type Response = Buffer;
    type Error = Error;
    type Future = Call<B>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, (method, body): (u32, B)) -> Call<B> {
        Self::call(self, method, body)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(self.connection()).finish()
    }
}
