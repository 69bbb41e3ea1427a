//! Connected queue pairs. Each is a *channel* on a *link*, which is one TCP connection.

mod answers;
mod channel;
mod credits;
mod ending;
mod errors;
pub(crate) mod frame;
mod health;
mod health_checks;
mod inbound;
mod link;
mod reading;
mod requester;
mod responder;
mod serving;
mod sink;
mod writing;

use super::{
    message::Message,
    numbers::{self, Slot},
    output::Output,
    receives::{Common, Posting, Receives},
    sockets::{Owner, Sockets},
};
use crate::{
    Result,
    address::{Psn, QueuePairAddress, QueuePairNumber},
    fabric::{
        Descriptor, Event, QueueId, QueueSpec, SendRequest, Sge, Status, WorkId,
        soft::ConnectedSocket,
    },
};
use channel::{Channel, Phase};
use frame::Reason;
use health::Health;
use link::Link;
use slab::Slab;
use std::{os::fd::AsFd, time::Instant};

/// One driver's connected queue pairs and their connections.
#[derive(Default)]
pub(super) struct Streams {
    channels: Slab<Channel>,
    links: Slab<Link>,
    last_serial: u64,
    /// Links that may have something to write.
    dirty: Vec<usize>,
    /// Links whose peer's kernel is being watched for signs of life, and when that is next done.
    checked: Vec<usize>,
    next_check: Option<Instant>,
    /// Channels whose peer waits to hear that there is no receive.
    refusing: Vec<usize>,
    /// Queue pairs whose failure was reported since the driver last looked.
    pub lost: Vec<QueueId>,
    /// Room that links borrow while they are busy, so that an idle one holds none.
    #[expect(clippy::vec_box, reason = "a link keeps only the pointer")]
    spare_outputs: Vec<Box<Output>>,
    staging: Vec<u8>,
    writing: Vec<usize>,
    messages: Vec<Message>,
    revoked: Vec<usize>,
}

impl Streams {
    pub fn vacant_slot(&self) -> Slot {
        Slot::Connected(self.channels.vacant_key())
    }

    pub fn create(&mut self, id: QueueId, address: QueuePairAddress, spec: &QueueSpec) {
        self.channels.insert(Channel::new(id, address, spec.clone()));
    }

    pub fn spec(&self, key: usize) -> &QueueSpec {
        &self.channels[key].spec
    }

    pub fn reset(&mut self, key: usize, psn: Psn) -> QueuePairAddress {
        let old = &mut self.channels[key];
        let address = old.address.with_psn(psn);
        *old = Channel::new(old.id, address, old.spec.clone());
        address
    }

    /// Forgets a channel that has been stopped.
    pub fn remove(&mut self, key: usize) {
        self.channels.remove(key);
    }

    fn find(&self, number: QueuePairNumber) -> Option<usize> {
        let Slot::Connected(key) = numbers::slot_of(number) else { return None };
        (self.channels.get(key)?.address.number == number).then_some(key)
    }

    /// Makes a link of the socket over which a queue pair has met its peer.
    pub fn adopt(
        &mut self,
        key: usize,
        connected: ConnectedSocket,
        sockets: &mut Sockets,
        common: &mut Common,
    ) {
        let channel = &mut self.channels[key];
        if !matches!(channel.phase, Phase::Unlinked) {
            return;
        }
        channel.peer = Some(connected.peer);
        self.last_serial += 1;
        let mut add = |socket: Descriptor| -> Result<usize> {
            let health = Health::tune(socket.as_fd(), &channel.spec);
            let owner = Owner::Link(self.links.vacant_key());
            let socket = sockets.add(socket, owner)?;
            Ok(self.links.insert(Link::new(socket, self.last_serial, health)))
        };
        match connected.far_end.map(&mut add).transpose().and_then(|_| add(connected.socket)) {
            Ok(link) => self.join(key, link, common),
            Err(error) => self.fail(key, error, None, common),
        }
    }

