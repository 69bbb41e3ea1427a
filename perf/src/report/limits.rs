//! `-w` and `-y`: the least bandwidth and message rate with which a run passes.

use crate::{measure::Bandwidth, settings::Settings};
use anyhow::{Result, bail};

/// The best averages of any size so far: in the table's unit, and in million messages a second.
#[derive(Debug, Default)]
pub struct Best {
    bandwidth: f64,
    message_rate: f64,
}

impl Best {
    pub fn add(&mut self, settings: &Settings, result: &Bandwidth) {
        let bandwidth = result.average_bytes() / Bandwidth::unit(settings.flags.report_gbits);
        self.bandwidth = self.bandwidth.max(bandwidth);
        self.message_rate = self.message_rate.max(result.rate / 1e6);
    }

    pub fn check(&self, settings: &Settings) -> Result<()> {
        let output = &settings.flags.output;
        for (figure, best, flag, limit) in [
            ("bandwidth", self.bandwidth, "-w", output.limit_bw),
            ("message rate", self.message_rate, "-y", output.limit_msgrate),
        ] {
            // As in perftest, an end that only lends its memory is not judged.
            if let Some(limit) = limit.filter(|&limit| best < limit && !settings.is_passive()) {
                bail!("the {figure} of {best:.6} is below the limit of {flag} {limit}");
            }
        }
        Ok(())
    }
}
