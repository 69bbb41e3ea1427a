//! A small RPC service. Each client makes many calls at once on one connection, and the replies
//! come back in any order, matched by an id.
//!
//! A request is an id, a method's byte and its argument. A reply is the id and the result.

use bytes::{Buf, BufMut};
use futures::{StreamExt, TryStreamExt, channel::oneshot, future::try_join_all, try_join};
use smol::{Timer, future::FutureExt};
use std::{
    collections::HashMap,
    io,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};
use verbline::{Connection, Device, Listener, memory::Buffer};

/// Returns its argument.
const ECHO: u8 = 0;
/// Returns as many zeros as its argument says.
const ZEROS: u8 = 1;
/// Never returns.
const IGNORE: u8 = 2;

const CLIENTS: u32 = 4;
const CALLS_AT_ONCE: usize = 64;
const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> io::Result<()> {
    smol::block_on(async {
        let device = Device::open_default()?;
        let listener = device.listen("127.0.0.1:0").await?;
        let address = listener.local_addr();
        let (stop, stopped) = oneshot::channel::<()>();
        let server = smol::spawn(serve(listener, stopped));

        let clients = (0..CLIENTS).map(|number| {
            let device = device.clone();
            smol::spawn(async move {
                let client = Client::new(device.connect(address).await?);
                try_join!(client.route_replies(), make_calls(&client, number))
            })
        });
        try_join_all(clients).await?;

        drop(stop);
        server.await?;
        println!("{CLIENTS} clients were served on {}", device.name());
        Ok(())
    })
}

/// Accepts clients until `stop`, and then waits for those that it has.
async fn serve(listener: Listener, stop: impl Future) -> io::Result<()> {
    let sessions = listener.take_until(stop).try_for_each_concurrent(None, async |connection| {
        // One client's failure is not the service's.
        if let Err(error) = smol::spawn(session(connection)).await {
            eprintln!("dropped a client: {error}");
        }
        Ok(())
    });
    Ok(sessions.await?)
}

/// Answers until the client has ended its stream and has every reply.
async fn session(connection: Connection) -> io::Result<()> {
    // While all places are taken nothing is read, and so the client's sends wait.
    let requests = connection.messages().err_into();
    requests.try_for_each_concurrent(CALLS_AT_ONCE, |request| answer(&connection, request)).await?;
    Ok(connection.close().await?)
}

async fn answer(connection: &Connection, mut request: Buffer) -> io::Result<()> {
    let pool = connection.device().pool();
    let id = pool.copy_from_slice(&request.try_get_u64()?.to_be_bytes()).await?;
    let result = match request.try_get_u8()? {
        ECHO => request,
        ZEROS => {
            let len = request.try_get_u32()? as usize;
            let mut zeros = pool.alloc(len).await?;
            zeros.resize(len, 0);
            zeros
        }
        IGNORE => return Ok(()),
        _ => return Err(io::Error::new(io::ErrorKind::InvalidData, "there is no such method")),
    };
    Ok(connection.send((id, result)).await?)
}

struct Client {
    connection: Connection,
    next_id: AtomicU64,
    waiting: Mutex<HashMap<u64, oneshot::Sender<Buffer>>>,
}

/// Forgets a call however it ends, also if it is cancelled.
struct Call<'a>(&'a Client, u64);

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.0.waiting.lock().unwrap().remove(&self.1);
    }
}

impl Client {
    fn new(connection: Connection) -> Self {
        Self { connection, next_id: AtomicU64::new(0), waiting: Mutex::default() }
    }

    async fn call(&self, method: u8, argument: &[u8], timeout: Duration) -> io::Result<Buffer> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (sender, reply) = oneshot::channel();
        self.waiting.lock().unwrap().insert(id, sender);
        let _call = Call(self, id);
        let exchange = async {
            let mut request = self.connection.device().pool().alloc(9 + argument.len()).await?;
            request.put_u64(id);
            request.put_u8(method);
            request.put_slice(argument);
            self.connection.send(request).await?;
            reply.await.map_err(io::Error::other)
        };
        let expiry = async {
            Timer::after(timeout).await;
            Err(io::ErrorKind::TimedOut.into())
        };
        // Giving up is safe at each await: a request is sent whole or not at all.
        exchange.or(expiry).await
    }

    /// Hands each reply to its call, until the server has ended its stream.
    async fn route_replies(&self) -> io::Result<()> {
        while let Some(mut reply) = self.connection.recv().await? {
            let id = reply.try_get_u64()?;
            // The reply to a call that has timed out finds nobody.
            if let Some(call) = self.waiting.lock().unwrap().remove(&id) {
                let _ = call.send(reply);
            }
        }
        Ok(())
    }
}

async fn make_calls(client: &Client, number: u32) -> io::Result<()> {
    let echoes = (0..20).map(async |call| {
        let text = format!("call {call} of client {number}");
        assert_eq!(client.call(ECHO, text.as_bytes(), PATIENCE).await?, text);
        io::Result::Ok(())
    });
    try_join_all(echoes).await?;

    let ignored = client.call(IGNORE, b"", Duration::from_millis(10)).await;
    assert_eq!(ignored.unwrap_err().kind(), io::ErrorKind::TimedOut);

    let large = client.call(ZEROS, &300_000u32.to_be_bytes(), PATIENCE).await?;
    assert_eq!(large, vec![0; 300_000]);

    // The server sends what replies it still owes, and then closes.
    Ok(client.connection.shutdown().await?)
}
