use super::line::{Line, Place};
use crate::{
    Error, ErrorKind, Result,
    buffers::{Allocator, Buffer, Gather, PoolUsage},
    error::ByteSize,
    poller::PollerRef,
    sync::Mutex,
};
use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

/// Where registering costs time and locked memory, `alloc` waits so long for room before it goes
/// beside the pool, and so long before it gives up on registering there.
const PATIENCE: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(1)];

/// A device's registered memory, handed out as [`Buffer`]s with no system call.
///
/// The pool registers arenas as it needs them, up to its limit, and keeps them. Growing pins pages
/// on the calling thread, so allocate once ahead of time what must not wait for that.
#[derive(Clone)]
pub struct Pool {
    pub(crate) allocator: Arc<Allocator>,
    pub(super) poller: Arc<PollerRef>,
    line: Arc<Mutex<Line>>,
}

impl Pool {
    pub(crate) fn new(allocator: Arc<Allocator>, poller: Arc<PollerRef>) -> Self {
        Self { allocator, poller, line: Arc::default() }
    }

    /// An empty buffer with a capacity of `size` bytes, on a cache line of its own. When the pool
    /// is spent, this waits in line for buffers to come back, and drives the poller meanwhile.
    ///
    /// It does not wait for room that only a few scattered buffers, or a connection's messages, keep
    /// from it. The buffer then lies in ordinary memory; see [`PoolUsage::overflows`].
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
        Alloc { pool: self, size, place: None }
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
        if !self.allocator.has_waiters() && self.fill(size, count, buffers)? {
            return Ok(());
        }
        self.allocator.check_possible(size, count)?;
        let mut place = self.join_line();
        let mut attempt = |waited| match self.fill(size, count, buffers) {
            Ok(false) => {
                Some(self.take_beside(size, count, waited)?.map(|all| buffers.extend(all)))
            }
            outcome => Some(outcome.map(drop)),
        };
        std::future::poll_fn(|cx| place.poll(cx, &mut attempt)).await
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

    fn join_line(&self) -> Place<'_> {
        Place::new(&self.line, &self.allocator, &self.poller)
    }

    /// Buffers in ordinary memory, for an `alloc` that has `waited` in vain, if it may have them.
    fn take_beside(
        &self,
        size: usize,
        count: usize,
        waited: Duration,
    ) -> Option<Result<Vec<Buffer>>> {
        let allocator = &*self.allocator;
        let is_early = allocator.locks_memory() && waited < PATIENCE[0];
        if is_early || !allocator.has_room_beside(size.max(64) * count) {
            return None;
        }
        let take =
            |registered| (0..count).map(|_| allocator.take_beside(size, registered)).collect();
        match take(true) {
            Err(_) if allocator.has_protocols() => Some(take(false)),
            Err(_) if waited < PATIENCE[1] => None,
            outcome => Some(outcome),
        }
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
struct Alloc<'a> {
    pool: &'a Pool,
    size: usize,
    place: Option<Box<Place<'a>>>,
}

impl Alloc<'_> {
    #[cold]
    fn poll_slowly(&mut self, cx: &mut Context<'_>) -> Poll<Result<Buffer>> {
        let Self { pool, size, .. } = *self;
        if self.place.is_none() {
            pool.allocator.check_possible(size, 1)?;
            if !pool.allocator.has_waiters()
                && let Some(buffer) = pool.allocator.take(size)?
            {
                return Poll::Ready(Ok(buffer));
            }
        }
        let beside = |waited| Some(pool.take_beside(size, 1, waited)?.map(|mut one| one.remove(0)));
        let attempt = |waited| pool.allocator.take(size).transpose().or_else(|| beside(waited));
        let outcome =
            self.place.get_or_insert_with(|| Box::new(pool.join_line())).poll(cx, attempt);
        self.place.take_if(|_| outcome.is_ready());
        outcome
    }
}

// Left to the compiler, dropping one that never waited would cost a call.
impl Drop for Alloc<'_> {
    #[inline]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn leave(_: Box<Place<'_>>) {}
        self.place.take().into_iter().for_each(leave);
    }
}

impl Future for Alloc<'_> {
    type Output = Result<Buffer>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        // With a place in the line there are waiters, and so nothing is at hand.
        match self.pool.allocator.take_at_hand(self.size) {
            // SAFETY: it was taken for this size.
            Some(taken) => Poll::Ready(Ok(unsafe { taken.into_buffer(self.size) })),
            None => self.poll_slowly(cx),
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.usage()).finish()
    }
}
