//! The settings that an operator gives without a rebuild.

use super::options::{OpenOptions, Site};
use crate::{Error, Result, address::PKey, address::parse_number};
use std::{collections::BTreeMap, ffi::OsString, ops::RangeInclusive};

const PREFIX: &str = "VERBLINE_";
/// The variables that only cards follow, each with what other stacks call it.
const FOR_CARDS: [(&str, &[&str]); 6] = [
    ("CARDS", &["HCA", "DEVICES"]),
    ("DEVICE_PORT", &["IB_PORT"]),
    ("GID_INDEX", &["GID"]),
    ("PKEY", &["PARTITION"]),
    ("SERVICE_LEVEL", &["SL"]),
    ("TRAFFIC_CLASS", &["TC", "TOS", "DSCP"]),
];
/// The last three are read where they are used.
const OTHERS: [&str; 4] = ["DEVICE", "ADDRESS", "FABRICS", "IO_URING"];

/// The variables of ours that are not empty, without their prefix.
pub(super) struct Environment(BTreeMap<String, String>);

impl Environment {
    pub fn read() -> Self {
        Self::of(std::env::vars_os())
    }

    fn of(variables: impl Iterator<Item = (OsString, OsString)>) -> Self {
        let ours = variables.filter_map(|(name, value)| {
            let (name, value) = (name.to_str()?.strip_prefix(PREFIX)?, value.to_string_lossy());
            Some((name.to_owned(), value.trim().to_owned())).filter(|(_, value)| !value.is_empty())
        });
        Self(ours.collect())
    }

    pub fn options(&self) -> Result<OpenOptions> {
        self.0.keys().try_for_each(|name| check_name(name))?;
        let byte = |name, range| Ok::<_, Error>(self.number(name, range)?.map(|it| it as u8));
        let cards = self.0.get("CARDS").map(|list| {
            list.split([',', ' ']).filter(|name| !name.is_empty()).map(String::from).collect()
        });
        Ok(OpenOptions {
            name: self.0.get("DEVICE").cloned(),
            cards,
            port: byte("DEVICE_PORT", 1..=255)?,
            gid_index: byte("GID_INDEX", 0..=255)?,
            address: None,
            site: Site {
                pkey: self.number("PKEY", 1..=0xffff)?.map(|pkey| PKey::new(pkey as u16)),
                service_level: byte("SERVICE_LEVEL", 0..=15)?,
                traffic_class: byte("TRAFFIC_CLASS", 0..=255)?,
                ..Site::default()
            },
        })
    }

    fn number(&self, name: &str, range: RangeInclusive<u64>) -> Result<Option<u64>> {
        let Some(text) = self.0.get(name) else { return Ok(None) };
        let (least, most) = (range.start(), range.end());
        let number = parse_number(text, name, *most).ok().filter(|number| range.contains(number));
        number.map(Some).ok_or_else(|| {
            Error::invalid(format!(
                "{PREFIX}{name} is {text:?}, but must be a number from {least} to {most}, in decimal \
                 or after `0x`"
            ))
        })
    }

    /// Adds the variables for cards to the error of one that does not open, as they may be its cause.
    pub fn blame(&self, error: Error) -> Error {
        let set = |(name, _): &(&str, _)| Some(format!("{PREFIX}{name}={}", self.0.get(*name)?));
        let set: Vec<_> = FOR_CARDS.iter().filter_map(set).collect();
        match set[..] {
            [] => error,
            _ => Error::new(error.kind(), format!("{error} (with {})", set.join(" "))),
        }
    }
}

/// Refuses a name that was meant to be one of ours. Any other may be a script's or a later release's.
fn check_name(name: &str) -> Result<()> {
    let known = || FOR_CARDS.into_iter().chain(OTHERS.map(|name| (name, &[][..])));
    if known().any(|(known, _)| known == name) {
        return Ok(());
    }
    let upper = name.to_ascii_uppercase();
    let meant = known().find(|(known, aliases)| {
        aliases.contains(&&*upper) || strsim::osa_distance(known, &upper) <= known.len().div_ceil(6)
    });
    meant.map_or(Ok(()), |(meant, _)| {
        Err(Error::invalid(format!("{PREFIX}{name} is not a setting. Write {PREFIX}{meant}")))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(variables: &[(&str, &str)]) -> Result<OpenOptions> {
        Environment::of(variables.iter().map(|&(name, value)| (name.into(), value.into())))
            .options()
    }

    #[test]
    fn values_are_decimal_or_hexadecimal_and_an_empty_one_is_not_set() {
        let set = [
            ("VERBLINE_CARDS", "mlx5_2, mlx5_0"),
            ("VERBLINE_PKEY", "0x8001"),
            ("VERBLINE_TRAFFIC_CLASS", " 106 "),
            ("VERBLINE_GID_INDEX", ""),
        ];
        let options = options(&set).unwrap();
        assert_eq!(options.cards.unwrap(), ["mlx5_2", "mlx5_0"]);
        let Site { pkey, traffic_class, .. } = options.site;
        assert_eq!((pkey, traffic_class), (Some(PKey::new(0x8001)), Some(106)));
        assert_eq!(options.gid_index, None);
    }

    #[test]
    fn a_bad_value_or_a_misspelt_name_is_named_with_its_remedy() {
        for (name, value, words) in [
            ("VERBLINE_SERVICE_LEVEL", "16", "from 0 to 15"),
            ("VERBLINE_DEVICE_PORT", "0", "from 1 to 255"),
            ("VERBLINE_PKEY", "default", "is \"default\""),
            ("VERBLINE_P_KEY", "1", "Write VERBLINE_PKEY"),
            ("VERBLINE_TOS", "1", "Write VERBLINE_TRAFFIC_CLASS"),
            ("VERBLINE_gid_idnex", "1", "Write VERBLINE_GID_INDEX"),
        ] {
            let message = options(&[(name, value)]).unwrap_err().to_string();
            assert!(message.contains(name) && message.contains(words), "{message}");
        }
        // Kubernetes sets the first two for a service named verbline.
        let others = ["VERBLINE_PORT", "VERBLINE_SERVICE_HOST", "VERBLINE_PERF", "OTHER_PKEY"];
        assert!(options(&others.map(|name| (name, "x"))).is_ok());
    }
}
