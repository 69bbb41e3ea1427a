//! Reliable tagged messages.

mod crowds;
mod large;
mod matching;
mod messages;
mod peers;
mod pressure;
mod steady;

use crate::support::*;
use futures::future::try_join;
use std::time::Duration;
use verbline::{
    Device, Endpoint,
    endpoint::{EndpointBuilder, Peer},
};

/// Above the default eager limit.
const LARGE: usize = 100_000;
/// For a peer that is known to be silent. No live peer is held to it.
const SHORT_TIMEOUT: Duration = Duration::from_millis(200);

/// Runs a test's body on a device that has datagrams.
#[track_caller]
fn run(body: impl Future<Output = Outcome>) {
    crate::support::run(async {
        needs(Feature::Datagrams);
        body.await
    });
}

/// An endpoint on each of two devices.
struct Pair {
    ends: Ends,
    near: Endpoint,
    far: Endpoint,
    to_far: Peer,
    to_near: Peer,
}

impl Pair {
    fn open() -> Outcome<Self> {
        Self::with(|builder| builder)
    }

    fn with(set: impl Fn(EndpointBuilder) -> EndpointBuilder) -> Outcome<Self> {
        Self::on(Ends::open(), set)
    }

    fn on(ends: Ends, set: impl Fn(EndpointBuilder) -> EndpointBuilder) -> Outcome<Self> {
        let (near, far) = (set(ends.near.endpoint()).build()?, set(ends.far.endpoint()).build()?);
        let (to_far, to_near) = (near.peer(far.address())?, far.peer(near.address())?);
        Ok(Self { ends, near, far, to_far, to_near })
    }

    /// Sends a [`pattern`] whose seed is the tag.
    async fn send(&self, tag: u64, len: usize) -> Outcome {
        Ok(self.near.send_copy(self.to_far, tag, &pattern(tag, len)).await?)
    }

    async fn expect(&self, tag: u64, len: usize) -> Outcome {
        let message = self.far.recv(tag).await?;
        assert_eq!((message.source(), message.sent_len()), (self.to_near, len));
        assert!(*message == pattern(tag, len), "the message of {len} bytes differs");
        Ok(())
    }

    /// Sends a message of each length under one tag, and checks that they arrive in order.
    async fn stream(&self, lengths: &[usize]) -> Outcome {
        let sending = async {
            for (serial, &len) in lengths.iter().enumerate() {
                self.near.send_copy(self.to_far, 0, &pattern(serial as u64, len)).await?;
            }
            self.near.flush(self.to_far).await
        };
        let receiving = async {
            for (serial, &len) in lengths.iter().enumerate() {
                let message = self.far.recv(0).await?;
                assert!(*message == pattern(serial as u64, len), "message {serial} of {len} bytes");
            }
            Ok(())
        };
        Ok(try_join(sending, receiving).await.map(drop)?)
    }

    async fn flush(&self) -> Outcome {
        Ok(self.near.flush(self.to_far).await?)
    }

    /// Drops both endpoints, and checks that nothing of theirs is left in the pools.
    async fn finish(self) -> Outcome {
        drop((self.near, self.far));
        self.ends.all_buffers_return().await;
        Ok(())
    }
}

/// Lengths of every kind: packed, whole, in fragments and large.
fn mixed_lengths(count: usize) -> Vec<usize> {
    let mut random = fastrand::Rng::with_seed(6);
    let mut length = || match random.u8(..20) {
        0 => random.usize(33_000..60_000),
        1..=3 => random.usize(..12_000),
        4..=11 => 64,
        _ => random.usize(..600),
    };
    (0..count).map(|_| length()).collect()
}

/// A device that does nothing unless the test turns it, as if its process were stopped.
fn stoppable_device() -> Outcome<Device> {
    Ok(far_builder().hosted().open()?)
}

/// Awaits `future` while turning a [`stoppable_device`].
async fn turning<T>(device: &Device, future: impl Future<Output = T>) -> T {
    let mut future = std::pin::pin!(future);
    std::future::poll_fn(|cx| {
        device.poller().turn(64);
        cx.waker().wake_by_ref();
        future.as_mut().poll(cx)
    })
    .await
}
