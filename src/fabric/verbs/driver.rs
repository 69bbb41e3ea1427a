//! One poller's side of a card.

use super::{
    adapter::Adapter,
    chain::{self, Chain, Refused},
    cm::Manager,
    completions::{CANNOT_BE_POLLED, Completions},
    context::Context,
    mailbox::{Notice, Tag},
    notices::Subscription,
    queues::{Queue, Queues},
    sys::{ibv_post_recv, ibv_post_srq_recv, ibv_recv_wr, ibv_send_wr},
    watch::{Source, Watch},
};
use crate::{
    Error, ErrorKind, Result,
    address::{Gid, Lid, Psn, QueuePairAddress},
    fabric::{
        CmAddresses, CmId, Completion, ConnectionManager, Driver, Event, Job, MemoryWindow, Polled,
        Posted, QueueGrant, QueueId, QueueSpec, Ready, ReceiveRequest, ReceiveTarget, Selector,
        SendRequest, Service, Sge, SharedQueueId, Verb, WorkId, driver::PartlyPosted,
    },
    info::DeviceEvent,
};
use std::{
    ffi::{c_int, c_void},
    net::{IpAddr, SocketAddr},
    ptr::NonNull,
    sync::Arc,
    time::{Duration, Instant},
};

pub(super) struct CardDriver {
    sends: Chain<ibv_send_wr>,
    receives: Chain<ibv_recv_wr>,
    /// The next poll has more to do than ask the hot completion queues.
    needs_care: bool,
    /// Not reported yet.
    events: Vec<Event>,
    // Dropped in this order: the context, which `queues` holds, owns the watched descriptor.
    device_events: Option<Watch>,
    manager: Manager,
    queues: Queues,
    /// On a card that needs one. Then every poll needs care.
    adapter: Option<Box<Adapter>>,
}

impl CardDriver {
    pub fn new(
        context: &Arc<Context>,
        selector: &Arc<Selector>,
        manager: Manager,
        signals_all: bool,
        vector: Option<u16>,
    ) -> Result<Self> {
        let queues = Queues {
            pairs: Default::default(),
            abandoned: Vec::new(),
            shared: Default::default(),
            mail: Subscription::new(context, Arc::clone(selector))?,
            completions: Completions::new(context, selector, vector)?,
            by_tag: Default::default(),
            signals_all,
            context: Arc::clone(context),
        };
        // SAFETY: the driver drops the watch before the context.
        let watch = |fd| unsafe { Watch::new(selector, fd, Source::DeviceEvents) };
        Ok(Self {
            sends: Chain::new(),
            receives: Chain::new(),
            needs_care: true,
            events: Vec::new(),

            device_events: context.event_fd().map(watch).transpose()?,
            manager,
            queues,
            adapter: context.quirks.need_adapter().then(|| Box::new(Adapter::new(context))),
        })
    }

    /// Begins a call that changes a queue. A forked child may only let go of its parent's.
    fn begin_change(&mut self) -> Result<()> {
        self.needs_care = true;
        if !self.queues.context.handle.is_inherited() {
            return Ok(());
        }
        self.queues.completions.disown();
        let message = "this device belongs to the process that forked this one: open it anew";
        Err(Error::new(ErrorKind::Closed, message))
    }

    #[inline(never)]
    fn poll_in_rotation(&mut self, into: &mut [Completion]) -> Polled {
        let count = self.queues.completions.poll(into);
        self.needs_care = !self.queues.completions.failed.is_empty();
        Polled { completions: count, busy: self.needs_care }
    }

    #[inline(never)]
    fn found_nothing(&mut self, status: c_int) -> Polled {
        let others_to_ask = self.queues.completions.note_nothing(status);
        self.needs_care = !self.queues.completions.failed.is_empty();
        Polled { completions: 0, busy: self.needs_care || others_to_ask }
    }

    #[cold]
    fn poll_with_care(&mut self, into: &mut [Completion], events: &mut Vec<Event>) -> Polled {
        self.report(events);
        if self.adapter.is_some() {
            return self.poll_in_order(into);
        }
        let completions = &mut self.queues.completions;
        if completions.has_early() {
            return Polled { completions: completions.give_early(into), busy: true };
        }
        let count = completions.poll_all(into);
        self.needs_care = !completions.failed.is_empty();
        Polled { completions: count, busy: self.needs_care }
    }

