use super::connections;
use crate::support::*;
use futures::try_join;
use smol::future::{or, yield_now};
use std::time::{Duration, Instant};
use verbline::{
    Wait,
    transfer::{Access, Ended, Pages},
};

const LEN: usize = 1 << 20;

/// 128 GiB, which no test waits for.
fn endless() -> verbline::Result<Pages> {
    Pages::numbered(LEN, vec![0; 1 << 17], vec![0; 1 << 17])
}

#[test]
fn cancels_and_reclaims_at_any_moment_leave_no_late_or_missing_byte() {
    run(async {
        let (near, far) = Ends::open().connections().await?;
        let [whole, cut] =
            race_transfers([&near, &far], 1, |round| round < scaled(60) as u64).await?;
        assert!(whole > 0 && cut > 0, "{whole} were whole, and {cut} cut short");
        Ok(())
    });
}

#[test]
fn reclaiming_a_lease_under_its_transfer_harms_no_other() {
    run(async {
        let (near, far) = connections().await?;
        let (ours, theirs) =
            (near.device().register(vec![1; LEN]), far.device().alloc_region(LEN)?);
        let lease = far.lend(&theirs, .., Access::WRITE).await?;
        let (ticket, mut byte) = (lease.ticket(), [0]);
        let doomed = async {
            Ok(assert_fails!(near.write(&ticket, &ours, &endless()?).await, RemoteAccess))
        };
        let reclaim = async {
            while byte == [0] {
                pause(1).await;
                theirs.read(0, &mut byte).await?;
            }
            lease.reclaim().await;
            theirs.bytes_mut(..).await?.fill(0);
            Outcome::Ok(())
        };
        try_join!(
            doomed,
            reclaim,
            expect_transfers(&near, &far, LEN),
            transfer(&near, &far, &[64; 100])
        )?;
        assert_fails!(
            near.write(&ticket, &ours, &Pages::contiguous(0..9, 0)?).await,
            RemoteAccess,
            "reclaimed"
        );
        assert!(theirs.bytes(..).await?.iter().all(|&byte| byte == 0));
        Ok(())
    });
}

#[test]
fn a_deadline_ends_a_transfer_and_frees_its_bytes() {
    run(async {
        let (near, far) = connections().await?;
        let (ours, theirs) =
            (near.device().alloc_region(LEN)?, far.device().register(vec![1; LEN]));
        let lease = far.lend(&theirs, .., Access::READ).await?;
        let read = |pages: &Pages| near.read(&lease.ticket(), &ours, pages).notify(1);
        assert_fails!(read(&endless()?).timeout(Duration::from_millis(20)).await, TimedOut);
        ours.bytes_mut(..).await?.fill(0);
        assert_fails!(read(&endless()?).deadline(Instant::now()).await, TimedOut);
        expect_transfers(&near, &far, LEN).await?;
        assert!(ours.bytes(..).await?.iter().all(|&byte| byte == 0));

        let mut last = read(&Pages::contiguous(0..LEN, 0)?).notify(2).timeout(Duration::MAX);
        (&mut last).await?;
        assert_eq!((last.cancel().await?, far.notification().await?), (Ended::Completed, Some(2)));
        Ok(())
    });
}

#[test]
fn the_late_bytes_of_a_dropped_transfer_never_land_on_those_of_the_next() {
    run(async {
        let (near, far) = connections().await?;
        let halves = || [vec![1; LEN], vec![2; LEN], vec![0; LEN]].concat();
        let (ours, theirs) = (near.device().register(halves()), far.device().register(halves()));
        let lease = far.lend(&theirs, .., Access::READ | Access::WRITE).await?;
        let (ticket, mut landed) = (lease.ticket(), vec![0; LEN]);
        for _ in 0..scaled(10) {
            _ = poll_once(&mut near.write(&ticket, &ours, &Pages::numbered(LEN, [0], [2])?));
            near.write(&ticket, &ours, &Pages::contiguous(LEN..LEN + 9, 2 * LEN)?).await?;
            _ = poll_once(&mut near.read(&ticket, &ours, &Pages::numbered(LEN, [2], [0])?));
            near.read(&ticket, &ours, &Pages::contiguous(2 * LEN..2 * LEN + 9, LEN)?).await?;
            expect_transfers(&near, &far, 100_000).await?;
            for region in [&ours, &theirs] {
                region.read(2 * LEN, &mut landed).await?;
                assert_eq!(landed[..9], [2; 9]);
            }
        }
        Ok(())
    });
}

