//! A large message, as its receiver knows it.

use super::peers::Peers;
use crate::{
    buffers::BufferList,
    proto::{
        Reassembly,
        endpoint::{
            Record, Request,
            transport::{Ending, PeerIndex, Time},
        },
    },
};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Stage {
    /// Nothing is on its way.
    #[default]
    Announced,
    /// A channel has the buffers.
    Posted,
    /// That channel is stopping, and the message is not asked for again.
    Withdrawn,
    Fragments,
    Landed,
}

#[derive(Default)]
pub struct Transfer {
    pub peer: PeerIndex,
    pub request: Request,
    pub len: u32,
    /// As much of it as the buffers take.
    pub wanted: u32,
    /// The sender could put it on a channel.
    pub is_direct: bool,
    pub stage: Stage,
    pub started_at: Time,
    /// Its buffers, unless a channel has them.
    pub landing: Reassembly,
    /// The key of the receive that had it last.
    pub receive: usize,
    /// That receive still has it, and the buffers are those that it was called with.
    pub is_lent: bool,
    /// The sender has it no more.
    pub ending: Option<Ending>,
    pub has_sent_fin: bool,
}

impl Transfer {
    /// `id` is the sender's number for it, and `key` this end's.
    pub fn new(peer: PeerIndex, (id, key): (u64, usize), len: u32, is_direct: bool) -> Self {
        let request = Request { id, transfer: key as u32, attempt: 0 };
        Self { peer, request, len, wanted: len, is_direct, ..Self::default() }
    }

    /// Whether it is yet to land, and still can.
    pub fn is_pending(&self) -> bool {
        self.stage != Stage::Landed && self.ending.is_none()
    }

    /// Whether a receive can take it as it lies: in that one's own buffers, or whole in a single one.
    pub fn is_ready(&self) -> bool {
        let is_whole = self.wanted == self.len && self.landing.buffers.len() == 1;
        self.stage == Stage::Landed && (self.is_lent || is_whole)
    }

    /// Asks for it on a channel, or with 0 in fragments.
    pub fn send_cts(&mut self, peers: &mut Peers, channel: u32) {
        self.request.attempt = self.request.attempt.wrapping_add(1);
        let cts = Record::Cts { request: self.request, len: self.wanted, channel };
        peers.send_control(self.peer, cts);
    }

    pub fn request_fragments(&mut self, peers: &mut Peers, buffers: BufferList) {
        (self.stage, self.landing) =
            (Stage::Fragments, Reassembly::new(buffers, self.wanted as usize));
        self.send_cts(peers, 0);
    }

    /// Stops fetching it. It is announced again as soon as the device has let go of its buffers.
    pub fn withdraw(&mut self) {
        match self.stage {
            Stage::Fragments => self.stage = Stage::Announced,
            Stage::Posted => self.stage = Stage::Withdrawn,
            _ => {}
        }
    }

    /// A truncated one stays with its sender until it is taken, as its receive may be cancelled.
    pub fn land(&mut self, peers: &mut Peers) {
        self.stage = Stage::Landed;
        if self.wanted == self.len {
            self.send_fin(peers);
        }
    }

    /// Lets the sender free it. One that has not landed is declined.
    pub fn send_fin(&mut self, peers: &mut Peers) {
        if !std::mem::replace(&mut self.has_sent_fin, true) {
            peers[self.peer].awaited -= 1;
            let (id, declined) = (self.request.id, self.stage != Stage::Landed);
            peers.send_control(self.peer, Record::Fin { id, declined });
        }
    }
}
