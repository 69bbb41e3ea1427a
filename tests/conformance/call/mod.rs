//! `Client` and `Server`.

mod ending;
mod failures;
mod leases;
mod limits;
mod replies;
mod violations;

use crate::support::*;
use futures::future::{Either, select};
use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};
use verbline::{
    call::{BoxError, Client, Request, Server},
    memory::Buffer,
};

/// The methods of [`Handlers::server`].
const ECHO: u32 = 0;
/// An echo once the gate is open.
const GATED: u32 = 1;
const NEVER: u32 = 2;
/// A [`pattern`] of as many bytes as the body's text says.
const PATTERN: u32 = 3;

/// What the handlers of a server have done, and the gate at which some wait.
struct Handlers {
    started: AtomicUsize,
    alive: AtomicUsize,
    most_alive: AtomicUsize,
    gate: smol::lock::Semaphore,
}

struct Alive(Arc<Handlers>);

impl Drop for Alive {
    fn drop(&mut self) {
        self.0.alive.fetch_sub(1, SeqCst);
    }
}

impl Handlers {
    fn server() -> (Server, Arc<Self>) {
        let (started, alive, most_alive) = Default::default();
        let handlers =
            Arc::new(Self { started, alive, most_alive, gate: smol::lock::Semaphore::new(0) });
        let shared = handlers.clone();
        (Server::new(move |request| shared.clone().handle(request)), handlers)
    }

    async fn handle(self: Arc<Self>, request: Request) -> Result<Buffer, BoxError> {
        self.most_alive.fetch_max(self.alive.fetch_add(1, SeqCst) + 1, SeqCst);
        let _alive = Alive(self.clone());
        self.started.fetch_add(1, SeqCst);
        match request.method() {
            GATED => self.gate.acquire().await.forget(),
            NEVER => std::future::pending().await,
            PATTERN => {
                let len = str::from_utf8(request.body())?.parse()?;
                return Ok(patterned(request.pool(), 0, len).await?);
            }
            _ => {}
        }
        Ok(request.into_body())
    }

    async fn until_alive(&self, count: usize) {
        eventually(&format!("{count} handlers are alive"), || self.alive.load(SeqCst) == count)
            .await;
    }
}

/// A client on the near end, and the task in which `server` serves it on the far one.
async fn connect(
    ends: &Ends,
    server: &Server,
) -> Outcome<(Client, smol::Task<verbline::Result<()>>)> {
    let (near, far) = ends.connections().await?;
    Ok((Client::new(near), smol::spawn(server.serve_connection(far))))
}

/// Does `work`, and meanwhile polls `pending`, which must not end.
async fn during<T>(pending: impl Future + Unpin, work: impl Future<Output = T>) -> T {
    match select(pending, pin!(work)).await {
        Either::Left(_) => panic!("a call has ended too early"),
        Either::Right((value, _)) => value,
    }
}
