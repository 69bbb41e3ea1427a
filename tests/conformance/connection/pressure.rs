//! Registered memory buys speed, not progress, and one peer cannot stall another.

use super::fill;
use crate::{pool::hoard, support::*};
use futures::{StreamExt, future::try_join_all, stream::FuturesUnordered, try_join};
use std::cell::Cell;
use verbline::Connection;

const POOL: usize = 1 << 20;

fn with_tiny_pools() -> Ends {
    Ends::with(|builder| builder.pool_limit(POOL))
}

async fn send_copies(connection: &Connection, sizes: &[usize]) -> Outcome {
    for (serial, &len) in sizes.iter().enumerate() {
        connection.send_copy(&pattern(serial as u64, len)).await?;
    }
    Ok(())
}

async fn pass(from: &Connection, to: &Connection, sizes: &[usize]) -> Outcome {
    try_join!(send_copies(from, sizes), expect_patterns(to, sizes)).map(drop)
}

#[test]
fn messages_larger_than_the_pool_arrive_among_others_and_are_counted() {
    run(async {
        let ends = with_tiny_pools();
        for depth in [1, 64] {
            let (near, far) = ends.connections_with(|it| it.receive_depth(depth)).await?;
            let mut sizes = mixed_sizes(5, scaled(200), POOL / 2);
            sizes.iter_mut().skip(3).step_by(70).for_each(|size| *size = 2 * POOL + 1);
            try_join!(pass(&near, &far, &sizes), pass(&far, &near, &sizes))?;
        }
        assert!(ends.far.pool().usage().overflows > 0);
        ends.all_buffers_return().await;
        Ok(())
    });
}

#[test]
fn with_memory_to_spare_nothing_leaves_the_pool() {
    run(async {
        let ends = Ends::with(|builder| builder.pool_limit(6 << 20));
        let (near, far) = ends.connections().await?;
        for len in [0, 64, 5000, 100_000, 1 << 20] {
            transfer(&near, &far, &[len]).await?;
            pass(&far, &near, &[len]).await?;
        }
        assert_eq!([&ends.near, &ends.far].map(|end| end.pool().usage().overflows), [0, 0]);
        Ok(())
    });
}

#[test]
fn a_program_that_holds_its_whole_pool_still_connects_sends_and_receives() {
    run(async {
        for connects_first in [true, false] {
            let ends = with_tiny_pools();
            let early = if connects_first { Some(ends.connections().await?) } else { None };
            let _held = [hoard(&ends.near), hoard(&ends.far)];
            let (near, far) =
                if let Some(pair) = early { pair } else { ends.connections().await? };
            let sizes = mixed_sizes(6, scaled(300), 200_000);
            try_join!(pass(&near, &far, &sizes), pass(&far, &near, &sizes))?;
        }
        Ok(())
    });
}

#[test]
fn a_program_may_keep_more_messages_than_its_pool_holds_and_send_them_on() {
    run(async {
        let ends = with_tiny_pools();
        let (near, far) = ends.connections().await?;
        let sizes = [vec![3000; 400], mixed_sizes(7, scaled(300), 300_000)].concat();
        let keep = async {
            let mut kept = Vec::new();
            for _ in &sizes {
                kept.push(far.recv().await?.ok_or("too few")?);
            }
            drop(ends.far.pool().alloc(POOL / 2).await?);
            Ok(far.send_batch(&mut kept).await?)
        };
        try_join!(send_copies(&near, &sizes), keep, expect_patterns(&near, &sizes)).map(drop)
    });
}

#[test]
fn an_echo_server_that_holds_each_request_while_it_allocates_the_reply_answers_all() {
    async fn echo(connection: &Connection) -> Outcome {
        while let Some(request) = connection.recv().await? {
            pause(10).await;
            connection.send(connection.device().pool().copy_from_slice(&request).await?).await?;
        }
        Ok(())
    }

    run(async {
        let (ends, mut pairs) = (with_tiny_pools(), Vec::new());
        for _ in 0..12 {
            pairs.push(ends.connections().await?);
        }
        let sizes = [128 << 10; 2];
        let call = async |client: &Connection| {
            send_copies(client, &sizes).await?;
            expect_patterns(client, &sizes).await?;
            Ok(client.shutdown().await?)
        };
        let both = async |(client, server): &(_, _)| try_join!(call(client), echo(server));
        try_join_all(pairs.iter().map(both)).await.map(drop)
    });
}

#[test]
fn two_ends_may_each_send_as_much_as_a_socket_holds_before_they_read() {
    run(async {
        for sizes in [vec![3000; 400], vec![64 << 10; 20], vec![POOL; 2], vec![300; 4000]] {
            let (near, far) = with_tiny_pools().connections().await?;
            try_join!(send_copies(&near, &sizes), send_copies(&far, &sizes))?;
            try_join!(expect_patterns(&near, &sizes), expect_patterns(&far, &sizes))?;
        }
        Ok(())
    });
}

#[test]
fn closing_does_not_wait_for_the_reader_of_a_message_that_its_pool_has_no_room_for() {
    run(async {
        let (near, far) = with_tiny_pools().connections().await?;
        send_copies(&near, &[POOL + 1, 9000]).await?;
        near.close().await?;
        expect_patterns(&far, &[POOL + 1, 9000]).await
    });
}

#[test]
fn clients_that_do_not_read_their_replies_leave_the_pool_to_a_healthy_one() {
    run(async {
        let (ends, mut stopped) = (with_tiny_pools(), Vec::new());
        let pool = ends.far.pool();
        for _ in 0..6 {
            let (client, server) = ends.connections().await?;
            // More than the client fetches ahead.
            server.send_copy(&vec![0; 5 << 20]).await?;
            drop(pool.alloc(POOL / 4).await?);
            stopped.push((client, server));
        }
        for _ in 0..6 {
            let (client, server) = ends.connections_with(|it| it.receive_depth(1)).await?;
            server.send_copy(&[0; 5000]).await?;
            server.send(patterned(pool, 0, POOL / 2).await?).await?;
            stopped.push((client, server));
        }
        let (client, server) = ends.connections().await?;
        transfer(&server, &client, &[POOL / 2; 8]).await?;
        let (client, _) = stopped.last().expect("there are some");
        client.recv().await?;
        expect_patterns(client, &[POOL / 2]).await?;
        stopped.drain(..).for_each(|(client, server)| drop((client, server)));
        Ok(())
    });
}

#[test]
fn one_free_place_wakes_few_of_many_waiting_senders() {
    run(async {
        let (near, far) = Ends::open().connections().await?;
        let (queued, polls) = (fill(&near, 5000).await?, Cell::new(0));
        let counted = |_| {
            let (mut send, polls) = (Box::pin(near.send_copy(&[0; 5000])), &polls);
            std::future::poll_fn(move |cx| {
                let outcome = send.as_mut().poll(cx);
                polls.set(polls.get() + 1);
                outcome
            })
        };
        const SENDERS: usize = 1000;
        let senders: FuturesUnordered<_> = (0..SENDERS).map(counted).collect();
        let read = async {
            for _ in 0..queued + SENDERS {
                far.recv().await?;
                smol::future::yield_now().await;
            }
            Outcome::Ok(())
        };
        let (sent, read) = futures::join!(senders.collect::<Vec<_>>(), read);
        assert!(sent.iter().all(Result::is_ok));
        assert!(polls.get() < 20 * SENDERS, "{} polls", polls.get());
        read
    });
}