    /// Polls until a completion is in its turn, or the card has no more.
    fn poll_in_order(&mut self, into: &mut [Completion]) -> Polled {
        let Some(adapter) = &mut self.adapter else { return Polled::default() };
        let (completions, reorder) = (&mut self.queues.completions, &mut adapter.reorder);
        while reorder.ready.is_empty() {
            let count = match completions.give_early(into) {
                0 => completions.poll_all(into),
                early => early,
            };
            into[..count].iter().for_each(|completion| reorder.take(completion));
            if count == 0 {
                break;
            }
        }
        let count = into.len().min(reorder.ready.len());
        into.iter_mut().zip(reorder.ready.drain(..count)).for_each(|(slot, ready)| *slot = ready);
        let has_more = !reorder.ready.is_empty() || completions.has_early();
        Polled { completions: count, busy: has_more || !completions.failed.is_empty() }
    }

    /// A queue pair that confirms delivery also tells its peer what to READ for that.
    fn private_data(&mut self, queue: Option<QueueId>, given: &[u8]) -> Result<Vec<u8>> {
        let confirms = queue.is_some_and(|it| self.queues.pairs[it.0].pair.spec.confirms_delivery);
        match self.adapter.as_mut().filter(|_| confirms) {
            Some(adapter) => Ok(adapter.flush_region()?.announce(given)),
            None => Ok(given.to_vec()),
        }
    }

    /// Follows a reset or a destruction that has succeeded.
    fn forget_requests(&mut self, queue: QueueId) {
        let Some(adapter) = &mut self.adapter else { return };
        // They bear the adapter's numbers, which mean nothing afterwards.
        let mut early = [Completion::default()];
        while self.queues.completions.give_early(&mut early) > 0 {
            adapter.reorder.take(&early[0]);
        }
        adapter.reorder.forget(queue);
    }

    /// Hands over the events. The poller polls until nothing comes before it handles one, so the
    /// completions that came before them, in cold queues too, are lined up for the next polls.
    fn report(&mut self, events: &mut Vec<Event>) {
        for tag in std::mem::take(&mut self.queues.completions.failed) {
            self.fail_users(tag, CANNOT_BE_POLLED);
        }
        if !self.events.is_empty() {
            self.queues.completions.take_all_early();
            self.needs_care = true;
            events.append(&mut self.events);
        }
    }

    fn handle(&mut self, notice: Notice) {
        match notice {
            Notice::Device(event) => {
                if let DeviceEvent::DeviceFailed(error) = &event {
                    // A removed device's descriptor is readable for ever.
                    self.device_events = None;
                    self.manager.fail_all(error, &mut self.events);
                }
                self.events.push(Event::Device(event));
            }
            Notice::QueuePairFailed(tag, kind, reason) => {
                if let Some(&id) = self.queues.by_tag.get(&tag) {
                    // That is how iWARP reports a TCP connection that breaks under a send.
                    match kind == ErrorKind::DeviceFailed && self.queues.context.is_iwarp {
                        true => {
                            self.fail_queue(id, ErrorKind::Disconnected, "its connection broke")
                        }
                        false => self.fail_queue(id, kind, reason),
                    }
                }
            }
            Notice::SupportFailed(tag, reason) => self.fail_users(tag, reason),
            Notice::LastReceiveTaken(tag) => {
                if let Some(&id) = self.queues.by_tag.get(&tag) {
                    self.queues.pairs[id.0].ending.took_last_receive = true;
                    self.report_last_receive(id);
                }
            }
        }
    }

    /// The card says so when the queue pair fails, which can be before it is stopped.
    fn report_last_receive(&mut self, id: QueueId) {
        let ending = &self.queues.pairs[id.0].ending;
        if ending.is_stopped && ending.took_last_receive {
            self.events.push(Event::LastReceiveTaken(id));
        }
    }

