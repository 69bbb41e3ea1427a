//! Where in a window each one-sided request goes.

use crate::{payload::Pattern, settings::Settings};
use anyhow::Result;
use verbline::memory::RemoteWindow;

const CACHE_LINE: usize = 64;
/// Small requests cycle through one page, as perftest's do.
const PAGE: usize = 4096;
/// With `--verify` they cycle through more, since each slot is checked between two uses.
const VERIFIED_BYTES: usize = 512 << 10;

/// A window, cut into places for one message each.
#[derive(Clone, Copy, Debug)]
pub struct Slots {
    size: usize,
    stride: usize,
    count: usize,
}

impl Slots {
    pub fn new(settings: &Settings, size: usize) -> Self {
        let stride = size.max(1).next_multiple_of(CACHE_LINE);
        let bytes = match (settings.is_ping_pong(), settings.flags.verify) {
            (true, _) => 0,
            (false, false) => PAGE,
            (false, true) => VERIFIED_BYTES / settings.lanes(),
        };
        Self { size, stride, count: (bytes / stride).max(1) }
    }

    pub fn count(self) -> u64 {
        self.count as u64
    }

    /// The bytes that the window needs.
    pub fn len(self) -> usize {
        self.stride * (self.count - 1) + self.size
    }

    pub fn offset(self, pattern: Pattern) -> usize {
        (pattern.number % self.count()) as usize * self.stride
    }

    pub fn of(self, window: RemoteWindow, pattern: Pattern) -> Result<RemoteWindow> {
        Ok(window.slice(self.offset(pattern) as u64, self.size as u64)?)
    }
}
