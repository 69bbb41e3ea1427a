//! What two verbline ends tell each other of their settings.

use super::Settings;
use crate::cli::spelling;
use verbline::{Device, address::Mtu};

impl Settings {
    /// What two verbline ends must agree on.
    pub fn terms(&self, device: &Device, mtu: Mtu) -> Vec<(String, String)> {
        let flags = &self.flags;
        let switch = |on| if on { "on" } else { "off" }.to_owned();
        let length = match flags.duration {
            Some(duration) => format!("-D {}", duration.as_secs_f64()),
            None => format!("-n {}", flags.iters),
        };
        let sizes: Vec<_> = self.sizes(mtu).iter().map(usize::to_string).collect();
        // In the order in which a difference is worth telling, as one often causes later ones.
        let terms = [
            ("the test", self.test.name.to_owned()),
            ("the fabric", device.fabric().to_string()),
            ("-c", spelling(flags.connection)),
            ("the size", sizes.join(",")),
            ("the length", length),
            ("--warm-up", self.warm_up().to_string()),
            ("-q", flags.queue_pairs.to_string()),
            ("-b", switch(flags.bidirectional)),
            ("-A", spelling(flags.atomic_type)),
            ("--verify", switch(flags.verify)),
        ];
        terms.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}
