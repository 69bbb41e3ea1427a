//! The fuzz check of the header before a datagram.

use super::grh::source_gid;
use crate::{fabric::GRH_LEN, fuzz_input::Input};
use std::net::IpAddr;

/// A sound IPv4 header is found behind any junk, and any other source lies where IPv6 has it.
pub(crate) fn route_header(input: &mut Input<'_>) -> bool {
    let mut grh = input.array::<GRH_LEN>();
    let ipv4_source = IpAddr::from([grh[32], grh[33], grh[34], grh[35]]).into();
    let source = source_gid(&grh);
    assert!(source.to_bytes() == grh[8..24] || (grh[20] == 0x45 && source == ipv4_source));
    let looks_like_ipv6 = grh[0] >> 4 == 6;
    (grh[20], grh[30], grh[31]) = (0x45, 0, 0);
    let checksum = !grh[20..].as_chunks().0.iter().fold(0u16, |sum, &word| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes(word));
        sum + u16::from(carry)
    });
    grh[30..32].copy_from_slice(&checksum.to_be_bytes());
    assert_eq!(source_gid(&grh), ipv4_source);
    looks_like_ipv6
}
