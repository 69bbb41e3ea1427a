use crate::{Error, ErrorKind, Poller, Result};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6, ToSocketAddrs};

/// Where to listen or connect: `"host:port"`, a [`SocketAddr`], a host's name or IP address and a
/// port as a pair, or a reference to one of these. It is sealed.
///
/// A name is looked up off the executor.
pub trait HostPort: Sealed + Send {}

impl<T: Sealed + Send + ?Sized> HostPort for T {}

pub(crate) trait Sealed {
    fn to_text(&self) -> String;
}

macro_rules! as_text {
    ($($($type:ty),+ => |$host:pat_param| $text:expr;)+) => {$($(
        impl Sealed for $type {
            fn to_text(&self) -> String {
                let $host = self;
                $text
            }
        }
    )+)+};
}

as_text! {
    str, String, SocketAddr, SocketAddrV4, SocketAddrV6 => |address| address.to_string();
    (IpAddr, u16), (Ipv4Addr, u16), (Ipv6Addr, u16) => |&pair| SocketAddr::from(pair).to_string();
    (&str, u16), (String, u16) => |(host, port)| match host.parse::<IpAddr>() {
        Ok(ip) => (ip, *port).to_text(),
        Err(_) => format!("{host}:{port}"),
    };
}

impl<T: Sealed + ?Sized> Sealed for &T {
    fn to_text(&self) -> String {
        T::to_text(self)
    }
}

/// The addresses of `host`, best first. There is at least one.
pub(crate) async fn resolve_host(poller: &Poller, host: impl HostPort) -> Result<Vec<SocketAddr>> {
    let text = host.to_text().trim().to_owned();
    if let Ok(address) = text.parse() {
        return Ok(vec![address]);
    }
    let parts =
        text.rsplit_once(':').and_then(|(host, port)| Some((host.into(), port.parse().ok()?)));
    let Some((host, port)): Option<(String, u16)> = parts else {
        let message = format!("{text:?} is not an address: write it as `host:port`");
        return Err(Error::new(ErrorKind::InvalidAddress, message));
    };
    let look_up = move || {
        let unknown =
            |why| Error::new(ErrorKind::NotFound, format!("cannot resolve {text}: {why}"));
        // The resolver reads an interface's name as a scope, but not in brackets.
        let found = (host.trim_matches(['[', ']']), port).to_socket_addrs();
        let found = found.map_err(|cause| unknown(cause.to_string()))?;
        let mut addresses: Vec<_> = found.collect();
        // RoCE ports have an IPv4 GID far more often than a routable IPv6 one.
        addresses.sort_by_key(SocketAddr::is_ipv6);
        addresses.dedup();
        if addresses.is_empty() { Err(unknown("it has no address".into())) } else { Ok(addresses) }
    };
    poller.0.unblock(look_up).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_a_host_and_port_reads_alike() {
        let address = SocketAddrV6::new(Ipv6Addr::LOCALHOST, 7, 0, 0);
        let texts = [
            address.to_text(),
            (Ipv6Addr::LOCALHOST, 7).to_text(),
            ("::1", 7).to_text(),
            (String::from("::1"), 7).to_text(),
        ];
        assert_eq!(texts, ["[::1]:7"; 4]);
        assert_eq!(("db1", 7).to_text(), "db1:7");
    }
}
