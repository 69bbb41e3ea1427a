//! Transfers over the rails of a host with two cards.

use crate::{
    paths::{connect, on, on_default_devices, set_port},
    rig::{self, connection},
    standin,
    support::{
        self, Outcome, assert_fails, eventually, expect_transfers, open_rails, pattern, pause,
        race_transfers, transfer,
    },
};
use futures::{future::try_join_all, try_join};
use rustix::fs::{MemfdFlags, memfd_create};
use std::{cell::Cell, fs::File, os::unix::fs::FileExt};
use verbline::{
    Connection,
    info::FabricKind::{Net, Shm, Verbs},
    transfer::{Access, Pages},
};

fn carried(connection: &Connection) -> Vec<u64> {
    connection.rails().iter().map(|rail| rail.bytes).collect()
}

/// On a busy machine one rail can finish before the lender has opened its memory on the other.
async fn until_both_share(from: &Connection, work: impl AsyncFn() -> Outcome) -> Outcome {
    for _ in 0..10 {
        let before = carried(from);
        work().await?;
        let after = carried(from);
        if (0..2).all(|rail| after[rail] - before[rail] > 1 << 20) {
            return Ok(());
        }
    }
    Err(format!("one rail carried nearly all: {:?}", carried(from)).into())
}

#[test]
fn a_large_transfer_and_a_large_message_take_both_cards() {
    on(async |devices| {
        let [near, far] = connect(devices, &[Verbs, Net]).await?;
        for (from, to) in [(&far, &near), (&near, &far)] {
            open_rails(from, to, 2).await?;
            until_both_share(from, async || expect_transfers(from, to, 8 << 20).await).await?;
            let sizes = [100, 5 << 20, 20_000, 6 << 20, 1];
            until_both_share(from, async || transfer(from, to, &sizes).await).await?;
        }
        Ok(())
    });
}

#[test]
fn large_messages_alone_open_rails_and_may_have_many_parts_or_no_reader() {
    on(async |devices| {
        let [near, far] = connect(devices, &[Verbs, Net]).await?;
        while carried(&near).iter().sum::<u64>() == 0 {
            transfer(&near, &far, &[5 << 20]).await?;
        }
        let bytes = pattern(1, 5 << 20);
        let whole = near.device().pool().copy_from_slice(&bytes).await?.freeze();
        let parts = [whole.slice(..10), whole.slice(10..3 << 20), whole.slice(3 << 20..)];
        near.send(parts).await?;
        assert!(far.recv().await?.ok_or("no message")? == bytes);

        near.send(whole).await?;
        let (_sender, receiver) = far.split();
        pause(10).await;
        // Another thread could else deliver the whole message between these two steps.
        standin::hold();
        assert!(support::poll_once(&mut receiver.recv()).is_pending());
        drop(receiver);
        standin::release();
        assert_fails!(near.flush().await, Disconnected);
        Ok(())
    });
}

#[test]
fn rails_that_fail_under_cancels_and_reclaims_leave_no_late_or_missing_byte() {
    on(async |devices| {
        let [near, far] = connect(devices, &[Verbs, Net]).await?;
        let is_over = Cell::new(false);
        let strikes = async {
            let mut random = fastrand::Rng::with_seed(1);
            for strike in 0..9 {
                while near.rails().iter().filter(|rail| rail.bytes > 0).count() < 2 {
                    pause(1).await;
                }
                pause(random.u64(..20)).await;
                let cards = [&[0][..], &[1], &[0, 1]][strike % 3];
                // A card that is cut off does not know, and its requests run out of retries.
                let set = |card: usize, is_up: bool| {
                    if strike / 3 == 1 { standin::cut(card, !is_up) } else { set_port(card, is_up) }
                };
                cards.iter().for_each(|&card| set(card, false));
                pause(if strike / 3 == 1 { 200 } else { random.u64(..30) }).await;
                cards.iter().for_each(|&card| set(card, true));
            }
            is_over.set(true);
            Outcome::Ok(())
        };
        let messages = async {
            while !is_over.get() {
                transfer(&near, &far, &[64, 5 << 20, 20_000]).await?;
            }
            Ok(())
        };
        let race = race_transfers([&near, &far], 2, |_| !is_over.get());
        let ([whole, cut], ..) = try_join!(race, strikes, messages)?;
        assert!(whole > 0 && cut > 0);
        Ok(())
    });
}

#[test]
fn cards_carry_transfers_also_when_the_connection_is_on_tcp() {
    on(async |devices| {
        standin::keep_failing(c"rdma_resolve_route", libc::EINVAL);
        let [near, far] = connect(devices, &[Verbs, Net]).await?;
        open_rails(&near, &far, 2).await?;
        assert!(near.path().fabric == Net && standin::call_off());

        let [near, far] = connect(devices, &[Net]).await?;
        expect_transfers(&near, &far, 4 << 20).await?;
        assert_eq!(near.rails(), []);
        Ok(())
    });
}

