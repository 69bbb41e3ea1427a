//! Putting frames on the path.

use super::{
    super::{path::Bulk, resources::Env},
    state::Session,
};
use crate::proto::{
    Parts,
    connection::{Frame, Header},
};

impl Session {
    /// Whether [`Self::stage`] may be called now. If not, the session runs again when it may.
    #[inline]
    pub(super) fn can_stage(&mut self, env: &mut Env<'_>) -> bool {
        self.path.plain.as_ref().is_none_or(|plain| !plain.muted)
            && (self.path.plain.is_none() || self.can_bounce(env))
    }

    fn can_bounce(&mut self, env: &mut Env<'_>) -> bool {
        env.has_bounce_frame() || {
            self.starve(env);
            false
        }
    }

    /// Stages a frame, with the credits that are due, for the next doorbell.
    pub(super) fn stage(&mut self, env: &mut Env<'_>, frame: Frame, payload: Parts) {
        let credits = if let Frame::Rts { .. } = frame { 0 } else { self.grant(env) };
        self.path.stage(env, Header { frame, credits }, payload);
    }

    /// A flush waits for that request. Call this before posting, so that a refused frame fails it.
    #[inline]
    pub(super) fn mark_next_request_as_data(&mut self) {
        self.data_posted = self.path.main.sends.queued() + 1;
    }

    /// Stages the data frames that have a credit. The open pack goes only with `flush`.
    pub(super) fn transmit(&mut self, env: &mut Env<'_>, flush: bool) {
        while self.sender.has_frame(flush) {
            if self.sender.has_large() && self.path.plain.is_none() {
                self.open_bulk(env);
            }
            // Copies are made only for what the device takes now.
            let can_stage = self.can_stage(env)
                && (!self.sender.may_need_bounce()
                    || (self.path.main.sends.room() > 0 && self.can_bounce(env)));
            let Some((frame, payload)) = can_stage.then(|| self.sender.poll_transmit()).flatten()
            else {
                break;
            };
            self.mark_next_request_as_data();
            self.stage(env, frame, payload);
        }
        self.update_charges(env);
    }

    /// Stages the receiver's control frames, and the FIN once all else has been delivered.
    pub(super) fn transmit_control(&mut self, env: &mut Env<'_>) {
        // A CTS means nothing to a peer that cannot reach the bulk queue pair yet.
        while self.receiver.has_control_frames()
            && self.path.bulk.as_ref().is_none_or(|bulk| bulk.is_address_sent)
            && self.can_stage(env)
            && let Some(frame) = self.receiver.poll_transmit()
        {
            self.stage(env, frame, Parts::new());
        }
        if self.sender.is_busy()
            && let (queued, succeeded) = self.path.bulk_sends()
            && queued == succeeded
            && self.can_stage(env)
            && self.sender.take_fin()
        {
            self.ending.fin_posted = Some(self.path.main.sends.queued() + 2);
            self.stage(env, Frame::Fin, Parts::new());
            self.path.probe(env.io);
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
        if header.credits == 0 && self.path.plain.as_ref().is_none_or(|plain| !plain.must_speak) {
            return;
        }
        if self.path.has_room() {
            return self.path.post_now(env.io, header, ());
        }
        self.path.stage(env, header, Parts::new());
        self.path.main.ring_doorbell(env.io);
    }

    /// Makes the bulk queue pair unless there is one, and tells the peer its address.
    pub(super) fn open_bulk(&mut self, env: &mut Env<'_>) {
        if self.path.bulk.is_none() && self.path.main.failure().is_none() {
            crate::log::debug!(peer = ?self.addresses.peer, "opening a bulk queue pair");
            match Bulk::new(env, self.index, &self.settings.bulk, &self.path.main) {
                Ok(bulk) => self.path.bulk = Some(Box::new(bulk)),
                Err(error) => self.path.main.fail(env.io, error),
            }
        }
        if self.path.bulk.as_ref().is_some_and(|bulk| !bulk.is_address_sent)
            && self.can_bounce(env)
            && let Some(bulk) = &mut self.path.bulk
        {
            bulk.is_address_sent = true;
            let address = env.bounce([&bulk.queue_pair.address().to_wire()[..]]);
            self.stage(env, Frame::BulkAddress, [address].into_iter().collect());
        }
    }
}
