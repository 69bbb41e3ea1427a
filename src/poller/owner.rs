//! Whoever owns queue pairs: a protocol, or the public queue pairs together.
//!
//! An owner runs inside the poller's turn, so acks, credits and timers go on whichever futures are
//! polled, and while the program computes.

use super::{cm::Established, io::Io, schedule::OwnerId, table::Tag};
use crate::{
    Error,
    fabric::{Completion, Interest},
};
use std::{
    any::Any,
    fmt,
    marker::PhantomData,
    sync::atomic::{AtomicU64, Ordering},
};

/// What happens to a queue apart from completions. Its owner passes it on to it.
#[derive(Debug)]
pub(crate) enum QueueEvent {
    /// Its deferred doorbell or refill is due.
    Resume,
    /// The time that it asked for has come.
    Deadline,
    /// It has been connected, by the connection manager or else by address.
    Connected(Option<Box<Established>>),
    Failed(Error),
    /// It has stopped, and takes no more receives from its shared queue.
    LastReceive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    Continue,
    /// The owner is dropped. It has destroyed its queues.
    Finished,
}

/// It must hold no `Poller`, `Pool` or `Device`, which would keep the poller alive for ever. Each
/// call does a bounded amount of work.
pub(crate) trait Owner: Any + Send {
    /// Takes completions from the front, at least one, all of the queue with this token. Says how many.
    fn complete(&mut self, io: &mut Io, token: u32, completions: &[Completion]) -> usize;

    fn on_event(&mut self, io: &mut Io, token: u32, event: QueueEvent);

    /// The connection manager's id with this token has an event.
    fn on_request(&mut self, _: &mut Io, _token: u32) {}

    /// The socket with this token may be ready.
    fn on_ready(&mut self, _: &mut Io, _token: u32, _: Interest) {}

    /// Reads the [hot](super::sockets) socket, and says whether it had anything.
    fn poll_socket(&mut self, _: &mut Io, _token: u32) -> bool {
        false
    }

    /// Does what it asked [`Io`] to run it for.
    fn run(&mut self, io: &mut Io) -> Flow;

    /// Whether it is delivering what was accepted through a handle that is gone. That ends within
    /// a bounded time.
    fn is_lingering(&self) -> bool {
        false
    }

    /// The process is exiting: it is to linger as if all its handles were dropped.
    fn begin_exit(&mut self, _: &mut Io) {}

    /// The poller is being dropped or has failed, and the owner never runs again. It aborts its
    /// queues, and makes every later call give `cause`, whatever state a panic has left it in.
    ///
    /// # Safety
    /// The driver has been destroyed.
    unsafe fn abort(&mut self, cause: &Error);
}

/// Names an owner of type `T`, which must outlive the handles that have its key.
pub(crate) struct Key<T>(pub OwnerId, u64, PhantomData<fn() -> T>);

impl<T> Clone for Key<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Key<T> {}

impl<T> fmt::Debug for Key<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Each has a serial number that no other in the process has, and so a key proves its owner's type.
/// Asking `dyn Any` for that would cost every message a call.
#[derive(Default)]
pub(super) struct Owners(Vec<(u64, Option<Box<dyn Owner>>)>);

impl Owners {
    pub fn insert<T: Owner>(&mut self, id: OwnerId, owner: T) -> Key<T> {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let (index, serial) = (id.0 as usize, SERIAL.fetch_add(1, Ordering::Relaxed));
        self.0.resize_with(self.0.len().max(index + 1), Default::default);
        self.0[index] = (serial, Some(Box::new(owner)));
        Key(id, serial, PhantomData)
    }

    pub fn remove(&mut self, id: OwnerId) {
        self.0[id.0 as usize] = (0, None);
    }

    pub fn find<T: Owner>(&self) -> Option<Key<T>> {
        let is_it = |owner: &dyn Any| owner.is::<T>();
        let index = self.0.iter().position(|(_, it)| it.as_deref().is_some_and(|it| is_it(it)))?;
        Some(Key(OwnerId(index as u32), self.0[index].0, PhantomData))
    }

    #[inline]
    pub fn get<T: Owner>(&mut self, Key(id, key, _): Key<T>) -> &mut T {
        match self.0.get_mut(id.0 as usize) {
            // SAFETY: a key has this serial only if it was made for the `T` that is in this entry.
            Some((serial, owner)) if *serial == key => unsafe {
                &mut *std::ptr::from_mut(owner.as_deref_mut().unwrap_unchecked()).cast()
            },
            _ => unreachable!("an owner outlives its handles"),
        }
    }

    /// Hands each completion to the owner of its queue.
    #[inline(always)]
    pub fn dispatch(&mut self, io: &mut Io, mut completions: &[Completion]) {
        while let Some(first) = completions.first() {
            let target = io.queues.target(Tag::of(first.id));
            let owner = target.and_then(|target| Some((self.any(target.owner)?, target.token)));
            let taken = owner.map_or(1, |(owner, token)| owner.complete(io, token, completions));
            completions = completions.get(taken..).unwrap_or_default();
        }
    }

    #[inline]
    pub fn any(&mut self, id: OwnerId) -> Option<&mut dyn Owner> {
        self.0.get_mut(id.0 as usize)?.1.as_deref_mut()
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Box<dyn Owner>> {
        self.0.iter_mut().filter_map(|(_, owner)| owner.as_mut())
    }
}
