//! Fuzz checks of the endpoint's packets and records, and of its transport.

mod sessions;

pub(crate) use sessions::sessions;

use super::{
    record::{Record, Request},
    transport::wire::{self, Head},
};
use crate::{address::fuzz::sound_address, fuzz_input::Input};

pub(crate) fn packet(input: &mut Input<'_>) -> bool {
    let mut sound = [0; Head::MAX_LEN];
    sound[..2].copy_from_slice(&[wire::VERSION, input.below(8) as u8]);
    let packet = input.like(&sound);
    let Some((header, body, rest)) = wire::parse(&packet) else { return false };
    assert_eq!([Head::new(header, body).bytes(), rest].concat(), packet);
    true
}

pub(crate) fn record(input: &mut Input<'_>) -> bool {
    let (request, mut sound) = (Request { id: 1, transfer: 2, attempt: 3 }, Vec::new());
    Record::Connect { channel: 4, address: sound_address() }.write(&mut sound);
    Record::Fragment { request }.write(&mut sound);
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
