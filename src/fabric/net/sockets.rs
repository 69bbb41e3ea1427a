//! A driver's sockets, and how each is listened to.
//!
//! A quiet socket is left to the engine and costs nothing. While the poller spins, the few that
//! keep receiving are *hot*: read directly at every poll, which is the quickest way to a message.

use super::{
    engine::{Choice, Delivery, Engine, Notice, WatchId},
    message::Message,
};
use crate::{
    Result,
    fabric::{Interest, Selector},
};
use slab::Slab;
use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

const MOST_HOT: usize = 4;
/// So many arrivals with no sleep or pause between them make a socket hot.
const HOT_STREAK: u8 = 4;
/// A pause is this many ticks, of which a spinning poller has about two a millisecond.
const PAUSE: u32 = 8;
/// With a hot socket, the others are looked at in one poll of so many.
const ENGINE_EVERY: u32 = 8;
/// The selector's token for the engine. Those below it are sockets that wait to be writable.
const ENGINE: u64 = 1 << 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SocketId(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Link(usize),
    Inbox(usize),
}

struct Socket {
    fd: OwnedFd,
    owner: Owner,
    state: State,
    delivery: Delivery,
    streak: u8,
    active_at: u32,
    awaits_room: bool,
}

#[derive(Clone, Copy)]
enum State {
    Watched(WatchId, Delivery),
    Releasing(WatchId),
    Hot,
    Paused,
}

pub(super) struct Sockets {
    engine: Box<dyn Engine>,
    selector: Arc<Selector>,
    table: Slab<Socket>,
    hot: Vec<SocketId>,
    ticks: u32,
    polls: u32,
}

impl Sockets {
    pub fn new(choice: &Choice, selector: Arc<Selector>) -> Result<Self> {
        let engine = choice.start(&selector, ENGINE)?;
        Ok(Self { engine, selector, table: Slab::new(), hot: Vec::new(), ticks: 0, polls: 0 })
    }

    pub fn add(&mut self, fd: OwnedFd, owner: Owner, delivery: Delivery) -> Result<SocketId> {
        let id = SocketId(self.table.vacant_key());
        let state = State::Watched(self.engine.watch(fd.as_fd(), id, delivery)?, delivery);
        let (streak, active_at, awaits_room) = (0, self.ticks, false);
        self.table.insert(Socket { fd, owner, state, delivery, streak, active_at, awaits_room });
        Ok(id)
    }

    pub fn close(&mut self, id: SocketId) {
        self.pause(id);
        let socket = self.table.remove(id.0);
        if socket.awaits_room {
            self.selector.remove(&socket.fd);
        }
    }

