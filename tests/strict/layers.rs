//! A port that falls and a card that is removed, under every layer at once.

use crate::sys::ibv_event_type::*;
use crate::{
    rig::*,
    standin,
    support::{self, Ends, Outcome, Temper, assert_fails, converse},
};
use futures::StreamExt;
use verbline::{Device, ErrorKind, endpoint::PeerEvent, info::DeviceEvent};

/// Nothing may be left behind; see [`on`].
fn on_ends(profiles: &[&str], body: impl AsyncFn(&Ends) -> Outcome) {
    on(profiles, async |near, far| {
        support::run(body(&Ends { near: near.clone(), far: far.clone() }));
        Ok(())
    });
}

#[test]
fn a_port_that_falls_fails_every_queue_pair_and_serves_them_again_when_it_is_up() {
    on_ends(EVERY_CARD, async |ends| {
        let mut events = ends.far.events();
        let fall = async || standin::raise(1, IBV_EVENT_PORT_ERR as u32, 1);
        ends.strike(fall, ErrorKind::PortDown, "down").await?;
        standin::raise(1, IBV_EVENT_PORT_ACTIVE as u32, 1);
        while !matches!(events.next().await.ok_or("no event")?, DeviceEvent::PortActive(1)) {}
        converse(&ends.sides(&ends.layers(), Temper::Patient).await?).await
    });
}

#[test]
fn connections_and_endpoints_finish_their_work_when_a_fallen_port_is_up_again() {
    on_ends(EVERY_CARD, async |ends| {
        let layers: Vec<_> =
            ends.layers().into_iter().filter(|it| it.outlives_its_port()).collect();
        let sides = ends.sides(&layers, Temper::Patient).await?;
        for card in [0, 1] {
            standin::raise(card, IBV_EVENT_PORT_ERR as u32, 1);
            let rise = async {
                support::pause(300).await;
                standin::raise(card, IBV_EVENT_PORT_ACTIVE as u32, 1);
            };
            futures::join!(converse(&sides), rise).0?;
        }
        Ok(())
    });
}

#[test]
fn a_removed_card_fails_every_layer() {
    on_ends(EVERY_CARD, async |ends| {
        ends.strike(async || standin::remove(1), ErrorKind::DeviceFailed, "standin1").await
    });
}

#[test]
fn a_removed_card_fails_a_listener_and_every_new_handle() {
    on_ends(&["roce"], async |ends| {
        let listener = ends.far.listen(ends.listen_address()).await?;
        let (accepted, ()) = futures::join!(listener.accept(), async { standin::remove(1) });
        assert_fails!(accepted, DeviceFailed);
        assert_fails!(ends.far.listen(ends.listen_address()).await, DeviceFailed);
        assert_fails!(ends.far.connect((address(0), 7)).await, DeviceFailed);
        assert_fails!(ends.far.endpoint().build(), DeviceFailed);
        assert_fails!(ends.far.mad_agent().build(), DeviceFailed);
        Ok(())
    });
}

#[test]
fn a_peer_whose_port_falls_is_lost_on_every_layer() {
    on_ends(&["roce"], async |ends| {
        ends.cut_off(async || standin::raise(1, IBV_EVENT_PORT_ERR as u32, 1)).await
    });
}

#[test]
fn a_dropped_endpoint_says_goodbye_although_the_card_is_slow_and_its_device_is_dropped_too() {
    on_ends(&["roce"], async |ends| {
        let device = Device::open(ends.near.name())?;
        let (leaving, staying) = (device.endpoint().build()?, ends.far.endpoint().build()?);
        let mut events = staying.events();
        leaving.ping(leaving.peer(staying.address())?).await?;
        standin::hold();
        drop((leaving, device));
        standin::release();
        assert!(matches!(events.next().await, Some(PeerEvent::Seen(_))));
        assert!(matches!(events.next().await, Some(PeerEvent::SaidGoodbye(_))));
        Ok(())
    });
}
