//! What a card offers for speed is used where it is there, and is never needed.

use crate::{rig::*, standin, support::transfer};
use verbline::{
    Device,
    memory::Access,
    queue::{CmListener, ConnectOptions, Rc},
};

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

#[test]
fn relaxed_ordering_can_be_turned_off_and_the_completion_vector_chosen() {
    standin::on(&["roce"], || {
        let card = || Device::builder().name("standin0");
        let device = card().relaxed_ordering(false).completion_vector(2).open().unwrap();
        let sibling = Device::builder().open_sibling(&device).unwrap();
        let _pairs = [&device, &sibling].map(|device| with_ring(device).build().unwrap());
        let _own = device.pool().register(vec![0u8; 100]).unwrap();
        let setup = standin::setup();
        assert_eq!((setup.relaxed_regions, setup.completion_vectors), (0, 0b100));
        assert!(setup.ordered_regions >= 3, "{setup:?}");
        let error = card().completion_vector(4).open().unwrap_err();
        assert!(error.to_string().contains("has 0 to 3"), "{error}");
    });
}

#[test]
fn a_static_rate_reaches_the_card_by_address_and_through_the_connection_manager() {
    on(&["infiniband"], async |a, b| {
        let limited = |device: &Device| device.queue_pair::<Rc>().static_rate(25_000);
        let _pairs = connect(limited(a), limited(b)).await?;
        let (near, far) = (limited(a).build()?, limited(b).build()?);
        let (listener, options) =
            (CmListener::<Rc>::bind(b, (address(1), 0)).await?, ConnectOptions::new());
        let accepting = async { listener.accept().await?.accept(&far, &[]).await };
        futures::try_join!(near.connect_to(listener.local_addr(), &options), accepting)?;
        let setup = standin::setup();
        // IBV_RATE_25_GBPS.
        assert_eq!((setup.queue_pairs, setup.static_rate), (4, 15));
        let error = limited(a).static_rate(1000).build().unwrap_err();
        assert!(error.to_string().contains("one of [2500, 5000,"), "{error}");
        Ok(())
    });
}
