//! Workers on endpoints of their own report to one collector, which picks messages by their tags.
//! It needs only datagrams, so it runs on every device.

use bytes::Buf;
use futures::{executor::block_on, future::try_join_all, try_join};
use verbline::{
    Device, Endpoint, Result,
    endpoint::{EndpointAddress, Filter},
};

const NAME: u64 = 1;
const SQUARE: u64 = 2;
const WORKERS: [&str; 3] = ["ant", "bee", "cricket"];

fn main() -> Result<()> {
    let device = Device::open_default()?;
    let collector = device.endpoint().build()?;
    let workers = (2..).zip(WORKERS).map(|(n, name)| work(&device, collector.address(), name, n));
    let (sum, _) = block_on(async { try_join!(collect(&collector), try_join_all(workers)) })?;
    assert_eq!(sum, 4 + 9 + 16);
    block_on(collector.close())
}

async fn work(device: &Device, collector: &EndpointAddress, name: &str, n: u64) -> Result<()> {
    let endpoint = device.endpoint().receive_depth(16).build()?;
    let collector = endpoint.peer(collector)?;
    endpoint.send_copy(collector, NAME, name.as_bytes()).await?;
    endpoint.send_copy(collector, SQUARE, &(n * n).to_be_bytes()).await?;
    endpoint.close().await
}

async fn collect(endpoint: &Endpoint) -> Result<u64> {
    let mut sum = 0;
    for _ in WORKERS {
        // The name came first, and waits until a receive asks for its tag.
        let mut square = endpoint.recv(SQUARE).await?;
        let name = endpoint.recv(Filter::tag(NAME).source(square.source())).await?;
        let square = square.get_u64();
        println!("{} says {square}", String::from_utf8_lossy(&name));
        sum += square;
    }
    Ok(sum)
}
