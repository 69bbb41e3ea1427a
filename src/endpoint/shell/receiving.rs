//! A receive's life under the lock: it is posted, given a message, and collected or cancelled.
//!
//! A receive from any peer may be given a large message whose sender is stopped or dead. That shows
//! as an unanswered probe, long before the peer counts as lost. The receive then trades the message
//! for another peer's as soon as there is one.

use super::{
    super::Filter,
    channels::Direction,
    inbox::{Body, Receive, Run},
    peers::REVIEW_INTERVAL,
    state::Shell,
    transfer::Stage,
};
use crate::{
    Result,
    buffers::{BufferList, Gathered},
    poller::{Io, WaitList},
    proto::endpoint::transport::PeerIndex,
};

impl Shell {
    /// Up to `most` waiting messages, if the oldest that `filter` takes can be had at once.
    #[inline(always)]
    pub fn take_ready(&mut self, filter: &Filter, most: usize) -> Option<Run> {
        (!self.inbox.unexpected.all.is_empty() && !self.closing.is_aborted).then_some(())?;
        let key = self.inbox.find(&self.peers, &filter.pattern())?;
        let is_valid = filter.source.is_none_or(|peer| self.peers.get(peer).is_some());
        let is_ready = is_valid && self.inbox.unexpected.all[key].transfer().is_none();
        is_ready.then(|| self.inbox.take(&mut self.peers, key, most))
    }

    /// Posts a receive, perhaps with the caller's `own` buffers, and gives its key.
    #[inline(always)]
    pub fn post(&mut self, io: &mut Io, filter: &Filter, own: Option<BufferList>) -> usize {
        let own = own.map(|own| self.inbox.own.insert(own) as u32);
        let receive = Receive { outcome: None, own, waiters: WaitList::default() };
        let key = self.inbox.posted.insert(filter.pattern(), receive);
        match filter.source.map(|peer| self.peers.history(peer).map(|it| it.is_gone)) {
            Some(Err(error)) => self.inbox.posted.all[key].state.outcome = Some(Err(error)),
            Some(Ok(true)) => self.serve(io, key),
            _ if self.closing.refusal.is_some() || !self.inbox.unexpected.all.is_empty() => {
                self.serve(io, key)
            }
            _ => self.wait_for_message(key, filter.source.map(|peer| peer.index)),
        }
        key
    }

    /// Gives a receive the oldest message that it takes, or has it wait for one if any can come.
    fn serve(&mut self, io: &mut Io, key: usize) {
        let pattern = self.inbox.posted.all[key].pattern;
        let source = pattern.source.map(PeerIndex);
        let found = (!self.closing.is_aborted).then(|| self.inbox.find(&self.peers, &pattern));
        let outcome = if let Some(Some(found)) = found {
            Ok(self.inbox.take(&mut self.peers, found, 1))
        } else if let Some(cause) = &self.closing.refusal {
            Err(cause.clone())
        } else if let Some(gone) = source.filter(|&index| self.peers[index].history.is_gone) {
            Err(self.error_of(self.peers[gone].history.ending))
        } else {
            return self.wait_for_message(key, source);
        };
        self.inbox.settle(io, &mut self.peers, key, outcome);
    }

    #[inline(always)]
    fn wait_for_message(&mut self, key: usize, source: Option<PeerIndex>) {
        self.inbox.posted.post(key);
        let Some(index) = source else { return };
        self.peers[index].awaited += 1;
        if !self.peers.is_active(index) {
            // The peer's time-out starts now.
            self.read_clock();
            self.peers.touch(index);
        }
    }

    /// The outcome of a receive, which is then gone, with the caller's buffers going to `give_back`.
    /// A message that is still [`Body::Large`] has landed in them.
    #[inline(always)]
    pub fn collect(
        &mut self,
        io: &mut Io,
        key: usize,
        give_back: impl FnOnce(BufferList),
    ) -> Option<Result<Run>> {
        let receive = &mut self.inbox.posted.all[key].state;
        if receive.outcome.is_none() {
            io.waiters.register(&mut receive.waiters);
            return None;
        } else if let Some(large) = receive.transfer() {
            self.unwrap_large(io, key, large)?;
        }
        let Receive { outcome, own, .. } = self.inbox.posted.all.remove(key).state;
        if let Some(own) = own {
            give_back(self.inbox.own.remove(own as usize));
        }
        outcome
    }

    /// Ends the transfer of a receive's large message, whose bytes go to the receive, or else waits.
    #[inline(never)]
    fn unwrap_large(&mut self, io: &mut Io, key: usize, large: usize) -> Option<()> {
        if !self.transfers[large].is_ready() {
            io.waiters.register(&mut self.inbox.posted.all[key].state.waiters);
            return None;
        }
        let (is_lent, mut buffers) = (self.transfers[large].is_lent, self.remove_transfer(large));
        let receive = &mut self.inbox.posted.all[key].state;
        if is_lent {
            receive.own = Some(self.inbox.own.insert(buffers) as u32);
        } else if let Some(Ok(run)) = &mut receive.outcome {
            run.body = Body::Bytes(buffers.pop()?);
        }
        Some(())
    }