    #[inline]
    pub fn fd(&self, id: SocketId) -> BorrowedFd<'_> {
        self.table[id.0].fd.as_fd()
    }

    /// Stops listening to a socket. Bytes that the engine has already taken are lost.
    pub fn pause(&mut self, id: SocketId) {
        let socket = &mut self.table[id.0];
        match std::mem::replace(&mut socket.state, State::Paused) {
            State::Watched(watch, _) | State::Releasing(watch) => {
                self.engine.forget(socket.fd.as_fd(), watch);
            }
            State::Hot => self.hot.retain(|hot| *hot != id),
            State::Paused => {}
        }
    }

    /// Listens to a paused socket again.
    pub fn resume(&mut self, id: SocketId) {
        if let State::Paused = self.table[id.0].state {
            self.heat(id);
            // One that cannot be watched stays hot, and is read all the same.
            let _ = self.cool(self.hot.len() - 1);
        }
    }

    fn heat(&mut self, id: SocketId) {
        let socket = &mut self.table[id.0];
        (socket.state, socket.active_at) = (State::Hot, self.ticks);
        self.hot.push(id);
    }

    /// The hot socket at `index`, while there are so many.
    #[inline]
    pub fn hot(&self, index: usize) -> Option<Owner> {
        self.hot.get(index).map(|id| self.table[id.0].owner)
    }

    /// Notes an arrival, and how the owner would like the next.
    #[inline]
    pub fn note_arrival(&mut self, id: SocketId, delivery: Delivery) {
        let socket = &mut self.table[id.0];
        let unbroken = self.ticks.wrapping_sub(socket.active_at) < PAUSE;
        socket.streak = if unbroken { socket.streak.saturating_add(1) } else { 1 };
        (socket.active_at, socket.delivery) = (self.ticks, delivery);
        let State::Watched(watch, watched_for) = socket.state else { return };
        let heats = socket.streak >= HOT_STREAK && self.hot.len() < MOST_HOT;
        if heats || (watched_for == Delivery::Bytes && delivery == Delivery::Readiness) {
            socket.state = State::Releasing(watch);
            if self.engine.release(socket.fd.as_fd(), watch) {
                self.released(id);
            }
        }
    }

    /// Takes over a socket whose watch is gone.
    pub fn released(&mut self, id: SocketId) {
        self.heat(id);
        if self.hot.len() > MOST_HOT {
            let _ = self.cool(self.hot.len() - 1);
        }
    }

    fn cool(&mut self, index: usize) -> Result<()> {
        let id = self.hot[index];
        let socket = &mut self.table[id.0];
        let watch = self.engine.watch(socket.fd.as_fd(), id, socket.delivery)?;
        socket.state = State::Watched(watch, socket.delivery);
        self.hot.swap_remove(index);
        Ok(())
    }

    /// Gives hot sockets that have fallen quiet back to the engine.
    pub fn tick(&mut self) {
        self.ticks = self.ticks.wrapping_add(1);
        for index in (0..self.hot.len()).rev() {
            if self.ticks.wrapping_sub(self.table[self.hot[index].0].active_at) >= PAUSE {
                let _ = self.cool(index);
            }
        }
    }

    /// Gives every hot socket back to the engine, which can wake a sleeper.
    pub fn arm(&mut self) -> Result<()> {
        self.ticks = self.ticks.wrapping_add(PAUSE);
        (0..self.hot.len()).rev().try_for_each(|index| self.cool(index))
    }

    /// Starts a poll, and says whether the engine has a part in it.
    #[inline]
    pub fn is_engines_turn(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        self.hot.is_empty() || self.polls.is_multiple_of(ENGINE_EVERY)
    }

    /// Asks the engine what has happened. Returns whether it has more than it could tell.
    pub fn gather(&mut self) -> bool {
        self.engine.gather()
    }

    #[inline]
    pub fn next_notice(&mut self) -> Option<(SocketId, Owner, Notice<'_>)> {
        let (id, notice) = self.engine.next()?;
        Some((id, self.table[id.0].owner, notice))
    }

    /// Ends a poll. Returns whether another is needed before sleeping.
    #[inline]
    pub fn settle(&mut self) -> bool {
        // With a hot socket there is no sleep before `arm` and another poll.
        self.hot.is_empty() && self.engine.settle()
    }

    /// # Safety
    /// As for [`Message::send`].
    #[inline]
    pub unsafe fn send(&mut self, messages: &mut [Message]) {
        // SAFETY: the caller's promise.
        unsafe { self.engine.send(messages) }
    }

    /// Asks the selector to say once when the socket takes bytes again. False if it cannot.
    pub fn await_room(&mut self, id: SocketId) -> bool {
        let socket = &mut self.table[id.0];
        socket.awaits_room =
            socket.awaits_room || self.selector.add(&socket.fd, id.0 as u64, Interest::OUT).is_ok();
        socket.awaits_room
    }

    /// Whose socket has room, if that is what the selector's `token` says.
    pub fn has_room(&mut self, token: u64) -> Option<Owner> {
        let socket = self.table.get_mut(usize::try_from(token).ok()?)?;
        std::mem::take(&mut socket.awaits_room).then(|| {
            self.selector.remove(&socket.fd);
            socket.owner
        })
    }
}
