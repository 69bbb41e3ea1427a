//! Where a datagram came from.

use crate::{
    address::{Gid, Psn, QueuePairAddress, QueuePairNumber},
    fabric::GRH_LEN,
    qp::Envelope,
};
use std::net::{IpAddr, Ipv4Addr};

/// The sender of the datagram that starts with `grh`. The rest of the address is the receiver's.
#[inline]
pub(crate) fn source_of(
    grh: &[u8],
    envelope: &Envelope,
    local: &QueuePairAddress,
) -> QueuePairAddress {
    let gid = grh.first_chunk().filter(|_| envelope.has_grh()).map_or(Gid::UNSPECIFIED, source_gid);
    // Where ports have no LID, as on RoCE, some cards leave junk in its place.
    let lid = if local.lid.get() == 0 { local.lid } else { envelope.source_lid };
    let number = QueuePairNumber::new(envelope.source_number.get());
    QueuePairAddress { gid, lid, number, psn: Psn::default(), ..*local }
}

/// RoCE v2 puts an IPv4 header into the last 20 bytes and leaves junk before it, so only that
/// header's checksum tells it from an IPv6 one.
#[inline]
pub(super) fn source_gid(grh: &[u8; GRH_LEN]) -> Gid {
    let ipv4 = &grh[20..];
    let checksum_holds = || {
        let words = ipv4.chunks_exact(2).map(|word| u32::from(word[0]) << 8 | u32::from(word[1]));
        words.sum::<u32>().is_multiple_of(0xffff)
    };
    if ipv4[0] == 0x45 && (grh[0] >> 4 != 6 || checksum_holds()) {
        return IpAddr::from(Ipv4Addr::new(ipv4[12], ipv4[13], ipv4[14], ipv4[15])).into();
    }
    Gid::from_bytes(std::array::from_fn(|index| grh[8 + index]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn junk_that_looks_like_ipv6_does_not_hide_an_ipv4_source() {
        let mut grh = [0x66; GRH_LEN];
        let header =
            [0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 0x40, 0x11, 0xb6, 0x76, 192, 0, 2, 1, 192, 0, 2, 2];
        grh[20..].copy_from_slice(&header);
        assert_eq!(source_gid(&grh).to_string(), "::ffff:192.0.2.1");
        // With the checksum wrong, these bytes are the end of an IPv6 header.
        grh[31] ^= 1;
        assert_eq!(source_gid(&grh).to_bytes(), grh[8..24]);
    }
}
