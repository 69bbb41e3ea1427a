//! The send queue of a UD queue pair, which has a link to each destination.

use super::{
    super::{
        backlog::Successes,
        control::{End, Pairing, Role},
        errors::broken_protocol,
        groups::Destination,
        link::{datagram_header, with_immediate},
        record::{GROUP_PREFIX, Header, Kind, State},
        ring::news,
    },
    Ending, GROUP_NUMBER, ShmDriver,
};
use crate::{
    Error, ErrorKind,
    address::Gid,
    fabric::{SendRequest, Sge, Status, TransportKind, Verb, WorkId, driver::PartlyPosted},
};
use std::time::{Duration, Instant};

/// How long a full ring holds up the send queue. Then datagrams to it are dropped until it has room.
const HOLD: Duration = Duration::from_millis(10);

/// One go at a send queue.
#[derive(Default)]
struct Pass {
    successes: Successes,
    /// It has checked for news of groups.
    knows_groups: bool,
}

#[cold]
fn note_drop(error: &Error) {
    // Datagrams to nobody vanish without a word.
    if error.kind() != ErrorKind::PeerLost {
        crate::log::warn!(%error, "a datagram is dropped");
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
        chain: &[SendRequest],
        mut sges: &[Sge],
    ) -> Result<(), PartlyPosted> {
        let queue = &mut self.queues[index];
        if queue.stopped {
            let flush = |i| self.outbox.end(queue.address.number, first.after(i), Status::FLUSHED);
            (0..chain.len()).for_each(flush);
            return Ok(());
        }
        let (mut pass, mut count) = (Pass::default(), 0);
        // A connected queue pair gets here only if its peer was gone, and is about to be stopped.
        if queue.transport == TransportKind::UnreliableDatagram
            && queue.datagrams.backlog.is_empty()
        {
            while count < chain.len() {
                let request = &chain[count];
                let (own, rest) = sges.split_at(request.segments.into());
                // SAFETY: the caller keeps the memory and the route valid.
                if !unsafe { self.dispose_of(index, first.after(count), request, own, &mut pass) } {
                    break;
                }
                (sges, count) = (rest, count + 1);
            }
            self.end_pass(index, pass);
        }
        if count < chain.len() {
            let backlog = &mut self.queues[index].datagrams.backlog;
            // SAFETY: the caller's promise is the same.
            unsafe { backlog.extend(first, chain, count, sges) };
        }
        Ok(())
    }

    /// Works off the backlog, and returns whether any request completed.
    fn resume_datagrams(&mut self, queue: usize) -> bool {
        let mut backlog = std::mem::take(&mut self.queues[queue].datagrams.backlog);
        let (mut pass, mut worked) = (Pass::default(), false);
        while let Some((id, request, sges)) = backlog.front() {
            // SAFETY: the memory and the route of a request in the backlog are valid.
            if !unsafe { self.dispose_of(queue, id, request, sges, &mut pass) } {
                break;
            }
            backlog.pop();
            worked = true;
        }
        self.queues[queue].datagrams.backlog = backlog;
        self.end_pass(queue, pass);
        worked
    }

    /// Sends or drops a datagram. False if it must wait.
    ///
    /// # Safety
    /// The request's memory and route are valid.
    #[inline(always)]
    unsafe fn dispose_of(
        &mut self,
        queue: usize,
        id: WorkId,
        request: &SendRequest,
        sges: &[Sge],
        pass: &mut Pass,
    ) -> bool {
        // SAFETY: the caller's promise is the same.
        match unsafe { self.send_datagram(queue, request, sges, pass) } {
            Ok(false) => return false,
            Ok(true) => {}
            Err(error) => note_drop(&error),
        }
        pass.successes.add(id, request.flags);
        true
    }

    /// Publishes what a pass wrote, and completes it.
    #[inline]
    fn end_pass(&mut self, queue: usize, mut pass: Pass) {
        while let Some(index) = self.queues[queue].datagrams.written.pop() {
            let link = &mut self.links[index];
            link.halves.finish(&self.peers[link.peer]);
            if !link.is_attached() {
                // The peer's half may be in the socket, and say that the peer must be rung.
                let peer = link.peer;
                self.catch_up(peer);
            }
        }
        pass.successes.report_all(self.queues[queue].address.number, &mut self.outbox);
    }

    /// Writes a datagram to each of its destinations, unless one of them holds it up.
    ///
    /// # Safety
    /// The request's memory and route are valid.
    #[inline(always)]
    unsafe fn send_datagram(
        &mut self,
        queue: usize,
        request: &SendRequest,
        sges: &[Sge],
        pass: &mut Pass,
    ) -> Result<bool, Error> {
        let Verb::SendTo { route, number, qkey } = request.verb else {
            return Err(Error::unsupported("a UD queue pair", "a request that is no datagram"));
        };
        // SAFETY: the caller's promise.
        let gid = unsafe { route.as_ref() }.target.gid;
        if number != GROUP_NUMBER {
            let (header, prefix) = datagram_header(request, qkey.get());
            let link = self.link_to(queue, (gid, number))?;
            if self.holds_up(link, header) {
                return Ok(false);
            }
            // SAFETY: the caller's promise.
            unsafe { self.write_datagram(link, header, prefix.as_slice(), sges) };
            return Ok(true);
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.send_to_group(queue, (gid, qkey.get().into()), request, sges, pass) }
    }

    /// # Safety
    /// The memory of `sges` is readable.
    #[inline(never)]
    unsafe fn send_to_group(
        &mut self,
        queue: usize,
        (gid, qkey): (Gid, u64),
        request: &SendRequest,
        sges: &[Sge],
        pass: &mut Pass,
    ) -> Result<bool, Error> {
        if !std::mem::replace(&mut pass.knows_groups, true) {
            self.directory.refresh();
        }
        let len = request.len as usize;
        let header = with_immediate(Header::new(Kind::GroupDatagram, GROUP_PREFIX + len), request);
        let members = self.directory.members(&self.names, self.gid, gid)?;
        for &member in members.iter() {
            match self.link_to(queue, member) {
                Ok(link) if self.holds_up(link, header) => return Ok(false),
                Ok(_) => {}
                Err(_) => self.directory.forget(),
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
    #[inline(always)]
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
            self.directory.forget();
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
    #[inline(always)]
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
                    (link.deadline, link.awaits_room) = (Some(end), true);
                    if !link.active || link.watching & news::PROGRESS == 0 {
                        self.activate(index);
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
    #[inline(always)]
    unsafe fn write_datagram(&mut self, link: usize, header: Header, prefix: &[u64], sges: &[Sge]) {
        // SAFETY: the caller's promise. A datagram that does not fit is dropped.
        let _ = unsafe { self.links[link].halves.write(header, prefix, sges) };
    }

    /// Removes the link if its receiver has gone, and retries what it holds up.
    pub(super) fn poll_sender(&mut self, index: usize) -> bool {
        let link = &mut self.links[index];
        let queue = link.queue;
        let holds = std::mem::take(&mut link.awaits_room);
        let gone = !self.is_heard(index);
        if gone {
            self.close_link(index, Ending::Abrupt);
            self.directory.forget();
        }
        (holds && self.resume_datagrams(queue)) | gone
    }
}
