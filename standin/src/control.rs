//! The functions by which tests steer the stand-in and look into it. They find them with `dlsym`.

use crate::{
    abi::{Context, Qp, access, event, state},
    device::names_object,
    handle::{Handle, Tailed},
    port::Port,
    world::{Outcome, World, lock},
};
use std::{
    ffi::{CStr, CString, c_char},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

#[derive(Default)]
pub struct Faults {
    planned: Option<Planned>,
    /// Each function that can fail, from its first call on.
    called: Vec<&'static CStr>,
    /// The last planned fault hit a function that destroys.
    refused_destruction: bool,
    /// Contexts in which a fault has kept an object alive, and with it those that it depends on.
    excused: Vec<Handle<Context>>,
    pub hold: Hold,
}

struct Planned {
    function: CString,
    calls_to_spare: u32,
    errno: i32,
    /// It strikes each call until it is called off.
    lasts: bool,
}

/// Whether the cards' work is held back.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Hold {
    #[default]
    No,
    UntilReleased,
    UntilArming,
}

impl Faults {
    pub fn excuses(&self, context: Handle<Context>) -> bool {
        self.excused.contains(&context)
    }

    pub fn check_destruction(
        &mut self,
        function: &'static CStr,
        context: Handle<Context>,
    ) -> Outcome {
        self.check(function).inspect_err(|_| {
            self.refused_destruction = true;
            self.excused.push(context);
        })
    }

    /// Counts a call of `function`, and fails it if it is the planned one.
    pub fn check(&mut self, function: &'static CStr) -> Outcome {
        if !self.called.contains(&function) {
            self.called.push(function);
        }
        let Some(planned) = self.planned.as_mut().filter(|planned| *planned.function == *function)
        else {
            return Ok(());
        };
        if planned.calls_to_spare > 0 {
            planned.calls_to_spare -= 1;
            return Ok(());
        }
        let errno = planned.errno;
        self.planned.take_if(|planned| !planned.lasts);
        Err(errno)
    }
}

/// Calls of `ibv_post_send`, and the requests in them.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Traffic {
    doorbells: u64,
    messages: u64,
}

impl Traffic {
    pub fn add(&mut self, counters: &Counters) {
        self.doorbells += counters.doorbells.load(Relaxed);
        self.messages += counters.messages.load(Relaxed);
    }
}

/// One queue pair's traffic, counted by one thread at a time.
#[derive(Default)]
pub struct Counters {
    doorbells: AtomicU64,
    messages: AtomicU64,
}

impl Counters {
    pub fn of(handle: Handle<Qp>) -> &'static Self {
        // SAFETY: every queue pair is made with this tail, and never freed.
        unsafe { &(*handle.as_ptr().cast::<Tailed<Qp, Self>>()).tail }
    }

    pub fn ring(&self, messages: u64) {
        self.doorbells.store(self.doorbells.load(Relaxed) + 1, Relaxed);
        self.messages.store(self.messages.load(Relaxed) + messages, Relaxed);
    }
}

/// Spares `calls_to_spare` calls of `function`, then fails one. Each request of a chain counts as
/// a call.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_fail(function: *const c_char, calls_to_spare: u32, errno: i32) {
    // SAFETY: the caller passes a C string.
    let function = unsafe { CStr::from_ptr(function) }.to_owned();
    let faults = &mut lock().faults;
    faults.planned = Some(Planned { function, calls_to_spare, errno, lasts: false });
    faults.refused_destruction = false;
}

/// Fails each call of `function`, until that is called off.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_keep_failing(function: *const c_char, errno: i32) {
    // SAFETY: the caller passes a C string.
    let function = unsafe { CStr::from_ptr(function) }.to_owned();
    lock().faults.planned = Some(Planned { function, calls_to_spare: 0, errno, lasts: true });
}

/// Calls off the planned fault, and returns whether it was still to come.
#[unsafe(no_mangle)]
extern "C" fn standin_call_off() -> bool {
    lock().faults.planned.take().is_some()
}

/// The name of the `index`th function that has been called and can fail, or null.
#[unsafe(no_mangle)]
extern "C" fn standin_called(index: usize) -> *const c_char {
    lock().faults.called.get(index).map_or(std::ptr::null(), |name| name.as_ptr())
}

/// Whether the planned fault has kept an object from being destroyed.
#[unsafe(no_mangle)]
extern "C" fn standin_refused_destruction() -> bool {
    lock().faults.refused_destruction
}

/// Keeps the cards from carrying out or flushing any request.
#[unsafe(no_mangle)]
extern "C" fn standin_hold() {
    lock().faults.hold = Hold::UntilReleased;
}

/// Holds work until the next arming, and completes it just before that takes effect. If a
/// queue is armed already, there is no such moment, and nothing is held.
#[unsafe(no_mangle)]
extern "C" fn standin_hold_until_arming() {
    lock().faults.hold = Hold::UntilArming;
}

/// Ends a hold, and does the work that is due.
#[unsafe(no_mangle)]
extern "C" fn standin_release() {
    let mut world = lock();
    world.faults.hold = Hold::No;
    world.work();
}

/// Raises an `ibv_event_type`, known or not, with the effect that it reports.
///
/// `number` is a port's, or a queue pair's for an event of it, its send CQ or its SRQ.
#[unsafe(no_mangle)]
extern "C" fn standin_raise(card: usize, event_type: u32, number: u32) {
    let mut world = lock();
    if names_object(event_type) {
        let handle = world.cards[card].numbers[&number];
        return raise_on_queue(&mut world, handle, event_type);
    }
    let port = Port { card, number: number as u8 };
    match event_type {
        event::DEVICE_FATAL => world.cards[card].failed = true,
        event::PORT_ERR => _ = world.ports_down.insert(port),
        event::PORT_ACTIVE => _ = world.ports_down.remove(&port),
        _ => {}
    }
    for context in world.contexts.select(|open| open.card == card) {
        world.raise(context, event_type, number as usize);
    }
}

