//! Reading a connection's packs.

use super::limits::Violation;
use crate::{
    buffers::Buffer,
    proto::pack::{Label, MAX_MESSAGES},
};

/// A connection's messages have no label: a run's header is a length and a count.
impl Label for () {
    const HEADER_LEN: usize = 4;
    const MAX_RUN: u16 = u16::MAX;

    #[inline]
    fn write_header(self, len: u16, count: u16, to: &mut [u8]) {
        to.copy_from_slice(&(u32::from(len) | u32::from(count) << 16).to_le_bytes());
    }
}

/// The length and count of the run at the front.
#[inline]
fn run_header(bytes: &[u8]) -> Option<(u16, u16)> {
    let header = u32::from_le_bytes(*bytes.first_chunk()?);
    Some((header as u16, (header >> 16) as u16))
}

/// Checks a pack, and says how many messages it holds.
fn count_messages(mut pack: &[u8], longest: usize) -> Result<usize, Violation> {
    let mut messages = 0;
    loop {
        let (len, count) = run_header(pack).ok_or(Violation("a pack that is cut short"))?;
        let (len, count) = (usize::from(len), usize::from(count));
        messages += count;
        if count == 0 || messages > MAX_MESSAGES || len > longest {
            return Err(Violation("a pack with a count or a length out of range"));
        }
        pack = pack[<()>::HEADER_LEN..]
            .get(len * count..)
            .ok_or(Violation("a pack that is cut short"))?;
        if pack.is_empty() {
            return Ok(messages);
        }
    }
}

/// A checked pack that is being read.
pub(crate) struct Unpacker {
    rest: Buffer,
    run_len: u16,
    run_left: u16,
}

impl Unpacker {
    pub fn new(pack: Buffer, longest: usize) -> Result<Self, Violation> {
        count_messages(&pack, longest)?;
        let mut this = Self { rest: pack, run_len: 0, run_left: 0 };
        this.note_taken(0);
        Ok(this)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.run_left == 0
    }

    #[inline]
    fn note_taken(&mut self, count: u16) {
        self.run_left -= count;
        if self.run_left == 0
            && let Some(run) = run_header(&self.rest)
        {
            (self.run_len, self.run_left) = run;
            self.rest.skip(<()>::HEADER_LEN);
        }
    }

    /// The next message, unless it is the last of its run.
    #[inline(always)]
    pub fn take_amid_run(&mut self) -> Option<Buffer> {
        (self.run_left > 1).then(|| {
            self.run_left -= 1;
            self.rest.split_to(self.run_len.into())
        })
    }

    /// The next message of a pack that is not empty.
    pub fn take(&mut self) -> Buffer {
        let message = self.rest.split_to(self.run_len.into());
        self.note_taken(1);
        message
    }

    /// Appends up to `limit` messages, and says how many bytes they hold.
    #[inline]
    pub fn take_many(&mut self, mut limit: usize, messages: &mut Vec<Buffer>) -> usize {
        let mut bytes = 0;
        while limit > 0 && !self.is_empty() {
            let count = limit.min(self.run_left.into());
            messages.extend(self.rest.split_run(self.run_len.into(), count as u16));
            bytes += count * usize::from(self.run_len);
            limit -= count;
            self.note_taken(count as u16);
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{buffers::Gathered, proto::Packer};

    #[test]
    fn what_is_packed_comes_out_alike_and_frees_its_frame() {
        let device = crate::Device::open("shm").unwrap();
        let mut random = fastrand::Rng::with_seed(2);
        for longest in [0, 1, 3, 64, 2000].repeat(8) {
            let mut packer = Packer::<()>::new(device.pool().try_alloc(8192).unwrap());
            let mut sent = Vec::new();
            while let Some(room) = packer.add((), random.usize(..=longest)) {
                random.fill(room);
                sent.push(room.to_vec());
                let lengths = [room.len(), room.len(), random.usize(..=longest)];
                let more = lengths.map(|len| {
                    let mut message = device.pool().try_alloc(len).unwrap();
                    message.resize(len, random.u8(..));
                    message
                });
                let (count, _) =
                    packer.add_many((), &more, longest, more[0].only_span().unwrap().domain());
                sent.extend(more[..count].iter().map(|message| message.to_vec()));
            }
            let pack = packer.finish();
            assert_eq!(count_messages(&pack, longest), Ok(sent.len()));
            let (mut unpacker, mut got) = (Unpacker::new(pack, longest).unwrap(), Vec::new());
            while !unpacker.is_empty() {
                match random.usize(..9) {
                    0 => got.push(unpacker.take_amid_run().unwrap_or_else(|| unpacker.take())),
                    limit => _ = unpacker.take_many(limit, &mut got),
                }
            }
            assert_eq!(got, sent);
            drop(unpacker);
            device.pool().free_batch(&mut got);
            assert_eq!(device.pool().usage().in_use, 0);
        }
    }

    #[test]
    fn a_pack_that_is_cut_padded_or_over_a_limit_is_refused() {
        let pack = [2, 0, 2, 0, 1, 2, 3, 4];
        assert_eq!(count_messages(&pack, 2), Ok(2));
        assert!(count_messages(&pack, 1).is_err());
        assert!((0..pack.len()).all(|len| count_messages(&pack[..len], 2).is_err()));
        assert!(count_messages(&[&pack[..], &[0; 4]].concat(), 2).is_err());
        assert!(count_messages(&[0, 0, 0xff, 0xff], 2).is_err());
    }
}
