//! Bytes on their way to a socket: headers and small payloads in a buffer of its own, and larger
//! payloads where they lie.

use super::windows::WindowGuard;
use crate::fabric::{Sge, soft::Cursor};
use libc::iovec;
use std::ptr;

/// Up to here, copying a stretch is cheaper than one more part for the kernel to walk.
const COPY_LIMIT: u32 = 512;
/// With room for the parts of one more frame, within the kernel's 1,024.
const MOST_PARTS: usize = 512;
const MOST_OWN: usize = 64 << 10;
const MOST_LENT: usize = 1 << 20;

/// It is filled, sealed, and then consumed to the end before it is filled again.
#[derive(Default)]
pub(super) struct Output {
    own: Vec<u8>,
    /// How much of `own` the parts cover.
    covered: usize,
    /// Before sealing, a null base stands for the next bytes of `own`, which may yet move.
    parts: Vec<iovec>,
    consumed: usize,
    lent: usize,
    /// Keeps open the windows that parts point into.
    visits: Vec<WindowGuard>,
}

// SAFETY: the parts point into `own`, or to posted memory, which is not tied to a thread.
unsafe impl Send for Output {}

impl Output {
    /// Where headers are appended.
    #[inline]
    pub fn own(&mut self) -> &mut Vec<u8> {
        &mut self.own
    }

    /// Appends the next `len` bytes of a list.
    ///
    /// # Safety
    /// They stay readable until the output is consumed, cleared or detached.
    #[inline]
    pub unsafe fn append(&mut self, sges: &[Sge], cursor: &mut Cursor, mut len: usize) {
        while let Some(stretch) = cursor.advance(sges, len) {
            let (start, size) = (stretch.as_ptr(), stretch.len as usize);
            len -= size;
            if stretch.len <= COPY_LIMIT {
                // SAFETY: the caller's promise.
                unsafe { extend_from_raw(&mut self.own, start, size) };
            } else {
                self.cut();
                self.parts.push(iovec { iov_base: start.cast(), iov_len: size });
                self.lent += size;
            }
        }
    }

    /// Appends a stretch of the window that `guard` keeps open.
    pub fn append_from_window(&mut self, guard: WindowGuard, stretch: Sge) {
        if stretch.len <= COPY_LIMIT {
            return guard.read(stretch.address, stretch.len as usize, &mut self.own);
        }
        // SAFETY: the window stays open until `leave_windows`, which detaches, or `clear`.
        unsafe { self.append(&[stretch], &mut Cursor::default(), stretch.len as usize) };
        self.visits.push(guard);
    }

    /// Ends the current part, and returns how many there are.
    #[inline]
    pub fn cut(&mut self) -> usize {
        if self.covered < self.own.len() {
            let iov_len = self.own.len() - self.covered;
            self.parts.push(iovec { iov_base: ptr::null_mut(), iov_len });
            self.covered = self.own.len();
        }
        self.parts.len()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        // What a socket leaves of a window's bytes is copied, so less of those is offered.
        let most_lent = if self.visits.is_empty() { MOST_LENT } else { MOST_LENT / 4 };
        self.parts.len() >= MOST_PARTS || self.own.len() >= MOST_OWN || self.lent >= most_lent
    }

    #[inline]
    pub fn seal(&mut self) {
        self.cut();
        let mut next = self.own.as_mut_ptr();
        for part in self.parts.iter_mut().filter(|part| part.iov_base.is_null()) {
            part.iov_base = next.cast();
            next = next.wrapping_add(part.iov_len);
        }
    }

    /// What is left of a sealed output.
    #[inline]
    pub fn parts(&self) -> &[iovec] {
        &self.parts[self.consumed..]
    }

    #[inline]
    pub fn consume(&mut self, mut len: usize) {
        while let Some(part) = self.parts.get_mut(self.consumed) {
            if len < part.iov_len {
                part.iov_base = part.iov_base.wrapping_byte_add(len);
                part.iov_len -= len;
                return;
            }
            len -= part.iov_len;
            self.consumed += 1;
        }
    }

    /// Copies what is left of a sealed output, so that it points to nobody else's memory.
    pub fn detach(&mut self) {
        if self.lent == 0 {
            return;
        }
        let mut rest = Vec::with_capacity(self.parts().iter().map(|part| part.iov_len).sum());
        for part in self.parts() {
            let address = part.iov_base.addr() as u64;
            match self.visits.iter().find(|guard| guard.covers(address)) {
                Some(guard) => guard.read(address, part.iov_len, &mut rest),
                // SAFETY: the promise made to `append`.
                None => unsafe { extend_from_raw(&mut rest, part.iov_base.cast(), part.iov_len) },
            }
        }
        self.clear();
        self.own = rest;
        self.seal();
    }

    /// Called after each write, so that a peer that does not read cannot delay a revocation.
    #[inline]
    pub fn leave_windows(&mut self) {
        if !self.visits.is_empty() {
            self.detach();
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.own.clear();
        self.parts.clear();
        self.visits.clear();
        (self.covered, self.consumed, self.lent) = (0, 0, 0);
    }
}

/// # Safety
/// `from` is readable for `len` bytes, which nobody writes, and none of which is in `to`'s spare room.
#[inline]
unsafe fn extend_from_raw(to: &mut Vec<u8>, from: *const u8, len: usize) {
    to.reserve(len);
    // SAFETY: the room was just reserved, and is initialised by the copy.
    unsafe {
        ptr::copy_nonoverlapping(from, to.as_mut_ptr().add(to.len()), len);
        to.set_len(to.len() + len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_detached_output_keeps_the_unsent_bytes_whatever_happens_to_their_source() {
        for sent in [0, 2, 3, 700, 2003, 2005] {
            let mut payload: Vec<u8> = (0..2000).map(|at| at as u8).collect();
            let expected = [b"abc", &payload[..], b"xyz"].concat();
            let mut output = Output::default();
            output.own().extend(b"abc");
            // SAFETY: the payload outlives the output.
            unsafe { output.append(&[Sge::over(&mut payload)], &mut Cursor::default(), 2000) };
            output.own().extend(b"xyz");
            output.seal();
            output.consume(sent);
            output.detach();
            payload.fill(0);
            let [part] = output.parts() else { panic!("one part") };
            // SAFETY: the part lies in the output's own buffer.
            let rest =
                unsafe { std::slice::from_raw_parts(part.iov_base.cast::<u8>(), part.iov_len) };
            assert_eq!(rest, &expected[sent..]);
        }
    }
}
