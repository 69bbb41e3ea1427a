//! What a send accepted is delivered however its sender lets go, or else the peer gets an error.

use crate::support::*;
use futures::{AsyncReadExt, AsyncWriteExt, SinkExt, StreamExt};
use std::{net::SocketAddr, time::Duration};
use verbline::{
    Connection, Device, ErrorKind, Wait,
    endpoint::{EndpointAddress, PeerEvent},
    queue::Rc,
    reactor::Spin,
};

/// A lone message, packed ones, and large ones that wait at the sender.
const SIZES: [usize; 7] = [8, 64, 64, 3000, 64 << 10, 100, 200_000];

#[derive(Clone, Copy)]
enum Leaving {
    /// Handles and device are dropped, and the process exits at once.
    Return,
    /// The process exits with all handles alive.
    Exit,
    /// They are dropped, with nothing left to turn the poller, and the process lives on.
    DropHosted,
    DropSpinning,
    /// Only the runtime that the device waits in is dropped.
    DropRuntime,
}

/// The sender's device, and the runtime that it depends on.
fn open(leaving: Leaving) -> Outcome<(Device, Option<tokio::runtime::Runtime>)> {
    let builder = near_builder();
    Ok(match leaving {
        Leaving::Return | Leaving::Exit => (builder.open()?, None),
        Leaving::DropHosted => (builder.hosted().wait(Wait::Spin).open()?, None),
        Leaving::DropSpinning => (builder.reactor(Spin::new()).open()?, None),
        #[cfg(feature = "tokio")]
        Leaving::DropRuntime => {
            let runtime = tokio::runtime::Runtime::new()?;
            let reactor = verbline::reactor::Tokio::new(runtime.handle().clone());
            (builder.reactor(reactor).open()?, Some(runtime))
        }
        #[cfg(not(feature = "tokio"))]
        Leaving::DropRuntime => skip("it needs the feature `tokio`"),
    })
}

fn with_child(
    parent: impl AsyncFnOnce(&mut Peer) -> Outcome,
    child: impl AsyncFnOnce(&mut Peer) -> Outcome,
) {
    if standin::is_in_use() {
        return skippable(|| skip("the stand-in card does not reach other processes"));
    }
    in_two_processes(parent, child);
}

/// Runs `send` in a child, which then leaves. `receive` calls `Peer::meet` before it reads, so all
/// that needs the reader is still at the sender by then.
fn across<H>(
    leaving: Leaving,
    receive: impl AsyncFnOnce(&Ends, &mut Peer) -> Outcome,
    send: impl AsyncFnOnce(&Device, &mut Peer) -> Outcome<H>,
) {
    let lives_on = !matches!(leaving, Leaving::Return | Leaving::Exit);
    with_child(
        async |child| {
            receive(&Ends::open(), child).await?;
            if lives_on {
                child.meet()?;
            }
            child.expect_success()
        },
        async |parent| {
            let (device, runtime) = open(leaving)?;
            let mut handles = Some((send(&device, parent).await?, device));
            drop(runtime);
            if !matches!(leaving, Leaving::Exit | Leaving::DropRuntime) {
                handles = None;
            }
            parent.say('.')?;
            if lives_on {
                parent.hear::<char>()?;
                parent.meet()?;
            }
            std::mem::forget(handles);
            std::process::exit(0)
        },
    );
}

/// Gives the child time to be well into leaving.
async fn await_leaving(child: &mut Peer) -> Outcome {
    child.hear::<char>()?;
    // A child that has exited already hears nothing.
    _ = child.say('.');
    pause(50).await;
    Ok(())
}

async fn accept(ends: &Ends, child: &mut Peer) -> Outcome<Connection> {
    let listener = ends.far.listen(ends.listen_address()).await?;
    child.say(listener.local_addr())?;
    let connection = listener.accept().await?;
    await_leaving(child).await?;
    Ok(connection)
}

async fn dial(device: &Device, parent: &mut Peer) -> Outcome<Connection> {
    Ok(device.connect(parent.hear::<SocketAddr>()?).await?)
}

fn a_connection_delivers(leaving: Leaving) {
    across(
        leaving,
        async |ends, child| {
            let connection = accept(ends, child).await?;
            expect_patterns(&connection, &SIZES).await?;
            assert!(connection.recv().await?.is_none());
            Ok(())
        },
        async |device, parent| {
            let connection = dial(device, parent).await?;
            send_patterns(&connection, &SIZES).await?;
            let (sender, receiver) = connection.split();
            // With the runtime alone gone, the stream still needs an end.
            Ok((Some(sender).filter(|_| !matches!(leaving, Leaving::DropRuntime)), receiver))
        },
    );
}

fn a_byte_stream_delivers(leaving: Leaving) {
    let bytes = pattern(1, 100_000);
    across(
        leaving,
        async |ends, child| {
            let mut got = vec![0; bytes.len()];
            accept(ends, child).await?.into_byte_stream().read_exact(&mut got).await?;
            assert!(got == bytes);
            Ok(())
        },
        async |device, parent| {
            let mut stream = dial(device, parent).await?.into_byte_stream();
            stream.write_all(&bytes).await?;
            stream.flush().await?;
            Ok(stream)
        },
    );
}

