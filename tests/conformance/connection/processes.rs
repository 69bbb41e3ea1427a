//! A peer in another process, which exits, stands still or is killed.

use crate::support::*;
use rustix::process::{Signal, kill_process};
use std::time::Duration;
use verbline::Connection;

const TIMEOUT: Duration = Duration::from_secs(2);
const SIZES: [usize; 7] = [64, 64, 64, 300_000, 5000, 20_000, 1];

pub async fn accept(child: &mut Peer) -> Outcome<Connection> {
    if std::env::var_os("VERBLINE_STANDIN").is_some() {
        skip("the stand-in card does not reach other processes");
    }
    let ends = Ends::open();
    let address = ends.listen_address();
    let listener = ends.far.connection().peer_timeout(TIMEOUT).listen(address).await?;
    child.say(listener.local_addr())?;
    Ok(listener.accept().await?)
}

pub async fn connect(parent: &mut Peer) -> Outcome<Connection> {
    let address: String = parent.hear()?;
    Ok(open_device().connection().peer_timeout(TIMEOUT).connect(address).await?)
}

#[test]
fn a_process_may_exit_as_soon_as_it_has_closed() {
    in_two_processes(
        async |child| {
            let connection = accept(child).await?;
            connection.send_copy(b"never read").await.ok();
            child.expect_success()?;
            expect_patterns(&connection, &SIZES).await?;
            assert!(connection.recv().await?.is_none());
            Ok(())
        },
        async |parent| {
            let connection = connect(parent).await?;
            send_patterns(&connection, &SIZES).await?;
            connection.close().await?;
            std::process::exit(0)
        },
    );
}

#[test]
fn a_killed_peer_fails_every_pending_call() {
    in_two_processes(
        async |child| {
            let connection = accept(child).await?;
            expect_patterns(&connection, &SIZES).await?;
            let kill = async {
                pause(200).await;
                child.kill()
            };
            let send = async {
                loop {
                    if let Err(error) = connection.send_copy(&[0; 100_000]).await {
                        break (Err::<(), _>(error), connection.flush().await);
                    }
                }
            };
            let (received, (sent, flushed), killed) = futures::join!(connection.recv(), send, kill);
            assert_fails!(received, PeerLost);
            assert_fails!(sent, PeerLost);
            assert_fails!(flushed, PeerLost);
            killed
        },
        async |parent| {
            let connection = connect(parent).await?;
            send_patterns(&connection, &SIZES).await?;
            std::future::pending().await
        },
    );
}

#[test]
fn a_peer_that_stands_still_for_longer_than_the_timeout_is_not_taken_for_dead() {
    in_two_processes(
        async |child| {
            let connection = accept(child).await?;
            expect_patterns(&connection, &SIZES).await?;
            child.stop()?;
            pause(2500).await;
            let resume = async {
                pause(2500).await;
                Ok(kill_process(child.pid(), Signal::CONT)?)
            };
            futures::try_join!(send_patterns(&connection, &SIZES), resume)?;
            connection.close().await?;
            child.meet()?;
            child.expect_success()
        },
        async |parent| {
            let connection = connect(parent).await?;
            send_patterns(&connection, &SIZES).await?;
            expect_patterns(&connection, &SIZES).await?;
            assert!(connection.recv().await?.is_none());
            // An exit now could overtake the acknowledgement for which `close` waits.
            parent.meet()
        },
    );
}
