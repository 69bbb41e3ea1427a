//! A queue pair's life: made, connected, stopped, and then reset or destroyed.

use super::{
    Engine, QueueKey, QueueSettings, Receiving, RingOwner, RingSettings, WaitList,
    chain::Limits,
    queue::{Queue, State, Tag},
    receive_lists::Lists,
    receive_ring::Inbox,
    sends::Sends,
    timers::Alarm,
};
use crate::{
    Error, ErrorKind, Result,
    address::{Psn, QueuePairAddress},
    error::ByteSize,
    fabric::{Completion, Event, Status, TransportKind},
    info::{DeviceEvent, PortInfo, PortState},
};
use std::time::{Duration, Instant};

/// How long a stopped queue may take to flush before it is reset by force. Not every card flushes
/// all that it was given, and a removed one flushes nothing.
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

impl Engine {
    /// Makes a queue pair. A ring that refills itself starts full.
    pub fn create_queue(&mut self, mut settings: QueueSettings) -> Result<QueueKey> {
        self.check_device()?;
        let index = self.queues.vacant_index();
        // The last index is that of `WorkId::NONE`.
        if index >= Tag::MAX_INDEX {
            let message = "a poller holds at most 1,048,575 queue pairs";
            return Err(Error::new(ErrorKind::OutOfResources, message));
        }
        settings.spec.beside = settings.beside.and_then(|beside| self.queues[beside].id);
        if let Receiving::Shared(shared) = settings.receiving {
            settings.spec.shared_receives = Some(self.shared[shared].id);
        }
        let spec = &settings.spec;
        let (id, grant) = self.driver.create_queue(spec)?;
        let capabilities = &self.allocator.fabric().info().capabilities;
        let datagrams = spec.transport == TransportKind::UnreliableDatagram;
        let limits = Limits {
            domain: self.allocator.domain(),
            segments: spec.send_segments,
            read_segments: spec.send_segments.min(capabilities.max_read_segments),
            len: if datagrams {
                grant.address.mtu.bytes()
            } else {
                capabilities.max_message_size.min(1 << 31)
            },
            inline: grant.inline_limit.min(spec.inline_limit),
            datagrams,
            atomics: capabilities.atomics,
        };
        self.queues.insert(Queue {
            tag: self.queue_generations.next_tag(index),
            id: Some(id),
            state: if datagrams { State::Ready } else { State::New },
            sends: Sends::new(&settings, limits),
            inbox: Inbox::new(settings.receiving),
            lists: Lists::new(spec.receive_depth, spec.receive_segments),
            owner: None,
            watchers: WaitList::default(),
            address: grant.address,
            peer: None,
            port: spec.port.number,
            cm: None,
            greeting: None,
            groups: Vec::new(),
            closing: false,
            dropped: false,
            has_sink: false,
        });
        let key = QueueKey(index as u32);
        match settings.receiving {
            Receiving::Lists => {}
            Receiving::Shared(shared) => self.join_shared(shared, key),
            Receiving::Ring(ring) => self
                .fill_new_ring(RingOwner::Queue(key), ring)
                .inspect_err(|_| self.close_queue(key))?,
        }
        Ok(key)
    }

    pub(super) fn fill_new_ring(&mut self, owner: RingOwner, ring: RingSettings) -> Result<()> {
        if ring.refill.is_none() {
            return Ok(());
        }
        let posted = self.post_receives(owner, ring.depth)?;
        if posted == ring.depth || self.post_receives(owner, 1)? + posted == ring.depth {
            return Ok(());
        }
        let (depth, size, limit) =
            (ring.depth, ByteSize(ring.size), ByteSize(self.allocator.limit()));
        let origin = match self.allocator.fabric().info().capabilities.locks_memory {
            true => ", which by default follows the locked-memory limit (`ulimit -l`)",
            false => "",
        };
        let message = format!(
            "cannot post {depth} receive buffers of {size}: the pool's {limit} have room for \
             {posted} now. Lower the receive depth, or raise the pool's limit{origin}"
        );
        Err(Error::new(ErrorKind::PoolExhausted, message))
    }

    /// Starts connecting by address. Sends are taken from now on; see [`Self::connected`].
    pub fn connect(&mut self, key: QueueKey, peer: &QueuePairAddress) -> Result<()> {
        let id = self.unconnected_id(key)?;
        let info = self.allocator.fabric().info();
        peer.expect_fabric(info.fabric)?;
        if !info.capabilities.connect_by_address {
            return Err(Error::unsupported(&info.name, "connecting by queue pair address"));
        }
        let job = self.driver.connect(id, peer)?;
        self.queues[key].peer = Some(*peer);
        match job {
            Some(job) => {
                self.queues[key].state = State::Connecting(Some(self.offload(job)));
                self.connecting.push(key);
            }
            None => self.mark_connected(key),
        }
        Ok(())
    }

    pub(super) fn unconnected_id(&self, key: QueueKey) -> Result<crate::fabric::QueueId> {
        let id = self.queues[key].live_id()?;
        match self.queues[key].state {
            State::New => Ok(id),
            _ => Err(Error::invalid("the queue pair is connected already: `reset` it first")),
        }
    }

