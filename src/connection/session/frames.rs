//! Taking the frames that arrive.

use super::{
    super::resources::Env,
    state::{Carrier, Phase, Session},
    steering::Way,
};
use crate::{
    Result,
    buffers::Buffer,
    fabric::Completion,
    proto::connection::{Budget, Frame, Header, Violation},
    qp::Arrival,
};

impl Session {
    /// Takes completions of a main queue pair. Says how many, and whether they leave work.
    #[inline]
    pub fn complete(
        &mut self,
        env: &mut Env<'_>,
        slot: u8,
        completions: &[Completion],
    ) -> (usize, bool) {
        let Some(path) = self.path_in(slot) else { return (1, false) };
        let count = path.main.complete(env.io, completions);
        let mut leaves_work =
            path.main.arrivals() == 0 || !path.main.is_ready() || path.pacing.is_some();
        while let Some(Arrival { buffer, envelope }) =
            self.path_in(slot).and_then(|path| path.main.next_arrival(env.io))
        {
            leaves_work |= self.on_arrival(env, slot, buffer, envelope.immediate_of_send());
        }
        (count, leaves_work)
    }

    /// Takes a queue pair's frame, and says whether that has left anything for [`Self::progress`].
    #[inline(always)]
    pub fn on_arrival(
        &mut self,
        env: &mut Env<'_>,
        slot: u8,
        frame: Buffer,
        immediate: Option<u32>,
    ) -> bool {
        let Some(path) = self.active.as_ref().filter(|path| path.slot == slot) else {
            return self.on_unusual_arrival(env, slot, frame, immediate);
        };
        let receives = &mut env.shared.receives[self.place];
        let level = path.level(receives, self.receiver.window.promised());
        if self.failure.is_some() || env.shared.is_short || path.supply.is_low(level.posted) {
            return self.on_unusual_arrival(env, slot, frame, immediate);
        }
        let needs_refill = path.supply.shortfall(level, 0).is_some();
        let outcome = match immediate
            .filter(|_| !path.is_plain)
            .and_then(Header::credits_of_message)
        {
            Some(credits) => self.on_message(&mut receives.budget, Frame::Message, credits, frame),
            None => self.decode_frame(env, frame, immediate).map(|()| true),
        };
        if needs_refill && !self.is_starved {
            // That can wait until the reader has its message.
            self.run_soon(env);
        }
        env.io.waiters.notify(&mut self.readers);
        outcome.unwrap_or_else(|error| {
            self.fail(env, error);
            true
        })
    }

    /// Takes a frame whose buffer goes straight back into the ring.
    #[cold]
    fn on_unusual_arrival(
        &mut self,
        env: &mut Env<'_>,
        slot: u8,
        mut frame: Buffer,
        immediate: Option<u32>,
    ) -> bool {
        let is_active = self.active.as_ref().is_some_and(|path| path.slot == slot);
        let Some(path) = self.path_in(slot) else { return false };
        let header = path.take_header(&mut frame, immediate).and_then(Header::decode);
        let outcome = match header {
            _ if self.failure.is_some() => Ok(()),
            Ok(header) if is_active => self.copy_frame(env, header, &frame),
            Ok(Header { frame: Frame::Resume, .. }) => self.on_step(env, Way::Queue(slot), &frame),
            Ok(_) => Err(Violation("a frame on a path that does not carry the connection").into()),
            Err(violation) => Err(violation.into()),
        };
        if let Some(path) = self.path_in(slot) {
            path.repost(env, frame);
        }
        env.io.waiters.notify(&mut self.readers);
        outcome.unwrap_or_else(|error| self.fail(env, error));
        true
    }

    fn copy_frame(
        &mut self,
        env: &mut Env<'_>,
        Header { frame, credits }: Header,
        payload: &[u8],
    ) -> Result<()> {
        self.on_credits(credits)?;
        if !self.receiver.keeps(frame) {
            return self.on_other_frame(env, frame, payload);
        }
        // Many frames may come at once although the pool has room.
        let spare = (!env.shared.is_short).then(|| env.try_alloc(payload.len())).flatten();
        let mut copy = spare.map_or_else(|| env.io.allocator.overflow(payload.len()), Ok)?;
        copy.extend_from_slice(payload);
        Ok(self.receiver.keep(frame, copy, env.budget(self.place))?)
    }

