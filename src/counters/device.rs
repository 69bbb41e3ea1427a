use super::card::CardCounters;
use crate::{
    Device, PollerCounters,
    connection::{self, PathCounters},
    info::FabricKind,
    memory::PoolUsage,
};
use std::path::Path;

/// What a [`Device`] has done since it was opened, with the siblings over which it has spread its
/// connections.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceCounters {
    /// The sum of their pollers'.
    pub poller: PollerCounters,
    /// The sum of their pools'.
    pub pool: PoolUsage,
    /// One for each card or fabric that has carried a connection.
    pub paths: Vec<PathCounters>,
}

impl Device {
    /// What it has done so far. It looks at each connection, under its poller's lock.
    pub fn counters(&self) -> DeviceCounters {
        let (poller, pool) = (self.poller().counters(), self.pool().usage());
        let mut all = DeviceCounters { poller, pool, paths: connection::path_counters(self) };
        for shard in self.shards() {
            all.add(shard.poller().counters(), shard.pool().usage());
            connection::path_counters(&shard).into_iter().for_each(|path| all.add_path(path));
        }
        all
    }

    /// What its cards have counted, port by port. It reads files in sysfs, for which a driver may ask
    /// the card's firmware, and so can take milliseconds.
    pub fn card_counters(&self) -> Vec<CardCounters> {
        let members = self.seam().each_member().map(|(_, member)| member.info());
        let cards = members.filter(|info| info.fabric == FabricKind::Verbs);
        let ports = cards.flat_map(|card| card.ports.iter().map(|port| (&card.name, port.number)));
        ports.map(|(card, port)| CardCounters::read(Path::new("/sys"), card, port)).collect()
    }
}

/// Adds the named fields. Each must be named, so that a new one is not forgotten.
macro_rules! add {
    ($type:ident { $($field:ident),+ $(; $($other:ident),+)? }: $sum:expr, $more:expr) => {{
        let $type { $($field,)+ $($($other: _,)+)? } = $more;
        $($sum.$field += $field;)+
    }};
}

impl DeviceCounters {
    fn add(&mut self, poller: PollerCounters, pool: PoolUsage) {
        add!(PollerCounters { requests, receives, doorbells, receive_doorbells, completions, sleeps }:
            self.poller, poller);
        add!(PoolUsage { limit, registered, in_use, overflows }: self.pool, pool);
    }

    fn add_path(&mut self, path: PathCounters) {
        let Some(sum) = self.paths.iter_mut().find(|sum| sum.device == path.device) else {
            return self.paths.push(path);
        };
        add!(PathCounters {
            connections, taken, left, fallbacks, frames_resent,
            messages_sent, bytes_sent, messages_received, bytes_received; fabric, device
        }: sum, path);
    }
}
