//! Faults with work in flight: each operation ends once, with its cause and its buffers.

use crate::sys::ibv_event_type::{self, *};
use crate::{rig::*, standin};
use futures::{FutureExt, StreamExt, future::join_all};
use std::{
    io,
    os::fd::OwnedFd,
    sync::mpsc,
    task::{Context, Poll},
    time::Instant,
};
use verbline::{
    Device, ErrorKind, Result,
    info::DeviceEvent,
    memory::Access,
    queue::{CmListener, CompletionQueues, QueuePair, Rc, Read, Request},
    reactor::Reactor,
};

fn raise_on(pair: &QueuePair<Rc>, event: ibv_event_type) {
    standin::raise(0, event as u32, pair.address().number().get());
}

/// Strikes while a queue pair of `a` has sends and a receive outstanding, which must end as `kind`.
async fn strike(
    a: &Device,
    b: &Device,
    kind: ErrorKind,
    fault: impl FnOnce(&QueuePair<Rc>),
) -> Result<()> {
    // The peer posts no receive, so the sends wait.
    let [pair, _peer] = connect(a.queue_pair().send_depth(4), b.queue_pair()).await?;
    let sends: Vec<_> = messages(a, 6)?.into_iter().map(|buffer| pair.send(buffer)).collect();
    let receive = pair.recv_into(message(a, 0)?);
    fault(&pair);
    for (byte, outcome) in (0..).zip(join_all(sends).await) {
        let (error, buffer) = outcome.unwrap_err().into_parts();
        assert_eq!((error.kind(), buffer[0]), (kind, byte), "{error}");
    }
    assert_eq!(receive.await.unwrap_err().kind(), kind);
    assert_eq!(pair.closed().await.kind(), kind);
    Ok(())
}

#[test]
fn a_fatal_queue_pair_event_fails_that_queue_pair_alone() {
    on(WITH_RC, async |a, b| {
        let [bystander, peer] = connect(a.queue_pair(), with_ring(b)).await?;
        let mut events = a.events();
        strike(a, b, ErrorKind::DeviceFailed, |pair| raise_on(pair, IBV_EVENT_QP_FATAL)).await?;
        assert!(matches!(events.next().await, Some(DeviceEvent::QueuePairFailed(..))));
        exchange(&bystander, &peer).await
    });
}

#[test]
fn a_dead_completion_queue_fails_its_users_and_is_replaced() {
    on(&["roce"], async |a, b| {
        strike(a, b, ErrorKind::DeviceFailed, |pair| raise_on(pair, IBV_EVENT_CQ_ERR)).await?;
        let [pair, peer] = connect(a.queue_pair(), with_ring(b)).await?;
        exchange(&pair, &peer).await
    });
}

#[test]
fn a_dead_shared_receive_queue_fails_its_readers() {
    on(&["roce"], async |a, b| {
        let shared = a.shared_receive_queue(LONG, 4)?;
        let [pair, _peer] =
            connect(a.queue_pair().shared_receives(&shared), b.queue_pair()).await?;
        raise_on(&pair, IBV_EVENT_SRQ_ERR);
        assert_eq!(pair.recv().await.unwrap_err().kind(), ErrorKind::DeviceFailed);
        assert_eq!(shared.recv().await.unwrap_err().kind(), ErrorKind::DeviceFailed);
        Ok(())
    });
}

#[test]
fn no_queue_pair_starts_on_a_dead_completion_queue_or_shared_receive_queue() {
    on(&["roce"], async |a, b| {
        for event in [IBV_EVENT_CQ_ERR, IBV_EVENT_SRQ_ERR] {
            let is_shared = matches!(event, IBV_EVENT_SRQ_ERR);
            let shared = a.shared_receive_queue(LONG, 4)?;
            let builder = a.queue_pair().shared_receives(&shared);
            let [pair, _peer] = connect(builder.clone(), b.queue_pair()).await?;
            raise_on(&pair, event);
            assert_eq!(pair.closed().await.kind(), ErrorKind::DeviceFailed);
            assert_eq!(pair.reset().await.unwrap_err().kind(), ErrorKind::DeviceFailed);
            if is_shared {
                assert_eq!(builder.build().unwrap_err().kind(), ErrorKind::DeviceFailed);
            }
            let [fresh, peer] = connect(a.queue_pair(), with_ring(b)).await?;
            exchange(&fresh, &peer).await?;
        }
        Ok(())
    });
}

