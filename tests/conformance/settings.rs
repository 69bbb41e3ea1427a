//! Each setting has its effect, which the poller's counters show.

use crate::{messages::expect_in_order, support::*};
use futures::future::try_join_all;
use verbline::{
    PollerCounters,
    address::{Mtu, Psn},
    info::FabricKind,
    queue::*,
};

on_each_transport!(
    a_batch_shares_doorbells_up_to_the_setting,
    a_lone_send_does_not_wait_for_company,
    only_some_sends_are_signalled,
    receives_are_reposted_in_chains,
    the_inline_limit_only_ever_shrinks_to_the_device,
    each_choice_of_completion_queues_carries_traffic,
    the_smallest_queues_carry_traffic,
    settings_of_the_path_carry_traffic,
    sequence_numbers_wrap_around,
);

/// The sender's counters after one batch of 64 messages.
async fn counters_of_batch<T: Tested>(
    set: impl FnOnce(QueuePairBuilder<T>) -> QueuePairBuilder<T>,
) -> Outcome<PollerCounters> {
    let (near, far) = Ends::open().link(set, |far| far.receive_ring(8)).await?;
    near.tell_each(numbered_batch(near.pool(), 0..64).await?).await?;
    expect_in_order(&far, 64).await?;
    let counters = near.device().poller().counters();
    assert_eq!(counters.requests, 64);
    Ok(counters)
}

async fn a_batch_shares_doorbells_up_to_the_setting<T: Tested>() -> Outcome {
    assert_eq!(counters_of_batch::<T>(|near| near).await?.doorbells, 1);
    assert_eq!(counters_of_batch::<T>(|near| near.doorbell_batch(10)).await?.doorbells, 7);
    assert_eq!(counters_of_batch::<T>(|near| near.doorbell_batch(1)).await?.doorbells, 64);
    Ok(())
}

async fn only_some_sends_are_signalled<T: Tested>() -> Outcome {
    let device = open_device();
    for (interval, expected) in [(1, 64), (10, 7), (1000, 1)] {
        let counters = counters_of_batch::<T>(|near| near.signal_interval(interval)).await?;
        let expected = if device.capabilities().selective_signalling { expected } else { 64 };
        // A software fabric reports only the last of the sends that end together.
        let least = if device.fabric() == FabricKind::Verbs { expected } else { 1 };
        assert!((least..=expected).contains(&counters.completions), "{interval}: {counters:?}");
    }
    Ok(())
}

// These two are hosted, so that no reactor turns the poller behind their backs.

#[test]
fn sends_of_one_turn_share_a_doorbell() {
    run(async {
        needs(Feature::RnrRetry);
        let ends = Ends::with(|builder| builder.hosted().wait(verbline::Wait::Spin));
        // With no receive posted yet, the first send is still under way when the others come.
        let (near, far) = ends.lists::<Rc>().await?;
        let batch = numbered_batch(near.pool(), 0..21).await?;
        let sends = try_join_all(batch.into_iter().map(|message| near.tell(message)));
        let receives = async {
            for serial in 0..21 {
                assert_eq!(serial_of(&far.recv_into(far.pool().alloc(64).await?).await?), serial);
            }
            Ok(())
        };
        let (sent, received) = futures::join!(sends, receives);
        assert_eq!(sent?.len(), 21);
        assert_eq!(ends.near.poller().counters().doorbells, 2, "the first alone, then the rest");
        received
    });
}

async fn a_lone_send_does_not_wait_for_company<T: Tested>() -> Outcome {
    let (near, _far) =
        Ends::with(|builder| builder.hosted().wait(verbline::Wait::Spin)).rings::<T>().await?;
    let _never_polled = near.tell(());
    assert_eq!(near.device().poller().counters().requests, 1);
    Ok(())
}

async fn receives_are_reposted_in_chains<T: Tested>() -> Outcome {
    for (batch, expected) in [(1, 64), (16, 4)] {
        let ring = |far: QueuePairBuilder<T>| far.receive_ring(8).refill_batch(batch);
        let (near, far) = Ends::open().link(|near| near, ring).await?;
        let before = far.device().poller().counters().receive_doorbells;
        for _ in 0..64 {
            near.tell(()).await?;
            far.recv().await?;
            assert!(far.try_recv()?.is_none());
        }
        let counters = far.device().poller().counters();
        assert_eq!((counters.receives, counters.receive_doorbells - before), (64, expected));
    }
    Ok(())
}

async fn the_inline_limit_only_ever_shrinks_to_the_device<T: Tested>() -> Outcome {
    let ends = Ends::open();
    for asked in [0, 16, 1 << 20] {
        let (near, far) =
            ends.link::<T>(|near| near.inline_limit(asked), |far| far.receive_ring(1024)).await?;
        let limit = near.inline_limit();
        assert!(limit <= asked);
        // MANA has none.
        assert!(limit == 0 || limit >= asked.min(16), "{limit}");
        for len in [limit.min(1024), (limit + 1).min(1024)] {
            near.tell(patterned(near.pool(), 1, len).await?).await?;
            assert_eq!(*far.recv().await?, pattern(1, len));
        }
    }
    Ok(())
}

