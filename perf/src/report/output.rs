//! Writing to standard output and standard error.

use crate::{cli::ERROR_PREFIX, settings::Settings};
use anyhow::{Context, Result};
use std::{io::Write, net::SocketAddr};

/// What a server prints before its address.
pub const WAITING: &str = "Waiting for a client on ";
/// What scripts wait for before they start the client of a stock tool.
const STOCK_WAITING: &str = "* Waiting for client to connect... *";

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
pub fn print(text: impl std::fmt::Display) -> Result<()> {
    writeln!(std::io::stdout(), "{text}").context("cannot write to standard output")
}

/// Tells of a failure or a doubt, in one line on standard error.
pub fn warn(message: &str) {
    let line = message.split_whitespace().collect::<Vec<_>>().join(" ");
    // With no standard error, the status alone has to tell.
    let _ = writeln!(std::io::stderr(), "{ERROR_PREFIX}{line}");
}

/// Tells that a server listens, unless that would be the only line that is not a result.
pub fn announce(settings: &Settings, address: SocketAddr) -> Result<()> {
    let flags = &settings.flags;
    if flags.port != 0 && (flags.json || flags.output.only.is_some()) {
        Ok(())
    } else if flags.port != 0 && settings.invocation.is_linked {
        let frame = "*".repeat(STOCK_WAITING.len());
        print(format_args!("\n{frame}\n{STOCK_WAITING}\n{frame}"))
    } else {
        print(format_args!("{WAITING}{address}"))
    }
}
