//! A device for the fuzz checks that run a whole protocol.

use super::Device;
use crate::fuzz_input::poll_once;
use std::{
    pin::pin,
    time::{Duration, Instant},
};

/// It has a small pool, and does nothing unless it is turned.
pub(crate) fn open() -> Device {
    Device::builder().name("shm").pool_limit(8 << 20).hosted().open().unwrap()
}

/// Lets what is under way get a few steps further.
pub(crate) fn turn(device: &Device) {
    for _ in 0..3 {
        device.poller().turn(64);
        // The turn after an arming also serves the driver's sockets.
        _ = device.poller().arm();
    }
}

pub(crate) fn turn_until<T>(device: &Device, what: &str, mut it: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    // Counting turns too spares a process that was stopped for a while.
    for turns in 0.. {
        if let Some(found) = it() {
            return found;
        }
        if turns > 10_000 && start.elapsed() > Duration::from_secs(20) {
            break;
        }
        turn(device);
    }
    panic!("it never happened that {what}");
}

pub(crate) fn finish<F: Future>(device: &Device, future: F) -> F::Output {
    let mut future = pin!(future);
    turn_until(device, "a call ended", || poll_once(future.as_mut()))
}

pub(crate) fn assert_all_buffers_return(device: &Device) {
    turn_until(device, "all buffers came back", || {
        (device.pool().usage().in_use == 0).then_some(())
    });
}
