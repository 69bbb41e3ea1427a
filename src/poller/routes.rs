//! The cache of address handles.

use super::offload::Offloaded;
use crate::{
    Result,
    fabric::{Route, RouteTarget},
};
use std::{collections::HashMap, sync::Arc};

/// Routes that nobody holds are dropped once the cache has this many, and again at each doubling.
const SWEEP_AT: usize = 1024;

/// A route that is being made, off the executor where that can block.
pub(crate) struct PendingRoute(pub(super) Offloaded<Result<Route>>);

#[derive(Default)]
pub(crate) struct Routes {
    cached: HashMap<RouteTarget, Arc<Route>>,
    /// A server that answers one peer at a time finds its route here, with no hashing.
    last: Option<Arc<Route>>,
    sweep_at: usize,
}

impl Routes {
    #[inline]
    pub fn get(&mut self, target: &RouteTarget) -> Option<Arc<Route>> {
        if self.last.as_ref().is_none_or(|last| last.target != *target) {
            self.last = Some(self.cached.get(target)?.clone());
        }
        self.last.clone()
    }

    pub(super) fn insert(&mut self, route: Route) -> Arc<Route> {
        if self.cached.len() >= self.sweep_at {
            self.cached.retain(|_, route| Arc::strong_count(route) > 1);
            self.sweep_at = SWEEP_AT.max(self.cached.len() * 2);
        }
        self.cached.entry(route.target).or_insert_with(|| Arc::new(route)).clone()
    }
}
