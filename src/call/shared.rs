//! What the clones of a client share, and who reads its replies.
//!
//! A call that waits alone, or is the last of a batch to run, reads the connection itself and so spins
//! or sleeps as any future does. The others only leave their wakers. But any future may be left
//! unpolled, so while there are such calls a *reader* listens too: a waker with no task, which hands
//! out the replies on whichever thread wakes it.

use super::table::Table;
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
    time::Instant,
};

/// The reader takes so many batches at most, and then leaves the thread that it has borrowed.
const MOST_BATCHES: usize = 8;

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
    pub last_follower: usize,
    /// The requests that wait in a pack for company.
    pub held_back: usize,
}

impl State {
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
            if let Err(error) = locked.send((), &Hello::Client.encode(), Departure::Now) {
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
