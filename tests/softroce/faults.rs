//! Cables, addresses and devices that go away with work in flight.

use crate::machine::{
    Program, connect, exchange, execute, impair, in_own_process, ip, new_cable,
    new_impairable_cable, receiver, run,
};
use crate::support::{Outcome, assert_fails, pause};
use futures::{StreamExt, future::join_all, join};
use verbline::{
    Device, DeviceEvents, Error, ErrorKind,
    address::Gid,
    info::{DeviceEvent, PortState},
    queue::{CmListener, ConnectOptions, QueuePair, Rc},
};

async fn await_event(events: &mut DeviceEvents, wanted: impl Fn(&DeviceEvent) -> bool) {
    while !wanted(&events.next().await.expect("the stream ended")) {}
}

/// Runs `fault` with a receive and many sends outstanding. Each must fail as `kind`, with its
/// buffer, except the few sends that the peer's ring takes.
async fn interrupt(
    pair: &QueuePair<Rc>,
    fault: impl Future<Output = ()>,
    kind: ErrorKind,
    words: &str,
) -> Outcome {
    const RING: usize = 8;
    let mut sends = Vec::new();
    for index in 0..40 {
        sends.push(pair.send(pair.device().pool().copy_from_slice(&[index; 200]).await?));
    }
    let (sent, received, ()) = join!(join_all(sends), pair.recv(), fault);
    let check = |error: &Error| {
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}")
    };
    check(&received.unwrap_err());
    for (index, outcome) in sent.into_iter().enumerate().skip(RING) {
        let (error, buffer) = outcome.unwrap_err().into_parts();
        check(&error);
        assert_eq!(buffer, [index as u8; 200]);
    }
    Ok(())
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn a_fallen_port_ends_its_work_and_serves_again_once_it_is_up() {
    run(async {
        let [near, far] = new_cable(1).await?;
        let mut streams = [near.device.events(), near.device.events(), far.device.events()];
        let idle = near.device.pool().usage().in_use;
        let pairs = [receiver(&near.device)?, receiver(&far.device)?];
        let join_up = async || {
            pairs[0].connect(&pairs[1].address()).await?;
            pairs[1].connect(&pairs[0].address()).await?;
            exchange(&pairs).await
        };
        join_up().await?;

        let down = format!("ip link set {} down", near.interface);
        interrupt(&pairs[0], execute(&down), ErrorKind::PortDown, "went down").await?;
        for events in &mut streams {
            await_event(events, |event| matches!(event, DeviceEvent::PortDown(1))).await;
        }
        assert_eq!(near.device.ports()?[0].state, PortState::Down);
        assert_fails!(receiver(&near.device), PortDown, "is down");
        assert_fails!(Device::open(near.device.name()), PortDown, "cable");

        execute(&format!("ip link set {} up", near.interface)).await;
        for events in &mut streams {
            await_event(events, |event| matches!(event, DeviceEvent::PortActive(1))).await;
        }
        for pair in &pairs {
            pair.reset().await?;
        }
        join_up().await?;
        pairs[0].abort().await;
        drop(pairs);
        assert_eq!(near.device.pool().usage().in_use, idle);
        Ok(())
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn a_cut_path_ends_its_work_as_a_lost_peer() {
    run(async {
        let cable @ [near, far] = &new_impairable_cable(2).await?;
        let pairs = connect(&near.device, &far.device, far.ip).await?;
        exchange(&pairs).await?;
        impair(&cable[..1], "loss 100%").await;
        interrupt(&pairs[0], async {}, ErrorKind::PeerLost, "does not answer").await
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn a_removed_device_ends_all_that_waits_on_it_and_is_let_go() {
    // The removal waits for every process that has the device open, even if only to list it.
    if !in_own_process(0) {
        return;
    }
    run(async {
        let [near, far] = new_cable(3).await?;
        let pairs = connect(&near.device, &far.device, far.ip).await?;
        let listener = CmListener::<Rc>::bind(&near.device, (near.ip, 0)).await?;
        let sibling = Device::builder().open_sibling(&near.device)?;
        let streams = [near.device.events(), sibling.events()];
        let mut removal = None;
        let remove = async {
            removal = Some(Program::start(&format!("rdma link delete {}", near.device.name())))
        };
        interrupt(&pairs[0], remove, ErrorKind::DeviceFailed, "removed").await?;

        assert_fails!(listener.accept().await, DeviceFailed, "removed");
        assert_fails!(receiver(&near.device), DeviceFailed, "removed");
        for events in streams {
            let events: Vec<_> = events.collect().await;
            assert!(matches!(events.last(), Some(DeviceEvent::DeviceFailed(_))), "{events:?}");
        }
        drop((pairs, listener, sibling, near));
        removal.unwrap().finish().await;
        Ok(())
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn a_new_address_is_announced_and_can_be_used() {
    run(async {
        let [near, far] = new_cable(4).await?;
        let (mut events, added) = (far.device.events(), ip("198.51.100.254"));
        execute(&format!("ip address add {added}/32 dev {}", far.interface)).await;
        while !far.device.ports()?[0].gids.iter().any(|entry| entry.gid.to_ip() == added) {
            pause(50).await;
        }
        await_event(&mut events, |event| matches!(event, DeviceEvent::PortChanged(1))).await;
        Ok(exchange(&connect(&near.device, &far.device, added).await?).await?)
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn waiting_for_an_absent_host_holds_up_no_other_work() {
    run(async {
        let (near, far) = (Device::open("rxe0")?, Device::open("rxe1")?);
        let (busy, absent) = (connect(&near, &far, ip("192.0.2.2")).await?, ip("192.0.2.99"));
        let (by_address, by_ip, options) =
            (receiver(&near)?, receiver(&near)?, ConnectOptions::new());
        let own = by_address.address();
        let peer =
            verbline::address::QueuePairAddress::new(own.lid(), Gid::from(absent), own.number());
        let mut failing = std::pin::pin!(async {
            join!(by_address.connect(&peer), by_ip.connect_to((absent, 7), &options))
        });
        // A call that blocked would have ended by the time it returned.
        assert!(futures::poll!(&mut failing).is_pending());
        exchange(&busy).await?;
        let (by_address, by_ip) = failing.await;
        assert_fails!(by_address, PeerLost, "cannot reach 192.0.2.99");
        let error = by_ip.unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::PeerLost), "{error:?}");
        Ok(())
    });
}
