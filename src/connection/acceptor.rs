//! The connections of one listener that have not been accepted, on whichever pollers they are.

use super::{
    greeter::refuse,
    handle::{Handle, Unclaimed},
    owner::Connections,
    settings::Settings,
};
use crate::{
    Device,
    buffers::Wakeup,
    defer,
    fabric::tcp::Socket,
    proto::connection::{Hello, Refusal},
    sync::Mutex,
};
use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

#[derive(Default)]
struct Backlog {
    /// Those whose handshakes are under way, by their numbers and so oldest first.
    pending: BTreeMap<u64, Unclaimed>,
    ready: VecDeque<Unclaimed>,
    last: u64,
}

pub(super) struct Acceptor {
    pub device: Device,
    settings: Arc<Settings>,
    /// Those of the runtime in which it began to listen.
    workers: usize,
    /// That of the device's own poller, on which `accept` waits.
    wakeup: Arc<Wakeup>,
    /// It is locked after a poller, so nothing in it may be dropped under its lock.
    backlog: Mutex<Backlog>,
}

impl Acceptor {
    pub fn new(device: Device, settings: Arc<Settings>, workers: usize) -> Self {
        let wakeup = device.poller().0.inspect(|core| core.io.wakeup());
        Self { device, settings, workers, wakeup, backlog: Mutex::default() }
    }

    pub fn next(&self) -> Option<Unclaimed> {
        self.backlog.lock().ready.pop_front()
    }

    /// Makes a session for a caller that has said `hello`.
    pub fn admit(self: &Arc<Self>, socket: Socket, hello: Hello) {
        let mut socket = Some(socket);
        if let (Err(refusal), Some(socket)) = (self.try_admit(&mut socket, &hello), socket) {
            crate::log::warn!(peer = ?socket.addresses().peer, %refusal, "refused a connection");
            refuse(&socket, refusal);
        }
    }

    fn try_admit(
        self: &Arc<Self>,
        socket: &mut Option<Socket>,
        hello: &Hello,
    ) -> Result<(), Refusal> {
        if self.settings.fabrics.and(hello.fabrics).is_empty() {
            return Err(Refusal::Fabrics(self.settings.fabrics));
        }
        let (number, oldest) = {
            let Backlog { pending, ready, last } = &mut *self.backlog.lock();
            *last += 1;
            // Peers that stay silent must not keep others out: the oldest makes way.
            let is_full = pending.len() + ready.len() >= self.settings.backlog;
            (*last, is_full.then(|| pending.pop_first().ok_or(Refusal::BacklogFull)).transpose()?)
        };
        drop(oldest);
        let this = Arc::downgrade(self);
        let on_settled = Box::new(move |is_established| {
            defer::until_unlocked(move || {
                _ = this.upgrade().map(|it| it.settle(number, is_established))
            });
        });
        let device = self.device.next_shard(self.workers);
        let added = device.poller().0.with(|core| {
            let owner = core.singleton_on_any_member(Connections::new)?;
            let (connections, io) = core.owner(owner);
            let index = connections.accept(io, self.settings.clone(), socket, hello, on_settled)?;
            let session = Unclaimed::new(Handle { device: device.clone(), owner, index });
            self.backlog.lock().pending.insert(number, session);
            Ok(())
        });
        added.map_err(|error: crate::Error| {
            crate::log::warn!(%error, "cannot accept a connection");
            Refusal::OutOfResources
        })
    }

    fn settle(&self, number: u64, is_established: bool) {
        let mut backlog = self.backlog.lock();
        let mut session = backlog.pending.remove(&number);
        backlog.ready.extend(session.take_if(|_| is_established));
        drop(backlog);
        self.wakeup.raise();
    }
}
