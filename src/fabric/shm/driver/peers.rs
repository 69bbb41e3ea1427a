//! The sockets to other drivers, and what arrives on them.
//!
//! Nothing here removes a link or stops a queue pair: links are only marked, and made active.

use super::{
    super::{
        control::{self, Channel, Incoming, Message, Need, VISITOR_LEN},
        errors::broken_protocol,
        peer::Pages,
        ring::HALF_LEN,
        segment::{Segment, Sharing},
    },
    ShmDriver,
    peer_table::{
        INBOUND, INDEX, LISTENER, OUTBOUND, UNIDENTIFIED, exhausted, gone, say_exhausted, spare,
    },
    queue_pair::Offer,
};
use crate::{
    Error, ErrorKind, Result,
    address::Gid,
    fabric::{Interest, Ready},
};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    net::SocketType,
};
use std::{
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::{Duration, Instant},
};

// A selector token is one of these over an index.

/// A driver says hello as it dials, so callers that have not are few, or not drivers.
const MOST_UNIDENTIFIED: usize = 64;
/// More than a socket can hold, and a bound on what a peer that never pauses gets in one turn.
const MESSAGES_A_TURN: usize = 4096;
/// The pause when descriptors have run out.
const RETRY: Duration = Duration::from_millis(20);

impl ShmDriver {
    /// The peer with this GID, with a channel to it. `PeerLost` says that there is none.
    pub(super) fn reach_peer(&mut self, gid: Gid) -> Result<usize> {
        let peer = self.peers.find_or_add(gid);
        if let Err(error) = self.open_channel(peer) {
            // With no channel, hanging up is the only way to end the peer's wait.
            let is_mute = error.kind() == ErrorKind::OutOfResources && self.peers[peer].links == 0;
            if self.peers[peer].inbound.is_none() || is_mute {
                self.lose_peer(peer, &error);
            }
            return Err(error);
        }
        Ok(peer)
    }

    pub(super) fn open_channel(&mut self, index: usize) -> Result<Arc<Channel>> {
        let peer = &mut self.peers[index];
        if let Some(channel) = &peer.channel {
            return Ok(channel.clone());
        }
        let failed = |cause| match cause {
            Errno::CONNREFUSED | Errno::PIPE | Errno::CONNRESET => {
                let message = format!(
                    "cannot reach the peer {}: it has ended, or is in another network \
                     namespace or on another host. shm works within one host only",
                    peer.gid
                );
                Error::new(ErrorKind::PeerLost, message)
            }
            _ => Error::os(format_args!("reach the peer {}", peer.gid), cause),
        };
        if peer.lost {
            return Err(gone());
        }
        let socket =
            control::dial(&self.names.driver(peer.gid), SocketType::SEQPACKET).map_err(failed)?;
        let (visitor, shared) =
            Segment::create("verbline-visitor", VISITOR_LEN, Sharing::Writable)?;
        let (bell, table) = (self.bell_descriptor.as_fd(), self.exports.table_descriptor.as_fd());
        let pages = [bell, table, shared.as_fd(), self.selector.bell()];
        Message::Hello(self.gid).send(&socket, &pages).map_err(|cause| {
            if Message::Exhausted.waits_in(&socket) { exhausted() } else { failed(cause) }
        })?;
        let channel =
            Channel::new(socket, visitor, self.selector.clone(), OUTBOUND | index as u64)?;
        Ok(peer.channel.insert(Arc::new(channel)).clone())
    }

    /// Lets a peer reach the device's windows.
    pub(super) fn admit(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        if let Some(channel) = &peer.channel
            && !std::mem::replace(&mut peer.admitted, true)
        {
            self.exports.admit(channel);
        }
    }

    pub(super) fn service_peers(&mut self, ready: &[Ready], now: Instant) {
        for &Ready { token, flags } in ready {
            let index = (token & INDEX) as usize;
            // An earlier token may have ended this one's peer.
            let known = self.peers.known.get(index).is_some_and(|peer| !peer.lost);
            match token & !INDEX {
                LISTENER => self.take_callers(),
                UNIDENTIFIED => self.hear_stranger(token),
                INBOUND if known => drop(self.hear_peer(index)),
                OUTBOUND if known && flags.intersects(Interest::HUP | Interest::ERR) => {
                    self.notice_hang_up(index);
                }
                OUTBOUND if known => self.flush_channel(index),
                _ => {}
            }
        }
        if self.peers.retry_at.take_if(|due| *due <= now).is_some() {
            // Changing the interest of a descriptor that is in the set takes no memory.
            let _ = self.selector.modify(&self.peers.listener, LISTENER, Interest::IN);
            self.peers.spare = self.peers.spare.take().or_else(|| spare().ok());
            let peers: Vec<_> = self.peers.by_gid.values().copied().collect();
            peers.into_iter().for_each(|peer| self.flush_channel(peer));
        }
    }

