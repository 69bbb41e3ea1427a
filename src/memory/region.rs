use super::{
    claims::{Extent, Holder},
    pool::Pool,
    region_bytes::{RegionBytes, RegionBytesMut},
    registered::{Claim, Memory},
};
use crate::{
    Error, ErrorKind, Result,
    buffers::Buffer,
    copy::copy_shared,
    fabric::{Access, Mapping},
    poller::PollerRef,
};
use std::{
    any::Any,
    fmt,
    ops::{Bound, Range, RangeBounds},
    os::fd::BorrowedFd,
    ptr::NonNull,
    sync::Arc,
};

/// Memory of any size that [transfers](crate::transfer) read and write in place. It is registered
/// once, with every card of its device. Clones are cheap and share it.
///
/// The program borrows bytes that no lease or transfer could change, and may copy any in and out.
///
/// ```
/// # futures::executor::block_on(async {
/// let device = verbline::Device::open_default()?;
/// let region = device.register(vec![0u8; 1 << 20]);
/// region.bytes_mut(..4).await?.copy_from_slice(b"keys");
/// assert_eq!(&*region.bytes(..4).await?, b"keys");
/// let memory: Vec<u8> = region.into_memory().unwrap();
/// # Ok::<(), verbline::Error>(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct Region {
    pub(crate) memory: Arc<Memory>,
    poller: Arc<PollerRef>,
}

/// The makers of regions, which are public on the device.
impl Pool {
    /// # Safety
    /// As for [`Memory::new`].
    unsafe fn memory(
        &self,
        bytes: (u64, usize),
        writable: bool,
        owner: Box<dyn Any + Send>,
    ) -> Memory {
        let wakeup = self.poller.inspect(|core| core.io.wakeup());
        // SAFETY: the caller's promise is the same.
        unsafe { Memory::new(self.allocator.fabric(), bytes, writable, owner, Some(wakeup)) }
    }

    /// Registers host memory with every card. One that refuses it gets copies instead.
    fn region_of(&self, mut memory: Memory) -> Region {
        let start = NonNull::new(memory.at(0)).filter(|_| memory.len > 0);
        for ((member, card), start) in
            Memory::cards(&**self.allocator.fabric()).zip(start.into_iter().cycle())
        {
            // SAFETY: the memory drops its registrations before its owner.
            match unsafe { card.register(start, memory.len, memory.is_writable) } {
                Ok(region) => memory.add_region(member, region),
                Err(error) => {
                    crate::log::warn!(%error, "a region's bytes will be copied, which is slower")
                }
            }
        }
        Region { memory: Arc::new(memory), poller: self.poller.clone() }
    }

    /// `lend` gives the bytes of `owner`, for as long as that is left alone.
    pub(crate) fn register_region<M: Send + 'static>(
        &self,
        owner: M,
        is_writable: bool,
        lend: fn(&mut M) -> NonNull<[u8]>,
    ) -> Region {
        let fabric = self.allocator.fabric();
        let pooled = (&owner as &dyn Any).downcast_ref::<Buffer>().map(|buffer| &buffer.0);
        let pooled = pooled.filter(|span| span.domain() == self.allocator.domain());
        let shared = pooled.zip(Memory::shm(&**fabric)).and_then(|(span, (shm, _))| {
            Some((shm, fabric.registered_with(shm, span.filled().key).ok()?.key))
        });
        // Unlike a `Box`, a `Vec` can be moved without invalidating pointers into it.
        let mut owner = vec![owner];
        let bytes = lend(&mut owner[0]);
        let bytes = (bytes.as_ptr().expose_provenance() as u64, bytes.len());
        // SAFETY: the owner has lent these bytes, and is not touched until they are let go.
        let mut memory = unsafe { self.memory(bytes, is_writable, Box::new(owner)) };
        shared.inspect(|&(shm, key)| memory.set_shared(shm, key));
        self.region_of(memory)
    }

    pub(crate) fn allocate_region(&self, len: usize) -> Result<Region> {
        let pages = len.max(1);
        let shm = Memory::shm(&**self.allocator.fabric());
        // Memory that shm cannot make, for want of a descriptor, still serves every path.
        let arena = shm.and_then(|(member, shm)| Some((member, shm.allocate(pages).ok()?)));
        let shared = arena.as_ref().map(|(member, arena)| (*member, arena.key()));
        let (start, owner): (_, Box<dyn Any + Send>) = match arena {
            Some((_, arena)) => (arena.start(), Box::new(arena)),
            None => Mapping::new(pages).map(|it| (it.start(), Box::new(it) as _))?,
        };
        self.allocator.fabric().place(start, pages);
        // SAFETY: the memory is new, and its owner unmaps it.
        let mut memory =
            unsafe { self.memory((start.as_ptr().expose_provenance() as u64, len), true, owner) };
        shared.inspect(|&(shm, key)| memory.set_shared(shm, key));
        Ok(self.region_of(memory))
    }

    /// # Safety
    /// No Rust reference to a mapping of it exists while a lease or transfer uses it.
    pub(crate) unsafe fn dmabuf_region(
        &self,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> Result<Region> {
        let fabric = self.allocator.fabric();
        let mut refusal = Error::unsupported(&fabric.info().name, "transfers of a dma-buf");
        // SAFETY: the host never touches it, and the rest is the caller's promise.
        let mut memory = unsafe { self.memory((0, len), true, Box::new(())) };
        for (member, card) in Memory::cards(&**fabric) {
            match card.register_dmabuf(fd, offset, len, Access(0)) {
                Ok((region, _)) => {
                    // Every card names it by the same address.
                    (memory.address, memory.is_on_device) =
                        (region.start().addr().get() as u64, true);
                    memory.add_region(member, region);
                }
                Err(error) => refusal = error,
            }
        }
        let region = Region { poller: self.poller.clone(), memory: Arc::new(memory) };
        if region.memory.is_on_device { Ok(region) } else { Err(refusal) }
    }
}

