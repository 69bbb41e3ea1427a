//! What the net fabric promises about addresses, strangers and its two engines, on loopback.

mod support;

use futures::{future::select, try_join};
use std::{
    io::{Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    os::unix::net::UnixStream,
    pin::pin,
    time::Duration,
};
use support::{
    Outcome, assert_fails, expect_patterns, in_two_processes, pattern, patterned, run,
    send_patterns, skip,
};
use verbline::{
    Connection, Device,
    address::QueuePairAddress,
    info::{FabricKind, PortState},
    memory::Access,
    queue::{CmListener, ConnectOptions, QueuePair, Rc, Ud},
};

fn net_at(address: impl Into<IpAddr>) -> verbline::Result<Device> {
    Device::builder().name("net").address(address.into()).open()
}

fn socket_of(address: QueuePairAddress) -> SocketAddr {
    SocketAddr::new(address.gid().to_ip(), address.lid().get())
}

async fn pass_a_message(from: &QueuePair<Rc>, to: &QueuePair<Rc>) -> Outcome {
    let message = patterned(from.device().pool(), 1, 3000).await?;
    let (sent, received) = futures::join!(from.send(message), to.recv());
    sent?;
    assert_eq!(**received?, pattern(1, 3000));
    Ok(())
}

async fn connect_through(listener: &CmListener<Rc>, server: &Device, client: &Device) -> Outcome {
    let near = client.queue_pair::<Rc>().build()?;
    let far = server.queue_pair::<Rc>().receive_ring(4096).build()?;
    let (options, accept) =
        (ConnectOptions::new(), async { listener.accept().await?.accept(&far, b"").await });
    try_join!(near.connect_to(listener.local_addr(), &options), accept)?;
    pass_a_message(&near, &far).await
}

/// Connects by address and through a listener, and sends a datagram.
async fn use_every_kind_of_socket(ip: IpAddr) -> Outcome {
    let (client, server) = (net_at(ip)?, net_at(ip)?);
    let near = client.queue_pair::<Rc>().build()?;
    let far = server.queue_pair::<Rc>().receive_ring(4096).build()?;
    near.connect(&far.address()).await?;
    far.connect(&near.address()).await?;
    pass_a_message(&near, &far).await?;

    let listener = CmListener::<Rc>::bind(&server, SocketAddr::new(ip, 0)).await?;
    connect_through(&listener, &server, &client).await?;

    let sender = client.queue_pair::<Ud>().build()?;
    let receiver = server.queue_pair::<Ud>().receive_ring(4096).build()?;
    let handle = sender.address_handle(&receiver.address()).await?;
    sender.send_to(client.pool().copy_from_slice(b"hello").await?, &handle).await?;
    let datagram = receiver.recv().await?;
    assert_eq!(**datagram, *b"hello");
    assert_eq!(socket_of(*datagram.source()), socket_of(sender.address()));
    assert_eq!(datagram.source().gid().to_ip(), ip);
    Ok(())
}

#[test]
fn everything_works_over_ipv4() {
    run(use_every_kind_of_socket(Ipv4Addr::LOCALHOST.into()));
}

#[test]
fn everything_works_over_ipv6() {
    run(async {
        if UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).is_err() {
            skip("this host has no IPv6 loopback");
        }
        use_every_kind_of_socket(Ipv6Addr::LOCALHOST.into()).await
    });
}

/// Makes a system call fail on this thread.
fn refuse(call: libc::c_long, errno: i32) {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | errno as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the filter outlives the call, which copies it.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
}

#[test]
fn where_io_uring_is_forbidden_it_runs_on_epoll_and_says_why() {
    let confined = || {
        // As under Docker's default profile.
        refuse(libc::SYS_io_uring_setup, libc::EPERM);
        let listed = Device::list().devices.into_iter().find(|device| device.name == "net");
        let description = listed.expect("net is listed").description;
        let turned_off = std::env::var_os("VERBLINE_IO_URING").is_some_and(|value| value == "0");
        let reason = if turned_off { "VERBLINE_IO_URING=0" } else { "io_uring is forbidden" };
        assert!(description.contains("epoll") && description.contains(reason), "{description}");
        run(use_every_kind_of_socket(Ipv4Addr::LOCALHOST.into()));
    };
    std::thread::spawn(confined).join().unwrap();
}

#[test]
fn net_is_the_default_where_no_card_is_active() {
    run(async {
        let has_card = Device::list().devices.iter().any(|device| {
            device.fabric == FabricKind::Verbs
                && device.ports.iter().any(|port| port.state == PortState::Active)
        });
        if has_card || std::env::var_os("VERBLINE_DEVICE").is_some() {
            skip("there is a card, or VERBLINE_DEVICE is set");
        }
        assert_eq!(Device::open_default()?.fabric(), FabricKind::Net);
        Ok(())
    });
}

