//! Polling the links.
//!
//! Only *active* links are polled, so that idle ones cost nothing. An inactive link has asked its
//! peer to ring the driver's doorbell (the *bell*), which makes it active again.

use super::{
    super::{
        control::Role,
        errors::broken_protocol,
        link::{Batch, Inbox, LinkError, Pause, Readiness, SendContext},
        record::State,
        ring::bell,
    },
    Ending, ShmDriver,
};
use crate::{
    Error, ErrorKind,
    fabric::{Completion, Event, QueueId},
};

/// A link becomes inactive after so many polls, of it and of the other active links, with no work.
pub(super) const IDLE_POLLS: usize = 1 << 14;

/// The end of a link whose peer closed with so many completed sends still in the ring.
fn disconnected(unreceived: u32) -> Error {
    let mut message = String::from("the peer has closed its queue pair");
    if unreceived > 0 {
        message += &format!(
            ", and did not receive the last {unreceived} of the sends that had completed here"
        );
    }
    Error::new(ErrorKind::Disconnected, message)
}

impl ShmDriver {
    /// Adds a link to those that are polled.
    #[inline]
    pub(super) fn activate(&mut self, index: usize) {
        let link = &mut self.links[index];
        link.note_activity();
        if !link.active {
            link.active = true;
            self.active.push(index);
        }
    }

    /// Polls each active link once while the batch has room. True if any made progress.
    #[inline]
    pub(super) fn poll_links(&mut self, batch: &mut Batch<'_>) -> bool {
        if bell::has_rung(&self.bell) {
            self.answer_bell();
        }
        let (mut busy, active_count) = (false, self.active.len());
        let mut left = active_count;
        while left > 0 && !self.active.is_empty() {
            if batch.is_full() {
                return true;
            }
            if self.next_active >= self.active.len() {
                self.next_active = 0;
            }
            let (place, index) = (self.next_active, self.active[self.next_active]);
            (self.next_active, left) = (place + 1, left - 1);
            let link = &mut self.links[index];
            let worked = match link.readiness() {
                Readiness::Idle => false,
                Readiness::Messages
                    if link.receive_small(&mut self.receives[link.receives].queue, batch) =>
                {
                    if link.owes_report() {
                        link.report_progress(&self.peers[link.peer]);
                    }
                    link.note_activity();
                    true
                }
                Readiness::Datagrams => {
                    self.receive_datagrams(index, batch) || self.poll_link(place, batch)
                }
                _ => self.poll_link(place, batch),
            };
            if worked {
                busy = true;
                continue;
            }
            let link = &mut self.links[index];
            link.idle += active_count;
            if link.watching != 0 || link.idle > IDLE_POLLS {
                self.deactivate(place);
            }
        }
        busy
    }

    /// Delivers plain datagrams of an open peer, and says whether there were any.
    fn receive_datagrams(&mut self, index: usize, batch: &mut Batch<'_>) -> bool {
        let link = &mut self.links[index];
        let (peer, address) = (&self.peers[link.peer], &self.queues[link.queue].address);
        let receives = &mut self.receives[link.receives].queue;
        // After a wait, a second one is unlikely, and looking for it would delay the first.
        let (before, end) =
            (batch.len, if link.idle > 0 { batch.len + 1 } else { batch.slots.len() });
        while batch.len < end
            && let Some(completion) = link.receive_one_datagram(peer.gid, address, receives)
        {
            batch.push(completion);
        }
        if link.owes_report() {
            link.report_progress(peer);
        }
        link.note_activity();
        batch.len > before
    }

    /// Asks the peer of the idle link at `place` to ring the bell from now on. The link is polled
    /// once more before it leaves the list, as the peer may have written just before it saw that.
    #[cold]
    fn deactivate(&mut self, place: usize) {
        let index = self.active[place];
        let link = &mut self.links[index];
        if link.watching == 0 {
            return link.watch();
        }
        link.active = false;
        self.timers.extend(link.deadline.take().map(|due| (due, index)));
        self.active.remove(place);
        self.next_active = place;
    }

    #[inline(never)]
    fn answer_bell(&mut self) {
        let Self { bell, links, active, .. } = self;
        bell::answer(bell, |slot| {
            for index in (slot..links.capacity()).step_by(bell::SLOTS) {
                let Some(link) = links.get_mut(index) else { continue };
                link.note_activity();
                if !std::mem::replace(&mut link.active, true) {
                    active.push(index);
                }
            }
        });
    }

