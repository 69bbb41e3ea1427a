#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| verbline::fuzz::run("net", bytes));
