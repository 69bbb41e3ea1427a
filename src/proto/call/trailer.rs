//! What each message ends in. With that at the end, a body starts where its buffer does.

use crate::proto::{connection::Violation, suffix::Suffix, transfer::Ticket};
use std::time::Duration;

const HAS_TIMEOUT: u8 = 0x10;
const HAS_TICKET: u8 = 0x20;

/// Which call a message is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CallId(u32);

impl CallId {
    #[inline]
    pub fn new(index: u16, generation: u8) -> Self {
        Self(u32::from(index) | u32::from(generation) << 16)
    }

    /// Its place in the server's window.
    #[inline]
    pub fn index(self) -> usize {
        (self.0 as u16).into()
    }

    /// That of the next call in the same place.
    #[inline]
    pub fn next(self) -> Self {
        Self((self.0 + (1 << 16)) & 0xff_ffff)
    }
}

/// Why a call has no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    Error = 1,
    Panic,
    Expired,
    Cancelled,
    Draining,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Its flags say which [`Options`] lie before the trailer.
    Request {
        method: u32,
        flags: u8,
    },
    Reply,
    /// Its body is the text of the handler's error.
    Failure(Failure),
    /// With how many messages of the request were sent, as it may overtake large ones.
    Cancel {
        messages: u32,
    },
    /// A part of a request's or reply's body of `total` bytes, and not the last.
    Piece {
        total: u32,
    },
    /// The server has answered all calls that it started, and will start no other.
    Drained,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Trailer {
    pub id: CallId,
    pub kind: Kind,
}

impl Trailer {
    pub const LEN: usize = 8;

    /// Takes it off the end of `message`.
    #[inline]
    pub fn decode(message: &mut &[u8]) -> Result<Self, Violation> {
        let word = u64::from_le_bytes(*take_last(message)?);
        let (argument, code) = (word as u32, (word >> 56) as u8);
        let flags = code & (HAS_TIMEOUT | HAS_TICKET);
        let kind = match (code, argument) {
            (_, method) if code & !flags == 1 => Kind::Request { method, flags },
            (2, 0) => Kind::Reply,
            (3, 1) => Kind::Failure(Failure::Error),
            (3, 2) => Kind::Failure(Failure::Panic),
            (3, 3) => Kind::Failure(Failure::Expired),
            (3, 4) => Kind::Failure(Failure::Cancelled),
            (3, 5) => Kind::Failure(Failure::Draining),
            (4, messages) if message.is_empty() => Kind::Cancel { messages },
            (5, total) => Kind::Piece { total },
            (6, 0) if message.is_empty() => Kind::Drained,
            _ => return Err(Violation("a message that calls do not have")),
        };
        Ok(Self { id: CallId((word >> 32) as u32 & 0xff_ffff), kind })
    }
}

impl Suffix for Trailer {
    #[inline]
    fn byte_len(&self) -> usize {
        Self::LEN
    }

    #[inline]
    fn write(&self, room: &mut [u8]) {
        let (code, argument) = match self.kind {
            Kind::Request { method, flags } => (1 | flags, method),
            Kind::Reply => (2, 0),
            Kind::Failure(failure) => (3, failure as u32),
            Kind::Cancel { messages } => (4, messages),
            Kind::Piece { total } => (5, total),
            Kind::Drained => (6, 0),
        };
        let word = u64::from(argument) | u64::from(self.id.0) << 32 | u64::from(code) << 56;
        room.copy_from_slice(&word.to_le_bytes());
    }
}

/// What a request may carry between its body and its trailer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Options<'a> {
    pub ticket: Option<&'a [u8; Ticket::ENCODED_LEN]>,
    pub timeout: Option<Duration>,
}

impl<'a> Options<'a> {
    #[inline]
    pub fn flags(&self) -> u8 {
        self.ticket.map_or(0, |_| HAS_TICKET) | self.timeout.map_or(0, |_| HAS_TIMEOUT)
    }

    /// Takes those that `flags` name off the end of `message`.
    #[inline]
    pub fn decode(message: &mut &'a [u8], flags: u8) -> Result<Self, Violation> {
        let timeout = (flags & HAS_TIMEOUT != 0).then(|| take_last(message)).transpose()?;
        let ticket = (flags & HAS_TICKET != 0).then(|| take_last(message)).transpose()?;
        Ok(Self {
            ticket,
            timeout: timeout.map(|it| Duration::from_nanos(u64::from_le_bytes(*it))),
        })
    }
}

impl Suffix for Options<'_> {
    #[inline]
    fn byte_len(&self) -> usize {
        self.ticket.map_or(0, |ticket| ticket.len()) + self.timeout.map_or(0, |_| 8)
    }

    #[inline]
    fn write(&self, room: &mut [u8]) {
        if let Some((ticket, place)) = self.ticket.zip(room.first_chunk_mut()) {
            *place = *ticket;
        }
        if let Some((timeout, place)) = self.timeout.zip(room.last_chunk_mut()) {
            *place = timeout.as_nanos().try_into().unwrap_or(u64::MAX).to_le_bytes();
        }
    }
}

#[inline]
fn take_last<'a, const N: usize>(message: &mut &'a [u8]) -> Result<&'a [u8; N], Violation> {
    let (front, last) = message.split_last_chunk().ok_or(Violation("a call that is cut short"))?;
    *message = front;
    Ok(last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_decodes_encodes_to_the_same_bytes() {
        let (mut random, mut decoded) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let mut message: Vec<_> = (0..random.usize(..64)).map(|_| random.u8(..)).collect();
            if let Some(end) = message.last_chunk_mut::<8>() {
                end[..4].copy_from_slice(&random.u32(..7).to_le_bytes());
                end[7] &= 0x37;
            }
            let mut body = &message[..];
            let Ok(trailer) = Trailer::decode(&mut body) else { continue };
            let flags = if let Kind::Request { flags, .. } = trailer.kind { flags } else { 0 };
            let Ok(options) = Options::decode(&mut body, flags) else { continue };
            assert_eq!(
                (options.flags(), (body, (options, trailer)).to_vec()),
                (flags, message.clone())
            );
            decoded += 1;
        }
        assert!((1000..10_000).contains(&decoded), "{decoded}");
    }
}
