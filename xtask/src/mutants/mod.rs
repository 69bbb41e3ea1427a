//! Shows that the strict stand-in card has teeth: breaks one rule of real cards at a time in a copy
//! of the library, and expects a test to fail in a stated way.

mod table;

use crate::workspace;
use anyhow::{Result, ensure};
use table::{MUTANTS, Mutant, Symptom};
use xshell::{Shell, cmd};

/// A test that hangs is stopped after so many seconds. Unmutated, each takes about one.
const PATIENCE: &str = "15";
/// The statuses of `timeout` and of a failed `cargo test`.
const TIMED_OUT: i32 = 124;
const FAILED: i32 = 101;

fn chosen(names: &[&str]) -> Result<Vec<&'static Mutant>> {
    for name in names {
        ensure!(MUTANTS.iter().any(|it| it.name == *name), "no mutant is named {name}");
    }
    Ok(MUTANTS.iter().filter(|it| names.is_empty() || names.contains(&it.name)).collect())
}

/// Makes sure that each edit still applies, which needs no build.
pub fn check(sh: &Shell, names: &[&str]) -> Result<()> {
    let tests = sh.read_dir("tests/strict")?.into_iter().filter(|path| path.is_file());
    let tests = tests.map(|file| sh.read_file(file)).collect::<Result<String, _>>()?;
    let mut faults = Vec::new();
    for Mutant { name, file, old, test, .. } in chosen(names)? {
        if sh.read_file(file)?.matches(old).count() != 1 {
            faults.push(format!("{name}: {file} must have `{old}` once"));
        }
        if !tests.contains(&format!("fn {test}")) {
            faults.push(format!("{name}: there is no test {test}"));
        }
    }
    ensure!(faults.is_empty(), "update xtask/src/mutants/table.rs:\n{}", faults.join("\n"));
    Ok(())
}

pub fn run(sh: &Shell, names: &[&str]) -> Result<()> {
    check(sh, names)?;
    let (mutants, work) = (chosen(names)?, workspace::target().join("mutants"));
    let copy = work.join("copy");
    sh.remove_path(&copy)?;
    workspace::copy_to(&copy)?;
    sh.change_dir(copy);
    sh.set_var("CARGO_TARGET_DIR", work.join("target"));
    sh.set_var("RUST_BACKTRACE", "0");

    let (status, output) = run_tests(sh, mutants.iter().map(|it| it.test))?;
    ensure!(status == Some(0), "the tests fail without any mutant:\n{output}");
    let mut survivors = Vec::new();
    for Mutant { name, file, old, new, test, symptom } in mutants {
        let original = sh.read_file(file)?;
        sh.write_file(file, original.replace(old, new))?;
        let (status, output) = run_tests(sh, [*test]).unwrap_or_else(|it| (None, it.to_string()));
        sh.write_file(file, original)?;
        let is_caught = match symptom {
            Symptom::Hang => status == Some(TIMED_OUT),
            Symptom::Says(words) => status == Some(FAILED) && output.contains(words),
        };
        if is_caught {
            println!("caught {name}: {symptom:?}");
        } else {
            eprintln!("{output}\nFAILED {name}: {test} ended with {status:?}, not {symptom:?}");
            survivors.push(*name);
        }
    }
    ensure!(survivors.is_empty(), "not caught: {}", survivors.join(" "));
    Ok(())
}

/// Their status and output. It fails if they do not build.
fn run_tests<'a>(
    sh: &Shell,
    names: impl IntoIterator<Item = &'a str>,
) -> Result<(Option<i32>, String)> {
    let test = ["cargo", "test", "--quiet", "--test", "strict"];
    let build = cmd!(sh, "env {test...} --no-run").ignore_status().output()?;
    ensure!(
        build.status.success(),
        "it does not build:\n{}",
        String::from_utf8_lossy(&build.stderr)
    );
    let ended = cmd!(sh, "timeout {PATIENCE} {test...} -- {names...}").ignore_status().output()?;
    Ok((
        ended.status.code(),
        String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into(),
    ))
}
