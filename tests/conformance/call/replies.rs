//! Each call gets its own reply, whatever the others do.

use super::*;
use futures::{future::try_join_all, try_join};
use tower::{ServiceBuilder, ServiceExt};
use verbline::{Wait, info::FabricKind, reactor::Spin};

/// So many tasks, each of which makes calls of seeded sizes and drops some of them early.
async fn storm(client: &Client, seed: u64, calls: usize, largest: usize) -> verbline::Result<()> {
    let mut random = fastrand::Rng::with_seed(seed);
    for (serial, len) in (seed << 32..).zip(mixed_sizes(seed, calls, largest)) {
        let mut call = client.call(ECHO, patterned(client.pool(), serial, len).await?);
        if random.u8(..8) == 0 {
            let _ = futures::poll!(&mut call);
        } else {
            assert!(call.await? == pattern(serial, len), "call {serial:#x} of {len} bytes");
        }
    }
    Ok(())
}

#[test]
fn bodies_of_every_size_and_shape_come_back_whole() {
    run(async {
        let ends = Ends::open();
        let (client, serving) = connect(&ends, &Handlers::server().0).await?;
        let pool = client.pool();
        for len in [0, 1, 504, 505, 2040, 2041, 8178, 8184, 8185, 70_000, 2 << 20, (2 << 20) + 1] {
            let bytes = pattern(len as u64, len);
            assert!(client.call_copy(ECHO, &bytes).await? == bytes, "a copy of {len} bytes");
            let whole = pool.copy_from_slice(&bytes).await?.freeze();
            let parts = [0, 1, 2, 3, 4].map(|at| whole.slice(len * at / 5..len * (at + 1) / 5));
            assert!(client.call(ECHO, parts).await? == bytes, "a list of {len} bytes");
        }
        assert!(client.call(ECHO, ()).await?.is_empty());
        drop(client);
        serving.await?;
        ends.all_buffers_return().await;
        Ok(())
    });
}

#[test]
fn a_handler_sees_the_method_and_its_caller() {
    run(async {
        let server = Server::new(async |request| {
            let text = format!("{} {:?}", request.method(), request.connection().peer_addr());
            Ok(request.pool().copy_from_slice(text.as_bytes()).await?)
        });
        let (client, _serving) = connect(&Ends::open(), &server).await?;
        let expected = format!("{} {:?}", u32::MAX, client.connection().local_addr());
        assert_eq!(client.call(u32::MAX, ()).await?, expected);
        Ok(())
    });
}

#[test]
fn a_later_call_is_answered_while_an_earlier_one_waits() {
    run(async {
        let (server, handlers) = Handlers::server();
        let (client, _serving) = connect(&Ends::open(), &server).await?;
        let mut slow = client.call_copy(GATED, b"slow");
        assert_eq!(during(&mut slow, client.call_copy(ECHO, b"quick")).await?, b"quick");
        handlers.gate.add_permits(1);
        assert_eq!(slow.await?, b"slow");
        Ok(())
    });
}

#[test]
fn a_small_reply_overtakes_a_large_one() {
    run(async {
        let ends = Ends::open();
        let len =
            (ends.far.pool().max_alloc() / 4).min(if is_emulated() { 12 << 20 } else { 48 << 20 });
        if len < 12 << 20 {
            skip("the pool is too small for a reply that outlasts a round trip");
        } else if standin::is_in_use() {
            skip("the stand-in moves a message of any length in one step");
        }
        let large = patterned(ends.far.pool(), 0, len).await?.freeze();
        let server = Server::new(move |request| {
            std::future::ready(Ok(large.slice(..if request.method() == 0 { len } else { 1 })))
        });
        // In one task the server takes both requests, in order, before the client reads.
        let (near, far) = ends.connections().await?;
        let (client, mut serving) = (Client::new(near), Box::pin(server.serve_connection(far)));
        during(&mut serving, client.call(1, ())).await?;
        // On a busy machine both can be there before the client looks.
        for _ in 0..20 {
            let (mut large, mut small) = (client.call(0, ()), client.call(1, ()));
            assert!(poll_once(&mut large).is_pending() && poll_once(&mut small).is_pending());
            assert_eq!(during(&mut serving, small).await?.len(), 1);
            if poll_once(&mut large).is_pending() {
                assert!(during(&mut serving, large).await? == pattern(0, len));
                return Ok(());
            }
        }
        Err("the small reply always came last".into())
    });
}

#[test]
fn a_reply_is_the_buffer_that_the_device_wrote_into() {
    run(async {
        let ends = Ends::open();
        let (client, _serving) = connect(&ends, &Handlers::server().0).await?;
        let reply = client.call_copy(PATTERN, b"100000").await?;
        // The trailer arrived behind the body, and a copy would have left it out.
        assert_eq!((reply.len(), reply.capacity()), (100_000, 100_008));
        assert_eq!(ends.near.pool().usage().overflows, 0);
        Ok(())
    });
}

