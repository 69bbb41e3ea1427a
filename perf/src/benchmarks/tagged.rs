//! `tag-lat` and `tag-bw`. Each lane is a tag, and the endpoint stripes over as many queue pairs.

use super::{
    batches::{self, BatchSink},
    messages::{Link, Messages},
    pipeline::Pipeline,
};
use crate::{measure::Leg, payload::Payloads, session::Session};
use anyhow::Result;
use std::future::ready;
use verbline::{
    Endpoint, Error,
    endpoint::{Filter, Peer, Received},
    memory::{Buffer, Gather, SharedBuffer},
};

pub async fn run(session: &mut Session<'_>, size: usize) -> Result<()> {
    let (settings, flags) = (session.settings, &session.settings.flags);
    let mut builder = session.device.endpoint().queue_pairs(settings.lanes());
    if let Some(packets) = flags.rx_depth {
        builder = builder.receive_depth(packets);
    }
    let endpoint = builder.build()?;
    let address = session.control.exchange(&endpoint.address().to_string()).await?;
    let peer = endpoint.peer(&address.parse()?)?;
    session.control.barrier().await?;
    session.report.note("Number of qps", settings.lanes());

    let pipeline = Pipeline::new(session, if flags.verify { size } else { 0 });
    let link = |tag| TagLink { endpoint: &endpoint, peer, tag, pipeline };
    let links: Vec<_> = (0..flags.queue_pairs.into()).map(link).collect();
    let payloads = Payloads::new(session.device.pool(), size, flags.verify).await?;
    let messages = Messages { settings, links: &links, payloads, longest_leg: u64::MAX };
    session.measure(size, &messages).await?;
    session.conclude().await
}

struct TagLink<'a> {
    endpoint: &'a Endpoint,
    peer: Peer,
    tag: u64,
    pipeline: Pipeline,
}

impl TagLink<'_> {
    #[inline]
    fn filter(&self) -> Filter {
        Filter::tag(self.tag).source(self.peer)
    }
}

impl Link for TagLink<'_> {
    type Message = Received;

    #[inline]
    fn bytes(message: &Self::Message) -> &[u8] {
        message
    }

    #[inline]
    async fn send(
        &self,
        message: SharedBuffer,
    ) -> Result<impl Future<Output = Result<()>> + Unpin> {
        self.endpoint.send(self.peer, self.tag, message).await.map_err(Error::from)?;
        Ok(ready(Ok(())))
    }

    async fn send_all(&self, payloads: &Payloads, lane: usize, leg: &Leg<'_>) -> Result<()> {
        batches::send_all(self, self.pipeline, payloads, lane, leg).await
    }

    #[inline]
    async fn recv(&self) -> Result<Buffer> {
        Ok(self.endpoint.recv(self.filter()).await?.into_buffers())
    }

    #[inline]
    async fn recv_batch(&self, messages: &mut Vec<Received>, limit: usize) -> Result<()> {
        self.endpoint.recv_batch(self.filter(), messages, limit).await?;
        Ok(())
    }
}

impl BatchSink for TagLink<'_> {
    #[inline]
    async fn queue<B: Gather>(&self, batch: &mut Vec<B>) -> Result<()> {
        Ok(self.endpoint.send_batch(self.peer, self.tag, batch).await?)
    }
}
