//! What only shm does, tried through the seam. The conformance suite has the rest.

mod corruption;
mod sleeping;

use super::*;
use crate::fabric::{
    Access, Fabric, Status,
    TransportKind::*,
    Verb,
    soft::rig::{Rigged, pattern, spec},
};
use rig::End;

/// A group that nobody else knows, which a queue pair like `member` can hear.
fn new_group(member: QueuePairAddress) -> QueuePairAddress {
    let mut group = random::bytes::<16>().unwrap();
    group[0] = 0xff;
    QueuePairAddress { gid: Gid::from_bytes(group), number: GROUP_NUMBER, ..member }
}

#[test]
fn a_small_send_completes_although_the_receiver_never_polls() {
    let (mut sender, mut receiver) = End::pair(ReliableConnected);
    sender.fill(0, b"hello");
    receiver.receive(0, 64);
    sender.post(Verb::Send, &[sender.span(0, 5)]);
    assert_eq!(sender.completion().status, Status::SUCCESS);
    assert_eq!((receiver.completion().len, receiver.bytes(0, 5)), (5, b"hello".to_vec()));
}

#[test]
fn a_receiver_that_stops_first_delivers_every_send_that_has_completed() {
    let (mut sender, mut receiver) = End::pair(ReliableConnected);
    receiver.turn();
    for _ in 0..40 {
        receiver.receive(0, 64);
        sender.post(Verb::Send, &[sender.span(0, 5)]);
        assert_eq!(sender.completion().status, Status::SUCCESS);
    }
    receiver.driver.stop_queue(receiver.queue).unwrap();
    (0..40).for_each(|_| assert_eq!(receiver.completion().len, 5));
    assert!(sender.failure().to_string().ends_with("has closed its queue pair"));
}

#[test]
fn a_sender_is_told_of_completed_sends_that_a_stopped_peer_had_no_shared_receive_for() {
    let mut shared = SharedQueueId(0);
    let mut receiver = End::on(Rigged::open(), |driver| {
        shared = driver.create_shared_queue(4, 64).unwrap();
        QueueSpec { shared_receives: Some(shared), ..spec(ReliableConnected) }
    });
    let mut sender = End::new(ReliableConnected);
    receiver.driver.connect(receiver.queue, &sender.address).unwrap();
    sender.driver.connect(sender.queue, &receiver.address).unwrap();
    let only = ReceiveRequest { id: WorkId(2), sge: receiver.span(0, 64) };
    // SAFETY: the arena outlives the driver.
    unsafe { receiver.driver.post_receives(ReceiveTarget::Shared(shared), &[only]) }.unwrap();
    for _ in 0..3 {
        sender.post(Verb::Send, &[sender.span(0, 5)]);
        assert_eq!(sender.completion_with(&mut receiver).status, Status::SUCCESS);
    }
    receiver.driver.stop_queue(receiver.queue).unwrap();
    assert_eq!(receiver.completion().len, 5);
    let error = sender.failure();
    assert_eq!(error.kind(), ErrorKind::Disconnected);
    assert!(error.to_string().contains("did not receive the last 2 "), "{error}");
}

#[test]
fn messages_of_any_size_and_origin_arrive_whole_and_in_order() {
    let (mut sender, mut receiver) = End::pair(ReliableConnected);
    let mut random = fastrand::Rng::with_seed(7);
    for round in 0..600 {
        let len = 1 + random.usize(..[64, 9000, 300_000, 3 << 20][round % 101 / 33]);
        let (mut private, cut) = (pattern(round, len), random.usize(..len));
        sender.fill(0, &private);
        let mut sges = vec![sender.span(0, cut), sender.span(cut, len - cut)];
        if random.bool() {
            sges[1] = Sge::over(&mut private[cut..]);
        }
        sges.retain(|sge| sge.len > 0);
        sender.post(Verb::Send, &sges);
        receiver.receive(0, len);
        assert_eq!(receiver.completion_with(&mut sender).len as usize, len);
        assert_eq!(sender.completion().status, Status::SUCCESS);
        assert!(receiver.bytes(0, len) == private, "round {round}");
    }
}

