//! Sessions on connections and on endpoints, where a send that is cancelled has sent nothing.

use super::{
    choices::{Choices, LARGEST},
    ends::Ends,
    stream::Stream,
    tasks::{Task, run_tasks},
};
use anyhow::{Context, Result, ensure};
use async_io::Timer;
use futures_util::future::{Either, select, try_join};
use std::time::Duration;
use verbline::{
    Connection, Endpoint, Error, Listener,
    endpoint::{Filter, Peer},
    memory::{Buffer, Pool},
};

/// What lives for the whole soak, so that whatever it gathers shows.
#[derive(Default)]
pub struct Kept {
    connections: Option<(Listener, (Connection, Connection))>,
    /// A server, and its one lasting client.
    endpoints: Option<(Endpoint, Endpoint)>,
}

/// One end of a session. No call may have an effect that it does not report, if it is cancelled.
trait End {
    fn pool(&self) -> &Pool;

    async fn send(&self, stream: Stream, message: Buffer) -> Result<()>;

    async fn send_batch(&self, stream: Stream, batch: &mut Vec<Buffer>) -> Result<()>;

    async fn flush(&self) -> Result<()>;

    /// Up to `limit` messages. Which call it makes depends on that number.
    async fn receive(&self, stream: Stream, limit: usize) -> Result<Vec<Buffer>>;
}

impl End for Connection {
    fn pool(&self) -> &Pool {
        self.device().pool()
    }

    async fn send(&self, _: Stream, message: Buffer) -> Result<()> {
        Ok(self.send(message).await.map_err(Error::from)?)
    }

    async fn send_batch(&self, _: Stream, batch: &mut Vec<Buffer>) -> Result<()> {
        Ok(self.send_batch(batch).await?)
    }

    async fn flush(&self) -> Result<()> {
        Ok(self.flush().await?)
    }

    async fn receive(&self, _: Stream, limit: usize) -> Result<Vec<Buffer>> {
        let mut messages = Vec::new();
        match limit {
            ..=2 => messages.extend(self.recv().await?),
            _ => _ = self.recv_batch(&mut messages, limit).await?,
        }
        ensure!(!messages.is_empty(), "the connection ended before its last message");
        Ok(messages)
    }
}

/// A stream's id is its tag.
impl End for (&Endpoint, Peer) {
    fn pool(&self) -> &Pool {
        self.0.device().pool()
    }

    async fn send(&self, stream: Stream, message: Buffer) -> Result<()> {
        Ok(self.0.send(self.1, stream.id, message).await.map_err(Error::from)?)
    }

    async fn send_batch(&self, stream: Stream, batch: &mut Vec<Buffer>) -> Result<()> {
        Ok(self.0.send_batch(self.1, stream.id, batch).await?)
    }

    async fn flush(&self) -> Result<()> {
        Ok(self.0.flush(self.1).await?)
    }

    async fn receive(&self, stream: Stream, limit: usize) -> Result<Vec<Buffer>> {
        let (endpoint, filter, mut messages) = (self.0, Filter::any().source(self.1), Vec::new());
        match limit {
            1 => messages.push(endpoint.recv(filter).await?),
            2 => {
                let buffer = self.pool().alloc(stream.largest).await?;
                messages.push(endpoint.recv_into(filter, buffer).await.map_err(Error::from)?);
            }
            _ => _ = endpoint.recv_batch(filter, &mut messages, limit).await?,
        }
        ensure!(messages.iter().all(|it| it.tag() == stream.id), "a message has another tag");
        Ok(messages.into_iter().map(|message| message.into_buffers()).collect())
    }
}

async fn send(end: &impl End, stream: Stream, mut choices: Choices<'_>) -> Result<()> {
    let mut next = 0;
    while next < stream.count {
        if choices.one_in(4) {
            let mut batch = stream.batch(next, choices.random.u64(1..=64), end.pool()).await?;
            let count = batch.len();
            choices.may_cancel(end.send_batch(stream, &mut batch)).await.transpose()?;
            next += (count - batch.len()) as u64;
        } else {
            let sending = end.send(stream, stream.message(next, end.pool()).await?);
            next += u64::from(choices.may_cancel(sending).await.transpose()?.is_some());
        }
        if choices.one_in(32) {
            choices.may_cancel(end.flush()).await.transpose()?;
        }
    }
    Ok(())
}

