//! The card, the partition and the GID that are chosen where the first is not the right one.

use crate::{rig::*, standin, support};
use futures::try_join;
use verbline::{Device, info::FabricKind::Verbs};

#[test]
fn the_default_partition_is_one_in_which_the_port_is_a_full_member() {
    on(&["partitioned"], async |a, b| {
        let [pair, peer] = connect(a.queue_pair(), with_ring(b)).await?;
        exchange(&pair, &peer).await
    });
}

#[test]
fn the_gids_of_other_network_namespaces_are_left_out() {
    on(&["container"], async |a, b| {
        assert_eq!((a.gid_index(), b.gid_index()), (5, 8));
        assert!(a.ports()?[0].gids.iter().all(|entry| ![2, 3].contains(&entry.index)));
        // It can still be asked for.
        assert_eq!(Device::builder().name("standin0").gid_index(3).open()?.gid_index(), 3);
        let [pair, peer] = connect(a.queue_pair(), with_ring(b)).await?;
        exchange(&pair, &peer).await
    });
}

#[test]
fn the_default_is_the_card_that_can_do_the_most_or_that_has_the_address() {
    standin::on(&["several"], || {
        assert_eq!(Device::open_default().unwrap().name(), "standin2");
        assert_eq!(Device::builder().address(address(3)).open().unwrap().name(), "standin3");
    });
}

#[test]
fn an_iwarp_card_beside_better_ones_does_not_slow_their_connections() {
    standin::on(&["several"], || {
        let [a, b] = [(); 2].map(|()| Device::open_default().unwrap());
        support::block_on(async {
            let listener = b.listen((address(3), 0)).await.unwrap();
            let dialler = a.connection().fabrics([Verbs]);
            let (near, far) =
                try_join!(dialler.connect(listener.local_addr()), listener.accept()).unwrap();
            let before = standin::traffic().messages;
            support::transfer(&near, &far, &[1 << 20]).await.unwrap();
            // In fragments it would take 128.
            assert!(standin::traffic().messages - before < 20);
        });
    });
}
