//! What the software fabrics share: the parts of a card that do not depend on how bytes travel.

mod cursor;
mod grh;
mod meeting;
mod outbox;
mod receives;

pub(crate) use cursor::Cursor;
pub(crate) use grh::synthetic_grh;
pub(crate) use meeting::{Medium, Meeting, Met};
pub(crate) use outbox::Outbox;
pub(crate) use receives::{Landing, ReceiveQueue};
