//! Draining, and connections that end.

use super::*;
use verbline::ErrorKind;

#[test]
fn a_server_that_drains_finishes_what_it_has_and_starts_nothing_more() {
    run(async {
        let (ends, (server, handlers)) = (Ends::open(), Handlers::server());
        let listener = ends.far.listen(ends.listen_address()).await?;
        let address = listener.local_addr();
        let (stop, stopped) = futures::channel::oneshot::channel::<()>();
        let serving =
            smol::spawn(server.serve_with_shutdown(listener, async { _ = stopped.await }));
        let busy = Client::new(ends.near.connect(address).await?);
        let idle = Client::new(ends.near.connect(address).await?);
        idle.call(ECHO, ()).await?;
        let bodies =
            [patterned(busy.pool(), 0, 10).await?, patterned(busy.pool(), 1, 3 << 20).await?];
        let calls = bodies.map(|body| smol::spawn(busy.call(GATED, body)));
        handlers.until_alive(2).await;

        drop(stop);
        idle.connection().closed().await?;
        assert_fails!(idle.call(ECHO, ()).await, Rejected, "draining");
        assert_fails!(busy.call(ECHO, ()).await, Rejected, "draining");
        assert!(!serving.is_finished());

        handlers.gate.add_permits(2);
        serving.await?;
        assert!(
            futures::future::try_join_all(calls).await? == [pattern(0, 10), pattern(1, 3 << 20)]
        );
        assert_fails!(ends.near.connect(address).await, Rejected);
        assert_eq!(handlers.started.load(SeqCst), 3);
        Ok(())
    });
}

#[test]
fn each_call_that_races_a_drain_is_answered_or_never_started() {
    run(async {
        let (server, handlers) = Handlers::server();
        let (client, serving) = connect(&Ends::open(), &server).await?;
        let caller = async |_| {
            for answered in 0.. {
                match client.call(ECHO, ()).await.map_err(|error| error.kind()) {
                    Ok(_) if answered == 20 => server.drain(),
                    Ok(_) => {}
                    Err(ErrorKind::Rejected | ErrorKind::Disconnected) => return answered,
                    Err(kind) => panic!("{kind:?}"),
                }
            }
            unreachable!()
        };
        let answered: usize = futures::future::join_all((0..16).map(caller)).await.iter().sum();
        serving.await?;
        assert_eq!(handlers.started.load(SeqCst), answered);
        Ok(())
    });
}

#[test]
fn dropping_a_server_drops_its_handlers_and_fails_their_calls() {
    run(async {
        let (ends, (server, handlers)) = (Ends::open(), Handlers::server());
        let listener = ends.far.listen(ends.listen_address()).await?;
        let client = Client::new(ends.near.connect(listener.local_addr()).await?);
        let serving = smol::spawn(server.serve(listener));
        let calls = [(); 3].map(|()| smol::spawn(client.call(NEVER, ())));
        handlers.until_alive(3).await;
        serving.cancel().await;
        handlers.until_alive(0).await;
        for call in calls {
            assert_fails!(call.await, Disconnected, "without answering");
        }
        assert_fails!(client.call(ECHO, ()).await, Disconnected);
        drop(client);
        ends.all_buffers_return().await;
        Ok(())
    });
}

#[test]
fn a_request_that_a_handler_keeps_does_not_keep_the_connection_open() {
    run(async {
        let (keep, kept) = smol::channel::unbounded();
        let server = Server::new(move |request| {
            let _ = keep.try_send(request);
            std::future::pending::<Result<(), _>>()
        });
        let (client, serving) = connect(&Ends::open(), &server).await?;
        let mut call = client.call(0, ());
        let _request = during(&mut call, kept.recv()).await?;
        serving.cancel().await;
        assert_fails!(call.await, Disconnected);
        Ok(())
    });
}

#[test]
fn closed_tells_of_the_peers_end_with_messages_unread_but_not_of_a_shutdown() {
    run(async {
        let (near, far) = Ends::open().connections().await?;
        let sizes = [10, 5000, 100_000];
        send_patterns(&near, &sizes).await?;
        far.shutdown().await?;
        during(pin!(near.closed()), pause(30)).await;
        let mut closed = pin!(far.closed());
        during(&mut closed, pause(30)).await;
        drop(near);
        closed.await?;
        expect_patterns(&far, &sizes).await
    });
}
