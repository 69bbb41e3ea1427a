//! One poller's drivers, one for each member in use. Each id says whose it is.

use super::keys::{KeyCache, Keys};
use crate::{
    Error, Result,
    address::{Gid, Lid, LocalKey, Psn, QueuePairAddress},
    fabric::{
        CmAddresses, CmEvent, CmId, Completion, ConnectionManager, Driver, Event, Fabric, Job,
        MemoryWindow, PartlyPosted, Polled, Posted, QueueGrant, QueueId, QueueSpec, Ready,
        ReceiveRequest, ReceiveTarget, Selector, SendRequest, Service, Sge, SharedQueueId, WorkId,
    },
    info::{DeviceEvent, FabricKind},
};
use std::{
    ffi::c_void,
    net::{IpAddr, SocketAddr},
    ptr::NonNull,
    sync::Arc,
    time::{Duration, Instant},
};

struct Member {
    number: u8,
    driver: Box<dyn Driver>,
    /// `None` if it takes the primary's keys.
    keys: Option<KeyCache>,
    has_failed: bool,
}

pub(super) struct CompositeDriver {
    /// In the order in which they were first used.
    members: Vec<Member>,
    selected: u8,
    /// The member that is polled first, so that a busy one cannot starve the others.
    first: usize,
    fabrics: Arc<[Arc<dyn Fabric>]>,
    keys: Option<Arc<Keys>>,
    selector: Arc<Selector>,
    /// Scratch space for requests under a member's own keys.
    sges: Vec<Sge>,
    receives: Vec<ReceiveRequest>,
    ready: Vec<Ready>,
}

#[inline]
fn find(members: &mut [Member], number: u8) -> &mut Member {
    members.iter_mut().find(|member| member.number == number).expect("its id came from a member")
}

impl CompositeDriver {
    pub fn new(
        fabrics: Arc<[Arc<dyn Fabric>]>,
        keys: Option<Arc<Keys>>,
        selector: Arc<Selector>,
    ) -> Result<Self> {
        let (members, sges, receives, ready) = Default::default();
        let mut this =
            Self { members, selected: 0, first: 0, fabrics, keys, selector, sges, receives, ready };
        // A card has events to report before it has a queue.
        if this.fabrics[0].info().fabric == FabricKind::Verbs {
            this.selected()?;
        }
        Ok(this)
    }

    /// The driver of the member that is selected, which is made on first use.
    fn selected(&mut self) -> Result<&mut dyn Driver> {
        let number = self.selected;
        if self.members.iter().all(|member| member.number != number) {
            let selector = Arc::new(self.selector.of_member(number));
            let driver = self.fabrics[usize::from(number)].driver(selector)?;
            let keys = self.keys.clone().filter(|_| number > 0);
            let keys = keys.map(|keys| KeyCache::new(keys, number.into()));
            self.members.push(Member { number, driver, keys, has_failed: false });
        }
        Ok(self.of(number))
    }

    #[inline]
    fn of(&mut self, number: u8) -> &mut dyn Driver {
        &mut *find(&mut self.members, number).driver
    }

    fn peek(&self, number: u8) -> Option<&dyn Driver> {
        self.members.iter().find(|member| member.number == number).map(|member| &*member.driver)
    }

    #[inline(never)]
    fn poll_each(&mut self, completions: &mut [Completion], events: &mut Vec<Event>) -> Polled {
        let (mut all, count) = (Polled::default(), self.members.len());
        self.first = if self.first + 1 < count { self.first + 1 } else { 0 };
        for index in (self.first..count).chain(0..self.first) {
            if all.completions < completions.len() {
                let polled = self.members[index].poll(&mut completions[all.completions..], events);
                all.completions += polled.completions;
                all.busy |= polled.busy;
            }
        }
        all
    }
}

impl Member {
    #[inline]
    fn poll(&mut self, completions: &mut [Completion], events: &mut Vec<Event>) -> Polled {
        let known = events.len();
        let polled = self.driver.poll(completions, events);
        if events.len() > known {
            self.claim(events, known);
        }
        polled
    }

