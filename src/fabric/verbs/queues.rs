//! A driver's queue pairs and shared receive queues, from their making to their end.

use super::{
    completions::{Completions, Room},
    context::Context,
    handle::{Owned, Plain},
    mailbox::Tag,
    notices::Subscription,
    port::Port,
    queue_pair::QueuePair,
    sys::{
        ibv_create_srq, ibv_pd, ibv_qp, ibv_qp_init_attr, ibv_srq, ibv_srq_attr, ibv_srq_init_attr,
    },
};
use crate::{
    Error, ErrorKind, Result,
    address::{Psn, QueuePairAddress},
    fabric::{CompletionQueues, QueueGrant, QueueId, QueueSpec, SharedQueueId},
};
use slab::Slab;
use smallvec::SmallVec;
use std::{collections::HashMap, ptr::NonNull, sync::Arc};

pub(super) struct Queue {
    /// Live as long as this is in the driver's table.
    pub raw: NonNull<ibv_qp>,
    pub pair: Arc<QueuePair>,
    pub tag: Tag,
    /// Its send and its receive completion queue, which may be one.
    pub completions: [Room; 2],
    /// The room that is its own to give back.
    reserved: Reserved,
    pub shared_receives: Option<Tag>,
    pub ending: Ending,
}

type Reserved = SmallVec<[Room; 2]>;

/// What has happened to a queue pair since it was made or reset.
#[derive(Default)]
pub(super) struct Ending {
    pub has_failed: bool,
    pub is_stopped: bool,
    pub took_last_receive: bool,
}

// SAFETY: the pointer is only handed to libibverbs, which is thread-safe.
unsafe impl Send for Queue {}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Err(error) = self.pair.destroy() {
            crate::log::error!(%error, "a queue pair is leaked");
        }
    }
}

pub(super) struct SharedQueue {
    /// Live as long as this is in the driver's table.
    pub raw: NonNull<ibv_srq>,
    handle: Option<Owned<ibv_srq>>,
    pub tag: Tag,
    /// Sized for this queue, however many queue pairs draw on it.
    pub completions: Room,
    /// Why it is of no more use.
    pub failure: Option<String>,
}

// SAFETY: as for `Queue`.
unsafe impl Send for SharedQueue {}

/// Dropped in this order, so that each object goes before those that it uses.
pub(super) struct Queues {
    pub pairs: Slab<Queue>,
    /// Stopped ones that an iWARP request still names. Destroying one would wait for the peer's answer.
    pub abandoned: Vec<Queue>,
    pub shared: Slab<SharedQueue>,
    pub completions: Completions,
    pub by_tag: HashMap<Tag, QueueId>,
    pub mail: Subscription,
    pub signals_all: bool,
    pub context: Arc<Context>,
}

impl Queues {
    pub fn create(&mut self, spec: &QueueSpec) -> Result<(QueueId, QueueGrant)> {
        let mut reserved = Reserved::new();
        let (mut queue, grant) = self.build(spec, &mut reserved).inspect_err(|_| {
            reserved.drain(..).for_each(|room| self.completions.release(room));
        })?;
        queue.reserved = reserved;
        let id = QueueId(self.pairs.vacant_key());
        self.by_tag.insert(queue.tag, id);
        self.pairs.insert(queue);
        Ok((id, grant))
    }

    fn build(&mut self, spec: &QueueSpec, reserved: &mut Reserved) -> Result<(Queue, QueueGrant)> {
        let port = Port::query(&self.context, spec.port.number)?.active()?;
        let send_depth =
            spec.send_depth.min(self.context.quirks.posted_reads.unwrap_or(usize::MAX));
        // Only iWARP has to ask, with a READ behind each chain.
        let confirms_delivery = spec.confirms_delivery && self.context.is_iwarp;
        let spec = &QueueSpec {
            send_depth: send_depth << usize::from(confirms_delivery),
            confirms_delivery,
            ..spec.clone()
        };
        let shared = spec.shared_receives.map(|id| &self.shared[id.0]);
        self.check_support(&[], shared.map(|shared| shared.tag))?;
        let mut reserve = |entries| {
            let room = match spec.completion_queues {
                CompletionQueues::Shared => self.completions.share(entries, &self.mail),
                _ => self.completions.dedicate(entries, &self.mail),
            };
            room.inspect(|&room| reserved.push(room))
        };
        // Every send needs room, since an unsignalled one completes too when it fails.
        let completions = match (shared, spec.completion_queues) {
            (Some(shared), _) => [reserve(spec.send_depth)?, shared.completions],
            (None, CompletionQueues::Separate) => {
                [reserve(spec.send_depth)?, reserve(spec.receive_depth)?]
            }
            (None, _) => [reserve(spec.send_depth + spec.receive_depth)?; 2],
        };
        let (queue, inline_limit) = self.make_pair(spec, completions)?;
        let address = queue.pair.initialize(&port, spec.psn)?;
        Ok((queue, QueueGrant { address, send_depth, inline_limit, copies_inline: true }))
    }

    /// The protection domain, in the thread domain for a queue that only this driver posts to.
    fn domain(&self, is_exclusive: bool) -> *mut ibv_pd {
        let own = self.completions.thread_domain.as_ref().filter(|_| is_exclusive);
        own.map_or(&self.context.domain, |domain| &domain.parent).as_ptr()
    }

