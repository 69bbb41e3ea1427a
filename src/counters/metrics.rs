//! Counters through the `metrics` crate. They are copied there on request, so that no message pays
//! for a recorder.

use super::{card::CardCounters, device::DeviceCounters};
use crate::{
    Device, PollerCounters,
    connection::{ConnectionCounters, PathCounters},
    endpoint::EndpointCounters,
    memory::PoolUsage,
    poller::Waiting,
    queue::QueuePairCounters,
};
use metrics::{Label, counter, gauge};
use std::{
    convert::Infallible,
    future::poll_fn,
    time::{Duration, Instant},
};

/// The user's labels, and then ours.
fn labels(own: &[(&str, &str)], more: &[(&str, &str)]) -> Vec<Label> {
    own.iter()
        .chain(more)
        .map(|&(key, value)| Label::new(key.to_owned(), value.to_owned()))
        .collect()
}

/// Records each field under its own name. Each must be named, so that a new one is not forgotten.
macro_rules! record {
    ($prefix:literal, $labels:expr, $type:ident = $value:expr;
     counters: $($counter:ident)*; gauges: $($gauge:ident)*; $(others: $($other:ident)*)?) => {{
        let (labels, $type { $($counter,)* $($gauge,)* $($($other: _,)*)? }) = ($labels, $value);
        $(counter!(concat!("verbline_", $prefix, "_", stringify!($counter), "_total"), labels.clone())
            .absolute(*$counter);)*
        $(gauge!(concat!("verbline_", $prefix, "_", stringify!($gauge)), labels.clone())
            .set(*$gauge as f64);)*
    }};
}

impl Device {
    /// [Records](DeviceCounters::record) its counters and its [cards'](CardCounters::record) now, and
    /// again after each `period`, with the label `device`. Spawn it: it never returns, and keeps the
    /// device open. Needs the feature `metrics`.
    ///
    /// ```
    /// let device = verbline::Device::open_default()?;
    /// let _publishing = smol::spawn(device.publish_metrics(std::time::Duration::from_secs(5)));
    /// # Ok::<(), verbline::Error>(())
    /// ```
    ///
    /// # Cancel safety
    /// Cancelling leaves the metrics at their last values.
    pub fn publish_metrics(&self, period: Duration) -> impl Future<Output = Infallible> + use<> {
        let (device, period) = (self.clone(), period.max(Duration::from_millis(1)));
        async move {
            let mut waiting = Waiting::in_background(&*device.poller().0);
            loop {
                device.counters().record(&[("device", device.name())]);
                device.card_counters().iter().for_each(|card| card.record(&[]));
                let next = Instant::now().checked_add(period);
                poll_fn(|cx| waiting.poll(cx, |core| next.filter(|&at| core.io.is_past(at)))).await;
            }
        }
    }
}

impl DeviceCounters {
    /// Sets the metrics `verbline_poller_*`, `verbline_pool_*` and `verbline_path_*` with these
    /// labels. A path has `fabric` and `path` too. Needs the feature `metrics`.
    pub fn record(&self, own_labels: &[(&str, &str)]) {
        record!("poller", labels(own_labels, &[]), PollerCounters = &self.poller;
            counters: requests receives doorbells receive_doorbells completions sleeps; gauges: ;);
        record!("pool", labels(own_labels, &[]), PoolUsage = &self.pool;
            counters: overflows; gauges: limit registered in_use;);
        for path in &self.paths {
            let names = [("fabric", path.fabric.name()), ("path", &path.device)];
            record!("path", labels(own_labels, &names), PathCounters = path;
                counters: taken left fallbacks frames_resent
                    messages_sent bytes_sent messages_received bytes_received;
                gauges: connections; others: fabric device);
        }
    }
}

impl CardCounters {
    /// Sets the metric `verbline_card_total` with these labels and `card`, `port` and `counter`. Needs
    /// the feature `metrics`.
    pub fn record(&self, own_labels: &[(&str, &str)]) {
        let port = self.port.to_string();
        for (name, &value) in &self.values {
            let names = [("card", &*self.device), ("port", &port), ("counter", name)];
            counter!("verbline_card_total", labels(own_labels, &names)).absolute(value);
        }
    }
}

impl ConnectionCounters {
    /// Sets the metrics `verbline_connection_*` with these labels. Needs the feature `metrics`.
    pub fn record(&self, own_labels: &[(&str, &str)]) {
        record!("connection", labels(own_labels, &[]), Self = self;
            counters: messages_sent bytes_sent messages_received bytes_received requests doorbells
                credit_waits path_changes fallbacks frames_resent;
            gauges: pool_bytes;);
    }
}

impl QueuePairCounters {
    /// Sets the metrics `verbline_queue_pair_*` with these labels. Needs the feature `metrics`.
    pub fn record(&self, own_labels: &[(&str, &str)]) {
        record!("queue_pair", labels(own_labels, &[]), Self = self;
            counters: requests request_bytes doorbells messages_received bytes_received;
            gauges: outstanding unread;);
    }
}

impl EndpointCounters {
    /// Sets the metrics `verbline_endpoint_*` with these labels. Needs the feature `metrics`.
    pub fn record(&self, own_labels: &[(&str, &str)]) {
        record!("endpoint", labels(own_labels, &[]), Self = self;
            counters: messages_sent messages_received large_direct large_in_pieces packets_sent
                data_packets_sent packets_resent packets_received junk_packets repeated_packets
                foreign_packets refused_packets;
            gauges: peers unexpected_bytes;);
    }
}
