//! The table of a driver's handshakes, and the calls that concern both of their sides.

use super::{
    frame::{Frame, Purpose},
    state::{ConnectedSocket, Entry, LocalQueue, State},
    stream::HandshakeStream,
    transport::SocketTransport,
};
use crate::{
    Error, Result,
    address::QueuePairAddress,
    fabric::{CmAddresses, CmEvent, CmId, Event, QueueId, Ready, Selector, TransportKind},
};
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

/// One driver's listeners and unfinished connections.
pub(crate) struct Connector<M> {
    pub(super) sockets: M,
    pub(super) selector: Arc<Selector>,
    /// By id, which is also the token of its socket.
    pub(super) entries: BTreeMap<u64, Entry>,
    next_id: u64,
    pub(super) queues: BTreeMap<usize, LocalQueue>,
    /// The clients whose first frame has not come, and since when; oldest first.
    pub(super) awaiting_hello: BTreeMap<u64, Instant>,
    /// Listeners that take no clients until `resume_at`.
    pub(super) paused: BTreeSet<u64>,
    pub(super) resume_at: Option<Instant>,
    /// The port that was last given to a client.
    pub(super) client_port: u16,
    pub(super) connected: VecDeque<ConnectedSocket>,
    pub(super) events: Vec<Event>,
}

impl<M: SocketTransport> Connector<M> {
    /// The selector's tokens from this one up are the connector's.
    pub const FIRST_TOKEN: u64 = 1 << 63;

    pub fn new(sockets: M, selector: Arc<Selector>) -> Self {
        Self {
            sockets,
            selector,
            entries: BTreeMap::new(),
            next_id: Self::FIRST_TOKEN,
            queues: BTreeMap::new(),
            awaiting_hello: BTreeMap::new(),
            paused: BTreeSet::new(),
            resume_at: None,
            client_port: 32767,
            connected: VecDeque::new(),
            events: Vec::new(),
        }
    }

    /// Makes a queue pair known, when it is created or reset.
    pub fn register(
        &mut self,
        queue: QueueId,
        address: QueuePairAddress,
        transport: TransportKind,
    ) {
        self.withdraw(queue);
        let local_queue =
            LocalQueue { address, transport, peer: None, id: None, parked: Vec::new() };
        self.queues.insert(queue.0, local_queue);
    }

    /// Forgets a queue pair that is stopped or destroyed, and refuses the clients that wait for it.
    pub fn withdraw(&mut self, queue: QueueId) {
        let Some(local_queue) = self.queues.remove(&queue.0) else { return };
        self.connected.retain(|connected| connected.queue != queue);
        self.events.retain(|event| !matches!(event, Event::QueueFailed(id, _) if *id == queue));
        local_queue.parked.into_iter().for_each(|id| self.close(id));
        match local_queue.id {
            Some(id) if local_queue.peer.is_some() => self.close(id),
            Some(id) => self.abandon_attempt(id),
            None => {}
        }
    }

    /// Reports `Disconnected` if the connection manager connected this queue pair.
    pub fn peer_left(&mut self, queue: QueueId) {
        if let Some(local_queue) = self.queues.get_mut(&queue.0)
            && local_queue.peer.is_none()
            && let Some(id) = local_queue.id.take()
            && self.entries.contains_key(&id.0)
        {
            self.events.push(Event::Cm(id, CmEvent::Disconnected));
        }
    }

    /// A new id whose one event is `outcome`, as for `cm_join`.
    pub fn announce(&mut self, outcome: CmEvent) -> CmId {
        let id = self.new_id();
        self.set(id, State::Idle);
        self.events.push(Event::Cm(id, outcome));
        id
    }

    pub fn addresses(&self, id: CmId) -> CmAddresses {
        self.entries.get(&id.0).map(|entry| entry.addresses).unwrap_or_default()
    }

    /// As `cm_close`, except that the fabric tells the peer of a connection.
    pub fn close(&mut self, id: CmId) {
        let Some(entry) = self.entries.remove(&id.0) else { return };
        self.awaiting_hello.remove(&id.0);
        let mut unseen = Vec::new();
        self.events.retain(|event| {
            let Event::Cm(about, event) = event else { return true };
            if let CmEvent::Request { id: request, .. } = event
                && *about == id
            {
                unseen.push(*request);
            }
            *about != id
        });
        match entry.state {
            State::Requested { stream: Some(stream), .. } | State::Parked { stream, .. } => {
                // A client that is gone needs no answer.
                let _ = stream.send_frame(&Frame::new(Purpose::Reject, None), M::FABRIC);
            }
            State::Listening(_) => unseen.extend(self.clients_awaiting_hello(id)),
            _ => {}
        }
        unseen.into_iter().for_each(|id| self.close(id));
    }

    /// Handles the tokens that are its own, and its timers.
    pub fn service(&mut self, ready: &[Ready], now: Instant) {
        for id in ready.iter().map(|ready| CmId(ready.token)) {
            match self.entries.get_mut(&id.0).map(|entry| &mut entry.state) {
                Some(State::Listening(_)) => self.accept_sockets(id, now),
                Some(State::Connecting(_)) => self.continue_attempt(id),
                Some(State::AwaitingHello { .. }) => self.read_hello(id),
                // Their one frame has been read, so a readable socket means a hang-up or junk.
                Some(State::Requested { stream, .. }) => *stream = None,
                Some(State::Parked { .. }) => self.close(id),
                Some(State::Idle | State::Resolved(_)) | None => {}
            }
        }
        self.run_timers(now);
    }

    /// Whether [`Self::next_connected`] or [`Self::take_events`] has anything. Any call may cause it.
    #[inline]
    pub fn has_news(&self) -> bool {
        !self.events.is_empty() || !self.connected.is_empty()
    }

    pub fn next_connected(&mut self) -> Option<ConnectedSocket> {
        self.connected.pop_front()
    }

    /// The connection manager's events, and `QueueFailed` where connecting by address failed.
    pub fn take_events(&mut self, events: &mut Vec<Event>) {
        events.append(&mut self.events);
    }

    pub(super) fn new_id(&mut self) -> CmId {
        self.next_id += 1;
        CmId(self.next_id)
    }

    pub(super) fn set(&mut self, id: CmId, state: State) -> &mut Entry {
        let new = Entry { state: State::Idle, addresses: CmAddresses::default() };
        let entry = self.entries.entry(id.0).or_insert(new);
        entry.state = state;
        entry
    }

    pub(super) fn state(&self, id: CmId) -> Option<&State> {
        self.entries.get(&id.0).map(|entry| &entry.state)
    }

    /// Takes the state out, leaving the id idle.
    pub(super) fn take(&mut self, id: CmId) -> State {
        let entry = self.entries.get_mut(&id.0);
        entry.map_or(State::Idle, |entry| std::mem::replace(&mut entry.state, State::Idle))
    }

    /// A queue pair that is free to connect.
    pub(super) fn unconnected(&mut self, queue: QueueId) -> Result<&mut LocalQueue> {
        let local_queue = self.queues.get_mut(&queue.0);
        local_queue
            .filter(|local_queue| local_queue.peer.is_none() && local_queue.id.is_none())
            .ok_or_else(|| Error::invalid("the queue pair is connected or stopped: reset it first"))
    }

    pub(super) fn hand_over(
        &mut self,
        queue: QueueId,
        peer: QueuePairAddress,
        stream: HandshakeStream,
    ) {
        self.connected.push_back(ConnectedSocket {
            queue,
            peer,
            socket: stream.into_socket(),
            far_end: None,
        });
    }
}