async fn receive(end: &impl End, stream: Stream, mut choices: Choices<'_>) -> Result<()> {
    let mut next = 0;
    while next < stream.count {
        let limit = 1 << choices.random.u32(..5);
        let messages = choices.may_cancel(end.receive(stream, limit)).await.transpose()?;
        for message in messages.into_iter().flatten() {
            stream.check(next, &message, &choices)?;
            next += 1;
        }
    }
    Ok(())
}

/// Sends a stream each way at once.
async fn exchange<E: End>(ends: [&E; 2], cut: bool, choices: &mut Choices<'_>) -> Result<()> {
    let mut tasks = Vec::<Task<'_>>::new();
    for (from, to) in [(ends[0], ends[1]), (ends[1], ends[0])] {
        let stream = Stream::new(choices, LARGEST);
        tasks.push(Box::pin(send(from, stream, choices.fork())));
        tasks.push(Box::pin(receive(to, stream, choices.fork())));
    }
    run_tasks(tasks, cut).await
}

pub async fn connections(ends: &Ends, kept: &mut Kept, mut choices: Choices<'_>) -> Result<()> {
    let connect = async |listener: &Listener, depth| {
        let settings = ends.near.connection().receive_depth(depth);
        try_join(settings.connect(listener.local_addr()), listener.accept()).await
    };
    let (listener, lasting) = match &mut kept.connections {
        Some(kept) => kept,
        empty => {
            let listener = ends.far.listen((ends.far_ip.context("no IP address")?, 0)).await?;
            let lasting = connect(&listener, 64).await?;
            empty.insert((listener, lasting))
        }
    };
    if choices.one_in(3) {
        return exchange([&lasting.0, &lasting.1], false, &mut choices).await;
    }
    let (near, far) = connect(listener, 1 << choices.random.u32(..8)).await?;
    let cut = choices.one_in(3);
    exchange([&near, &far], cut, &mut choices).await?;
    if !cut {
        let (first, second) = if choices.one_in(2) { (near, far) } else { (far, near) };
        let ((), after) = try_join(first.close(), second.recv()).await?;
        ensure!(after.is_none(), "a message came after the last");
    }
    Ok(())
}

pub async fn endpoints(ends: &Ends, kept: &mut Kept, mut choices: Choices<'_>) -> Result<()> {
    let (server, lasting) = match &mut kept.endpoints {
        Some(kept) => kept,
        // The table is small, so that its places are used again and again.
        empty => {
            let server = ends.far.endpoint().max_peers(32).data_queue_pairs(1).build()?;
            empty.insert((server, ends.near.endpoint().build()?))
        }
    };
    let is_lasting = choices.one_in(3);
    let client = match is_lasting {
        true => lasting.clone(),
        false => (ends.near.endpoint())
            .data_queue_pairs(choices.random.usize(..2))
            .receive_depth(16 << choices.random.u32(..5))
            .eager_limit(512 << choices.random.u32(..10))
            .build()?,
    };
    let (to_server, to_client) = (client.peer(server.address())?, server.peer(client.address())?);
    let cut = !is_lasting && choices.one_in(3);
    exchange([&(&client, to_server), &(&*server, to_client)], cut, &mut choices).await?;
    if is_lasting {
        return Ok(());
    }
    if !cut {
        client.close().await?;
    }
    drop(client);
    server.forget(to_client);
    // A peer keeps its place until its messages are read, and a large one takes a while to fetch.
    let pause = || Timer::after(Duration::from_millis(if cut { 5 } else { 0 }));
    while let Either::Left((left, _)) = select(server.recv(Filter::any()), pause()).await {
        ensure!(cut || left?.source() != to_client, "a message came after the last");
    }
    Ok(())
}
