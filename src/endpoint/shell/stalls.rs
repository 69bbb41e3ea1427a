//! Keeps one party that has stopped from holding up the others.
//!
//! A receive from any peer may be given a large message whose sender is stopped or dead. That shows
//! as an unanswered probe, long before the peer counts as lost. The receive then trades the message
//! for another peer's as soon as there is one.

use super::{
    peers::Health,
    state::{REVIEW_INTERVAL, Shell},
};
use crate::poller::Io;
use smallvec::SmallVec;

impl Shell {
    #[cold]
    pub fn review_senders(&mut self) {
        let Self { transport, state } = self;
        let now = state.clock.now;
        let transfers = &state.incoming.transfers;
        let mut is_overdue = false;
        state.inbox.posted.each(|key, pattern, receive| {
            let transfer = receive.transfer().map(|key| &transfers[key]);
            if let Some(transfer) =
                transfer.filter(|it| pattern.source.is_none() && !it.has_landed())
                && state.peers[transfer.peer].health != Health::Stalled
            {
                is_overdue |= now >= transfer.started_at + REVIEW_INTERVAL;
                state.inbox.to_fetch.push(key);
            }
        });
        if is_overdue {
            // All senders are probed together, so that many dead ones take no longer than one.
            let pending =
                transfers.iter().filter(|(_, it)| !it.has_landed() && it.ending.is_none());
            let mut senders: SmallVec<[_; 16]> =
                pending.map(|(_, transfer)| transfer.peer).collect();
            senders.sort_unstable();
            senders.dedup();
            for index in senders {
                let health = &mut state.peers[index].health;
                if *health == Health::Responsive {
                    transport.ping(index, now);
                    *health = Health::Probed;
                } else {
                    *health = Health::Stalled;
                }
            }
        }
    }

    /// Gives each receive that a stalled peer holds up another peer's message, if one waits.
    #[cold]
    pub fn trade_stalled(&mut self, io: &mut Io) {
        for key in std::mem::take(&mut self.state.held_up) {
            let state = &mut self.state;
            let Some((pattern, receive)) = state.inbox.posted.get(key) else { continue };
            let (Some(transfer_key), own) = (receive.transfer(), receive.own) else { continue };
            let transfer = &state.incoming.transfers[transfer_key];
            if transfer.has_landed() || state.peers[transfer.peer].health != Health::Stalled {
                continue;
            }
            let other = state.inbox.find_of_responsive(&state.peers, &pattern);
            if other.is_some() {
                state.incoming.withdraw(io, transfer_key);
            }
            // The caller's own buffers must first be back from the device.
            let transfer = &mut state.incoming.transfers[transfer_key];
            let Some(other) = other.filter(|_| transfer.is_announced() || !transfer.lent) else {
                state.held_up.push(key);
                continue;
            };
            let buffers = std::mem::take(&mut transfer.buffers);
            if let (true, Some(own)) = (transfer.lent, own) {
                state.inbox.own[own as usize] = buffers;
            }
            let other = state.inbox.take(&mut state.peers, other, 1);
            let receive = state.inbox.posted.state(key);
            io.waiters.notify(&mut receive.waiters);
            if let Some(Ok(stalled)) = receive.outcome.replace(Ok(other)) {
                state.inbox.to_fetch.push(key);
                self.restore(io, stalled);
            }
        }
    }
}
