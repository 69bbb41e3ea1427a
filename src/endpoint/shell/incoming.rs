//! The receiver's side of a large message. It asks for it on a channel if it has one for that peer,
//! and otherwise, or if that fails, in fragments.

use super::{
    channels::{CHANNEL_DEPTH, Direction},
    inbox::Run,
    state::Shell,
    transfer::{Stage, Transfer},
};
use crate::{
    address::QueuePairAddress,
    buffers::{BufferList, Scattered},
    poller::Io,
    proto::endpoint::{
        Record, Request,
        transport::{Ending, PeerIndex},
    },
};
use slab::Slab;

impl Shell {
    /// Starts fetching an announced message into `buffers`, as far as it fits.
    pub fn fetch(&mut self, io: &mut Io, key: usize, mut buffers: BufferList) {
        let (transfer, capacity) = (&mut self.transfers[key], buffers.byte_capacity());
        transfer.wanted = capacity.min(transfer.len as usize) as u32;
        transfer.started_at = self.peers.now();
        if transfer.wanted == 0 {
            transfer.landing.buffers = buffers;
            self.inbox.to_advance.push_back(transfer.receive);
            return transfer.land(&mut self.peers);
        }
        if let (true, peer) = (transfer.is_direct, transfer.peer)
            && self.channels.can_carry(io, capacity, &buffers)
            && let Some(channel_key) = self.channel_from(io, peer)
        {
            let channel = &mut self.channels.all[channel_key];
            match channel.qp.receive_into(io, None, buffers) {
                Ok(receive) => {
                    channel.transfers.push_back((key, receive));
                    self.transfers[key].stage = Stage::Posted;
                    return self.request_posted(channel_key);
                }
                Err(failed) => buffers = failed.into_buffers(),
            }
        }
        self.transfers[key].request_fragments(&mut self.peers, buffers);
    }

    fn channel_from(&mut self, io: &mut Io, peer: PeerIndex) -> Option<usize> {
        if let Some((key, channel)) = self.channels.find(peer, Direction::In) {
            if channel.qp.failure().is_none() {
                return Some(key);
            }
            channel.is_idle(self.peers.now()).then(|| channel.retire(io))?;
        }
        let channel = self.channels.next_id();
        let (key, opened) =
            self.channels.open(io, (peer, Direction::In), channel, self.peers.now())?;
        self.peers.send_control(peer, Record::Connect { channel, address: opened.qp.address() });
        Some(key)
    }

    /// The sender waits for the CTS, as a card would drop what came before this end is connected.
    fn request_posted(&mut self, key: usize) {
        let channel = &mut self.channels.all[key];
        while channel.qp.is_ready()
            && channel.requested < CHANNEL_DEPTH
            && let Some(&(transfer, _)) = channel.transfers.get(channel.requested)
        {
            self.transfers[transfer].send_cts(&mut self.peers, channel.id);
            channel.requested += 1;
        }
    }

    /// Takes the sender's end of a channel, or its word that it has none.
    pub fn on_answer(
        &mut self,
        io: &mut Io,
        peer: PeerIndex,
        id: u32,
        remote: Option<QueuePairAddress>,
    ) {
        let Some((key, channel)) = self.channels.find(peer, Direction::In) else { return };
        if channel.id == id && remote.is_none_or(|at| channel.qp.connect(io, &at).is_err()) {
            channel.fail(io);
        }
        self.request_posted(key);
    }

    /// Looks at a channel after its completions or events.
    pub fn update_incoming(&mut self, io: &mut Io, key: usize) {
        let channel = &mut self.channels.all[key];
        while let Some(&(transfer, receive)) = channel.transfers.front()
            && let Some(ended) = channel.qp.lists.take(receive)
        {
            channel.transfers.pop_front();
            channel.requested = channel.requested.saturating_sub(1);
            let transfer = &mut self.transfers[transfer];
            self.inbox.to_advance.push_back(transfer.receive);
            if ended.outcome.is_ok() && ended.buffers.total_len() == transfer.wanted as usize {
                (transfer.landing.buffers, channel.used_at) = (ended.buffers, self.peers.now());
                transfer.land(&mut self.peers);
                self.counters.large_direct += 1;
            } else if transfer.stage == Stage::Withdrawn {
                transfer.landing.buffers =
                    if transfer.is_lent { ended.buffers } else { BufferList::new() };
                transfer.stage = Stage::Announced;
            } else {
                channel.fail(io);
                transfer.request_fragments(&mut self.peers, ended.buffers);
            }
        }
        self.request_posted(key);
    }

    /// `None` if the fragment breaks the protocol. One of an earlier attempt is dropped.
    pub fn on_fragment(&mut self, peer: PeerIndex, request: Request, bytes: &[u8]) -> Option<()> {
        if let Some(transfer) = self.transfers.get_mut(request.transfer as usize)
            && (transfer.peer, transfer.request, transfer.stage)
                == (peer, request, Stage::Fragments)
            && transfer.landing.append(bytes)?
        {
            transfer.land(&mut self.peers);
            self.inbox.to_advance.push_back(transfer.receive);
            self.counters.large_in_pieces += 1;
        }
        Some(())
    }

    /// Takes out one that is announced or has landed, and gives its buffers.
    pub fn remove_transfer(&mut self, key: usize) -> BufferList {
        self.transfers[key].send_fin(&mut self.peers);
        self.transfers.remove(key).landing.buffers
    }

    /// Gives up the messages that still wait at some senders, whose channels are retired.
    pub fn end_transfers(&mut self, ending: Ending, is_ending: impl Fn(PeerIndex) -> bool) {
        let mut has_any = false;
        for (_, transfer) in &mut self.transfers {
            if is_ending(transfer.peer) && !transfer.has_sent_fin {
                transfer.send_fin(&mut self.peers);
                transfer.withdraw();
                (transfer.ending, has_any) = (Some(ending), true);
                self.inbox.to_advance.push_back(transfer.receive);
            }
        }
        if has_any {
            self.discard_unexpected(|run, transfers| {
                let transfer = run.transfer().map(|key| &transfers[key]);
                transfer.is_some_and(|it| it.ending.is_some() && it.stage == Stage::Announced)
            });
        }
    }

    /// Frees the waiting messages that are `unwanted`.
    pub fn discard_unexpected(&mut self, unwanted: impl Fn(&Run, &Slab<Transfer>) -> bool) {
        let all = self.inbox.unexpected.all.iter();
        let keys = all.filter(|(_, run)| unwanted(run, &self.transfers)).map(|(key, _)| key);
        for key in keys.collect::<Vec<_>>() {
            // A channel that is stopping still names its transfers.
            if let Some(key) = self.inbox.take(&mut self.peers, key, usize::MAX).transfer()
                && self.transfers[key].stage != Stage::Withdrawn
            {
                self.remove_transfer(key);
            }
        }
    }
}