    /// One in the RESET state, and its inline limit.
    fn make_pair(&self, spec: &QueueSpec, completions: [Room; 2]) -> Result<(Queue, usize)> {
        let (tag, shared) =
            (self.mail.new_tag(), spec.shared_receives.map(|id| &self.shared[id.0]));
        let wish = ibv_qp_init_attr {
            qp_context: tag.as_context(),
            send_cq: completions[0].raw.as_ptr(),
            recv_cq: completions[1].raw.as_ptr(),
            srq: shared.map_or(std::ptr::null_mut(), |shared| shared.raw.as_ptr()),
            sq_sig_all: self.signals_all.into(),
            ..Plain::zeroed()
        };
        let domain = self.domain(spec.is_exclusive);
        // SAFETY: room is given back, and a shared queue or a domain destroyed, only after the queue
        // pair is.
        let (pair, raw, inline_limit) =
            unsafe { QueuePair::create(&self.context, domain, spec, wish) }?;
        let queue = Queue {
            raw,
            pair,
            tag,
            completions,
            reserved: Reserved::new(),
            shared_receives: shared.map(|shared| shared.tag),
            ending: Ending::default(),
        };
        Ok((queue, inline_limit))
    }

    /// Puts a new queue pair in the place of one that cannot be reset.
    fn replace(&mut self, id: QueueId, psn: Psn) -> Result<QueuePairAddress> {
        let old = &self.pairs[id.0];
        self.check_support(&old.completions, old.shared_receives)?;
        let port = Port::query(&self.context, old.pair.spec.port.number)?.active()?;
        let (mut new, _) = self.make_pair(&old.pair.spec, old.completions)?;
        let address = new.pair.initialize(&port, psn)?;
        old.pair.groups().into_iter().try_for_each(|(group, lid)| new.pair.attach(group, lid))?;
        self.take_completions(id);
        self.pairs[id.0].pair.destroy()?;
        self.take_completions(id);
        let old = &mut self.pairs[id.0];
        self.by_tag.remove(&old.tag);
        self.by_tag.insert(new.tag, id);
        new.reserved = std::mem::take(&mut old.reserved);
        *old = new;
        Ok(address)
    }

    pub fn reset(&mut self, id: QueueId, psn: Psn) -> Result<QueuePairAddress> {
        if !self.context.quirks.resets {
            return self.replace(id, psn);
        }
        let port = self.pairs[id.0].pair.spec.port.number;
        // Before, because some providers delete its completions, among them a shared queue's
        // buffers. After, because others keep them, in room that the new life needs.
        self.take_completions(id);
        self.pairs[id.0].pair.reset()?;
        self.take_completions(id);
        let queue = &mut self.pairs[id.0];
        self.mail.forget(queue.tag);
        queue.ending = Ending::default();
        let queue = &self.pairs[id.0];
        self.check_support(&queue.completions, queue.shared_receives)?;
        queue.pair.initialize(&Port::query(&self.context, port)?.active()?, psn)
    }

    /// A queue that has failed says so once, so a queue pair that began on it would wait for ever.
    fn check_support(&self, rooms: &[Room], shared: Option<Tag>) -> Result<()> {
        let shared = self.shared.iter().find(|(_, queue)| Some(queue.tag) == shared);
        let failure = rooms.iter().find_map(|room| self.completions.failure(room.tag));
        let Some(reason) = failure.or_else(|| shared?.1.failure.as_deref()) else { return Ok(()) };
        let device = &self.context.name;
        let message = format!(
            "cannot start a queue pair on {device}: {reason}. Drop all that uses that, and build anew"
        );
        Err(Error::new(ErrorKind::DeviceFailed, message))
    }

    pub fn destroy(&mut self, id: QueueId) -> Result<()> {
        // As for a reset; `release` does the second half.
        self.take_completions(id);
        let Queue { pair, ending, shared_receives, .. } = &self.pairs[id.0];
        let is_dialling = self.context.is_iwarp && Arc::strong_count(pair) > 1;
        if !(is_dialling && ending.is_stopped && shared_receives.is_none()) {
            pair.destroy()?;
        }
        let queue = self.pairs.remove(id.0);
        self.by_tag.remove(&queue.tag);
        self.abandoned.push(queue);
        self.destroy_answered();
        Ok(())
    }

    /// Destroys those of `abandoned` whose requests have ended.
    pub fn destroy_answered(&mut self) {
        let has_ended = |it: &mut Queue| !self.context.is_iwarp || Arc::strong_count(&it.pair) == 1;
        for mut queue in self.abandoned.extract_if(.., has_ended) {
            let reserved = std::mem::take(&mut queue.reserved);
            drop(queue);
            reserved.into_iter().for_each(|room| self.completions.release(room));
        }
    }

    fn take_completions(&mut self, id: QueueId) {
        for room in self.pairs[id.0].completions {
            self.completions.take_early(room.tag);
        }
    }

    pub fn create_shared(&mut self, depth: usize) -> Result<SharedQueueId> {
        let completions = self.completions.dedicate(depth, &self.mail)?;
        let tag = self.mail.new_tag();
        let max_wr = depth.try_into().unwrap_or(u32::MAX);
        let mut wish = ibv_srq_init_attr {
            srq_context: tag.as_context(),
            attr: ibv_srq_attr { max_wr, max_sge: 1, srq_limit: 0 },
        };
        // SAFETY: the domain is live, and the queue is new.
        match unsafe { Owned::new(ibv_create_srq(self.domain(true), &mut wish)) } {
            Ok(handle) => Ok(SharedQueueId(self.shared.insert(SharedQueue {
                raw: handle.raw(),
                handle: Some(handle),
                tag,
                completions,
                failure: None,
            }))),
            Err(cause) => {
                self.completions.release(completions);
                let attempt = format!("create a shared receive queue of depth {depth}");
                Err(self.context.pinning_error(attempt, cause))
            }
        }
    }

    pub fn destroy_shared(&mut self, id: SharedQueueId) -> Result<()> {
        self.context.destroy(&mut self.shared[id.0].handle, "destroy a shared receive queue")?;
        self.completions.release(self.shared.remove(id.0).completions);
        Ok(())
    }
}