#[test]
fn a_queue_pair_that_cannot_start_says_why_its_shared_receive_queue_failed() {
    on(&["roce"], async |a, _| {
        let shared = a.shared_receive_queue(LONG, 4)?;
        standin::fail(c"ibv_poll_cq", 0, libc::EIO);
        assert_eq!(shared.recv().await.unwrap_err().kind(), ErrorKind::DeviceFailed);
        let error = a.queue_pair::<Rc>().shared_receives(&shared).build().unwrap_err();
        assert!(error.to_string().contains("cannot be polled"), "{error}");
        Ok(())
    });
}

#[test]
fn a_fatal_device_event_fails_everything_although_nothing_is_flushed() {
    on(&["roce"], async |a, b| {
        let fault = |_: &_| standin::raise(0, IBV_EVENT_DEVICE_FATAL as u32, 0);
        strike(a, b, ErrorKind::DeviceFailed, fault).await?;
        assert_eq!(a.queue_pair::<Rc>().build().unwrap_err().kind(), ErrorKind::DeviceFailed);
        Ok(())
    });
}

#[test]
fn a_removed_device_fails_its_listeners_and_gives_its_windows_back() {
    on(&["infiniband", "roce"], async |a, b| {
        let listener = CmListener::<Rc>::bind(a, (address(0), 0)).await?;
        let window = a.pool().open_window(message(a, 3)?, Access::READ)?;
        strike(a, b, ErrorKind::DeviceFailed, |_| standin::remove(0)).await?;
        assert_eq!(listener.accept().await.unwrap_err().kind(), ErrorKind::DeviceFailed);
        assert_eq!(window.revoke().await?[..], [3; LONG]);
        Ok(())
    });
}

#[test]
fn a_listeners_stream_ends_after_its_device_is_removed() {
    on(&["roce"], async |a, _| {
        let mut listener = a.listen((address(0), 0)).await?;
        standin::remove(0);
        assert_eq!(listener.next().await.unwrap().unwrap_err().kind(), ErrorKind::DeviceFailed);
        assert!(listener.next().await.is_none());
        Ok(())
    });
}

#[test]
fn a_port_that_falls_fails_its_work_and_serves_again_when_it_is_up() {
    on(&["infiniband", "roce"], async |a, b| {
        let mut events = a.events();
        strike(a, b, ErrorKind::PortDown, |_| standin::raise(0, IBV_EVENT_PORT_ERR as u32, 1))
            .await?;
        assert_eq!(a.queue_pair::<Rc>().build().unwrap_err().kind(), ErrorKind::PortDown);
        standin::raise(0, IBV_EVENT_PORT_ACTIVE as u32, 1);
        assert!(matches!(events.next().await, Some(DeviceEvent::PortDown(1))));
        assert!(matches!(events.next().await, Some(DeviceEvent::PortActive(1))));
        let [pair, peer] = connect(a.queue_pair(), with_ring(b)).await?;
        exchange(&pair, &peer).await
    });
}

#[test]
fn events_that_are_unknown_or_harmless_are_passed_over() {
    on(&["roce"], async |a, b| {
        let ([pair, peer], mut events) = (connect(a.queue_pair(), with_ring(b)).await?, a.events());
        standin::raise(0, 4711, 1);
        raise_on(&pair, IBV_EVENT_PATH_MIG);
        standin::raise(0, IBV_EVENT_GID_CHANGE as u32, 1);
        assert!(matches!(events.next().await, Some(DeviceEvent::PortChanged(1))));
        exchange(&pair, &peer).await
    });
}

#[test]
fn a_poll_that_fails_ends_the_work_on_its_queue() {
    on(&["roce"], async |a, _| {
        strike(a, a, ErrorKind::DeviceFailed, |_| standin::fail(c"ibv_poll_cq", 0, libc::EIO)).await
    });
}

