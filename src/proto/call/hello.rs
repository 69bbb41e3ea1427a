//! The first message of each end.

use crate::{Error, ErrorKind, Result};
use std::num::NonZeroU16;

const MAGIC: [u8; 4] = *b"VLRP";
const VERSION: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hello {
    Client,
    /// With the most calls that it lets a client have unanswered.
    Server(NonZeroU16),
}

impl Hello {
    pub fn encode(self) -> [u8; 7] {
        let window = if let Self::Server(window) = self { window.get() } else { 0 };
        let ([a, b, c, d], [low, high]) = (MAGIC, window.to_le_bytes());
        [a, b, c, d, VERSION, low, high]
    }

    /// The window in a server's hello.
    pub fn of_server(bytes: &[u8]) -> Result<NonZeroU16> {
        match Self::decode(bytes)? {
            Self::Server(window) => Ok(window),
            Self::Client => Err(refusal("it is no server of calls".into())),
        }
    }

    pub fn of_client(bytes: &[u8]) -> Result<()> {
        match Self::decode(bytes)? {
            Self::Server(_) => Err(refusal("it is a server too".into())),
            Self::Client => Ok(()),
        }
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        match bytes.strip_prefix(&MAGIC) {
            Some(&[VERSION, low, high]) => {
                Ok(NonZeroU16::new(u16::from_le_bytes([low, high]))
                    .map_or(Self::Client, Self::Server))
            }
            Some(&[other, ..]) if other != VERSION => Err(refusal(format!(
                "it speaks version {other} of their protocol, and this end version {VERSION}. \
                 Upgrade the older end"
            ))),
            _ => Err(refusal("it speaks another protocol on this connection".into())),
        }
    }
}

fn refusal(reason: String) -> Error {
    Error::new(ErrorKind::Protocol, format!("cannot exchange calls with the peer: {reason}"))
}
