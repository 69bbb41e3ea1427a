//! What the calls that receive do under the lock.

use super::{
    super::Filter,
    inbox::{Body, Receive, Run},
    incoming::Stage,
    peers::Health,
    state::Shell,
};
use crate::{
    Result,
    buffers::{Buffer, BufferList, Gathered},
    poller::{Io, WaitList},
    proto::endpoint::transport::{Ending, PeerIndex},
};

use std::ops::ControlFlow;

impl Shell {
    /// Up to `most` waiting messages, if the oldest that `filter` takes can be had at once.
    #[inline]
    pub fn take_ready(&mut self, io: &mut Io, filter: &Filter, most: usize) -> Option<Run> {
        let state = &mut self.state;
        state.aborted.is_none().then_some(())?;
        let key = state.inbox.find(&state.peers, &filter.pattern())?;
        let is_valid = filter.source.is_none_or(|peer| state.peers.get(peer).is_some());
        (is_valid && !state.inbox.is_large(key)).then_some(())?;
        let run = state.inbox.take(&mut state.peers, key, most);
        if !state.peers.touched.is_empty() {
            io.run_soon(state.id);
        }
        run.into_ready()
    }

    /// Posts a receive, perhaps with the key of the caller's `own` buffers, and gives its key.
    #[inline]
    pub fn post(&mut self, io: &mut Io, filter: &Filter, own: Option<u32>) -> usize {
        let state = &mut self.state;
        let is_sound = |peer| state.peers.get(peer).is_some_and(|peer| !peer.gone);
        if state.refusal.is_some()
            || !filter.source.is_none_or(is_sound)
            || (!state.inbox.is_empty()
                && state.inbox.find(&state.peers, &filter.pattern()).is_some())
        {
            return self.post_settled(io, filter, own);
        }
        if let Some(peer) = filter.source {
            state.peers[peer.index].awaited += 1;
            self.transport.watch(peer.index);
            if self.transport.needs_flush() {
                // The peer's time-out starts now.
                state.clock.read();
                io.run_soon(state.id);
            }
        }
        let receive = Receive { outcome: None, own, waiters: WaitList::default() };
        state.inbox.posted.post(filter.pattern(), receive)
    }

    /// Posts a receive for which there is a message already, or an error.
    fn post_settled(&mut self, io: &mut Io, filter: &Filter, own: Option<u32>) -> usize {
        let state = &mut self.state;
        if state.aborted.is_some() {
            // `collect` does not look at the key then.
            return 0;
        }
        let ending = filter.source.map(|peer| state.peers.check(peer).map(|peer| peer.ending));
        let outcome = ending.transpose().and_then(|ending| {
            let Some(key) = state.inbox.find(&state.peers, &filter.pattern()) else {
                state.check_running()?;
                return Err(state.error_of(ending.unwrap_or(Ending::Dismissed)));
            };
            Ok(state.inbox.take(&mut state.peers, key, 1))
        });
        let receive = Receive { outcome: Some(outcome), own, waiters: WaitList::default() };
        let key = state.inbox.posted.post(filter.pattern(), receive);
        state.inbox.posted.retire(key);
        state.inbox.to_fetch.push(key);
        self.fetch_matched(io);
        key
    }

    /// Starts on the large messages that receives were given, whether or not those are polled.
    pub fn fetch_matched(&mut self, io: &mut Io) {
        let mut keys = std::mem::take(&mut self.state.inbox.to_fetch);
        // A failure shows again when the receive is collected.
        keys.drain(..).for_each(|key| _ = self.fetch(io, key));
        self.state.inbox.to_fetch = keys;
        if self.has_packets_due() {
            io.run_soon(self.state.id);
        }
    }

    /// If the receive has a large message that is not on its way, sees to that.
    fn fetch(&mut self, io: &mut Io, key: usize) -> Result<()> {
        let state = &mut self.state;
        let Some((pattern, receive)) = state.inbox.posted.get(key) else { return Ok(()) };
        let (Some(transfer_key), own) = (receive.transfer(), receive.own) else { return Ok(()) };
        let transfer = &mut state.incoming.transfers[transfer_key];
        if transfer.has_landed() && transfer.is_truncated() && !transfer.lent {
            // A cancelled receive's buffers were too short for it.
            transfer.stage = Stage::Announced;
        }
        if transfer.has_landed() && transfer.buffers.len() > 1 && !transfer.lent {
            // A cancelled receive had several buffers.
            let mut whole = io.allocator.take_spare_or_overflow(transfer.len as usize)?;
            transfer.buffers.copy_to(whole.grow(transfer.len as usize));
            transfer.buffers = BufferList::from_iter([whole]);
        }
        if transfer.has_landed() || transfer.ending.is_some() {
            return Ok(());
        }
        let (len, is_announced) = (transfer.len as usize, transfer.is_announced());
        if is_announced {
            let buffers = std::mem::take(&mut transfer.buffers);
            if let (true, Some(own)) = (std::mem::take(&mut transfer.lent), own) {
                state.inbox.own[own as usize] = buffers;
            }
        }
        let now = state.clock.follow(io);
        if pattern.source.is_none() {
            if state.peers[transfer.peer].health == Health::Stalled {
                if !state.held_up.contains(&key) {
                    state.held_up.push(key);
                    io.run_soon(state.id);
                }
                return Ok(());
            }
            state.schedule_review(io);
        }
        let buffers = match own {
            _ if !is_announced => return Ok(()),
            Some(own) => std::mem::take(&mut state.inbox.own[own as usize]),
            None => BufferList::from_iter([io.allocator.take_spare_or_overflow(len)?]),
        };
        state.incoming.transfers[transfer_key].lent = own.is_some();
        state.incoming.fetch(io, &mut state.peers, transfer_key, buffers, now);
        io.run_soon(state.id);
        Ok(())
    }

