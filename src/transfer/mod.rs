//! Reading and writing a peer's memory in place: thousands of pages in one call, over every card.
//!
//! One end [lends](crate::Connection::lend) a range of a [`Region`] and sends the [`Ticket`]. The other
//! [writes](crate::Connection::write) or [reads](crate::Connection::read) any [`Pages`] of it.
//!
//! ```
//! # futures::executor::block_on(async {
//! # let device = verbline::Device::open_default()?;
//! # let listener = device.listen("127.0.0.1:0").await?;
//! # let client = device.connect(listener.local_addr()).await?;
//! # let server = listener.accept().await?;
//! use verbline::transfer::{Access, Pages, Ticket};
//!
//! let cache = device.register(vec![0u8; 1 << 20]);
//! let lease = server.lend(&cache, .., Access::WRITE).await?;
//! server.send_copy(&lease.ticket().to_bytes()).await?;
//!
//! let ticket = Ticket::from_bytes(&client.recv().await?.unwrap())?;
//! let blocks = device.register(vec![7u8; 1 << 20]);
//! let pages = Pages::numbered(4096, [0, 1, 2], [9, 4, 200])?;
//! client.write(&ticket, &blocks, &pages).notify(1).await?;
//!
//! assert_eq!(server.notification().await?, Some(1));
//! lease.reclaim().await;
//! assert_eq!(cache.bytes(4 * 4096..).await?[0], 7);
//! # Ok::<(), verbline::Error>(()) }).unwrap();
//! ```

pub use crate::{
    connection::{
        lease::Lease,
        transferring::{Ended, Transfer},
    },
    memory::{Access, Region},
    proto::transfer::{Pages, Ticket},
};
