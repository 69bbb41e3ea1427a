use super::{
    pool::Pool,
    remote::{RemoteWindow, check_bounds},
};
use crate::{
    Error, ErrorKind, Failed, Result,
    buffers::Buffer,
    fabric::{Access, Exposure},
    poller::{PollerRef, RETRY_PAUSE},
    sync::Process,
};
use std::{
    fmt,
    mem::ManuallyDrop,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicU8, AtomicU64, Ordering, fence},
    },
};

/// A buffer that is open to peers' one-sided operations, under a key that opens nothing else.
///
/// Peers may change it at any moment, so it gives no plain reference to its bytes: copy in and out,
/// or use atomic words. A copy that races with a peer's WRITE may see part of it. Dropping the
/// window revokes it and frees the buffer.
///
/// ```
/// # futures::executor::block_on(async {
/// use verbline::memory::Access;
/// let device = verbline::Device::open_default()?;
/// let buffer = device.pool().copy_from_slice(&[0; 64]).await?;
/// let window = device.pool().open_window(buffer, Access::READ | Access::WRITE)?;
/// println!("tell the peer: {}", window.remote());
///
/// window.write(8, b"news")?;
/// let buffer = window.revoke().await?;
/// assert_eq!(&buffer[8..12], b"news");
/// # Ok::<(), verbline::Error>(()) }).unwrap();
/// ```
#[must_use = "dropping it revokes it"]
pub struct Window {
    /// `None` once revoked.
    open: Option<Open>,
    remote: RemoteWindow,
    start: NonNull<u8>,
    poller: Arc<PollerRef>,
    process: Process,
}

// SAFETY: the bytes behind `start` are reached only through atomics.
unsafe impl Send for Window {}
// SAFETY: as above.
unsafe impl Sync for Window {}

/// Dropped any other way than by `try_close`, it leaks, because a peer may still be inside.
struct Open(ManuallyDrop<(Box<dyn Exposure>, Buffer)>);

impl Open {
    /// Takes the buffer out of `slot` once no peer can touch it.
    fn try_close(slot: &mut Option<Self>) -> Option<Result<Buffer>> {
        let revoked = slot.as_mut()?.0.0.try_revoke();
        if matches!(revoked, Ok(false)) {
            return None;
        }
        let open = slot.take()?;
        Some(revoked.map(|_| {
            let (exposure, buffer) = ManuallyDrop::into_inner(open.0);
            drop(exposure);
            buffer
        }))
    }
}

impl Pool {
    /// Opens the [`len`](slice::len) bytes of `buffer` to the peers of this device's queue pairs.
    /// On a card this registers them again, so keep a window rather than open one for each message.
    ///
    /// # Errors
    /// `InvalidInput` for an empty buffer, `ForeignBuffer`, `LockedMemoryLimit`, or `Unsupported`
    /// for atomics on a device without them.
    pub fn open_window(&self, buffer: Buffer, access: Access) -> Result<Window, Failed<Buffer>> {
        let fabric = self.allocator.fabric();
        let exposure = if buffer.is_empty() {
            Err(Error::invalid("a window covers a buffer's length, which is 0: `resize` it first"))
        } else if !self.allocator.domain().admits(buffer.0.domain()) {
            Err(Error::foreign_buffer())
        } else if access.contains(Access::ATOMIC) && !fabric.info().capabilities.atomics {
            Err(Error::unsupported(&fabric.info().name, "atomics"))
        } else {
            // SAFETY: the window keeps the buffer, and gives no reference until it is revoked.
            unsafe { fabric.expose(buffer.0.filled(), access) }
        };
        match exposure {
            Ok(exposure) => Ok(Window {
                remote: RemoteWindow::new(exposure.address(), buffer.len() as u64, exposure.key()),
                start: exposure.local(),
                open: Some(Open(ManuallyDrop::new((exposure, buffer)))),
                poller: self.poller.clone(),
                process: Process::current(),
            }),
            Err(error) => Err(Failed::new(error, buffer)),
        }
    }
}

