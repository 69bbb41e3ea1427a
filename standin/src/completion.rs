//! Completion queues and their channels.

use crate::{
    abi::{CompChannel, Context, Cq, Pd, Qp, Wc, status},
    control::Hold,
    handle::Handle,
    mailbox::Mailbox,
    null,
    post::Posted,
    profile::{CARDS, Order},
    rules::{Rule, require},
    world::{JUNK, Report, World, call, destroy, ensure, lock},
};
use std::{collections::VecDeque, mem::MaybeUninit};

pub type Notifications = Mailbox<Handle<Cq>>;

pub struct CompletionQueue {
    capacity: usize,
    pub entries: VecDeque<Entry>,
    /// Requests that are outstanding until a completion from here is polled.
    pub owed: usize,
    armed: Option<Armed>,
    pub failed: bool,
    pub vector: i32,
    /// Null unless it is single-threaded.
    pub parent: Handle<Pd>,
}

#[derive(Clone, Copy, PartialEq)]
enum Armed {
    ForAny,
    ForSolicited,
}

pub struct Entry {
    pub completion: Wc,
    pub queue: Handle<Qp>,
    pub covers: Covers,
}

/// What polling an entry frees.
pub enum Covers {
    /// The sends up to the one with this sequence number, or where order is not kept, that one.
    Sends(u64),
    Receive(Posted),
}

impl CompletionQueue {
    pub fn is_armed(&self) -> bool {
        self.armed.is_some()
    }

    /// Counts a new request, which may complete even if it is not signalled.
    pub fn owe(&mut self) {
        self.owed += 1;
        let Self { owed, capacity, .. } = *self;
        require!(
            owed <= capacity,
            Rule::CompletionQueueRoom,
            "{owed} requests, room for {capacity}"
        );
    }
}

/// A completion with junk in every field that its status alone gives no meaning.
pub fn bare(wr_id: u64, status: u32, qp_num: u32) -> Wc {
    Wc {
        wr_id,
        status,
        opcode: JUNK,
        vendor_err: if status == status::SUCCESS { 0 } else { 0x80 + status },
        byte_len: JUNK,
        imm_data_invalidated_rkey_union: JUNK,
        qp_num,
        src_qp: JUNK,
        wc_flags: JUNK,
        pkey_index: JUNK as u16,
        slid: JUNK as u16,
        sl: JUNK as u8,
        dlid_path_bits: JUNK as u8,
    }
}

impl World {
    pub fn complete(&mut self, handle: Handle<Cq>, entry: Entry, solicited: bool) {
        let is_reversed = self.queue_pairs[entry.queue].profile().order == Order::Reversed
            && matches!(entry.covers, Covers::Receive(_));
        let queue = &mut self.completion_queues[handle];
        let urgent = solicited || entry.completion.status != status::SUCCESS;
        if is_reversed {
            queue.entries.push_front(entry)
        } else {
            queue.entries.push_back(entry)
        }
        if !queue.failed && queue.armed.take_if(|armed| urgent || *armed == Armed::ForAny).is_some()
        {
            self.notify(handle);
        }
    }

    pub fn notify(&mut self, handle: Handle<Cq>) {
        let channel = handle.read().channel;
        if !channel.is_null() {
            self.channels[channel].push(handle);
        }
    }
}

pub unsafe extern "C" fn poll(handle: Handle<Cq>, room: i32, out: *mut Wc) -> i32 {
    call(c"ibv_poll_cq", |world| {
        let mut count = 0;
        while count < room && !world.completion_queues[handle].failed {
            let Some(entry) = world.completion_queues[handle].entries.pop_front() else { break };
            // SAFETY: the caller has room for `room` completions.
            unsafe { out.add(count as usize).write(entry.completion) };
            count += 1;
            world.retire(entry);
        }
        // Working only now lets completions arrive just after a poll that found none.
        world.work();
        Ok(count)
    })
    .unwrap_or_else(|errno| -errno)
}

