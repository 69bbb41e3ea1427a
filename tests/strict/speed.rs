//! What a card offers for speed is used where it is there, and is never needed.

use crate::{rig::*, standin, support::transfer};
use verbline::{Device, memory::Access, queue::Rc};

#[test]
fn the_pool_has_relaxed_ordering_and_a_window_does_not() {
    on(&["roce"], async |a, _| {
        let _window = a.pool().open_window(message(a, 0)?, Access::WRITE)?;
        let setup = standin::setup();
        assert!(setup.relaxed_regions > 0 && setup.ordered_regions == 1, "{setup:?}");
        standin::fail(c"ibv_reg_mr", 0, libc::EINVAL);
        let _own = a.pool().register(vec![0u8; 100])?;
        assert_eq!(standin::setup().ordered_regions, 2);
        Ok(())
    });
}

#[test]
fn only_queue_pairs_that_nobody_else_posts_to_go_without_a_lock() {
    on(&["infiniband"], async |a, b| {
        let _connection = connection(a, b).await?;
        let _pairs = connect(a.queue_pair::<Rc>().exclusive(true), b.queue_pair()).await?;
        let setup = standin::setup();
        assert_eq!((setup.lockless_queue_pairs, setup.queue_pairs), (3, 4));
        assert!(setup.lockless_completion_queues >= 2, "{setup:?}");
        Ok(())
    });
}

#[test]
fn a_card_that_is_out_of_thread_domains_still_connects() {
    on(&["infiniband"], async |a, b| {
        standin::keep_failing(c"ibv_alloc_td", libc::ENOMEM);
        let [near, far] = connection(a, b).await?;
        transfer(&near, &far, &[100]).await.unwrap();
        assert_eq!(standin::setup().lockless_queue_pairs, 0);
        Ok(())
    });
}

#[test]
fn the_pollers_of_a_card_have_a_completion_vector_each() {
    on(&["roce"], async |a, _| {
        let pair = |_| Device::builder().open_sibling(a)?.queue_pair::<Rc>().build();
        let _pairs = (0..4).map(pair).collect::<Result<Vec<_>, _>>()?;
        assert_eq!(standin::setup().completion_vectors, 0b1111);
        Ok(())
    });
}

#[test]
fn all_queue_pairs_of_a_connection_take_the_options_that_both_cards_have() {
    on(&["roce"], async |a, b| {
        let [near, far] = connection(a, b).await?;
        transfer(&near, &far, &[100_000]).await.unwrap();
        let setup = standin::setup();
        assert_eq!((setup.queue_pairs, setup.ece), (4, 0b010));
        Ok(())
    });
}
