//! The connection manager, for ids that have an event channel and no queue pair of their own.

mod connect;
mod resolve;

use crate::{
    abi::{
        CmEvent, CmId, ConnParam, Context, Ece, EventChannel, Param, UdParam, cm_event, transport,
    },
    device::new_context,
    handle::{Handle, Table},
    mailbox::Mailbox,
    port::Port,
    profile::{CARDS, Link},
    world::{JUNK, Outcome, Report, call, destroy, ensure, lock},
};
use std::{
    mem::MaybeUninit,
    net::{IpAddr, SocketAddr},
    sync::LazyLock,
};

const CONNECTED_SPACE: u32 = 0x106;
const DATAGRAM_SPACE: u32 = 0x111;
/// The Q_Key of the datagram port space.
const QKEY: u32 = 0x0123_4567;

/// The contexts that ids point to, and a null. As in librdmacm, they are not the caller's own.
static CONTEXTS: LazyLock<Vec<Handle<Context>>> = LazyLock::new(|| {
    (0..CARDS.len()).map(|card| new_context(card, -1)).chain([Handle::NULL]).collect()
});

#[derive(Default)]
pub struct Manager {
    channels: Table<EventChannel, Mailbox<Event>>,
    ids: Table<CmId, Id>,
    /// Events that were taken and not yet acknowledged.
    taken: Table<CmEvent, Event>,
    ports_made: u16,
    /// Each group's place here gives its LID.
    groups: Vec<IpAddr>,
    pub resolutions_to_miss: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Idle,
    Listening,
    AddressResolved,
    RouteResolved,
    /// The active side awaits the answer.
    Asking,
    /// The passive side owes the answer.
    Asked,
    /// The passive side awaits `rdma_establish`.
    Accepted,
    /// The active side owes `rdma_establish`.
    Answered,
    Connected,
    /// It has disconnected, and the peer has not.
    Leaving,
    /// The peer has disconnected, and it has not.
    Left,
    Ended,
}

#[derive(Clone)]
struct Id {
    datagram: bool,
    stage: Stage,
    local: Option<SocketAddr>,
    /// An id that a request made shares its listener's port.
    owns_address: bool,
    port: Option<Port>,
    remote: Option<(SocketAddr, Option<Port>)>,
    peer: Option<Handle<CmId>>,
    psn: u32,
    /// What the peer said in its request or answer, and its first PSN.
    heard: Option<(ConnParam, u32)>,
    retry_count: u8,
    ack_timeout: u8,
    type_of_service: Option<u8>,
    /// What it says in its request or answer, and what the peer has said.
    ece: [Ece; 2],
    groups: Vec<IpAddr>,
}

struct Event {
    public: CmEvent,
    private_data: Vec<u8>,
}

impl Event {
    fn new(id: Handle<CmId>, event: u32, status: i32) -> Self {
        Self {
            public: CmEvent { id, event, status, ..CmEvent::default() },
            private_data: Vec::new(),
        }
    }

    fn with_connection(mut self, conn: ConnParam, private_data: Vec<u8>) -> Self {
        let (address, len) = (private_data.as_ptr().expose_provenance(), private_data.len() as u8);
        self.public.param.conn = ConnParam { private_data: address, private_data_len: len, ..conn };
        Self { private_data, ..self }
    }

    fn with_datagram(mut self, ud: UdParam) -> Self {
        self.public.param = Param { ud };
        self
    }

    /// The id whose destruction waits for the event's acknowledgement.
    fn owner(&self) -> Handle<CmId> {
        if self.public.listen_id.is_null() { self.public.id } else { self.public.listen_id }
    }
}

impl Manager {
    pub fn live_objects(&self) -> usize {
        self.channels.len() + self.ids.len()
    }

    pub fn types_of_service(&self) -> impl Iterator<Item = Option<u8>> {
        self.ids.values().map(|id| id.type_of_service)
    }

    pub fn announce_removal(&mut self, card: usize) {
        for id in self.ids.select(|id| id.port.is_some_and(|port| port.card == card)) {
            self.tell(Event::new(id, cm_event::DEVICE_REMOVAL, 0));
        }
    }

    fn tell(&mut self, event: Event) {
        self.channels[event.owner().read().channel].push(event);
    }

    fn new_id(&mut self, channel: Handle<EventChannel>, context: usize, ps: u32) -> Handle<CmId> {
        let datagram = ps == DATAGRAM_SPACE;
        let qp_type = if datagram { transport::UD } else { transport::RC };
        let handle = Handle::new(CmId { channel, context, ps, qp_type, ..CmId::default() });
        let id = Id {
            datagram,
            stage: Stage::Idle,
            local: None,
            owns_address: false,
            port: None,
            remote: None,
            peer: None,
            psn: (handle.0 >> 7) as u32 % (1 << 24),
            heard: None,
            retry_count: 0,
            ack_timeout: 17,
            type_of_service: None,
            ece: Default::default(),
            groups: Vec::new(),
        };
        self.ids.insert(handle, id);
        handle
    }

