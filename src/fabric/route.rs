//! Address handles: what a datagram needs to reach a port.

use super::spec::{Path, PortChoice};
use crate::address::{Gid, Lid};
use std::any::Any;

/// A port that datagrams are sent to, and the way there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RouteTarget {
    pub from: PortChoice,
    pub gid: Gid,
    pub lid: Lid,
    pub path: Path,
}

/// An address handle. It outlives every request that names it.
pub(crate) struct Route {
    pub target: RouteTarget,
    /// The fabric's own name for the route, such as a pointer or an index, read for each request.
    #[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only a card uses it"))]
    pub token: usize,
    /// Frees what `token` names when dropped.
    pub _owner: Box<dyn Any + Send + Sync>,
}
