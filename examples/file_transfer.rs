//! Copies a file over a connection, with a progress bar and a checksum. Chunks are read into
//! registered memory and written from it, so the library copies nothing.
//!
//! ```text
//! cargo run --example file_transfer               # this program's own file, within one process
//! cargo run --example file_transfer receive 0.0.0.0:7471 copy.bin
//! cargo run --example file_transfer send db1:7471 original.bin
//! ```

use indicatif::{ProgressBar, ProgressStyle};
use std::{
    fs::File,
    io::{self, Read, Write},
    path::Path,
};
use verbline::{Connection, Device, Listener};

const CHUNK: usize = 512 << 10;

/// Sends the chunks and ends its stream. The receiver answers with its checksum.
async fn send(connection: Connection, path: &Path) -> io::Result<()> {
    let mut file = File::open(path)?;
    let mut left = file.metadata()?.len();
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
    let progress = ProgressBar::new(left).with_style(style.map_err(io::Error::other)?);
    let mut checksum = crc32fast::Hasher::new();
    while left > 0 {
        let len = left.min(CHUNK.min(connection.max_send_size()) as u64);
        let mut chunk = connection.device().pool().alloc(len as usize).await?;
        chunk.resize(len as usize, 0);
        file.read_exact(&mut chunk)?;
        checksum.update(&chunk);
        connection.send(chunk).await?;
        progress.inc(len);
        left -= len;
    }
    connection.shutdown().await?;
    progress.finish();

    let checksum = checksum.finalize();
    if connection.recv().await?.is_none_or(|theirs| theirs != checksum.to_le_bytes()) {
        return Err(io::Error::other("the receiver's checksum is missing or differs"));
    }
    println!("sent {} bytes; both ends have the CRC-32 {checksum:08x}", progress.position());
    Ok(())
}

async fn receive(listener: Listener, mut file: impl Write) -> io::Result<()> {
    let connection = listener.accept().await?;
    let mut checksum = crc32fast::Hasher::new();
    while let Some(chunk) = connection.recv().await? {
        checksum.update(&chunk);
        file.write_all(&chunk)?;
    }
    connection.send_copy(&checksum.finalize().to_le_bytes()).await?;
    Ok(connection.close().await?)
}

fn main() -> io::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let device = Device::open_default()?;
    smol::block_on(async {
        match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["send", server, path] => send(device.connect(server).await?, path.as_ref()).await,
            ["receive", address, path] => {
                receive(device.listen(address).await?, File::create(path)?).await
            }
            [] => {
                let listener = device.listen("127.0.0.1:0").await?;
                let (connection, path) =
                    (device.connect(listener.local_addr()).await?, std::env::current_exe()?);
                futures::try_join!(send(connection, &path), receive(listener, io::sink())).map(drop)
            }
            _ => {
                eprintln!("usage: file_transfer [send ADDRESS FILE | receive ADDRESS FILE]");
                std::process::exit(2)
            }
        }
    })
}
