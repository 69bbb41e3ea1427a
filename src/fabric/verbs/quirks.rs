//! What differs between families of cards although no query tells it.
//!
//! Each entry comes from the family's provider in rdma-core or its driver in the kernel.

use crate::fabric::SendRequest;

#[derive(Clone, Copy)]
pub(super) struct Quirks {
    pub vendor: Option<&'static str>,
    /// The kernel does the work, and there is no card.
    pub is_emulated: bool,
    /// Its queues complete in the order of their requests.
    pub keeps_order: bool,
    /// The flags that it would refuse a request for. They are hints, and are dropped.
    pub refused_flags: u8,
    pub inline_data: bool,
    pub immediate_data: bool,
    /// The SGEs that a send is known to take. A query gives the lesser of its limit and a receive's.
    pub least_send_segments: usize,
    /// The most READs, each into one buffer, that its send queue holds, however deep that is.
    pub posted_reads: Option<usize>,
    /// An empty READ needs an SGE all the same, and an empty access a key that is not 0.
    pub inspects_empty_requests: bool,
    /// The answer to a READ lands as a WRITE does, so its buffer must be open to the peer.
    pub reads_land_as_writes: bool,
    /// A queue pair that has been used can go through RESET and start again.
    pub resets: bool,
    /// It announces that a stopped queue pair takes no more shared receives. Otherwise that holds at once.
    pub tells_last_receive: bool,
    /// A request to a lost peer fails when its ack timeout and its retries are spent.
    pub times_out: bool,
    /// It takes 7 retries to mean for ever.
    pub retries_without_end: bool,
    /// A query reads the port's state, and only then waits for a change of link that is under way.
    pub port_query_lags: bool,
}

const NONE: Quirks = Quirks {
    vendor: None,
    is_emulated: false,
    keeps_order: true,
    refused_flags: 0,
    inline_data: true,
    immediate_data: true,
    least_send_segments: 1,
    posted_reads: None,
    inspects_empty_requests: false,
    reads_land_as_writes: false,
    resets: true,
    tells_last_receive: true,
    times_out: true,
    retries_without_end: false,
    port_query_lags: false,
};

/// What any iWARP card is taken to have.
const IWARP: Quirks = Quirks {
    immediate_data: false,
    inspects_empty_requests: true,
    reads_land_as_writes: true,
    resets: false,
    times_out: false,
    ..NONE
};

impl Quirks {
    pub fn of(vendor_id: u32, is_iwarp: bool) -> Self {
        let usual = if is_iwarp { IWARP } else { NONE };
        let named = |vendor| Self { vendor: Some(vendor), ..usual };
        match vendor_id {
            0x02c9 | 0x15b3 => named("NVIDIA (Mellanox)"),
            0x14e4 => named("Broadcom"),
            0x1425 => named("Chelsio"),
            0x1175 => named("Intel"),
            // irdma takes RESET for the error state, and has a timeout of its own.
            0x8086 => Self { resets: false, times_out: false, ..named("Intel") },
            0x1d0f => Self {
                keeps_order: false,
                refused_flags: SendRequest::SOLICITED | SendRequest::FENCE,
                ..named("Amazon")
            },
            0x1ded => Self {
                immediate_data: true,
                least_send_segments: 6,
                inspects_empty_requests: true,
                ..named("Alibaba")
            },
            // MANA grants any inline limit and copies nothing. Its READs share one page, and its
            // provider has no error completions. Older drivers report no vendor.
            0x1414 | 0 => Self {
                vendor: (vendor_id != 0).then_some("Microsoft"),
                inline_data: false,
                posted_reads: Some(128),
                times_out: false,
                ..usual
            },
            // A send completes ahead of the READs before it.
            0x62_6d74 => Self {
                keeps_order: false,
                reads_land_as_writes: false,
                tells_last_receive: false,
                is_emulated: true,
                ..named("Soft-iWARP")
            },
            0xff_ffff => Self {
                retries_without_end: true,
                port_query_lags: true,
                is_emulated: true,
                ..named("Soft-RoCE")
            },
            _ => usual,
        }
    }

    /// Whether its requests go through an [`Adapter`](super::adapter::Adapter), which signals each.
    pub fn need_adapter(&self) -> bool {
        !self.keeps_order
            || self.refused_flags != 0
            || self.inspects_empty_requests
            || self.reads_land_as_writes
    }
}
