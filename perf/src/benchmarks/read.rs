//! `read-lat` and `read-bw`.

use super::{
    lanes::{largest, on_each},
    memory::Targets,
    pipeline::{Pipeline, Requests},
    queue_pairs::WindowLane,
    slots::Slots,
};
use crate::{
    measure::{Leg, Workload},
    payload::{Pattern, Payloads},
    session::Session,
    settings::Settings,
};
use anyhow::Result;
use verbline::{
    memory::{Access, Buffer, RemoteWindow},
    queue::{Rc, Read},
};

pub async fn run(session: &mut Session<'_>, sizes: &[usize]) -> Result<()> {
    let (settings, pool) = (session.settings, session.device.pool());
    let len = Slots::new(settings, largest(sizes)).len();
    let lanes = session.window_lanes::<Rc>(len, Access::READ).await?;
    for &size in sizes {
        let (slots, pipeline) = (Slots::new(settings, size), Pipeline::new(session, size));
        let payloads = Payloads::new(pool, size, settings.flags.verify).await?;
        for (index, lane) in lanes.iter().enumerate().filter(|_| settings.peer_sends()) {
            for pattern in (0..slots.count()).map(|number| Pattern { lane: index, number }) {
                lane.local.write(slots.offset(pattern), &payloads.message(pattern).await?)?;
            }
        }
        let targets = session.targets(size, pipeline.depth())?;
        let reads = Reads { settings, lanes: &lanes, slots, pipeline, payloads, targets };
        session.measure(size, &reads).await?;
    }
    session.conclude().await
}

struct Reads<'a> {
    settings: &'a Settings,
    lanes: &'a [WindowLane<Rc>],
    slots: Slots,
    pipeline: Pipeline,
    payloads: Payloads,
    targets: Vec<Targets>,
}

impl Workload for Reads<'_> {
    async fn run(&self, leg: &Leg<'_>) -> Result<()> {
        on_each(self.lanes, async |index, lane| {
            let (payloads, targets) = (&self.payloads, &self.targets[index]);
            let requests = FromSlots { payloads, targets, slots: self.slots, remote: lane.remote };
            self.pipeline.run(self.settings, &lane.pair, &requests, index, leg).await
        })
        .await
    }
}

struct FromSlots<'a> {
    payloads: &'a Payloads,
    targets: &'a Targets,
    slots: Slots,
    remote: RemoteWindow,
}

impl Requests<Rc> for FromSlots<'_> {
    type Request = Read<Buffer>;

    #[inline]
    async fn make(&self, pattern: Pattern) -> Result<Read<Buffer>> {
        let mut buffer = self.targets.take().await?;
        if self.payloads.are_verified() {
            // It may still hold the right bytes from an earlier READ.
            buffer.resize(self.payloads.size(), 0xff);
        }
        Ok(Read::new(buffer, self.slots.of(self.remote, pattern)?))
    }

    fn check(&self, pattern: Pattern, buffer: &Buffer) -> Result<()> {
        let number = pattern.number % self.slots.count();
        self.payloads.check(Pattern { number, ..pattern }, buffer)
    }

    #[inline]
    fn reclaim(&self, buffer: Buffer) {
        self.targets.put_back(buffer);
    }
}
