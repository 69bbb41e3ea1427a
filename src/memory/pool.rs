use crate::{
    Error, ErrorKind, Result,
    buffers::{Allocator, Buffer, Gather, PoolUsage, Taken},
    error::ByteSize,
    poller::{Core, PollerRef, Waiting},
};
use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

/// A device's registered memory, handed out as [`Buffer`]s with no system call.
///
/// The pool registers arenas as it needs them, up to its limit, and keeps them. Growing pins pages
/// on the calling thread, so allocate once ahead of time what must not wait for that.
#[derive(Clone)]
pub struct Pool {
    pub(crate) allocator: Arc<Allocator>,
    pub(super) poller: Arc<PollerRef>,
}

impl Pool {
    pub(crate) fn new(allocator: Arc<Allocator>, poller: Arc<PollerRef>) -> Self {
        Self { allocator, poller }
    }

    /// An empty buffer with a capacity of `size` bytes, on a cache line of its own. When the pool
    /// is spent, this waits for buffers to come back, and drives the poller meanwhile.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// let device = verbline::Device::open_default()?;
    /// let buffer = device.pool().alloc(4096).await?;
    /// assert_eq!((buffer.len(), buffer.capacity()), (0, 4096));
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `TooLarge`, at once, if the limit can never allow it. `LockedMemoryLimit` or
    /// `OutOfResources` if the system refuses memory that the limit allows.
    ///
    /// # Cancel safety
    /// Cancelling takes nothing from the pool.
    #[inline]
    pub fn alloc(&self, size: usize) -> impl Future<Output = Result<Buffer>> + Send + Unpin {
        Alloc { pool: self, size, waiting: Waiting::new(&*self.poller) }
    }

    /// Like [`alloc`](Self::alloc), without waiting.
    ///
    /// # Errors
    /// Also `PoolExhausted` if there is no room now.
    #[inline]
    pub fn try_alloc(&self, size: usize) -> Result<Buffer> {
        self.allocator.take(size)?.ok_or_else(|| self.exhausted(size))
    }

    /// Appends `count` buffers of `size` bytes to `buffers`, under one lock. It takes all or none,
    /// so two callers cannot each hold half and wait for the other.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let device = verbline::Device::open_default()?;
    /// let mut batch = Vec::new();
    /// device.pool().alloc_batch(64, 32, &mut batch).await?;
    /// assert_eq!(batch.len(), 32);
    /// device.pool().free_batch(&mut batch);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`alloc`](Self::alloc).
    ///
    /// # Cancel safety
    /// Cancelling takes nothing from the pool.
    #[inline]
    pub async fn alloc_batch(
        &self,
        size: usize,
        count: usize,
        buffers: &mut Vec<Buffer>,
    ) -> Result<()> {
        let mut attempt =
            || self.fill(size, count, buffers).map(|all| all.then_some(())).transpose();
        match attempt() {
            Some(outcome) => outcome,
            None => self.poller.until(after_wakeups(attempt)).await,
        }
    }

    /// Like [`alloc_batch`](Self::alloc_batch), without waiting.
    ///
    /// # Errors
    /// Also `PoolExhausted` if there is no room for all of them now.
    #[inline]
    pub fn try_alloc_batch(
        &self,
        size: usize,
        count: usize,
        buffers: &mut Vec<Buffer>,
    ) -> Result<()> {
        if self.fill(size, count, buffers)? { Ok(()) } else { Err(self.exhausted(size)) }
    }

    /// Empties a `Vec` of buffers or received messages under one lock, where dropping them takes
    /// it for each.
    #[inline]
    pub fn free_batch<B: Gather>(&self, buffers: &mut Vec<B>) {
        if !B::SINGLE {
            return buffers.clear();
        }
        let sliced = buffers.first().and_then(B::only_span).is_some_and(|first| !first.is_unique());
        let count = buffers.len();
        // SAFETY: they are moved out below, by a loop over a slice, which is tighter than `drain`.
        unsafe { buffers.set_len(0) };
        let spans = buffers.spare_capacity_mut()[..count].iter().map(|item| {
            let mut only = None;
            // SAFETY: each of the first `count` is initialised, and is read once.
            unsafe { item.assume_init_read() }
                .into_each(&mut |buffer| _ = only.get_or_insert(buffer.0));
            only.expect("a single buffer")
        });
        if sliced { self.allocator.free_slices(spans) } else { self.allocator.free_many(spans) }
    }

    /// A buffer that holds a copy of `bytes`.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let device = verbline::Device::open_default()?;
    /// assert_eq!(device.pool().copy_from_slice(b"hello").await?, b"hello");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`alloc`](Self::alloc).
    ///
    /// # Cancel safety
    /// Cancelling takes nothing from the pool.
    #[inline]
    pub async fn copy_from_slice(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.alloc(bytes.len()).await?;
        buffer.extend_from_slice(bytes);
        Ok(buffer)
    }

    /// The largest buffer that the limit allows.
    pub fn max_alloc(&self) -> usize {
        self.allocator.largest()
    }

    /// How much is registered and in use now.
    pub fn usage(&self) -> PoolUsage {
        self.allocator.usage()
    }

    #[inline]
    fn fill(&self, size: usize, count: usize, buffers: &mut Vec<Buffer>) -> Result<bool> {
        if buffers.capacity() - buffers.len() < count {
            buffers.reserve(count.min(self.allocator.room_for(size)));
        }
        let Some(reserved) = self.allocator.reserve(size, count)? else { return Ok(false) };
        buffers.extend(reserved.buffers());
        Ok(true)
    }

    #[cold]
    fn exhausted(&self, size: usize) -> Error {
        let (size, limit) = (ByteSize(size), ByteSize(self.allocator.limit()));
        let message = format!(
            "cannot allocate {size} now: the pool's {limit} are in use. \
             Await `alloc`, drop buffers, or raise the pool's limit"
        );
        Error::new(ErrorKind::PoolExhausted, message)
    }
}

/// Makes `attempt` again whenever memory has come back.
fn after_wakeups<T>(mut attempt: impl FnMut() -> Option<T>) -> impl FnMut(&mut Core) -> Option<T> {
    move |core| {
        core.io.register_for_wakeup();
        attempt()
    }
}

/// Written out, because an `async fn` is not inlined and would double the cost of allocating.
struct Alloc<'a> {
    pool: &'a Pool,
    size: usize,
    waiting: Waiting<&'a PollerRef>,
}

impl Alloc<'_> {
    #[cold]
    fn poll_slowly(&mut self, cx: &mut Context<'_>) -> Poll<Result<Taken>> {
        let attempt = || self.pool.allocator.take_slowly(self.size).transpose();
        attempt().map_or_else(|| self.waiting.poll(cx, after_wakeups(attempt)), Poll::Ready)
    }
}

impl Future for Alloc<'_> {
    type Output = Result<Buffer>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let size = self.size;
        let taken = match self.pool.allocator.take_at_hand(size) {
            Some(taken) => taken,
            None => ready!(self.poll_slowly(cx))?,
        };
        // SAFETY: it was taken for this size.
        Poll::Ready(Ok(unsafe { taken.into_buffer(size) }))
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.usage()).finish()
    }
}
