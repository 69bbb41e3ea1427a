//! Datagram queue pairs. Each has a UDP socket, and one more for each group that it hears.

pub(super) mod group;
pub(crate) mod header;
mod inbox;
mod sender;

use super::{
    interface::Interface,
    numbers::Slot,
    receives::{Common, Posting, Receives, received},
    sends::SendQueue,
    sockets::{Owner, Sockets},
};
use crate::fabric::tcp::{local_address, set_option, set_traffic_class, socket_for};
use crate::{
    Error, Result,
    address::{Gid, Lid, Psn, QueuePairAddress},
    fabric::{
        Completion, Descriptor, GRH_LEN, QueueId, QueueSpec, SendRequest, Sge, Status, WorkId,
        soft::{Landing, synthetic_grh},
    },
};
use header::Header;
use inbox::Inbox;
use rustix::{
    io::Errno,
    net::{SocketType, bind},
};
use sender::{Left, Sender, Sent};
use slab::Slab;
use std::{
    os::fd::AsFd,
    time::{Duration, Instant},
};

/// A card drops a datagram that finds no receive. Here one waits in the socket, if the receives
/// ran out no longer ago than this: a poller reposts only between polls.
const GRACE: Duration = Duration::from_millis(100);
const MOST_READS_A_TURN: usize = 32;

/// One driver's datagram queue pairs.
pub(super) struct Datagrams {
    interface: Interface,
    queues: Slab<Queue>,
    inboxes: Slab<Inbox>,
    /// Queue pairs with sends to make.
    dirty: Vec<usize>,
    /// Inboxes that hold datagrams for which there are receives now.
    holding: Vec<usize>,
    landing: Landing,
}

struct Queue {
    id: QueueId,
    address: QueuePairAddress,
    /// Its own first, then its groups'.
    inboxes: Vec<usize>,
    receives: Receives,
    /// When its own receives were last used up.
    ran_dry: Option<Instant>,
    sends: SendQueue<Sent>,
    sender: Sender,
    stopped: bool,
}

impl Datagrams {
    pub fn new(interface: Interface) -> Self {
        let (queues, inboxes, dirty, holding, landing) = Default::default();
        Self { interface, queues, inboxes, dirty, holding, landing }
    }

    pub fn vacant_slot(&self) -> Slot {
        Slot::Datagram(self.queues.vacant_key())
    }

