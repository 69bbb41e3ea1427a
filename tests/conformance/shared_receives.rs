//! One ring of receives for many queue pairs.

use crate::{messages::expect_in_order, support::*};
use futures::future::try_join_all;
use std::collections::HashMap;
use verbline::queue::*;

on_transports! {
    each_queue_pair_gets_its_own_messages: rc Rc, ud Ud;
    closing_one_queue_pair_leaves_the_others_working: rc Rc, ud Ud;
}

fn shared_queue<T: Tested>(ends: &Ends, depth: usize) -> Outcome<SharedReceiveQueue<T>> {
    ends.require("shared receive queues", |has| has.shared_receive_queues);
    Ok(ends.far.shared_receive_queue(64, depth)?)
}

async fn links<T: Tested>(
    ends: &Ends,
    shared: &SharedReceiveQueue<T>,
    count: usize,
) -> Outcome<Vec<(End<T>, End<T>)>> {
    let near = |near: QueuePairBuilder<T>| near.send_depth(2).receive_depth(1);
    let far = |far: QueuePairBuilder<T>| far.send_depth(2).shared_receives(shared);
    let mut links = Vec::new();
    for _ in 0..count {
        links.push(ends.link(near, far).await?);
    }
    Ok(links)
}

async fn each_queue_pair_gets_its_own_messages<T: Tested>() -> Outcome {
    let ends = Ends::open();
    let links = links::<T>(&ends, &shared_queue(&ends, 8)?, 3).await?;
    for round in 0..20 {
        for (index, (near, _)) in links.iter().enumerate() {
            near.tell(numbered(near.pool(), round * 3 + index).await?).await?;
        }
        for (index, (_, far)) in links.iter().enumerate().rev() {
            assert_eq!(serial_of(&far.recv().await?), round * 3 + index);
        }
    }
    drop(links);
    ends.all_buffers_return().await;
    Ok(())
}

async fn closing_one_queue_pair_leaves_the_others_working<T: Tested>() -> Outcome {
    let ends = Ends::open();
    let shared = shared_queue::<T>(&ends, 4)?;
    let (near, far) = links(&ends, &shared, 1).await?.remove(0);
    // Unless unread messages go back to the queue, it is dry after two rounds.
    for round in 0..4 {
        let (passing, its_peer) = links(&ends, &shared, 1).await?.remove(0);
        let received = ends.far.poller().counters().receives;
        passing.tell_each(vec![(); 2]).await?;
        eventually("both arrive", || ends.far.poller().counters().receives == received + 2).await;
        if round % 2 == 0 {
            its_peer.purge().await
        } else {
            drop(its_peer)
        }
        pause(5).await;
        near.tell(numbered(near.pool(), round).await?).await?;
        let (number, message) = shared.recv().await?;
        assert_eq!((number, serial_of(&message)), (far.address().number(), round));
    }
    Ok(())
}

#[test]
fn a_thousand_queue_pairs_share_one_poller_and_one_queue() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    run(async {
        // On `net`, each end is a socket.
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let ends = Ends::open();
        let shared = shared_queue::<Rc>(&ends, 256)?;
        let before = ends.far.pool().usage();
        let links = links(&ends, &shared, 1000).await?;
        assert_eq!(ends.far.pool().usage(), before, "receive memory does not grow with peers");

        let numbers = links.iter().map(|(_, far)| far.address().number());
        let mut silent: HashMap<_, _> = numbers.zip(0..).collect();
        assert_eq!(silent.len(), 1000);
        let mut messages = numbered_batch(ends.near.pool(), 0..1000).await?.into_iter();
        // Hundreds of senders that retry on a dry queue would swamp an emulated kernel.
        let may_run_dry = ends.far.capabilities().rnr_retry && !is_emulated();
        for wave in links.chunks(if may_run_dry { 1000 } else { 50 }) {
            let sends = wave.iter().zip(&mut messages).map(|((near, _), body)| near.send(body));
            let sends = try_join_all(sends);
            for _ in wave {
                let (number, message) = shared.recv().await?;
                assert_eq!(silent.remove(&number), Some(serial_of(&message)));
            }
            sends.await?;
        }
        assert!(silent.is_empty());
        assert_eq!(ends.far.pool().usage().registered, before.registered);
        Ok(())
    });
}

#[test]
fn a_dry_shared_queue_makes_reliable_senders_wait() {
    run(async {
        needs(Feature::RnrRetry);
        let ends = Ends::open();
        let (near, far) = links::<Rc>(&ends, &shared_queue(&ends, 2)?, 1).await?.remove(0);
        let batch = near.post_batch(numbered_batch(near.pool(), 0..50).await?);
        pause(20).await;
        assert!(far.pool().usage().in_use <= 2 * 64);
        expect_in_order(&far, 50).await?;
        assert_eq!(batch.await?.len(), 50);
        Ok(())
    });
}

#[test]
fn a_message_too_large_fails_its_own_queue_pair_alone() {
    run(async {
        let ends = Ends::open();
        let links = links::<Rc>(&ends, &shared_queue(&ends, 4)?, 2).await?;
        let [(bad, its_peer), (near, far)] = &links[..] else { unreachable!("there are two") };
        drop(bad.send(patterned(bad.pool(), 1, 65).await?));
        assert_fails!(its_peer.recv().await, ReceiveTooSmall);
        let count = if ends.far.capabilities().rnr_retry { 20 } else { 3 };
        let batch = near.post_batch(numbered_batch(near.pool(), 0..count).await?);
        expect_in_order(far, count).await?;
        assert_eq!(batch.await?.len(), count);
        Ok(())
    });
}

#[test]
fn a_shared_queue_is_refused_where_it_does_not_fit() {
    run(async {
        let ends = Ends::open();
        let shared = shared_queue::<Rc>(&ends, 4)?;
        let (near, far) = ends.builders::<Rc>();
        assert_fails!(near.shared_receives(&shared).build(), InvalidInput, "another device");
        assert_fails!(far.shared_receives(&shared).receive_ring(8).build(), InvalidInput, "both");
        assert_fails!(ends.far.shared_receive_queue::<Rc>(64, 0), InvalidInput, "depth");
        let small = near_builder().pool_limit(64 << 10).open()?;
        assert_fails!(small.shared_receive_queue::<Rc>(4096, 17), PoolExhausted);
        assert_eq!(small.pool().usage().in_use, 0);
        Ok(())
    });
}
