//! Sorts what arrives: each response to its request, and the rest into a bounded backlog.
//!
//! This runs in the poller's turn, so a backlog that nobody reads holds up no response.

use super::{Class, Header, Mad, Method, TransactionId};
use crate::{
    Error, Result,
    address::QueuePairAddress,
    poller::{Agent, AgentKey, Engine, Flow, QueueKey, WaitList},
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
    agent: AgentKey,
    queue: QueueKey,
    local: QueuePairAddress,
    transactions: Slab<Transaction>,
    max_transactions: usize,
    serial: u64,
    room_waiters: WaitList,
    backlog: VecDeque<Received>,
    max_backlog: usize,
    readers: WaitList,
    failure: Option<Error>,
    pub counters: MadCounters,
    /// The agent's handles are gone, and the queue pair goes with them.
    closed: bool,
}

impl Exchange {
    /// A random `serial` keeps responses to an earlier process from matching.
    pub fn new(
        agent: AgentKey,
        queue: QueueKey,
        local: QueuePairAddress,
        max_transactions: usize,
        max_backlog: usize,
        serial: u64,
    ) -> Self {
        Self {
            agent,
            queue,
            local,
            transactions: Slab::new(),
            max_transactions,
            serial,
            room_waiters: WaitList::default(),
            backlog: VecDeque::new(),
            max_backlog,
            readers: WaitList::default(),
            failure: None,
            counters: MadCounters::default(),
            closed: false,
        }
    }

    /// Starts waiting for a response of this class and method, as soon as there is room.
    pub fn begin(
        &mut self,
        engine: &mut Engine,
        class: Class,
        method: Method,
    ) -> Option<TransactionId> {
        if self.transactions.len() >= self.max_transactions && engine.aborted().is_none() {
            engine.enlist(&mut self.room_waiters);
            return None;
        }
        self.serial = self.serial.wrapping_add(1);
        let entry = self.transactions.vacant_entry();
        let id = TransactionId::new(self.serial << PLACE_BITS | entry.key() as u64);
        let awaited = (id, class, method);
        entry.insert(Transaction { awaited, response: None, waiters: WaitList::default() });
        Some(id)
    }

    pub fn take_response(&mut self, engine: &mut Engine, id: TransactionId) -> Option<Result<Mad>> {
        let transaction = &mut self.transactions[place_of(id)];
        let outcome = transaction.response.take().map(Ok).or_else(|| self.failure.clone().map(Err));
        if outcome.is_none() {
            engine.enlist(&mut transaction.waiters);
        }
        outcome
    }

    pub fn end(&mut self, engine: &mut Engine, id: TransactionId) {
        self.transactions.remove(place_of(id));
        engine.notify(&mut self.room_waiters);
    }

    pub fn take_incoming(&mut self, engine: &mut Engine) -> Option<Result<Received>> {
        let outcome = self.backlog.pop_front().map(Ok).or_else(|| self.failure.clone().map(Err));
        if outcome.is_none() {
            engine.enlist(&mut self.readers);
        }
        outcome
    }

    pub fn close(&mut self, engine: &mut Engine) {
        self.closed = true;
        engine.wake_agent(self.agent);
    }

    fn sort(&mut self, engine: &mut Engine, mad: Mad, source: QueuePairAddress) {
        let Header { transaction_id, class, method, .. } = mad.header;
        if method.is_response() {
            match self.transactions.get_mut(place_of(transaction_id)) {
                Some(Transaction { awaited, response: response @ None, waiters })
                    if *awaited == (transaction_id, class, method) =>
                {
                    *response = Some(mad);
                    engine.notify(waiters);
                }
                _ => self.counters.unmatched += 1,
            }
        } else if self.backlog.len() < self.max_backlog {
            self.backlog.push_back(Received { mad, source });
            engine.notify(&mut self.readers);
        } else {
            self.counters.overflowed += 1;
        }
    }
}

fn place_of(id: TransactionId) -> usize {
    (id.get() % (1 << PLACE_BITS)) as usize
}

impl Agent for Exchange {
    fn run(&mut self, engine: &mut Engine) -> Flow {
        if self.closed {
            return Flow::Finished;
        }
        while engine.next_news(self.agent).is_some() {}
        while let Some(arrival) = engine.next_arrival(self.queue) {
            let datagram = unwrap_arrival::<Ud>(arrival, &self.local);
            match Mad::decode(&datagram) {
                Some(mad) => self.sort(engine, mad, *datagram.source()),
                None => self.counters.malformed += 1,
            }
        }
        self.failure = engine.failure(self.queue).cloned();
        if self.failure.is_some() {
            engine.notify(&mut self.readers);
            self.transactions.iter_mut().for_each(|(_, open)| engine.notify(&mut open.waiters));
        }
        Flow::Continue
    }

    fn abort(&mut self, cause: &Error) {
        self.failure = Some(cause.clone());
    }
}
