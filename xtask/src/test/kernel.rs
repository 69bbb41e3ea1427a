//! The legs that run on the kernel's verbs: on a card, or in the virtual machine.

use super::{context::Context, fabrics::FOR_ANY_DEVICE, suite::Run};
use crate::{packages, vm, workspace};
use anyhow::Result;
use std::env;
use xshell::cmd;

/// The tests that take long under emulation. They also run on the stand-in card.
const SLOW: &str =
    "(test(/a_thousand|panics::|programs::|endpoint::pressure/) | binary(=examples))";

fn can_emulate(context: &Context, title: &str) -> Result<bool> {
    if vm::is_possible() {
        packages::need(&context.sh, &["ibverbs-utils", "rdmacm-utils", "perftest"])?;
    } else {
        context.report.skip(title, "it needs x86-64 Debian or Ubuntu");
    }
    Ok(vm::is_possible())
}

fn on_soft_roce(context: &Context, title: &str, runs: &[Run]) -> Result<()> {
    if can_emulate(context, title)? {
        let devices = [("VERBLINE_DEVICE", "rxe0"), ("VERBLINE_TEST_PEER_DEVICE", "rxe1")];
        let suite = context.suite()?;
        context.report.tests(title, || suite.run_in_vm(&[], &devices, runs));
    }
    Ok(())
}

pub fn verbs(context: &Context) -> Result<()> {
    let mut runs = Vec::new();
    match packages::active_card(&context.sh)? {
        Some(card) => {
            context.test(&card, Run::of(FOR_ANY_DEVICE).with([("VERBLINE_DEVICE", &card)]))?
        }
        None => runs.push(Run::of(&format!("({FOR_ANY_DEVICE}) - {SLOW}"))),
    }
    // Other legs run the ignored tests of `net_hosts` and `strict`.
    runs.push(Run::of_ignored("kind(test) - binary(/^(softroce|net_hosts|strict)$/)"));
    // Last, since it breaks the guest's devices and adds others.
    runs.push(Run::of_ignored("binary(=softroce)"));
    on_soft_roce(context, "Soft-RoCE in QEMU", &runs)
}

pub fn slow(context: &Context) -> Result<()> {
    let slow = format!("(({FOR_ANY_DEVICE}) & {SLOW}) | binary(=connection_memory)");
    on_soft_roce(context, "the slow tests in QEMU", &[Run::of(&slow)])
}

pub fn siw(context: &Context) -> Result<()> {
    if !can_emulate(context, "siw in QEMU")? {
        return Ok(());
    }
    let (suite, [near, far]) = (context.suite()?, ["192.0.2.1", "192.0.2.2"]);
    if context.names.is_empty() {
        let (xtask, perf) = (env::current_exe()?, workspace::perf());
        let selftest = cmd!(
            context.sh,
            "{xtask} vm --siw {perf} selftest -D 1
             -d siw0 --address {near} --peer-device siw1 --peer-address {far}"
        );
        context.report.check("the self-test on siw", || Ok(selftest.run()?));
    }
    let variables = [
        ("VERBLINE_DEVICE", "siw0"),
        ("VERBLINE_TEST_PEER_DEVICE", "siw1"),
        ("VERBLINE_TEST_ADDRESS", near),
        ("VERBLINE_TEST_PEER_ADDRESS", far),
    ];
    let runs = [
        Run::of_ignored("binary(=softroce) & test(rping)"),
        Run::of("binary(=conformance) - test(a_thousand)"),
    ];
    context.report.tests("siw in QEMU", || suite.run_in_vm(&["--siw"], &variables, &runs));
    Ok(())
}
