//! Makes a queue pair, and takes it through its states.

use super::sys::{ibv_qp_attr_mask as Mask, ibv_qp_state::*, ibv_qp_type::*, *};
use super::{
    context::Context,
    ece,
    flush::FlushTarget,
    handle::{Owned, Plain, check},
    memory::remote_rights,
    port::Port,
    route::{address_vector, create_handle, unreachable},
    timers::{ack_timeout_code, rnr_delay_code},
};
use crate::{
    Error, ErrorKind, Result,
    address::{Gid, Lid, Mtu, Psn, QueuePairAddress, QueuePairNumber, RemoteKey},
    fabric::{
        Access, Ece, Job, MemoryWindow, QueueSpec, RouteTarget, TransportKind, region::Handle,
    },
    info::FabricKind,
    sync::Mutex,
};
use std::{
    io,
    ptr::NonNull,
    sync::{Arc, OnceLock},
};

/// The inline limit cannot be queried. These are tried in turn below a wish that was refused.
const INLINE_STEPS: [usize; 10] = [512, 256, 192, 128, 96, 64, 48, 32, 16, 0];

/// The part of a queue pair that its driver shares with a connecting job or the connection manager.
pub(super) struct QueuePair {
    pub spec: QueueSpec,
    pub number: QueuePairNumber,
    pub flush_target: OnceLock<FlushTarget>,
    /// Never held across a call that waits for the network.
    state: Mutex<State>,
    context: Arc<Context>,
}

struct State {
    /// Dropped first, as one that is bound keeps its queue pair from being destroyed.
    windows: Vec<Owned<ibv_mw>>,
    /// `None` once destroyed.
    handle: Option<Owned<ibv_qp>>,
    /// Counts stops and resets, so that a connection begun before one does not finish after it.
    life: u64,
    psn: Psn,
    /// The port and the P_Key's index.
    place: (u8, u16),
    groups: Vec<(Gid, Lid)>,
    /// How it was last connected.
    params: Option<Box<ConnectParams>>,
}

/// What the two ends of a connection have agreed on.
#[derive(Clone, Copy)]
pub(super) struct ConnectParams {
    pub vector: ibv_ah_attr,
    /// Where the connection manager has chosen them: the port and the P_Key's index.
    pub place: Option<(u8, u16)>,
    pub mtu: Mtu,
    pub peer_number: QueuePairNumber,
    pub receive_psn: Psn,
    pub send_psn: Psn,
    pub reads_served: u8,
    pub reads_issued: u8,
    /// What the peer offers, or has agreed to.
    pub ece: Option<Ece>,
}

impl QueuePair {
    /// Makes a queue pair in the RESET state, and gives its inline limit.
    ///
    /// # Safety
    /// `domain` and the queues that `wish` names stay alive until [`Self::destroy`].
    pub unsafe fn create(
        context: &Arc<Context>,
        domain: *mut ibv_pd,
        spec: &QueueSpec,
        mut wish: ibv_qp_init_attr,
    ) -> Result<(Arc<Self>, NonNull<ibv_qp>, usize)> {
        wish.qp_type = match spec.transport {
            TransportKind::ReliableConnected => IBV_QPT_RC,
            TransportKind::UnreliableConnected => IBV_QPT_UC,
            TransportKind::UnreliableDatagram => IBV_QPT_UD,
        };
        let count = |value: usize| u32::try_from(value).unwrap_or(u32::MAX);
        let own_receives = |value| if spec.shared_receives.is_some() { 0 } else { count(value) };
        let mut inline_limit = if context.quirks.inline_data { spec.inline_limit } else { 0 };
        let handle = loop {
            wish.cap = ibv_qp_cap {
                max_send_wr: count(spec.send_depth),
                max_recv_wr: own_receives(spec.receive_depth),
                max_send_sge: count(spec.send_segments.max(1)),
                max_recv_sge: own_receives(spec.receive_segments.max(1)),
                max_inline_data: count(inline_limit),
            };
            // SAFETY: the caller's promise, and the queue pair is new.
            let cause = match unsafe { Owned::new(ibv_create_qp(domain, &mut wish)) } {
                Ok(handle) => break handle,
                Err(cause) => cause,
            };
            let too_large =
                matches!(cause.raw_os_error(), Some(libc::EINVAL | libc::ENOMEM | libc::E2BIG));
            let lower = INLINE_STEPS.into_iter().find(|&step| too_large && step < inline_limit);
            inline_limit = lower.ok_or_else(|| creation_error(context, spec, cause))?;
        };
        let raw = handle.raw();
        // SAFETY: the queue pair is live, and its number never changes.
        let number = QueuePairNumber::new(unsafe { (*raw.as_ptr()).qp_num });
        let place = (spec.port.number, 0);
        let state = State {
            windows: Vec::new(),
            handle: Some(handle),
            life: 0,
            psn: spec.psn,
            place,
            groups: Vec::new(),
            params: None,
        };
        let (state, context) = (Mutex::new(state), Arc::clone(context));
        let granted = inline_limit.min(wish.cap.max_inline_data as usize);
        Ok((
            Arc::new(Self {
                flush_target: OnceLock::new(),
                spec: spec.clone(),
                number,
                state,
                context,
            }),
            raw,
            granted,
        ))
    }

