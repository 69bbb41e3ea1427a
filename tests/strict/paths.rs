//! The path that a connection takes on a host with two cards, and how it outlives that path.

use crate::sys::ibv_event_type::{IBV_EVENT_PORT_ACTIVE, IBV_EVENT_PORT_ERR};
use crate::{
    rig::{address, eventually, is_unused, roomy},
    standin,
    support::{self, Outcome, assert_fails, mixed_sizes, pause, transfer},
};
use futures::{FutureExt, try_join};
use std::{
    pin::pin,
    time::{Duration, Instant},
};
use verbline::{
    Connection, Device, DeviceBuilder,
    call::{Client, Server},
    connection::Path,
    info::FabricKind::{self, Net, Shm, Verbs},
};

/// Runs `body` on two default devices, and checks that it leaves nothing behind.
pub fn on_default_devices(
    set: fn(DeviceBuilder) -> DeviceBuilder,
    body: impl Fn(&[Device; 2]) -> Outcome,
) {
    standin::on(&["roce"], || {
        // SAFETY: the test has a process of its own, and has started no thread.
        unsafe { std::env::remove_var("VERBLINE_DEVICE") };
        let devices = [(); 2].map(|()| set(roomy()).open().unwrap());
        body(&devices).unwrap();
        eventually("every buffer is back", || {
            turn(&devices);
            is_unused(&devices)
        });
        drop(devices);
        eventually("every object is destroyed", || standin::live_objects() == 0);
    });
}

pub fn on(body: impl AsyncFn(&[Device; 2]) -> Outcome) {
    on_default_devices(|builder| builder, |devices| support::block_on(body(devices)));
}

pub async fn connect(
    [near, far]: &[Device; 2],
    fabrics: &[FabricKind],
) -> verbline::Result<[Connection; 2]> {
    let listener = far.listen((address(1), 0)).await?;
    let dialler = near.connection().fabrics(fabrics.iter().copied());
    try_join!(dialler.connect(listener.local_addr()), listener.accept()).map(Into::into)
}

pub fn set_port(card: usize, is_up: bool) {
    standin::raise(card, if is_up { IBV_EVENT_PORT_ACTIVE } else { IBV_EVENT_PORT_ERR } as u32, 1);
}

/// Passes messages until both ends are on `device`.
async fn settle_on(device: &str, [near, far]: &[Connection; 2]) -> Outcome {
    let sizes = mixed_sizes(1, 20, 100_000);
    loop {
        try_join!(transfer(near, far, &sizes), transfer(far, near, &sizes))?;
        if [near.path(), far.path()].iter().all(|path| path.is_up && path.device == device) {
            return Ok(());
        }
        pause(5).await;
    }
}

fn reasons(path: &Path) -> String {
    path.passed_over.iter().map(|it| format!("{}: {}. ", it.fabric, it.reason)).collect()
}

#[test]
fn one_listener_serves_shm_a_card_and_tcp_at_once() {
    on(async |[near, far]| {
        let listener = far.listen((address(1), 0)).await?;
        let clients =
            [(near.clone(), Shm), (Device::open("standin0")?, Verbs), (Device::open("net")?, Net)];
        let mut ends = Vec::new();
        for (device, fabric) in clients {
            let (client, server) =
                try_join!(device.connect(listener.local_addr()), listener.accept())?;
            assert_eq!([client.path().fabric, server.path().fabric], [fabric; 2]);
            ends.push((client, server));
        }
        let on_card = ends[1].1.path();
        assert_eq!((on_card.port, on_card.gid.map(|gid| gid.to_ip())), (Some(1), Some(address(1))));
        assert_eq!(reasons(&on_card), "shm: the peer lacks it, or may not use it. ");
        assert!(ends[2].0.path().to_string().contains("not verbs: this end lacks it"));
        // One buffer of the one pool goes out on all three.
        let shared = far.pool().copy_from_slice(&[7; 100_000]).await?.freeze();
        for (client, server) in &ends {
            server.send(shared.clone()).await?;
            assert!(client.recv().await?.ok_or("no message")? == shared[..]);
            transfer(client, server, &mixed_sizes(2, 100, 3 << 20)).await?;
        }
        Ok(())
    });
}

