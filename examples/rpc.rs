//! A small service. Its client makes many calls at once on one connection, and the replies come back
//! in any order.

use bytes::Buf;
use futures::future::try_join_all;
use std::{future::pending, time::Duration};
use verbline::{
    Device, ErrorKind,
    call::{BoxError, Client, Request, Server},
    memory::Buffer,
};

const ECHO: u32 = 0;
const ZEROS: u32 = 1;
const HANG: u32 = 2;

async fn answer(mut request: Request) -> Result<Buffer, BoxError> {
    match request.method() {
        ECHO => Ok(request.into_body()),
        ZEROS => {
            let len = request.body_mut().try_get_u32()? as usize;
            let mut zeros = request.pool().alloc(len).await?;
            zeros.resize(len, 0);
            Ok(zeros)
        }
        HANG => pending().await,
        _ => Err("there is no such method".into()),
    }
}

fn main() -> verbline::Result<()> {
    smol::block_on(async {
        let device = Device::open_default()?;
        let listener = device.listen("127.0.0.1:0").await?;
        let client = Client::new(device.connect(listener.local_addr()).await?);
        let server = Server::new(answer).max_calls(64);
        let serving = smol::spawn(server.serve(listener));

        let texts: Vec<_> = (0..100).map(|number| format!("call {number}")).collect();
        let echoes = texts.iter().map(|text| client.call_copy(ECHO, text.as_bytes()));
        assert_eq!(try_join_all(echoes).await?, texts);
        assert_eq!(client.call_copy(ZEROS, &300_000u32.to_be_bytes()).await?, [0; 300_000]);

        // The deadline ends the handler too.
        let hung = client.call(HANG, ()).timeout(Duration::from_millis(10)).await;
        assert_eq!(hung.unwrap_err().kind(), ErrorKind::TimedOut);

        println!("102 calls over {}", client.connection().path());
        server.drain();
        serving.await
    })
}
