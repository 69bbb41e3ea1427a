//! The connection manager's ids: their events wait here until a future or an owner takes them.

use super::{
    table::{Tag, Target},
    waiters::{WaitList, Waiters},
};
use crate::{
    Error, ErrorKind, Result,
    address::QueuePairAddress,
    fabric::{CmEvent, CmId, Driver, Service},
};
use std::{
    collections::{HashMap, VecDeque},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

/// What the connection manager said when it connected a queue pair.
#[derive(Debug)]
pub(crate) struct Established {
    pub peer: QueuePairAddress,
    /// The accepting side's, on the connecting side. It may be padded with zeros.
    pub private_data: Vec<u8>,
}

#[derive(Default)]
struct Entry {
    events: VecDeque<CmEvent>,
    waiters: WaitList,
    target: Option<Target>,
    /// The queue pair that this id connects, which gets its events.
    queue: Option<Tag>,
    /// Of a listener: the most requests that wait to be taken.
    backlog: usize,
}

#[derive(Default)]
pub(super) struct CmIds(HashMap<CmId, Entry>);

/// Who is to hear of an event.
pub(super) enum Recipient {
    Queue(Tag, Result<Box<Established>>),
    Owner(Target),
}

/// The connection manager, for the length of one call.
pub(crate) struct Cm<'a> {
    pub(super) ids: &'a mut CmIds,
    pub(super) driver: &'a mut dyn Driver,
    pub(super) waiters: &'a mut Waiters,
    pub(super) device_failure: Option<&'a Error>,
}

/// The error with which an event ends its id, if it does.
pub(super) fn error_of(event: &CmEvent) -> Option<Error> {
    match event {
        CmEvent::Rejected { error, private_data } => {
            Some(error.with_rejection(private_data.clone()))
        }
        CmEvent::Disconnected => Some(Error::new(ErrorKind::Disconnected, "the peer disconnected")),
        CmEvent::Failed(error) => Some(error.clone()),
        _ => None,
    }
}

impl Cm<'_> {
    fn open(
        &mut self,
        backlog: usize,
        open: impl FnOnce(&mut dyn Driver) -> Result<CmId>,
    ) -> Result<CmId> {
        self.device_failure.cloned().map_or(Ok(()), Err)?;
        let id = open(self.driver)?;
        self.ids.0.insert(id, Entry { backlog, ..Entry::default() });
        Ok(id)
    }

    pub fn listen(&mut self, at: SocketAddr, service: Service, backlog: usize) -> Result<CmId> {
        self.open(backlog, |driver| driver.cm_listen(at, service, backlog))
    }

    /// Starts finding a route, which ends in the event `Resolved`.
    pub fn resolve(&mut self, peer: SocketAddr, service: Service, limit: Duration) -> Result<CmId> {
        self.open(0, |driver| driver.cm_resolve(peer, service, limit))
    }

    /// Starts joining a group, which ends in the event `Joined`.
    pub fn join(&mut self, group: IpAddr, send_only: bool, limit: Duration) -> Result<CmId> {
        self.open(0, |driver| driver.cm_join(group, send_only, limit))
    }

    /// From now on the owner is told of the id's events, such as a listener's requests.
    pub fn set_target(&mut self, id: CmId, target: Target) {
        self.ids.0.entry(id).or_default().target = Some(target);
    }

    /// From now on the id's events go to a queue pair.
    pub fn set_queue(&mut self, id: CmId, queue: Tag) {
        self.ids.0.insert(id, Entry { queue: Some(queue), ..Entry::default() });
    }

    /// Fails if the id has ended already.
    pub fn check(&self, id: CmId) -> Result<()> {
        let events = self.ids.0.get(&id).into_iter().flat_map(|entry| &entry.events);
        events.filter_map(error_of).next().map_or(Ok(()), Err)
    }

    /// The id's next step, or the error that ended it, which repeats. If there is neither, the
    /// future that is being polled waits for one.
    pub fn next(&mut self, id: CmId) -> Option<Result<CmEvent>> {
        let Some(entry) = self.ids.0.get_mut(&id) else {
            return self.device_failure.cloned().map(Err);
        };
        if let Some(error) = entry.events.front().and_then(error_of) {
            return Some(Err(error));
        }
        self.waiters.register(&mut entry.waiters);
        entry.events.pop_front().map(Ok)
    }

    pub fn close(&mut self, id: CmId) {
        let Some(entry) = self.ids.0.remove(&id) else { return };
        for event in entry.events {
            if let CmEvent::Request { id, .. } = event {
                self.close(id);
            }
        }
        self.driver.cm_close(id);
    }

    pub(super) fn ids_of(&self, member: u8) -> Vec<CmId> {
        self.ids.0.keys().copied().filter(|id| id.member() == member).collect()
    }

    pub(super) fn handle(&mut self, id: CmId, event: CmEvent) -> Option<Recipient> {
        let entry = self.ids.0.get(&id);
        if let Some(queue) = entry.and_then(|entry| entry.queue) {
            let outcome = match event {
                CmEvent::Established { peer, private_data } => {
                    Ok(Box::new(Established { peer, private_data }))
                }
                other => Err(error_of(&other)?),
            };
            return Some(Recipient::Queue(queue, outcome));
        }
        if let CmEvent::Request { id: request, .. } = event {
            if entry.is_none_or(|listener| listener.events.len() >= listener.backlog) {
                crate::log::warn!("refused a connection request: the listener's backlog is full");
                self.driver.cm_close(request);
                return None;
            }
            self.ids.0.insert(request, Entry::default());
        }
        let entry = self.ids.0.get_mut(&id)?;
        entry.events.push_back(event);
        self.waiters.notify(&mut entry.waiters);
        entry.target.map(Recipient::Owner)
    }
}
