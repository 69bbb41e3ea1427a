//! The wire format of calls. `docs/wire/call.md` describes it.

mod hello;
mod pieces;
mod trailer;

pub(crate) use hello::Hello;
pub(crate) use pieces::{Joiner, WHOLE_UP_TO, piece_len};
pub(crate) use trailer::{CallId, Failure, Kind, Options, Trailer};
