//! The send queue of a UD queue pair, which has a link to each destination.

use super::{
    super::{
        backlog::{Backlog, Successes},
        broken_protocol,
        control::{End, Pairing, Role},
        groups::Destination,
        link::with_immediate,
        record::{DATAGRAM_PREFIX, GROUP_PREFIX, Header, Kind, State},
        ring::news,
    },
    Ending, GROUP_NUMBER, ShmDriver,
};
use crate::{
    Error, ErrorKind,
    fabric::{SendRequest, Sge, Status, TransportKind, Verb, WorkId, driver::PartlyPosted},
};
use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// How long a full ring holds up the send queue. Then datagrams to it are dropped until it has room.
const HOLD: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Datagrams {
    pub backlog: Backlog,
    pub outgoing: BTreeMap<Destination, usize>,
    pub incoming: Vec<usize>,
    /// The last entry of `outgoing` that was used.
    recent: Option<(Destination, usize)>,
    /// Links with records that are not published yet.
    written: Vec<usize>,
    /// The link whose full ring holds up the backlog.
    held_by: Option<usize>,
}

impl Datagrams {
    pub fn links(&self) -> Vec<usize> {
        self.outgoing.values().chain(&self.incoming).copied().collect()
    }

    pub fn forget(&mut self, link: usize, destination: Destination) {
        if self.outgoing.get(&destination) == Some(&link) {
            self.outgoing.remove(&destination);
        }
        self.incoming.retain(|&other| other != link);
        self.written.retain(|&other| other != link);
        self.recent = None;
    }
}

impl ShmDriver {
    /// Posts to a queue pair that has no link of its own: a UD one, or one that cannot send.
    ///
    /// # Safety
    /// As for [`Driver::post_sends`](crate::fabric::Driver::post_sends).
    #[inline(never)]
    pub(super) unsafe fn post_unlinked(
        &mut self,
        index: usize,
        first: WorkId,
        requests: &[SendRequest],
        sges: &[Sge],
    ) -> Result<(), PartlyPosted> {
        let queue = &mut self.queues[index];
        if queue.stopped {
            let flush = |i| self.outbox.end(queue.address.number, first.after(i), Status::FLUSHED);
            (0..requests.len()).for_each(flush);
            return Ok(());
        }
        // SAFETY: the caller's promise is the same.
        unsafe { queue.datagrams.backlog.extend(first, requests, sges) };
        // Otherwise its peer was gone before it connected, and it is about to be stopped.
        if queue.transport == TransportKind::UnreliableDatagram {
            self.send_datagrams(index);
        }
        Ok(())
    }

    /// Works off the backlog, and returns whether any request completed.
    fn send_datagrams(&mut self, queue: usize) -> bool {
        let mut backlog = std::mem::take(&mut self.queues[queue].datagrams.backlog);
        self.queues[queue].datagrams.held_by = None;
        let (mut successes, mut worked, mut refreshed) = (Successes::default(), false, false);
        while let Some((id, request, sges)) = backlog.front() {
            // SAFETY: the memory and the route of a request in the backlog are valid.
            match unsafe { self.send_datagram(queue, request, sges, &mut refreshed) } {
                Ok(false) => break,
                Ok(true) => {}
                Err(error) if error.kind() == ErrorKind::PeerLost => {}
                Err(error) => tracing::warn!(%error, "a datagram is dropped"),
            }
            successes.add(id, request.flags);
            backlog.pop();
            worked = true;
        }
        self.queues[queue].datagrams.backlog = backlog;
        while let Some(index) = self.queues[queue].datagrams.written.pop() {
            let link = &mut self.links[index];
            link.halves.finish(&self.peers[link.peer]);
            if !link.is_attached() {
                // The peer's half may be in the socket, and say that the peer must be rung.
                let peer = link.peer;
                self.catch_up(peer);
            }
        }
        successes.report(self.queues[queue].address.number, &mut self.outbox);
        worked
    }

