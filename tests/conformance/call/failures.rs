//! Deadlines, cancellation, and handlers that fail.

use super::*;
use std::time::{Duration, Instant};

const SOON: Duration = Duration::from_millis(30);

#[test]
fn a_dropped_call_drops_its_handler() {
    run(async {
        let (server, handlers) = Handlers::server();
        let (client, _serving) = connect(&Ends::open(), &server).await?;
        let mut call = client.call(NEVER, ());
        during(&mut call, handlers.until_alive(1)).await;
        drop(call);
        handlers.until_alive(0).await;
        assert_eq!(client.call_copy(ECHO, b"next").await?, b"next");
        Ok(())
    });
}

#[test]
fn a_cancellation_that_overtakes_its_request_or_cuts_it_short_frees_its_place() {
    run(async {
        let (server, handlers) = Handlers::server();
        let (client, _serving) =
            connect(&Ends::open(), &server.max_calls_per_connection(1)).await?;
        for (len, polls) in [(100_000, 1), (5 << 20, 1), (5 << 20, 3), (3 << 20, 50)] {
            let body = vec![0; len];
            let mut call = client.call_copy(NEVER, &body);
            (0..polls).for_each(|_| assert!(poll_once(&mut call).is_pending()));
            drop(call);
            assert_eq!(client.call_copy(ECHO, b"next").await?, b"next");
            assert_eq!(handlers.alive.load(SeqCst), 0);
        }
        Ok(())
    });
}

#[test]
fn a_call_times_out_alone_among_others_and_while_it_waits_for_a_place() {
    run(async {
        let (server, handlers) = Handlers::server();
        let (client, _serving) =
            connect(&Ends::open(), &server.max_calls_per_connection(3)).await?;
        let began = Instant::now();
        assert_fails!(client.call(NEVER, ()).timeout(SOON).await, TimedOut, "deadline");
        assert!(began.elapsed() >= SOON);
        let mut others = Vec::new();
        for count in 1..=3 {
            others.push(smol::spawn(client.call(GATED, ()).timeout(PATIENCE * 10)));
            handlers.until_alive(count).await;
            assert_fails!(client.clone().with_timeout(SOON).call(NEVER, ()).await, TimedOut);
            handlers.until_alive(count).await;
        }
        handlers.gate.add_permits(3);
        futures::future::try_join_all(others).await?;
        Ok(())
    });
}

#[test]
fn a_call_times_out_although_the_server_never_reads() {
    run(async {
        let (near, _far) = Ends::open().connections().await?;
        let client = Client::new(near);
        assert_fails!(client.call_copy(ECHO, &vec![0; 9 << 20]).timeout(SOON).await, TimedOut);
        assert_fails!(client.call(ECHO, ()).timeout(SOON).await, TimedOut);
        Ok(())
    });
}

#[test]
fn a_deadline_drops_the_handler_of_a_caller_that_does_nothing_more() {
    run(async {
        let (server, handlers) = Handlers::server();
        let (client, _serving) = connect(&Ends::open(), &server).await?;
        client.call(ECHO, ()).await?;
        let mut call = client.call(NEVER, ()).timeout(SOON * 10);
        assert!(poll_once(&mut call).is_pending());
        eventually("the handler has started", || handlers.started.load(SeqCst) == 2).await;
        handlers.until_alive(0).await;
        assert_fails!(call.await, TimedOut);
        Ok(())
    });
}

#[test]
fn a_handler_sees_the_earliest_deadline_and_one_that_has_passed_sends_nothing() {
    run(async {
        let server = Server::new(async |request| {
            let hours = request.deadline().map(|at| (at - Instant::now()).as_secs().div_ceil(3600));
            Ok(request.pool().copy_from_slice(format!("{hours:?}").as_bytes()).await?)
        });
        let (client, _serving) = connect(&Ends::open(), &server).await?;
        let hours = |count: u64| Duration::from_secs(count * 3600);
        assert_eq!(client.call(0, ()).await?, "None");
        assert_eq!(client.call(0, ()).timeout(Duration::MAX).await?, "None");
        assert_eq!(
            client.call(0, ()).timeout(hours(5)).deadline(Instant::now() + hours(2)).await?,
            "Some(2)"
        );
        assert_eq!(
            client.call(0, ()).timeout(hours(2)).deadline(Instant::now() + hours(5)).await?,
            "Some(2)"
        );
        assert_eq!(
            client.clone().with_timeout(hours(1)).call(0, ()).timeout(hours(3)).await?,
            "Some(3)"
        );
        let sent = client.connection().counters().messages_sent;
        assert_fails!(client.call(0, ()).deadline(Instant::now()).await, TimedOut);
        assert_eq!(client.connection().counters().messages_sent, sent);
        Ok(())
    });
}

#[test]
fn a_handler_that_fails_or_panics_harms_only_its_own_call() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("a handler's drop panics, on purpose");
        }
    }

    run(async {
        let (_, handlers) = Handlers::server();
        let shared = handlers.clone();
        let server = Server::new(move |request| {
            assert!(request.method() != 10, "making a handler panics, on purpose");
            let handlers = shared.clone();
            async move {
                let _bomb = (request.method() == NEVER).then(|| Bomb);
                match request.method() {
                    11 => panic!("a handler panics, on purpose"),
                    12 => Err("no such block".into()),
                    13 => Err("é".repeat(100_000).into()),
                    _ => handlers.handle(request).await,
                }
            }
        });
        let (client, _serving) = connect(&Ends::open(), &server.max_calls(2)).await?;
        let other = smol::spawn(client.call_copy(GATED, b"other"));
        assert_fails!(client.call(10, ()).await, RemoteOperation, "panicked");
        assert_fails!(client.call(11, ()).await, RemoteOperation, "panicked");
        let error = assert_fails!(client.call(12, ()).await, RemoteOperation, "no such block");
        assert_eq!(error.rejection_data(), Some(&b"no such block"[..]));
        let error = assert_fails!(client.call(13, ()).await, RemoteOperation, "ééé");
        assert_eq!(error.rejection_data().map(<[u8]>::len), Some(1024));
        during(client.call(NEVER, ()), handlers.until_alive(2)).await;
        handlers.until_alive(1).await;
        handlers.gate.add_permits(1);
        assert_eq!(other.await?, b"other");
        Ok(())
    });
}

#[test]
fn a_body_that_cannot_be_sent_fails_only_its_own_call() {
    run(async {
        let ends = Ends::open();
        let (near, far) = ends.connections_with(|it| it.max_message_size(1000)).await?;
        let server = Handlers::server().0.max_calls_per_connection(1);
        let (client, _serving) = (Client::new(near), smol::spawn(server.serve_connection(far)));
        assert_fails!(client.call_copy(ECHO, &[0; 993]).await, TooLarge, "992 bytes");
        assert_fails!(client.call(ECHO, patterned(client.pool(), 0, 993).await?).await, TooLarge);
        assert_fails!(client.call(ECHO, ends.far.pool().alloc(8).await?).await, ForeignBuffer);
        assert_fails!(client.call_copy(PATTERN, b"993").await, RemoteOperation, "992 bytes");
        assert_eq!(client.call_copy(ECHO, &[7; 992]).await?, [7; 992]);
        Ok(())
    });
}
