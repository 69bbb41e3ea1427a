//! Tasks on smol. It shares async-io with the default reactor, so there is nothing to set up.

mod support;

use verbline::Device;

fn main() -> verbline::Result<()> {
    smol::block_on(async {
        let device = Device::open_default()?;
        let (client, server) = support::connected_pair(&device).await?;

        let server = smol::spawn(support::echo(server));
        let client = smol::spawn(support::ping(client));
        let _open_until_both_are_done = (client.await?, server.await?);

        println!("{} round trips on {} under smol", support::ROUNDS, device.name());
        Ok(())
    })
}
