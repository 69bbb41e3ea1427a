//! verbline on `rxe0` against rdma-core's `rping`, `udaddy` and `mckey` on `rxe1`.

use crate::machine::{FAR, NEAR, Program, ip, receiver, run};
use crate::support::pause;
use verbline::{
    Device, ErrorKind, Result,
    address::{RemoteAddress, RemoteKey},
    memory::{Access, RemoteWindow},
    queue::{CmListener, ConnectOptions, Datagram, QueuePair, Rc, Ud},
};

const ROUNDS: usize = 5;
const SIZE: usize = 100;

/// `rxe0`, unless the machine has siw in its place.
fn near_device() -> Result<Device> {
    Device::open(&std::env::var("VERBLINE_DEVICE").unwrap_or_else(|_| "rxe0".into()))
}

/// Tries again until the other program listens.
async fn once_listening<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    loop {
        match attempt().await {
            Err(error) if error.kind() == ErrorKind::Rejected => pause(50).await,
            outcome => return outcome,
        }
    }
}

/// rping's one message: an address, a key and a length, big-endian.
async fn advertise(pair: &QueuePair<Rc>, window: RemoteWindow) -> Result<()> {
    let mut message = pair.device().pool().alloc(16).await?;
    message.extend_from_slice(&window.address().get().to_be_bytes());
    message.extend_from_slice(&window.key().get().to_be_bytes());
    message.extend_from_slice(&(window.len() as u32).to_be_bytes());
    pair.send(message).await?;
    Ok(())
}

