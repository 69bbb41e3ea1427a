use crate::{
    Connection,
    memory::{Buffer, Pool},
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
    pub(super) connection: Arc<Connection>,
}

impl Request {
    /// The number that the caller gave.
    pub fn method(&self) -> u32 {
        self.method
    }

    /// The caller's buffers, joined into the one that the device wrote into.
    pub fn body(&self) -> &Buffer {
        &self.body
    }

    /// Likewise, to parse as a `Buf`, split or overwrite.
    pub fn body_mut(&mut self) -> &mut Buffer {
        &mut self.body
    }

    /// Takes the body, which may serve as the reply.
    pub fn into_body(self) -> Buffer {
        self.body
    }

    /// When the handler will be dropped, by this host's clock. Give it to the calls that the handler
    /// makes in turn.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// The pool for the reply.
    pub fn pool(&self) -> &Pool {
        self.connection.device().pool()
    }

    /// The caller's connection, for its address and path. Sending or receiving messages on it breaks
    /// the calls.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }
}
