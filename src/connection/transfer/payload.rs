//! How a slice's bytes get into a frame and out of it: inline, or by naming memory that the peer maps.

use crate::{
    Result,
    address::LocalKey,
    buffers::{Allocator, Buffer},
    copy::{RawSlice, copy_shared, prefetch, prefetch_for_write},
    fabric::QueueId,
    memory::Memory,
    poller::Io,
    proto::transfer::{Frame, Source, Stretch, Window},
};

/// What the connection's frames go over.
#[derive(Clone, Copy)]
pub(in crate::connection) enum Way {
    Card,
    /// The peer of this queue pair can map memory, so frames need only name it.
    Shm(QueueId),
    Stream,
}

impl Way {
    pub(super) fn window(self) -> Window {
        Window::new(match self {
            Self::Card => 64 << 10..=128 << 10,
            Self::Shm(_) => 1 << 20..=1 << 20,
            Self::Stream => 128 << 10..=8 << 20,
        })
    }

    /// The most bytes and stretches of a slice.
    pub(super) fn limits(self, wanted: usize) -> (usize, usize) {
        match self {
            Self::Card => Frame::SMALL_SLICE,
            _ => (Frame::SLICE.0.min(wanted), Frame::SLICE.1),
        }
    }
}

/// A frame that is about to leave. It names claimed bytes, and so is used up before the next call.
#[derive(Default)]
pub(in crate::connection) struct Outgoing {
    pub(super) head: Vec<u8>,
    /// After two places for the header and the head.
    body: Vec<RawSlice>,
}

impl Outgoing {
    pub(super) fn clear(&mut self) {
        self.body.clear();
        self.body.extend([RawSlice::default(); 2]);
    }

    /// The payload, after a place for its header.
    pub fn slices(&mut self) -> &mut [RawSlice] {
        self.body[..2].copy_from_slice(&[
            RawSlice::default(),
            RawSlice::new(self.head.as_ptr(), self.head.len()),
        ]);
        &mut self.body
    }

    pub fn len(&self) -> usize {
        self.head.len() + RawSlice::total_len(&self.body[2..])
    }

    /// A copy of the payload.
    pub fn copy_to_buffer(&mut self, allocator: &Allocator) -> Result<Buffer> {
        let len = self.len();
        let mut buffer = allocator.take_for_copy(len)?;
        // SAFETY: it was made of claimed bytes, and nothing has ended a claim since.
        unsafe { RawSlice::copy_end(self.slices(), buffer.grow(len)) };
        Ok(buffer)
    }

    /// Takes claimed bytes of `memory`, and says how the peer finds them. `None` means that they are too
    /// many for a queue pair's frame. Offsets count from `start`.
    pub(super) fn take(
        &mut self,
        (io, way): (&mut Io, Way),
        (memory, start): (&Memory, u64),
        stretches: impl Iterator<Item = (u64, u32)>,
    ) -> Option<(Source<'static>, Option<Buffer>)> {
        self.clear();
        self.body
            .extend(stretches.map(|(at, len)| RawSlice::new(memory.at(start + at), len as usize)));
        let (count, len) = (self.body.len() - 2, RawSlice::total_len(&self.body));
        let is_small = len <= Frame::SMALL_SLICE.0 && count <= Frame::SMALL_SLICE.1;
        let queue = match way {
            _ if is_small || matches!(way, Way::Stream) => {
                return Some((Source::Inline(&[]), None));
            }
            Way::Shm(queue) => queue,
            _ => return None,
        };
        let share = |io: &mut Io, key: &LocalKey| io.driver.share(queue, None, *key);
        let shared = match memory.on(queue.member()).map(|it| it.key).filter(|key| share(io, key)) {
            Some(key) => (Source::InPlace(key, memory.address + start), None),
            None => {
                let mut staged = io.allocator.take_spare(len)?;
                let known =
                    io.allocator.fabric().registered_with(queue.member(), staged.local_key());
                let key = Some(known.ok()?.key).filter(|key| share(io, key))?;
                // SAFETY: the caller has a claim on these bytes.
                unsafe { RawSlice::copy_end(&self.body, staged.grow(len)) };
                (Source::Staged(key, staged.as_ptr().addr() as u64), Some(staged))
            }
        };
        self.clear();
        Some(shared)
    }
}

pub(super) fn first_bytes(
    stretches: impl Iterator<Item = Stretch> + Clone,
    len: u32,
) -> impl Iterator<Item = Stretch> + Clone {
    stretches.scan(len, |left, stretch| {
        let len = stretch.len.min(*left);
        *left -= len;
        (len > 0).then_some(Stretch { len, ..stretch })
    })
}

/// Copies stretches into `memory`. Each is its offset there, its offset at the peer, and its length.
/// `None` means that the peer has not shared them.
///
/// # Safety
/// The caller has a claim for writing them, and an inline source has as many bytes.
pub(super) unsafe fn place(
    io: &mut Io,
    way: Way,
    source: Source<'_>,
    memory: &Memory,
    stretches: impl Iterator<Item = (u64, u64, u32)>,
) -> Option<()> {
    let (mut stretches, mut done) = (stretches.peekable(), 0);
    while let Some((to, offset, len)) = stretches.next() {
        let mut reach = |key, address: u64, offset| match way {
            Way::Shm(queue) => {
                io.driver.reach(queue, None, key, address.wrapping_add(offset), len as usize)
            }
            _ => None,
        };
        let from = match source {
            Source::Inline(bytes) => bytes[done as usize..].as_ptr(),
            Source::Staged(key, address) => reach(key, address, done)?.as_ptr(),
            Source::InPlace(key, address) => reach(key, address, offset)?.as_ptr(),
        };
        // The processor cannot guess where the next page is, and would stall at its start.
        if let Some(&(next_to, next_offset, _)) = stretches.peek() {
            let step = if let Source::InPlace(..) = source {
                next_offset.wrapping_sub(offset)
            } else {
                len.into()
            };
            for line in (0..256).step_by(64) {
                prefetch(from.wrapping_add(step as usize).wrapping_add(line));
                prefetch_for_write(memory.at(next_to).wrapping_add(line));
            }
        }
        // SAFETY: the caller's promise, and the driver has checked what it has mapped.
        unsafe { copy_shared(from, memory.at(to), len as usize) };
        done += u64::from(len);
    }
    Some(())
}
