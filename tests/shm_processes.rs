//! shm between real processes: peers that sleep, stop and die.

mod support;

use futures::future::try_join;
use rustix::process::{self, Resource, Rlimit, Signal};
use std::{
    fs,
    ops::Range,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
};
use support::{
    Outcome, Peer, assert_fails, eventually, in_two_processes, pattern, patterned, poll_once, run,
};
use verbline::{
    Device, ErrorKind, Wait,
    endpoint::Endpoint,
    memory::{Access, RemoteWindow},
    queue::{CmListener, ConnectOptions, QueuePair, Rc},
};

const LARGE: usize = 3 << 20;

impl Peer {
    async fn link(&mut self, pair: QueuePair<Rc>) -> Outcome<QueuePair<Rc>> {
        self.say(pair.address())?;
        pair.connect(&self.hear()?).await?;
        self.meet().map(|()| pair)
    }

    /// A queue pair that takes messages of any size used here, linked to the other's.
    async fn connect(&mut self, wait: Wait) -> Outcome<(Device, QueuePair<Rc>)> {
        let device = Device::builder().name("shm").wait(wait).open()?;
        let pair = device.queue_pair().receive_ring(LARGE).receive_depth(4).build()?;
        Ok((device, self.link(pair).await?))
    }
}

#[test]
fn a_stopped_process_is_read_written_and_added_to() {
    in_two_processes(
        async |target| {
            let (device, pair) = target.connect(Wait::default()).await?;
            let window: RemoteWindow = target.hear()?;
            target.stop()?;
            let read = pair.read(device.pool().alloc(LARGE).await?, window).await?;
            assert!(read[..] == pattern(1, LARGE));
            pair.write(device.pool().copy_from_slice(&40u64.to_ne_bytes()).await?, window).await?;
            assert_eq!(pair.fetch_add(window.slice(0, 8)?, 2).await?, 40);
            process::kill_process(target.pid(), Signal::CONT)?;
            target.meet()?;
            target.expect_success()
        },
        async |visitor| {
            let (device, _pair) = visitor.connect(Wait::default()).await?;
            let rights = Access::READ | Access::WRITE | Access::ATOMIC;
            let window =
                device.pool().open_window(patterned(device.pool(), 1, LARGE).await?, rights)?;
            visitor.say(window.remote())?;
            visitor.meet()?;
            assert_eq!(window.revoke().await?[..8], 42u64.to_ne_bytes());
            Ok(())
        },
    );
}

#[test]
fn a_killed_peer_is_noticed_after_what_it_sent_and_leaves_nothing_behind() {
    in_two_processes(
        async |victim| {
            let (device, pair) = victim.connect(Wait::Sleep).await?;
            let listened: std::net::SocketAddr = victim.hear()?;
            let maps = fs::read_to_string(format!("/proc/{}/maps", victim.pid().as_raw_nonzero()))?;
            let shared: Vec<_> = maps.lines().filter(|line| line.contains("-s ")).collect();
            assert!(
                !shared.is_empty() && shared.iter().all(|line| line.contains("/memfd:")),
                "{maps}"
            );

            victim.stop()?;
            let mut unread = pair.send(patterned(device.pool(), 2, LARGE).await?);
            assert!(poll_once(&mut unread).is_pending());
            victim.kill()?;
            assert_eq!(assert_fails!(unread.await, PeerLost).into_buffers().len(), LARGE);
            assert_eq!(&pair.recv().await?[..], b"last words");
            assert_fails!(pair.recv().await, PeerLost);

            let gid = pair.peer_address().ok_or("no peer")?.gid().to_string();
            assert!(!String::from_utf8_lossy(&fs::read("/proc/net/unix")?).contains(&gid));
            drop(CmListener::<Rc>::bind(&device, listened).await?);
            Ok(())
        },
        async |killer| {
            let (device, pair) = killer.connect(Wait::Sleep).await?;
            let listener = CmListener::<Rc>::bind(&device, "127.0.0.1:0").await?;
            pair.send(device.pool().copy_from_slice(b"last words").await?).await?;
            killer.say(listener.local_addr())?;
            killer.hear::<char>().map(drop)
        },
    );
}

/// Writes ever new bytes all over the other's window, and gives the kind of error that ends that.
async fn scribble(owner: &mut Peer) -> Outcome<ErrorKind> {
    let (device, pair) = owner.connect(Wait::default()).await?;
    let (window, mut buffer) = (owner.hear()?, patterned(device.pool(), 0, LARGE).await?);
    for value in (1..=u8::MAX).cycle() {
        buffer.fill(value);
        match pair.write(buffer, window).await {
            Ok(back) => buffer = back,
            Err(failed) => return Ok(failed.kind()),
        }
    }
    unreachable!("the cycle has no end")
}

async fn scribbled_window(
    visitor: &mut Peer,
) -> Outcome<(QueuePair<Rc>, verbline::memory::Window)> {
    let (device, pair) = visitor.connect(Wait::default()).await?;
    let window = device
        .pool()
        .open_window(device.pool().copy_from_slice(&vec![0; LARGE]).await?, Access::WRITE)?;
    visitor.say(window.remote())?;
    let mut last = [0];
    eventually("it is written", || window.read(LARGE - 1, &mut last).is_ok() && last != [0]).await;
    Ok((pair, window))
}

