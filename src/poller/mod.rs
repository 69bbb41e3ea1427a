//! The poller: operations in flight, doorbells, wakers, timers and the ways to wait.
//!
//! One lock guards a [`Core`]: the [`Engine`], which owns the driver and all posted memory, and the
//! protocol [`Agent`]s that run on it. Whoever holds the lock may do a turn.

mod abort;
mod agent;
mod chain;
mod cm;
mod core;
mod drain;
mod engine;
mod envelope;
mod event_log;
mod events;
mod fifo;
mod handle;
mod host;
mod lifecycle;
mod linger;
mod offload;
mod operations;
mod parcel;
mod queue;
mod receive_lists;
mod receive_ring;
mod routes;
mod sends;
mod shared_receives;
mod timers;
mod waiters;
mod waiting;
mod watch;

pub use engine::PollerCounters;
pub use handle::Poller;
pub use waiting::Wait;

pub(crate) use self::core::Core;
pub(crate) use agent::{Agent, AgentKey, Flow, Owner};
pub(crate) use chain::{Chain, Refusal, Staged};
pub(crate) use cm::Greeting;
pub(crate) use engine::Engine;
pub(crate) use envelope::Envelope;
pub(crate) use event_log::EventLog;
pub(crate) use handle::{Driving, PollerSettings};
pub(crate) use linger::Linger;
pub(crate) use offload::Offloaded;
pub(crate) use operations::OperationKey;
pub(crate) use queue::{QueueKey, QueueSettings, Receiving};
pub(crate) use receive_lists::Landed;
pub(crate) use receive_ring::{Arrival, RingOwner, RingSettings};
pub(crate) use routes::PendingRoute;
pub(crate) use shared_receives::SharedKey;
pub(crate) use waiters::WaitList;
pub(crate) use waiting::Waiting;
