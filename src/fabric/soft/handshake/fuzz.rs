//! The fuzz check of a meeting's frame.

use super::frame::{FRAME_LEN, Frame, Purpose};
use crate::{address::fuzz::sound_address, fabric::TransportKind, fuzz_input::Input};

pub(crate) fn handshake_frame(input: &mut Input<'_>) -> bool {
    let (address, cut) = (sound_address(), input.below(FRAME_LEN));
    let purpose = input.pick(&[Purpose::Connect, Purpose::Accept, Purpose::Reject]);
    let sound = Frame::new(purpose, Some((address, TransportKind::ReliableConnected)));
    let (wire, fabric) = (input.like(&sound.encode(address.fabric)), address.fabric);
    let whole = Frame::decode(&wire, fabric);
    // The verdict does not depend on how the bytes arrive.
    let start = Frame::decode(&wire[..cut.min(wire.len())], fabric);
    assert!(start == Ok(None) || (start.is_err() && whole.is_err()));
    let Ok(Some(frame)) = whole else { return false };
    assert!(frame.clone().with_private_data(&frame.private_data).is_ok());
    assert_eq!(Frame::decode(&frame.encode(fabric), fabric), Ok(Some(frame)));
    true
}