fn an_endpoint_delivers(leaving: Leaving) {
    across(
        leaving,
        async |ends, child| {
            let endpoint = ends.far.endpoint().build()?;
            child.say(endpoint.address())?;
            await_leaving(child).await?;
            for (serial, len) in SIZES.into_iter().enumerate() {
                assert!(endpoint.recv(1).await?[..] == pattern(serial as u64, len));
            }
            Ok(())
        },
        async |device, parent| {
            let endpoint = device.endpoint().build()?;
            let peer = endpoint.peer(&parent.hear::<EndpointAddress>()?)?;
            for (serial, len) in SIZES.into_iter().enumerate() {
                endpoint.send_copy(peer, 1, &pattern(serial as u64, len)).await?;
            }
            Ok(endpoint)
        },
    );
}

fn a_sink_delivers(leaving: Leaving) {
    const COUNT: usize = 24;
    across(
        leaving,
        async |ends, child| {
            // Most of the messages find no receive until the reader begins.
            let pair = ends.builders::<Rc>().1.receive_ring(64).receive_depth(4).build()?;
            child.say(pair.address())?;
            pair.connect(&child.hear()?).await?;
            child.meet()?;
            await_leaving(child).await?;
            for serial in 0..COUNT {
                assert_eq!(serial_of(&pair.recv().await?), serial);
            }
            Ok(())
        },
        async |device, parent| {
            let address = parent.hear()?;
            let pair = device.queue_pair::<Rc>().build()?;
            parent.say(pair.address())?;
            pair.connect(&address).await?;
            parent.meet()?;
            let mut sink = pair.sink();
            for serial in 0..COUNT {
                sink.feed(numbered(device.pool(), serial).await?).await?;
            }
            Ok(sink)
        },
    );
}

macro_rules! however_it_leaves {
    ($($test:ident),+) => {$(
        mod $test {
            use super::Leaving::*;
            #[test] fn when_main_returns() { super::$test(Return) }
            #[test] fn when_the_process_exits() { super::$test(Exit) }
            #[test] fn when_a_hosted_device_is_dropped() { super::$test(DropHosted) }
            #[test] fn when_a_device_without_reactor_is_dropped() { super::$test(DropSpinning) }
            #[test] fn when_the_runtime_is_dropped() { super::$test(DropRuntime) }
        }
    )+};
}
however_it_leaves!(
    a_connection_delivers,
    a_byte_stream_delivers,
    an_endpoint_delivers,
    a_sink_delivers
);

const TIMEOUT: Duration = Duration::from_secs(2);

/// Leaves `count` messages of 4 KiB queued.
async fn flood(device: &Device, parent: &mut Peer, count: usize) -> Outcome<Connection> {
    let settings = device.connection().peer_timeout(TIMEOUT);
    let connection = settings.connect(parent.hear::<SocketAddr>()?).await?;
    send_patterns(&connection, &vec![4096; count]).await?;
    Ok(connection)
}

async fn accept_patiently(ends: &Ends, child: &mut Peer, depth: usize) -> Outcome<Connection> {
    let settings = ends.far.connection().peer_timeout(TIMEOUT).receive_depth(depth);
    let listener = settings.listen(ends.listen_address()).await?;
    child.say(listener.local_addr())?;
    let connection = listener.accept().await?;
    await_leaving(child).await?;
    Ok(connection)
}

#[test]
fn an_exit_outwaits_its_timeout_while_the_peer_reads_slowly() {
    across(
        Leaving::Exit,
        async |ends, child| {
            let connection = accept_patiently(ends, child, 8).await?;
            for serial in 0..16 {
                // No credit goes back for the first few.
                pause(if serial < 4 { 700 } else { 0 }).await;
                assert!(connection.recv().await?.ok_or("an early end")? == pattern(serial, 4096));
            }
            assert!(connection.recv().await?.is_none());
            Ok(())
        },
        async |device, parent| flood(device, parent, 16).await,
    );
}

#[test]
fn an_exit_gives_up_on_a_connection_that_is_not_read_and_its_peer_gets_an_error() {
    with_child(
        async |child| {
            let connection = accept_patiently(&Ends::open(), child, 1).await?;
            child.expect_success()?;
            let outcomes: Vec<_> = connection.messages().collect().await;
            let (last, first) = outcomes.split_last().ok_or("nothing came")?;
            assert!(first.len() < 16 && first.iter().all(Result::is_ok));
            assert_eq!(last.as_ref().err().map(|error| error.kind()), Some(ErrorKind::PeerLost));
            Ok(())
        },
        async |parent| {
            let _connection = flood(&open_device(), parent, 16).await?;
            parent.say('.')?;
            std::process::exit(0)
        },
    );
}

#[test]
fn an_endpoint_that_gives_up_with_a_message_undelivered_says_no_goodbye() {
    run(async {
        needs(Feature::Datagrams);
        let ends = Ends::open();
        let sender = ends.near.endpoint().peer_timeout(TIMEOUT).build()?;
        let receiver = ends.far.endpoint().build()?;
        let (mut events, peer) = (receiver.events(), sender.peer(receiver.address())?);
        sender.send_copy(peer, 1, &[1; 64 << 10]).await?;
        drop(sender);
        assert!(matches!(events.next().await, Some(PeerEvent::Seen(_))));
        assert!(matches!(events.next().await, Some(PeerEvent::Lost(_))));
        Ok(())
    });
}