    /// Whether connecting has ended, and how. Until then, the future that is parking waits for it.
    pub fn connected(&mut self, key: QueueKey) -> Option<Result<()>> {
        let queue = &mut self.queues[key];
        if let State::Connecting(_) = queue.state {
            self.waiters.enlist(&mut queue.watchers);
            return None;
        }
        // A peer that connected, sent and left has left messages to read.
        let was_connected =
            |cause: &&Error| cause.kind() == ErrorKind::Disconnected && queue.peer.is_some();
        Some(queue.failure().filter(|cause| !was_connected(cause)).cloned().map_or(Ok(()), Err))
    }

    pub(super) fn finish_connect_jobs(&mut self) {
        for key in std::mem::take(&mut self.connecting) {
            let state = self.queues.get(key).map(|queue| &queue.state);
            let Some(State::Connecting(Some(job))) = state else { continue };
            match job.take() {
                Some(Ok(())) => self.mark_connected(key),
                Some(Err(error)) => self.fail(key, error),
                None => self.connecting.push(key),
            }
        }
    }

    pub(super) fn mark_connected(&mut self, key: QueueKey) {
        self.queues[key].state = State::Ready;
        self.announce_state(key);
        self.ring_in_next_turn(key);
    }

    fn announce_state(&mut self, key: QueueKey) {
        let queue = &mut self.queues[key];
        self.waiters.notify(&mut queue.watchers);
        self.waiters.notify(&mut queue.inbox.waiters);
        self.agenda.tell(queue.owner);
    }

    /// Stops a queue pair: what is outstanding ends with `cause`, unless it has failed already.
    #[cold]
    pub fn fail(&mut self, key: QueueKey, cause: Error) {
        self.begin_stopping(key, cause);
        self.check_stopped(key);
    }

    fn begin_stopping(&mut self, key: QueueKey, cause: Error) {
        let queue = &mut self.queues[key];
        let Ok(id) = queue.live_id() else { return };
        crate::log::debug!(queue = %queue.address.number, %cause, "stopping a queue pair");
        queue.sends.drop_staged();
        let flushes = self.driver.stop_queue(id).is_ok() && self.device_failure.is_none();
        let deadline = Instant::now() + if flushes { FLUSH_PATIENCE } else { Duration::ZERO };
        let takes_shared_receives = matches!(queue.inbox.receiving, Receiving::Shared(_));
        queue.state =
            State::Stopping { cause, is_unexplained: false, deadline, takes_shared_receives };
        if let Some(cm) = queue.cm.take() {
            self.cm_close(cm);
        }
        self.set_alarm(deadline, Alarm::StopDeadline(key));
        self.announce_state(key);
    }

    /// Stops a queue pair over a failed completion, and gives the first cause of its failure.
    #[cold]
    pub(super) fn note_failure(
        &mut self,
        key: QueueKey,
        completion: &Completion,
        receiving: bool,
    ) -> Error {
        let flushed = completion.status == Status::FLUSHED;
        let reported = || completion.status.to_error(receiving, completion.vendor_error);
        // With two completion queues, a flush can be polled before the failure that caused it.
        if let State::Stopping { cause, is_unexplained: unexplained @ true, .. } =
            &mut self.queues[key].state
            && !flushed
        {
            (*cause, *unexplained) = (reported(), false);
        }
        if let Some(cause) = self.queues[key].failure() {
            return cause.clone();
        }
        let is_vague = flushed || completion.status == Status::RETRIES_EXCEEDED;
        let found = flushed.then(|| self.announced_cause(key)).flatten();
        let found = found.or_else(|| is_vague.then(|| self.fallen_port(key))?);
        let cause = found.clone().unwrap_or_else(reported);
        self.begin_stopping(key, cause.clone());
        if let State::Stopping { is_unexplained, .. } = &mut self.queues[key].state {
            *is_unexplained = flushed && found.is_none();
        }
        cause
    }

    /// Requests can fail before the device announces that their port fell.
    fn fallen_port(&self, key: QueueKey) -> Option<Error> {
        let number = self.queues[key].port;
        let ports = self.allocator.fabric().ports().ok()?;
        let is_down = |port: &PortInfo| port.number == number && port.state != PortState::Active;
        ports.iter().any(is_down).then(|| self.port_down(number))
    }

    /// A flush says nothing of its cause, but an event that is not handled yet may.
    fn announced_cause(&mut self, key: QueueKey) -> Option<Error> {
        self.service_driver();
        // A sleeping host may not have seen what that consumed.
        self.selector.ring();
        let queue = &self.queues[key];
        self.events.iter().find_map(|event| match event {
            Event::QueueFailed(id, cause) if Some(*id) == queue.id => Some(cause.clone()),
            Event::Device(DeviceEvent::DeviceFailed(cause)) => Some(cause.clone()),
            Event::Cm(id, event) if Some(*id) == queue.cm => super::cm::end_of(event),
            _ => None,
        })
    }

