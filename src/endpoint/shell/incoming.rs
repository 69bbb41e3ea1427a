//! The receiver's side of a large message. It asks for it on a channel if it has one for that peer,
//! and otherwise, or if that fails, in fragments.

use super::{
    channels::{CHANNEL_DEPTH, Channels},
    peers::Peers,
};
use crate::{
    address::QueuePairAddress,
    buffers::{BufferList, Scattered},
    poller::{Io, WaitList},
    proto::{
        Reassembly,
        endpoint::{
            Record, Request,
            transport::{Ending, PeerIndex, Time},
        },
    },
};
use slab::Slab;

pub enum Stage {
    /// Nothing is on its way.
    Announced,
    /// A channel has the buffers. If it is `withdrawn`, that is stopping and it is not asked for again.
    Posted {
        withdrawn: bool,
    },
    Fragments(Reassembly),
    Landed,
}

pub struct Transfer {
    pub peer: PeerIndex,
    request: Request,
    pub len: u32,
    wanted: u32,
    /// The sender could put it on a channel.
    direct: bool,
    pub stage: Stage,
    pub started_at: Time,
    /// Empty while it is on its way.
    pub buffers: BufferList,
    /// The buffers are those that the receive which has it now was called with.
    pub lent: bool,
    /// The sender has it no more.
    pub ending: Option<Ending>,
    /// The sender still waits for its FIN.
    awaited: bool,
    pub waiters: WaitList,
}

impl Transfer {
    pub fn is_truncated(&self) -> bool {
        self.wanted < self.len
    }

    pub fn is_announced(&self) -> bool {
        matches!(self.stage, Stage::Announced)
    }

    pub fn has_landed(&self) -> bool {
        matches!(self.stage, Stage::Landed)
    }

    fn send_cts(&mut self, peers: &mut Peers, channel: u32) {
        self.request.attempt = self.request.attempt.wrapping_add(1);
        peers.send_control(
            self.peer,
            Record::Cts { request: self.request, len: self.wanted, channel },
        );
    }

    fn request_fragments(&mut self, peers: &mut Peers, buffers: BufferList) {
        self.stage = Stage::Fragments(Reassembly::new(buffers, self.wanted as usize));
        self.send_cts(peers, 0);
    }

    /// Takes the buffers back from the reassembly, if they are there. Later fragments are dropped.
    fn end_fragments(&mut self) {
        if let Stage::Fragments(reassembly) = &mut self.stage {
            (self.buffers, self.stage) =
                (std::mem::take(&mut reassembly.buffers), Stage::Announced);
        }
    }

    /// A truncated one stays with its sender until it is taken, as its receive may be cancelled.
    fn land(&mut self, io: &mut Io, peers: &mut Peers) {
        self.stage = Stage::Landed;
        if !self.is_truncated() {
            self.send_fin(peers);
        }
        io.waiters.notify(&mut self.waiters);
    }

    fn send_fin(&mut self, peers: &mut Peers) {
        if std::mem::take(&mut self.awaited) {
            peers[self.peer].awaited -= 1;
            let (id, declined) = (self.request.id, !self.has_landed());
            peers.send_control(self.peer, Record::Fin { id, declined });
        }
    }
}

pub struct Incoming {
    pub transfers: Slab<Transfer>,
    pub channels: Channels,
    last_channel: u32,
    /// How many have landed through a channel, and in fragments.
    pub direct: u64,
    pub in_fragments: u64,
}

impl Incoming {
    pub fn new(channels: Channels) -> Self {
        Self { transfers: Slab::new(), channels, last_channel: 0, direct: 0, in_fragments: 0 }
    }

    pub fn on_rts(
        &mut self,
        peers: &mut Peers,
        peer: PeerIndex,
        id: u64,
        len: u32,
        direct: bool,
    ) -> usize {
        peers[peer].awaited += 1;
        self.transfers.insert(Transfer {
            peer,
            request: Request { id, transfer: self.transfers.vacant_key() as u32, attempt: 0 },
            len,
            wanted: len,
            direct,
            stage: Stage::Announced,
            started_at: 0,
            buffers: BufferList::new(),
            lent: false,
            ending: None,
            awaited: true,
            waiters: WaitList::default(),
        })
    }

    /// Starts fetching an announced message into `buffers`, as far as it fits.
    pub fn fetch(
        &mut self,
        io: &mut Io,
        peers: &mut Peers,
        key: usize,
        mut buffers: BufferList,
        now: Time,
    ) {
        let (transfer, capacity) = (&mut self.transfers[key], buffers.byte_capacity());
        (transfer.wanted, transfer.started_at) = (capacity.min(transfer.len as usize) as u32, now);
        if transfer.wanted == 0 {
            transfer.buffers = buffers;
            return transfer.land(io, peers);
        }
        let peer = transfer.peer;
        if transfer.direct
            && self.channels.can_carry(io, capacity, &buffers)
            && let Some(channel_key) = self.channel_for(io, peers, peer, now)
        {
            let channel = &mut self.channels.all[channel_key];
            match channel.qp.receive_into(io, None, buffers) {
                Ok(receive) => {
                    channel.transfers.push_back((key, receive));
                    self.transfers[key].stage = Stage::Posted { withdrawn: false };
                    return self.request_posted(peers, channel_key);
                }
                Err(failed) => buffers = failed.into_buffers(),
            }
        }
        self.transfers[key].request_fragments(peers, buffers);
    }

