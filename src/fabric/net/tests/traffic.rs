use super::*;
use crate::fabric::{Completion, GRH_LEN, ReceiveRequest, ReceiveTarget, WorkId};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::time::Duration;

/// More than the socket buffers of both ends take from a peer that does not read.
const HUGE: usize = 60 << 20;

#[test]
fn mixed_requests_of_any_size_take_effect_whole_and_in_order() {
    on_each_engine(|open| {
        let (mut client, mut server) = pair(open);
        let window = expose(&server, 8 << 20, 4 << 20);
        let (address, key) = (window.address(), window.key());
        let mut random = fastrand::Rng::with_seed(3);
        for round in 0..300 {
            let len = 2 + random.usize(..[64, 20_000, 300_000, 3 << 20][round % 31 / 10]);
            let (bytes, cut) = (pattern(round, len), random.usize(1..len));
            client.fill(0, &bytes);
            let halves = |at| [client.span(at, cut), client.span(at + cut, len - cut)];
            let (from, to) = (halves(0), halves(4 << 20));
            client.post(Verb::Write { address, key }, &from);
            client.post(Verb::Read { address, key }, &to);
            client.post(Verb::Send, &from);
            if random.bool() {
                turn_both(&mut client, &mut server, 3);
                client.driver.arm().unwrap();
                server.driver.arm().unwrap();
            }
            server.receive(0, len + random.usize(..2));
            assert_eq!(server.completion_with(&mut client).len as usize, len);
            client.post(Verb::FetchAdd { address, key, add: 0 }, &[client.span(8 << 20, 8)]);
            drain_sends(&mut client, &mut server);
            assert!(server.bytes(0, len) == bytes && client.bytes(4 << 20, len) == bytes);
            assert_eq!(client.bytes(8 << 20, 8), server.bytes(8 << 20, 8));
        }
    });
}

/// Waits for all that `from` has posted. One success may stand for several.
fn drain_sends(from: &mut End, to: &mut End) {
    let verb = Verb::Write { address: Default::default(), key: Default::default() };
    let flags = crate::fabric::SendRequest::SIGNALLED;
    let marker = crate::fabric::SendRequest { len: 0, segments: 0, flags, immediate: 0, verb };
    // SAFETY: the request has no memory.
    unsafe { from.driver.post_sends(from.queue, WorkId(9), &[marker], &[]) }.unwrap();
    loop {
        let completion = from.completion_with(to);
        assert_eq!(completion.status, Status::SUCCESS);
        if completion.id == WorkId(9) {
            return;
        }
    }
}

#[test]
fn what_completed_as_sent_arrives_although_the_sender_is_gone_at_once() {
    on_each_engine(|open| {
        let (mut sender, mut receiver) = pair(open);
        (0..60).for_each(|index| receiver.receive(index * 1000, 1000));
        round_trip(&mut sender, &mut receiver);
        let bytes = pattern(1, 60_000);
        sender.fill(0, &bytes);
        for index in 0..60 {
            sender.post(Verb::Send, &[sender.span(index * 1000, 1000)]);
            assert_eq!(sender.completion().status, Status::SUCCESS);
        }
        drop(sender);
        // This writes first, and so draws a reset.
        (0..100).for_each(|_| receiver.receive(1 << 20, 1000));
        assert_eq!(receiver.failure().kind(), ErrorKind::Disconnected);
        assert_eq!(receiver.completions.len(), 60);
        assert!(receiver.bytes(0, 60_000) == bytes);
    });
}

#[test]
fn a_send_that_waits_for_a_receive_holds_up_neither_answers_nor_the_other_direction() {
    on_each_engine(|open| {
        let (mut first, mut second) = pair(open);
        let window = expose(&first, 0, 8);
        first.post(Verb::Send, &[first.span(8, 1 << 20)]);
        let read = Verb::Read { address: window.address(), key: window.key() };
        second.post(read, &[second.span(0, 8)]);
        assert_eq!(second.completion_with(&mut first).status, Status::SUCCESS);
        assert!(first.completions.is_empty());
        second.receive(0, 1 << 20);
        assert_eq!(first.completion_with(&mut second).status, Status::SUCCESS);
    });
}

