//! The receiving side of a connection. Frames wait here, each holding its credit, until they are read.

use super::{
    credit::{Budget, NO_CREDIT, Window},
    fetch::Fetches,
    header::Frame,
    limits::{FRAME_SIZE, Violation, credits_for},
    resume::Resume,
    unpack::Unpacker,
};
use crate::{buffers::Buffer, sync::fill};
use std::collections::VecDeque;

const ABOVE_LIMIT: Violation = Violation("a message above the agreed limit");
const CUT_SHORT: Violation = Violation("the end of its stream inside a message");

enum Unread {
    Message(Buffer),
    Pack(Unpacker),
    /// It is among the [`Fetches`].
    Rts,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// The peer has sent its last message.
    Finished,
    /// The connection failed before that.
    Broken,
    /// The reader is gone.
    Stopped,
}

/// What a reader finds, if no message is [at hand](Receiver::take_at_hand).
pub(crate) enum Next {
    Small(Buffer),
    Large(Buffer),
    /// The next message is large, and is not whole yet.
    Fetching,
    End,
    Broken,
}

pub(crate) struct Receiver {
    /// A message that found nothing unread is ahead of `frames`, and is spared that queue.
    first: Option<Buffer>,
    frames: VecDeque<Unread>,
    pub window: Window,
    pub fetches: Fetches,
    /// Fragments that have overtaken the empty bulk send which announces them.
    early_fragments: VecDeque<Buffer>,
    state: State,
    max_message_size: usize,
    /// The data frames that have arrived, and so the number of the next.
    arrived: u64,
    /// What tells the peer that the reader is gone, and whether that is yet to be sent.
    stop: Option<Frame>,
    owes_stop: bool,
}

impl Receiver {
    /// It takes frames once it has been [restarted](Self::restart) on a path.
    pub fn new(max_message_size: usize) -> Self {
        let (frames, fetches, early_fragments, arrived, stop, owes_stop) = Default::default();
        let (window, state) = (Window::new(), State::Open);
        Self {
            first: None,
            frames,
            window,
            fetches,
            early_fragments,
            state,
            max_message_size,
            arrived,
            stop,
            owes_stop,
        }
    }

    pub fn arrived(&self) -> u64 {
        self.arrived
    }

    /// Gives up what was under way on the old path, which can bring no more.
    pub fn leave_path(&mut self, budget: &mut Budget) {
        self.window.on_read(std::mem::take(&mut self.early_fragments).len(), budget);
        self.window.leave(budget);
        self.fetches.restart();
    }

    /// Starts on a path, and says how far it has come.
    pub fn restart(&mut self, depth: usize, is_wide: bool, budget: &mut Budget) -> Resume {
        self.window.join(depth, is_wide, budget);
        if !self.is_open() {
            self.window.close(budget);
        }
        let (arrived, landed, window) = (self.arrived, self.fetches.landed(), depth as u16);
        Resume { arrived, landed, window, stop: self.stop, ..Resume::default() }
    }

    pub fn max_message_size(&self) -> usize {
        self.max_message_size
    }

