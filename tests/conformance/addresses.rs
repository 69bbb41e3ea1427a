//! Addresses travel as text, and through serde.

use crate::{settings::echo, support::*};
use verbline::address::QueuePairAddress;

on_each_transport!(an_address_that_went_through_text_reaches_its_queue_pair);

async fn an_address_that_went_through_text_reaches_its_queue_pair<T: Tested>() -> Outcome {
    needs(Feature::ConnectByAddress);
    let (near, far) = Ends::open().builders::<T>();
    let (near, far) = (near.receive_ring(8).build()?, far.receive_ring(8).build()?);
    let to_far: QueuePairAddress = far.address().to_string().parse()?;
    let to_near: QueuePairAddress = format!("{}\n", near.address()).parse()?;
    assert_eq!((to_near, to_far), (near.address(), far.address()));
    assert_eq!(to_far.fabric(), far.device().fabric());
    let routes = futures::try_join!(T::route(&near, &to_far), T::route(&far, &to_near))?;
    echo(&End { pair: near, route: routes.0 }, &End { pair: far, route: routes.1 }).await
}

#[cfg(feature = "serde")]
#[test]
fn serde_carries_addresses_as_their_text() -> Outcome {
    use verbline::{
        address::Gid,
        memory::{Access, RemoteWindow},
    };

    let device = open_device();
    let address = any_address(&device)?;
    let window = device.pool().open_window(device.pool().register(vec![0u8; 8])?, Access::READ)?;
    let all = (address, address.gid(), window.remote());
    let json = serde_json::to_string(&all)?;
    assert_eq!(json, format!(r#"["{}","{}","{}"]"#, all.0, all.1, all.2));
    assert_eq!(serde_json::from_str::<(QueuePairAddress, Gid, RemoteWindow)>(&json)?, all);

    let error = serde_json::from_str::<RemoteWindow>(r#""window2:0:0:0""#).unwrap_err();
    assert!(error.to_string().contains("not a remote window"), "{error}");
    Ok(())
}
