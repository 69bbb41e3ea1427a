//! A child that is forked and calls no `exec`. It has copies of its parent's handles, and none of
//! its threads.

use crate::{peers::meet, run_alone, support::*};
use futures::{poll, try_join};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    task::Poll,
};
use verbline::{
    ErrorKind, Wait,
    info::FabricKind,
    transfer::{Access, Pages},
};

/// Killed if the test ends first.
struct Child(Option<Pid>);

impl Child {
    /// Gives `None` in the child, which must go on to [`exit_after`].
    fn fork() -> Option<Self> {
        // SAFETY: the child uses the allocator, which is safe after a fork, and the library.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0, "cannot fork");
        Pid::from_raw(pid).map(|pid| Self(Some(pid)))
    }

    fn expect_success(mut self) -> Outcome {
        let (_, status) = waitpid(self.0.take(), WaitOptions::empty())?.ok_or("no child")?;
        assert_eq!(status.exit_status(), Some(0), "the child ended with {status:?}");
        Ok(())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Some(pid) = self.0 {
            kill_process(pid, Signal::KILL)
                .and_then(|()| waitpid(self.0, WaitOptions::empty()))
                .ok();
        }
    }
}

/// Another process's child, which is killed when the test ends.
struct Orphan(Pid);

impl Drop for Orphan {
    fn drop(&mut self) {
        _ = kill_process(self.0, Signal::KILL);
    }
}

fn exit_after(body: impl FnOnce()) -> ! {
    // SAFETY: neither takes a pointer. A hang ends in `SIGALRM`.
    unsafe {
        libc::alarm(PATIENCE.as_secs() as u32 + 5);
        libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into())
    }
}

#[test]
fn a_child_that_drops_all_it_inherited_takes_nothing_from_its_parent() {
    run_alone(async |_| {
        let ends = Ends::with(|builder| builder.wait(Wait::Sleep));
        let sides = ends.sides(&ends.layers(), Temper::Patient).await?;
        converse(&sides).await?;
        let (work, events) = (Work::in_flight(&sides[0], 20).await, ends.near.events());
        let Some(child) = Child::fork() else {
            if catch_unwind(AssertUnwindSafe(|| drop(work))).is_err() {
                std::process::abort();
            }
            exit_after(|| drop((events, sides, ends)))
        };
        child.expect_success()?;
        try_join!(work.finish(), Work::of(&sides[1]).finish())?;
        // The groups, the windows and the watched descriptors are all still there.
        converse(&sides).await?;
        converse(&ends.sides(&ends.layers(), Temper::Patient).await?).await
    });
}

#[test]
fn a_child_that_drops_a_lease_and_a_transfer_ends_neither_for_its_parent() {
    run_alone(async |_| {
        let ends = Ends::with(|builder| builder.wait(Wait::Sleep));
        let (near, far) = ends.connections().await?;
        expect_transfers(&near, &far, 100_000).await?;
        let bytes = pattern(1, 1 << 20);
        let (ours, theirs) = (ends.near.register(bytes.clone()), ends.far.alloc_region(1 << 20)?);
        let lease = far.lend(&theirs, .., Access::WRITE).await?;
        let pages = Pages::contiguous(0..1 << 20, 0)?;
        let mut write = near.write(&lease.ticket(), &ours, &pages);
        // One can finish within its first poll, if the peer's thread runs meanwhile.
        while let Poll::Ready(outcome) = poll!(&mut write) {
            outcome?;
            write = near.write(&lease.ticket(), &ours, &pages);
        }
        let Some(child) = Child::fork() else {
            exit_after(|| drop((write, lease, ours, theirs, near, far, ends)))
        };
        child.expect_success()?;
        write.await?;
        lease.reclaim().await;
        assert!(*theirs.bytes(..).await? == bytes);
        expect_transfers(&near, &far, 100_000).await
    });
}

#[test]
fn a_child_that_keeps_all_it_inherited_hides_no_closing_from_the_peer() {
    run_alone(async |_| {
        let ends = Ends::open();
        let is_told = |layer: &Layer| match layer {
            Layer::Managed | Layer::Connection | Layer::Endpoint => true,
            Layer::Rc | Layer::Shared => ends.near.fabric() != FabricKind::Verbs,
            Layer::Uc | Layer::Ud | Layer::Mad => false,
        };
        let layers: Vec<_> = ends.layers().into_iter().filter(is_told).collect();
        let sides = ends.sides(&layers, Temper::Patient).await?;
        converse(&sides).await?;
        let [near, far] = sides;
        let work = Work::in_flight(&near, 20).await;
        let Some(_child) = Child::fork() else { exit_after(|| std::thread::sleep(PATIENCE * 2)) };
        drop((far, ends));
        work.expect_loss(|_, kind| matches!(kind, ErrorKind::Disconnected | ErrorKind::PeerLost))
            .await;
        Ok(())
    });
}

#[test]
fn a_child_works_on_devices_of_its_own_and_so_does_its_parent() {
    async fn use_every_layer() -> Outcome {
        let ends = Ends::with(|builder| builder.wait(Wait::Sleep));
        converse(&ends.sides(&ends.layers(), Temper::Patient).await?).await?;
        if ends.near.fabric() != FabricKind::Verbs {
            // This takes a thread for blocking calls, as connecting does on a card.
            drop(ends.near.listen("localhost:0").await?);
        }
        Ok(())
    }
    run_alone(async |census| {
        use_every_layer().await?;
        census.returns_but_for_threads("the first use").await;
        let Some(child) = Child::fork() else { exit_after(|| run(use_every_layer())) };
        use_every_layer().await?;
        child.expect_success()
    });
}

#[test]
fn a_child_that_keeps_all_it_inherited_does_not_hide_its_parents_death() {
    if standin::is_in_use() {
        return skippable(|| skip("the stand-in card does not reach other processes"));
    }
    in_two_processes(
        async |peer| {
            let ends = Ends::open();
            let sides = meet(peer, &ends, false, Temper::Hasty).await?;
            let _orphan = Orphan(Pid::from_raw(peer.hear()?).ok_or("no child")?);
            let work = Work::in_flight(&sides, 50).await;
            peer.kill()?;
            work.expect_loss(is_loss).await;
            Ok(())
        },
        async |peer| {
            let _sides = meet(peer, &Ends::open(), true, Temper::Hasty).await?;
            let Some(child) = Child::fork() else {
                exit_after(|| std::thread::sleep(PATIENCE * 2))
            };
            peer.say(Pid::as_raw(child.0))?;
            peer.hear::<char>().map(drop)
        },
    );
}
