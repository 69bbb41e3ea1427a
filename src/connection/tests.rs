//! The plain way of sending, for iWARP. No device at hand needs it, so it is forced.

use crate::{Device, Result, memory::BufferList};
use futures::{executor::block_on, try_join};

#[test]
fn a_plain_connection_carries_every_size_and_the_listener_may_speak_first() -> Result<()> {
    for (name, depth) in [("shm", 1), ("shm", 64)] {
        block_on(async {
            let device = Device::builder().name(name).pool_limit(6 << 20).open()?;
            let listener = device.connection().receive_depth(depth).listen("127.0.0.1:0").await?;
            let mut settings = device.connection();
            settings.plain = true;
            let (client, server) =
                try_join!(settings.connect(listener.local_addr()), listener.accept())?;
            let bytes: Vec<u8> = (0..300_000u32).map(|index| (index % 251) as u8).collect();
            let whole = device.pool().copy_from_slice(&bytes).await?.freeze();
            let sizes = [0, 1, 64, 64, 64, 3000, 8184, 8188, 8189, 8192, 16_376, 300_000, 7];
            for (from, to) in [(&server, &client), (&client, &server)] {
                let send = async {
                    for len in sizes {
                        from.send(whole.slice(..len)).await?;
                        let quarters =
                            (0..4).map(|at| whole.slice(len * at / 4..len * (at + 1) / 4));
                        from.send(quarters.collect::<BufferList<_>>()).await?;
                    }
                    from.shutdown().await
                };
                let receive = async {
                    for len in sizes.into_iter().flat_map(|len| [len, len]) {
                        assert!(
                            to.recv().await?.as_deref() == Some(&bytes[..len]),
                            "{len} on {name}"
                        );
                    }
                    to.recv().await
                };
                assert!(try_join!(send, receive)?.1.is_none());
            }
            Result::<()>::Ok(())
        })?;
    }
    Ok(())
}