    pub(super) fn note_last_receive(&mut self, key: QueueKey) {
        if let State::Stopping { takes_shared_receives, .. } = &mut self.queues[key].state {
            *takes_shared_receives = false;
            self.check_stopped(key);
        }
    }

    /// Finishes stopping if the device has given back all that was posted.
    pub(super) fn check_stopped(&mut self, key: QueueKey) {
        let queue = &self.queues[key];
        if matches!(queue.state, State::Stopping { takes_shared_receives: false, .. })
            && queue.sends.in_flight() + queue.inbox.posted() + queue.lists.posted() == 0
        {
            self.finish_stopping(key);
        }
    }

    pub(super) fn check_stop_deadline(&mut self, key: QueueKey) {
        let Some(queue) = self.queues.get(key) else { return };
        let (&State::Stopping { deadline, .. }, Some(id)) = (&queue.state, queue.id) else {
            return;
        };
        if deadline > self.now {
            return;
        }
        // Completions may be waiting in a poller that nobody turned.
        let tag = queue.tag;
        self.reap_backlog();
        let Some(queue) = self.queues.tagged(tag) else { return };
        if !matches!(queue.state, State::Stopping { .. }) {
            return;
        }
        self.events.retain(|event| !event.is_about(id));
        if self.driver.reset_queue(id, queue.address.psn).is_err() {
            if let Err(error) = self.driver.destroy_queue(id) {
                crate::log::error!(%error, "the device will not let go of a queue pair's buffers");
                return self.set_alarm(self.now + FLUSH_PATIENCE, Alarm::StopDeadline(key));
            }
            queue.id = None;
        }
        queue.tag = self.queue_generations.next_tag(queue.tag.index());
        self.finish_stopping(key);
    }

    fn finish_stopping(&mut self, key: QueueKey) {
        let queue = &mut self.queues[key];
        let Some(cause) = queue.failure().cloned() else { return };
        queue.state = State::Stopped(cause.clone());
        queue.inbox.entries.truncate(queue.inbox.arrived);
        self.fail_sends(key, &cause);
        self.fail_lists(key, &cause);
        self.announce_state(key);
        if self.queues[key].closing {
            self.destroy(key);
        }
    }

    /// Why the queue pair stopped, once all its operations have ended. Until then, the future that
    /// is parking waits for that.
    pub fn stopped(&mut self, key: QueueKey) -> Option<Error> {
        let queue = &mut self.queues[key];
        if let State::Stopped(cause) = &queue.state {
            return Some(cause.clone());
        }
        self.waiters.enlist(&mut queue.watchers);
        None
    }

    /// Like [`Self::stopped`], but also true if it was reset since.
    pub fn has_stopped(&mut self, key: QueueKey) -> bool {
        self.stopped(key).is_some() || self.failure(key).is_none()
    }

    /// Frees the messages of a stopped queue pair that nobody has read.
    pub fn discard_unread(&mut self, key: QueueKey) {
        if let State::Stopped(_) = self.queues[key].state {
            self.discard_arrivals(key);
            self.discard_orphans(key);
        }
    }

    /// Makes a [stopped](Self::stopped) queue pair as new, with a new first sequence number so that
    /// old packets stay out. Unread messages are dropped.
    pub fn reset(&mut self, key: QueueKey) -> Result<()> {
        self.check_device()?;
        let queue = &self.queues[key];
        let (State::Stopped(_), Some(id)) = (&queue.state, queue.id) else {
            return queue.live_id().map(drop);
        };
        let psn = Psn::new(u32::from_ne_bytes(crate::random::bytes()?));
        self.discard_unread(key);
        let address = self.driver.reset_queue(id, psn)?;
        self.events.retain(|event| !event.is_about(id));
        let queue = &mut self.queues[key];
        queue.tag = self.queue_generations.next_tag(queue.tag.index());
        (queue.address, queue.peer) = (address, None);
        queue.state = if queue.sends.limits().datagrams { State::Ready } else { State::New };
        self.refill(RingOwner::Queue(key));
        Ok(())
    }

    /// Stops a queue pair and destroys it as soon as the device lets go. The caller uses neither
    /// its key nor its operations' keys again.
    pub fn close_queue(&mut self, key: QueueKey) {
        let queue = &mut self.queues[key];
        (queue.closing, queue.owner) = (true, None);
        match queue.state {
            State::Stopped(_) => self.destroy(key),
            _ => self.fail(key, Error::new(ErrorKind::Closed, "the queue pair was closed")),
        }
    }

    fn destroy(&mut self, key: QueueKey) {
        self.discard_arrivals(key);
        self.operations.discard_all_of(key);
        let queue = self.queues.remove(key);
        // An event that was polled already would strike the next queue pair with this id.
        self.events.retain(|event| !queue.id.is_some_and(|id| event.is_about(id)));
        if let Some(Err(error)) = queue.id.map(|id| self.driver.destroy_queue(id)) {
            crate::log::warn!(%error, "a stopped queue pair stays on the device");
        }
        if let Receiving::Shared(shared) = queue.inbox.receiving {
            self.leave_shared(shared, key);
        }
    }
}
