//! What data packets carry. `docs/wire/endpoint.md` describes it.

use crate::{address::QueuePairAddress, proto::Label};
use bytes::{Buf, BufMut};

/// The length of [`Record::Run`].
pub const RUN_LEN: usize = 12;
pub const MAX_MESSAGE_LEN: usize = 1 << 30;
/// The largest message that may travel without being asked for.
pub const MAX_EAGER_LEN: usize = 1 << 20;

/// A message's tag, as the label of a run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tag(pub u64);

impl Label for Tag {
    const HEADER_LEN: usize = RUN_LEN;
    const MAX_RUN: u16 = u8::MAX as u16;

    #[inline]
    fn write_header(self, len: u16, count: u16, to: &mut [u8]) {
        to[..4].copy_from_slice(&(1 | u32::from(count) << 8 | u32::from(len) << 16).to_le_bytes());
        to[4..RUN_LEN].copy_from_slice(&self.0.to_le_bytes());
    }
}

/// One attempt of a receiver to get a large message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Request {
    /// The sender's number for the message.
    pub id: u64,
    /// The receiver's.
    pub transfer: u32,
    pub attempt: u32,
}

/// A *channel* is a pair of connected RC queue pairs, which the receiver numbers from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// `count` whole messages of `len` bytes each follow.
    Run { count: u8, len: u16, tag: u64 },
    /// The rest of the packet begins a message.
    First { len: u32, tag: u64 },
    /// The rest of the packet continues it.
    Next,
    /// A large message waits at the sender. With `direct`, a channel could carry it.
    Rts { len: u32, tag: u64, id: u64, direct: bool },
    /// The receiver wants its first `len` bytes on a channel, or with 0 in fragments.
    Cts { request: Request, len: u32, channel: u32 },
    /// The rest of the packet continues a large message.
    Fragment { request: Request },
    /// The sender may free it: it was received, or `declined` by an endpoint that is closing.
    Fin { id: u64, declined: bool },
    /// The receiver's end of a new channel.
    Connect { channel: u32, address: QueuePairAddress },
    /// The sender's end.
    Accept { channel: u32, address: QueuePairAddress },
    /// The sender has no such channel, or no longer.
    Disconnect { channel: u32 },
    /// Sends under this tag are to wait, or may go on.
    Pause { tag: u64, paused: bool },
}

impl Record {
    /// The lengths of those that have a part of a message after them.
    pub const FIRST_LEN: usize = 13;
    pub const NEXT_LEN: usize = 1;
    pub const FRAGMENT_LEN: usize = 17;

    /// Whether it brings a new message or a part of one, which the transport's pause holds back.
    pub fn obeys_pause(&self) -> bool {
        matches!(self, Self::Run { .. } | Self::First { .. } | Self::Next | Self::Rts { .. })
    }

    pub fn write(&self, to: &mut impl BufMut) {
        let mut put = |fields: &[&[u8]]| fields.iter().for_each(|field| to.put_slice(field));
        let (word, long) = (u32::to_le_bytes, u64::to_le_bytes);
        match *self {
            Self::Run { count, len, tag } => put(&[&[1, count], &len.to_le_bytes(), &long(tag)]),
            Self::First { len, tag } => put(&[&[2], &word(len), &long(tag)]),
            Self::Next => put(&[&[3]]),
            Self::Rts { len, tag, id, direct } => {
                put(&[&[4], &word(len), &long(tag), &long(id), &[direct.into()]]);
            }
            Self::Cts { request: Request { id, transfer, attempt }, len, channel } => {
                put(&[
                    &[5],
                    &long(id),
                    &word(transfer),
                    &word(attempt),
                    &word(len),
                    &word(channel),
                ]);
            }
            Self::Fragment { request: Request { id, transfer, attempt } } => {
                put(&[&[6], &long(id), &word(transfer), &word(attempt)]);
            }
            Self::Fin { id, declined } => put(&[&[7], &long(id), &[declined.into()]]),
            Self::Connect { channel, address } => put(&[&[8], &word(channel), &address.to_wire()]),
            Self::Accept { channel, address } => put(&[&[9], &word(channel), &address.to_wire()]),
            Self::Disconnect { channel } => put(&[&[10], &word(channel)]),
            Self::Pause { tag, paused } => put(&[&[11], &long(tag), &[paused.into()]]),
        }
    }

    /// The count, length and tag of the run at the front of `bytes`, if that is one.
    #[inline]
    pub fn read_run(bytes: &[u8]) -> Option<(u8, u16, u64)> {
        let &[1, count, low, high, tag @ ..] = bytes.first_chunk::<RUN_LEN>()? else { return None };
        Some((count, u16::from_le_bytes([low, high]), u64::from_le_bytes(tag)))
    }

    /// The record at the front of `bytes` and its length, unless it is malformed.
    pub fn read(bytes: &[u8]) -> Option<(Self, usize)> {
        if let Some((count, len, tag)) = Self::read_run(bytes) {
            return Some((Self::Run { count, len, tag }, RUN_LEN));
        }
        let mut it = Fields(bytes);
        let record = match it.0.try_get_u8().ok()? {
            2 => Self::First { len: it.word()?, tag: it.long()? },
            3 => Self::Next,
            4 => Self::Rts { len: it.word()?, tag: it.long()?, id: it.long()?, direct: it.flag()? },
            5 => Self::Cts { request: it.request()?, len: it.word()?, channel: it.word()? },
            6 => Self::Fragment { request: it.request()? },
            7 => Self::Fin { id: it.long()?, declined: it.flag()? },
            8 => Self::Connect { channel: it.word()?, address: it.address()? },
            9 => Self::Accept { channel: it.word()?, address: it.address()? },
            10 => Self::Disconnect { channel: it.word()? },
            11 => Self::Pause { tag: it.long()?, paused: it.flag()? },
            _ => return None,
        };
        Some((record, bytes.len() - it.0.len()))
    }
}

struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn flag(&mut self) -> Option<bool> {
        Some(self.0.try_get_u8().ok()? != 0)
    }

    fn word(&mut self) -> Option<u32> {
        self.0.try_get_u32_le().ok()
    }

    fn long(&mut self) -> Option<u64> {
        self.0.try_get_u64_le().ok()
    }

    fn request(&mut self) -> Option<Request> {
        Some(Request { id: self.long()?, transfer: self.word()?, attempt: self.word()? })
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
        let request = Request { id: u64::MAX - 1, transfer: 2, attempt: 3 };
        for (record, len) in [
            (Record::Run { count: 200, len: 4000, tag: 1 << 60 }, RUN_LEN),
            (Record::First { len: 70_000, tag: 5 }, Record::FIRST_LEN),
            (Record::Next, Record::NEXT_LEN),
            (Record::Rts { len: 1 << 30, tag: 6, id: 7, direct: true }, 22),
            (Record::Cts { request, len: 8, channel: 9 }, 25),
            (Record::Fragment { request }, Record::FRAGMENT_LEN),
            (Record::Fin { id: 9, declined: true }, 10),
            (Record::Connect { channel: 1, address }, 37),
            (Record::Accept { channel: 2, address }, 37),
            (Record::Disconnect { channel: 3 }, 5),
            (Record::Pause { tag: 4, paused: true }, 10),
        ] {
            let mut bytes = Vec::new();
            record.write(&mut bytes);
            assert_eq!(Record::read(&bytes), Some((record, len)));
            assert!((0..bytes.len()).all(|len| Record::read(&bytes[..len]).is_none()));
        }
    }
}