    /// Puts its number into the events from `first` on. The program hears only of the primary.
    #[cold]
    fn claim(&mut self, events: &mut Vec<Event>, first: usize) {
        let member = self.number;
        let claimed = events.split_off(first).into_iter().filter_map(|event| {
            self.has_failed |= matches!(event, Event::Device(DeviceEvent::DeviceFailed(_)));
            Some(match event {
                Event::Device(DeviceEvent::DeviceFailed(cause)) if member > 0 => {
                    Event::MemberFailed(member, cause)
                }
                Event::Device(DeviceEvent::PortDown(port)) if member > 0 => {
                    Event::MemberPortDown(member, port)
                }
                Event::Device(_) if member > 0 => return None,
                Event::QueueFailed(id, cause) => Event::QueueFailed(id.on(member), cause),
                Event::SharedQueueFailed(id, cause) => {
                    Event::SharedQueueFailed(id.on(member), cause)
                }
                Event::LastReceiveTaken(id) => Event::LastReceiveTaken(id.on(member)),
                Event::Cm(id, CmEvent::Request { id: request, private_data }) => Event::Cm(
                    id.on(member),
                    CmEvent::Request { id: request.on(member), private_data },
                ),
                Event::Cm(id, event) => Event::Cm(id.on(member), event),
                other => other,
            })
        });
        events.extend(claimed);
    }

    /// `sges` under its own keys.
    #[inline]
    fn translate<'a>(&mut self, sges: &'a [Sge], scratch: &'a mut Vec<Sge>) -> Result<&'a [Sge]> {
        let Some(keys) = &mut self.keys else { return Ok(sges) };
        scratch.clear();
        sges.iter().try_for_each(|&sge| keys.translate(sge).map(|sge| scratch.push(sge)))?;
        Ok::<_, Error>(scratch)
    }
}

impl Driver for CompositeDriver {
    fn select_member(&mut self, member: u8) {
        self.selected = member;
    }

    fn create_queue(&mut self, spec: &QueueSpec) -> Result<(QueueId, QueueGrant)> {
        let shared_receives = spec.shared_receives.map(SharedQueueId::local);
        let (id, grant) =
            self.selected()?.create_queue(&QueueSpec { shared_receives, ..spec.clone() })?;
        Ok((id.on(self.selected), grant))
    }

    fn copy_path(&self, queue: QueueId, to: &mut QueueSpec) {
        self.peek(queue.member()).inspect(|driver| driver.copy_path(queue.local(), to));
    }

    fn connect(&mut self, queue: QueueId, peer: &QueuePairAddress) -> Result<Option<Job>> {
        self.of(queue.member()).connect(queue.local(), peer)
    }

    fn stop_queue(&mut self, queue: QueueId) -> Result<()> {
        self.of(queue.member()).stop_queue(queue.local())
    }

    fn reset_queue(&mut self, queue: QueueId, psn: Psn) -> Result<QueuePairAddress> {
        self.of(queue.member()).reset_queue(queue.local(), psn)
    }

    fn destroy_queue(&mut self, queue: QueueId) -> Result<()> {
        self.of(queue.member()).destroy_queue(queue.local())
    }

    unsafe fn post_sends(
        &mut self,
        queue: QueueId,
        first: WorkId,
        requests: &[SendRequest],
        sges: &[Sge],
    ) -> Result<Posted, PartlyPosted> {
        let member = find(&mut self.members, queue.member());
        let is_primary = |it: &SendRequest| it.flags & SendRequest::MEMBER_KEYS == 0;
        let sges = if member.keys.is_some() && requests.first().is_some_and(is_primary) {
            let count = requests.iter().map(|request| usize::from(request.segments)).sum();
            member.translate(&sges[..count], &mut self.sges).map_err(|error| (0, error))?
        } else {
            sges
        };
        // SAFETY: the caller's promise is the same.
        unsafe { member.driver.post_sends(queue.local(), first, requests, sges) }
    }

    unsafe fn post_receives(
        &mut self,
        target: ReceiveTarget,
        requests: &[ReceiveRequest],
    ) -> Result<(), PartlyPosted> {
        let (number, target) = match target {
            ReceiveTarget::Queue(id) => (id.member(), ReceiveTarget::Queue(id.local())),
            ReceiveTarget::Shared(id) => (id.member(), ReceiveTarget::Shared(id.local())),
        };
        let Member { driver, keys, .. } = find(&mut self.members, number);
        let Some(keys) = keys else {
            // SAFETY: the caller's promise is the same.
            return unsafe { driver.post_receives(target, requests) };
        };
        self.receives.clear();
        for &ReceiveRequest { id, sge } in requests {
            let sge = keys.translate(sge).map_err(|error| (0, error))?;
            self.receives.push(ReceiveRequest { id, sge });
        }
        // SAFETY: as above.
        unsafe { driver.post_receives(target, &self.receives) }
    }

    unsafe fn post_scatter(&mut self, queue: QueueId, id: WorkId, sges: &[Sge]) -> Result<()> {
        let member = find(&mut self.members, queue.member());
        let sges = member.translate(sges, &mut self.sges)?;
        // SAFETY: the caller's promise is the same.
        unsafe { member.driver.post_scatter(queue.local(), id, sges) }
    }

