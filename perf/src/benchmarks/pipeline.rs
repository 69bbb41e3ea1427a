//! Keeping a send queue full, or timing one request after another.

use crate::{measure::Leg, payload::Pattern, session::Session, settings::Settings};
use anyhow::Result;
use std::{collections::VecDeque, time::Instant};
use verbline::{
    Error,
    queue::{QueuePair, Request, RequestOn, Transport},
};

/// The most memory for requests that cannot share a buffer.
const PRIVATE_BYTES: usize = 64 << 20;

/// The requests of one lane.
pub trait Requests<T: Transport> {
    type Request: RequestOn<T>;

    async fn make(&self, pattern: Pattern) -> Result<Self::Request>;

    /// Checks what a request brought back, with `--verify`.
    fn check(&self, _: Pattern, _: &Buffers<T, Self>) -> Result<()> {
        Ok(())
    }

    /// Takes back the buffers of a request that is not posted again.
    fn reclaim(&self, _: Buffers<T, Self>) {}
}

pub type Buffers<T, R> = <<R as Requests<T>>::Request as Request>::Buffers;

#[derive(Clone, Copy, Debug)]
pub struct Pipeline {
    /// The requests that are posted together.
    pub batch: usize,
    /// The batches under way.
    pub batches: usize,
    /// Whether each request is made anew and checked. If not, finished batches are posted again.
    verifies: bool,
    /// Whether a request counts as delivered when it completes.
    is_one_sided: bool,
}

impl Pipeline {
    /// A pipeline whose requests each hold `private` bytes of their own.
    pub fn new(session: &Session<'_>, private: usize) -> Self {
        let settings = session.settings;
        let depth = session.affordable(settings.send_depth(), private, PRIVATE_BYTES);
        let batch = settings.batch(depth);
        Self {
            batch,
            batches: depth / batch,
            verifies: settings.flags.verify,
            is_one_sided: settings.is_one_sided(),
        }
    }

    /// The most requests under way on a lane.
    pub fn depth(self) -> usize {
        self.batch * self.batches
    }

    /// Does this end's part of `leg` with one-sided requests.
    pub async fn run<T: Transport, R: Requests<T>>(
        self,
        settings: &Settings,
        pair: &QueuePair<T>,
        requests: &R,
        lane: usize,
        leg: &Leg<'_>,
    ) -> Result<()> {
        match (settings.sends(), settings.is_latency()) {
            (false, _) => Ok(()),
            (true, false) => self.stream(pair, requests, lane, leg).await,
            (true, true) => self.one_by_one(pair, requests, leg).await,
        }
    }

    /// Posts the requests of `leg` as fast as they complete.
    pub async fn stream<T: Transport, R: Requests<T>>(
        self,
        pair: &QueuePair<T>,
        requests: &R,
        lane: usize,
        leg: &Leg<'_>,
    ) -> Result<()> {
        let mut under_way = VecDeque::with_capacity(self.batches);
        let (mut posted, mut completed) = (leg.numbers.start, leg.numbers.start);
        while completed < leg.numbers.end {
            let mut count = (leg.numbers.end - posted).min(self.batch as u64) as usize;
            if let Some(pacer) = &leg.pacer {
                count = pacer.admit(count, Instant::now());
                if count == 0 && under_way.is_empty() {
                    Box::pin(pacer.wait()).await;
                }
            }
            let mut batch: Vec<R::Request> = Vec::new();
            if (count == 0 || under_way.len() == self.batches)
                && let Some(oldest) = under_way.front_mut()
            {
                batch = Result::map_err(oldest.await, Error::from)?;
                under_way.pop_front();
                let numbers = completed..;
                completed += batch.len() as u64;
                leg.meter.count_sent(batch.len());
                if self.is_one_sided {
                    leg.meter.count_on_port(lane, batch.len());
                }
                if self.verifies {
                    for (number, request) in numbers.zip(batch.drain(..)) {
                        let buffers = request.into_buffers();
                        requests.check(Pattern { lane, number }, &buffers)?;
                        requests.reclaim(buffers);
                    }
                } else if batch.len() > count {
                    batch.drain(count..).for_each(|spare| requests.reclaim(spare.into_buffers()));
                }
            }
            if count > 0 {
                for number in posted + batch.len() as u64..posted + count as u64 {
                    batch.push(requests.make(Pattern { lane, number }).await?);
                }
                under_way.push_back(pair.post_batch(batch));
                posted += count as u64;
            }
        }
        Ok(())
    }

    /// Times the requests of `leg`, each posted when the one before has completed.
    async fn one_by_one<T: Transport, R: Requests<T>>(
        self,
        pair: &QueuePair<T>,
        requests: &R,
        leg: &Leg<'_>,
    ) -> Result<()> {
        let mut stopwatch = leg.meter.stopwatch();
        stopwatch.lap();
        for pattern in leg.patterns(0) {
            if let Some(gap) = leg.gap() {
                gap.await;
            }
            let buffers = pair.post(requests.make(pattern).await?).await.map_err(Error::from)?;
            stopwatch.lap();
            leg.meter.count_sent(1);
            if self.verifies {
                requests.check(pattern, &buffers)?;
            }
            requests.reclaim(buffers);
        }
        Ok(())
    }
}
