//! A driver that goes to sleep while its peers are at any point of ringing it.

use super::*;

/// Arms and polls as a poller does, until a poll finds nothing.
fn fall_asleep(end: &mut End) {
    let asleep = (0..8).any(|_| {
        end.driver.arm().unwrap();
        let mut batch = [Completion::default(); 4];
        let polled = end.driver.poll(&mut batch, &mut end.events);
        assert_eq!(polled.completions, 0);
        !polled.busy
    });
    assert!(asleep && !end.is_woken());
}

/// Rings for the link of a connected end, as it does some time after it has written something.
fn ring_late(end: &End) {
    let link = &end.driver.links[end.driver.queues[end.queue.0].link.unwrap()];
    link.halves.announce(&end.driver.peers[link.peer], u64::MAX);
}

/// Leaves `end` awake, with nothing to do, and rung by `other` for what it has already seen.
fn ring_for_nothing(end: &mut End, other: &End) {
    fall_asleep(end);
    end.turn();
    ring_late(other);
    assert!(bell::has_rung(&end.driver.bell) && !end.is_woken());
}

#[test]
fn a_ring_for_what_was_already_seen_does_not_silence_the_next_message() {
    let (mut sender, mut receiver) = End::pair(ReliableConnected);
    receiver.receive(0, 8);
    receiver.turn();
    ring_for_nothing(&mut receiver, &sender);
    fall_asleep(&mut receiver);
    sender.post(Verb::Send, &[sender.span(0, 8)]);
    assert!(receiver.is_woken());
}

#[test]
fn a_ring_for_what_was_already_seen_does_not_silence_an_acknowledgement() {
    let (mut sender, mut receiver) = End::pair(ReliableConnected);
    receiver.receive(0, 9000);
    sender.post(Verb::Send, &[sender.span(0, 9000)]);
    ring_for_nothing(&mut sender, &receiver);
    fall_asleep(&mut sender);
    assert_eq!(receiver.completion().len, 9000);
    assert!(sender.is_woken());
}

#[test]
fn a_peer_that_stops_between_its_ring_and_its_wake_does_not_silence_another() {
    let (mut sender, mut receiver) = End::pair(ReliableConnected);
    receiver.receive(0, 8);
    receiver.turn();
    fall_asleep(&mut receiver);
    assert_ne!(bell::ring(&receiver.driver.bell, 7), bell::AWAKE);
    sender.post(Verb::Send, &[sender.span(0, 8)]);
    assert!(receiver.is_woken());
}

#[test]
fn a_peer_sends_one_wake_for_each_sleep() {
    let (mut sender, mut receiver) = End::pair(ReliableConnected);
    (0..6).for_each(|_| receiver.receive(0, 8));
    receiver.turn();
    for _ in 0..2 {
        fall_asleep(&mut receiver);
        let mut wakes = [0; 8];
        _ = rustix::io::read(receiver.driver.selector.bell(), &mut wakes);
        (0..3).for_each(|_| sender.post(Verb::Send, &[sender.span(0, 8)]));
        rustix::io::read(receiver.driver.selector.bell(), &mut wakes).unwrap();
        assert_eq!(u64::from_ne_bytes(wakes), 1);
        (0..3).for_each(|_| assert_eq!(receiver.completion().len, 8));
    }
}

#[test]
fn a_group_datagram_that_one_member_after_another_holds_up_keeps_a_deadline() {
    let [mut sender, mut first, mut second] = [(); 3].map(|()| End::new(UnreliableDatagram));
    if first.address.gid.to_bytes() > second.address.gid.to_bytes() {
        std::mem::swap(&mut first, &mut second);
    }
    let group = new_group(first.address);
    for member in [&mut first, &mut second] {
        member.driver.attach(member.queue, group.gid, group.lid).unwrap();
    }
    let verb = sender.route_to(group);
    sender.post(verb, &[sender.span(0, 4096)]);
    first.turn();
    sender.completion();
    // No hold runs out, however slowly this test runs.
    let later = Instant::now() + std::time::Duration::from_secs(3600);
    while sender.driver.queues[sender.queue.0].datagrams.backlog.is_empty() {
        sender.driver.links.iter_mut().for_each(|(_, link)| link.full_since = Some(later));
        sender.post(verb, &[sender.span(0, 4096)]);
    }
    while sender.completions.pop_front().is_some() || !sender.driver.outbox.is_empty() {
        sender.turn();
    }
    sender.driver.links.iter_mut().for_each(|(_, link)| link.full_since = Some(later));
    for _ in 0..16 {
        first.receive(0, 5000);
        first.completion();
    }
    fall_asleep(&mut sender);
    assert!(!sender.driver.queues[sender.queue.0].datagrams.backlog.is_empty());
    assert!(sender.driver.deadline().is_some());
}
