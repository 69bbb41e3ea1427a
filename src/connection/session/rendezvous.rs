//! Large messages, which go over the bulk queue pair once their receiver has posted a buffer.

use super::{super::resources::Env, state::Session};
use crate::{ErrorKind, Result, address::QueuePairAddress, proto::connection::Violation};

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
        let parts = self.sender.on_cts()?;
        match self.path.bulk.as_mut().filter(|bulk| bulk.queue_pair.peer().is_some()) {
            Some(bulk) => bulk.send(env.io, parts),
            None if self.path.main.failure().is_some() => Ok(()),
            None => Err(Violation("a CTS before its bulk address")),
        }
    }

    /// Takes the large messages that have landed, and posts buffers for more.
    #[inline(never)]
    pub(super) fn run_bulk(&mut self, env: &mut Env<'_>) -> Result<()> {
        if self.failure.is_none() {
            self.open_bulk(env);
        }
        let Some(bulk) = &mut self.path.bulk else { return Ok(()) };
        while let Some(part) = bulk.next_landed() {
            match self.receiver.on_landed(part)? {
                Some(rest) => _ = bulk.receive_into(env.io, rest),
                None => env.io.waiters.notify(&mut self.readers),
            }
        }
        match bulk.queue_pair.failure() {
            None if bulk.queue_pair.is_ready() => self.fetch(env),
            // A peer that leaves closes both queue pairs, and the main one may have more to deliver.
            Some(cause) if cause.kind() != ErrorKind::Disconnected => Err(cause.clone()),
            _ => Ok(()),
        }
    }

    /// Posts buffers for announced messages, as far as the allowance or the reader's need goes.
    fn fetch(&mut self, env: &mut Env<'_>) -> Result<()> {
        while let Some((len, is_needed)) = self.receiver.next_fetch()
            && let Some(bulk) = &mut self.path.bulk
        {
            let own = self.receiver.fetched_bytes();
            if !is_needed && (env.shared.is_dry() || !env.shared.fetched.allows(own, len)) {
                break;
            }
            match env.io.allocator.take(len) {
                Ok(Some(buffer)) => {
                    if !bulk.receive_into(env.io, buffer) {
                        break;
                    }
                }
                Err(error) if is_needed => return Err(error),
                _ => {
                    self.starve(env);
                    break;
                }
            }
            self.receiver.on_fetch_posted();
            self.update_charges(env);
        }
        Ok(())
    }
}
