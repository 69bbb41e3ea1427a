//! A ping-pong on two RC queue pairs. The server answers in the buffer that the device filled.

use futures::{executor::block_on, try_join};
use std::time::Instant;
use verbline::{
    Device, Result,
    address::QueuePairAddress,
    queue::{QueuePair, Rc},
};

mod support;

const ROUNDS: u32 = 1000;

fn main() -> std::process::ExitCode {
    support::exit_code(block_on(run()))
}

async fn run() -> Result<()> {
    let device = Device::open_default()?;
    let builder = device.queue_pair::<Rc>().receive_ring(64);
    let (client, server) = (builder.build()?, builder.build()?);

    // Between two programs, each address goes over as text, through any channel.
    let text = server.address().to_string();
    client.connect(&text.parse::<QueuePairAddress>()?).await?;
    server.connect(&client.address()).await?;

    let start = Instant::now();
    try_join!(ping(&client), pong(&server))?;
    println!("{:?} a round trip on {}", start.elapsed() / ROUNDS, device.name());
    Ok(())
}

async fn ping(pair: &QueuePair<Rc>) -> Result<()> {
    let mut ball = pair.device().pool().alloc(64).await?;
    for round in 0..ROUNDS {
        ball.clear();
        ball.extend_from_slice(&round.to_le_bytes());
        // The send owns the buffer until the device is done with it, and then gives it back.
        ball = pair.send(ball).await?;
        assert_eq!(*pair.recv().await?, ball);
    }
    Ok(())
}

async fn pong(pair: &QueuePair<Rc>) -> Result<()> {
    for _ in 0..ROUNDS {
        let message = pair.recv().await?;
        pair.send(message.into_buffers()).await?;
    }
    Ok(())
}
