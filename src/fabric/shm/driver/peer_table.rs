//! The other drivers that this one knows, and the socket on which new ones connect.

use super::super::{
    control::{self, Message},
    peer::Peer,
};
use crate::{
    Error, ErrorKind, Result,
    address::Gid,
    fabric::{Descriptor, Interest, Selector},
};
use rustix::{
    event::{EventfdFlags, eventfd},
    io::Errno,
    net::SocketType,
};
use slab::Slab;
use std::{
    collections::BTreeMap,
    ops::{Index, IndexMut},
    os::fd::OwnedFd,
    time::Instant,
};

pub(super) const LISTENER: u64 = 1 << 56;

pub(super) const UNIDENTIFIED: u64 = 2 << 56;

pub(super) const INBOUND: u64 = 3 << 56;

pub(super) const OUTBOUND: u64 = 4 << 56;

pub(super) const INDEX: u64 = (1 << 56) - 1;

pub(super) struct Peers {
    pub listener: Descriptor,
    /// Closed to make room for a caller, who is then told that descriptors have run out.
    pub spare: Option<OwnedFd>,
    /// Callers that have not said hello, oldest first.
    pub unidentified: BTreeMap<u64, Descriptor>,
    pub callers: u64,
    pub known: Slab<Peer>,
    /// Those that are not lost.
    pub by_gid: BTreeMap<Gid, usize>,
    pub retry_at: Option<Instant>,
}

impl Peers {
    pub fn new(name: &str, selector: &Selector) -> Result<Self> {
        let listener = control::bind(name, SocketType::SEQPACKET)
            .map_err(|cause| Error::os("listen for shm peers", cause))?;
        selector.add(&listener, LISTENER, Interest::IN)?;
        let spare = Some(spare().map_err(|cause| Error::os("listen for shm peers", cause))?);
        let (unidentified, known, by_gid) = Default::default();
        Ok(Self { listener, spare, unidentified, callers: 0, known, by_gid, retry_at: None })
    }

    /// Takes one caller and says why it cannot be served.
    pub fn turn_away_caller(&mut self) {
        self.spare = None;
        if let Ok(Some(socket)) = control::accept(&self.listener) {
            say_exhausted(&socket);
        }
        self.spare = spare().ok();
    }

    /// The error for a peer that has said that either end ran out.
    #[cold]
    pub fn exhaustion_of(&self, index: usize) -> Option<Error> {
        let channel = self[index].channel.as_ref()?;
        let theirs = channel.was_told(Message::Exhausted).then(exhausted);
        theirs.or_else(|| channel.was_told(Message::TurnedAway).then(turned_away))
    }

    pub fn why_gone(&self, index: usize) -> Error {
        self.exhaustion_of(index).unwrap_or_else(gone)
    }

    pub fn find_or_add(&mut self, gid: Gid) -> usize {
        *self.by_gid.entry(gid).or_insert_with(|| self.known.insert(Peer::new(gid)))
    }
}

impl Index<usize> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, index: usize) -> &Peer {
        &self.known[index]
    }
}

impl IndexMut<usize> for Peers {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Peer {
        &mut self.known[index]
    }
}

pub(super) fn gone() -> Error {
    let message = "the peer is gone: its process has ended, or closed its device";
    Error::new(ErrorKind::PeerLost, message)
}

pub(super) fn exhausted() -> Error {
    let message = "the peer has run out of descriptors or memory. Raise its limit (`ulimit -n`)";
    Error::new(ErrorKind::PeerLost, message)
}

fn turned_away() -> Error {
    let message = "the peer has given up: this process was out of descriptors or memory when it \
                   called. Raise the limit (`ulimit -n`)";
    Error::new(ErrorKind::OutOfResources, message)
}

pub(super) fn say_exhausted(socket: &Descriptor) {
    // A peer that is gone needs no reason.
    let _ = Message::Exhausted.send(socket, &[]);
}

pub(super) fn spare() -> Result<OwnedFd, Errno> {
    eventfd(0, EventfdFlags::CLOEXEC)
}
