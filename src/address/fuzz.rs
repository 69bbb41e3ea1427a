//! Fuzz checks of addresses.

use super::{Gid, QueuePairAddress};
use crate::fuzz_input::{Input, check_text};

const SOUND: &str = "shm1://[fe80::1]:7/16777215?psn=9&mtu=512&qkey=4294967295&reads=255";

pub(crate) fn sound_address() -> QueuePairAddress {
    SOUND.parse().unwrap()
}

pub(crate) fn gid(input: &mut Input<'_>) -> bool {
    let sound = input.pick(&["fe80::1:2", "192.0.2.1", "::ffff:192.0.2.1"]);
    check_text::<Gid>(input, sound).inspect(|&gid| assert_eq!(gid, gid.to_ip().into())).is_some()
}

pub(crate) fn queue_pair_text(input: &mut Input<'_>) -> bool {
    check_text(input, SOUND).inspect(survives_both_forms).is_some()
}

pub(crate) fn queue_pair_wire(input: &mut Input<'_>) -> bool {
    let wire = input.like(&sound_address().to_wire());
    wire.first_chunk().and_then(QueuePairAddress::from_wire).inspect(survives_both_forms).is_some()
}

fn survives_both_forms(&address: &QueuePairAddress) {
    assert_eq!(QueuePairAddress::from_wire(&address.to_wire()), Some(address));
    assert_eq!(address.to_string().parse::<QueuePairAddress>().unwrap(), address);
}
