//! The guest's kernel and first file system, made once from the distribution's packages.

use crate::{packages, workspace};
use anyhow::{Context, Result, ensure};
use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process,
};
use xshell::{Shell, cmd};

/// Debian 12's own kernel predates many Soft-RoCE fixes, so its newer one comes first.
const KERNELS: &[&str] = &[
    "linux-image-6.12-amd64",
    "linux-image-amd64",
    "linux-image-generic-hwe-22.04",
    "linux-image-generic",
];
const MODULES: &[&str] = &[
    "virtio_pci",
    "virtio_console",
    "9p",
    "9pnet_virtio",
    "overlay",
    "veth",
    "sch_netem",
    "ib_uverbs",
    "rdma_ucm",
    "ib_umad",
    "rdma_rxe",
];

/// The folder that holds `vmlinuz` and `initrd`.
pub fn prepare(sh: &Shell, is_siw: bool) -> Result<PathBuf> {
    let setting = |name| sh.var(name).ok().filter(|value| !value.is_empty());
    let cache = match setting("SOFTROCE_CACHE") {
        Some(folder) => sh.current_dir().join(folder),
        None => workspace::cache()?.join("softroce-vm"),
    };
    let kernel = setting("SOFTROCE_KERNEL");
    let suffix = if is_siw { "-siw" } else { "" };
    let image = cache.join(format!("{}{suffix}", kernel.as_deref().unwrap_or("default")));
    if !image.join("vmlinuz").exists() {
        if packages::may_install() && cmd!(sh, "apt-cache pkgnames linux-image-").read()?.is_empty()
        {
            packages::apt_get(sh, &["update"])?;
        }
        let kernel = kernel.map_or_else(|| choose_kernel(sh), Ok)?;
        // Its own, since another run may be doing the same.
        let stage = sh.create_dir(image.join(format!("stage-{}", process::id())))?;
        let built = build(sh, &kernel, is_siw, &stage, &image);
        sh.remove_path(stage)?;
        built?;
    }
    Ok(image)
}

fn choose_kernel(sh: &Shell) -> Result<String> {
    let is_known = |name: &&&str| {
        let needs = cmd!(sh, "apt-cache depends {name}").ignore_stderr().read();
        needs.is_ok_and(|needs| needs.contains("Depends: linux-"))
    };
    let name = KERNELS.iter().find(is_known).map(|name| name.to_string());
    name.context("apt knows no kernel package: run apt-get update, or set SOFTROCE_KERNEL")
}

fn build(sh: &Shell, package: &str, is_siw: bool, stage: &Path, image: &Path) -> Result<()> {
    let (kernel, initrd) = (stage.join("kernel"), stage.join("initrd"));
    for folder in ["bin", "modules", "host", "scratch", "root", "job"] {
        sh.create_dir(initrd.join(folder))?;
    }
    let version = unpack_kernel(sh, package, &kernel)?;
    let mut names = Vec::from_iter(MODULES.iter().map(|name| name.to_string()));
    if is_siw {
        let module = initrd.join("modules/siw.ko");
        build_siw(sh, &version, &stage.join("siw"), &module)?;
        let needs = cmd!(sh, "modinfo -F depends {module}").read()?;
        names.extend(needs.split_terminator(',').chain(["crc32c"]).map(String::from));
    }
    let mut order = copy_modules(sh, &kernel, &version, &names, &initrd.join("modules"))?;
    order.extend(is_siw.then(|| "siw.ko".into()));

    let _inside = sh.push_dir(initrd);
    sh.write_file("modules/order", order.join("\n"))?;
    sh.copy_file(packages::which("busybox").context("busybox is missing")?, "bin")?;
    sh.write_file("init", include_str!("init.sh"))?;
    fs::set_permissions(sh.current_dir().join("init"), fs::Permissions::from_mode(0o755))?;
    let (files, archive) = (cmd!(sh, "find .").read()? + "\n", stage.join("archive"));
    cmd!(sh, "cpio --quiet -o -H newc -O {archive}").stdin(files).quiet().run()?;
    fs::rename(archive, image.join("initrd"))?;
    // Last, because its presence says that the image is whole.
    Ok(fs::rename(kernel.join(format!("boot/vmlinuz-{version}")), image.join("vmlinuz"))?)
}

