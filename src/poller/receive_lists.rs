//! Receives into the caller's own buffers.
//!
//! A posted receive cannot be taken back. When its future is dropped it stays as an orphan, and the
//! next caller gets a copy of its message, so cancelling loses nothing.

use super::{
    Engine, Envelope, OperationKey, QueueKey, Receiving, Refusal,
    operations::Stage,
    queue::{State, Tag},
};
use crate::{
    Error, ErrorKind, Failed, Result,
    fabric::{Completion, GRH_LEN, Sge, Status},
    memory::{Buffer, BufferList, Scatter, Span},
};
use smallvec::SmallVec;
use std::collections::VecDeque;

type Sges = SmallVec<[Sge; 5]>;

pub(super) struct Lists {
    posted: VecDeque<OperationKey>,
    /// Those for which the receive queue has no room yet.
    held: VecDeque<(OperationKey, Sges)>,
    /// In the order of posting.
    orphans: VecDeque<OperationKey>,
    started: usize,
    depth: usize,
    segments: usize,
}

/// A receive's buffers. A datagram's GRH has one of its own, ahead of the caller's.
pub(crate) struct Landed<B> {
    pub grh: Option<Buffer>,
    pub buffers: B,
    pub envelope: Envelope,
}

impl Lists {
    pub fn new(depth: usize, segments: usize) -> Self {
        let (posted, held, orphans) = Default::default();
        Self { posted, held, orphans, started: 0, depth, segments }
    }

    pub fn posted(&self) -> usize {
        self.posted.len()
    }
}

impl Engine {
    /// Posts a receive, or holds it in order until the queue has room. A datagram queue pair needs
    /// `grh`, a buffer of [`GRH_LEN`] bytes.
    pub fn receive_into<B: Scatter>(
        &mut self,
        key: QueueKey,
        grh: Option<Buffer>,
        buffers: B,
    ) -> Result<OperationKey, Failed<B>> {
        let sges = match self.check_list(key, grh.as_ref(), &buffers) {
            Ok(sges) => sges,
            Err(error) => return Err(Failed::new(error, buffers)),
        };
        let lists = &mut self.queues[key].lists;
        lists.started += 1;
        let operation = self.operations.start(key, lists.started, (grh, buffers));
        lists.held.push_back((operation, sges));
        self.post_held_lists(key);
        Ok(operation)
    }

    fn check_list(&self, key: QueueKey, grh: Option<&Buffer>, list: &impl Scatter) -> Result<Sges> {
        let queue = &self.queues[key];
        queue.live_id()?;
        if !matches!(queue.inbox.receiving, Receiving::Lists) {
            return Err(Error::invalid("this queue pair receives into pool buffers: call `recv`"));
        }
        let limits = queue.sends.limits();
        let (mut sges, mut foreign) = (Sges::new(), false);
        let mut add = |span: &Span| {
            foreign |= span.domain() != limits.domain;
            sges.extend(Some(span.room()).filter(|sge| sge.len > 0));
        };
        grh.iter().for_each(|grh| add(grh.span()));
        list.each_span(&mut add);
        let own = usize::from(grh.is_some());
        let (count, limit) = (sges.len() - own, queue.lists.segments - own);
        let refusal = match (foreign, count > limit) {
            (true, _) => Refusal::ForeignBuffer,
            (_, true) => Refusal::TooManySegments { count, limit },
            _ => return Ok(sges),
        };
        Err(refusal.to_error(limits, &self.allocator.fabric().info().name))
    }

    fn post_held_lists(&mut self, key: QueueKey) {
        let queue = &mut self.queues[key];
        let Ok(id) = queue.live_id() else { return };
        while queue.lists.posted.len() < queue.lists.depth
            && let Some((operation, sges)) = queue.lists.held.front()
        {
            self.counters.receive_doorbells += 1;
            // SAFETY: the slab holds the buffers until they complete or the driver has let go.
            let posted =
                unsafe { self.driver.post_scatter(id, queue.tag.id(Tag::RECEIVE, 0), sges) };
            if let Err(error) = posted {
                return self.fail(key, error);
            }
            queue.lists.posted.push_back(*operation);
            queue.lists.held.pop_front();
        }
    }