    fn notice_hang_up(&mut self, index: usize) {
        let Some(channel) = self.peers[index].channel.clone().filter(|to| to.has_hung_up()) else {
            return;
        };
        // What it said before it went still counts.
        self.catch_up(index);
        if !channel.is_retired() {
            self.lose_peer(index, &self.peers.why_gone(index));
        }
    }

    fn flush_channel(&mut self, peer: usize) {
        if self.peers[peer].channel.as_ref().is_some_and(|channel| !channel.flush()) {
            self.peers.retry_at.get_or_insert_with(|| Instant::now() + RETRY);
        }
    }

    /// Reads all that a peer has said by now, and returns whether that was anything.
    pub(super) fn catch_up(&mut self, index: usize) -> bool {
        if self.peers[index].inbound.is_some() || self.peers[index].lost {
            return self.hear_peer(index);
        }
        let unidentified: Vec<_> = self.peers.unidentified.keys().copied().collect();
        unidentified.into_iter().for_each(|token| self.hear_stranger(token));
        self.take_callers();
        self.peers.known.get(index).is_none_or(|peer| peer.pages.is_some())
    }

    fn take_callers(&mut self) {
        for _ in 0..MESSAGES_A_TURN {
            let socket = match control::accept(&self.peers.listener) {
                Ok(Some(socket)) => socket,
                Ok(None) | Err(Errno::INTR | Errno::CONNABORTED) => continue,
                Err(Errno::AGAIN) => return,
                Err(cause) => {
                    // Out of descriptors. The listener stays readable, so it is not watched.
                    let _ = self.selector.modify(&self.peers.listener, LISTENER, Interest::empty());
                    self.peers.retry_at.get_or_insert_with(|| Instant::now() + RETRY);
                    // The kernel says so even if nobody calls.
                    let mut listener = [PollFd::new(&self.peers.listener, PollFlags::IN)];
                    if poll(&mut listener, Some(&Timespec::default())) == Ok(1) {
                        self.peers.turn_away_caller();
                        self.give_up_unheard(&Error::os("take a peer's call", cause));
                    }
                    return;
                }
            };
            self.peers.callers += 1;
            let token = UNIDENTIFIED | self.peers.callers;
            if self.selector.add(&socket, token, Interest::IN).is_ok() {
                self.peers.unidentified.insert(token, socket);
                self.hear_stranger(token);
            }
            if self.peers.unidentified.len() > MOST_UNIDENTIFIED
                && let Some((_, oldest)) = self.peers.unidentified.pop_first()
            {
                self.selector.remove(oldest);
            }
        }
    }

    /// Ends the wait for peers to call back, as a caller, who may be any of them, cannot be taken.
    fn give_up_unheard(&mut self, error: &Error) {
        let known = self.peers.by_gid.values().copied();
        let unheard: Vec<_> = known.filter(|&peer| self.peers[peer].inbound.is_none()).collect();
        unheard.into_iter().for_each(|peer| self.lose_peer(peer, error));
    }

    fn hear_stranger(&mut self, token: u64) {
        let Some(socket) = self.peers.unidentified.remove(&token) else { return };
        let hello = match control::hear(&socket) {
            Ok(Incoming::Nothing) => return drop(self.peers.unidentified.insert(token, socket)),
            Ok(Incoming::Message(Message::Hello(gid), pages)) => {
                Pages::open(pages).map(|pages| (gid, pages))
            }
            Ok(_) => Err(broken_protocol("it did not say hello")),
            Err(error) => Err(error),
        };
        let (gid, pages) = match hello {
            Ok(hello) => hello,
            Err(error) => {
                crate::log::warn!(%error, "an shm peer is turned away");
                if error.kind() == ErrorKind::OutOfResources {
                    say_exhausted(&socket);
                    self.give_up_unheard(&error);
                }
                return self.selector.remove(socket);
            }
        };
        // A peer dials again only when it has given up its earlier sockets.
        if let Some(&old) = self.peers.by_gid.get(&gid)
            && self.peers[old].inbound.is_some()
        {
            self.lose_peer(old, &self.peers.why_gone(old));
        }
        let index = self.peers.find_or_add(gid);
        let _ = self.selector.modify(&socket, INBOUND | index as u64, Interest::IN);
        (self.peers[index].inbound, self.peers[index].pages) = (Some(socket), Some(pages));
        self.hear_peer(index);
    }

