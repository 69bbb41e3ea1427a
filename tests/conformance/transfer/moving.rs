use super::{connections, has_rails};
use crate::support::*;
use futures::{future::try_join_all, try_join};
use verbline::{
    Device,
    transfer::{Access, Pages, Region, Ticket},
};

#[test]
fn transfers_of_every_size_arrive_whole_from_the_first_on() {
    run(async {
        let (near, far) = Ends::open().connections().await?;
        for len in [1, 0, 7168, 7169, 16_385, 262_144, 262_145, scaled(6 << 20)] {
            try_join!(expect_transfers(&near, &far, len), expect_transfers(&far, &near, len + 1))?;
        }
        Ok(())
    });
}

async fn region_of(kind: usize, device: &Device, bytes: &[u8]) -> Outcome<Region> {
    let region = match kind {
        0 => device.register(vec![0; bytes.len()]),
        1 => device.register(memmap2::MmapMut::map_anon(bytes.len())?),
        2 => device.register(device.pool().copy_from_slice(bytes).await?),
        _ => device.alloc_region(bytes.len())?,
    };
    region.write(0, bytes).await?;
    Ok(region)
}

#[test]
fn scattered_pages_move_between_every_kind_of_region_and_touch_nothing_else() {
    run(async {
        let (near, far) = connections().await?;
        let (size, count, lead) = (520, scaled(2000), 13);
        let mut places = [(); 2].map(|()| Vec::from_iter(0..2 * count));
        places
            .iter_mut()
            .zip(1..)
            .for_each(|(it, seed)| fastrand::Rng::with_seed(seed).shuffle(it));
        let [local, remote] = places.map(|it| it[..count].to_vec());
        let pages = Pages::numbered(size, local.clone(), remote.clone())?;
        let (bytes, blank) = (pattern(1, 2 * count * size), vec![0; lead + 2 * count * size]);
        let (mut written, mut read) = (blank.clone(), vec![0; bytes.len()]);
        for (local, remote) in local.iter().zip(&remote).map(|it| (it.0 * size, lead + it.1 * size))
        {
            written[remote..][..size].copy_from_slice(&bytes[local..][..size]);
            read[local..][..size].copy_from_slice(&bytes[local..][..size]);
        }
        for (ours, theirs) in [(0, 0), (1, 3), (2, 1), (3, 2)] {
            let ours = region_of(ours, near.device(), &bytes).await?;
            let theirs = region_of(theirs, far.device(), &blank).await?;
            let lease = far.lend(&theirs, lead.., Access::READ | Access::WRITE).await?;
            near.write(&lease.ticket(), &ours, &pages).await?;
            ours.bytes_mut(..).await?.fill(0);
            near.read(&lease.ticket(), &ours, &pages).await?;
            lease.reclaim().await;
            assert!(*theirs.bytes(..).await? == written && *ours.bytes(..).await? == read);
        }
        let carried: u64 = near.rails().iter().map(|rail| rail.bytes).sum();
        assert_eq!(carried >= 8 * pages.byte_len(), has_rails(&near));
        Ok(())
    });
}

#[test]
fn read_only_memory_is_written_to_a_peer_and_read_by_one() {
    run(async {
        let (near, far) = connections().await?;
        let bytes = pattern(2, 400_000);
        let (file, copy) =
            (near.device().register_read_only(bytes.clone()), far.device().alloc_region(800_000)?);
        let (lent, theirs) = try_join!(
            near.lend(&file, .., Access::READ),
            far.lend(&copy, 400_000.., Access::WRITE)
        )?;
        let pages = Pages::contiguous(0..400_000, 0)?;
        try_join!(
            near.write(&theirs.ticket(), &file, &pages),
            far.read(&lent.ticket(), &copy, &pages)
        )?;
        futures::join!(lent.reclaim(), theirs.reclaim());
        assert!(*copy.bytes(..).await? == bytes.repeat(2));
        assert!(file.into_memory::<Vec<u8>>().unwrap() == bytes);
        Ok(())
    });
}

