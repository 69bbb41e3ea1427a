//! Putting frames on the carrier.

use super::{
    super::{queue_path::Bulk, resources::Env},
    state::{Carrier, Session},
};
use crate::{
    Result,
    proto::{
        Parts,
        connection::{Frame, Header},
    },
};

/// Data frames are handed to a socket's writer while it holds less than this.
const MOST_UNWRITTEN: usize = 256 << 10;

/// A copy of a control frame's payload.
pub(super) fn payload_of(env: &Env<'_>, bytes: &[u8]) -> Result<Parts> {
    let mut buffer = env.io.allocator.take_for_copy(bytes.len())?;
    buffer.extend_from_slice(bytes);
    Ok([buffer.freeze()].into_iter().collect())
}

impl Session {
    /// Whether [`Self::stage`] may be called now. If not, the session runs again when it may.
    #[inline]
    pub(super) fn can_stage(&mut self, env: &mut Env<'_>) -> bool {
        self.carrier != Carrier::None
            && match &self.active {
                Some(path) if path.is_plain => path.may_send() && self.can_bounce(env),
                _ => true,
            }
    }

    pub(super) fn can_bounce(&mut self, env: &mut Env<'_>) -> bool {
        env.has_bounce_frame() || {
            self.starve(env);
            false
        }
    }

    /// Stages a frame, with the credits that are due, for the next doorbell or write.
    pub(super) fn stage(&mut self, env: &mut Env<'_>, frame: Frame, payload: Parts) {
        let credits = if let Frame::Rts { .. } = frame { 0 } else { self.grant(env) };
        match (&mut self.active, &mut self.stream) {
            (Some(path), _) => path.stage(env, Header { frame, credits }, payload),
            (None, Some(stream)) => stream.push(Header { frame, credits }, payload),
            (None, None) => {}
        }
    }

    /// Sends a frame on TCP, whatever the carrier is.
    pub(super) fn tell(&mut self, env: &mut Env<'_>, frame: Frame, payload: Parts) {
        self.stream
            .iter_mut()
            .zip([payload])
            .for_each(|(it, payload)| it.push(Header { frame, credits: 0 }, payload));
        self.run_soon(env);
    }

    /// Starts what is staged on its way. A socket is written as soon as the lock is free.
    #[inline]
    pub(super) fn ring_doorbell(&mut self, env: &mut Env<'_>) {
        match (&mut self.active, &mut self.stream) {
            (Some(path), _) => path.queue_pairs_mut().for_each(|pair| pair.ring_doorbell(env.io)),
            (None, Some(stream)) => stream.is_due = true,
            (None, None) => {}
        }
    }

    /// Stages the data frames that have a credit. The open pack goes only with `flush`.
    pub(super) fn transmit(&mut self, env: &mut Env<'_>, flush: bool) {
        while self.carrier != Carrier::None
            && self.sender.has_frame(flush)
            && let Some(request) = self.next_request(env)
            && let Some((frame, payload)) = self.sender.poll_transmit(request)
        {
            self.stage(env, frame, payload);
        }
        self.update_charges(env);
    }

    /// The number that the carrier would give a data frame, if it takes one now.
    #[inline]
    fn next_request(&mut self, env: &mut Env<'_>) -> Option<u64> {
        let Some(path) = &self.active else {
            let stream =
                self.stream.as_ref().filter(|stream| stream.unwritten() < MOST_UNWRITTEN)?;
            return Some(stream.frames + 1);
        };
        let has_room = path.main.sends.room() > 0;
        if self.sender.has_large() && !path.is_plain {
            self.open_bulk(env);
        }
        // Copies are made only for what the device takes now.
        let can_stage = self.can_stage(env)
            && (!self.sender.may_need_bounce() || (has_room && self.can_bounce(env)));
        self.active.as_ref().filter(|_| can_stage).map(|path| path.main.sends.queued() + 1)
    }

    /// Stages the receiver's control frames, and the FIN once all else has been delivered.
    pub(super) fn transmit_control(&mut self, env: &mut Env<'_>) {
        // A CTS means nothing to a peer that cannot reach the bulk queue pair yet.
        while self.receiver.has_control_frames()
            && self.bulk().is_none_or(|bulk| bulk.is_address_sent)
            && self.can_stage(env)
            && let Some(frame) = self.receiver.poll_transmit()
        {
            self.stage(env, frame, Parts::new());
        }
        if self.sender.is_busy() && self.can_stage(env) && self.sender.take_fin() {
            let on_queue = self.active.as_ref().map(|path| path.main.sends.queued() + 2);
            self.stage(env, Frame::Fin, Parts::new());
            self.active.iter_mut().for_each(|path| path.probe(env.io));
            self.ending.fin_posted = on_queue.or(self.stream.as_ref().map(|stream| stream.pushed));
        }
    }

    /// Tells the peer of the receives that are posted, as no other frame has lately.
    #[cold]
    pub(super) fn send_count(&mut self, env: &mut Env<'_>) {
        if self.can_stage(env) {
            self.stage(env, Frame::Ping, Parts::new());
            self.ring_doorbell(env);
        }
    }

    /// Sends credits in a frame of their own, unless the pool has no receive for any.
    #[inline(never)]
    pub(super) fn send_credits(&mut self, env: &mut Env<'_>) {
        if !self.can_stage(env) {
            return;
        }
        self.refill(env, self.receiver.window.due());
        let header = Header { frame: Frame::CREDITS_ONLY, credits: self.grant(env) };
        match (&mut self.active, &mut self.stream) {
            _ if header.credits == 0 => return,
            (Some(path), _) if path.has_room() => return path.post_now(env.io, header, ()),
            (Some(path), _) => path.stage(env, header, Parts::new()),
            (None, stream) => {
                stream.iter_mut().for_each(|stream| stream.push(header, Parts::new()))
            }
        }
        self.ring_doorbell(env);
    }

    #[inline]
    pub(super) fn bulk(&mut self) -> Option<&mut Bulk> {
        self.active.as_mut()?.bulk.as_deref_mut()
    }

    /// Makes the bulk queue pair unless there is one, and tells the peer its address.
    pub(super) fn open_bulk(&mut self, env: &mut Env<'_>) {
        let Some(path) = self.active.as_mut().filter(|path| path.main.failure().is_none()) else {
            return;
        };
        if path.bulk.is_none() {
            crate::log::debug!(peer = ?self.addresses.peer, "opening a bulk queue pair");
            match Bulk::new(env, path, self.settings.bulk_parts) {
                Ok(bulk) => path.bulk = Some(Box::new(bulk)),
                Err(error) => path.main.fail(env.io, error),
            }
        }
        if self.bulk().is_some_and(|bulk| !bulk.is_address_sent)
            && self.can_bounce(env)
            && let Some(bulk) = self.bulk()
        {
            bulk.is_address_sent = true;
            let address = env.bounce([&bulk.queue_pair.address().to_wire()[..]]);
            self.stage(env, Frame::BulkAddress, [address].into_iter().collect());
        }
    }
}
