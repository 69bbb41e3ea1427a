//! A peer that writes nonsense into its half, or offers memory that could shrink.

use super::{
    super::super::{
        record::{Header, Kind},
        ring::{ACCEPTED, CONSUMED, HALF_LEN, RING, STATE, WORD, Words},
    },
    *,
};
use std::sync::atomic::Ordering::Release;

fn scribble(end: &End, at: usize, word: u64) {
    let link = end.driver.queues[end.queue.0].link.unwrap();
    end.driver.links[link].halves.own().store(at, word, Release);
}

/// Publishes `words` as the first batch, which claims to have `len` bytes.
fn forge(end: &End, len: usize, words: &[u64]) {
    for (index, &word) in words.iter().enumerate() {
        scribble(end, RING + WORD + index * WORD, word);
    }
    scribble(end, RING, 1 << 63 | len as u64);
}

fn header(kind: Kind, len: usize) -> u64 {
    Header::new(kind, len).encode()
}

fn assert_broken(end: &mut End, fault: &str) {
    let error = end.failure();
    assert_eq!(error.kind(), ErrorKind::Protocol, "{error}");
    assert!(error.to_string().contains(fault), "{error}");
}

#[test]
fn each_impossible_batch_or_record_fails_the_queue_pair_and_returns_its_receive() {
    let (begin, reference) = (header(Kind::Begin, 8), header(Kind::Reference, 16));
    for (len, words, fault) in [
        (0, vec![], "batch"),
        (12, vec![], "batch"),
        (1 << 20, vec![], "batch"),
        (8, vec![0xff], "unknown kind"),
        (8, vec![header(Kind::Whole, 1)], "record has an impossible length"),
        (8, vec![header(Kind::Written, 0)], "record has an impossible length"),
        (16, vec![header(Kind::Written, 8), 8], "no immediate"),
        (16, vec![header(Kind::Piece, 8), 0], "out of place"),
        (16, vec![header(Kind::Datagram, 8), 0], "out of place"),
        (24, vec![begin, 4, header(Kind::Whole, 0)], "out of place"),
        (16, vec![begin, 1 << 40], "message has an impossible length"),
        (32, vec![begin, 4, header(Kind::Piece, 8), 0], "longer than it said"),
        (40, vec![begin, 4, reference, 4 << 32 | 0x7_0007, 0], "outside"),
    ] {
        let (liar, mut victim) = End::pair(ReliableConnected);
        victim.receive(0, 64);
        forge(&liar, len, &words);
        assert_broken(&mut victim, fault);
        victim.driver.stop_queue(victim.queue).unwrap();
        assert_eq!(victim.completion().status, Status::FLUSHED);
    }
}

#[test]
fn a_reference_past_the_end_of_its_arena_is_not_followed() {
    let (mut liar, mut victim) = End::pair(ReliableConnected);
    let last = liar.span(3 << 20, 1 << 20);
    liar.post(Verb::Send, &[Sge { address: last.address + 1, ..last }]);
    victim.receive(0, 1 << 20);
    assert_broken(&mut victim, "outside");
}

#[test]
fn each_impossible_control_word_fails_the_queue_pair() {
    for (at, word, fault) in
        [(STATE, 9, "state"), (ACCEPTED, 1000, "acknowledges"), (CONSUMED, 1 << 30, "read")]
    {
        let (mut victim, liar) = End::pair(ReliableConnected);
        scribble(&liar, at, word);
        for len in [9000].into_iter().chain([8000; 20]) {
            victim.post(Verb::Send, &[victim.span(0, len)]);
        }
        assert_broken(&mut victim, fault);
    }
}

#[test]
fn random_records_never_write_outside_the_posted_buffer() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..300 {
        let (liar, mut victim) = End::pair(ReliableConnected);
        victim.receive(64, 16);
        let mut word = || match random.u8(..3) {
            0 => random.u64(..40),
            _ => random.u64(1..8) | random.u64(..5) << 19,
        };
        forge(&liar, 64, &[(); 8].map(|()| word()));
        (0..3).for_each(|_| victim.turn());
        assert_eq!([victim.bytes(0, 64), victim.bytes(80, 64)].concat(), [0; 128]);
        assert!(
            victim
                .completions
                .iter()
                .all(|done| done.opcode == Completion::WRITTEN || done.len <= 16)
        );
    }
}

#[test]
fn a_payload_that_resembles_a_later_header_is_not_taken_for_one() {
    let (mut sender, mut receiver) = End::pair(ReliableConnected);
    // The payload's word at the ring's second line is the header that one lap later would have.
    let lap = super::super::super::ring::LAP as u64;
    sender.fill(48, &((1 << 31 | (lap / 64 + 1)) << 32 | 8).to_ne_bytes());
    for len in std::iter::once(112).chain([8; 2100]) {
        receiver.receive(0, 112);
        sender.post(Verb::Send, &[sender.span(0, len)]);
        assert_eq!(receiver.completion().len as usize, len);
    }
}

#[test]
fn memory_that_is_unsealed_or_of_the_wrong_size_is_not_mapped() {
    let unsealed = rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&unsealed, HALF_LEN as u64).unwrap();
    let (_, short) = Segment::create("test", HALF_LEN - 1, Sharing::ReadOnly).unwrap();
    for descriptor in [unsealed, short] {
        let error = Segment::open(&descriptor, HALF_LEN, Sharing::ReadOnly).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Protocol);
    }
}
