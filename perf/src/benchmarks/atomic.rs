//! `atomic-lat` and `atomic-bw`. Each lane counts up one word of its peer's window.

use super::{
    lanes::on_each,
    memory::Targets,
    pipeline::{Pipeline, Requests},
    queue_pairs::WindowLane,
};
use crate::{
    cli::{AtomicType, spelling},
    measure::{Leg, Workload},
    payload::Pattern,
    session::Session,
    settings::{ATOMIC_SIZE, Settings},
};
use anyhow::{Result, ensure};
use std::sync::atomic::Ordering;
use verbline::{
    memory::{Access, Buffer},
    queue::{Atomic, Rc},
};

pub async fn run(session: &mut Session<'_>) -> Result<()> {
    let settings = session.settings;
    let lanes = session.window_lanes::<Rc>(ATOMIC_SIZE, Access::ATOMIC).await?;
    session.report.note("Atomic type", spelling(settings.flags.atomic_type));
    let pipeline = Pipeline::new(session, ATOMIC_SIZE);
    let targets = session.targets(ATOMIC_SIZE, pipeline.depth())?;
    session.measure(ATOMIC_SIZE, &Atomics { settings, lanes: &lanes, pipeline, targets }).await?;
    session.conclude().await
}

struct Atomics<'a> {
    settings: &'a Settings,
    lanes: &'a [WindowLane<Rc>],
    pipeline: Pipeline,
    targets: Vec<Targets>,
}

impl Workload for Atomics<'_> {
    async fn run(&self, leg: &Leg<'_>) -> Result<()> {
        on_each(self.lanes, async |index, lane| {
            let (targets, by) = (&self.targets[index], self.settings.flags.atomic_type);
            let requests = Increments { lane, targets, by };
            self.pipeline.run(self.settings, &lane.pair, &requests, index, leg).await
        })
        .await
    }

    async fn inspect(&self, leg: &Leg<'_>) -> Result<()> {
        for lane in self.lanes.iter().filter(|_| self.settings.peer_sends()) {
            let (count, due) = (lane.local.atomic_u64(0)?.load(Ordering::Acquire), leg.numbers.end);
            ensure!(count == due, "--verify: the counter is {count} after {due} atomics");
        }
        Ok(())
    }
}

struct Increments<'a> {
    lane: &'a WindowLane<Rc>,
    targets: &'a Targets,
    by: AtomicType,
}

impl Requests<Rc> for Increments<'_> {
    type Request = Atomic;

    #[inline]
    async fn make(&self, Pattern { number, .. }: Pattern) -> Result<Atomic> {
        let buffer = self.targets.take().await?;
        let word = self.lane.remote;
        Ok(match self.by {
            AtomicType::FetchAndAdd => Atomic::fetch_add(buffer, word, 1),
            AtomicType::CmpAndSwap => Atomic::compare_swap(buffer, word, number, number + 1),
        })
    }

    fn check(&self, Pattern { lane, number }: Pattern, buffer: &Buffer) -> Result<()> {
        let found = u64::from_ne_bytes(buffer[..].try_into()?);
        ensure!(found == number, "--verify: atomic {number} on lane {lane} found {found}");
        Ok(())
    }

    #[inline]
    fn reclaim(&self, buffer: Buffer) {
        self.targets.put_back(buffer);
    }
}
