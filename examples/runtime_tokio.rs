//! Tasks on tokio. The poller waits in that runtime's own reactor, with nothing to set.
//!
//! `cargo run --example runtime_tokio`

mod support;

use verbline::Device;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::open_default()?;
    let (client, server) = support::connected_pair(&device).await?;

    let server = tokio::spawn(support::echo(server));
    let client = tokio::spawn(support::ping(client));
    let _open_until_both_are_done = (client.await??, server.await??);

    println!("{} round trips on {} under tokio", support::ROUNDS, device.name());
    Ok(())
}
