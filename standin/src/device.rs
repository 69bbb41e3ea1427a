//! Listing, opening and querying the cards, and their asynchronous events.

use crate::{
    abi::{AsyncEvent, Context, Device, DeviceAttr, Gid, GidEntry, PortAttr, Qp, event, op},
    completion, extended,
    handle::Handle,
    mailbox::Mailbox,
    null,
    port::{Port, ROCE_V2, guid, mtu_bytes},
    post,
    profile::{CARDS, Link, Profile},
    subnet, window,
    world::{Outcome, Report, World, call, destroy, ensure, lock},
};
use std::{collections::BTreeMap, mem::MaybeUninit, sync::LazyLock};

#[derive(Default)]
pub struct Card {
    /// Its queue pairs, by number.
    pub numbers: BTreeMap<u32, Handle<Qp>>,
    pub numbers_made: u32,
    /// It does no more work, not even flushing, and makes nothing new.
    pub failed: bool,
    /// Besides, destroying gives `EIO`, although the object is gone.
    pub removed: bool,
    /// No packet leaves or reaches it, and it does not know.
    pub is_cut_off: bool,
}

pub struct OpenDevice {
    pub card: usize,
    pub events: Mailbox<AsyncEvent>,
}

/// The list that every caller gets, which ends in a null.
static DEVICES: LazyLock<Vec<Handle<Device>>> = LazyLock::new(|| {
    let device = |(card, profile): (usize, &Profile)| {
        let (node_type, transport_type) = match profile.link {
            Link::Unspecified => (7, 4),
            Link::Iwarp => (4, 1),
            _ => (1, 0),
        };
        let mut device = Device { node_type, transport_type, ..Device::default() };
        let name = format!("standin{card}");
        device.name[..name.len()].copy_from_slice(name.as_bytes());
        Handle::new(device)
    };
    CARDS.iter().enumerate().map(device).chain([Handle::NULL]).collect()
});

fn card_of(device: Handle<Device>) -> usize {
    DEVICES.iter().position(|&listed| listed == device).expect("a listed device")
}

/// The C struct of an open card.
pub fn new_context(card: usize, async_fd: i32) -> Handle<Context> {
    let mut ops = [0; 32];
    let places = [op::POST_SEND, op::POST_RECV, op::POST_SRQ_RECV, op::POLL_CQ, op::REQ_NOTIFY_CQ];
    let functions: [*const (); 5] = if CARDS[card].null {
        [
            null::send as _,
            null::receive as _,
            null::receive_shared as _,
            null::poll as _,
            null::arm as _,
        ]
    } else {
        [
            post::send as _,
            post::receive as _,
            post::receive_shared as _,
            completion::poll as _,
            completion::arm as _,
        ]
    };
    for (place, function) in places.into_iter().zip(functions) {
        ops[place] = function.expose_provenance();
    }
    ops[op::ALLOC_MW] = (window::allocate as *const ()).expose_provenance();
    ops[op::DEALLOC_MW] = (window::deallocate as *const ()).expose_provenance();
    let device = DEVICES[card];
    let context = Context {
        device,
        ops,
        cmd_fd: -1,
        async_fd,
        num_comp_vectors: CARDS[card].completion_vectors,
        ..Context::default()
    };
    match CARDS[card].thread_domains {
        true => Handle::with_head(extended::operations(), Context { abi_compat: !0, ..context }),
        false => Handle::new(context),
    }
}

impl World {
    /// The card behind `context`, unless it has failed.
    pub fn working_card(&self, context: Handle<Context>) -> Outcome<usize> {
        let card = self.contexts[context].card;
        ensure(!self.cards[card].failed, libc::EIO).map(|()| card)
    }

    /// What a function returns after destroying an object of `context`.
    pub fn destroyed(&self, context: Handle<Context>) -> Outcome {
        ensure(!self.cards[card_of(context.read().device)].removed, libc::EIO)
    }

    pub fn raise(&mut self, context: Handle<Context>, event_type: u32, element: usize) {
        self.contexts[context].events.push(AsyncEvent { element, event_type });
    }

    /// Drops the events of a destroyed object that were not yet taken.
    pub fn withdraw_events(&mut self, context: Handle<Context>, object: usize) {
        self.contexts[context].events.withdraw(|event| event.element == object);
    }

