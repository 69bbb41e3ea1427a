//! Threads for calls that block. They exist only while there is such work, and a moment longer.
//!
//! The `blocking` crate would not do. Its pool is global, so in a forked child it counts on threads
//! that stayed in the parent, and a job may never run. Here a child starts a thread for each job.

use crate::sync::Process;
use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError},
    thread,
    time::Duration,
};

/// Each call may wait for seconds for a host that is absent. Beyond so many, calls wait their turn.
const MOST_THREADS: usize = 256;
const LINGER: Duration = Duration::from_millis(100);

/// A job that runs when it is dropped, because somebody waits for it even if no thread takes it.
pub(crate) struct MustRun(pub Option<Box<dyn FnOnce() + Send>>);

impl Drop for MustRun {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|job| job());
    }
}

struct ThreadPool {
    jobs: VecDeque<MustRun>,
    threads: usize,
    idle: usize,
}

static POOL: Mutex<ThreadPool> =
    Mutex::new(ThreadPool { jobs: VecDeque::new(), threads: 0, idle: 0 });
static JOB_CAME: Condvar = Condvar::new();

fn pool() -> MutexGuard<'static, ThreadPool> {
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

fn start_thread(body: impl FnOnce() + Send + 'static) -> bool {
    thread::Builder::new().name("verbline-block".into()).spawn(body).is_ok()
}

pub(super) fn spawn(job: Box<dyn FnOnce() + Send>) {
    static FIRST_USER: OnceLock<Process> = OnceLock::new();
    let job = MustRun(Some(job));
    if !FIRST_USER.get_or_init(Process::current).is_current() {
        // The pool's threads, and perhaps the holder of its lock, are in the parent.
        start_thread(move || drop(job));
        return;
    }
    let mut pool = pool();
    if pool.jobs.len() >= pool.idle && pool.threads < MOST_THREADS && start_thread(serve) {
        pool.threads += 1;
    }
    if pool.threads == 0 {
        drop(pool);
        return drop(job);
    }
    pool.jobs.push_back(job);
    JOB_CAME.notify_one();
}

fn serve() {
    loop {
        let mut pool = pool();
        pool.idle += 1;
        let waited = JOB_CAME.wait_timeout_while(pool, LINGER, |pool| pool.jobs.is_empty());
        let (mut pool, _) = waited.unwrap_or_else(PoisonError::into_inner);
        pool.idle -= 1;
        let Some(job) = pool.jobs.pop_front() else { return pool.threads -= 1 };
        drop(pool);
        // A panic has been reported by the hook, and the count of threads must stay true.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(job)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::{Arc, Barrier, mpsc};

    #[test]
    fn jobs_that_block_hold_up_no_other() {
        let (done, finished) = mpsc::channel();
        let together = Arc::new(Barrier::new(8));
        for serial in 0..2 * MOST_THREADS {
            let (done, together) = (done.clone(), together.clone());
            spawn(Box::new(move || {
                if serial < 8 {
                    together.wait();
                }
                done.send(()).unwrap();
            }));
        }
        for _ in 0..2 * MOST_THREADS {
            finished.recv_timeout(Duration::from_secs(60)).unwrap();
        }
    }
}
