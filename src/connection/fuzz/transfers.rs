//! A running connection whose peer sends any transfer frames.

use super::Caller;
use crate::{
    address::LocalKey,
    device::fuzz::{finish, turn},
    fuzz_input::{Input, poll_once},
    memory::Access,
    proto::{
        connection::{self, Header},
        transfer::{Frame, Keys, LeaseId, Pages, RailId, Record, SliceId, Source, Stretch, Ticket},
    },
};
use std::{io::Read, ops::Range, pin::Pin};

/// The parts of the program's region that it lends, and that it reads the peer's bytes into.
const LENT: Range<usize> = 1000..2000;
const FETCHED: Range<usize> = 3000..3100;
const LEN: usize = 4000;
/// What fills those two parts, the rest of the region, and the peer's slices.
const OPEN: u8 = 1;
const SECRET: u8 = 0xa5;
const THEIRS: [u8; 1001] = [7; 1001];

fn any_record(input: &mut Input<'_>, lease: LeaseId) -> Record {
    let (slice, rail) = (SliceId(input.below(3) as u64), RailId(input.below(3) as u32));
    match input.below(14) {
        0 => Record::Done(slice),
        1 => Record::Refused(slice),
        2 => Record::Copied(slice),
        3 => Record::Notify(input.number()),
        4 => Record::NotificationsRead(input.number() as u32),
        5 => Record::AskKeys(lease, rail),
        6 => Record::Keys(lease, rail, Keys::NONE),
        7 => Record::Revoke(lease),
        8 => Record::Released(lease),
        9 => Record::Up(rail),
        10 => Record::Down(rail),
        11 => Record::Fetch(lease),
        12 => Record::Filled(lease),
        _ => [Record::AskCards, Record::Paired, Record::Taken][input.below(3)].clone(),
    }
}

/// `records` counts those that the peer has sent.
fn any_frame(input: &mut Input<'_>, lease: LeaseId, records: &mut u64) -> Vec<u8> {
    let (mut frame, slice) = (Vec::new(), SliceId(input.below(3) as u64));
    let lease = LeaseId(lease.0.wrapping_add(input.pick(&[0, 0, 0, 1])));
    let (len, anywhere) = (input.pick(&[1, 100, 0, 1000, 1001]), input.number());
    let remote = input.pick(&[0, 900, 999, anywhere]);
    let stretch = [Stretch { local: input.number(), remote, len: len as u32 }].into_iter();
    let (inline, key) = (Source::Inline(&[]), LocalKey::new(input.number() as u32));
    match input.below(8) {
        0..3 => {
            Frame::request(&mut frame, (slice, lease), stretch, Some(inline));
            frame.extend(&THEIRS[..len]);
        }
        3 => Frame::request(&mut frame, (slice, lease), stretch, None),
        4 => {
            let source =
                input.pick(&[Source::InPlace(key, anywhere), Source::Staged(key, anywhere)]);
            Frame::request(&mut frame, (slice, lease), stretch, Some(source));
        }
        5 => {
            Frame::got(&mut frame, slice, len, inline);
            frame.extend(&THEIRS[..len]);
        }
        _ => {
            Frame::records(&mut frame, *records, 0);
            any_record(input, lease).encode(&mut frame);
            *records += 1;
        }
    }
    if input.below(16) == 15 {
        input.edit(&mut frame);
    }
    frame
}

/// Bytes land only where and while the program allows it, and the peer gets no others.
pub(crate) fn transfers(input: &mut Input<'_>) -> bool {
    let (mut caller, program) = Caller::connect(input);
    let (device, connection) = (caller.device.clone(), &program.connection);
    let is_open = |place: &usize| LENT.contains(place) || FETCHED.contains(place);
    let byte = |place| if is_open(&place) { OPEN } else { SECRET };
    let region = device.register(Vec::from_iter((0..LEN).map(byte)));
    let access = input.pick(&[Access::READ | Access::WRITE, Access::WRITE, Access::READ]);
    let lease = finish(&device, connection.lend(&region, LENT, access)).unwrap();
    let ticket = lease.ticket();
    // The peer's end has the same name with its lowest bit flipped.
    let theirs = Ticket { lender: ticket.lender ^ 1, access: Access::READ, ..ticket };
    let mut read = connection.read(&theirs, &region, &Pages::contiguous(FETCHED, 0).unwrap());
    assert!(poll_once(Pin::new(&mut read)).is_none());
    let contents = || {
        let mut bytes = [0; LEN];
        finish(&device, region.read(0, &mut bytes)).unwrap();
        bytes
    };

    let (mut held, mut at_the_end, mut records) = (Some((lease, read)), None, 0);
    for _ in 0..32 {
        if input.is_empty() {
            break;
        } else if input.below(12) == 11
            && let Some((lease, read)) = held.take()
        {
            finish(&device, lease.reclaim());
            _ = finish(&device, read.cancel());
            at_the_end = Some(contents());
        }
        let header = Header { frame: connection::Frame::Transfer, credits: 0 };
        caller.send(header, &any_frame(input, ticket.lease, &mut records), input.below(60));
    }
    turn(&device);
    let (bytes, mut sent) = (contents(), Vec::new());
    _ = caller.socket.read_to_end(&mut sent);
    assert!(!sent.windows(8).any(|it| it == [SECRET; 8]));
    assert!(access.contains(Access::READ) || !sent.windows(64).any(|it| it == [OPEN; 64]));
    assert!((0..LEN).all(|place| is_open(&place) || bytes[place] == SECRET));
    assert!(at_the_end.is_none_or(|it| it == bytes));
    let has_landed = bytes[LENT].iter().any(|&byte| byte != OPEN);
    assert!(access.contains(Access::WRITE) || !has_landed);
    drop((held, caller.socket));
    program.end(&device);
    has_landed
}