#[test]
fn the_counters_follow_a_connection_off_its_cards_and_back() {
    on(async |devices| {
        let ends = connect(devices, &[Verbs, Net]).await?;
        let home = ends[0].path().device;
        settle_on(&home, &ends).await?;
        standin::hold();
        ends[0].send_copy(b"lost").await?;
        ends[0].send_copy(b"lost too").await?;
        (0..2).for_each(|card| set_port(card, false));
        standin::release();
        assert!(ends[1].recv().await?.is_some() && ends[1].recv().await?.is_some());
        settle_on("net", &ends).await?;
        (0..2).for_each(|card| set_port(card, true));
        settle_on(&home, &ends).await?;

        let (own, paths) = (ends[0].counters(), devices[0].counters().paths);
        assert!(own.path_changes >= 2 && own.fallbacks == 1 && own.frames_resent >= 1, "{own:?}");
        let of = |device: &str| paths.iter().find(|path| path.device == device).unwrap();
        let (card, tcp) = (of(&home), of("net"));
        assert_eq!((card.connections, card.taken - card.left, card.fallbacks), (1, 1, 0));
        assert_eq!((tcp.connections, tcp.taken, tcp.left, tcp.fallbacks), (0, 1, 1, 1));
        assert!(tcp.bytes_sent > 0 && tcp.frames_resent == own.frames_resent, "{tcp:?}");
        assert_eq!(paths.iter().map(|path| path.bytes_sent).sum::<u64>(), own.bytes_sent);
        Ok(())
    });
}

/// Two callers, of whom one has bodies that go in pieces on TCP, while the cards come and go.
#[test]
fn calls_outlive_their_path() {
    on(async |devices| {
        let [near, far] = connect(devices, &[Verbs, Net]).await?;
        let client = Client::new(near);
        let serving = Server::new(async |request| Ok(request.into_body())).serve_connection(far);
        let is_done = || client.connection().counters().path_changes >= 4;
        let caller = async |len| {
            for serial in (0..).take_while(|_| !is_done()) {
                let body = support::pattern(serial, len);
                assert!(client.call_copy(0, &body).await? == body, "call {serial} of {len} bytes");
                let is_on_card = client.connection().path().fabric == Verbs;
                if len > 1000 {
                    let mut call = client.call_copy(0, &body);
                    assert!(futures::poll!(&mut call).is_pending());
                    (0..2).for_each(|card| set_port(card, !is_on_card));
                    assert!(call.await? == body);
                }
                pause(1).await;
            }
            Outcome::Ok(())
        };
        let calling = async { try_join!(caller(100), caller(3 << 20)).map(drop) };
        smol::future::or(calling, async { Ok(serving.await?) }).await
    });
}

#[test]
fn a_card_that_does_not_work_costs_a_fallback_unless_that_is_forbidden() {
    on(async |devices| {
        for function in [c"rdma_resolve_route", c"ibv_create_qp", c"rdma_connect", c"rdma_accept"] {
            standin::keep_failing(function, libc::EINVAL);
            let [near, far] = connect(devices, &[Verbs, Net]).await?;
            let path = near.path();
            assert!(
                path.fabric == Net && reasons(&path).contains("verbs: from standin1 to 127.77.0.2"),
                "{path}"
            );
            transfer(&near, &far, &[100]).await?;
            let refusal = connect(devices, &[Verbs]).await.map(drop).unwrap_err();
            assert!(refusal.to_string().contains("TCP may not be used"), "{refusal}");
        }
        standin::call_off();
        Ok(())
    });
}

#[test]
fn ends_with_no_fabric_in_common_are_told_so() {
    on(async |[near, far]| {
        let listener = far.connection().fabrics([Verbs]).listen((address(1), 0)).await?;
        let refused = near.connection().fabrics([Shm, Net]).connect(listener.local_addr()).await;
        assert_fails!(refused, Rejected, "takes only verbs");
        Ok(())
    });
}

#[test]
fn a_connection_moves_to_another_card_then_to_tcp_and_back_again() {
    on(async |devices| {
        let ends = connect(devices, &[Verbs, Net]).await?;
        settle_on("standin1", &ends).await?;
        for (card, is_up, device) in
            [(1, false, "standin0"), (0, false, "net"), (1, true, "standin1")]
        {
            set_port(card, is_up);
            settle_on(device, &ends).await?;
        }
        set_port(0, true);
        Ok(())
    });
}

