//! The cards that the stand-in can be, and the hosts that it makes of them.
//!
//! A family's profile follows its provider in rdma-core 56 and its driver in Linux 6.12. Limits that
//! those read from the firmware are guesses.

use crate::abi::{send_flag, transport, verb};
use std::sync::LazyLock;

pub const MOST_CARDS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Link {
    InfiniBand,
    /// RoCE, with a router between the cards: neither v1 nor link-local packets cross it.
    Ethernet,
    /// A TCP stream for each queue pair, which only the connection manager makes.
    Iwarp,
    /// As on EFA: a GID alone names a port, and receives come with no header.
    Unspecified,
}

/// The order in which requests complete.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    AsPosted,
    /// Sends and WRITEs do not wait for the READs before them.
    ReadsLate,
    /// Of the datagrams that wait, the newest goes first. Receives complete newest first too.
    Reversed,
}

#[derive(Clone, Copy)]
pub struct Profile {
    pub null: bool,
    /// A send is carried out within `ibv_post_send`, so that no poll has to wait for it.
    pub prompt: bool,
    pub link: Link,
    pub vendor: u32,
    /// The `ibv_mtu` of each port.
    pub mtus: &'static [u32],
    pub pkeys: &'static [u16],
    /// Its GID table begins with the addresses of other network namespaces.
    pub foreign_gids: bool,
    /// Even on InfiniBand, every packet needs a global route header, as on a virtual function.
    pub needs_grh: bool,
    pub transports: &'static [u32],
    /// The `ibv_wr_opcode`s and `ibv_send_flags` that a post takes.
    pub verbs: &'static [u32],
    pub send_flags: u32,
    pub max_inline: u32,
    /// It grants any inline limit, and reads the memory late all the same.
    pub ignores_inline: bool,
    pub max_send_segments: u32,
    pub max_receive_segments: u32,
    pub max_read_segments: u32,
    pub max_depth: u32,
    pub max_completions: u32,
    /// Outstanding READs and atomics.
    pub max_reads: u8,
    /// The bytes of the ring that holds the buffers of all posted READs, whatever the queue's depth.
    pub read_ring: Option<usize>,
    /// A doorbell counts its receives modulo this.
    pub doorbell_modulus: Option<usize>,
    pub shared_queues: bool,
    pub multicast: bool,
    /// Memory windows of type 2B.
    pub windows: bool,
    pub resizes_completion_queues: bool,
    pub completion_channels: bool,
    pub completion_vectors: i32,
    /// It has the extended verbs for thread domains and their completion queues.
    pub thread_domains: bool,
    /// The options that it offers in enhanced connection establishment, if it has that.
    pub ece: Option<u32>,
    pub unsignalled_sends: bool,
    pub order: Order,
    /// Whether a request posted in the error state ever completes.
    pub flushes_late_requests: bool,
    /// Whether a post in the error state is refused instead.
    pub refuses_late_requests: bool,
    /// Whether a flushed request that asked for no completion gets one.
    pub flushes_unsignalled: bool,
    /// Otherwise a step to RESET succeeds, and leaves the queue pair in the error state.
    pub resets: bool,
    pub obeys_ack_timeout: bool,
    /// It takes a READ's length and key from the first SGE, also if there is none.
    pub reads_first_segment: bool,
    /// It refuses the key 0 even where no byte moves.
    pub checks_empty_key: bool,
    /// The answer to a READ lands as a peer's WRITE does, and needs the same right.
    pub reads_land_as_writes: bool,
}

const EVERY_VERB: &[u32] = &[
    verb::SEND,
    verb::SEND_WITH_IMM,
    verb::WRITE,
    verb::WRITE_WITH_IMM,
    verb::READ,
    verb::COMPARE_SWAP,
    verb::FETCH_ADD,
];
const NO_ATOMICS: &[u32] = EVERY_VERB.split_at(5).0;