    fn channel_for(
        &mut self,
        io: &mut Io,
        peers: &mut Peers,
        peer: PeerIndex,
        now: Time,
    ) -> Option<usize> {
        if let Some(key) = self.channels.key_of(peer) {
            let channel = &mut self.channels.all[key];
            if channel.qp.failure().is_none() {
                return Some(key);
            }
            channel.is_idle(now).then(|| channel.retire(io))?;
        }
        self.last_channel = self.last_channel.wrapping_add(1).max(1);
        let key = self.channels.open(io, peer, self.last_channel, now)?;
        let address = self.channels.all[key].qp.address();
        peers.send_control(peer, Record::Connect { channel: self.last_channel, address });
        Some(key)
    }

    /// The sender waits for the CTS, as a card would drop what came before this end is connected.
    fn request_posted(&mut self, peers: &mut Peers, key: usize) {
        let channel = &mut self.channels.all[key];
        while channel.qp.is_ready()
            && channel.requested < CHANNEL_DEPTH
            && let Some(&(transfer, _)) = channel.transfers.get(channel.requested)
        {
            self.transfers[transfer].send_cts(peers, channel.id);
            channel.requested += 1;
        }
    }

    /// Takes the sender's end of a channel, or its word that it has none.
    pub fn on_answer(
        &mut self,
        io: &mut Io,
        peers: &mut Peers,
        (peer, id): (PeerIndex, u32),
        remote: Option<QueuePairAddress>,
    ) {
        let Some(key) = self.channels.key_of(peer) else { return };
        let channel = &mut self.channels.all[key];
        if channel.id == id && remote.is_none_or(|remote| channel.qp.connect(io, &remote).is_err())
        {
            channel.fail(io);
        }
        self.request_posted(peers, key);
    }

    /// Looks at a channel after its completions or events.
    pub fn update(&mut self, io: &mut Io, peers: &mut Peers, key: usize, now: Time) {
        let channel = &mut self.channels.all[key];
        while let Some(&(transfer, receive)) = channel.transfers.front()
            && let Some(ended) = channel.qp.lists.take(receive)
        {
            channel.transfers.pop_front();
            channel.requested = channel.requested.saturating_sub(1);
            let transfer = &mut self.transfers[transfer];
            let is_withdrawn = matches!(transfer.stage, Stage::Posted { withdrawn: true });
            if ended.outcome.is_ok() && ended.buffers.total_len() == transfer.wanted as usize {
                (transfer.buffers, channel.used_at) = (ended.buffers, now);
                transfer.land(io, peers);
                self.direct += 1;
            } else if is_withdrawn || transfer.ending.is_some() {
                transfer.buffers = if transfer.lent { ended.buffers } else { BufferList::new() };
                transfer.stage = Stage::Announced;
                io.waiters.notify(&mut transfer.waiters);
            } else {
                channel.fail(io);
                transfer.request_fragments(peers, ended.buffers);
            }
        }
        self.request_posted(peers, key);
        self.channels.reap(io, key);
    }

    /// Says whether the fragment kept to the protocol. One of an earlier attempt is dropped.
    pub fn on_fragment(
        &mut self,
        io: &mut Io,
        peers: &mut Peers,
        (peer, request): (PeerIndex, Request),
        bytes: &[u8],
    ) -> bool {
        let transfer = self.transfers.get_mut(request.transfer as usize);
        let Some(transfer) = transfer.filter(|it| (it.peer, it.request) == (peer, request)) else {
            return true;
        };
        let Stage::Fragments(reassembly) = &mut transfer.stage else { return true };
        let Some(is_whole) = reassembly.append(bytes) else { return false };
        if is_whole {
            transfer.end_fragments();
            transfer.land(io, peers);
            self.in_fragments += 1;
        }
        true
    }

    /// Stops fetching a message. It is announced again as soon as the device has let go.
    pub fn withdraw(&mut self, io: &mut Io, key: usize) {
        let transfer = &mut self.transfers[key];
        transfer.end_fragments();
        if let Stage::Posted { withdrawn } = &mut transfer.stage {
            *withdrawn = true;
            self.channels.of_peer(transfer.peer).into_iter().for_each(|channel| channel.fail(io));
        }
    }

    /// Takes out one that is announced or has landed.
    pub fn remove(&mut self, peers: &mut Peers, key: usize) -> Transfer {
        let mut transfer = self.transfers.remove(key);
        transfer.send_fin(peers);
        transfer
    }

    /// Gives up what has not landed of a peer's messages, and says whether it had any. With
    /// `decline`, the peer is told that it may free them.
    pub fn end_peer(
        &mut self,
        io: &mut Io,
        peers: &mut Peers,
        (peer, ending): (PeerIndex, Ending),
        decline: bool,
    ) -> bool {
        self.channels.retire_of(io, peer);
        let before = peers[peer].awaited;
        if before == 0 {
            return false;
        }
        for (_, transfer) in
            self.transfers.iter_mut().filter(|(_, it)| it.peer == peer && it.awaited)
        {
            if decline {
                transfer.send_fin(peers);
            }
            peers[peer].awaited -= u32::from(std::mem::take(&mut transfer.awaited));
            transfer.ending = Some(ending);
            transfer.end_fragments();
            io.waiters.notify(&mut transfer.waiters);
        }
        peers[peer].awaited < before
    }
}
