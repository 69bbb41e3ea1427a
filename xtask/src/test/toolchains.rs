//! The legs that build the code in another way.

use super::{
    context::{Context, EVERYTHING},
    suite::{Run, Suite},
};
use crate::{packages, standin::Standin, tools, workspace};
use anyhow::Result;
use std::env;
use xshell::{Cmd, cmd};

const PUBLISHED: [&str; 5] = [
    "--quiet",
    "--locked",
    "--package=verbline",
    "--package=verbline-http",
    "--package=verbline-perf",
];

pub fn loom(context: &Context) -> Result<()> {
    context.suite()?;
    let wrapper = workspace::root().join("scripts/rustc-loom");
    let suite = Suite::build(&context.sh, &context.names, |cargo| {
        cargo.args(EVERYTHING).arg("--lib").env("RUSTC_WORKSPACE_WRAPPER", wrapper)
    })?;
    context.report.tests("loom", || suite.run(&Run::of("test(loom)")));
    Ok(())
}

/// `check` gives a `cargo check`, which is run with all features and with none.
fn check_published<'a>(context: &Context, title: &str, check: impl Fn() -> Cmd<'a>) -> Result<()> {
    packages::need(&context.sh, packages::C_TOOLS)?;
    for features in ["--all-features", "--no-default-features"] {
        let check = check().args(PUBLISHED).arg(features);
        context.report.check(&format!("{title}, {features}"), || Ok(check.run()?));
    }
    Ok(())
}

pub fn minimum(context: &Context) -> Result<()> {
    const LEAST: &str = env!("CARGO_PKG_RUST_VERSION");
    let (sh, title) = (&context.sh, format!("Rust {LEAST}"));
    if format!("1.{}", tools::minor_version(sh)?) == LEAST {
        check_published(context, &title, || cmd!(sh, "cargo check"))
    } else if tools::get_toolchain(sh, LEAST) {
        check_published(context, &title, || cmd!(sh, "rustup run {LEAST} cargo check"))
    } else {
        context.report.skip(&title, "it is not on the PATH, and rustup did not get it");
        Ok(())
    }
}

pub fn aarch64(context: &Context) -> Result<()> {
    const TARGET: &str = "aarch64-unknown-linux-gnu";
    let Context { sh, report, .. } = context;
    if !tools::get_target(sh, TARGET)? {
        report.skip("aarch64", "rustup did not get its standard library");
        return Ok(());
    }
    let is_foreign = env::consts::ARCH != "aarch64";
    if is_foreign {
        packages::need(sh, &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
    }
    let linker = is_foreign
        .then_some(("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc"));
    let build = cmd!(sh, "cargo build --target {TARGET} {PUBLISHED...}").envs(linker);
    report.check("aarch64, the default features", || Ok(build.run()?));
    check_published(context, "aarch64", || cmd!(sh, "cargo check --target {TARGET}"))?;
    let reference =
        cmd!(sh, "cargo check --quiet --target {TARGET} --lib --profile test --all-features");
    report.check("aarch64, the bindings against rdma-sys", || Ok(reference.run()?));
    Ok(())
}

pub fn sanitize(Context { sh, report, names, .. }: &Context) -> Result<()> {
    if !tools::get_toolchain(sh, "nightly") {
        report.skip("AddressSanitizer", "rustup did not get nightly Rust");
        return Ok(());
    }
    packages::need(sh, &["llvm"])?;
    let (host, folder) =
        (cmd!(sh, "rustc --print host-tuple").read()?, workspace::target().join("sanitize"));
    let _options = sh.push_env("ASAN_OPTIONS", "detect_leaks=1:detect_stack_use_after_return=1");
    let suite = Suite::build(sh, names, |cargo| {
        // The stand-in is instrumented too, and finds the sanitizer's runtime in the test program.
        let flags =
            "-Zsanitizer=address -Cforce-frame-pointers=yes -Clink-arg=-Wl,--export-dynamic";
        cargo
            .envs([("RUSTUP_TOOLCHAIN", "nightly"), ("RUSTFLAGS", flags)])
            .args([
                "--package",
                "verbline",
                "--features",
                "serde",
                "--lib",
                "--test",
                "conformance",
            ])
            .args(["--target", &host, "--target-dir"])
            .arg(&folder)
    })?;
    report.tests("sanitized unit tests", || suite.run(&Run::of("kind(lib)")));
    let conformance = || Run::of("binary(=conformance)");
    for device in ["shm", "net"] {
        let run = conformance().with([("VERBLINE_DEVICE", device)]);
        report.tests(&format!("sanitized conformance on {device}"), || suite.run(&run));
    }
    let standin = Standin::link(&folder.join(host).join("debug/deps"))?;
    let excused = workspace::root().join("standin/leaks.supp");
    let leaks = format!("suppressions='{}':print_suppressions=0", excused.display());
    let run = conformance().with(standin.variables("roce")).with([("LSAN_OPTIONS", leaks)]);
    report.tests("sanitized conformance on the stand-in's roce", || suite.run(&run));
    Ok(())
}
