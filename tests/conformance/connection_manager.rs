//! Listening, connecting and looking up by IP address.

use crate::{messages::expect_in_order, settings::echo, support::*};
use futures::{future::try_join_all, join, try_join};
use std::{net::SocketAddr, pin::pin, time::Duration};
use verbline::{Device, ErrorKind, HostPort, memory::Access, queue::*};

fn new_pair(device: &Device) -> Outcome<End<Rc>> {
    Ok(End { pair: device.queue_pair().receive_ring(64).receive_depth(32).build()?, route: () })
}

async fn listen<T: Managed>(ends: &Ends) -> Outcome<CmListener<T>> {
    Ok(CmListener::bind(&ends.far, ends.listen_address()).await?)
}

async fn connect(
    near: &End<Rc>,
    host: impl HostPort,
    listener: &CmListener<Rc>,
    far: &End<Rc>,
) -> Outcome {
    let options = ConnectOptions::new();
    try_join!(near.connect_to(host, &options), async {
        listener.accept().await?.accept(far, b"").await
    })?;
    Ok(())
}

async fn connected(ends: &Ends) -> Outcome<(End<Rc>, End<Rc>)> {
    let listener = listen(ends).await?;
    let (near, far) = (new_pair(&ends.near)?, new_pair(&ends.far)?);
    connect(&near, listener.local_addr(), &listener, &far).await?;
    Ok((near, far))
}

/// Private data may arrive padded with zeros.
#[track_caller]
fn assert_padded(arrived: &[u8], sent: &[u8]) {
    assert_eq!(&arrived[..sent.len()], sent);
    assert!(arrived[sent.len()..].iter().all(|&byte| byte == 0), "{arrived:?}");
}

#[test]
fn private_data_goes_both_ways_up_to_its_limits() {
    run(async {
        let ends = Ends::open();
        let listener = listen::<Rc>(&ends).await?;
        assert_ne!(listener.local_addr().port(), 0);
        for (asked, answered) in [(0, 0), (5, 9), (56, 196)] {
            let (near, far) = (new_pair(&ends.near)?, new_pair(&ends.far)?);
            let options = ConnectOptions::new().private_data(pattern(1, asked));
            let (reply, ()) = try_join!(near.connect_to(listener.local_addr(), &options), async {
                let request = listener.accept().await?;
                assert_padded(request.private_data(), &pattern(1, asked));
                assert!(request.peer_addr().is_some_and(|peer| peer.is_ipv4()));
                request.accept(&far, &pattern(2, answered)).await
            })?;
            assert_padded(&reply, &pattern(2, answered));
            // iWARP's handshake does not tell the peer's number.
            if ends.near.capabilities().connect_by_address {
                let told = near.peer_address().map(|peer| peer.number());
                assert_eq!(told, Some(far.address().number()));
            }
            echo(&near, &far).await?;
        }
        Ok(())
    });
}

#[test]
fn ipv6_connects() {
    run(async {
        let ends = Ends::open_for_ipv6();
        let listener = CmListener::bind(&ends.far, (ends.far_ipv6(), 0)).await?;
        assert!(listener.local_addr().is_ipv6());
        let (near, far) = (new_pair(&ends.near)?, new_pair(&ends.far)?);
        connect(&near, listener.local_addr().to_string(), &listener, &far).await?;
        echo(&near, &far).await
    });
}

#[test]
fn a_host_name_connects() {
    run(async {
        let device = open_device();
        let ends = Ends { near: device.clone(), far: device };
        ends.require("a connection manager", |has| has.reliable_connected);
        if ends.far.name().starts_with("siw") {
            skip("each siw device binds a socket to a loopback address, so the second fails");
        }
        let listener = CmListener::bind(&ends.far, "localhost:0").await?;
        let (near, far) = (new_pair(&ends.near)?, new_pair(&ends.far)?);
        connect(&near, ("localhost", listener.local_addr().port()), &listener, &far).await?;
        echo(&near, &far).await
    });
}