    /// Fails the queue pairs that use a completion queue or a shared receive queue.
    fn fail_users(&mut self, tag: Tag, reason: &str) {
        self.queues.completions.condemn(tag, reason);
        let users = self.queues.pairs.iter().filter(|(_, queue)| {
            queue.shared_receives == Some(tag)
                || queue.completions.iter().any(|room| room.tag == tag)
        });
        for id in users.map(|(index, _)| QueueId(index)).collect::<Vec<_>>() {
            self.fail_queue(id, ErrorKind::DeviceFailed, reason);
        }
        for (index, shared) in &mut self.queues.shared {
            if [shared.tag, shared.completions.tag].contains(&tag) {
                shared.failure.get_or_insert_with(|| reason.into());
                let device = &self.queues.context.name;
                let message = format!("a shared receive queue on {device} failed: {reason}");
                let error = Error::new(ErrorKind::DeviceFailed, message);
                self.events.push(Event::SharedQueueFailed(SharedQueueId(index), error));
                self.needs_care = true;
            }
        }
    }

    fn fail_queue(&mut self, id: QueueId, kind: ErrorKind, reason: &str) {
        let queue = &mut self.queues.pairs[id.0];
        if !std::mem::replace(&mut queue.ending.has_failed, true) {
            let (number, device) = (queue.pair.number, &self.queues.context.name);
            let error =
                Error::new(kind, format!("queue pair {number} on {device} failed: {reason}"));
            self.events.push(Event::QueueFailed(id, error.clone()));
            self.events.push(Event::Device(DeviceEvent::QueuePairFailed(number, error)));
            self.needs_care = true;
        }
    }

    /// Drops the unreported events of a queue pair whose id is about to mean another, or a new life.
    fn forget_events(&mut self, id: QueueId) {
        self.events.retain(|event| !event.is_about(id));
    }

    #[cold]
    fn refused(
        &mut self,
        target: ReceiveTarget,
        what: &str,
        refused: Refused,
    ) -> Result<(), PartlyPosted> {
        let error = self.queues.context.posting_error(what, refused.cause);
        if let Some(posted) = refused.posted {
            return Err((posted, error));
        }
        // The card may hold any part of the chain, so all of it has to end with the queue.
        let reason = error.to_string();
        let has_ended = error.kind() == ErrorKind::Disconnected;
        let kind = if has_ended { error.kind() } else { ErrorKind::DeviceFailed };
        match target {
            ReceiveTarget::Queue(id) => self.fail_queue(id, kind, &reason),
            ReceiveTarget::Shared(id) => self.fail_users(self.queues.shared[id.0].tag, &reason),
        }
        Ok(())
    }
}

impl CardDriver {
    /// # Safety
    /// As for [`Driver::post_sends`].
    #[inline(always)]
    unsafe fn post_chain<const ARE_ONE_SIDED: bool>(
        &mut self,
        queue: QueueId,
        first: WorkId,
        requests: &[SendRequest],
        sges: &[Sge],
    ) -> Result<Posted, PartlyPosted> {
        let raw = self.queues.pairs[queue.0].raw.as_ptr();
        // SAFETY: the queue pair is live; the rest is the caller's promise.
        unsafe { self.sends.post_sends::<ARE_ONE_SIDED>(raw, first, requests, sges) }
            .or_else(|refused| self.refused(ReceiveTarget::Queue(queue), "a request", refused))
            .map(|()| Posted::InFlight)
    }

    /// # Safety
    /// As for [`Driver::post_sends`].
    #[inline(never)]
    unsafe fn post_long_chain(
        &mut self,
        queue: QueueId,
        first: WorkId,
        requests: &[SendRequest],
        sges: &[Sge],
    ) -> Result<Posted, PartlyPosted> {
        let Some(adapter) = &mut self.adapter else {
            // SAFETY: the caller's promise is the same.
            return unsafe {
                match requests.first().map(|request| request.verb) {
                    Some(Verb::Write { .. } | Verb::Read { .. }) => {
                        self.post_chain::<true>(queue, first, requests, sges)
                    }
                    _ => self.post_chain::<false>(queue, first, requests, sges),
                }
            };
        };
        let Queue { raw, pair, .. } = &self.queues.pairs[queue.0];
        let confirms = (pair.spec.confirms_delivery, pair.flush_target.get().copied());
        // SAFETY: the queue pair is live; the rest is the caller's promise.
        let outcome = unsafe {
            adapter.post_sends((queue, first), (requests, sges), confirms, |id, requests, sges| {
                self.sends.post_sends::<false>(raw.as_ptr(), id, requests, sges)
            })
        };
        (outcome.map_err(|error| (0, error))?)
            .or_else(|refused| self.refused(ReceiveTarget::Queue(queue), "a request", refused))
            .map(|()| Posted::InFlight)
    }
}

