//! The scenarios through the safe public API, with default settings.

use crate::{BATCH, PAYLOAD};
use futures::{
    SinkExt, StreamExt,
    executor::{LocalPool, block_on},
    future::try_join_all,
    task::LocalSpawnExt,
};
use std::hint::black_box;
use verbline::{
    Device, Result,
    queue::{QueuePair, QueuePairBuilder, Rc},
};

const TASKS: usize = 64;

pub fn open() -> Result<Device> {
    Device::open("standin0")
}

/// The null device has no far end, so a queue pair is its own peer.
pub fn connected(builder: QueuePairBuilder<Rc>) -> Result<QueuePair<Rc>> {
    let pair = builder.build()?;
    block_on(pair.connect(&pair.address()))?;
    Ok(pair)
}

fn sender() -> Result<QueuePair<Rc>> {
    connected(open()?.queue_pair())
}

fn receiver() -> Result<QueuePair<Rc>> {
    connected(open()?.queue_pair().receive_ring(PAYLOAD.len()))
}

async fn in_batches(pair: &QueuePair<Rc>, count: usize) -> Result<()> {
    let (pool, mut batch) = (pair.device().pool(), Vec::new());
    for _ in 0..count / BATCH {
        pool.alloc_batch(PAYLOAD.len(), BATCH, &mut batch).await?;
        batch.iter_mut().for_each(|buffer| buffer.extend_from_slice(&PAYLOAD));
        batch = pair.post_batch(batch).await?;
        pool.free_batch(&mut batch);
    }
    Ok(())
}

async fn singly(pair: QueuePair<Rc>, count: usize) -> Result<()> {
    let pool = pair.device().pool();
    for _ in 0..count {
        let mut buffer = pool.alloc(PAYLOAD.len()).await?;
        buffer.extend_from_slice(&PAYLOAD);
        pair.send(buffer).await?;
    }
    Ok(())
}

pub fn send_batches(count: usize) -> Result<()> {
    block_on(in_batches(&sender()?, count))
}

pub fn send_singly(count: usize) -> Result<()> {
    block_on(singly(sender()?, count))
}

pub fn send_through_sink(count: usize) -> Result<()> {
    let pair = sender()?;
    let (pool, mut sink) = (pair.device().pool(), pair.sink());
    block_on(async {
        for _ in 0..count {
            let mut buffer = pool.alloc(PAYLOAD.len()).await?;
            buffer.extend_from_slice(&PAYLOAD);
            sink.feed(buffer).await?;
        }
        sink.flush().await
    })
}

pub fn receive_batches(count: usize) -> Result<()> {
    let (pair, mut messages, mut received) = (receiver()?, Vec::new(), 0);
    block_on(async {
        while received < count {
            received += pair.recv_batch(&mut messages, BATCH).await?;
            messages.iter().for_each(|message| _ = black_box(&message[..]));
            pair.device().pool().free_batch(&mut messages);
        }
        Ok(())
    })
}

pub fn receive_from_stream(count: usize) -> Result<()> {
    let mut messages = receiver()?.messages().take(count);
    block_on(async {
        while let Some(message) = messages.next().await {
            black_box(&message?[..]);
        }
        Ok(())
    })
}

pub fn send_from_tasks(count: usize) -> Result<()> {
    let (pair, mut executor) = (sender()?, LocalPool::new());
    let spawner = executor.spawner();
    let spawn = |_| spawner.spawn_local_with_handle(singly(pair.clone(), count / TASKS)).unwrap();
    executor.run_until(try_join_all((0..TASKS).map(spawn))).map(drop)
}

pub fn send_from_tokio_tasks(count: usize) -> Result<()> {
    let (pair, runtime) =
        (sender()?, tokio::runtime::Builder::new_current_thread().build().unwrap());
    // Tasks spawned from outside would be let in one by one, and so not run side by side.
    let tasks = (0..TASKS).map(|_| tokio::spawn(singly(pair.clone(), count / TASKS)));
    runtime.block_on(async { try_join_all(tasks).await }).unwrap().into_iter().collect()
}

/// Each thread sends through a poller of its own on one device.
pub fn send_on_two_threads(count: usize) -> Result<()> {
    let device = open()?;
    crate::on_two_threads(count, |mut shares| {
        let pair = connected(Device::builder().open_sibling(&device)?.queue_pair())?;
        (&mut shares).try_for_each(|share| block_on(in_batches(&pair, share)))
    })
}

/// Single sends, since they turn the poller most often.
pub fn send_beside_idle_queue_pairs(count: usize) -> Result<()> {
    let device = open()?;
    let _idle = (0..1000).map(|_| connected(device.queue_pair())).collect::<Result<Vec<_>>>()?;
    block_on(singly(connected(device.queue_pair())?, count))
}

pub fn allocate(count: usize) -> Result<()> {
    let device = open()?;
    (0..count).try_for_each(|_| {
        device.pool().try_alloc(black_box(PAYLOAD.len())).map(|buffer| drop(black_box(buffer)))
    })
}
