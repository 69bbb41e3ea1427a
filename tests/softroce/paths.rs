//! The path that a connection takes on the kernel's verbs, and links and addresses that come and go.

use crate::{
    machine::{End, FAR, execute, in_own_process, ip, new_cable, run},
    support::{Outcome, block_on_long, mixed_sizes, pattern, pause, transfer},
};
use futures::try_join;
use std::{
    cell::Cell,
    net::IpAddr,
    time::{Duration, Instant},
};
use verbline::{
    Connection, Device,
    info::FabricKind::{self, Net, Shm, Verbs},
    queue::Rc,
};

async fn connect(
    near: &Device,
    far: &Device,
    ip: IpAddr,
    fabrics: &[FabricKind],
) -> Outcome<[Connection; 2]> {
    let listener = far.listen((ip, 0)).await?;
    let dialler = near.connection().fabrics(fabrics.iter().copied());
    Ok(try_join!(dialler.connect(listener.local_addr()), listener.accept())?.into())
}

/// Call it first in a test that has a process of its own.
#[allow(unsafe_code)]
fn forget_the_named_device() {
    // SAFETY: no other thread reads the environment.
    unsafe { std::env::remove_var("VERBLINE_DEVICE") };
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn one_server_serves_shm_a_card_and_tcp_at_once() {
    if !in_own_process(0) {
        return;
    }
    forget_the_named_device();
    run(async {
        let listener = Device::open_default()?.listen((ip(FAR[0]), 0)).await?;
        let clients = [
            (Device::open_default()?, Shm),
            (Device::open("rxe0")?, Verbs),
            (Device::open("net")?, Net),
        ];
        let mut ends = Vec::new();
        for (device, fabric) in clients {
            let (client, server) =
                try_join!(device.connect(listener.local_addr()), listener.accept())?;
            // Under emulation the first connection may be so slow that it begins on TCP.
            while client.path().fabric != fabric || server.path().fabric != fabric {
                pause(50).await;
            }
            println!("{}", server.path());
            ends.push((client, server));
        }
        assert_eq!(ends[1].1.path().gid.map(|gid| gid.to_ip()), Some(ip(FAR[0])));
        let sizes = mixed_sizes(3, 50, 200_000);
        let both_ways = async |(client, server): &(_, _)| {
            try_join!(transfer(client, server, &sizes), transfer(server, client, &sizes))
        };
        futures::future::try_join_all(ends.iter().map(both_ways)).await.map(drop)
    });
}

/// Streams checked messages each way until `is_over`, and says how many.
async fn converse([near, far]: &[Connection; 2], is_over: &Cell<bool>) -> Outcome<usize> {
    let mut rounds = 0;
    while !is_over.get() {
        let sizes = mixed_sizes(rounds, 20, 40_000);
        let outcome = try_join!(transfer(near, far, &sizes), transfer(far, near, &sizes));
        outcome.map_err(|error| format!("on {}: {error}", near.path()))?;
        pause(20).await;
        rounds += 1;
    }
    Ok(rounds as usize * 40)
}

/// `VERBLINE_TEST_FLAP_SECONDS` makes it a soak.
#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn connections_and_endpoints_outlive_links_that_flap() {
    if !in_own_process(0) {
        return;
    }
    forget_the_named_device();
    let seconds = std::env::var("VERBLINE_TEST_FLAP_SECONDS").map_or(0, |it| it.parse().unwrap());
    let length = Duration::from_secs(seconds);
    let test = async {
        let ([near, far], is_over) = (new_cable(53).await?, Cell::new(false));
        let on_card = connect(&near.device, &far.device, far.ip, &[Verbs]).await?;
        let on_any =
            connect(&Device::open_default()?, &Device::open_default()?, far.ip, &[Verbs, Net])
                .await?;
        let (from, to) = (near.device.endpoint().build()?, far.device.endpoint().build()?);
        let peer = from.peer(to.address())?;
        let tagged = async {
            let mut serial = 0;
            while !is_over.get() {
                let message = pattern(serial, [64, 3000, 40_000][serial as usize % 3]);
                from.send_copy(peer, 1, &message).await?;
                assert!(*to.recv(1).await? == message, "message {serial}");
                serial += 1;
                pause(20).await;
            }
            Outcome::Ok(serial)
        };
        let flap = async {
            let (end, mut random, mut flaps) =
                (Instant::now() + length, fastrand::Rng::with_seed(1), 0);
            while flaps < 2 || Instant::now() < end {
                while on_any[0].path().fabric != Verbs || !on_card[0].path().is_up {
                    pause(50).await;
                }
                pause(random.u64(200..2000)).await;
                let End { interface, .. } = [&near, &far][flaps % 2];
                execute(&format!("ip link set {interface} down")).await;
                pause(if flaps < 2 { 1000 } else { random.u64(..1500) }).await;
                execute(&format!("ip link set {interface} up")).await;
                flaps += 1;
            }
            is_over.set(true);
            Ok(flaps)
        };
        let counts =
            try_join!(flap, converse(&on_card, &is_over), converse(&on_any, &is_over), tagged)?;
        println!("flaps, and messages on one card, on any path and of an endpoint: {counts:?}");
        while on_any.iter().any(|end| !end.path().is_up || end.path().fabric != Verbs) {
            pause(50).await;
        }
        Outcome::Ok(())
    };
    block_on_long(length, test).unwrap();
}

async fn change_address(verb: &str, end: &End, address: &str) {
    execute(&format!("ip address {verb} {address} dev {}", end.interface)).await;
    // The kernel changes the GID table in its own time.
    pause(300).await;
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn large_messages_take_the_address_that_was_dialled() {
    run(async {
        let [near, far] = new_cable(54).await?;
        change_address("add", &near, "203.0.113.201/30").await;
        change_address("add", &far, "203.0.113.202/30").await;
        execute(&format!(
            "ip neighbour replace {} lladdr 02:00:00:00:00:01 dev {}",
            far.ip, near.interface
        ))
        .await;
        let (near, far) = (Device::open(near.device.name())?, Device::open(far.device.name())?);
        let [from, to] = connect(&near, &far, ip("203.0.113.202"), &[Verbs]).await?;
        transfer(&from, &to, &[64, 64 << 10]).await
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn an_address_that_was_removed_and_added_again_works() {
    run(async {
        let [near, far] = new_cable(55).await?;
        // A passing address takes the old place in the GID table, so the first returns to a new one.
        let (own, passing) = (&*format!("{}/30", near.ip), "203.0.113.205/30");
        for (verb, address) in [("del", own), ("add", passing), ("add", own), ("del", passing)] {
            change_address(verb, &near, address).await;
        }
        let [from, to] = connect(&near.device, &far.device, far.ip, &[Verbs]).await?;
        transfer(&from, &to, &[64, 64 << 10]).await?;
        let pair = |end: &End| end.device.queue_pair::<Rc>().receive_ring(64).build();
        let pairs = [pair(&near)?, pair(&far)?];
        let addresses = pairs.each_ref().map(|pair| pair.address());
        try_join!(pairs[0].connect(&addresses[1]), pairs[1].connect(&addresses[0]))?;
        Ok(crate::machine::exchange(&pairs).await?)
    });
}
