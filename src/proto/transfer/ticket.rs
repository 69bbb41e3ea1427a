use super::record::LeaseId;
use crate::{Error, ErrorKind, Result, address::serde_as_text, fabric::Access};
use bytes::{Buf, BufMut};
use std::{fmt, str::FromStr};

const VERSION: u8 = 1;
const IS_ON_DEVICE: u8 = 0x80;

/// What the peer needs in order to use a [`Lease`](crate::transfer::Lease). Send it in a message, as
/// [bytes](Self::to_bytes) or as text.
///
/// It holds no key of a card, and is worth nothing on any other connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket {
    /// Names the end of a connection that has lent it.
    pub(crate) lender: u64,
    pub(crate) lease: LeaseId,
    pub(crate) len: u64,
    pub(crate) access: Access,
    /// Only a card can reach its memory.
    pub(crate) is_on_device: bool,
}

impl Ticket {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const ENCODED_LEN: usize = 26;

    /// The bytes that are lent. A transfer's remote ranges count from the first of them.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether no bytes are lent.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What its holder may do.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The form to send.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        let mut rest = &mut bytes[..];
        rest.put_slice(&[
            VERSION,
            self.access.0 | if self.is_on_device { IS_ON_DEVICE } else { 0 },
        ]);
        [self.lender, self.lease.0, self.len].into_iter().for_each(|word| rest.put_u64_le(word));
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) has made.
    ///
    /// # Errors
    /// `InvalidAddress` for anything else.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let ([VERSION, flags, words @ ..], Self::ENCODED_LEN) = (bytes, bytes.len()) else {
            let message = "these bytes are not a ticket: it has 26, and the first is 1";
            return Err(Error::new(ErrorKind::InvalidAddress, message));
        };
        let mut words = words;
        let [lender, lease, len] = [(); 3].map(|()| words.get_u64_le());
        let (access, is_on_device) = (Access(flags & !IS_ON_DEVICE), flags & IS_ON_DEVICE != 0);
        Ok(Self { lender, lease: LeaseId(lease), len, access, is_on_device })
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ticket:")?;
        self.to_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let digits = text.trim().strip_prefix("ticket:")?;
            let byte = |at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok();
            let bytes: Vec<_> = (0..digits.len()).step_by(2).map(byte).collect::<Option<_>>()?;
            Self::from_bytes(&bytes).ok()
        };
        parse().ok_or_else(|| {
            let message = format!("{text:?} is not a ticket: `ticket:` and 52 hexadecimal digits");
            Error::new(ErrorKind::InvalidAddress, message)
        })
    }
}

serde_as_text!(Ticket);
