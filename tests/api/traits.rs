//! Most of this is checked by compiling: auto traits follow private fields, and so can go unnoticed.

use crate::source;
use std::{collections::HashSet, fmt::Debug, fmt::Display, hash::Hash, io, str::FromStr};
use verbline::{
    address::*,
    call::{BoxError, Call, Client, Server},
    connection::*,
    counters::*,
    endpoint::*,
    info::*,
    mad::*,
    memory::*,
    queue::*,
    reactor::*,
    transfer::*,
    *,
};

macro_rules! assert_bounds {
    ([$($bounds:tt)+] for $($type:ty),+ $(,)?) => {
        const _: () = {
            const fn has<T: $($bounds)+>() {}
            $(has::<$type>();)+
        };
    };
}

assert_bounds!([Send + Sync + Unpin + Debug + Clone] for
    Device, Poller, Pool, SharedBuffer, BufferList<SharedBuffer>, IntoIter<SharedBuffer>, Error,
    QueuePair<Rc>, QueuePair<Uc>, QueuePair<Ud>, SharedReceiveQueue<Rc>, AddressHandle, Endpoint,
    MadAgent, QueuePairBuilder<Rc>, ConnectOptions, ConnectionBuilder, EndpointBuilder,
    MadAgentBuilder, Message<()>, Datagram<()>, Write<()>, DeviceEvent, DeviceList, Client, Server,
);

assert_bounds!([Send + Sync + Unpin + Debug] for
    Buffer, Window, DmaBuf, Failed<Buffer>, Connection, SendHalf, RecvHalf, ByteStream, Listener,
    CmListener<Rc>, CmRequest<Ud>, Membership, Read<Buffer>, Atomic, queue::Received,
    endpoint::Received, Post<'_, Buffer>, PostBatch<'_, Buffer>, queue::RecvInto<'_, Ud, Buffer>,
    Recv<'_>, endpoint::RecvInto<'_, Buffer>, queue::Messages<Rc>, connection::Messages<'_>,
    endpoint::Messages, mad::Messages, SendSink<Rc, Buffer>, DeviceEvents, PeerEvents,
    Call<Buffer>, call::Request, BoxError,
);

assert_bounds!([Send + Sync + Unpin + Debug + Clone] for Region, Pages, Ticket, Ended, Rail);
assert_bounds!([Send + Sync + Unpin + Debug] for Lease, Transfer, RegionBytes, RegionBytesMut);

assert_bounds!([Send + Unpin + Debug + Default] for DeviceBuilder);
assert_bounds!([Reactor + Debug + Default] for AsyncIo, IoUring, ProgressThread, Spin);
#[cfg(feature = "tokio")]
assert_bounds!([Reactor + Debug] for Tokio);
assert_bounds!([Debug + Copy] for RawDevice, RawQueuePair);
assert_bounds!([std::error::Error + Into<io::Error>] for Error, Failed<Buffer>);

assert_bounds!([Send + Sync + Unpin + Debug + Clone + Eq] for
    Capabilities, DeviceInfo, PortInfo, PoolUsage, mad::Received, PollerCounters,
    Path, PassedOver, ConnectionCounters, EndpointCounters, MadCounters,
    DeviceCounters, CardCounters, PathCounters, QueuePairCounters,
);

assert_bounds!([Send + Sync + Unpin + Debug + Clone + Eq + Hash] for
    ErrorKind, Wait, CompletionQueues, Access, Filter, Peer, PeerEvent, Mad, Header, InformInfo,
    Notice, GidEntry, GidKind, LinkLayer, PortState, FabricKind,
);

assert_bounds!([Send + Sync + Unpin + Debug + Clone + Eq + Hash + Display + FromStr<Err = Error>] for
    Gid, Lid, LocalKey, Mtu, PKey, Psn, QKey, QueuePairNumber, RemoteAddress, RemoteKey,
    QueuePairAddress, EndpointAddress, RemoteWindow, AttributeId, Class, Method, Status,
    TransactionId, TrapNumber,
);

/// Each future must be `Send` for every transport and every list of buffers.
#[expect(dead_code, reason = "it only has to compile")]
mod futures_are_send {
    use super::*;

    macro_rules! send {
        ($($future:expr),+ $(,)?) => {$( expect_send($future); )+};
    }

    fn expect_send(_: impl Send) {}

    fn any<T>() -> T {
        unreachable!()
    }

    fn device(device: Device, pool: Pool, window: Window) {
        send!(device.connect(""), device.listen(""), device.events(), device.poller().run());
        send!(pool.alloc(0), pool.alloc_batch(0, 0, any()), pool.copy_from_slice(b""));
        send!(window.revoke());
        #[cfg(feature = "metrics")]
        send!(device.publish_metrics(any()));
    }

    fn connection<B: Gather>(host: impl HostPort + Copy, it: Connection, listener: Listener) {
        let builder: ConnectionBuilder = any();
        send!(builder.connect(host), builder.listen(host), listener.accept());
        send!(it.send::<B>(any()), it.send_copy(b""), it.send_batch::<B>(any()), it.flush());
        send!(it.recv(), it.recv_batch(any(), 0), it.messages(), it.shutdown(), it.close());
    }

