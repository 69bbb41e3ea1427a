//! The fuzz check of management datagrams.

use super::{InformInfo, Mad, Notice, TrapNumber};
use crate::fuzz_input::Input;

pub(crate) fn mad(input: &mut Input<'_>) -> bool {
    let sound = match input.flag() {
        true => Notice::generic(TrapNumber::LINK_STATE_CHANGED).to_mad(),
        false => InformInfo::generic(TrapNumber::GROUP_CREATED).to_mad(),
    };
    let mut bytes = input.like(&sound.to_bytes());
    let mad = Mad::from_bytes(&bytes);
    assert_eq!(mad.is_ok(), bytes.len() == Mad::LEN && bytes[0] == 1);
    let Ok(mad) = mad else { return false };
    // Only the reserved bytes are lost.
    bytes[18..20].fill(0);
    assert_eq!(mad.to_bytes()[..], bytes);
    let (notice, info) = (Notice::from_mad(&mad), InformInfo::from_mad(&mad));
    assert_eq!(notice.and_then(|notice| Notice::from_mad(&notice.to_mad())), notice);
    assert_eq!(info.and_then(|info| InformInfo::from_mad(&info.to_mad())), info);
    true
}
