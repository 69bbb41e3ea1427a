//! What a device shares with its peers: arenas, and the windows onto them.

use super::{
    control::{Channel, Need},
    segment::{Segment, Sharing},
    windows::{self, Window},
};
use crate::{
    Error, ErrorKind, Result,
    address::{LocalKey, RemoteKey},
    fabric::Region,
    random,
    sync::Mutex,
};

use slab::Slab;
use std::{
    os::fd::OwnedFd,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{Ordering, fence},
    },
};

/// The key of memory that peers cannot map.
pub(super) const UNSHARED: LocalKey = LocalKey::new(0);

/// An arena's key is its index under a generation, which is never 0.
pub(super) fn arena_index(key: LocalKey) -> usize {
    usize::from(key.get() as u16)
}

pub(super) struct Exports {
    table: Segment,
    pub table_descriptor: OwnedFd,

    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    arenas: Slab<Export>,
    generation: u16,
    /// The peers that may enter windows.
    visitors: Vec<Arc<Channel>>,
    /// Those that may not, but were still inside one.
    leaving: Vec<Arc<Channel>>,
    windows: usize,
    unused_keys: Vec<u32>,
}

struct Export {
    key: LocalKey,
    descriptor: Arc<OwnedFd>,
    address: u64,
    len: u64,
    /// Every visitor has it.
    windowed: bool,
    borrowers: Vec<std::sync::Weak<Channel>>,
}

impl Export {
    fn lend(&mut self, channel: &Arc<Channel>, need: Need) {
        self.borrowers.retain(|old| old.strong_count() > 0 && old.as_ptr() != Arc::as_ptr(channel));
        self.borrowers.push(Arc::downgrade(channel));
        channel.lend(self.key, need, (self.address, self.len), &self.descriptor);
    }
}

impl Exports {
    pub fn new() -> Result<Self> {
        let (table, table_descriptor) =
            Segment::create("verbline-windows", windows::TABLE_LEN, Sharing::ReadOnly)?;
        Ok(Self { table, table_descriptor, state: Mutex::default() })
    }

    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<Arena> {
        let (segment, descriptor) = Segment::create_arena(len)?;
        let mut state = self.state.lock();
        let Ok(index) = u16::try_from(state.arenas.vacant_key()) else {
            return Err(Error::new(ErrorKind::OutOfResources, "shm has room for 65,536 arenas"));
        };
        state.generation = state.generation.checked_add(1).unwrap_or(1);
        let key = LocalKey::new(u32::from(state.generation) << 16 | u32::from(index));
        state.arenas.insert(Export {
            key,
            descriptor: Arc::new(descriptor),
            address: segment.start().as_ptr().expose_provenance() as u64,
            len: len as u64,
            windowed: false,
            borrowers: Vec::new(),
        });
        Ok(Arena { segment, key, exports: self.clone() })
    }

    /// Makes sure that a peer can map an arena. False if it cannot be told at once.
    pub fn lend(&self, key: LocalKey, channel: &Arc<Channel>, need: Need) -> bool {
        if key == UNSHARED {
            return false;
        }
        channel.has_lent(key, need) || {
            let mut state = self.state.lock();
            let export = state.arenas.get_mut(arena_index(key)).filter(|export| export.key == key);
            export.map(|export| export.lend(channel, need)).is_some() && channel.has_lent(key, need)
        }
    }

    /// Lends a peer the arenas of all windows, now and from now on.
    pub fn admit(&self, channel: &Arc<Channel>) {
        let mut state = self.state.lock();
        let windowed = state.arenas.iter_mut().filter(|(_, export)| export.windowed);
        windowed.for_each(|(_, export)| export.lend(channel, Need::Required));
        state.visitors.push(channel.clone());
    }

    /// Lets go of a peer whose links are all closed, as soon as it is inside no window.
    pub fn dismiss(&self, channel: &Arc<Channel>) {
        fence(Ordering::SeqCst);
        let mut state = self.state.lock();
        state.visitors.retain(|visitor| !Arc::ptr_eq(visitor, channel));
        state.leaving.push(channel.clone());
        state.leaving.retain(|visitor| visitor.is_visiting(None));
    }

    /// Enters a window in the table, under a random key.
    pub fn open_window(&self, window: Window) -> Result<RemoteKey> {
        let state = &mut *self.state.lock();
        if state.windows >= windows::MOST_WINDOWS {
            let message =
                format!("cannot open a window: shm has room for {}", windows::MOST_WINDOWS);
            return Err(Error::new(ErrorKind::OutOfResources, message));
        }
        let export = state.arenas.get_mut(arena_index(window.arena));
        let export = export.filter(|export| export.key == window.arena).ok_or_else(|| {
            Error::new(ErrorKind::ForeignBuffer, "cannot open a window on another device's memory")
        })?;
        if !std::mem::replace(&mut export.windowed, true) {
            state.visitors.iter().for_each(|channel| export.lend(channel, Need::Required));
        }
        loop {
            let Some(key) = state.unused_keys.pop().map(RemoteKey::new) else {
                let keys: [u32; 64] = zerocopy::transmute!(random::bytes::<256>()?);
                state.unused_keys.extend(keys);
                continue;
            };
            if window.try_enter(&self.table, key) {
                state.windows += 1;
                return Ok(key);
            }
        }
    }

    /// Refuses new accesses, and frees the entry if none is under way.
    pub fn try_close_window(&self, key: RemoteKey) -> bool {
        let mut state = self.state.lock();
        windows::shut(&self.table, key);
        if state.visitors.iter().chain(&state.leaving).any(|channel| channel.is_visiting(Some(key)))
        {
            return false;
        }
        windows::vacate(&self.table, key);
        state.windows -= 1;
        true
    }
}

/// Memory that peers can map.
pub(super) struct Arena {
    segment: Segment,
    key: LocalKey,
    exports: Arc<Exports>,
}

impl Region for Arena {
    fn start(&self) -> NonNull<u8> {
        self.segment.start()
    }

    fn key(&self) -> LocalKey {
        self.key
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // Under the lock, so that peers hear of this before the next arena of the same index.
        let mut state = self.exports.state.lock();
        for channel in state.arenas.remove(arena_index(self.key)).borrowers {
            channel.upgrade().inspect(|channel| channel.recall(self.key));
        }
    }
}