#[test]
fn nothing_lands_in_a_window_once_it_is_revoked() {
    in_two_processes(
        async |visitor| {
            let (_pair, window) = scribbled_window(visitor).await?;
            let mut buffer = window.revoke().await?;
            buffer.fill(0);
            visitor.expect_success()?;
            assert!(buffer.iter().all(|&byte| byte == 0));
            Ok(())
        },
        async |owner| {
            assert_eq!(scribble(owner).await?, ErrorKind::RemoteAccess);
            Ok(())
        },
    );
}

#[test]
fn a_visitor_that_is_killed_does_not_hold_up_revoking() {
    in_two_processes(
        async |visitor| {
            let (_pair, window) = scribbled_window(visitor).await?;
            visitor.kill()?;
            assert_eq!(window.revoke().await?.len(), LARGE);
            Ok(())
        },
        async |owner| scribble(owner).await.map(drop),
    );
}

/// Both send and receive at once, and after each round block outside the library until they meet.
async fn exchange_asleep(peer: &mut Peer, rounds: impl Iterator<Item = Range<u64>>) -> Outcome {
    let (device, pair) = peer.connect(Wait::Sleep).await?;
    let size = |serial: u64| [8, 5000, 9000, 100][serial as usize % 4];
    for serials in rounds {
        let send = async {
            for serial in serials.clone() {
                pair.send(patterned(device.pool(), serial, size(serial)).await?).await?;
            }
            Ok::<_, verbline::Error>(())
        };
        let receive = async {
            for serial in serials.clone() {
                assert!(pair.recv().await?[..] == pattern(serial, size(serial)));
            }
            Ok(())
        };
        try_join(send, receive).await?;
        peer.meet()?;
    }
    Ok(())
}

fn both_exchange_asleep(rounds: impl Iterator<Item = Range<u64>> + Clone) {
    in_two_processes(
        async |child| {
            exchange_asleep(child, rounds.clone()).await?;
            child.expect_success()
        },
        async |parent| exchange_asleep(parent, rounds.clone()).await,
    );
}

#[test]
fn two_processes_that_sleep_at_once_miss_no_message() {
    both_exchange_asleep(std::iter::once(0..5000));
}

/// After a round's last message, no later one makes up for a lost wake-up.
#[test]
fn two_processes_that_sleep_at_once_miss_no_last_message() {
    both_exchange_asleep((0..2000).map(|round| round..round + 1 + round % 5));
}

#[test]
fn a_thousand_queue_pairs_hold_no_descriptors() {
    async fn link_many(peer: &mut Peer) -> Outcome<(Device, Vec<QueuePair<Rc>>)> {
        let (device, mut pairs) = (Device::open("shm")?, Vec::new());
        for _ in 0..1000 {
            pairs.push(
                peer.link(device.queue_pair().receive_ring(8).receive_depth(2).build()?).await?,
            );
        }
        Ok((device, pairs))
    }
    in_two_processes(
        async |child| {
            let (device, pairs) = link_many(child).await?;
            for (serial, pair) in pairs.iter().enumerate() {
                pair.send(support::numbered(device.pool(), serial).await?).await?;
            }
            child.expect_success()
        },
        async |parent| {
            process::setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) })?;
            for (serial, pair) in link_many(parent).await?.1.iter().enumerate() {
                assert_eq!(support::serial_of(&pair.recv().await?), serial);
            }
            Ok(())
        },
    );
}

#[test]
fn an_endpoint_out_of_descriptors_goes_on_with_a_peer_whose_pool_it_cannot_map() {
    const SIZES: [usize; 4] = [16 << 10, 8, 16 << 10, 8 << 10];
    async fn greet(other: &mut Peer) -> Outcome<(Endpoint, verbline::endpoint::Peer)> {
        let endpoint = Device::open("shm")?.endpoint().build()?;
        other.say(endpoint.address())?;
        let peer = endpoint.peer(&other.hear()?)?;
        endpoint.send_copy(peer, 0, b"hello").await?;
        try_join(endpoint.recv(0), endpoint.flush(peer)).await?;
        Ok((endpoint, peer))
    }
    in_two_processes(
        async |receiver| {
            let (endpoint, peer) = greet(receiver).await?;
            receiver.meet()?;
            for size in SIZES {
                endpoint.send_copy(peer, 1, &pattern(1, size)).await?;
                assert_eq!(*endpoint.recv(2).await?, *b"next");
            }
            endpoint.close().await?;
            receiver.expect_success()
        },
        async |sender| {
            let (endpoint, peer) = greet(sender).await?;
            process::setrlimit(Resource::Nofile, Rlimit { current: Some(3), maximum: Some(3) })?;
            sender.meet()?;
            for size in SIZES {
                assert!(endpoint.recv(1).await?[..] == pattern(1, size));
                endpoint.send_copy(peer, 2, b"next").await?;
            }
            Ok(endpoint.close().await?)
        },
    );
}

#[test]
fn a_listener_of_another_user_is_not_spoken_to() {
    run(async {
        let device = Device::open("shm")?;
        let user = process::geteuid().as_raw();
        let impostor = std::thread::spawn(move || {
            rustix::thread::set_thread_uid(process::Uid::from_raw(user + 1)).ok()?;
            (30_000..31_000).find_map(|port: u16| {
                let name =
                    SocketAddr::from_abstract_name(format!("verbline/{user}/rc/{port}")).ok()?;
                Some((UnixListener::bind_addr(&name).ok()?, port))
            })
        });
        let Ok(Some((_listener, port))) = impostor.join() else {
            support::skip("it cannot listen as another user")
        };
        let (pair, options) = (device.queue_pair::<Rc>().build()?, ConnectOptions::new());
        assert_fails!(pair.connect_to(("127.0.0.1", port), &options).await, PermissionDenied);
        Ok(())
    });
}
