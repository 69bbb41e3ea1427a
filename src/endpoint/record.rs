//! What data packets carry. `docs/wire/endpoint.md` describes it.

use crate::address::QueuePairAddress;
use bytes::{Buf, BufMut};

/// The length of [`Record::Run`].
pub const RUN_LEN: usize = 12;
/// Where in a [`Record::Run`] its count is.
pub const RUN_COUNT_AT: usize = 1;

/// One attempt of a receiver to get a large message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    /// The sender's number for the message.
    pub offer: u64,
    /// The receiver's.
    pub transfer: u32,
    pub attempt: u32,
}

/// How a large message is to travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Pieces,
    /// To this RC queue pair, which waits to be told its peer.
    Unlinked(QueuePairAddress),
    /// To this RC queue pair, which is connected.
    Linked(QueuePairAddress),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// `count` whole messages of `len` bytes each follow.
    Run { count: u8, len: u16, tag: u64 },
    /// The rest of the packet begins a message.
    Start { len: u32, tag: u64 },
    /// The rest of the packet continues it.
    More,
    /// A large message waits at the sender.
    Offer { len: u32, tag: u64, offer: u64 },
    /// The receiver wants its first `len` bytes.
    Accept { claim: Claim, len: u32, way: Way },
    /// The sender's RC queue pair.
    Link { claim: Claim, address: QueuePairAddress },
    /// The sender cannot go that way: this time, or for good.
    Refuse { claim: Claim, for_good: bool },
    /// The rest of the packet continues a large message.
    Piece { claim: Claim },
    /// The sender may free it: it was received, or `declined` by an endpoint that is closing.
    Done { offer: u64, declined: bool },
}

impl Record {
    /// The length of the longest that has bytes after it.
    pub const MAX_PREFIX_LEN: usize = 17;

    /// Whether it brings a new message or a part of one, which a pause holds back.
    pub fn obeys_pause(&self) -> bool {
        matches!(self, Self::Run { .. } | Self::Start { .. } | Self::More | Self::Offer { .. })
    }

    #[inline]
    pub fn write(&self, to: &mut impl BufMut) {
        fn begin(to: &mut impl BufMut, kind: u8, claim: &Claim) {
            to.put_u8(kind);
            to.put_u64_le(claim.offer);
            to.put_u32_le(claim.transfer);
            to.put_u32_le(claim.attempt);
        }

        match *self {
            Self::Run { count, len, tag } => {
                to.put_u32_le(1 | u32::from(count) << 8 | u32::from(len) << 16);
                to.put_u64_le(tag);
            }
            Self::Start { len, tag } => {
                to.put_u8(2);
                to.put_u32_le(len);
                to.put_u64_le(tag);
            }
            Self::More => to.put_u8(3),
            Self::Offer { len, tag, offer } => {
                to.put_u8(4);
                to.put_u32_le(len);
                to.put_u64_le(tag);
                to.put_u64_le(offer);
            }
            Self::Accept { claim, len, way } => {
                let (kind, address) = match way {
                    Way::Pieces => (5, None),
                    Way::Unlinked(address) => (6, Some(address)),
                    Way::Linked(address) => (7, Some(address)),
                };
                begin(to, kind, &claim);
                to.put_u32_le(len);
                address.into_iter().for_each(|address| to.put_slice(&address.to_wire()));
            }
            Self::Link { claim, address } => {
                begin(to, 8, &claim);
                to.put_slice(&address.to_wire());
            }
            Self::Refuse { claim, for_good } => {
                begin(to, 9, &claim);
                to.put_u8(for_good.into());
            }
            Self::Piece { claim } => begin(to, 10, &claim),
            Self::Done { offer, declined } => {
                to.put_u8(11 + u8::from(declined));
                to.put_u64_le(offer);
            }
        }
    }

    /// The record at the front of `bytes` and its length, unless it is malformed.
    #[inline]
    pub fn read(bytes: &[u8]) -> Option<(Self, usize)> {
        if let Some(&[1, count, low, high, tag @ ..]) = bytes.first_chunk::<RUN_LEN>() {
            let (len, tag) = (u16::from_le_bytes([low, high]), u64::from_le_bytes(tag));
            return Some((Self::Run { count, len, tag }, RUN_LEN));
        }
        let mut fields = Fields(bytes);
        Some((fields.record()?, bytes.len() - fields.0.len()))
    }
}

struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn record(&mut self) -> Option<Record> {
        Some(match self.0.try_get_u8().ok()? {
            2 => Record::Start { len: self.word()?, tag: self.long()? },
            3 => Record::More,
            4 => Record::Offer { len: self.word()?, tag: self.long()?, offer: self.long()? },
            kind @ 5..=7 => Record::Accept {
                claim: self.claim()?,
                len: self.word()?,
                way: match kind {
                    5 => Way::Pieces,
                    6 => Way::Unlinked(self.address()?),
                    _ => Way::Linked(self.address()?),
                },
            },
            8 => Record::Link { claim: self.claim()?, address: self.address()? },
            9 => Record::Refuse { claim: self.claim()?, for_good: self.0.try_get_u8().ok()? != 0 },
            10 => Record::Piece { claim: self.claim()? },
            kind @ (11 | 12) => Record::Done { offer: self.long()?, declined: kind == 12 },
            _ => return None,
        })
    }

    fn word(&mut self) -> Option<u32> {
        self.0.try_get_u32_le().ok()
    }

    fn long(&mut self) -> Option<u64> {
        self.0.try_get_u64_le().ok()
    }

    fn claim(&mut self) -> Option<Claim> {
        Some(Claim { offer: self.long()?, transfer: self.word()?, attempt: self.word()? })
    }

    fn address(&mut self) -> Option<QueuePairAddress> {
        let wire;
        (wire, self.0) = self.0.split_first_chunk()?;
        QueuePairAddress::from_wire(wire)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_record_reads_back_whole_and_not_when_cut_short() {
        let address = "shm1://[fe80::1]:7/9?psn=9&mtu=512&qkey=4&reads=2".parse().unwrap();
        let claim = Claim { offer: u64::MAX - 1, transfer: 2, attempt: 3 };
        for record in [
            Record::Run { count: 200, len: 4000, tag: 1 << 60 },
            Record::Start { len: 70_000, tag: 5 },
            Record::More,
            Record::Offer { len: 1 << 30, tag: 6, offer: 7 },
            Record::Accept { claim, len: 8, way: Way::Pieces },
            Record::Accept { claim, len: 8, way: Way::Unlinked(address) },
            Record::Accept { claim, len: 8, way: Way::Linked(address) },
            Record::Link { claim, address },
            Record::Refuse { claim, for_good: true },
            Record::Piece { claim },
            Record::Done { offer: 9, declined: true },
        ] {
            let mut bytes = Vec::new();
            record.write(&mut bytes);
            assert_eq!(Record::read(&bytes), Some((record, bytes.len())));
            assert!((0..bytes.len()).all(|len| Record::read(&bytes[..len]).is_none()));
        }
    }
}
