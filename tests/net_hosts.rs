//! The net fabric between two hosts: two threads, each in a network namespace of its own, joined by
//! a virtual cable. That takes privileges, so `scripts/test net` runs these.

mod support;

use futures::{
    StreamExt,
    channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded},
};
use std::{net::IpAddr, process::Command, sync::Barrier, time::Duration};
use support::{Layer, Outcome, Temper, Work, assert_fails, pattern, patterned, pause, run};
use verbline::{
    Device,
    address::QueuePairAddress,
    queue::{CmListener, ConnectOptions, Datagram, QueuePair, Rc, Ud},
};

const IPV4: [&str; 2] = ["198.51.100.1", "198.51.100.2"];
const IPV6: [&str; 2] = ["2001:db8:5::1", "2001:db8:5::2"];

struct Host {
    index: usize,
    to_other: UnboundedSender<String>,
    from_other: UnboundedReceiver<String>,
}

impl Host {
    fn open(&self, addresses: [&str; 2]) -> Outcome<Device> {
        Ok(Device::builder().name("net").address(addresses[self.index].parse()?).open()?)
    }

    /// Tells the other host something and hears the same from it, which also makes a barrier.
    async fn swap(&mut self, own: impl ToString) -> String {
        self.to_other.unbounded_send(own.to_string()).expect("the other host has failed");
        self.from_other.next().await.expect("the other host has failed")
    }

    /// A barrier, until which `pair`'s poller runs.
    async fn serve(&mut self, pair: &QueuePair<Rc>) {
        let keep_polling = async {
            pair.closed().await;
            std::future::pending().await
        };
        smol::future::or(self.swap(""), keep_polling).await;
    }
}

/// Configures the calling thread's namespace.
fn ip(arguments: &str) {
    let status = Command::new("ip").args(arguments.split(' ')).status().expect("iproute2");
    assert!(status.success(), "ip {arguments}");
}

fn on_two_hosts(body: impl AsyncFn(&mut Host) -> Outcome + Sync) {
    let ((to_first, from_second), (to_second, from_first)) = (unbounded(), unbounded());
    let first = Host { index: 0, to_other: to_second, from_other: from_second };
    let second = Host { index: 1, to_other: to_first, from_other: from_first };
    let live = |mut host: Host| {
        // SAFETY: only this thread's network namespace changes.
        let unshared = unsafe { libc::unshare(libc::CLONE_NEWNET) };
        assert_eq!(unshared, 0, "no network namespace: {}", std::io::Error::last_os_error());
        run(async {
            let other = host.swap(rustix::thread::gettid().as_raw_nonzero()).await;
            if host.index == 0 {
                ip(&format!("link add cable type veth peer name cable netns {other}"));
            }
            host.swap("").await;
            ip(&format!("address add {}/24 dev cable", IPV4[host.index]));
            ip(&format!("address add {}/64 dev cable nodad", IPV6[host.index]));
            ip("link set lo up");
            ip("link set cable up");
            wait_for_the_cable().await;
            host.swap("").await;
            body(&mut host).await?;
            host.swap("").await;
            Ok(())
        });
    };
    std::thread::scope(|scope| drop([first, second].map(|host| scope.spawn(|| live(host)))));
}

/// The kernel adds IPv6's multicast route last, once both ends are up.
async fn wait_for_the_cable() {
    let routes = || std::fs::read_to_string("/proc/thread-self/net/ipv6_route").unwrap();
    let is_ready = |line: &str| line.starts_with("ff00") && line.ends_with("cable");
    support::eventually("the cable is up", || routes().lines().any(is_ready)).await;
}

async fn linked(host: &mut Host, device: &Device) -> Outcome<QueuePair<Rc>> {
    let pair =
        device.queue_pair::<Rc>().ack_timeout(Duration::from_millis(250)).retries(3).build()?;
    pair.connect(&host.swap(pair.address()).await.parse()?).await?;
    let pool = device.pool();
    let receive = pair.recv_into(pool.alloc(1 << 20).await?);
    let (sent, received) = futures::join!(pair.send(patterned(pool, 1, 1 << 20).await?), receive);
    sent?;
    assert!(**received? == pattern(1, 1 << 20));
    host.serve(&pair).await;
    Ok(pair)
}

