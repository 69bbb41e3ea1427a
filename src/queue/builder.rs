use super::{
    CompletionQueues, QueuePair, Rc, SharedReceiveQueue, Transport, Ud,
    settings::{check_range, ring_settings, static_rate_code},
    transport::is_datagram,
};
use crate::{
    Device, Error, Result,
    address::{Mtu, PKey, Psn, QKey},
    fabric::{Path, QueueSpec, TransportKind},
    qp::{QueueSettings, Receiving},
};
use std::{ops::RangeInclusive, time::Duration};

/// The Q_Key that the connection manager gives to look-ups and multicast groups.
const DEFAULT_QKEY: QKey = QKey::new(0x0123_4567);
const DEFAULT_DEPTH: usize = 256;
/// The most memory that a ring takes unless its depth is set.
const DEFAULT_RING_BYTES: usize = 16 << 20;

/// The settings of a [`QueuePair`], from [`Device::queue_pair`].
///
/// Defaults shrink to fit the device. A value that you set and it cannot meet is an error.
#[derive(Clone, Debug)]
#[must_use]
pub struct QueuePairBuilder<T: Transport> {
    device: Device,
    port: Option<u8>,
    gid_index: Option<u8>,
    send_depth: Option<usize>,
    receive_depth: Option<usize>,
    send_segments: Option<usize>,
    receive_segments: Option<usize>,
    ring_size: Option<usize>,
    shared: Option<SharedReceiveQueue<T>>,
    refill_batch: Option<usize>,
    doorbell_batch: usize,
    signal_interval: usize,
    inline_limit: usize,
    completion_queues: CompletionQueues,
    exclusive: bool,
    path: Path,
    static_rate: Option<u32>,
    psn: Option<Psn>,
    qkey: QKey,
    pkey: Option<PKey>,
    mtu: Mtu,
    max_reads: Option<u8>,
    ack_timeout: Duration,
    retries: u8,
    rnr_delay: Duration,
    rnr_retries: Option<u8>,
}

impl Device {
    /// Starts building a queue pair of transport `T`.
    pub fn queue_pair<T: Transport>(&self) -> QueuePairBuilder<T> {
        let site = self.seam().site();
        QueuePairBuilder {
            device: self.clone(),
            port: None,
            gid_index: None,
            send_depth: None,
            receive_depth: None,
            send_segments: None,
            receive_segments: None,
            ring_size: None,
            shared: None,
            refill_batch: None,
            doorbell_batch: 64,
            signal_interval: 64,
            inline_limit: 128,
            completion_queues: CompletionQueues::default(),
            exclusive: false,
            path: site.path(),
            static_rate: None,
            psn: None,
            qkey: DEFAULT_QKEY,
            pkey: site.pkey,
            mtu: Mtu::MAX,
            max_reads: None,
            ack_timeout: Duration::from_millis(67),
            retries: 7,
            rnr_delay: Duration::from_micros(640),
            rnr_retries: None,
        }
    }
}

macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident($value:ident: $type:ty) => $($field:ident).+;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $value: $type) -> Self {
            self.$($field).+ = $value.into();
            self
        }
    )*};
}

