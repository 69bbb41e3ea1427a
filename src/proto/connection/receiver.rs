//! The receiving side of a connection. Frames wait here, each holding its credit, until they are read.

use super::{
    credit::{Budget, Window},
    header::Frame,
    limits::{FRAME_SIZE, MAX_FETCHES, Violation},
    unpack::Unpacker,
};
use crate::{buffers::Buffer, proto::rendezvous::Reassembly};
use std::collections::VecDeque;

enum Unread {
    Message(Buffer),
    Pack(Unpacker),
    /// It is among the [`Large`] ones.
    Rts,
    /// A message of this length follows in fragments.
    Start(usize),
    Fragment(Buffer),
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

/// A message that was announced, and comes over the bulk queue pair.
struct Large {
    len: usize,
    /// It takes more than one receive.
    in_parts: bool,
    /// What has arrived of it.
    front: Option<Buffer>,
}

/// What a reader finds.
pub(crate) enum Next {
    Message(Buffer),
    /// A message that came over the bulk queue pair.
    Large(Buffer),
    Nothing,
    /// The next message is large, and has not landed.
    Fetching,
    /// More fragments must come. Those so far have freed their credits.
    Reassembling,
    /// The next message needs a buffer of this size, through [`Receiver::reassemble_into`].
    NeedsBuffer(usize),
    End,
    Broken,
}

pub(crate) struct Receiver {
    frames: VecDeque<Unread>,
    pub window: Window,
    state: State,
    max_message_size: usize,
    /// The data frames that have arrived, and so the number of the next.
    arrived: u64,
    /// Large messages come in fragments, of which so many bytes are still to arrive.
    in_fragments: bool,
    fragment_bytes: usize,
    reassembly: Option<Box<Reassembly>>,
    /// Announced and unread. Up to `landed` they are complete, and up to `fetched` have a buffer.
    large: VecDeque<Large>,
    landed: usize,
    fetched: usize,
    fetched_bytes: usize,
    /// The reader waits for the first, which is then fetched whatever it costs.
    wanted: bool,
    unsent_cts: u16,
    unsent_stop: Option<Frame>,
}

impl Receiver {
    pub fn new(max_message_size: usize, depth: usize, budget: &mut Budget) -> Self {
        Self {
            frames: VecDeque::new(),
            window: Window::new(depth, budget),
            state: State::Open,
            max_message_size,
            arrived: 0,
            in_fragments: false,
            fragment_bytes: 0,
            reassembly: None,
            large: VecDeque::new(),
            landed: 0,
            fetched: 0,
            fetched_bytes: 0,
            wanted: false,
            unsent_cts: 0,
            unsent_stop: None,
        }
    }

    pub fn on_hello(&mut self, plain: bool) {
        self.in_fragments = plain;
    }

    pub fn max_message_size(&self) -> usize {
        self.max_message_size
    }

    /// Whether more messages may arrive and be read.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.state == State::Open
    }

    pub fn is_all_read(&self) -> bool {
        self.frames.is_empty() && self.reassembly.is_none()
    }

    /// Whether its credits are worth a frame of their own.
    #[inline]
    pub fn owes_credits(&self) -> bool {
        self.window.is_urgent() && self.is_open()
    }

    /// The bytes of the large messages that have a buffer.
    pub fn fetched_bytes(&self) -> usize {
        self.fetched_bytes
    }

    pub fn pool_bytes(&self) -> usize {
        let holds_frame = |unread: &&Unread| !matches!(unread, Unread::Rts | Unread::Start(_));
        let partial = self.reassembly.iter().flat_map(|it| &it.buffers).map(Buffer::capacity);
        self.frames.iter().filter(holds_frame).count() * FRAME_SIZE
            + partial.sum::<usize>()
            + self.fetched_bytes
    }

