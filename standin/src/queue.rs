//! Queue pairs and shared receive queues: their making, and the slots that requests hold.

use crate::{
    abi::{Cq, Pd, Qp, QpAttr, QpCap, QpInitAttr, Srq, SrqInitAttr, send_flag, state},
    address::{Destination, Route},
    completion::{Covers, Entry},
    control::Counters,
    handle::Handle,
    null,
    port::Port,
    post::{Posted, Send},
    profile::{CARDS, Order, Profile},
    rules::{Rule, require},
    stream::Stream,
    wire::Retries,
    world::{Report, World, call, destroy, ensure},
};
use std::{collections::VecDeque, mem::MaybeUninit};

pub struct QueuePair {
    pub card: usize,
    pub number: u32,
    pub transport: u32,
    pub domain: Handle<Pd>,
    /// Null unless it is in a thread domain.
    pub parent: Handle<Pd>,
    /// The options that were set, of those that its card has.
    pub ece: Option<u32>,
    pub send_completions: Handle<Cq>,
    pub receive_completions: Handle<Cq>,
    pub shared: Handle<Srq>,
    /// Exactly what was asked for, the least that a card may grant.
    pub limits: QpCap,
    pub signals_all: bool,
    /// The state and all that was set on the way to it. The PSNs count messages.
    pub attributes: QpAttr,
    pub route: Option<Route>,
    pub groups: Vec<Destination>,
    /// Every send that holds a slot. The first has the sequence number `sends_retired`.
    pub sends: VecDeque<Send>,
    pub sends_retired: u64,
    /// How many of `sends` are carried out or flushed.
    pub sends_done: usize,
    pub retries: Retries,
    pub receives: Receives,
    /// `LAST_WQE_REACHED` is still to be raised.
    pub owes_last_event: bool,
    /// A packet has arrived.
    pub established: bool,
    /// On iWARP, its connection.
    pub stream: Option<Stream>,
}

#[derive(Default)]
pub struct Receives {
    pub waiting: VecDeque<Posted>,
    /// Those waiting, and those whose completions are not yet polled.
    pub slots_held: usize,
}

pub struct SharedQueue {
    pub parent: Handle<Pd>,
    pub depth: u32,
    pub max_segments: u32,
    pub receives: Receives,
}

impl QueuePair {
    pub fn state(&self) -> u32 {
        self.attributes.qp_state
    }

    pub fn profile(&self) -> &'static Profile {
        &CARDS[self.card]
    }

    /// Whether a request that is posted now would never complete.
    pub fn ignores_posts(&self) -> bool {
        self.state() == state::ERR && !self.profile().flushes_late_requests
    }

    pub fn port(&self) -> Port {
        Port { card: self.card, number: self.attributes.port_num }
    }

    pub fn pkey(&self) -> u16 {
        self.port().pkeys()[usize::from(self.attributes.pkey_index)]
    }

    pub fn completes_on(&self, completions: Handle<Cq>) -> bool {
        self.send_completions == completions || self.receive_completions == completions
    }
}

impl World {
    /// Where a queue pair's receives come from.
    pub fn receives_of(&mut self, handle: Handle<Qp>) -> &mut Receives {
        let queue = &mut self.queue_pairs[handle];
        if queue.shared.is_null() {
            &mut queue.receives
        } else {
            &mut self.shared_queues[queue.shared].receives
        }
    }

    /// Frees the slots that a polled completion covers.
    pub fn retire(&mut self, entry: Entry) {
        let queue = &mut self.queue_pairs[entry.queue];
        match entry.covers {
            Covers::Sends(last) => {
                let last = (last - queue.sends_retired) as usize;
                let is_in_order = queue.profile().order == Order::AsPosted;
                for (place, send) in queue.sends.range_mut(..=last).enumerate() {
                    let has_own_completion = send.flags & send_flag::SIGNALED != 0;
                    if !send.is_polled && (is_in_order || place == last || !has_own_completion) {
                        send.posted.check_unchanged();
                        (send.is_polled, send.posted.buffers) = (true, None);
                        self.completion_queues[queue.send_completions].owed -= 1;
                    }
                }
                let count = queue.sends.iter().take_while(|send| send.is_polled).count();
                queue.sends.drain(..count);
                queue.sends_retired += count as u64;
                queue.sends_done -= count;
            }
            Covers::Receive(_) => {
                self.completion_queues[queue.receive_completions].owed -= 1;
                self.receives_of(entry.queue).slots_held -= 1;
            }
        }
    }