/// Sends 20 messages to the far end, which returns each.
pub async fn echo<T: Tested>(near: &End<T>, far: &End<T>) -> Outcome {
    for serial in 0..20 {
        near.tell(numbered(near.pool(), serial).await?).await?;
        far.tell(far.recv().await?.into_buffers()).await?;
        assert_eq!(serial_of(&near.recv().await?), serial);
    }
    Ok(())
}

async fn echo_with<T: Tested>(
    ends: &Ends,
    set: impl Fn(QueuePairBuilder<T>) -> QueuePairBuilder<T>,
) -> Outcome<End<T>> {
    let set = |builder: QueuePairBuilder<T>| set(builder.receive_ring(8));
    let (near, far) = ends.link(set, set).await?;
    echo(&near, &far).await.map(|()| near)
}

async fn each_choice_of_completion_queues_carries_traffic<T: Tested>() -> Outcome {
    // Sleeping shows that every completion queue is armed.
    let ends = Ends::with(|builder| builder.wait(verbline::Wait::Sleep));
    let mut kept = Vec::new();
    for choice in [CompletionQueues::Shared, CompletionQueues::Own, CompletionQueues::Separate] {
        kept.push(echo_with::<T>(&ends, |both| both.completion_queues(choice)).await?);
    }
    let raw: Vec<_> = kept.iter().filter_map(|end| end.raw()).collect();
    assert_eq!(raw.len(), if ends.near.raw().is_some() { 3 } else { 0 });
    if let [shared, own, separate] = raw[..] {
        assert_ne!(shared.send_completions, own.send_completions);
        assert_eq!(own.send_completions, own.receive_completions);
        assert_ne!(separate.send_completions, separate.receive_completions);
    }
    Ok(())
}

async fn the_smallest_queues_carry_traffic<T: Tested>() -> Outcome {
    let ends = Ends::with(|builder| builder.poll_batch(1).pool_limit(64 << 10));
    echo_with::<T>(&ends, |both| both.send_depth(1).receive_depth(1).send_segments(1)).await?;
    Ok(())
}

async fn settings_of_the_path_carry_traffic<T: Tested>() -> Outcome {
    let path = |both: QueuePairBuilder<T>| both.service_level(3).traffic_class(0x68).hop_limit(9);
    let ends = Ends::open();
    // iWARP has no partitions.
    let full = ends.near.info().ports[0].pkeys.iter().find(|pkey| pkey.get() & 0x8000 != 0);
    echo_with(&ends, |both| full.into_iter().copied().fold(path(both), QueuePairBuilder::pkey))
        .await?;
    Ok(())
}

async fn sequence_numbers_wrap_around<T: Tested>() -> Outcome {
    let psn = Psn::new(0xff_fffa);
    let near = echo_with::<T>(&Ends::open(), |both| both.psn(psn)).await?;
    assert_eq!(near.address().psn(), psn);
    Ok(())
}

#[test]
fn ends_with_different_mtus_agree_on_the_smaller() {
    run(async {
        let (near, far) = Ends::open()
            .link::<Rc>(|near| near, |far| far.mtu(Mtu::MIN).receive_ring(5000))
            .await?;
        assert_eq!(far.address().mtu(), Mtu::MIN);
        near.send(patterned(near.pool(), 2, 5000).await?).await?;
        assert_eq!(*far.recv().await?, pattern(2, 5000));
        Ok(())
    });
}

#[test]
fn a_limit_on_retries_fails_a_send_that_finds_no_receive() {
    run(async {
        needs(Feature::RnrRetry);
        let (near, _far) = Ends::open().link::<Rc>(|near| near.rnr_retries(1), |far| far).await?;
        let sent = near.send(patterned(near.pool(), 3, 50).await?).await;
        assert_eq!(assert_fails!(sent, ReceiverNotReady).into_buffers(), pattern(3, 50));
        Ok(())
    });
}

#[test]
fn a_turn_handles_no_more_completions_than_its_budget() {
    run(async {
        let far = far_builder().hosted().wait(verbline::Wait::Spin).poll_batch(4).open()?;
        let (near, far) = Ends { near: open_device(), far }.rings::<Ud>().await?;
        near.tell_each(vec![(); 30]).await?;
        let poller = far.device().poller();
        eventually("all have arrived", || {
            let before = poller.counters().completions;
            poller.turn(7);
            assert!(poller.counters().completions - before <= 7);
            poller.counters().receives == 30
        })
        .await;
        Ok(())
    });
}

#[test]
fn a_sibling_has_its_own_pool_and_poller_but_takes_the_same_buffers() {
    run(async {
        let ends = Ends::open();
        let sibling = near_builder().open_sibling(&ends.near)?;
        let (near, far) = Ends { near: sibling, far: ends.far.clone() }.rings::<Ud>().await?;
        assert_eq!(ends.near.pool().usage().in_use, 0);
        near.tell(patterned(ends.near.pool(), 4, 1000).await?).await?;
        assert_eq!(*far.recv().await?, pattern(4, 1000));
        assert_eq!(ends.near.poller().counters().requests, 0);
        Ok(())
    });
}
