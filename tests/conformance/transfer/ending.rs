use super::connections;
use crate::support::*;
use futures::try_join;
use std::time::{Duration, Instant};
use verbline::transfer::{Access, Ended, Pages};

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
