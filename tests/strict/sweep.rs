//! Each call into rdma-core fails in its turn.

use crate::{rig::*, standin};
use futures::{executor::block_on, future::try_join};
use std::{ffi::CStr, net::Ipv4Addr};
use verbline::{
    Device, Result,
    memory::Access,
    queue::{CmListener, CompletionQueues, ConnectOptions, Rc, Ud},
};

/// How often these are called depends on timing, so only their first calls fail.
const REPEATED: [&CStr; 5] = [
    c"ibv_poll_cq",
    c"ibv_req_notify_cq",
    c"ibv_get_cq_event",
    c"ibv_get_async_event",
    c"rdma_get_cm_event",
];

/// An error names the failed call's errno, or is what the other end sees of that.
const CAUSES: [&str; 5] = ["memory", "cannot be polled", "rejected", "withdr", "does not answer"];

/// Runs `scenario` once for each call that it makes, with that call failing. Each time it ends, in
/// success or with an error that gives the cause.
fn sweep(scenario: impl AsyncFn(&Device, &Device) -> Result<()>) {
    standin::on(&["infiniband", "roce"], || {
        run_without_leaks(&scenario).unwrap();
        let mut errors = 0;
        for function in standin::called() {
            for spared in 0..if REPEATED.contains(&function) { 3 } else { u32::MAX } {
                eprintln!("failing {function:?} after {spared} calls");
                standin::fail(function, spared, libc::ENOMEM);
                let outcome = run_without_leaks(&scenario);
                if standin::call_off() {
                    outcome.unwrap();
                    break;
                }
                if let Err(error) = outcome {
                    assert!(
                        CAUSES.iter().any(|cause| error.to_string().contains(cause)),
                        "{error}"
                    );
                    errors += 1;
                }
            }
        }
        assert!(errors > 10, "the faults did not strike");
    });
}

/// Nothing may leak but what the device refuses to destroy.
fn run_without_leaks(scenario: impl AsyncFn(&Device, &Device) -> Result<()>) -> Result<()> {
    let objects = standin::live_objects();
    let outcome = open().and_then(|devices| {
        let outcome = block_on(scenario(&devices[0], &devices[1]));
        eventually("every buffer is back", || {
            is_unused(&devices) || standin::refused_destruction()
        });
        outcome
    });
    let is_clean = || standin::live_objects() <= objects || standin::refused_destruction();
    eventually("every object is destroyed", is_clean);
    outcome
}

#[test]
fn connected_queue_pairs_survive_any_failed_call() {
    sweep(async |a, b| {
        let separate = a.queue_pair().completion_queues(CompletionQueues::Separate);
        let [client, server] = connect(separate, with_ring(b)).await?;
        client.post_batch(messages(a, 3)?).await?;
        for byte in 0..3 {
            assert_eq!(server.recv().await?[..], [byte; LONG]);
        }
        let reply = client.recv_into(message(a, 0)?);
        server.send(message(b, 5)?).await?;
        assert_eq!(reply.await?[..], [5; LONG]);
        try_join(client.reset(), server.reset()).await?;
        try_join(client.connect(&server.address()), server.connect(&client.address())).await?;
        exchange(&client, &server).await
    });
}

#[test]
fn windows_survive_any_failed_call() {
    sweep(async |a, b| {
        let [client, _server] = connect(a.queue_pair::<Rc>(), b.queue_pair()).await?;
        let window = b.pool().open_window(message(b, 0)?, Access::READ | Access::WRITE)?;
        client.write(message(a, 1)?, window.remote()).await?;
        assert_eq!(client.read(message(a, 2)?, window.remote()).await?[..], [1; LONG]);
        window.revoke().await.map(drop)
    });
}

#[test]
fn shared_receive_queues_survive_any_failed_call() {
    sweep(async |a, b| {
        let shared = b.shared_receive_queue(LONG, 2)?;
        let [client, server] =
            connect(a.queue_pair(), b.queue_pair().shared_receives(&shared)).await?;
        for _ in 0..4 {
            exchange(&client, &server).await?;
        }
        Ok(())
    });
}

#[test]
fn the_connection_manager_survives_any_failed_call() {
    sweep(async |a, b| {
        let listener = CmListener::<Rc>::bind(b, (address(1), 0)).await?;
        let (client, server) = (a.queue_pair().build()?, with_ring(b).build()?);
        let accept = async { listener.accept().await?.accept(&server, b"yes").await };
        try_join(client.connect_to(listener.local_addr(), &ConnectOptions::new()), accept).await?;
        exchange(&client, &server).await?;
        client.close().await?;
        server.closed().await;
        Ok(())
    });
}

#[test]
fn datagrams_and_groups_survive_any_failed_call() {
    sweep(async |a, b| {
        let group = Ipv4Addr::new(239, 1, 1, 1).into();
        let sender = a.queue_pair::<Ud>().build()?;
        let member = b.queue_pair::<Ud>().receive_ring(LONG).receive_depth(2).build()?;
        let (sending, _hearing) = (sender.join_send_only(group).await?, member.join(group).await?);
        sender.send_to(message(a, 1)?, sending.address_handle()).await?;
        assert_eq!(member.recv().await?[..], [1; LONG]);
        sender.send_to(message(a, 2)?, &sender.address_handle(&member.address()).await?).await?;
        assert_eq!(member.recv().await?[..], [2; LONG]);
        Ok(())
    });
}
