//! The legs that run on this machine's own kernel, with no card.

use super::{
    context::{Context, EVERYTHING},
    namespaces,
    suite::{Run, run_libtest},
};
use crate::{
    packages,
    standin::{FAMILIES, STRICT, Standin},
};
use anyhow::Result;
use xshell::cmd;

/// The test programs that run on whichever device `VERBLINE_DEVICE` names.
pub const FOR_ANY_DEVICE: &str = "binary(=conformance) | binary(=faults) | binary(=examples) \
    | binary(=adapters)";
const CONFORMANCE: &str = "binary(=conformance)";
/// The part of the conformance suite in which families of cards differ most.
const FOR_EACH_FAMILY: &str = "binary(=conformance) \
    & test(/connection::ending|(datagrams|lifecycle|one_sided|windows)::/) - test(vanishes)";

pub fn shm(context: &Context) -> Result<()> {
    let (Context { sh, names, .. }, on_shm) = (context, [("VERBLINE_DEVICE", "shm")]);
    context.test("everything on shm", Run::of("all()").with(on_shm))?;
    let doctests =
        cmd!(sh, "cargo test --quiet {EVERYTHING...} --doc --no-fail-fast -- {names...}");
    context
        .report
        .tests("the documentation's examples", || run_libtest(doctests.envs(on_shm), &[]));
    Ok(())
}

pub fn net(context: &Context) -> Result<()> {
    context.test("net", Run::of(FOR_ANY_DEVICE).with([("VERBLINE_DEVICE", "net")]))?;
    let plain = Run::of(FOR_ANY_DEVICE).with([("VERBLINE_IO_URING", "0")]);
    context.test("the default device without io_uring", plain)?;
    namespaces::run(context)
}

fn on_profiles(context: &Context, what: &str, filterset: &str, profiles: &[&str]) -> Result<()> {
    let standin = Standin::build(&context.sh)?;
    profiles.iter().try_for_each(|profile| {
        let run = Run::of(filterset).with(standin.variables(profile));
        context.test(&format!("{what} on the stand-in's {profile}"), run)
    })
}

pub fn standin(context: &Context) -> Result<()> {
    on_profiles(context, "conformance", CONFORMANCE, STRICT)?;
    let programs = "binary(=examples) | binary(=connection_memory)";
    on_profiles(context, "examples and memory", programs, &["infiniband"])?;
    on_profiles(context, "faults", "binary(=faults)", &["roce", "datagram"])?;
    on_profiles(context, "part of conformance", FOR_EACH_FAMILY, FAMILIES)?;
    packages::need(&context.sh, &["opensm", "ibsim-utils"])?;
    context.test("management datagrams with OpenSM", Run::of_ignored("binary(=strict)"))
}

pub fn families(context: &Context) -> Result<()> {
    on_profiles(context, "conformance", CONFORMANCE, FAMILIES)?;
    on_profiles(context, "faults", "binary(=faults)", &["efa", "irdma-roce", "siw"])
}
