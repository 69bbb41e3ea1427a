//! A session's work for its transfers.

use super::{
    super::{resources::Env, stream::SocketCall},
    state::{Carrier, Session},
};
use crate::{
    Result,
    proto::connection::{Frame, Header},
};

/// The slices that one run sends. The rest wait a turn, so that messages and other sessions get theirs.
const SLICES_A_RUN: usize = 8;

impl Session {
    #[inline(never)]
    pub(super) fn advance_transfers(&mut self, env: &mut Env<'_>) {
        let is_wanted = self.receiver.fetches.is_striped();
        let (transfers, terms) = self.transfers();
        let deadline = transfers.advance(env, terms);
        let message = transfers.take_message(env.io, is_wanted);
        deadline.inspect(|&at| self.run_by(env, at));
        if let Some(message) = message {
            self.receiver.fetches.on_striped(message);
            env.io.waiters.notify(&mut self.readers);
            self.run_soon(env);
        }
    }

    #[inline(never)]
    pub(super) fn transmit_transfers(&mut self, env: &mut Env<'_>) {
        self.try_transmit_transfers(env).unwrap_or_else(|error| self.fail(env, error));
    }

    fn try_transmit_transfers(&mut self, env: &mut Env<'_>) -> Result<()> {
        for _ in 0..SLICES_A_RUN {
            while self.stage_transfer_frame(env, |transfers, _| transfers.next_records())? {}
            let way = self.way();
            let has_sent = match self.carrier {
                Carrier::Stream => self.write_slice(env),
                _ => {
                    self.stage_transfer_frame(env, |transfers, io| transfers.next_slice(io, way))?
                }
            };
            if !has_sent {
                // A read may have been refused instead.
                while self.stage_transfer_frame(env, |transfers, _| transfers.next_records())? {}
                return Ok(());
            }
        }
        self.run_soon(env);
        Ok(())
    }

    /// Writes a slice to the socket from where it lies, if all before it has left. Only what the socket
    /// does not take at once is copied, so the writer never holds a region's bytes.
    fn write_slice(&mut self, env: &mut Env<'_>) -> bool {
        let writer = self.stream.as_mut().and_then(|stream| stream.lend_writer());
        if self.call_now(env, writer) {
            self.run_soon(env);
        }
        let way = self.way();
        let (Some(stream), Some(transfers)) = (&mut self.stream, &mut self.transfers) else {
            return false;
        };
        let is_clear = stream.can_write() && stream.unwritten() == 0;
        let Some(frame) = is_clear.then(|| transfers.next_slice(env.io, way)).flatten() else {
            return false;
        };
        let header = Header { frame: Frame::Transfer, credits: 0 };
        let mut writer = stream.lend_writer_for(header, frame.len()).expect("the stream can write");
        // SAFETY: the frame was just made of claimed bytes.
        unsafe { writer.write_raw(frame.slices(), &env.io.allocator) };
        self.finish_call(env, SocketCall::Write(writer));
        self.failure.is_none()
    }
}
