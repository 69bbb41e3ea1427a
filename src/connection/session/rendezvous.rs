//! Large messages, which are sent once their receiver has a buffer for them.

use super::{super::resources::Env, state::Session};
use crate::{
    ErrorKind, Result,
    address::QueuePairAddress,
    buffers::Gathered,
    proto::{
        SOCKET_BUFFER,
        connection::{Fetch, Violation},
    },
};

impl Session {
    pub(super) fn on_bulk_address(
        &mut self,
        env: &mut Env<'_>,
        payload: &[u8],
    ) -> Result<(), Violation> {
        let is_known = self.path.bulk.as_ref().is_some_and(|bulk| bulk.queue_pair.peer().is_some());
        let address = payload.try_into().ok().and_then(QueuePairAddress::from_wire);
        let address = address.filter(|_| self.path.plain.is_none() && !is_known);
        let address = address.ok_or(Violation("a bulk address that is wrong or not due"))?;
        self.open_bulk(env);
        if let Some(bulk) = &mut self.path.bulk
            && let Err(error) = bulk.queue_pair.connect(env.io, &address)
        {
            self.path.main.fail(env.io, error);
        }
        Ok(())
    }

    /// The peer has posted a receive for the oldest message that was announced.
    pub(super) fn on_cts(&mut self, env: &mut Env<'_>) -> Result<(), Violation> {
        match self.path.bulk.as_mut().filter(|bulk| bulk.queue_pair.peer().is_some()) {
            Some(bulk) => bulk.send(env.io, self.sender.on_cts()?),
            // The message stays, so that a flush fails with the session.
            None if self.path.main.failure().is_some() => Ok(()),
            None => Err(Violation("a CTS for a message that was not announced")),
        }
    }

    /// Takes the large messages that have landed.
    #[inline(never)]
    pub(super) fn run_bulk(&mut self, env: &mut Env<'_>) -> Result<()> {
        if self.failure.is_none() {
            self.open_bulk(env);
        }
        let Some(bulk) = &mut self.path.bulk else { return Ok(()) };
        while let Some(part) = bulk.next_landed() {
            match self.receiver.on_landed(part, &mut env.shared.budget)? {
                Some(rest) => _ = bulk.receive_into(env.io, rest),
                None => env.io.waiters.notify(&mut self.readers),
            }
        }
        match bulk.queue_pair.failure() {
            // A peer that leaves closes both queue pairs, and the main one may have more to deliver.
            Some(cause) if cause.kind() != ErrorKind::Disconnected => Err(cause.clone()),
            _ => Ok(()),
        }
    }

    /// Finds buffers for announced messages. They are fetched ahead of the reader while the pool can
    /// spare the room, and into ordinary memory only for a reader that waits or has stalled.
    #[inline(never)]
    pub(super) fn fetch(&mut self, env: &mut Env<'_>) -> Result<()> {
        let is_plain = self.path.plain.is_some();
        while let Some(Fetch { len, is_needed, is_alone }) = self.receiver.fetches.next()
            && (is_plain || self.path.bulk.as_ref().is_some_and(|bulk| bulk.queue_pair.is_ready()))
        {
            let (own, allocator) = (self.receiver.fetches.bytes(), &env.io.allocator);
            let is_urgent = is_needed || (self.stall.of_reading && own + len <= SOCKET_BUFFER);
            if !(is_urgent || env.shared.fetched.allows(own, len)) || (is_plain && !is_alone) {
                break;
            }
            let buffer = match allocator.take_spare(len) {
                Some(buffer) => buffer,
                None if is_urgent && is_alone => allocator.overflow(len)?,
                None => break,
            };
            match self.path.bulk.as_mut().filter(|_| buffer.is_of(allocator.domain())) {
                None => self.receiver.fetches.start_in_fragments(buffer),
                Some(bulk) => {
                    if !bulk.receive_into(env.io, buffer) {
                        break;
                    }
                    self.receiver.fetches.start_in_bulk();
                }
            }
            self.update_charges(env);
        }
        Ok(())
    }
}
