//! The state of one queue pair.

use super::super::{
    backlog::Backlog,
    control::{Pairing, Role},
    groups::{Destination, Membership},
    segment::Half,
};
use crate::{address::QueuePairAddress, fabric::TransportKind};
use std::{collections::BTreeMap, time::Duration};

#[derive(Default)]
pub(super) struct Datagrams {
    pub backlog: Backlog,
    pub outgoing: BTreeMap<Destination, usize>,
    pub incoming: Vec<usize>,
    /// The last entry of `outgoing` that was used.
    pub recent: Option<(Destination, usize)>,
    /// Links with records that are not published yet.
    pub written: Vec<usize>,
}

impl Datagrams {
    pub fn links(&self) -> Vec<usize> {
        self.outgoing.values().chain(&self.incoming).copied().collect()
    }

    pub fn forget(&mut self, link: usize, destination: Destination) {
        if self.outgoing.get(&destination) == Some(&link) {
            self.outgoing.remove(&destination);
        }
        self.incoming.retain(|&other| other != link);
        self.written.retain(|&other| other != link);
        self.recent = None;
    }
}

pub(super) struct Queue {
    pub address: QueuePairAddress,
    pub transport: TransportKind,
    /// Its index in the driver's table of receive queues.
    pub receives: usize,
    pub stopped: bool,
    /// The link of a connected queue pair.
    pub link: Option<usize>,
    pub datagrams: Datagrams,
    pub groups: Vec<Membership>,
    /// Offers that came before it was connected.
    pub offers: Vec<Offer>,
    pub rnr_retries: u8,
    pub rnr_delay: Duration,
}

/// A peer's half of a link.
pub(super) struct Offer {
    pub peer: usize,
    /// As this end sees it.
    pub pairing: Pairing,
    pub half: Half,
    pub slot: u32,
    pub rnr_delay: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    /// Messages that the peer counts as sent are delivered first.
    Orderly,
    /// Likewise, but a send has failed, so those after it cannot succeed.
    AfterFailure,
    /// The next message was too large for its receive.
    Refusing,
    /// Posted memory is not touched again.
    Abrupt,
}

impl Queue {
    pub fn connected_role(&self) -> Option<Role> {
        match self.transport {
            TransportKind::ReliableConnected => Some(Role::Reliable),
            TransportKind::UnreliableConnected => Some(Role::Unreliable),
            TransportKind::UnreliableDatagram => None,
        }
    }
}
