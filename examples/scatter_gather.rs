//! A header and a body leave as one message, and land in two buffers. The program copies neither.

use bytes::{Buf, BufMut};
use futures::executor::block_on;
use verbline::{Device, Result, queue::Rc};

mod support;

const HEADER_LEN: usize = 8;
const CHUNK_LEN: usize = 16 << 10;

fn main() -> std::process::ExitCode {
    support::exit_code(block_on(run()))
}

async fn run() -> Result<()> {
    let device = Device::open_default()?;
    let pool = device.pool();
    let (sender, receiver) =
        (device.queue_pair::<Rc>().build()?, device.queue_pair::<Rc>().build()?);
    sender.connect(&receiver.address()).await?;
    receiver.connect(&sender.address()).await?;

    // Both ends register memory that they own already. A mapped file works as well as a `Vec`.
    let original: Vec<u8> = (0..=250).cycle().take(4 * CHUNK_LEN).collect();
    let source = pool.register_read_only(original)?;
    let mut target = pool.register(vec![0; source.len()])?;

    for offset in (0..source.len()).step_by(CHUNK_LEN) {
        // The device fills the first buffer to its capacity, and puts the rest into the second.
        let receive =
            receiver.recv_into((pool.alloc(HEADER_LEN).await?, target.split_to(CHUNK_LEN)));

        let mut header = pool.alloc(HEADER_LEN).await?;
        header.put_u64(offset as u64);
        sender.send((header, source.slice(offset..offset + CHUNK_LEN))).await?;

        let (mut header, body) = receive.await?.into_buffers();
        println!("{} bytes landed at offset {}", body.len(), header.get_u64());
    }

    // With no other part alive, the whole `Vec` comes back.
    let copy: Vec<u8> = target.into_memory().expect("every chunk was dropped");
    assert!(source == copy);
    Ok(())
}
