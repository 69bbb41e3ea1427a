//! The TCP sockets that owners have the poller watch.
//!
//! They are edge-triggered, so an owner remembers that one is ready until a call on it finds nothing.
//! While the poller spins, one that keeps receiving is *hot*: it is read in every turn, and is out
//! of the selector, which would cost the sender's kernel a wake-up for each message.

use super::{schedule::OwnerId, table::Target};
use crate::{
    Result,
    fabric::{Interest, Ready, Selector, tcp::Socket},
};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// Marks a selector's token as a socket's. No driver's has it.
const SOCKET: u64 = 1 << 62;
const INTEREST: Interest =
    Interest::IN.union(Interest::OUT).union(Interest::RDHUP).union(Interest::ET);
/// So many arrivals in a row on one socket, with no sleep between them, make it hot.
const HOT_STREAK: u8 = 4;
/// Sockets count as busy for this long after an arrival.
const BUSY: Duration = Duration::from_millis(4);

pub(crate) struct Sockets {
    selector: Arc<Selector>,
    /// How many of them messages or handshakes are awaited on. Others can wait half a millisecond.
    pub urgent: usize,
    /// What the selector has found, and no owner has been told yet.
    pub(super) ready: Vec<(Target, Interest)>,
    pub(super) hot: Option<(Arc<Socket>, Target)>,
    /// The poller has spun on them since it last slept.
    pub(super) is_spinning: bool,
    /// The futures that were woken for several sockets each take a turn. Those turns need not look again.
    pub(super) unserved: usize,
    last_arrival: Instant,
    /// The token of the last arrival, and how many in a row had it.
    streak: (u64, u8),
}

fn token_of(Target { owner, token }: Target) -> u64 {
    SOCKET | u64::from(owner.0) << 32 | u64::from(token)
}

impl Sockets {
    pub(super) fn new(selector: Arc<Selector>) -> Self {
        let (urgent, ready, hot, is_spinning, unserved, streak) = Default::default();
        Self {
            selector,
            urgent,
            ready,
            hot,
            is_spinning,
            unserved,
            last_arrival: Instant::now(),
            streak,
        }
    }

    pub fn watch(&mut self, socket: &Socket, target: Target) -> Result<()> {
        self.selector.add(socket, token_of(target), INTEREST)
    }

    /// Call it before closing `socket`. Its target may still be told that it is ready.
    pub fn unwatch(&mut self, socket: &Socket) {
        if self.hot.take_if(|(hot, _)| std::ptr::eq(&**hot, socket)).is_none() {
            self.selector.remove(socket);
        }
    }

    #[inline]
    pub fn note_arrival(&mut self, socket: &Arc<Socket>, target: Target, now: Instant) {
        let (token, count) = (token_of(target), self.streak.1.saturating_add(1));
        self.streak = (token, if self.streak.0 == token && self.is_spinning { count } else { 1 });
        self.last_arrival = now;
        if self.streak.1 >= HOT_STREAK && self.hot.is_none() {
            self.selector.remove(socket);
            self.hot = Some((socket.clone(), target));
        }
    }

    pub(super) fn are_busy(&self, now: Instant) -> bool {
        now.saturating_duration_since(self.last_arrival) < BUSY
    }

    /// Gives the hot socket back to the selector, and says whether there was one.
    pub(super) fn cool(&mut self) -> Result<bool> {
        self.is_spinning = false;
        let Some((socket, target)) = &self.hot else { return Ok(false) };
        self.selector.add(socket, token_of(*target), INTEREST)?;
        self.hot = None;
        Ok(true)
    }

    /// Takes what is a socket's out of `ready`.
    pub(super) fn claim(&mut self, ready: &mut Vec<Ready>) {
        ready.retain(|&Ready { token, flags }| {
            let is_socket = token >> 62 == SOCKET >> 62;
            let owner = OwnerId(((token ^ SOCKET) >> 32) as u32);
            self.ready.extend(is_socket.then_some((Target { owner, token: token as u32 }, flags)));
            !is_socket
        });
    }
}
