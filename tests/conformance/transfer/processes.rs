//! A peer in another process, which stands still or is killed.

use super::has_rails;
use crate::{
    connection::processes::{accept, connect},
    support::*,
};
use rustix::process::{Signal, kill_process};
use std::time::Duration;
use verbline::{
    Connection,
    transfer::{Access, Ended, Lease, Pages, Region, Ticket},
};

const LEN: usize = 1 << 20;

/// Each end lends the first half of a region, and gets the other's ticket.
async fn lend_to_each_other(connection: &Connection) -> Outcome<(Region, Lease, Ticket)> {
    let region = connection.device().alloc_region(2 * LEN)?;
    region.bytes_mut(LEN..).await?.fill(1);
    let lease = connection.lend(&region, ..LEN, Access::READ | Access::WRITE).await?;
    connection.send_copy(&lease.ticket().to_bytes()).await?;
    let ticket = Ticket::from_bytes(&connection.recv().await?.ok_or("no ticket")?)?;
    while has_rails(connection) && connection.rails().iter().all(|rail| rail.bytes == 0) {
        connection.write(&ticket, &region, &Pages::contiguous(LEN..LEN + 100_000, 0)?).await?;
    }
    Ok((region, lease, ticket))
}

fn endless() -> verbline::Result<Pages> {
    Pages::numbered(LEN, vec![1; 1 << 17], vec![0; 1 << 17])
}

/// Writes until its lease is reclaimed, and then waits for the end.
async fn keep_writing(parent: &mut Peer) -> Outcome {
    let connection = connect(parent).await?;
    let (region, _lease, ticket) = lend_to_each_other(&connection).await?;
    connection.write(&ticket, &region, &Pages::contiguous(LEN..2 * LEN, 0)?).notify(1).await?;
    assert_fails!(connection.write(&ticket, &region, &endless()?).await, RemoteAccess);
    connection.send_copy(b"refused").await?;
    Ok(connection.recv().await.map(drop)?)
}

#[test]
fn a_stopped_peer_holds_up_no_reclaim_no_deadline_and_no_region() {
    in_two_processes(
        async |child| {
            let connection = accept(child).await?;
            let (region, lease, ticket) = lend_to_each_other(&connection).await?;
            connection.notification().await?;
            child.stop()?;
            let limit = Duration::from_millis(20);
            let mut write = connection.write(&ticket, &region, &endless()?).timeout(limit);
            assert_fails!((&mut write).await, TimedOut);
            assert_fails!(
                connection.read(&ticket, &region, &endless()?).timeout(limit).await,
                TimedOut
            );
            lease.reclaim().await;
            region.bytes_mut(..).await?.fill(0);

            kill_process(child.pid(), Signal::CONT)?;
            assert_eq!(write.cancel().await?, Ended::Cancelled);
            assert_eq!(connection.recv().await?.ok_or("no message")?, b"refused");
            assert!(region.bytes(..).await?.iter().all(|&byte| byte == 0));
            connection.close().await?;
            child.expect_success()
        },
        keep_writing,
    );
}

#[test]
fn a_killed_peer_fails_its_transfers_and_frees_their_regions() {
    in_two_processes(
        async |child| {
            let connection = accept(child).await?;
            let (region, lease, ticket) = lend_to_each_other(&connection).await?;
            connection.notification().await?;
            let mut write = connection.write(&ticket, &region, &endless()?);
            assert!(poll_once(&mut write).is_pending());
            child.kill()?;
            assert_fails!(write.await, PeerLost);
            assert_fails!(connection.notification().await, PeerLost);
            lease.reclaim().await;
            region.bytes_mut(..).await?.fill(0);
            assert_fails!(connection.lend(&region, .., Access::READ).await, PeerLost);
            Ok(())
        },
        keep_writing,
    );
}
