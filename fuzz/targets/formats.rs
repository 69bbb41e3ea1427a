#![no_main]

#[path = "../../perf/src/control/key.rs"]
mod perftest_key;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match bytes {
    [u8::MAX, edits @ ..] => _ = perftest_key::fuzz(edits),
    _ => verbline::fuzz::run("formats", bytes),
});