    fn port(&self, context: Handle<Context>, number: u8) -> Outcome<Port> {
        Port::new(self.working_card(context)?, number).ok_or(libc::EINVAL)
    }

    fn gid(&self, context: Handle<Context>, port: u8, index: u32) -> Outcome<Option<GidEntry>> {
        let port = self.port(context, port)?;
        ensure(index < port.gid_table_len(), libc::EINVAL).map(|()| port.gid(index))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Option<&mut MaybeUninit<i32>>) -> *const Handle<Device> {
    call(c"ibv_get_device_list", |_| {
        count.map(|count| count.write(CARDS.len() as i32));
        Ok(DEVICES.as_ptr())
    })
    .or_value(std::ptr::null())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(_list: *const Handle<Device>) {}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: &Device) -> *const u8 {
    device.name.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(device: Handle<Device>) -> u64 {
    guid(card_of(device)).to_be()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> i32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> u32 {
    const UNNEEDED: u32 = 2;
    UNNEEDED
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: Handle<Device>) -> Handle<Context> {
    call(c"ibv_open_device", |world| {
        let card = card_of(device);
        ensure(!world.cards[card].failed, libc::ENODEV)?;
        let events = Mailbox::new()?;
        let context = new_context(card, events.fd());
        world.contexts.insert(context, OpenDevice { card, events });
        Ok(context)
    })
    .or_value(Handle::NULL)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_close_device(context: Handle<Context>) -> i32 {
    destroy(c"ibv_close_device", context, |world| {
        let in_use = world.domains.values().any(|&owner| owner == context)
            || world.thread_domains.keys().any(|domain| domain.read().context == context)
            || world.channels.keys().any(|channel| channel.read().context == context)
            || world.completion_queues.keys().any(|queue| queue.read().context == context);
        world.check_unused(in_use, context, "the device")?;
        world.contexts.take(context);
        Ok(())
    })
    .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_device(context: Handle<Context>, out: &mut MaybeUninit<DeviceAttr>) -> i32 {
    call(c"ibv_query_device", |world| {
        const MANY: u32 = 1 << 16;
        const WINDOWS_OF_TYPE_2B: u32 = 1 << 24;
        let card = world.working_card(context)?;
        let profile = &CARDS[card];
        let reads = profile.max_reads.into();
        let if_present = |feature: bool, limit: u32| if feature { limit } else { 0 };
        out.write(DeviceAttr {
            node_guid: guid(card).to_be(),
            sys_image_guid: guid(card).to_be(),
            max_mr_size: u64::MAX,
            page_size_cap: !0xfff,
            vendor_id: profile.vendor,
            max_qp: MANY,
            max_qp_wr: profile.max_depth,
            max_sge: profile.max_send_segments.min(profile.max_receive_segments),
            max_sge_rd: profile.max_read_segments,
            max_cq: MANY,
            max_cqe: profile.max_completions,
            max_mr: MANY,
            max_pd: MANY,
            max_mw: if_present(profile.windows, MANY),
            device_cap_flags: if_present(profile.windows, WINDOWS_OF_TYPE_2B),
            max_qp_rd_atom: reads,
            max_res_rd_atom: reads * MANY,
            max_qp_init_rd_atom: reads,
            atomic_cap: profile.atomics().into(),
            max_mcast_grp: if_present(profile.multicast, MANY),
            max_mcast_qp_attach: if_present(profile.multicast, MANY),
            max_total_mcast_qp_attach: if_present(profile.multicast, MANY),
            max_ah: MANY,
            max_srq: if_present(profile.shared_queues, MANY),
            max_srq_wr: if_present(profile.shared_queues, profile.max_depth),
            max_srq_sge: if_present(profile.shared_queues, profile.max_receive_segments),
            max_pkeys: Port { card, number: 1 }.pkeys().len() as u16,
            phys_port_cnt: profile.mtus.len() as u8,
            ..DeviceAttr::default()
        });
        Ok(())
    })
    .or_errno()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_port(
    context: Handle<Context>,
    number: u8,
    out: &mut MaybeUninit<PortAttr>,
) -> i32 {
    call(c"ibv_query_port", |world| {
        let port = world.port(context, number)?;
        let profile = port.profile();
        let (state, phys_state) = if world.ports_down.contains(&port) { (1, 3) } else { (4, 5) };
        let (link_layer, max_msg_sz) = match profile.link {
            Link::Unspecified => (0, mtu_bytes(port.mtu()) as u32),
            Link::InfiniBand => (1, 1 << 30),
            Link::Ethernet => (2, 1 << 30),
            Link::Iwarp => (2, u32::MAX),
        };
        let infiniband = profile.link == Link::InfiniBand;
        out.write(PortAttr {
            state,
            phys_state,
            max_mtu: 5,
            active_mtu: port.mtu(),
            gid_tbl_len: port.gid_table_len(),
            max_msg_sz,
            pkey_tbl_len: port.pkeys().len() as u16,
            lid: port.lid(),
            sm_lid: if infiniband { subnet::MANAGER_LID } else { 0 },
            sm_sl: if infiniband { subnet::MANAGER_SL } else { 0 },
            lmc: if infiniband { Port::LMC } else { 0 },
            active_width: 2,
            active_speed: 32,
            link_layer,
            // `IBV_QPF_GRH_REQUIRED`.
            flags: (profile.link == Link::Ethernet || profile.needs_grh).into(),
            ..PortAttr::default()
        });
        Ok(())
    })
    .or_errno()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid(
    context: Handle<Context>,
    port: u8,
    index: u32,
    out: &mut MaybeUninit<Gid>,
) -> i32 {
    call(c"ibv_query_gid", |world| world.gid(context, port, index))
        .map(|entry| out.write(entry.unwrap_or_default().gid))
        .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid_type(
    context: Handle<Context>,
    port: u8,
    index: u32,
    out: &mut MaybeUninit<u32>,
) -> i32 {
    call(c"ibv_query_gid_type", |world| world.gid(context, port, index))
        .map(|entry| out.write((entry.unwrap_or_default().gid_type == ROCE_V2).into()))
        .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn _ibv_query_gid_ex(
    context: Handle<Context>,
    port: u32,
    index: u32,
    out: &mut MaybeUninit<GidEntry>,
    _flags: u32,
    _entry_size: usize,
) -> i32 {
    call(c"ibv_query_gid_ex", |world| world.gid(context, port as u8, index)?.ok_or(libc::ENODATA))
        .map(|entry| out.write(entry))
        .or_errno()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: Handle<Context>,
    out: *mut GidEntry,
    room: usize,
    _flags: u32,
    _entry_size: usize,
) -> isize {
    call(c"ibv_query_gid_table", |world| {
        let card = world.working_card(context)?;
        let ports = Port::all().filter(|port| port.card == card);
        let entries: Vec<_> = ports.flat_map(Port::gids).collect();
        ensure(entries.len() <= room, libc::EINVAL)?;
        // SAFETY: the caller has room for `room` entries.
        unsafe { out.copy_from(entries.as_ptr(), entries.len()) };
        Ok(entries.len() as isize)
    })
    .unwrap_or_else(|errno| -errno as isize)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(
    context: Handle<Context>,
    port: u8,
    index: u32,
    out: &mut MaybeUninit<u16>,
) -> i32 {
    call(c"ibv_query_pkey", |world| {
        world.port(context, port)?.pkeys().get(index as usize).ok_or(libc::EINVAL)
    })
    .map(|pkey| out.write(pkey.to_be()))
    .or_minus_one()
}

/// Whether an event's element is a queue of some kind, and not a port number.
pub fn names_object(event_type: u32) -> bool {
    matches!(event_type, event::CQ_ERR..=event::PATH_MIG_ERR | event::SRQ_ERR..=event::LAST_WQE_REACHED)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_async_event(
    context: Handle<Context>,
    out: &mut MaybeUninit<AsyncEvent>,
) -> i32 {
    call(c"ibv_get_async_event", |world| {
        let event = out.write(world.contexts[context].events.take()?);
        if names_object(event.event_type) {
            world.event_taken(event.element);
        }
        Ok(())
    })
    .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_async_event(event: &AsyncEvent) {
    if names_object(event.event_type) {
        lock().acknowledge(event.element, 1);
    }
}
