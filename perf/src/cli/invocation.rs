//! Reading the command line, under this program's own name or that of a stock tool.

use clap::{CommandFactory, Error, FromArgMatches, error::ErrorKind, parser::ValueSource};
use std::{ffi::OsString, path::Path};

/// The release of perftest whose handshake and output this program has.
const STOCK_VERSION: &str = "6.06";
const RAW_ETHERNET: &str = "a raw_ethernet tool needs a vendor's hardware: a card with raw packet \
    queue pairs and flow steering. Run the stock tool";

/// What the flags' values do not tell of a command line.
#[derive(Clone, Debug, Default)]
pub struct Invocation {
    /// Whether the program was called by a stock tool's name, and so prints as that does.
    pub is_linked: bool,
    /// The long names of the flags that were written out.
    pub given: Vec<String>,
}

/// `send-lat` for `ib_send_lat`, and so on.
fn twin_of(tool: &str) -> Option<String> {
    let (verb, metric) = tool.strip_prefix("ib_")?.split_once('_')?;
    let is_stock = matches!((verb, metric), ("send" | "write" | "read" | "atomic", "lat" | "bw"));
    is_stock.then(|| format!("{verb}-{metric}"))
}

/// Parses `arguments`, of which the first is the program's name.
pub fn parse<C: CommandFactory + FromArgMatches>(
    mut arguments: Vec<OsString>,
) -> Result<(C, Invocation), Error> {
    let program = arguments.first().and_then(|path| Path::new(path).file_name()?.to_str());
    let program = program.unwrap_or_default().to_owned();
    if program.starts_with("raw_ethernet_") {
        return Err(Error::raw(ErrorKind::InvalidSubcommand, RAW_ETHERNET));
    }
    let (mut command, twin) = (C::command(), twin_of(&program));
    if let Some(test) = &twin {
        arguments.insert(1, test.into());
        command = command.mut_subcommand(test, |test| as_stock_tool(test, &program));
    }
    let matches = command.try_get_matches_from_mut(arguments)?;
    let mut invocation = Invocation { is_linked: twin.is_some(), given: Vec::new() };
    if let Some((name, values)) = matches.subcommand()
        && let Some(subcommand) = command.find_subcommand(name)
    {
        let given = subcommand.get_arguments().filter(|flag| {
            let id = flag.get_id().as_str();
            values.ids().any(|known| known == id)
                && values.value_source(id) == Some(ValueSource::CommandLine)
        });
        invocation.given = given.filter_map(|flag| Some(flag.get_long()?.to_owned())).collect();
    }
    Ok((C::from_arg_matches(&matches)?, invocation))
}

fn as_stock_tool(test: clap::Command, tool: &str) -> clap::Command {
    // clap prints the display name and then the version, and scripts look for "Version:".
    let test = test.display_name("Version:").version(STOCK_VERSION);
    let test = test.override_usage(format!("{tool} [OPTIONS] [SERVER]"));
    match tool {
        "ib_write_bw" => test.mut_arg("iters", |iters| iters.default_value("5000")),
        _ => test,
    }
}
