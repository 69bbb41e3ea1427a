use crate::fabric::Sge;
use std::ptr;

/// A place in a list of SGEs. Every call takes the same list.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    index: usize,
    offset: usize,
}

impl Cursor {
    /// Steps over the next contiguous stretch of up to `limit` bytes, if there is any.
    #[inline]
    pub fn advance(&mut self, sges: &[Sge], limit: usize) -> Option<Sge> {
        let sge = sges.get(self.index).filter(|_| limit > 0)?;
        let len = limit.min(sge.len as usize - self.offset);
        let stretch = Sge { address: sge.address + self.offset as u64, len: len as u32, ..*sge };
        self.offset += len;
        if self.offset == sge.len as usize {
            *self = Self { index: self.index + 1, offset: 0 };
        }
        Some(stretch)
    }

    /// Steps over `len` bytes, or as many as are left.
    pub fn skip(&mut self, sges: &[Sge], mut len: usize) {
        while let Some(stretch) = self.advance(sges, len) {
            len -= stretch.len as usize;
        }
    }

    /// Copies up to `len` bytes into the list, and returns how many fitted.
    ///
    /// # Safety
    /// The list's memory is writable, and `from` is readable for `len` bytes.
    #[inline]
    pub unsafe fn scatter(&mut self, sges: &[Sge], from: *const u8, len: usize) -> usize {
        let mut done = 0;
        while let Some(stretch) = self.advance(sges, len - done) {
            // SAFETY: the stretch lies in the list, and is no longer than what `from` has left.
            unsafe { ptr::copy(from.add(done), stretch.as_ptr(), stretch.len as usize) };
            done += stretch.len as usize;
        }
        done
    }

    /// Copies up to `len` bytes out of the list, and returns how many there were.
    ///
    /// # Safety
    /// The list's memory is readable, and `to` is writable for `len` bytes.
    #[inline]
    pub unsafe fn gather(&mut self, sges: &[Sge], to: *mut u8, len: usize) -> usize {
        let mut done = 0;
        while let Some(stretch) = self.advance(sges, len - done) {
            // SAFETY: the stretch lies in the list, and is no longer than what `to` has left.
            unsafe { ptr::copy(stretch.as_ptr(), to.add(done), stretch.len as usize) };
            done += stretch.len as usize;
        }
        done
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_scattered_in_any_steps_are_gathered_in_order() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut buffers: Vec<_> = (0..4).map(|_| vec![0; random.usize(1..9)]).collect();
            let sges: Vec<_> = buffers.iter_mut().map(|buffer| Sge::over(buffer)).collect();
            let room: usize = sges.iter().map(|sge| sge.len as usize).sum();
            let source: Vec<u8> = (1..=64).collect();
            let (mut cursor, mut done) = (Cursor::default(), 0);
            while done < room {
                // SAFETY: the buffers live, and the source has 32 bytes to spare.
                done += unsafe { cursor.scatter(&sges, source[done..].as_ptr(), 5) };
            }
            let (mut cursor, mut back, skipped) =
                (Cursor::default(), [0; 64], random.usize(..room));
            cursor.skip(&sges, skipped);
            // SAFETY: the buffers live, and `back` has 64 bytes.
            let len = unsafe { cursor.gather(&sges, back.as_mut_ptr(), 64) };
            assert_eq!(back[..len], source[skipped..room]);
            assert_eq!(buffers.concat(), source[..room]);
        }
    }
}