    /// Whether more messages may arrive and be read.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.state == State::Open
    }

    /// Whether the peer has ended its stream.
    pub fn has_finished(&self) -> bool {
        self.state == State::Finished
    }

    #[inline]
    pub fn is_all_read(&self) -> bool {
        self.first.is_none() && self.frames.is_empty()
    }

    /// Whether its credits are worth a frame of their own.
    #[inline]
    pub fn owes_credits(&self) -> bool {
        self.window.is_urgent() && self.is_open()
    }

    /// Whether the sender may be waiting for credits, so that it is worth asking if any are owed.
    #[inline]
    pub fn is_out_of_credits(&self) -> bool {
        self.window.promised() == 0 || self.window.is_urgent()
    }

    /// Like [`Self::owes_credits`], for a message in fragments. Later frames may fill the window and
    /// cannot be read before it, so it gets by on single credits.
    pub fn owes_credits_for_fragments(&mut self, budget: &mut Budget) -> bool {
        if !self.fetches.is_filling() || !self.is_open() {
            return false;
        }
        self.window.widen(budget);
        if self.fetches.is_needed() {
            self.window.stretch(budget);
        }
        self.window.is_urgent() || (self.window.promised() == 0 && self.window.due() > 0)
    }

    pub fn held_bytes(&self) -> usize {
        let announcements =
            self.frames.iter().filter(|unread| matches!(unread, Unread::Rts)).count();
        self.window.unread().saturating_sub(announcements) * FRAME_SIZE + self.fetches.bytes()
    }

    /// Whether such a frame's payload is to go to [`Self::keep`], rather than [`Self::on_data`].
    pub fn keeps(&self, frame: Frame) -> bool {
        matches!(frame, Frame::Message | Frame::Pack)
            || (frame == Frame::Fragment && !self.fetches.is_filling())
    }

    /// Uses up so many credits, and says whether anybody wants the frame.
    #[inline(always)]
    fn admit(&mut self, credits: usize, budget: &mut Budget) -> Result<bool, Violation> {
        self.arrived += 1;
        if self.is_open() {
            return self.window.on_arrival(credits, budget).map(|()| true);
        }
        crate::sync::unlikely();
        if self.state == State::Stopped {
            Ok(false)
        } else {
            Err(Violation("a message after its last"))
        }
    }

    /// Checks a frame on TCP that has begun to arrive, so that none holds memory without cause.
    pub fn check_coming(&self, frame: Frame, len: usize) -> Result<(), Violation> {
        match frame {
            _ if self.state == State::Stopped || len <= FRAME_SIZE => Ok(()),
            Frame::Transfer => Ok(()),
            Frame::Message if len > self.max_message_size => Err(ABOVE_LIMIT),
            Frame::Message if credits_for(len) <= self.window.promised() => Ok(()),
            Frame::Fragment if self.fetches.streaming_len() == Some(len) => Ok(()),
            _ => Err(NO_CREDIT),
        }
    }

    /// Takes a large message that has come over TCP. Its CTS was its credit.
    pub fn on_streamed(&mut self, whole: Buffer, budget: &mut Budget) -> Result<(), Violation> {
        if self.admit(0, budget)? { self.fetches.on_streamed(whole) } else { Ok(()) }
    }

    #[inline(always)]
    pub fn keep(
        &mut self,
        frame: Frame,
        payload: Buffer,
        budget: &mut Budget,
    ) -> Result<(), Violation> {
        if !self.admit(credits_for(payload.len()), budget)? {
            return Ok(());
        }
        if frame == Frame::Message && payload.len() <= self.max_message_size && self.is_all_read() {
            self.first = Some(payload);
            return Ok(());
        }
        self.enqueue(frame, payload)
    }

    #[inline(never)]
    fn enqueue(&mut self, frame: Frame, payload: Buffer) -> Result<(), Violation> {
        match frame {
            Frame::Message if payload.len() <= self.max_message_size => {
                self.frames.push_back(Unread::Message(payload))
            }
            Frame::Pack => {
                self.frames.push_back(Unread::Pack(Unpacker::new(payload, self.max_message_size)?))
            }
            Frame::Fragment if self.fetches.is_under_way() => {
                self.early_fragments.push_back(payload)
            }
            Frame::Fragment => return Err(Violation("a fragment of no message")),
            _ => return Err(ABOVE_LIMIT),
        }
        Ok(())
    }

    /// Takes an RTS, or a fragment that is copied into place.
    pub fn on_data(
        &mut self,
        frame: Frame,
        payload: &[u8],
        budget: &mut Budget,
    ) -> Result<(), Violation> {
        if !self.admit(1, budget)? {
            return Ok(());
        }
        match frame {
            Frame::Rts { .. } if !payload.is_empty() => Err(Violation("a malformed announcement")),
            Frame::Rts { len, .. } if len as usize > self.max_message_size => Err(ABOVE_LIMIT),
            Frame::Rts { len, in_parts } => {
                self.fetches.on_rts(len as usize, in_parts);
                self.frames.push_back(Unread::Rts);
                Ok(())
            }
            _ => {
                self.window.on_read(1, budget);
                self.fetches.on_fragment(payload)
            }
        }
    }

    /// Takes the oldest buffer of the bulk queue pair. Gives the rest of it to post again.
    pub fn on_landed(
        &mut self,
        part: Buffer,
        budget: &mut Budget,
    ) -> Result<Option<Buffer>, Violation> {
        let rest = self.fetches.on_landed(part)?;
        while self.fetches.is_filling()
            && let Some(fragment) = self.early_fragments.pop_front()
        {
            self.window.on_read(1, budget);
            self.fetches.on_fragment(&fragment)?;
        }
        let is_cut_short =
            self.state == State::Finished && (self.fetches.is_filling() || rest.is_some());
        if is_cut_short { Err(CUT_SHORT) } else { Ok(rest) }
    }

    pub fn on_fin(&mut self, budget: &mut Budget) -> Result<(), Violation> {
        let fetches = &self.fetches;
        let is_cut_short = fetches.is_filling()
            || fetches.has_unstarted()
            || fetches.streaming_len().is_some()
            || fetches.is_striped();
        if self.is_open() && is_cut_short {
            return Err(CUT_SHORT);
        }
        self.close(State::Finished, budget);
        Ok(())
    }

    /// Nothing more arrives. What has can still be read.
    pub fn on_failure(&mut self, budget: &mut Budget) {
        self.close(State::Broken, budget);
    }

    fn close(&mut self, state: State, budget: &mut Budget) {
        if self.is_open() {
            self.state = state;
            self.window.close(budget);
        }
    }

    /// Drops what is unread, and all that still comes. The peer is to be told.
    pub fn stop(&mut self, budget: &mut Budget) {
        if self.state == State::Stopped {
            return;
        }
        let read_all = Some(self.arrived).filter(|_| self.is_all_read());
        (self.stop, self.owes_stop) =
            (Some(read_all.map_or(Frame::Stop(None), Frame::stop_after)), true);
        self.close(State::Stopped, budget);
        self.window.on_read(self.window.unread(), budget);
        self.abort();
        self.state = State::Stopped;
    }

    /// Drops what is unread without trusting any count. A reader then finds it broken.
    pub fn abort(&mut self) {
        (self.first, self.frames, self.fetches, self.early_fragments) = Default::default();
        self.state = State::Broken;
    }

    pub fn owes_stop(&self) -> bool {
        self.owes_stop
    }

    /// The next control frame, apart from those that only carry credits.
    pub fn poll_transmit(&mut self) -> Option<Frame> {
        self.fetches
            .poll_transmit()
            .or_else(|| self.stop.filter(|_| std::mem::take(&mut self.owes_stop)))
    }

    #[inline]
    pub fn has_control_frames(&self) -> bool {
        self.fetches.owes_cts() || self.owes_stop
    }

    /// Whether a reader has to wait for a frame.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.is_all_read() && self.is_open()
    }

    /// Puts the next message into the empty `slot` and gives its length, if it found nothing unread or
    /// is amid a pack.
    #[inline(always)]
    pub fn take_at_hand(
        &mut self,
        slot: &mut Option<Buffer>,
        budget: &mut Budget,
    ) -> Option<usize> {
        if let Some(len) = self.first.as_ref().map(|first| first.len()) {
            self.window.on_read(credits_for(len), budget);
            fill(slot, self.first.take());
            return Some(len);
        }
        let Unread::Pack(pack) = self.frames.front_mut()? else { return None };
        let message = pack.take_amid_run()?;
        let len = message.len();
        fill(slot, Some(message));
        Some(len)
    }

    /// What is next, if it is neither that nor [idle](Self::is_idle).
    pub fn take_other(&mut self, budget: &mut Budget) -> Next {
        let Some(unread) = self.frames.pop_front() else {
            return if self.state == State::Broken { Next::Broken } else { Next::End };
        };
        let (next, rest, credits) = match unread {
            Unread::Message(message) => {
                let credits = credits_for(message.len());
                (Next::Small(message), None, credits)
            }
            Unread::Pack(mut pack) => {
                (Next::Small(pack.take()), (!pack.is_empty()).then_some(Unread::Pack(pack)), 1)
            }
            Unread::Rts => match self.fetches.take() {
                Some(message) => (Next::Large(message), None, 1),
                None => (Next::Fetching, Some(Unread::Rts), 1),
            },
        };
        match rest {
            Some(rest) => self.frames.push_front(rest),
            None => self.window.on_read(credits, budget),
        }
        next
    }

    /// Lets the oldest small frame go ahead of the large messages before it, if there is one. Their
    /// announcements are all alike, so both kinds stay in order among themselves.
    pub fn overtake(&mut self) -> bool {
        let small = self.frames.iter().position(|unread| !matches!(unread, Unread::Rts));
        small.inspect(|&at| self.frames.swap(0, at)).is_some_and(|at| at > 0)
    }

    /// Appends up to `limit` messages if a pack is next, and says how many bytes they hold.
    #[inline]
    pub fn take_packed(
        &mut self,
        limit: usize,
        to: &mut Vec<Buffer>,
        budget: &mut Budget,
    ) -> Option<usize> {
        let (None, Some(Unread::Pack(pack))) = (&self.first, self.frames.front_mut()) else {
            return None;
        };
        let bytes = pack.take_many(limit, to);
        if pack.is_empty() {
            self.frames.pop_front();
            self.window.on_read(1, budget);
        }
        Some(bytes)
    }

    /// Gives back the memory of a burst.
    pub fn shrink(&mut self) {
        if self.frames.is_empty() && self.frames.capacity() > 8 {
            self.frames.shrink_to(4);
        }
        self.fetches.shrink();
    }
}
