//! The engine for systems without io_uring: an epoll set inside the poller's own.

use super::{Delivery, Engine, Notice, SocketId, WatchId};
use crate::{
    Result,
    fabric::{Interest, Ready, Selector},
};
use slab::Slab;
use std::os::fd::BorrowedFd;

pub(super) struct Epoll {
    set: Selector,
    sockets: Slab<SocketId>,
    ready: Vec<Ready>,
}

impl Epoll {
    pub fn new(outer: &Selector, token: u64) -> Result<Self> {
        let set = Selector::new()?;
        outer.add(&set, token, Interest::IN)?;
        Ok(Self { set, sockets: Slab::new(), ready: Vec::with_capacity(64) })
    }
}

impl Engine for Epoll {
    fn watch(&mut self, fd: BorrowedFd<'_>, socket: SocketId, _: Delivery) -> Result<WatchId> {
        self.set.add(fd, self.sockets.vacant_key() as u64, Interest::IN)?;
        Ok(WatchId(self.sockets.insert(socket)))
    }

    fn release(&mut self, fd: BorrowedFd<'_>, watch: WatchId) -> bool {
        self.forget(fd, watch);
        true
    }

    fn forget(&mut self, fd: BorrowedFd<'_>, watch: WatchId) {
        self.set.remove(fd);
        self.sockets.remove(watch.0);
        self.ready.retain(|ready| ready.token != watch.0 as u64);
    }

    fn gather(&mut self) -> bool {
        if !self.sockets.is_empty() {
            self.set.collect(&mut self.ready);
        }
        false
    }

    fn next(&mut self) -> Option<(SocketId, Notice<'_>)> {
        let ready = self.ready.pop()?;
        Some((self.sockets[ready.token as usize], Notice::Readable))
    }
}
