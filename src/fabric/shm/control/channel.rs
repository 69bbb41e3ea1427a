use super::{
    super::{
        ring::{WORD, Words},
        segment::Segment,
    },
    Message, Need,
};
use crate::{
    Result,
    address::{LocalKey, RemoteKey},
    fabric::{Descriptor, Interest, Selector},
    sync::Mutex,
};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};
use std::{
    collections::{BTreeMap, VecDeque},
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, atomic::Ordering},
};

/// The size of the word in which a peer shows the key of the window that it is inside.
pub(in super::super) const VISITOR_LEN: usize = WORD;

/// The way to one peer driver. Any thread may send; what the socket has no room for waits here.
pub(in super::super) struct Channel {
    socket: Descriptor,
    selector: Arc<Selector>,
    token: u64,
    visitor: Segment,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<(Message, Option<Arc<OwnedFd>>)>,
    /// `None` for an arena that the peer has declined.
    lent: BTreeMap<LocalKey, Option<Need>>,
    retired: bool,
}

impl Channel {
    /// Takes a socket that has said hello. `token` is ready on a hang-up, or when a flush is due.
    pub fn new(
        socket: Descriptor,
        visitor: Segment,
        selector: Arc<Selector>,
        token: u64,
    ) -> Result<Self> {
        // The kernel caps it. More room means less that waits for this process to run.
        let _ = rustix::net::sockopt::set_socket_send_buffer_size(&socket, 1 << 20);
        selector.add(&socket, token, Interest::empty())?;
        Ok(Self { socket, selector, token, visitor, state: Mutex::default() })
    }

    pub fn send(&self, message: Message, descriptor: Option<Arc<OwnedFd>>) {
        self.send_locked(&mut self.state.lock(), message, descriptor);
    }

    fn send_locked(&self, state: &mut State, message: Message, descriptor: Option<Arc<OwnedFd>>) {
        if state.retired
            || (state.waiting.is_empty() && self.try_send(message, &descriptor).is_ok())
        {
            return;
        }
        state.waiting.push_back((message, descriptor));
        self.wait_for(Interest::OUT | Interest::ET);
    }

    fn try_send(&self, message: Message, descriptor: &Option<Arc<OwnedFd>>) -> Result<(), Errno> {
        message.send(&self.socket, descriptor.as_ref().map(|fd| fd.as_fd()).as_slice())
    }

    fn wait_for(&self, interest: Interest) {
        // Changing the interest of a descriptor that is in the set takes no memory.
        let _ = self.selector.modify(&self.socket, self.token, interest);
    }

    /// Sends what waits. False if it must be called again although the token may not get ready.
    pub fn flush(&self) -> bool {
        let mut state = self.state.lock();
        while let Some((message, descriptor)) = state.waiting.front() {
            match self.try_send(*message, descriptor) {
                Ok(()) => state.waiting.pop_front(),
                // Others are the user's limit on descriptors in flight, and want of memory.
                Err(cause) => return matches!(cause, Errno::AGAIN | Errno::PIPE),
            };
        }
        self.wait_for(Interest::empty());
        true
    }

    /// Whether the peer has the arena, or will find it in its socket.
    pub fn has_lent(&self, key: LocalKey, need: Need) -> bool {
        let state = self.state.lock();
        let lent_as = state.lent.get(&key).copied().flatten();
        state.waiting.is_empty() && lent_as.is_some_and(|it| it == need || it == Need::Required)
    }

    pub fn lend(
        &self,
        key: LocalKey,
        need: Need,
        (address, len): (u64, u64),
        arena: &Arc<OwnedFd>,
    ) {
        let state = &mut *self.state.lock();
        match state.lent.get(&key) {
            None => {}
            Some(&lent_as) if need == Need::Optional || lent_as == Some(need) => return,
            // The peer may yet decline it, or has.
            Some(_) => self.recall_locked(state, key),
        }
        state.lent.insert(key, Some(need));
        self.send_locked(state, Message::Lend { key, address, len, need }, Some(arena.clone()));
    }

    pub fn on_declined(&self, arena: LocalKey) {
        if let Some(lent_as) = self.state.lock().lent.get_mut(&arena) {
            lent_as.take_if(|need| *need == Need::Optional);
        }
    }

    pub fn recall(&self, arena: LocalKey) {
        self.recall_locked(&mut self.state.lock(), arena);
    }

    fn recall_locked(&self, state: &mut State, arena: LocalKey) {
        if state.lent.remove(&arena).is_none() {
            return;
        }
        let lends = |message| matches!(message, Message::Lend { key, .. } if key == arena);
        match state.waiting.iter().position(|&(message, _)| lends(message)) {
            Some(unsent) => drop(state.waiting.remove(unsent)),
            None => self.send_locked(state, Message::Recall(arena), None),
        }
    }

    /// Ends sending.
    pub fn retire(&self) {
        *self.state.lock() = State { retired: true, ..State::default() };
        self.selector.remove(&self.socket);
    }

    pub fn is_retired(&self) -> bool {
        self.state.lock().retired
    }

    /// Whether the peer is alive and inside this window, or inside any. A full fence comes first.
    pub fn is_visiting(&self, window: Option<RemoteKey>) -> bool {
        let inside = self.visitor.load(0, Ordering::Acquire);
        window.map_or(inside != 0, |key| inside == u64::from(key.get())) && !self.has_hung_up()
    }

    /// Whether the peer has given this as its reason for hanging up.
    pub fn was_told(&self, reason: Message) -> bool {
        reason.waits_in(&self.socket)
    }

    pub fn has_hung_up(&self) -> bool {
        let mut socket = [PollFd::new(&self.socket, PollFlags::empty())];
        poll(&mut socket, Some(&Timespec::default())).is_ok()
            && socket[0].revents().contains(PollFlags::HUP)
    }
}
