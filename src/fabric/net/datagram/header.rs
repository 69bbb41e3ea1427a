//! What precedes a datagram's payload, as `docs/wire/net.md` describes it.

use crate::address::{QKey, QueuePairNumber};
use bytes::{Buf, BufMut};

pub(crate) const LEN: usize = 20;
/// "VD", and the version.
const MAGIC: [u8; 3] = [b'V', b'D', 1];
const IMMEDIATE: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// A queue pair's number, or a group's tag.
    pub destination: u32,
    pub source: QueuePairNumber,
    pub qkey: QKey,
    pub immediate: Option<u32>,
}

impl Header {
    #[inline]
    pub fn encode(&self, to: &mut Vec<u8>) {
        to.put_slice(&MAGIC);
        to.put_u8(if self.immediate.is_some() { IMMEDIATE } else { 0 });
        to.put_u32_le(self.destination);
        to.put_u32_le(self.source.get());
        to.put_u32_le(self.qkey.get());
        to.put_u32_le(self.immediate.unwrap_or(0));
    }

    /// Splits a UDP payload, unless it is not this protocol's.
    #[inline]
    pub fn decode(datagram: &[u8]) -> Option<(Self, &[u8])> {
        let (header, payload) = datagram.split_at_checked(LEN)?;
        let mut from = header.strip_prefix(&MAGIC)?;
        let flags = from.get_u8();
        let header = Self {
            destination: from.get_u32_le(),
            source: QueuePairNumber::new(from.get_u32_le()),
            qkey: QKey::new(from.get_u32_le()),
            immediate: Some(from.get_u32_le()).filter(|_| flags & IMMEDIATE != 0),
        };
        Some((header, payload))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_survives_the_wire_and_a_short_or_foreign_one_is_refused() {
        let (source, qkey) = (QueuePairNumber::new(2), QKey::new(3));
        let header = Header { destination: 1, source, qkey, immediate: Some(4) };
        let mut wire = Vec::new();
        header.encode(&mut wire);
        wire.push(9);
        assert_eq!(Header::decode(&wire), Some((header, &[9][..])));
        assert_eq!(Header::decode(&wire[..LEN - 1]), None);
        wire[2] += 1;
        assert_eq!(Header::decode(&wire), None);
    }
}
