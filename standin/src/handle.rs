//! Pointers to the C structs that callers hold, and the tables of what stands behind them.

use crate::rules::{Rule, broken};
use std::{
    any::type_name,
    cmp::Ordering,
    collections::BTreeMap,
    marker::PhantomData,
    ops::{Deref, DerefMut, Index, IndexMut},
};

/// A pointer to a C struct, or null.
///
/// The structs are never freed. So an address is never reused, and a use after destruction is
/// reported instead of crashing.
#[repr(transparent)]
pub struct Handle<C>(pub usize, PhantomData<fn() -> C>);

impl<C> Handle<C> {
    pub const NULL: Self = Self(0, PhantomData);

    pub fn new(public: C) -> Self {
        Self::with_tail(public, ())
    }

    /// Puts `tail` behind the struct, where [`Tailed`] finds it without a look-up.
    pub fn with_tail<T>(public: C, tail: T) -> Self {
        Self(Box::into_raw(Box::new(Tailed { public, tail })).expose_provenance(), PhantomData)
    }

    /// Puts `head` just before the struct.
    pub fn with_head<const N: usize>(head: [usize; N], public: C) -> Self {
        let whole = Box::leak(Box::new(Tailed { public: head, tail: public }));
        Self(std::ptr::from_mut(whole).expose_provenance() + size_of_val(&head), PhantomData)
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    pub fn as_ptr(self) -> *mut C {
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    pub fn read(self) -> C
    where
        C: Copy,
    {
        assert!(!self.is_null(), "a null {}", type_name::<C>());
        // SAFETY: handles come from `with_tail`, and are never freed.
        unsafe { *self.as_ptr() }
    }

    /// Changes the struct. The caller holds the world's lock.
    pub fn update(self, change: impl FnOnce(&mut C)) {
        assert!(!self.is_null(), "a null {}", type_name::<C>());
        // SAFETY: as in `read`; the lock keeps other writers out.
        change(unsafe { &mut *self.as_ptr() });
    }
}

/// What a handle points to. It shares no cache line with another.
#[repr(C, align(128))]
pub struct Tailed<C, T> {
    pub public: C,
    pub tail: T,
}

impl<C> Clone for Handle<C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<C> Copy for Handle<C> {}

impl<C> PartialEq for Handle<C> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<C> Eq for Handle<C> {}

impl<C> PartialOrd for Handle<C> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<C> Ord for Handle<C> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0)
    }
}

/// The live objects of one kind. Indexing with any other handle breaks a rule.
pub struct Table<C, T>(BTreeMap<Handle<C>, T>);

impl<C, T> Table<C, T> {
    pub fn take(&mut self, handle: Handle<C>) -> T {
        self.0.remove(&handle).unwrap_or_else(|| dead(handle))
    }

    /// The handles of the objects that `wanted` picks.
    pub fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<Handle<C>> {
        self.0.iter().filter(|(_, object)| wanted(object)).map(|(&handle, _)| handle).collect()
    }
}

fn dead<C>(handle: Handle<C>) -> ! {
    broken!(Rule::LiveHandles, "{} {:#x} is null or destroyed", type_name::<C>(), handle.0)
}

impl<C, T> Default for Table<C, T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<C, T> Index<Handle<C>> for Table<C, T> {
    type Output = T;

    fn index(&self, handle: Handle<C>) -> &T {
        self.0.get(&handle).unwrap_or_else(|| dead(handle))
    }
}

impl<C, T> IndexMut<Handle<C>> for Table<C, T> {
    fn index_mut(&mut self, handle: Handle<C>) -> &mut T {
        self.0.get_mut(&handle).unwrap_or_else(|| dead(handle))
    }
}

impl<C, T> Deref for Table<C, T> {
    type Target = BTreeMap<Handle<C>, T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<C, T> DerefMut for Table<C, T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
