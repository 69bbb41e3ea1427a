//! The verbs fabric on the kernel's Soft-RoCE: against rdma-core's own programs, and under faults
//! that take root to cause. These run only in `scripts/softroce-vm`, whose network they may break.

#![deny(unsafe_code)]

mod addresses;
mod connections;
mod endpoints;
mod faults;
mod fork;
mod layers;
mod limits;
mod machine;
mod management;
mod paths;
mod stock;
#[path = "../support/mod.rs"]
mod support;
mod transfers;
