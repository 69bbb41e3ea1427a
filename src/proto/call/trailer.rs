//! What each message ends in. With that at the end, a body starts where its buffer does.

use crate::proto::connection::Violation;
use smallvec::SmallVec;
use std::time::Duration;

const HAS_TIMEOUT: u8 = 0x10;

/// Which call a message is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CallId {
    /// Its place in the server's window.
    pub index: u16,
    /// Tells it from the call that had the place before.
    pub generation: u8,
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
    Request {
        method: u32,
        timeout: Option<Duration>,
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

pub(crate) type Encoded = SmallVec<[u8; 16]>;

impl Trailer {
    /// The bytes of one with no optional field.
    pub const LEN: usize = 8;

    #[inline]
    pub fn encode(self) -> Encoded {
        let mut bytes = Encoded::new();
        let (code, argument) = match self.kind {
            Kind::Request { method, timeout: None } => (1, method),
            Kind::Request { method, timeout: Some(timeout) } => {
                let microseconds = timeout.as_nanos().div_ceil(1000).try_into().unwrap_or(u64::MAX);
                bytes.extend_from_slice(&microseconds.to_le_bytes());
                (1 | HAS_TIMEOUT, method)
            }
            Kind::Reply => (2, 0),
            Kind::Failure(failure) => (3, failure as u32),
            Kind::Cancel { messages } => (4, messages),
            Kind::Piece { total } => (5, total),
            Kind::Drained => (6, 0),
        };
        let CallId { index, generation } = self.id;
        let id = u64::from(index) | u64::from(generation) << 16;
        let word = u64::from(argument) | id << 32 | u64::from(code) << 56;
        bytes.extend_from_slice(&word.to_le_bytes());
        bytes
    }

    /// The trailer of `message`, and the length of the body before it.
    #[inline]
    pub fn decode(mut message: &[u8]) -> Result<(Self, usize), Violation> {
        let word = u64::from_le_bytes(take_last(&mut message)?);
        let (argument, code) = (word as u32, (word >> 56) as u8);
        let id = CallId { index: (word >> 32) as u16, generation: (word >> 48) as u8 };
        let kind = match (code, argument) {
            (_, method) if code & !HAS_TIMEOUT == 1 => {
                let timeout = (code & HAS_TIMEOUT != 0).then(|| take_last(&mut message));
                let timeout = timeout.transpose()?.map(u64::from_le_bytes);
                Kind::Request { method, timeout: timeout.map(Duration::from_micros) }
            }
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
        Ok((Self { id, kind }, message.len()))
    }
}

#[inline]
fn take_last<const N: usize>(message: &mut &[u8]) -> Result<[u8; N], Violation> {
    let (front, last) = message.split_last_chunk().ok_or(Violation("a call that is cut short"))?;
    *message = front;
    Ok(*last)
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
            if let Ok((trailer, body_len)) = Trailer::decode(&message) {
                assert_eq!(trailer.encode()[..], message[body_len..]);
                decoded += 1;
            }
        }
        assert!((1000..10_000).contains(&decoded), "{decoded}");
    }
}
