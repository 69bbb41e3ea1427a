//! Handles that are dropped in every order, with work in flight.

use crate::{run_alone, support::*};
use std::any::Any;

/// The `index`th of the orders of `items`.
fn order<T>(mut items: Vec<T>, mut index: usize) -> Vec<T> {
    let mut next = |left| {
        let item = items.remove(index % left);
        index /= left;
        item
    };
    (1..=GROUPS).rev().map(&mut next).collect()
}

const GROUPS: usize = 4;
const ORDERS: usize = 24;

/// Drops four groups in one of their orders, and the members of each in a seeded one.
async fn drop_in_order(layer: Layer, index: usize) -> Outcome {
    let ends = Ends::open();
    // What is sent to an end that was dropped first lingers for the peer's time-out.
    let [mut near, mut far] = ends.sides(&[layer], Temper::Hasty).await?;
    let kept = numbered(ends.near.pool(), index).await?;
    // Both ends begin, and get the further the longer they are polled.
    let mut work = Box::pin(Work::of(near.iter().chain(&far)).finish());
    if (0..1 + index % 5).all(|_| poll_once(&mut work).is_pending()) {
        pause(index as u64 % 2).await;
    }
    drop(work);

    let (near, far, Ends { near: device, far: far_device }) = (near.remove(0), far.remove(0), ends);
    let dependants = near.dependants.into_iter().chain(far.dependants);
    let groups: Vec<Vec<Box<dyn Any>>> = vec![
        vec![Box::new(near.party)],
        vec![Box::new(far.party)],
        dependants.map(|handle| handle as _).collect(),
        vec![
            Box::new(device.pool().clone()),
            Box::new(device.poller().clone()),
            Box::new(device.events()),
            Box::new(far_device.pool().alloc(64).await?),
            Box::new(far_device),
            Box::new(device),
        ],
    ];
    for mut group in order(groups, index) {
        fastrand::Rng::with_seed(index as u64).shuffle(&mut group);
    }
    assert_eq!(serial_of(&kept), index, "a buffer outlives all else");
    Ok(())
}

#[test]
fn no_order_of_dropping_hangs_or_leaks() {
    run_alone(async |census| {
        let layers = Ends::open().layers();
        for (place, layer) in layers.into_iter().enumerate() {
            // Emulation is slow, so each layer gets an order of its own.
            for index in (0..ORDERS).filter(|index| !is_emulated() || *index == 3 * place + 1) {
                drop_in_order(layer, index).await?;
                census.returns_but_for_threads((layer, index)).await;
            }
        }
        Ok(())
    });
}
