//! A test in a process of its own, or with a second one that can be stopped and killed.

use super::{Outcome, PATIENCE, run};
use rustix::process::{self, Pid, Signal, WaitOptions};
use std::{
    io::{BufRead, BufReader, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command, Stdio},
    str::FromStr,
};

const IN_CHILD: &str = "VERBLINE_TEST_CHILD";

/// A user with no privileges.
pub const NOBODY: u32 = 65534;

/// Whether this is the calling test's own process. If not, runs the test in one: as `user` if that
/// is given and this is root.
pub fn in_own_process(user: Option<u32>) -> bool {
    const INSIDE: &str = "VERBLINE_TEST_OWN_PROCESS";
    if std::env::var_os(INSIDE).is_some() {
        return true;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    // This path works even for a user who may not enter the program's folder.
    let mut command = Command::new("/proc/self/exe");
    command.args(["--exact", &test, "--include-ignored", "--nocapture"]).env(INSIDE, "1");
    if let Some(user) = user.filter(|_| process::geteuid().is_root()) {
        command.uid(user).gid(user);
    }
    let output = command.output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
    for line in printed.lines().filter(|line| line.starts_with("SKIPPED")) {
        // Past the harness's capture.
        std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
    }
    false
}

/// The other process.
pub struct Peer {
    line: BufReader<UnixStream>,
    child: Option<Child>,
}

/// Runs `parent` here, and `child` in a process that runs the same test again.
pub fn in_two_processes(
    parent: impl AsyncFnOnce(&mut Peer) -> Outcome,
    child: impl AsyncFnOnce(&mut Peer) -> Outcome,
) {
    run(async {
        if std::env::var_os(IN_CHILD).is_some() {
            let line = std::io::stdin().as_fd().try_clone_to_owned()?;
            return child(&mut Peer { line: BufReader::new(line.into()), child: None }).await;
        }
        let (near, far) = UnixStream::pair()?;
        near.set_read_timeout(Some(PATIENCE))?;
        let child = Command::new(std::env::current_exe()?)
            .args(["--exact", "--include-ignored", "--nocapture"])
            .arg(std::thread::current().name().ok_or("no name")?)
            .env(IN_CHILD, "1")
            .stdin(OwnedFd::from(far))
            .stdout(Stdio::null())
            .spawn()?;
        parent(&mut Peer { line: BufReader::new(near), child: Some(child) }).await
    });
}

impl Peer {
    pub fn say(&mut self, word: impl std::fmt::Display) -> Outcome {
        Ok(self.line.get_mut().write_all(format!("{word}\n").as_bytes())?)
    }

    /// Blocks the thread, so that no poller of this process runs meanwhile.
    pub fn hear<T: FromStr<Err: std::error::Error + 'static>>(&mut self) -> Outcome<T> {
        let mut word = String::new();
        match self.line.read_line(&mut word)? {
            0 => Err("the other process has ended".into()),
            _ => Ok(word.trim().parse()?),
        }
    }

    /// Returns when both have got here.
    pub fn meet(&mut self) -> Outcome {
        self.say('.')?;
        self.hear::<char>().map(drop)
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(self.child.as_ref().expect("a child"))
    }

    pub fn stop(&self) -> Outcome {
        process::kill_process(self.pid(), Signal::STOP)?;
        let (_, status) =
            process::waitpid(Some(self.pid()), WaitOptions::UNTRACED)?.ok_or("none")?;
        assert!(status.stopped());
        Ok(())
    }

    pub fn kill(&mut self) -> Outcome {
        if let Some(mut child) = self.child.take() {
            child.kill()?;
            child.wait()?;
        }
        Ok(())
    }

    pub fn expect_success(&mut self) -> Outcome {
        assert!(self.child.take().ok_or("no child")?.wait()?.success());
        Ok(())
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}
