use crate::{address::Gid, fabric::GRH_LEN};

/// The header that a card would put before a datagram of `len` bytes.
#[inline]
pub(crate) fn synthetic_grh(source: Gid, destination: Gid, len: usize) -> [u8; GRH_LEN] {
    const VERSION_6: u8 = 0x60;
    const INFINIBAND_TRANSPORT: u8 = 0x1b;
    let mut grh = [0; GRH_LEN];
    grh[0] = VERSION_6;
    grh[4..6].copy_from_slice(&(len as u16).to_be_bytes());
    grh[6] = INFINIBAND_TRANSPORT;
    grh[7] = u8::MAX;
    grh[8..24].copy_from_slice(&source.to_bytes());
    grh[24..].copy_from_slice(&destination.to_bytes());
    grh
}
