//! A key-value store that clients read with one-sided READs, at no cost to the server's CPU.
//!
//! A READ that meets an update can bring some old bytes and some new, in any mix: a card promises no
//! order within one READ. So each slot has a version, which is odd while the server writes, and the
//! client READs the version, the entry and the version again. Each is fenced behind the one before,
//! yet all three share a doorbell. The entry is whole if both versions are the same even number.

use bytes::Buf;
use futures::executor::block_on;
use std::{sync::atomic::Ordering, thread, time::Duration};
use verbline::{
    Device, Result,
    memory::{Access, RemoteWindow, Window},
    queue::{QueuePair, Rc, Read, Request},
};

mod support;

const VALUE_LEN: usize = 112;
type Value = [u8; VALUE_LEN];

/// A slot is a version, a key and a value. A key has one slot, which it takes from any other key.
const SLOT_LEN: usize = 8 + 8 + VALUE_LEN;
const SLOTS: usize = 64;

fn slot_of(key: u64) -> usize {
    (key % SLOTS as u64) as usize * SLOT_LEN
}

/// The server's side. One thread writes.
fn put(table: &Window, key: u64, value: &Value) -> Result<()> {
    let slot = slot_of(key);
    let version = table.atomic_u64(slot)?;
    let before = version.load(Ordering::Relaxed);
    version.store(before + 1, Ordering::Relaxed);
    // `write` keeps its bytes behind the store above.
    table.write(slot + 8, &key.to_le_bytes())?;
    table.write(slot + 16, value)?;
    version.store(before + 2, Ordering::Release);
    Ok(())
}

/// The client's side.
async fn get(pair: &QueuePair<Rc>, table: RemoteWindow, key: u64) -> Result<Option<Value>> {
    let slot = table.slice(slot_of(key) as u64, SLOT_LEN as u64)?;
    let (version, entry) = (slot.slice(0, 8)?, slot.slice(8, slot.len() - 8)?);
    loop {
        let mut reads = Vec::new();
        for part in [version, entry, version] {
            let buffer = pair.device().pool().alloc(part.len() as usize).await?;
            reads.push(Read::new(buffer, part).fenced());
        }
        let done: [_; 3] = pair.post_batch(reads).await?.try_into().expect("three were posted");
        let [mut before, mut found, mut after] = done.map(Request::into_buffers);
        let seen = before.get_u64_ne();
        if seen % 2 == 0 && seen == after.get_u64_ne() {
            let present = seen > 0 && found.get_u64_le() == key;
            return Ok(present.then(|| found[..].try_into().expect("the rest is the value")));
        }
    }
}

fn main() -> std::process::ExitCode {
    support::exit_code(block_on(run()))
}

async fn run() -> Result<()> {
    let device = Device::open_default()?;
    let (client, _server) = support::connected_pair(&device).await?;
    let zeros = device.pool().copy_from_slice(&[0; SLOTS * SLOT_LEN]).await?;
    let table = device.pool().open_window(zeros, Access::READ)?;
    // This is all that a client needs to be told, as text or bytes.
    let remote = table.remote();

    put(&table, 7, &[0; VALUE_LEN])?;
    assert_eq!(get(&client, remote, 8).await?, None);

    // Each value is one byte repeated, so a torn one would show.
    let server = thread::spawn(move || -> Result<Window> {
        for fill in 1..=u8::MAX {
            thread::sleep(Duration::from_micros(200));
            put(&table, 7, &[fill; VALUE_LEN])?;
        }
        Ok(table)
    });
    let mut look_ups = 1;
    while !server.is_finished() {
        let value = get(&client, remote, 7).await?.expect("it was put");
        assert_eq!(value, [value[0]; VALUE_LEN]);
        look_ups += 1;
    }
    let tries = device.poller().counters().requests / 3;
    println!("{look_ups} look-ups took {tries} tries on {}", device.name());
    server.join().expect("the server does not panic")?.revoke().await.map(drop)
}
