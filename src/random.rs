//! Values that a peer must not be able to guess: keys, sequence numbers, identities.

use crate::{Error, Result};
use rustix::rand::{GetRandomFlags, getrandom};

/// Up to 256 bytes from the kernel, which fills that many in one call.
pub(crate) fn bytes<const N: usize>() -> Result<[u8; N]> {
    const { assert!(N <= 256) };
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty()))
        .map_err(|cause| Error::os("get random bytes", cause))?;
    Ok(bytes)
}