impl<T: Transport> QueuePairBuilder<T> {
    settings! {
        /// Receives go into a ring of pool buffers of `size` bytes that refills itself; read them
        /// with [`recv`](QueuePair::recv). Without a ring, use [`recv_into`](QueuePair::recv_into).
        ///
        /// A longer message fails the queue pair, on [`Ud`] too (where Soft-RoCE drops it
        /// instead): give that one the MTU.
        receive_ring(size: usize) => ring_size;
        /// The most requests that the device holds; more wait their turn. By default 256.
        send_depth(requests: usize) => send_depth;
        /// The most receives posted, or in a ring, posted and unread. By default 256, and fewer if
        /// a ring would take over 16 MiB or a quarter of the pool.
        receive_depth(receives: usize) => receive_depth;
        /// The most buffers in one send or one-sided request. By default 4.
        send_segments(buffers: usize) => send_segments;
        /// The most buffers in one [`recv_into`](QueuePair::recv_into). By default 4.
        receive_segments(buffers: usize) => receive_segments;
        /// The most requests for one doorbell; 1 turns batching off. By default 64.
        doorbell_batch(requests: usize) => doorbell_batch;
        /// At least one request in so many asks for a completion, as does the last of each chain;
        /// 1 signals all. By default 64.
        signal_interval(requests: usize) => signal_interval;
        /// Payloads up to this size are copied into the request, which spares the card a read; 0
        /// turns that off. By default 128, or as much as the card has.
        inline_limit(bytes: usize) => inline_limit;
        /// A ring reposts so many buffers together. By default 32, or a quarter of its depth.
        refill_batch(buffers: usize) => refill_batch;
        /// Whether it shares its completion queue. By default it does.
        completion_queues(choice: CompletionQueues) => completion_queues;
        /// Promises that nothing is posted through its [raw](QueuePair::raw) handle, so that a card
        /// with thread domains need not lock it for each doorbell. By default it is locked.
        exclusive(is_exclusive: bool) => exclusive;
        /// The port. By default the device's.
        port(number: u8) => port;
        /// The entry of the port's GID table. By default the device's, or the best of another port.
        gid_index(index: u8) => gid_index;
        /// The first packet sequence number. By default a random one.
        psn(psn: Psn) => psn;
        /// The partition, which the port must belong to. By default the device's.
        pkey(pkey: PKey) => pkey;
        /// The largest MTU to use. By default the port's.
        mtu(mtu: Mtu) => mtu;
        /// The service level, 0 to 15. By default the device's.
        service_level(level: u8) => path.service_level;
        /// The traffic class, which on RoCE v2 holds the DSCP and ECN bits. By default the device's.
        traffic_class(class: u8) => path.traffic_class;
        /// Which of the port's LIDs to send from. By default 0.
        path_bits(bits: u8) => path.path_bits;
        /// The hop limit of routed packets. By default 64.
        hop_limit(hops: u8) => path.hop_limit;
        /// The rate in Mb/s to which a card holds its packets: that of an InfiniBand link, such as
        /// 2,500 or 100,000. Software devices have no such limit. By default the port's.
        static_rate(megabits: u32) => static_rate;
    }

    /// Receives come from a queue shared with other queue pairs, instead of a ring of its own.
    pub fn shared_receives(mut self, shared: &SharedReceiveQueue<T>) -> Self {
        self.shared = Some(shared.clone());
        self
    }

    /// Makes the queue pair. A ring is posted in full before this returns.
    ///
    /// # Errors
    /// `Unsupported` if the device lacks the transport; `InvalidInput`, naming the setting that is
    /// out of range; `PortDown`; `LockedMemoryLimit`; `PoolExhausted` if the ring does not fit.
    pub fn build(&self) -> Result<QueuePair<T>> {
        let settings = self.settings()?;
        let shared = self.shared.as_ref().map(|shared| shared.key_on(&self.device)).transpose()?;
        QueuePair::new(self.device.clone(), settings, shared)
    }

