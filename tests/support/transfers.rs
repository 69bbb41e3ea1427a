//! Transfers that check themselves.

use super::{Outcome, pattern, pause};
use futures::{future::try_join_all, try_join};
use smol::future::{or, yield_now};
use std::{cell::RefCell, collections::HashMap, ops::Range, time::Duration};
use verbline::{
    Connection, ErrorKind,
    transfer::{Access, Ended, Pages, Region},
};

/// Writes `len` bytes into a new lease of `lender`'s, reads them back, and checks both.
pub async fn expect_transfers(initiator: &Connection, lender: &Connection, len: usize) -> Outcome {
    let bytes = pattern(len as u64, len);
    let (ours, theirs) =
        (initiator.device().register(bytes.clone()), lender.device().register(vec![0; len]));
    let lease = lender.lend(&theirs, .., Access::READ | Access::WRITE).await?;
    let pages = Pages::contiguous(0..len, 0)?;
    initiator.write(&lease.ticket(), &ours, &pages).await?;
    ours.bytes_mut(..).await?.fill(0);
    initiator.read(&lease.ticket(), &ours, &pages).await?;
    lease.reclaim().await;
    assert!(*theirs.bytes(..).await? == bytes && *ours.bytes(..).await? == bytes, "{len} bytes");
    Ok(())
}

/// Transfers until `count` rails have each carried some of that.
pub async fn open_rails(initiator: &Connection, lender: &Connection, count: usize) -> Outcome {
    while initiator.rails().iter().filter(|rail| rail.bytes > 0).count() < count {
        expect_transfers(initiator, lender, 300_000).await?;
        pause(1).await;
    }
    Ok(())
}

const PAGE: usize = 3000;
const PAGES: usize = 100;
const SLOT: usize = PAGE * PAGES;
const SLOTS: usize = 4;
static CANARY: [u8; SLOT] = [0xee; SLOT];

struct Race<'a> {
    ends: [&'a Connection; 2],
    regions: [Region; 2],
    /// By their notifications' values.
    awaited: RefCell<HashMap<u64, Awaited>>,
}

/// The end that is to hear a notification, and the place and the bytes that it must find by then.
type Awaited = (usize, usize, Vec<u8>);

/// Runs transfers in both directions at once, and cancels, drops, times out and reclaims them at random
/// moments. One that succeeds must be whole, and none may land a byte after it has ended. It goes on while
/// `goes_on` says so of a slot's round, and gives how many were whole and how many were cut short.
pub async fn race_transfers(
    ends: [&Connection; 2],
    seed: u64,
    goes_on: impl Fn(u64) -> bool,
) -> Outcome<[usize; 2]> {
    let regions = [
        ends[0].device().register(vec![0; SLOT * SLOTS]),
        ends[1].device().alloc_region(SLOT * SLOTS)?,
    ];
    let race = Race { ends, regions, awaited: RefCell::default() };
    let slot = async |slot: usize| {
        let mut counts = [0; 2];
        for round in (0..).take_while(|&round| goes_on(round)) {
            let id = seed << 32 | round << 8 | slot as u64;
            let is_whole = race.round(id, slot * SLOT..(slot + 1) * SLOT).await;
            counts[usize::from(!is_whole.map_err(|error| format!("round {id:#x}: {error}"))?)] += 1;
        }
        Outcome::Ok(counts)
    };
    let listen = async { try_join!(race.listen(0), race.listen(1)).map(|_| Vec::new()) };
    let counts = or(try_join_all((0..SLOTS).map(slot)), listen).await?;
    Ok([0, 1].map(|kind| counts.iter().map(|it| it[kind]).sum()))
}

