//! Messages by reference: where the device lets a peer map the pool, the receiver copies a message
//! straight out of its sender's buffers.
//!
//! The sender may have to free those before the ack, when it gives up on the peer or its pool is short.
//! So a reference also names a [`Guard`], which the receiver checks after its copy, as in a seqlock.

use crate::{
    address::{Gid, LocalKey},
    buffers::{Buffer, SharedBuffer, Span},
    copy::copy_shared,
    fabric::{QueueId, Sge},
    poller::Io,
    proto::endpoint::Alike,
};
use std::sync::atomic::{Ordering, fence};
use zerocopy::{
    FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned,
    little_endian::{U32, U64},
};

/// One of this end's datagram queue pairs, and the GID of a peer.
pub type Way = (QueueId, Gid);

/// So many fit into a packet's head.
const MAX_PLACES: usize = 8;
/// The receiver copies a run into one buffer, which any message that the program keeps holds whole.
const MAX_RUN_BYTES: usize = 128 << 10;

/// Where something lies in the sender's pool.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Address {
    address: U64,
    key: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Place {
    start: Address,
    len: U32,
}

/// What comes before the places. Those hold a run of messages with this tag and length, or with a
/// length of 0 one pack each.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Prefix {
    tag: U64,
    len: U32,
    guard: Address,
    guard_value: [u8; 8],
}

/// A word in the pool, with a value that no other has. Dropping it voids the references that name it.
pub struct Guard(Buffer);

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.fill(0);
        // Whoever sees a later write to a message's buffers also sees this one.
        fence(Ordering::Release);
    }
}

/// Writes the references of one endpoint.
#[derive(Default)]
pub struct References {
    /// The one that was prepared last.
    pub prepared: Vec<u8>,
    last_guard: Option<u64>,
}

impl References {
    /// Prepares a reference under the peer's `guard` to as many of `entries` as fit and the peer can
    /// map, and says how many, if any. The parts of each come last first.
    pub fn prepare<'a>(
        &mut self,
        io: &mut Io,
        (queue, peer): Way,
        guard: &mut Option<Guard>,
        Alike { tag, len, .. }: Alike,
        entries: impl Iterator<Item = &'a [SharedBuffer]>,
    ) -> Option<usize> {
        let mut shared = None;
        let mut share = |io: &mut Io, span: &Span| {
            let key = span.filled().key;
            let is_shared = span.domain() == io.allocator.domain()
                && (shared == Some(key) || io.driver.share(queue, Some(peer), key));
            shared = is_shared.then_some(key);
            is_shared
        };
        self.prepared.resize(size_of::<Prefix>(), 0);
        let (mut count, mut places) = (0, 0);
        for parts in entries {
            places += parts.len();
            let fits =
                places <= MAX_PLACES && (count == 0 || (count + 1) * len as usize <= MAX_RUN_BYTES);
            if !(fits && parts.iter().all(|part| share(io, &part.0))) {
                break;
            }
            for part in parts.iter().rev() {
                let place = Place { start: Address::of(&part.0), len: (part.len() as u32).into() };
                self.prepared.extend_from_slice(place.as_bytes());
            }
            count += 1;
        }
        (count > 0).then_some(())?;
        let Guard(word) = match guard {
            Some(guard) => guard,
            None => guard.insert(self.new_guard(io)?),
        };
        share(io, &word.0).then_some(())?;
        let (guard, guard_value) = (Address::of(&word.0), *word.first_chunk()?);
        let prefix = Prefix { tag: tag.into(), len: len.into(), guard, guard_value };
        prefix.write_to_prefix(&mut self.prepared).ok().map(|()| count)
    }

    fn new_guard(&mut self, io: &Io) -> Option<Guard> {
        // Other endpoints of the pool, and the program's own data, will come to lie in the same word.
        let seed = || crate::random::bytes().ok().map(u64::from_ne_bytes);
        let value = self.last_guard.insert(self.last_guard.or_else(seed)?.wrapping_add(1));
        let mut word = io.allocator.take(size_of::<u64>()).ok()??;
        word.extend_from_slice(&value.to_ne_bytes());
        Some(Guard(word))
    }
}

/// A copy of what a reference names.
pub enum Fetched {
    Run { tag: u64, len: u32, count: u8, bytes: Buffer },
    Packs([Option<Buffer>; MAX_PLACES]),
}

/// Copies what so many `packets` of `mtu` bytes would have brought, unless `reference` is malformed,
/// out of reach or void.
pub fn fetch(
    io: &mut Io,
    way: Way,
    reference: &[u8],
    (packets, mtu): (usize, usize),
) -> Option<Fetched> {
    let (prefix, places) = Prefix::ref_from_prefix(reference).ok()?;
    let (places, len) = (<[Place]>::ref_from_bytes(places).ok()?, prefix.len.get());
    let fetched = if len == 0 {
        (places.len() == packets && packets <= MAX_PLACES).then_some(())?;
        let mut packs = [const { None }; MAX_PLACES];
        for (pack, place) in packs.iter_mut().zip(places.chunks(1)) {
            *pack = Some(copy(io, way, place, mtu)?);
        }
        Fetched::Packs(packs)
    } else {
        let bytes = copy(io, way, places, packets * mtu)?;
        let count = u8::try_from(bytes.len() / len as usize).ok()?;
        (count > 0 && bytes.len().is_multiple_of(len as usize)).then_some(())?;
        Fetched::Run { tag: prefix.tag.get(), len, count, bytes }
    };
    fence(Ordering::Acquire);
    let mut word = [0; 8];
    prefix.guard.read(io, way, &mut word)?;
    (word == prefix.guard_value).then_some(fetched)
}

/// The bytes at `places` in one buffer, if they are no more than `most`.
fn copy(io: &mut Io, way: Way, places: &[Place], most: usize) -> Option<Buffer> {
    let total: u64 = places.iter().map(|place| u64::from(place.len.get())).sum();
    (total <= most as u64).then_some(())?;
    let mut bytes = io.allocator.take_for_copy(total as usize).ok()?;
    for Place { start, len } in places {
        start.read(io, way, bytes.grow(len.get() as usize))?;
    }
    Some(bytes)
}

impl Address {
    fn of(span: &Span) -> Self {
        let Sge { address, key, .. } = span.filled();
        Self { address: address.into(), key: key.get().into() }
    }

    /// Fills `to` with the bytes that lie there.
    fn read(&self, io: &mut Io, (queue, peer): Way, to: &mut [u8]) -> Option<()> {
        let (key, address) = (LocalKey::new(self.key.get()), self.address.get());
        let from = io.driver.reach(queue, Some(peer), key, address, to.len())?;
        // SAFETY: so many bytes are mapped there until the driver's next call, and nothing borrows them.
        unsafe { copy_shared(from.as_ptr(), to.as_mut_ptr(), to.len()) };
        Some(())
    }
}