#[test]
fn a_region_above_4_gib_is_reached_to_its_end() {
    run(async {
        let (near, far) = connections().await?;
        if is_emulated() || (has_rails(&near) && !standin::is_in_use()) {
            skip("a card would pin all of it");
        }
        let (len, bytes) = (5 << 30, pattern(3, 120_000));
        let (ours, theirs) =
            (near.device().register(bytes.clone()), far.device().alloc_region(len)?);
        let lease = far.lend(&theirs, .., Access::WRITE).await?;
        let places = [(1 << 30) - 20_000, (4 << 30) - 1, len - 40_000];
        let pages = Pages::new(std::iter::once(0..120_000), places.map(|at| at..at + 40_000))?;
        near.write(&lease.ticket(), &ours, &pages).await?;
        lease.reclaim().await;
        for (at, part) in places.into_iter().zip(bytes.chunks(40_000)) {
            assert!(*theirs.bytes(at..at + 40_000).await? == *part);
        }
        Ok(())
    });
}

#[test]
fn a_thousand_leases_and_transfers_run_at_once() {
    run(async {
        let (near, far) = connections().await?;
        let (size, bytes) = (20_000, pattern(4, 1000 * 20_000));
        let (ours, theirs) =
            (near.device().register(bytes.clone()), far.device().alloc_region(bytes.len())?);
        let one = async |start: usize| {
            let lease = far.lend(&theirs, start..start + size, Access::WRITE).await?;
            near.write(&lease.ticket(), &ours, &Pages::contiguous(start..start + size, 0)?).await?;
            lease.reclaim().await;
            Outcome::Ok(())
        };
        try_join_all((0..bytes.len()).step_by(size).map(one)).await?;
        assert!(*theirs.bytes(..).await? == bytes);
        Ok(())
    });
}

#[test]
fn transfers_go_on_while_no_message_is_read() {
    run(async {
        let (near, far) = connections().await?;
        let flood = async |from: &verbline::Connection| -> Outcome {
            loop {
                from.send_copy(&[1; 8000]).await?;
            }
        };
        let floods = async { try_join!(flood(&near), flood(&far)).map(|((), ())| ()) };
        let transfers = async {
            pause(100).await;
            expect_transfers(&near, &far, 1 << 20).await
        };
        smol::future::or(transfers, floods).await
    });
}

#[test]
fn messages_and_short_transfers_overtake_a_long_transfer() {
    run(async {
        let (near, far) = connections().await?;
        let (ours, theirs) =
            (near.device().alloc_region(1 << 20)?, far.device().alloc_region(1 << 20)?);
        let lease = far.lend(&theirs, .., Access::WRITE).await?;
        // 128 GiB, which no test waits for.
        let pages = Pages::numbered(1 << 20, vec![0; 1 << 17], vec![0; 1 << 17])?;
        let mut long = near.write(&lease.ticket(), &ours, &pages);
        assert!(poll_once(&mut long).is_pending());
        for _ in 0..scaled(20) {
            try_join!(transfer(&near, &far, &[64]), expect_transfers(&near, &far, 100))?;
        }
        assert!(poll_once(&mut long).is_pending());
        Ok(long.cancel().await.map(drop)?)
    });
}

#[test]
fn a_ticket_travels_as_bytes_and_as_text() {
    run(async {
        let (_near, far) = Ends::open().connections().await?;
        let ticket =
            far.lend(&far.device().alloc_region(100)?, 10..=19, Access::READ).await?.ticket();
        assert_eq!((ticket.len(), ticket.access()), (10, Access::READ));
        assert_eq!(Ticket::from_bytes(&ticket.to_bytes())?, ticket);
        assert_eq!(format!(" {ticket}\r\n").parse::<Ticket>()?, ticket);
        assert_fails!(Ticket::from_bytes(&ticket.to_bytes()[1..]), InvalidAddress, "26");
        assert_fails!(format!("{ticket}é").parse::<Ticket>(), InvalidAddress, "52");
        Ok(())
    });
}
