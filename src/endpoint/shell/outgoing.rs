//! The sender's side of a large message: it accepts channels, answers a CTS, and frees it at the FIN.

use super::{
    channels::{CHANNEL_DEPTH, Direction},
    state::Shell,
};
use crate::{
    address::QueuePairAddress,
    buffers::{Allocator, Gathered},
    poller::Io,
    proto::{
        Parts,
        endpoint::{
            Record, Request,
            transport::{Ending, PeerIndex},
        },
    },
};

impl Shell {
    /// Gives a receiver's new channel its other end.
    pub fn on_connect(&mut self, io: &mut Io, index: PeerIndex, id: u32, remote: QueuePairAddress) {
        self.channels.retire(io, |it| it.peer == Some(index) && it.direction == Direction::Out);
        let opened = self.channels.open(io, (index, Direction::Out), id, self.peers.now());
        let address = opened.and_then(|(_, channel)| {
            channel.qp.connect(io, &remote).inspect_err(|_| channel.retire(io)).ok()?;
            Some(channel.qp.address())
        });
        let accept = address.map(|address| Record::Accept { channel: id, address });
        self.peers.send_control(index, accept.unwrap_or(Record::Disconnect { channel: id }));
    }

    /// Sends the first `len` bytes of a message on the channel `id`, or with 0 in fragments.
    pub fn on_cts(&mut self, io: &mut Io, index: PeerIndex, request: Request, len: u32, id: u32) {
        let outbox = &mut self.peers.work(index).outbox;
        // A software fabric keeps what is in flight until the peer's process takes it.
        if id != 0 && !io.allocator.locks_memory() && !io.allocator.has_spare(0) {
            outbox.move_out(&io.allocator);
        }
        let Some(mut rest) = outbox.requested(request.id, len) else { return };
        if id == 0 {
            return self.peers.touch(index).outbox.push_fragments(request, rest);
        }
        if let Some((_, channel)) =
            self.channels.find(index, Direction::Out).filter(|it| it.1.id == id)
        {
            // Completions may lag, but only a peer that posts no receives gets this far ahead.
            if channel.qp.sends.outstanding() < 4 * CHANNEL_DEPTH as u64
                && let Some(parts) = registered(&io.allocator, rest.take(usize::MAX, usize::MAX))
                && channel.qp.stage(io, parts).is_ok()
            {
                channel.used_at = self.peers.now();
                return channel.qp.ring_doorbell(io);
            }
            channel.retire(io);
        }
        self.peers.send_control(index, Record::Disconnect { channel: id });
    }

    pub fn on_fin(&mut self, io: &mut Io, index: PeerIndex, id: u64, declined: bool) {
        if self.peers.touch(index).outbox.finish_large(id) {
            self.peers.common.counters.acknowledged += 1;
            // The peer is closing, so a flush must not say that it has the message.
            if declined {
                self.note_loss(index, Ending::Goodbye);
            }
            self.wake_waiters(io, index, true);
        }
    }

    /// Looks at a channel after its completions or events.
    pub fn update_outgoing(&mut self, key: usize) {
        let channel = &mut self.channels.all[key];
        if channel.qp.failure().is_some()
            && let Some(index) = channel.peer.take()
        {
            self.peers.send_control(index, Record::Disconnect { channel: channel.id });
        }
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
