//! A queue pair's life: made, connected, used, stopped, and then reset or destroyed.

mod complete;
mod receive;
mod send;
mod stop;

use super::{
    chain::Limits,
    lists::Lists,
    ring::{self, Inbox, Refill, RingSettings},
    send_queue::SendQueue,
};
use crate::{
    Error, ErrorKind, Result,
    address::{Gid, Lid, Psn, QueuePairAddress},
    fabric::{CmId, QueueId, QueueSpec, TransportKind},
    poller::{Established, Io, Tag, Target},
};
use std::time::Instant;

/// A queue pair to make, already checked against the device's capabilities.
#[derive(Clone, Debug)]
pub(crate) struct QueueSettings {
    pub spec: QueueSpec,
    pub receiving: Receiving,
    /// The most requests for one doorbell.
    pub doorbell_batch: usize,
    /// The most requests for one completion.
    pub signal_interval: usize,
}

/// Where a queue pair's receive buffers come from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Receiving {
    /// The owner posts its own, with [`QueuePair::receive_into`].
    Lists,
    Ring(RingSettings),
    /// The shared queue that its `spec` names.
    Shared,
}

#[repr(u8)]
enum State {
    /// Takes receives, but has no peer yet.
    New,
    /// Takes sends too, and holds them.
    Connecting,
    Ready,
    /// Waits for the device to let go of what was posted, and at the deadline makes it.
    Stopping {
        cause: Error,
        /// The cause is a bare flush, which a later completion may explain.
        is_unexplained: bool,
        deadline: Instant,
        takes_shared_receives: bool,
        /// Its port is being looked at, or the connection manager is about to tell why. This counts the receives that were
        /// flushed meanwhile, which end with the answer.
        awaits_cause: Option<usize>,
    },
    /// The device touches none of its memory.
    Stopped(Error),
}

/// It holds what is posted to it until the device is done. To be rid of one, [`fail`](Self::fail)
/// it, wait until it has [stopped](Self::stopped), and [`destroy`](Self::destroy) it: dropped any
/// sooner, it leaks that memory.
pub(crate) struct QueuePair {
    id: QueueId,
    tag: Tag,
    state: State,
    pub sends: SendQueue,
    /// Its doorbell is due in the next turn.
    deferred: bool,
    inbox: Inbox,
    refill: Option<Refill>,
    pub lists: Lists,
    is_shared: bool,
    /// The driver has destroyed it already, as the only way to stop it.
    is_gone: bool,
    address: QueuePairAddress,
    peer: Option<QueuePairAddress>,
    port: u8,
    cm: Option<CmId>,
    established: Option<Box<Established>>,
    /// The groups that it hears, each with the number of its memberships.
    groups: Vec<(Gid, Lid, usize)>,
}

impl QueuePair {
    /// Its completions and events go to `target`. A ring that refills itself starts full.
    pub(crate) fn new(io: &mut Io, settings: &QueueSettings, target: Target) -> Result<Self> {
        io.check_device()?;
        io.queues.check_room()?;
        let spec = &settings.spec;
        let (id, grant) = io.driver.create_queue(spec)?;
        let capabilities = &io.device_info().capabilities;
        let datagrams = spec.transport == TransportKind::UnreliableDatagram;
        let limits = Limits {
            domain: io.allocator.domain(),
            segments: spec.send_segments.max(1),
            read_segments: spec.send_segments.min(capabilities.max_read_segments),
            len: match datagrams {
                true => grant.address.mtu.bytes(),
                false => capabilities.max_message_size.min(1 << 31),
            },
            inline: grant.inline_limit.min(spec.inline_limit),
            copies_inline: grant.copies_inline,
            datagrams,
            atomics: capabilities.atomics,
            immediate_data: capabilities.immediate_data,
        };
        let ring = if let Receiving::Ring(ring) = settings.receiving { Some(ring) } else { None };
        let mut pair = Self {
            id,
            tag: io.queues.add_pair(id, spec.port.number, target),
            state: if datagrams { State::Ready } else { State::New },
            sends: SendQueue::new(
                limits,
                grant.send_depth,
                settings.doorbell_batch,
                settings.signal_interval,
            ),
            deferred: false,
            inbox: Inbox::default(),
            refill: ring.map(Refill::new),
            lists: Lists::new(spec.receive_depth, spec.receive_segments),
            is_shared: matches!(settings.receiving, Receiving::Shared),
            is_gone: false,
            address: grant.address,
            peer: None,
            port: spec.port.number,
            cm: None,
            established: None,
            groups: Vec::new(),
        };
        let fill = |ring| ring::fill(io, ring, |io, count| pair.post_first_receives(io, count));
        if let Some(Err(error)) = ring.map(fill) {
            // Nobody knows its address yet, so there is nothing to wait for.
            pair.fail(io, error.clone());
            pair.force_stop(io);
            pair.destroy(io);
            return Err(error);
        }
        Ok(pair)
    }

    /// Like [`Self::new`], with a first sequence number of its own.
    pub(crate) fn with_new_psn(
        io: &mut Io,
        mut settings: QueueSettings,
        target: Target,
    ) -> Result<Self> {
        settings.spec.psn = Psn::new(u32::from_ne_bytes(crate::random::bytes()?));
        Self::new(io, &settings, target)
    }

