//! Posting on a strict card: each request is checked and queued, and carried out later.

use crate::{
    abi::{
        Atomic, BindMw, Pd, Qp, RecvWr, SendWr, Sge, Srq, Ud, access, send_flag, state, transport,
        verb,
    },
    control::Counters,
    handle::Handle,
    memory::{Buffers, total_len},
    port::mtu_bytes,
    profile::{CARDS, Profile},
    queue::{QueuePair, Receives},
    rules::{Rule, require},
    world::{Outcome, Report, World, ensure, lock},
};
use std::{ffi::CStr, mem::MaybeUninit};

/// What sends and receives have in common.
pub struct Posted {
    pub id: u64,
    /// `None` if the data is inline, or the keys do not open the memory.
    pub buffers: Option<Buffers>,
    /// How the buffers looked when the card last saw them.
    sample: Vec<u8>,
    /// It was posted in the error state, on a card that ignores such requests.
    pub ignored: bool,
}

pub struct Send {
    pub posted: Posted,
    pub opcode: u32,
    pub flags: u32,
    pub len: usize,
    pub segments: usize,
    pub inline: Option<Vec<u8>>,
    pub immediate: Option<u32>,
    /// Of a one-sided request. READ and WRITE fill only the address and the key.
    pub remote: Atomic,
    pub ud: Ud,
    pub bind: BindMw,
    /// A completion that covers it has been polled.
    pub is_polled: bool,
}

impl Posted {
    fn new(id: u64, buffers: Option<Buffers>, ignored: bool) -> Self {
        Self {
            id,
            sample: buffers.as_ref().map(Buffers::sample).unwrap_or_default(),
            buffers,
            ignored,
        }
    }

    pub fn check_unchanged(&self) {
        require!(
            self.buffers.as_ref().is_none_or(|buffers| buffers.sample() == self.sample),
            Rule::MemoryOutlivesRequest,
            "a buffer of request {:#x} changed before its completion was polled",
            self.id
        );
    }

    /// Writes into the buffers, as the card.
    pub fn fill(&mut self, bytes: &[u8]) {
        self.check_unchanged();
        if let Some(buffers) = &self.buffers {
            buffers.scatter(bytes);
            self.sample = buffers.sample();
        }
    }
}

/// # Safety
/// `list` points to `count` SGEs, or `count` is 0.
unsafe fn segments<'a>(list: *const Sge, count: u32, limit: u32, profile: &Profile) -> &'a [Sge] {
    require!(count <= limit, Rule::SegmentLimit, "{count} SGEs, but the limit is {limit}");
    if count == 0 {
        return &[];
    }
    // SAFETY: the caller's promise.
    let sges = unsafe { std::slice::from_raw_parts(list, count as usize) };
    let is_fine = profile.is_iwarp() || sges.iter().all(|sge| sge.length > 0);
    require!(is_fine, Rule::NoEmptySegment, "an SGE is empty");
    sges
}

/// The room that a READ of so many SGEs takes in a [ring of its own](Profile::read_ring).
fn read_entry_size(segments: usize) -> usize {
    (16 + 16 * segments.max(1)).next_multiple_of(32)
}

