//! What only UD has: many peers, sources to reply to, and Q_Keys.

use crate::support::*;
use verbline::{address::QKey, queue::*};

fn require_sources(ends: &Ends) {
    ends.require("source addresses", |has| has.datagram_sources);
}

#[test]
fn a_source_can_be_answered_only_where_the_device_says_so() {
    run(async {
        let (near, far) = Ends::open().rings::<Ud>().await?;
        near.tell(()).await?;
        let sender = far.address_handle(far.recv().await?.source()).await;
        if far.device().capabilities().datagram_sources {
            far.send_to((), &sender?).await?;
            near.recv().await?;
        } else {
            assert_fails!(sender, Unsupported, "a datagram's source");
        }
        Ok(())
    });
}

#[test]
fn a_server_replies_to_each_source() {
    run(async {
        let ends = Ends::open();
        require_sources(&ends);
        let server = ends.far.queue_pair::<Ud>().receive_ring(64).build()?;
        let mut clients = Vec::new();
        for serial in 0..8 {
            let device = if serial % 2 == 0 { &ends.near } else { &ends.far };
            let client = device.queue_pair::<Ud>().receive_ring(64).receive_depth(2).build()?;
            let to = client.address_handle(&server.address()).await?;
            client.send_to(numbered(device.pool(), serial).await?, &to).await?;
            clients.push(client);
        }
        for _ in &clients {
            let request = server.recv().await?;
            assert_eq!(request.source().number(), clients[serial_of(&request)].address().number());
            let back = server.address_handle(request.source()).await?;
            server.send_to(request.into_buffers(), &back).await?;
        }
        for (serial, client) in clients.iter().enumerate() {
            assert_eq!(serial_of(&client.recv().await?), serial);
        }
        Ok(())
    });
}

#[test]
fn a_receive_into_the_callers_buffer_has_the_source_but_not_the_grh() {
    run(async {
        let ends = Ends::open();
        require_sources(&ends);
        let (near, far) = ends.link::<Ud>(|near| near.receive_ring(5), |far| far).await?;
        let receive = far.recv_into(far.pool().alloc(5).await?);
        near.tell(near.pool().copy_from_slice(b"exact").await?).await?;
        let request = receive.await?;
        assert_eq!(*request, b"exact");
        let back = far.address_handle(request.source()).await?;
        far.send_to(request.into_buffers(), &back).await?;
        assert_eq!(*near.recv().await?, b"exact");
        Ok(())
    });
}

#[test]
fn one_batch_goes_to_several_peers() {
    run(async {
        needs(Feature::Datagrams);
        let ends = Ends::open();
        let sender = ends.near.queue_pair::<Ud>().build()?;
        let (mut peers, mut handles, mut batch) = (Vec::new(), Vec::new(), Vec::new());
        for device in [&ends.far, &ends.far, &ends.near] {
            let peer = device.queue_pair::<Ud>().receive_ring(8).build()?;
            handles.push(sender.address_handle(&peer.address()).await?);
            peers.push(peer);
        }
        for serial in 0..30 {
            batch.push(Datagram::new(
                numbered(ends.near.pool(), serial).await?,
                &handles[serial % 3],
            ));
        }
        // Each datagram keeps its own handle alive.
        drop(handles);
        sender.post_batch(batch).await?;
        for serial in 0..30 {
            assert_eq!(serial_of(&peers[serial % 3].recv().await?), serial);
        }
        Ok(())
    });
}

#[test]
fn a_datagram_with_the_wrong_qkey_is_dropped() {
    run(async {
        let (near, far) = Ends::open()
            .link::<Ud>(|near| near, |far| far.qkey(QKey::new(0x1111)).receive_ring(8))
            .await?;
        assert_eq!(far.address().qkey(), QKey::new(0x1111));
        let wrong = near.address_handle(&far.address().with_qkey(QKey::new(0x2222))).await?;
        near.send_to(numbered(near.pool(), 1).await?, &wrong).await?;
        near.tell(numbered(near.pool(), 2).await?).await?;
        assert_eq!(serial_of(&far.recv().await?), 2);
        Ok(())
    });
}

#[test]
fn a_datagram_to_a_peer_that_is_gone_harms_nothing() {
    run(async {
        let ends = Ends::open();
        let (near, far) = ends.rings::<Ud>().await?;
        let gone = ends.far.queue_pair::<Ud>().build()?;
        let nowhere = near.address_handle(&gone.address()).await?;
        drop(gone);
        for _ in 0..3 {
            near.send_to((), &nowhere).await?;
        }
        crate::settings::echo(&near, &far).await
    });
}

#[test]
fn a_peer_that_does_not_read_never_holds_up_the_sender() {
    run(async {
        let ring = |far: QueuePairBuilder<Ud>| far.receive_ring(1000).receive_depth(4);
        let (near, far) = Ends::open().link(|near| near, ring).await?;
        let payload = patterned(near.pool(), 1, 1000).await?.freeze();
        near.tell_each(vec![payload.clone(); scaled(2000)]).await?;
        assert_eq!(*far.recv().await?, payload);
        assert!(far.pool().usage().in_use <= 5 * 1280, "{:?}", far.pool());
        Ok(())
    });
}