#[test]
fn a_lone_send_that_the_card_refuses_gives_its_buffer_back() {
    on(WITH_RC, async |a, b| {
        let [pair, _peer] = connect(a.queue_pair(), with_ring(b)).await?;
        standin::fail(c"ibv_post_send", 0, libc::ENOMEM);
        let failed = pair.send(message(a, 7)?).await.unwrap_err();
        assert_eq!(failed.error().raw_os_error(), Some(libc::ENOMEM));
        assert_eq!(failed.into_buffers(), [7; LONG]);
        Ok(())
    });
}

#[test]
fn a_queue_that_only_looks_full_withdraws_nothing_however_cold_it_is() {
    on(&["roce"], async |a, b| {
        // With no reactor, nothing polls but the calls below.
        let a = Device::builder().hosted().open_sibling(a)?;
        a.poller().block_on(async {
            let own = || a.queue_pair().send_depth(1).completion_queues(CompletionQueues::Own);
            let mut pairs = Vec::new();
            for _ in 0..8 {
                pairs.push(connect(own(), with_ring(b)).await?);
            }
            for [pair, _] in pairs.iter().rev() {
                drop(pair.send(message(&a, 1)?));
                drop(pair.send(message(&a, 2)?));
                pair.send(message(&a, 3)?).await?;
            }
            for [_, peer] in &pairs {
                for byte in 1..=3 {
                    assert_eq!(peer.recv().await?[..], [byte; LONG]);
                }
            }
            Ok(())
        })
    });
}

#[test]
fn half_a_chain_keeps_its_buffers_until_the_device_is_done_with_them() {
    on(WITH_RC, async |a, b| {
        let [pair, _peer] = connect(a.queue_pair(), with_ring(b)).await?;
        standin::hold();
        standin::fail(c"ibv_post_send", 3, libc::ENOMEM);
        let mut batch = pair.post_batch(messages(a, 8)?);
        assert!(futures::poll!(&mut batch).is_pending());
        standin::release();
        let failed = batch.await.unwrap_err();
        assert_eq!((failed.error().raw_os_error(), failed.completed()), (Some(libc::ENOMEM), 0));
        assert_eq!(failed.into_buffers().len(), 8);
        Ok(())
    });
}

#[test]
fn a_flush_does_not_pass_for_the_success_of_reads_that_never_ran() {
    on(WITH_RC, async |a, b| {
        let [pair, _peer] = connect(a.queue_pair::<Rc>(), b.queue_pair()).await?;
        let window = b.pool().open_window(message(b, 9)?, Access::READ)?;
        let read = |buffer| Read::new(buffer, window.remote());
        standin::hold();
        // One chain, of which only the last asks for a completion.
        let batch = pair.post_batch(messages(a, 4)?.into_iter().map(read).collect());
        raise_on(&pair, IBV_EVENT_QP_FATAL);
        standin::release();
        let failed = batch.await.unwrap_err();
        assert_eq!((failed.kind(), failed.completed()), (ErrorKind::DeviceFailed, 0));
        Ok(())
    });
}

#[test]
fn a_request_that_fails_vouches_for_the_unsignalled_reads_before_it() {
    on(WITH_RC, async |a, b| {
        let [pair, _peer] = connect(a.queue_pair::<Rc>(), b.queue_pair()).await?;
        let readable = b.pool().open_window(message(b, 9)?, Access::READ)?;
        let unreadable = b.pool().open_window(message(b, 8)?, Access::WRITE)?;
        let windows = [&readable, &readable, &unreadable, &readable].map(|window| window.remote());
        let reads = messages(a, 4)?.into_iter().zip(windows).map(|(to, from)| Read::new(to, from));
        let failed = pair.post_batch(reads.collect()).await.unwrap_err();
        assert_eq!((failed.kind(), failed.completed()), (ErrorKind::RemoteAccess, 2));
        for read in failed.into_buffers().into_iter().take(2) {
            assert_eq!(read.into_buffers(), [9; LONG]);
        }
        Ok(())
    });
}