    /// Writes a datagram to each of its destinations, unless one of them holds it up.
    ///
    /// # Safety
    /// The request's memory and route are valid.
    #[inline]
    unsafe fn send_datagram(
        &mut self,
        queue: usize,
        request: &SendRequest,
        sges: &[Sge],
        refreshed: &mut bool,
    ) -> Result<bool, Error> {
        let Verb::SendTo { route, number, qkey } = request.verb else {
            return Err(Error::unsupported("a UD queue pair", "a request that is no datagram"));
        };
        // SAFETY: the caller's promise.
        let gid = unsafe { route.as_ref() }.target.gid;
        let (qkey, len) = (u64::from(qkey.get()), request.len as usize);
        if number != GROUP_NUMBER {
            let header =
                with_immediate(Header::new(Kind::Datagram, DATAGRAM_PREFIX + len), request);
            let link = self.link_to(queue, (gid, number))?;
            if self.holds_up(link, header) {
                return Ok(false);
            }
            // SAFETY: the caller's promise.
            unsafe { self.write_datagram(link, header, &[qkey], sges) };
            return Ok(true);
        }
        if !std::mem::replace(refreshed, true) {
            self.directory.refresh();
        }
        let header = with_immediate(Header::new(Kind::GroupDatagram, GROUP_PREFIX + len), request);
        let members = self.directory.members(&self.names, self.gid, gid)?;
        for &member in members.iter() {
            match self.link_to(queue, member) {
                Ok(link) if self.holds_up(link, header) => return Ok(false),
                Ok(_) => {}
                Err(_) => self.directory.forget(gid),
            }
        }
        let [high, low]: [u64; 2] = zerocopy::transmute!(gid.to_bytes());
        for member in members.iter() {
            if let Some(&link) = self.queues[queue].datagrams.outgoing.get(member) {
                // SAFETY: the caller's promise.
                unsafe { self.write_datagram(link, header, &[qkey, high, low], sges) };
            }
        }
        Ok(true)
    }

    /// The link to a destination, made now if there is none that is still open.
    #[inline]
    fn link_to(&mut self, queue: usize, destination: Destination) -> Result<usize, Error> {
        let datagrams = &mut self.queues[queue].datagrams;
        if datagrams.recent.is_none_or(|(recent, _)| recent != destination) {
            datagrams.recent =
                datagrams.outgoing.get(&destination).map(|&link| (destination, link));
        }
        match datagrams.recent.map(|(_, link)| link) {
            Some(link) if self.is_heard(link) => Ok(link),
            stale => self.relink(queue, destination, stale),
        }
    }

    #[inline]
    fn is_heard(&self, index: usize) -> bool {
        let link = &self.links[index];
        link.lost.is_none() && matches!(link.halves.peer_state(), Ok(State::Absent | State::Open))
    }

    #[cold]
    fn relink(
        &mut self,
        queue: usize,
        destination: Destination,
        stale: Option<usize>,
    ) -> Result<usize, Error> {
        if let Some(stale) = stale {
            self.close_link(stale, Ending::Abrupt);
        }
        let peer = self.reach_peer(destination.0)?;
        self.serial = self.serial.wrapping_add(1);
        let local = End { number: self.queues[queue].address.number, proof: self.serial };
        let remote = End { number: destination.1, proof: 0 };
        let link =
            self.add_link(queue, peer, Pairing { role: Role::DatagramSender, local, remote })?;
        self.queues[queue].datagrams.outgoing.insert(destination, link);
        Ok(link)
    }

    /// Whether the send queue must wait for room in this link's ring.
    #[inline]
    fn holds_up(&mut self, index: usize, header: Header) -> bool {
        let link = &mut self.links[index];
        // Looking for room may publish a batch.
        let datagrams = &mut self.queues[link.queue].datagrams;
        if !link.halves.has_news() {
            datagrams.written.push(index);
        }
        match link.halves.has_room(header) {
            Ok(true) => link.full_since = None,
            Ok(false) => {
                let now = Instant::now();
                let end = *link.full_since.get_or_insert(now) + HOLD;
                if now < end {
                    (link.deadline, datagrams.held_by) = (Some(end), Some(index));
                    link.awaits_room = true;
                    if link.watching & news::PROGRESS == 0 {
                        self.heat(index);
                    }
                    return true;
                }
            }
            Err(fault) => link.lost = Some(broken_protocol(fault)),
        }
        false
    }

    /// # Safety
    /// The memory of `sges` is readable.
    #[inline]
    unsafe fn write_datagram(&mut self, link: usize, header: Header, prefix: &[u64], sges: &[Sge]) {
        // SAFETY: the caller's promise. A datagram that does not fit is dropped.
        let _ = unsafe { self.links[link].halves.write(header, prefix, sges) };
    }

    /// Removes the link if its receiver has gone, and retries what it holds up.
    pub(super) fn look_at_sender(&mut self, index: usize) -> bool {
        let link = &mut self.links[index];
        let queue = link.queue;
        let holds = std::mem::take(&mut link.awaits_room)
            && self.queues[queue].datagrams.held_by == Some(index);
        let gone = !self.is_heard(index);
        if gone {
            self.close_link(index, Ending::Abrupt);
        }
        (holds && self.send_datagrams(queue)) | gone
    }
}
