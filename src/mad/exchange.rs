//! Sorts what arrives: each response to its request, and the rest into a bounded backlog.
//!
//! This runs in the poller's turn, so a backlog that nobody reads holds up no response.

use super::{Class, Header, Mad, Method, TransactionId};
use crate::{
    Error, ErrorKind, Result,
    address::QueuePairAddress,
    fabric::Completion,
    poller::{Flow, Io, Owner, OwnerId, QueueEvent, WaitList, WaitQueue},
    qp::{QueuePair, Staged},
    queue::{Ud, unwrap_arrival},
};
use slab::Slab;
use std::{collections::VecDeque, ops::Deref};

/// The low bits of a transaction id are its place in the slab, and the rest count up.
const PLACE_BITS: u32 = 16;

/// A MAD that answers no request of this agent's, and which it derefs to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Received {
    mad: Mad,
    source: QueuePairAddress,
}

impl Received {
    /// The queue pair that sent it.
    pub fn source(&self) -> &QueuePairAddress {
        &self.source
    }
}

impl Deref for Received {
    type Target = Mad;

    fn deref(&self) -> &Mad {
        &self.mad
    }
}

/// What an agent has sent again, and what it has dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MadCounters {
    /// Requests that were sent again.
    pub retries: u64,
    /// Datagrams that were not MADs.
    pub malformed: u64,
    /// Responses for which no request waited: late ones, duplicates and strays.
    pub unmatched: u64,
    /// Unsolicited MADs that found the backlog full.
    pub overflowed: u64,
}

struct Transaction {
    /// What the response carries.
    awaited: (TransactionId, Class, Method),
    response: Option<Mad>,
    waiters: WaitList,
}

pub(super) struct Exchange {
    id: OwnerId,
    pub qp: QueuePair,
    senders: WaitQueue,
    transactions: Slab<Transaction>,
    max_transactions: usize,
    serial: u64,
    room_waiters: WaitList,
    backlog: VecDeque<Received>,
    max_backlog: usize,
    readers: WaitList,
    pub counters: MadCounters,
    /// The agent's handles are gone, and the queue pair goes with them.
    closed: bool,
}

impl Exchange {
    /// A random `serial` keeps responses to an earlier process from matching.
    pub fn new(
        id: OwnerId,
        qp: QueuePair,
        max_transactions: usize,
        max_backlog: usize,
        serial: u64,
    ) -> Self {
        Self {
            id,
            qp,
            senders: WaitQueue::default(),
            transactions: Slab::new(),
            max_transactions,
            serial,
            room_waiters: WaitList::default(),
            backlog: VecDeque::new(),
            max_backlog,
            readers: WaitList::default(),
            counters: MadCounters::default(),
            closed: false,
        }
    }

    /// Starts waiting for a response of this class and method, as soon as there is room.
    pub fn begin(&mut self, io: &mut Io, class: Class, method: Method) -> Option<TransactionId> {
        if self.transactions.len() >= self.max_transactions && self.qp.failure().is_none() {
            io.waiters.register(&mut self.room_waiters);
            return None;
        }
        self.serial = self.serial.wrapping_add(1);
        let entry = self.transactions.vacant_entry();
        let id = TransactionId::new(self.serial << PLACE_BITS | entry.key() as u64);
        let awaited = (id, class, method);
        entry.insert(Transaction { awaited, response: None, waiters: WaitList::default() });
        Some(id)
    }

    pub fn take_response(&mut self, io: &mut Io, id: TransactionId) -> Option<Result<Mad>> {
        let transaction = &mut self.transactions[place_of(id)];
        // It stays, so that a duplicate still counts as one.
        let outcome =
            transaction.response.clone().map(Ok).or_else(|| self.qp.failure().cloned().map(Err));
        if outcome.is_none() {
            io.waiters.register(&mut transaction.waiters);
        }
        outcome
    }

    pub fn end(&mut self, io: &mut Io, id: TransactionId) {
        self.transactions.remove(place_of(id));
        io.waiters.notify(&mut self.room_waiters);
    }

    pub fn take_incoming(&mut self, io: &mut Io) -> Option<Result<Received>> {
        let outcome =
            self.backlog.pop_front().map(Ok).or_else(|| self.qp.failure().cloned().map(Err));
        if outcome.is_none() {
            io.waiters.register(&mut self.readers);
        }
        outcome
    }

    pub fn close(&mut self, io: &mut Io) {
        self.closed = true;
        self.qp.fail(io, Error::new(ErrorKind::Closed, "the agent was closed"));
        self.update(io);
    }

    /// Posts a datagram, and gives the mark for [`Self::sent`].
    pub fn send(&mut self, io: &mut Io, datagram: impl Staged) -> Result<u64> {
        self.qp.send(io, datagram)?;
        self.qp.ring_doorbell(io);
        self.update(io);
        Ok(self.qp.sends.queued())
    }

    pub fn sent(&mut self, io: &mut Io, mark: u64) -> Option<Result<()>> {
        io.waiters.register_for(&mut self.senders, mark);
        (self.qp.sends.succeeded() >= mark)
            .then_some(Ok(()))
            .or_else(|| self.qp.failure().cloned().map(Err))
    }

    fn update(&mut self, io: &mut Io) {
        while let Some(arrival) = self.qp.next_arrival(io) {
            let datagram = unwrap_arrival::<Ud>(arrival, &self.qp.address());
            match Mad::decode(&datagram) {
                Some(mad) => self.sort(io, mad, *datagram.source()),
                None => self.counters.malformed += 1,
            }
        }
        io.waiters.notify_up_to(&mut self.senders, self.qp.sends.succeeded());
        if self.qp.failure().is_some() {
            io.waiters.notify_up_to(&mut self.senders, u64::MAX);
            io.waiters.notify(&mut self.readers);
            io.waiters.notify(&mut self.room_waiters);
            self.transactions.iter_mut().for_each(|(_, open)| io.waiters.notify(&mut open.waiters));
        }
        if self.closed && self.qp.stopped().is_some() {
            io.run_soon(self.id);
        }
    }

    fn sort(&mut self, io: &mut Io, mad: Mad, source: QueuePairAddress) {
        let Header { transaction_id, class, method, .. } = mad.header;
        if method.is_response() {
            match self.transactions.get_mut(place_of(transaction_id)) {
                Some(Transaction { awaited, response: response @ None, waiters })
                    if *awaited == (transaction_id, class, method) =>
                {
                    *response = Some(mad);
                    io.waiters.notify(waiters);
                }
                _ => self.counters.unmatched += 1,
            }
        } else if self.backlog.len() < self.max_backlog {
            self.backlog.push_back(Received { mad, source });
            io.waiters.notify(&mut self.readers);
        } else {
            self.counters.overflowed += 1;
        }
    }
}

fn place_of(id: TransactionId) -> usize {
    (id.get() % (1 << PLACE_BITS)) as usize
}

impl Owner for Exchange {
    fn complete(&mut self, io: &mut Io, _: u32, completions: &[Completion]) -> usize {
        let count = self.qp.complete(io, completions);
        self.update(io);
        count
    }

    fn on_event(&mut self, io: &mut Io, _: u32, event: QueueEvent) {
        self.qp.on_event(io, event);
        self.update(io);
    }

    fn run(&mut self, io: &mut Io) -> Flow {
        self.qp.destroy(io);
        Flow::Finished
    }

    unsafe fn abort(&mut self, cause: &Error) {
        // SAFETY: the caller's promise.
        unsafe { self.qp.abort(cause) };
    }
}