    /// From RESET: ready for receives and, for datagrams, sends.
    pub fn initialize(&self, port: &Port<'_>, psn: Psn) -> Result<QueuePairAddress> {
        let spec = &self.spec;
        let address = QueuePairAddress {
            fabric: FabricKind::Verbs,
            gid: port.gid(spec.port.gid_index)?.gid,
            lid: Lid::new(port.lid().get() | u16::from(spec.path.path_bits)),
            number: self.number,
            psn,
            mtu: spec.mtu.min(port.mtu()),
            qkey: spec.qkey,
            max_reads: spec.max_reads,
        };
        let pkey_index = match spec.pkey {
            Some(pkey) => port.pkey_index(pkey)?,
            None => port.default_pkey_index(),
        };
        let mut state = self.state.lock();
        state.psn = psn;
        state.place = (port.number, pkey_index);
        self.enter_init(&state)?;
        if spec.transport == TransportKind::UnreliableDatagram {
            self.enter(&state, IBV_QPS_RTR, Plain::zeroed(), Mask(0))?;
            let attributes = ibv_qp_attr { sq_psn: psn.get(), ..Plain::zeroed() };
            self.enter(&state, IBV_QPS_RTS, attributes, Mask::IBV_QP_SQ_PSN)?;
        }
        Ok(address)
    }

    fn enter_init(&self, state: &State) -> Result<()> {
        let (port_num, pkey_index) = state.place;
        let qkey = self.spec.qkey.get();
        let access = match self.spec.transport {
            TransportKind::ReliableConnected if self.context.has_atomics() => {
                Some(Access::WRITE | Access::READ | Access::ATOMIC)
            }
            TransportKind::ReliableConnected => Some(Access::WRITE | Access::READ),
            TransportKind::UnreliableConnected => Some(Access::WRITE),
            TransportKind::UnreliableDatagram => None,
        };
        let mut mask = Mask::IBV_QP_PORT;
        mask |= if access.is_some() { Mask::IBV_QP_ACCESS_FLAGS } else { Mask::IBV_QP_QKEY };
        if !self.context.is_iwarp {
            mask |= Mask::IBV_QP_PKEY_INDEX;
        }
        let qp_access_flags = access.map_or(0, |access| remote_rights(access).0);
        let attributes =
            ibv_qp_attr { port_num, pkey_index, qkey, qp_access_flags, ..Plain::zeroed() };
        self.enter(state, IBV_QPS_INIT, attributes, mask)
    }

