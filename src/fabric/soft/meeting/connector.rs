//! The table of a driver's handshakes, and the calls that concern both of their sides.

use super::{
    frame::{Frame, Purpose},
    line::Line,
    state::{Enrolled, Entry, Met, State},
    transport::Medium,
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
pub(crate) struct Meeting<M> {
    pub(super) medium: M,
    pub(super) selector: Arc<Selector>,
    /// By id, which is also the token of its socket.
    pub(super) entries: BTreeMap<u64, Entry>,
    next_id: u64,
    pub(super) queues: BTreeMap<usize, Enrolled>,
    /// The callers that have said nothing, and since when; oldest first.
    pub(super) silent: BTreeMap<u64, Instant>,
    /// Listeners that take no callers until `resume_at`.
    pub(super) paused: BTreeSet<u64>,
    pub(super) resume_at: Option<Instant>,
    /// The port that was last given to a caller.
    pub(super) caller_port: u16,
    pub(super) met: VecDeque<Met>,
    pub(super) events: Vec<Event>,
}

impl<M: Medium> Meeting<M> {
    /// The selector's tokens from this one up are the meeting's.
    pub const FIRST_TOKEN: u64 = 1 << 63;

    pub fn new(medium: M, selector: Arc<Selector>) -> Self {
        Self {
            medium,
            selector,
            entries: BTreeMap::new(),
            next_id: Self::FIRST_TOKEN,
            queues: BTreeMap::new(),
            silent: BTreeMap::new(),
            paused: BTreeSet::new(),
            resume_at: None,
            caller_port: 32767,
            met: VecDeque::new(),
            events: Vec::new(),
        }
    }

    /// Makes a queue pair known, when it is created or reset.
    pub fn enrol(&mut self, queue: QueueId, address: QueuePairAddress, transport: TransportKind) {
        self.withdraw(queue);
        let enrolled = Enrolled { address, transport, peer: None, id: None, parked: Vec::new() };
        self.queues.insert(queue.0, enrolled);
    }

    /// Forgets a queue pair that is stopped or destroyed, and turns away those who wait for it.
    pub fn withdraw(&mut self, queue: QueueId) {
        let Some(enrolled) = self.queues.remove(&queue.0) else { return };
        self.met.retain(|met| met.queue != queue);
        self.events.retain(|event| !matches!(event, Event::QueueFailed(id, _) if *id == queue));
        enrolled.parked.into_iter().for_each(|id| self.close(id));
        match enrolled.id {
            Some(id) if enrolled.peer.is_some() => self.close(id),
            Some(id) => self.abandon_call(id),
            None => {}
        }
    }

    /// Reports `Disconnected` if the connection manager connected this queue pair.
    pub fn peer_left(&mut self, queue: QueueId) {
        if let Some(enrolled) = self.queues.get_mut(&queue.0)
            && enrolled.peer.is_none()
            && let Some(id) = enrolled.id.take()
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
        self.silent.remove(&id.0);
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
            State::Asking { line: Some(line), .. } | State::Parked { line, .. } => {
                // A caller that is gone needs no answer.
                let _ = line.say(&Frame::new(Purpose::Reject, None), M::FABRIC);
            }
            State::Listening(_) => unseen.extend(self.silent_callers_of(id)),
            _ => {}
        }
        unseen.into_iter().for_each(|id| self.close(id));
    }

    /// Handles the tokens that are its own, and its timers.
    pub fn service(&mut self, ready: &[Ready], now: Instant) {
        for id in ready.iter().map(|ready| CmId(ready.token)) {
            match self.entries.get_mut(&id.0).map(|entry| &mut entry.state) {
                Some(State::Listening(_)) => self.take_callers(id, now),
                Some(State::Calling(_)) => self.continue_call(id),
                Some(State::Silent { .. }) => self.hear_caller(id),
                // These have had their say, so this is a hang-up or junk.
                Some(State::Asking { line, .. }) => *line = None,
                Some(State::Parked { .. }) => self.close(id),
                Some(State::Idle | State::Resolved(_)) | None => {}
            }
        }
        self.run_timers(now);
    }

    /// Whether [`Self::next_met`] or [`Self::take_events`] has anything. Any call may cause it.
    #[inline]
    pub fn has_news(&self) -> bool {
        !self.events.is_empty() || !self.met.is_empty()
    }

    pub fn next_met(&mut self) -> Option<Met> {
        self.met.pop_front()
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
    pub(super) fn unconnected(&mut self, queue: QueueId) -> Result<&mut Enrolled> {
        let enrolled = self.queues.get_mut(&queue.0);
        enrolled
            .filter(|enrolled| enrolled.peer.is_none() && enrolled.id.is_none())
            .ok_or_else(|| Error::invalid("the queue pair is connected or stopped: reset it first"))
    }

    pub(super) fn hand_over(&mut self, queue: QueueId, peer: QueuePairAddress, line: Line) {
        self.met.push_back(Met { queue, peer, socket: line.into_socket(), far_end: None });
    }
}
