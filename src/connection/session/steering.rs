//! What a session knows of its peer and its paths, and needs only to get onto one.

use super::routes::Routes;
use crate::{
    Error,
    info::GidEntry,
    proto::connection::{Fabrics, Resume, Secret},
    qp::QueueSettings,
};
use std::{sync::Arc, time::Instant};

/// A path that a connection may move to: TCP, or the queue pairs in a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    Stream,
    Queue(u8),
}

/// How far a change of path has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Proposed,
    /// The peer has taken this step. The answer waits until the old path can bring no more.
    Fencing(Resume),
    Accepted,
}

/// How a card's path leaves this host.
#[derive(Clone)]
pub(super) struct CardPath {
    pub member: u8,
    pub settings: QueueSettings,
    pub gid: Option<GidEntry>,
}

/// The dialling end's hello and its answer, while they are under way.
#[derive(Default)]
pub(super) struct Greeting {
    pub is_sent: bool,
    pub answer: Vec<u8>,
}

pub(super) struct Steering {
    pub secret: Secret,
    pub peer_secret: Secret,
    pub peer_fabrics: Fabrics,
    pub is_plain: bool,
    pub greeting: Option<Greeting>,
    /// Only the end that dialled has them, as it chooses the paths.
    pub routes: Option<Routes>,
    /// The accepting end's listener is told whether the handshake succeeds.
    pub on_settled: Option<Box<dyn FnOnce(bool) + Send>>,

    pub epoch: u32,
    pub change: Option<(Way, Stage)>,
    /// The data frames that it had sent when it last left TCP.
    pub streamed: u64,
    /// The card of the path that it is on or was last on, and that of its first, to which it returns.
    pub card: Option<Arc<CardPath>>,
    pub home: Option<Arc<CardPath>>,
    pub is_on_shm: bool,
    pub rejoins: u16,
    /// Which of the poller's path counters are its path's, and what it has booked so far.
    pub account: Option<(usize, [u64; 4])>,

    /// Why it left its last path, if that failed.
    pub loss: Option<Error>,
    /// When it last got onto a path or off one, and when a queue pair last reached the peer.
    pub changed_at: Instant,
    pub heard_at: Instant,
    /// Why its socket is gone, and since when.
    pub stream_end: Option<(Error, Instant)>,
}

impl Steering {
    pub fn new(secret: Secret, now: Instant) -> Self {
        Self {
            secret,
            peer_secret: Secret::default(),
            peer_fabrics: Fabrics::default(),
            is_plain: false,
            greeting: None,
            routes: None,
            on_settled: None,
            epoch: 0,
            change: None,
            streamed: 0,
            card: None,
            home: None,
            is_on_shm: false,
            rejoins: 0,
            account: None,
            loss: None,
            changed_at: now,
            heard_at: now,
            stream_end: None,
        }
    }

    pub fn has_dialled(&self) -> bool {
        self.routes.is_some()
    }

    pub fn is_changing_to(&self, way: Way) -> bool {
        self.change.is_some_and(|(to, _)| to == way)
    }
}
