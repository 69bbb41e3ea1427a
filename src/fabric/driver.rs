use super::{
    CmAddresses, Completion, Event, MemoryWindow, QueueGrant, QueueSpec, Ready, ReceiveRequest,
    SendRequest, Service, Sge, WorkId,
    ids::{CmId, QueueId, SharedQueueId},
};
use crate::{
    Error, Result,
    address::{Gid, Lid, LocalKey, Psn, QueuePairAddress},
};
use std::{
    ffi::c_void,
    net::{IpAddr, SocketAddr},
    ptr::NonNull,
    time::{Duration, Instant},
};

#[derive(Clone, Copy, Debug)]
pub(crate) enum ReceiveTarget {
    Queue(QueueId),
    Shared(SharedQueueId),
}

/// A step that may block, to be run off the executor and outside the poller's lock. It keeps alive
/// what it touches, and does no harm if its queue is stopped, reset or destroyed meanwhile.
pub(crate) type Job = Box<dyn FnOnce() -> Result<()> + Send>;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Polled {
    /// How many completions were written.
    pub completions: usize,
    /// Work was done that gave no completion, or more can be done at once: do not sleep yet.
    pub busy: bool,
}

/// A chain that was posted in part: how many requests went in, and why the next did not.
pub(crate) type PartlyPosted = (usize, Error);

/// What became of a chain of sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Posted {
    InFlight,
    /// It leaves in the next poll.
    AwaitsPoll,
    /// It has succeeded already, as has all before it, and no completion follows.
    Succeeded,
}

/// One poller's queues. Calls come from any thread, one at a time, and none may block.
///
/// A send queue completes in order. A success, or an error other than a flush, also stands for the
/// success of every earlier request. A flush says nothing of those, and an unsignalled request may
/// be flushed with no completion, so a driver reports the last success that it knows of first. An
/// error stops the queue pair. A queue pair's own receives complete in order too; a shared queue's
/// need not.
///
/// Dropping the driver destroys what is left, after which it touches no posted memory.
pub(crate) trait Driver: ConnectionManager + Send {
    /// On a composite device: makes queues and ids on this member from now on.
    fn select_member(&mut self, _member: u8) {}

    /// Gives `to` the port, GID, partition, service level, traffic class, MTU and ECE by which the
    /// connection manager has connected `queue`.
    fn copy_path(&self, _queue: QueueId, _to: &mut QueueSpec) {}

    /// Makes a queue pair that takes receives. A datagram one can also send at once.
    fn create_queue(&mut self, spec: &QueueSpec) -> Result<(QueueId, QueueGrant)>;

    /// Connects to a peer of the same fabric, without waiting for it to do likewise: sends that
    /// come first are held, or on UC may be lost. A returned job finishes the step.
    fn connect(&mut self, queue: QueueId, peer: &QueuePairAddress) -> Result<Option<Job>>;

    /// Moves a queue pair to the error state, where each outstanding request soon completes:
    /// flushed, unless it had already succeeded. Nothing is posted to it afterwards.
    fn stop_queue(&mut self, queue: QueueId) -> Result<()>;

    /// Makes a stopped queue pair as new. On success, its old requests are forgotten and their
    /// memory is not touched again.
    fn reset_queue(&mut self, queue: QueueId, psn: Psn) -> Result<QueuePairAddress>;

    /// Leaves its groups and destroys it. On success its memory is not touched again, although
    /// completions already made may still be polled. On failure the caller leaks that memory.
    fn destroy_queue(&mut self, queue: QueueId) -> Result<()>;

    /// Posts a chain with one doorbell. Request `i` has the id `first.after(i)`.
    ///
    /// # Safety
    /// Each request's memory and route stay valid until it is known to have completed, with no
    /// other writer, and no reader if the request writes to it.
    unsafe fn post_sends(
        &mut self,
        queue: QueueId,
        first: WorkId,
        requests: &[SendRequest],
        sges: &[Sge],
    ) -> Result<Posted, PartlyPosted>;

    /// Posts a chain of receives.
    ///
    /// # Safety
    /// Each request's memory stays valid, and otherwise unused, until it has completed.
    unsafe fn post_receives(
        &mut self,
        target: ReceiveTarget,
        requests: &[ReceiveRequest],
    ) -> Result<(), PartlyPosted>;

    /// Posts one receive that scatters over `sges`, which may be none.
    ///
    /// # Safety
    /// As for [`Self::post_receives`].
    unsafe fn post_scatter(&mut self, queue: QueueId, id: WorkId, sges: &[Sge]) -> Result<()>;

    /// Does a bounded amount of work and fills the front of `completions`, fairly among queues.
    /// An event never overtakes completions that came before it: those are handled first.
    fn poll(&mut self, completions: &mut [Completion], events: &mut Vec<Event>) -> Polled;

