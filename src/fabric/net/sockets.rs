//! A driver's sockets, and how each is listened to.
//!
//! A quiet socket is left to the selector and costs nothing. While the poller spins, the few that
//! keep receiving are *hot*: read directly at every poll, which is the quickest way to a message.

use super::{
    engine::{self, Engine},
    message::Message,
};
use crate::{
    Result,
    fabric::{Descriptor, Interest, Ready, Selector},
};
use slab::Slab;
use std::os::fd::{AsFd, BorrowedFd};

/// That of their set in the poller's.
const TOKEN: u64 = 0;
const MOST_HOT: usize = 4;
/// So many arrivals with no sleep or pause between them make a socket hot.
const HOT_STREAK: u8 = 4;
/// A pause is this many ticks, of which a spinning poller has about two a millisecond.
const PAUSE: u32 = 8;
/// With a hot socket, the others are looked at in one poll of so many.
const SELECT_EVERY: u32 = 8;
/// The kernel reports these whatever was asked for.
const ENDED: Interest = Interest::ERR.union(Interest::HUP);

/// Also the socket's token in the selector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SocketId(usize);

#[cfg(test)]
impl SocketId {
    pub const FIRST: Self = Self(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Link(usize),
    Inbox(usize),
}

struct Socket {
    fd: Descriptor,
    owner: Owner,
    state: State,
    streak: u8,
    active_at: u32,
    /// What the selector watches it for. With nothing, it is not in the set.
    interest: Interest,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Watched,
    Hot,
    Paused,
}

pub(super) struct Sockets {
    /// A set of their own, inside the poller's, so that asking it takes no other's events.
    selector: Selector,
    /// Scratch space for what it finds.
    found: Vec<Ready>,
    batches: bool,
    table: Slab<Socket>,
    hot: Vec<SocketId>,
    /// What the selector last found, and has not been read since.
    readable: Vec<Ready>,
    ticks: u32,
    polls: u32,
}

impl Socket {
    fn watch(&mut self, id: SocketId, what: Interest, selector: &Selector) -> Result<()> {
        match self.interest.is_empty() {
            true => selector.add(&self.fd, id.0 as u64, what)?,
            false => selector.modify(&self.fd, id.0 as u64, self.interest | what)?,
        }
        self.interest |= what;
        Ok(())
    }

    fn unwatch(&mut self, id: SocketId, what: Interest, selector: &Selector) {
        if !self.interest.intersects(what) {
            return;
        }
        self.interest -= what;
        match self.interest.is_empty() {
            true => selector.remove(&self.fd),
            // Changing the interest of a descriptor that is in the set takes no memory.
            false => drop(selector.modify(&self.fd, id.0 as u64, self.interest)),
        }
    }
}

impl Sockets {
    pub fn new(engine: &Engine, outer: &Selector) -> Result<Self> {
        let selector = Selector::new()?;
        outer.add(&selector, TOKEN, Interest::IN)?;
        let (batches, readable) = (matches!(engine, Engine::Uring), Vec::with_capacity(64));
        Ok(Self {
            selector,
            found: Vec::new(),
            batches,
            table: Slab::new(),
            hot: Vec::new(),
            readable,
            ticks: 0,
            polls: 0,
        })
    }

    pub fn add(&mut self, fd: Descriptor, owner: Owner) -> Result<SocketId> {
        let id = SocketId(self.table.vacant_key());
        let (state, interest) = (State::Watched, Interest::empty());
        let mut socket = Socket { fd, owner, state, streak: 0, active_at: self.ticks, interest };
        socket.watch(id, Interest::IN, &self.selector)?;
        self.table.insert(socket);
        Ok(id)
    }

    pub fn close(&mut self, id: SocketId) {
        self.pause(id);
        self.table.remove(id.0).unwatch(id, Interest::OUT, &self.selector);
        self.readable.retain(|ready| ready.token != id.0 as u64);
    }

    #[inline]
    pub fn fd(&self, id: SocketId) -> BorrowedFd<'_> {
        self.table[id.0].fd.as_fd()
    }

    /// Stops listening to a socket.
    pub fn pause(&mut self, id: SocketId) {
        let socket = &mut self.table[id.0];
        socket.state = State::Paused;
        socket.unwatch(id, Interest::IN, &self.selector);
        self.hot.retain(|hot| *hot != id);
    }

    /// Listens to a paused socket again.
    pub fn resume(&mut self, id: SocketId) {
        if self.table[id.0].state == State::Paused {
            self.heat(id);
            // One that cannot be watched stays hot, and is read all the same.
            let _ = self.cool(self.hot.len() - 1);
        }
    }

