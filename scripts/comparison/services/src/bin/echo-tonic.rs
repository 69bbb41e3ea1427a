//! tonic's unary calls with its default settings, on TCP or on verbline.

#[path = "../../../../../http/tests/support/grpc.rs"]
mod grpc;

use anyhow::Result;
use bytes::Bytes;
use tonic::transport::{Channel, Endpoint, Server, server::TcpIncoming};
use verbline_http::{Connector, Listener};
use verbline_services::Caller;

#[derive(Clone)]
struct Calls(Channel, Bytes);

impl Caller for Calls {
    async fn call(&mut self) -> Result<usize> {
        Ok(grpc::call(self.0.clone(), self.1.clone()).await?.len())
    }
}

fn main() -> Result<()> {
    verbline_services::main(
        async |options| {
            let echo = grpc::service(async |request| request.into_inner());
            let Some(device) = options.device()? else {
                // `Server::serve` turns Nagle's algorithm off too.
                let listener = TcpIncoming::bind(options.address)?.with_nodelay(Some(true));
                let address = listener.local_addr()?;
                tokio::spawn(Server::builder().serve_with_incoming(echo, listener));
                return Ok(address);
            };
            let listener = Listener::from(device.listen(options.address).await?);
            let address = listener.local_addr()?;
            tokio::spawn(Server::builder().serve_with_incoming(echo, listener));
            Ok(address)
        },
        async |options, address| {
            let endpoint = Endpoint::from_shared(format!("http://{address}"))?;
            let channel = match options.device()? {
                Some(it) => endpoint.connect_with_connector(Connector::from(it.connection())).await,
                None => endpoint.connect().await,
            };
            Ok(Calls(channel?, vec![0; options.size].into()))
        },
    )
}
