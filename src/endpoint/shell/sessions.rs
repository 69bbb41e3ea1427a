//! What becomes of peers: they are added, pinged and forgotten, and their sessions begin and end.

use super::{
    super::{EndpointAddress, Peer, PeerEvent},
    peers::{History, PeerState},
    state::Shell,
};
use crate::{
    Error, ErrorKind, Result,
    poller::Io,
    proto::endpoint::transport::{Change, Ending, PeerIndex},
};
use std::time::Duration;

impl Shell {
    pub fn add_peer(&mut self, io: &mut Io, address: &EndpointAddress) -> Result<Peer> {
        self.check_running()?;
        let added = self.peers.add(address.name, PeerState::at(&address.rails));
        let message = "the endpoint's table of peers is full: `forget` some and receive what they have \
                       sent, or raise `max_peers`";
        let index = added.ok_or_else(|| Error::new(ErrorKind::OutOfResources, message))?;
        self.take_changes(io);
        let history = &mut self.peers[index].history;
        history.has_untold_loss &= !std::mem::take(&mut history.is_gone);
        history.is_known = true;
        Ok(self.peers.handle(index))
    }

    pub fn forget(&mut self, io: &mut Io, peer: Peer) {
        if self.peers.get(peer).is_some() && !self.closing.is_aborted {
            self.dismiss(io, peer.index);
            self.send_due(io);
        }
    }

    /// Ends a session at once. A peer that may lack messages must not take that for a goodbye.
    pub fn dismiss(&mut self, io: &mut Io, index: PeerIndex) {
        self.peers.read_acks();
        if !self.peers[index].history.is_gone {
            let is_cut_short = self.peers.is_owed_messages(index);
            self.peers.dismiss(index, is_cut_short);
        }
        self.take_changes(io);
    }

    /// Starts a ping, and gives the peer's history up to now.
    pub fn start_ping(&mut self, peer: Peer) -> Result<History> {
        self.check_running()?;
        let before = *self.peers.history(peer)?;
        if before.is_gone {
            return Err(self.error_of(before.ending));
        }
        self.read_clock();
        self.peers.ping(peer.index);
        Ok(before)
    }

    pub fn ping_outcome(
        &mut self,
        io: &mut Io,
        peer: Peer,
        before: &History,
    ) -> Result<Option<Duration>> {
        self.check_intact()?;
        io.waiters.register(&mut self.ping_waiters);
        match *self.peers.history(peer)? {
            now if now.answers != before.answers => Ok(Some(Duration::from_nanos(now.round_trip))),
            now if now.endings != before.endings => Err(self.error_of(now.ending)),
            _ => Ok(None),
        }
    }

    /// Acts on what the transport has found. It follows each call that may have found something.
    #[inline]
    pub fn take_changes(&mut self, io: &mut Io) {
        while let Some((index, change)) = self.peers.next_change() {
            self.on_change(io, index, change);
        }
    }

    #[inline(never)]
    fn on_change(&mut self, io: &mut Io, index: PeerIndex, change: Change) {
        let (handle, history) = (self.peers.handle(index), &mut self.peers[index].history);
        let event = match change {
            Change::Acknowledged => return self.wake_waiters(io, index, false),
            Change::Answered(round_trip) => {
                (history.answers, history.round_trip) =
                    (history.answers.wrapping_add(1), round_trip);
                // Receives that it has held up can go on.
                io.run_soon(self.id);
                return io.waiters.notify(&mut self.ping_waiters);
            }
            Change::Opened => {
                (history.is_known, history.is_gone) = (true, false);
                PeerEvent::Seen(handle)
            }
            Change::Restarted => {
                history.is_gone = false;
                // Packs that were made for its last life may not fit.
                if self.rails.room(&self.peers[index]).0 < self.peers.work(index).pack_len {
                    self.drop_outbox(io, index, Ending::Restarted);
                }
                PeerEvent::Restarted(handle)
            }
            Change::Ended(ending) => {
                self.end_session(io, index, ending);
                match ending {
                    Ending::Dismissed => return,
                    Ending::Goodbye => PeerEvent::SaidGoodbye(handle),
                    Ending::Restarted => PeerEvent::Restarted(handle),
                    Ending::Silent | Ending::Reset | Ending::Faulty => PeerEvent::Lost(handle),
                }
            }
        };
        self.events.push(event);
        io.waiters.notify(&mut self.events.waiters);
    }

