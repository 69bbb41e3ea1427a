//! Connections and datagram look-ups: request, answer, rejection and parting.

use super::{Event, Id, Manager, QKEY, Stage};
use crate::{
    abi::{CmId, ConnParam, QpAttr, UdParam, access, cm_event, mask, state},
    handle::Handle,
    world::{Outcome, Report, World, call, ensure},
};
use std::mem::MaybeUninit;

// The reasons of rejections: for connections, then for look-ups.
const NO_LISTENER: (i32, i32) = (8, 1);
const BY_THE_PROGRAM: (i32, i32) = (28, 2);

/// Private data as it arrives: but for iWARP, padded with zeros to all the `room` that its message has.
///
/// # Safety
/// `address` points to `len` bytes.
unsafe fn padded(id: &Id, address: usize, len: u8, room: usize) -> Outcome<Vec<u8>> {
    let room = if id.is_iwarp() { len.into() } else { room };
    ensure(usize::from(len) <= room, libc::EINVAL)?;
    let mut bytes = vec![0u8; room];
    if len > 0 {
        // SAFETY: the caller's promise, and the check above.
        unsafe {
            bytes.as_mut_ptr().copy_from(std::ptr::with_exposed_provenance(address), len.into())
        };
    }
    Ok(bytes)
}

impl Id {
    /// Checks this side's parameters, and turns them to the peer's point of view.
    fn offer(&self, given: &ConnParam) -> Outcome<ConnParam> {
        const CARD_LIMIT: u8 = 0xff;
        let limit = self.port.ok_or(libc::EINVAL)?.profile().max_reads;
        let checked = |count| match count {
            CARD_LIMIT => Ok(limit),
            _ => ensure(self.datagram || count <= limit, libc::EINVAL).map(|()| count),
        };
        Ok(ConnParam {
            responder_resources: checked(given.initiator_depth)?,
            initiator_depth: checked(given.responder_resources)?,
            retry_count: given.retry_count.min(7),
            rnr_retry_count: given.rnr_retry_count.min(7),
            ..*given
        })
    }

    /// What the kernel proposes for the step to `qp_state`. Like the kernel, it passes on the
    /// peer's wishes without holding them against this card's limits.
    fn queue_attributes(&self, qp_state: u32) -> Outcome<(QpAttr, u32)> {
        let port = self.port.ok_or(libc::EINVAL)?;
        let port_num = port.number;
        let mut attributes = QpAttr { qp_state, ..QpAttr::default() };
        let mask = match (qp_state, self.heard) {
            _ if self.datagram => {
                (attributes.port_num, attributes.qkey) = (port_num, QKEY);
                mask::PKEY_INDEX | mask::PORT | mask::QKEY
            }
            (state::INIT, heard) => {
                // The IP interface is in the first partition of which the port is a full member.
                let full = port.pkeys().iter().position(|pkey| pkey & 0x8000 != 0);
                (attributes.port_num, attributes.pkey_index) = (port_num, full.unwrap_or(0) as u16);
                attributes.qp_access_flags = match heard.map(|(peer, _)| peer.responder_resources) {
                    None => 0,
                    Some(0) => access::REMOTE_WRITE,
                    Some(_) => access::REMOTE_WRITE | access::REMOTE_READ | access::REMOTE_ATOMIC,
                };
                mask::PKEY_INDEX | mask::PORT | mask::ACCESS_FLAGS
            }
            (state::RTR, Some((peer, psn))) => {
                (attributes.ah_attr, attributes.path_mtu) = self.path()?;
                (attributes.dest_qp_num, attributes.rq_psn) = (peer.qp_num, psn);
                attributes.max_dest_rd_atomic = peer.responder_resources;
                mask::AV
                    | mask::PATH_MTU
                    | mask::DEST_QPN
                    | mask::RQ_PSN
                    | mask::MAX_DEST_RD_ATOMIC
                    | mask::MIN_RNR_TIMER
            }
            (state::RTS, Some((peer, _))) => {
                (attributes.sq_psn, attributes.timeout) = (self.psn, self.ack_timeout);
                (attributes.retry_cnt, attributes.rnr_retry) =
                    (self.retry_count, peer.rnr_retry_count);
                attributes.max_rd_atomic = peer.initiator_depth;
                mask::SQ_PSN
                    | mask::TIMEOUT
                    | mask::RETRY_CNT
                    | mask::RNR_RETRY
                    | mask::MAX_QP_RD_ATOMIC
            }
            _ => return Err(libc::EINVAL),
        };
        Ok((attributes, mask::STATE | mask))
    }
}

