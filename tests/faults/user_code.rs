//! The user's code panics at each point where the library runs it, one point after another.

use crate::{run_alone, support::*};
use futures::{FutureExt, try_join};
use std::{
    io,
    os::fd::OwnedFd,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
    time::Instant,
};
use tracing::{Event, Metadata, Subscriber, span};
use verbline::{
    Device, Wait,
    memory::{Access, Buffer},
    queue::Rc,
    reactor::{ProgressThread, Reactor},
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Owner,
    Subscriber,
    Waker,
    Reactor,
}

/// The kind of code that is to panic, and how many of its calls pass first.
static FUSE: Mutex<Option<(Kind, usize)>> = Mutex::new(None);
static DEVICES: Mutex<Vec<Device>> = Mutex::new(Vec::new());
static OWNERS: AtomicUsize = AtomicUsize::new(0);

fn user_code(kind: Kind) {
    // These take the library's locks, and so would hang under one.
    let devices = DEVICES.lock().unwrap().clone();
    for device in devices {
        _ = (device.poller().counters(), device.pool().usage());
    }
    let mut fuse = FUSE.lock().unwrap();
    match &mut *fuse {
        Some((armed, 0)) if *armed == kind && !std::thread::panicking() => {
            *fuse = None;
            drop(fuse);
            resume_unwind(Box::new("on purpose"))
        }
        Some((armed, left)) if *armed == kind => *left = left.saturating_sub(1),
        _ => {}
    }
}

struct Owner(Vec<u8>);

impl AsMut<[u8]> for Owner {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        OWNERS.fetch_sub(1, SeqCst);
        user_code(Kind::Owner);
    }
}

fn owned(device: &Device, seed: u64, len: usize) -> Outcome<Buffer> {
    OWNERS.fetch_add(1, SeqCst);
    Ok(device.pool().register(Owner(pattern(seed, len))).map_err(verbline::Error::from)?)
}

struct Log;

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("verbline")
    }
    fn event(&self, _: &Event<'_>) {
        user_code(Kind::Subscriber);
    }
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// Passes a wake-up on first, since one that it loses itself is no fault of the library's.
struct Relay(Waker);

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
        user_code(Kind::Waker);
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.wake_by_ref();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        user_code(Kind::Waker);
    }
}

struct Runtime(ProgressThread);

impl Reactor for Runtime {
    fn attach(&mut self, descriptor: OwnedFd) -> io::Result<()> {
        self.0.attach(descriptor)
    }

    fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        readable: bool,
        deadline: Option<Instant>,
    ) -> Poll<io::Result<()>> {
        user_code(Kind::Reactor);
        self.0.poll_wait(cx, readable, deadline)
    }

    fn offload(&mut self, job: Box<dyn FnOnce() + Send>) {
        user_code(Kind::Reactor);
        self.0.offload(job);
    }
}

/// Drops a value whose last owner may be the caller, which then gets the panic, as it should.
fn discard<T>(value: T) {
    _ = catch_unwind(AssertUnwindSafe(|| drop(value)));
}

/// Has owners dropped and events logged on every layer, with checked messages all around.
async fn workload(ends: &Ends, seed: u64) -> Outcome {
    let mut random = fastrand::Rng::with_seed(seed);
    let (near, far) = ends.rings::<Rc>().await?;
    let (doomed, _peer) = ends.rings::<Rc>().await?;
    let (client, server) = ends.connections().await?;
    let (sender, receiver) = (ends.near.endpoint().build()?, ends.far.endpoint().build()?);
    let peer = sender.peer(receiver.address())?;
    let window = ends.far.pool().copy_from_slice(&[0xee; 512]).await?;
    let window = ends.far.pool().open_window(window, Access::READ)?;

    // It is too long for the peer's ring, so the pair fails, and that is logged.
    discard(doomed.send(owned(&ends.near, 0, 2000)?));
    for serial in 0..2 {
        let len = random.usize(1..=1000);
        discard(near.read(owned(&ends.near, 0, 512)?, window.remote()));
        discard(near.send(owned(&ends.near, serial, len)?));
        let after = near.send(patterned(near.pool(), !serial, len).await?);
        assert!(far.recv().await?[..] == pattern(serial, len));
        assert!(far.recv().await?[..] == pattern(!serial, len));
        after.await?;

        for len in [random.usize(1..=2000), random.usize(40_000..50_000)] {
            let buffer = owned(&ends.near, serial, len)?.freeze();
            client.send(buffer.clone()).await?;
            sender.send(peer, 1, buffer.clone()).await?;
            discard(buffer);
            let (one, other) = try_join!(server.recv(), receiver.recv(1))?;
            assert!(one.ok_or("an early end")? == pattern(serial, len));
            assert!(other[..] == pattern(serial, len));
        }
    }
    try_join!(client.close(), sender.close())?;
    assert!(server.recv().await?.is_none());
    doomed.closed().await;
    Ok(())
}

/// Says whether the workload got as far as the panic.
async fn survives(kind: Kind, place: usize) -> Outcome<bool> {
    let ends =
        Ends::with(|builder| builder.wait(Wait::Sleep).reactor(Runtime(ProgressThread::new())));
    *DEVICES.lock().unwrap() = vec![ends.near.clone(), ends.far.clone()];
    *FUSE.lock().unwrap() = Some((kind, place));
    let mut work = pin!(workload(&ends, place as u64));
    let outcome = std::future::poll_fn(|cx| {
        let waker = Waker::from(Arc::new(Relay(cx.waker().clone())));
        let outcome = work.poll_unpin(&mut Context::from_waker(&waker));
        discard(waker);
        outcome
    });
    outcome.await.map_err(|error| format!("after panic {place} of {kind:?}: {error}"))?;
    ends.all_buffers_return().await;
    eventually("every owner is dropped", || OWNERS.load(SeqCst) == 0).await;
    let reached = FUSE.lock().unwrap().take().is_none();
    drop(std::mem::take(&mut *DEVICES.lock().unwrap()));
    Ok(reached)
}

#[test]
fn a_panic_wherever_the_users_code_runs_harms_no_other_operation() {
    run_alone(async |_| {
        needs(Feature::Datagrams);
        tracing::subscriber::set_global_default(Log)?;
        for kind in [Kind::Owner, Kind::Subscriber, Kind::Waker, Kind::Reactor] {
            let mut place = 0;
            while survives(kind, place).await? {
                place += if is_emulated() { 1 + 3 * place } else { 1 };
            }
            assert!(place >= 5, "{kind:?} ran only {place} times");
        }
        Ok(())
    });
}
