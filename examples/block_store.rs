//! A block store. A request holds only the number of its first block, and lends the client's memory.
//! The server moves the bytes when it is ready, and a deadline ends both the handler and the lease.

use bytes::Buf;
use smol::Timer;
use std::{ops::Range, sync::Arc, time::Duration};
use verbline::{
    Device, ErrorKind, Result,
    call::{BoxError, Client, Request, Server},
    transfer::{Access, Pages, Region},
};

const BLOCK: usize = 4096;
const BLOCKS: usize = 256;
/// A block on a failing disk, which takes very long.
const SLOW_BLOCK: u32 = 200;

const READ: u32 = 0;
const WRITE: u32 = 1;

async fn serve(mut request: Request, disk: Arc<Region>) -> Result<(), BoxError> {
    let first = request.body_mut().try_get_u32()?;
    let (ticket, client) = (request.ticket().ok_or("no memory was lent")?, request.connection());
    if first == SLOW_BLOCK {
        Timer::after(Duration::from_secs(60)).await;
    }
    // The transfer checks these bytes against the disk's length and the lease's rights.
    let start = first as usize * BLOCK;
    let pages = Pages::contiguous(start..start.saturating_add(ticket.len().try_into()?), 0)?;
    match request.method() {
        READ => Ok(client.write(ticket, &disk, &pages).await?),
        WRITE => Ok(client.read(ticket, &disk, &pages).await?),
        _ => Err("there is no such method".into()),
    }
}

/// Reads or writes the blocks from `first` on. When it returns, nothing touches `memory` any more.
async fn access(
    store: &Client,
    method: u32,
    first: u32,
    (memory, range): (&Region, Range<usize>),
) -> Result<()> {
    let rights = if method == READ { Access::WRITE } else { Access::READ };
    let lease = store.connection().lend(memory, range, rights).await?;
    store.call_copy(method, &first.to_be_bytes()).lease(lease).await.map(drop)
}

fn main() -> Result<()> {
    smol::block_on(async {
        let device = Device::open_default()?;
        let listener = device.listen("127.0.0.1:0").await?;
        let connection = device.connect(listener.local_addr()).await?;
        let store = Client::new(connection).with_timeout(Duration::from_secs(30));
        let disk = Arc::new(device.alloc_region(BLOCKS * BLOCK)?);
        let server = Server::new(move |request| serve(request, disk.clone())).max_calls(16);
        let serving = smol::spawn(server.serve(listener));

        let data =
            device.register((0..64 * BLOCK).map(|at| (at / BLOCK) as u8).collect::<Vec<_>>());
        access(&store, WRITE, 10, (&data, 0..data.len())).await?;
        let page = device.register(vec![0; BLOCK]);
        access(&store, READ, 17, (&page, 0..BLOCK)).await?;
        assert_eq!(*page.bytes(..).await?, [7; BLOCK]);

        let beyond = access(&store, READ, BLOCKS as u32, (&page, 0..BLOCK)).await.unwrap_err();
        println!("beyond the disk: {beyond}");

        let hasty = store.clone().with_timeout(Duration::from_millis(20));
        let slow = access(&hasty, READ, SLOW_BLOCK, (&page, 0..BLOCK)).await.unwrap_err();
        assert_eq!(slow.kind(), ErrorKind::TimedOut);
        // The lease has ended with the call, so the page can be used for something else at once.
        page.bytes_mut(..).await?.fill(0);

        println!("served over {}", store.connection().path());
        server.drain();
        serving.await
    })
}
