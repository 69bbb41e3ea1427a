//! Checking settings against a device.

use super::transport::{Transport, is_datagram};
use crate::{Device, Error, Result, fabric::GRH_LEN, qp::RingSettings};
use std::ops::RangeInclusive;

pub(crate) fn check_range(
    device: &Device,
    name: &str,
    value: usize,
    range: RangeInclusive<usize>,
) -> Result<usize> {
    if range.contains(&value) {
        return Ok(value);
    }
    let (device, (least, most)) = (device.name(), range.into_inner());
    Err(Error::invalid(format!("{name} is {value}, but {device} takes {least} to {most}")))
}

/// InfiniBand's code for a static rate in Mb/s.
pub(super) fn static_rate_code(rate: u32) -> Result<u8> {
    /// In the order of their codes, from 2.
    const RATES: [u32; 23] = [
        2_500, 10_000, 30_000, 5_000, 20_000, 40_000, 60_000, 80_000, 120_000, 14_000, 56_000,
        112_000, 168_000, 25_000, 100_000, 200_000, 300_000, 28_000, 50_000, 400_000, 600_000,
        800_000, 1_200_000,
    ];
    (2..).zip(RATES).find_map(|(code, known)| (known == rate).then_some(code)).ok_or_else(|| {
        let mut rates = RATES;
        rates.sort_unstable();
        Error::invalid(format!("the static rate is {rate} Mb/s, but must be one of {rates:?}"))
    })
}

pub(super) fn ring_settings<T: Transport>(
    device: &Device,
    size: usize,
    depth: usize,
    refill_batch: Option<usize>,
) -> Result<RingSettings> {
    let refill = refill_batch.unwrap_or((depth / 4).clamp(1, 32));
    Ok(RingSettings {
        is_vital: false,
        // A posted buffer is never empty, so a ring for empty messages has a byte to spare.
        size: size.saturating_add(if is_datagram::<T>() { GRH_LEN } else { 0 }).max(1),
        depth,
        refill: Some(check_range(device, "refill batch", refill, 1..=depth)?),
    })
}
