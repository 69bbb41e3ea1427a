//! What the clones of a client share, and who reads its replies.
//!
//! A call that waits alone, or is the last of a batch to run, reads the connection itself and so spins
//! or sleeps as any future does. The others only leave their wakers. But any future may be left
//! unpolled, so while there are such calls a *reader* listens too: a waker with no task, which hands
//! out the replies on whichever thread wakes it.

use super::table::{Entry, Table};
use crate::{
    Connection,
    connection::{Departure, Locked},
    poller::{Listening, PollerRef, Waiting},
    proto::call::Hello,
    sync::{Mutex, Process},
};
use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Wake, Waker},
    time::{Duration, Instant},
};

/// The reader takes so many batches at most, and then leaves the thread that it has borrowed.
const MOST_BATCHES: usize = 8;

/// Fewer requests than this are not worth a frame of their own while others are coming.
const LEAST_PACK: usize = 16;

/// What one clone of a client and its calls share. With a count for each clone, the calls of tasks on
/// several threads do not fight over one cache line.
#[derive(Clone)]
pub(super) struct Handle {
    pub shared: Arc<Shared>,
    pub timeout: Option<Duration>,
}

/// How a call waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// It drives the poller for itself alone.
    Driver,
    /// Likewise for others too, whose tasks must get to run.
    SharedDriver,
    Follower,
    /// Likewise, once it has started the reader.
    Uncovered,
}

impl Role {
    #[inline]
    pub fn drives(self) -> bool {
        matches!(self, Self::Driver | Self::SharedDriver)
    }
}

pub(super) struct Shared {
    /// It is locked after the poller.
    pub state: Mutex<State>,
    /// `None` while the reader runs.
    listening: Mutex<Option<Waiting<Arc<PollerRef>>>>,
    /// How often the reader was asked to run. Whoever takes this from 0 runs it.
    requests: AtomicUsize,
    reader: Waker,
    pub process: Process,
    pub connection: Connection,
}

#[derive(Default)]
pub(super) struct State {
    pub table: Table,
    /// If the reader listens, the time at which it wakes by itself.
    reader_wakes: Option<Option<Instant>>,
    /// Nothing but futures turns the poller, so each call must.
    pub is_unbacked: bool,
    /// The call that last left the reading to others.
    last_follower: u32,
    /// The requests that wait in a pack for company.
    held_back: usize,
}

impl State {
    /// That of a call which has no outcome.
    #[inline]
    pub fn role_of(&mut self, key: u32, deadline: Option<Instant>) -> Role {
        let table = &mut self.table;
        if (table.woken == 0 && *table.driver.get_or_insert(key) == key) || self.is_unbacked {
            return if table.len() == 1 { Role::Driver } else { Role::SharedDriver };
        }
        self.last_follower = key;
        if self.is_covered(deadline) { Role::Follower } else { Role::Uncovered }
    }

    /// That of a request which is about to be sent.
    #[inline]
    pub fn next_departure(&mut self, role: Role) -> Departure {
        // With half of the calls on their way, the server works while this end deals with the others.
        let is_half = self.held_back + 1 >= LEAST_PACK.max(self.table.len() / 2);
        let departure = match self.table.woken {
            1.. if !is_half => Departure::Later,
            0 if !role.drives() => Departure::Unknown,
            _ => Departure::Now,
        };
        self.held_back = if departure == Departure::Later { self.held_back + 1 } else { 0 };
        departure
    }

    /// The call to wake if nobody else is coming to drive the poller.
    #[inline]
    pub fn successor(&mut self) -> Option<&mut Entry> {
        let is_vacant = self.table.woken == 0 && self.table.driver.is_none();
        is_vacant.then(|| self.table.entry(self.last_follower))
    }

    /// Whether a call with this deadline can rely on the reader as it is.
    #[inline]
    pub fn is_covered(&self, deadline: Option<Instant>) -> bool {
        let is_in_time =
            |wakes: Option<_>| deadline.is_none() || (wakes.is_some() && wakes <= deadline);
        self.reader_wakes.is_some_and(is_in_time)
    }

    fn listen(&mut self, connection: &mut Locked<'_, '_>, batches: &mut usize) -> Listening {
        self.reader_wakes = None;
        while self.table.expects_more() {
            let Some(left) = batches.checked_sub(1) else { return Listening::NextTurn };
            *batches = left;
            if !self.table.receive(connection, None) {
                self.reader_wakes = Some(self.table.next_deadline());
                return Listening::On;
            }
        }
        Listening::Off
    }
}

struct Reader(Weak<Shared>);

impl Wake for Reader {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().into_iter().for_each(|shared| shared.run_reader());
    }
}

impl Shared {
    pub fn new(connection: Connection) -> Arc<Self> {
        let poller = connection.device().poller().0.clone();
        let mut state =
            State { is_unbacked: poller.inspect(|core| core.is_unbacked()), ..State::default() };
        connection.with_lock(|locked| {
            if let Err(error) =
                locked.send(&mut Some(()), &&Hello::Client.encode()[..], Departure::Now)
            {
                state.table.end(locked, error);
            }
        });
        let shared = Arc::new_cyclic(|this| Self {
            state: Mutex::new(state),
            listening: Mutex::new(Some(Waiting::in_background(poller))),
            requests: AtomicUsize::new(0),
            reader: Arc::new(Reader(this.clone())).into(),
            process: Process::current(),
            connection,
        });
        shared.run_reader();
        shared
    }

    /// Hands out what has arrived, and listens for more if any is expected. Calls that come
    /// meanwhile, from other threads or from within, leave it to the first.
    #[inline(never)]
    pub fn run_reader(&self) {
        if self.requests.fetch_add(1, Ordering::AcqRel) > 0 {
            return;
        }
        let (mut served, mut batches) = (1, MOST_BATCHES);
        while served > 0 {
            let taken = self.listening.lock().take();
            if let Some(mut waiting) = taken {
                while self.connection.listen_with_lock(&mut waiting, &self.reader, |locked| {
                    self.state.lock().listen(locked, &mut batches)
                }) {}
                *self.listening.lock() = Some(waiting);
            }
            served = self.requests.fetch_sub(served, Ordering::AcqRel) - served;
            // If the next turn has come already, there must be progress.
            batches = batches.max(usize::from(served > 0));
        }
    }
}