    /// Returns `address` with the new socket's port as its LID.
    pub fn create(
        &mut self,
        id: QueueId,
        mut address: QueuePairAddress,
        spec: &QueueSpec,
        sockets: &mut Sockets,
    ) -> Result<QueuePairAddress> {
        let own = &self.interface;
        let open = || {
            let socket = socket_for(own.ip, SocketType::DGRAM)?;
            bind(&socket, &own.scoped(own.ip, 0))?;
            group::send_through(socket.as_fd(), own, spec.path.hop_limit)?;
            Ok((local_address(socket.as_fd())?.port(), socket))
        };
        let (port, socket) = open()
            .map_err(|cause: Errno| Error::os(format_args!("bind UDP on {}", own.ip), cause))?;
        address.lid = Lid::new(port);
        set_traffic_class(socket.as_fd(), spec.path.traffic_class);
        let segments = set_option(socket.as_fd(), libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok();
        let key = self.queues.vacant_key();
        let inbox = self.add_inbox(socket, key, (address.gid, address.number.get()), sockets)?;
        self.queues.insert(Queue {
            id,
            address,
            inboxes: vec![inbox],
            receives: Receives::new(spec),
            ran_dry: None,
            sends: SendQueue::default(),
            sender: Sender::new(segments),
            stopped: false,
        });
        Ok(address)
    }

    fn add_inbox(
        &mut self,
        socket: Descriptor,
        queue: usize,
        (gid, destination): (Gid, u32),
        sockets: &mut Sockets,
    ) -> Result<usize> {
        Inbox::tune(socket.as_fd());
        let owner = Owner::Inbox(self.inboxes.vacant_key());
        let socket = sockets.add(socket, owner)?;
        Ok(self.inboxes.insert(Inbox::new(socket, queue, gid, destination)))
    }

    pub fn attach(&mut self, key: usize, gid: Gid, lid: Lid, sockets: &mut Sockets) -> Result<()> {
        let address = group::socket_address(gid, lid, &self.interface);
        let socket = group::join(address, &self.interface)
            .map_err(|cause| Error::os(format_args!("join the group {address}"), cause))?;
        let inbox = self.add_inbox(socket, key, (gid, group::tag(gid)), sockets)?;
        self.queues[key].inboxes.push(inbox);
        Ok(())
    }

    pub fn detach(&mut self, key: usize, gid: Gid, sockets: &mut Sockets) -> Result<()> {
        let inboxes = &mut self.queues[key].inboxes;
        let found = inboxes.iter().skip(1).position(|&inbox| self.inboxes[inbox].gid == gid);
        let index = found.ok_or_else(|| Error::invalid(format!("{gid} is not attached")))? + 1;
        sockets.close(self.inboxes.remove(inboxes.swap_remove(index)).socket);
        Ok(())
    }

    pub fn stop(&mut self, key: usize, common: &mut Common) {
        let queue = &mut self.queues[key];
        queue.stopped = true;
        queue.sends.fail(Status::FLUSHED, queue.address.number, &mut common.outbox);
        queue.receives.stop(queue.id, queue.address.number, &mut common.outbox);
        self.dirty.retain(|&other| other != key);
    }

    pub fn reset(&mut self, key: usize, psn: Psn, sockets: &mut Sockets) -> QueuePairAddress {
        self.wake_inboxes(key, true, sockets);
        let queue = &mut self.queues[key];
        (queue.stopped, queue.ran_dry, queue.address.psn) = (false, None, psn);
        queue.address
    }

    /// Forgets a queue pair that has been stopped.
    pub fn remove(&mut self, key: usize, sockets: &mut Sockets) {
        for inbox in self.queues.remove(key).inboxes {
            sockets.close(self.inboxes.remove(inbox).socket);
        }
    }

    #[inline]
    pub fn post_sends(
        &mut self,
        key: usize,
        first: WorkId,
        requests: &[SendRequest],
        sges: &[Sge],
        common: &mut Common,
    ) {
        let queue = &mut self.queues[key];
        if queue.sends.len() == 0 {
            self.dirty.push(key);
        }
        queue.sends.post(first, requests, sges);
        if queue.stopped {
            self.stop(key, common);
        }
    }

    #[inline]
    pub fn post_receives(
        &mut self,
        key: usize,
        posting: Posting<'_>,
        sockets: &mut Sockets,
        common: &mut Common,
    ) {
        let queue = &mut self.queues[key];
        let Receives::Own(own) = &mut queue.receives else { return };
        let was_empty = own.is_empty();
        posting.add_to(own);
        if queue.stopped {
            self.stop(key, common);
        } else if was_empty {
            let stale = queue.ran_dry.is_none_or(|since| since.elapsed() > GRACE);
            self.wake_inboxes(key, stale, sockets);
        }
    }

    /// A shared queue that the queue pair may have waited for has receives now.
    pub fn refilled(&mut self, key: usize, sockets: &mut Sockets) {
        if let Some(queue) = self.queues.get_mut(key) {
            queue.receives.end_wait();
            self.wake_inboxes(key, false, sockets);
        }
    }

    fn wake_inboxes(&mut self, key: usize, discard: bool, sockets: &mut Sockets) {
        for &key in &self.queues[key].inboxes {
            let inbox = &mut self.inboxes[key];
            if discard {
                inbox.discard(sockets.fd(inbox.socket));
            }
            if !inbox.is_empty() {
                self.holding.push(key);
            }
            sockets.resume(inbox.socket);
        }
    }

    /// The socket of this inbox takes datagrams again.
    pub fn has_room(&mut self, inbox: usize) {
        let key = self.inboxes[inbox].queue;
        if !self.dirty.contains(&key) {
            self.dirty.push(key);
        }
    }

    /// Sends a batch for each queue pair that has any. Returns whether there was one.
    #[inline]
    pub fn write(&mut self, sockets: &mut Sockets, common: &mut Common) -> bool {
        let any = !self.dirty.is_empty();
        self.dirty.retain(|&key| {
            let Queue { sender, sends, address, inboxes, .. } = &mut self.queues[key];
            let (from, socket) =
                ((address.number, &self.interface), self.inboxes[inboxes[0]].socket);
            match sender.send(sends, from, (socket, sockets), &mut common.outbox) {
                Left::Nothing => false,
                Left::More => true,
                Left::NoRoom => !sockets.await_room(socket),
            }
        });
        any
    }

    /// Delivers what was read while there was no receive. Returns whether there was any.
    #[inline]
    pub fn deliver_held(&mut self, sockets: &mut Sockets, common: &mut Common) -> bool {
        let any = !self.holding.is_empty();
        while let Some(key) = self.holding.pop() {
            if self.inboxes.contains(key) {
                self.read(key, sockets, common);
            }
        }
        any
    }

    /// Delivers a bounded number of datagrams. Returns whether there were any.
    pub fn read(&mut self, key: usize, sockets: &mut Sockets, common: &mut Common) -> bool {
        let inbox = &mut self.inboxes[key];
        let (queue_key, socket) = (inbox.queue, inbox.socket);
        let queue = &mut self.queues[queue_key];
        let (mut reads, mut any) = (0, false);
        loop {
            if inbox.is_empty() {
                if reads == inbox.burst {
                    inbox.burst = MOST_READS_A_TURN.min(reads * 2);
                    break;
                }
                if !inbox.refill(sockets.fd(socket)) {
                    inbox.burst = reads.max(1);
                    break;
                }
                reads += 1;
            }
            any = true;
            match queue.deliver(inbox, &mut self.landing, common) {
                Delivered::Done => inbox.pop(),
                Delivered::NoReceive => {
                    queue.receives.wait(queue.id, &mut common.shared);
                    sockets.pause(socket);
                    return true;
                }
                Delivered::TooLong => {
                    sockets.pause(socket);
                    self.stop(queue_key, common);
                    return true;
                }
            }
        }
        if any {
            sockets.note_arrival(socket);
        }
        any
    }
}

enum Delivered {
    /// Or dropped, as not meant for this queue pair.
    Done,
    NoReceive,
    TooLong,
}

impl Queue {
    #[inline]
    fn deliver(&mut self, inbox: &Inbox, landing: &mut Landing, common: &mut Common) -> Delivered {
        let Some((header, payload)) = Header::decode(inbox.front()).filter(|(header, payload)| {
            (header.destination, header.qkey) == (inbox.destination, self.address.qkey)
                && payload.len() <= crate::address::Mtu::MAX.bytes()
        }) else {
            return Delivered::Done;
        };
        let posted = self.receives.queue(&mut common.shared);
        if self.stopped || !posted.take(landing) {
            return Delivered::NoReceive;
        }
        if posted.is_empty() {
            self.ran_dry = Some(Instant::now());
        }
        let len = GRH_LEN + payload.len();
        if len > landing.capacity {
            common.outbox.end(self.address.number, landing.id, Status::LOCAL_LENGTH);
            return Delivered::TooLong;
        }
        let grh = synthetic_grh(inbox.sender.ip().into(), inbox.gid, payload.len());
        // SAFETY: the receive was just taken, and has not completed.
        unsafe {
            landing.write(grh.as_ptr(), GRH_LEN);
            landing.write(payload.as_ptr(), payload.len());
        }
        let completion = received(landing.id, self.address.number, len as u32, header.immediate);
        common.outbox.push(Completion {
            source_number: header.source,
            source_lid: Lid::new(inbox.sender.port()),
            flags: completion.flags | Completion::HAS_GRH,
            ..completion
        });
        Delivered::Done
    }
}
