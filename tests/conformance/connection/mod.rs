//! `Listener` and `Connection`.

mod by_hand;
mod ending;
mod flow;
mod handshake;
mod messages;
mod pressure;
pub mod processes;
mod violations;

use crate::support::*;
use std::pin::pin;
use verbline::Connection;

/// The pool of an unprivileged user of a card.
fn with_small_pools() -> Ends {
    Ends::with(|builder| builder.pool_limit(6 << 20))
}

/// Sends numbered messages of `len` bytes until a send has to wait, and says how many went.
async fn fill(connection: &Connection, len: usize) -> Outcome<usize> {
    for serial in 0..1_000_000usize {
        let mut message = serial.to_le_bytes().to_vec();
        message.resize(len, 0);
        let sent = async { Some(connection.send_copy(&message).await) };
        let waited = async {
            pause(100).await;
            None
        };
        match smol::future::or(pin!(sent), waited).await {
            Some(outcome) => outcome?,
            None => return Ok(serial),
        }
    }
    Err("the sender never waits".into())
}