#[test]
fn a_completion_between_the_poll_and_the_arming_is_not_slept_through() {
    on(WITH_RC, async |a, _| {
        // One poller, so that no other's arming lets the completion out early, and no reactor,
        // whose timer would make up for a missed event.
        let a = Device::builder().wait(verbline::Wait::Sleep).hosted().open_sibling(a)?;
        a.poller().block_on(async {
            let [pair, _peer] = connect(a.queue_pair(), with_ring(&a)).await?;
            for byte in 0..4 {
                standin::hold_until_arming();
                pair.send(message(&a, byte)?).await?;
            }
            Ok(())
        })
    });
}

#[test]
fn requests_that_are_never_flushed_end_at_a_deadline() {
    on(&["roce"], async |a, b| {
        let [pair, _peer] = connect(a.queue_pair::<Rc>(), b.queue_pair()).await?;
        standin::hold();
        let send = pair.send(message(a, 1)?);
        pair.abort().await;
        assert_eq!(send.await.unwrap_err().kind(), ErrorKind::Closed);
        standin::release();
        Ok(())
    });
}

#[test]
fn a_shared_queue_does_not_wait_for_ever_for_the_last_receive() {
    on(&["roce"], async |a, b| {
        let shared = b.shared_receive_queue(LONG, 2)?;
        let member = || b.queue_pair().shared_receives(&shared);
        let [_first, closed] = connect(a.queue_pair(), member()).await?;
        standin::hold();
        closed.abort().await;
        standin::release();
        let [pair, peer] = connect(a.queue_pair(), member()).await?;
        exchange(&pair, &peer).await
    });
}

#[test]
fn a_dropped_send_keeps_its_buffer_until_the_card_has_read_it() {
    on(WITH_RC, async |a, b| {
        let [pair, peer] = connect(a.queue_pair(), with_ring(b)).await?;
        standin::hold();
        drop(pair.send(message(a, 1)?));
        let _reusers = messages(a, 8)?;
        standin::release();
        assert_eq!(peer.recv().await?[..], [1; LONG]);
        Ok(())
    });
}

#[test]
fn a_failed_receive_is_known_by_its_id_alone() {
    on(&["roce"], async |a, b| {
        let [pair, peer] = connect(a.queue_pair::<Rc>(), b.queue_pair().receive_ring(8)).await?;
        let refused = pair.send(message(a, 1)?).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::RemoteOperation);
        assert_eq!(peer.recv().await.unwrap_err().kind(), ErrorKind::ReceiveTooSmall);
        Ok(())
    });
}

#[test]
fn closing_keeps_a_message_that_was_not_yet_polled() {
    on(&["roce"], async |a, b| {
        // Nothing polls for this device unless one of its futures is polled.
        let b = Device::builder().reactor(verbline::reactor::Spin::new()).open_sibling(b)?;
        let [pair, peer] = connect(a.queue_pair(), with_ring(&b)).await?;
        pair.send(message(a, 1)?).await?;
        peer.abort().await;
        assert_eq!(peer.recv().await?[..], [1; LONG]);
        Ok(())
    });
}

#[test]
fn a_port_that_falls_fails_each_request_and_reader_of_a_management_agent() {
    use verbline::mad::*;

    on(&["infiniband"], async |a, b| {
        let builder = a.mad_agent().timeout(std::time::Duration::MAX).max_requests(2);
        let (agent, silent) = (builder.build()?, b.mad_agent().build()?);
        let to = agent.address_handle(&silent.address()).await?;
        let query = Mad::new(Class::PERFORMANCE, Method::GET, AttributeId::CLASS_PORT_INFO);
        let requests = join_all((0..5).map(|_| agent.request(&to, query.clone())));
        let fall =
            async { silent.recv().await.map(|_| standin::raise(0, IBV_EVENT_PORT_ERR as u32, 1)) };
        let (requests, incoming, fell) =
            futures::join!(requests, agent.messages().collect::<Vec<_>>(), fall);
        let errors = requests.into_iter().map(Result::unwrap_err);
        let errors = errors.chain(incoming.into_iter().map(Result::unwrap_err));
        assert!(errors.map(|error| error.kind()).eq([ErrorKind::PortDown; 6]));
        fell
    });
}

