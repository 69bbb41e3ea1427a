use crate::qp::QueueSettings;
use std::time::Duration;

/// A connection's settings, checked against its device.
#[derive(Debug)]
pub(super) struct Settings {
    pub main: QueueSettings,
    pub bulk: QueueSettings,
    /// The deepest shared receive queue, if the device has them.
    pub shared_depth: Option<usize>,
    pub plain: bool,
    pub depth: usize,
    pub max_message_size: usize,
    pub device_message_size: usize,
    pub tick_interval: Duration,
    pub peer_timeout: Duration,
    pub handshake_timeout: Duration,
    pub backlog: usize,
}