const INFINIBAND: Profile = Profile {
    null: false,
    prompt: false,
    link: Link::InfiniBand,
    vendor: 0x02c9,
    mtus: &[5, 4],
    pkeys: &[0xffff, 0, 0x8001, 0x8002],
    foreign_gids: false,
    needs_grh: false,
    transports: &[transport::RC, transport::UC, transport::UD],
    verbs: EVERY_VERB,
    send_flags: 15,
    max_inline: 828,
    ignores_inline: false,
    max_send_segments: 30,
    max_receive_segments: 30,
    max_read_segments: 30,
    max_depth: 32_768,
    max_completions: (1 << 22) - 1,
    max_reads: 16,
    read_ring: None,
    doorbell_modulus: None,
    shared_queues: true,
    multicast: true,
    windows: true,
    resizes_completion_queues: true,
    completion_channels: true,
    completion_vectors: 4,
    thread_domains: true,
    ece: None,
    unsignalled_sends: true,
    order: Order::AsPosted,
    flushes_late_requests: true,
    refuses_late_requests: false,
    flushes_unsignalled: true,
    resets: true,
    obeys_ack_timeout: true,
    reads_first_segment: false,
    checks_empty_key: false,
    reads_land_as_writes: false,
};

const ROCE: Profile = Profile {
    link: Link::Ethernet,
    mtus: &[3],
    pkeys: &[0xffff],
    max_inline: 101,
    max_send_segments: 13,
    max_receive_segments: 13,
    max_read_segments: 13,
    resizes_completion_queues: false,
    flushes_late_requests: false,
    ..INFINIBAND
};

const SMALL: Profile = Profile {
    vendor: 0x1077,
    transports: &[transport::RC, transport::UD],
    verbs: NO_ATOMICS,
    max_inline: 48,
    max_send_segments: 3,
    max_receive_segments: 3,
    max_read_segments: 1,
    max_depth: 4_095,
    max_completions: 16_383,
    max_reads: 8,
    shared_queues: false,
    completion_vectors: 1,
    thread_domains: false,
    windows: false,
    flushes_unsignalled: false,
    ..ROCE
};

const EFA: Profile = Profile {
    link: Link::Unspecified,
    vendor: 0x1d0f,
    mtus: &[5],
    transports: &[transport::UD],
    verbs: &[verb::SEND, verb::SEND_WITH_IMM],
    send_flags: send_flag::SIGNALED | send_flag::INLINE,
    max_inline: 32,
    max_send_segments: 2,
    max_read_segments: 0,
    max_reads: 0,
    multicast: false,
    unsignalled_sends: false,
    order: Order::Reversed,
    ..SMALL
};

/// Its driver reports no vendor.
const MANA: Profile = Profile {
    vendor: 0,
    transports: &[transport::RC],
    max_inline: u32::MAX,
    ignores_inline: true,
    max_send_segments: 30,
    max_receive_segments: 15,
    max_read_segments: 15,
    max_depth: 16_384,
    max_completions: 16_384,
    max_reads: 64,
    read_ring: Some(4096),
    doorbell_modulus: Some(256),
    multicast: false,
    ..SMALL
};

/// An E810.
const IRDMA_ROCE: Profile = Profile {
    vendor: 0x8086,
    transports: &[transport::RC, transport::UD],
    verbs: NO_ATOMICS,
    max_depth: 4_063,
    thread_domains: false,
    max_reads: 127,
    shared_queues: false,
    resets: false,
    obeys_ack_timeout: false,
    ..ROCE
};

const SIW: Profile = Profile {
    link: Link::Iwarp,
    vendor: 0x62_6d74,
    pkeys: &[],
    transports: &[transport::RC],
    verbs: &[verb::SEND, verb::WRITE, verb::READ],
    max_inline: 80,
    max_send_segments: 6,
    max_receive_segments: 6,
    max_read_segments: 1,
    max_reads: 128,
    thread_domains: false,
    windows: false,
    multicast: false,
    order: Order::ReadsLate,
    resets: false,
    obeys_ack_timeout: false,
    reads_first_segment: true,
    ..ROCE
};

