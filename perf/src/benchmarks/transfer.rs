//! `transfer-bw`. An iteration is one transfer with its notification, and a message is one page.

use super::connection::connections;
use crate::{
    control::HungUp,
    measure::{Leg, Workload},
    payload::Pattern,
    session::Session,
    settings::Settings,
};
use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use verbline::{
    Connection,
    transfer::{Access, Lease, Pages, Region, Ticket},
};

/// One end of one connection.
struct Lane {
    connection: Connection,
    region: Region,
    /// The numbers of this end's pages, in the order of a transfer.
    places: Vec<usize>,
    role: Role,
}

enum Role {
    Initiator(Ticket, Pages),
    Lender { _lease: Lease },
}

struct Transfers<'a> {
    settings: &'a Settings,
    size: usize,
    lanes: Vec<Lane>,
}

/// Half of a region's pages, in a random order.
fn scattered(count: usize, seed: u64) -> Vec<usize> {
    let mut places = Vec::from_iter(0..2 * count);
    fastrand::Rng::with_seed(seed).shuffle(&mut places);
    places.truncate(count);
    places
}

pub async fn run(session: &mut Session<'_>, size: usize) -> Result<()> {
    let (settings, flags) = (session.settings, &session.settings.flags.transfer);
    let count = flags.page_count();
    let len = size.checked_mul(2 * count).context("-s times --pages is too large")?;
    let (local, remote) = (scattered(count, 1), scattered(count, 2));
    let mut lanes = Vec::new();
    for connection in connections(session).await? {
        let region = match flags.vec {
            true => session.device.register(vec![0; len]),
            false => session.device.alloc_region(len)?,
        };
        // So that no page is first touched, or is the kernel's one page of zeros, while the clock runs.
        region.bytes_mut(..).await?.fill(1);
        let (places, role) = if settings.sends() {
            let ticket = Ticket::from_bytes(&connection.recv().await?.ok_or(HungUp)?)?;
            (&local, Role::Initiator(ticket, Pages::numbered(size, local.clone(), remote.clone())?))
        } else {
            let lease = connection.lend(&region, .., Access::READ | Access::WRITE).await?;
            connection.send_copy(&lease.ticket().to_bytes()).await?;
            (&remote, Role::Lender { _lease: lease })
        };
        lanes.push(Lane { connection, region, places: places.clone(), role });
    }
    session.report.note("Pages a transfer", count);
    let transfers = Transfers { settings, size, lanes };
    session.measure(size, &transfers).await?;
    session.conclude().await
}

impl Workload for Transfers<'_> {
    async fn run(&self, leg: &Leg<'_>) -> Result<()> {
        let flags = &self.settings.flags;
        let depth = flags.tx_depth.filter(|_| !flags.verify).unwrap_or(1);
        let run_lane = |(index, lane)| {
            let each = move |pattern| self.transfer(lane, pattern, leg);
            stream::iter(leg.patterns(index)).map(Ok).try_for_each_concurrent(depth, each)
        };
        try_join_all(self.lanes.iter().enumerate().map(run_lane)).await.map(drop)
    }
}

impl Transfers<'_> {
    /// This end's part in one transfer. With `--verify` the ends take turns at the pages.
    async fn transfer(&self, lane: &Lane, pattern: Pattern, leg: &Leg<'_>) -> Result<()> {
        let (flags, Lane { connection, region, places, role }) = (&self.settings.flags, lane);
        let is_source = self.settings.sends() != flags.transfer.read;
        let pattern_of =
            |page| Pattern { number: pattern.number * places.len() as u64 + page, ..pattern };
        if flags.verify && is_source {
            for (page, place) in (0..).zip(places) {
                region.write(place * self.size, &pattern_of(page).to_vec(self.size)).await?;
            }
        }
        match role {
            Role::Initiator(ticket, pages) => {
                if flags.verify {
                    connection.recv().await?.ok_or(HungUp)?;
                }
                let start = if is_source { Connection::write } else { Connection::read };
                start(connection, ticket, region, pages).notify(pattern.number).await?;
                leg.meter.count_sent(places.len());
            }
            Role::Lender { .. } => {
                if flags.verify {
                    connection.send(()).await.map_err(verbline::Error::from)?;
                }
                let number = connection.notification().await?.ok_or(HungUp)?;
                ensure!(
                    leg.numbers.contains(&number),
                    "a notification of transfer {number} is not due"
                );
                leg.meter.count_received(places.len());
            }
        }
        if flags.verify && !is_source {
            let mut bytes = vec![0; self.size];
            for (page, place) in (0..).zip(places) {
                region.read(place * self.size, &mut bytes).await?;
                pattern_of(page).check(&bytes).context("--verify")?;
            }
        }
        Ok(())
    }
}