    /// Starts connecting by address. Sends are taken from now on; see [`Self::connected`].
    pub(crate) fn connect(&mut self, io: &mut Io, peer: &QueuePairAddress) -> Result<()> {
        self.check_new()?;
        let info = io.device_info();
        peer.expect_fabric(info.fabric)?;
        if !info.capabilities.connect_by_address {
            return Err(Error::unsupported(&info.name, "connecting by queue pair address"));
        }
        let job = io.driver.connect(self.id, peer)?;
        (self.peer, self.state) = (Some(*peer), State::Connecting);
        match job {
            Some(job) => io.connect_later(self.tag, job),
            None => self.state = State::Ready,
        }
        Ok(())
    }

    /// Starts connecting on a resolved id. On success it owns the id: wait with
    /// [`Self::connected`], and give up with [`Self::fail`].
    pub(crate) fn cm_connect(&mut self, io: &mut Io, id: CmId, private_data: &[u8]) -> Result<()> {
        self.check_new()?;
        io.driver.cm_connect(id, Some(self.id), private_data)?;
        self.take_id(io, id);
        Ok(())
    }

    /// Accepts a request, on the terms of [`Self::cm_connect`].
    pub(crate) fn cm_accept(&mut self, io: &mut Io, id: CmId, private_data: &[u8]) -> Result<()> {
        io.cm().check(id)?;
        self.check_new()?;
        io.driver.cm_accept(id, self.id, private_data)?;
        self.take_id(io, id);
        Ok(())
    }

    fn take_id(&mut self, io: &mut Io, id: CmId) {
        io.cm().set_queue(id, self.tag);
        (self.cm, self.state) = (Some(id), State::Connecting);
    }

    fn check_new(&self) -> Result<()> {
        self.live_id()?;
        match self.state {
            State::New => Ok(()),
            _ => Err(Error::invalid("the queue pair is connected already: `reset` it first")),
        }
    }

    /// Whether connecting has ended, and how.
    pub(crate) fn connected(&self) -> Option<Result<()>> {
        // A peer that connected, sent and left has left messages to read.
        let was_connected =
            |cause: &&Error| cause.kind() == ErrorKind::Disconnected && self.peer.is_some();
        let failure = self.failure().filter(|cause| !was_connected(cause));
        (!matches!(self.state, State::Connecting)).then(|| failure.cloned().map_or(Ok(()), Err))
    }

    /// Has its owner get the event `Deadline` at that time.
    pub(crate) fn set_deadline(&self, io: &mut Io, at: Instant) {
        io.set_queue_deadline(self.tag, at);
    }

    /// What the connection manager said when it connected the queue pair.
    pub(crate) fn take_established(&mut self) -> Option<Box<Established>> {
        self.established.take()
    }

    /// The driver's id, while requests may be posted.
    pub(crate) fn live_id(&self) -> Result<QueueId> {
        self.failure().cloned().map_or(Ok(self.id), Err)
    }

    pub(crate) fn address(&self) -> QueuePairAddress {
        self.address
    }

    pub(crate) fn peer(&self) -> Option<QueuePairAddress> {
        self.peer
    }

    #[inline]
    pub(crate) fn is_ready(&self) -> bool {
        matches!(self.state, State::Ready)
    }

    /// Why it takes no more requests. What arrived before can still be taken.
    #[inline]
    pub(crate) fn failure(&self) -> Option<&Error> {
        match &self.state {
            State::Stopping { cause, .. } | State::Stopped(cause) => Some(cause),
            _ => None,
        }
    }

    /// The same, once all its requests have ended and nothing more can arrive.
    #[inline]
    pub(crate) fn stopped(&self) -> Option<&Error> {
        if let State::Stopped(cause) = &self.state { Some(cause) } else { None }
    }

    /// The `ibv_qp` and its two `ibv_cq`s.
    pub(crate) fn raw_handles(&self, io: &Io) -> Option<[std::ptr::NonNull<std::ffi::c_void>; 3]> {
        io.driver.raw_handles(Some(self.id).filter(|_| !self.is_gone)?)
    }

    /// Lets it hear a group, until [`Self::detach`] has been called as often.
    pub(crate) fn attach(&mut self, io: &mut Io, gid: Gid, lid: Lid) -> Result<()> {
        let id = self.live_id()?;
        match self.groups.iter_mut().find(|group| (group.0, group.1) == (gid, lid)) {
            Some((_, _, memberships)) => *memberships += 1,
            None => {
                io.driver.attach(id, gid, lid)?;
                self.groups.push((gid, lid, 1));
            }
        }
        Ok(())
    }

    pub(crate) fn detach(&mut self, io: &mut Io, gid: Gid, lid: Lid) {
        self.groups.retain_mut(|group| {
            group.2 -= usize::from((group.0, group.1) == (gid, lid));
            if group.2 == 0
                && !self.is_gone
                && let Err(error) = io.driver.detach(self.id, gid, lid)
            {
                crate::log::warn!(%error, "a queue pair stays attached to its group");
            }
            group.2 > 0
        });
    }
}
