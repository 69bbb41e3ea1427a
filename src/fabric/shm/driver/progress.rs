//! Polling: which links are looked at, and what a look does.

use super::{
    super::{
        control::Role,
        errors::broken_protocol,
        link::{Batch, Glance, Inbox, Pause, Surroundings, Trouble},
        record::State,
        ring::bell,
    },
    Ending, ShmDriver,
};
use crate::{
    Error, ErrorKind,
    fabric::{Completion, Event, QueueId},
};

/// A link cools after so many looks, at it and at the other hot links, have found it idle.
pub(super) const PATIENCE: usize = 1 << 14;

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
    /// Makes polls look at a link.
    #[inline]
    pub(super) fn heat(&mut self, index: usize) {
        let link = &mut self.links[index];
        link.stir();
        if !link.hot {
            link.hot = true;
            self.hot.push(index);
        }
    }

    /// Looks once at each hot link while the batch has room. True if any got anywhere.
    #[inline]
    pub(super) fn look_at_links(&mut self, batch: &mut Batch<'_>) -> bool {
        if bell::has_rung(&self.bell) {
            self.answer_bell();
        }
        let (mut busy, crowd) = (false, self.hot.len());
        let mut left = crowd;
        while left > 0 && !self.hot.is_empty() {
            if batch.is_full() {
                return true;
            }
            if self.next_hot >= self.hot.len() {
                self.next_hot = 0;
            }
            let (place, index) = (self.next_hot, self.hot[self.next_hot]);
            (self.next_hot, left) = (place + 1, left - 1);
            let link = &mut self.links[index];
            let worked = match link.glance() {
                Glance::Quiet => false,
                Glance::Messages
                    if link.receive_small(&mut self.receives[link.receives].queue, batch) =>
                {
                    if link.owes_report() {
                        link.report_progress(&self.peers[link.peer]);
                    }
                    link.stir();
                    true
                }
                _ => self.look(place, batch),
            };
            if worked {
                busy = true;
                continue;
            }
            let link = &mut self.links[index];
            link.idle += crowd;
            if link.watching != 0 || link.idle > PATIENCE {
                self.cool(place);
            }
        }
        busy
    }

    /// Asks for the idle link at `place` to be rung for. After one more idle look, lets go of it.
    #[cold]
    fn cool(&mut self, place: usize) {
        let index = self.hot[place];
        let link = &mut self.links[index];
        if link.watching == 0 {
            return link.watch();
        }
        link.hot = false;
        self.timers.extend(link.deadline.take().map(|due| (due, index)));
        self.hot.remove(place);
        self.next_hot = place;
    }

    #[inline(never)]
    fn answer_bell(&mut self) {
        let Self { bell, links, hot, .. } = self;
        bell::answer(bell, |slot| {
            for index in (slot..links.capacity()).step_by(bell::SLOTS) {
                let Some(link) = links.get_mut(index) else { continue };
                link.stir();
                if !std::mem::replace(&mut link.hot, true) {
                    hot.push(index);
                }
            }
        });
    }

    /// Does what the hot link at `place` can do now, and returns whether that was anything.
    #[inline(never)]
    fn look(&mut self, place: usize, batch: &mut Batch<'_>) -> bool {
        let index = self.hot[place];
        let link = &mut self.links[index];
        if link.ended {
            return false;
        }
        link.deadline = None;
        let outcome = match link.pairing.role {
            Role::DatagramSender => Ok(self.look_at_sender(index)),
            _ => self.exchange(index, batch),
        };
        let worked = outcome.unwrap_or_else(|trouble| {
            self.give_up(index, trouble);
            true
        });
        if worked && let Some(link) = self.links.get_mut(index) {
            link.stir();
        }
        // Removing another link may have moved this one.
        worked || self.hot.get(place) != Some(&index)
    }

    fn exchange(&mut self, index: usize, batch: &mut Batch<'_>) -> Result<bool, Trouble> {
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
        let around = &mut Surroundings { peer, exports: &self.exports, outbox: &mut self.outbox };
        let mut busy = link.send(around)? | received | (pause == Pause::Busy);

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
            self.meeting.peer_left(queue);
        }
    }

    #[cold]
    pub(super) fn give_up(&mut self, index: usize, trouble: Trouble) {
        let link = &self.links[index];
        let queue = link.queue;
        if matches!(link.halves.peer_state(), Ok(State::Closed { .. })) {
            self.meeting.peer_left(QueueId(queue));
        }
        match trouble {
            Trouble::RequestFailed => self.stop(queue, Ending::AfterFailure),
            Trouble::Refused => self.stop(queue, Ending::Refusing),
            Trouble::Corrupt(fault) => self.end_link(index, broken_protocol(fault)),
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
                return matches!(outcome, Err(Trouble::Refused));
            }
        }
    }
}
