//! Counts what passed, failed and was skipped.
//!
//! A Rust test that finds that it cannot run can only pass, in libtest and in nextest alike. So it
//! prints `SKIPPED name: reason`, and is taken out of the passes here. A line that names no test
//! is for a part of one, which is counted as a skip beside its test's pass.

use anyhow::{Context, Result};
use std::{collections::BTreeMap, fmt, ops::AddAssign};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub passed: usize,
    pub failed: usize,
    pub skipped: usize,
}

/// The outcome of one run of tests.
#[derive(Default)]
pub struct Results {
    pub tally: Tally,
    /// What was skipped, and why.
    pub skips: Vec<(String, String)>,
}

impl Results {
    /// From nextest's report, which holds the output of each test.
    pub fn from_junit(report: &str) -> Result<Self> {
        let (document, mut results) = (roxmltree::Document::parse(report)?, Self::default());
        for case in document.descendants().filter(|node| node.has_tag_name("testcase")) {
            if case.children().any(|it| it.has_tag_name("failure") || it.has_tag_name("error")) {
                results.tally.failed += 1;
            } else {
                results.tally.passed += 1;
                let output: Vec<_> = case.children().filter_map(|node| node.text()).collect();
                let name = case.attribute("name").context("a test has no name")?;
                results.take_skips(&output.join("\n"), &[name]);
            }
        }
        Ok(results)
    }

    /// From the output of test programs that ran the tests called `names`.
    pub fn from_libtest(output: &str, names: &[&str]) -> Self {
        let mut results = Self::default();
        let mut rest = output;
        // One program at a time, since two may each have a test of one name.
        while let Some((before, summary)) = rest.split_once("\ntest result: ") {
            let mut numbers = summary.split(' ').filter_map(|word| word.parse::<usize>().ok());
            results.tally.passed += numbers.next().unwrap_or(0);
            results.tally.failed += numbers.next().unwrap_or(0);
            results.take_skips(before, names);
            rest = summary;
        }
        results
    }

    fn take_skips(&mut self, output: &str, names: &[&str]) {
        // A test with two processes may say it twice.
        let lines =
            output.lines().filter_map(|line| line.split_once("SKIPPED ")?.1.split_once(": "));
        for (what, reason) in lines.collect::<BTreeMap<_, _>>() {
            self.tally.passed = self.tally.passed.saturating_sub(names.contains(&what).into());
            self.tally.skipped += 1;
            self.skips.push((what.into(), reason.into()));
        }
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.passed += other.passed;
        self.failed += other.failed;
        self.skipped += other.skipped;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_test_that_nextest_passes_after_it_skipped_is_not_counted_as_passed() {
        let report = r#"<testsuites><testsuite>
            <testcase name="a::runs"><system-err></system-err></testcase>
            <testcase name="a::lacks"><system-err>SKIPPED a::lacks: no card
SKIPPED a::lacks: no card</system-err></testcase>
            <testcase name="partly"><system-err>SKIPPED example x: no card</system-err></testcase>
            <testcase name="fails"><failure/><system-err>SKIPPED fails: at first</system-err></testcase>
            <testcase name="aborts"><error/></testcase>
        </testsuite></testsuites>"#;
        let results = Results::from_junit(report).unwrap();
        assert_eq!(results.tally, Tally { passed: 2, failed: 2, skipped: 2 });
        assert_eq!(results.skips[0], ("a::lacks".into(), "no card".into()));
    }

    #[test]
    fn the_skips_of_each_libtest_program_are_taken_from_its_passes() {
        let output = "running 3 tests\n..SKIPPED a::lacks: no card\n.\n\
            test result: ok. 3 passed; 0 failed; 0 ignored\n\nrunning 2 tests\nSKIPPED a::lacks: no card\n.F\n\
            test result: FAILED. 1 passed; 1 failed; 0 ignored\n";
        let results = Results::from_libtest(output, &["a::lacks"]);
        assert_eq!(results.tally, Tally { passed: 2, failed: 1, skipped: 2 });
    }
}
