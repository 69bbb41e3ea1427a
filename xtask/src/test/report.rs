//! Runs checks one after another. A failure is noted, and the rest still run.

use super::tally::{Results, Tally};
use crate::workspace::is_set;
use anyhow::{Result, ensure};
use std::{cell::RefCell, collections::BTreeMap, time::Instant};

pub struct Report {
    start: Instant,
    /// With names to choose tests by, most runs rightly have none.
    is_filtered: bool,
    notes: RefCell<Notes>,
}

#[derive(Default)]
struct Notes {
    /// `None` until a check has tried to run tests.
    tests: Option<Tally>,
    failures: Vec<String>,
    skipped_checks: Vec<String>,
}

impl Report {
    pub fn new(is_filtered: bool) -> Self {
        Self { start: Instant::now(), is_filtered, notes: RefCell::default() }
    }

    pub fn check(&self, title: &str, check: impl FnOnce() -> Result<()>) {
        println!("=== {title}");
        let (start, result) = (Instant::now(), check());
        if let Err(error) = &result {
            println!("{error:#}");
            self.notes.borrow_mut().failures.push(title.into());
        }
        let outcome = if result.is_ok() { "ok" } else { "FAILED" };
        println!("=== {title}: {outcome} in {} s", start.elapsed().as_secs());
    }

    /// A check that runs tests, and gives their results and whether the runner succeeded.
    pub fn tests(&self, title: &str, run: impl FnOnce() -> Result<(Results, bool)>) {
        self.check(title, || {
            let (Results { tally, skips }, succeeded) = run()?;
            let mut by_reason = BTreeMap::<_, Vec<_>>::new();
            for (what, reason) in skips {
                by_reason.entry(reason).or_default().push(what);
            }
            for (reason, tests) in by_reason {
                match &tests[..] {
                    [one] => println!("SKIPPED {one}: {reason}"),
                    all => println!("SKIPPED {} and {} more: {reason}", all[0], all.len() - 1),
                }
            }
            println!("{tally}");
            *self.notes.borrow_mut().tests.get_or_insert_default() += tally;
            ensure!(succeeded && tally.failed == 0, "a test failed");
            ensure!(tally.passed > 0 || self.is_filtered, "no test ran");
            Ok(())
        });
    }

    /// Notes a check that this machine cannot make.
    pub fn skip(&self, title: &str, reason: &str) {
        println!("SKIPPED {title}: {reason}");
        self.notes.borrow_mut().skipped_checks.push(format!("{title}: {reason}"));
    }

    pub fn finish(self) -> Result<()> {
        let Notes { tests, failures, skipped_checks } = self.notes.into_inner();
        println!("=== All of it took {} s", self.start.elapsed().as_secs());
        skipped_checks.iter().for_each(|check| println!("SKIPPED {check}"));
        failures.iter().for_each(|title| println!("FAILED {title}"));
        if let Some(tests) = tests {
            println!("tests: {tests}");
        }
        ensure!(failures.is_empty(), "not every check passed");
        ensure!(tests != Some(Tally::default()), "no test has such a name");
        let may_skip = !is_set("VERBLINE_NO_SKIP");
        ensure!(may_skip || skipped_checks.is_empty(), "VERBLINE_NO_SKIP forbids skipping a check");
        Ok(())
    }
}
