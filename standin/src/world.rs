//! All the stand-in's state under one lock, and the way that calls enter and leave it.

use crate::{
    abi::{Ah, CmId, CompChannel, Context, Cq, Mr, Mw, ParentAttr, Pd, Qp, Srq, Td},
    address::Route,
    cm::Manager,
    completion::{CompletionQueue, Notifications},
    control::{Faults, Traffic},
    device::{Card, OpenDevice},
    handle::{Handle, Table},
    memory::Region,
    port::Port,
    profile::MOST_CARDS,
    queue::{QueuePair, SharedQueue},
    rules::{Rule, require},
    window::Window,
};
use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::CStr,
    sync::{LazyLock, Mutex, MutexGuard},
    time::{Duration, Instant},
};

/// A value, or an errno.
pub type Outcome<T = ()> = Result<T, i32>;

/// What fills the fields and bytes that have no meaning.
pub const JUNK: u32 = 0x6b6b_6b6b;

#[derive(Default)]
pub struct World {
    pub cards: [Card; MOST_CARDS],
    pub ports_down: BTreeSet<Port>,
    pub contexts: Table<Context, OpenDevice>,
    pub domains: Table<Pd, Handle<Context>>,
    pub thread_domains: Table<Td, ()>,
    /// Each stands for a protection domain within a thread domain.
    pub parents: Table<Pd, ParentAttr>,
    pub regions: Table<Mr, Region>,
    /// Regions by lkey. A region's rkey is its lkey plus 1.
    pub keys: BTreeMap<u32, Handle<Mr>>,
    pub keys_made: u32,
    pub windows: Table<Mw, Window>,
    pub routes: Table<Ah, (Handle<Pd>, Route)>,
    pub channels: Table<CompChannel, Notifications>,
    pub completion_queues: Table<Cq, CompletionQueue>,
    pub shared_queues: Table<Srq, SharedQueue>,
    pub queue_pairs: Table<Qp, QueuePair>,
    /// Queue pairs with requests to carry out or flush.
    pub busy: BTreeSet<Handle<Qp>>,
    pub engine_runs: bool,
    pub manager: Manager,
    /// The iWARP connections that have ended because a message found no receive.
    pub overruns: u32,
    /// Events taken and not yet acknowledged, by their object's handle.
    unacknowledged: BTreeMap<usize, u32>,
    pub faults: Faults,
    /// Of the queue pairs that are gone.
    pub past_traffic: Traffic,
}

pub fn lock() -> MutexGuard<'static, World> {
    static WORLD: LazyLock<Mutex<World>> = LazyLock::new(Mutex::default);
    WORLD.lock().expect("a panic in a C function aborts")
}

/// Runs the body of the C function `name`, unless a test has asked for it to fail.
pub fn call<T>(name: &'static CStr, body: impl FnOnce(&mut World) -> Outcome<T>) -> Outcome<T> {
    let mut world = lock();
    world.faults.check(name)?;
    body(&mut world)
}

/// A C struct that a function destroys.
pub trait Object: Copy {
    /// The context that it belongs to, or null for the connection manager's.
    fn context(handle: Handle<Self>) -> Handle<Context>;
}

macro_rules! objects {
    ($($object:ty),*) => {$(
        impl Object for $object {
            fn context(handle: Handle<Self>) -> Handle<Context> {
                handle.read().context
            }
        }
    )*};
}

objects!(Pd, Td, Mr, Mw, Ah, CompChannel, Cq, Srq, Qp);

impl Object for Context {
    fn context(handle: Handle<Self>) -> Handle<Context> {
        handle
    }
}

impl Object for CmId {
    fn context(_: Handle<Self>) -> Handle<Context> {
        Handle::NULL
    }
}

/// Like [`call`], for a function that destroys `object` once its events are acknowledged.
pub fn destroy<C: Object>(
    name: &'static CStr,
    object: Handle<C>,
    body: impl FnOnce(&mut World) -> Outcome,
) -> Outcome {
    // Another thread may be about to acknowledge one.
    let deadline = Instant::now() + Duration::from_secs(5);
    let mut world = lock();
    while world.unacknowledged.contains_key(&object.0) {
        require!(Instant::now() < deadline, Rule::AcknowledgeEvents, "{name:?} would never return");
        drop(world);
        std::thread::sleep(Duration::from_millis(1));
        world = lock();
    }
    world.faults.check_destruction(name, C::context(object))?;
    body(&mut world)
}

impl World {
    /// The protection domain that `domain` is or stands for, and `domain` if it is a parent.
    pub fn resolve(&self, domain: Handle<Pd>) -> (Handle<Pd>, Handle<Pd>) {
        self.parents.get(&domain).map_or((domain, Handle::NULL), |parent| (parent.pd, domain))
    }

    /// Whether packets pass between two ports.
    pub fn joins(&self, ports: [Port; 2]) -> bool {
        ports.iter().all(|port| {
            let card = &self.cards[port.card];
            !card.failed && !card.is_cut_off && !self.ports_down.contains(port)
        })
    }

    pub fn event_taken(&mut self, object: usize) {
        *self.unacknowledged.entry(object).or_default() += 1;
    }

    pub fn acknowledge(&mut self, object: usize, count: u32) {
        let taken = self.unacknowledged.remove(&object).unwrap_or(0);
        require!(count <= taken, Rule::AcknowledgeEvents, "{count} acknowledged, {taken} taken");
        if count < taken {
            self.unacknowledged.insert(object, taken - count);
        }
    }

    /// Lets a destruction go ahead if nothing depends on the object. The caller is not to blame
    /// for dependants that it was not allowed to destroy.
    pub fn check_unused(&self, in_use: bool, context: Handle<Context>, object: &str) -> Outcome {
        let excused = self.faults.excuses(context);
        require!(!in_use || excused, Rule::DestroyInOrder, "{object} is still in use");
        if in_use { Err(libc::EBUSY) } else { Ok(()) }
    }
}

/// The three ways in which C functions report failure.
pub trait Report<T> {
    fn or_errno(self) -> i32;
    fn or_minus_one(self) -> i32;
    fn or_value(self, failure: T) -> T;
}

impl<T> Report<T> for Outcome<T> {
    fn or_errno(self) -> i32 {
        // These functions do not promise to set `errno`, so it is made misleading.
        self.err().inspect(|_| set_errno(libc::EDOM)).unwrap_or(0)
    }

    fn or_minus_one(self) -> i32 {
        self.map(|_| 0).or_value(-1)
    }

    fn or_value(self, failure: T) -> T {
        self.inspect_err(|&errno| set_errno(errno)).unwrap_or(failure)
    }
}

pub fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)
}

fn set_errno(errno: i32) {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = errno };
}

/// Fails with `errno` unless `condition` holds.
pub fn ensure(condition: bool, errno: i32) -> Outcome {
    if condition { Ok(()) } else { Err(errno) }
}