    fn calls<B: Gather>(client: Client, server: Server) {
        send!(client.call::<B>(0, any()), client.call_copy(0, b""), server.serve(any()));
        send!(server.serve_with_shutdown(any(), async {}), server.serve_connection(any()));
    }

    fn transfers(it: Connection, region: Region, lease: Lease, transfer: Transfer) {
        send!(region.bytes(..), region.bytes_mut(..), region.read(0, any()), region.write(0, b""));
        send!(it.lend(any(), .., any()), it.notification(), lease.reclaim(), transfer.cancel());
    }

    fn endpoint<B: Scatter>(it: Endpoint, peer: Peer) {
        send!(it.send::<B>(peer, 0, any()), it.send_copy(peer, 0, b""), it.flush(peer));
        send!(it.send_batch::<B>(peer, 0, any()), it.ping(peer), it.close(), it.recv(0));
        send!(it.recv_batch(0, any(), 0), it.recv_into::<B>(0, any()));
    }

    fn queue_pair<T: Transport, R: RequestOn<T>, B: Scatter>(it: QueuePair<T>) {
        send!(it.post::<R>(any()), it.post_batch::<R>(any()), it.sink::<R>(), it.messages());
        send!(it.recv(), it.recv_batch(any(), 0), it.recv_into::<B>(any()), it.flush());
        send!(it.close(), it.abort(), it.purge(), it.reset(), it.closed());
        send!(any::<&SharedReceiveQueue<T>>().recv());
    }

    fn connected<T: Connected, R: Request>(it: QueuePair<T>) {
        send!(it.connect(any()), any::<Post<'_, R>>());
    }

    fn transports<B: Scatter>(rc: QueuePair<Rc>, ud: QueuePair<Ud>, remote: RemoteWindow) {
        send!(rc.connect_to("", any()), rc.send::<B>(any()));
        send!(rc.write::<B>(any(), remote), rc.read::<B>(any(), remote));
        send!(rc.fetch_add(remote, 0), rc.compare_swap(remote, 0, 0));
        send!(ud.address_handle(any()), ud.send_to::<B>(any(), any()), ud.look_up("", any()));
        send!(ud.join(any()), ud.join_send_only(any()), ud.attach(any(), any()));
    }

    fn connection_manager<T: Managed>(listener: CmListener<T>, request: CmRequest<Rc>) {
        send!(CmListener::<T>::bind(any(), ""), listener.accept(), request.accept(any(), b""));
    }

    fn management(it: MadAgent, to: &AddressHandle) {
        send!(it.address_handle(any()), it.general_services(any(), any()));
        send!(it.subnet_administrator(), it.request(to, any()), it.send(to, any()), it.recv());
        send!(it.respond(any(), any(), any()), it.subscribe(to, any()), it.unsubscribe(to, any()));
    }
}

#[test]
fn this_file_names_each_exported_type_and_async_call() {
    let named: HashSet<_> = source::words(include_str!("traits.rs")).collect();
    let calls = source::methods().into_iter().filter(|it| it.is_async()).map(|it| it.name);
    let mut missing: Vec<_> = source::exported().into_iter().chain(calls).collect();
    missing.retain(|name| !named.contains(name.as_str()));
    assert!(missing.is_empty(), "{missing:?}");
}

#[test]
fn a_number_is_read_back_from_its_text_and_refused_out_of_range() -> Result<()> {
    assert_eq!(Psn::new(0xab_cdef).to_string().parse::<Psn>()?, Psn::new(0xab_cdef));
    assert_eq!(("17".parse::<Lid>()?, "1024".parse::<Mtu>()?), (Lid::new(17), Mtu::new(1024)?));
    for wrong in ["", "0x", "-1", "ab", "0x1000000"] {
        assert_eq!(wrong.parse::<Psn>().unwrap_err().kind(), ErrorKind::InvalidInput, "{wrong}");
    }
    assert!("1000".parse::<Mtu>().is_err());
    Ok(())
}

#[test]
fn buffers_are_keys_and_lists_iterate() -> Result<()> {
    let device = Device::open("shm")?;
    let buffer = |bytes| device.poller().block_on(device.pool().copy_from_slice(bytes));
    let list = BufferList::from(vec![buffer(b"one")?, buffer(b"two")?]);
    let keys: HashSet<_> = list.into_iter().map(Buffer::freeze).collect();
    assert!(keys.len() == 2 && keys.contains(&b"two"[..]) && !keys.contains(&b"six"[..]));
    Ok(())
}

#[test]
fn only_an_unknown_failure_is_an_unknown_io_error() {
    use ErrorKind::*;
    for kind in [RemoteOperation, ReceiverNotReady, DeviceFailed, PeerLost, Closed] {
        assert_ne!(io::ErrorKind::from(kind), io::ErrorKind::Other, "{kind:?}");
    }
    assert_eq!(io::ErrorKind::from(Other), io::ErrorKind::Other);
}
