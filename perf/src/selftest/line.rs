//! What the two ends of a self-test tell each other: a line of JSON at a time, over TCP.

use anyhow::{Context, Result, bail, ensure};
use async_io::Async;
use futures_util::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, io::BufReader};
use serde::{Deserialize, Serialize};
use std::{fmt::Display, net::TcpStream, str::FromStr};

const GREETING: &str = "verbline-perf selftest 1";
const LONGEST_LINE: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
enum Said {
    Text(String),
    /// A round is over at that end, with this failure.
    Ended(Option<String>),
}

/// The other end has failed, and its cause is the one to report.
#[derive(Debug)]
pub struct GaveUp;

impl Display for GaveUp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the other end has given up")
    }
}

impl std::error::Error for GaveUp {}

pub struct Line {
    stream: BufReader<Async<TcpStream>>,
    /// What a cancelled read has got so far.
    partial: Vec<u8>,
    /// The end of the other's round, if that came early.
    ending: Option<Option<String>>,
}

impl Line {
    pub async fn open(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        let mut line =
            Self { stream: BufReader::new(Async::new(stream)?), partial: Vec::new(), ending: None };
        let greeting: Result<String> = line.swap(GREETING).await;
        ensure!(
            greeting.is_ok_and(|it| it == GREETING),
            "the other end is not this version's selftest"
        );
        Ok(line)
    }

    /// Tells `ours`, and gives what the other end has told at the same step.
    pub async fn swap<T: FromStr<Err: Into<anyhow::Error>>>(
        &mut self,
        ours: impl Display,
    ) -> Result<T> {
        self.say(&Said::Text(ours.to_string())).await?;
        match self.hear().await? {
            Said::Text(theirs) => theirs.parse().map_err(Into::into),
            Said::Ended(failure) => {
                self.ending = Some(failure);
                bail!(GaveUp)
            }
        }
    }

    /// Waits until the other end has come as far.
    pub async fn meet(&mut self) -> Result<()> {
        self.swap::<String>("").await.map(drop)
    }

    /// Brings both ends to the end of a round, wherever each has stopped. Gives the other's failure.
    pub async fn end_round(&mut self, failure: Option<String>) -> Result<Option<String>> {
        self.say(&Said::Ended(failure)).await?;
        loop {
            if let Some(failure) = self.ending.take() {
                return Ok(failure);
            }
            if let Said::Ended(failure) = self.hear().await? {
                return Ok(failure);
            }
        }
    }

    async fn say(&mut self, said: &Said) -> Result<()> {
        let line = serde_json::to_string(said)? + "\n";
        self.stream.write_all(line.as_bytes()).await.context("the other end has left")
    }

    async fn hear(&mut self) -> Result<Said> {
        let room = (LONGEST_LINE - self.partial.len()) as u64;
        (&mut self.stream).take(room).read_until(b'\n', &mut self.partial).await?;
        ensure!(self.partial.ends_with(b"\n"), "the other end has left");
        Ok(serde_json::from_slice(&std::mem::take(&mut self.partial))?)
    }
}
