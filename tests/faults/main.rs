//! Faults with work in flight, on every layer of whichever device `tests/support` chooses.
//!
//! Each test runs in a process of its own, whose descriptors, threads, mappings and registrations
//! must afterwards be as they were.

#[path = "../support/mod.rs"]
mod support;

mod drops;
mod exit;
mod fork;
mod limits;
mod panics;
mod peers;
mod programs;
mod user_code;

use support::*;
use verbline::{Wait, info::FabricKind};

/// Opens what a process keeps from its first use on, and then counts.
async fn first_census() -> Outcome<Census> {
    // This starts async-io.
    _ = poll_once(&mut smol::Timer::after(PATIENCE));
    let census = Census::take();
    // Hosted pollers let go of everything before their drop returns.
    let ends = Ends::with(|builder| builder.hosted().wait(Wait::Spin));
    if ends.near.fabric() == FabricKind::Verbs && ends.near.capabilities().reliable_connected {
        // librdmacm opens each card for itself.
        ends.sides(&[Layer::Managed], Temper::Patient).await?;
    }
    drop(ends);
    Ok(census.retake_but_for_threads())
}

async fn without_leaks(body: impl AsyncFnOnce(&Census) -> Outcome) -> Outcome {
    let census = first_census().await?;
    body(&census).await?;
    census.returns("the test").await;
    Ok(())
}

fn run_alone(body: impl AsyncFnOnce(&Census) -> Outcome) {
    if in_own_process(None) {
        run(without_leaks(body));
    }
}
