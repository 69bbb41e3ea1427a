//! Safe calls on librdmacm's event channel and ids.

use super::super::sys::{rdma_cm_event_type::*, rdma_port_space::*, *};
use super::super::{
    ece,
    handle::{Owned, Plain, check, set_nonblocking, text},
    watch::{Source, Watch},
};
use crate::{
    Error, ErrorKind, Result,
    address::Mtu,
    fabric::{CmAddresses, CmId, Ece, Selector, Service, descriptor::CloseOnFork},
};
use rustix::net::SocketAddrAny;
use std::{
    io,
    net::SocketAddr,
    os::fd::BorrowedFd,
    ptr::{self, null_mut},
    sync::Arc,
    time::Duration,
};

/// The handle is dropped last. Each id keeps the channel itself open.
pub(super) struct Channel {
    _watch: Watch,
    _descriptor: CloseOnFork,
    handle: Arc<Owned<rdma_event_channel>>,
}

/// A copy of an event, which has been acknowledged.
pub(super) struct RawEvent {
    /// For a request, the listener.
    pub id: CmId,
    pub kind: rdma_cm_event_type::Type,
    pub status: i32,
    pub private_data: Vec<u8>,
    pub detail: Detail,
    /// The new id of a request.
    pub request: Option<Id>,
}

pub(super) enum Detail {
    /// What the peer asks of this end.
    Connected {
        reads: Reads,
    },
    Datagram {
        vector: ibv_ah_attr,
        number: u32,
        qkey: u32,
    },
}

/// The READs and atomics that this end serves, and has outstanding.
#[derive(Clone, Copy, Default)]
pub(super) struct Reads {
    pub served: u8,
    pub issued: u8,
}

impl Channel {
    pub fn new(selector: &Arc<Selector>) -> Result<Self> {
        let failed = |cause: io::Error| {
            let remedy = match cause.raw_os_error() {
                Some(libc::EOPNOTSUPP) => "librdmacm.so.1 is not installed. Install librdmacm1",
                Some(libc::ENOENT | libc::ENODEV) => {
                    "/dev/infiniband/rdma_cm is missing. Run `modprobe rdma_ucm`, \
                     or in Docker pass `--device /dev/infiniband`"
                }
                _ => return Error::os("open /dev/infiniband/rdma_cm", cause),
            };
            Error::new(
                ErrorKind::Unsupported,
                format!("cannot use IP addresses on a card: {remedy}"),
            )
        };
        // SAFETY: the channel is new; it keeps its descriptor open, and outlives both guards.
        unsafe {
            let handle = Arc::new(Owned::new(rdma_create_event_channel()).map_err(failed)?);
            let fd = BorrowedFd::borrow_raw((*handle.as_ptr()).fd);
            set_nonblocking(fd).map_err(failed)?;
            let _watch = Watch::new(selector, fd, Source::ConnectionManager)?;
            Ok(Self { _watch, _descriptor: CloseOnFork::new((*handle.as_ptr()).fd), handle })
        }
    }

    pub fn create_id(&self, name: CmId, service: Service) -> io::Result<Id> {
        let space = if service == Service::Connected { RDMA_PS_TCP } else { RDMA_PS_UDP };
        let mut raw = null_mut();
        // SAFETY: the channel outlives the new id, which holds it.
        let handle = unsafe {
            check(rdma_create_id(self.handle.as_ptr(), &mut raw, null_mut(), space))?;
            Owned::new(raw)?
        };
        let mut id = Id { handle, _channel: Arc::clone(&self.handle) };
        id.set_name(name);
        Ok(id)
    }

    /// Takes the next event. It is acknowledged at once, since destroying an id waits for that.
    pub fn next(&mut self) -> io::Result<RawEvent> {
        let mut raw = null_mut();
        // SAFETY: the channel is live. The event, its ids and its private data are live until it is
        // acknowledged, and the id's port space tells which half of the union it has.
        unsafe {
            check(rdma_get_cm_event(self.handle.as_ptr(), &mut raw))?;
            let event = &*raw;
            let is_request = event.event == RDMA_CM_EVENT_CONNECT_REQUEST;
            let (data, len, detail) = if (*event.id).ps == RDMA_PS_UDP {
                let ud = event.param.ud;
                let detail =
                    Detail::Datagram { vector: ud.ah_attr, number: ud.qp_num, qkey: ud.qkey };
                (ud.private_data, ud.private_data_len, detail)
            } else {
                let conn = event.param.conn;
                let reads =
                    Reads { served: conn.responder_resources, issued: conn.initiator_depth };
                (conn.private_data, conn.private_data_len, Detail::Connected { reads })
            };
            let data = ptr::slice_from_raw_parts(data.cast::<u8>(), len.into()).as_ref();
            let named = if is_request { event.listen_id } else { event.id };
            let request = is_request.then(|| Owned::new(event.id).ok()).flatten();
            let raw_event = RawEvent {
                id: CmId((*named).context.addr() as u64),
                kind: event.event,
                status: event.status,
                private_data: data.unwrap_or_default().to_vec(),
                detail,
                request: request.map(|handle| Id { handle, _channel: Arc::clone(&self.handle) }),
            };
            rdma_ack_cm_event(raw);
            Ok(raw_event)
        }
    }
}

