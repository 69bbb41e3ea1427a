use crate::{
    address::{Mtu, Psn, QKey},
    fabric::{CompletionQueues, Fabric, QueueSpec, TransportKind},
    info::FabricKind,
    proto::connection::{Fabrics, Liveness, MAX_FETCHES},
    qp::{QueueSettings, Receiving},
};
use std::time::Duration;

/// Requests that a queue pair has on the device at once. More wait in the poller.
const SEND_DEPTH: usize = 32;

/// A connection's settings, checked against its device.
#[derive(Debug)]
pub(super) struct Settings {
    /// What it may use, and what the device has.
    pub fabrics: Fabrics,
    /// The members of the device that it may make queue pairs on.
    pub members: Vec<(u8, FabricKind)>,
    /// The most buffers in one request that all of them take, for a frame and for a large message.
    pub parts: usize,
    pub bulk_parts: usize,
    /// None of its cards can connect by address, as on iWARP.
    pub plain: bool,
    pub depth: usize,
    pub max_message_size: usize,
    pub device_message_size: usize,
    pub liveness: Liveness,
    pub peer_timeout: Duration,
    pub handshake_timeout: Duration,
    pub backlog: usize,
}

impl Settings {
    /// Those of a main queue pair, but for its receives.
    pub fn main_queue(&self, device: &dyn Fabric, mtu: Mtu) -> QueueSettings {
        let (capabilities, site) = (&device.info().capabilities, device.site());
        let spec = QueueSpec {
            transport: TransportKind::ReliableConnected,
            port: device.default_port(),
            path: site.path(),
            send_depth: SEND_DEPTH.min(capabilities.max_queue_depth),
            receive_depth: MAX_FETCHES.min(capabilities.max_queue_depth),
            send_segments: self.parts,
            receive_segments: 1,
            inline_limit: 128,
            shared_receives: None,
            is_mtu_agreed: true,
            confirms_delivery: true,
            is_exclusive: true,
            ece: None,
            completion_queues: CompletionQueues::Shared,
            psn: Psn::default(),
            qkey: QKey::default(),
            pkey: site.pkey,
            mtu,
            max_reads: capabilities.max_reads.min(16),
            ack_timeout: Liveness::ACK_TIMEOUT,
            retries: Liveness::RETRIES,
            rnr_delay: Duration::from_micros(640),
            rnr_retries: 7,
        };
        let signal_interval = if capabilities.selective_signalling { 64 } else { 1 };
        QueueSettings { spec, receiving: Receiving::Lists, doorbell_batch: 64, signal_interval }
    }
}
