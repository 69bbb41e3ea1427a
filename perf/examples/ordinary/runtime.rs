//! What the program needs of tokio or smol.

use anyhow::Result;
use futures::{FutureExt, future::RemoteHandle};
use std::time::Duration;
use tokio::runtime::Builder;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Runtime {
    Tokio,
    Smol,
}

impl Runtime {
    pub fn block_on(
        self,
        workers: Option<usize>,
        main: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        if self == Self::Smol {
            return smol::block_on(main);
        }
        let mut builder = if workers == Some(0) {
            Builder::new_current_thread()
        } else {
            Builder::new_multi_thread()
        };
        if let Some(workers @ 1..) = workers {
            builder.worker_threads(workers);
        }
        builder.enable_all().build()?.block_on(main)
    }

    pub fn detach(self, task: impl Future<Output: Send> + Send + 'static) {
        match self {
            Self::Tokio => drop(tokio::spawn(task.map(drop))),
            Self::Smol => smol::spawn(task.map(drop)).detach(),
        }
    }

    pub fn spawn<T: Send + 'static>(
        self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> RemoteHandle<T> {
        let (task, handle) = task.remote_handle();
        self.detach(task);
        handle
    }

    /// Sleeps for about a millisecond.
    pub async fn pause(self) {
        match self {
            // Its timer rounds up to the next millisecond.
            Self::Tokio => tokio::time::sleep(Duration::from_micros(1)).await,
            Self::Smol => drop(smol::Timer::after(Duration::from_millis(1)).await),
        }
    }
}
