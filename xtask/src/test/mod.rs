//! `cargo xtask test`: the checks, in legs that `docs/testing.md` describes.

mod context;
mod fabrics;
mod kernel;
mod lint;
mod namespaces;
mod package;
mod report;
mod suite;
mod tally;
mod toolchains;

pub use namespaces::{BETWEEN_NAMESPACES, between_namespaces};

use crate::{vm, workspace};
use anyhow::{Context as _, Result};
use context::{Background, Context};
use std::env;

type Leg = (&'static str, fn(&Context) -> Result<()>);

/// `lint` runs beside the legs after it, which need no turn at cargo's lock.
const USUAL: &[Leg] = &[
    ("loom", toolchains::loom),
    ("shm", fabrics::shm),
    ("lint", lint::run),
    ("net", fabrics::net),
    ("standin", fabrics::standin),
    ("verbs", kernel::verbs),
];
/// These take minutes each, so they run only when they are named.
const BEFORE_A_RELEASE: &[Leg] = &[
    ("slow", kernel::slow),
    ("families", fabrics::families),
    ("siw", kernel::siw),
    ("package", package::run),
    ("minimum", toolchains::minimum),
    ("aarch64", toolchains::aarch64),
    ("sanitize", toolchains::sanitize),
];
/// Each leg chooses its own device, whatever the user's shell has set.
const SETTINGS: &[&str] = &[
    "DEVICE",
    "TEST_PEER_DEVICE",
    "IO_URING",
    "STANDIN",
    "FABRICS",
    "CARDS",
    "DEVICE_PORT",
    "GID_INDEX",
    "PKEY",
    "SERVICE_LEVEL",
    "TRAFFIC_CLASS",
];

pub fn run(arguments: &[&str]) -> Result<()> {
    let mut parts = arguments.splitn(2, |argument| *argument == "--");
    let (legs, names) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let mut legs = legs.iter().map(|name| find(name)).collect::<Result<Vec<_>>>()?;
    if legs.is_empty() {
        legs.extend(USUAL.iter().filter(|leg| names.is_empty() || leg.0 != "lint"));
    }
    for setting in SETTINGS {
        // SAFETY: this program has one thread.
        unsafe { env::remove_var(format!("VERBLINE_{setting}")) };
    }
    let sh = workspace::shell()?;
    // net would listen on this host's outward address.
    sh.set_var("VERBLINE_ADDRESS", "127.0.0.1");
    let context = Context::new(sh, names.iter().map(|name| name.to_string()).collect());
    let Context { sh, report, .. } = &context;

    let is_on_soft_roce = |name: &str| ["verbs", "slow"].contains(&name) && vm::is_possible();
    let (mut lint, mut download) = (None, None);
    if legs.iter().any(|leg| is_on_soft_roce(leg.0)) {
        vm::install(sh)?;
        download = Some(Background::start(sh, &["vm", "--prepare"])?);
    }
    for (place, &(name, leg)) in legs.iter().enumerate() {
        if let Some(download) = download.take_if(|_| is_on_soft_roce(name)) {
            // If it has failed, the leg tries the same again.
            _ = download.finish();
        }
        if name == "lint" && place + 1 < legs.len() {
            lint::install(sh)?;
            lint = Some(Background::start(sh, &["test", "lint"])?);
        } else {
            leg(&context)?;
        }
    }
    if let Some(lint) = lint {
        report.check("lint", || lint.finish());
    }
    context.report.finish()
}

fn find(name: &str) -> Result<Leg> {
    let all = || USUAL.iter().chain(BEFORE_A_RELEASE);
    all().find(|leg| leg.0 == name).copied().with_context(|| {
        let names = Vec::from_iter(all().map(|leg| leg.0)).join(" ");
        format!("there is no leg named '{name}'. The legs: {names}")
    })
}
