//! The end that listens.

use super::{
    Medium, Meeting,
    frame::{Frame, Purpose, loopback},
    line::Line,
    state::{Listener, State},
};
use crate::{
    Error, ErrorKind, Result,
    fabric::{CmEvent, CmId, Descriptor, Event, Interest, QueueId, Service},
};
use rustix::{
    io::Errno,
    net::{SocketFlags, accept_with},
};
use std::{
    collections::BTreeSet,
    net::SocketAddr,
    os::fd::AsFd,
    time::{Duration, Instant},
};

/// How long a caller may take to say what it wants.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
/// So many callers may be silent at once. Then the oldest gets only [`CROWDED_PATIENCE`].
pub(super) const MOST_SILENT: usize = 128;
const CROWDED_PATIENCE: Duration = Duration::from_millis(500);
/// How long callers stay in the kernel's queue when there is no room for them.
const PAUSE: Duration = Duration::from_millis(10);
const CALLERS_A_TURN: usize = 64;

impl<M: Medium> Meeting<M> {
    /// As `cm_listen`.
    pub fn listen(
        &mut self,
        address: SocketAddr,
        service: Service,
        backlog: usize,
    ) -> Result<CmId> {
        let (socket, local) = self.medium.listen(address, service)?;
        let serves = match service {
            Service::Connected => Purpose::Connect,
            Service::Datagram => Purpose::LookUp,
        };
        self.add_listener(socket, serves, backlog.max(1), Some(local))
    }

    pub(super) fn add_listener(
        &mut self,
        socket: Descriptor,
        serves: Purpose,
        backlog: usize,
        local: Option<SocketAddr>,
    ) -> Result<CmId> {
        let id = self.new_id();
        let line = Line::new(socket, &self.selector, id.0)?;
        self.set(id, State::Listening(Listener { line, serves, backlog, has_warned: false }))
            .addresses
            .local = local;
        Ok(id)
    }

    /// As `cm_accept`.
    pub fn accept(&mut self, id: CmId, queue: QueueId, private_data: &[u8]) -> Result<()> {
        let hello = self.request(id)?;
        let (purpose, caller) = match hello.purpose {
            Purpose::LookUp => (Purpose::Found, None),
            _ => (Purpose::Accept, hello.sender.map(|(address, _)| address)),
        };
        let mut answer = Frame::new(purpose, None).with_private_data(private_data)?;
        answer.caller = self.addresses(id).peer.filter(|_| !M::CALLERS_HAVE_ADDRESSES);
        let enrolled = self.unconnected(queue)?;
        answer.sender = Some((enrolled.address, enrolled.transport));
        enrolled.id = caller.map(|_| id);
        let line = match self.take(id) {
            State::Asking { line, .. } => line,
            _ => None,
        };
        let answered = line.filter(|line| matches!(line.say(&answer, M::FABRIC), Ok(true)));
        let Some(peer) = caller else { return Ok(()) };
        let event = match answered {
            Some(line) => {
                self.hand_over(queue, peer, line);
                CmEvent::Established { peer, private_data: Vec::new() }
            }
            None => {
                let message = "cannot accept the connection: the peer has given up";
                CmEvent::Failed(Error::new(ErrorKind::Disconnected, message))
            }
        };
        self.events.push(Event::Cm(id, event));
        Ok(())
    }

    /// As `cm_reject`.
    pub fn reject(&mut self, id: CmId, private_data: &[u8]) -> Result<()> {
        let answer = Frame::new(Purpose::Reject, None).with_private_data(private_data)?;
        self.request(id)?;
        if let State::Asking { line: Some(line), .. } = self.take(id) {
            // A caller that is gone needs no answer.
            let _ = line.say(&answer, M::FABRIC);
        }
        Ok(())
    }

    /// When [`Self::service`] is next due.
    pub fn deadline(&self) -> Option<Instant> {
        let oldest = self.silent.first_key_value().map(|(_, &since)| since + PATIENCE);
        oldest.into_iter().chain(self.resume_at).min()
    }

    fn request(&self, id: CmId) -> Result<&Frame> {
        match self.state(id) {
            Some(State::Asking { hello, .. }) => Ok(hello),
            _ => Err(Error::invalid("the request has been answered already")),
        }
    }

    pub(super) fn take_callers(&mut self, id: CmId, now: Instant) {
        for taken in 0..CALLERS_A_TURN {
            if self.silent.len() >= MOST_SILENT {
                self.dismiss_oldest(now, CROWDED_PATIENCE);
            }
            let Some(State::Listening(listener)) = self.state(id) else { return };
            let has_room = self.silent.len() < MOST_SILENT
                && (listener.serves == Purpose::Direct || self.unanswered(id) < listener.backlog);
            let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
            match has_room.then(|| Descriptor::open(|| accept_with(&listener.line, flags))) {
                Some(Ok(socket)) => self.greet(socket, id, now),
                Some(Err(Errno::AGAIN)) => return,
                Some(Err(Errno::INTR | Errno::CONNABORTED)) => {}
                // No room, or no descriptor. The listener stays readable, so it is not watched.
                refusal => {
                    listener.line.wait_for(Interest::empty());
                    self.paused.insert(id.0);
                    self.resume_at.get_or_insert(now + PAUSE);
                    // The kernel says so even if nobody calls, and only the first is sure to.
                    if let (Some(Err(cause)), 0) = (refusal, taken) {
                        self.report_shortage(id, &Error::os("take a peer's call", cause));
                    }
                    return;
                }
            }
        }
    }

