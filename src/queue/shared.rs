use super::{
    Received, Transport,
    received::unwrap_arrival,
    settings::{check_range, ring_settings},
    state::QueueKey,
};
use crate::{Device, Error, Result, address::QueuePairNumber, memory::Buffer};
use std::{marker::PhantomData, sync::Arc};

/// One ring of pool buffers for many queue pairs, so that receive memory does not grow with their
/// number. Give it to [`shared_receives`](super::QueuePairBuilder::shared_receives).
///
/// Read each queue pair's messages with its own `recv`, or all with [`recv`](Self::recv). Unread
/// messages count against the depth, so a queue pair that nobody reads holds up the rest in the end.
///
/// On shm and net, a send can complete while this queue is empty. Its message waits for a buffer,
/// and is lost if the receiving queue pair is closed first.
///
/// ```
/// # futures::executor::block_on(async {
/// use verbline::{Device, queue::Rc};
/// let device = Device::open_default()?;
/// let shared = device.shared_receive_queue::<Rc>(1024, 256)?;
/// let server = device.queue_pair().shared_receives(&shared).build()?;
/// # let client = device.queue_pair::<Rc>().build()?;
/// # client.connect(&server.address()).await?;
/// # server.connect(&client.address()).await?;
/// # client.send(()).await?;
/// let (number, _message) = shared.recv().await?;
/// assert_eq!(number, server.address().number());
/// # Ok::<(), verbline::Error>(()) }).unwrap();
/// ```
#[derive(Debug)]
pub struct SharedReceiveQueue<T: Transport> {
    handle: Arc<Handle>,
    transport: PhantomData<T>,
}

#[derive(Debug)]
struct Handle {
    device: Device,
    key: QueueKey,
}

impl Device {
    /// A shared receive queue of `depth` buffers of `size` bytes, for queue pairs of transport `T`.
    ///
    /// # Errors
    /// `Unsupported`; `InvalidInput` for a depth out of range; `PoolExhausted` if it does not fit.
    pub fn shared_receive_queue<T: Transport>(
        &self,
        size: usize,
        depth: usize,
    ) -> Result<SharedReceiveQueue<T>> {
        let capabilities = self.capabilities();
        if !capabilities.shared_receive_queues {
            return Err(Error::unsupported(self.name(), "shared receive queues"));
        }
        check_range(self, "shared queue depth", depth, 1..=capabilities.max_shared_queue_depth)?;
        let settings = ring_settings::<T>(self, size, depth, None)?;
        let key = self.poller().0.with(|core| QueueKey::new_shared(core, settings))?;
        let handle = Arc::new(Handle { device: self.clone(), key });
        Ok(SharedReceiveQueue { handle, transport: PhantomData })
    }
}

impl<T: Transport> SharedReceiveQueue<T> {
    /// The next message of any of its queue pairs, with that one's number. They take turns.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let device = verbline::Device::open_default()?;
    /// # use verbline::queue::*;
    /// # let shared = device.shared_receive_queue::<Ud>(4096, 16)?;
    /// let ud = device.queue_pair().shared_receives(&shared).build()?;
    /// ud.send_to((), &ud.address_handle(&ud.address()).await?).await?;
    /// let (number, _datagram) = shared.recv().await?;
    /// assert_eq!(number, ud.address().number());
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// If the device has failed. One queue pair's failure shows only on that queue pair.
    ///
    /// # Cancel safety
    /// Cancelling loses no message.
    pub async fn recv(&self) -> Result<(QueuePairNumber, Received<Buffer, T::Source>)> {
        let Handle { device, key } = &*self.handle;
        let (local, arrival) = device.poller().0.until(|core| key.read_shared(core)).await?;
        Ok((local.number, unwrap_arrival::<T>(arrival, &local)))
    }

    pub(super) fn key_on(&self, device: &Device) -> Result<QueueKey> {
        if self.handle.device.poller().is(device.poller()) {
            return Ok(self.handle.key);
        }
        Err(Error::invalid("the shared receive queue belongs to another device or sibling"))
    }
}

impl<T: Transport> Clone for SharedReceiveQueue<T> {
    fn clone(&self) -> Self {
        Self { handle: self.handle.clone(), transport: PhantomData }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.device.poller().0.clean_up(|core| self.key.drop_shared(core));
    }
}
