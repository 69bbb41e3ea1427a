//! What the whole process holds. Only a test [in its own process](super::in_own_process) can count.

use super::{PATIENCE, pause};
use std::{
    fs,
    time::{Duration, Instant},
};

#[derive(Debug, PartialEq)]
pub struct Census {
    /// What each is open on. A pool holds one until its last buffer is back.
    descriptors: Vec<String>,
    /// Rings, arenas and queues that are shared with a peer or the kernel.
    shared_mappings: Vec<String>,
    /// Registered memory.
    pinned: String,
    standin_objects: Option<usize>,
    threads: usize,
}

impl Census {
    pub fn take() -> Self {
        let read = |path| fs::read_to_string(path).unwrap();
        let list = |path| fs::read_dir(path).unwrap().flatten().map(|entry| entry.path());
        let targets = list("/proc/self/fd").filter_map(|path| fs::read_link(path).ok());
        let mut descriptors: Vec<_> = targets.map(|path| path.display().to_string()).collect();
        // A thread that has sent a batch on net keeps its ring until it ends.
        let is_ring = |name: &str| name.contains("[io_uring]");
        descriptors.retain(|name| !is_ring(name));
        descriptors.sort();
        let (maps, status) = (read("/proc/self/maps"), read("/proc/self/status"));
        let shared = maps.lines().filter(|line| line.contains("-s ") && !is_ring(line));
        Self {
            descriptors,
            shared_mappings: shared.map(str::to_owned).collect(),
            pinned: status.lines().filter(|line| line.starts_with("VmPin")).collect(),
            standin_objects: super::standin::is_in_use().then(super::standin::live_objects),
            threads: list("/proc/self/task").count(),
        }
    }

    /// Counts anew all but the threads.
    pub fn retake_but_for_threads(self) -> Self {
        Self { threads: self.threads, ..Self::take() }
    }

    pub fn descriptors(&self) -> usize {
        // One was the listing's own.
        self.descriptors.len() - 1
    }

    /// Waits until all is as it was.
    pub async fn returns(&self, after: impl std::fmt::Debug) {
        self.wait(after, |now| now).await;
    }

    /// The same but for the threads, as those for blocking calls linger for a moment.
    pub async fn returns_but_for_threads(&self, after: impl std::fmt::Debug) {
        self.wait(after, |now| Self { threads: self.threads, ..now }).await;
    }

    async fn wait(&self, after: impl std::fmt::Debug, adjust: impl Fn(Self) -> Self) {
        let start = Instant::now();
        loop {
            let now = adjust(Self::take());
            if now == *self {
                return;
            }
            assert!(start.elapsed() < PATIENCE / 3, "after {after:?}: {now:?}\nat first: {self:?}");
            pause(if start.elapsed() < Duration::from_millis(20) { 1 } else { 20 }).await;
        }
    }
}
