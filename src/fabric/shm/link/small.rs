//! The fast paths: runs of small messages, each in one buffer. Anything else ends a run, faults
//! included, and is met again on the general path.

use super::{
    super::{
        record::{Header, Kind, SMALL},
        ring::WORD,
    },
    Batch, Halves, Link,
    receive::completion,
    with_immediate,
};
use crate::{
    address::QueuePairNumber,
    copy::copy_raw,
    fabric::{Completion, ReceiveRequest, SendRequest, Sge, Verb, soft::ReceiveQueue},
};
use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

#[inline]
fn is_small(request: &SendRequest, limit: u32) -> bool {
    matches!(request.verb, Verb::Send) && request.segments == 1 && request.len <= limit
}

/// # Safety
/// `record` is aligned and has room for all that `header` says, and `sge` has so many bytes.
#[inline(always)]
unsafe fn write_whole(record: *mut u8, header: Header, sge: &Sge) {
    // SAFETY: the caller's promise.
    unsafe {
        record.cast::<u64>().write(header.encode());
        copy_raw(sge.as_ptr(), record.add(WORD), header.len);
    }
}

impl Halves {
    /// Publishes one message that has credit, if the open batch has room for it.
    ///
    /// # Safety
    /// The memory of `sge` is readable.
    #[inline(always)]
    pub(super) unsafe fn publish_small(&mut self, request: &SendRequest, sge: &Sge) -> bool {
        let header =
            Header { flags: Header::UNAWAITED, ..Header::new(Kind::Whole, sge.len as usize) };
        let (at, room) = self.writer.space::<super::Half>();
        if header.size() > room {
            return false;
        }
        // SAFETY: the record is aligned, lies in the open batch, and is not published yet.
        unsafe {
            write_whole(self.own.bytes(at, header.size()), with_immediate(header, request), sge)
        };
        self.writer.fill(header.size());
        self.writer.publish(&self.own);
        true
    }

    /// Writes the run at the start of `range`, of messages up to `limit` bytes, while the ring has
    /// room. Returns where it ended.
    ///
    /// # Safety
    /// The requests' memory is readable, and each of those before `range` has one SGE.
    #[inline(always)]
    pub(super) unsafe fn write_small(
        &mut self,
        chain: &[SendRequest],
        sges: &[Sge],
        range: Range<usize>,
        limit: u32,
        flags: u8,
    ) -> usize {
        debug_assert!(limit as usize <= SMALL);
        let (mut count, end) = (range.start, range.end.min(chain.len()).min(sges.len()));
        while count < end
            && let next = chain[count]
            && is_small(&next, limit)
            && self.has_room(Header::new(Kind::Whole, next.len as usize)) == Ok(true)
        {
            let (at, room) = self.writer.space::<super::Half>();
            let (start, mut used) = (self.own.bytes(at, room), 0);
            while count < end {
                let (request, sge) = (&chain[count], &sges[count]);
                let header = Header { flags, ..Header::new(Kind::Whole, request.len as usize) };
                if !is_small(request, limit) || used + header.size() > room {
                    break;
                }
                // SAFETY: the record is aligned, lies in the open batch, and is not published yet.
                // The request's length is that of its one SGE.
                unsafe { write_whole(start.add(used), with_immediate(header, request), sge) };
                (used, count) = (used + header.size(), count + 1);
            }
            if used == 0 {
                break;
            }
            self.writer.fill(used);
        }
        count
    }
}

/// What [`unpack`] did.
struct Run {
    count: usize,
    bytes: usize,
    /// The flags that all of its messages had.
    flags: u8,
}

/// Delivers the run at the front of `len` bytes of records.
///
/// # Safety
/// `records` is aligned and mapped for `len` bytes, a multiple of 8. The receives are posted.
#[inline(always)]
unsafe fn unpack(
    records: *mut u8,
    len: usize,
    receives: &[ReceiveRequest],
    slots: &mut [Completion],
    number: QueuePairNumber,
) -> Run {
    let mut run = Run { count: 0, bytes: 0, flags: u8::MAX };
    for (receive, slot) in receives.iter().zip(slots) {
        // SAFETY: the loop ends before `run.bytes` reaches `len`.
        let record = unsafe { records.add(run.bytes) };
        // SAFETY: as above.
        let word = unsafe { AtomicU64::from_ptr(record.cast()) }.load(Relaxed);
        let Some(header) = Header::decode_whole(word, len - run.bytes) else { break };
        if !ReceiveQueue::is_plain(receive, header.len) {
            break;
        }
        // SAFETY: the record lies within `len`, and the receive holds its payload.
        unsafe { copy_raw(record.add(WORD), receive.sge.as_ptr(), header.len) };
        *slot = completion(receive.id, number, header, header.len);
        run = Run {
            count: run.count + 1,
            bytes: run.bytes + header.size(),
            flags: run.flags & header.flags,
        };
        if run.bytes == len {
            break;
        }
    }
    run
}

impl Link {
    /// Delivers the next batch of an open peer if that is one small message.
    #[inline(always)]
    pub fn receive_one(&mut self, receives: &mut ReceiveQueue) -> Option<Completion> {
        let other = &self.halves.other;
        let (at, len) = self.receiving.reader.peek(other).ok()??;
        let record = other.bytes(at, len);
        // SAFETY: the reader gives whole words, at least one, and `bytes` checks that they are mapped.
        let word = unsafe { AtomicU64::from_ptr(record.cast()) }.load(Relaxed);
        let header = Header::decode_whole(word, len).filter(|header| header.size() == len)?;
        let receive = receives.take_plain(header.len)?;
        self.receiving.reader.advance(len);
        self.receiving.count(1, header.flags);
        // SAFETY: the record lies within `len`, and the receive holds its payload.
        unsafe { copy_raw(record.add(WORD), receive.sge.as_ptr(), header.len) };
        Some(completion(receive.id, self.pairing.local.number, header, header.len))
    }

    /// Delivers small messages from an open peer, and returns whether there were any.
    #[inline(always)]
    pub fn receive_small(&mut self, receives: &mut ReceiveQueue, batch: &mut Batch<'_>) -> bool {
        let (other, number, before) = (&self.halves.other, self.pairing.local.number, batch.len);
        while let Ok(Some((at, len))) = self.receiving.reader.peek(other) {
            let slots = &mut batch.slots[batch.len..];
            // SAFETY: the reader gives whole words, and `bytes` checks that they are mapped.
            let run =
                unsafe { unpack(other.bytes(at, len), len, receives.next_few(), slots, number) };
            if run.count == 0 {
                break;
            }
            receives.discard(run.count);
            batch.len += run.count;
            self.receiving.reader.advance(run.bytes);
            self.receiving.count(run.count, run.flags);
            // After a wait, another batch is unlikely. Looking for one could fetch a cache line
            // from the sender before this message is handed on.
            if self.idle > 0 {
                break;
            }
        }
        batch.len > before
    }
}
