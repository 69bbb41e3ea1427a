//! Tasks on tokio, with the poller waiting through tokio's own reactor.
//!
//! `cargo run --example runtime_tokio --features tokio`. Without the feature and the `reactor` line
//! it works all the same, through async-io's thread.

mod support;

use tokio::runtime::Handle;
use verbline::{Device, reactor};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::builder().reactor(reactor::Tokio::new(Handle::current())).open()?;
    let (client, server) = support::connected_pair(&device).await?;

    let server = tokio::spawn(support::echo(server));
    let client = tokio::spawn(support::ping(client));
    let _open_until_both_are_done = (client.await??, server.await??);

    println!("{} round trips on {} under tokio", support::ROUNDS, device.name());
    Ok(())
}