fn check_send(queue: &QueuePair, request: &SendWr, sges: &[Sge]) -> Outcome {
    let profile = queue.profile();
    ensure(queue.state() != state::ERR || !profile.refuses_late_requests, libc::EINVAL)?;
    let SendWr { opcode, send_flags, .. } = *request;
    let len = total_len(sges);
    let ready = matches!(queue.state(), state::RTS | state::ERR);
    require!(ready, Rule::PostInState, "a send in state {}", queue.state());
    let depth = queue.limits.max_send_wr as usize;
    require!(
        queue.sends.len() < depth,
        Rule::SlotsFreedByPolling,
        "all {depth} send slots are held"
    );
    let supported = match opcode {
        verb::SEND | verb::SEND_WITH_IMM => true,
        verb::WRITE | verb::WRITE_WITH_IMM => queue.transport != transport::UD,
        verb::READ => queue.transport == transport::RC,
        verb::COMPARE_SWAP | verb::FETCH_ADD => {
            queue.transport == transport::RC && sges.len() == 1 && len == 8
        }
        verb::BIND | verb::INVALIDATE => queue.transport == transport::RC && sges.is_empty(),
        _ => false,
    };
    let is_known =
        if opcode < verb::INVALIDATE { profile.verbs.contains(&opcode) } else { profile.windows };
    require!(
        supported && is_known && send_flags & !profile.send_flags == 0,
        Rule::SupportedRequest,
        "opcode {opcode}, flags {send_flags:#x}, {len} bytes"
    );
    let signalled = queue.signals_all || send_flags & send_flag::SIGNALED != 0;
    require!(
        signalled || profile.unsignalled_sends,
        Rule::SignalEverySend,
        "a send is unsignalled"
    );
    if send_flags & send_flag::INLINE != 0 {
        let limit = queue.limits.max_inline_data as usize;
        require!(opcode < verb::READ, Rule::InlineLimit, "opcode {opcode} cannot be inline");
        require!(len <= limit, Rule::InlineLimit, "{len} bytes inline, but the limit is {limit}");
    }
    if opcode == verb::READ {
        let fits = sges.len() <= profile.max_read_segments as usize;
        require!(fits, Rule::SegmentLimit, "a READ has {} SGEs", sges.len());
        let is_whole = !sges.is_empty() || !profile.reads_first_segment;
        require!(is_whole, Rule::SegmentLimit, "a READ has no SGE, and the card reads the first");
        if let Some(room) = profile.read_ring {
            let reads = queue.sends.iter().filter(|send| send.opcode == verb::READ);
            let taken: usize = reads.map(|send| read_entry_size(send.segments)).sum();
            ensure(taken + read_entry_size(sges.len()) <= room, libc::EINVAL)?;
        }
    }
    if queue.transport == transport::UD && queue.state() == state::RTS {
        require!(len <= mtu_bytes(queue.port().mtu()), Rule::Mtu, "a datagram of {len} bytes");
    }
    Ok(())
}

impl World {
    /// # Safety
    /// `request` is filled in as its opcode demands, and its inline data is readable.
    unsafe fn queue_send(&mut self, handle: Handle<Qp>, request: &SendWr) -> Outcome {
        let queue = &self.queue_pairs[handle];
        let (profile, limit) = (queue.profile(), queue.limits.max_send_sge);
        // SAFETY: the caller's promise.
        let sges = unsafe { segments(request.sg_list, request.num_sge, limit, profile) };
        check_send(queue, request, sges)?;
        let SendWr { opcode, send_flags, .. } = *request;
        let (mut remote, mut ud, mut immediate, mut inline) =
            (Atomic::default(), Ud::default(), None, None);
        let mut bind = BindMw::default();
        // SAFETY: the caller's promise; only what the opcode and the flags call for is read.
        unsafe {
            match opcode {
                _ if queue.transport == transport::UD => ud = request.wr.ud,
                verb::SEND | verb::SEND_WITH_IMM => {}
                verb::COMPARE_SWAP | verb::FETCH_ADD => remote = request.wr.atomic,
                verb::BIND => bind = request.bind_mw_tso_union.assume_init(),
                verb::INVALIDATE => {
                    remote.rkey = request.imm_data_invalidated_rkey_union.assume_init()
                }
                _ => {
                    (remote.remote_addr, remote.rkey) =
                        (request.wr.rdma.remote_addr, request.wr.rdma.rkey)
                }
            }
            if matches!(opcode, verb::SEND_WITH_IMM | verb::WRITE_WITH_IMM) {
                immediate = Some(request.imm_data_invalidated_rkey_union.assume_init());
            }
            if send_flags & send_flag::INLINE != 0 && !profile.ignores_inline {
                inline = Some(Buffers::new(sges).gather());
            }
        }
        if queue.transport == transport::UD {
            let (domain, route) = self.routes[ud.ah];
            let fits = domain == queue.domain
                && (queue.state() == state::ERR || route.from == queue.port());
            require!(fits, Rule::Addressing, "the address handle is of another domain or port");
        }
        let rights = match opcode {
            verb::READ if profile.reads_land_as_writes => access::REMOTE_WRITE,
            verb::READ.. => access::LOCAL_WRITE,
            _ => 0,
        };
        let buffers = if inline.is_some() { None } else { self.reach(queue.domain, sges, rights) };
        let posted = Posted::new(request.wr_id, buffers, queue.ignores_posts());
        let flags = send_flags | if queue.signals_all { send_flag::SIGNALED } else { 0 };
        self.completion_queues[queue.send_completions].owe();
        let (len, segments, is_polled) = (total_len(sges), sges.len(), false);
        let send = Send {
            posted,
            opcode,
            flags,
            len,
            segments,
            inline,
            immediate,
            remote,
            ud,
            bind,
            is_polled,
        };
        self.queue_pairs[handle].sends.push_back(send);
        if profile.prompt {
            self.busy.insert(handle);
            self.work();
        }
        if !profile.prompt || self.busy.contains(&handle) {
            self.schedule(handle);
        }
        Ok(())
    }