/// An `rdma_cm_id`. It never has a queue pair of its own: ours are moved through their states here.
pub(super) struct Id {
    handle: Owned<rdma_cm_id>,
    _channel: Arc<Owned<rdma_event_channel>>,
}

impl Id {
    fn fields(&self) -> &rdma_cm_id {
        // SAFETY: the id is live. The library writes to it only during calls on it or its channel,
        // which its driver makes one at a time, and no borrow is held across one.
        unsafe { self.handle.raw().as_ref() }
    }

    pub fn set_name(&mut self, name: CmId) {
        // SAFETY: the id is live, and this field is its user's.
        unsafe { (*self.handle.as_ptr()).context = ptr::without_provenance_mut(name.0 as usize) };
    }

    pub fn is_inherited(&self) -> bool {
        self.handle.is_inherited()
    }

    /// The name of the device that it is bound to.
    pub fn device(&self) -> Option<String> {
        // SAFETY: the id keeps the library's context, and so its device, alive.
        unsafe {
            let context = ptr::NonNull::new(self.fields().verbs)?;
            Some(text(&(*(*context.as_ptr()).device).name))
        }
    }

    pub fn path_mtu(&self) -> Option<Mtu> {
        let route = &self.fields().route;
        // SAFETY: the pointer is null or leads to the id's path records.
        let path = unsafe { route.path_rec.as_ref() }.filter(|_| route.num_paths > 0)?;
        Mtu::from_code(path.mtu)
    }

    pub fn addresses(&self) -> CmAddresses {
        let read = |storage: *const libc::sockaddr_storage| {
            // SAFETY: the storage is whole and initialised.
            let any = unsafe {
                SocketAddrAny::read(storage.cast(), size_of::<libc::sockaddr_storage>() as _)
            };
            SocketAddr::try_from(any).ok()
        };
        let addresses = &self.fields().route.addr;
        CmAddresses {
            local: read((&raw const addresses.src_addr_union).cast()),
            peer: read((&raw const addresses.dst_addr_union).cast()),
        }
    }

    pub fn bind(&mut self, address: SocketAddr) -> io::Result<()> {
        let mut address = SocketAddrAny::from(address);
        // SAFETY: the id and the address are live.
        check(unsafe { rdma_bind_addr(self.handle.as_ptr(), address.as_mut_ptr().cast()) })
    }

    /// Has its packets carry this TOS byte. On RoCE that also picks their priority.
    pub fn set_type_of_service(&mut self, mut byte: u8) -> io::Result<()> {
        const ID: i32 = 0;
        const TOS: i32 = 0;
        // SAFETY: the id is live, and the option is one byte.
        check(unsafe { rdma_set_option(self.handle.as_ptr(), ID, TOS, (&raw mut byte).cast(), 1) })
    }

    /// What the peer's request or answer has said.
    pub fn remote_ece(&self) -> Option<Ece> {
        // SAFETY: the id is live.
        ece::read(|ece| unsafe { rdma_get_remote_ece(self.handle.as_ptr(), ece) })
    }

    /// What its own request or answer is to say.
    pub fn set_local_ece(&mut self, own: Option<Ece>) {
        // SAFETY: the id is live.
        let set = |ece| unsafe { rdma_set_local_ece(self.handle.as_ptr(), ece) };
        own.inspect(|&own| ece::write(own, set));
    }

    pub fn listen(&mut self, backlog: usize) -> io::Result<()> {
        // SAFETY: the id is live.
        check(unsafe { rdma_listen(self.handle.as_ptr(), backlog.try_into().unwrap_or(i32::MAX)) })
    }

