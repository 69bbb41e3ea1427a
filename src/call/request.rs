use crate::{
    Connection,
    memory::{Buffer, Pool},
    proto::transfer::Ticket,
};
use std::{sync::Arc, time::Instant};

/// What a handler fails with. `?` makes one of any error, and `into` of a text.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A call, as its handler gets it.
#[derive(Debug)]
pub struct Request {
    pub(super) method: u32,
    pub(super) body: Buffer,
    pub(super) deadline: Option<Instant>,
    pub(super) ticket: Option<Box<Ticket>>,
    pub(super) connection: Arc<Connection>,
}

impl Request {
    /// The number that the caller gave.
    #[inline]
    pub fn method(&self) -> u32 {
        self.method
    }

    /// The caller's buffers, joined into the one that the device wrote into.
    #[inline]
    pub fn body(&self) -> &Buffer {
        &self.body
    }

    /// Likewise, to parse as a `Buf`, split or overwrite.
    #[inline]
    pub fn body_mut(&mut self) -> &mut Buffer {
        &mut self.body
    }

    /// Takes the body, which may serve as the reply.
    #[inline]
    pub fn into_body(self) -> Buffer {
        self.body
    }

    /// When the handler will be dropped, by this host's clock. Give it to the calls that the handler
    /// makes in turn.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// That of the call's [lease](super::Call::lease), with which to [read](Connection::read) or
    /// [write](Connection::write) the caller's memory over its [`connection`](Self::connection). Finish
    /// that before replying, as the lease ends with the call.
    #[inline]
    pub fn ticket(&self) -> Option<&Ticket> {
        self.ticket.as_deref()
    }

    /// The pool for the reply.
    #[inline]
    pub fn pool(&self) -> &Pool {
        self.connection.device().pool()
    }

    /// The caller's connection, for transfers, its address and its path. Sending or receiving messages on it breaks
    /// the calls.
    #[inline]
    pub fn connection(&self) -> &Connection {
        &self.connection
    }
}
