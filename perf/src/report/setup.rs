//! What a report says about the run, beside its figures.

use crate::settings::Settings;
use verbline::{Device, address::Mtu};

pub struct Setup<'a> {
    pub settings: &'a Settings,
    pub device: &'a Device,
    /// The program at the other end.
    pub peer: &'static str,
    pub mtu: Mtu,
    /// What the benchmark chose, for the table's heading.
    pub details: Vec<(&'static str, String)>,
}