fn raise_on_queue(world: &mut World, handle: Handle<Qp>, event_type: u32) {
    let Qp { context, send_cq, srq, .. } = handle.read();
    let (element, victims) = match event_type {
        event::CQ_ERR => {
            world.completion_queues[send_cq].failed = true;
            (send_cq.0, world.queue_pairs.select(|queue| queue.completes_on(send_cq)))
        }
        event::SRQ_ERR => (srq.0, world.queue_pairs.select(|queue| queue.shared == srq)),
        event::SRQ_LIMIT_REACHED => (srq.0, vec![]),
        event::QP_FATAL..=event::QP_ACCESS_ERR => (handle.0, vec![handle]),
        _ => (handle.0, vec![]),
    };
    world.raise(context, event_type, element);
    victims.into_iter().for_each(|victim| world.stop(victim));
}

/// Cuts a card off from the network, or mends that. Its ports stay active.
#[unsafe(no_mangle)]
extern "C" fn standin_cut(card: usize, is_cut: bool) {
    lock().cards[card].is_cut_off = is_cut;
}

/// How many iWARP connections have ended because a message found no receive.
#[unsafe(no_mangle)]
extern "C" fn standin_overruns() -> u32 {
    lock().overruns
}

/// Moves a queue pair to the error state, with no event and no failed request to say why.
#[unsafe(no_mangle)]
extern "C" fn standin_stop(card: usize, number: u32) {
    let mut world = lock();
    let handle = world.cards[card].numbers[&number];
    world.stop(handle);
}

/// Has the next `count` resolutions of an address time out.
#[unsafe(no_mangle)]
extern "C" fn standin_miss_neighbour(count: u32) {
    lock().manager.resolutions_to_miss = count;
}

/// Unplugs a card: a fatal event, `DEVICE_REMOVAL` on its ids, and `EIO` from then on.
#[unsafe(no_mangle)]
extern "C" fn standin_remove(card: usize) {
    standin_raise(card, event::DEVICE_FATAL, 0);
    let mut world = lock();
    world.cards[card].removed = true;
    world.manager.announce_removal(card);
}

/// How many objects of all kinds are alive.
#[unsafe(no_mangle)]
extern "C" fn standin_live_objects() -> usize {
    let world = lock();
    world.contexts.len()
        + world.domains.len()
        + world.thread_domains.len()
        + world.parents.len()
        + world.regions.len()
        + world.windows.len()
        + world.routes.len()
        + world.channels.len()
        + world.completion_queues.len()
        + world.shared_queues.len()
        + world.queue_pairs.len()
        + world.manager.live_objects()
}

/// What has been sent since the process began.
#[unsafe(no_mangle)]
extern "C" fn standin_traffic() -> Traffic {
    let world = lock();
    let mut traffic = world.past_traffic;
    world.queue_pairs.keys().for_each(|&handle| traffic.add(Counters::of(handle)));
    traffic
}

/// How the live objects are set up. A set has a bit for each of its numbers.
#[derive(Default)]
#[repr(C)]
pub struct Setup {
    relaxed_regions: usize,
    ordered_regions: usize,
    lockless_queue_pairs: usize,
    lockless_completion_queues: usize,
    completion_vectors: u64,
    /// Of the queue pairs that can send: how many there are, and what all of them have, or -1.
    queue_pairs: usize,
    partition: i64,
    service_level: i64,
    traffic_class: i64,
    static_rate: i64,
    ece: i64,
    /// What the connection manager's ids have.
    type_of_service: i64,
}

#[unsafe(no_mangle)]
extern "C" fn standin_setup() -> Setup {
    fn common(mut values: impl Iterator<Item = Option<u32>>) -> i64 {
        let first = values.next().flatten();
        first.filter(|_| values.all(|value| value == first)).map_or(-1, i64::from)
    }
    let world = lock();
    let relaxed = world.regions.values().filter(|it| it.rights & access::RELAXED_ORDERING != 0);
    let queues = || world.completion_queues.values();
    let pairs = || world.queue_pairs.values().filter(|queue| queue.state() == state::RTS);
    let routes =
        || pairs().filter_map(|queue| queue.route).chain(world.routes.values().map(|it| it.1));
    let relaxed_regions = relaxed.count();
    Setup {
        relaxed_regions,
        ordered_regions: world.regions.len() - relaxed_regions,
        lockless_queue_pairs: pairs().filter(|queue| !queue.parent.is_null()).count(),
        lockless_completion_queues: queues().filter(|queue| !queue.parent.is_null()).count(),
        completion_vectors: queues().fold(0, |set, queue| set | 1 << queue.vector),
        queue_pairs: pairs().count(),
        partition: common(
            pairs().map(|it| it.stream.is_none().then(|| u32::from(it.pkey() & 0x7fff))),
        ),
        service_level: common(routes().map(|route| Some(route.attributes.sl.into()))),
        traffic_class: common(routes().map(|it| Some(it.attributes.grh.traffic_class.into()))),
        static_rate: common(routes().map(|route| Some(route.attributes.static_rate.into()))),
        ece: common(pairs().map(|queue| queue.ece)),
        type_of_service: common(world.manager.types_of_service().map(|it| it.map(u32::from))),
    }
}