impl Race<'_> {
    async fn listen(&self, end: usize) -> Outcome {
        loop {
            let id = self.ends[end].notification().await?.ok_or("the notifications end")?;
            let awaited = self.awaited.borrow().get(&id).cloned();
            let (hearer, offset, bytes) =
                awaited.ok_or(format!("{id:#x} was cancelled, or came twice"))?;
            assert!(
                hearer == end && self.copy_of(end, offset).await? == bytes,
                "{id:#x} came early"
            );
            self.awaited.borrow_mut().remove(&id);
        }
    }

    async fn copy_of(&self, end: usize, offset: usize) -> Outcome<Vec<u8>> {
        let mut bytes = vec![0; SLOT];
        self.regions[end].read(offset, &mut bytes).await?;
        Ok(bytes)
    }

    /// Says whether its transfer succeeded.
    async fn round(&self, id: u64, slot: Range<usize>) -> Outcome<bool> {
        let mut random = fastrand::Rng::with_seed(id);
        let (initiator, writes) = (random.usize(..2), random.bool());
        let (lender, source) = (1 - initiator, if writes { initiator } else { 1 - initiator });
        let (bytes, mut order) = (pattern(id, SLOT), Vec::from_iter(0..PAGES));
        random.shuffle(&mut order[random.clone().usize(..PAGES)..]);
        let mut expected = vec![0; SLOT];
        for (local, &remote) in order.iter().enumerate() {
            let (from, to) = if writes { (local, remote) } else { (remote, local) };
            expected[to * PAGE..][..PAGE].copy_from_slice(&bytes[from * PAGE..][..PAGE]);
        }
        self.regions[source].bytes_mut(slot.clone()).await?.copy_from_slice(&bytes);
        let access = if writes { Access::WRITE } else { Access::READ };
        let lease = self.ends[lender].lend(&self.regions[lender], slot.clone(), access).await?;
        let pages = Pages::numbered(PAGE, (slot.start / PAGE..).take(PAGES), order)?;
        let start = if writes { Connection::write } else { Connection::read };
        let mut transfer =
            start(self.ends[initiator], &lease.ticket(), &self.regions[initiator], &pages);
        let (action, mut lease) = (random.usize(..6), Some(lease));
        if writes && action != 1 {
            transfer = transfer.notify(id);
            self.awaited.borrow_mut().insert(id, (lender, slot.start, expected.clone()));
        }
        if action == 3 {
            transfer = transfer.timeout(Duration::from_micros(random.u64(..3000)));
        }
        let yields = 1 << random.u32(..9);
        let strike = async {
            for _ in 0..random.u32(..yields) {
                yield_now().await;
            }
            if action == 2 {
                lease.take().expect("it is lent").reclaim().await;
                // A read that succeeds must have had none of this.
                if !writes {
                    self.regions[lender].bytes_mut(slot.clone()).await.unwrap().fill(0xdd);
                }
            }
            if action < 2 { None } else { std::future::pending().await }
        };
        let outcome = or(async { Some((&mut transfer).await) }, strike).await;
        let is_whole = match outcome {
            Some(Ok(())) => true,
            Some(Err(error)) if (action, error.kind()) == (2, ErrorKind::RemoteAccess) => false,
            Some(Err(error)) if (action, error.kind()) != (3, ErrorKind::TimedOut) => {
                return Err(error.into());
            }
            None if action == 1 => {
                drop(transfer);
                // Nothing tells the lender when a dropped write has ended.
                lease.take().expect("it is lent").reclaim().await;
                false
            }
            _ => transfer.cancel().await? == Ended::Completed,
        };
        while is_whole && self.awaited.borrow().contains_key(&id) {
            yield_now().await;
        }
        self.awaited.borrow_mut().remove(&id);
        let target = 1 - source;
        assert!(
            !is_whole || self.copy_of(target, slot.start).await? == expected,
            "{id:#x} lacks bytes"
        );
        self.regions[target].write(slot.start, &CANARY).await?;
        pause(random.u64(..3)).await;
        assert!(self.copy_of(target, slot.start).await? == CANARY, "{id:#x} has late bytes");
        Ok(is_whole)
    }
}
