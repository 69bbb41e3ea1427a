//! The executors and reactors that `--runtime` chooses among.

use anyhow::Result;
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
        let device = match self {
            Self::BlockOn => builder.hosted(),
            Self::Futures | Self::Smol => builder,
            Self::Spin => builder.reactor(reactor::Spin::default()),
        }
        .open()?;
        let work = Box::pin(work(&device));
        match self {
            Self::BlockOn => device.poller().block_on(work),
            Self::Smol => async_io::block_on(work),
            Self::Futures | Self::Spin => futures_executor::block_on(work),
        }
    }
}
