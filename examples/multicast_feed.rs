//! A feed of numbered ticks to a multicast group. Subscribers notice a lost tick by its number.

use bytes::{Buf, BufMut};
use futures::{SinkExt, TryStreamExt, executor::block_on, try_join};
use std::net::{IpAddr, Ipv4Addr};
use verbline::{
    Device, Result,
    address::Mtu,
    queue::{AddressHandle, Datagram, QueuePair, Ud},
};

mod support;

const TICKS: u32 = 50;

fn main() -> std::process::ExitCode {
    support::exit_code(block_on(run()))
}

async fn run() -> Result<()> {
    // Each run has a group of its own, so that two at once do not hear each other.
    let [.., high, low] = std::process::id().to_be_bytes();
    let group = IpAddr::from(Ipv4Addr::new(239, 77, high, low));
    let device = Device::open_default()?;

    let subscriber = device.queue_pair::<Ud>().receive_ring(Mtu::MAX.bytes()).receive_depth(64);
    let (first, second) = (subscriber.build()?, subscriber.build()?);
    // Dropping a membership leaves the group.
    let _memberships = try_join!(first.join(group), second.join(group))?;

    let publisher = device.queue_pair::<Ud>().build()?;
    let sending = publisher.join_send_only(group).await?;

    let ((), first, second) =
        try_join!(publish(&publisher, sending.address_handle()), follow(&first), follow(&second))?;
    println!("of {TICKS} ticks to {group}, the subscribers missed {first} and {second}");
    Ok(())
}

async fn publish(pair: &QueuePair<Ud>, group: &AddressHandle) -> Result<()> {
    // A sink does not wait for each send, so ticks share doorbells.
    let mut sink = pair.sink();
    for number in 1..=TICKS {
        let mut tick = pair.device().pool().alloc(4).await?;
        tick.put_u32(number);
        sink.feed(Datagram::new(tick, group)).await?;
    }
    sink.flush().await
}

/// Reads up to the last tick, and tells how many were missed.
async fn follow(pair: &QueuePair<Ud>) -> Result<u32> {
    let (mut ticks, mut latest, mut missed) = (pair.messages(), 0, 0);
    while latest < TICKS
        && let Some(mut tick) = ticks.try_next().await?
    {
        // Anyone may send to a group, so a datagram need not be a new tick.
        if let Some(number) = tick.try_get_u32().ok().filter(|&number| number > latest) {
            missed += number - latest - 1;
            latest = number;
        }
    }
    Ok(missed)
}