#[test]
fn it_binds_the_address_that_it_was_given_and_no_other() {
    run(async {
        let (given, other) = (Ipv4Addr::new(127, 0, 5, 1), Ipv4Addr::new(127, 0, 5, 2));
        let device = net_at(given)?;
        let connected = device.queue_pair::<Rc>().build()?;
        let datagram = device.queue_pair::<Ud>().build()?;
        let listener = CmListener::<Rc>::bind(&device, SocketAddr::from((given, 0))).await?;
        // A wildcard socket would make the port taken at every address.
        for port in [connected.address().lid().get(), listener.local_addr().port()] {
            assert!(TcpListener::bind((given, port)).is_err());
            TcpListener::bind((other, port))?;
        }
        let port = datagram.address().lid().get();
        assert!(UdpSocket::bind((given, port)).is_err());
        UdpSocket::bind((other, port))?;
        Ok(())
    });
}

#[test]
fn an_address_that_is_not_this_hosts_is_refused() {
    assert_fails!(net_at(Ipv4Addr::new(203, 0, 113, 9)), NotFound, "203.0.113.9", "no interface");
    assert_fails!(net_at(Ipv4Addr::UNSPECIFIED), NotFound, "peers can reach");
}

#[test]
fn junk_on_a_listening_port_ends_that_connection_alone() {
    run(async {
        let (server, client) = (net_at(Ipv4Addr::LOCALHOST)?, net_at(Ipv4Addr::LOCALHOST)?);
        let listener = CmListener::<Rc>::bind(&server, "127.0.0.1:0").await?;
        let by_address = server.queue_pair::<Rc>().build()?;
        let cut_off = b"VLMT\x02\x03\x01".to_vec();
        let huge_length = [&cut_off[..], &[0xff; 249]].concat();
        for port in [listener.local_addr(), socket_of(by_address.address())] {
            for junk in [b"GET / HTTP/1.1\r\n\r\n", &cut_off[..], &huge_length, &pattern(1, 5000)] {
                let mut stranger = TcpStream::connect(port)?;
                stranger.write_all(junk)?;
                // It may have been reset already.
                let _ = stranger.shutdown(std::net::Shutdown::Write);
                let hung_up = smol::unblock(move || stranger.read_to_end(&mut Vec::new()));
                let accept = pin!(listener.accept());
                let outcome = select(accept, hung_up).await;
                assert!(matches!(outcome, futures::future::Either::Right(_)), "junk was accepted");
            }
        }
        let _silent = TcpStream::connect(listener.local_addr())?;
        connect_through(&listener, &server, &client).await
    });
}

#[test]
fn junk_on_a_datagram_port_is_dropped() {
    run(async {
        let device = net_at(Ipv4Addr::LOCALHOST)?;
        let pair = device.queue_pair::<Ud>().receive_ring(4096).build()?;
        let stranger = UdpSocket::bind("127.0.0.1:0")?;
        let wrong_number = [&b"VD\x01"[..], &[0; 30]].concat();
        for junk in [&[][..], b"VD", &wrong_number, &pattern(2, 60_000)] {
            stranger.send_to(junk, socket_of(pair.address()))?;
        }
        let handle = pair.address_handle(&pair.address()).await?;
        pair.send_to(device.pool().copy_from_slice(b"real").await?, &handle).await?;
        assert_eq!(**pair.recv().await?, *b"real");
        Ok(())
    });
}

#[test]
fn keys_and_addresses_of_windows_follow_no_pattern() {
    run(async {
        let device = net_at(Ipv4Addr::LOCALHOST)?;
        let (mut keys_set, mut keys_clear, mut addresses) =
            (0, 0, std::collections::HashSet::new());
        let mut buffer = patterned(device.pool(), 1, 64).await?;
        for _ in 0..64 {
            let window = device.pool().open_window(buffer, Access::READ)?;
            keys_set |= window.remote().key().get();
            keys_clear |= !window.remote().key().get();
            addresses.insert(window.remote().address());
            buffer = window.revoke().await?;
        }
        assert_eq!((keys_set, keys_clear), (u32::MAX, u32::MAX), "a bit of the key never changes");
        assert!(addresses.len() >= 62, "one buffer keeps its remote address");
        Ok(())
    });
}

