//! Bytes that are written straight into a frame, behind a message's buffers.

use crate::copy::copy_slice;

pub(crate) trait Suffix {
    fn byte_len(&self) -> usize;

    /// Fills `room`, which is as long.
    fn write(&self, room: &mut [u8]);

    fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.byte_len()];
        self.write(&mut bytes);
        bytes
    }
}

impl Suffix for &[u8] {
    #[inline]
    fn byte_len(&self) -> usize {
        self.len()
    }

    #[inline]
    fn write(&self, room: &mut [u8]) {
        copy_slice(self, room);
    }
}

impl<A: Suffix, B: Suffix> Suffix for (A, B) {
    #[inline]
    fn byte_len(&self) -> usize {
        self.0.byte_len() + self.1.byte_len()
    }

    #[inline]
    fn write(&self, room: &mut [u8]) {
        let (front, back) = room.split_at_mut(self.0.byte_len());
        self.0.write(front);
        self.1.write(back);
    }
}