    fn hear_peer(&mut self, index: usize) -> bool {
        for count in 0..MESSAGES_A_TURN {
            let Some(socket) = &self.peers[index].inbound else { return false };
            let outcome = control::hear(socket).and_then(|heard| match heard {
                Incoming::Message(message, descriptors) => {
                    self.obey(index, message, &descriptors).map(|()| true)
                }
                Incoming::Nothing => Ok(false),
                Incoming::HangUp => Err(self.peers.why_gone(index)),
            });
            match outcome {
                Ok(true) => {}
                Ok(false) => return count > 0,
                Err(error) => {
                    self.lose_peer(index, &error);
                    break;
                }
            }
        }
        true
    }

    fn obey(&mut self, peer: usize, message: Message, descriptors: &[OwnedFd]) -> Result<()> {
        match (message, descriptors) {
            (Message::Offer { pairing, slot, rnr_delay }, [half]) => {
                let half = Segment::open(half, HALF_LEN, Sharing::ReadOnly)?.sized();
                self.take_offer(Offer { peer, pairing: pairing.mirrored(), half, slot, rnr_delay });
            }
            (Message::Refuse(pairing), []) => {
                if let Some(link) = self.unanswered_link(peer, pairing.mirrored()) {
                    let message = "the peer's queue pair does not answer: it is closed, reset, \
                                   of another transport or connected elsewhere";
                    self.links[link].lost.get_or_insert(Error::new(ErrorKind::PeerLost, message));
                    self.activate(link);
                }
            }
            (Message::Exhausted, []) => return Err(exhausted()),
            (Message::ExhaustedFor(pairing), []) => {
                if let Some(link) = self.unanswered_link(peer, pairing.mirrored()) {
                    self.links[link].lost = Some(exhausted());
                    self.activate(link);
                }
            }
            (Message::Lend { key, address, len, need }, arena) => {
                let len = usize::try_from(len).unwrap_or(0);
                let segment = match arena {
                    [arena] => Segment::open(arena, len, Sharing::Writable),
                    _ => Err(broken_protocol("a loan has no arena")),
                };
                match (segment, need, &self.peers[peer].channel) {
                    (Err(_), Need::Optional, Some(channel)) => {
                        channel.send(Message::Decline(key), None)
                    }
                    (segment, ..) => self.peers[peer].borrow_arena(key, address, segment?),
                }
                // An access to a window may be waiting for it.
                for link in self.links_to(peer) {
                    if self.links[link].has_sends() {
                        self.activate(link);
                    }
                }
            }
            (Message::Decline(key), []) => {
                self.peers[peer].channel.iter().for_each(|channel| channel.on_declined(key));
            }
            (Message::Recall(key), []) => self.peers[peer].return_arena(key),
            _ => return Err(broken_protocol("a control message is out of place")),
        }
        Ok(())
    }

    fn links_to(&self, peer: usize) -> Vec<usize> {
        self.links.iter().filter(|(_, link)| link.peer == peer).map(|(index, _)| index).collect()
    }

    /// Stops hearing a peer. Its links deliver what they hold, and then end with `error`.
    fn lose_peer(&mut self, index: usize, error: &Error) {
        for link in self.links_to(index) {
            self.links[link].lost.get_or_insert_with(|| error.clone());
            self.activate(link);
        }
        for (_, queue) in &mut self.queues {
            queue.offers.retain(|offer| offer.peer != index);
        }
        let peer = &mut self.peers.known[index];
        self.peers.by_gid.remove(&peer.gid);
        peer.lost = true;
        if error.kind() == ErrorKind::OutOfResources {
            // On both sockets, as the peer may notice either's hang-up first.
            peer.inbound.iter().for_each(say_exhausted);
            peer.channel.iter().for_each(|channel| channel.send(Message::Exhausted, None));
        } else if let (Some(inbound), Some(channel)) = (&peer.inbound, &peer.channel)
            && channel.was_told(Message::Exhausted)
        {
            // It may have dialled since, and would take this hang-up for a death.
            let _ = Message::TurnedAway.send(inbound, &[]);
        }
        peer.inbound.take().inspect(|socket| self.selector.remove(socket));
        peer.channel.as_ref().inspect(|channel| channel.retire());
        self.remove_peer_if_unused(index);
    }

    /// Notes that one of a peer's links has gone.
    pub(super) fn release_peer(&mut self, index: usize) {
        self.peers[index].links -= 1;
        self.remove_peer_if_unused(index);
    }

    fn remove_peer_if_unused(&mut self, index: usize) {
        if self.peers[index].lost && self.peers[index].links == 0 {
            // Only now is it sure that the peer enters no window again.
            if let Some(channel) = self.peers.known.remove(index).channel {
                self.exports.dismiss(&channel);
            }
        }
    }

    pub(super) fn hang_up_on_all(&mut self) {
        let peers: Vec<_> = self.peers.by_gid.values().copied().collect();
        peers.into_iter().for_each(|peer| self.lose_peer(peer, &gone()));
    }
}