    /// Connects to `peer` now, or on RoCE in the job that is returned.
    pub fn connect(self: &Arc<Self>, peer: &QueuePairAddress) -> Result<Option<Job>> {
        peer.expect_fabric(FabricKind::Verbs)?;
        if self.context.is_iwarp {
            let feature = "connecting by queue pair address (iWARP connects by IP address)";
            return Err(Error::unsupported(&self.context.name, feature));
        }
        let spec = &self.spec;
        let port = Port::query(&self.context, spec.port.number)?.active()?;
        let target = RouteTarget { from: spec.port, gid: peer.gid, lid: peer.lid, path: spec.path };
        let params = ConnectParams {
            vector: address_vector(&port, &target)?,
            place: None,
            mtu: spec.mtu.min(port.mtu()).min(peer.mtu),
            peer_number: peer.number,
            receive_psn: peer.psn,
            send_psn: self.state.lock().psn,
            reads_served: spec.max_reads,
            reads_issued: spec.max_reads.min(peer.max_reads),
            ece: spec.ece,
        };
        let attempt = self.attempt();
        if !port.is_roce() {
            return attempt.finish(&params).map(|()| None);
        }
        Ok(Some(Box::new(move || {
            // This finds the neighbour without touching the queue pair. The step to RTR then has
            // nothing to wait for, and so does not hold up a driver that wants to destroy it.
            match create_handle(&attempt.queue_pair.context, params.vector) {
                Err(error) if error.kind() != ErrorKind::Unsupported => Err(error),
                _ => attempt.finish(&params),
            }
        })))
    }

    /// As `Driver::copy_path`.
    pub fn copy_path(&self, to: &mut QueueSpec) {
        let state = self.state.lock();
        let Some(&ConnectParams { vector, mtu, ece, .. }) = state.params.as_deref() else { return };
        let (number, pkey_index) = state.place;
        (to.port.number, to.mtu, to.ece) = (number, mtu, ece.and(state.ece()));
        (to.path.service_level, to.path.path_bits) = (vector.sl, vector.src_path_bits);
        to.pkey = Port::query(&self.context, number).ok().and_then(|port| port.pkey(pkey_index));
        if vector.is_global != 0 {
            to.port.gid_index = vector.grh.sgid_index;
            (to.path.traffic_class, to.path.hop_limit) =
                (vector.grh.traffic_class, vector.grh.hop_limit);
        }
    }

    /// What its card offers, and once it is connected, what that has agreed to.
    pub fn ece(&self) -> Option<Ece> {
        self.state.lock().ece()
    }

    pub fn attempt(self: &Arc<Self>) -> Attempt {
        Attempt { queue_pair: Arc::clone(self), life: self.state.lock().life }
    }

    pub fn stop(&self) -> Result<()> {
        self.end_life(IBV_QPS_ERR)
    }

    pub fn reset(&self) -> Result<()> {
        self.end_life(IBV_QPS_RESET)
    }

    fn end_life(&self, target: ibv_qp_state::Type) -> Result<()> {
        let mut state = self.state.lock();
        state.life += 1;
        self.enter(&state, target, Plain::zeroed(), Mask(0))
    }

    pub fn create_window(&self) -> Result<MemoryWindow> {
        let domain = self.context.domain.as_ptr();
        // SAFETY: the domain is live, and the window is new.
        let window = unsafe { Owned::new(ibv_alloc_mw(domain, ibv_mw_type::IBV_MW_TYPE_2)) }
            .map_err(|cause| self.context.error("make a memory window", cause))?;
        // SAFETY: the window is live, and the library does not change the key of this type.
        let key = RemoteKey::new(unsafe { (*window.as_ptr()).rkey });
        let handle = Handle(window.as_ptr().expose_provenance());
        self.state.lock().windows.push(window);
        Ok(MemoryWindow { handle, key })
    }

    pub fn attach(&self, group: Gid, lid: Lid) -> Result<()> {
        let mut state = self.state.lock();
        state.change_membership(group, lid, ibv_attach_mcast).map_err(|cause| {
            self.context
                .error(format_args!("attach to the multicast group {}", group.to_ip()), cause)
        })?;
        state.groups.push((group, lid));
        Ok(())
    }

