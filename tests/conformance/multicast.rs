//! Joining, hearing and leaving multicast groups.

use crate::support::*;
use std::net::Ipv4Addr;
use verbline::{Device, queue::*};

fn ends() -> Ends {
    Ends::open().require("multicast", |has| has.multicast).clone()
}

fn member_on(device: &Device) -> Outcome<QueuePair<Ud>> {
    Ok(device.queue_pair().receive_ring(1024).receive_depth(32).build()?)
}

async fn announce(sender: &QueuePair<Ud>, to: &AddressHandle, serial: usize) -> Outcome {
    sender.send_to(numbered(sender.device().pool(), serial).await?, to).await?;
    Ok(())
}

/// Shows that `listener` has heard nothing: its next message is one sent to it alone.
async fn expect_silence(sender: &QueuePair<Ud>, listener: &QueuePair<Ud>) -> Outcome {
    pause(20).await;
    announce(sender, &sender.address_handle(&listener.address()).await?, 777).await?;
    assert_eq!(serial_of(&listener.recv().await?), 777);
    Ok(())
}

#[test]
fn every_member_hears_each_datagram_once_and_so_does_its_sender() {
    run(async {
        let (ends, group) = (ends(), new_group());
        let members = [member_on(&ends.near)?, member_on(&ends.far)?, member_on(&ends.far)?];
        let joined = futures::future::try_join_all(members.iter().map(|ud| ud.join(group))).await?;
        assert!(joined[0].group().gid().is_multicast());
        for serial in 0..10 {
            announce(&members[0], joined[0].address_handle(), serial).await?;
        }
        for member in &members {
            for serial in 0..10 {
                let datagram = member.recv().await?;
                assert_eq!(serial_of(&datagram), serial);
                assert_eq!(datagram.source().number(), members[0].address().number());
            }
            expect_silence(&members[0], member).await?;
        }
        Ok(())
    });
}

#[test]
fn a_send_only_member_is_heard_and_answered_but_does_not_hear() {
    run(async {
        let (ends, group) = (ends(), new_group());
        let (sender, listener) = (member_on(&ends.near)?, member_on(&ends.far)?);
        let (sending, _listening) =
            (sender.join_send_only(group).await?, listener.join(group).await?);
        announce(&sender, sending.address_handle(), 1).await?;
        let datagram = listener.recv().await?;
        assert_eq!(serial_of(&datagram), 1);
        announce(&listener, &listener.address_handle(datagram.source()).await?, 2).await?;
        assert_eq!(serial_of(&sender.recv().await?), 2);
        expect_silence(&listener, &sender).await
    });
}

#[test]
fn dropping_the_last_membership_leaves_that_group_alone() {
    run(async {
        let (ends, left, kept) = (ends(), new_group(), new_group());
        let (sender, listener) = (member_on(&ends.near)?, member_on(&ends.far)?);
        let (to_left, to_kept) =
            (sender.join_send_only(left).await?, sender.join_send_only(kept).await?);
        let (first, second) = (listener.join(left).await?, listener.join(left).await?);
        let _kept = listener.join(kept).await?;
        drop(first);
        announce(&sender, to_left.address_handle(), 1).await?;
        assert_eq!(serial_of(&listener.recv().await?), 1);

        drop(second);
        announce(&sender, to_left.address_handle(), 2).await?;
        announce(&sender, to_kept.address_handle(), 3).await?;
        assert_eq!(serial_of(&listener.recv().await?), 3);
        expect_silence(&sender, &listener).await
    });
}

#[test]
fn a_queue_pair_attaches_to_a_group_that_another_joined() {
    run(async {
        let (ends, group) = (ends(), new_group());
        let (sender, joiner) = (member_on(&ends.near)?, member_on(&ends.far)?);
        let (sending, joined) = (sender.join_send_only(group).await?, joiner.join(group).await?);
        let listener = member_on(&ends.far)?;
        let attached = listener.attach(joined.group().gid(), joined.group().lid()).await?;
        announce(&sender, sending.address_handle(), 1).await?;
        assert_eq!(serial_of(&listener.recv().await?), 1);

        drop(attached);
        announce(&sender, sending.address_handle(), 2).await?;
        assert_eq!([serial_of(&joiner.recv().await?), serial_of(&joiner.recv().await?)], [1, 2]);
        expect_silence(&sender, &listener).await
    });
}

#[test]
fn a_membership_outlasts_a_reset_and_the_queue_pairs_other_handles() {
    run(async {
        let (ends, group) = (ends(), new_group());
        let member = member_on(&ends.near)?;
        let joined = member.join(group).await?;
        member.reset().await?;
        announce(&member, joined.address_handle(), 1).await?;
        assert_eq!(serial_of(&member.recv().await?), 1);
        drop(member);
        drop(joined);
        ends.all_buffers_return().await;
        Ok(())
    });
}

#[test]
fn joining_needs_the_capability_and_a_multicast_address() {
    run(async {
        needs(Feature::Datagrams);
        let member = member_on(&open_device())?;
        let joined = member.join(Ipv4Addr::LOCALHOST.into()).await;
        if member.device().capabilities().multicast {
            assert_fails!(joined, InvalidAddress, "127.0.0.1 is not a multicast address");
        } else {
            assert_fails!(joined, Unsupported, "multicast");
        }
        Ok(())
    });
}