    fn join(&mut self, key: usize, link: usize, common: &mut Common) {
        let channel = &mut self.channels[key];
        if let Phase::Unlinked = channel.phase {
            channel.link = Some((link, self.links[link].serial));
            (channel.phase, channel.hello) = (Phase::Greeting, Some(false));
            self.links[link].channels.push(key);
            self.review(key, common);
        }
    }

    #[inline]
    pub fn post_sends(
        &mut self,
        key: usize,
        first: WorkId,
        requests: &[SendRequest],
        sges: &[Sge],
        common: &mut Common,
    ) {
        let channel = &mut self.channels[key];
        channel.requester.post(first, requests, sges);
        if let Some((link, _)) = channel.link {
            self.schedule_checks(link);
        }
        self.after_posting(key, common);
    }

    #[inline]
    pub fn post_receives(&mut self, key: usize, posting: Posting<'_>, common: &mut Common) {
        self.channels[key].responder.post(posting);
        self.after_posting(key, common);
    }

    #[inline]
    fn after_posting(&mut self, key: usize, common: &mut Common) {
        match self.channels[key].phase {
            // A failed completion stopped it, and the poller has yet to see that.
            Phase::Stopped => self.stop(key, Status::FLUSHED, Reason::Stopped, common),
            _ => self.review(key, common),
        }
    }

    /// A shared queue that the channel may have waited for has receives now.
    pub fn refilled(&mut self, key: usize, common: &mut Common) {
        if let Some(channel) = self.channels.get_mut(key) {
            channel.responder.receives.end_wait();
            channel.responder.deliver_stash(common);
            self.review(key, common);
        }
    }

    /// Draws the consequences of whatever has happened to a channel.
    #[inline]
    fn review(&mut self, key: usize, common: &mut Common) {
        let channel = &mut self.channels[key];
        let responder = &mut channel.responder;
        if let Receives::Shared { key: shared, .. } = responder.receives
            && common.shared[shared].posted.is_empty()
            && (responder.has_stash() || responder.credits.outstanding() == 0)
        {
            responder.receives.wait(channel.id, &mut common.shared);
        }
        let Some((link_key, _)) = channel.link else {
            if let Phase::Failed(error) = &mut channel.phase
                && let Some(error) = error.take_if(|_| !responder.has_stash())
            {
                common.outbox.report(Event::QueueFailed(channel.id, error));
                self.lost.push(channel.id);
            }
            return;
        };
        let out_of_retries = channel.requester.retire(channel.address.number, &mut common.outbox);
        if channel.requester.take_early_completion() {
            self.links[link_key].health.owe_all_written();
        }
        if out_of_retries {
            self.stop(key, Status::RNR_RETRIES_EXCEEDED, Reason::Stopped, common);
        } else if !channel.queued && channel.wants_to_write(common) {
            channel.queued = true;
            self.links[link_key].queued.push_back(key);
            self.mark_dirty(link_key);
        }
    }

    #[inline]
    pub fn mark_dirty(&mut self, key: usize) {
        if !std::mem::replace(&mut self.links[key].dirty, true) {
            self.dirty.push(key);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let refusals = self.refusing.iter().filter_map(|&key| self.channels.get(key)?.refusal_due);
        refusals.map(|(due, _)| due).chain(self.next_check).min()
    }

    pub fn run_timers(&mut self, now: Instant, sockets: &mut Sockets, common: &mut Common) {
        let mut refusing = std::mem::take(&mut self.refusing);
        refusing.retain(|&key| {
            let Some(channel) = self.channels.get_mut(key) else { return false };
            channel.refuse_if_due(now);
            self.review(key, common);
            self.channels[key].refusal_due.is_some()
        });
        self.refusing = refusing;
        if self.next_check.is_some_and(|due| due <= now) {
            self.check_links(now, sockets, common);
        }
    }
}
