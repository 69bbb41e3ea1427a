use crate::socket::Socket;
use futures_core::future::BoxFuture;
use http::{Uri, uri::Scheme};
use hyper_util::rt::TokioIo;
use std::{
    io,
    sync::{Arc, Mutex, PoisonError, Weak},
    task::{Context, Poll},
};
use tower_service::Service;
use verbline::{Device, connection::ConnectionBuilder};

/// A connector in the place of hyper's `HttpConnector`: for `Client::builder(..).build` and for tonic's
/// `connect_with_connector`.
///
/// For another device or other settings, make it [from](From) a [`ConnectionBuilder`].
#[derive(Clone, Debug)]
pub struct Connector {
    /// Or why the default device did not open.
    builder: verbline::Result<Arc<ConnectionBuilder>>,
    enforces_http: bool,
}

impl Connector {
    /// One on the default device. All such connectors that are alive share that, and its pool. If it
    /// cannot be opened, each connection fails with the reason.
    pub fn new() -> Self {
        static DEFAULT: Mutex<Weak<ConnectionBuilder>> = Mutex::new(Weak::new());
        let shared = || DEFAULT.lock().unwrap_or_else(PoisonError::into_inner);
        let known = shared().upgrade();
        let builder = known.map(Ok).unwrap_or_else(|| {
            let builder = Arc::new(Device::open_default()?.connection());
            *shared() = Arc::downgrade(&builder);
            Ok(builder)
        });
        Self { builder, enforces_http: true }
    }

    /// Whether to refuse any scheme but `http`, so that an `https` request cannot leave unencrypted.
    /// It does unless told otherwise. Turn that off beneath a layer that adds TLS.
    #[must_use]
    pub fn enforce_http(self, enforces_http: bool) -> Self {
        Self { enforces_http, ..self }
    }

    fn host_and_port(&self, uri: &Uri) -> io::Result<String> {
        let refuse = |why| {
            io::Error::new(io::ErrorKind::InvalidInput, format!("cannot connect to {uri}: {why}"))
        };
        let host = uri.host().ok_or_else(|| refuse("it names no host"))?;
        if self.enforces_http && uri.scheme() != Some(&Scheme::HTTP) {
            return Err(refuse(
                "its scheme is not http. Beneath a layer that adds TLS, set `enforce_http(false)`",
            ));
        }
        let usual_port = if uri.scheme() == Some(&Scheme::HTTPS) { 443 } else { 80 };
        Ok(format!("{host}:{}", uri.port_u16().unwrap_or(usual_port)))
    }
}

impl Default for Connector {
    fn default() -> Self {
        Self::new()
    }
}

impl From<ConnectionBuilder> for Connector {
    fn from(builder: ConnectionBuilder) -> Self {
        Self { builder: Ok(Arc::new(builder)), enforces_http: true }
    }
}

impl Service<Uri> for Connector {
    type Response = TokioIo<Socket>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let (builder, address) = (self.builder.clone(), self.host_and_port(&uri));
        Box::pin(async move { Ok(TokioIo::new(builder?.connect(address?).await?.into())) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uri_gives_its_host_and_port_and_https_needs_leave() {
        let strict = Connector::from(Device::open("shm").unwrap().connection());
        let lenient = strict.clone().enforce_http(false);
        let address = |connector: &Connector, uri| connector.host_and_port(&Uri::from_static(uri));
        assert_eq!(address(&strict, "http://user@db1/path").unwrap(), "db1:80");
        assert_eq!(address(&strict, "http://[::1]:7471").unwrap(), "[::1]:7471");
        assert_eq!(address(&lenient, "https://db1").unwrap(), "db1:443");
        assert!(address(&strict, "https://db1").unwrap_err().to_string().contains("enforce_http"));
        assert!(address(&lenient, "/path").unwrap_err().to_string().contains("no host"));
    }
}
