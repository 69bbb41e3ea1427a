//! A link's shared memory. Each end writes its own half, and reads the peer's.

use super::super::{
    peer::Peer,
    record::{Header, Kind, State},
    ring::{self, Fault, STATE, WORD, Words, Writer, news},
    segment::Half,
};
use crate::{
    Result,
    copy::{copy_raw, prefetch_for_write},
    fabric::{SendRequest, Sge, soft::Cursor},
};
use std::sync::atomic::Ordering::Acquire;

/// The two halves, and the way to the peer's bell.
pub(in super::super) struct Halves {
    pub own: Half,
    pub other: Half,
    pub writer: Writer,
    /// The link's slot in the peer's bell, once its half has come.
    pub slot: Option<u32>,
    /// A link that gets this far is in real use, and takes its ring's page faults in one go.
    pub populate_at: u64,
}

impl Halves {
    #[cfg(any(test, fuzzing))]
    pub fn own(&self) -> &Half {
        &self.own
    }

    #[inline]
    pub fn peer_state(&self) -> Result<State, Fault> {
        State::decode(self.other.load(STATE, Acquire))
    }

    #[inline]
    pub fn peer_is_open(&self) -> bool {
        self.other.load(STATE, Acquire) == State::Open.encode()
    }

    /// Rings the peer if it has asked to hear of `news`. It is also a full fence.
    #[inline]
    pub fn announce(&self, peer: &Peer, news: u64) {
        if ring::is_awaited(&self.other, news)
            && let Some(slot) = self.slot
        {
            peer.ring(slot);
        }
    }

    /// Publishes what was written.
    #[inline(always)]
    pub fn finish(&mut self, peer: &Peer) {
        if self.writer.finish(&self.own) {
            self.announce(peer, news::MESSAGES);
            if self.writer.position() > self.populate_at {
                self.populate_at = u64::MAX;
                self.own.populate();
            }
        }
    }

    /// Like [`Self::finish`], but false if the peer must be rung or pages faulted in.
    #[inline(always)]
    pub fn finish_quietly(&mut self) -> bool {
        !ring::is_awaited(&self.other, news::MESSAGES)
            && self.writer.position() <= self.populate_at
            && self.writer.finish(&self.own)
    }

    /// Takes the cache line of the next message, which the peer leaves alone while it works on the last.
    #[inline]
    pub fn prefetch_next(&self) {
        let (at, _) = self.writer.space::<Half>();
        prefetch_for_write(self.own.start().as_ptr().wrapping_add(at));
    }

    /// Whether [`Self::finish`] has anything to do.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.writer.has_news()
    }

    #[inline]
    pub fn has_room(&mut self, header: Header) -> Result<bool, Fault> {
        self.writer.has_room(&self.own, &self.other, header.size())
    }

    /// Writes a record whose body is `words`, and then as much from `sges` as the header says.
    /// False if the ring is full.
    ///
    /// # Safety
    /// The memory of `sges` is readable.
    #[inline(always)]
    pub unsafe fn write(
        &mut self,
        header: Header,
        words: &[u64],
        sges: &[Sge],
    ) -> Result<bool, Fault> {
        let size = header.size();
        let Some(at) = self.writer.reserve(&self.own, &self.other, size)? else { return Ok(false) };
        let (record, len) = (self.own.bytes(at, size), header.len - size_of_val(words));
        // SAFETY: the record is aligned, has room for all this, and is not published yet.
        unsafe {
            record.cast::<u64>().write(header.encode());
            words
                .iter()
                .zip(1..)
                .for_each(|(&word, place)| record.cast::<u64>().add(place).write(word));
            let payload = record.add(WORD + size_of_val(words));
            match sges {
                [sge] if sge.len as usize == len => copy_raw(sge.as_ptr(), payload, len),
                _ => drop(Cursor::default().gather(sges, payload, len)),
            }
        }
        Ok(true)
    }
}

/// The header of a datagram of `request`, and the words before its payload.
#[inline(always)]
pub(in super::super) fn datagram_header(request: &SendRequest, qkey: u32) -> (Header, Option<u64>) {
    let header = with_immediate(Header::new(Kind::Datagram, request.len as usize), request);
    match header.qkey_len() {
        0 => (Header { immediate: qkey, ..header }, None),
        len => (Header { len: header.len + len, ..header }, Some(qkey.into())),
    }
}

/// `header` with the immediate of `request`, if that has one.
#[inline]
pub(in super::super) fn with_immediate(header: Header, request: &SendRequest) -> Header {
    let flag = u8::from(request.flags & SendRequest::IMMEDIATE != 0) * Header::IMMEDIATE;
    Header { flags: header.flags | flag, immediate: request.immediate, ..header }
}
