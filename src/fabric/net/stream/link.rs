//! One TCP connection, and the channels that share it.

use super::{
    super::{output::Output, sockets::SocketId},
    channel::CloseNotice,
    health::Health,
    inbound::Inbound,
};
use std::collections::VecDeque;

pub(super) struct Link {
    pub socket: SocketId,
    /// Never reused. The two ends of a queue pair's connection to itself have the same.
    pub serial: u64,
    pub channels: Vec<usize>,
    /// Channels with something to write, in turn.
    pub queued: VecDeque<usize>,
    /// Channels that had their turn in the current output.
    pub in_output: Vec<usize>,
    pub close_notices: VecDeque<CloseNotice>,
    pub output: Option<Box<Output>>,
    pub dirty: bool,
    /// Writes in a row that the socket refused.
    pub refused_writes: u8,
    /// Nothing more can be written. What has arrived is still read.
    pub mute: bool,
    pub inbound: Inbound,
    pub health: Health,
}

impl Link {
    pub fn new(socket: SocketId, serial: u64, health: Health) -> Self {
        Self {
            socket,
            serial,
            channels: Vec::new(),
            queued: VecDeque::new(),
            in_output: Vec::new(),
            close_notices: VecDeque::new(),
            output: None,
            dirty: false,
            refused_writes: 0,
            mute: false,
            inbound: Inbound::new(),
            health,
        }
    }
}
