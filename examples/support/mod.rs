//! What the examples have in common, so that each shows only its own subject.

#![allow(dead_code, reason = "no example uses all of it")]

use std::process::ExitCode;
use verbline::{
    Device, ErrorKind, Result,
    queue::{QueuePair, Rc},
};

pub const ROUNDS: u32 = 100;

/// Two RC queue pairs of `device` that are connected to each other.
pub async fn connected_pair(device: &Device) -> Result<(QueuePair<Rc>, QueuePair<Rc>)> {
    let builder = device.queue_pair::<Rc>().receive_ring(4096).receive_depth(32);
    let (left, right) = (builder.build()?, builder.build()?);
    left.connect(&right.address()).await?;
    right.connect(&left.address()).await?;
    Ok((left, right))
}

/// Sends each of [`ROUNDS`] messages back in the buffer that it came in.
pub async fn echo(pair: QueuePair<Rc>) -> Result<QueuePair<Rc>> {
    for _ in 0..ROUNDS {
        pair.send(pair.recv().await?.into_buffers()).await?;
    }
    Ok(pair)
}

/// Sends [`ROUNDS`] numbers and checks that each comes back.
pub async fn ping(pair: QueuePair<Rc>) -> Result<QueuePair<Rc>> {
    for round in 0..ROUNDS {
        let number = round.to_le_bytes();
        pair.send(pair.device().pool().copy_from_slice(&number).await?).await?;
        assert_eq!(*pair.recv().await?, number);
    }
    Ok(pair)
}

/// Prints a failure. The status is 77 if this device or user cannot run the example.
pub fn exit_code(outcome: Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("{error}");
    let cannot_run = matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::PermissionDenied);
    ExitCode::from(if cannot_run { 77 } else { 1 })
}