    /// The outcome of [`Self::receive_into`], once it is done. If it is not, the future that is
    /// parking is woken when it is.
    pub fn take_received<B: Scatter>(
        &mut self,
        key: OperationKey,
    ) -> Option<Result<Landed<B>, Failed<B>>> {
        if !self.operations.is_done(key, &mut self.waiters) {
            return None;
        }
        let envelope = self.operations[key].envelope;
        Some(match self.operations.take::<(Option<Buffer>, B)>(key) {
            Ok((mut grh, mut buffers)) => {
                grh.iter_mut().for_each(|grh| grh.set_received(envelope.received_len()));
                buffers.set_filled(payload_len(&envelope, grh.is_some()));
                Ok(Landed { grh, buffers, envelope })
            }
            Err(failed) => Err(failed.map(|(_, buffers)| buffers)),
        })
    }

    /// Gives up on a receive of `B`. Unless it was never posted, it becomes an orphan.
    pub fn abandon_receive<B: Scatter>(&mut self, key: OperationKey) {
        let operation = &mut self.operations[key];
        let lists = &mut self.queues[operation.queue].lists;
        if let Some(index) = lists.held.iter().position(|(held, _)| *held == key) {
            lists.held.remove(index);
            return self.operations.discard(key);
        }
        let (grh, buffers) = operation.parcel.take::<(Option<Buffer>, B)>();
        operation.parcel.put((grh, buffers.into_list()));
        self.return_orphan(key);
    }

    /// The oldest orphan, for a caller that then waits with [`Self::copy_orphan`] instead of
    /// posting its own buffers.
    pub fn adopt_orphan(&mut self, queue: QueueKey) -> Option<OperationKey> {
        self.queues[queue].lists.orphans.pop_front()
    }

    pub fn return_orphan(&mut self, key: OperationKey) {
        let operation = &self.operations[key];
        if operation.stage == Stage::Done && operation.error.is_some() {
            return self.operations.discard(key);
        }
        let orphans = &mut self.queues[operation.queue].lists.orphans;
        let index =
            orphans.partition_point(|&other| self.operations[other].count < operation.count);
        orphans.insert(index, key);
    }

    /// Copies an adopted orphan's message into `buffers`, once it is there. A message that does not
    /// fit stays for the next caller.
    pub fn copy_orphan(
        &mut self,
        key: OperationKey,
        buffers: &mut impl Scatter,
    ) -> Option<Result<Landed<()>>> {
        if !self.operations.is_done(key, &mut self.waiters) {
            return None;
        }
        let operation = &self.operations[key];
        let datagram = self.queues[operation.queue].sends.limits().datagrams;
        let (len, capacity) = (payload_len(&operation.envelope, datagram), buffers.byte_capacity());
        if operation.error.is_none() && len > capacity {
            self.return_orphan(key);
            let message = format!(
                "a message of {len} bytes, left by a cancelled receive, does not fit into \
                 buffers with room for {capacity}. It stays for the next receive"
            );
            return Some(Err(Error::new(ErrorKind::ReceiveTooSmall, message)));
        }
        Some(self.take_received::<BufferList>(key)?.map_err(Error::from).map(|landed| {
            buffers.copy_from(&landed.buffers);
            Landed { grh: landed.grh, buffers: (), envelope: landed.envelope }
        }))
    }

    pub(super) fn complete_list(&mut self, key: QueueKey, completion: &Completion) {
        let Some(&operation) = self.queues[key].lists.posted.front() else { return };
        if completion.status == Status::SUCCESS {
            self.operations[operation].envelope = Envelope::of(completion);
            self.counters.receives += 1;
        } else {
            self.operations[operation].error = Some(self.note_failure(key, completion, true));
        }
        let queue = &mut self.queues[key];
        queue.lists.posted.pop_front();
        self.operations.finish(operation, &mut self.waiters);
        self.agenda.tell(queue.owner);
        match queue.state {
            State::Stopping { .. } => self.check_stopped(key),
            _ => self.post_held_lists(key),
        }
    }

    /// Fails all that is left on a queue whose memory the device no longer touches.
    pub(super) fn fail_lists(&mut self, key: QueueKey, cause: &Error) {
        let lists = &mut self.queues[key].lists;
        for operation in lists.posted.drain(..).chain(lists.held.drain(..).map(|(held, _)| held)) {
            self.operations[operation].error = Some(cause.clone());
            self.operations.finish(operation, &mut self.waiters);
        }
        for orphan in std::mem::take(&mut lists.orphans) {
            self.return_orphan(orphan);
        }
    }

    /// Frees the messages that a stopped queue's orphans hold.
    pub(super) fn discard_orphans(&mut self, key: QueueKey) {
        self.queues[key].lists.orphans.drain(..).for_each(|orphan| self.operations.discard(orphan));
    }
}

fn payload_len(envelope: &Envelope, datagram: bool) -> usize {
    envelope.received_len().saturating_sub(if datagram { GRH_LEN } else { 0 })
}
