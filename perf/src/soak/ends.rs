//! The two devices between which a soak runs.

use std::net::IpAddr;
use verbline::Device;

#[derive(Clone)]
pub struct Ends {
    pub near: Device,
    pub far: Device,
    /// Where the far end listens.
    pub far_ip: Option<IpAddr>,
}
