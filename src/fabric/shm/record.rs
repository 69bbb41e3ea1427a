//! The meaning of the words in a half. Decoding is pure, and trusts nothing.

use super::ring::{Fault, WORD};

/// The largest message that rides whole in the ring.
pub(super) const SMALL: usize = 8 << 10;
/// The largest piece of a larger message that is streamed through the ring.
pub(super) const PIECE: usize = 16 << 10;
pub(super) const LARGEST_MESSAGE: usize = 1 << 31;
/// The words before the payload of a datagram to a group: its Q_Key, and then the group.
pub(super) const GROUP_PREFIX: usize = 3 * WORD;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// A message; the body is its payload.
    Whole = 1,
    /// A WRITE with immediate has landed; the body is its length.
    Written = 2,
    /// A message in parts; the body is its length.
    Begin = 3,
    /// A part; the body is its payload.
    Piece = 4,
    /// A part in the sender's pool; the body is its arena's key and its length, then its address.
    Reference = 5,
    /// Its Q_Key takes the place of the immediate, or if it has one is the body's first word. A few
    /// bytes of an endpoint's then fit into one cache line.
    Datagram = 6,
    GroupDatagram = 7,
}

/// The word that starts a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub kind: Kind,
    pub flags: u8,
    /// The bytes of the body, which is padded to whole words.
    pub len: usize,
    pub immediate: u32,
}

impl Header {
    pub const IMMEDIATE: u8 = 1;
    /// The sender does not wait to hear that this message has arrived.
    pub const UNAWAITED: u8 = 2;

    pub fn new(kind: Kind, len: usize) -> Self {
        Self { kind, flags: 0, len, immediate: 0 }
    }

    /// The bytes that the Q_Key takes of the body of a [`Kind::Datagram`].
    #[inline]
    pub fn qkey_len(&self) -> usize {
        usize::from(self.flags & Self::IMMEDIATE) * WORD
    }

    /// The bytes of the whole record.
    #[inline]
    pub fn size(&self) -> usize {
        (self.len + 2 * WORD - 1) & !(WORD - 1)
    }

    #[inline]
    pub fn encode(&self) -> u64 {
        self.kind as u64
            | u64::from(self.flags) << 8
            | (self.len as u64) << 16
            | u64::from(self.immediate) << 32
    }

    /// As [`Self::decode`], but only for a sound record of a whole message.
    #[inline]
    pub fn decode_whole(word: u64, room: usize) -> Option<Self> {
        let header = Self::with_fields(Kind::Whole, word);
        (word as u8 == Kind::Whole as u8 && header.size() <= room).then_some(header)
    }

    /// Likewise for a sound datagram to one queue pair.
    #[inline]
    pub fn decode_datagram(word: u64, room: usize) -> Option<Self> {
        let header = Self::with_fields(Kind::Datagram, word);
        let fits = header.len >= header.qkey_len() && header.size() <= room;
        (word as u8 == Kind::Datagram as u8 && fits).then_some(header)
    }

    #[inline]
    fn with_fields(kind: Kind, word: u64) -> Self {
        Self {
            kind,
            flags: (word >> 8) as u8,
            len: usize::from((word >> 16) as u16),
            immediate: (word >> 32) as u32,
        }
    }

    /// Reads the header of a record that may take up to `room` bytes.
    #[inline]
    pub fn decode(word: u64, room: usize) -> Result<Self, Fault> {
        let len = usize::from((word >> 16) as u16);
        let (kind, fits) = match word as u8 {
            1 => (Kind::Whole, true),
            2 => (Kind::Written, len == WORD),
            3 => (Kind::Begin, len == WORD),
            4 => (Kind::Piece, len > 0),
            5 => (Kind::Reference, len == 2 * WORD),
            6 => (Kind::Datagram, len >= Self::with_fields(Kind::Datagram, word).qkey_len()),
            7 => (Kind::GroupDatagram, len >= GROUP_PREFIX),
            _ => return Err("a record is of an unknown kind"),
        };
        let header = Self::with_fields(kind, word);
        if !fits || header.size() > room {
            return Err("a record has an impossible length");
        }
        // Without one it would pass for a message, of whatever the receive held before.
        if kind == Kind::Written && header.flags & Self::IMMEDIATE == 0 {
            return Err("the notice of a WRITE has no immediate");
        }
        Ok(header)
    }
}

/// Where an end of a link stands. Counts of messages wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// Its half has not arrived.
    Absent,
    Open,
    /// It is taking its last messages. Its references are void.
    Closing,
    Closed {
        /// How many of its messages it reported as sent. The others are withdrawn.
        completed: u32,
        /// The first message that it did not accept was too large.
        refused: bool,
    },
}

impl State {
    #[inline]
    pub fn encode(self) -> u64 {
        match self {
            Self::Absent => 0,
            Self::Open => 1,
            Self::Closing => 2,
            Self::Closed { completed, refused } => {
                u64::from(completed) << 32 | (3 + u64::from(refused))
            }
        }
    }

    #[inline]
    pub fn decode(word: u64) -> Result<Self, Fault> {
        match word as u32 {
            0 => Ok(Self::Absent),
            1 => Ok(Self::Open),
            2 => Ok(Self::Closing),
            code @ (3 | 4) => {
                Ok(Self::Closed { completed: (word >> 32) as u32, refused: code == 4 })
            }
            _ => Err("its state is unknown"),
        }
    }
}

/// The receives that an end has posted. It stays true however stale it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Credit {
    /// How many in all.
    pub posted: u32,
    /// No unused one is smaller. At most [`SMALL`].
    pub size: u32,
}

impl Credit {
    /// Marks the credit of a shared receive queue, which has no count.
    pub const UNLIMITED: u64 = 1 << 63;

    pub fn encode(self) -> u64 {
        u64::from(self.size) << 32 | u64::from(self.posted)
    }

    /// Reads it for a sender that has got as far as message `sent`.
    #[inline]
    pub fn decode(word: u64, sent: u32) -> Self {
        let unlimited = word & Self::UNLIMITED != 0;
        let posted = if unlimited { sent.wrapping_add(1 << 30) } else { word as u32 };
        Self { posted, size: u32::from((word >> 32) as u16).min(SMALL as u32) }
    }

    /// How many messages from `index` on have a receive.
    #[inline]
    pub fn left(self, index: u32) -> usize {
        (self.posted.wrapping_sub(index) as i32).max(0) as usize
    }

    /// Whether message `index` is sure to find a receive that holds `len` bytes.
    #[inline]
    pub fn covers(self, index: u32, len: u32) -> bool {
        precedes(index, self.posted) && len <= self.size
    }
}

/// `index < count`, for counts that wrap.
#[inline]
pub(super) fn precedes(index: u32, count: u32) -> bool {
    count.wrapping_sub(index) as i32 > 0
}
