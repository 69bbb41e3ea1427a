//! The same code under each executor and each way to wait.

use crate::support::*;
use futures::{FutureExt, future::BoxFuture};
use std::{future::poll_fn, pin::pin, sync::mpsc, thread, time::Duration};
use verbline::{Result, Wait, queue::*};

type Task = BoxFuture<'static, Result<()>>;

const POLICIES: [Wait; 3] =
    [Wait::Spin, Wait::Sleep, Wait::SpinThenSleep(Duration::from_micros(50))];

/// Two clients and their servers, each a `Send` task, on two pollers.
async fn tasks(wait: Wait) -> Outcome<Vec<Task>> {
    let (ends, rounds) = (Ends::with(|builder| builder.wait(wait)), scaled(200));
    let mut tasks: Vec<Task> = Vec::new();
    for _ in 0..2 {
        let (near, far) = ends.rings::<Ud>().await?;
        tasks.push(Box::pin(async move {
            for serial in 0..rounds {
                near.tell(numbered(near.pool(), serial).await?).await?;
                assert_eq!(serial_of(&near.recv().await?), serial);
            }
            Ok(())
        }));
        tasks.push(Box::pin(async move {
            for _ in 0..rounds {
                far.tell(far.recv().await?.into_buffers()).await?;
            }
            Ok(())
        }));
    }
    Ok(tasks)
}

/// Has `execute` run the tasks under each policy, on a thread that this one can give up on.
fn under_each_policy(execute: fn(Vec<Task>) -> Vec<Result<()>>) {
    skippable(|| {
        for wait in POLICIES {
            let (tasks, (done, outcomes)) = (block_on(tasks(wait))?, mpsc::channel());
            thread::spawn(move || done.send(execute(tasks)));
            let outcomes =
                outcomes.recv_timeout(PATIENCE).map_err(|why| format!("{wait:?}: {why}"))?;
            assert_eq!(outcomes.into_iter().collect::<Result<Vec<()>>>()?.len(), 4);
        }
        Ok(())
    });
}

fn spawn_on(runtime: &mut tokio::runtime::Builder, tasks: Vec<Task>) -> Vec<Result<()>> {
    let runtime = runtime.build().expect("the runtime starts");
    let spawned = tasks.into_iter().map(|task| runtime.spawn(task).map(|joined| joined.unwrap()));
    runtime.block_on(futures::future::join_all(spawned))
}

#[test]
fn futures_block_on_runs_all_in_one_task() {
    under_each_policy(|tasks| futures::executor::block_on(futures::future::join_all(tasks)));
}

#[test]
fn smol_runs_spawned_tasks() {
    under_each_policy(|tasks| {
        let executor = smol::Executor::new();
        let spawned: Vec<_> = tasks.into_iter().map(|task| executor.spawn(task)).collect();
        smol::block_on(executor.run(futures::future::join_all(spawned)))
    });
}

#[test]
fn tokio_runs_spawned_tasks_on_one_thread() {
    under_each_policy(|tasks| spawn_on(&mut tokio::runtime::Builder::new_current_thread(), tasks));
}

#[test]
fn tokio_runs_spawned_tasks_on_several_threads() {
    under_each_policy(|tasks| {
        spawn_on(tokio::runtime::Builder::new_multi_thread().worker_threads(2), tasks)
    });
}

#[test]
fn threads_that_share_both_ends_of_a_link_lose_no_message() {
    skippable(|| {
        needs(Feature::RnrRetry);
        let each = scaled(1000);
        for wait in [Wait::Sleep, Wait::default()] {
            let ends = Ends::with(|builder| builder.wait(wait));
            let (near, far) = block_on(ends.rings::<Rc>())?;
            let send = async |thread: usize| -> Result<Vec<usize>> {
                for serial in thread * each..(thread + 1) * each {
                    near.send(numbered(near.pool(), serial).await?).await?;
                }
                Ok(Vec::new())
            };
            let receive = async || -> Result<Vec<usize>> {
                let mut serials = Vec::new();
                for _ in 0..each {
                    serials.push(serial_of(&far.recv().await?));
                }
                Ok(serials)
            };
            let outcomes: Result<Vec<_>> = thread::scope(|scope| {
                let (send, receive) = (&send, &receive);
                let senders = [0, 1, 2].map(|thread| scope.spawn(move || block_on(send(thread))));
                let receivers = [(); 3].map(|()| scope.spawn(move || block_on(receive())));
                senders.into_iter().chain(receivers).map(|thread| thread.join().unwrap()).collect()
            });
            let mut serials = outcomes?.concat();
            serials.sort_unstable();
            assert!(serials.into_iter().eq(0..3 * each));
        }
        Ok(())
    });
}

