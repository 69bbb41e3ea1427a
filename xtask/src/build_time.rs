//! Times clean release builds of the README's program, and of the same exchange on tokio.

use crate::{newcomer, workspace};
use anyhow::{Context, Result, bail};
use std::{num::NonZeroUsize, path::Path, time::Instant};
use xshell::{Shell, cmd};

const ON_TOKIO: &str = r#"
use tokio::{io::{AsyncReadExt, AsyncWriteExt}, net::{TcpListener, TcpStream}};

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let mut client = TcpStream::connect(listener.local_addr()?).await?;
    let (mut server, _) = listener.accept().await?;
    client.write_all(b"hello").await?;
    server.read_exact(&mut [0; 5]).await.map(drop)
}
"#;

pub fn run(sh: &Shell, arguments: &[&str]) -> Result<()> {
    const USAGE: &str = "usage: cargo xtask build-time [PAIRS]";
    let pairs = match arguments {
        [] => 3,
        [pairs] => pairs.parse::<NonZeroUsize>().context(USAGE)?.get(),
        _ => bail!(USAGE),
    };
    let (work, root) = (sh.create_temp_dir()?, workspace::root());
    let [ours, theirs] = ["verbline", "tokio"].map(|name| work.path().join(name));
    newcomer::write_from_readme(sh, &ours, root, &format!("path = {root:?}"))?;
    newcomer::write(sh, &theirs, r#"tokio = { version = "1", features = ["full"] }"#, ON_TOKIO)?;
    let mut ratios = Vec::new();
    for _ in 0..pairs {
        let (ours, theirs) = (seconds_to_build(sh, &ours)?, seconds_to_build(sh, &theirs)?);
        println!("verbline {ours:.1} s, tokio {theirs:.1} s");
        ratios.push(ours / theirs);
    }
    ratios.sort_by(f64::total_cmp);
    let median = (ratios[(pairs - 1) / 2] + ratios[pairs / 2]) / 2.0;
    println!("{median:.2} times tokio's time, the median of {pairs} pairs");
    Ok(())
}

fn seconds_to_build(sh: &Shell, folder: &Path) -> Result<f64> {
    let (_inside, target) = (sh.push_dir(folder), sh.create_temp_dir()?);
    cmd!(sh, "cargo fetch --quiet").quiet().run()?;
    let start = Instant::now();
    cmd!(sh, "cargo build --quiet --release --offline --target-dir")
        .arg(target.path())
        .quiet()
        .run()?;
    Ok(start.elapsed().as_secs_f64())
}
