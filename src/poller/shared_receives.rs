//! Shared receive queues: one ring of pool buffers for many queue pairs.

use super::{
    Arrival, Engine, Envelope, QueueKey, RingOwner, RingSettings, WaitList, queue::Tag,
    receive_ring::Ring,
};
use crate::{
    Error, Result,
    address::{QueuePairAddress, QueuePairNumber},
    fabric::{ReceiveRequest, ReceiveTarget, SharedQueueId, Status},
    memory::Buffer,
};
use slab::Slab;
use std::{
    collections::VecDeque,
    ops::{Index, IndexMut},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SharedKey(usize);

pub(super) struct Shared {
    tag: Tag,
    pub id: SharedQueueId,
    pub ring: Ring,
    /// By the place in their `wr_id`, as they need not complete in order.
    pub posted: Slab<Buffer>,
    /// Messages that wait in the members' inboxes.
    pub unread: usize,
    /// Sorted by number, which is all that a completion tells.
    members: Vec<(QueuePairNumber, QueueKey)>,
    /// Members that may have messages, each served in its turn.
    with_messages: VecDeque<QueueKey>,
    waiters: WaitList,
    failure: Option<Error>,
    /// Its handles are gone: it is destroyed with its last member.
    closing: bool,
}

#[derive(Default)]
pub(super) struct SharedQueues(Slab<Shared>);

impl SharedQueues {
    pub fn get(&mut self, key: SharedKey) -> Option<&mut Shared> {
        self.0.get_mut(key.0)
    }
}

impl Index<SharedKey> for SharedQueues {
    type Output = Shared;

    #[inline]
    fn index(&self, key: SharedKey) -> &Shared {
        &self.0[key.0]
    }
}

impl IndexMut<SharedKey> for SharedQueues {
    #[inline]
    fn index_mut(&mut self, key: SharedKey) -> &mut Shared {
        &mut self.0[key.0]
    }
}

impl Engine {
    /// Makes a shared queue. One that refills itself starts full.
    pub fn create_shared(&mut self, settings: RingSettings) -> Result<SharedKey> {
        self.check_device()?;
        let id = self.driver.create_shared_queue(settings.depth, settings.size)?;
        let tag = self.shared_generations.next_tag(self.shared.0.vacant_key());
        let (posted, members, with_messages, waiters) = Default::default();
        let key = SharedKey(self.shared.0.insert(Shared {
            tag,
            id,
            ring: Ring::new(settings),
            posted,
            unread: 0,
            members,
            with_messages,
            waiters,
            failure: None,
            closing: false,
        }));
        self.fill_new_ring(RingOwner::Shared(key), settings)
            .inspect_err(|_| self.close_shared(key))?;
        Ok(key)
    }

    /// Destroys a shared queue, now or with its last queue pair.
    pub fn close_shared(&mut self, key: SharedKey) {
        self.shared[key].closing = true;
        if self.shared[key].members.is_empty() {
            let shared = self.shared.0.remove(key.0);
            if let Err(error) = self.driver.destroy_shared_queue(shared.id) {
                crate::log::error!(%error, "a shared receive queue stays, and its buffers with it");
                std::mem::forget(shared.posted);
            }
        }
    }

    pub(super) fn join_shared(&mut self, key: SharedKey, queue: QueueKey) {
        let member = (self.queues[queue].address.number, queue);
        let members = &mut self.shared[key].members;
        members.insert(members.partition_point(|other| *other < member), member);
    }

    pub(super) fn leave_shared(&mut self, key: SharedKey, queue: QueueKey) {
        let shared = &mut self.shared[key];
        shared.members.retain(|&(_, member)| member != queue);
        shared.with_messages.retain(|&member| member != queue);
        if shared.closing {
            self.close_shared(key);
        }
    }

    /// The next message of any member, with its address. If there is none, the future that is parking is woken by the
    /// next one, and an error says that none can come.
    pub fn next_shared_arrival(
        &mut self,
        key: SharedKey,
    ) -> Option<Result<(QueuePairAddress, Arrival)>> {
        while !self.is_aborted
            && let Some(member) = self.shared[key].with_messages.pop_front()
        {
            let arrival = self.next_arrival(member);
            let queue = &mut self.queues[member];
            queue.inbox.listed = queue.inbox.arrived > 0;
            if queue.inbox.listed {
                self.shared[key].with_messages.push_back(member);
            }
            if let Some(arrival) = arrival {
                return Some(Ok((queue.address, arrival)));
            }
        }
        let shared = &mut self.shared[key];
        self.waiters.enlist(&mut shared.waiters);
        let starved = shared.ring.error.clone().filter(|_| shared.posted.is_empty());
        self.device_failure.clone().or_else(|| shared.failure.clone()).or(starved).map(Err)
    }

    pub(super) fn fail_shared(&mut self, id: SharedQueueId, cause: Error) {
        if let Some((_, shared)) = self.shared.0.iter_mut().find(|(_, shared)| shared.id == id) {
            shared.failure.get_or_insert(cause);
            self.waiters.notify(&mut shared.waiters);
        }
    }

    pub(super) fn wake_shared_readers(&mut self) {
        self.shared.0.iter_mut().for_each(|(_, shared)| self.waiters.notify(&mut shared.waiters));
    }

    pub(super) fn post_shared_chain(&mut self, key: SharedKey, count: usize) -> Result<usize> {
        let shared = &mut self.shared[key];
        let RingSettings { size, depth, .. } = shared.ring.settings;
        assert!(shared.posted.len() + count <= depth, "a ring keeps within its depth");
        let requests = &mut self.receive_requests;
        requests.clear();
        requests.reserve(count);
        shared.posted.reserve(count);
        let Some(reserved) = self.allocator.reserve(size, count)? else { return Ok(0) };
        for buffer in reserved.buffers() {
            let sge = buffer.span().room();
            let place = shared.posted.insert(buffer) as u32;
            requests.push(ReceiveRequest { id: shared.tag.id(Tag::SHARED, place), sge });
        }
        self.counters.receive_doorbells += 1;
        // SAFETY: the slab holds each buffer until it completes or the driver has let go.
        let posted =
            unsafe { self.driver.post_receives(ReceiveTarget::Shared(shared.id), requests) };
        posted.map(|()| count).or_else(|(posted, error): (usize, Error)| {
            for request in &requests[posted..] {
                shared.posted.remove(Tag::split(request.id).2 as usize);
            }
            if posted > 0 { Ok(posted) } else { Err(error) }
        })
    }

    #[inline(never)]
    pub(super) fn complete_shared(&mut self, tag: Tag, place: u32, index: usize) {
        let completion = &{ self.completions[index] };
        let key = SharedKey(tag.index());
        let Some(shared) = self.shared.get(key).filter(|shared| shared.tag == tag) else { return };
        let Some(mut buffer) = shared.posted.try_remove(place as usize) else { return };
        let found =
            shared.members.binary_search_by_key(&completion.queue_number, |member| member.0);
        let member = found.ok().map(|index| shared.members[index].1);
        match member {
            Some(member) if completion.status == Status::SUCCESS => {
                let envelope = Envelope::of(completion);
                buffer.set_received(envelope.received_len());
                let queue = &mut self.queues[member];
                queue.inbox.entries.push_back(Arrival { buffer, envelope });
                queue.inbox.arrived += 1;
                shared.unread += 1;
                if !std::mem::replace(&mut queue.inbox.listed, true) {
                    shared.with_messages.push_back(member);
                }
                self.counters.receives += 1;
                self.waiters.notify(&mut queue.inbox.waiters);
                self.waiters.notify(&mut shared.waiters);
                self.agenda.tell(queue.owner);
            }
            _ => {
                let held = shared.posted.len() + shared.unread;
                shared.ring.note_held(held, RingOwner::Shared(key), &mut self.refills_due);
                if let Some(member) = member {
                    self.note_failure(member, completion, true);
                    self.check_stopped(member);
                }
            }
        }
    }
}
