//! The packet header. `docs/wire/endpoint.md` describes it.

use zerocopy::{
    FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned,
    little_endian::{U32, U64, U128},
};

/// The first byte of every packet: 0xE and the version.
pub const VERSION: u8 = 0xe4;
/// The most packets under way to one peer, which is also the size of its reorder buffer.
pub const MAX_WINDOW: usize = 128;
/// The most data packets that one reference stands for.
pub const MAX_REFERENCED: usize = MAX_WINDOW / 2;
/// What comes before the payload of a data packet.
pub const DATA_HEADER_LEN: usize = size_of::<Header>() + size_of::<U32>();
/// Likewise in a reference, which also has a count.
pub const REFERENCE_HEADER_LEN: usize = DATA_HEADER_LEN + 1;

/// Answer at once.
pub const ACK_NOW: u8 = 1;
/// The sender has no more for now: answer soon, on data if there is some.
pub const ACK_SOON: u8 = 2;
/// Send no new messages until a header comes without this.
pub const PAUSE: u8 = 4;
/// A data packet came twice, so the last resend may have been hasty.
pub const REPEAT_SEEN: u8 = 8;

/// What every packet starts with.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    version: u8,
    kind: u8,
    pub flags: u8,
    /// How many packets from `ack` on the receiver may send.
    pub credit: u8,
    /// The receiver's index for the sender; in a greeting, the sender's for the receiver.
    pub index: U32,
    /// The receiver's name for the session; 0 in a greeting from one that does not know it yet.
    pub token: U32,
    /// The next sequence number expected; in a greeting, the sender's name for the session.
    pub ack: U32,
    /// When it was sent, on the sender's clock.
    pub stamp: U32,
    /// The stamp that arrived last and was not echoed yet, or 0.
    pub echo: U32,
}

impl Header {
    #[inline]
    pub fn addressed(index: u32, token: u32) -> Self {
        Self { index: index.into(), token: token.into(), ..Self::default() }
    }
}

/// Who greets whom.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Names {
    pub to: U64,
    pub from: U64,
    pub incarnation: U64,
}

/// What follows the header.
#[derive(Clone, Copy, Debug)]
pub enum Body {
    /// The payload follows.
    Data {
        sequence: u32,
    },
    /// Bit `i` says that packet `ack + i` has arrived.
    Ack {
        held: u128,
    },
    /// Opens a session. The sender's address follows.
    Hello(Names),
    /// The session that a hello named is over.
    Reset(Names),
    Goodbye,
    /// The answer to a goodbye.
    GoodbyeAck,
    /// It stands for `count` data packets from `sequence` on. Where their payloads lie follows.
    Reference {
        sequence: u32,
        count: u8,
    },
}

/// A header and its body, ready to be sent.
#[derive(Clone, Copy)]
pub struct Head {
    bytes: [u8; Self::MAX_LEN],
    len: usize,
}

impl Head {
    pub const MAX_LEN: usize = size_of::<Header>() + size_of::<Names>();

    #[inline(always)]
    pub fn new(header: Header, body: Body) -> Self {
        let mut head = Self { bytes: [0; Self::MAX_LEN], len: size_of::<Header>() };
        let mut append = |kind, bytes: &[u8]| {
            head.bytes[size_of::<Header>()..][..bytes.len()].copy_from_slice(bytes);
            head.len += bytes.len();
            kind
        };
        let kind = match body {
            Body::Data { sequence } => append(1, &sequence.to_le_bytes()),
            Body::Ack { held } => append(2, &held.to_le_bytes()),
            Body::Hello(names) => append(3, names.as_bytes()),
            Body::Reset(names) => append(4, names.as_bytes()),
            Body::Goodbye => 5,
            Body::GoodbyeAck => 6,
            Body::Reference { sequence, count } => {
                let [a, b, c, d] = sequence.to_le_bytes();
                append(7, &[a, b, c, d, count])
            }
        };
        let header = Header { version: VERSION, kind, ..header };
        head.bytes[..size_of::<Header>()].copy_from_slice(header.as_bytes());
        head
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// Splits a packet into its header, its body and what follows, unless it is junk.
#[inline(always)]
pub fn parse(packet: &[u8]) -> Option<(&Header, Body, &[u8])> {
    #[inline]
    fn take<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
        let value;
        (value, *bytes) = T::read_from_prefix(bytes).ok()?;
        Some(value)
    }

    let (header, mut rest) = Header::ref_from_prefix(packet).ok()?;
    let body = match (header.version, header.kind) {
        (VERSION, 1) => Body::Data { sequence: take::<U32>(&mut rest)?.get() },
        (VERSION, 2) => Body::Ack { held: take::<U128>(&mut rest)?.get() },
        (VERSION, 3) => Body::Hello(take(&mut rest)?),
        (VERSION, 4) => Body::Reset(take(&mut rest)?),
        (VERSION, 5) => Body::Goodbye,
        (VERSION, 6) => Body::GoodbyeAck,
        (VERSION, 7) => {
            Body::Reference { sequence: take::<U32>(&mut rest)?.get(), count: take(&mut rest)? }
        }
        _ => return None,
    };
    Some((header, body, rest))
}
