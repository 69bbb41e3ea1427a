use crate::{
    Error, ErrorKind, Result,
    address::{Gid, QueuePairAddress},
    fabric::{CmAddresses, Descriptor, Service, soft::SocketTransport},
    info::FabricKind,
    random,
};
use rustix::{
    io::Errno,
    net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType},
    process::geteuid,
};
use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    os::fd::{AsFd, AsRawFd, BorrowedFd},
};

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

/// One user's names in the abstract namespace, which vanish with their sockets.
#[derive(Clone)]
pub(in super::super) struct Names {
    prefix: String,
}

impl Names {
    pub fn new() -> Self {
        Self { prefix: format!("verbline/{}/", geteuid().as_raw()) }
    }

    pub fn of(&self, what: impl std::fmt::Display) -> String {
        format!("{}{what}", self.prefix)
    }

    pub fn driver(&self, gid: Gid) -> String {
        self.of(format_args!("driver/{gid}"))
    }

    /// The error for a peer that is not under `name` because it is another user's, if it is.
    pub fn of_another_user(&self, name: &str, peer: impl std::fmt::Display) -> Option<Error> {
        let wanted = name.strip_prefix(&self.prefix)?;
        let table = std::fs::read("/proc/thread-self/net/unix").ok()?;
        let user = String::from_utf8_lossy(&table).lines().find_map(|line| {
            let (user, what) = line.split_once(" @verbline/")?.1.split_once('/')?;
            user.parse().ok().filter(|&user: &u32| what == wanted && user != geteuid().as_raw())
        })?;
        let message = format!(
            "cannot connect to {peer}: it runs as user {user}, and shm joins only one user's \
             processes. Run both as one user, or set VERBLINE_DEVICE=net"
        );
        Some(Error::new(ErrorKind::PermissionDenied, message))
    }

    fn listener(&self, service: Service, port: u16) -> String {
        let space = if service == Service::Connected { "rc" } else { "ud" };
        self.of(format_args!("{space}/{port}"))
    }
}

/// A socket of this name, which listens unless it is for datagrams.
pub(in super::super) fn bind(name: &str, kind: SocketType) -> Result<Descriptor, Errno> {
    let socket = Descriptor::open(|| net::socket_with(AddressFamily::UNIX, kind, FLAGS, None))?;
    net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    if kind != SocketType::DGRAM {
        net::listen(&socket, libc::SOMAXCONN)?;
    }
    Ok(socket)
}

/// Connects at once to a listener of this user's. `CONNREFUSED` says that there is none.
pub(in super::super) fn dial(name: &str, kind: SocketType) -> Result<Descriptor, Errno> {
    let socket = Descriptor::open(|| net::socket_with(AddressFamily::UNIX, kind, FLAGS, None))?;
    net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    if kind == SocketType::DGRAM || is_same_user(socket.as_fd()) {
        Ok(socket)
    } else {
        Err(Errno::ACCESS)
    }
}

/// The next caller, which is `None` if it was another user's.
pub(in super::super) fn accept(listener: &Descriptor) -> Result<Option<Descriptor>, Errno> {
    let socket = Descriptor::open(|| net::accept_with(listener, FLAGS))?;
    Ok(Some(socket).filter(|socket| is_same_user(socket.as_fd())))
}

/// Abstract names have no permissions, so anyone can take or call one.
fn is_same_user(socket: BorrowedFd<'_>) -> bool {
    // Not rustix's call, which cannot express the process id 0 of a peer in another namespace.
    let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (fd, into) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `into` has room for `len` bytes.
    let code = unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len) };
    code == 0 && peer.uid == geteuid().as_raw()
}

fn expect_local(attempt: &str, address: SocketAddr) -> Result<()> {
    let mut any_port = address;
    any_port.set_port(0);
    let ip = address.ip().to_canonical();
    if ip.is_loopback() || ip.is_unspecified() {
        return Ok(());
    }
    // Only a local address can be bound. Nothing is sent.
    match UdpSocket::bind(any_port)
        .map_err(|cause| Error::os(format_args!("{attempt} {address}"), cause))
    {
        Ok(_) if !ip.is_multicast() => Ok(()),
        Err(error) if error.kind() == ErrorKind::OutOfResources => Err(error),
        _ => {
            let message = format!(
                "cannot {attempt} {address}: it is not an address of this host, and shm works \
                 within one host only. Between hosts, use an RDMA card or VERBLINE_DEVICE=net"
            );
            Err(Error::new(ErrorKind::InvalidAddress, message))
        }
    }
}

impl SocketTransport for Names {
    const FABRIC: FabricKind = FabricKind::Shm;
    const CLIENTS_HAVE_ADDRESSES: bool = false;

    fn listen(
        &self,
        mut address: SocketAddr,
        service: Service,
    ) -> Result<(Descriptor, SocketAddr)> {
        const FIRST_FREE_PORT: u16 = 32768;
        expect_local("listen on", address)?;
        let mut tries = if address.port() == 0 { 256 } else { 0 };
        loop {
            if tries > 0 {
                address.set_port(u16::from_ne_bytes(random::bytes()?) | FIRST_FREE_PORT);
            }
            match bind(&self.listener(service, address.port()), SocketType::STREAM) {
                Ok(socket) => return Ok((socket, address)),
                Err(Errno::ADDRINUSE) if tries > 1 => tries -= 1,
                Err(cause) => return Err(Error::os(format_args!("listen on {address}"), cause)),
            }
        }
    }

    fn resolve(&self, peer: SocketAddr) -> Result<()> {
        expect_local("reach", peer)
    }

    fn dial(&self, peer: SocketAddr, service: Service) -> Result<Descriptor> {
        let name = self.listener(service, peer.port());
        dial(&name, SocketType::STREAM).map_err(|cause| {
            let foreign = (cause == Errno::CONNREFUSED).then(|| self.of_another_user(&name, peer));
            foreign.flatten().unwrap_or_else(|| Error::os(format_args!("connect to {peer}"), cause))
        })
    }

    fn dial_direct(&self, _: &QueuePairAddress) -> Result<Descriptor> {
        Err(Error::unsupported("shm", "a socket for each queue pair"))
    }

    fn admits(&self, socket: BorrowedFd<'_>) -> bool {
        is_same_user(socket)
    }

    fn addresses(&self, _: BorrowedFd<'_>, mut listener: SocketAddr, dialled: bool) -> CmAddresses {
        match listener.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => listener.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => listener.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        let (local, peer) = if dialled { (None, Some(listener)) } else { (Some(listener), None) };
        CmAddresses { local, peer }
    }
}