#[test]
fn a_call_that_is_left_unpolled_holds_up_no_other() {
    run(async {
        let (server, _) = Handlers::server();
        let (client, _serving) = connect(&Ends::open(), &server).await?;
        let mut left = Vec::new();
        for method in [NEVER, ECHO, ECHO, NEVER, ECHO].repeat(4) {
            let mut call = client.call_copy(method, b"left");
            left.extend(poll_once(&mut call).is_pending().then_some((method, call)));
            try_join!(client.call(ECHO, ()), client.call(ECHO, ()), client.call(ECHO, ()))?;
        }
        for (_, call) in left.into_iter().filter(|(method, _)| *method == ECHO) {
            assert_eq!(call.await?, b"left");
        }
        Ok(())
    });
}

#[test]
fn a_reply_wakes_its_call_although_no_future_is_polled() {
    run(async {
        let (server, handlers) = Handlers::server();
        let (client, _serving) = connect(&Ends::open(), &server).await?;
        client.call(ECHO, ()).await?;
        let (mut first, mut second) = (client.call(NEVER, ()), client.call_copy(GATED, b"second"));
        let flag = WakeFlag::new();
        assert!(poll_once(&mut first).is_pending() && flag.poll(&mut second).is_pending());
        handlers.gate.add_permits(1);
        eventually("the second call is woken", || flag.is_raised()).await;
        assert_eq!(second.await?, b"second");
        Ok(())
    });
}

#[test]
fn many_callers_in_one_task_get_their_own_replies_however_they_wait() {
    let ways: [fn(_) -> _; 4] = [
        |builder: verbline::DeviceBuilder| builder,
        |builder| builder.wait(Wait::Sleep),
        |builder| builder.reactor(Spin::new()),
        |builder| builder.pool_limit(6 << 20),
    ];
    for (seed, way) in (0..).step_by(100).zip(ways) {
        run(async {
            let ends = Ends::with(way);
            let (near, far) = ends.connections().await?;
            let (client, server) = (Client::new(near), Handlers::server().0);
            let serving = server.max_calls_per_connection(24).serve_connection(far);
            let callers = (seed..seed + 32).map(|seed| storm(&client, seed, scaled(40), 100_000));
            Ok(during(pin!(serving), try_join_all(callers)).await.map(drop)?)
        });
    }
}

#[test]
fn tasks_on_several_threads_share_a_connection() {
    skippable(|| {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(3).enable_all().build()?;
        let _entered = runtime.enter();
        block_on(async {
            let ends = Ends::open();
            let listener = ends.far.listen(ends.listen_address()).await?;
            let client = Client::new(ends.near.connect(listener.local_addr()).await?);
            let (server, handlers) = Handlers::server();
            let serving = tokio::spawn(server.serve(listener));
            let caller = |seed| {
                let client = client.clone();
                tokio::spawn(async move { storm(&client, seed, scaled(200), 100_000).await })
            };
            for outcome in try_join_all((0..32).map(caller)).await? {
                outcome?;
            }
            server.drain();
            serving.await??;
            assert_eq!(handlers.alive.load(SeqCst), 0);
            Ok(())
        })
    });
}

#[test]
fn the_requests_of_many_callers_share_work_requests() {
    run(async {
        let (near, far) = Ends::open().connections().await?;
        let (client, serving) = (Client::new(near), Handlers::server().0.serve_connection(far));
        let caller = async |_| {
            for _ in 0..20 {
                client.call_copy(ECHO, &[0; 64]).await?;
            }
            verbline::Result::<()>::Ok(())
        };
        during(pin!(serving), try_join_all((0..64).map(caller))).await?;
        let (counters, is_card) = (
            client.connection().counters(),
            client.connection().path().fabric == FabricKind::Verbs,
        );
        assert!(
            counters.requests * if is_card { 3 } else { 4 } < counters.messages_sent,
            "{counters:?}"
        );
        Ok(())
    });
}

#[test]
fn both_ends_are_tower_services() {
    run(async {
        let (_, handlers) = Handlers::server();
        let shared = handlers.clone();
        let service = ServiceBuilder::new()
            .concurrency_limit(2)
            .service_fn(move |request| shared.clone().handle(request));
        let (client, _serving) = connect(&Ends::open(), &Server::from_service(service)).await?;
        let body = client.pool().copy_from_slice(b"body").await?.freeze();
        let mut calls = try_join_all((0..5).map(|_| client.clone().oneshot((GATED, body.clone()))));
        during(&mut calls, handlers.until_alive(2)).await;
        handlers.gate.add_permits(5);
        assert_eq!(calls.await?, [b"body"; 5]);
        assert_eq!(handlers.most_alive.load(SeqCst), 2);
        Ok(())
    });
}