async fn advertised(pair: &QueuePair<Rc>) -> Result<RemoteWindow> {
    use bytes::Buf;
    let mut message = pair.recv().await?.into_buffers();
    let (address, key, len) = (message.get_u64(), message.get_u32(), message.get_u32());
    Ok(RemoteWindow::new(RemoteAddress::new(address), len.into(), RemoteKey::new(key)))
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn an_rping_server_reads_our_window_and_writes_it_back() {
    run(async {
        let device = near_device()?;
        for (far, port) in FAR.into_iter().zip([7101, 7102]) {
            let rping = Program::start(&format!("rping -s -v -a {far} -p {port} -S {SIZE}"));
            let pair = once_listening(async || {
                let pair = receiver(&device)?;
                pair.connect_to((ip(far), port), &ConnectOptions::new()).await.map(|_| pair)
            });
            let (pair, pool) = (pair.await?, device.pool());
            for round in 0..ROUNDS {
                let text = format!("round {round} of verbline\0");
                let source =
                    pool.open_window(pool.copy_from_slice(text.as_bytes()).await?, Access::READ)?;
                let sink =
                    pool.open_window(pool.copy_from_slice(&[1; SIZE]).await?, Access::WRITE)?;
                for window in [&source, &sink] {
                    advertise(&pair, window.remote()).await?;
                    pair.recv().await?;
                }
                assert_eq!(&sink.revoke().await?[..text.len()], text.as_bytes());
            }
            pair.close().await?;
            let printed = rping.finish().await;
            assert_eq!(printed.matches("of verbline").count(), ROUNDS, "{printed}");
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn an_rping_client_gets_its_data_back_from_us() {
    run(async {
        let device = near_device()?;
        for (near, far) in NEAR.into_iter().zip(FAR) {
            let listener = CmListener::<Rc>::bind(&device, (ip(near), 0)).await?;
            let port = listener.local_addr().port();
            let rping = Program::start(&format!(
                "rping -c -v -V -I {far} -a {near} -p {port} -C {ROUNDS} -S {SIZE}"
            ));
            let (request, pair) = (listener.accept().await?, receiver(&device)?);
            assert_eq!(request.peer_addr().unwrap().ip(), ip(far));
            request.accept(&pair, &[]).await?;
            for round in 0..ROUNDS {
                let source = advertised(&pair).await?;
                let data =
                    pair.read(device.pool().copy_from_slice(&[0; SIZE]).await?, source).await?;
                assert!(data.starts_with(format!("rdma-ping-{round}: ").as_bytes()), "{data:?}");
                // Any message of that size tells it to go on.
                advertise(&pair, source).await?;
                pair.write(data, advertised(&pair).await?).await?;
                match advertise(&pair, source).await {
                    // It leaves once it has the last message, which can be before the ack does.
                    Err(error) if round == ROUNDS - 1 => {
                        assert_eq!(error.kind(), ErrorKind::Disconnected, "{error}");
                    }
                    outcome => outcome?,
                }
            }
            assert_eq!(pair.closed().await.kind(), ErrorKind::Disconnected);
            let printed = rping.finish().await;
            assert_eq!(printed.matches("ping data: rdma-ping-").count(), ROUNDS, "{printed}");
        }
        Ok(())
    });
}

fn datagram_pair() -> Result<QueuePair<Ud>> {
    Device::open("rxe0")?.queue_pair::<Ud>().receive_ring(4096).build()
}

/// Both programs put their queue pair's number into the immediate data.
async fn send_datagram(pair: &QueuePair<Ud>, to: &verbline::queue::AddressHandle) -> Result<()> {
    let payload = pair.device().pool().copy_from_slice(&[7; SIZE]).await?;
    pair.post(Datagram::new(payload, to).immediate(pair.address().number().get())).await?;
    Ok(())
}

async fn receive_datagrams(
    pair: &QueuePair<Ud>,
    from: &str,
) -> Result<verbline::address::QueuePairAddress> {
    let mut source = None;
    for _ in 0..ROUNDS {
        let datagram = pair.recv().await?;
        let sender = *source.insert(*datagram.source());
        assert_eq!((datagram.len(), sender.gid().to_ip()), (SIZE, ip(from)));
        assert_eq!(datagram.immediate(), Some(sender.number().get()));
    }
    Ok(source.unwrap())
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn a_udaddy_server_is_looked_up_and_replies() {
    run(async {
        for far in FAR {
            let (pair, options) = (datagram_pair()?, ConnectOptions::new());
            let udaddy = Program::start(&format!("udaddy -b {far} -C {ROUNDS} -S {SIZE}"));
            let (peer, _) =
                once_listening(async || pair.look_up((ip(far), 7174), &options).await).await?;
            let handle = pair.address_handle(&peer).await?;
            for _ in 0..ROUNDS {
                send_datagram(&pair, &handle).await?;
            }
            assert_eq!(receive_datagrams(&pair, far).await?.number(), peer.number());
            assert!(udaddy.finish().await.contains("data transfers complete"));
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn a_udaddy_client_looks_us_up_and_gets_replies() {
    run(async {
        for (near, far) in NEAR.into_iter().zip(FAR) {
            let pair = datagram_pair()?;
            let listener = CmListener::<Ud>::bind(pair.device(), (ip(near), 7174)).await?;
            let udaddy =
                Program::start(&format!("udaddy -s {near} -b {far} -C {ROUNDS} -S {SIZE}"));
            listener.accept().await?.answer(&pair, &[])?;
            let handle = pair.address_handle(&receive_datagrams(&pair, far).await?).await?;
            for _ in 0..ROUNDS {
                send_datagram(&pair, &handle).await?;
            }
            assert!(udaddy.finish().await.contains("data transfers complete"));
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn mckey_hears_what_we_send_to_its_group() {
    run(async {
        let (pair, group) = (datagram_pair()?, "239.77.0.1");
        let membership = pair.join_send_only(ip(group)).await?;
        let mut mckey =
            Program::start(&format!("mckey -m {group} -b {} -C {ROUNDS} -S {SIZE}", FAR[0]));
        // It gives no sign of having joined, and ends once it has heard enough.
        while !mckey.has_ended() {
            send_datagram(&pair, membership.address_handle()).await?;
            pause(50).await;
        }
        assert!(mckey.finish().await.contains("data transfers complete"));
        assert!(pair.try_recv()?.is_none(), "a send-only member heard the group");
        Ok(())
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn we_hear_what_mckey_sends_to_our_group() {
    run(async {
        let (pair, group) = (datagram_pair()?, "239.77.0.2");
        let _membership = pair.join(ip(group)).await?;
        // It exits without waiting for its sends, so any number of them may never leave.
        let sending = async {
            loop {
                Program::start(&format!("mckey -s -m {group} -b {} -C 100 -S {SIZE}", FAR[0]))
                    .finish()
                    .await;
            }
        };
        smol::future::or(receive_datagrams(&pair, FAR[0]), sending).await?;
        Ok(())
    });
}