fn unpack(sh: &Shell, packages: &[impl AsRef<str>], folder: &Path) -> Result<()> {
    let _inside = sh.push_dir(sh.create_dir(folder)?);
    let (user, names) = (cmd!(sh, "id -un").read()?, packages.iter().map(AsRef::as_ref));
    cmd!(sh, "apt-get -qq -o APT::Sandbox::User={user} download {names...}")
        .run()
        .context("cannot download a package: run apt-get update")?;
    for file in sh.read_dir(".")? {
        cmd!(sh, "dpkg-deb -x {file} .").quiet().run()?;
    }
    Ok(())
}

/// Unpacks a kernel with the packages that hold its modules, and gives its version.
fn unpack_kernel(sh: &Shell, package: &str, folder: &Path) -> Result<String> {
    let is_part = |name: &&str| {
        let kinds = ["linux-image-", "linux-binary-", "linux-modules-", "linux-modules-extra-"];
        let mut rests = kinds.iter().filter_map(|kind| name.strip_prefix(kind));
        rests.any(|rest| rest.starts_with(|it: char| it.is_ascii_digit()))
    };
    let needs =
        cmd!(sh, "apt-cache depends --recurse --important {package}").ignore_status().read()?;
    let parts: Vec<_> = needs.lines().filter(is_part).collect();
    ensure!(
        !parts.is_empty(),
        "apt knows no {package}: run apt-get update, or change SOFTROCE_KERNEL"
    );
    unpack(sh, &parts, folder)?;
    if !folder.join("lib/modules").exists() {
        symlink("usr/lib", folder.join("lib"))?;
    }
    let version =
        fs::read_dir(folder.join("lib/modules"))?.next().context("it has no modules")??;
    Ok(version.file_name().to_string_lossy().into())
}

/// Decompresses the modules and those that they need into `folder`. Gives their order of loading.
fn copy_modules(
    sh: &Shell,
    kernel: &Path,
    version: &str,
    names: &[String],
    folder: &Path,
) -> Result<Vec<String>> {
    cmd!(sh, "depmod -b {kernel} {version}").quiet().run()?;
    let probe = || cmd!(sh, "modprobe -d {kernel} -S {version} -C /dev/null --show-depends -a");
    // Older kernels' Soft-RoCE needs this one without saying so. Newer kernels lack it.
    let checksum = probe().arg("crc32_generic").ignore_stderr().read().unwrap_or_default();
    let others = probe().args(names).read().with_context(|| {
        format!("kernel {version} lacks a module that the guest needs: set SOFTROCE_KERNEL")
    })?;
    let mut order = Vec::new();
    for line in checksum.lines().chain(others.lines()) {
        let Some(file) = line.strip_prefix("insmod ").map(str::trim) else { continue };
        let stem = file.rsplit('/').next().and_then(|name| name.split(".ko").next());
        let name = format!("{}.ko", stem.unwrap_or(file));
        if !order.contains(&name) {
            let program = if file.ends_with(".zst") { "zstd" } else { "xz" };
            sh.write_file(folder.join(&name), cmd!(sh, "{program} -qdcf {file}").output()?.stdout)?;
            order.push(name);
        }
    }
    Ok(order)
}

fn build_siw(sh: &Shell, version: &str, folder: &Path, module: &Path) -> Result<()> {
    packages::need(sh, &["make", "gcc"])?;
    let release = version.trim_end_matches("-amd64");
    let source = format!("linux-source-{}", Vec::from_iter(version.split('.').take(2)).join("."));
    let [own, common] = ["amd64", "common"].map(|part| format!("linux-headers-{release}-{part}"));
    unpack(sh, &[&source, &format!("linux-kbuild-{release}"), &own, &common], folder)?;
    let sources = folder.join("usr/src");
    cmd!(sh, "tar -xf {sources}/{source}.tar.xz -C {folder} --strip-components=4")
        .arg(format!("{source}/drivers/infiniband/sw/siw"))
        .run()?;
    let makefile = format!("include {}/Makefile\n", sources.join(common).display());
    sh.write_file(sources.join(&own).join("Makefile"), makefile)?;
    let jobs = std::thread::available_parallelism()?.to_string();
    cmd!(sh, "make -s -j {jobs} -C {sources}/{own} M={folder}/siw")
        .args(["CONFIG_RDMA_SIW=m", "CONFIG_DEBUG_INFO_BTF_MODULES=", "modules"])
        .ignore_stdout()
        .run()?;
    Ok(cmd!(sh, "strip --strip-debug -o {module} {folder}/siw/siw.ko").run()?)
}
