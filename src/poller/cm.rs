//! The connection manager's ids: their events wait here until a future or an agent takes them.

use super::{Engine, Owner, QueueKey, WaitList, queue::State};
use crate::{
    Error, ErrorKind, Result,
    fabric::{CmAddresses, CmEvent, CmId, Service},
};
use std::{
    collections::VecDeque,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

#[derive(Default)]
pub(super) struct Meeting {
    events: VecDeque<CmEvent>,
    waiters: WaitList,
    owner: Option<Owner>,
    /// The queue pair that this id connects. It owns the id, and closes it on stopping.
    queue: Option<QueueKey>,
    /// Of a listener: the most requests that wait to be taken.
    backlog: usize,
}

/// The error with which an event ends its id, if it does.
pub(super) fn end_of(event: &CmEvent) -> Option<Error> {
    match event {
        CmEvent::Rejected { error, private_data } => {
            Some(error.with_rejection(private_data.clone()))
        }
        CmEvent::Disconnected => Some(Error::new(ErrorKind::Disconnected, "the peer disconnected")),
        CmEvent::Failed(error) => Some(error.clone()),
        _ => None,
    }
}

impl Engine {
    pub fn cm_listen(
        &mut self,
        address: SocketAddr,
        service: Service,
        backlog: usize,
    ) -> Result<CmId> {
        self.check_device()?;
        let id = self.driver.cm_listen(address, service, backlog)?;
        self.meetings.insert(id, Meeting { backlog, ..Meeting::default() });
        Ok(id)
    }

    /// Starts finding a route, which ends in the event `Resolved`.
    pub fn cm_resolve(
        &mut self,
        peer: SocketAddr,
        service: Service,
        timeout: Duration,
    ) -> Result<CmId> {
        self.check_device()?;
        let id = self.driver.cm_resolve(peer, service, timeout)?;
        self.meetings.insert(id, Meeting::default());
        Ok(id)
    }

    /// Starts joining a group, which ends in the event `Joined`.
    pub fn cm_join(&mut self, group: IpAddr, send_only: bool, timeout: Duration) -> Result<CmId> {
        self.check_device()?;
        let id = self.driver.cm_join(group, send_only, timeout)?;
        self.meetings.insert(id, Meeting::default());
        Ok(id)
    }

    /// Starts a datagram look-up on a resolved id, which ends in the event `Established`.
    pub fn cm_look_up(&mut self, id: CmId, private_data: &[u8]) -> Result<()> {
        self.driver.cm_connect(id, None, private_data)
    }

    /// Answers a look-up with a datagram queue pair's address.
    pub fn cm_answer(&mut self, id: CmId, queue: QueueKey, private_data: &[u8]) -> Result<()> {
        self.driver.cm_accept(id, self.queues[queue].live_id()?, private_data)
    }

    /// Starts connecting a new queue pair on a resolved id. On success the queue pair owns the id:
    /// wait with [`Self::connected`], and give up with [`Self::fail`].
    pub fn cm_connect(&mut self, id: CmId, queue: QueueKey, private_data: &[u8]) -> Result<()> {
        self.driver.cm_connect(id, Some(self.unconnected_id(queue)?), private_data)?;
        self.hand_to_queue(id, queue);
        Ok(())
    }

    /// Accepts a request with a new queue pair, on the terms of [`Self::cm_connect`].
    pub fn cm_accept(&mut self, id: CmId, queue: QueueKey, private_data: &[u8]) -> Result<()> {
        if let Some(error) = self.meetings.get(&id).and_then(|m| m.events.iter().find_map(end_of)) {
            return Err(error);
        }
        self.driver.cm_accept(id, self.unconnected_id(queue)?, private_data)?;
        self.hand_to_queue(id, queue);
        Ok(())
    }

    fn hand_to_queue(&mut self, id: CmId, key: QueueKey) {
        self.meetings.insert(id, Meeting { queue: Some(key), ..Meeting::default() });
        let queue = &mut self.queues[key];
        (queue.cm, queue.state) = (Some(id), State::Connecting(None));
    }

    /// Rejects a request. The caller still closes its id.
    pub fn cm_reject(&mut self, id: CmId, private_data: &[u8]) -> Result<()> {
        self.driver.cm_reject(id, private_data)
    }

    /// From now on `owner` is told of the id's events.
    pub fn cm_set_owner(&mut self, id: CmId, owner: Owner) {
        if let Some(meeting) = self.meetings.get_mut(&id) {
            meeting.owner = Some(owner);
            self.agenda.tell(meeting.owner.filter(|_| !meeting.events.is_empty()));
        }
    }

    /// The id's next step, or the error that ended it, which repeats. If there is none yet, the
    /// future that is parking waits for it.
    pub fn cm_next(&mut self, id: CmId) -> Option<Result<CmEvent>> {
        let Some(meeting) = self.meetings.get_mut(&id) else {
            return self.aborted().cloned().map(Err);
        };
        if let Some(error) = meeting.events.front().and_then(end_of) {
            return Some(Err(error));
        }
        self.waiters.enlist(&mut meeting.waiters);
        meeting.events.pop_front().map(Ok)
    }

    pub fn cm_addresses(&self, id: CmId) -> CmAddresses {
        self.driver.cm_addresses(id)
    }

    pub fn cm_close(&mut self, id: CmId) {
        let Some(meeting) = self.meetings.remove(&id) else { return };
        for event in meeting.events {
            if let CmEvent::Request { id, .. } = event {
                self.cm_close(id);
            }
        }
        self.driver.cm_close(id);
    }

    /// What the connection manager said when it connected the queue pair.
    pub fn take_greeting(&mut self, queue: QueueKey) -> Greeting {
        self.queues[queue].greeting.take().map(|greeting| *greeting).unwrap_or_default()
    }

    pub(super) fn handle_cm_event(&mut self, id: CmId, event: CmEvent) {
        let meeting = self.meetings.get_mut(&id);
        if let Some(key) = meeting.as_ref().and_then(|meeting| meeting.queue) {
            return self.handle_connection_event(id, key, event);
        }
        if let CmEvent::Request { id: request, .. } = event {
            if meeting.is_none_or(|listener| listener.events.len() >= listener.backlog) {
                crate::log::warn!("refused a connection request: the listener's backlog is full");
                return self.driver.cm_close(request);
            }
            self.meetings.insert(request, Meeting::default());
        }
        let Some(meeting) = self.meetings.get_mut(&id) else { return };
        meeting.events.push_back(event);
        self.waiters.notify(&mut meeting.waiters);
        self.agenda.tell(meeting.owner);
    }

    fn handle_connection_event(&mut self, id: CmId, key: QueueKey, event: CmEvent) {
        if let Some(cause) = end_of(&event) {
            self.fail(key, cause);
        } else if let CmEvent::Established { peer, private_data } = event {
            let addresses = self.driver.cm_addresses(id);
            self.queues[key].peer = Some(peer);
            self.queues[key].greeting = Some(Box::new(Greeting { private_data, addresses }));
            self.mark_connected(key);
        }
    }

    pub(super) fn fail_meetings(&mut self, cause: &Error) {
        for id in self.meetings.keys().copied().collect::<Vec<_>>() {
            self.handle_cm_event(id, CmEvent::Failed(cause.clone()));
        }
    }
}

/// What is known once a connection is established. It outlasts the connection's id.
#[derive(Debug, Default)]
pub(crate) struct Greeting {
    /// The accepting side's, on the connecting side. It may be padded with zeros.
    pub private_data: Vec<u8>,
    pub addresses: CmAddresses,
}
