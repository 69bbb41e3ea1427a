//! What a channel owes for the READs and atomics that it has accepted, in order.

use super::frame::{Frame, Header};
use crate::{
    address::QueuePairNumber,
    fabric::{
        Sge,
        net::{output::Output, windows::Permit},
    },
};
use std::collections::VecDeque;

const DATA_PER_FRAME: u32 = 256 << 10;

pub(super) enum Answer {
    /// The permit's span shrinks as it is sent.
    Data(Permit),
    NoData,
    Value(u64),
}

#[derive(Default)]
pub(super) struct Answers(VecDeque<Answer>);

/// A window was revoked before all that was asked of it had been sent.
pub(super) struct Revoked;

impl Answers {
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, answer: Answer) {
        self.0.push_back(answer);
    }

    /// Frames as many as fit. After a failure none is left.
    #[inline]
    pub fn write(&mut self, channel: QueuePairNumber, output: &mut Output) -> Result<(), Revoked> {
        while let Some(answer) = self.0.front_mut().filter(|_| !output.is_full()) {
            match answer {
                Answer::NoData => Header::bare(channel, Frame::Data).encode(output.own()),
                Answer::Value(old) => {
                    Header::bare(channel, Frame::Value(*old)).encode(output.own())
                }
                Answer::Data(permit) => {
                    let Some(guard) = permit.enter() else {
                        self.0.clear();
                        return Err(Revoked);
                    };
                    let payload = permit.span.len.min(DATA_PER_FRAME);
                    Header { channel, payload, frame: Frame::Data }.encode(output.own());
                    output.append_from_window(guard, Sge { len: payload, ..permit.span });
                    permit.span.address += u64::from(payload);
                    permit.span.len -= payload;
                    if permit.span.len > 0 {
                        continue;
                    }
                }
            }
            self.0.pop_front();
        }
        Ok(())
    }
}
