use super::{duplex::Connection, key::SessionKey, resources::Env, session::Session};
use crate::{Device, Error, ErrorKind, Result, memory::Region};

/// What a lease or a transfer has of its connection. The session has counted it among its handles, and
/// lives until each is [released](Self::release).
#[derive(Clone)]
pub(super) struct Hold {
    pub device: Device,
    pub key: SessionKey,
}

impl Hold {
    pub fn of(connection: &Connection) -> Self {
        Self { device: connection.device().clone(), key: connection.sender.key() }
    }

    pub fn check_region(&self, region: &Region) -> Result<()> {
        if region.memory.domain == self.device.pool().allocator.domain() {
            return Ok(());
        }
        let message = "the region is registered with another device than the connection's";
        Err(Error::new(ErrorKind::ForeignBuffer, message))
    }

    pub fn release(&self, last_call: impl FnOnce(&mut Session, &mut Env<'_>)) {
        self.device.poller().0.clean_up(|core| {
            self.key.call(core, |session, env| {
                last_call(session, env);
                session.lose_handle(env);
            })
        });
    }
}
