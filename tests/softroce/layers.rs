//! A cable that is cut or pulled and a device that is removed, under every layer at once.

use crate::{
    machine::{Program, execute, impair, in_own_process, new_cable, new_impairable_cable, run},
    support::{Ends, Outcome, Temper, converse},
};
use futures::StreamExt;
use verbline::{ErrorKind, info::DeviceEvent};

/// The ends of a new cable, and their interfaces.
async fn new_ends(number: u8) -> Outcome<(Ends, [String; 2])> {
    let [near, far] = new_cable(number).await?;
    Ok((Ends { near: near.device, far: far.device }, [near.interface, far.interface]))
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn a_fallen_port_fails_every_queue_pair_and_serves_them_again_once_it_is_up() {
    run(async {
        let (ends, [_, interface]) = new_ends(50).await?;
        let streams = [ends.near.events(), ends.far.events()];
        let fall = async || execute(&format!("ip link set {interface} down")).await;
        ends.strike(fall, ErrorKind::PortDown, "down").await?;
        execute(&format!("ip link set {interface} up")).await;
        for mut events in streams {
            while !matches!(events.next().await.ok_or("no event")?, DeviceEvent::PortDown(1)) {}
            while !matches!(events.next().await.ok_or("no event")?, DeviceEvent::PortActive(1)) {}
        }
        // A fall can leave Soft-RoCE's QP1 in the error state, and rdma_cm with it.
        let layers: Vec<_> = ends.layers().into_iter().filter(|layer| !layer.listens()).collect();
        converse(&ends.sides(&layers, Temper::Patient).await?).await
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn a_cut_path_loses_the_peer_on_every_layer() {
    run(async {
        let cable = new_impairable_cable(51).await?;
        let ends = Ends { near: cable[0].device.clone(), far: cable[1].device.clone() };
        ends.cut_off(async || impair(&cable[..1], "loss 100%").await).await
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn a_removed_device_fails_every_layer_and_is_let_go() {
    if !in_own_process(0) {
        return;
    }
    run(async {
        let (ends, _) = new_ends(52).await?;
        let (line, mut removal) = (format!("rdma link delete {}", ends.far.name()), None);
        let remove = async || removal = Some(Program::start(&line));
        ends.strike(remove, ErrorKind::DeviceFailed, "removed").await?;
        drop(ends);
        // It waits for the last descriptor, queue and registration.
        removal.ok_or("no removal")?.finish().await;
        Ok(())
    });
}
