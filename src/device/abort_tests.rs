//! What a panic of verbline's own, under the poller's lock, does to a whole device.

use crate::{Device, ErrorKind, Wait, queue::Rc};
use futures::{FutureExt, StreamExt, executor::block_on, future::LocalBoxFuture};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

#[test]
fn a_panic_under_the_lock_ends_every_operation_with_an_error_and_tells_the_peers() {
    for name in ["shm", "net"] {
        block_on(panic_with_work_in_flight(name)).unwrap();
    }
}

async fn panic_with_work_in_flight(name: &str) -> crate::Result<()> {
    let open = || Device::builder().name(name).wait(Wait::Sleep).pool_limit(8 << 20).open();
    let (device, other) = (open()?, open()?);
    let (pair, far) = (device.queue_pair::<Rc>().build()?, other.queue_pair::<Rc>().build()?);
    futures::try_join!(async { pair.connect(&far.address()).await }, async {
        far.connect(&pair.address()).await
    })?;
    let listener = device.listen("127.0.0.1:0").await?;
    let (client, server) =
        futures::try_join!(other.connect(listener.local_addr()), listener.accept())?;
    let (endpoint, absent) = (device.endpoint().build()?, other.endpoint().build()?);
    let peer = endpoint.peer(absent.address())?;
    endpoint.send_copy(peer, 1, &[1; 64 << 10]).await?;
    let mut events = device.events();

    let buffer = || device.pool().try_alloc(64);
    let (first, second, third) = (buffer()?, buffer()?, buffer()?);
    fn kind<'a, T, E: Into<crate::Error>>(
        call: impl Future<Output = Result<T, E>> + 'a,
    ) -> LocalBoxFuture<'a, Option<ErrorKind>> {
        call.map(|outcome| outcome.err().map(|error| error.into().kind())).boxed_local()
    }
    let mut calls = futures::future::join_all([
        kind(pair.send(first)),
        kind(pair.send(second)),
        kind(pair.recv_into(third)),
        kind(pair.flush()),
        kind(listener.accept()),
        kind(server.recv()),
        kind(endpoint.recv(1)),
        kind(endpoint.flush(peer)),
    ]);
    assert!(futures::poll!(&mut calls).is_pending());

    let unwound =
        catch_unwind(AssertUnwindSafe(|| device.poller().0.with(|_| resume_unwind(Box::new(())))));
    assert!(unwound.is_err());

    let later = [
        kind(server.send_copy(b"late")),
        kind(server.shutdown()),
        kind(endpoint.send_copy(peer, 1, b"late")),
        kind(endpoint.close()),
        kind(pair.send(())),
        kind(pair.reset()),
        kind(device.connect("127.0.0.1:1")),
    ];
    let outcomes = [calls.await, futures::future::join_all(later).await].concat();
    assert_eq!(outcomes, [Some(ErrorKind::DeviceFailed); 15]);
    assert!(matches!(events.next().await, Some(crate::info::DeviceEvent::DeviceFailed(_))));
    assert_eq!(client.recv().await.unwrap_err().kind(), ErrorKind::PeerLost);
    Ok(())
}