    /// [`Self::collect`] for the usual receive, which has one message or still
    /// waits for one. It gives `Break` for any other.
    #[inline(always)]
    pub fn collect_ready(&mut self, io: &mut Io, key: usize) -> ControlFlow<(), Option<Run>> {
        if self.state.aborted.is_some() {
            return ControlFlow::Break(());
        }
        let posted = &mut self.state.inbox.posted;
        let receive = posted.state(key);
        match &receive.outcome {
            None => io.waiters.register(&mut receive.waiters),
            Some(Ok(run)) if run.transfer().is_none() => {
                let run = receive.outcome.take().and_then(|run| run.ok()?.into_ready());
                posted.remove(key);
                return ControlFlow::Continue(run);
            }
            Some(_) => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(None)
    }

    /// The outcome of the receive under `key`, which is then gone. It has no body if the message lies
    /// in the caller's buffers. A receive from any peer whose large message has vanished with its
    /// sender gets a new key.
    #[inline]
    pub fn collect(
        &mut self,
        io: &mut Io,
        key: &mut usize,
        filter: &Filter,
    ) -> Option<Result<Run<Option<Buffer>>>> {
        if let Some(cause) = &self.state.aborted {
            return Some(Err(cause.clone()));
        }
        if let ControlFlow::Continue(run) = self.collect_ready(io, *key) {
            return run?.filter_map(|bytes| Some(Some(bytes))).map(Ok);
        }
        let posted = &mut self.state.inbox.posted;
        if let Some(Err(_)) = posted.state(*key).outcome {
            return posted.remove(*key).outcome?.err().map(Err);
        }
        self.collect_slowly(io, key, filter)
    }

    /// [`Self::collect`], for a message that is large.
    #[inline(never)]
    fn collect_slowly(
        &mut self,
        io: &mut Io,
        key: &mut usize,
        filter: &Filter,
    ) -> Option<Result<Run<Option<Buffer>>>> {
        if let Err(error) = self.fetch(io, *key) {
            self.cancel(io, *key);
            return Some(Err(error));
        }
        let state = &mut self.state;
        let receive = state.inbox.posted.state(*key);
        let (transfer_key, own) = (receive.transfer()?, receive.own);
        let transfer = &mut state.incoming.transfers[transfer_key];
        let vanished = transfer.ending.filter(|_| transfer.is_announced());
        if !transfer.has_landed() && vanished.is_none() {
            io.waiters.register(&mut transfer.waiters);
            io.waiters.register(&mut receive.waiters);
            return None;
        }
        let mut transfer = state.incoming.remove(&mut state.peers, transfer_key);
        io.run_soon(state.id);
        let Some(Ok(run)) = &mut receive.outcome else { return None };
        if vanished.is_none() && !transfer.lent {
            run.body = Body::Bytes(transfer.buffers.pop()?);
            return self.collect(io, key, filter);
        }
        let run = state.inbox.posted.remove(*key).outcome?.ok()?;
        if let (true, Some(own)) = (transfer.lent, own) {
            state.inbox.own[own as usize] = transfer.buffers;
        }
        match vanished {
            None => run.filter_map(|_| Some(None)).map(Ok),
            Some(ending) if filter.source.is_some() => Some(Err(state.error_of(ending))),
            Some(_) => {
                *key = self.post(io, filter, own);
                self.collect(io, key, filter)
            }
        }
    }

    /// Withdraws a receive. A message that it was given goes to the next, and its transfer goes on.
    pub fn cancel(&mut self, io: &mut Io, key: usize) {
        let state = &mut self.state;
        let source = state.inbox.posted.retire(key).0.source;
        match (state.inbox.posted.remove(key).outcome, source) {
            (Some(Ok(run)), _) => self.restore(io, run),
            (None, Some(source)) => state.peers[PeerIndex(source)].awaited -= 1,
            _ => {}
        }
    }

    /// Takes back messages that a dropped receive or stream has not handed out.
    pub fn put_back(&mut self, io: &mut Io, run: Run) {
        let run = run.filter_map(|buffer| Some(Body::Bytes(buffer)));
        run.into_iter().for_each(|run| self.restore(io, run));
    }

    pub fn restore(&mut self, io: &mut Io, run: Run<Body>) {
        let state = &mut self.state;
        run.transfer().into_iter().for_each(|key| state.incoming.transfers[key].lent = false);
        state.inbox.restore(io, &mut state.peers, run);
        self.fetch_matched(io);
    }
}