    /// A listener's callers have deadlines, and may wait. Those by address have none.
    fn report_shortage(&mut self, id: CmId, error: &Error) {
        let Some(State::Listening(listener)) = self.entries.get_mut(&id.0).map(|it| &mut it.state)
        else {
            return;
        };
        if !std::mem::replace(&mut listener.has_warned, true) {
            crate::log::warn!(%error, "callers are kept waiting");
        }
        if listener.serves == Purpose::Direct {
            self.give_up_awaiting_calls(error);
        }
    }

    fn unanswered(&self, id: CmId) -> usize {
        let states = self.entries.values().map(|entry| &entry.state);
        states
            .filter(|state| matches!(state, State::Asking { listener, .. } if *listener == id))
            .count()
    }

    pub(super) fn silent_callers_of(&self, id: CmId) -> Vec<CmId> {
        let called = |caller: &CmId| matches!(self.state(*caller), Some(State::Silent { listener, .. }) if *listener == id);
        self.silent.keys().copied().map(CmId).filter(called).collect()
    }

    fn greet(&mut self, socket: Descriptor, listener: CmId, now: Instant) {
        let id = self.new_id();
        if self.medium.admits(socket.as_fd())
            && let Ok(line) = Line::new(socket, &self.selector, id.0)
        {
            self.set(id, State::Silent { line, listener });
            self.silent.insert(id.0, now);
            self.hear_caller(id);
        }
    }

    pub(super) fn hear_caller(&mut self, id: CmId) {
        let State::Silent { mut line, listener } = self.take(id) else { return };
        let heard = line.hear(M::FABRIC);
        let serves = match self.state(listener) {
            Some(State::Listening(listener)) => Some(listener.serves),
            _ => None,
        };
        let hello = match heard {
            Ok(None) => {
                self.set(id, State::Silent { line, listener });
                return;
            }
            Ok(Some(hello)) if Some(hello.purpose) == serves => hello,
            _ => return self.turn_away(id, &line),
        };
        self.silent.remove(&id.0);
        let Some(local) = self.addresses(listener).local else {
            return self.hear_direct_caller(id, line, &hello);
        };
        let mut addresses = self.medium.addresses(line.as_fd(), local, false);
        if !M::CALLERS_HAVE_ADDRESSES {
            addresses.peer = Some(loopback(local.is_ipv4(), self.next_caller_port()));
        }
        let request = CmEvent::Request { id, private_data: hello.private_data.clone() };
        self.events.push(Event::Cm(listener, request));
        self.set(id, State::Asking { line: Some(line), listener, hello }).addresses = addresses;
    }

    /// A port that no present peer has, while there is one.
    fn next_caller_port(&mut self) -> u16 {
        let peers = self.entries.values().filter_map(|entry| entry.addresses.peer);
        let taken: BTreeSet<_> = peers.map(|peer| peer.port()).collect();
        let mut ports = (1..=u16::MAX).map(|step| self.caller_port.wrapping_add(step));
        self.caller_port = ports.find(|port| *port != 0 && !taken.contains(port)).unwrap_or(1);
        self.caller_port
    }

    /// Says no, which also shows this end's version to a caller of another.
    pub(super) fn turn_away(&mut self, id: CmId, line: &Line) {
        // A caller that is gone needs no answer.
        let _ = line.say(&Frame::new(Purpose::Reject, None), M::FABRIC);
        self.close(id);
    }

    /// Ends the wait for the oldest silent caller if it is older than `patience`.
    fn dismiss_oldest(&mut self, now: Instant, patience: Duration) -> bool {
        let Some((&id, &since)) = self.silent.first_key_value() else { return false };
        if now < since + patience {
            return false;
        }
        // It may be this end that was slow.
        self.hear_caller(CmId(id));
        if self.silent.contains_key(&id) {
            self.close(CmId(id));
        }
        true
    }

    pub(super) fn run_timers(&mut self, now: Instant) {
        while self.dismiss_oldest(now, PATIENCE) {}
        if self.resume_at.take_if(|at| *at <= now).is_some() {
            for id in std::mem::take(&mut self.paused) {
                if let Some(State::Listening(listener)) = self.state(CmId(id)) {
                    listener.line.wait_for(Interest::IN);
                }
            }
        }
    }
}