#[test]
fn a_connection_and_its_listener_outlive_the_removal_of_every_card() {
    on(async |devices| {
        let listener = devices[1].listen((address(1), 0)).await?;
        let ends = connect(devices, &[Verbs, Net]).await?;
        for (card, device) in [(1, "standin0"), (0, "net")] {
            standin::remove(card);
            settle_on(device, &ends).await?;
        }
        let (near, far) = try_join!(devices[0].connect(listener.local_addr()), listener.accept())?;
        transfer(&near, &far, &[10, 100_000]).await
    });
}

fn turn(devices: &[Device]) {
    for poller in devices.iter().map(Device::poller) {
        poller.turn(64);
        // The turn after an arming also serves descriptors and timers.
        _ = poller.arm();
    }
}

/// What a fault is timed from.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    Connecting,
    Running,
    Leaving,
    Returning,
    Closing,
}

/// Runs a conversation turn by turn, and kills the paths on some cards `delay` turns after `moment`.
fn simulate(devices: &[Device; 2], fabrics: &[FabricKind], moment: Moment, delay: u64) -> Outcome {
    let mut random = fastrand::Rng::with_seed(delay);
    let sizes = mixed_sizes(delay, 30, 60_000);
    let strike = |cards: &[usize]| {
        cards.iter().for_each(|&card| [false, true].into_iter().for_each(|up| set_port(card, up)))
    };
    let (reached, has_struck) =
        (std::cell::Cell::new(Moment::Connecting), std::cell::Cell::new(false));
    let mut conversation = pin!(async {
        let [near, far] = connect(devices, fabrics).await?;
        reached.set(Moment::Running);
        let mut was_on_tcp = false;
        let talk = async {
            while {
                try_join!(transfer(&near, &far, &sizes), transfer(&far, &near, &sizes))?;
                !has_struck.get() && moment != Moment::Closing
            } {}
            Outcome::Ok(())
        };
        let watch = std::future::poll_fn(|_| {
            let path = near.path();
            if reached.get() == Moment::Running
                && matches!(moment, Moment::Leaving | Moment::Returning)
            {
                (0..2).for_each(|card| set_port(card, false));
                (0..2).for_each(|card| set_port(card, moment == Moment::Leaving));
                reached.set(Moment::Leaving);
            } else if was_on_tcp && (!path.is_up || path.fabric == Verbs) {
                // The whole change may fall within one poll.
                reached.set(Moment::Returning);
            }
            if path.is_up && path.fabric == Net && !std::mem::replace(&mut was_on_tcp, true) {
                (0..2).for_each(|card| set_port(card, true));
            }
            std::task::Poll::Pending
        });
        smol::future::or(talk, watch).await?;
        reached.set(Moment::Closing);
        let end = async |one: &Connection| {
            try_join!(
                support::send_patterns(one, &sizes).then(async |sent| {
                    sent?;
                    Ok(one.shutdown().await?)
                }),
                async {
                    support::expect_patterns(one, &sizes).await?;
                    assert!(one.recv().await?.is_none());
                    Outcome::Ok(())
                }
            )
        };
        try_join!(end(&near), end(&far)).map(drop)
    });
    let (start, mut left) = (Instant::now(), None);
    loop {
        if let Some(outcome) = conversation.as_mut().now_or_never() {
            return outcome
                .map_err(|error| format!("{delay} turns into {moment:?}: {error}").into());
        }
        assert!(
            start.elapsed() < Duration::from_secs(30),
            "it hangs {delay} turns into {moment:?}"
        );
        left = left.or((reached.get() == moment).then_some(delay)).map(|left| left.wrapping_sub(1));
        if left == Some(u64::MAX) {
            strike([&[0, 1][..], &[1]][random.usize(..2)]);
            has_struck.set(true);
        }
        // One end may be a step ahead of the other.
        turn(&devices[random.usize(..2)..][..1]);
    }
}

#[test]
fn paths_that_die_at_any_step_lose_double_and_reorder_nothing() {
    on_default_devices(DeviceBuilder::hosted, |devices| {
        use Moment::*;
        for (moment, steps) in
            [(Connecting, 16), (Running, 40), (Leaving, 16), (Returning, 16), (Closing, 40)]
        {
            (0..steps).try_for_each(|delay| simulate(devices, &[Verbs, Net], moment, delay))?;
        }
        // With no TCP to go to, each waits for a card.
        for moment in [Running, Leaving, Closing] {
            (0..30).step_by(3).try_for_each(|delay| simulate(devices, &[Verbs], moment, delay))?;
        }
        Ok(())
    });
}
