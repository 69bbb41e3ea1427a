//! The counts that a workload reports.

use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

#[derive(Default)]
pub struct Tally {
    pub sessions: AtomicU64,
    pub messages: AtomicU64,
    pub bytes: AtomicU64,
    pub cancelled: AtomicU64,
}

impl Tally {
    pub fn note_checked(&self, len: usize) {
        self.messages.fetch_add(1, Relaxed);
        self.bytes.fetch_add(len as u64, Relaxed);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [sessions, messages, cancelled] =
            [&self.sessions, &self.messages, &self.cancelled].map(|count| count.load(Relaxed));
        write!(f, "{sessions} sessions, {messages} messages checked, {cancelled} calls cancelled")
    }
}
