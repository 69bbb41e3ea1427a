//! An echo server and its client.
//!
//! ```text
//! cargo run --example echo                        # both, in one process
//! cargo run --example echo serve 0.0.0.0:7471
//! cargo run --example echo call db1:7471 hello world
//! ```

use verbline::{Connection, Device, Listener, Result};

async fn serve(listener: Listener) -> Result<()> {
    println!("listening on {}", listener.local_addr());
    loop {
        let connection = listener.accept().await?;
        smol::spawn(async {
            if let Err(error) = echo(connection).await {
                eprintln!("a client failed: {error}");
            }
        })
        .detach();
    }
}

/// Sends each message back in the buffer that it came in.
async fn echo(connection: Connection) -> Result<()> {
    while let Some(message) = connection.recv().await? {
        connection.send(message).await?;
    }
    connection.close().await
}

async fn call(device: &Device, server: &str, words: &[&str]) -> Result<()> {
    let connection = device.connect(server).await?;
    for word in words {
        connection.send_copy(word.as_bytes()).await?;
        let reply = connection.recv().await?.expect("the server answers each message");
        assert_eq!(reply, word);
        println!("{}", String::from_utf8_lossy(&reply));
    }
    connection.close().await
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let device = Device::open_default()?;
    smol::block_on(async {
        match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["serve", address] => serve(device.listen(address).await?).await,
            ["call", server, ref words @ ..] => call(&device, server, words).await,
            [] => {
                let listener = device.listen("127.0.0.1:0").await?;
                let server = listener.local_addr().to_string();
                smol::future::or(serve(listener), call(&device, &server, &["hello", "world"])).await
            }
            _ => {
                eprintln!("usage: echo [serve ADDRESS | call ADDRESS WORD...]");
                std::process::exit(2)
            }
        }
    })
}
