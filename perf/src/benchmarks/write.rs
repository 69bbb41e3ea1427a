//! `write-lat` and `write-bw`.

use super::{
    lanes::{largest, on_each},
    memory::Use,
    pipeline::{Pipeline, Requests},
    queue_pairs::WindowLane,
    slots::Slots,
    wiring::Wiring,
};
use crate::{
    control::yield_now,
    measure::{Leg, Workload},
    payload::{Pattern, Payloads},
    session::Session,
    settings::Settings,
};
use anyhow::{Context, Result};
use std::{
    cell::RefCell,
    time::{Duration, Instant},
};
use verbline::{
    Error,
    memory::{Access, Buffer, RemoteWindow, SharedBuffer},
    queue::{Connected, Write},
};

/// How long bytes may trail the news of them: a WRITE's bytes land in no promised order, and on UC
/// its completion says nothing of the target.
const LANDING_PATIENCE: Duration = Duration::from_secs(5);
/// The looks at a window between two turns of the poller.
const LOOKS: usize = 16;

pub async fn run<T: Wiring + Connected>(session: &mut Session<'_>, sizes: &[usize]) -> Result<()> {
    let (settings, verify) = (session.settings, session.settings.flags.verify);
    let lanes =
        session.window_lanes::<T>(Slots::new(settings, largest(sizes)).len(), Access::WRITE);
    let lanes = lanes.await?;
    for &size in sizes {
        let marked = if settings.is_latency() && !verify {
            session.marked_sources(size).await?
        } else {
            Vec::new()
        };
        let writes = Writes {
            settings,
            lanes: &lanes,
            slots: Slots::new(settings, size),
            pipeline: Pipeline::new(session, if verify { size } else { 0 }),
            payloads: session.payloads(size).await?,
            marked: marked.into(),
        };
        session.measure(size, &writes).await?;
    }
    session.conclude().await
}

impl Session<'_> {
    /// The two buffers that a ping-pong marks and writes in turn.
    async fn marked_sources(&self, size: usize) -> Result<Vec<Buffer>> {
        let mut sources = self.own_buffers(Use::Source, size, 2)?.unwrap_or_default();
        if sources.is_empty() {
            self.device.pool().alloc_batch(size, 2, &mut sources).await?;
        }
        sources.iter_mut().for_each(|source| Pattern { lane: 0, number: 0 }.fill(source, size));
        Ok(sources)
    }
}

struct Writes<'a, T: Wiring> {
    settings: &'a Settings,
    lanes: &'a [WindowLane<T>],
    slots: Slots,
    pipeline: Pipeline,
    payloads: Payloads,
    /// Those of a ping-pong's sources that are not under way. A verified one makes each anew.
    marked: RefCell<Vec<Buffer>>,
}

impl<T: Wiring + Connected> Workload for Writes<'_, T> {
    async fn run(&self, leg: &Leg<'_>) -> Result<()> {
        if self.settings.is_latency() {
            return self.ping_pong(&self.lanes[0], leg).await;
        }
        on_each(self.lanes, async |index, lane| {
            let requests =
                ToSlots { payloads: &self.payloads, slots: self.slots, remote: lane.remote };
            self.pipeline.run(self.settings, &lane.pair, &requests, index, leg).await
        })
        .await
    }

    async fn inspect(&self, leg: &Leg<'_>) -> Result<()> {
        if self.settings.peer_sends() && !self.settings.is_latency() {
            for (index, lane) in self.lanes.iter().enumerate() {
                for pattern in leg.patterns(index) {
                    self.expect(lane, pattern, self.payloads.size()).await?;
                }
            }
        }
        Ok(())
    }

    /// No WRITE covers another before that was inspected.
    fn longest_leg(&self) -> u64 {
        let inspects = self.payloads.are_verified() && !self.settings.is_latency();
        if inspects { self.slots.count() } else { u64::MAX }
    }
}

impl<T: Wiring + Connected> Writes<'_, T> {
    /// As in perftest, the server starts, and the last byte of each message counts them from 1.
    async fn ping_pong(&self, lane: &WindowLane<T>, leg: &Leg<'_>) -> Result<()> {
        let (leads, last_byte) = (!self.settings.leads(), self.payloads.size() - 1);
        let mut stopwatch = leg.meter.stopwatch();
        let mut incoming = leg.patterns(0);
        let (mut previous, mut spares) = (None, self.marked.take());
        for pattern in leg.patterns(0) {
            let mut outgoing = match spares.pop().filter(|_| !self.payloads.are_verified()) {
                Some(spare) => spare,
                None => self.payloads.buffer(pattern).await?,
            };
            if !(leads && previous.is_none()) {
                self.watch_for(lane, incoming.next(), leg).await?;
            }
            if let Some(gap) = leg.gap() {
                gap.await;
            }
            // Only now, since with `--mmap` the last WRITE had the same bytes for its source.
            outgoing[last_byte] = mark(pattern);
            let writing = lane.pair.write(outgoing, lane.remote);
            stopwatch.lap();
            leg.meter.count_sent(1);
            if let Some(previous) = previous.replace(writing) {
                spares.push(previous.await.map_err(Error::from)?);
            }
        }
        if let Some(last) = previous {
            spares.push(last.await.map_err(Error::from)?);
        }
        self.marked.replace(spares);
        self.watch_for(lane, incoming.next(), leg).await
    }

    #[inline]
    async fn watch_for(
        &self,
        lane: &WindowLane<T>,
        pattern: Option<Pattern>,
        leg: &Leg<'_>,
    ) -> Result<()> {
        let Some(pattern) = pattern else { return Ok(()) };
        let (last_byte, mut seen) = (self.payloads.size() - 1, [0]);
        'watching: loop {
            for _ in 0..LOOKS {
                lane.local.read(last_byte, &mut seen)?;
                if seen == [mark(pattern)] {
                    break 'watching;
                }
            }
            lane.pair.device().poller().turn(LOOKS);
            yield_now().await;
        }
        leg.meter.count_received(1);
        match self.payloads.are_verified() {
            true => self.expect(lane, pattern, last_byte).await,
            false => Ok(()),
        }
    }

    /// Checks the first `len` bytes of the slot of `pattern`.
    async fn expect(&self, lane: &WindowLane<T>, pattern: Pattern, len: usize) -> Result<()> {
        let (started, mut bytes) = (Instant::now(), vec![0; len]);
        loop {
            lane.local.read(self.slots.offset(pattern), &mut bytes)?;
            let outcome = pattern.check(&bytes).context("--verify");
            if outcome.is_ok() || started.elapsed() > LANDING_PATIENCE {
                return outcome;
            }
            lane.pair.device().poller().turn(LOOKS);
            yield_now().await;
        }
    }
}

fn mark(pattern: Pattern) -> u8 {
    (pattern.number as u8).wrapping_add(1)
}

struct ToSlots<'a> {
    payloads: &'a Payloads,
    slots: Slots,
    remote: RemoteWindow,
}

impl<T: Connected> Requests<T> for ToSlots<'_> {
    type Request = Write<SharedBuffer>;

    async fn make(&self, pattern: Pattern) -> Result<Self::Request> {
        let slot = self.slots.of(self.remote, pattern)?;
        Ok(Write::new(self.payloads.message(pattern).await?, slot))
    }
}
