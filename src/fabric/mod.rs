//! The private, verbs-shaped seam, and the fabrics behind it.
//!
//! A [`Fabric`] is an open device: memory and routes, shared between threads. It gives each poller
//! a [`Driver`]: that poller's queues, always called under its lock and never blocking.

mod completion;
mod composite;
mod dead;
mod descriptor;
mod device;
mod driver;
mod environment;
mod event;
mod ids;
mod mapping;
mod net;
mod open;
mod options;
mod region;
mod request;
mod route;
mod selector;
mod shm;
mod soft;
mod spec;
pub(crate) mod tcp;
#[cfg(feature = "verbs")]
mod verbs;

pub(crate) use completion::{Completion, GRH_LEN, Status};
pub(crate) use dead::DeadDriver;
pub(crate) use descriptor::Descriptor;
pub(crate) use device::Fabric;
pub(crate) use driver::{
    ConnectionManager, Driver, Job, PartlyPosted, Polled, Posted, ReceiveTarget,
};
pub(crate) use event::{CmAddresses, CmEvent, Event};
pub(crate) use ids::{CmId, QueueId, SharedQueueId};
pub(crate) use mapping::{HUGE_PAGE, Mapping, locked_memory_limit};
pub(crate) use open::{list, open};
pub(crate) use options::{OpenOptions, Site};
pub(crate) use region::{Binding, Exposure, MemoryWindow, Region, Registered};
pub(crate) use request::{ReceiveRequest, SendRequest, Sge, Verb, WorkId};
pub(crate) use route::{Route, RouteTarget};
pub(crate) use selector::{Interest, Ready, Selector};
#[cfg(feature = "verbs")]
pub(crate) use spec::Ece;
pub use spec::{Access, CompletionQueues};
pub(crate) use spec::{Path, PortChoice, QueueGrant, QueueSpec, Service, TransportKind};

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz {
    pub(crate) use super::{net::fuzz as net, shm::fuzz as shm, soft::handshake_frame};
}
