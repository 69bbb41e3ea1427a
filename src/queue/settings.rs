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