pub extern "C" fn arm(handle: Handle<Cq>, solicited_only: i32) -> i32 {
    call(c"ibv_req_notify_cq", |world| {
        if world.faults.hold == Hold::UntilArming {
            world.faults.hold = Hold::No;
        }
        // What completes here raises no event: only another poll finds it.
        world.work();
        let Cq { channel, context, .. } = handle.read();
        ensure(CARDS[world.contexts[context].card].completion_channels, libc::EOPNOTSUPP)?;
        // As on mlx5, arming does nothing until the last event has been taken.
        if channel.is_null() || !world.channels[channel].holds(|&queue| queue == handle) {
            let armed = if solicited_only == 0 { Armed::ForAny } else { Armed::ForSolicited };
            world.completion_queues[handle].armed = Some(armed);
        }
        Ok(())
    })
    .or_errno()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: Handle<Context>) -> Handle<CompChannel> {
    call(c"ibv_create_comp_channel", |world| {
        ensure(CARDS[world.working_card(context)?].completion_channels, libc::EOPNOTSUPP)?;
        let events = Mailbox::new()?;
        let channel = Handle::new(CompChannel { context, fd: events.fd(), refcnt: 0 });
        world.channels.insert(channel, events);
        Ok(channel)
    })
    .or_value(Handle::NULL)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_comp_channel(channel: Handle<CompChannel>) -> i32 {
    destroy(c"ibv_destroy_comp_channel", channel, |world| {
        let in_use = world.completion_queues.keys().any(|queue| queue.read().channel == channel);
        world.check_unused(in_use, channel.read().context, "the completion channel")?;
        world.channels.take(channel);
        Ok(())
    })
    .or_errno()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_cq(
    context: Handle<Context>,
    cqe: u32,
    cq_context: usize,
    channel: Handle<CompChannel>,
    vector: i32,
) -> Handle<Cq> {
    call(c"ibv_create_cq", |world| {
        let profile = &CARDS[world.working_card(context)?];
        ensure((1..=profile.max_completions).contains(&cqe), libc::EINVAL)?;
        ensure((0..profile.completion_vectors).contains(&vector), libc::EINVAL)?;
        let public = Cq { context, channel, cq_context, cqe, ..Cq::default() };
        let handle = Handle::with_tail(public, null::Completions::default());
        let queue = CompletionQueue {
            capacity: cqe as usize,
            entries: VecDeque::new(),
            owed: 0,
            armed: None,
            failed: false,
            vector,
            parent: Handle::NULL,
        };
        world.completion_queues.insert(handle, queue);
        Ok(handle)
    })
    .or_value(Handle::NULL)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_resize_cq(handle: Handle<Cq>, cqe: u32) -> i32 {
    call(c"ibv_resize_cq", |world| {
        let profile = &CARDS[world.working_card(handle.read().context)?];
        ensure(profile.resizes_completion_queues, libc::EOPNOTSUPP)?;
        let queue = &mut world.completion_queues[handle];
        ensure(
            (queue.entries.len().max(1) as u32..=profile.max_completions).contains(&cqe),
            libc::EINVAL,
        )?;
        queue.capacity = cqe as usize;
        handle.update(|public| public.cqe = cqe);
        Ok(())
    })
    .or_errno()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_cq(handle: Handle<Cq>) -> i32 {
    destroy(c"ibv_destroy_cq", handle, |world| {
        let in_use = world.queue_pairs.values().any(|queue| queue.completes_on(handle));
        world.check_unused(in_use, handle.read().context, "the completion queue")?;
        world.completion_queues.take(handle);
        let Cq { context, channel, .. } = handle.read();
        if !channel.is_null() {
            world.channels[channel].withdraw(|&queue| queue == handle);
        }
        world.withdraw_events(context, handle.0);
        world.destroyed(context)
    })
    .or_errno()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_cq_event(
    channel: Handle<CompChannel>,
    queue: &mut MaybeUninit<Handle<Cq>>,
    cq_context: &mut MaybeUninit<usize>,
) -> i32 {
    call(c"ibv_get_cq_event", |world| {
        let handle = *queue.write(world.channels[channel].take()?);
        cq_context.write(handle.read().cq_context);
        world.event_taken(handle.0);
        Ok(())
    })
    .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(handle: Handle<Cq>, count: u32) {
    lock().acknowledge(handle.0, count);
}
