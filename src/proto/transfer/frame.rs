//! The payload of a connection's Transfer frame: records, or a slice that no card carries.

use super::{
    pages::Stretch,
    record::{LeaseId, SliceId},
};
use crate::address::LocalKey;
use bytes::{Buf, BufMut};

/// Where the bytes of a slice are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source<'a> {
    /// In the frame, one stretch after another.
    Inline(&'a [u8]),
    /// Likewise, from this address of the sender's shared memory.
    Staged(LocalKey, u64),
    /// Each at its own offset from this address of the sender's shared memory.
    InPlace(LocalKey, u64),
}

/// A list as it lies in a frame.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stretches<'a>(&'a [u8]);

impl<'a> Stretches<'a> {
    const EACH: usize = 20;

    pub fn iter(self) -> impl Iterator<Item = Stretch> + Clone + use<'a> {
        self.0.chunks_exact(Self::EACH).map(|mut it| Stretch {
            local: it.get_u64_le(),
            remote: it.get_u64_le(),
            len: it.get_u32_le(),
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Frame<'a> {
    /// Records from number `first` on. The sender has had `heard` of the hearer's.
    Records { first: u64, heard: u64, records: &'a [u8] },
    /// A slice to write into a lease.
    Put { slice: SliceId, lease: LeaseId, stretches: Stretches<'a>, source: Source<'a> },
    /// A slice to read from one.
    Get { slice: SliceId, lease: LeaseId, stretches: Stretches<'a> },
    /// The first `len` bytes of that.
    Got { slice: SliceId, len: u32, source: Source<'a> },
}

impl<'a> Frame<'a> {
    /// The most bytes and stretches of a slice in frames, and of one that lies in a queue pair's frame.
    pub const SLICE: (usize, usize) = (256 << 10, 256);
    pub const SMALL_SLICE: (usize, usize) = (7 << 10, 48);
    pub const MAX_LEN: usize = Self::SLICE.0 + Self::SLICE.1 * Stretches::EACH + 64;
    /// The most slices that one end has in frames.
    pub const MOST_SLICES: usize = 32;

    pub fn decode(mut from: &'a [u8]) -> Option<Self> {
        let (kind, word) = (from.try_get_u8().ok()?, from.try_get_u64_le().ok()?);
        let (slice, second) = (SliceId(word), from.try_get_u64_le().ok()?);
        let mut stretches = || {
            let count = usize::from(from.try_get_u16_le().ok()?);
            let list = Stretches(from.split_off(..count * Stretches::EACH)?);
            let len: u64 = list.iter().map(|stretch| u64::from(stretch.len)).sum();
            (count <= Self::SLICE.1 && len <= Self::SLICE.0 as u64).then_some((list, len))
        };
        Some(match kind {
            0 => Self::Records { first: word, heard: second, records: from },
            1 => {
                let (stretches, len) = stretches()?;
                let source = Source::decode(from, len)?;
                Self::Put { slice, lease: LeaseId(second), stretches, source }
            }
            2 => Self::Get { slice, lease: LeaseId(second), stretches: stretches()?.0 },
            3 => Self::Got {
                slice,
                len: second.try_into().ok()?,
                source: Source::decode(from, second)?,
            },
            _ => return None,
        })
    }

    fn start(to: &mut Vec<u8>, kind: u8, words: [u64; 2]) {
        to.clear();
        to.put_u8(kind);
        words.into_iter().for_each(|word| to.put_u64_le(word));
    }

    /// The records follow.
    pub fn records(to: &mut Vec<u8>, first: u64, heard: u64) {
        Self::start(to, 0, [first, heard]);
    }

    /// With no `source` it is a Get. Bytes that are inline follow.
    pub fn request(
        to: &mut Vec<u8>,
        (slice, lease): (SliceId, LeaseId),
        stretches: impl Iterator<Item = Stretch> + Clone,
        source: Option<Source<'_>>,
    ) {
        Self::start(to, if source.is_some() { 1 } else { 2 }, [slice.0, lease.0]);
        to.put_u16_le(stretches.clone().count() as u16);
        let is_in_place = matches!(source, Some(Source::InPlace(..)));
        for Stretch { local, remote, len } in stretches {
            to.put_u64_le(if is_in_place { local } else { 0 });
            to.put_u64_le(remote);
            to.put_u32_le(len);
        }
        source.inspect(|source| source.encode(to));
    }

    /// Bytes that are inline follow.
    pub fn got(to: &mut Vec<u8>, slice: SliceId, len: usize, source: Source<'_>) {
        Self::start(to, 3, [slice.0, len as u64]);
        source.encode(to);
    }
}

impl<'a> Source<'a> {
    fn encode(self, to: &mut Vec<u8>) {
        let (kind, key, address) = match self {
            Self::Inline(_) => return to.put_u8(0),
            Self::Staged(key, address) => (1, key, address),
            Self::InPlace(key, address) => (2, key, address),
        };
        to.put_u8(kind);
        to.put_u32_le(key.get());
        to.put_u64_le(address);
    }

    fn decode(mut from: &'a [u8], len: u64) -> Option<Self> {
        let kind = from.try_get_u8().ok()?;
        if kind == 0 {
            return (from.len() as u64 == len).then_some(Self::Inline(from));
        }
        let (key, address) =
            (LocalKey::new(from.try_get_u32_le().ok()?), from.try_get_u64_le().ok()?);
        match kind {
            1 => Some(Self::Staged(key, address)),
            2 => Some(Self::InPlace(key, address)),
            _ => None,
        }
    }
}
