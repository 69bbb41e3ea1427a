use super::handle::{Device, Shards};
use crate::{
    Error, Result, Wait,
    address::PKey,
    fabric::{self, Fabric, OpenOptions},
    poller::{Driving, PollerSettings},
    reactor::Reactor,
};
use std::{fmt, net::IpAddr, sync::Arc};

/// The settings of a [`Device`]. Each has a default that suits most programs.
///
/// ```
/// use verbline::{Device, Wait};
/// let device = Device::builder().pool_limit(4 << 20).wait(Wait::Sleep).open()?;
/// assert_eq!(device.pool().usage().limit, 4 << 20);
/// # Ok::<(), verbline::Error>(())
/// ```
#[must_use]
pub struct DeviceBuilder {
    options: OpenOptions,
    poller: PollerSettings,
}

impl Default for DeviceBuilder {
    fn default() -> Self {
        let driving = Driving::Default;
        let poller =
            PollerSettings { wait: Wait::default(), driving, poll_batch: 64, pool_limit: None };
        Self { options: OpenOptions::default(), poller }
    }
}

impl Device {
    /// Opens the device that `VERBLINE_DEVICE` names, else all that this host has.
    ///
    /// Each connection then takes the best [path](crate::Connection::path) to its peer: shared memory,
    /// a card or TCP. All else is on the best card that has an active port, or without one on `net`.
    /// [`name`](Self::name) tells which.
    ///
    /// # Errors
    /// As for [`DeviceBuilder::open`].
    pub fn open_default() -> Result<Self> {
        Self::builder().open()
    }

    /// Opens a card such as `mlx5_0`, or the software fabric `shm` or `net`. Its connections stay on it.
    ///
    /// # Errors
    /// As for [`DeviceBuilder::open`].
    pub fn open(name: &str) -> Result<Self> {
        Self::builder().name(name).open()
    }

    /// Chooses the port, the pool's limit, the way to wait and more.
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder::default()
    }
}

