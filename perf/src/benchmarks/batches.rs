//! Sending in batches to a layer that queues messages and keeps their buffers.

use super::pipeline::Pipeline;
use crate::{
    measure::Leg,
    payload::{Pattern, Payloads},
};
use anyhow::Result;
use verbline::memory::Gather;

/// Up to here each message is written into a new buffer, as a program would make small ones.
/// Above, all are clones of one.
const LARGEST_WRITTEN: usize = 1024;

pub trait BatchSink {
    /// Takes all of `batch`.
    async fn queue<B: Gather>(&self, batch: &mut Vec<B>) -> Result<()>;
}

/// Sends the messages of `leg`, and counts them on its meter.
pub async fn send_all(
    sink: &impl BatchSink,
    pipeline: Pipeline,
    payloads: &Payloads,
    lane: usize,
    leg: &Leg<'_>,
) -> Result<()> {
    let (mut written, mut shared, size) = (Vec::new(), Vec::new(), payloads.size());
    for first in leg.numbers.clone().step_by(pipeline.batch) {
        let count = (leg.numbers.end - first).min(pipeline.batch as u64) as usize;
        let patterns = (first..).map(|number| Pattern { lane, number });
        if size <= LARGEST_WRITTEN {
            payloads.pool().alloc_batch(size, count, &mut written).await?;
            written.iter_mut().zip(patterns).for_each(|(to, pattern)| payloads.fill(pattern, to));
            sink.queue(&mut written).await?;
        } else {
            for pattern in patterns.take(count) {
                shared.push(payloads.message(pattern).await?);
            }
            sink.queue(&mut shared).await?;
        }
        leg.meter.count_sent(count);
    }
    Ok(())
}
