//! What sets each family of cards apart does no harm.

use crate::sys::ibv_event_type::{IBV_EVENT_PORT_ACTIVE, IBV_EVENT_PORT_ERR};
use crate::{
    rig::*,
    standin,
    support::{self, assert_fails, link, mixed_sizes, pause, transfer},
};
use futures::{future::try_join_all, try_join};
use verbline::{
    Device, Result,
    address::{RemoteAddress, RemoteKey},
    memory::{Access, RemoteWindow},
    queue::{Datagram, Message, QueuePair, Rc, Ud},
};

const WITH_RC: &[&str] = &["mana", "irdma-roce", "irdma", "erdma", "chelsio", "siw"];

async fn linked(a: &Device, b: &Device) -> Result<[QueuePair<Rc>; 2]> {
    let (near, far) = link(with_ring(a).build()?, with_ring(b).build()?).await?;
    Ok([near.pair, far.pair])
}

#[test]
fn a_connection_carries_messages_of_every_size_on_each_family() {
    on(&[WITH_RC, &["partitioned", "container"]].concat(), async |a, b| {
        let [near, far] = connection(a, b).await?;
        let sizes = [(0..200).collect(), mixed_sizes(1, 60, 300_000)].concat();
        try_join!(transfer(&near, &far, &sizes), transfer(&far, &near, &sizes)).unwrap();
        // Lone messages go unsignalled where the card copies them.
        for byte in 0..50 {
            near.send_copy(&[byte; 16]).await?;
            drop(message(a, !byte)?);
            assert_eq!(far.recv().await?.unwrap()[..], [byte; 16]);
        }
        try_join!(near.shutdown(), far.shutdown())?;
        assert_eq!(standin::overruns(), 0);
        Ok(())
    });
}

#[test]
fn efa_gets_each_buffer_back_only_with_its_own_completion() {
    standin::on(&["efa"], || {
        let device = Device::builder().name("standin0").poll_batch(1).hosted().open().unwrap();
        let run = async {
            let (pair, peer) = (device.queue_pair::<Ud>(), device.queue_pair::<Ud>());
            let (pair, peer) = (pair.build()?, peer.receive_ring(LONG).build()?);
            let to = pair.address_handle(&peer.address()).await?;
            standin::hold();
            let sends: Vec<_> =
                messages(&device, 8)?.into_iter().map(|it| pair.send_to(it, &to)).collect();
            device.poller().turn(1);
            standin::release();
            for send in sends {
                // The card says so if this comes before the completion.
                send.await?.fill(0xff);
            }
            for byte in 0..8 {
                assert_eq!(peer.recv().await?[..], [byte; LONG]);
            }
            Result::<()>::Ok(())
        };
        device.poller().block_on(run).unwrap();
    });
}

#[test]
fn efa_sends_a_solicited_datagram_as_a_plain_one() {
    on(&["efa"], async |a, b| {
        let (pair, peer) = (a.queue_pair::<Ud>(), b.queue_pair::<Ud>().receive_ring(LONG));
        let (pair, peer) = (pair.build()?, peer.build()?);
        let to = pair.address_handle(&peer.address()).await?;
        pair.post(Datagram::new(message(a, 1)?, &to).solicited()).await?;
        assert_eq!(peer.recv().await?[..], [1; LONG]);
        Ok(())
    });
}

#[test]
fn mana_hears_of_every_receive_of_a_deep_ring() {
    on(&["mana"], async |a, b| {
        let deep = b.queue_pair::<Rc>().receive_ring(8).receive_depth(1024);
        let [pair, peer] = connect(a.queue_pair(), deep).await?;
        pair.post_batch(vec![(); 1024]).await?;
        for _ in 0..1024 {
            assert!(peer.recv().await?.is_empty());
        }
        Ok(())
    });
}

#[test]
fn a_full_queue_of_reads_lands_on_each_family() {
    on(WITH_RC, async |a, b| {
        let [pair, _peer] = linked(a, b).await?;
        let window = b.pool().open_window(message(b, 4)?, Access::READ)?;
        standin::hold();
        let reads = (0..300).map(|_| Ok(pair.read(message(a, 0)?, window.remote())));
        let reads = reads.collect::<Result<Vec<_>>>()?;
        a.poller().turn(1);
        standin::release();
        assert!(try_join_all(reads).await?.iter().all(|buffer| buffer[..] == [4; LONG]));
        Ok(())
    });
}

#[test]
fn empty_reads_and_writes_need_no_key_on_each_family() {
    on(WITH_RC, async |a, b| {
        let [pair, peer] = linked(a, b).await?;
        let nowhere = RemoteWindow::new(RemoteAddress::new(0), 0, RemoteKey::new(0));
        pair.write((), nowhere).await?;
        assert!(pair.read(message(a, 0)?, nowhere).await?.is_empty());
        exchange(&pair, &peer).await
    });
}

#[test]
fn a_read_does_not_end_with_the_send_that_overtook_it() {
    on(&["siw"], async |a, b| {
        let [pair, _peer] = linked(a, b).await?;
        let window = b.pool().open_window(message(b, 4)?, Access::READ)?;
        standin::cut(1, true);
        let mut read = std::pin::pin!(pair.read(message(a, 0)?, window.remote()));
        let send = pair.send(message(a, 1)?);
        pause(30).await;
        assert!(support::poll_once(&mut read).is_pending());
        standin::cut(1, false);
        assert_eq!(try_join!(read, send)?.0[..], [4; LONG]);
        Ok(())
    });
}

#[test]
fn immediate_data_is_refused_where_it_is_missing_and_the_queue_pair_lives() {
    on(&["irdma", "chelsio", "siw"], async |a, b| {
        let [pair, peer] = linked(a, b).await?;
        assert_fails!(pair.post(Message::new(()).immediate(1)).await, Unsupported, "immediate");
        exchange(&pair, &peer).await
    });
}

#[test]
fn a_queue_pair_is_as_new_after_a_reset_on_each_family() {
    on(WITH_RC, async |a, b| {
        let [pair, _peer] = linked(a, b).await?;
        pair.reset().await?;
        let (near, far) = link(pair, with_ring(b).build()?).await?;
        exchange(&near, &far).await?;
        exchange(&far, &near).await
    });
}

#[test]
fn an_endpoint_on_irdma_keeps_its_address_when_its_port_falls() {
    on(&["irdma-roce"], async |a, b| {
        let (near, far) = (a.endpoint().build()?, b.endpoint().build()?);
        let to_far = near.peer(far.address())?;
        for round in 0..2 {
            let send = async { Ok(near.send(to_far, 7, message(a, round)?).await?) };
            assert_eq!(try_join!(send, far.recv(7))?.1[..], [round; LONG]);
            standin::raise(1, IBV_EVENT_PORT_ERR as u32, 1);
            pause(30).await;
            standin::raise(1, IBV_EVENT_PORT_ACTIVE as u32, 1);
        }
        Ok(())
    });
}
