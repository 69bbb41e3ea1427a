//! Runs a command on the kernel's own verbs, on a machine with no RDMA device.

mod image;

use crate::packages::{self, has};
use anyhow::{Context, Result, bail, ensure};
use std::{
    env, io,
    path::{Path, PathBuf},
    process::{Command, ExitCode, Stdio},
};
use xshell::{Shell, cmd};

const USAGE: &str = "\
usage: cargo xtask vm [--siw] [--rw FOLDER] [--timeout SECONDS] [--env NAME]... COMMAND [ARGUMENT...]
       cargo xtask vm [--siw] --prepare    only installs and fetches what the first run would

It boots the distribution's kernel in QEMU (software emulation, no network card) with this machine's
files as its root, and runs COMMAND there as root, in the current folder. It gives the command's output
and status, or 125 if the guest itself failed. The guest's writes are thrown away, except under the
--rw folder. VERBLINE_*, RUST_*, RDMAV_* and each --env variable are passed on, and SOFTROCE_VM=1
tells the command that the machine is its own to break.

The guest has two Soft-RoCE devices, joined by a veth pair (MTU 4096; GID index 1 is IPv4):
  rxe0  veth0  192.0.2.1  2001:db8::1        rxe1  veth1  192.0.2.2  2001:db8::2
With --siw they are siw0 and siw1, of the kernel's software iWARP. Debian leaves that module out, so
the first run builds it from Debian's kernel source.

It needs x86-64 Debian or Ubuntu. SOFTROCE_KERNEL names another kernel package, and SOFTROCE_CACHE
another folder for it. The kernel is only unpacked there, never installed.";

const GUEST_FAILED: u8 = 125;
const TIMED_OUT: i32 = 124;
/// Byte-wise string copies, five levels of page tables and checks of access are slow to emulate.
const CPU: &str = "max,-erms,-fsrm,-la57,-smap,-smep,-pku,-pks";
/// With `norandmaps`, QEMU need not translate a program again each time that it starts.
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet panic=-1 maxcpus=1 mitigations=off \
    init_on_alloc=0 norandmaps sysrq_always_enabled tsc=reliable no_timer_check";

struct Job<'a> {
    is_siw: bool,
    writable: Option<PathBuf>,
    seconds: u32,
    variables: Vec<&'a str>,
    command: &'a [&'a str],
}

/// The guest runs this machine's programs, and its kernel comes from apt.
pub fn is_possible() -> bool {
    env::consts::ARCH == "x86_64" && has("apt-get")
}

pub fn install(sh: &Shell) -> Result<()> {
    ensure!(is_possible(), "the virtual machine needs x86-64 Debian or Ubuntu");
    let tools =
        ["qemu-system-x86", "busybox-static", "cpio", "kmod", "xz-utils", "zstd", "iproute2"];
    packages::need(sh, &[packages::RDMA_CORE, &tools].concat())
}

/// Quotes words for a shell.
pub fn quote(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let quoted =
        words.into_iter().map(|word| format!("'{}'", word.as_ref().replace('\'', r"'\''")));
    quoted.collect::<Vec<_>>().join(" ")
}

pub fn run(arguments: &[&str]) -> ExitCode {
    if matches!(arguments, ["--help" | "-h"]) {
        println!("{USAGE}");
        return ExitCode::SUCCESS;
    }
    let status = Job::parse(arguments).and_then(|job| job.run());
    status.inspect_err(|error| eprintln!("xtask: {error:#}")).unwrap_or(GUEST_FAILED).into()
}