#[test]
fn leases_and_transfers_keep_their_connection_open_and_its_end_ends_the_notifications() {
    run(async {
        let (near, far) = connections().await?;
        let (ours, theirs) =
            (near.device().register(vec![1; LEN]), far.device().alloc_region(LEN)?);
        let lease = far.lend(&theirs, .., Access::WRITE).await?;
        let transfer = near.write(&lease.ticket(), &ours, &Pages::contiguous(0..LEN, 0)?).notify(7);
        drop(near);
        transfer.await?;
        assert_eq!([far.notification().await?, far.notification().await?], [Some(7), None]);
        lease.reclaim().await;
        assert!(theirs.bytes(..).await?.iter().all(|&byte| byte == 1));
        Ok(())
    });
}

#[test]
fn a_lender_may_leave_as_soon_as_it_is_notified() {
    run(async {
        for _ in 0..scaled(10) {
            let (near, far) = Ends::open().connections().await?;
            let (ours, theirs) =
                (near.device().register(vec![1; LEN]), far.device().alloc_region(LEN)?);
            let lease = far.lend(&theirs, .., Access::WRITE).await?;
            let transfer =
                near.write(&lease.ticket(), &ours, &Pages::contiguous(0..100_000, 0)?).notify(7);
            let leave = async move {
                let _lease = lease;
                far.notification().await
            };
            assert_eq!(try_join!(transfer, leave)?.1, Some(7));
        }
        Ok(())
    });
}

/// Ends whose pollers turn only while one of their own futures is polled.
async fn unattended() -> Outcome<(verbline::Connection, verbline::Connection)> {
    Ends::with(|builder| builder.hosted().wait(Wait::Spin)).connections().await
}

#[test]
fn the_bytes_of_a_dropped_write_stay_claimed_until_the_peer_has_them() {
    run(async {
        let (near, far) = unattended().await?;
        let (ours, theirs) = (near.device().alloc_region(LEN)?, far.device().alloc_region(LEN)?);
        let lease = far.lend(&theirs, .., Access::WRITE).await?;
        let (pages, start) = (Pages::contiguous(0..LEN, 0)?, Instant::now());
        assert!(poll_once(&mut near.write(&lease.ticket(), &ours, &pages)).is_pending());
        let reuse = async { ours.bytes_mut(..).await.map(|mut bytes| bytes.fill(9)) };
        or(reuse, async { far.notification().await.map(drop) }).await?;
        // Only a peer that takes longer than this is given up on.
        let was_prompt = start.elapsed() < Duration::from_millis(100);
        transfer(&near, &far, &[1]).await?;
        lease.reclaim().await;
        assert!(!was_prompt || theirs.bytes(..).await?.iter().all(|&byte| byte == 0));
        Ok(())
    });
}

#[test]
fn a_read_from_a_lender_that_has_left_gives_its_bytes_or_fails() {
    run(async {
        let (near, far) = unattended().await?;
        let (device, len) = (far.device().clone(), 50_000);
        let (ours, theirs) = (near.device().alloc_region(len)?, device.register(vec![1; len]));
        let lease = far.lend(&theirs, .., Access::READ).await?;
        let mut read = near.read(&lease.ticket(), &ours, &Pages::contiguous(0..len, 0)?);
        assert!(poll_once(&mut read).is_pending());
        let turn = || (0..1000).for_each(|_| _ = device.poller().turn(64));
        turn();
        drop((lease, far));
        turn();
        let _reused = device.pool().copy_from_slice(&vec![2; len]).await?;
        let keep_turning = async {
            loop {
                turn();
                yield_now().await;
            }
        };
        let outcome = or(read, keep_turning).await;
        assert!(outcome.is_err() || ours.bytes(..).await?.iter().all(|&byte| byte == 1));
        Ok(())
    });
}

#[test]
fn a_transfer_whose_last_answer_comes_with_the_end_of_the_connection_succeeds() {
    run(async {
        let (near, far) = unattended().await?;
        let device = far.device().clone();
        let (ours, theirs) = (near.device().alloc_region(0)?, device.alloc_region(0)?);
        let lease = far.lend(&theirs, .., Access::WRITE).await?;
        let mut write = near.write(&lease.ticket(), &ours, &Pages::contiguous(0..0, 0)?).notify(1);
        assert!(poll_once(&mut write).is_pending());
        assert_eq!(far.notification().await?, Some(1));
        drop((lease, far));
        for _ in 0..20 {
            (0..100).for_each(|_| _ = device.poller().turn(64));
            pause(1).await;
        }
        Ok(write.await?)
    });
}