#[test]
fn a_card_that_refuses_a_region_a_window_or_a_rail_costs_only_speed() {
    on(async |devices| {
        for function in [c"ibv_reg_mr", c"ibv_alloc_mw", c"ibv_create_qp"] {
            let [near, far] = connect(devices, &[Verbs]).await?;
            standin::keep_failing(function, libc::ENOMEM);
            for _ in 0..3 {
                expect_transfers(&near, &far, 1 << 20).await?;
                pause(10).await;
            }
            assert!(standin::call_off() && carried(&near).iter().all(|&bytes| bytes == 0));
        }
        Ok(())
    });
}

#[test]
fn a_dma_buf_is_a_region_that_only_cards_reach() {
    rig::on(&["infiniband"], async |a, b| {
        let ([near, far], len) = (connection(a, b).await?, 50_000);
        let file = File::from(memfd_create("dma-buf", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(1 << 16).unwrap();
        // SAFETY: the file is not mapped here.
        let (gpu, host) =
            (unsafe { b.register_dmabuf(&file, 5000, len) }?, a.register(pattern(1, len)));
        assert_fails!(gpu.bytes(..).await, Unsupported);
        let lease = far.lend(&gpu, .., Access::WRITE).await?;
        near.write(&lease.ticket(), &host, &Pages::contiguous(0..len, 0)?).await?;
        let mut bytes = vec![0; len];
        file.read_exact_at(&mut bytes, 5000).unwrap();
        assert!(bytes == pattern(1, len));

        let back = a.alloc_region(8)?;
        let lease = near.lend(&back, .., Access::WRITE).await?;
        far.write(&lease.ticket(), &gpu, &Pages::contiguous(9..17, 0)?).await?;
        lease.reclaim().await;
        assert_eq!(*back.bytes(..).await?, bytes[9..17]);

        standin::keep_failing(c"ibv_alloc_mw", libc::ENOMEM);
        let [near, far] = connection(a, b).await?;
        let lease = far.lend(&gpu, .., Access::WRITE).await?;
        assert_fails!(
            near.write(&lease.ticket(), &host, &Pages::contiguous(0..8, 0)?).await,
            Unsupported
        );
        standin::call_off();
        Ok(())
    });
}

#[test]
fn transfers_finish_on_every_path_although_the_pool_is_spent() {
    on_default_devices(
        |builder| builder.pool_limit(2 << 20),
        |devices| {
            support::block_on(async {
                for fabric in [Shm, Verbs, Net] {
                    let [near, far] = connect(devices, &[fabric]).await?;
                    let hoard = |device: &verbline::Device| {
                        Vec::from_iter(std::iter::from_fn(|| device.pool().try_alloc(8192).ok()))
                    };
                    let _hoards = devices.each_ref().map(hoard);
                    expect_transfers(&near, &far, 1 << 20).await?;
                }
                Ok(())
            })
        },
    );
}

#[test]
fn a_card_whose_provider_makes_no_windows_is_said_to_have_none() {
    standin::on(&["roce"], || {
        let has_windows = || rig::open().unwrap()[0].capabilities().memory_windows;
        assert!(has_windows());
        standin::keep_failing(c"ibv_alloc_mw", libc::EOPNOTSUPP);
        assert!(!has_windows());
    });
}

#[test]
fn a_thousand_more_notifications_than_are_kept_wait_for_their_reader_and_none_is_lost() {
    on(async |devices| {
        let [near, far] = connect(devices, &[Net]).await?;
        let (ours, theirs) = (near.device().alloc_region(0)?, far.device().alloc_region(0)?);
        let lease = far.lend(&theirs, .., Access::WRITE).await?;
        let (nothing, done) = (Pages::contiguous(0..0, 0)?, Cell::new(0));
        let notify = async {
            for round in 0..66u64 {
                let one = |serial| {
                    near.write(&lease.ticket(), &ours, &nothing).notify(round << 10 | serial)
                };
                try_join_all((0..1024).map(one)).await?;
                done.set(round + 1);
            }
            Outcome::Ok(())
        };
        let listen = async {
            eventually("65,536 are unread", || done.get() >= 64).await;
            pause(50).await;
            assert_eq!(done.get(), 64);
            for serial in 0..66 << 10 {
                assert_eq!(far.notification().await?, Some(serial));
            }
            Ok(())
        };
        try_join!(notify, listen).map(drop)
    });
}