    /// The checked settings, with which a protocol makes its own queues.
    pub(crate) fn settings(&self) -> Result<QueueSettings> {
        let (device, capabilities) = (&self.device, self.device.capabilities());
        let (supported, name) = match T::KIND {
            TransportKind::ReliableConnected => (capabilities.reliable_connected, "RC"),
            TransportKind::UnreliableConnected => (capabilities.unreliable_connected, "UC"),
            TransportKind::UnreliableDatagram => (capabilities.unreliable_datagram, "UD"),
        };
        if !supported {
            return Err(Error::unsupported(device.name(), &format!("{name} queue pairs")));
        }
        let setting =
            |name, chosen: Option<usize>, default: usize, range: RangeInclusive<usize>| {
                check_range(device, name, chosen.unwrap_or(default.min(*range.end())), range)
            };
        let depths = 1..=capabilities.max_queue_depth;
        let max_segments = capabilities.max_segments.min(u8::MAX.into());
        let own_segments = usize::from(is_datagram::<T>());
        let ring_depth = self.ring_size.map_or(DEFAULT_DEPTH, |size| {
            let bytes = DEFAULT_RING_BYTES.min(device.pool().allocator.limit() / 4);
            (bytes / size.max(1)).clamp(2, DEFAULT_DEPTH)
        });
        let receive_depth =
            setting("receive depth", self.receive_depth, ring_depth, depths.clone())?;
        let receiving = match (self.ring_size, &self.shared) {
            (None, None) => Receiving::Lists,
            (Some(size), None) => {
                Receiving::Ring(ring_settings::<T>(device, size, receive_depth, self.refill_batch)?)
            }
            (None, Some(_)) => Receiving::Shared,
            (Some(_), Some(_)) => {
                return Err(Error::invalid(
                    "a queue pair has a receive ring or a shared queue, not both",
                ));
            }
        };
        let receive_segments = match receiving {
            Receiving::Lists => {
                let range = 1..=capabilities.max_receive_segments.saturating_sub(own_segments);
                own_segments + setting("receive segments", self.receive_segments, 4, range)?
            }
            _ => 1,
        };
        let home = device.seam().default_port();
        let number = self.port.unwrap_or(home.number);
        let gid_index = self.gid_index.or((number == home.number).then_some(home.gid_index));
        let max_reads = self.max_reads.map(usize::from);
        check_range(device, "service level", self.path.service_level.into(), 0..=15)?;
        check_range(device, "path bits", self.path.path_bits.into(), 0..=127)?;
        let spec = QueueSpec {
            transport: T::KIND,
            port: device.seam().choose_port(number, gid_index)?,
            path: Path {
                static_rate: self.static_rate.map_or(Ok(0), static_rate_code)?,
                ..self.path
            },
            send_depth: setting("send depth", self.send_depth, DEFAULT_DEPTH, depths)?,
            receive_depth,
            send_segments: setting("send segments", self.send_segments, 4, 1..=max_segments)?,
            receive_segments,
            inline_limit: self.inline_limit,
            shared_receives: None,
            is_mtu_agreed: false,
            confirms_delivery: false,
            is_exclusive: self.exclusive,
            ece: None,
            completion_queues: self.completion_queues,
            psn: match self.psn {
                Some(psn) => psn,
                None => Psn::new(u32::from_ne_bytes(crate::random::bytes()?)),
            },
            qkey: self.qkey,
            pkey: self.pkey,
            mtu: self.mtu,
            max_reads: setting("max reads", max_reads, 16, 0..=capabilities.max_reads.into())?
                as u8,
            ack_timeout: self.ack_timeout,
            retries: check_range(device, "retries", self.retries.into(), 0..=7)? as u8,
            rnr_delay: self.rnr_delay,
            rnr_retries: match self.rnr_retries {
                Some(count) => check_range(device, "RNR retries", count.into(), 0..=6)? as u8,
                None => 7,
            },
        };
        let signal_interval =
            check_range(device, "signal interval", self.signal_interval, 1..=1 << 20)?;
        Ok(QueueSettings {
            spec,
            receiving,
            doorbell_batch: check_range(
                device,
                "doorbell batch",
                self.doorbell_batch,
                1..=1 << 20,
            )?,
            signal_interval: if capabilities.selective_signalling { signal_interval } else { 1 },
        })
    }
}

impl QueuePairBuilder<Rc> {
    settings! {
        /// How many READs and atomics it serves at once, and has outstanding. By default 16.
        max_reads(count: u8) => max_reads;
        /// The wait for an acknowledgement before a retry, rounded up to what the device has. By
        /// default 67 ms.
        ack_timeout(timeout: Duration) => ack_timeout;
        /// How often a packet is sent again before the peer counts as lost, 0 to 7. By default 7.
        retries(count: u8) => retries;
        /// The pause that it asks of a sender while it has no receive posted. By default 640 µs.
        rnr_delay(delay: Duration) => rnr_delay;
        /// How often a send is tried again while the peer has no receive posted, 0 to 6. By
        /// default there is no limit, so a slow reader makes the sender wait.
        rnr_retries(count: u8) => rnr_retries;
    }
}

impl QueuePairBuilder<Ud> {
    settings! {
        /// The Q_Key that datagrams to it must carry. By default 0x01234567, the connection
        /// manager's. One with the top bit set needs `CAP_NET_RAW`.
        qkey(qkey: QKey) => qkey;
    }
}
