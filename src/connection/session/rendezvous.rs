//! Large messages, which are sent once their receiver has a buffer for them.

use super::{
    super::resources::Env,
    state::{Carrier, Session},
};
use crate::{
    Result,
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
        let is_known = self.bulk().is_some_and(|bulk| bulk.queue_pair.peer().is_some());
        let address = payload.try_into().ok().and_then(QueuePairAddress::from_wire);
        let is_due = self.active.as_ref().is_some_and(|path| !path.is_plain) && !is_known;
        let address = address
            .filter(|_| is_due)
            .ok_or(Violation("a bulk address that is wrong or not due"))?;
        self.open_bulk(env);
        if let Some(path) = &mut self.active
            && let Some(bulk) = &mut path.bulk
            && let Err(error) =
                env.io.with_member(path.member, |io| bulk.queue_pair.connect(io, &address))
        {
            path.main.fail(env.io, error);
        }
        Ok(())
    }

    /// The peer has posted a receive for the oldest message that was announced.
    pub(super) fn on_cts(&mut self, env: &mut Env<'_>) -> Result<(), Violation> {
        let unannounced = Violation("a CTS for a message that was not announced");
        let path = self.active.as_mut().ok_or(unannounced)?;
        match path.bulk.as_mut().filter(|bulk| bulk.queue_pair.peer().is_some()) {
            Some(bulk) => bulk.send(env.io, self.sender.on_cts()?),
            // The message stays, for the next path or for a flush to fail on.
            None if path.main.failure().is_some() => Ok(()),
            None => Err(unannounced),
        }
    }

    /// Takes the large messages that have landed.
    #[inline(never)]
    pub(super) fn run_bulk(&mut self, env: &mut Env<'_>) -> Result<()> {
        self.open_bulk(env);
        let Some(bulk) = self.active.as_mut().and_then(|path| path.bulk.as_mut()) else {
            return Ok(());
        };
        while let Some(part) = bulk.next_landed() {
            match self.receiver.on_landed(part, env.budget(self.place))? {
                Some(rest) => _ = bulk.receive_into(env.io, rest),
                None => env.io.waiters.notify(&mut self.readers),
            }
        }
        Ok(())
    }

    /// Finds buffers for announced messages. They are fetched ahead of the reader while the pool can
    /// spare the room, and into ordinary memory only for a reader that waits or has stalled.
    #[inline(never)]
    pub(super) fn fetch(&mut self, env: &mut Env<'_>) -> Result<()> {
        let has_bulk = self.active.as_ref().is_some_and(|path| !path.is_plain);
        if has_bulk && self.carrier == Carrier::Queue {
            // The RTS may have come over an earlier path.
            self.open_bulk(env);
        }
        while let Some(Fetch { len, is_needed, is_alone }) = self.receiver.fetches.next()
            && self.carrier != Carrier::None
            && (!has_bulk || self.bulk().is_some_and(|bulk| bulk.queue_pair.is_ready()))
        {
            let own = self.receiver.fetches.bytes();
            let is_urgent = is_needed || (self.stall.of_reading && own + len <= SOCKET_BUFFER);
            if !(is_urgent || env.shared.fetched.allows(own, len)) || !(has_bulk || is_alone) {
                break;
            }
            if is_alone && self.fetch_striped(env, len) {
                break;
            }
            let allocator = &env.io.allocator;
            if self.carrier == Carrier::Stream {
                self.receiver.fetches.start_on_stream();
                break;
            }
            let buffer = match allocator.take_spare(len) {
                Some(buffer) => buffer,
                None if is_urgent && is_alone => allocator.overflow(len)?,
                None => break,
            };
            match self.bulk().filter(|_| buffer.is_of(allocator.domain())) {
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
