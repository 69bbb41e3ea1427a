//! How two queue pairs find each other over a stream socket: the connection manager, and
//! connecting by address. Each end sends one frame; then the socket belongs to the fabric.
//!
//! A driver implements [`Meets`], [enrols](Meeting::enrol) its queue pairs, calls
//! [`Meeting::service`], and takes [`Meeting::next_met`] and then [`Meeting::take_events`].

mod answering;
mod calling;
mod direct;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod line;
mod manager;
#[cfg(test)]
mod tests;

pub(crate) use manager::Meets;

use crate::{
    Error, Result,
    address::QueuePairAddress,
    fabric::{
        CmAddresses, CmEvent, CmId, Descriptor, Event, QueueId, Ready, Selector, Service,
        TransportKind,
    },
    info::FabricKind,
};
use answering::Listener;
use calling::Call;
use frame::{Frame, Purpose};
use line::Line;
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::SocketAddr,
    os::fd::BorrowedFd,
    sync::Arc,
    time::Instant,
};

/// A kind of stream socket. All that it returns is non-blocking and closed on exec.
pub(crate) trait Medium {
    const FABRIC: FabricKind;
    /// Whether a caller's socket has an IP address. If not, the listener gives it one.
    const CALLERS_HAVE_ADDRESSES: bool = true;

    /// Listens for the connection manager, and tells the address that it got.
    fn listen(&self, address: SocketAddr, service: Service) -> Result<(Descriptor, SocketAddr)>;

    /// Fails if `peer` cannot be reached from here at all.
    fn resolve(&self, peer: SocketAddr) -> Result<()>;

    /// Starts connecting to a listener. An error of kind `Rejected` says that there is none.
    fn dial(&self, peer: SocketAddr, service: Service) -> Result<Descriptor>;

    /// Starts connecting to the listener that the peer's driver gave to [`Meeting::listen_direct`].
    fn dial_direct(&self, peer: &QueuePairAddress) -> Result<Descriptor>;

    /// Whether a caller may speak.
    fn admits(&self, _socket: BorrowedFd<'_>) -> bool {
        true
    }

    /// The ends of a socket that was dialled to `listener`, or else accepted there.
    fn addresses(&self, socket: BorrowedFd<'_>, listener: SocketAddr, dialled: bool)
    -> CmAddresses;
}

/// A queue pair that has found its peer.
pub(crate) struct Met {
    pub queue: QueueId,
    pub peer: QueuePairAddress,
    /// In no selector. The next byte either way is the fabric's.
    pub socket: Descriptor,
    /// Only for a queue pair connected to itself: the other end of `socket`, a Unix socket pair.
    pub far_end: Option<Descriptor>,
}

enum State {
    /// It has no socket: resolved, connected, failed or a membership.
    Idle,
    Resolved(Service),
    Listening(Listener),
    Calling(Call),
    /// Accepted by a listener, and has not said what it wants.
    Silent {
        line: Line,
        listener: CmId,
    },
    /// Reported as a request. It has no line if the caller has given up.
    Asking {
        line: Option<Line>,
        listener: CmId,
        hello: Frame,
    },
    /// Wants a queue pair by address, and waits for that one to connect.
    Parked {
        line: Line,
        queue: QueueId,
        caller: QueuePairAddress,
    },
}

struct Entry {
    state: State,
    addresses: CmAddresses,
}

struct Enrolled {
    address: QueuePairAddress,
    transport: TransportKind,
    /// Whom it connects to by address.
    peer: Option<QueuePairAddress>,
    /// Its connection, or its call by address.
    id: Option<CmId>,
    parked: Vec<CmId>,
}

/// One driver's listeners and unfinished connections.
pub(crate) struct Meeting<M> {
    medium: M,
    selector: Arc<Selector>,
    /// By id, which is also the token of its socket.
    entries: BTreeMap<u64, Entry>,
    next_id: u64,
    queues: BTreeMap<usize, Enrolled>,
    /// The callers that have said nothing, and since when; oldest first.
    silent: BTreeMap<u64, Instant>,
    /// Listeners that take no callers until `resume_at`.
    paused: BTreeSet<u64>,
    resume_at: Option<Instant>,
    /// The port that was last given to a caller.
    caller_port: u16,
    met: VecDeque<Met>,
    events: Vec<Event>,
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

    fn new_id(&mut self) -> CmId {
        self.next_id += 1;
        CmId(self.next_id)
    }

    fn set(&mut self, id: CmId, state: State) -> &mut Entry {
        let new = Entry { state: State::Idle, addresses: CmAddresses::default() };
        let entry = self.entries.entry(id.0).or_insert(new);
        entry.state = state;
        entry
    }

    fn state(&self, id: CmId) -> Option<&State> {
        self.entries.get(&id.0).map(|entry| &entry.state)
    }

    /// Takes the state out, leaving the id idle.
    fn take(&mut self, id: CmId) -> State {
        let entry = self.entries.get_mut(&id.0);
        entry.map_or(State::Idle, |entry| std::mem::replace(&mut entry.state, State::Idle))
    }

    /// A queue pair that is free to connect.
    fn unconnected(&mut self, queue: QueueId) -> Result<&mut Enrolled> {
        let enrolled = self.queues.get_mut(&queue.0);
        enrolled
            .filter(|enrolled| enrolled.peer.is_none() && enrolled.id.is_none())
            .ok_or_else(|| Error::invalid("the queue pair is connected or stopped: reset it first"))
    }

    fn hand_over(&mut self, queue: QueueId, peer: QueuePairAddress, line: Line) {
        self.met.push_back(Met { queue, peer, socket: line.into_socket(), far_end: None });
    }
}
