//! The data frames that a path was given, and is not known to have delivered.

use super::header::Frame;
use crate::{
    Result,
    buffers::{Buffer, Gather, SharedBuffer},
    proto::Parts,
};
use std::collections::VecDeque;

/// A payload of up to this size is kept as a copy. It may go unsignalled, and so be confirmed late,
/// while its buffer may be part of a large one.
const COPIED_UP_TO: usize = 128;

struct Sent {
    /// The path's requests up to its own.
    request: u64,
    frame: Frame,
    /// Its share of the parts, or else of the bytes.
    parts: u16,
    bytes: u8,
}

#[derive(Default)]
pub(super) struct Unconfirmed {
    /// The path may fail and be replaced, so payloads are kept.
    pub keeps_payloads: bool,
    frames: VecDeque<Sent>,
    parts: VecDeque<SharedBuffer>,
    bytes: VecDeque<u8>,
}

impl Unconfirmed {
    #[inline]
    pub fn len(&self) -> usize {
        self.frames.len()
    }

    #[inline]
    pub fn push(&mut self, request: u64, frame: Frame, payload: &impl Gather) {
        let (parts, bytes) = (self.parts.len(), self.bytes.len());
        // A fragment is cut anew from its message.
        if self.keeps_payloads && frame != Frame::Fragment {
            let is_small = payload.byte_len() <= COPIED_UP_TO;
            payload.each_span(&mut |span| match is_small {
                true => self.bytes.extend(span.bytes()),
                false => self.parts.extend((span.len() > 0).then(|| SharedBuffer(span.share()))),
            });
        }
        let (parts, bytes) = ((self.parts.len() - parts) as u16, (self.bytes.len() - bytes) as u8);
        self.frames.push_back(Sent { request, frame, parts, bytes });
    }

    /// The first `requests` of the path have succeeded.
    #[inline]
    pub fn confirm(&mut self, requests: u64) {
        if self.frames.front().is_some_and(|sent| sent.request <= requests) {
            self.forget(self.frames.partition_point(|sent| sent.request <= requests));
        }
    }

    fn forget(&mut self, count: usize) {
        let add = |(parts, bytes), sent: Sent| {
            (parts + usize::from(sent.parts), bytes + usize::from(sent.bytes))
        };
        let (parts, bytes) = self.frames.drain(..count).fold((0, 0), add);
        self.parts.drain(..parts);
        self.bytes.drain(..bytes);
    }

    /// Forgets the first `arrived`, and gives the others back. `copy` makes a buffer of some bytes.
    pub fn take_after(
        &mut self,
        arrived: usize,
        copy: impl Fn(&[u8]) -> Result<Buffer>,
    ) -> Result<Vec<(Frame, Parts)>> {
        self.forget(arrived);
        let mut take = |sent: Sent| {
            let mut parts: Parts = self.parts.drain(..usize::from(sent.parts)).collect();
            if sent.bytes > 0 {
                let bytes: Vec<_> = self.bytes.drain(..usize::from(sent.bytes)).collect();
                parts.push(copy(&bytes)?.freeze());
            }
            Ok((sent.frame, parts))
        };
        std::mem::take(&mut self.frames).into_iter().map(&mut take).collect()
    }

    /// Nothing will be sent again. The frames can still be confirmed.
    pub fn drop_payloads(&mut self) {
        (self.keeps_payloads, self.parts, self.bytes) = Default::default();
        self.frames.iter_mut().for_each(|sent| (sent.parts, sent.bytes) = (0, 0));
    }

    pub fn shrink(&mut self) {
        self.frames.shrink_to(4);
        self.parts.shrink_to_fit();
        self.bytes.shrink_to_fit();
    }
}
