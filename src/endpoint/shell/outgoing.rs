//! The sender's side of a large message: it answers a CTS, and accepts channels.

use super::{channels::CHANNEL_DEPTH, state::State};
use crate::{
    address::QueuePairAddress,
    buffers::{Allocator, Gathered},
    poller::Io,
    proto::{
        Parts,
        endpoint::{Record, Request, transport::PeerIndex},
    },
};

impl State {
    /// Gives a receiver's new channel its other end.
    pub fn on_connect(&mut self, io: &mut Io, index: PeerIndex, id: u32, remote: QueuePairAddress) {
        self.outgoing.retire_of(io, index);
        let address = self.outgoing.open(io, index, id, self.clock.now).and_then(|key| {
            let channel = &mut self.outgoing.all[key];
            channel.qp.connect(io, &remote).inspect_err(|_| channel.retire(io)).ok()?;
            Some(channel.qp.address())
        });
        let accept = address.map(|address| Record::Accept { channel: id, address });
        self.peers.send_control(index, accept.unwrap_or(Record::Disconnect { channel: id }));
    }

    /// Sends the first `len` bytes of a message on the channel `id`, or with 0 in fragments.
    pub fn on_cts(&mut self, io: &mut Io, index: PeerIndex, request: Request, len: u32, id: u32) {
        let Some(send) = &mut self.peers[index].send else { return };
        // A software fabric keeps what is in flight until the peer's process takes it.
        if id != 0 && !io.allocator.locks_memory() && !io.allocator.has_spare(0) {
            send.outbox.move_out(&io.allocator);
        }
        let Some(mut rest) = send.outbox.requested(request.id, len) else { return };
        if id == 0 {
            send.outbox.push_fragments(request, rest);
            return self.peers.touched.push((index, false));
        }
        if let Some(channel) = self.outgoing.of_peer(index).filter(|channel| channel.id == id) {
            // Completions may lag, but only a peer that posts no receives gets this far ahead.
            if channel.qp.sends.outstanding() < 4 * CHANNEL_DEPTH as u64
                && let Some(parts) = registered(&io.allocator, rest.take(usize::MAX, usize::MAX))
                && channel.qp.stage(io, parts).is_ok()
            {
                channel.used_at = self.clock.now;
                return channel.qp.ring_doorbell(io);
            }
            channel.retire(io);
        }
        self.peers.send_control(index, Record::Disconnect { channel: id });
    }

    /// Looks at a channel after its completions or events.
    pub fn update_outgoing(&mut self, io: &mut Io, key: usize) {
        let channel = &mut self.outgoing.all[key];
        if channel.qp.failure().is_some()
            && let Some(index) = channel.peer.take()
        {
            self.peers.send_control(index, Record::Disconnect { channel: channel.id });
        }
        self.outgoing.reap(io, key);
    }
}

/// Brings back a message that has left the pool since it was announced, if there is room.
fn registered(pool: &Allocator, parts: Parts) -> Option<Parts> {
    if parts.is_of(pool.domain()) {
        return Some(parts);
    }
    let mut copy = pool.take(parts.byte_len()).ok()??;
    parts.copy_to(copy.grow(parts.byte_len()));
    Some(Parts::from_iter([copy.freeze()]))
}