#[test]
#[ignore = "needs network namespaces: run scripts/test net"]
fn a_listener_serves_another_host_although_the_device_has_no_address() {
    for addresses in [IPV4, IPV6] {
        on_two_hosts(async |host| {
            let device = Device::open("net")?;
            let pair = device.queue_pair::<Rc>().receive_ring(64).build()?;
            let own: IpAddr = addresses[host.index].parse()?;
            let listener =
                CmListener::<Rc>::bind(&device, std::net::SocketAddr::new(own, 0)).await?;
            let other = host.swap(listener.local_addr()).await;
            if host.index == 0 {
                listener.accept().await?.accept(&pair, b"").await?;
                assert_eq!(**pair.recv().await?, *b"hello");
            } else {
                pair.connect_to(other.as_str(), &ConnectOptions::new()).await?;
                pair.send(device.pool().copy_from_slice(b"hello").await?).await?;
            }
            Ok(())
        });
    }
}

#[test]
#[ignore = "needs network namespaces: run scripts/test net"]
fn a_datagram_from_loopback_to_another_host_names_the_remedy() {
    on_two_hosts(async |host| {
        let reachable = host.open(IPV4)?.queue_pair::<Ud>().build()?;
        let other: QueuePairAddress = host.swap(reachable.address()).await.parse()?;
        let local = Device::builder().name("net").address([127, 0, 0, 1].into()).open()?;
        let pair = local.queue_pair::<Ud>().build()?;
        assert_fails!(pair.address_handle(&other).await, InvalidAddress, "VERBLINE_ADDRESS");
        Ok(())
    });
}

#[test]
#[ignore = "needs network namespaces: run scripts/test net"]
fn an_endpoint_with_no_address_given_advertises_one_that_its_peer_reaches() {
    on_two_hosts(async |host| {
        let endpoint = Device::open("net")?.endpoint().build()?;
        let peer = endpoint.peer(&host.swap(endpoint.address()).await.parse()?)?;
        endpoint.send_copy(peer, 1, b"hello").await?;
        assert_eq!(*endpoint.recv(1).await?, *b"hello");
        Ok(endpoint.close().await?)
    });
}

#[test]
#[ignore = "needs network namespaces: run scripts/test net"]
fn both_hosts_hear_a_run_of_full_datagrams_to_a_group() {
    for (addresses, group) in [(IPV4, "239.1.2.3"), (IPV6, "ff15::123"), (IPV4, "ff0e::5")] {
        on_two_hosts(async |host| {
            let device = host.open(addresses)?;
            let pair = device.queue_pair::<Ud>().receive_ring(1024).build()?;
            assert_eq!(pair.address().mtu().bytes(), 1024, "a 1,500-byte link");
            let membership = pair.join(group.parse()?).await?;
            host.swap("").await;
            if host.index == 0 {
                let mut batch = Vec::new();
                for seed in 0..20 {
                    let payload = patterned(device.pool(), seed, 1024).await?;
                    batch.push(Datagram::new(payload, membership.address_handle()));
                }
                pair.post_batch(batch).await?;
            }
            for seed in 0..20 {
                let datagram = pair.recv().await?;
                assert!(**datagram == pattern(seed, 1024));
                assert_eq!(datagram.source().gid(), addresses[0].parse()?);
            }
            Ok(())
        });
    }
}

