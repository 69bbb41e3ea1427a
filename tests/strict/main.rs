//! The verbs fabric on the stand-in device, under faults that no real card produces on demand.
//!
//! Each test runs again in a process of its own, which has the stand-in in place of rdma-core.

mod cards;
mod families;
mod faults;
mod hosts;
mod iwarp;
mod layers;
mod opensm;
mod paths;
#[cfg(feature = "rdma-sys")]
mod raw;
mod rig;
#[cfg(feature = "rdma-sys")]
mod rules;
mod site;
mod speed;
mod subnet;
#[path = "../support/mod.rs"]
mod support;
mod sweep;
#[path = "../../src/fabric/verbs/sys/types.rs"]
mod sys;
mod transfers;

use support::standin;