impl Driver for CardDriver {
    fn create_queue(&mut self, spec: &QueueSpec) -> Result<(QueueId, QueueGrant)> {
        self.begin_change()?;
        let created = self.queues.create(spec)?;
        self.sends.reserve(spec.send_depth);
        self.receives.reserve(spec.receive_depth);
        Ok(created)
    }

    fn copy_path(&self, queue: QueueId, to: &mut QueueSpec) {
        self.queues.pairs.get(queue.0).inspect(|queue| queue.pair.copy_path(to));
    }

    fn connect(&mut self, queue: QueueId, peer: &QueuePairAddress) -> Result<Option<Job>> {
        self.begin_change()?;
        self.queues.pairs[queue.0].pair.connect(peer)
    }

    fn stop_queue(&mut self, id: QueueId) -> Result<()> {
        self.begin_change()?;
        let queue = &mut self.queues.pairs[id.0];
        queue.pair.stop()?;
        queue.ending.is_stopped = true;
        queue.ending.took_last_receive |=
            queue.shared_receives.is_some() && !self.queues.context.quirks.tells_last_receive;
        self.report_last_receive(id);
        Ok(())
    }

    fn reset_queue(&mut self, queue: QueueId, psn: Psn) -> Result<QueuePairAddress> {
        self.begin_change()?;
        self.forget_events(queue);
        self.queues.reset(queue, psn).inspect(|_| self.forget_requests(queue))
    }

    fn destroy_queue(&mut self, queue: QueueId) -> Result<()> {
        // A forked child goes on, and destroys nothing of its parent's.
        let _ = self.begin_change();
        self.forget_events(queue);
        self.queues.destroy(queue).inspect(|()| self.forget_requests(queue))
    }