impl Region {
    /// Its bytes.
    pub fn len(&self) -> usize {
        self.memory.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Borrows bytes that no lease or transfer may write. It waits for those that are ending, such as
    /// a transfer that was dropped.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let device = verbline::Device::open_default()?;
    /// let region = device.register(*b"keys and values");
    /// assert_eq!(&*region.bytes(9..).await?, b"values");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `Busy` if a live lease or transfer may write any of them, or they are borrowed mutably;
    /// `OutOfBounds`; `Unsupported` on a dma-buf.
    ///
    /// # Cancel safety
    /// Cancelling changes nothing.
    pub async fn bytes(&self, range: impl RangeBounds<usize>) -> Result<RegionBytes> {
        self.borrow(self.resolve(range), Holder::Program, false).await
    }

    /// Like [`bytes`](Self::bytes), for bytes that nothing else uses at all.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let device = verbline::Device::open_default()?;
    /// let region = device.alloc_region(4096)?;
    /// region.bytes_mut(..).await?.fill(7);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`bytes`](Self::bytes), and `InvalidInput` if the region is read-only.
    ///
    /// # Cancel safety
    /// Cancelling changes nothing.
    pub async fn bytes_mut(&self, range: impl RangeBounds<usize>) -> Result<RegionBytesMut> {
        self.borrow(self.resolve(range), Holder::Program, true).await.map(RegionBytesMut)
    }

    /// Copies bytes out, also of a range that is lent. Those that a peer is writing just then may be
    /// old or new, so read after its [notification](crate::Connection::notification).
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let device = verbline::Device::open_default()?;
    /// let mut word = [0; 3];
    /// device.register(*b"keys and values").read(5, &mut word).await?;
    /// assert_eq!(&word, b"and");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `Busy` if they are borrowed mutably; `OutOfBounds`; `Unsupported` on a dma-buf.
    ///
    /// # Cancel safety
    /// A copy that has not finished has copied nothing.
    pub async fn read(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        let _claim =
            self.borrow(offset..offset.saturating_add(to.len()), Holder::Device, false).await?;
        // SAFETY: the claim is on these bytes, and keeps mutable references out.
        unsafe { copy_shared(self.memory.at(offset as u64), to.as_mut_ptr(), to.len()) };
        Ok(())
    }

    /// Copies bytes in, also into a range that is lent.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let device = verbline::Device::open_default()?;
    /// let region = device.alloc_region(4096)?;
    /// region.write(64, b"header").await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `Busy` if they are borrowed; `InvalidInput` if the region is read-only; `OutOfBounds`;
    /// `Unsupported` on a dma-buf.
    ///
    /// # Cancel safety
    /// A copy that has not finished has copied nothing.
    pub async fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        let _claim =
            self.borrow(offset..offset.saturating_add(from.len()), Holder::Device, true).await?;
        // SAFETY: the claim is for writing these bytes, and keeps references out.
        unsafe { copy_shared(from.as_ptr(), self.memory.at(offset as u64), from.len()) };
        Ok(())
    }

    /// Deregisters memory from [`Device::register`](crate::Device::register), and gives it back.
    ///
    /// # Errors
    /// Gives the region back if it was not registered as an `M`, or if a clone, a borrow, a lease or
    /// a transfer still has it.
    pub fn into_memory<M: 'static>(mut self) -> Result<M, Self> {
        let owner = Arc::get_mut(&mut self.memory).and_then(Memory::take_owner::<Vec<M>>);
        owner.and_then(|mut owner| owner.pop()).ok_or(self)
    }

    pub(crate) fn resolve(&self, range: impl RangeBounds<usize>) -> Range<usize> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        start..match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        }
    }

    async fn borrow(
        &self,
        range: Range<usize>,
        holder: Holder,
        writes: bool,
    ) -> Result<RegionBytes> {
        if self.memory.is_on_device {
            let message =
                "the host cannot reach the bytes of a dma-buf: use its own device's calls";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let extent = Extent::Range(range.start as u64..range.end as u64);
        Ok(RegionBytes { claim: self.claim_for(holder, extent, writes).await?, range })
    }

    /// Claims bytes for a lease or a transfer.
    pub(crate) async fn claim(&self, extent: Extent, writes: bool) -> Result<Claim> {
        self.claim_for(Holder::Device, extent, writes).await
    }

    async fn claim_for(&self, holder: Holder, extent: Extent, writes: bool) -> Result<Claim> {
        let attempt = || self.memory.claim_for(holder, extent.clone(), writes).transpose();
        match attempt() {
            Some(outcome) => outcome,
            None => {
                let claimed = self.poller.until(|core| {
                    core.io.register_for_wakeup();
                    attempt()
                });
                claimed.await
            }
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("len", &self.len()).finish_non_exhaustive()
    }
}
