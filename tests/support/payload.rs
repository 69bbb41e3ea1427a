//! Payloads that show where they went wrong.

use std::ops::Range;
use verbline::{
    Result,
    memory::{Buffer, Pool},
};

/// `len` bytes that depend on `seed`, and do not repeat at any power of two.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    const PERIOD: usize = 4099;
    let mut bytes = vec![0; len.min(PERIOD)];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    while bytes.len() < len {
        bytes.extend_from_within(..bytes.len().min(len - bytes.len()));
    }
    bytes
}

/// A full buffer that holds [`pattern`].
pub async fn patterned(pool: &Pool, seed: u64, len: usize) -> Result<Buffer> {
    pool.copy_from_slice(&pattern(seed, len)).await
}

/// A message that holds its serial number, for [`serial_of`].
pub async fn numbered(pool: &Pool, serial: usize) -> Result<Buffer> {
    pool.copy_from_slice(&serial.to_le_bytes()).await
}

pub async fn numbered_batch(pool: &Pool, serials: Range<usize>) -> Result<Vec<Buffer>> {
    let mut batch = Vec::new();
    for serial in serials {
        batch.push(numbered(pool, serial).await?);
    }
    Ok(batch)
}

#[track_caller]
pub fn serial_of(message: &[u8]) -> usize {
    usize::from_le_bytes(message.try_into().expect("a numbered message"))
}