    pub fn groups(&self) -> Vec<(Gid, Lid)> {
        self.state.lock().groups.clone()
    }

    pub fn detach(&self, group: Gid, lid: Lid) -> Result<()> {
        let mut state = self.state.lock();
        state.change_membership(group, lid, ibv_detach_mcast).map_err(|cause| {
            self.context
                .error(format_args!("detach from the multicast group {}", group.to_ip()), cause)
        })?;
        state.groups.retain(|&attached| attached != (group, lid));
        Ok(())
    }

    /// Leaves the groups and destroys the card's object. It can be called again.
    pub fn destroy(&self) -> Result<()> {
        if self.context.handle.is_inherited() {
            return Ok(());
        }
        let mut state = self.state.lock();
        state.life += 1;
        // A failure to leave shows when destroying is refused.
        let mut groups = std::mem::take(&mut state.groups);
        groups
            .retain(|&(group, lid)| state.change_membership(group, lid, ibv_detach_mcast).is_err());
        state.groups = groups;
        state.windows.clear();
        self.context.destroy(&mut state.handle, "destroy a queue pair")
    }

    fn enter(
        &self,
        state: &State,
        target: ibv_qp_state::Type,
        mut attributes: ibv_qp_attr,
        mask: Mask,
    ) -> Result<()> {
        attributes.qp_state = target;
        let mask = (mask | Mask::IBV_QP_STATE).0 as i32;
        // SAFETY: the state's lock keeps the queue pair alive.
        let modify = |raw| check(unsafe { ibv_modify_qp(raw, &mut attributes, mask) });
        state.raw().and_then(modify).map_err(|cause| self.step_error(&attributes, cause))
    }

    /// The kernel answers a bare EINVAL, so this names what the step depends on.
    #[cold]
    fn step_error(&self, attributes: &ibv_qp_attr, cause: io::Error) -> Error {
        let ibv_qp_attr { qp_state, port_num, pkey_index, qkey, ah_attr, .. } = *attributes;
        let device = &self.context.name;
        if cause.raw_os_error() == Some(libc::EPERM) && qp_state == IBV_QPS_INIT && qkey >> 31 != 0
        {
            let message = format!(
                "cannot give a queue pair on {device} the Q_Key {qkey:#x}: one with its top bit set \
                 needs CAP_NET_RAW. Run as root, or grant it (`setcap cap_net_raw+ep PROGRAM`)"
            );
            return Error::new(ErrorKind::PermissionDenied, message);
        }
        if let Some(error) = unreachable(&self.context, &ah_attr, &cause)
            && qp_state == IBV_QPS_RTR
        {
            return error;
        }
        let (step, suspects) = match qp_state {
            IBV_QPS_INIT => ("INIT", format!("port {port_num} and P_Key index {pkey_index}")),
            IBV_QPS_RTR => {
                let suspects = format!(
                    "that it is not connected already, the peer's GID and LID {:#x}, GID index {}, \
                     service level {}, the MTU, and the {} READs that it serves",
                    ah_attr.dlid, ah_attr.grh.sgid_index, ah_attr.sl, attributes.max_dest_rd_atomic
                );
                ("RTR (ready to receive)", suspects)
            }
            IBV_QPS_RTS => {
                let reads = attributes.max_rd_atomic;
                (
                    "RTS (ready to send)",
                    format!("the retry counts, and its {reads} outstanding READs"),
                )
            }
            IBV_QPS_RESET => ("RESET", "the kernel's log".into()),
            _ => ("the error state", "the kernel's log".into()),
        };
        let error =
            self.context.error(format_args!("move queue pair {} to {step}", self.number), cause);
        match error.kind() {
            ErrorKind::InvalidInput => Error::invalid(format!("{error}. Check {suspects}")),
            _ => error,
        }
    }
}

impl State {
    fn raw(&self) -> io::Result<*mut ibv_qp> {
        self.handle.as_ref().map(Owned::as_ptr).ok_or_else(|| io::Error::other("it is destroyed"))
    }