#[test]
fn a_neighbour_is_not_looked_for_once_its_queue_pair_is_gone() {
    /// Keeps jobs waiting, as when every thread is blocked on an absent host.
    struct Busy(mpsc::Sender<Box<dyn FnOnce() + Send>>);
    impl Reactor for Busy {
        fn attach(&mut self, _: OwnedFd) -> io::Result<()> {
            Ok(())
        }

        fn poll_wait(
            &mut self,
            _: &mut Context<'_>,
            _: bool,
            _: Option<Instant>,
        ) -> Poll<io::Result<()>> {
            Poll::Pending
        }

        fn offload(&mut self, job: Box<dyn FnOnce() + Send>) {
            self.0.send(job).unwrap();
        }
    }

    on(&["roce"], async |_, b| {
        let (jobs, waiting) = mpsc::channel();
        let a = Device::builder().name("standin0").reactor(Busy(jobs)).open()?;
        let peer = b.queue_pair::<Rc>().build()?.address();
        for is_wanted in [true, false] {
            let pair = a.queue_pair::<Rc>().build()?;
            assert!(pair.connect(&peer).now_or_never().is_none());
            let _kept = is_wanted.then_some(pair);
            standin::fail(c"ibv_create_ah", 0, libc::ETIMEDOUT);
            waiting.recv().unwrap()();
            let looked = !standin::call_off();
            assert_eq!(looked, is_wanted);
        }
        Ok(())
    });
}

#[test]
fn a_flush_of_unknown_cause_is_not_reported_as_a_close() {
    on(WITH_RC, async |a, b| {
        let stop = |pair: &QueuePair<Rc>| standin::stop(0, pair.address().number().get());
        strike(a, b, ErrorKind::Other, stop).await
    });
}

#[test]
fn a_connect_outlasts_a_neighbour_whose_first_answers_are_missed() {
    on(&["roce"], async |a, b| {
        let listener = b.listen((address(1), 0)).await?;
        standin::miss_neighbour(2);
        let (near, far) = futures::try_join!(a.connect(listener.local_addr()), listener.accept())?;
        near.send(message(a, 4)?).await?;
        assert_eq!(far.recv().await?.unwrap()[..], [4; LONG]);
        Ok(())
    });
}

#[test]
fn a_ring_that_was_refused_new_memory_takes_the_buffer_that_comes_back() {
    on(&["roce"], async |a, b| {
        // So large that each buffer needs a registration of its own.
        let ring = b.queue_pair().receive_ring(64 << 20).receive_depth(1);
        let [pair, peer] = connect(a.queue_pair::<Rc>(), ring).await?;
        let [first, second] = [message(a, 1)?, message(a, 2)?];
        standin::keep_failing(c"ibv_reg_mr", libc::ENOMEM);
        pair.send(first).await?;
        let only_buffer = peer.recv().await?;
        let refusal = peer.recv().await.unwrap_err();
        // A user with a locked-memory limit is told of that instead.
        let is_of_limit = refusal.kind() == ErrorKind::LockedMemoryLimit;
        assert!(is_of_limit || refusal.raw_os_error() == Some(libc::ENOMEM), "{refusal}");
        // This uses up the refill that taking the message made due.
        b.poller().turn(16);
        drop(only_buffer);
        // Nobody calls `recv`, so only the buffer's return can refill the ring.
        pair.send(second).await?;
        assert_eq!(peer.recv().await?[..], [2; LONG]);
        Ok(())
    });
}

#[test]
fn a_ring_too_deep_for_a_cards_pool_names_the_locked_memory_limit() {
    on(&["roce"], async |_, _| {
        let device = Device::builder().name("standin0").pool_limit(1 << 20).open()?;
        let ring = device.queue_pair::<Rc>().receive_ring(64 << 10).receive_depth(64);
        let error = ring.build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PoolExhausted);
        assert!(error.to_string().contains("ulimit -l"), "{error}");
        Ok(())
    });
}
