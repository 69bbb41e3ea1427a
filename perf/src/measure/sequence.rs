//! The order of the legs of one size, and their sum.

use super::{
    leg::{Leg, Workload},
    meter::Meter,
    outcome::{Bandwidth, Latency, Outcome},
};
use crate::{control::perftest::Moment, session::Session};
use anyhow::{Result, bail, ensure};
use std::time::{Duration, Instant};

/// With `-D`, legs grow until they take about this long.
const LEG_TIME: Duration = Duration::from_millis(500);

const FIRST_TIMED_LEG: u64 = 16;

/// What both ends did in the legs so far.
#[derive(Debug, Default)]
struct Total {
    iterations: u64,
    delivered: u64,
    lost: u64,
    time: Duration,
    peak_rate: f64,
}

impl Session<'_> {
    /// Runs `workload`, whose messages have `size` bytes, and reports the result.
    pub async fn measure(&mut self, size: usize, workload: &impl Workload) -> Result<()> {
        let settings = self.settings;
        // Without a receipt, the clock of a run that ends early goes back to the last arrival.
        let meter = Meter::new(settings.is_lossy() && !settings.is_latency())?;
        self.report.begin(size)?;
        let (iterations, bandwidth) = match self.control.is_stock {
            true => self.run_with_stock(size, workload, &meter).await?,
            false => self.run_in_legs(size, workload, &meter).await?,
        };
        let has_no_figure = self.control.is_stock && settings.is_passive();
        if !settings.is_latency() && !has_no_figure {
            self.report.add(&Outcome::Bandwidth(bandwidth))
        } else if !settings.is_passive() {
            let round_trips = meter.into_round_trips();
            ensure!(!round_trips.is_empty(), "no round trip was completed in the time given");
            self.report.add(&Outcome::Latency(Latency { size, iterations, round_trips }))
        } else {
            Ok(())
        }
    }

    async fn run_with_stock(
        &mut self,
        size: usize,
        workload: &impl Workload,
        meter: &Meter,
    ) -> Result<(u64, Bandwidth)> {
        let (settings, flags) = (self.settings, &self.settings.flags);
        let count = if flags.duration.is_some() { u64::MAX } else { flags.iters };
        let leg = Leg { numbers: 0..count, has_receipt: false, meter };
        self.control.follow(Moment::BeforeSize, self.latest).await?;
        let tally = self.supervise(Box::pin(workload.run(&leg)), meter, flags.duration).await?;

        let receives = settings.peer_sends() && !settings.is_one_sided();
        let expected = flags.iters * settings.lanes() as u64;
        let can_count_loss = receives && flags.duration.is_none();
        let lost = if can_count_loss { expected.saturating_sub(tally.received) } else { 0 };
        let time = Duration::from_nanos(tally.nanoseconds);
        let one_way = if receives { tally.received } else { tally.sent };
        self.latest = Bandwidth::new(size, one_way, lost, time, tally.peak_rate);
        let both_ways = match self.control.follow(Moment::AfterSize, self.latest).await? {
            Some(theirs) => Bandwidth {
                messages: one_way.saturating_add(theirs.messages),
                rate: self.latest.rate + theirs.rate,
                peak_rate: self.latest.peak_rate + theirs.peak_rate,
                ..self.latest
            },
            None if flags.bidirectional => {
                Bandwidth::new(size, tally.sent + tally.received, lost, time, 0.0)
            }
            None => self.latest,
        };
        Ok((one_way, both_ways))
    }

    async fn run_in_legs(
        &mut self,
        size: usize,
        workload: &impl Workload,
        meter: &Meter,
    ) -> Result<(u64, Bandwidth)> {
        let (flags, warm_up) = (&self.settings.flags, self.settings.warm_up());
        let until = |count: u64| move |total: &Total| count - total.iterations;
        self.run_legs(workload, meter, 0, until(warm_up)).await?;
        meter.reset();
        let total = match flags.duration {
            None => self.run_legs(workload, meter, warm_up, until(flags.iters)).await?,
            Some(duration) => {
                let started = Instant::now();
                let wish = |total: &Total| timed_leg(total.iterations, started.elapsed(), duration);
                self.run_legs(workload, meter, warm_up, wish).await?
            }
        };
        let Total { iterations, delivered, lost, time, peak_rate } = total;
        Ok((iterations, Bandwidth::new(size, delivered, lost, time, peak_rate)))
    }

    /// Runs legs from message number `first` on, each as long as both ends wish, until one wishes 0.
    async fn run_legs(
        &mut self,
        workload: &impl Workload,
        meter: &Meter,
        first: u64,
        wish: impl Fn(&Total) -> u64,
    ) -> Result<Total> {
        let (settings, flags) = (self.settings, &self.settings.flags);
        let has_receipt = !settings.is_lossy() && !flags.bidirectional;
        let mut total = Total::default();
        loop {
            let ours = wish(&total).min(workload.longest_leg());
            let count = ours.min(self.control.exchange(&ours).await?);
            if count == 0 {
                return Ok(total);
            }
            let start = first + total.iterations;
            let leg = Leg { numbers: start..start + count, has_receipt, meter };
            let ours = self.supervise(Box::pin(workload.run(&leg)), meter, None).await?;
            self.control.channel.patience = Some(flags.timeout).filter(|_| !settings.is_passive());
            let theirs = self.control.exchange(&ours).await?;
            self.control.channel.patience = Some(flags.timeout);

            let sent = ours.sent.saturating_add(theirs.sent);
            let received = ours.received.saturating_add(theirs.received);
            let delivered = if settings.is_one_sided() { sent } else { received };
            let lost = sent.saturating_sub(delivered);
            if flags.verify && lost > 0 {
                bail!("--verify: {lost} of the messages {:?} did not arrive", leg.numbers);
            } else if flags.verify {
                workload.inspect(&leg).await?;
            }
            let client = if settings.is_client() { ours } else { theirs };
            let slower = ours.nanoseconds.max(theirs.nanoseconds);
            let peaks = [ours.peak_rate, theirs.peak_rate];
            total.time +=
                Duration::from_nanos(if has_receipt { client.nanoseconds } else { slower });
            total.peak_rate = total.peak_rate.max(peaks.iter().sum());
            total.iterations += count;
            total.delivered = total.delivered.saturating_add(delivered);
            total.lost = total.lost.saturating_add(lost);
        }
    }
}

/// The length of the next leg of a timed run that has made `done` iterations.
fn timed_leg(done: u64, elapsed: Duration, duration: Duration) -> u64 {
    if done == 0 {
        return FIRST_TIMED_LEG;
    }
    let aim = duration.saturating_sub(elapsed).min(LEG_TIME);
    let at_pace = done as f64 * aim.as_secs_f64() / elapsed.as_secs_f64();
    (at_pace.ceil() as u64).min(done.saturating_mul(16))
}