    fn destroy_id(&mut self, handle: Handle<CmId>) {
        self.hang_up(handle);
        self.ids.take(handle);
        for channel in self.channels.select(|_| true) {
            let concerns_it = |event: &Event| event.owner() == handle || event.public.id == handle;
            for event in self.channels[channel].withdraw(concerns_it) {
                // A request that nobody has seen goes with its listener.
                if event.public.id != handle {
                    self.destroy_id(event.public.id);
                }
            }
        }
    }

    fn id_at(&mut self, handle: Handle<CmId>, stage: Stage) -> Outcome<&mut Id> {
        let id = &mut self.ids[handle];
        ensure(id.stage == stage, libc::EINVAL).map(|()| id)
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_devices(count: Option<&mut MaybeUninit<i32>>) -> *const Handle<Context> {
    count.map(|count| count.write(CARDS.len() as i32));
    CONTEXTS.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_free_devices(_list: *const Handle<Context>) {}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> Handle<EventChannel> {
    call(c"rdma_create_event_channel", |world| {
        ensure(CARDS.iter().any(|card| card.link != Link::Unspecified), libc::ENODEV)?;
        let events = Mailbox::new()?;
        let channel = Handle::new(EventChannel { fd: events.fd() });
        world.manager.channels.insert(channel, events);
        Ok(channel)
    })
    .or_value(Handle::NULL)
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_event_channel(channel: Handle<EventChannel>) {
    let mut world = lock();
    let in_use = world.manager.ids.keys().any(|id| id.read().channel == channel);
    if world.check_unused(in_use, Handle::NULL, "the event channel").is_ok() {
        world.manager.channels.take(channel);
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_id(
    channel: Handle<EventChannel>,
    out: &mut MaybeUninit<Handle<CmId>>,
    context: usize,
    space: u32,
) -> i32 {
    call(c"rdma_create_id", |world| {
        ensure(matches!(space, CONNECTED_SPACE | DATAGRAM_SPACE), libc::EINVAL)?;
        ensure(world.manager.channels.contains_key(&channel), libc::EBADF)?;
        out.write(world.manager.new_id(channel, context, space));
        Ok(())
    })
    .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_id(handle: Handle<CmId>) -> i32 {
    destroy(c"rdma_destroy_id", handle, |world| {
        world.queue_of(handle).into_iter().for_each(|queue| world.close_stream(queue));
        world.manager.destroy_id(handle);
        Ok(())
    })
    .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_set_option(
    handle: Handle<CmId>,
    level: i32,
    name: i32,
    value: &u8,
    _len: usize,
) -> i32 {
    const TOS: (i32, i32) = (0, 0);
    const ACK_TIMEOUT: (i32, i32) = (0, 3);
    call(c"rdma_set_option", |world| {
        let id = &mut world.manager.ids[handle];
        match (level, name) {
            ACK_TIMEOUT => id.ack_timeout = *value,
            TOS => id.type_of_service = Some(*value),
            _ => {}
        }
        Ok(())
    })
    .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_set_local_ece(handle: Handle<CmId>, own: &Ece) -> i32 {
    let set = |()| lock().manager.ids[handle].ece[0] = *own;
    ensure(own.vendor_id != 0, libc::EINVAL).map(set).or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_remote_ece(handle: Handle<CmId>, out: &mut MaybeUninit<Ece>) -> i32 {
    // It only copies what came with the event, and cannot fail.
    out.write(lock().manager.ids[handle].ece[1]);
    0
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_cm_event(
    channel: Handle<EventChannel>,
    out: &mut MaybeUninit<Handle<CmEvent>>,
) -> i32 {
    call(c"rdma_get_cm_event", |world| {
        let event = world.manager.channels[channel].take()?;
        world.event_taken(event.owner().0);
        world.manager.taken.insert(*out.write(Handle::new(event.public)), event);
        Ok(())
    })
    .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_ack_cm_event(handle: Handle<CmEvent>) -> i32 {
    let mut world = lock();
    let mut event = world.manager.taken.take(handle);
    world.acknowledge(event.owner().0, 1);
    // The real one frees both. Here a late reader finds junk.
    event.private_data.leak().fill(JUNK as u8);
    event.public = CmEvent { event: JUNK, status: JUNK as i32, ..CmEvent::default() };
    handle.update(|public| *public = event.public);
    0
}