    fn heat(&mut self, id: SocketId) {
        let socket = &mut self.table[id.0];
        // In the set, each arrival would cost the kernel a wake-up of it.
        socket.unwatch(id, Interest::IN, &self.selector);
        (socket.state, socket.active_at) = (State::Hot, self.ticks);
        self.hot.push(id);
    }

    fn cool(&mut self, index: usize) -> Result<()> {
        let id = self.hot[index];
        let socket = &mut self.table[id.0];
        socket.watch(id, Interest::IN, &self.selector)?;
        socket.state = State::Watched;
        self.hot.swap_remove(index);
        Ok(())
    }

    /// The hot socket at `index`, while there are so many.
    #[inline]
    pub fn hot(&self, index: usize) -> Option<Owner> {
        self.hot.get(index).map(|id| self.table[id.0].owner)
    }

    #[inline]
    pub fn note_arrival(&mut self, id: SocketId) {
        let socket = &mut self.table[id.0];
        let unbroken = self.ticks.wrapping_sub(socket.active_at) < PAUSE;
        socket.streak = if unbroken { socket.streak.saturating_add(1) } else { 1 };
        socket.active_at = self.ticks;
        if socket.state == State::Watched
            && socket.streak >= HOT_STREAK
            && self.hot.len() < MOST_HOT
        {
            self.heat(id);
        }
    }

    /// The sockets that are ready, if the poller's selector says that any is. They go to `tick`.
    pub fn collect(&mut self, outer: &[Ready]) -> Vec<Ready> {
        let mut found = std::mem::take(&mut self.found);
        if outer.iter().any(|ready| ready.token == TOKEN) {
            self.selector.collect(&mut found);
        }
        found
    }

    /// Keeps what the selector found for the next poll, and gives it the hot sockets that have
    /// fallen quiet.
    pub fn tick(&mut self, mut found: Vec<Ready>) {
        if self.readable.is_empty() {
            self.readable
                .extend(found.iter().filter(|ready| self.table.contains(ready.token as usize)));
        }
        found.clear();
        self.found = found;
        self.ticks = self.ticks.wrapping_add(1);
        for index in (0..self.hot.len()).rev() {
            if self.ticks.wrapping_sub(self.table[self.hot[index].0].active_at) >= PAUSE {
                let _ = self.cool(index);
            }
        }
    }

    /// Gives every hot socket back to the selector, which can wake a sleeper.
    pub fn arm(&mut self) -> Result<()> {
        self.ticks = self.ticks.wrapping_add(PAUSE);
        (0..self.hot.len()).rev().try_for_each(|index| self.cool(index))
    }

    /// Starts a poll: finds the quiet sockets that have input, if it is their turn.
    #[inline]
    pub fn select(&mut self) {
        self.polls = self.polls.wrapping_add(1);
        let is_due = self.hot.is_empty() || self.polls.is_multiple_of(SELECT_EVERY);
        if is_due && self.readable.is_empty() && self.table.len() > self.hot.len() {
            self.selector.collect(&mut self.readable);
        }
    }

    #[inline]
    pub fn next_readable(&mut self) -> Option<Owner> {
        loop {
            let ready = self.readable.pop()?;
            if let Some(socket) = self.table.get(ready.token as usize)
                && socket.state == State::Watched
                && ready.flags.intersects(Interest::IN | ENDED)
            {
                return Some(socket.owner);
            }
        }
    }

    /// Writes what each socket takes without waiting, and sets each message's outcome.
    ///
    /// # Safety
    /// As for [`Message::send`].
    #[inline]
    pub unsafe fn send(&mut self, messages: &mut [Message]) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.batches && messages.len() > 1 {
                true => engine::send_batch(messages),
                false => messages.iter_mut().for_each(|message| message.send()),
            }
        }
    }

    /// Asks the selector to say once when the socket takes bytes again. False if it cannot.
    pub fn await_room(&mut self, id: SocketId) -> bool {
        let socket = &mut self.table[id.0];
        socket.interest.contains(Interest::OUT)
            || socket.watch(id, Interest::OUT, &self.selector).is_ok()
    }

    /// Whose socket has room, if that is what the selector says.
    pub fn has_room(&mut self, ready: &Ready) -> Option<Owner> {
        let id = SocketId(ready.token as usize);
        let socket = self.table.get_mut(id.0)?;
        let awaited = socket.interest.contains(Interest::OUT);
        (awaited && ready.flags.intersects(Interest::OUT | ENDED)).then(|| {
            socket.unwatch(id, Interest::OUT, &self.selector);
            socket.owner
        })
    }
}