    /// # Safety
    /// `request` points to its SGEs.
    unsafe fn new_receive(
        &self,
        domain: Handle<Pd>,
        request: &RecvWr,
        limit: u32,
        ignored: bool,
    ) -> Posted {
        let profile = &CARDS[self.contexts[self.domains[domain]].card];
        // SAFETY: the caller's promise.
        let sges = unsafe { segments(request.sg_list, request.num_sge, limit, profile) };
        Posted::new(request.wr_id, self.reach(domain, sges, access::LOCAL_WRITE), ignored)
    }
}

impl Receives {
    fn push(&mut self, receive: Posted, depth: u32) {
        let room = self.slots_held < depth as usize;
        require!(room, Rule::SlotsFreedByPolling, "all {depth} receive slots are held");
        self.slots_held += 1;
        self.waiting.push_back(receive);
    }
}

/// Posts a chain. Each request counts as a call of `name`, so that a fault can cut it anywhere.
///
/// # Safety
/// `request` starts a chain that ends in a null. `post` returns the next link.
unsafe fn post_chain<R>(
    name: &'static CStr,
    mut request: *const R,
    refused: &mut MaybeUninit<*const R>,
    mut post: impl FnMut(&mut World, &R) -> Outcome<*const R>,
) -> Outcome {
    let mut world = lock();
    // SAFETY: the caller's promise.
    while let Some(current) = unsafe { request.as_ref() } {
        let next = world.faults.check(name).and_then(|()| post(&mut world, current));
        request = next.inspect_err(|_| _ = refused.write(request))?;
    }
    Ok(())
}

// `benches/null/report.rs` names these entry points, to leave them out of its counts.
pub unsafe extern "C" fn send(
    handle: Handle<Qp>,
    first: *const SendWr,
    refused: &mut MaybeUninit<*const SendWr>,
) -> i32 {
    let mut messages = 0;
    // SAFETY: the contract of `ibv_post_send`.
    let outcome = unsafe {
        post_chain(c"ibv_post_send", first, refused, |world, request| {
            world.queue_send(handle, request)?;
            messages += 1;
            Ok(request.next)
        })
    };
    Counters::of(handle).ring(messages);
    outcome.or_errno()
}

pub unsafe extern "C" fn receive(
    handle: Handle<Qp>,
    first: *const RecvWr,
    refused: &mut MaybeUninit<*const RecvWr>,
) -> i32 {
    let mut count = 0;
    let post = |world: &mut World, request: &RecvWr| {
        let queue = &world.queue_pairs[handle];
        let (limits, queue_state, profile) = (queue.limits, queue.state(), queue.profile());
        ensure(queue_state != state::ERR || !profile.refuses_late_requests, libc::EINVAL)?;
        count += 1;
        let is_counted = profile.doorbell_modulus.is_none_or(|modulus| count < modulus);
        require!(is_counted, Rule::ChainLength, "a chain of {count} receives");
        let ignored = queue.ignores_posts();
        require!(queue_state != state::RESET, Rule::PostInState, "a receive in the RESET state");
        require!(queue.shared.is_null(), Rule::SupportedRequest, "it receives from a shared queue");
        // SAFETY: the contract of `ibv_post_recv`.
        let receive =
            unsafe { world.new_receive(queue.domain, request, limits.max_recv_sge, ignored) };
        let queue = &mut world.queue_pairs[handle];
        queue.receives.push(receive, limits.max_recv_wr);
        world.completion_queues[queue.receive_completions].owe();
        if queue_state == state::ERR {
            world.schedule(handle);
        }
        Ok(request.next)
    };
    // SAFETY: the contract of `ibv_post_recv`.
    unsafe { post_chain(c"ibv_post_recv", first, refused, post) }.or_errno()
}

pub unsafe extern "C" fn receive_shared(
    handle: Handle<Srq>,
    first: *const RecvWr,
    refused: &mut MaybeUninit<*const RecvWr>,
) -> i32 {
    let post = |world: &mut World, request: &RecvWr| {
        let limit = world.shared_queues[handle].max_segments;
        // SAFETY: the contract of `ibv_post_srq_recv`.
        let receive = unsafe { world.new_receive(handle.read().pd, request, limit, false) };
        let queue = &mut world.shared_queues[handle];
        queue.receives.push(receive, queue.depth);
        Ok(request.next)
    };
    // SAFETY: the contract of `ibv_post_srq_recv`.
    unsafe { post_chain(c"ibv_post_srq_recv", first, refused, post) }.or_errno()
}