    unsafe fn post_sends(
        &mut self,
        queue: QueueId,
        first: WorkId,
        requests: &[SendRequest],
        sges: &[Sge],
    ) -> Result<Posted, PartlyPosted> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            match requests {
                // With the length known, the loop and most of the saving of registers fall away.
                [_] if self.adapter.is_none() => {
                    self.post_chain::<false>(queue, first, &requests[..1], sges)
                }
                _ => self.post_long_chain(queue, first, requests, sges),
            }
        }
    }

    unsafe fn post_receives(
        &mut self,
        target: ReceiveTarget,
        requests: &[ReceiveRequest],
    ) -> Result<(), PartlyPosted> {
        let Queues { pairs, shared, .. } = &self.queues;
        // SAFETY: the queue is live; the rest is the caller's promise.
        let post = |chain, refused| unsafe {
            match target {
                ReceiveTarget::Queue(id) => ibv_post_recv(pairs[id.0].raw.as_ptr(), chain, refused),
                ReceiveTarget::Shared(id) => {
                    ibv_post_srq_recv(shared[id.0].raw.as_ptr(), chain, refused)
                }
            }
        };
        let outcome = match (&mut self.adapter, target) {
            (Some(adapter), ReceiveTarget::Queue(queue)) => {
                adapter.post_receives(queue, requests, |own| self.receives.post_receives(own, post))
            }
            _ => self.receives.post_receives(requests, post),
        };
        outcome.or_else(|refused| self.refused(target, "a receive", refused))
    }

    unsafe fn post_scatter(&mut self, queue: QueueId, id: WorkId, sges: &[Sge]) -> Result<()> {
        let raw = self.queues.pairs[queue.0].raw.as_ptr();
        // SAFETY: the queue pair is live; the rest is the caller's promise.
        let post = |id, sges: &[Sge]| unsafe { chain::post_scatter(raw, id, sges) };
        let outcome = match &mut self.adapter {
            Some(adapter) => adapter.post_scatter((queue, id), sges, post),
            None => post(id, sges),
        };
        outcome.map_err(|cause| self.queues.context.posting_error("a receive", cause))
    }

    fn poll(&mut self, completions: &mut [Completion], events: &mut Vec<Event>) -> Polled {
        if self.needs_care {
            return self.poll_with_care(completions, events);
        }
        match self.queues.completions.poll_directly(completions) {
            Some(count @ 1..) => Polled { completions: count as usize, busy: false },
            Some(status) => self.found_nothing(status),
            None => self.poll_in_rotation(completions),
        }
    }

    fn look_everywhere(&mut self) {
        self.needs_care = true;
    }

    fn arm(&mut self) -> Result<()> {
        self.needs_care = true;
        self.queues.completions.arm()
    }

    fn service(&mut self, ready: &[Ready], now: Instant, events: &mut Vec<Event>) {
        if !ready.is_empty() && self.begin_change().is_ok() {
            if Source::Completions.is_in(ready) {
                self.queues.completions.take_notifications();
            }
            if Source::ConnectionManager.is_in(ready) {
                self.manager.read_events(&mut self.events);
                self.queues.destroy_answered();
            }
            if Source::DeviceEvents.is_in(ready) {
                self.queues.context.read_events();
            }
        }
        for notice in self.queues.mail.take() {
            self.handle(notice);
        }
        self.report(events);
        self.queues.completions.note_time(now);
    }

    fn deadline(&self) -> Option<Instant> {
        self.queues.completions.deadline()
    }

    fn create_shared_queue(&mut self, depth: usize, _size: usize) -> Result<SharedQueueId> {
        self.begin_change()?;
        self.queues.create_shared(depth).inspect(|_| self.receives.reserve(depth))
    }

    fn destroy_shared_queue(&mut self, shared: SharedQueueId) -> Result<()> {
        // As in `destroy_queue`.
        let _ = self.begin_change();
        self.events
            .retain(|event| !matches!(event, Event::SharedQueueFailed(of, _) if *of == shared));
        self.queues.destroy_shared(shared)
    }

    fn attach(&mut self, queue: QueueId, group: Gid, lid: Lid) -> Result<()> {
        self.begin_change()?;
        self.queues.pairs[queue.0].pair.attach(group, lid)
    }

    fn detach(&mut self, queue: QueueId, group: Gid, lid: Lid) -> Result<()> {
        self.begin_change()?;
        self.queues.pairs[queue.0].pair.detach(group, lid)
    }

    fn create_window(&mut self, queue: QueueId) -> Result<MemoryWindow> {
        self.begin_change()?;
        self.queues.pairs[queue.0].pair.create_window()
    }

    fn raw_handles(&self, queue: QueueId) -> Option<[NonNull<c_void>; 3]> {
        let queue = self.queues.pairs.get(queue.0)?;
        let [sends, receives] = queue.completions.map(|room| room.raw.cast());
        Some([queue.raw.cast(), sends, receives])
    }
}

impl ConnectionManager for CardDriver {
    fn cm_listen(&mut self, address: SocketAddr, service: Service, backlog: usize) -> Result<CmId> {
        self.begin_change()?;
        self.manager.listen(address, service, backlog)
    }

    fn cm_resolve(
        &mut self,
        peer: SocketAddr,
        service: Service,
        timeout: Duration,
    ) -> Result<CmId> {
        self.begin_change()?;
        self.manager.resolve(peer, service, timeout)
    }

    fn cm_connect(&mut self, id: CmId, queue: Option<QueueId>, private_data: &[u8]) -> Result<()> {
        self.begin_change()?;
        let data = self.private_data(queue, private_data)?;
        self.manager.connect(id, queue.map(|queue| &self.queues.pairs[queue.0].pair), &data)
    }

    fn cm_accept(&mut self, id: CmId, queue: QueueId, private_data: &[u8]) -> Result<()> {
        self.begin_change()?;
        let data = self.private_data(Some(queue), private_data)?;
        self.manager.accept(id, &self.queues.pairs[queue.0].pair, &data)
    }

    fn cm_reject(&mut self, id: CmId, private_data: &[u8]) -> Result<()> {
        self.begin_change()?;
        self.manager.reject(id, private_data)
    }

    fn cm_join(&mut self, group: IpAddr, send_only: bool, timeout: Duration) -> Result<CmId> {
        self.begin_change()?;
        self.manager.join(group, send_only, timeout)
    }

    fn cm_addresses(&self, id: CmId) -> CmAddresses {
        self.manager.addresses(id)
    }

    fn cm_close(&mut self, id: CmId) {
        self.manager.close(id);
    }
}
