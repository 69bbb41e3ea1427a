//! `conn-lat` and `conn-bw`.

use super::{
    batches::{self, BatchSink},
    messages::{Link, Messages},
    pipeline::Pipeline,
};
use crate::{
    control::{HungUp, card_ip},
    measure::Leg,
    payload::Payloads,
    session::Session,
};
use anyhow::{Context, Result, ensure};
use std::{future::ready, net::SocketAddr};
use verbline::{
    Connection, Error,
    connection::ConnectionBuilder,
    memory::{Buffer, Gather, SharedBuffer},
};

pub async fn run(session: &mut Session<'_>, size: usize) -> Result<()> {
    let (settings, flags) = (session.settings, &session.settings.flags);
    let connections = connections(session).await?;
    let pipeline = Pipeline::new(session, if flags.verify { size } else { 0 });
    let link = |connection| ConnectionLink { connection, pipeline };
    let links: Vec<_> = connections.into_iter().map(link).collect();
    let payloads = Payloads::new(session.device.pool(), size, flags.verify).await?;
    let messages = Messages { settings, links: &links, payloads, longest_leg: u64::MAX };
    session.measure(size, &messages).await?;
    session.conclude().await
}

/// One for each lane, in the same order at both ends.
pub async fn connections(session: &mut Session<'_>) -> Result<Vec<Connection>> {
    let (settings, flags) = (session.settings, &session.settings.flags);
    let mut builder = session.device.connection();
    if let Some(frames) = flags.rx_depth {
        builder = builder.receive_depth(frames);
    }
    let connections = match settings.is_client() {
        true => connect(session, &builder).await?,
        false => accept(session, &builder).await?,
    };
    session.control.barrier().await?;
    session.report.note("Connections", connections.len());
    Ok(connections)
}

async fn connect(
    session: &mut Session<'_>,
    builder: &ConnectionBuilder,
) -> Result<Vec<Connection>> {
    let told = session.control.exchange(&None::<SocketAddr>).await?;
    let mut server = told.context("the server told no address")?;
    if server.ip().is_unspecified() {
        server.set_ip(session.control.channel.server.ip());
    }
    let mut connections = Vec::new();
    for lane in 0..session.settings.flags.queue_pairs {
        let connection = builder.connect(server).await?;
        // Connections need not be accepted in the order in which they were made.
        connection.send_copy(&lane.to_be_bytes()).await?;
        connections.push(connection);
    }
    Ok(connections)
}

async fn accept(session: &mut Session<'_>, builder: &ConnectionBuilder) -> Result<Vec<Connection>> {
    let ip = card_ip(session.device).unwrap_or(session.control.channel.local_ip);
    let listener = builder.listen(SocketAddr::new(ip, 0)).await?;
    session.control.exchange(&Some(listener.local_addr())).await?;
    let mut numbered = Vec::new();
    while numbered.len() < session.settings.lanes() {
        let accepting = async {
            let connection = listener.accept().await?;
            Ok((connection.recv().await?.map(|lane| lane.to_vec()), connection))
        };
        numbered.push(session.while_peer_lives(accepting).await?);
    }
    numbered.sort_by(|one, other| one.0.cmp(&other.0));
    Ok(numbered.into_iter().map(|(_, connection)| connection).collect())
}

struct ConnectionLink {
    connection: Connection,
    pipeline: Pipeline,
}

impl Link for ConnectionLink {
    type Message = Buffer;

    #[inline]
    fn bytes(message: &Self::Message) -> &[u8] {
        message
    }

    #[inline]
    async fn send(
        &self,
        message: SharedBuffer,
    ) -> Result<impl Future<Output = Result<()>> + Unpin> {
        self.connection.send(message).await.map_err(Error::from)?;
        Ok(ready(Ok(())))
    }

    async fn send_all(&self, payloads: &Payloads, lane: usize, leg: &Leg<'_>) -> Result<()> {
        batches::send_all(&self.connection, self.pipeline, payloads, lane, leg).await
    }

    #[inline]
    async fn recv(&self) -> Result<Buffer> {
        Ok(self.connection.recv().await?.ok_or(HungUp)?)
    }

    #[inline]
    async fn recv_batch(&self, messages: &mut Vec<Buffer>, limit: usize) -> Result<()> {
        ensure!(self.connection.recv_batch(messages, limit).await? > 0, HungUp);
        Ok(())
    }
}

impl BatchSink for Connection {
    #[inline]
    async fn queue<B: Gather>(&self, batch: &mut Vec<B>) -> Result<()> {
        Ok(self.send_batch(batch).await?)
    }
}
