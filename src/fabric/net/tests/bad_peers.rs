//! A peer that has met the fabric properly, and then sends what it likes.

use super::*;
use crate::{
    Error,
    address::RemoteAddress,
    fabric::net::{
        rig::{encode, rogue_peer_of},
        stream::frame::{Frame, Place, Transfer},
    },
};
use std::{io::Write, net::Shutdown};

fn send_of(len: u32) -> Frame {
    Frame::Send(Transfer { len, immediate: None, acknowledge: false })
}

/// How a connection with one receive posted ends after these bytes. Its neighbour must live on.
fn fate_after(open: &dyn Fn() -> Net, bytes: impl FnOnce(&End) -> Vec<u8>) -> Error {
    let (mut victim, mut neighbour) = pair(open);
    let healthy = victim.queue;
    let mut socket = rogue_peer_of(&mut victim);
    victim.receive(0, 100);
    victim.turn();
    socket.write_all(&bytes(&victim)).unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    let error = victim.failure();
    victim.driver.destroy_queue(victim.queue).unwrap();
    assert_eq!(victim.completion().status, Status::FLUSHED);
    victim.queue = healthy;
    round_trip(&mut neighbour, &mut victim);
    error
}

#[test]
fn a_frame_that_breaks_the_protocol_ends_its_connection_alone() {
    type Bytes = fn(&End) -> Vec<u8>;
    let cases: [(Bytes, &str); 9] = [
        (|_| b"GET / HTTP/1.1\r\n\r\n".to_vec(), "unknown kind"),
        (|to| encode(to, 0, send_of(u32::MAX)), "length above the limit"),
        (|to| encode(to, 0xff_ffff, Frame::More), "length above the limit"),
        (|to| encode(to, 8, Frame::More), "more bytes than"),
        (|to| encode(to, 0, send_of(8)).repeat(2), "inside another"),
        (|to| encode(to, 8, Frame::Data), "no READ asked"),
        (|to| encode(to, 0, Frame::Value(1)), "no atomic asked"),
        (|to| encode(to, 0, Frame::Status { position: 1, credits: 0, fits: 0 }), "cannot be"),
        (
            |to| {
                let place = Place { address: RemoteAddress::new(0), key: Default::default() };
                encode(to, 0, Frame::Read { len: 0, place }).repeat(200)
            },
            "more READs",
        ),
    ];
    on_each_engine(|open| {
        for (bytes, fault) in cases {
            let error = fate_after(open, bytes);
            assert!(
                error.kind() == ErrorKind::Protocol && error.to_string().contains(fault),
                "{error}"
            );
        }
    });
}

#[test]
fn a_frame_that_is_cut_off_delivers_nothing() {
    on_each_engine(|open| {
        for keep in [1, 15, 16, 60] {
            let frame = |to: &End| [encode(to, 100, send_of(100)), vec![0; 100]].concat();
            let error = fate_after(open, |to| frame(to)[..keep].to_vec());
            assert_eq!(error.kind(), ErrorKind::PeerLost);
            assert!(error.to_string().contains("middle of a frame"), "{error}");
        }
    });
}

#[test]
fn a_message_without_a_credit_is_not_kept() {
    on_each_engine(|open| {
        let mut victim = End::on(open(), reliable);
        let mut socket = rogue_peer_of(&mut victim);
        socket.write_all(&encode(&victim, 0, send_of(1 << 31))).unwrap();
        assert!(victim.failure().to_string().contains("without a credit"));
    });
}

#[test]
fn random_frames_write_nowhere_but_the_posted_receive_and_the_window() {
    on_each_engine(|open| {
        let (mut victim, mut random) = (End::on(open(), reliable), fastrand::Rng::with_seed(5));
        let window = expose(&victim, 1024, 64);
        for _ in 0..200 {
            let mut socket = rogue_peer_of(&mut victim);
            victim.receive(2048, 64);
            victim.post(
                Verb::Read { address: window.address(), key: window.key() },
                &[victim.span(3072, 64)],
            );
            victim.turn();
            for _ in 0..6 {
                let address = RemoteAddress::new(window.address().get() - 8 + random.u64(..40));
                let (place, len) = (Place { address, key: window.key() }, random.u32(..80));
                let transfer = Transfer { len, immediate: None, acknowledge: true };
                let (frame, payload) = match random.u8(..6) {
                    0 => (Frame::Send(transfer), random.u32(..=len)),
                    1 => (Frame::Write(transfer, place), len),
                    2 => (Frame::More, len),
                    3 => (Frame::Data, len),
                    4 => (Frame::Read { len, place }, 0),
                    _ => (Frame::FetchAdd { place, add: 1 }, 0),
                };
                let bytes = [encode(&victim, payload, frame), vec![0xff; payload as usize]];
                socket.write_all(&bytes.concat()).unwrap();
            }
            socket.shutdown(Shutdown::Write).unwrap();
            victim.turn_until(|end| {
                let failed = end.completions.drain(..).any(|done| done.status != Status::SUCCESS);
                (failed || matches!(end.events.pop(), Some(Event::QueueFailed(..)))).then_some(())
            });
            victim.driver.destroy_queue(victim.queue).unwrap();
            victim.turn();
            victim.completions.clear();
        }
        let memory = victim.bytes(0, 4096);
        for (index, block) in memory.chunks(64).enumerate() {
            assert_eq!(block.iter().any(|&byte| byte != 0), [16, 32, 48].contains(&index));
        }
    });
}
