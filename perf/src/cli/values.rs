//! What flags take, and how it is spelt.

use clap::ValueEnum;
use std::time::Duration;
use verbline::address::Mtu;

const LARGEST_SIZE: usize = 2 << 30;
const LONGEST_TIME: f64 = 1e7;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "UPPER")]
pub enum TransportName {
    Rc,
    Uc,
    Ud,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum AtomicType {
    FetchAndAdd,
    CmpAndSwap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum WaitName {
    /// Poll all the time
    Spin,
    /// Sleep until the device raises an event
    Sleep,
    /// Spin briefly and then sleep, as the library does by default
    SpinThenSleep,
}

/// Message sizes in bytes; never empty.
#[derive(Clone, Debug)]
pub struct Sizes(pub Vec<usize>);

/// The spelling of `value` on the command line.
pub fn spelling(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// `from`, and each double of it up to `to`. 1 follows 0.
pub fn doubling(from: usize, to: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(from), |size| Some(size.checked_mul(2)?.max(1)))
        .take_while(move |&size| size <= to)
}

pub fn parse_size(text: &str) -> Result<usize, String> {
    let (digits, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit.to_ascii_uppercase().as_str() {
        "" | "B" => Some(0),
        "K" | "KIB" => Some(10),
        "M" | "MIB" => Some(20),
        "G" | "GIB" => Some(30),
        _ => None,
    };
    let size = shift.and_then(|shift| digits.parse::<usize>().ok()?.checked_mul(1 << shift));
    size.filter(|&size| size <= LARGEST_SIZE)
        .ok_or_else(|| "a size is a number of bytes up to 2G, such as 64, 4K or 1M".into())
}

pub fn parse_sizes(text: &str) -> Result<Sizes, String> {
    let mut sizes = Vec::new();
    for item in text.split(',') {
        let (from, to) = item.split_once("..").unwrap_or((item, item));
        let (from, to) = (parse_size(from)?, parse_size(to)?);
        if from > to {
            return Err("a range starts with its smaller size".into());
        }
        sizes.extend(doubling(from, to));
    }
    Ok(Sizes(sizes))
}

pub fn parse_count(text: &str) -> Result<usize, &'static str> {
    let count = text.parse().ok().filter(|count| (1..=1 << 20).contains(count));
    count.ok_or("it takes a number from 1 to 1048576")
}

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=LONGEST_TIME).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it takes seconds, from 0.001 to 10000000")
}

pub fn parse_mtu(text: &str) -> Result<Mtu, String> {
    Mtu::new(parse_size(text)?).map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_units_lists_and_ranges() {
        assert_eq!(parse_sizes("0..4,3K,1MiB").unwrap().0, [0, 1, 2, 4, 3072, 1 << 20]);
        for bad in ["", "K", "-1", "3G", "8..4", "1,,2", "1T", "99999999999999999999"] {
            assert!(parse_sizes(bad).is_err(), "{bad}");
        }
    }
}