const ERDMA: Profile = Profile {
    vendor: 0x1ded,
    verbs: EVERY_VERB,
    max_inline: 96,
    max_receive_segments: 1,
    max_depth: 8_192,
    shared_queues: false,
    order: Order::AsPosted,
    refuses_late_requests: true,
    reads_land_as_writes: true,
    ..SIW
};

const CHELSIO: Profile = Profile {
    vendor: 0x1425,
    verbs: SIW.verbs,
    max_inline: 280,
    max_send_segments: 17,
    max_receive_segments: 4,
    max_depth: 8_189,
    max_completions: 65_518,
    max_reads: 21,
    shared_queues: true,
    reads_first_segment: false,
    checks_empty_key: true,
    ..ERDMA
};

/// An X722.
const IRDMA: Profile = Profile {
    vendor: 0x8086,
    verbs: &[verb::SEND, verb::WRITE, verb::WRITE_WITH_IMM, verb::READ],
    max_inline: 48,
    max_send_segments: 3,
    max_receive_segments: 3,
    max_depth: 511,
    max_reads: 63,
    refuses_late_requests: false,
    reads_first_segment: false,
    ..ERDMA
};

fn host(name: &str) -> Option<Vec<Profile>> {
    // The two cards list their partitions in different places.
    let infiniband = |card| vec![card, Profile { pkeys: &[0xffff, 0x8001, 0, 0], ..card }];
    Some(match name {
        "infiniband" => infiniband(INFINIBAND),
        "virtual" => infiniband(Profile { needs_grh: true, ..INFINIBAND }),
        "loopback" => infiniband(Profile { prompt: true, ..INFINIBAND }),
        "null" => infiniband(Profile { null: true, ..INFINIBAND }),
        "roce" => vec![
            Profile { max_reads: 128, ece: Some(0b011), ..ROCE },
            Profile { ece: Some(0b110), ..ROCE },
        ],
        "small" => vec![SMALL, Profile { max_reads: 2, ..SMALL }],
        "datagram" => vec![Profile { completion_channels: false, ..EFA }; 2],
        "efa" => vec![EFA; 2],
        "mana" => vec![MANA; 2],
        "irdma-roce" => vec![IRDMA_ROCE; 2],
        "irdma" => vec![IRDMA; 2],
        "erdma" => vec![ERDMA; 2],
        "chelsio" => vec![CHELSIO; 2],
        "siw" => vec![SIW; 2],
        "container" => vec![Profile { foreign_gids: true, ..ROCE }; 2],
        // Limited members of the default partition do not hear each other.
        "partitioned" => vec![
            Profile { pkeys: &[0x7fff, 0, 0x8001, 0x8002, 0x8003], ..INFINIBAND },
            Profile { pkeys: &[0x7fff, 0x8001, 0x0002, 0], ..INFINIBAND },
        ],
        // The second card is the subnet manager's, which is in the default partition alone.
        "managed" => vec![
            Profile { pkeys: &[0x7fff, 0x8001], ..INFINIBAND },
            Profile { pkeys: &[0xffff], ..INFINIBAND },
        ],
        // The cards that are listed first can do the least.
        "several" => vec![EFA, IRDMA, ROCE, ROCE],
        _ => return None,
    })
}

/// The host's cards, which `VERBLINE_STANDIN` chooses.
pub static CARDS: LazyLock<Vec<Profile>> = LazyLock::new(|| {
    let name = std::env::var("VERBLINE_STANDIN").unwrap_or_default();
    host(&name).unwrap_or_else(|| panic!("VERBLINE_STANDIN is {name:?}, which names no profile"))
});

impl Profile {
    pub fn atomics(&self) -> bool {
        self.verbs.contains(&verb::FETCH_ADD)
    }

    pub fn is_iwarp(&self) -> bool {
        self.link == Link::Iwarp
    }
}