impl DeviceBuilder {
    /// The device to open. It wins over `VERBLINE_DEVICE`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.options.name = Some(name.into());
        self
    }

    /// The cards that the default device may use, best first, beside shared memory and TCP. By
    /// default those in `VERBLINE_CARDS`, and else all.
    pub fn cards(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.options.cards = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// The port, from 1. By default `VERBLINE_DEVICE_PORT` on a card, and else the first active one.
    pub fn port(mut self, number: u8) -> Self {
        self.options.port = Some(number);
        self
    }

    /// The entry of the port's GID table. By default `VERBLINE_GID_INDEX` on a card, and else on RoCE
    /// a v2 one of this network namespace, IPv4 before IPv6.
    pub fn gid_index(mut self, index: u8) -> Self {
        self.options.gid_index = Some(index);
        self
    }

    /// The local IP address. It picks the GID on RoCE, and is where `net`'s queue pairs listen.
    pub fn address(mut self, address: IpAddr) -> Self {
        self.options.address = Some(address);
        self
    }

    /// The partition of all traffic on its cards. By default `VERBLINE_PKEY`, and else that of the
    /// connection manager's path, or the first in which the port is a full member.
    pub fn pkey(mut self, pkey: PKey) -> Self {
        self.options.site.pkey = Some(pkey);
        self
    }

    /// The service level of all traffic on its cards, 0 to 15. By default `VERBLINE_SERVICE_LEVEL`, and
    /// else that of the connection manager's path, or 0.
    pub fn service_level(mut self, level: u8) -> Self {
        self.options.site.service_level = Some(level);
        self
    }

    /// The traffic class of all traffic on its cards: on Ethernet the TOS byte, which is four times the
    /// DSCP. By default `VERBLINE_TRAFFIC_CLASS`, and else that of the connection manager's path, or 0.
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.options.site.traffic_class = Some(class);
        self
    }

    /// Whether a card may reorder its accesses to the pool and to registered memory. By default it may.
    pub fn relaxed_ordering(mut self, is_allowed: bool) -> Self {
        self.options.site.relaxed_ordering = Some(is_allowed);
        self
    }

    /// The completion vector, and so the interrupt, by which a card wakes its pollers, from 0. By default
    /// each poller has the next one.
    pub fn completion_vector(mut self, vector: u16) -> Self {
        self.options.site.completion_vector = Some(vector);
        self
    }

    /// The most memory that the pool registers, from 64 KiB. By default 4 GiB, or on a card three
    /// quarters of the locked-memory limit if that is less.
    pub fn pool_limit(mut self, bytes: usize) -> Self {
        self.poller.pool_limit = Some(bytes);
        self
    }

    /// Whether futures spin or sleep.
    pub fn wait(mut self, wait: Wait) -> Self {
        self.poller.wait = wait;
        self
    }

    /// The most completions taken from the device at once, from 1 to 65,536. By default 64.
    pub fn poll_batch(mut self, completions: usize) -> Self {
        self.poller.poll_batch = completions;
        self
    }

    /// What wakes the poller when no future spins on it. By default the tokio runtime that polls its
    /// futures, and where there is none, [`AsyncIo`](crate::reactor::AsyncIo).
    pub fn reactor(mut self, reactor: impl Reactor) -> Self {
        self.poller.driving = Driving::Reactor(Box::new(reactor));
        self
    }

    /// Starts no thread and uses no reactor: your loop drives the poller, with [`Poller::turn`](crate::Poller::turn) or
    /// [`Poller::block_on`](crate::Poller::block_on). Resolving a host name or a RoCE neighbour then blocks its caller.
    ///
    /// Futures still spin as the [`wait`](Self::wait) policy says; [`Wait::Sleep`] leaves all
    /// spinning to your loop.
    pub fn hosted(mut self) -> Self {
        self.poller.driving = Driving::Host;
        self
    }

    /// Opens the device.
    ///
    /// # Errors
    /// `NotFound`, with the devices present, if the named one is missing; there is no fallback.
    /// `PortDown` if its port is not active. `InvalidInput` for a setting out of range, here or in
    /// the environment.
    pub fn open(self) -> Result<Device> {
        let fabric = fabric::open(&self.options)?;
        let info = fabric.info();
        crate::log::info!(device = %info.name, fabric = %info.fabric, "opened a device");
        self.start(fabric, true)
    }

    /// Opens `device` again for another core: a new pool and a new poller, which share nothing with
    /// the first on the steady path. Buffers, windows and address handles work on both. The cards
    /// and their settings are `device`'s.
    ///
    /// ```
    /// use verbline::Device;
    /// let first = Device::open_default()?;
    /// let second = Device::builder().open_sibling(&first)?;
    /// assert_eq!(second.name(), first.name());
    /// # Ok::<(), verbline::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` for a setting out of range, or `OutOfResources`.
    pub fn open_sibling(self, device: &Device) -> Result<Device> {
        self.start(device.seam().clone(), false)
    }

    fn start(self, fabric: Arc<dyn Fabric>, is_first: bool) -> Result<Device> {
        if !(1..=65536).contains(&self.poller.poll_batch) {
            return Err(Error::invalid("a poll batch is from 1 to 65,536 completions"));
        }
        let PollerSettings { wait, poll_batch, pool_limit, .. } = self.poller;
        // A limit, a reactor or a loop of the user's is for one pool and one poller.
        let may_spread =
            is_first && pool_limit.is_none() && matches!(self.poller.driving, Driving::Default);
        let device = Device::new(fabric, self.poller)?;
        let shards = may_spread.then(|| Arc::new(Shards::new(wait, poll_batch)));
        Ok(Device { shards, ..device })
    }
}

impl fmt::Debug for DeviceBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("DeviceBuilder");
        fields
            .field("options", &self.options)
            .field("wait", &self.poller.wait)
            .finish_non_exhaustive()
    }
}
