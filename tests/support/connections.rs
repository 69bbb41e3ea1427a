//! Connections between a test's two ends, and traffic that checks itself.

use super::{Ends, Outcome, pattern, patterned};
use futures::try_join;
use verbline::{Connection, connection::ConnectionBuilder};

impl Ends {
    /// The near end's connection and the far end's.
    pub async fn connections(&self) -> Outcome<(Connection, Connection)> {
        self.connections_with(|settings| settings).await
    }

    pub async fn connections_with(
        &self,
        set: impl Fn(ConnectionBuilder) -> ConnectionBuilder,
    ) -> Outcome<(Connection, Connection)> {
        let address = self.listen_address();
        let listener = set(self.far.connection()).listen(address).await?;
        let dialler = set(self.near.connection());
        Ok(try_join!(dialler.connect(listener.local_addr()), listener.accept())?)
    }
}

/// Sends a [`pattern`] of each size, seeded with its place.
pub async fn send_patterns(connection: &Connection, sizes: &[usize]) -> Outcome {
    for (serial, &len) in sizes.iter().enumerate() {
        connection.send(patterned(connection.device().pool(), serial as u64, len).await?).await?;
    }
    Ok(())
}

/// Reads what [`send_patterns`] sent.
pub async fn expect_patterns(connection: &Connection, sizes: &[usize]) -> Outcome {
    for (serial, &len) in sizes.iter().enumerate() {
        let message = connection.recv().await?.ok_or("the stream ends early")?;
        assert_eq!(message.len(), len, "the length of message {serial}");
        assert!(message == pattern(serial as u64, len), "the {len} bytes of message {serial}");
    }
    Ok(())
}

pub async fn transfer(from: &Connection, to: &Connection, sizes: &[usize]) -> Outcome {
    try_join!(send_patterns(from, sizes), expect_patterns(to, sizes)).map(drop)
}

/// Mostly small sizes, with some of every way to travel up to `largest`.
pub fn mixed_sizes(seed: u64, count: usize, largest: usize) -> Vec<usize> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut size = || {
        let most = [0, 16, 64, 64, 300, 300, 3000, 9000, 40_000, largest][random.usize(..10)];
        random.usize(..=most.min(largest))
    };
    (0..count).map(|_| size()).collect()
}
