//! The bounds on calls in flight.

use super::*;
use futures::future::try_join_all;

#[test]
fn calls_beyond_the_window_wait_at_the_client() {
    run(async {
        let (server, handlers) = Handlers::server();
        let (client, _serving) =
            connect(&Ends::open(), &server.max_calls_per_connection(4)).await?;
        let bodies = Vec::from_iter(0..100);
        let mut calls = try_join_all(bodies.chunks(1).map(|body| client.call_copy(GATED, body)));
        during(&mut calls, handlers.until_alive(4)).await;
        assert_eq!(client.connection().counters().messages_sent, 1 + 4);
        handlers.gate.add_permits(100);
        assert!(calls.await?.iter().zip(0..).all(|(reply, serial)| *reply == [serial]));
        assert_eq!(handlers.most_alive.load(SeqCst), 4);
        Ok(())
    });
}

#[test]
fn a_cancellation_gets_through_a_full_window() {
    run(async {
        let (server, handlers) = Handlers::server();
        let (client, _serving) =
            connect(&Ends::open(), &server.max_calls_per_connection(2)).await?;
        let mut stuck = try_join_all([(); 5].map(|()| client.call(NEVER, ())));
        during(&mut stuck, handlers.until_alive(2)).await;
        let mut next = client.call_copy(ECHO, b"next");
        assert!(poll_once(&mut next).is_pending());
        drop(stuck);
        assert_eq!(next.await?, b"next");
        Ok(())
    });
}

#[test]
fn connections_take_turns_under_the_bound_of_the_whole_server() {
    run(async {
        let (ends, (server, handlers)) = (Ends::open(), Handlers::server());
        let server = server.max_calls(2);
        let (greedy, _serving) = connect(&ends, &server).await?;
        let (modest, _serving) = connect(&ends, &server).await?;
        let many = smol::spawn(try_join_all((0..50).map(|_| greedy.call(GATED, ()))));
        handlers.until_alive(2).await;
        // The one that is dropped leaves the line, and the other takes its place there.
        during(modest.call(ECHO, ()), pause(20)).await;
        let one = smol::spawn(modest.call_copy(ECHO, b"one"));
        let mut opened = 0;
        while !one.is_finished() {
            handlers.gate.add_permits(1);
            opened += 1;
            eventually("another handler starts", || handlers.started.load(SeqCst) > 1 + opened)
                .await;
            pause(20).await;
        }
        assert!(one.await? == b"one" && opened < 40, "it waited for {opened} calls");
        handlers.gate.add_permits(50);
        many.await?;
        assert_eq!(handlers.most_alive.load(SeqCst), 2);
        Ok(())
    });
}

#[test]
fn a_connection_that_ends_gives_its_permits_to_the_others() {
    run(async {
        let (ends, (server, handlers)) = (Ends::open(), Handlers::server());
        let server = server.max_calls(1);
        let ((first, serving), (second, _serving)) =
            (connect(&ends, &server).await?, connect(&ends, &server).await?);
        let stuck = smol::spawn(try_join_all([(); 3].map(|()| first.call(NEVER, ()))));
        handlers.until_alive(1).await;
        let waiting = smol::spawn(second.call_copy(ECHO, b"second"));
        serving.cancel().await;
        assert_eq!(waiting.await?, b"second");
        assert_fails!(stuck.await, Disconnected);
        Ok(())
    });
}
