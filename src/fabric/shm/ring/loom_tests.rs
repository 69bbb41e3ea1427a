//! Run with `scripts/test loom`.

use super::*;
use loom::{
    cell::UnsafeCell,
    sync::{Arc, atomic::AtomicU64},
    thread,
};
use std::collections::BTreeMap;

/// A half with a ring of two lines, or a bell. Payloads are plain cells, so a race on one fails.
struct Model {
    words: BTreeMap<usize, AtomicU64>,
    payloads: BTreeMap<usize, UnsafeCell<u64>>,
}

// SAFETY: loom checks every access to the cells.
unsafe impl Sync for Model {}

impl Model {
    fn new() -> Arc<Self> {
        let words = [0, WATCH, LINE, CONSUMED, RING, RING + LINE].map(|at| (at, AtomicU64::new(0)));
        let payloads = [RING + WORD, RING + LINE + WORD].map(|at| (at, UnsafeCell::new(0)));
        Arc::new(Self { words: words.into(), payloads: payloads.into() })
    }

    fn try_send(&self, writer: &mut Writer, other: &Self, value: u64) -> bool {
        let Some(at) = writer.reserve(self, other, WORD).unwrap() else { return false };
        // SAFETY: loom checks it.
        self.payloads[&at].with_mut(|payload| unsafe { *payload = value });
        writer.finish(self)
    }

    fn try_receive(&self, reader: &mut Reader, other: &Self) -> Option<u64> {
        let (at, len) = reader.peek(other).unwrap()?;
        // SAFETY: loom checks it.
        let value = other.payloads[&at].with(|payload| unsafe { *payload });
        reader.advance(len);
        reader.release(self);
        Some(value)
    }
}

impl Words for Model {
    const LAP: usize = 2 * LINE;

    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.words[&at].load(order)
    }

    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.words[&at].store(value, order);
    }

    fn swap(&self, at: usize, value: u64, order: Ordering) -> u64 {
        self.words[&at].swap(value, order)
    }

    fn fetch_or(&self, at: usize, value: u64, order: Ordering) {
        self.words[&at].fetch_or(value, order);
    }

    fn fence(order: Ordering) {
        loom::sync::atomic::fence(order);
    }
}

#[test]
fn records_cross_a_lap_in_order_and_are_never_overwritten_while_read() {
    loom::model(|| {
        let (sending, receiving) = (Model::new(), Model::new());
        let (own, other) = (sending.clone(), receiving.clone());
        let sender = thread::spawn(move || {
            let mut writer = Writer::default();
            for value in 1..=3 {
                while !own.try_send(&mut writer, &other, value) {
                    thread::yield_now();
                }
            }
        });
        let (mut reader, mut heard) = (Reader::default(), Vec::new());
        while heard.len() < 3 {
            match receiving.try_receive(&mut reader, &sending) {
                Some(value) => heard.push(value),
                None => thread::yield_now(),
            }
        }
        sender.join().unwrap();
        assert_eq!(heard, [1, 2, 3]);
    });
}

/// Sends one message as a driver does, and returns whether it woke the receiver.
fn send_and_ring(
    own: &Arc<Model>,
    other: &Arc<Model>,
    bell: &Arc<Model>,
    slot: usize,
) -> thread::JoinHandle<bool> {
    let (own, other, bell) = (own.clone(), other.clone(), bell.clone());
    thread::spawn(move || {
        assert!(own.try_send(&mut Writer::default(), &other, 7));
        is_awaited(&*other, news::MESSAGES) && bell::ring(&*bell, slot) != bell::AWAKE
    })
}

#[test]
fn a_driver_that_goes_to_sleep_sees_a_message_or_is_woken() {
    for was_cold in [false, true] {
        loom::model(move || {
            let (sending, receiving, bell) = (Model::new(), Model::new(), Model::new());
            if was_cold {
                watch(&*receiving, news::MESSAGES);
            }
            let sender = send_and_ring(&sending, &receiving, &bell, 3);
            let mut looks = !was_cold;
            if looks {
                watch(&*receiving, news::MESSAGES);
            }
            bell::set_sleep(&*bell, 1);
            if bell::has_rung(&*bell) {
                bell::answer(&*bell, |slot| looks |= slot == 3);
            }
            let seen = looks && receiving.try_receive(&mut Reader::default(), &sending) == Some(7);
            assert!(sender.join().unwrap() || seen);
        });
    }
}

#[test]
fn no_ring_is_lost_while_another_is_answered() {
    loom::model(|| {
        let (sending, receiving, bell) = (Model::new(), Model::new(), Model::new());
        watch(&*receiving, news::MESSAGES);
        bell::ring(&*bell, 1);
        let sender = send_and_ring(&sending, &receiving, &bell, 2);
        let mut heard = None;
        let mut poll = || {
            if bell::has_rung(&*bell) {
                bell::answer(&*bell, |slot| {
                    if slot == 2 {
                        heard = receiving.try_receive(&mut Reader::default(), &sending);
                    }
                });
            }
        };
        poll();
        sender.join().unwrap();
        poll();
        assert_eq!(heard, Some(7));
    });
}

#[test]
fn a_sender_that_waits_for_room_finds_it_or_is_rung() {
    loom::model(|| {
        let (sending, receiving) = (Model::new(), Model::new());
        let mut writer = Writer::default();
        assert!(sending.try_send(&mut writer, &receiving, 1));
        let (own, other) = (receiving.clone(), sending.clone());
        let receiver = thread::spawn(move || {
            assert_eq!(own.try_receive(&mut Reader::default(), &other), Some(1));
            is_awaited(&*other, news::PROGRESS)
        });
        watch(&*sending, news::PROGRESS);
        let sent = sending.try_send(&mut writer, &receiving, 2);
        assert!(receiver.join().unwrap() || sent);
    });
}
