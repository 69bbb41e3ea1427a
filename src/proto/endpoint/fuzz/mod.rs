//! Fuzz checks of an endpoint's formats, of its state machine, and of a whole one.

mod sessions;

pub(crate) use super::shell::fuzz::records;
pub(crate) use sessions::sessions;

use super::{
    EndpointAddress,
    address::{LaneAddress, MAX_LANES},
    transport::wire::{self, Head},
    record::{Claim, Record},
};
use crate::{
    address::fuzz::sound_address,
    fuzz_input::{Input, check_text},
};

pub(crate) fn address_text(input: &mut Input<'_>) -> bool {
    let sound = "ep1+shm://ff.1a@[fe80::1]:7/16777215/512,[fe80::2]:8/3/4096";
    let Some(EndpointAddress { lanes, .. }) = check_text(input, sound) else { return false };
    assert_eq!(LaneAddress::from_wire(&LaneAddress::to_wire(&lanes)), Some(lanes));
    true
}

pub(crate) fn address_wire(input: &mut Input<'_>) -> bool {
    let sound = vec![LaneAddress::of(sound_address()); input.below(MAX_LANES + 2)];
    let wire = input.like(&LaneAddress::to_wire(&sound));
    let Some(lanes) = LaneAddress::from_wire(&wire) else { return false };
    let again = LaneAddress::to_wire(&lanes);
    assert!((1..=MAX_LANES).contains(&lanes.len()) && again.len() == wire.len());
    assert_eq!(LaneAddress::from_wire(&again), Some(lanes));
    true
}

pub(crate) fn packet(input: &mut Input<'_>) -> bool {
    let mut sound = [0; Head::MAX_LEN];
    sound[..2].copy_from_slice(&[wire::VERSION, input.below(8) as u8]);
    let packet = input.like(&sound);
    let Some((header, body, rest)) = wire::parse(&packet) else { return false };
    assert_eq!([Head::new(header, body).bytes(), rest].concat(), packet);
    true
}

pub(crate) fn record(input: &mut Input<'_>) -> bool {
    let (claim, mut sound) = (Claim { offer: 1, transfer: 2, attempt: 3 }, Vec::new());
    Record::Accept { claim, len: 4, way: super::record::Way::Linked(sound_address()) }
        .write(&mut sound);
    sound[0] = input.below(13) as u8;
    let bytes = input.like(&sound);
    let Some((record, len)) = Record::read(&bytes) else { return false };
    assert_eq!(Record::read(&bytes[..len]), Some((record, len)));
    assert_eq!(Record::read(&bytes[..len - 1]), None);
    let mut again = Vec::new();
    record.write(&mut again);
    assert_eq!(Record::read(&again), Some((record, len)));
    true
}
