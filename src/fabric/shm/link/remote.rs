//! One-sided operations, which the initiator carries out on the peer's memory.

use super::{
    super::{
        peer::{Peer, Unreachable},
        ring::{WORD, Words},
        windows::Window,
    },
    Halves,
    progress::Progress,
};
use crate::{
    address::RemoteKey,
    fabric::{Access, SendRequest, Sge, Status, Verb},
};
use std::sync::atomic::{
    AtomicU8, AtomicU64,
    Ordering::{Acquire, Release, SeqCst},
    fence,
};

pub(super) enum Outcome {
    Done,
    Unfinished,
    LacksArena,
    Denied(Status),
}

/// Guards accesses to a peer's windows, like a hazard pointer: while it publishes a key, the peer
/// cannot finish revoking that window.
pub(super) struct WindowGuard<'a> {
    peer: &'a Peer,
    showing: Option<RemoteKey>,
    /// It has written since its last full fence.
    wrote: bool,
}

impl<'a> WindowGuard<'a> {
    pub fn new(peer: &'a Peer) -> Self {
        Self { peer, showing: None, wrote: false }
    }

    /// Carries on with a request, for up to about `budget` bytes.
    ///
    /// # Safety
    /// The memory of `sges` is valid for the request.
    #[inline]
    pub unsafe fn access(
        &mut self,
        halves: &Halves,
        request: &SendRequest,
        sges: &[Sge],
        progress: &mut Progress,
        budget: usize,
    ) -> Outcome {
        let (address, key, access) = match request.verb {
            Verb::Write { address, key } => (address, key, Access::WRITE),
            Verb::Read { address, key } => (address, key, Access::READ),
            Verb::CompareSwap { address, key, .. } | Verb::FetchAdd { address, key, .. } => {
                (address, key, Access::ATOMIC)
            }
            Verb::Send | Verb::SendTo { .. } | Verb::Bind(_) | Verb::Invalidate(_) => {
                return Outcome::Denied(Status::REMOTE_INVALID_REQUEST);
            }
        };
        let len = request.len as usize;
        // As on a card, an empty access needs no window.
        if progress.bytes == len {
            return Outcome::Done;
        }
        let Some(pages) = &self.peer.pages else { return Outcome::Unfinished };
        if self.showing.replace(key) != Some(key) {
            pages.visitor.store(0, key.get().into(), Release);
            fence(SeqCst);
        } else if self.wrote && access != Access::WRITE {
            // As on a card, a READ or an atomic operation does not pass a WRITE.
            fence(SeqCst);
        }
        self.wrote = access == Access::WRITE;
        // An owner that sees any byte of this access also sees all of those before it.
        fence(Release);
        // A peer that has closed its links no longer looks at what this driver shows.
        if !halves.peer_is_open() {
            return Outcome::Unfinished;
        }
        let window = Window::look_up(&pages.windows, key);
        let Some(window) = window.filter(|window| window.allows(access, address, request.len))
        else {
            return Outcome::Denied(Status::REMOTE_ACCESS);
        };
        let remote = match self.peer.reach(window.arena, address.get(), len) {
            Ok(remote) => remote,
            Err(Unreachable::Unknown) => return Outcome::LacksArena,
            Err(Unreachable::OutOfBounds) => return Outcome::Denied(Status::REMOTE_ACCESS),
        };
        if access == Access::ATOMIC && (len != WORD || !remote.cast::<u64>().is_aligned()) {
            return Outcome::Denied(Status::REMOTE_INVALID_REQUEST);
        }
        // The last step is never so short that it would split the last word.
        let left = len - progress.bytes;
        let step = if left <= budget + WORD { left } else { budget };
        let cursor = &mut progress.cursor;
        // SAFETY: `remote` is mapped for `len` bytes, and aligned for an atomic operation.
        unsafe {
            let at = remote.add(progress.bytes);
            match request.verb {
                Verb::Write { .. } if step < left => drop(cursor.gather(sges, at, step)),
                Verb::Write { .. } => {
                    // The owner may poll the last word or byte, so that lands whole and last.
                    let whole = step >= WORD && at.add(step).cast::<u64>().is_aligned();
                    let (mut last, body) = ([0; WORD], step - if whole { WORD } else { 1 });
                    cursor.gather(sges, at, body);
                    cursor.gather(sges, last.as_mut_ptr(), step - body);
                    match whole {
                        true => AtomicU64::from_ptr(at.add(body).cast())
                            .store(u64::from_ne_bytes(last), Release),
                        false => AtomicU8::from_ptr(at.add(body)).store(last[0], Release),
                    }
                }
                Verb::CompareSwap { expected, new, .. } => {
                    let word = AtomicU64::from_ptr(at.cast());
                    let (Ok(old) | Err(old)) = word.compare_exchange(expected, new, SeqCst, SeqCst);
                    cursor.scatter(sges, (&raw const old).cast(), WORD);
                }
                Verb::FetchAdd { add, .. } => {
                    let old = AtomicU64::from_ptr(at.cast()).fetch_add(add, SeqCst);
                    cursor.scatter(sges, (&raw const old).cast(), WORD);
                }
                _ => {
                    cursor.scatter(sges, at, step);
                    fence(Acquire);
                }
            }
        }
        progress.bytes += step;
        if step == left { Outcome::Done } else { Outcome::Unfinished }
    }
}

impl Drop for WindowGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        if let (Some(_), Some(pages)) = (self.showing, &self.peer.pages) {
            pages.visitor.store(0, 0, Release);
        }
    }
}
