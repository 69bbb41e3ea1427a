//! `send-lat` and `send-bw`.

use super::{
    lanes::largest,
    memory::Use,
    messages::{Link, Messages},
    pipeline::{Pipeline, Requests},
    queue_pairs::Lane,
    wiring::Wiring,
};
use crate::{
    cli::TransportName,
    measure::Leg,
    payload::{Pattern, Payloads},
    session::Session,
};
use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use std::{
    cell::RefCell,
    collections::VecDeque,
    future::poll_fn,
    task::{Poll, ready},
};
use verbline::{
    Error,
    memory::{Buffer, Pool, SharedBuffer},
    queue::{QueuePairBuilder, Received, RecvInto},
};

const RECEIVE_DEPTH: usize = 512;
/// As much as the library gives a ring by default: more only pushes it out of the caches.
const RING_BYTES: usize = 16 << 20;
/// For a ring that serves several sizes, or that loses messages when it runs dry.
const ROOMY_RING_BYTES: usize = 256 << 20;
/// With `--verify` on UC and UD, as much as a software fabric holds while its receiver is not polled.
const CREDITS: usize = 32;
const CREDITED_BYTES: usize = 64 << 10;

pub async fn run<T: Wiring>(session: &mut Session<'_>, sizes: &[usize]) -> Result<()> {
    let (settings, flags) = (session.settings, &session.settings.flags);
    let (size, mtu) = (largest(sizes), session.control.mtu.bytes());
    let fits = flags.connection != TransportName::Ud || size <= mtu;
    ensure!(fits, "a datagram of {size} bytes is above the MTU of {mtu}: lower -s");

    let roomy = settings.is_lossy() || sizes.len() > 1;
    let bytes = if roomy { ROOMY_RING_BYTES } else { RING_BYTES };
    let depth = flags.rx_depth.unwrap_or(session.affordable(RECEIVE_DEPTH, size, bytes));
    let builder = session.queue_pair::<T>();
    let posts_own = settings.has_own_memory() && settings.peer_sends() && !flags.use_srq;
    let (builder, depth_of_lane) = if !settings.peer_sends() {
        // Only receipts come this way.
        (builder.receive_ring(0).receive_depth(2), usize::MAX)
    } else if flags.use_srq {
        let shared = session.device.shared_receive_queue(size, depth)?;
        (builder.shared_receives(&shared), depth / settings.lanes())
    } else if posts_own {
        (builder.receive_segments(1).receive_depth(depth), depth)
    } else {
        let builder = builder.receive_ring(size).receive_depth(depth);
        (flags.recv_post_list.into_iter().fold(builder, QueuePairBuilder::refill_batch), depth)
    };
    let lanes = session.lanes(&builder).await?;
    if settings.peer_sends() {
        session.report.note("RX depth", depth);
    }

    let pipeline = Pipeline::new(session, if flags.verify { size } else { 0 });
    let mut links = Vec::new();
    for lane in &lanes {
        let buffers = if posts_own { session.own_buffers(Use::Target, size, depth)? } else { None };
        let post = |buffer| lane.pair.recv_into(buffer);
        let posted = buffers.map(|buffers| RefCell::new(buffers.into_iter().map(post).collect()));
        links.push(QueueLink { lane, pipeline, posted });
    }
    // Up to a quarter of a ring waits to be posted again.
    let longest_leg = match flags.verify && settings.is_lossy() && !settings.is_latency() {
        true => (depth_of_lane / 2).min(CREDITED_BYTES / size.max(1)).clamp(1, CREDITS) as u64,
        false => u64::MAX,
    };
    for &size in sizes {
        let payloads = session.payloads(size).await?;
        session.measure(size, &Messages { settings, links: &links, payloads, longest_leg }).await?;
    }
    session.conclude().await
}

type Receives<'a, T> = RefCell<VecDeque<RecvInto<'a, T, Buffer>>>;

struct QueueLink<'a, T: Wiring> {
    lane: &'a Lane<T>,
    pipeline: Pipeline,
    /// The receives into the lane's own buffers, oldest first, if it has no ring.
    posted: Option<Receives<'a, T>>,
}

/// Awaits the oldest receive, which stays posted if this is cancelled.
async fn oldest<T: Wiring>(posted: &Receives<'_, T>) -> Result<Received<Buffer, T::Source>> {
    poll_fn(|cx| {
        let mut posted = posted.borrow_mut();
        let receive = posted.front_mut().context("no receive is posted: raise -r")?;
        let outcome = ready!(receive.poll_unpin(cx));
        posted.pop_front();
        Poll::Ready(Ok(outcome.map_err(Error::from)?))
    })
    .await
}

impl<T: Wiring> Link for QueueLink<'_, T> {
    type Message = Received<Buffer, T::Source>;

    #[inline]
    fn bytes(message: &Self::Message) -> &[u8] {
        message
    }

    #[inline]
    async fn send(
        &self,
        message: SharedBuffer,
    ) -> Result<impl Future<Output = Result<()>> + Unpin> {
        let sending = self.lane.pair.post(T::send(&self.lane.route, message));
        Ok(sending.map(|outcome| outcome.map(drop).map_err(|failed| Error::from(failed).into())))
    }

    async fn send_all(&self, payloads: &Payloads, lane: usize, leg: &Leg<'_>) -> Result<()> {
        let sends = Sends { route: &self.lane.route, payloads };
        self.pipeline.stream(&self.lane.pair, &sends, lane, leg).await
    }

    #[inline]
    async fn recv(&self) -> Result<Buffer> {
        match &self.posted {
            None => Ok(self.lane.pair.recv().await?.into_buffers()),
            Some(posted) => Ok(oldest(posted).await?.into_buffers()),
        }
    }

    #[inline]
    async fn recv_batch(&self, messages: &mut Vec<Self::Message>, limit: usize) -> Result<()> {
        match &self.posted {
            None => _ = self.lane.pair.recv_batch(messages, limit).await?,
            Some(posted) => messages.push(oldest(posted).await?),
        }
        Ok(())
    }

    #[inline]
    fn release(&self, mut buffer: Buffer) {
        if let Some(posted) = &self.posted {
            buffer.clear();
            posted.borrow_mut().push_back(self.lane.pair.recv_into(buffer));
        }
    }

    #[inline]
    fn release_batch(&self, pool: &Pool, messages: &mut Vec<Self::Message>) {
        match &self.posted {
            None => pool.free_batch(messages),
            Some(_) => messages.drain(..).for_each(|message| self.release(message.into_buffers())),
        }
    }
}

struct Sends<'a, T: Wiring> {
    route: &'a T::Route,
    payloads: &'a Payloads,
}

impl<T: Wiring> Requests<T> for Sends<'_, T> {
    type Request = T::Send;

    async fn make(&self, pattern: Pattern) -> Result<T::Send> {
        Ok(T::send(self.route, self.payloads.message(pattern).await?))
    }
}
