//! The frames of a connection, as `docs/wire/net.md` describes them. Nothing here does I/O.

use crate::address::{Psn, QueuePairNumber, RemoteAddress, RemoteKey};
use bytes::{Buf, BufMut};

pub(crate) const VERSION: u8 = 1;
/// The most payload in one frame. Between frames, other traffic gets its turn.
pub(crate) const MAX_PAYLOAD: usize = 1 << 20;
pub(crate) const MAX_MESSAGE: usize = 1 << 31;
pub(crate) const MAX_HEADER: usize = 36;
/// READs and atomics that one queue pair may have unanswered.
pub(crate) const MAX_READS: u8 = crate::fabric::soft::MAX_READS;
/// What a request adds to its channel's position, apart from the bytes that it carries.
pub(crate) const REQUEST_COST: u64 = 16;
const PREFIX: usize = 8;

const IMMEDIATE: u8 = 1;
const ACKNOWLEDGE: u8 = 2;
const ANSWER: u8 = 1;
const RELIABLE: u8 = 2;

/// What precedes `payload` bytes of the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// The queue pair that it is for.
    pub channel: QueuePairNumber,
    pub payload: u32,
    pub frame: Frame,
}

/// A place in one of the peer's windows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub address: RemoteAddress,
    pub key: RemoteKey,
}

/// The start of a SEND or a WRITE of `len` bytes in all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Transfer {
    pub len: u32,
    pub immediate: Option<u32>,
    /// The sender waits to hear that it is done.
    pub acknowledge: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    /// Opens a channel. The PSNs tell this life of the two queue pairs from an earlier one.
    Hello {
        from: QueuePairNumber,
        from_psn: Psn,
        to_psn: Psn,
        reliable: bool,
        answer: bool,
    },
    Send(Transfer),
    Write(Transfer, Place),
    /// The next part of the SEND or WRITE under way.
    More,
    Read {
        len: u32,
        place: Place,
    },
    CompareSwap {
        place: Place,
        expected: u64,
        new: u64,
    },
    FetchAdd {
        place: Place,
        add: u64,
    },
    /// The next part of the answer to the oldest READ.
    Data,
    /// The answer to the oldest atomic.
    Value(u64),
    /// How far requests are served, how many receives were ever granted, and the least that any
    /// unused one holds.
    Status {
        position: u64,
        credits: u32,
        fits: u32,
    },
    /// The sender lacks a credit, and gives up after so many of the receiver's pauses.
    Starved {
        retries: u8,
    },
    /// No receive came in that time, after the given number of credits.
    NotReady {
        credits: u32,
    },
    /// The channel's last frame.
    Close(Reason),
    /// Asks for a status. To no channel, it only gives the peer's kernel something to acknowledge.
    Ping,
}

/// Why a channel closed. All but the first are the fate of the oldest unfinished request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Stopped = 0,
    InvalidRequest = 1,
    AccessDenied = 2,
}

/// What is wrong with a peer's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub &'static str);

impl Header {
    pub fn bare(channel: QueuePairNumber, frame: Frame) -> Self {
        Self { channel, payload: 0, frame }
    }

    #[inline]
    pub fn encode(&self, to: &mut Vec<u8>) {
        let prefix = |to: &mut Vec<u8>, kind: u8, flags: u8| {
            let (low, high) = (self.channel.get() << 8 | u32::from(kind), self.payload << 8);
            to.put_u64_le(u64::from(high | u32::from(flags)) << 32 | u64::from(low));
        };
        let transfer = |to: &mut Vec<u8>, kind, transfer: Transfer| {
            let Transfer { len, immediate, acknowledge } = transfer;
            prefix(to, kind, flag(immediate.is_some(), IMMEDIATE) | flag(acknowledge, ACKNOWLEDGE));
            to.put_u64_le(u64::from(immediate.unwrap_or(0)) << 32 | u64::from(len));
        };
        let put_place = |to: &mut Vec<u8>, place: Place| {
            to.put_u64_le(place.address.get());
            to.put_u32_le(place.key.get());
        };
        match self.frame {
            Frame::Hello { from, from_psn, to_psn, reliable, answer } => {
                prefix(to, 1, flag(answer, ANSWER) | flag(reliable, RELIABLE));
                to.put_u32_le(from.get() << 8 | u32::from(VERSION));
                to.put_u32_le(from_psn.get());
                to.put_u32_le(to_psn.get());
            }
            Frame::Send(send) => transfer(to, 2, send),
            Frame::Write(write, place) => {
                transfer(to, 3, write);
                put_place(to, place);
            }
            Frame::More => prefix(to, 4, 0),
            Frame::Read { len, place } => {
                prefix(to, 5, 0);
                to.put_u32_le(len);
                put_place(to, place);
            }
            Frame::CompareSwap { place, expected, new } => {
                prefix(to, 6, 0);
                put_place(to, place);
                to.put_u64_le(expected);
                to.put_u64_le(new);
            }
            Frame::FetchAdd { place, add } => {
                prefix(to, 7, 0);
                put_place(to, place);
                to.put_u64_le(add);
            }
            Frame::Data => prefix(to, 8, 0),
            Frame::Value(value) => {
                prefix(to, 9, 0);
                to.put_u64_le(value);
            }
            Frame::Status { position, credits, fits } => {
                prefix(to, 10, 0);
                to.put_u64_le(position);
                to.put_u32_le(credits);
                to.put_u32_le(fits);
            }
            Frame::Starved { retries } => prefix(to, 11, retries),
            Frame::NotReady { credits } => {
                prefix(to, 12, 0);
                to.put_u32_le(credits);
            }
            Frame::Close(reason) => prefix(to, 13, reason as u8),
            Frame::Ping => prefix(to, 14, 0),
        }
    }

