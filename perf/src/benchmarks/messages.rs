//! The ping-pong and the stream of messages, on anything that sends and receives.

use super::lanes::on_each;
use crate::{
    measure::{Leg, Workload},
    payload::{Pattern, Payloads},
    settings::Settings,
};
use anyhow::Result;
use futures_util::future::try_join;
use verbline::memory::{Buffer, Gather, Pool, SharedBuffer};

/// The most messages that are taken at once.
const RECEIVE_BATCH: u64 = 256;

/// One lane of a two-sided benchmark.
pub trait Link {
    /// What a batch is received as.
    type Message: Gather;

    fn bytes(message: &Self::Message) -> &[u8];

    /// Sets `message` on its way. The future that it gives tells how that ended.
    async fn send(&self, message: SharedBuffer)
    -> Result<impl Future<Output = Result<()>> + Unpin>;

    /// Sends all the messages of `leg` in batches, and counts them on its meter.
    async fn send_all(&self, payloads: &Payloads, lane: usize, leg: &Leg<'_>) -> Result<()>;

    async fn recv(&self) -> Result<Buffer>;

    /// Appends from 1 to `limit` messages.
    async fn recv_batch(&self, messages: &mut Vec<Self::Message>, limit: usize) -> Result<()>;

    /// Takes back what `recv` gave.
    #[inline]
    fn release(&self, _: Buffer) {}

    /// Takes back what `recv_batch` gave.
    #[inline]
    fn release_batch(&self, pool: &Pool, messages: &mut Vec<Self::Message>) {
        pool.free_batch(messages);
    }
}

pub struct Messages<'a, L> {
    pub settings: &'a Settings,
    pub links: &'a [L],
    pub payloads: Payloads,
    pub longest_leg: u64,
}

impl<L: Link> Workload for Messages<'_, L> {
    async fn run(&self, leg: &Leg<'_>) -> Result<()> {
        let sending = on_each(self.links, |lane, link| link.send_all(&self.payloads, lane, leg));
        let receiving = on_each(self.links, |lane, link| self.receive_all(link, lane, leg));
        let first = &self.links[0];
        if self.settings.is_latency() {
            self.ping_pong(first, leg).await?;
        } else if self.settings.flags.bidirectional {
            try_join(sending, receiving).await?;
        } else if self.settings.leads() {
            sending.await?;
            if leg.has_receipt {
                first.recv().await?;
            }
        } else {
            receiving.await?;
            if leg.has_receipt {
                first.send(self.payloads.pool().alloc(0).await?.freeze()).await?.await?;
            }
        }
        Ok(())
    }

    fn longest_leg(&self) -> u64 {
        self.longest_leg
    }
}

impl<L: Link> Messages<'_, L> {
    /// The leader starts. All that can wait is done after a send, while that message travels.
    async fn ping_pong(&self, link: &L, leg: &Leg<'_>) -> Result<()> {
        let (payloads, leads) = (&self.payloads, self.settings.leads());
        let mut stopwatch = leg.meter.stopwatch();
        let mut incoming = leg.patterns(0);
        let mut accept = |message: Buffer| {
            leg.meter.count_received(1);
            let checked =
                incoming.next().map_or(Ok(()), |pattern| payloads.check(pattern, &message));
            link.release(message);
            checked
        };
        let mut awaits_message = !leads;
        for pattern in leg.patterns(0) {
            let outgoing = payloads.message(pattern).await?;
            let arrived = match std::mem::replace(&mut awaits_message, true) {
                true => Some(link.recv().await?),
                false => None,
            };
            if let Some(gap) = leg.gap() {
                gap.await;
            }
            let sending = link.send(outgoing).await?;
            stopwatch.lap();
            leg.meter.count_sent(1);
            arrived.map_or(Ok(()), &mut accept)?;
            sending.await?;
        }
        if leads { accept(link.recv().await?) } else { Ok(()) }
    }

    async fn receive_all(&self, link: &L, lane: usize, leg: &Leg<'_>) -> Result<()> {
        let mut messages = Vec::new();
        let mut number = leg.numbers.start;
        while number < leg.numbers.end {
            let limit = (leg.numbers.end - number).min(RECEIVE_BATCH);
            link.recv_batch(&mut messages, limit as usize).await?;
            for message in &messages {
                self.payloads.check(Pattern { lane, number }, L::bytes(message))?;
                number += 1;
            }
            leg.meter.count_received(messages.len());
            leg.meter.count_on_port(lane, messages.len());
            link.release_batch(self.payloads.pool(), &mut messages);
        }
        Ok(())
    }
}
