//! A peer's process that is killed, or stopped and resumed.

use crate::{support::*, without_leaks};
use rustix::process::{Signal, kill_process};

/// Makes this process's end of every layer, and shows that each works.
pub async fn meet(
    other: &mut Peer,
    ends: &Ends,
    is_far: bool,
    temper: Temper,
) -> Outcome<Vec<Side>> {
    let device = if is_far { &ends.far } else { &ends.near };
    let mut sides = Vec::new();
    for layer in ends.layers() {
        let address = (is_far && layer.listens()).then(|| ends.listen_address());
        let swap = async |line| other.say(line).and_then(|()| other.hear());
        sides.push(layer.open(device, address, temper, swap).await?);
    }
    other.meet()?;
    Work::of(&sides).finish().await?;
    other.meet().map(|()| sides)
}

/// Runs `here` with this process's sides. The peer makes its calls again if it is told to.
fn with_peer(temper: Temper, here: impl AsyncFnOnce(&mut Peer, &[Side]) -> Outcome) {
    if standin::is_in_use() {
        return skippable(|| skip("the stand-in card does not reach other processes"));
    } else if !in_own_process(None) {
        return;
    }
    in_two_processes(
        async |child| {
            without_leaks(async |_| {
                let ends = Ends::open();
                let sides = meet(child, &ends, false, temper).await?;
                here(child, &sides).await?;
                drop(sides);
                ends.all_buffers_return().await;
                Ok(())
            })
            .await
        },
        async |parent| {
            let sides = meet(parent, &Ends::open(), true, temper).await?;
            parent.meet()?;
            Work::of(&sides).finish().await?;
            parent.meet()
        },
    );
}

#[test]
fn a_killed_peer_ends_every_call_that_names_it() {
    with_peer(Temper::Hasty, async |child, sides| {
        let work = Work::in_flight(sides, 50).await;
        child.kill()?;
        work.expect_loss(is_loss).await;
        Ok(())
    });
}

#[test]
fn a_stopped_peer_fails_nothing_and_gets_everything_when_it_resumes() {
    with_peer(Temper::Patient, async |child, sides| {
        child.stop()?;
        // Longer than a queue pair waits for a path that is cut.
        let work = Work::in_flight(sides, 2200).await;
        kill_process(child.pid(), Signal::CONT)?;
        child.meet()?;
        work.finish().await?;
        child.meet()?;
        child.expect_success()
    });
}
