//! What the tests of the library on the stand-in share.

use crate::standin;
use futures::{executor::block_on, future::try_join};
use std::{
    net::{IpAddr, Ipv4Addr},
    time::{Duration, Instant},
};
use verbline::{
    Connection, Device, DeviceBuilder, Result, Wait,
    memory::Buffer,
    queue::{Connected, QueuePair, QueuePairBuilder, Rc},
};

pub const WITH_RC: &[&str] = &["infiniband", "roce", "small"];
pub const EVERY_CARD: &[&str] = &["infiniband", "roce", "small", "datagram", "efa"];
/// Too long to go inline.
pub const LONG: usize = 1000;

pub fn address(card: u8) -> IpAddr {
    Ipv4Addr::new(127, 77, 0, card + 1).into()
}

/// The default pool keeps within the user's locked-memory limit, but the stand-in locks nothing.
pub fn roomy() -> DeviceBuilder {
    Device::builder().pool_limit(4 << 30)
}

/// They sleep whenever they wait, so that a missed event is a hang.
pub fn open() -> Result<[Device; 2]> {
    let open = |card| {
        let builder = roomy().name(format!("standin{card}")).wait(Wait::Sleep);
        if standin::hides_addresses() { builder.address(address(card)) } else { builder }.open()
    };
    let [near, far] = standin::cards();
    Ok([open(near)?, open(far)?])
}

/// Runs `body` on the two cards of each profile, and checks that it leaves nothing behind.
pub fn on(profiles: &[&str], body: impl AsyncFn(&Device, &Device) -> Result<()>) {
    standin::on(profiles, || {
        let devices = open().unwrap();
        block_on(body(&devices[0], &devices[1])).unwrap();
        eventually("every buffer is back", || is_unused(&devices));
        drop(devices);
        eventually("every object is destroyed", || standin::live_objects() == 0);
    });
}

pub fn is_unused(devices: &[Device]) -> bool {
    devices.iter().all(|device| device.pool().usage().in_use == 0)
}

/// Waits for what the pollers finish in the background.
pub fn eventually(claim: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "it never came true that {claim}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

pub async fn connect<T: Connected>(
    a: QueuePairBuilder<T>,
    b: QueuePairBuilder<T>,
) -> Result<[QueuePair<T>; 2]> {
    let (a, b) = (a.build()?, b.build()?);
    try_join(a.connect(&b.address()), b.connect(&a.address())).await?;
    Ok([a, b])
}

/// The dialling and the accepting end of a connection between two cards.
pub async fn connection(a: &Device, b: &Device) -> Result<[Connection; 2]> {
    let listener = b.listen((address(standin::cards()[1]), 0)).await?;
    try_join(a.connect(listener.local_addr()), listener.accept()).await.map(Into::into)
}

pub fn with_ring(device: &Device) -> QueuePairBuilder<Rc> {
    device.queue_pair().receive_ring(LONG).receive_depth(4)
}

pub fn message(device: &Device, byte: u8) -> Result<Buffer> {
    let mut buffer = device.pool().try_alloc(LONG)?;
    buffer.resize(LONG, byte);
    Ok(buffer)
}

/// Messages filled with 0, 1, 2 and so on.
pub fn messages(device: &Device, count: u8) -> Result<Vec<Buffer>> {
    (0..count).map(|byte| message(device, byte)).collect()
}

/// Sends one message, and checks that it arrives.
pub async fn exchange(from: &QueuePair<Rc>, to: &QueuePair<Rc>) -> Result<()> {
    from.send(message(from.device(), 9)?).await?;
    assert_eq!(to.recv().await?[..], [9; LONG]);
    Ok(())
}