    fn poll(&mut self, completions: &mut [Completion], events: &mut Vec<Event>) -> Polled {
        match &mut self.members[..] {
            [only] => only.poll(completions, events),
            _ => self.poll_each(completions, events),
        }
    }

    fn look_everywhere(&mut self) {
        self.members.iter_mut().for_each(|member| member.driver.look_everywhere());
    }

    fn arm(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        // One that cannot be armed must not leave the others unarmed.
        for member in self.members.iter_mut().filter(|member| !member.has_failed) {
            outcome = member.driver.arm().and(outcome);
        }
        outcome
    }

    fn service(&mut self, ready: &[Ready], now: Instant, events: &mut Vec<Event>) {
        for member in &mut self.members {
            self.ready.clear();
            self.ready.extend(ready.iter().filter_map(|ready| ready.of_member(member.number)));
            let known = events.len();
            member.driver.service(&self.ready, now, events);
            if events.len() > known {
                member.claim(events, known);
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.members.iter().filter_map(|member| member.driver.deadline()).min()
    }

    fn has_undelivered(&self) -> bool {
        self.members.iter().any(|member| member.driver.has_undelivered())
    }

    fn abort(&mut self) {
        self.members.iter_mut().for_each(|member| member.driver.abort());
    }

    fn create_shared_queue(&mut self, depth: usize, size: usize) -> Result<SharedQueueId> {
        Ok(self.selected()?.create_shared_queue(depth, size)?.on(self.selected))
    }

    fn destroy_shared_queue(&mut self, shared: SharedQueueId) -> Result<()> {
        self.of(shared.member()).destroy_shared_queue(shared.local())
    }

    fn attach(&mut self, queue: QueueId, group: Gid, lid: Lid) -> Result<()> {
        self.of(queue.member()).attach(queue.local(), group, lid)
    }

    fn detach(&mut self, queue: QueueId, group: Gid, lid: Lid) -> Result<()> {
        self.of(queue.member()).detach(queue.local(), group, lid)
    }

    fn create_window(&mut self, queue: QueueId) -> Result<MemoryWindow> {
        self.of(queue.member()).create_window(queue.local())
    }

    fn share(&mut self, queue: QueueId, peer: Option<Gid>, key: LocalKey) -> bool {
        self.of(queue.member()).share(queue.local(), peer, key)
    }

    fn reach(
        &mut self,
        queue: QueueId,
        peer: Option<Gid>,
        key: LocalKey,
        at: u64,
        len: usize,
    ) -> Option<NonNull<u8>> {
        self.of(queue.member()).reach(queue.local(), peer, key, at, len)
    }

    fn raw_handles(&self, queue: QueueId) -> Option<[NonNull<c_void>; 3]> {
        self.peek(queue.member())?.raw_handles(queue.local())
    }
}

impl ConnectionManager for CompositeDriver {
    fn cm_listen(&mut self, address: SocketAddr, service: Service, backlog: usize) -> Result<CmId> {
        Ok(self.selected()?.cm_listen(address, service, backlog)?.on(self.selected))
    }

    fn cm_resolve(&mut self, peer: SocketAddr, service: Service, limit: Duration) -> Result<CmId> {
        Ok(self.selected()?.cm_resolve(peer, service, limit)?.on(self.selected))
    }

    fn cm_connect(&mut self, id: CmId, queue: Option<QueueId>, private_data: &[u8]) -> Result<()> {
        self.of(id.member()).cm_connect(id.local(), queue.map(QueueId::local), private_data)
    }

    fn cm_accept(&mut self, id: CmId, queue: QueueId, private_data: &[u8]) -> Result<()> {
        self.of(id.member()).cm_accept(id.local(), queue.local(), private_data)
    }

    fn cm_reject(&mut self, id: CmId, private_data: &[u8]) -> Result<()> {
        self.of(id.member()).cm_reject(id.local(), private_data)
    }

    fn cm_join(&mut self, group: IpAddr, send_only: bool, limit: Duration) -> Result<CmId> {
        Ok(self.selected()?.cm_join(group, send_only, limit)?.on(self.selected))
    }

    fn cm_addresses(&self, id: CmId) -> CmAddresses {
        self.peek(id.member()).map(|driver| driver.cm_addresses(id.local())).unwrap_or_default()
    }

    fn cm_close(&mut self, id: CmId) {
        self.of(id.member()).cm_close(id.local());
    }
}
