use crate::{
    Error, ErrorKind, Result,
    address::{RemoteAddress, RemoteKey, serde_as_text},
};
use std::{fmt, str::FromStr};

/// A peer's [`Window`](super::Window), or part of one: the target of WRITE, READ and atomics.
///
/// Pass it as text or as bytes; both forms start with their version. Whoever has it can use the
/// window, so treat it as a secret.
///
/// ```
/// # use verbline::memory::RemoteWindow;
/// let table: RemoteWindow = "window1:1000:100:2a".parse()?;
/// let row = table.slice(64, 32)?;
/// assert_eq!((row.address().get(), row.len()), (0x1040, 32));
/// assert!(table.slice(250, 32).is_err());
/// assert_eq!(RemoteWindow::from_bytes(&row.to_bytes())?, row);
/// # Ok::<(), verbline::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteWindow {
    address: RemoteAddress,
    len: u64,
    key: RemoteKey,
}

impl RemoteWindow {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const ENCODED_LEN: usize = 21;

    /// A window from the fields that a C program would send.
    pub fn new(address: RemoteAddress, len: u64, key: RemoteKey) -> Self {
        Self { address, len, key }
    }

    /// The address of its first byte.
    #[inline]
    pub fn address(&self) -> RemoteAddress {
        self.address
    }

    /// Its size in bytes.
    #[inline]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The key that opens it.
    #[inline]
    pub fn key(&self) -> RemoteKey {
        self.key
    }

    /// The `len` bytes from `offset`. The key still opens the whole window.
    ///
    /// # Errors
    /// `OutOfBounds` if they are not all within this one.
    #[inline]
    pub fn slice(&self, offset: u64, len: u64) -> Result<Self> {
        check_bounds(offset, len, self.len)?;
        let address = RemoteAddress::new(self.address.get().wrapping_add(offset));
        Ok(Self { address, len, key: self.key })
    }

    /// A version byte, then the address, length and key, each big-endian.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [1; Self::ENCODED_LEN];
        bytes[1..9].copy_from_slice(&self.address.get().to_be_bytes());
        bytes[9..17].copy_from_slice(&self.len.to_be_bytes());
        bytes[17..].copy_from_slice(&self.key.get().to_be_bytes());
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    /// `InvalidAddress` for another length or version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        use bytes::Buf;
        let (Some((1, mut fields)), Self::ENCODED_LEN) = (bytes.split_first(), bytes.len()) else {
            let message = "these bytes are not a remote window: it has 21, and the first is 1";
            return Err(Error::new(ErrorKind::InvalidAddress, message));
        };
        let address = RemoteAddress::new(fields.get_u64());
        Ok(Self { address, len: fields.get_u64(), key: RemoteKey::new(fields.get_u32()) })
    }
}

#[inline]
pub(super) fn check_bounds(offset: u64, len: u64, size: u64) -> Result<()> {
    #[cold]
    fn outside(offset: u64, len: u64, size: u64) -> Error {
        let message = format!("{len} bytes at offset {offset} lie outside a window of {size}");
        Error::new(ErrorKind::OutOfBounds, message)
    }
    if len <= size && offset <= size - len { Ok(()) } else { Err(outside(offset, len, size)) }
}

impl fmt::Display for RemoteWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "window1:{:x}:{:x}:{:x}", self.address.get(), self.len, self.key.get())
    }
}

impl FromStr for RemoteWindow {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let mut fields = text.trim().strip_prefix("window1:")?.splitn(3, ':');
            let mut field = || u64::from_str_radix(fields.next()?, 16).ok();
            let (address, len) = (RemoteAddress::new(field()?), field()?);
            Some(Self { address, len, key: RemoteKey::new(field()?.try_into().ok()?) })
        };
        parse().ok_or_else(|| {
            let message = format!("{text:?} is not a remote window, `window1:ADDRESS:LENGTH:KEY`");
            Error::new(ErrorKind::InvalidAddress, message)
        })
    }
}

serde_as_text!(RemoteWindow);
