//! Writing to standard output.

use crate::settings::Settings;
use anyhow::{Context, Result};
use std::{io::Write, net::SocketAddr};

/// What a server prints before its address.
pub const WAITING: &str = "Waiting for a client on ";

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
pub fn print(text: impl std::fmt::Display) -> Result<()> {
    writeln!(std::io::stdout(), "{text}").context("cannot write to standard output")
}

/// Tells where a server listens, unless that would be the only line that is not JSON.
pub fn announce(settings: &Settings, address: SocketAddr) -> Result<()> {
    match settings.flags.json && settings.flags.port != 0 {
        true => Ok(()),
        false => print(format_args!("{WAITING}{address}")),
    }
}