    /// The header at the front of `bytes` and its length, or `None` if it is not all there yet.
    #[inline]
    pub fn decode(bytes: &[u8]) -> Result<Option<(Self, usize)>, Violation> {
        const LENGTHS: [u8; 14] = [20, 16, 28, 8, 24, 36, 28, 8, 16, 24, 8, 12, 8, 8];
        let Some(&kind) = bytes.first() else { return Ok(None) };
        let len = LENGTHS.get(usize::from(kind.wrapping_sub(1)));
        let len = usize::from(*len.ok_or(Violation("a frame of an unknown kind"))?);
        let Some(mut from) = bytes.get(..len.max(PREFIX)) else { return Ok(None) };
        let from = &mut from;
        let channel = QueuePairNumber::new(from.get_u32_le() >> 8);
        let word = from.get_u32_le();
        let (flags, payload) = (word as u8, word >> 8);
        let frame = match kind {
            1 => get_hello(from, flags)?,
            2 => Frame::Send(get_transfer(from, flags)),
            3 => Frame::Write(get_transfer(from, flags), get_place(from)),
            4 => Frame::More,
            5 => Frame::Read { len: from.get_u32_le(), place: get_place(from) },
            6 => {
                let place = get_place(from);
                Frame::CompareSwap { place, expected: from.get_u64_le(), new: from.get_u64_le() }
            }
            7 => Frame::FetchAdd { place: get_place(from), add: from.get_u64_le() },
            8 => Frame::Data,
            9 => Frame::Value(from.get_u64_le()),
            10 => {
                let position = from.get_u64_le();
                Frame::Status { position, credits: from.get_u32_le(), fits: from.get_u32_le() }
            }
            11 => Frame::Starved { retries: flags.min(6) },
            12 => Frame::NotReady { credits: from.get_u32_le() },
            13 => Frame::Close(match flags {
                1 => Reason::InvalidRequest,
                2 => Reason::AccessDenied,
                _ => Reason::Stopped,
            }),
            _ => Frame::Ping,
        };
        let (total, room) = match frame {
            Frame::Send(Transfer { len, .. }) | Frame::Write(Transfer { len, .. }, _) => (len, len),
            Frame::Read { len, .. } => (len, 0),
            Frame::More | Frame::Data => (0, u32::MAX),
            _ => (0, 0),
        };
        if total as usize > MAX_MESSAGE || payload > room.min(MAX_PAYLOAD as u32) {
            return Err(Violation("a length above the limit"));
        }
        Ok(Some((Self { channel, payload, frame }, len)))
    }
}

fn flag(set: bool, bit: u8) -> u8 {
    if set { bit } else { 0 }
}

fn get_hello(from: &mut &[u8], flags: u8) -> Result<Frame, Violation> {
    let word = from.get_u32_le();
    if word as u8 != VERSION {
        return Err(Violation("frames of another version: run the same release on both ends"));
    }
    Ok(Frame::Hello {
        from: QueuePairNumber::new(word >> 8),
        from_psn: Psn::new(from.get_u32_le()),
        to_psn: Psn::new(from.get_u32_le()),
        reliable: flags & RELIABLE != 0,
        answer: flags & ANSWER != 0,
    })
}