    /// Withdraws a receive. A message that it was given goes to the next, and its transfer goes on.
    pub fn cancel(&mut self, io: &mut Io, key: usize) {
        self.inbox.retire(&mut self.peers, key);
        let Receive { outcome, own, .. } = self.inbox.posted.all.remove(key).state;
        own.into_iter().for_each(|own| drop(self.inbox.own.remove(own as usize)));
        outcome.into_iter().flatten().for_each(|run| self.restore(io, run));
    }

    /// Takes back messages that a receive has not handed out.
    pub fn restore(&mut self, io: &mut Io, run: Run) {
        run.transfer().into_iter().for_each(|key| self.transfers[key].is_lent = false);
        self.inbox.restore(io, &mut self.peers, run);
    }

    /// Moves on the large messages that receives were given, whether or not those are polled.
    #[inline(never)]
    pub fn advance_receives(&mut self, io: &mut Io) {
        self.inbox.to_advance.extend(self.inbox.held_up.drain(..));
        while let Some(key) = self.inbox.to_advance.pop_front() {
            let receive = self.inbox.posted.all.get(key);
            if let Some(transfer) = receive.and_then(|it| it.state.transfer())
                && let Err(error) = self.advance(io, key, transfer)
            {
                self.replace_outcome(io, key, Err(error));
            }
        }
    }

    /// Takes the next step with the large message of the receive under `key`.
    fn advance(&mut self, io: &mut Io, key: usize, large: usize) -> Result<()> {
        let (pattern, transfer) = (self.inbox.posted.all[key].pattern, &mut self.transfers[large]);
        let is_at_risk = pattern.source.is_none() && transfer.is_pending();
        let is_held_up = is_at_risk && self.peers.is_stalled(transfer.peer);
        let other =
            is_held_up.then(|| self.inbox.find_of_responsive(&self.peers, &pattern)).flatten();
        if other.is_some() {
            if transfer.stage == Stage::Posted {
                let channel = self.channels.find(transfer.peer, Direction::In);
                channel.into_iter().for_each(|(_, channel)| channel.fail(io));
            }
            transfer.withdraw();
        } else if transfer.stage == Stage::Landed
            && transfer.wanted < transfer.len
            && !transfer.is_lent
        {
            // A cancelled receive's buffers were too short for it.
            transfer.stage = Stage::Announced;
        }
        let receive = &mut self.inbox.posted.all[key].state;
        transfer.receive = key;
        if transfer.stage == Stage::Announced {
            let buffers = std::mem::take(&mut transfer.landing.buffers);
            if std::mem::take(&mut transfer.is_lent) {
                receive.own = Some(self.inbox.own.insert(buffers) as u32);
            }
        }
        let len = transfer.len as usize;
        let allocate = || io.allocator.take_spare_or_overflow(len);
        match (transfer.stage, transfer.ending, other) {
            (Stage::Landed, ..) => {
                if !transfer.is_ready() {
                    // A cancelled receive had several buffers.
                    let mut whole = allocate()?;
                    transfer.landing.buffers.copy_to(whole.grow(len));
                    transfer.landing.buffers = BufferList::from_iter([whole]);
                }
                io.waiters.notify(&mut receive.waiters);
            }
            // It has vanished with its sender, which fails only a receive that names that.
            (Stage::Announced, Some(ending), _) => {
                receive.outcome = None;
                self.remove_transfer(large);
                match pattern.source {
                    Some(_) => return Err(self.error_of(ending)),
                    None => self.serve(io, key),
                }
            }
            // The caller's own buffers must first be back from the device.
            (.., Some(other)) if !transfer.is_lent => {
                let other = self.inbox.take(&mut self.peers, other, 1);
                self.replace_outcome(io, key, Ok(other));
            }
            _ if is_held_up && self.inbox.held_up.contains(&key) => {}
            _ if is_held_up => self.inbox.held_up.push(key),
            (Stage::Announced, ..) => {
                transfer.is_lent = receive.own.is_some();
                let buffers = match receive.own.take() {
                    Some(own) => self.inbox.own.remove(own as usize),
                    None => BufferList::from_iter([allocate()?]),
                };
                self.fetch(io, large, buffers);
            }
            _ => {}
        }
        if is_at_risk && !is_held_up {
            self.schedule_review(io);
        }
        Ok(())
    }

    /// The message that the receive had stays for the next.
    fn replace_outcome(&mut self, io: &mut Io, key: usize, outcome: Result<Run>) {
        let before = self.inbox.posted.all[key].state.outcome.take();
        self.inbox.settle(io, &mut self.peers, key, outcome);
        before.into_iter().flatten().for_each(|run| self.restore(io, run));
    }

    /// Probes the senders of large messages, if a receive from any peer has waited long for one.
    #[cold]
    pub fn review_senders(&mut self) {
        let mut is_overdue = false;
        for (key, receive) in &self.inbox.posted.all {
            if let Some(transfer) = receive.state.transfer().map(|key| &self.transfers[key])
                && receive.pattern.source.is_none()
                && transfer.is_pending()
            {
                is_overdue |= self.peers.now() >= transfer.started_at + REVIEW_INTERVAL;
                self.inbox.to_advance.push_back(key);
            }
        }
        // All are probed together, so that many dead ones take no longer than one.
        for (_, transfer) in self.transfers.iter().filter(|_| is_overdue) {
            if transfer.is_pending() && self.peers.ping_age(transfer.peer).is_none() {
                self.peers.ping(transfer.peer);
            }
        }
    }
}
