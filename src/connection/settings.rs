use crate::{
    address::{Mtu, Psn, QKey},
    fabric::{CompletionQueues, Path, PortChoice, QueueSpec, TransportKind},
    info::{DeviceInfo, FabricKind},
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
    pub fn main_queue(&self, device: &DeviceInfo, port: PortChoice, mtu: Mtu) -> QueueSettings {
        let capabilities = &device.capabilities;
        let spec = QueueSpec {
            transport: TransportKind::ReliableConnected,
            port,
            path: Path { service_level: 0, traffic_class: 0, path_bits: 0, hop_limit: 64 },
            send_depth: SEND_DEPTH.min(capabilities.max_queue_depth),
            receive_depth: MAX_FETCHES.min(capabilities.max_queue_depth),
            send_segments: self.parts,
            receive_segments: 1,
            inline_limit: 128,
            shared_receives: None,
            is_mtu_agreed: true,
            confirms_delivery: true,
            completion_queues: CompletionQueues::Shared,
            psn: Psn::default(),
            qkey: QKey::default(),
            pkey: None,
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
