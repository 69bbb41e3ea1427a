//! Transfers over two cables, on the kernel's verbs.

use crate::{
    machine::{End, execute, impair, in_own_process, new_impairable_cable},
    support::{
        Outcome, block_on_long, expect_transfers, open_rails, pause, race_transfers, transfer,
    },
};
use futures::try_join;
use std::{cell::Cell, time::Duration};
use verbline::{
    Connection, Device,
    info::FabricKind::{Net, Verbs},
};

/// A connection between two default devices, which each have one end of both cables.
#[allow(unsafe_code)]
async fn over_two_cables(first: u8) -> Outcome<([Connection; 2], [[End; 2]; 2])> {
    let cables = [new_impairable_cable(first).await?, new_impairable_cable(first + 1).await?];
    let open = |side: usize| {
        let cards = cables.each_ref().map(|cable| cable[side].device.name()).join(",");
        // SAFETY: the test has a process of its own, in which no other thread reads the environment.
        unsafe {
            std::env::remove_var("VERBLINE_DEVICE");
            std::env::set_var("VERBLINE_CARDS", cards);
        }
        Device::open_default()
    };
    let (dialler, listener) = (open(0)?.connection().fabrics([Verbs, Net]), open(1)?);
    let listener = listener.listen((cables[0][1].ip, 0)).await?;
    let (near, far) = try_join!(dialler.connect(listener.local_addr()), listener.accept())?;
    open_rails(&near, &far, 2).await?;
    Ok(([near, far], cables))
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn two_rails_share_transfers_by_their_speed_and_outlive_their_links() {
    if !in_own_process(0) {
        return;
    }
    let test = async {
        let ([near, far], cables) = over_two_cables(56).await?;
        let carried = || {
            let rails = near.rails();
            cables.each_ref().map(|[end, _]| {
                rails
                    .iter()
                    .filter(|it| it.device == end.device.name())
                    .map(|it| it.bytes)
                    .sum::<u64>()
            })
        };
        let before = carried();
        transfer(&near, &far, &[5 << 20]).await?;
        assert!((0..2).all(|rail| carried()[rail] > before[rail]));

        impair(&cables[1], "rate 16mbit").await;
        let before = carried();
        expect_transfers(&near, &far, 6 << 20).await?;
        let [fast, slow] = [0, 1].map(|rail| carried()[rail] - before[rail]);
        assert!(fast > slow && slow > 0, "{fast} and {slow} bytes");
        impair(&cables[1], "rate 0").await;

        let is_over = Cell::new(false);
        let flaps = async {
            for End { interface, .. } in [&cables[1][0], &cables[0][1]] {
                pause(300).await;
                execute(&format!("ip link set {interface} down")).await;
                pause(700).await;
                execute(&format!("ip link set {interface} up")).await;
            }
            is_over.set(true);
            Ok(())
        };
        let ([whole, cut], ()) =
            try_join!(race_transfers([&near, &far], 3, |_| !is_over.get()), flaps)?;
        assert!(whole > 0 && cut > 0);
        open_rails(&near, &far, 2).await
    };
    block_on_long(Duration::ZERO, test).unwrap();
}
