//! ruapc on TCP with its default format, MessagePack, in which a text is one run of bytes.

use ruapc::{Client, Context, Endpoint, Result, Router, Server, SocketPoolConfig};
use std::sync::Arc;
use verbline_services::Caller;

#[derive(Clone, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
struct Body(String);

#[ruapc::service]
trait Echo {
    async fn echo(&self, context: &Context, body: &Body) -> Result<String>;
}

struct Handler;

impl Echo for Handler {
    async fn echo(&self, _: &Context, body: &Body) -> Result<String> {
        Ok(body.0.clone())
    }
}

#[derive(Clone)]
struct Calls(Client, Context, Body);

impl Caller for Calls {
    async fn call(&mut self) -> anyhow::Result<usize> {
        Ok(self.0.echo(&self.1, &self.2).await?.len())
    }
}

fn main() -> anyhow::Result<()> {
    let config = SocketPoolConfig::default();
    verbline_services::main(
        async |options| {
            let mut router = Router::default();
            Echo::ruapc_export(Arc::new(Handler), &mut router);
            // It serves for as long as the process lives.
            let server = Box::leak(Box::new(Server::create(router, &config)?));
            Ok(server.listen(options.address).await?)
        },
        async |options, address| {
            let context = Context::create(&config)?.with_endpoint(Endpoint::tcp([address])?);
            Ok(Calls(Client::default(), context, Body("x".repeat(options.size))))
        },
    )
}
