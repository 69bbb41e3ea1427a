//! tarpc on TCP with bincode, and with Nagle's algorithm off.

use anyhow::Result;
use bytes::Bytes;
use futures::StreamExt;
use tarpc::{
    client, context,
    serde_transport::Transport,
    server::{BaseChannel, Channel},
    tokio_serde::formats::Bincode,
};
use tokio::net::{TcpListener, TcpStream};
use verbline_services::Caller;

#[tarpc::service]
trait Echo {
    async fn echo(body: Bytes) -> Bytes;
}

#[derive(Clone)]
struct Handler;

impl Echo for Handler {
    async fn echo(self, _: context::Context, body: Bytes) -> Bytes {
        body
    }
}

#[derive(Clone)]
struct Calls(EchoClient, Bytes);

impl Caller for Calls {
    async fn call(&mut self) -> Result<usize> {
        Ok(self.0.echo(context::current(), self.1.clone()).await?.len())
    }
}

async fn serve(listener: TcpListener) -> Result<()> {
    let (stream, _) = listener.accept().await?;
    stream.set_nodelay(true)?;
    let channel = BaseChannel::with_defaults(Transport::from((stream, Bincode::default())));
    // As ours do, the handlers share their connection's task.
    channel.execute(Handler.serve()).for_each_concurrent(None, |call| call).await;
    Ok(())
}

fn main() -> Result<()> {
    verbline_services::main(
        async |options| {
            let listener = TcpListener::bind(options.address).await?;
            let address = listener.local_addr()?;
            tokio::spawn(serve(listener));
            Ok(address)
        },
        async |options, address| {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            let transport = Transport::from((stream, Bincode::default()));
            let client = EchoClient::new(client::Config::default(), transport).spawn();
            Ok(Calls(client, vec![0; options.size].into()))
        },
    )
}
