//! Choosing devices and GIDs by IP address, on a host with two devices.

use crate::machine::{FAR, NEAR, connect, exchange, ip, receiver, run};
use crate::support::assert_fails;
use verbline::{
    Device,
    info::GidKind,
    queue::{CmListener, ConnectOptions, Rc},
};

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn the_list_shows_each_gid_with_its_kind_and_interface() {
    run(async {
        let devices = Device::list().devices;
        let port = &devices.iter().find(|device| device.name == "rxe1").unwrap().ports[0];
        for far in FAR {
            let entry = port.gids.iter().find(|entry| entry.gid.to_ip() == ip(far)).unwrap();
            assert_eq!((entry.kind, entry.interface.as_deref()), (GidKind::RoceV2, Some("veth1")));
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn a_device_starts_from_its_ipv4_gid_unless_given_an_address() {
    run(async {
        let source = |device: Device| receiver(&device).map(|pair| pair.address().gid().to_ip());
        let builder = || Device::builder().name("rxe0");
        assert_eq!(source(builder().open()?)?, ip(NEAR[0]));
        assert_eq!(source(builder().address(ip(NEAR[1])).open()?)?, ip(NEAR[1]));
        assert_fails!(builder().address(ip(FAR[0])).open(), NotFound, NEAR[0],);
        assert_fails!(builder().gid_index(9).open(), NotFound, "index 9");
        assert_fails!(builder().port(2).open(), NotFound, "no port 2");
        Ok(())
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn rdma_cm_connects_either_device_to_either_over_ipv4_and_ipv6() {
    run(async {
        let ends = [(Device::open("rxe0")?, NEAR), (Device::open("rxe1")?, FAR)];
        for (client, sources) in &ends {
            for (server, addresses) in &ends {
                for (source, address) in sources.iter().zip(addresses) {
                    let pairs = connect(client, server, ip(address)).await?;
                    assert_eq!(pairs[1].peer_address().unwrap().gid().to_ip(), ip(source));
                    exchange(&pairs).await?;
                }
            }
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn a_loopback_listener_serves_its_own_device_and_no_other() {
    run(async {
        let (near, far) = (Device::open("rxe0")?, Device::open("rxe1")?);
        for loopback in ["127.0.0.1", "::1"] {
            exchange(&connect(&far, &far, ip(loopback)).await?).await?;
        }
        let listener = CmListener::<Rc>::bind(&far, "127.0.0.1:0").await?;
        assert_fails!(dial(&near, &listener, FAR[0]).await, Rejected, FAR[0]);
        Ok(())
    });
}

/// Dials the listener's port at `address`. The request must not reach the program.
async fn dial(
    client: &Device,
    listener: &CmListener<Rc>,
    address: &str,
) -> verbline::Result<Vec<u8>> {
    let (pair, address) = (receiver(client)?, (ip(address), listener.local_addr().port()));
    let listening = async { panic!("it came: {:?}", listener.accept().await) };
    smol::future::or(pair.connect_to(address, &ConnectOptions::new()), listening).await
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn another_devices_address_is_refused_in_plain_words() {
    run(async {
        let (near, far) = (Device::open("rxe0")?, Device::open("rxe1")?);
        let bound = CmListener::<Rc>::bind(&near, (ip(FAR[0]), 0)).await;
        assert_fails!(bound, InvalidAddress, "belongs to rxe1");
        let listener = CmListener::<Rc>::bind(&far, "0.0.0.0:0").await?;
        assert_fails!(dial(&far, &listener, NEAR[0]).await, Rejected, "another RDMA device");
        let dialled = receiver(&near)?.connect_to((ip(FAR[0]), 9), &ConnectOptions::new()).await;
        assert_fails!(dialled, Rejected, "nothing listens", "another fabric");
        Ok(())
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn queue_pairs_on_different_ip_versions_are_told_so() {
    run(async {
        let far = Device::builder().name("rxe1").address(ip(FAR[1])).open()?;
        let connected = receiver(&Device::open("rxe0")?)?.connect(&receiver(&far)?.address()).await;
        assert_fails!(connected, InvalidAddress, "one IP version");
        Ok(())
    });
}
