//! The handshake that puts a connection on a path: on its first, and on another when that has failed.
//!
//! The end that dialled proposes, the other accepts, and the first commits. Each says how much it
//! has received only once the old path can bring no more, so the other knows what to send again.

use super::{
    header::{Frame, Header},
    limits::{MAX_DEPTH, Violation},
};
use bytes::{Buf, BufMut};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Step {
    #[default]
    Propose = 1,
    Accept = 2,
    Commit = 3,
    /// The accepting end has lost the path of this epoch.
    Lost = 4,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Resume {
    pub step: Step,
    /// Counts the proposals. A step of an earlier one is ignored.
    pub epoch: u32,
    /// The data frames that it had sent when it last left TCP. They are not sent again.
    pub streamed: u64,
    /// The data frames and the large messages that it has received.
    pub arrived: u64,
    pub landed: u64,
    /// Its first credits on the new path, and the most that it will grant.
    pub credits: u16,
    pub window: u16,
    /// It wants credits back when they lie idle.
    pub lends: bool,
    /// The `Stop` with which it has ceased to read.
    pub stop: Option<Frame>,
}

impl Resume {
    pub const LEN: usize = 38;

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![self.step as u8, self.lends.into()];
        bytes.put_u32_le(self.epoch);
        [self.streamed, self.arrived, self.landed].into_iter().for_each(|it| bytes.put_u64_le(it));
        [self.credits, self.window].into_iter().for_each(|it| bytes.put_u16_le(it));
        bytes.put_u32_le(self.stop.map_or(0, |frame| Header { frame, credits: 0 }.encode()));
        bytes
    }

    /// Ignores padding after its end.
    pub fn decode(bytes: &[u8]) -> Result<Self, Violation> {
        let malformed = Violation("a malformed step of a change of path");
        let mut bytes = bytes.get(..Self::LEN).ok_or(malformed)?;
        let (step, lends) = (bytes.get_u8(), bytes.get_u8() & 1 != 0);
        let steps = [Step::Propose, Step::Accept, Step::Commit, Step::Lost];
        let resume = Self {
            step: steps.into_iter().find(|&known| known as u8 == step).ok_or(malformed)?,
            epoch: bytes.get_u32_le(),
            streamed: bytes.get_u64_le(),
            arrived: bytes.get_u64_le(),
            landed: bytes.get_u64_le(),
            credits: bytes.get_u16_le(),
            window: bytes.get_u16_le(),
            lends,
            stop: match Header::decode(bytes.get_u32_le())?.frame {
                Frame::CREDITS_ONLY => None,
                stop @ Frame::Stop(_) => Some(stop),
                _ => return Err(malformed),
            },
        };
        let is_sound = usize::from(resume.credits.max(resume.window)) <= MAX_DEPTH;
        is_sound.then_some(resume).ok_or(malformed)
    }
}
