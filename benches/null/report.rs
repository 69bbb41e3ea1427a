//! Runs scenarios in processes of their own, and prints what they cost.

use crate::{is_ping_pong, standin};
use std::{io::ErrorKind, process::Command};

/// Instructions are the difference between a run of this many messages and one of thrice as many.
const COUNTED: usize = 1 << 17;
/// The same for a ping-pong, whose messages each take far longer.
const COUNTED_IN_PING_PONG: usize = 1 << 14;
/// The loopback device's side of the data path. It checks every request, at a cost that no card has.
const DEVICE_CALLS: [&str; 5] =
    ["post::send", "post::receive", "post::receive_shared", "completion::poll", "completion::arm"];
/// Timings are the median of so many pairs, run in turn.
const PAIRS: usize = 9;

#[derive(Debug)]
pub struct Run {
    seconds: f64,
    messages_a_doorbell: f64,
    waits: f64,
}

/// What it wrote to its standard output and error.
fn output_of(command: &mut Command) -> [String; 2] {
    let output = command.output().unwrap_or_else(|error| match error.kind() {
        ErrorKind::NotFound => panic!("{:?} is not installed", command.get_program()),
        _ => panic!("cannot run {command:?}: {error}"),
    });
    let texts = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{command:?} failed: {}", texts[1]);
    texts
}

fn command(scenario: &str) -> Command {
    standin::command(if is_ping_pong(scenario) { "loopback" } else { "null" })
}

fn counted(scenario: &str) -> usize {
    if is_ping_pong(scenario) { COUNTED_IN_PING_PONG } else { COUNTED }
}

pub fn run(scenario: &str, count: usize) -> Run {
    let [line, _] = output_of(command(scenario).args([scenario, &count.to_string()]));
    let numbers: Vec<f64> = line.split_whitespace().map(|word| word.parse().unwrap()).collect();
    Run { seconds: numbers[0], messages_a_doorbell: numbers[1] / numbers[2], waits: numbers[3] }
}

fn callgrind(scenario: &str, count: usize, file: &str) -> f64 {
    let plain = command(scenario);
    let uncounted = DEVICE_CALLS.map(|call| format!("--toggle-collect=verbline_standin::{call}"));
    let [_, log] = output_of(
        Command::new("valgrind")
            .envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))))
            .args(["--tool=callgrind", &format!("--callgrind-out-file={file}")])
            .args(uncounted)
            // It must follow the toggles, each of which turns it off.
            .arg("--collect-atstart=yes")
            .arg(plain.get_program())
            .args([scenario, &count.to_string()]),
    );
    let total = log.lines().find_map(|line| line.split_once("Collected :")).expect("a total");
    total.1.trim().parse().unwrap()
}

pub fn profile(scenario: &str) {
    let (file, count) = (
        format!("callgrind.out.{scenario}"),
        if is_ping_pong(scenario) { 100_000 } else { 1_000_000 },
    );
    callgrind(scenario, count, &file);
    println!("{count} messages; read the profile with `callgrind_annotate {file}`");
}

pub fn instructions_a_message(scenario: &str) -> f64 {
    let [short, long] =
        [1, 3].map(|times| callgrind(scenario, times * counted(scenario), "/dev/null"));
    (long - short) / (2 * counted(scenario)) as f64
}

pub fn instructions() {
    println!("| instructions a message | verbline | beside | | more |\n|---|---|---|---|---|");
    let mut known = std::collections::HashMap::new();
    for (ours, other) in [
        ("send-batch", "send-batch-by-hand"),
        ("recv-batch", "recv-batch-by-hand"),
        ("send-one", "send-one-by-hand"),
        ("sink", "send-batch-by-hand"),
        ("stream", "recv-batch-by-hand"),
        ("tasks", "send-batch-by-hand"),
        ("beside-idle", "send-one"),
        ("pool", "vec"),
    ] {
        let [cost, base] = [ours, other]
            .map(|name| *known.entry(name).or_insert_with(|| instructions_a_message(name)));
        println!("| {ours} | {cost:.1} | {other} | {base:.1} | {:+.1} |", cost - base);
    }
    println!();
    for scenario in ["tasks", "tokio-tasks", "sink"] {
        println!(
            "{scenario}: {:.1} messages a doorbell",
            run(scenario, COUNTED).messages_a_doorbell
        );
    }
    println!();
}

/// Each layer's cost of one message, sent and received.
pub fn layers() {
    println!("| sent and received | instructions | over a queue pair | waits |\n|---|---|---|---|");
    for scenarios in [
        ["pair-one", "conn-one", "tag-one"],
        ["pair-batch", "conn-batch", "tag-batch"],
        ["shm-pair", "shm-conn", "shm-tag"],
    ] {
        let costs = scenarios.map(instructions_a_message);
        for (name, cost) in scenarios.into_iter().zip(costs) {
            let waits = run(name, counted(name)).waits / counted(name) as f64;
            println!("| {name} | {cost:.1} | {:+.1} | {waits:.3} |", cost - costs[0]);
        }
    }
    for name in ["page", "page-unprepared"] {
        println!("| {name} | {:.1} | | |", instructions_a_message(name));
    }
    println!();
}

pub fn timings() {
    println!("| rate | million a second | beside | ratio | spread |\n|---|---|---|---|---|");
    for (ours, threads, other, count) in [
        ("two-threads", 2.0, "send-batch", 120_000_000),
        ("two-threads-by-hand", 2.0, "send-batch-by-hand", 300_000_000),
        ("send-batch", 1.0, "send-batch-by-hand", 20_000_000),
        ("beside-idle", 1.0, "send-one", 8_000_000),
        ("pool", 1.0, "vec", 50_000_000),
    ] {
        // A run with no messages takes the time of setting up.
        let rate = |name| count as f64 / (run(name, count).seconds - run(name, 0).seconds) / 1e6;
        let mut pairs = [(); PAIRS].map(|()| {
            let ours = threads * rate(ours);
            (ours / rate(other), ours)
        });
        pairs.sort_by(|one, other| one.0.total_cmp(&other.0));
        let ((ratio, rate), least, most) = (pairs[PAIRS / 2], pairs[0].0, pairs[PAIRS - 1].0);
        println!("| {ours} | {rate:.1} | {other} | {ratio:.2} | {least:.2} to {most:.2} |");
    }
}