#[test]
fn a_peer_that_stalls_in_a_transfer_cannot_delay_a_revocation() {
    on_each_engine(|open| {
        for writes in [false, true] {
            let (mut client, mut server) = pair(open);
            let mut window = expose(&server, 0, HUGE);
            let (address, key) = (window.address(), window.key());
            let verb =
                if writes { Verb::Write { address, key } } else { Verb::Read { address, key } };
            client.post(verb, &[client.span(0, HUGE)]);
            client.turn();
            (0..100).for_each(|_| server.turn());
            assert!(window.try_revoke().unwrap());
            let secret = vec![7; HUGE];
            server.fill(0, &secret);
            assert_eq!(client.completion_with(&mut server).status, Status::REMOTE_ACCESS);
            assert!(server.bytes(0, HUGE) == secret && !client.bytes(0, HUGE).contains(&7));
        }
    });
}

#[test]
fn a_peer_that_does_not_read_for_longer_than_the_timeout_is_not_lost() {
    on_each_engine(|open| {
        let (mut sender, mut receiver) = pair(open);
        receiver.receive(0, HUGE);
        round_trip(&mut sender, &mut receiver);
        sender.post(Verb::Send, &[sender.span(0, HUGE)]);
        for _ in 0..200 {
            sender.turn();
            std::thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(sender.completion_with(&mut receiver).status, Status::SUCCESS);
    });
}

#[test]
fn a_sleeper_is_woken_although_the_thread_that_armed_it_has_ended() {
    on_each_engine(|open| {
        let (mut sender, mut receiver) = pair(open);
        for _ in 0..3 {
            // Enough traffic that the socket is read directly, and so is watched anew by `arm`.
            (0..10).for_each(|_| round_trip(&mut sender, &mut receiver));
            receiver.receive(0, 8);
            round_trip(&mut sender, &mut receiver);
            let driver = &mut receiver.driver;
            let arm = move || loop {
                driver.arm().unwrap();
                if !driver.poll(&mut [], &mut Vec::new()).busy {
                    break;
                }
            };
            std::thread::scope(|scope| scope.spawn(arm).join().unwrap());
            sender.post(Verb::Send, &[sender.span(0, 8)]);
            assert_eq!(sender.completion().status, Status::SUCCESS);
            let mut selector = [PollFd::new(&*receiver.selector, PollFlags::IN)];
            let patience = Timespec { tv_sec: 60, tv_nsec: 0 };
            assert_eq!(rustix::io::retry_on_intr(|| poll(&mut selector, Some(&patience))), Ok(1));
            assert_eq!(receiver.completion().len, 8);
        }
    });
}

#[test]
fn messages_that_find_the_shared_queue_empty_are_kept_even_after_their_sender_closes() {
    on_each_engine(|open| {
        let mut shared = None;
        let mut server = End::on(open(), |driver| {
            shared = Some(driver.create_shared_queue(8, 64).unwrap());
            QueueSpec { shared_receives: shared, ..reliable(driver) }
        });
        let post = |server: &mut End, at| {
            let request = ReceiveRequest { id: WorkId(2), sge: server.span(at, 64) };
            let target = ReceiveTarget::Shared(shared.unwrap());
            // SAFETY: the arena outlives the driver.
            unsafe { server.driver.post_receives(target, &[request]) }.unwrap();
        };
        post(&mut server, 0);
        // Both clients are promised the one receive.
        let mut clients = [0, 1].map(|_| {
            let spec = QueueSpec { shared_receives: shared, ..spec(ReliableConnected) };
            let (queue, grant) = server.driver.create_queue(&spec).unwrap();
            (server.queue, server.address) = (queue, grant.address);
            let mut client = End::on(open(), reliable);
            connect(&mut client, &mut server);
            client
        });
        for (client, word) in clients.iter_mut().zip([b"first", b"later"]) {
            client.fill(0, word);
            client.post(Verb::Send, &[client.span(0, 5)]);
            drain_sends(client, &mut server);
        }
        drop(clients);
        assert_eq!(server.failure().kind(), ErrorKind::Disconnected);
        (0..10).for_each(|_| server.turn());
        assert!(server.completions.len() == 1 && server.events.is_empty());
        post(&mut server, 64);
        assert_eq!(server.failure().kind(), ErrorKind::Disconnected);
        assert_eq!([server.bytes(0, 5), server.bytes(64, 5)], [b"first", b"later"]);
    });
}

#[test]
fn a_queue_pair_connected_to_itself_hears_itself() {
    on_each_engine(|open| {
        let mut end = End::on(open(), reliable);
        end.driver.connect(end.queue, &end.address.clone()).unwrap();
        end.fill(0, b"echo");
        end.receive(8, 4);
        end.post(Verb::Send, &[end.span(0, 4)]);
        assert_eq!([end.completion().status, end.completion().status], [Status::SUCCESS; 2]);
        assert_eq!(end.bytes(8, 4), b"echo");
    });
}

#[test]
fn datagrams_sent_in_runs_arrive_one_by_one() {
    on_each_engine(|open| {
        let datagram = || End::on(open(), |_| spec(UnreliableDatagram));
        let (mut sender, mut receiver) = (datagram(), datagram());
        let lengths = [[64; 70].as_slice(), &[10, 64, 0, 0, 4096, 4096, 1000, 2000]].concat();
        let verb = sender.route_to(receiver.address);
        for (index, &len) in lengths.iter().enumerate() {
            receiver.receive(index * 8192, GRH_LEN + 4096);
            sender.fill(index * 4096, &pattern(index, len));
            sender.post(verb, &[sender.span(index * 4096, len)][..len.min(1)]);
        }
        for (index, &len) in lengths.iter().enumerate() {
            let Completion { len: got, source_lid, .. } = receiver.completion_with(&mut sender);
            assert_eq!((got as usize, source_lid), (GRH_LEN + len, sender.address.lid));
            assert_eq!(receiver.bytes(index * 8192 + GRH_LEN, len), pattern(index, len));
        }
    });
}

/// Leaves the receiver's kernel so little room that completed sends stay in the sender's.
fn shrink_window(receiver: &End) {
    let socket = receiver.driver.first_socket();
    rustix::net::sockopt::set_socket_recv_buffer_size(socket, 1).unwrap();
}

fn expect_undelivered_until_read(abandoned: bool) {
    on_each_engine(|open| {
        let (mut sender, mut receiver) = pair(open);
        shrink_window(&receiver);
        assert!(!sender.driver.has_undelivered());
        // The window that was announced before takes a few rounds to use up.
        let is_stuck = (0..20).any(|_| {
            receiver.receive(0, 60_000);
            round_trip(&mut sender, &mut receiver);
            sender.post(Verb::Send, &[sender.span(0, 60_000)]);
            assert_eq!(sender.completion().status, Status::SUCCESS);
            sender.driver.has_undelivered() || receiver.completion_with(&mut sender).len == 0
        });
        assert!(is_stuck);
        if abandoned {
            sender.driver.destroy_queue(sender.queue).unwrap();
        }
        assert!(sender.driver.has_undelivered());
        assert_eq!(receiver.completion_with(&mut sender).len, 60_000);
        assert!(!sender.driver.has_undelivered());
    });
}

#[test]
fn a_completed_send_is_undelivered_until_the_peers_kernel_has_it() {
    expect_undelivered_until_read(false);
}

#[test]
fn a_destroyed_queue_pairs_send_is_undelivered_until_the_peers_kernel_has_it() {
    expect_undelivered_until_read(true);
}

#[test]
fn a_send_that_has_not_completed_is_not_counted_as_undelivered() {
    on_each_engine(|open| {
        let (mut sender, mut receiver) = pair(open);
        let window = expose(&receiver, 0, HUGE);
        receiver.receive(0, 8);
        round_trip(&mut sender, &mut receiver);
        sender.post(Verb::Send, &[sender.span(0, 8)]);
        assert_eq!(sender.completion().status, Status::SUCCESS);
        let write = Verb::Write { address: window.address(), key: window.key() };
        sender.post(write, &[sender.span(0, HUGE)]);
        (0..100).for_each(|_| sender.turn());
        assert!(sender.completions.is_empty() && !sender.driver.has_undelivered());
    });
}

#[test]
fn an_aborted_driver_closes_its_sockets_without_a_word() {
    on_each_engine(|open| {
        for (aborted, kind) in [(false, ErrorKind::Disconnected), (true, ErrorKind::PeerLost)] {
            let (mut first, mut second) = pair(open);
            if aborted {
                first.driver.abort();
            }
            drop(first);
            assert_eq!(second.failure().kind(), kind);
        }
    });
}
