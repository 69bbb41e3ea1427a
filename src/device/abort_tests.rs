//! What a panic of verbline's own, under the poller's lock, does to a whole device.

use super::fuzz::{finish, open, turn, turn_until};
use crate::{
    Device, ErrorKind, Wait,
    fuzz_input::poll_once,
    queue::Rc,
    transfer::{Access, Pages},
};
use futures::{FutureExt, StreamExt, executor::block_on, future::LocalBoxFuture};
use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    pin::{Pin, pin},
};

fn panic_under_the_lock_of(device: &Device) {
    let unwind = || device.poller().0.with(|_| resume_unwind(Box::new(())));
    assert!(catch_unwind(AssertUnwindSafe(unwind)).is_err());
}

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

    panic_under_the_lock_of(&device);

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

#[test]
fn a_transfer_whose_notification_is_unanswered_fails_with_either_end() -> crate::Result<()> {
    for (victim, expected) in [(0, ErrorKind::DeviceFailed), (1, ErrorKind::PeerLost)] {
        let devices = [open(), open()];
        let listener = finish(&devices[1], devices[1].listen("127.0.0.1:0"))?;
        let connecting = devices[0].connect(listener.local_addr());
        let mut meeting = pin!(futures::future::try_join(connecting, listener.accept()));
        let (near, far) = turn_until(&devices[0], "they met", || {
            turn(&devices[1]);
            poll_once(meeting.as_mut())
        })?;
        let (ours, theirs) = (devices[0].register(vec![7; 8]), devices[1].register(vec![0; 8]));
        let lease = finish(&devices[1], far.lend(&theirs, .., Access::WRITE))?;
        let mut transfer =
            near.write(&lease.ticket(), &ours, &Pages::contiguous(0..8, 0)?).notify(1);
        // The bytes land and are confirmed. The notification then leaves, and the lender never reads it.
        for device in [&devices[1], &devices[0]] {
            assert!(poll_once(Pin::new(&mut transfer)).is_none());
            turn(device);
        }
        let mut landed = [0; 8];
        finish(&devices[1], theirs.read(0, &mut landed))?;
        assert_eq!(landed, [7; 8]);

        panic_under_the_lock_of(&devices[victim]);
        // That makes the state of transfers anew.
        assert!(finish(&devices[0], near.notification()).is_err());
        assert_eq!(finish(&devices[0], transfer).unwrap_err().kind(), expected);
    }
    Ok(())
}
