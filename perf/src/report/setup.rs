//! What a report says about the run, beside its figures.

use crate::settings::Settings;
use verbline::{
    Device,
    address::{Mtu, QueuePairAddress},
    memory::RemoteWindow,
};

/// One end of a lane, and the window that goes with it.
pub type End = (QueuePairAddress, Option<RemoteWindow>);

pub struct Setup<'a> {
    pub settings: &'a Settings,
    pub device: &'a Device,
    /// The program at the other end.
    pub peer: &'static str,
    pub mtu: Mtu,
    /// What the benchmark chose, for the table's heading.
    pub details: Vec<(&'static str, String)>,
    /// The local and the remote ends of the lanes, if those are plain queue pairs.
    pub ends: [Vec<End>; 2],
    /// With `-C`, the ticks of the cycle counter in a nanosecond.
    pub cycles: Option<f64>,
}
