//! The fuzz check of a link whose peer writes what it likes into its half.

use super::{
    super::{
        record::{Header, Kind},
        ring::{ACCEPTED, CONSUMED, CREDIT, LINE, RING, STATE, WORD, Words},
    },
    rig::End,
};
use crate::{
    fabric::{Completion, Driver, Status, TransportKind::*, Verb, WorkId},
    fuzz_input::Input,
};
use std::sync::atomic::Ordering::Release;

/// Each receive has a place of this size, and must leave the rest of it alone.
const PLACE: usize = 512;
const STEPS: usize = 24;

fn scribble(liar: &End, at: usize, word: u64) {
    for (_, link) in &liar.driver.links {
        link.halves.own().store(at, word, Release);
    }
}

/// A record that is sound, or nearly so. Its payload has no zero.
fn record(input: &mut Input<'_>, liar: &End) -> Vec<u64> {
    const FILLING: u64 = u64::MAX;
    let (len, lent) = (input.pick(&[0, 1, 8, 13, 64, 200]), liar.span(0, 0));
    let body = |prefix: &[u64]| [prefix, &vec![FILLING; usize::div_ceil(len, WORD)]].concat();
    let total = if input.flag() { len as u64 } else { input.number() };
    let (kind, len, body) = match input.below(8) {
        0 | 1 => (Kind::Whole, len, body(&[])),
        2 => (Kind::Written, WORD, vec![total]),
        3 => (Kind::Begin, WORD, vec![total]),
        4 => (Kind::Piece, len, body(&[])),
        5 => {
            let place = [total << 32 | u64::from(lent.key.get()), lent.address ^ input.number()];
            (Kind::Reference, 2 * WORD, place.to_vec())
        }
        // The first word is the Q_Key if it has an immediate, and else part of the payload.
        6 => (
            Kind::Datagram,
            WORD + len,
            body(&[FILLING << 32 | u64::from(liar.address.qkey.get())]),
        ),
        _ => (Kind::GroupDatagram, 3 * WORD + len, body(&[total, input.number(), FILLING])),
    };
    let (flags, immediate) = (input.below(4) as u8, liar.address.qkey.get());
    let header = Header { flags, immediate, ..Header::new(kind, len) }.encode();
    [vec![if input.below(16) == 15 { header ^ input.number() } else { header }], body].concat()
}

/// Nothing is written outside the posted receives, and each request ends exactly once.
pub(crate) fn link(input: &mut Input<'_>) -> bool {
    let transport = input.pick(&[ReliableConnected, UnreliableConnected, UnreliableDatagram]);
    let (mut liar, mut victim, send);
    // One sound message makes the link, and on a connection lends the liar's arena.
    let (first, scratch) = (if transport == UnreliableDatagram { 1 } else { 20_000 }, 1 << 20);
    if transport == UnreliableDatagram {
        (liar, victim) = (End::new(transport), End::new(transport));
        send = victim.route_to(liar.address);
        let verb = liar.route_to(victim.address);
        victim.receive(scratch, first + PLACE);
        liar.post(verb, &[liar.span(0, first)]);
    } else {
        ((liar, victim), send) = (End::pair(transport), Verb::Send);
        victim.receive(scratch, first);
        liar.post(send, &[liar.span(0, first)]);
    }
    assert_eq!(victim.completion_with(&mut liar).status, Status::SUCCESS);
    liar.fill(0, &[0xff; PLACE]);

    let (mut position, mut receives, mut last_send) = (LINE, Vec::new(), None::<WorkId>);
    for _ in 0..STEPS {
        match input.below(8) {
            _ if input.is_empty() || !victim.events.is_empty() => break,
            _ if victim.completions.iter().any(|done| done.status != Status::SUCCESS) => break,
            0 => {
                let at = input.pick(&[STATE, STATE + WORD, CONSUMED, ACCEPTED, CREDIT]);
                scribble(&liar, at, input.number() ^ input.number() << 32);
            }
            1 => {
                let most = if transport == UnreliableDatagram { 4096 } else { 100_000 };
                let span = victim.span(scratch, input.pick(&[1, 4000, 8000, most]).min(most));
                let id = last_send.insert(last_send.unwrap_or(End::RECEIVE).after(1));
                victim.post_as(*id, send, &[span]);
            }
            2..5 => {
                receives.push(input.pick(&[64, 41, 300]));
                victim.receive(receives.len() * PLACE, receives[receives.len() - 1]);
            }
            _ => {
                let words: Vec<_> =
                    (0..=input.below(3)).flat_map(|_| record(input, &liar)).collect();
                for (index, &word) in words.iter().enumerate() {
                    scribble(&liar, RING + position + (1 + index) * WORD, word);
                }
                let len = size_of_val(&words[..]);
                let claimed =
                    if input.below(16) == 15 { input.number() as u32 } else { len as u32 };
                let tag = ((1 << 31) | (position / LINE)) as u64;
                scribble(&liar, RING + position, tag << 32 | u64::from(claimed));
                position += (WORD + len).next_multiple_of(LINE);
                for (_, link) in &liar.driver.links {
                    link.halves.announce(&liar.driver.peers[link.peer], u64::MAX);
                }
            }
        }
        victim.turn();
    }

    victim.driver.stop_queue(victim.queue).unwrap();
    (0..=STEPS).for_each(|_| victim.turn());
    let (received, sent): (Vec<Completion>, Vec<Completion>) =
        victim.completions.iter().partition(|done| done.id == End::RECEIVE);
    assert_eq!(received.len(), receives.len());
    // A send's completion also stands for the successes before it.
    assert!(sent.is_sorted_by(|earlier, later| earlier.id.0 < later.id.0));
    assert_eq!(sent.last().map(|done| done.id), last_send);
    for (place, &len) in [0].iter().chain(&receives).enumerate() {
        assert!(victim.bytes(place * PLACE + len, PLACE - len).iter().all(|&byte| byte == 0));
    }
    let filled = |(done, _): &(&Completion, _)| {
        done.status == Status::SUCCESS && done.opcode != Completion::WRITTEN
    };
    let lengths = received.iter().zip(receives).filter(filled);
    lengths.inspect(|(done, room)| assert!(done.len as usize <= *room)).count() > 0
}
