//! What the software fabrics share: the parts of a card that do not depend on how bytes travel.

mod cursor;
mod device;
mod grh;
mod handshake;
mod outbox;
mod receives;
#[cfg(any(test, fuzzing))]
#[cfg_attr(not(test), allow(dead_code, reason = "the fuzz checks use a part of it"))]
pub(crate) mod rig;

pub(crate) use cursor::Cursor;
pub(crate) use device::{MAX_READS, PORT, PlainRegion, device_info, only_partition, only_port};
pub(crate) use grh::synthetic_grh;
#[cfg(any(test, fuzzing))]
pub(crate) use handshake::fuzz::handshake_frame;
pub(crate) use handshake::{ConnectedSocket, Connector, HasConnector, SocketTransport};
pub(crate) use outbox::Outbox;
pub(crate) use receives::{Landing, ReceiveQueue};