impl World {
    fn request(
        &mut self,
        handle: Handle<CmId>,
        given: &ConnParam,
        private_data: Vec<u8>,
    ) -> Outcome {
        let id = self.manager.id_at(handle, Stage::RouteResolved)?;
        ensure(!(id.datagram && id.is_iwarp()), libc::ENOSYS)?;
        let offer = id.offer(given)?;
        (id.stage, id.retry_count) = (Stage::Asking, offer.retry_count);
        let id = id.clone();
        let (Some(local), Some(from), Some((remote, Some(to)))) = (id.local, id.port, id.remote)
        else {
            unreachable!("its route is resolved");
        };
        let is_reached = self.joins([from, to]);
        let manager = &mut self.manager;
        if !is_reached {
            manager.end(handle, Event::new(handle, cm_event::UNREACHABLE, -libc::ETIMEDOUT));
            return Ok(());
        }
        let listeners = manager.ids.select(|listener| {
            listener.stage == Stage::Listening
                && listener.datagram == id.datagram
                && listener.local.is_some_and(|bound| {
                    // The kernel takes a listener on the loopback address for one on any address.
                    let wild = super::resolve::is_cardless(bound.ip())
                        && (bound.is_ipv6() || remote.is_ipv4());
                    bound.port() == remote.port() && (wild || bound.ip() == remote.ip())
                })
        });
        let Some(&listener) = listeners.first() else {
            manager.turn_down(handle, NO_LISTENER, Vec::new());
            return Ok(());
        };
        let CmId { channel, context, ps, .. } = listener.read();
        let new = manager.new_id(channel, context, ps);
        let type_of_service = manager.ids[listener].type_of_service;
        let passive = &mut manager.ids[new];
        (passive.type_of_service, passive.ece[1]) = (type_of_service, id.ece[0]);
        (passive.stage, passive.peer) = (Stage::Asked, Some(handle));
        (passive.local, passive.port) = (Some(remote), Some(to));
        passive.remote = Some((local, Some(from)));
        (passive.heard, passive.retry_count) = (Some((offer, id.psn)), offer.retry_count);
        passive.publish(new);
        manager.ids[handle].peer = Some(new);
        let mut event =
            Event::new(new, cm_event::CONNECT_REQUEST, 0).with_connection(offer, private_data);
        event.public.listen_id = listener;
        manager.tell(event);
        Ok(())
    }
}

impl World {
    /// On iWARP the kernel connects the two queue pairs, and there is no third step.
    fn accept_stream(&mut self, handle: Handle<CmId>, given: &ConnParam, data: Vec<u8>) -> Outcome {
        let id = self.manager.id_at(handle, Stage::Asked)?.clone();
        let offer = id.offer(given)?;
        let (Some(peer), Some((asked, _))) = (id.peer, id.heard) else {
            return Err(libc::ECONNRESET);
        };
        let end = |id: Handle<CmId>, number| {
            let port = self.manager.ids[id].port?;
            let queue = *self.cards[port.card].numbers.get(&number)?;
            (self.queue_pairs[queue].state() <= state::INIT).then_some((queue, id, port))
        };
        let own = end(handle, given.qp_num).ok_or(libc::EINVAL)?;
        let theirs = end(peer, asked.qp_num).ok_or(libc::ECONNRESET)?;
        self.open_streams([own, theirs]);
        for (id, data) in [(handle, Vec::new()), (peer, data)] {
            self.manager.ids[id].stage = Stage::Connected;
            let event = Event::new(id, cm_event::ESTABLISHED, 0);
            self.manager.tell(event.with_connection(ConnParam { qp_num: 0, ..offer }, data));
        }
        Ok(())
    }
}

impl Manager {
    /// Tells an id that its TCP connection has closed.
    pub fn part(&mut self, handle: Handle<CmId>) {
        self.end(handle, Event::new(handle, cm_event::DISCONNECTED, 0));
    }

    /// Gives an id its last event.
    fn end(&mut self, handle: Handle<CmId>, event: Event) {
        self.unlink(handle);
        self.tell(event);
    }

    /// Ends an id's part in a connection, and returns its peer.
    fn unlink(&mut self, handle: Handle<CmId>) -> Option<Handle<CmId>> {
        let id = &mut self.ids[handle];
        id.stage = Stage::Ended;
        let peer = id.peer.take()?;
        self.ids[peer].peer = None;
        Some(peer)
    }

    fn turn_down(&mut self, handle: Handle<CmId>, reason: (i32, i32), private_data: Vec<u8>) {
        let event = match self.ids[handle].datagram {
            false if self.ids[handle].is_iwarp() => {
                Event::new(handle, cm_event::REJECTED, -libc::ECONNREFUSED)
            }
            false => Event::new(handle, cm_event::REJECTED, reason.0),
            true => Event::new(handle, cm_event::UNREACHABLE, reason.1),
        };
        self.end(handle, event.with_connection(ConnParam::default(), private_data));
    }

