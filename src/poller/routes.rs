//! Where datagrams go: the cache of address handles, and multicast attachments.

use super::{Engine, Offloaded, QueueKey};
use crate::{
    Result,
    address::{Gid, Lid},
    fabric::{Route, RouteTarget},
};
use std::{collections::HashMap, sync::Arc};

/// Routes that nobody holds are dropped once the cache has this many, and again at each doubling.
const SWEEP_AT: usize = 1024;

#[derive(Default)]
pub(super) struct Routes {
    cached: HashMap<RouteTarget, Arc<Route>>,
    /// A server that answers one peer at a time finds its route here, with no hashing.
    last: Option<Arc<Route>>,
    sweep_at: usize,
}

impl Routes {
    /// Forgets all, because a port's addresses may have changed.
    pub fn clear(&mut self) {
        *self = Self::default();
    }
}

/// A route that is being made, off the executor where that can block.
pub(crate) struct PendingRoute(Offloaded<Result<Route>>);

impl Engine {
    #[inline]
    pub fn cached_route(&mut self, target: &RouteTarget) -> Option<Arc<Route>> {
        let routes = &mut self.routes;
        if routes.last.as_ref().is_none_or(|last| last.target != *target) {
            routes.last = Some(routes.cached.get(target)?.clone());
        }
        routes.last.clone()
    }

    pub fn start_route(&mut self, target: RouteTarget) -> PendingRoute {
        let fabric = self.allocator.fabric().clone();
        PendingRoute(if fabric.routes_block() {
            self.offload(move || fabric.route(&target))
        } else {
            Offloaded::done(fabric.route(&target))
        })
    }

    /// The route, once it is made; see [`Self::take_offloaded`] for the wait.
    pub fn take_route(&mut self, pending: &PendingRoute) -> Option<Result<Arc<Route>>> {
        Some(self.take_offloaded(&pending.0)?.map(|route| {
            // A handle tells its device by that one's address, which no other may take meanwhile.
            let fabric = Arc::downgrade(self.allocator.fabric());
            let route = Route { _owner: Box::new((route._owner, fabric)), ..route };
            let routes = &mut self.routes;
            if routes.cached.len() >= routes.sweep_at {
                routes.cached.retain(|_, route| Arc::strong_count(route) > 1);
                routes.sweep_at = SWEEP_AT.max(routes.cached.len() * 2);
            }
            routes.cached.entry(route.target).or_insert_with(|| Arc::new(route)).clone()
        }))
    }

    /// Lets a queue pair hear a group, until [`Self::detach`] has been called as often.
    pub fn attach(&mut self, key: QueueKey, gid: Gid, lid: Lid) -> Result<()> {
        let queue = &mut self.queues[key];
        let id = queue.live_id()?;
        match queue.groups.iter_mut().find(|group| (group.0, group.1) == (gid, lid)) {
            Some((_, _, memberships)) => *memberships += 1,
            None => {
                self.driver.attach(id, gid, lid)?;
                queue.groups.push((gid, lid, 1));
            }
        }
        Ok(())
    }

    pub fn detach(&mut self, key: QueueKey, gid: Gid, lid: Lid) {
        let queue = &mut self.queues[key];
        queue.groups.retain_mut(|group| {
            group.2 -= usize::from((group.0, group.1) == (gid, lid));
            if let (0, Some(id)) = (group.2, queue.id)
                && let Err(error) = self.driver.detach(id, gid, lid)
            {
                crate::log::warn!(%error, "a queue pair stays attached to its group");
            }
            group.2 > 0
        });
    }
}