    /// Takes a frame from the socket, and says whether that has left work.
    #[inline]
    pub(super) fn on_stream_frame(
        &mut self,
        env: &mut Env<'_>,
        bits: u32,
        payload: Buffer,
    ) -> Result<bool> {
        let Header { frame, credits } = Header::decode(bits)?;
        match frame {
            Frame::Resume => self.on_step(env, Way::Stream, &payload)?,
            Frame::Rejoin(attempt) => self.on_rejoin(env, attempt, &payload)?,
            // What is left over from its time as the carrier has been said again.
            _ if !self.reads_stream || frame == Frame::Ping => return Ok(false),
            Frame::Message | Frame::Pack => {
                self.receiver.check_coming(frame, payload.len())?;
                return self.on_message(env.budget(self.place), frame, credits, payload);
            }
            Frame::Fragment => {
                self.on_credits(credits)?;
                self.receiver.on_streamed(payload, env.budget(self.place))?;
            }
            _ => {
                self.on_credits(credits)?;
                self.on_other_frame(env, frame, &payload)?;
            }
        }
        Ok(true)
    }

    #[inline(always)]
    fn on_message(
        &mut self,
        budget: &mut Budget,
        frame: Frame,
        credits: u16,
        payload: Buffer,
    ) -> Result<bool> {
        self.on_credits(credits)?;
        self.receiver.keep(frame, payload, budget)?;
        let is_usual = self.phase == Phase::Held && self.carrier != Carrier::None;
        Ok(self.sender.is_busy() || self.receiver.is_out_of_credits() || !is_usual)
    }

    #[inline(never)]
    fn decode_frame(
        &mut self,
        env: &mut Env<'_>,
        mut payload: Buffer,
        immediate: Option<u32>,
    ) -> Result<()> {
        let Some(path) = &mut self.active else { return Ok(()) };
        let Header { frame, credits } = Header::decode(path.take_header(&mut payload, immediate)?)?;
        self.on_credits(credits)?;
        match self.receiver.keeps(frame) {
            true => Ok(self.receiver.keep(frame, payload, env.budget(self.place))?),
            false => self.on_other_frame(env, frame, &payload),
        }
    }

    /// Credits are good only on the path that they came on.
    #[inline(always)]
    fn on_credits(&mut self, credits: u16) -> Result<(), Violation> {
        self.sender.on_credits(if self.carrier == Carrier::None { 0 } else { credits })
    }

    fn on_other_frame(&mut self, env: &mut Env<'_>, frame: Frame, payload: &[u8]) -> Result<()> {
        let way = self.active.as_ref().map_or(Way::Stream, |path| Way::Queue(path.slot));
        let outcome = match frame {
            _ if frame.is_data() => self.receiver.on_data(frame, payload, env.budget(self.place)),
            Frame::Resume => return self.on_step(env, way, payload),
            Frame::Transfer => return self.on_transfer_frame(env, payload),
            Frame::Cts(_) | Frame::FragmentCts | Frame::BulkAddress
                if self.carrier == Carrier::None =>
            {
                Ok(())
            }
            Frame::BulkAddress => self.on_bulk_address(env, payload),
            _ if !payload.is_empty() => Err(Violation("a control frame with a payload")),
            Frame::Cts(count) => {
                self.ending.signs_of_reading += 1;
                (0..count).try_for_each(|_| self.on_cts(env))
            }
            Frame::FragmentCts => self.sender.on_fragment_cts(),
            Frame::Fin => {
                // The peer waits to hear that it has arrived.
                self.stream.iter().filter(|_| self.reads_stream).for_each(|it| it.acknowledge());
                self.receiver.on_fin(env.budget(self.place))
            }
            Frame::Stop(_) => {
                self.sender.on_stop(frame);
                Ok(())
            }
            Frame::Return(credits) if self.receiver.is_open() => {
                self.receiver.window.on_return(credits.into(), env.budget(self.place))
            }
            _ => Ok(()),
        };
        Ok(outcome?)
    }
}
