//! A pinned thread for each core, each with a poller and a pool of its own, so that they share
//! nothing on the steady path. Each pings its right-hand neighbour and answers its left-hand one.

mod support;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::{error::Error, thread};
use verbline::{Device, queue::Rc};

/// Keeps the example quick on a large machine.
const MOST_CORES: usize = 4;

fn main() -> Result<(), Box<dyn Error>> {
    let allowed = sched_getaffinity(None)?;
    let cores: Vec<_> =
        (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).take(MOST_CORES).collect();

    // Siblings share the first device's registrations. Their pools share one locked-memory limit.
    let first = Device::builder().hosted().open()?;
    let mut shards = Vec::new();
    for _ in &cores {
        let device = Device::builder().hosted().pool_limit(1 << 20).open_sibling(&first)?;
        let builder = device.queue_pair::<Rc>().receive_ring(64);
        shards.push((builder.build()?, builder.build()?));
    }
    let addresses: Vec<_> =
        shards.iter().map(|(right, left)| (right.address(), left.address())).collect();
    for (index, (right, left)) in shards.iter().enumerate() {
        let poller = right.device().poller();
        poller.block_on(right.connect(&addresses[(index + 1) % cores.len()].1))?;
        poller.block_on(left.connect(&addresses[(index + cores.len() - 1) % cores.len()].0))?;
    }

    let threads = cores.iter().zip(shards).map(|(&core, (right, left))| {
        thread::spawn(move || {
            let mut only = CpuSet::new();
            only.set(core);
            sched_setaffinity(None, &only)?;
            let poller = right.device().poller().clone();
            let work = futures::future::try_join(support::ping(right), support::echo(left));
            std::io::Result::Ok(poller.block_on(work)?)
        })
    });
    let mut open_until_all_are_done = Vec::new();
    for thread in threads.collect::<Vec<_>>() {
        open_until_all_are_done.push(thread.join().expect("a shard panicked")?);
    }

    println!(
        "{} round trips on each of {} cores on {}",
        support::ROUNDS,
        cores.len(),
        first.name()
    );
    Ok(())
}
