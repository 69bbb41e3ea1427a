use super::connections;
use crate::support::*;
use verbline::transfer::{Access, Pages, Ticket};

const LEN: usize = 100_000;

#[test]
fn a_transfer_with_one_bad_range_or_the_wrong_right_moves_nothing() {
    run(async {
        let (near, far) = connections().await?;
        let (ours, theirs) =
            (near.device().register(vec![1; LEN]), far.device().alloc_region(2 * LEN)?);
        let lease = far.lend(&theirs, ..LEN, Access::WRITE).await?;
        let (ticket, pages) =
            (lease.ticket(), |last: [usize; 2]| Pages::numbered(1000, [0, last[0]], [0, last[1]]));
        assert_fails!(
            near.write(&ticket, &ours, &pages([1, 100])?).await,
            OutOfBounds,
            "lease of 100000"
        );
        assert_fails!(
            near.write(&ticket, &ours, &pages([100, 1])?).await,
            OutOfBounds,
            "region of 100000"
        );
        assert_fails!(near.read(&ticket, &ours, &pages([1, 1])?).await, RemoteAccess, "READ");
        assert_fails!(near.write(&ticket, &theirs, &pages([1, 1])?).await, ForeignBuffer);
        assert_fails!(far.lend(&theirs, ..=2 * LEN, Access::READ).await, OutOfBounds);
        assert_fails!(far.lend(&theirs, .., Access::ATOMIC).await, Unsupported);
        let file = near.device().register_read_only(vec![0; 10]);
        assert_fails!(near.lend(&file, .., Access::WRITE).await, InvalidInput, "read-only");
        assert_fails!(file.bytes_mut(..).await, InvalidInput, "read-only");
        lease.reclaim().await;
        assert!(theirs.bytes(..).await?.iter().all(|&byte| byte == 0));
        Ok(())
    });
}

#[test]
fn a_ticket_is_worth_nothing_on_another_connection_or_to_its_own_lender() {
    run(async {
        let ends = Ends::open();
        let ((_near, far), (stranger, far_too)) =
            (ends.connections().await?, ends.connections().await?);
        let (ours, theirs) = (ends.near.register(vec![1; LEN]), ends.far.alloc_region(2 * LEN)?);
        let lease = far.lend(&theirs, ..LEN, Access::WRITE).await?;
        let own = far_too.lend(&theirs, LEN.., Access::READ).await?;
        let pages = Pages::contiguous(0..LEN, 0)?;
        assert_fails!(
            stranger.write(&lease.ticket(), &ours, &pages).await,
            RemoteAccess,
            "not from this"
        );
        assert_fails!(
            far.write(&lease.ticket(), &theirs, &pages).await,
            RemoteAccess,
            "not from this"
        );
        // Nor does it help to make it look like one of this connection's.
        let mut mixed = lease.ticket().to_bytes();
        mixed[2..10].copy_from_slice(&own.ticket().to_bytes()[2..10]);
        assert_fails!(
            stranger.write(&Ticket::from_bytes(&mixed)?, &ours, &pages).await,
            RemoteAccess
        );
        lease.reclaim().await;
        assert!(theirs.bytes(..).await?.iter().all(|&byte| byte == 0));
        Ok(())
    });
}

#[test]
fn an_altered_ticket_opens_no_more_and_harms_no_other_transfer() {
    run(async {
        let (near, far) = connections().await?;
        let (ours, theirs) =
            (near.device().register(vec![1; LEN]), far.device().alloc_region(2 * LEN)?);
        let (lease, rails) = (far.lend(&theirs, ..LEN, Access::WRITE).await?, near.rails());
        let mut altered = lease.ticket().to_bytes();
        (altered[1], altered[25]) = (3, 1);
        let ticket = Ticket::from_bytes(&altered)?;
        for len in [10, LEN] {
            assert_fails!(
                near.write(&ticket, &ours, &Pages::contiguous(0..len, LEN)?).await,
                RemoteAccess
            );
            assert_fails!(
                near.read(&ticket, &ours, &Pages::contiguous(0..len, 0)?).await,
                RemoteAccess
            );
        }
        assert_eq!(near.rails(), rails);
        lease.reclaim().await;
        assert!(theirs.bytes(..).await?.iter().all(|&byte| byte == 0));
        expect_transfers(&near, &far, LEN).await
    });
}

#[test]
fn the_program_borrows_only_bytes_that_no_lease_or_transfer_could_race_with() {
    run(async {
        let (near, far) = connections().await?;
        let (ours, theirs) =
            (near.device().register(vec![1; 1 << 20]), far.device().alloc_region(1 << 20)?);
        let borrowed = theirs.bytes(..10).await?;
        assert_fails!(far.lend(&theirs, 9.., Access::WRITE).await, Busy, "borrowed");
        assert_fails!(theirs.write(9, &[1]).await, Busy);
        let leases = [
            far.lend(&theirs, ..20, Access::READ).await?,
            far.lend(&theirs, 20.., Access::WRITE).await?,
        ];
        drop(borrowed);
        theirs.bytes(..20).await?;
        assert_fails!(theirs.bytes(..21).await, Busy, "lent");
        assert_fails!(theirs.bytes_mut(..1).await, Busy, "lent");
        let theirs = theirs.into_memory::<Vec<u8>>().unwrap_err();
        theirs.read(0, &mut [0; 100]).await?;

        let pages = Pages::numbered(1000, [0, 2].repeat(1 << 14), vec![0; 1 << 15])?;
        let mut transfer = near.write(&leases[1].ticket(), &ours, &pages);
        assert!(poll_once(&mut transfer).is_pending());
        ours.bytes(..).await?;
        ours.bytes_mut(1000..2000).await?;
        assert_fails!(ours.bytes_mut(1000..2001).await, Busy);
        let ours = ours.into_memory::<Vec<u8>>().unwrap_err();
        transfer.cancel().await?;
        assert_eq!(ours.into_memory::<Vec<u8>>().unwrap().len(), 1 << 20);
        Ok(())
    });
}
