//! A lease that ends with its call.

use crate::{Result, connection::lease::Lease, memory::Buffer, proto::transfer::Ticket};
use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

pub(super) struct Lending {
    pub ticket: [u8; Ticket::ENCODED_LEN],
    /// It holds the lease, and does nothing until it is polled.
    reclaiming: Pin<Box<dyn Future<Output = ()> + Send + Sync>>,
    /// The call's, while the lease is being reclaimed.
    outcome: Option<Result<Buffer>>,
}

impl Lending {
    pub fn new(lease: Lease) -> Self {
        let ticket = lease.ticket().to_bytes();
        Self { ticket, reclaiming: Box::pin(lease.reclaim()), outcome: None }
    }

    pub fn is_ending(&self) -> bool {
        self.outcome.is_some()
    }

    /// Keeps the call's `outcome`, which the first poll brings, until the lease is reclaimed.
    pub fn poll_end(
        &mut self,
        outcome: Option<Result<Buffer>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Buffer>> {
        self.outcome = self.outcome.take().or(outcome);
        ready!(self.reclaiming.as_mut().poll(cx));
        self.outcome.take().map_or(Poll::Pending, Poll::Ready)
    }
}