#[test]
fn ends_on_different_fabrics_are_told_the_likely_cause() {
    run(async {
        let (net, shm) = (net_at(Ipv4Addr::LOCALHOST)?, Device::open("shm")?);
        // Bound without listening, so that the port is this test's on both fabrics.
        let held = tokio::net::TcpSocket::new_v4()?;
        held.bind("127.0.0.1:0".parse()?)?;
        for (caller, callee, address) in
            [(&net, &shm, held.local_addr()?), (&shm, &net, "127.0.0.1:0".parse()?)]
        {
            let (near, far) =
                (caller.queue_pair::<Rc>().build()?, callee.queue_pair::<Rc>().build()?);
            assert_fails!(near.connect(&far.address()).await, InvalidAddress, "shm", "net");
            let listener = CmListener::<Rc>::bind(callee, address).await?;
            let near = caller.queue_pair::<Rc>().build()?;
            let outcome = near.connect_to(listener.local_addr(), &ConnectOptions::new()).await;
            assert_fails!(outcome, Rejected, "another fabric", "VERBLINE_DEVICE");
        }
        Ok(())
    });
}

#[test]
fn a_server_that_is_not_verbline_gives_an_error_that_says_so() {
    run(async {
        let server = TcpListener::bind("127.0.0.1:0")?;
        let address = server.local_addr()?;
        let greeter = std::thread::spawn(move || {
            let (mut socket, _) = server.accept()?;
            socket.write_all(b"220 mail service ready\r\n").map(|()| socket)
        });
        let pair = net_at(Ipv4Addr::LOCALHOST)?.queue_pair::<Rc>().build()?;
        let outcome = pair.connect_to(address, &ConnectOptions::new()).await;
        assert_fails!(outcome, Protocol, "does not speak verbline's protocol");
        greeter.join().unwrap()?;
        Ok(())
    });
}

/// Connections on one poller, so that their writes go out as a batch.
async fn crowd(device: &Device) -> Outcome<Vec<(Connection, Connection)>> {
    let (listener, mut pairs) = (device.listen("127.0.0.1:0").await?, Vec::new());
    for _ in 0..8 {
        pairs.push(try_join!(device.connect(listener.local_addr()), listener.accept())?);
    }
    let sizes = [100; 50];
    let transfers = pairs.iter().map(|(near, far)| support::transfer(near, far, &sizes));
    futures::future::try_join_all(transfers).await?;
    Ok(pairs)
}

#[test]
fn a_ring_that_refuses_a_submission_loses_no_connection() {
    let confined = || {
        refuse(libc::SYS_io_uring_enter, libc::EAGAIN);
        run(async { crowd(&net_at(Ipv4Addr::LOCALHOST)?).await.map(drop) });
    };
    std::thread::spawn(confined).join().unwrap();
}

#[test]
fn neither_traffic_nor_closing_interrupts_the_threads_own_reads() {
    fn expect_quiet_read() -> Outcome {
        let (mut unrelated, _silent) = UnixStream::pair()?;
        unrelated.set_read_timeout(Some(Duration::from_millis(100)))?;
        assert_eq!(unrelated.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
        Ok(())
    }
    run(async {
        let device = net_at(Ipv4Addr::LOCALHOST)?;
        expect_quiet_read()?;
        let mut pairs = crowd(&device).await?;
        let (near, far) = pairs.pop().ok_or("no pair")?;
        let sender = std::thread::spawn(move || run(send_patterns(&near, &[10; 5])));
        expect_quiet_read()?;
        expect_patterns(&far, &[10; 5]).await?;
        sender.join().unwrap();
        drop((far, pairs, device));
        (0..3).try_for_each(|_| expect_quiet_read())
    });
}

#[test]
fn a_stopped_peer_does_not_hold_up_a_close_and_later_reads_all_and_a_clean_end() {
    const SIZES: [&[usize]; 2] = [&[], &[1, 100, 2000]];
    in_two_processes(
        async |client| {
            let device = net_at(Ipv4Addr::LOCALHOST)?;
            let listener = device.listen("127.0.0.1:0").await?;
            client.say(listener.local_addr())?;
            let connections = [listener.accept().await?, listener.accept().await?];
            for connection in &connections {
                expect_patterns(connection, &[1]).await?;
            }
            client.meet()?;
            client.stop()?;
            for (connection, sizes) in connections.into_iter().zip(SIZES) {
                send_patterns(&connection, sizes).await?;
                connection.close().await?;
            }
            drop((listener, device));
            // Long enough for the sockets to be closed, and for the client's timers to fall due.
            support::pause(1000).await;
            rustix::process::kill_process(client.pid(), rustix::process::Signal::CONT)?;
            client.meet()?;
            client.expect_success()
        },
        async |server| {
            let (device, address) = (net_at(Ipv4Addr::LOCALHOST)?, server.hear::<SocketAddr>()?);
            let mut connections = Vec::new();
            for _ in SIZES {
                let connection = device.connect(address).await?;
                send_patterns(&connection, &[1]).await?;
                connection.flush().await?;
                connections.push(connection);
            }
            server.meet()?;
            server.meet()?;
            for (connection, sizes) in connections.iter().zip(SIZES) {
                expect_patterns(connection, sizes).await?;
                assert!(connection.recv().await?.is_none());
            }
            Ok(())
        },
    );
}