    #[inline(always)]
    pub fn on_data(
        &mut self,
        frame: Frame,
        payload: Buffer,
        budget: &mut Budget,
    ) -> Result<(), Violation> {
        match self.state {
            State::Open => {}
            State::Stopped => return Ok(()),
            _ => return Err(Violation("a message after its last")),
        }
        let limit = self.max_message_size;
        self.window.on_arrival(budget)?;
        self.arrived += 1;
        if frame == Frame::Message && self.fragment_bytes == 0 && payload.len() <= limit {
            self.frames.push_back(Unread::Message(payload));
            return Ok(());
        }
        self.on_other(frame, payload)
    }

    #[inline(never)]
    fn on_other(&mut self, frame: Frame, payload: Buffer) -> Result<(), Violation> {
        let unread = match frame {
            Frame::Pack if self.fragment_bytes == 0 => {
                Unread::Pack(Unpacker::new(payload, self.max_message_size)?)
            }
            _ => self.on_large(frame, payload)?,
        };
        self.frames.extend([unread]);
        Ok(())
    }

    fn on_large(&mut self, frame: Frame, payload: Buffer) -> Result<Unread, Violation> {
        match frame {
            Frame::Fragment if (1..=self.fragment_bytes).contains(&payload.len()) => {
                self.fragment_bytes -= payload.len();
                Ok(Unread::Fragment(payload))
            }
            Frame::Fragment => Err(Violation("a fragment of no message")),
            _ if self.fragment_bytes > 0 => Err(Violation("a message inside another")),
            Frame::Rts { .. } if !payload.is_empty() => Err(Violation("a malformed announcement")),
            Frame::Rts { len, in_parts } if len as usize <= self.max_message_size => {
                let len = len as usize;
                if self.in_fragments {
                    self.fragment_bytes = len;
                    return Ok(Unread::Start(len));
                }
                self.large.push_back(Large { len, in_parts, front: None });
                Ok(Unread::Rts)
            }
            _ => Err(Violation("a message above the agreed limit")),
        }
    }

