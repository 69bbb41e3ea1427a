use super::*;
use crate::allocations::{ends_on_this_thread, expect_no_allocation};

#[test]
fn single_messages_of_every_kind_make_no_heap_allocation() {
    run(async {
        let pair = Pair::on(ends_on_this_thread()?, |builder| builder.eager_limit(6000))?;
        let from_far = verbline::endpoint::Filter::tag(2).source(pair.to_far);
        expect_no_allocation(&pair.ends, async || {
            for payload in [&[1; 8][..], &[2; 5000], &[3; 7000]] {
                pair.near.send_copy(pair.to_far, 1, payload).await?;
                pair.far.send(pair.to_near, 2, pair.far.recv(1).await?).await?;
                assert_eq!(*pair.near.recv(from_far).await?, payload);
            }
            Ok(())
        })
        .await
    });
}

#[test]
fn batches_make_no_heap_allocation() {
    run(async {
        let pair = Pair::on(ends_on_this_thread()?, |builder| builder)?;
        let (pool, mut batch, mut messages) = (pair.ends.near.pool(), Vec::new(), Vec::new());
        expect_no_allocation(&pair.ends, async || {
            pool.alloc_batch(64, 100, &mut batch).await?;
            batch.iter_mut().for_each(|buffer| buffer.resize(64, 3));
            pair.near.send_batch(pair.to_far, 1, &mut batch).await?;
            while messages.len() < 100 {
                pair.far.recv_batch(1, &mut messages, 100).await?;
            }
            assert!(messages.iter().all(|message| **message == [3; 64]));
            pool.free_batch(&mut messages);
            Ok(())
        })
        .await
    });
}
