//! Whoever owns queue pairs: a protocol, or the public queue pairs together.
//!
//! An owner runs inside the poller's turn, so acks, credits and timers go on whichever futures are
//! polled, and while the program computes.

use super::{cm::Established, io::Io, schedule::OwnerId};
use crate::{Error, fabric::Completion};
use std::{any::TypeId, fmt, marker::PhantomData};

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
pub(crate) trait Owner: Send + 'static {
    /// Takes completions from the front, at least one, all of the queue with this token. Says how many.
    fn complete(&mut self, io: &mut Io, token: u32, completions: &[Completion]) -> usize;

    fn on_event(&mut self, io: &mut Io, token: u32, event: QueueEvent);

    /// The listener with this token has a request, or has failed.
    fn on_request(&mut self, _: &mut Io, _token: u32) {}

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
pub(crate) struct Key<T>(pub OwnerId, PhantomData<fn() -> T>);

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

/// The type is kept beside each, as asking `dyn Any` for it would cost every message a call.
#[derive(Default)]
pub(super) struct Owners(Vec<(TypeId, Option<Box<dyn Owner>>)>);

impl Owners {
    pub fn insert<T: Owner>(&mut self, id: OwnerId, owner: T) -> Key<T> {
        let index = id.0 as usize;
        self.0.resize_with(self.0.len().max(index + 1), || (TypeId::of::<()>(), None));
        self.0[index] = (TypeId::of::<T>(), Some(Box::new(owner)));
        Key(id, PhantomData)
    }

    pub fn remove(&mut self, id: OwnerId) {
        self.0[id.0 as usize] = (TypeId::of::<()>(), None);
    }

    pub fn find<T: Owner>(&self) -> Option<Key<T>> {
        let index = self.0.iter().position(|(kind, _)| *kind == TypeId::of::<T>())?;
        Some(Key(OwnerId(index as u32), PhantomData))
    }

    #[inline]
    pub fn get<T: Owner>(&mut self, key: Key<T>) -> &mut T {
        match self.0.get_mut(key.0.0 as usize) {
            // SAFETY: `insert` stored the type of what it boxed.
            Some((kind, Some(owner))) if *kind == TypeId::of::<T>() => unsafe {
                &mut *std::ptr::from_mut(&mut **owner).cast()
            },
            _ => unreachable!("an owner outlives its handles"),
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
