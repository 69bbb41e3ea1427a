//! Tag matching, with more and more that waits under other tags or from other sources.

#![allow(missing_docs, reason = "criterion's macros make public functions")]

#[allow(dead_code, unused_imports)]
#[path = "../src/proto/endpoint/matching/mod.rs"]
mod matching;

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use matching::{Label, Pattern, Posted, Unexpected};
use std::hint::black_box;

const WANTED: Label = Label { source: 0, tag: 0 };
const OTHERS: [u32; 4] = [0, 10, 1_000, 100_000];

fn exactly(label: Label) -> Pattern {
    Pattern { source: Some(label.source), tag: label.tag, mask: u64::MAX }
}

/// Every other one differs from [`WANTED`] by its source alone.
fn other(number: u32) -> Label {
    Label { source: number + 1, tag: (number % 2 * number).into() }
}

/// A message arrives, waits, and is then received.
fn unexpected(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("message first");
    for others in OTHERS {
        let mut queue = Unexpected::default();
        (0..others).for_each(|number| queue.push(other(number), 0, number));
        group.bench_function(BenchmarkId::new("other messages", others), |bencher| {
            bencher.iter(|| {
                queue.push(black_box(WANTED), 1, 0);
                let key = queue.find(&exactly(black_box(WANTED))).expect("it waits");
                queue.remove(key)
            });
        });
    }
}

/// A receive is posted, waits, and then gets its message.
fn posted(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("receive first");
    for others in OTHERS {
        let mut receives = Posted::default();
        (0..others).for_each(|number| _ = receives.post(exactly(other(number)), number));
        group.bench_function(BenchmarkId::new("other receives", others), |bencher| {
            bencher.iter(|| {
                receives.post(exactly(black_box(WANTED)), 0);
                let key = receives.find(black_box(WANTED)).expect("it waits");
                receives.remove(key)
            });
        });
    }
}

criterion_group!(benches, unexpected, posted);
criterion_main!(benches);
