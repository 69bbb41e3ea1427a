//! Drives a software fabric through the seam, for tests of what the public API cannot arrange.

use super::PORT;
use crate::{
    Error,
    address::{Mtu, Psn, QKey, QueuePairAddress},
    fabric::*,
};
use rustix::event::{PollFd, PollFlags, Timespec};
use std::{
    collections::VecDeque,
    ptr::NonNull,
    sync::Arc,
    time::{Duration, Instant},
};

const PATH: Path = Path {
    service_level: 0,
    traffic_class: 0,
    path_bits: 0,
    hop_limit: 1,
    static_rate: 0,
    flow_label: 0,
};

#[cfg(test)]
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

pub fn spec(transport: TransportKind) -> QueueSpec {
    QueueSpec {
        transport,
        port: PORT,
        path: PATH,
        send_depth: 128,
        receive_depth: 128,
        send_segments: 2,
        receive_segments: 2,
        inline_limit: 0,
        shared_receives: None,
        is_mtu_agreed: false,
        confirms_delivery: false,
        is_exclusive: true,
        ece: None,
        completion_queues: CompletionQueues::Shared,
        psn: Psn::new(5),
        qkey: QKey::new(9),
        pkey: None,
        mtu: Mtu::MAX,
        max_reads: 1,
        ack_timeout: Duration::ZERO,
        retries: 7,
        rnr_delay: Duration::ZERO,
        rnr_retries: 7,
    }
}

pub trait Rigged: Fabric {
    type Driver: Driver;
    /// The size of the arena.
    const MEMORY: usize;

    fn open() -> Self;

    fn own_driver(&self, selector: Arc<Selector>) -> Self::Driver;
}

/// A device with one driver, one queue pair and one arena.
pub struct End<F: Rigged> {
    pub driver: F::Driver,
    pub fabric: F,
    pub queue: QueueId,
    pub address: QueuePairAddress,
    pub completions: VecDeque<Completion>,
    pub events: Vec<Event>,
    pub selector: Arc<Selector>,
    memory: Box<dyn Region>,
    routes: Vec<Arc<Route>>,
}

impl<F: Rigged> End<F> {
    /// The id of every receive.
    pub const RECEIVE: WorkId = WorkId(2);

    pub fn new(transport: TransportKind) -> Self {
        Self::on(F::open(), |_| spec(transport))
    }

    pub fn on(fabric: F, spec: impl FnOnce(&mut F::Driver) -> QueueSpec) -> Self {
        let selector = Arc::new(Selector::new().unwrap());
        let mut driver = fabric.own_driver(selector.clone());
        let spec = spec(&mut driver);
        let (queue, QueueGrant { address, .. }) = driver.create_queue(&spec).unwrap();
        let (memory, (completions, events, routes)) =
            (fabric.allocate(F::MEMORY).unwrap(), Default::default());
        Self { driver, fabric, queue, address, completions, events, selector, memory, routes }
    }

    /// Two connected ends. The second has not polled.
    pub fn pair(transport: TransportKind) -> (Self, Self) {
        let (mut first, mut second) = (Self::new(transport), Self::new(transport));
        first.driver.connect(first.queue, &second.address).unwrap();
        second.driver.connect(second.queue, &first.address).unwrap();
        first.turn();
        (first, second)
    }

    pub fn span(&self, at: usize, len: usize) -> Sge {
        assert!(at + len <= F::MEMORY);
        let address = (self.memory.start().as_ptr().expose_provenance() + at) as u64;
        Sge { address, len: len as u32, key: self.memory.key() }
    }

    pub fn fill(&mut self, at: usize, bytes: &[u8]) {
        // SAFETY: the span lies in the arena, and the tests have one thread.
        unsafe { self.span(at, bytes.len()).as_ptr().copy_from(bytes.as_ptr(), bytes.len()) }
    }

    pub fn bytes(&self, at: usize, len: usize) -> Vec<u8> {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts(self.span(at, len).as_ptr(), len) }.to_vec()
    }

    pub fn route_to(&mut self, to: QueuePairAddress) -> Verb {
        let target = RouteTarget { from: PORT, gid: to.gid, lid: to.lid, path: PATH };
        let route = Arc::new(self.fabric.route(&target).unwrap());
        self.routes.push(route.clone());
        Verb::SendTo { route: NonNull::from(&*route), number: to.number, qkey: to.qkey }
    }

    pub fn post(&mut self, verb: Verb, sges: &[Sge]) {
        self.post_as(WorkId(1), verb, sges);
    }

    pub fn post_as(&mut self, id: WorkId, verb: Verb, sges: &[Sge]) {
        let (len, segments) = (sges.iter().map(|sge| sge.len).sum(), sges.len() as u8);
        let request =
            SendRequest { len, segments, flags: SendRequest::SIGNALLED, immediate: 0, verb };
        // SAFETY: the tests keep their memory until its request has completed.
        let posted = unsafe { self.driver.post_sends(self.queue, id, &[request], sges) };
        if posted.unwrap() == Posted::Succeeded {
            self.completions.push_back(Completion { id, ..Completion::default() });
        }
    }

    pub fn receive(&mut self, at: usize, len: usize) {
        let request = ReceiveRequest { id: Self::RECEIVE, sge: self.span(at, len) };
        // SAFETY: the arena outlives the driver.
        unsafe { self.driver.post_receives(ReceiveTarget::Queue(self.queue), &[request]) }.unwrap();
    }

    fn ready(&self) -> Vec<Ready> {
        let mut ready = Vec::new();
        self.selector.collect(&mut ready);
        ready
    }

    pub fn is_woken(&self) -> bool {
        let mut polled = [PollFd::new(&*self.selector, PollFlags::IN)];
        rustix::event::poll(&mut polled, Some(&Timespec::default())) == Ok(1)
    }

    pub fn turn(&mut self) {
        self.driver.service(&self.ready(), Instant::now(), &mut self.events);
        let mut batch = [Completion::default(); 4];
        let polled = self.driver.poll(&mut batch, &mut self.events);
        self.completions.extend(&batch[..polled.completions]);
    }

    pub fn turn_until<T>(&mut self, mut found: impl FnMut(&mut Self) -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            self.turn();
            if let Some(found) = found(self) {
                return found;
            }
            assert!(start.elapsed() < Duration::from_secs(60), "only {:?}", self.events);
        }
    }

    pub fn completion(&mut self) -> Completion {
        self.turn_until(|end| end.completions.pop_front())
    }

    pub fn completion_with(&mut self, other: &mut Self) -> Completion {
        self.turn_until(|end| {
            other.turn();
            end.completions.pop_front()
        })
    }

    pub fn failure(&mut self) -> Error {
        self.turn_until(|end| match end.events.pop()? {
            Event::QueueFailed(_, error) => Some(error),
            other => panic!("{other:?}"),
        })
    }
}
