//! What flags take, and how it is spelt.

use clap::ValueEnum;
use std::{
    net::{IpAddr, Ipv6Addr},
    time::Duration,
};
use verbline::address::Mtu;

pub const LARGEST_COUNT: u64 = 1 << 40;
pub const LARGEST_SIZE: usize = 2 << 30;
pub const LONGEST_TIME: f64 = 1e7;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ForcedLink {
    #[value(name = "IB")]
    InfiniBand,
    #[value(name = "Ethernet")]
    Ethernet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum RateUnit {
    /// MiB a second
    #[value(name = "M")]
    Mebibytes,
    /// Gbit a second
    #[value(name = "g")]
    Gigabits,
    /// Messages a second
    #[value(name = "p")]
    Messages,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LimiterKind {
    /// The card, for each queue pair, at the rate of an InfiniBand link such as 2.5 or 100
    #[value(name = "HW")]
    Card,
    /// This program, over all queue pairs
    #[value(name = "SW")]
    Software,
    #[value(name = "PP", hide = true)]
    PacketPacing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Figure {
    Bandwidth,
    MessageRate,
    Latency,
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

/// Seconds, which may be 0.
pub fn parse_span(text: &str) -> Result<Duration, &'static str> {
    if text.parse() == Ok(0.0) { Ok(Duration::ZERO) } else { parse_seconds(text) }
}

pub fn parse_gap(text: &str) -> Result<Duration, &'static str> {
    let micros = text.parse().ok().filter(|micros| *micros <= 1_000_000);
    micros.map(Duration::from_micros).ok_or("it takes microseconds, from 0 to 1000000")
}

pub fn parse_positive(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0);
    number.ok_or("it takes a number above 0")
}

/// A number in decimal, or in hexadecimal after `0x`.
pub fn parse_number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let number = text.strip_prefix("0x").map_or(text.parse(), |hex| u64::from_str_radix(hex, 16));
    let most = u64::MAX >> (64 - 8 * size_of::<T>());
    let number = number.ok().and_then(|number| number.try_into().ok());
    number.ok_or_else(|| format!("it takes a number from 0 to {most}"))
}

pub fn parse_transport(text: &str) -> Result<TransportName, String> {
    let reason = match text.to_ascii_uppercase().as_str() {
        "DC" => "DC needs a vendor's hardware: NVIDIA's cards. ",
        "SRD" => "SRD needs a vendor's hardware: Amazon's EFA. ",
        "XRC" => "verbline has no XRC. ",
        _ => "",
    };
    TransportName::from_str(text, true).map_err(|_| format!("{reason}Choose one of RC, UC, UD"))
}

pub fn parse_group(text: &str) -> Result<IpAddr, &'static str> {
    let bytes = text.split(':').map(|byte| byte.parse().ok()).collect::<Option<Vec<u8>>>();
    let gid = bytes.and_then(|bytes| <[u8; 16]>::try_from(bytes).ok());
    let group = gid.map(|gid| Ipv6Addr::from(gid).to_canonical()).or(text.parse().ok());
    group.filter(IpAddr::is_multicast).ok_or("it takes a multicast address")
}

pub fn parse_mtu(text: &str) -> Result<Mtu, String> {
    Mtu::new(parse_size(text)?).map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_an_ip_address_or_sixteen_decimal_bytes() {
        let mapped = parse_group("0:0:0:0:0:0:0:0:0:0:255:255:239:1:2:3");
        assert_eq!(mapped, Ok(IpAddr::from([239, 1, 2, 3])));
        assert_eq!(
            parse_group("255:21:0:0:0:0:0:0:0:0:0:0:0:0:0:16"),
            Ok("ff15::10".parse().unwrap())
        );
        assert!(parse_group("ff15::10").is_ok() && parse_group("192.0.2.1").is_err());
    }

    #[test]
    fn sizes_take_units_lists_and_ranges() {
        assert_eq!(parse_sizes("0..4,3K,1MiB").unwrap().0, [0, 1, 2, 4, 3072, 1 << 20]);
        for bad in ["", "K", "-1", "3G", "8..4", "1,,2", "1T", "99999999999999999999"] {
            assert!(parse_sizes(bad).is_err(), "{bad}");
        }
    }
}