    /// Fails all that depends on a peer. What has arrived from it can still be received.
    fn end_session(&mut self, io: &mut Io, index: PeerIndex, ending: Ending) {
        let PeerState { overflow, history, is_assembling, .. } = &mut self.peers[index];
        *is_assembling = false;
        (history.ending, history.is_gone) = (ending, ending != Ending::Restarted);
        history.endings = history.endings.wrapping_add(1);
        io.waiters.notify(&mut self.ping_waiters);
        // The next session starts with no tag paused.
        overflow.iter_mut().for_each(|it| it.resume_tags().for_each(drop));
        self.channels.retire(io, |channel| channel.peer == Some(index));
        let Some(active) = self.peers.active(index) else { return };
        active.work.assembly = None;
        if self.peers[index].awaited > 0 {
            self.end_transfers(ending, |peer| peer == index);
            let error = self.error_of(ending);
            for key in self.inbox.posted.waiting(|pattern| pattern.source == Some(index.0)) {
                self.inbox.settle(io, &mut self.peers, key, Err(error.clone()));
            }
        }
        self.drop_outbox(io, index, ending);
    }

    /// Frees what was to be sent to a peer.
    fn drop_outbox(&mut self, io: &mut Io, index: PeerIndex, cause: Ending) {
        if self.peers.is_owed_messages(index) {
            self.note_loss(index, cause);
        }
        let work = self.peers.work(index);
        work.wake_all(io);
        (work.outbox, work.pack_len, work.paused_tags, work.reviewed) = Default::default();
        let history = &mut self.peers[index].history;
        history.outboxes = history.outboxes.wrapping_add(1);
    }

    /// Has flushes, the next send and `close` say that a peer lacks messages.
    pub fn note_loss(&mut self, index: PeerIndex, cause: Ending) {
        let history = &mut self.peers[index].history;
        (history.has_untold_loss, history.ending) = (true, cause);
        history.losses = history.losses.wrapping_add(1);
        if self.closing.refusal.is_some() && self.closing.loss.is_none() {
            self.closing.loss = Some(self.error_of(cause));
        }
    }

    /// The error of what a session's end cut short. An endpoint that has stopped gives its cause.
    #[cold]
    pub fn error_of(&self, ending: Ending) -> Error {
        let (kind, message) = match (ending, &self.closing.refusal) {
            (Ending::Silent, _) => (
                ErrorKind::PeerLost,
                "the peer did not answer within the endpoint's `peer_timeout`: it died, the path to it \
                 is cut, or it speaks another version of the endpoint protocol. `Endpoint::peer` lets you try it again",
            ),
            (Ending::Reset, _) => (
                ErrorKind::PeerLost,
                "the peer has taken this endpoint for lost, or has left with messages for it \
                 undelivered. `Endpoint::peer` lets you try it again",
            ),
            (Ending::Restarted, _) => (
                ErrorKind::PeerLost,
                "the peer has restarted, and what was under way is lost. New messages reach it",
            ),
            (Ending::Goodbye, _) => (ErrorKind::Disconnected, "the peer has closed its endpoint"),
            (Ending::Faulty, _) => {
                (ErrorKind::Protocol, "the peer has broken the endpoint protocol")
            }
            (Ending::Dismissed, None) => {
                (ErrorKind::Closed, "the peer was forgotten by this endpoint")
            }
            (Ending::Dismissed, Some(cause)) => return cause.clone(),
        };
        Error::new(kind, message)
    }
}