#[test]
fn a_connection_outlives_its_listener_and_carries_one_sided_requests() {
    run(async {
        let (near, far) = connected(&Ends::open()).await?;
        let window = crate::one_sided::window_of(&far, 9000, Access::READ | Access::WRITE).await?;
        near.write(patterned(near.pool(), 1, 9000).await?, window.remote()).await?;
        assert!(
            near.read(near.pool().alloc(9000).await?, window.remote()).await? == pattern(1, 9000)
        );
        Ok(())
    });
}

#[test]
fn many_callers_at_once_each_get_their_own_connection() {
    run(async {
        let ends = Ends::open();
        let listener = listen::<Rc>(&ends).await?;
        let call = async |serial: usize| -> Outcome {
            let near = new_pair(&ends.near)?;
            let options = ConnectOptions::new().private_data(serial.to_le_bytes());
            near.connect_to(listener.local_addr(), &options).await?;
            assert_eq!(serial_of(&near.recv().await?), serial);
            Ok(near.send(()).await?)
        };
        let serve = async |_| -> Outcome {
            let (request, far) = (listener.accept().await?, new_pair(&ends.far)?);
            let serial = far.pool().copy_from_slice(&request.private_data()[..8]).await?;
            request.accept(&far, b"").await?;
            drop(far.send(serial));
            far.recv().await?;
            // Leaving first could cut off the acknowledgement of the caller's send.
            far.closed().await;
            Ok(())
        };
        try_join!(try_join_all((0..16).map(call)), try_join_all((0..16).map(serve)))?;
        Ok(())
    });
}

#[test]
fn a_rejection_carries_its_data_and_the_caller_can_try_again() {
    run(async {
        let ends = Ends::open();
        let listener = listen::<Rc>(&ends).await?;
        let (near, options) = (new_pair(&ends.near)?, ConnectOptions::new());
        let reject = async { listener.accept().await?.reject(&pattern(1, 148)) };
        let (called, rejected) = join!(near.connect_to(listener.local_addr(), &options), reject);
        rejected?;
        let error = assert_fails!(called, Rejected);
        assert_padded(error.rejection_data().expect("it came with data"), &pattern(1, 148));

        near.reset().await?;
        let ignore = async { listener.accept().await.map(drop) };
        assert_fails!(join!(near.connect_to(listener.local_addr(), &options), ignore).0, Rejected);

        near.reset().await?;
        let far = new_pair(&ends.far)?;
        connect(&near, listener.local_addr(), &listener, &far).await?;
        echo(&near, &far).await
    });
}

#[test]
fn dropping_a_listener_rejects_those_who_wait_and_those_who_come() {
    run(async {
        let ends = Ends::open();
        let listener = listen::<Rc>(&ends).await?;
        let (address, options) = (listener.local_addr(), ConnectOptions::new());
        let near = new_pair(&ends.near)?;
        let close = async {
            pause(100).await;
            drop(listener);
        };
        assert_fails!(join!(near.connect_to(address, &options), close).0, Rejected);
        assert_fails!(new_pair(&ends.near)?.connect_to(address, &options).await, Rejected);
        Ok(())
    });
}

#[test]
fn a_request_that_nobody_answers_times_out() {
    run(async {
        let ends = Ends::open();
        let listener = listen::<Rc>(&ends).await?;
        let near = new_pair(&ends.near)?;
        let options = ConnectOptions::new().timeout(Duration::from_millis(100));
        let called = near.connect_to(listener.local_addr(), &options).await;
        assert_fails!(called, TimedOut, &listener.local_addr().ip().to_string());
        Ok(())
    });
}

