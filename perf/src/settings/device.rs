//! The device that the flags ask for.

use super::Settings;
use crate::cli::ForcedLink;
use anyhow::{Context, Result, bail, ensure};
use std::path::PathBuf;
use verbline::{
    Device, DeviceBuilder,
    address::PKey,
    info::{FabricKind, GidKind, LinkLayer, PortInfo},
};

/// The port that `device` was opened on.
pub fn port_of(device: &Device) -> Result<&PortInfo> {
    let port = device.info().ports.iter().find(|port| port.number == device.port());
    port.context("the device has no port")
}

/// Reads a file of the port's folder in sysfs.
pub fn read_port_file(device: &Device, name: &str) -> Result<String> {
    let folder = format!("/sys/class/infiniband/{}/ports/{}", device.name(), device.port());
    let path = PathBuf::from(folder).join(name);
    let text = std::fs::read_to_string(&path);
    Ok(text.with_context(|| format!("cannot read {}", path.display()))?.trim().to_owned())
}

impl Settings {
    /// The device, as far as it can be chosen without looking at it.
    pub fn device(&self) -> DeviceBuilder {
        let flags = &self.flags;
        let mut builder = Device::builder().relaxed_ordering(!flags.memory.disable_pcie_relaxed);
        if let Some(name) = &flags.device {
            builder = builder.name(name);
        }
        if let Some(port) = flags.ib_port {
            builder = builder.port(port);
        }
        if let Some(index) = flags.gid_index {
            builder = builder.gid_index(index);
        }
        if let Some(ip) = flags.source_ip.filter(|_| self.is_client() && self.meets_by_cm()) {
            builder = builder.address(ip);
        }
        if let Some(level) = flags.service_level {
            builder = builder.service_level(level);
        }
        if let Some(class) = self.traffic_class() {
            builder = builder.traffic_class(class);
        }
        if let Some(vector) = flags.vector {
            builder = builder.completion_vector(vector);
        }
        builder
    }

    /// The device for the run itself. `seen` is the same one, opened from [`Self::device`].
    pub fn device_like(&self, seen: &Device) -> Result<DeviceBuilder> {
        let (flags, port) = (&self.flags, port_of(seen)?);
        self.check_device(seen)?;
        let mut builder = self.device().wait(self.wait());
        if self.picks_ipv6_gid(port) {
            let entries = port.gids.iter().filter(|entry| entry.gid.to_ip().is_ipv6());
            let best = entries.min_by_key(|entry| entry.kind != GidKind::RoceV2);
            let best = best.context("--ipv6: the port has no IPv6 GID. Give its interface one")?;
            builder = builder.port(port.number).gid_index(best.index);
        }
        if let Some(index) = flags.path.pkey_index.filter(|_| seen.fabric() == FabricKind::Verbs) {
            let text = read_port_file(seen, &format!("pkeys/{index}")).context("--pkey_index")?;
            let pkey = u16::from_str_radix(text.trim_start_matches("0x"), 16);
            builder = builder.pkey(PKey::new(pkey.context("--pkey_index")?));
        }
        Ok(builder)
    }

    pub(super) fn picks_ipv6_gid(&self, port: &PortInfo) -> bool {
        let flags = &self.flags;
        let is_free = flags.gid_index.is_none() && !flags.rdma_cm;
        flags.path.ipv6 && is_free && port.link_layer == LinkLayer::Ethernet
    }

    fn check_device(&self, device: &Device) -> Result<()> {
        let (flags, name) = (&self.flags, device.name());
        let is_named = flags.device.is_some() || std::env::var_os("VERBLINE_DEVICE").is_some();
        if device.fabric() != FabricKind::Verbs {
            // A script that expects a card must not be given the figures of TCP.
            ensure!(
                is_named || !self.invocation.is_linked,
                "no RDMA card is active: see `verbline-perf doctor`, or give -d shm or -d net"
            );
            ensure!(
                self.static_rate().is_none(),
                "only a card limits its own rate, and {name} is none: add --rate_limit_type SW"
            );
        }
        if flags.path.force_link == Some(ForcedLink::InfiniBand)
            && port_of(device)?.link_layer == LinkLayer::Ethernet
        {
            bail!("--force-link: {name} is on Ethernet, which has no LIDs. Leave the flag out");
        }
        self.second_port(device).map(drop)
    }

    /// The port of the second half of the lanes, with `-O`.
    pub fn second_port<'a>(&self, device: &'a Device) -> Result<Option<&'a PortInfo>> {
        let other = device.info().ports.iter().find(|port| port.number != device.port());
        let lack = || format!("-O needs two ports, and {} has one", device.name());
        self.flags.path.dualport.then(|| other.with_context(lack)).transpose()
    }

    /// Whether queue pairs on `port` tell their GID, and not only their LID.
    pub fn goes_by_gid(&self, port: &PortInfo) -> bool {
        let forced = self.flags.path.force_link.map(|link| link == ForcedLink::Ethernet);
        self.flags.gid_index.is_some() || forced.unwrap_or(port.link_layer != LinkLayer::InfiniBand)
    }

    pub fn traffic_class(&self) -> Option<u8> {
        self.flags.path.tos.or(self.flags.traffic_class)
    }
}