    /// Does what the active link at `place` can do now, and returns whether that was anything.
    #[inline(never)]
    fn poll_link(&mut self, place: usize, batch: &mut Batch<'_>) -> bool {
        let index = self.active[place];
        let link = &mut self.links[index];
        if link.ended {
            return false;
        }
        link.deadline = None;
        let outcome = match link.pairing.role {
            Role::DatagramSender => Ok(self.poll_sender(index)),
            _ => self.exchange(index, batch),
        };
        let worked = outcome.unwrap_or_else(|error| {
            self.fail_link(index, error);
            true
        });
        if worked && let Some(link) = self.links.get_mut(index) {
            link.note_activity();
        }
        // Removing another link may have moved this one.
        worked || self.active.get(place) != Some(&index)
    }

    fn exchange(&mut self, index: usize, batch: &mut Batch<'_>) -> Result<bool, LinkError> {
        let link = &mut self.links[index];
        let (peer, queue) = (&self.peers[link.peer], &self.queues[link.queue]);
        let receives = &mut self.receives[link.receives];
        // Read first, so that what follows sees all that a peer did before it closed.
        let state = link.halves.peer_state()?;
        let inbox = &mut Inbox {
            address: &queue.address,
            groups: &queue.groups,
            receives: &mut receives.queue,
        };
        let (received, pause) = link.receive(state, peer, inbox, batch)?;
        if link.owes_report() {
            link.report_progress(peer);
        }
        if pause == Pause::Starved && !link.set_starved(true) {
            receives.starved.push(index);
        }
        let context = &mut SendContext { peer, exports: &self.exports, outbox: &mut self.outbox };
        let mut busy = link.send(context)? | received | (pause == Pause::Busy);

        let closed = matches!(state, State::Closed { .. });
        if closed || link.lost.is_some() {
            // A killed peer's send cannot have completed if it has no receive of this queue's own.
            let owed = closed || receives.is_shared() || link.pairing.role != Role::Reliable;
            if pause == Pause::Drained || (pause == Pause::Starved && !owed) {
                let is_own_want = |error: &Error| error.kind() == ErrorKind::OutOfResources;
                let lost = link.lost.clone().filter(|error| !closed || is_own_want(error));
                let lost = lost.or_else(|| self.peers.exhaustion_of(link.peer));
                let error = lost.unwrap_or_else(|| disconnected(link.unreceived()));
                self.end_link(index, error);
                return Ok(true);
            }
        }
        if std::mem::take(&mut link.lacks_arena) {
            let peer = link.peer;
            busy |= self.catch_up(peer);
        }
        Ok(busy)
    }

    /// Reports that a link has ended. That of a datagram queue pair just goes.
    fn end_link(&mut self, index: usize, error: Error) {
        let link = &mut self.links[index];
        let queue = QueueId(link.queue);
        if !link.is_connected() {
            return self.close_link(index, Ending::Abrupt);
        }
        link.lost = Some(error.clone());
        if !std::mem::replace(&mut link.ended, true) {
            self.outbox.report(Event::QueueFailed(queue, error));
            self.connector.peer_left(queue);
        }
    }

    #[cold]
    pub(super) fn fail_link(&mut self, index: usize, error: LinkError) {
        let link = &self.links[index];
        let queue = link.queue;
        if matches!(link.halves.peer_state(), Ok(State::Closed { .. })) {
            self.connector.peer_left(QueueId(queue));
        }
        match error {
            LinkError::RequestFailed => self.stop(queue, Ending::AfterFailure),
            LinkError::Refused => self.stop(queue, Ending::Refusing),
            LinkError::Corrupt(fault) => self.end_link(index, broken_protocol(fault)),
        }
    }

    /// Delivers what a closing link has in its ring, and returns whether it refused a message.
    pub(super) fn deliver_last_messages(&mut self, index: usize) -> bool {
        let link = &mut self.links[index];
        let (peer, queue) = (&self.peers[link.peer], &self.queues[link.queue]);
        let receives = &mut self.receives[link.receives].queue;
        let inbox = &mut Inbox { address: &queue.address, groups: &queue.groups, receives };
        let Some(state) = link.halves.peer_state().ok().filter(|_| !link.ended) else {
            return false;
        };
        // The ring is not released, so this ends however fast the peer writes.
        loop {
            let mut batch = Batch { slots: &mut [Completion::default(); 16], len: 0 };
            let outcome = link.receive(state, peer, inbox, &mut batch);
            batch.slots[..batch.len].iter().for_each(|done| self.outbox.push(*done));
            if !matches!(outcome, Ok((_, Pause::Busy))) || !batch.is_full() {
                return matches!(outcome, Err(LinkError::Refused));
            }
        }
    }
}