#[test]
fn a_message_withdrawn_by_its_sender_is_not_delivered() {
    for len in [8, 1 << 20] {
        let (mut sender, mut receiver) = End::pair(ReliableConnected);
        sender.post(Verb::Send, &[sender.span(0, len)]);
        sender.driver.stop_queue(sender.queue).unwrap();
        assert_eq!(sender.completion().status, Status::FLUSHED);
        receiver.receive(0, len);
        assert_eq!(receiver.failure().kind(), ErrorKind::Disconnected);
        assert!(receiver.completions.is_empty());
    }
}

#[test]
fn one_small_receive_lowers_the_credit_only_until_it_is_used() {
    let (mut sender, mut receiver) = End::pair(ReliableConnected);
    receiver.receive(0, 8);
    receiver.receive(0, 100);
    for len in [8, 100, 100] {
        sender.post(Verb::Send, &[sender.span(0, len)]);
        receiver.completion_with(&mut sender);
        sender.completion();
        receiver.receive(0, 100);
    }
    sender.post(Verb::Send, &[sender.span(0, 100)]);
    assert_eq!(sender.completion().status, Status::SUCCESS);
}

#[test]
fn a_window_is_reached_without_its_owner_and_not_after_revoking() {
    let (mut visitor, owner) = End::pair(ReliableConnected);
    let mut private = vec![0; 100];
    for span in [owner.span(64, 100), Sge::over(&mut private)] {
        // SAFETY: both spans outlive the window.
        let mut window = unsafe { owner.fabric.expose(span, Access::WRITE) }.unwrap();
        let write = Verb::Write { address: window.address(), key: window.key() };
        visitor.fill(0, &pattern(1, 100));
        visitor.post(write, &[visitor.span(0, 100)]);
        assert_eq!(visitor.completion().status, Status::SUCCESS);
        assert!(window.try_revoke().unwrap());
        if span.key.get() == 0 {
            visitor.post(write, &[visitor.span(0, 100)]);
            assert_eq!(visitor.completion().status, Status::REMOTE_ACCESS);
        }
    }
    assert_eq!((owner.bytes(64, 100), private), (pattern(1, 100), pattern(1, 100)));
}

#[test]
fn idle_links_go_unwatched_until_a_message_rings_for_one() {
    let (mut sender, mut receiver) = End::pair(ReliableConnected);
    receiver.receive(0, 8);
    while !receiver.driver.active.is_empty() {
        receiver.turn();
    }
    sender.post(Verb::Send, &[sender.span(0, 8)]);
    assert!(!receiver.is_woken(), "a receiver that spins needs no system call");
    assert_eq!(receiver.completion().len, 8);

    receiver.receive(0, 8);
    receiver.driver.arm().unwrap();
    assert!(!receiver.driver.poll(&mut [Completion::default()], &mut Vec::new()).busy);
    assert!(!receiver.is_woken());
    sender.post(Verb::Send, &[sender.span(0, 8)]);
    assert!(receiver.is_woken());
}

#[test]
fn a_full_ring_drops_datagrams_and_delays_no_other_destination() {
    let [mut sender, mut stopped, mut other] = [(); 3].map(|()| End::new(UnreliableDatagram));
    let (to_stopped, to_other) = (sender.route_to(stopped.address), sender.route_to(other.address));
    for _ in 0..100 {
        sender.post(to_stopped, &[sender.span(0, 4096)]);
        assert_eq!(sender.completion().status, Status::SUCCESS);
    }
    for (end, verb) in [(&mut other, to_other), (&mut stopped, to_stopped)] {
        // What waits in the ring comes first, and makes room.
        loop {
            end.receive(0, 5000);
            sender.post(verb, &[sender.span(0, 1)]);
            if end.completion_with(&mut sender).len == 41 {
                break;
            }
        }
    }
}

#[test]
fn a_group_datagram_reaches_a_member_that_joined_just_before() {
    let [mut sender, mut late] = [(); 2].map(|()| End::new(UnreliableDatagram));
    let group = new_group(late.address);
    let verb = sender.route_to(group);
    sender.driver.attach(sender.queue, group.gid, group.lid).unwrap();
    sender.post(verb, &[sender.span(0, 1)]);
    late.driver.attach(late.queue, group.gid, group.lid).unwrap();
    sender.post(verb, &[sender.span(0, 2)]);
    late.receive(0, 100);
    assert_eq!(late.completion().len, 42);
    sender.receive(0, 100);
    while sender.completion().len != 41 {}
}