impl<'a> Job<'a> {
    fn parse(command: &'a [&'a str]) -> Result<Self> {
        let variables = vec!["PATH", "HOME"];
        let mut job = Self { is_siw: false, writable: None, seconds: 1800, variables, command };
        loop {
            job.command = match job.command {
                ["--siw", rest @ ..] => {
                    job.is_siw = true;
                    rest
                }
                ["--rw", folder, rest @ ..] => {
                    ensure!(Path::new(folder).is_dir(), "--rw: {folder} is not a folder");
                    job.writable = Some(Path::new(folder).canonicalize()?);
                    rest
                }
                ["--timeout", seconds, rest @ ..] => {
                    job.seconds = seconds.parse().context("--timeout takes a number of seconds")?;
                    rest
                }
                ["--env", name, rest @ ..] => {
                    let is_name = name.starts_with(|it: char| !it.is_ascii_digit())
                        && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
                    ensure!(is_name, "--env: {name} is not a variable's name");
                    job.variables.push(name);
                    rest
                }
                ["--prepare"] => return Ok(Self { command: &[], ..job }),
                [program, ..] if !program.starts_with("--") => return Ok(job),
                _ => bail!(USAGE),
            }
        }
    }

    fn run(&self) -> Result<u8> {
        let sh = &Shell::new()?;
        install(sh)?;
        let image = image::prepare(sh, self.is_siw)?;
        if self.command.is_empty() {
            return Ok(0);
        }
        let shared = sh.create_temp_dir()?;
        let folder = shared.path();
        self.describe(sh, folder)?;
        let mut qemu = self.qemu(sh, &image, folder).spawn()?;
        // QEMU would empty a file that it opened as its output, so it gets a pipe.
        io::copy(&mut qemu.stdout.take().context("QEMU has no output")?, &mut io::stdout())?;
        let ended = qemu.wait()?;
        if let Ok(status) = sh.read_file(folder.join("status")).unwrap_or_default().trim().parse() {
            return Ok(status);
        }
        let console = sh.read_binary_file(folder.join("console")).unwrap_or_default();
        let console = String::from_utf8_lossy(&console);
        let lines: Vec<_> = console.lines().collect();
        eprintln!("{}", lines[lines.len().saturating_sub(40)..].join("\n"));
        ensure!(ended.code() != Some(TIMED_OUT), "the command ran past {} s", self.seconds);
        bail!("the guest stopped before the command ended; the end of its console is above")
    }

    /// Writes the files that the guest finds in `/job`.
    fn describe(&self, sh: &Shell, folder: &Path) -> Result<()> {
        let mut script = String::from("export SOFTROCE_VM=1\n");
        for (name, value) in env::vars_os() {
            let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
            let is_ours = ["VERBLINE_", "RUST_", "RDMAV_"].iter().any(|it| name.starts_with(it));
            if is_ours || self.variables.contains(&&*name) {
                script += &format!("export {}\n", quote([format!("{name}={value}")]));
            }
        }
        let here = quote([sh.current_dir().to_string_lossy()]);
        script += &format!("cd {here} || exit {GUEST_FAILED}\n{}\n", quote(self.command));
        sh.write_file(folder.join("command"), script)?;
        let provider = if self.is_siw { "siw" } else { "rxe" };
        sh.write_file(
            folder.join("boot"),
            format!("provider={provider}\n{}", include_str!("boot.sh")),
        )?;
        let writable = self.writable.clone().unwrap_or_default();
        Ok(sh.write_file(folder.join("rw"), writable.as_os_str().as_encoded_bytes())?)
    }

    fn qemu(&self, sh: &Shell, image: &Path, folder: &Path) -> Command {
        let share = |tag: &str, path: &Path, more: &str| {
            let path = path.to_string_lossy().replace(',', ",,");
            let options = format!("mount_tag={tag},security_model=none,multidevs=remap{more}");
            ["-virtfs".into(), format!("local,path={path},{options}")]
        };
        let seconds = self.seconds.to_string();
        let qemu = cmd!(
            sh,
            "timeout --foreground {seconds} qemu-system-x86_64 -accel tcg,thread=multi -cpu {CPU}
             -smp 2 -m 4096 -nodefaults -display none -nic none -no-reboot
             -kernel {image}/vmlinuz -initrd {image}/initrd -append {KERNEL_OPTIONS}
             -serial file:{folder}/console -device virtio-serial
             -chardev file,id=out,path=/dev/stdout -device virtserialport,chardev=out"
        );
        let mut qemu = Command::from(qemu);
        qemu.args(share("host", "/".as_ref(), ",readonly=on")).args(share("job", folder, ""));
        qemu.args(self.writable.iter().flat_map(|path| share("rw", path, "")));
        qemu.stdin(Stdio::null()).stdout(Stdio::piped());
        qemu
    }
}
