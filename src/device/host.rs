use crate::{Error, ErrorKind, Poller, Result};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

/// Where to listen or connect: `"host:port"`, a [`SocketAddr`], or a host and a port as a pair.
///
/// A name is looked up off the executor.
pub trait HostPort: sealed::Sealed + Send {}

impl<T: sealed::Sealed + Send> HostPort for T {}

mod sealed {
    pub trait Sealed {
        fn to_text(&self) -> String;
    }
}

macro_rules! as_displayed {
    ($($type:ty),*) => {$(
        impl sealed::Sealed for $type {
            fn to_text(&self) -> String {
                self.to_string()
            }
        }
    )*};
}
as_displayed!(&str, String, &String, SocketAddr, &SocketAddr);

impl sealed::Sealed for (IpAddr, u16) {
    fn to_text(&self) -> String {
        SocketAddr::from(*self).to_string()
    }
}

impl sealed::Sealed for (&str, u16) {
    fn to_text(&self) -> String {
        let (host, port) = *self;
        host.parse::<IpAddr>().map_or_else(|_| format!("{host}:{port}"), |ip| (ip, port).to_text())
    }
}

/// The addresses of `host`, best first. There is at least one.
pub(crate) async fn resolve_host(poller: &Poller, host: impl HostPort) -> Result<Vec<SocketAddr>> {
    let text = host.to_text();
    if let Ok(address) = text.parse() {
        return Ok(vec![address]);
    }
    if text.rsplit_once(':').is_none_or(|(_, port)| port.parse::<u16>().is_err()) {
        let message = format!("{text:?} is not an address: write it as `host:port`");
        return Err(Error::new(ErrorKind::InvalidAddress, message));
    }
    let look_up = move || {
        let unknown =
            |why| Error::new(ErrorKind::NotFound, format!("cannot resolve {text}: {why}"));
        let found = text.to_socket_addrs().map_err(|cause| unknown(cause.to_string()))?;
        let mut addresses: Vec<_> = found.collect();
        // RoCE ports have an IPv4 GID far more often than a routable IPv6 one.
        addresses.sort_by_key(SocketAddr::is_ipv6);
        addresses.dedup();
        if addresses.is_empty() { Err(unknown("it has no address".into())) } else { Ok(addresses) }
    };
    poller.unblock(look_up).await
}
