//! Tag matching, with more and more that waits under other tags or from other sources.

#![allow(missing_docs, reason = "criterion's macros make public functions")]

#[allow(dead_code, unused_imports)]
#[path = "../src/proto/endpoint/matching/mod.rs"]
mod matching;

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use matching::{Label, Message, Pattern, Posted, Unexpected};
use std::hint::black_box;

const WANTED: Label = Label { source: 0, tag: 0 };
const OTHERS: [u32; 4] = [0, 10, 1_000, 100_000];

struct Waiting(Label);

impl Message for Waiting {
    fn label(&self) -> Label {
        self.0
    }

    fn order(&self) -> u64 {
        0
    }
}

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
        (0..others).for_each(|number| queue.push(Waiting(other(number))));
        group.bench_function(BenchmarkId::new("other messages", others), |bencher| {
            bencher.iter(|| {
                queue.push(Waiting(black_box(WANTED)));
                let key = queue.find(&exactly(black_box(WANTED)), |_| true).expect("it waits");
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
        let post = |receives: &mut Posted<u32>, label| {
            let key = receives.insert(exactly(label), 0);
            receives.post(key);
        };
        (0..others).for_each(|number| post(&mut receives, other(number)));
        group.bench_function(BenchmarkId::new("other receives", others), |bencher| {
            bencher.iter(|| {
                post(&mut receives, black_box(WANTED));
                let key = receives.find(black_box(WANTED)).expect("it waits");
                receives.retire(key);
                receives.all.remove(key).state
            });
        });
    }
}

criterion_group!(benches, unexpected, posted);
criterion_main!(benches);
