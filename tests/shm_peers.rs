//! What shm says of a peer that is alive, and cannot be reached.

mod support;

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Resource, Rlimit, geteuid, getrlimit, setrlimit},
};
use std::{
    fs::File,
    os::{
        fd::AsFd,
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
};
use support::{Outcome, assert_fails, in_own_process, in_two_processes, pause, run};
use verbline::{
    Device,
    info::FabricKind,
    queue::{ConnectOptions, QueuePair, Rc},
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
        let connect = async || {
            let pair = device.queue_pair::<Rc>().build()?;
            pair.connect_to(("127.0.0.1", port), &ConnectOptions::new()).await
        };
        assert_fails!(connect().await, Rejected);
        let _theirs = listen_as_another_user(format!("rc/{port}"))?;
        assert_fails!(connect().await, PermissionDenied);
        Ok(())
    });
}

#[test]
fn on_the_default_device_one_users_processes_meet_on_shm_and_others_do_not() {
    if std::env::var_os("VERBLINE_DEVICE").is_some() {
        let test = std::thread::current().name().unwrap().to_owned();
        let mut again = std::process::Command::new("/proc/self/exe");
        return assert!(
            again
                .args(["--exact", &test])
                .env_remove("VERBLINE_DEVICE")
                .status()
                .unwrap()
                .success()
        );
    }
    in_two_processes(
        async |child| {
            if !geteuid().is_root() {
                support::skip("only root can be two users");
            }
            let listener = Device::open_default()?.listen("127.0.0.1:0").await?;
            child.say(listener.local_addr())?;
            for is_same_user in [true, false] {
                let connection = listener.accept().await?;
                assert_eq!(connection.recv().await?.ok_or("no message")?, b"hello");
                assert_eq!(connection.path().fabric == FabricKind::Shm, is_same_user);
            }
            Ok(())
        },
        async |parent| {
            let address: std::net::SocketAddr = parent.hear()?;
            for user in [0, support::NOBODY] {
                // SAFETY: it takes no pointer.
                assert_eq!(unsafe { libc::setuid(user) }, 0);
                let connection = Device::open_default()?.connect(address).await?;
                assert_eq!(connection.path().to_string().contains("not shm"), user != 0);
                connection.send_copy(b"hello").await?;
                connection.close().await?;
            }
            Ok(())
        },
    );
}

#[test]
fn a_queue_pair_of_another_user_is_named_as_that() {
    // A child that another test is spawning would keep the dropped device's socket until its exec.
    if !in_own_process(None) {
        return;
    }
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

/// Takes all descriptors of the process but `spare`, for as long as the result is kept.
fn hoard_descriptors(spare: usize) -> Outcome<Vec<File>> {
    setrlimit(Resource::Nofile, Rlimit { current: Some(100), ..getrlimit(Resource::Nofile) })?;
    let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    hoard.truncate(hoard.len() - spare);
    Ok(hoard)
}

#[test]
fn a_peer_that_was_turned_away_before_it_was_dialled_is_not_taken_for_dead() {
    if !in_own_process(None) {
        return;
    }
    // With none the call cannot be taken, and with two its hello cannot be read.
    for spare in [0, 2] {
        run(async {
            let open = || Device::builder().name("shm").hosted().open();
            let (caller, starved) = (open()?, open()?);
            let first = caller.queue_pair::<Rc>().receive_ring(64).build()?;
            let second = starved.queue_pair::<Rc>().receive_ring(64).build()?;
            caller.poller().block_on(first.connect(&second.address()))?;

            let hoard = hoard_descriptors(spare)?;
            while !starved.poller().arm() || is_readable(starved.poller())? {
                starved.poller().turn(16);
            }
            drop(hoard);

            starved.poller().block_on(second.connect(&first.address()))?;
            assert_fails!(caller.poller().block_on(first.recv()), PeerLost, "descriptors");
            assert_fails!(starved.poller().block_on(second.recv()), OutOfResources, "descriptors");
            Ok(())
        });
    }
}

fn is_readable(descriptor: impl AsFd) -> Outcome<bool> {
    let mut set = [PollFd::new(&descriptor, PollFlags::IN)];
    Ok(poll(&mut set, Some(&Timespec::default()))? == 1)
}

/// Connects, and passes a message each way that is large enough to need the sender's arena.
async fn talk(other: &mut support::Peer, spare: Option<usize>) -> Outcome<bool> {
    const LEN: usize = 64 << 10;
    let device = Device::open("shm")?;
    let pair: QueuePair<Rc> = device.queue_pair().receive_ring(LEN).receive_depth(2).build()?;
    let message = device.pool().copy_from_slice(&[1; LEN]).await?;
    other.say(pair.address())?;
    let (peer, ample) = (other.hear()?, getrlimit(Resource::Nofile));
    let hoard = spare.map(hoard_descriptors).transpose()?;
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
