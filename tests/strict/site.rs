//! A site's settings reach every queue pair of a device, from the code or from the environment.

use crate::{
    rig::*,
    standin,
    support::{self, assert_fails, transfer},
};
use futures::try_join;
use verbline::{Device, DeviceBuilder, Result, address::PKey};

fn set(variables: &[(&str, &str)]) {
    for (name, value) in variables {
        // SAFETY: the test has a process of its own, in which no other thread reads the environment.
        unsafe { std::env::set_var(name, value) };
    }
}

/// How a connection with its bulk queue pairs, and two endpoints, are set up.
fn setup_of(set: impl Fn(DeviceBuilder) -> DeviceBuilder) -> standin::Setup {
    let open = |card| set(roomy().name(format!("standin{card}")).address(address(card)));
    let run = async {
        let (a, b) = (open(0).open()?, open(1).open()?);
        let [near, far] = connection(&a, &b).await?;
        transfer(&near, &far, &[100_000]).await.unwrap();
        if !a.capabilities().unreliable_datagram {
            return Ok(standin::setup());
        }
        let (near, far) = (a.endpoint().build()?, b.endpoint().build()?);
        try_join!(near.send_copy(near.peer(far.address())?, 0, &[1; 100_000]), far.recv(0))?;
        Result::<_>::Ok(standin::setup())
    };
    support::block_on(run).unwrap()
}

#[test]
fn all_traffic_takes_the_partition_and_the_service_level_of_the_environment() {
    standin::on(&["partitioned"], || {
        set(&[("VERBLINE_PKEY", "0x8002"), ("VERBLINE_SERVICE_LEVEL", "5")]);
        let setup = setup_of(|builder| builder);
        // One end is a limited member.
        assert_eq!((setup.partition, setup.service_level), (2, 5));
        assert!(setup.queue_pairs >= 8, "{setup:?}");
    });
}

#[test]
fn the_code_wins_over_the_environment_and_its_traffic_class_is_also_the_tos() {
    standin::on(&["roce", "siw"], || {
        set(&[("VERBLINE_TRAFFIC_CLASS", "4"), ("VERBLINE_GID_INDEX", "1")]);
        let setup = setup_of(|builder| builder.traffic_class(106));
        assert_eq!(setup.type_of_service, 106);
        assert!(setup.traffic_class == 106 || standin::hides_addresses(), "{setup:?}");
    });
}

#[test]
fn the_environment_picks_the_cards_the_port_and_the_gid() {
    standin::on(&["several"], || {
        set(&[("VERBLINE_CARDS", "standin3,standin1"), ("VERBLINE_GID_INDEX", "14")]);
        let device = Device::open_default().unwrap();
        assert_eq!((device.name(), device.gid_index()), ("standin3", 14));
        assert_fails!(
            Device::builder().cards(["standin9"]).open(),
            NotFound,
            "standin9",
            "standin2"
        );
        assert_eq!(Device::open("shm").unwrap().gid_index(), 0);
    });
    standin::on(&["infiniband"], || {
        set(&[("VERBLINE_DEVICE_PORT", "2")]);
        assert_eq!(Device::open_default().unwrap().port(), 2);
    });
}

#[test]
fn a_setting_that_no_card_meets_is_an_error_that_names_it() {
    standin::on(&["partitioned"], || {
        let in_third = Device::builder().pkey(PKey::new(0x8003));
        assert_fails!(in_third.name("standin1").open(), NotFound, "no P_Key 0x8003", "0x8001");
        assert_fails!(Device::builder().service_level(16).open(), InvalidInput, "0 to 15");
        set(&[("VERBLINE_PKEY", "0x8009")]);
        assert_fails!(Device::open_default(), NotFound, "no P_Key", "VERBLINE_PKEY=0x8009");
        set(&[("VERBLINE_SL", "3")]);
        assert_fails!(Device::open("shm"), InvalidInput, "VERBLINE_SERVICE_LEVEL");
    });
}
