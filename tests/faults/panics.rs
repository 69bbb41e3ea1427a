//! A panic in one task, or in its waker, is that task's alone.

use crate::{run_alone, support::*};
use futures::try_join;
use std::{
    panic::resume_unwind,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Wake, Waker},
    thread,
};
use verbline::{DeviceBuilder, Wait, reactor::ProgressThread};

/// Unwinds as a panic does, but prints nothing.
fn blow_up() -> ! {
    resume_unwind(Box::new("on purpose"))
}

#[test]
fn a_task_that_panics_while_it_drives_the_poller_strands_no_other() {
    run_alone(async |_| {
        let ends = Ends::with(|builder| builder.wait(Wait::Spin));
        let layers = ends.layers();
        let bystanders = ends.sides(&layers, Temper::Patient).await?;
        // As the host it holds the reactor back, and as the first to wait it is the keeper.
        for is_host in [false, true] {
            let [doomed, _peers] = ends.sides(&layers, Temper::Patient).await?;
            let (began, has_begun) = futures::channel::oneshot::channel();
            let (strike, struck) = futures::channel::oneshot::channel();
            let task = async move {
                let mut work = Work::in_flight(&doomed, 5).await;
                began.send(()).unwrap();
                smol::future::or(work.run_for(u32::MAX.into()), async { struck.await.unwrap() })
                    .await;
                blow_up()
            };
            let poller = ends.near.poller().clone();
            let task =
                thread::spawn(move || if is_host { poller.block_on(task) } else { block_on(task) });
            has_begun.await?;
            let waiting = Work::in_flight(&bystanders[0], 5).await;
            strike.send(()).unwrap();
            assert!(task.join().is_err_and(|payload| payload.is::<&str>()));
            try_join!(waiting.finish(), Work::of(&bystanders[1]).finish())?;
        }
        drop(bystanders);
        ends.all_buffers_return().await;
        Ok(())
    });
}

static EXPLOSIONS: AtomicUsize = AtomicUsize::new(0);

/// Passes a wake-up on, and then panics in whichever thread delivered it.
struct Explosive(Waker);

impl Wake for Explosive {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
        EXPLOSIONS.fetch_add(1, Ordering::Relaxed);
        blow_up()
    }

    /// This is how a future wakes itself.
    fn wake_by_ref(self: &Arc<Self>) {
        self.0.wake_by_ref();
    }
}

#[test]
fn wakers_that_panic_cost_no_wake_up_and_no_reactor() {
    let reactors: [fn(DeviceBuilder) -> DeviceBuilder; 2] =
        [|default| default, |builder| builder.reactor(ProgressThread::new())];
    run_alone(async |_| {
        for reactor in reactors {
            let ends = Ends::with(|builder| reactor(builder.wait(Wait::Sleep)));
            let sides = ends.sides(&ends.layers(), Temper::Patient).await?;
            let explosive = |waker: &Waker| Arc::new(Explosive(waker.clone())).into();
            let mut near = Work::with_wakers(&sides[0], explosive);
            near.run_for(10).await;
            try_join!(near.finish(), Work::with_wakers(&sides[1], explosive).finish())?;
            assert_ne!(EXPLOSIONS.swap(0, Ordering::Relaxed), 0);
            converse(&sides).await?;
        }
        Ok(())
    });
}