    pub fn on_fin(&mut self, budget: &mut Budget) -> Result<(), Violation> {
        if self.is_open() && (self.fragment_bytes > 0 || self.has_unfetched()) {
            return Err(Violation("the end of its stream inside a message"));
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
        self.unsent_stop = Some(read_all.map_or(Frame::Stop(None), Frame::stop_after));
        self.close(State::Stopped, budget);
        (0..self.window.unread()).for_each(|_| self.window.on_read(budget));
        self.abort();
        self.state = State::Stopped;
    }

    /// Drops what is unread without trusting any count. A reader then finds it broken.
    pub fn abort(&mut self) {
        (self.state, self.frames, self.reassembly) = (State::Broken, VecDeque::new(), None);
        (self.large, self.landed, self.fetched, self.fetched_bytes) = (VecDeque::new(), 0, 0, 0);
        self.unsent_cts = 0;
    }

    pub fn owes_stop(&self) -> bool {
        self.unsent_stop.is_some()
    }

    /// The next control frame, apart from those that only carry credits.
    pub fn poll_transmit(&mut self) -> Option<Frame> {
        let cts = Some(std::mem::take(&mut self.unsent_cts)).filter(|&count| count > 0);
        cts.map(Frame::Cts).or_else(|| self.unsent_stop.take())
    }

    #[inline]
    pub fn has_control_frames(&self) -> bool {
        self.unsent_cts > 0 || self.unsent_stop.is_some()
    }

    #[inline(always)]
    pub fn next(&mut self, budget: &mut Budget) -> Next {
        match self.frames.front() {
            Some(Unread::Message(_)) => match self.pop(budget) {
                Some(Unread::Message(message)) => Next::Message(message),
                _ => Next::Nothing,
            },
            None if self.is_open() => Next::Nothing,
            _ => self.next_of_other(budget),
        }
    }

    #[inline(never)]
    fn next_of_other(&mut self, budget: &mut Budget) -> Next {
        loop {
            let message = match self.frames.front_mut() {
                Some(Unread::Pack(pack)) => {
                    let message = pack.take();
                    if !pack.is_empty() {
                        return Next::Message(message);
                    }
                    Some(message)
                }
                Some(Unread::Rts) if self.landed == 0 => {
                    self.wanted = true;
                    return Next::Fetching;
                }
                Some(Unread::Rts) => return self.take_large(budget),
                Some(&mut Unread::Start(len)) if self.reassembly.is_none() => {
                    return Next::NeedsBuffer(len);
                }
                Some(Unread::Start(_)) => None,
                Some(Unread::Fragment(fragment)) => {
                    let whole =
                        self.reassembly.take_if(|so_far| so_far.append(fragment) == Some(true));
                    whole.and_then(|mut whole| whole.buffers.pop())
                }
                Some(Unread::Message(_)) => return self.next(budget),
                None => {
                    return match self.state {
                        State::Open => Next::Reassembling,
                        State::Broken => Next::Broken,
                        State::Finished | State::Stopped => Next::End,
                    };
                }
            };
            self.pop(budget);
            if let Some(message) = message {
                return Next::Message(message);
            }
        }
    }

    fn take_large(&mut self, budget: &mut Budget) -> Next {
        self.pop(budget);
        let Some(Large { len, front: Some(message), .. }) = self.large.pop_front() else {
            unreachable!("a message that has landed has its bytes")
        };
        (self.landed, self.fetched, self.wanted) = (self.landed - 1, self.fetched - 1, false);
        self.fetched_bytes -= len;
        Next::Large(message)
    }

    pub fn reassemble_into(&mut self, buffer: Buffer) {
        let len = buffer.capacity();
        self.reassembly = Some(Box::new(Reassembly::new([buffer].into_iter().collect(), len)));
    }

    /// Appends up to `limit` messages if a pack is next, and says how many bytes they hold.
    #[inline]
    pub fn take_packed(
        &mut self,
        limit: usize,
        to: &mut Vec<Buffer>,
        budget: &mut Budget,
    ) -> Option<usize> {
        let Some(Unread::Pack(pack)) = self.frames.front_mut() else { return None };
        let bytes = pack.take_many(limit, to);
        if pack.is_empty() {
            self.pop(budget);
        }
        Some(bytes)
    }

    /// Takes the first frame off, which frees its credit.
    #[inline(always)]
    fn pop(&mut self, budget: &mut Budget) -> Option<Unread> {
        self.window.on_read(budget);
        self.frames.pop_front()
    }

    /// Whether an announced message has no buffer yet.
    #[inline]
    pub fn has_unfetched(&self) -> bool {
        self.fetched < self.large.len()
    }

    /// The length of the next message to post a buffer for, and whether the reader waits for it.
    pub fn next_fetch(&self) -> Option<(usize, bool)> {
        let under_way = self.fetched - self.landed;
        // The receives for a message's later parts must come next in the queue.
        let blocked = under_way > 0 && self.large[self.fetched - 1].in_parts;
        let next = self.large.get(self.fetched).filter(|_| !blocked && under_way < MAX_FETCHES)?;
        Some((next.len, self.wanted && self.fetched == 0))
    }

    pub fn on_fetch_posted(&mut self) {
        self.fetched_bytes += self.large[self.fetched].len;
        self.fetched += 1;
        self.unsent_cts = self.unsent_cts.saturating_add(1);
    }

    /// Takes the oldest posted buffer, which has been filled. Gives the rest of it to post again.
    pub fn on_landed(&mut self, mut part: Buffer) -> Result<Option<Buffer>, Violation> {
        let Some(message) = self.large.get_mut(self.landed) else { return Ok(None) };
        let short = part.len() < part.capacity();
        if short && (!message.in_parts || part.is_empty()) {
            return Err(Violation("a large message that is shorter than announced"));
        }
        let rest = short.then(|| part.split_off(part.len()));
        match &mut message.front {
            Some(front) => front.try_unsplit(part).expect("the parts of one buffer"),
            None => message.front = Some(part),
        }
        self.landed += usize::from(!short);
        // A peer can send part after part while no CTS leaves.
        self.unsent_cts = self.unsent_cts.saturating_add(short.into());
        Ok(rest)
    }

    /// Gives back the memory of a burst.
    pub fn shrink(&mut self) {
        if self.frames.is_empty() && self.frames.capacity() > 8 {
            self.frames.shrink_to(4);
        }
        self.large.shrink_to_fit();
    }
}