#[inline]
fn get_transfer(from: &mut &[u8], flags: u8) -> Transfer {
    let (len, immediate) = (from.get_u32_le(), from.get_u32_le());
    let immediate = (flags & IMMEDIATE != 0).then_some(immediate);
    Transfer { len, immediate, acknowledge: flags & ACKNOWLEDGE != 0 }
}

fn get_place(from: &mut &[u8]) -> Place {
    Place { address: RemoteAddress::new(from.get_u64_le()), key: RemoteKey::new(from.get_u32_le()) }
}

/// Finds headers in a stream that arrives in pieces of any size.
#[derive(Debug)]
pub(crate) struct HeaderReader {
    held: [u8; MAX_HEADER],
    len: u8,
}

impl HeaderReader {
    pub fn new() -> Self {
        Self { held: [0; MAX_HEADER], len: 0 }
    }

    pub fn is_between_frames(&self) -> bool {
        self.len == 0
    }

    /// Takes a header off the front of `bytes`, or keeps all of them as the start of one.
    #[inline]
    pub fn read(&mut self, bytes: &mut &[u8]) -> Result<Option<Header>, Violation> {
        if self.len == 0
            && let Some((header, len)) = Header::decode(bytes)?
        {
            bytes.advance(len);
            return Ok(Some(header));
        }
        let held = usize::from(self.len);
        let added = bytes.len().min(MAX_HEADER - held);
        self.held[held..held + added].copy_from_slice(&bytes[..added]);
        let decoded = Header::decode(&self.held[..held + added])?;
        bytes.advance(decoded.map_or(added, |(_, len)| len - held));
        self.len = if decoded.is_some() { 0 } else { (held + added) as u8 };
        Ok(decoded.map(|(header, _)| header))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one_of_each() -> Vec<Header> {
        let place = Place { address: RemoteAddress::new(u64::MAX - 8), key: RemoteKey::new(77) };
        let transfer = Transfer { len: 1 << 31, immediate: Some(5), acknowledge: true };
        let channel = QueuePairNumber::new(0xab_cdef);
        let (from_psn, to_psn) = (Psn::new(1), Psn::new(2));
        let bare = [
            Frame::Hello { from: channel, from_psn, to_psn, reliable: true, answer: false },
            Frame::Read { len: 9, place },
            Frame::CompareSwap { place, expected: 3, new: 4 },
            Frame::FetchAdd { place, add: 6 },
            Frame::Value(7),
            Frame::Status { position: 1 << 40, credits: 8, fits: 9 },
            Frame::Starved { retries: 6 },
            Frame::NotReady { credits: 10 },
            Frame::Close(Reason::AccessDenied),
            Frame::Ping,
        ];
        let plain = Transfer { immediate: None, acknowledge: false, ..transfer };
        let loaded = [Frame::Send(plain), Frame::Write(transfer, place), Frame::More, Frame::Data];
        let loaded = loaded.map(|frame| Header { channel, payload: MAX_PAYLOAD as u32, frame });
        bare.into_iter().map(|frame| Header::bare(channel, frame)).chain(loaded).collect()
    }

    #[test]
    fn every_header_survives_being_cut_anywhere() {
        let mut stream = Vec::new();
        one_of_each().iter().for_each(|header| header.encode(&mut stream));
        for piece in 1..=stream.len() {
            let (mut reader, mut found) = (HeaderReader::new(), Vec::new());
            for mut bytes in stream.chunks(piece) {
                while !bytes.is_empty() {
                    found.extend(reader.read(&mut bytes).unwrap());
                }
            }
            assert_eq!(found, one_of_each());
        }
    }

    #[test]
    fn a_payload_beyond_what_the_frame_may_carry_is_refused() {
        for header in one_of_each() {
            let mut bytes = Vec::new();
            Header { payload: header.payload + 1, ..header }.encode(&mut bytes);
            assert_eq!(Header::decode(&bytes), Err(Violation("a length above the limit")));
        }
    }

    #[test]
    fn whatever_decodes_from_random_bytes_encodes_to_the_same_header() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut decoded = 0;
        for _ in 0..20_000 {
            let mut bytes = [0; MAX_HEADER].map(|_| random.u8(..) * random.u8(..2));
            bytes[0] %= 16;
            if let Ok(Some((header, len))) = Header::decode(&bytes) {
                let mut again = Vec::new();
                header.encode(&mut again);
                assert_eq!(Header::decode(&again), Ok(Some((header, len))));
                decoded += 1;
            }
        }
        assert!(decoded > 1000);
    }
}
