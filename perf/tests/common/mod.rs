//! Running programs under a time limit, and reading what they print.

#![allow(dead_code, reason = "each test program uses a part")]

use serde_json::Value;
use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    sync::mpsc::{Receiver, channel},
    thread,
    time::{Duration, Instant},
};

pub const PERF: &str = env!("CARGO_BIN_EXE_verbline-perf");
pub const STOCK_TOOLS: [&str; 8] = [
    "ib_send_lat",
    "ib_send_bw",
    "ib_write_lat",
    "ib_write_bw",
    "ib_read_lat",
    "ib_read_bw",
    "ib_atomic_lat",
    "ib_atomic_bw",
];
/// Only a hang takes this long.
const HANG: Duration = Duration::from_secs(180);

/// A program, which is killed on drop.
pub struct Running {
    line: String,
    child: Child,
    stdout: Receiver<String>,
    stderr: Receiver<String>,
}

#[derive(Debug)]
pub struct Ended {
    pub line: String,
    pub status: ExitStatus,
    pub stdout: Vec<String>,
    pub stderr: Vec<String>,
}

/// Starts `verbline-perf` with `arguments`.
pub fn start(arguments: &str) -> Running {
    Running::start(PERF, arguments)
}

pub fn run(arguments: &str) -> Ended {
    start(arguments).end()
}

/// Starts a server on a free port of the loopback address. Gives what its client needs.
pub fn serve(arguments: &str) -> (Running, String) {
    let server = start(&format!("{arguments} --source_ip 127.0.0.1 -p 0"));
    let waiting = server.await_line("Waiting for a client");
    let port = waiting.rsplit(':').next().unwrap().to_owned();
    (server, format!("-p {port} 127.0.0.1"))
}

/// A folder of the calling test's own, with links to the program under the stock tools' names.
pub struct Links(PathBuf);

impl Links {
    pub fn new() -> Self {
        let name = format!("verbline-links-{}-{:x}", std::process::id(), fastrand::u64(..));
        let folder = std::env::temp_dir().join(name);
        fs::create_dir(&folder).unwrap();
        for tool in STOCK_TOOLS.into_iter().chain(["raw_ethernet_bw"]) {
            std::os::unix::fs::symlink(PERF, folder.join(tool)).unwrap();
        }
        Self(folder)
    }

    pub fn path(&self, name: &str) -> String {
        self.0.join(name).display().to_string()
    }

    pub fn start(&self, tool: &str, arguments: &str) -> Running {
        Running::start(&self.path(tool), arguments)
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// The help of a stock tool. If that is not installed, the test is skipped.
pub fn stock_help(tool: &str) -> Option<String> {
    // The tool itself ends its help with a failure.
    can_run("sh", &["-c", &format!("command -v {tool}")])
        .then(|| Running::start(tool, "--help").end().stdout.join("\n"))
}

/// Waits for `condition`, and fails if it never comes.
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < HANG, "waited in vain for: {what}");
        thread::sleep((started.elapsed() / 4).min(Duration::from_millis(10)));
    }
}

fn lines_of(pipe: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, receiver) = channel();
    let mut lines = BufReader::new(pipe).lines().map_while(Result::ok);
    thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
    receiver
}

impl Running {
    pub fn start(program: &str, arguments: &str) -> Self {
        Self::with_arguments(program, &Vec::from_iter(arguments.split_whitespace()))
    }

    pub fn with_arguments(program: &str, arguments: &[&str]) -> Self {
        let line = format!("{program} {}", arguments.join(" "));
        let mut child = Command::new(program)
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {line}: {error}"));
        let stdout = lines_of(child.stdout.take().unwrap());
        let stderr = lines_of(child.stderr.take().unwrap());
        Self { line, child, stdout, stderr }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Reads its output up to a line that contains `words`.
    pub fn await_line(&self, words: &str) -> String {
        let mut lines = std::iter::from_fn(|| self.stdout.recv_timeout(HANG).ok());
        lines.find(|line| line.contains(words)).unwrap_or_else(|| {
            let errors: Vec<_> =
                self.stderr.recv_timeout(Duration::from_secs(1)).into_iter().collect();
            panic!("{} never printed {words:?}: {errors:?}", self.line)
        })
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn end(mut self) -> Ended {
        let line = self.line.clone();
        eventually(&format!("the end of {line}"), || self.has_ended());
        let status = self.child.wait().unwrap();
        Ended {
            line,
            status,
            stdout: self.stdout.iter().collect(),
            stderr: self.stderr.iter().collect(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    #[track_caller]
    pub fn succeeded(&self) -> &Self {
        assert!(self.status.success(), "{self:#?}");
        self
    }

    /// Asserts a failure that was told in one line with `words` in it.
    #[track_caller]
    pub fn failed_with(&self, words: &str) {
        assert!(matches!(self.status.code(), Some(1 | 2)), "{self:#?}");
        assert!(
            matches!(&self.stderr[..], [line] if line.contains(words)),
            "{words:?} in {self:#?}"
        );
    }

    /// The objects of a run that succeeded and printed nothing else.
    #[track_caller]
    pub fn json(&self) -> Vec<Value> {
        self.succeeded().stdout.iter().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The rows of the table of a run that succeeded, ours or perftest's.
    #[track_caller]
    pub fn rows(&self) -> Vec<Vec<f64>> {
        let numbers = |line: &String| -> Vec<f64> {
            line.split_whitespace().map_while(|cell| cell.parse().ok()).collect()
        };
        self.succeeded().stdout.iter().map(numbers).filter(|row| row.len() >= 4).collect()
    }
}

/// Whether a tool that the test needs works here. If not, says so past the harness's capture.
pub fn can_run(program: &str, arguments: &[&str]) -> bool {
    let output = Command::new(program).args(arguments).output();
    let works = output.is_ok_and(|output| output.status.success());
    if !works {
        let test = thread::current().name().unwrap_or("a test").to_owned();
        let line = format!("SKIPPED {test}: {program} does not work here\n");
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
    works
}