#[test]
fn accepting_a_caller_that_has_given_up_ends() {
    run(async {
        let ends = Ends::open();
        let listener = listen::<Rc>(&ends).await?;
        let (near, far) = (new_pair(&ends.near)?, new_pair(&ends.far)?);
        let options = ConnectOptions::new();
        let request = {
            let call = pin!(near.connect_to(listener.local_addr(), &options));
            match futures::future::select(call, pin!(listener.accept())).await {
                futures::future::Either::Left((called, _)) => panic!("it ended: {called:?}"),
                futures::future::Either::Right((request, _)) => request?,
            }
        };
        assert_fails!(near.send(()).await, Closed, "cancelled");
        let cause = match request.accept(&far, b"").await {
            Ok(()) => far.closed().await,
            Err(error) => error,
        };
        use ErrorKind::*;
        assert!(matches!(cause.kind(), Rejected | PeerLost | Disconnected), "{cause:?}");
        Ok(())
    });
}

#[test]
fn disconnecting_delivers_what_was_queued_and_then_tells_the_peer() {
    run(async {
        let ends = Ends::open();
        for caller_leaves in [true, false] {
            let (near, far) = connected(&ends).await?;
            let (leaver, stayer) = if caller_leaves { (near, far) } else { (far, near) };
            let count = if ends.far.capabilities().rnr_retry { 100 } else { 32 };
            drop(leaver.post_batch(numbered_batch(leaver.pool(), 0..count).await?));
            let (left, read) = join!(leaver.close(), expect_in_order(&stayer, count));
            left?;
            read?;
            assert_fails!(stayer.recv().await, Disconnected);
            assert_fails!(stayer.send(()).await, Disconnected);
            stayer.close().await?;
        }
        ends.all_buffers_return().await;
        Ok(())
    });
}

#[test]
fn dropping_a_connection_wakes_a_peer_that_only_reads() {
    run(async {
        let (near, far) = connected(&Ends::open()).await?;
        let leave = async {
            pause(20).await;
            drop(near);
        };
        assert_fails!(join!(far.recv(), leave).0, Disconnected);
        Ok(())
    });
}

#[test]
fn a_look_up_finds_the_address_of_a_datagram_queue_pair() {
    run(async {
        let ends = Ends::open();
        let listener = listen::<Ud>(&ends).await?;
        let (near, far) = ends.builders::<Ud>();
        let (near, far) = (near.build()?, far.receive_ring(8).build()?);
        let options = ConnectOptions::new().private_data("who");
        let ((found, reply), ()) =
            try_join!(near.look_up(listener.local_addr(), &options), async {
                let request = listener.accept().await?;
                assert_padded(request.private_data(), b"who");
                request.answer(&far, &pattern(1, 136))
            })?;
        assert_padded(&reply, &pattern(1, 136));
        let to = near.address_handle(&found).await?;
        near.send_to(numbered(ends.near.pool(), 5).await?, &to).await?;
        assert_eq!(serial_of(&far.recv().await?), 5);

        let reject = async { listener.accept().await?.reject(b"no") };
        assert_fails!(join!(near.look_up(listener.local_addr(), &options), reject).0, Rejected);
        Ok(())
    });
}

#[test]
fn bad_addresses_and_too_much_private_data_are_named() {
    run(async {
        let ends = Ends::open();
        let listener = listen::<Rc>(&ends).await?;
        let address = listener.local_addr();
        let bound = CmListener::<Rc>::bind(&ends.far, address).await;
        assert_fails!(bound, AddressInUse, &address.port().to_string());
        assert_fails!(
            CmListener::<Rc>::bind(&ends.far, "no port").await,
            InvalidAddress,
            "no port"
        );
        let elsewhere = SocketAddr::from(([203, 0, 113, 9], 0));
        assert_fails!(CmListener::<Rc>::bind(&ends.far, elsewhere).await, InvalidAddress);

        let near = new_pair(&ends.near)?;
        let options = ConnectOptions::new().private_data(pattern(1, 57));
        assert_fails!(near.connect_to(address, &options).await, InvalidInput, "56");

        near.reset().await?;
        let (far, options) = (new_pair(&ends.far)?, ConnectOptions::new());
        let accept = async { listener.accept().await?.accept(&far, &pattern(1, 197)).await };
        let (called, accepted) = join!(near.connect_to(address, &options), accept);
        assert_fails!(accepted, InvalidInput, "196");
        assert_fails!(called, Rejected);
        Ok(())
    });
}
