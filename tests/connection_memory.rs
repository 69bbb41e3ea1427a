//! What connections take from the pool and the heap. The heap is counted for the whole process, so
//! this has a program of its own.

mod support;

use futures::try_join;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};
use support::{Ends, Outcome, run, transfer};
use verbline::{Device, info::FabricKind};

struct Counting;

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's terms.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's terms.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

async fn hold_a_thousand() -> Outcome {
    const COUNT: usize = 1000;
    let descriptors = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: descriptors, maximum: descriptors })?;
    let ends = Ends::open();
    ends.require("shared receive queues", |has| has.shared_receive_queues);
    // Two thousand heartbeats a second would keep an emulated machine busy.
    let settings = |device: &Device| device.connection().peer_timeout(Duration::from_secs(3600));
    let (dialler, address) = (settings(&ends.near), ends.listen_address());
    let listener = settings(&ends.far).listen(address).await?;
    let (heap_before, mut pairs) = (HEAP_BYTES.load(Relaxed), Vec::new());
    for _ in 0..COUNT {
        let (near, far) = try_join!(dialler.connect(listener.local_addr()), listener.accept())?;
        transfer(&near, &far, &[100]).await?;
        pairs.push((near, far));
    }
    // Both ends of each connection are on this heap.
    let heap = (HEAP_BYTES.load(Relaxed) - heap_before) / (2 * COUNT);
    let pool = ends.far.pool().usage().in_use / COUNT;
    println!("each connection has {pool} bytes of the pool and {heap} of the heap");
    // A software fabric's heap also holds what would be the card's queues.
    let counted = if ends.far.fabric() == FabricKind::Verbs { pool + heap } else { pool };
    assert!(counted <= 16 << 10);
    for (near, far) in &pairs {
        transfer(far, near, &[8]).await?;
    }
    Ok(())
}

#[test]
fn a_thousand_idle_connections_take_at_most_16_kib_each() {
    run(hold_a_thousand());
}