    fn ece(&self) -> Option<Ece> {
        let raw = self.raw().ok()?;
        // SAFETY: the queue pair is live.
        ece::read(|ece| unsafe { ibv_query_ece(raw, ece) })
    }

    /// Has the next steps take those of the peer's options that the card has.
    fn set_ece(&self, peer: Ece) {
        let (Some(own), Ok(raw)) = (self.ece(), self.raw()) else { return };
        let options = if peer.vendor == own.vendor { peer.options } else { 0 };
        // SAFETY: the queue pair is live.
        ece::write(Ece { options, ..own }, |ece| unsafe { ibv_set_ece(raw, ece) });
    }

    fn change_membership(
        &self,
        group: Gid,
        lid: Lid,
        call: unsafe fn(*mut ibv_qp, *const ibv_gid, u16) -> i32,
    ) -> io::Result<()> {
        // SAFETY: the queue pair is live, and the call only reads the GID.
        check(unsafe { call(self.raw()?, &ibv_gid { raw: group.to_bytes() }, lid.get()) })
    }
}

/// A connection in the making. It comes to nothing if its queue pair is stopped first.
#[derive(Clone)]
pub(super) struct Attempt {
    pub queue_pair: Arc<QueuePair>,
    life: u64,
}

impl Attempt {
    /// From INIT through RTR to RTS.
    pub fn finish(&self, params: &ConnectParams) -> Result<()> {
        let (queue_pair, spec) = (&self.queue_pair, &self.queue_pair.spec);
        let mut state = queue_pair.state.lock();
        if state.life != self.life {
            let message = "the queue pair was closed or reset while it was connecting";
            return Err(Error::new(ErrorKind::Closed, message));
        }
        if let Some(place) = params.place.filter(|&place| place != state.place) {
            state.place = place;
            queue_pair.enter_init(&state)?;
        }
        // One retry fewer, each twice as patient, waits at least as long as was asked.
        let (retries, ack_timeout) = match spec.retries {
            7 if queue_pair.context.quirks.retries_without_end => {
                (6, spec.ack_timeout.saturating_mul(2))
            }
            retries => (retries, spec.ack_timeout),
        };
        state.params = Some(Box::new(*params));
        params.ece.inspect(|&peer| state.set_ece(peer));
        let attributes = || ibv_qp_attr {
            ah_attr: params.vector,
            path_mtu: params.mtu.code().into(),
            dest_qp_num: params.peer_number.get(),
            rq_psn: params.receive_psn.get(),
            max_dest_rd_atomic: params.reads_served,
            min_rnr_timer: rnr_delay_code(spec.rnr_delay),
            sq_psn: params.send_psn.get(),
            max_rd_atomic: params.reads_issued,
            timeout: ack_timeout_code(ack_timeout),
            retry_cnt: retries,
            rnr_retry: spec.rnr_retries,
            ..Plain::zeroed()
        };
        let mut receiving =
            Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN;
        let mut sending = Mask::IBV_QP_SQ_PSN;
        if spec.transport == TransportKind::ReliableConnected {
            receiving |= Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
            sending |= Mask::IBV_QP_MAX_QP_RD_ATOMIC | Mask::IBV_QP_TIMEOUT;
            sending |= Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        }
        queue_pair.enter(&state, IBV_QPS_RTR, attributes(), receiving)?;
        queue_pair.enter(&state, IBV_QPS_RTS, attributes(), sending)
    }
}

#[cold]
fn creation_error(context: &Context, spec: &QueueSpec, cause: io::Error) -> Error {
    let attempt = format!(
        "create a queue pair for {} sends of {} buffers and {} receives of {}",
        spec.send_depth, spec.send_segments, spec.receive_depth, spec.receive_segments
    );
    let error = context.pinning_error(attempt, cause);
    match error.kind() {
        ErrorKind::InvalidInput => Error::invalid(format!(
            "{error}. A card may not reach all of its limits at once: lower the depths or the buffers"
        )),
        _ => error,
    }
}
