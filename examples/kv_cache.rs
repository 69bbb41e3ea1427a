//! Hands a request's KV cache from a prefill worker to a decode worker, within a deadline.
//!
//! The decode worker picks free pages of its cache and lends it. The prefill worker writes all the
//! pages in one call. If that takes too long, the pages are reclaimed, and no late byte can land.

use bytes::{Buf, BufMut};
use std::{error::Error, time::Duration};
use verbline::{
    Connection, Device,
    transfer::{Access, Pages, Region, Ticket},
};

const PAGE: usize = 4096;
const PAGES: usize = 512;
const REQUEST: u64 = 42;
const DEADLINE: Duration = Duration::from_secs(30);

type Outcome = Result<(), Box<dyn Error>>;

#[tokio::main]
async fn main() -> Outcome {
    let device = Device::open_default()?;
    let listener = device.listen("127.0.0.1:0").await?;
    let (to_decode, to_prefill) =
        tokio::try_join!(device.connect(listener.local_addr()), listener.accept())?;
    let computed =
        device.register((0..PAGES * PAGE).map(|at| (at / PAGE) as u8).collect::<Vec<_>>());
    let cache = device.alloc_region(PAGES * PAGE)?;
    tokio::try_join!(prefill(&to_decode, &computed), decode(&to_prefill, &cache))?;
    Ok(())
}

async fn decode(prefill: &Connection, cache: &Region) -> Outcome {
    let free_pages: Vec<usize> = (0..200).map(|token| token * 37 % PAGES).collect();
    let lease = prefill.lend(cache, .., Access::WRITE).await?;
    let mut request = lease.ticket().to_bytes().to_vec();
    request.put_u64(REQUEST);
    free_pages.iter().for_each(|&page| request.put_u32(page as u32));
    prefill.send_copy(&request).await?;

    let notified = tokio::time::timeout(DEADLINE, prefill.notification()).await;
    // Whatever has happened, the pages are this worker's again after this.
    lease.reclaim().await;
    let request = notified??.ok_or("the prefill worker has left")?;
    for (block, page) in free_pages.iter().enumerate() {
        let bytes = cache.bytes(page * PAGE..(page + 1) * PAGE).await?;
        assert!(bytes.iter().all(|&byte| byte == block as u8));
    }
    println!("request {request}: {} pages are in place", free_pages.len());
    Ok(())
}

async fn prefill(decode: &Connection, computed: &Region) -> Outcome {
    let message = decode.recv().await?.ok_or("the decode worker has left")?;
    let (ticket, mut rest) = message.split_at_checked(Ticket::ENCODED_LEN).ok_or("no ticket")?;
    let (ticket, request) = (Ticket::from_bytes(ticket)?, rest.try_get_u64()?);
    let places = rest.chunks_exact(4).map(|mut page| page.get_u32() as usize);
    let pages = Pages::numbered(PAGE, 0..places.len(), places)?;
    decode.write(&ticket, computed, &pages).notify(request).timeout(DEADLINE).await?;
    Ok(())
}
