//! Fuzz checks of what an shm peer says, and of what it writes into shared memory.

pub(crate) use super::driver::fuzz::link;

use super::{
    control::Message,
    record::{Credit, Header, Kind, SMALL, State},
    ring::{LARGEST_BATCH, WORD},
};
use crate::fuzz_input::Input;

pub(crate) fn control_message(input: &mut Input<'_>) -> bool {
    let mut wire = Message::Exhausted.encode();
    wire[1] = input.below(8) as u64;
    wire[0] ^= u64::from(input.below(16) == 15);
    wire[2..].fill_with(|| input.number());
    let Ok(message) = Message::decode(wire) else { return false };
    assert_eq!(Message::decode(message.encode()), Ok(message));
    true
}

/// One word, as a state, as a credit and as a record's header.
pub(crate) fn words(input: &mut Input<'_>) -> bool {
    let word = input.number() ^ input.number() << 16 ^ input.number() << 32;
    let (sent, room) = (input.number() as u32, input.below(LARGEST_BATCH));
    if let Ok(state) = State::decode(word) {
        assert_eq!(State::decode(state.encode()), Ok(state));
    }
    let credit = Credit::decode(word, sent);
    assert!(credit.size as usize <= SMALL && credit.covers(sent, 0) == (credit.left(sent) > 0));
    assert_eq!(Credit::decode(credit.encode(), sent), credit);
    let header = Header::decode(word, room).ok();
    assert_eq!(Header::decode_whole(word, room), header.filter(|it| it.kind == Kind::Whole));
    let Some(header) = header else { return false };
    assert!(WORD + header.len <= header.size() && header.size() <= room);
    assert_eq!(header.encode(), word);
    true
}
