//! The IP addresses and ports of listeners and of their callers.

use crate::support::*;
use futures::try_join;
use std::{
    collections::HashSet,
    net::{IpAddr, Ipv4Addr},
};

#[test]
fn a_port_in_use_is_named_whichever_listener_has_the_wildcard() {
    run(async {
        let ends = Ends::open();
        let (own, any) = (ends.far_ip(), IpAddr::from(Ipv4Addr::UNSPECIFIED));
        for (first, second) in [(any, any), (own, any), (any, own), (own, own)] {
            let listener = ends.far.listen((first, 0)).await?;
            let port = listener.local_addr().port();
            assert_fails!(ends.far.listen((second, port)).await, AddressInUse);
        }
        Ok(())
    });
}

#[test]
fn each_caller_has_an_address_of_its_own_that_both_ends_agree_on() {
    run(async {
        let ends = Ends::open();
        let listener = ends.far.listen(ends.listen_address()).await?;
        let (mut seen, mut held) = (HashSet::new(), Vec::new());
        for _ in 0..3 {
            let (client, server) =
                try_join!(ends.near.connect(listener.local_addr()), listener.accept())?;
            let address = server.peer_addr().ok_or("no address")?;
            assert_eq!(client.local_addr(), Some(address));
            assert!(address.port() != 0 && seen.insert(address), "{address}");
            held.push((client, server));
        }
        Ok(())
    });
}
