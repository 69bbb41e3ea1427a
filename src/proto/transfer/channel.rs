//! Carries records once and in order, whatever becomes of the connection's path.
//!
//! They use none of the connection's credits, so a program that reads no messages holds up no transfer.

use super::{frame::Frame, record::Record};
use crate::proto::connection::Violation;
use std::collections::VecDeque;

/// The most records that are sent and not acknowledged, and how many are worth an acknowledgement.
const WINDOW: usize = 256;
const ACK_AFTER: u64 = 64;
/// A frame takes another record below this length, which leaves room for the longest.
const FULL: usize = 3 << 10;
/// Far more than the leases and transfers of a program can cause.
const MOST_KEPT: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Channel {
    /// Those from number `acknowledged` on. The first `sent` of them are on the present path.
    kept: VecDeque<Record>,
    acknowledged: u64,
    sent: usize,
    heard: u64,
    told_heard: u64,
    /// The peer waits to learn what was heard.
    owes_ack: bool,
}

impl Channel {
    /// Gives the count of records that includes this one.
    pub fn push(&mut self, record: Record) -> u64 {
        self.kept.push_back(record);
        self.acknowledged + self.kept.len() as u64
    }

    /// How many records the peer is known to have.
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// Fails if the peer keeps asking, and takes no answers.
    pub fn check_backlog(&self) -> Result<(), Violation> {
        let piled_up = Violation("transfer frames whose answers it does not take");
        if self.kept.len() > MOST_KEPT { Err(piled_up) } else { Ok(()) }
    }

    pub fn has_frame(&self) -> bool {
        self.sent < self.kept.len().min(WINDOW) || self.owes_ack
    }

    /// Writes the frame that it [has](Self::has_frame).
    pub fn transmit(&mut self, to: &mut Vec<u8>) {
        Frame::records(to, self.acknowledged + self.sent as u64, self.heard);
        while self.sent < self.kept.len().min(WINDOW) && to.len() < FULL {
            self.kept[self.sent].encode(to);
            self.sent += 1;
        }
        (self.told_heard, self.owes_ack) = (self.heard, false);
    }

    /// The last path may have lost anything that was not acknowledged.
    pub fn restart(&mut self) {
        (self.sent, self.owes_ack) = (0, true);
    }

    /// Takes a frame of records, and appends those that are new.
    pub fn receive(
        &mut self,
        (first, heard): (u64, u64),
        mut records: &[u8],
        new: &mut Vec<Record>,
    ) -> Result<(), Violation> {
        let count = heard.checked_sub(self.acknowledged).filter(|&it| it <= self.kept.len() as u64);
        let (Some(count), Some(mut known)) = (count, self.heard.checked_sub(first)) else {
            return Err(Violation("transfer records out of order"));
        };
        self.kept.drain(..count as usize);
        (self.acknowledged, self.sent) = (heard, self.sent.saturating_sub(count as usize));
        while !records.is_empty() {
            let record = Record::decode(&mut records).ok_or(Violation("a malformed record"))?;
            match known.checked_sub(1) {
                Some(left) => known = left,
                None => {
                    self.heard += 1;
                    self.owes_ack |= matches!(record, Record::Notify(_));
                    new.push(record);
                }
            }
        }
        self.owes_ack |= self.heard - self.told_heard >= ACK_AFTER;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_arrive_once_and_in_order_over_paths_that_lose_their_last_frames() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut ends = [Channel::default(), Channel::default()];
        let (mut wires, mut got) = ([VecDeque::new(), VecDeque::new()], [Vec::new(), Vec::new()]);
        let mut pushed = [0; 2];
        for step in 0..30_000 {
            let (side, is_calm) = (random.usize(..2), step > 20_000);
            match random.usize(..100) {
                0 if !is_calm => {
                    wires.iter_mut().for_each(VecDeque::clear);
                    ends.iter_mut().for_each(Channel::restart);
                }
                1..4 if !is_calm => {
                    for _ in 0..random.usize(..100) {
                        pushed[side] = ends[side].push(Record::Notify(pushed[side]));
                    }
                }
                4..50 if ends[side].has_frame() => {
                    let mut frame = Vec::new();
                    ends[side].transmit(&mut frame);
                    wires[1 - side].push_back(frame);
                }
                _ => {
                    let Some(frame) = wires[side].pop_front() else { continue };
                    let Some(Frame::Records { first, heard, records }) = Frame::decode(&frame)
                    else {
                        panic!("not records");
                    };
                    ends[side].receive((first, heard), records, &mut got[1 - side]).unwrap();
                }
            }
        }
        for side in 0..2 {
            assert!(got[side].iter().cloned().eq((0..pushed[side]).map(Record::Notify)));
            assert!(pushed[side] > 10_000 && ends[side].acknowledged() == pushed[side]);
        }
    }
}
