//! The executors and reactors that `--runtime` chooses among.

use anyhow::{Context, Result};
use clap::ValueEnum;
use verbline::{Device, DeviceBuilder, reactor};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Runtime {
    /// The poller's own block_on
    BlockOn,
    /// futures' executor, woken by async-io's thread
    Futures,
    /// smol's block_on, which runs async-io itself
    #[value(alias = "async-io")]
    Smol,
    /// tokio's runtime on one thread, with its own reactor
    Tokio,
    /// futures' executor, woken by a thread that waits in io_uring
    #[value(alias = "io_uring")]
    IoUring,
    /// futures' executor, woken by the progress thread
    #[value(alias = "progress-thread")]
    Thread,
    /// futures' executor, with nothing to sleep on
    Spin,
}

impl Runtime {
    /// Opens the device for this runtime, and runs `work` on it.
    pub fn run(
        self,
        builder: DeviceBuilder,
        work: impl AsyncFnOnce(&Device) -> Result<()>,
    ) -> Result<()> {
        let mut tokio = None;
        let builder = match self {
            Self::BlockOn => builder.hosted(),
            Self::Futures | Self::Smol => builder.reactor(reactor::AsyncIo::new()),
            Self::Tokio => {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build();
                let runtime = tokio.insert(runtime.context("cannot start tokio")?);
                builder.reactor(reactor::Tokio::new(runtime.handle().clone()))
            }
            Self::IoUring => builder.reactor(reactor::IoUring::new()),
            Self::Thread => builder.reactor(reactor::ProgressThread::new()),
            Self::Spin => builder.reactor(reactor::Spin::new()),
        };
        let device = builder.open()?;
        let work = Box::pin(work(&device));
        match (self, &tokio) {
            (_, Some(tokio)) => tokio.block_on(work),
            (Self::BlockOn, _) => device.poller().block_on(work),
            (Self::Smol, _) => async_io::block_on(work),
            _ => futures_executor::block_on(work),
        }
    }
}
