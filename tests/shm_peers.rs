//! What shm says of a peer that is alive, and cannot be reached.

mod support;

use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};
use std::os::{
    linux::net::SocketAddrExt,
    unix::net::{SocketAddr, UnixListener},
};
use support::{Outcome, assert_fails, in_two_processes, pause, run};
use verbline::{
    Device,
    queue::{QueuePair, Rc},
};

/// Takes the name that the next user's process would have.
fn listen_as_another_user(what: String) -> Outcome<UnixListener> {
    let name = format!("verbline/{}/{what}", geteuid().as_raw() + 1);
    Ok(UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?)
}

#[test]
fn a_listener_of_another_user_is_named_as_that() {
    run(async {
        let device = Device::open("shm")?;
        // Below the ports that are picked at random.
        let port = fastrand::u16(20_000..30_000);
        assert_fails!(device.connect(("127.0.0.1", port)).await, Rejected);
        let _theirs = listen_as_another_user(format!("rc/{port}"))?;
        assert_fails!(device.connect(("127.0.0.1", port)).await, PermissionDenied);
        Ok(())
    });
}

#[test]
fn a_queue_pair_of_another_user_is_named_as_that() {
    run(async {
        let gone = Device::builder().name("shm").hosted().open()?;
        let address = gone.queue_pair::<Rc>().build()?.address();
        drop(gone);
        let _theirs = listen_as_another_user(format!("driver/{}", address.gid()))?;
        let pair = Device::open("shm")?.queue_pair::<Rc>().receive_ring(64).build()?;
        let attempt = async {
            pair.connect(&address).await?;
            pair.recv().await.map(drop)
        };
        assert_fails!(attempt.await, PermissionDenied);
        Ok(())
    });
}

/// Connects, and passes a message each way that is large enough to need the sender's arena.
async fn talk(other: &mut support::Peer, spare: Option<usize>) -> Outcome<bool> {
    const LEN: usize = 64 << 10;
    let device = Device::open("shm")?;
    let pair: QueuePair<Rc> = device.queue_pair().receive_ring(LEN).receive_depth(2).build()?;
    let message = device.pool().copy_from_slice(&[1; LEN]).await?;
    other.say(pair.address())?;
    let (peer, ample) = (other.hear()?, getrlimit(Resource::Nofile));
    let mut hoard = Vec::new();
    if let Some(spare) = spare {
        setrlimit(Resource::Nofile, Rlimit { current: Some(100), ..ample })?;
        hoard.extend(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
        hoard.truncate(hoard.len() - spare);
    }
    other.meet()?;
    let outcome = async {
        pair.connect(&peer).await?;
        let (sent, received) = futures::join!(pair.send(message), pair.recv());
        sent?;
        received.map(drop)
    };
    let outcome: verbline::Result<()> = outcome.await;
    if let Err(error) = &outcome {
        assert!(error.to_string().contains("descriptors"), "with {spare:?} to spare: {error}");
    }
    other.say(outcome.is_ok())?;
    let worked = other.hear::<bool>()? && outcome.is_ok();
    drop((hoard, pair, device));
    setrlimit(Resource::Nofile, ample)?;
    Ok(worked)
}

#[test]
fn both_ends_learn_that_one_has_run_out_of_descriptors() {
    in_two_processes(
        async |other| {
            let mut failures = 0;
            while !talk(other, None).await? {
                failures += 1;
            }
            assert!(failures > 0);
            other.expect_success()
        },
        async |other| {
            let mut spare = 0;
            while !talk(other, Some(spare)).await? {
                // The last device's descriptors are closed in the background.
                pause(20).await;
                spare += 1;
            }
            Ok(())
        },
    );
}