    /// Forgets a queue pair's requests, and deletes the completions that were not polled.
    pub fn forget_requests(&mut self, handle: Handle<Qp>) {
        self.busy.remove(&handle);
        let queue = &mut self.queue_pairs[handle];
        let (sending, receiving) = (queue.send_completions, queue.receive_completions);
        self.completion_queues[sending].owed -=
            queue.sends.drain(..).filter(|send| !send.is_polled).count();
        self.completion_queues[receiving].owed -= std::mem::take(&mut queue.receives).slots_held;
        queue.sends_done = 0;
        queue.retries = Retries::default();
        if !queue.shared.is_null() {
            let completions = &mut self.completion_queues[receiving];
            let own = completions.entries.iter().filter(|entry| entry.queue == handle);
            let taken = own.filter(|entry| matches!(entry.covers, Covers::Receive(_))).count();
            completions.owed -= taken;
            self.shared_queues[queue.shared].receives.slots_held -= taken;
        }
        for completions in [sending, receiving] {
            self.completion_queues[completions].entries.retain(|entry| entry.queue != handle);
            if queue.profile().null {
                // SAFETY: under the null profile, callers do not use a queue on two threads at once.
                unsafe { null::delete_completions(completions, queue.number) };
            }
        }
    }

    /// Cuts the requests that still hold a slot off from the memory of `lkey`, and counts them.
    pub fn cut_off(&mut self, lkey: u32) -> usize {
        let own = self.queue_pairs.values_mut().flat_map(|queue| {
            queue.sends.iter_mut().map(|send| &mut send.posted).chain(&mut queue.receives.waiting)
        });
        let shared = self.shared_queues.values_mut().flat_map(|queue| &mut queue.receives.waiting);
        let entries = self.completion_queues.values_mut().flat_map(|queue| &mut queue.entries);
        let unpolled = entries.filter_map(|entry| match &mut entry.covers {
            Covers::Receive(posted) => Some(posted),
            Covers::Sends(_) => None,
        });
        let all = own.chain(shared).chain(unpolled);
        all.filter_map(|posted| posted.buffers.take_if(|buffers| buffers.uses(lkey))).count()
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_qp(domain: Handle<Pd>, asked: &QpInitAttr) -> Handle<Qp> {
    call(c"ibv_create_qp", |world| {
        let (domain, parent) = world.resolve(domain);
        let context = world.domains[domain];
        let card = world.working_card(context)?;
        let QpInitAttr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *asked;
        let profile = &CARDS[card];
        ensure(profile.transports.contains(&qp_type), libc::EOPNOTSUPP)?;
        for completions in [send_cq, recv_cq] {
            let usable = !world.completion_queues[completions].failed;
            ensure(usable && completions.read().context == context, libc::EINVAL)?;
        }
        let fits = |depth, segments, most| depth <= profile.max_depth && segments <= most;
        ensure(fits(cap.max_send_wr, cap.max_send_sge, profile.max_send_segments), libc::EINVAL)?;
        let receives_fit = fits(cap.max_recv_wr, cap.max_recv_sge, profile.max_receive_segments);
        ensure(!srq.is_null() || receives_fit, libc::EINVAL)?;
        ensure(cap.max_inline_data <= profile.max_inline, libc::EINVAL)?;

        // Both cards count from one start, so that a number alone does not name a peer.
        let number = 0x100 + world.cards[card].numbers_made;
        world.cards[card].numbers_made += 1;
        let public = Qp {
            context,
            qp_context,
            pd: domain,
            send_cq,
            recv_cq,
            srq,
            qp_num: number,
            qp_type,
            ..Qp::default()
        };
        let handle = Handle::with_tail(public, Counters::default());
        world.cards[card].numbers.insert(number, handle);
        let queue = QueuePair {
            card,
            number,
            transport: qp_type,
            domain,
            parent,
            ece: None,
            send_completions: send_cq,
            receive_completions: recv_cq,
            shared: srq,
            limits: cap,
            signals_all: sq_sig_all != 0,
            attributes: QpAttr::default(),
            route: None,
            groups: Vec::new(),
            sends: VecDeque::new(),
            sends_retired: 0,
            sends_done: 0,
            retries: Retries::default(),
            receives: Receives::default(),
            owes_last_event: false,
            established: false,
            stream: None,
        };
        world.queue_pairs.insert(handle, queue);
        Ok(handle)
    })
    .or_value(Handle::NULL)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp(
    handle: Handle<Qp>,
    attributes: &mut MaybeUninit<QpAttr>,
    _mask: u32,
    asked: &mut MaybeUninit<QpInitAttr>,
) -> i32 {
    call(c"ibv_query_qp", |world| {
        let Qp { context, qp_context, send_cq, recv_cq, srq, qp_type, .. } = handle.read();
        world.working_card(context)?;
        let queue = &world.queue_pairs[handle];
        let (cap, sq_sig_all) = (queue.limits, queue.signals_all.into());
        attributes.write(QpAttr { cur_qp_state: queue.state(), cap, ..queue.attributes });
        asked.write(QpInitAttr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all });
        Ok(())
    })
    .or_errno()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_qp(handle: Handle<Qp>) -> i32 {
    destroy(c"ibv_destroy_qp", handle, |world| {
        let attached = !world.queue_pairs[handle].groups.is_empty();
        let excused = world.faults.excuses(handle.read().context);
        require!(!attached || excused, Rule::DetachBeforeDestroy, "it is still in a group");
        ensure(!attached, libc::EBUSY)?;
        let has_window = world.has_window(handle, Handle::NULL);
        world.check_unused(has_window, handle.read().context, "the queue pair")?;
        world.close_stream(handle);
        world.forget_requests(handle);
        let queue = world.queue_pairs.take(handle);
        world.cards[queue.card].numbers.remove(&queue.number);
        world.past_traffic.add(Counters::of(handle));
        let context = handle.read().context;
        world.withdraw_events(context, handle.0);
        world.destroyed(context)
    })
    .or_errno()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_srq(domain: Handle<Pd>, asked: &SrqInitAttr) -> Handle<Srq> {
    call(c"ibv_create_srq", |world| {
        let (domain, parent) = world.resolve(domain);
        let context = world.domains[domain];
        let profile = &CARDS[world.working_card(context)?];
        ensure(profile.shared_queues, libc::EOPNOTSUPP)?;
        let (depth, max_segments) = (asked.attr.max_wr, asked.attr.max_sge);
        ensure(
            (1..=profile.max_depth).contains(&depth)
                && max_segments <= profile.max_receive_segments,
            libc::EINVAL,
        )?;
        let handle = Handle::new(Srq {
            context,
            srq_context: asked.srq_context,
            pd: domain,
            ..Srq::default()
        });
        world.shared_queues.insert(
            handle,
            SharedQueue { parent, depth, max_segments, receives: Receives::default() },
        );
        Ok(handle)
    })
    .or_value(Handle::NULL)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_srq(handle: Handle<Srq>) -> i32 {
    destroy(c"ibv_destroy_srq", handle, |world| {
        let in_use = world.queue_pairs.values().any(|queue| queue.shared == handle);
        world.check_unused(in_use, handle.read().context, "the shared receive queue")?;
        world.shared_queues.take(handle);
        let context = handle.read().context;
        world.withdraw_events(context, handle.0);
        world.destroyed(context)
    })
    .or_errno()
}