/// A stretch of a window. Each byte is always reached by an atomic of one size, as Rust demands:
/// its aligned word if all of that is inside the window, else the byte alone.
enum Piece<'a> {
    Byte(&'a AtomicU8),
    Word(&'a AtomicU64, std::ops::Range<usize>),
}

impl Window {
    /// The handle to give to peers.
    pub fn remote(&self) -> RemoteWindow {
        self.remote
    }

    /// Copies bytes out, from `offset` on.
    ///
    /// # Errors
    /// `OutOfBounds` if they are not all within the window.
    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.each_piece(offset, bytes.len(), |at, piece| match piece {
            Piece::Byte(byte) => bytes[at] = byte.load(Ordering::Relaxed),
            Piece::Word(word, part) => {
                let word = word.load(Ordering::Relaxed).to_ne_bytes();
                bytes[at..at + part.len()].copy_from_slice(&word[part]);
            }
        })?;
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies `bytes` in, from `offset` on.
    ///
    /// # Errors
    /// `OutOfBounds` if they do not all fit within the window.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        fence(Ordering::Release);
        self.each_piece(offset, bytes.len(), |at, piece| match piece {
            Piece::Byte(byte) => byte.store(bytes[at], Ordering::Relaxed),
            Piece::Word(word, part) => {
                let merge = |old: u64| {
                    let mut new = old.to_ne_bytes();
                    new[part.clone()].copy_from_slice(&bytes[at..at + part.len()]);
                    u64::from_ne_bytes(new)
                };
                if part.len() == 8 {
                    word.store(merge(0), Ordering::Relaxed);
                } else {
                    let relaxed = Ordering::Relaxed;
                    let _ = word.fetch_update(relaxed, relaxed, |old| Some(merge(old)));
                }
            }
        })
    }

    /// The 8 bytes at `offset`, as peers' atomics see them.
    ///
    /// Loads and stores are whole. On most cards, a read-modify-write by the CPU is not atomic
    /// against one by a peer: post yours through a queue pair too.
    ///
    /// # Errors
    /// `OutOfBounds`, or `Misaligned` if the address is not a multiple of 8.
    #[inline]
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicU64> {
        check_bounds(offset as u64, 8, self.remote.len())?;
        let word = self.start.as_ptr().wrapping_add(offset).cast::<AtomicU64>();
        if !word.is_aligned() {
            let message = format!("offset {offset} of this window is not aligned to 8 bytes");
            return Err(Error::new(ErrorKind::Misaligned, message));
        }
        // SAFETY: it is aligned and inside the window, where all access to it is by this word.
        Ok(unsafe { &*word })
    }

    /// Closes the window and gives the buffer back. A later access by a peer fails.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let device = verbline::Device::open_default()?;
    /// # let buffer = device.pool().copy_from_slice(b"rows").await?;
    /// let window = device.pool().open_window(buffer, verbline::memory::Access::READ)?;
    /// assert_eq!(window.revoke().await?, b"rows");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// If the device cannot revoke the key. The buffer is then never reused.
    ///
    /// # Cancel safety
    /// Cancelling is like dropping the window.
    pub async fn revoke(mut self) -> Result<Buffer> {
        match Open::try_close(&mut self.open) {
            Some(outcome) => outcome,
            None => {
                let revoked = self.poller.until(|core| {
                    // Nothing announces that a peer has left the window.
                    core.io.is_past(core.io.now() + RETRY_PAUSE);
                    Open::try_close(&mut self.open)
                });
                revoked.await
            }
        }
    }

    /// Visits `len` bytes from `offset`, each piece with its distance from `offset`.
    #[inline]
    fn each_piece(
        &self,
        offset: usize,
        len: usize,
        mut visit: impl FnMut(usize, Piece<'_>),
    ) -> Result<()> {
        check_bounds(offset as u64, len as u64, self.remote.len())?;
        let size = self.remote.len() as usize;
        let mut done = 0;
        while done < len {
            let at = offset + done;
            // SAFETY: `at` is inside the window.
            let byte = unsafe { self.start.add(at) };
            let within = byte.addr().get() % 8;
            if within > at || at - within + 8 > size {
                // SAFETY: the byte's word is not all inside, so it is only ever reached alone.
                visit(done, Piece::Byte(unsafe { byte.cast().as_ref() }));
                done += 1;
                continue;
            }
            // SAFETY: the word is aligned and inside, so it is only ever reached whole.
            let word = unsafe { byte.sub(within).cast().as_ref() };
            if within == 0 && len - done >= 8 {
                // The constant range lets the compiler make this a plain copy.
                visit(done, Piece::Word(word, 0..8));
                done += 8;
            } else {
                let part = within..(within + len - done).min(8);
                visit(done, Piece::Word(word, part.clone()));
                done += part.len();
            }
        }
        Ok(())
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let mut open = self.open.take();
        if open.is_some() && self.process.is_current() && Open::try_close(&mut open).is_none() {
            let close = Box::new(move || Open::try_close(&mut open).is_some());
            self.poller.with(|core| core.io.retry(close));
        }
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("len", &self.remote.len()).finish_non_exhaustive()
    }
}