/// Host 1 stops polling, and after `delay` loses its addresses. Host 0's send must then fail.
fn a_send_fails_when_the_peer_is_cut_off(len: usize, has_receive: bool, delay: u64) {
    let cut = std::sync::atomic::AtomicBool::new(false);
    let ready = Barrier::new(2);
    on_two_hosts(async |host| {
        let builder = Device::builder().name("net").address(IPV4[host.index].parse()?);
        // Nothing turns a hosted poller in the background.
        let device = if host.index == 1 { builder.hosted() } else { builder }.open()?;
        let pair = device.poller().block_on(linked(host, &device))?;
        if host.index == 1 {
            if has_receive {
                // Dropped, it stays posted.
                let mut receive = pair.recv_into(device.pool().alloc(len).await?);
                assert!(support::poll_once(&mut receive).is_pending());
            }
            ready.wait();
            pause(delay).await;
            cut.store(true, std::sync::atomic::Ordering::SeqCst);
            ip("address flush dev cable");
            host.swap("").await;
        } else {
            ready.wait();
            let outcome = pair.send(patterned(device.pool(), 2, len).await?).await;
            assert!(cut.load(std::sync::atomic::Ordering::SeqCst), "a busy peer: {outcome:?}");
            assert_fails!(outcome, PeerLost, "has not answered");
            host.swap("").await;
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs network namespaces: run scripts/test net"]
fn a_send_that_waits_for_a_receive_outlasts_a_busy_peer_but_not_a_cut_cable() {
    a_send_fails_when_the_peer_is_cut_off(8, false, 2500);
}

#[test]
#[ignore = "needs network namespaces: run scripts/test net"]
fn a_send_behind_a_closed_window_outlasts_a_busy_peer_but_not_a_cut_cable() {
    a_send_fails_when_the_peer_is_cut_off(32 << 20, true, 2500);
}

#[test]
#[ignore = "needs network namespaces: run scripts/test net"]
fn connections_listen_on_no_port_but_the_listeners() {
    on_two_hosts(async |host| {
        let device = host.open(IPV4)?;
        let listener = device.listen((IPV4[host.index], 0)).await?;
        let other = host.swap(listener.local_addr()).await;
        let (dialled, accepted) = futures::try_join!(device.connect(other), listener.accept())?;
        dialled.send_copy(&pattern(1, 100_000)).await?;
        assert!(accepted.recv().await?.ok_or("no message")?[..] == pattern(1, 100_000));
        let sockets = std::fs::read_to_string("/proc/thread-self/net/tcp")?;
        let is_listening = |line: &&str| line.split_whitespace().nth(3) == Some("0A");
        assert_eq!(sockets.lines().filter(is_listening).count(), 1, "{sockets}");
        host.swap("").await;
        Ok(())
    });
}

#[test]
#[ignore = "needs network namespaces: run scripts/test net"]
fn a_datagram_above_the_links_mtu_does_not_stop_an_endpoint() {
    on_two_hosts(async |host| {
        let endpoint = host.open(IPV4)?.endpoint().build()?;
        let other = host.swap(endpoint.address()).await;
        let peer = endpoint.peer(&other.parse()?)?;
        // An address ends in `:LID/queue pair/MTU`.
        let lane: Vec<_> = other.rsplit([':', '/']).collect();
        assert_eq!(lane[0], "1024");
        let (number, port) = (lane[1].parse::<u32>()?, lane[2].parse::<u16>()?);
        let header = [number, 2, 0x0123_4567, 0].map(u32::to_le_bytes).concat();
        let datagram = [b"VD\x01\0", &header[..], &[0; 1400]].concat();
        let stranger = std::net::UdpSocket::bind((IPV4[host.index], 0))?;
        stranger.send_to(&datagram, (IPV4[1 - host.index], port))?;
        host.swap("").await;
        endpoint.ping(peer).await?;
        support::eventually("it counts as junk", || endpoint.counters().junk_packets == 1).await;
        host.swap("").await;
        Ok(())
    });
}

#[test]
#[ignore = "needs network namespaces: run scripts/test net"]
fn a_pulled_cable_loses_the_peer_on_every_layer() {
    on_two_hosts(async |host| {
        let (device, mut sides) = (host.open(IPV4)?, Vec::new());
        for layer in Layer::all_on(&device) {
            let listen_at = (host.index == 1).then_some((IPV4[1].parse::<IpAddr>()?, 0).into());
            let swap = async |line| Ok(host.swap(line).await);
            sides.push(layer.open(&device, listen_at, Temper::Hasty, swap).await?);
        }
        host.swap("").await;
        Work::of(&sides).finish().await?;
        host.swap("").await;
        if host.index == 0 {
            let work = Work::in_flight(&sides, 20).await;
            ip("link set cable down");
            work.expect_loss(support::is_loss).await;
        }
        host.swap("").await;
        Ok(())
    });
}

#[test]
#[ignore = "needs network namespaces: run scripts/test net"]
fn the_kernel_tells_an_idle_connection_of_a_pulled_cable() {
    on_two_hosts(async |host| {
        let settings =
            host.open(IPV4)?.connection().peer_timeout(std::time::Duration::from_secs(8));
        let listener = settings.listen((IPV4[host.index], 0)).await?;
        let other = host.swap(listener.local_addr()).await;
        let (dialled, _accepted) = futures::try_join!(settings.connect(other), listener.accept())?;
        // By now it has given its spare credits back, and sends nothing more.
        support::pause(2500).await;
        let requests = dialled.counters().requests;
        host.swap("").await;
        if host.index == 0 {
            ip("link set cable down");
            support::assert_fails!(dialled.recv().await, PeerLost);
            assert_eq!(dialled.counters().requests, requests);
        }
        host.swap("").await;
        Ok(())
    });
}