    pub fn resolve_address(
        &mut self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        timeout: Duration,
    ) -> io::Result<()> {
        let (mut source, mut peer) = (source.map(SocketAddrAny::from), SocketAddrAny::from(peer));
        let from = source.as_mut().map_or(null_mut(), |source| source.as_mut_ptr().cast());
        let to = peer.as_mut_ptr().cast();
        // SAFETY: the id and the addresses are live.
        check(unsafe { rdma_resolve_addr(self.handle.as_ptr(), from, to, millis(timeout)) })
    }

    pub fn resolve_route(&mut self, timeout: Duration) -> io::Result<()> {
        // SAFETY: the id is live.
        check(unsafe { rdma_resolve_route(self.handle.as_ptr(), millis(timeout)) })
    }

    /// What the connection manager wants a queue pair to have in `state`.
    pub fn attributes(&mut self, state: ibv_qp_state::Type) -> io::Result<ibv_qp_attr> {
        let mut attributes = ibv_qp_attr { qp_state: state, ..Plain::zeroed() };
        // SAFETY: the id is live.
        check(unsafe { rdma_init_qp_attr(self.handle.as_ptr(), &mut attributes, &mut 0) })?;
        Ok(attributes)
    }

    pub fn connect(&mut self, offer: rdma_conn_param, data: &[u8]) -> io::Result<()> {
        // SAFETY: the id and the data are live.
        check(unsafe { rdma_connect(self.handle.as_ptr(), &mut with_data(offer, data)) })
    }

    pub fn accept(&mut self, offer: rdma_conn_param, data: &[u8]) -> io::Result<()> {
        // SAFETY: the id and the data are live.
        check(unsafe { rdma_accept(self.handle.as_ptr(), &mut with_data(offer, data)) })
    }

    pub fn reject(&mut self, data: &[u8]) -> io::Result<()> {
        let offer = with_data(Plain::zeroed(), data);
        // SAFETY: the id and the data are live.
        check(unsafe {
            rdma_reject(self.handle.as_ptr(), offer.private_data, offer.private_data_len)
        })
    }

    pub fn establish(&mut self) -> io::Result<()> {
        // SAFETY: the id is live.
        check(unsafe { rdma_establish(self.handle.as_ptr()) })
    }

    pub fn disconnect(&mut self) -> io::Result<()> {
        // SAFETY: the id is live.
        check(unsafe { rdma_disconnect(self.handle.as_ptr()) })
    }

    pub fn join(&mut self, group: SocketAddr, send_only: bool) -> io::Result<()> {
        use {rdma_cm_join_mc_attr_mask as Mask, rdma_cm_mc_join_flags as Flags};
        let mut group = SocketAddrAny::from(group);
        let flags = match send_only {
            true => Flags::RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER,
            false => Flags::RDMA_MC_JOIN_FLAG_FULLMEMBER,
        };
        let mut wish = rdma_cm_join_mc_attr_ex {
            comp_mask: (Mask::RDMA_CM_JOIN_MC_ATTR_ADDRESS | Mask::RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS)
                .0,
            join_flags: flags.0,
            addr: group.as_mut_ptr().cast(),
        };
        // SAFETY: the id and the address are live.
        check(unsafe { rdma_join_multicast_ex(self.handle.as_ptr(), &mut wish, null_mut()) })
    }

    pub fn leave(&mut self, group: SocketAddr) -> io::Result<()> {
        let mut group = SocketAddrAny::from(group);
        // SAFETY: the id and the address are live.
        check(unsafe { rdma_leave_multicast(self.handle.as_ptr(), group.as_mut_ptr().cast()) })
    }
}

/// librdmacm keeps its own context of a removed device, for which the removal may be waiting,
/// until it next lists the devices.
pub(super) fn close_removed_devices() {
    // SAFETY: the list is freed at once.
    unsafe {
        let list = rdma_get_devices(null_mut());
        if !list.is_null() {
            rdma_free_devices(list);
        }
    }
}

fn with_data(offer: rdma_conn_param, data: &[u8]) -> rdma_conn_param {
    rdma_conn_param {
        private_data: if data.is_empty() { ptr::null() } else { data.as_ptr().cast() },
        private_data_len: data.len().try_into().unwrap_or(u8::MAX),
        ..offer
    }
}

fn millis(timeout: Duration) -> i32 {
    timeout.as_millis().max(1).try_into().unwrap_or(i32::MAX)
}
