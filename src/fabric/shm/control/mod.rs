//! What two drivers tell each other outside their rings, over abstract Unix sockets.

mod channel;
mod message;
mod socket;

pub(super) use channel::{Channel, VISITOR_LEN};
pub(super) use message::{End, Incoming, Message, Need, Pairing, Role, hear};
pub(super) use socket::{Names, accept, bind, dial};