#[test]
fn an_idle_poller_neither_turns_nor_wakes_its_futures() {
    run(async {
        for wait in [Wait::Sleep, Wait::default()] {
            let ends = Ends::with(|builder| builder.wait(wait));
            // The cards without RC have no completion channel either, and are polled on a timer.
            let (near, far) = ends.rings::<Rc>().await?;
            crate::settings::echo(&near, &far).await?;

            let (polls, mut receive) = (std::cell::Cell::new(0), pin!(far.recv()));
            let mut counted = futures::stream::FuturesUnordered::from_iter([poll_fn(|cx| {
                polls.set(polls.get() + 1);
                receive.as_mut().poll(cx)
            })]);
            let activity =
                || (polls.get(), ends.near.poller().counters(), ends.far.poller().counters());
            let fall_silent = async {
                // Timers of the traffic before may still fire, so this takes the first quiet spell.
                loop {
                    let before = activity();
                    pause(300).await;
                    if activity() == before {
                        break near.send(numbered(near.pool(), 9).await?).await.map_err(Into::into);
                    }
                }
            };
            let (message, sent): (_, Result<_>) =
                futures::join!(futures::StreamExt::next(&mut counted), fall_silent);
            assert_eq!(serial_of(&message.expect("there is one")?), serial_of(&sent?));
            assert_ne!(ends.far.poller().counters().sleeps, 0);
        }
        Ok(())
    });
}

#[test]
fn a_spinning_future_wakes_itself_and_a_sleeping_one_does_not() {
    run(async {
        for (wait, spins) in [(Wait::Spin, true), (Wait::Sleep, false)] {
            let (_near, far) = Ends::with(|builder| builder.wait(wait)).rings::<Ud>().await?;
            let (mut receive, mut woke_itself) = (far.recv(), 0);
            for _ in 0..1000 {
                let flag = WakeFlag::new();
                assert!(flag.poll(&mut receive).is_pending());
                woke_itself += usize::from(flag.is_raised());
            }
            assert!(if spins { woke_itself == 1000 } else { woke_itself < 500 }, "{woke_itself}");
        }
        Ok(())
    });
}

#[test]
fn a_task_whose_operations_are_always_ready_still_yields() {
    run(async {
        let (near, _far) = Ends::open().rings::<Ud>().await?;
        let mut rounds = 0;
        let greedy = async {
            while rounds < 100_000 && near.flush().await.is_ok() {
                rounds += 1;
            }
        };
        assert!(poll_once(&mut pin!(greedy)).is_pending());
        assert!(rounds < 1000, "{rounds}");
        Ok(())
    });
}

/// A runtime of two workers, and so many connections that were made on it.
#[cfg(feature = "tokio")]
fn connections_on_tokio(
    count: usize,
) -> Outcome<(tokio::runtime::Runtime, Vec<(verbline::Connection, verbline::Connection)>)> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let ends = Ends::open();
    let pairs = (0..count).map(|_| runtime.block_on(ends.connections())).collect::<Outcome<_>>()?;
    Ok((runtime, pairs))
}

#[cfg(feature = "tokio")]
#[test]
fn a_servers_connections_have_a_poller_for_each_worker_and_take_each_others_buffers() {
    skippable(|| {
        let (runtime, pairs) = connections_on_tokio(2)?;
        let [(client, first), (other_client, second)] = &pairs[..] else { unreachable!() };
        if first.device().pool().usage().limit < 128 << 20 {
            skip("the locked-memory limit is too low to share");
        }
        runtime.block_on(async {
            transfer(other_client, second, &[64]).await?;
            // Credits may still be on their way.
            pause(50).await;
            let before = [first, second].map(|end| end.device().poller().counters().completions);
            transfer(client, first, &[5000; 200]).await?;
            let after = [first, second].map(|end| end.device().poller().counters().completions);
            assert!(
                first.path().fabric == verbline::info::FabricKind::Net
                    || after[0] - before[0] >= 200
            );
            assert!(after[1] - before[1] < 20, "{before:?} and {after:?}");
            client.send_copy(b"relay").await?;
            second.send(first.recv().await?.ok_or("an early end")?).await?;
            assert_eq!(other_client.recv().await?.ok_or("an early end")?, b"relay");
            Ok(())
        })
    });
}

#[cfg(feature = "tokio")]
#[test]
fn connections_go_on_while_their_runtime_is_blocked_and_after_it_has_ended() {
    skippable(|| {
        let (runtime, pairs) = connections_on_tokio(1)?;
        let (client, server) = &pairs[0];
        runtime.block_on(transfer(client, server, &[64, 100_000]))?;
        let gate = std::sync::Arc::new(std::sync::Barrier::new(3));
        for _ in 0..2 {
            let gate = gate.clone();
            runtime.spawn(async move { (gate.wait(), gate.wait()) });
        }
        gate.wait();
        let outcome = block_on(transfer(server, client, &[64, 100_000]));
        gate.wait();
        drop(runtime);
        outcome.and(block_on(transfer(client, server, &[64, 100_000])))
    });
}
