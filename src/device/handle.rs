use super::events::DeviceEvents;
use crate::{
    Poller, Result, Wait,
    fabric::{self, Fabric},
    info::{Capabilities, DeviceInfo, DeviceList, FabricKind, PortInfo},
    memory::Pool,
    poller::{Driving, PollerSettings},
    sync::Mutex,
};
use std::{ffi::c_void, fmt, ptr::NonNull, sync::Arc};

/// An open RDMA card or software fabric, with one [`Pool`] and one [`Poller`].
///
/// Clones are cheap and share all three. In a tokio runtime with several workers, it spreads its
/// connections over [siblings](crate::DeviceBuilder::open_sibling) by itself.
///
/// ```
/// let device = verbline::Device::open_default()?;
/// println!("running on {} ({})", device.name(), device.fabric());
/// # Ok::<(), verbline::Error>(())
/// ```
#[derive(Clone)]
pub struct Device {
    pub(super) poller: Poller,
    pub(super) pool: Pool,
    pub(super) shards: Option<Arc<Shards>>,
}

/// The siblings over which a device spreads its connections, so that workers seldom meet at a lock.
pub(super) struct Shards {
    wait: Wait,
    poll_batch: usize,
    /// Those made so far, and how many connections were placed.
    state: Mutex<(Vec<Device>, usize)>,
}

impl Shards {
    const MOST: usize = 32;
    /// The least that each must have of a locked-memory limit that they share.
    const LEAST_POOL: usize = 64 << 20;

    pub fn new(wait: Wait, poll_batch: usize) -> Self {
        Self { wait, poll_batch, state: Mutex::default() }
    }
}

/// A device's libibverbs objects, for what this crate does not wrap.
///
/// Using them is `unsafe`: they live only as long as the [`Device`], and must not be destroyed,
/// nor may the context's events be read.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RawDevice {
    /// The `struct ibv_context`.
    pub context: NonNull<c_void>,
    /// The `struct ibv_pd`.
    pub protection_domain: NonNull<c_void>,
}

impl Device {
    /// The devices of this machine, and what is missing if there is no card.
    pub fn list() -> DeviceList {
        fabric::list()
    }

    /// The name that opens it.
    pub fn name(&self) -> &str {
        &self.info().name
    }

    /// The way that it moves bytes.
    pub fn fabric(&self) -> FabricKind {
        self.info().fabric
    }

    /// The device as it was at opening.
    pub fn info(&self) -> &DeviceInfo {
        self.seam().info()
    }

    /// Its features and limits.
    pub fn capabilities(&self) -> &Capabilities {
        &self.info().capabilities
    }

    /// The port that its queue pairs use unless told otherwise.
    pub fn port(&self) -> u8 {
        self.seam().default_port().number
    }

    /// The entry of that port's GID table that they use.
    pub fn gid_index(&self) -> u8 {
        self.seam().default_port().gid_index
    }

    /// Its ports as they are now.
    ///
    /// # Errors
    /// If the device no longer answers.
    pub fn ports(&self) -> Result<Vec<PortInfo>> {
        self.seam().ports()
    }

    /// Its registered memory.
    #[inline]
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// What turns its completions into wake-ups.
    #[inline]
    pub fn poller(&self) -> &Poller {
        &self.poller
    }

    /// What happens to it from now on, as a `Stream`.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let device = verbline::Device::open_default()?;
    /// use futures::{FutureExt, StreamExt};
    /// let mut events = device.events();
    /// while let Some(Some(event)) = events.next().now_or_never() {
    ///     println!("{event:?}");
    /// }
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Cancel safety
    /// Cancelling `next` loses no event.
    pub fn events(&self) -> DeviceEvents {
        DeviceEvents::new(&self.poller)
    }

    /// Its libibverbs objects; `None` on a software fabric.
    pub fn raw(&self) -> Option<RawDevice> {
        let [context, protection_domain] = self.seam().raw_handles()?;
        Some(RawDevice { context, protection_domain })
    }

    pub(super) fn new(fabric: Arc<dyn Fabric>, settings: PollerSettings) -> Result<Self> {
        let (poller, allocator) = Poller::new(fabric, settings)?;
        Ok(Self { pool: Pool::new(allocator, poller.0.clone()), poller, shards: None })
    }

    /// The device for a new connection of a runtime with so many `workers`: this one, or a sibling.
    pub(crate) fn next_shard(&self, workers: usize) -> Self {
        let count = workers.min(Shards::MOST).min(self.pool.allocator.limit() / Shards::LEAST_POOL);
        let Some(shards) = self.shards.as_ref().filter(|_| count > 1) else { return self.clone() };
        let turn = {
            let (made, placed) = &mut *shards.state.lock();
            let turn = std::mem::replace(placed, *placed + 1) % count;
            match turn.checked_sub(1).map(|index| made.get(index)) {
                None => return self.clone(),
                Some(Some(shard)) => return shard.clone(),
                Some(None) => turn,
            }
        };
        let Shards { wait, poll_batch, .. } = **shards;
        let settings =
            PollerSettings { wait, driving: Driving::Default, poll_batch, pool_limit: None };
        let Ok(shard) = Self::new(self.seam().clone(), settings) else { return self.clone() };
        // Another thread may have made one meanwhile.
        let made = &mut shards.state.lock().0;
        made.extend((made.len() < turn).then(|| shard.clone()));
        shard
    }

    /// The siblings that it has made for its connections.
    pub(crate) fn shards(&self) -> Vec<Self> {
        self.shards.as_ref().map_or_else(Vec::new, |shards| shards.state.lock().0.clone())
    }

    #[inline]
    pub(crate) fn seam(&self) -> &Arc<dyn Fabric> {
        self.pool.allocator.fabric()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").field("name", &self.name()).field("port", &self.port()).finish()
    }
}