    fn accept(
        &mut self,
        handle: Handle<CmId>,
        given: &ConnParam,
        private_data: Vec<u8>,
    ) -> Outcome {
        let id = self.id_at(handle, Stage::Asked)?;
        let (offer, psn, datagram) = (id.offer(given)?, id.psn, id.datagram);
        id.stage = Stage::Accepted;
        let Some(peer) = id.peer else { return Ok(()) };
        let ece = id.ece[0];
        let active = &mut self.ids[peer];
        active.ece[1] = ece;
        if datagram {
            let ud = UdParam {
                private_data: private_data.as_ptr().expose_provenance(),
                private_data_len: private_data.len() as u8,
                ah_attr: active.path()?.0,
                qp_num: offer.qp_num,
                qkey: QKEY,
            };
            let event = Event::new(peer, cm_event::ESTABLISHED, 0).with_datagram(ud);
            self.end(peer, Event { private_data, ..event });
        } else {
            (active.stage, active.heard) = (Stage::Answered, Some((offer, psn)));
            self.tell(
                Event::new(peer, cm_event::CONNECT_RESPONSE, 0)
                    .with_connection(offer, private_data),
            );
        }
        Ok(())
    }

    fn disconnect(&mut self, handle: Handle<CmId>) -> Outcome {
        let id = &mut self.ids[handle];
        match (id.stage, id.peer) {
            // Its own stream tells it.
            (Stage::Connected, _) if id.is_iwarp() => {}
            (Stage::Connected, Some(peer)) => {
                id.stage = Stage::Leaving;
                self.ids[peer].stage = Stage::Left;
                self.tell(Event::new(peer, cm_event::DISCONNECTED, 0));
            }
            // The side that left first hears nothing until the other follows.
            (Stage::Left, _) => {
                if let Some(peer) = self.unlink(handle) {
                    self.end(peer, Event::new(peer, cm_event::DISCONNECTED, 0));
                    self.tell(Event::new(peer, cm_event::TIMEWAIT_EXIT, 0));
                }
                self.tell(Event::new(handle, cm_event::TIMEWAIT_EXIT, 0));
            }
            (Stage::Leaving | Stage::Ended, _) => {}
            _ => return Err(libc::EINVAL),
        }
        Ok(())
    }

    /// Tells the peer of an id that is being destroyed.
    pub(super) fn hang_up(&mut self, handle: Handle<CmId>) {
        let Id { stage, datagram, .. } = self.ids[handle];
        _ = self.disconnect(handle);
        let Some(peer) = self.unlink(handle) else { return };
        match (stage, self.ids[peer].stage) {
            (Stage::Asking, _) if datagram => {}
            (Stage::Asking | Stage::Asked | Stage::Accepted | Stage::Answered, _) => {
                self.turn_down(peer, BY_THE_PROGRAM, Vec::new());
            }
            _ => {}
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_connect(handle: Handle<CmId>, given: &ConnParam) -> i32 {
    call(c"rdma_connect", |world| {
        let room = if world.manager.ids[handle].datagram { 180 } else { 56 };
        // SAFETY: the function's contract.
        let private_data = unsafe {
            padded(&world.manager.ids[handle], given.private_data, given.private_data_len, room)
        }?;
        world.request(handle, given, private_data)
    })
    .or_minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_accept(handle: Handle<CmId>, given: &ConnParam) -> i32 {
    call(c"rdma_accept", |world| {
        let room = if world.manager.ids[handle].datagram { 136 } else { 196 };
        // SAFETY: the function's contract.
        let private_data = unsafe {
            padded(&world.manager.ids[handle], given.private_data, given.private_data_len, room)
        }?;
        match world.manager.ids[handle].is_iwarp() {
            true => world.accept_stream(handle, given, private_data),
            false => world.manager.accept(handle, given, private_data),
        }
    })
    .or_minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject(handle: Handle<CmId>, address: usize, len: u8) -> i32 {
    call(c"rdma_reject", |world| {
        let id = &world.manager.ids[handle];
        ensure(matches!(id.stage, Stage::Asked | Stage::Answered), libc::EINVAL)?;
        // SAFETY: the function's contract.
        let private_data =
            unsafe { padded(id, address, len, if id.datagram { 136 } else { 148 }) }?;
        if let Some(peer) = world.manager.unlink(handle) {
            world.manager.turn_down(peer, BY_THE_PROGRAM, private_data);
        }
        Ok(())
    })
    .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_establish(handle: Handle<CmId>) -> i32 {
    call(c"rdma_establish", |world| {
        let id = world.manager.id_at(handle, Stage::Answered)?;
        let peer = id.peer.ok_or(libc::EINVAL)?;
        id.stage = Stage::Connected;
        world.manager.ids[peer].stage = Stage::Connected;
        world.manager.tell(Event::new(peer, cm_event::ESTABLISHED, 0));
        Ok(())
    })
    .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_disconnect(handle: Handle<CmId>) -> i32 {
    call(c"rdma_disconnect", |world| {
        world.queue_of(handle).into_iter().for_each(|queue| world.close_stream(queue));
        world.manager.disconnect(handle)
    })
    .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_init_qp_attr(
    handle: Handle<CmId>,
    attributes: &mut QpAttr,
    mask: &mut MaybeUninit<u32>,
) -> i32 {
    call(c"rdma_init_qp_attr", |world| {
        world.manager.ids[handle].queue_attributes(attributes.qp_state)
    })
    .map(|proposal| {
        *attributes = proposal.0;
        mask.write(proposal.1);
    })
    .or_minus_one()
}
