//! The system's packages, by Debian's names. Elsewhere, what is missing is only named.

use crate::workspace::is_set;
use anyhow::{Result, ensure};
use std::{
    env,
    path::{Path, PathBuf},
};
use xshell::{Cmd, Shell, cmd};

/// What the verbs fabric loads.
pub const RDMA_CORE: &[&str] = &["libibverbs1", "librdmacm1", "ibverbs-providers"];
/// What the `rdma-sys` feature takes to build.
pub const C_TOOLS: &[&str] = &["build-essential", "cmake", "libclang-dev"];

pub fn which(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH")?;
    env::split_paths(&path).map(|folder| folder.join(program)).find(|file| file.is_file())
}

pub fn has(program: &str) -> bool {
    which(program).is_some()
}

pub fn succeeds(command: Cmd) -> bool {
    command.quiet().ignore_stdout().ignore_stderr().run().is_ok()
}

pub fn may_install() -> bool {
    !is_set("VERBLINE_NO_INSTALL")
}

pub fn is_root(sh: &Shell) -> Result<bool> {
    Ok(cmd!(sh, "id -u").read()? == "0")
}

/// The paths of the system's shared libraries whose names fit.
pub fn libraries(sh: &Shell, fits: impl Fn(&str) -> bool) -> Vec<String> {
    let listing = cmd!(sh, "ldconfig -p").read().unwrap_or_default();
    let entries = listing.lines().filter_map(|line| line.trim().split_once(" => "));
    entries.filter(|(name, _)| fits(name)).map(|(_, path)| path.into()).collect()
}

/// Whether what the package provides is here, under whatever name.
fn is_present(sh: &Shell, package: &str) -> bool {
    let has_all = |programs: &[&str]| programs.iter().all(|program| has(program));
    let has_library = |start: &str| !libraries(sh, |name| name.starts_with(start)).is_empty();
    match package {
        "build-essential" => has_all(&["cc", "c++", "make"]),
        // Not libclang-cpp, which other packages bring and bindgen cannot use.
        "libclang-dev" => {
            let fits = |name: &str| name.starts_with("libclang") && !name.contains("-cpp");
            is_set("LIBCLANG_PATH") || !libraries(sh, fits).is_empty()
        }
        "libibverbs1" => has_library("libibverbs.so.1"),
        "librdmacm1" => has_library("librdmacm.so.1"),
        "librdmacm-dev" => Path::new("/usr/include/rdma/rdma_cma.h").exists(),
        "ibverbs-providers" => sh.read_dir("/etc/libibverbs.d").is_ok_and(|it| !it.is_empty()),
        "ibverbs-utils" => has("ibv_devinfo"),
        "ibsim-utils" => has("ibsim"),
        "rdmacm-utils" => has_all(&["rping", "udaddy", "mckey"]),
        "gcc-aarch64-linux-gnu" => has("aarch64-linux-gnu-gcc"),
        "libc6-dev-arm64-cross" => {
            succeeds(cmd!(sh, "aarch64-linux-gnu-gcc -E -include pthread.h -").stdin(""))
        }
        "llvm" => has("llvm-symbolizer"),
        "perftest" => has("ib_send_lat"),
        "iproute2" => has_all(&["ip", "rdma"]),
        "qemu-system-x86" => has("qemu-system-x86_64"),
        "busybox-static" => which("busybox").is_some_and(|it| !succeeds(cmd!(sh, "ldd {it}"))),
        "kmod" => has("depmod"),
        "xz-utils" => has("xz"),
        program => has(program),
    }
}

pub fn need(sh: &Shell, packages: &[&str]) -> Result<()> {
    let missing: Vec<_> = packages.iter().copied().filter(|it| !is_present(sh, it)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    ensure!(has("apt-get") && may_install(), "install what Debian and Ubuntu call: {names}");
    apt_get(sh, &["update"])?;
    apt_get(sh, &[&["install", "-y", "--no-install-recommends"], &missing[..]].concat())
}

pub fn apt_get(sh: &Shell, arguments: &[&str]) -> Result<()> {
    let sudo = (!is_root(sh)?).then_some("sudo");
    ensure!(sudo.is_none_or(has), "run this as root first: apt-get {}", arguments.join(" "));
    let apt_get = cmd!(sh, "env {sudo...} env DEBIAN_FRONTEND=noninteractive apt-get -qq");
    Ok(apt_get.args(arguments).ignore_stdout().run()?)
}

/// The name of the first card that has an active port.
pub fn active_card(sh: &Shell) -> Result<Option<String>> {
    need(sh, &[RDMA_CORE, &["ibverbs-utils"]].concat())?;
    let listing = cmd!(sh, "ibv_devinfo").ignore_status().ignore_stderr().read()?;
    let card = listing.split("hca_id:").find(|card| card.contains("PORT_ACTIVE"));
    Ok(card.and_then(|card| card.split_whitespace().next()).map(String::from))
}
