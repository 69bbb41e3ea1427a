//! The order of the legs of one size, and their sum.

use super::{
    huge_pages,
    leg::{Leg, Tally, Workload},
    meter::Meter,
    outcome::{Bandwidth, Extras, Flow, Outcome},
    pacer::Pacer,
};
use crate::{control::perftest::Moment, session::Session, settings::length::Length};
use anyhow::{Result, bail, ensure};
use std::{
    ops::Range,
    time::{Duration, Instant},
};

/// With `-D`, legs grow until they take about this long.
const LEG_TIME: Duration = Duration::from_millis(500);

const FIRST_TIMED_LEG: u64 = 16;

/// What both ends did in the legs so far.
#[derive(Debug, Default)]
struct Total {
    iterations: u64,
    delivered: Flow,
    lost: u64,
    peak_rate: f64,
    /// What this end sent, and what the peer did.
    directions: [Flow; 2],
    ports: [Flow; 2],
}

/// One size on its way through its legs.
struct Course<'a, W> {
    size: usize,
    workload: &'a W,
    meter: &'a Meter,
    /// The number of the next message.
    next: u64,
}

impl Session<'_> {
    /// Runs `workload`, whose messages have `size` bytes, and reports the result.
    pub async fn measure(&mut self, size: usize, workload: &impl Workload) -> Result<()> {
        let meter = Meter::new(self.settings)?;
        self.check_pages()?;
        self.report.begin(size)?;
        let course = Course { size, workload, meter: &meter, next: 0 };
        match self.control.is_stock {
            true => self.run_with_stock(course).await,
            false => self.run_in_legs(course).await,
        }
    }

    fn check_pages(&self) -> Result<()> {
        match self.settings.flags.memory.use_hugepages {
            true => huge_pages::check(self.device),
            false => Ok(()),
        }
    }

    fn leg<'a, W>(&self, course: &Course<'a, W>, numbers: Range<u64>) -> Leg<'a> {
        let (settings, flags) = (self.settings, &self.settings.flags);
        let has_receipt = !self.control.is_stock && !settings.is_lossy() && !flags.bidirectional;
        let messages = (numbers.end - numbers.start).saturating_mul(settings.lanes() as u64);
        let burst = flags.pace.burst_size.unwrap_or(settings.send_depth()) as u64;
        let pacer =
            settings.message_rate_limit(course.size).map(|rate| Pacer::new(rate, burst, messages));
        Leg { numbers, has_receipt, meter: course.meter, pacer, gap: flags.pace.latency_gap }
    }

    /// Starts the part of a run that counts.
    fn start_measuring(&mut self, meter: &Meter) -> Result<()> {
        meter.reset();
        self.restart_gauges()
    }

    /// The result of the part that counts. There is none at the target of a latency test.
    fn outcome(
        &self,
        meter: &Meter,
        iterations: u64,
        bandwidth: Bandwidth,
    ) -> Result<Option<Outcome>> {
        // The pool may have grown meanwhile.
        self.check_pages()?;
        if !self.settings.is_latency() {
            return Ok(Some(Outcome::Bandwidth(bandwidth)));
        } else if !self.settings.sends() {
            return Ok(None);
        }
        let latency = meter.latency(bandwidth.size, iterations);
        ensure!(!latency.round_trips.is_empty(), "no round trip was completed in the time given");
        Ok(Some(Outcome::Latency(latency)))
    }

    /// A stock peer knows no legs, so the whole size is one, which is watched in parts.
    async fn run_with_stock(&mut self, course: Course<'_, impl Workload>) -> Result<()> {
        let (settings, flags) = (self.settings, &self.settings.flags);
        let Course { size, workload, meter, .. } = course;
        if settings.is_passive() {
            // The peer tells its figures at the end.
            return self.restart_gauges();
        }
        let mut first = 0;
        if flags.perform_warm_up && settings.is_one_sided() && !settings.is_latency() {
            first = settings.send_depth() as u64;
            let leg = self.leg(&course, 0..first);
            self.supervise(Box::pin(workload.run(&leg)).as_mut(), meter, None).await?;
        }
        let (end, margin, measured) = match settings.length() {
            Length::Count(count) => (first + count, Duration::ZERO, None),
            Length::Time { margin, measured } => (u64::MAX, margin, Some(measured)),
            Length::Endless { period } => (u64::MAX, Duration::ZERO, Some(period)),
        };
        let leg = self.leg(&course, first..end);
        let mut work = Box::pin(workload.run(&leg));
        self.start_measuring(meter)?;
        self.control.follow(Moment::BeforeSize, self.latest).await?;
        let mut deadline = Instant::now() + margin;
        if !margin.is_zero() {
            self.supervise(work.as_mut(), meter, Some(deadline)).await?;
            self.start_measuring(meter)?;
        }
        loop {
            deadline += measured.unwrap_or_default();
            let tally = self.supervise(work.as_mut(), meter, measured.and(Some(deadline))).await?;
            let mut extras = self.read_gauges()?;
            self.latest = self.seen_here(size, &tally);
            let mut outcome = self.outcome(meter, self.latest.messages, self.latest)?;
            if !margin.is_zero() {
                self.supervise(work.as_mut(), meter, Some(deadline + margin)).await?;
            }
            if !flags.run_infinitely {
                let theirs = self.control.follow(Moment::AfterSize, self.latest).await?;
                if flags.bidirectional {
                    let sent = Flow { messages: tally.sent, nanoseconds: tally.nanoseconds };
                    let ours = if theirs.is_some() { self.latest } else { sent.of(size) };
                    let theirs = theirs.unwrap_or(self.latest);
                    extras.directions = flags.output.report_both.then_some([ours, theirs]);
                    outcome = Some(Outcome::Bandwidth(ours.plus(&theirs)));
                }
            }
            outcome.iter().try_for_each(|outcome| self.report.add(outcome, &extras))?;
            if !flags.run_infinitely {
                return Ok(());
            }
            self.restart_gauges()?;
        }
    }

    /// What arrived here, or else what left, by this end's clock.
    fn seen_here(&self, size: usize, tally: &Tally) -> Bandwidth {
        let settings = self.settings;
        let receives = settings.peer_sends() && !settings.is_one_sided();
        let expected = settings.flags.iters * settings.lanes() as u64;
        let can_count_loss = receives && !settings.is_timed();
        let lost = if can_count_loss { expected.saturating_sub(tally.received) } else { 0 };
        let messages = if receives { tally.received } else { tally.sent };
        Bandwidth::new(
            size,
            messages,
            lost,
            Duration::from_nanos(tally.nanoseconds),
            tally.peak_rate,
        )
    }

    async fn run_in_legs(&mut self, mut course: Course<'_, impl Workload>) -> Result<()> {
        let (settings, size) = (self.settings, course.size);
        let (output, length) = (&settings.flags.output, settings.length());
        self.run_count(&mut course, settings.warm_up()).await?;
        let margin = if let Length::Time { margin, .. } = length { margin } else { Duration::ZERO };
        self.run_for(&mut course, margin).await?;
        loop {
            self.start_measuring(course.meter)?;
            let total = match length {
                Length::Count(count) => self.run_count(&mut course, count).await?,
                Length::Time { measured: time, .. } | Length::Endless { period: time } => {
                    self.run_for(&mut course, time).await?
                }
            };
            let Total { iterations, delivered, lost, peak_rate, directions, ports } = total;
            let has_directions = output.report_both && settings.flags.bidirectional;
            let extras = Extras {
                directions: has_directions.then(|| directions.map(|flow| flow.of(size))),
                ports: output.report_per_port.then(|| ports.map(|flow| flow.of(size))),
                ..self.read_gauges()?
            };
            let time = Duration::from_nanos(delivered.nanoseconds);
            let bandwidth = Bandwidth::new(size, delivered.messages, lost, time, peak_rate);
            let outcome = self.outcome(course.meter, iterations, bandwidth)?;
            self.run_for(&mut course, margin).await?;
            outcome.iter().try_for_each(|outcome| self.report.add(outcome, &extras))?;
            if !settings.flags.run_infinitely {
                return Ok(());
            }
        }
    }

    async fn run_count(
        &mut self,
        course: &mut Course<'_, impl Workload>,
        count: u64,
    ) -> Result<Total> {
        self.run_legs(course, |total| count - total.iterations).await
    }

    async fn run_for(
        &mut self,
        course: &mut Course<'_, impl Workload>,
        time: Duration,
    ) -> Result<Total> {
        if time.is_zero() {
            return Ok(Total::default());
        }
        let started = Instant::now();
        self.run_legs(course, |total| timed_leg(total.iterations, started.elapsed(), time)).await
    }

    /// Runs legs, each as long as both ends wish, until one wishes 0.
    async fn run_legs(
        &mut self,
        course: &mut Course<'_, impl Workload>,
        wish: impl Fn(&Total) -> u64,
    ) -> Result<Total> {
        let (settings, flags) = (self.settings, &self.settings.flags);
        let mut total = Total::default();
        loop {
            let ours = wish(&total).min(course.workload.longest_leg());
            let count = ours.min(self.control.exchange(&ours).await?);
            if count == 0 {
                return Ok(total);
            }
            let leg = self.leg(course, course.next..course.next + count);
            course.next += count;
            let ours = self
                .supervise(Box::pin(course.workload.run(&leg)).as_mut(), leg.meter, None)
                .await?;
            self.control.channel.patience = Some(flags.timeout).filter(|_| !settings.is_passive());
            let theirs = self.control.exchange(&ours).await?;
            self.control.channel.patience = Some(flags.timeout);

            // A one-sided request is delivered when it completes, and a message when it is received.
            let direction = |from: &Tally, to: &Tally| match settings.is_one_sided() {
                true => Flow { messages: from.sent, nanoseconds: from.nanoseconds },
                false => Flow { messages: to.received, nanoseconds: to.nanoseconds },
            };
            let directions = [direction(&ours, &theirs), direction(&theirs, &ours)];
            let delivered = directions[0].beside(directions[1]).messages;
            let lost = ours.sent.saturating_add(theirs.sent).saturating_sub(delivered);
            if flags.verify && lost > 0 {
                bail!("--verify: {lost} of the messages {:?} did not arrive", leg.numbers);
            } else if flags.verify {
                course.workload.inspect(&leg).await?;
            }
            let leader = if settings.leads() { ours } else { theirs };
            let slower = ours.nanoseconds.max(theirs.nanoseconds);
            let nanoseconds = if leg.has_receipt { leader.nanoseconds } else { slower };
            total.delivered.extend(Flow { messages: delivered, nanoseconds });
            total.peak_rate = total.peak_rate.max(ours.peak_rate + theirs.peak_rate);
            total.iterations += count;
            total.lost = total.lost.saturating_add(lost);
            for index in [0, 1] {
                total.directions[index].extend(directions[index]);
                total.ports[index].extend(ours.ports[index].beside(theirs.ports[index]));
            }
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
