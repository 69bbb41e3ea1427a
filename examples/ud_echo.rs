//! An echo server on one UD queue pair, which answers any number of clients at their source address.

use futures::{FutureExt, executor::block_on, future::try_join_all, select};
use std::{convert::Infallible, time::Duration};
use verbline::{
    Device, Result,
    address::{Mtu, QueuePairAddress},
    queue::{QueuePair, Ud},
};

mod support;

fn main() -> std::process::ExitCode {
    support::exit_code(block_on(run()))
}

async fn run() -> Result<()> {
    let device = Device::open_default()?;
    let server = device.queue_pair::<Ud>().receive_ring(Mtu::MAX.bytes()).build()?;
    let clients = ["ant", "bee", "cricket"].map(|name| greet(&device, server.address(), name));
    select! {
        failure = serve(&server).fuse() => match failure? {},
        greeted = try_join_all(clients).fuse() => greeted.map(drop),
    }
}

async fn serve(pair: &QueuePair<Ud>) -> Result<Infallible> {
    loop {
        let datagram = pair.recv().await?;
        // Handles are cached, so only a port's first datagram asks the device for one.
        let sender = pair.address_handle(datagram.source()).await?;
        pair.send_to(datagram.into_buffers(), &sender).await?;
    }
}

async fn greet(device: &Device, server: QueuePairAddress, name: &str) -> Result<()> {
    let pair = device.queue_pair::<Ud>().receive_ring(Mtu::MAX.bytes()).receive_depth(4).build()?;
    let server = pair.address_handle(&server).await?;
    let greeting = device.pool().copy_from_slice(name.as_bytes()).await?.freeze();
    // Datagrams may be lost, so it asks until it hears. Giving up on a receive loses nothing.
    let echo = loop {
        pair.send_to(greeting.clone(), &server).await?;
        select! {
            echo = pair.recv().fuse() => break echo?,
            _ = FutureExt::fuse(smol::Timer::after(Duration::from_secs(1))) => {}
        }
    };
    assert_eq!(*echo, greeting);
    println!("{name} heard itself from {}", echo.source());
    Ok(())
}
