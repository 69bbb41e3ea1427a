//! The poller: it polls a device's completions, hands each to the owner of its queue, and wakes
//! the futures that wait.
//!
//! One lock guards a [`Core`]: the [`Owner`]s of queue pairs, and the [`Io`] that they work through.
//! Whoever holds the lock may do a *turn*, which is one pass of the event loop.

mod arming;
mod cm;
mod core;
mod event_log;
mod events;
mod handle;
mod host;
mod io;
mod linger;
mod offload;
mod owner;
mod routes;
mod schedule;
mod shared;
mod sockets;
mod spin;
mod table;
mod task;
mod timers;
mod wait;
mod waiters;
mod watch;

pub use handle::Poller;
pub use io::PollerCounters;
pub use spin::Wait;

pub(crate) use self::core::Core;
pub(crate) use cm::Established;
pub(crate) use event_log::EventLog;
pub(crate) use handle::{Driving, PollerSettings};
pub(crate) use io::Io;
pub(crate) use linger::{DEFAULT_PATIENCE, Linger};
pub(crate) use owner::{Flow, Key, Owner, QueueEvent};
pub(crate) use routes::PendingRoute;
pub(crate) use schedule::OwnerId;
pub(crate) use shared::Shared as PollerRef;
pub(crate) use table::{QueueKind, Tag, Target};
pub(crate) use timers::RETRY_PAUSE;
pub(crate) use wait::{Listening, Waiting};
pub(crate) use waiters::{Ticket, WaitList, WaitQueue, Waiters};