    /// Has the next poll ask every queue, also those that polls ask only now and then.
    fn look_everywhere(&mut self) {}

    /// Asks to be woken. If the next poll finds nothing and is not busy, whatever happens later
    /// makes the selector readable or falls due at [`Self::deadline`]. Any other call undoes this.
    fn arm(&mut self) -> Result<()>;

    /// Handles ready descriptors, due timers and cross-thread mail. It is called after each sleep,
    /// and about twice a millisecond while spinning; a poll follows.
    fn service(&mut self, ready: &[Ready], now: Instant, events: &mut Vec<Event>);

    /// When [`Self::service`] is next due although no descriptor is ready.
    fn deadline(&self) -> Option<Instant>;

    /// Whether a send that has completed has yet to reach its peer's host, so that the end of the
    /// process could lose it.
    fn has_undelivered(&self) -> bool {
        false
    }

    /// Says that the driver's state cannot be trusted. Dropping it then sends nothing more.
    fn abort(&mut self) {}

    /// Makes a queue for up to `depth` receives, each into one buffer of at least `size` bytes.
    fn create_shared_queue(&mut self, depth: usize, size: usize) -> Result<SharedQueueId>;

    /// Destroys a shared queue that no queue pair uses, with the terms of `destroy_queue`.
    fn destroy_shared_queue(&mut self, shared: SharedQueueId) -> Result<()>;

    /// Lets a datagram queue pair hear a group. It is not called twice for one group.
    fn attach(&mut self, queue: QueueId, group: Gid, lid: Lid) -> Result<()>;

    fn detach(&mut self, queue: QueueId, group: Gid, lid: Lid) -> Result<()>;

    /// Makes a window for `queue` to bind. It lasts until that is destroyed.
    fn create_window(&mut self, _queue: QueueId) -> Result<MemoryWindow> {
        Err(Error::unsupported("this device", "memory windows"))
    }

    /// Lets the peer of `queue` map the arena that has this member's `key`, and says whether it can.
    /// The peer of a datagram queue pair is named by its GID.
    fn share(&mut self, _queue: QueueId, _peer: Option<Gid>, _key: LocalKey) -> bool {
        false
    }

    /// Where `len` bytes that the peer of `queue` has [shared](Self::share) are mapped, until the
    /// driver's next call. The peer may write to them at any time.
    fn reach(
        &mut self,
        _queue: QueueId,
        _peer: Option<Gid>,
        _key: LocalKey,
        _address: u64,
        _len: usize,
    ) -> Option<NonNull<u8>> {
        None
    }

    /// The `ibv_qp`, its send `ibv_cq` and its receive `ibv_cq`.
    fn raw_handles(&self, _queue: QueueId) -> Option<[NonNull<c_void>; 3]> {
        None
    }
}

/// The part of a [`Driver`] that finds peers and groups by IP address. Polls give its events.
pub(crate) trait ConnectionManager {
    /// Listens; port 0 picks a free one. Peers come as [`Request`](super::CmEvent::Request).
    fn cm_listen(&mut self, address: SocketAddr, service: Service, backlog: usize) -> Result<CmId>;

    /// Starts finding the route to `peer` from this device. Ends in `Resolved` or `Failed`.
    fn cm_resolve(&mut self, peer: SocketAddr, service: Service, timeout: Duration)
    -> Result<CmId>;

    /// Starts connecting a new RC queue pair on a resolved id or, with no queue pair, a datagram
    /// look-up. Ends in `Established`, `Rejected` or `Failed`; the caller keeps the deadline.
    fn cm_connect(&mut self, id: CmId, queue: Option<QueueId>, private_data: &[u8]) -> Result<()>;

    /// Accepts a request with a new RC queue pair, which ends in `Established`, `Rejected` or
    /// `Failed`; or answers a look-up with a UD queue pair's address, which ends here.
    fn cm_accept(&mut self, id: CmId, queue: QueueId, private_data: &[u8]) -> Result<()>;

    /// Rejects a request. The answer goes out even if the id is closed next.
    fn cm_reject(&mut self, id: CmId, private_data: &[u8]) -> Result<()>;

    /// Starts joining a group. Ends in `Joined` or `Failed`. The caller attaches queue pairs.
    fn cm_join(&mut self, group: IpAddr, send_only: bool, timeout: Duration) -> Result<CmId>;

    fn cm_addresses(&self, id: CmId) -> CmAddresses;

    /// Frees an id: stops listening, rejects an unanswered request, leaves a group, or tells the
    /// peer of a connection, whose queue pair was stopped before. No event for it follows.
    fn cm_close(&mut self, id: CmId);
}
