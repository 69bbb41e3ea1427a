//! The pool and the poller, in time. `benches/null` counts their instructions.

use criterion::{BenchmarkId, Criterion, Throughput};
use std::hint::black_box;
use verbline::{
    Device, Result,
    queue::{QueuePair, Rc},
};

const BATCH: usize = 64;

fn open() -> Device {
    Device::builder().name("shm").hosted().open().unwrap()
}

fn pool(criterion: &mut Criterion) {
    let (device, mut group) = (open(), criterion.benchmark_group("pool"));
    let pool = device.pool();
    for size in [64, 4096, 1 << 20] {
        group.bench_function(BenchmarkId::new("buffer", size), |bencher| {
            bencher.iter(|| pool.try_alloc(black_box(size)).unwrap());
        });
        group.bench_function(BenchmarkId::new("vec", size), |bencher| {
            bencher.iter(|| Vec::<u8>::with_capacity(black_box(size)));
        });
    }
    let mut batch = Vec::new();
    group.throughput(Throughput::Elements(BATCH as u64)).bench_function("batch", |bencher| {
        bencher.iter(|| {
            pool.try_alloc_batch(64, BATCH, &mut batch).unwrap();
            pool.free_batch(black_box(&mut batch));
        });
    });
}

/// A queue pair that is its own peer, so that one core does both ends' work.
async fn looped(device: &Device) -> Result<QueuePair<Rc>> {
    let pair = device.queue_pair().receive_ring(64).build()?;
    pair.connect(&pair.address()).await?;
    pair.send(()).await?;
    pair.recv().await?;
    Ok(pair)
}

fn poller(criterion: &mut Criterion) {
    let (device, mut group) = (open(), criterion.benchmark_group("poller"));
    let poller = device.poller();
    let pair = poller.block_on(looped(&device)).unwrap();
    let payload = poller.block_on(device.pool().copy_from_slice(&[7; 64])).unwrap().freeze();
    group.bench_function("idle turn", |bencher| bencher.iter(|| poller.turn(1)));
    group.bench_function("send and receive one", |bencher| {
        bencher.iter(|| {
            futures::executor::block_on(async {
                pair.send(payload.clone()).await.unwrap();
                pair.recv().await.unwrap()
            })
        });
    });
    let (mut batch, mut messages) = (vec![payload.clone(); BATCH], Vec::new());
    group.throughput(Throughput::Elements(BATCH as u64));
    group.bench_function("send and receive a batch", |bencher| {
        bencher.iter(|| {
            futures::executor::block_on(async {
                batch = pair.post_batch(std::mem::take(&mut batch)).await.unwrap();
                while messages.len() < BATCH {
                    pair.recv_batch(&mut messages, BATCH).await.unwrap();
                }
                device.pool().free_batch(&mut messages);
            });
        });
    });
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    pool(&mut criterion);
    poller(&mut criterion);
    criterion.final_summary();
}
