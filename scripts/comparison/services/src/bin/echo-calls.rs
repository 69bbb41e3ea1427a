//! verbline's calls. Each has a deadline, as tarpc's and ruapc's have.

use anyhow::{Context, Result};
use bytes::Bytes;
use std::time::Duration;
use verbline::call::{Client, Server};
use verbline_services::{Caller, Options};

#[derive(Clone)]
struct Echo(Client, Bytes);

impl Caller for Echo {
    async fn call(&mut self) -> Result<usize> {
        Ok(self.0.call_copy(0, &self.1).await?.len())
    }
}

fn main() -> Result<()> {
    let device = |options: &Options| options.device()?.context("calls need a device");
    verbline_services::main(
        async |options| {
            let listener = device(options)?.listen(options.address).await?;
            let address = listener.local_addr();
            tokio::spawn(Server::new(async |request| Ok(request.into_body())).serve(listener));
            Ok(address)
        },
        async |options, address| {
            let client = Client::new(device(options)?.connect(address).await?);
            Ok(Echo(client.with_timeout(Duration::from_secs(10)), vec![0; options.size].into()))
        },
    )
}
