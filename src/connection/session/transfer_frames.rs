//! The frames of the transfer protocol, which use no credits.

use super::{
    super::{
        resources::Env,
        transfer::{MessageEvent, Outgoing, RailTerms, Transfers, Way},
    },
    state::{Carrier, Session},
};
use crate::{Result, info::FabricKind, poller::Io, proto::connection::Frame};

/// Longer messages are fetched one at a time anyway, so striping them costs no overlap.
const STRIPED_ABOVE: usize = 4 << 20;

impl Session {
    /// Its transfers, which are made on first use, and what their rails need to know.
    pub(super) fn transfers(&mut self) -> (&mut Transfers, RailTerms<'_>) {
        let terms = RailTerms {
            session: self.index,
            settings: &self.settings,
            home: self.steering.card.as_deref().map(|card| (card.member, &card.settings)),
            has_dialled: self.steering.has_dialled(),
            may_use_cards: self.steering.peer_fabrics.has(FabricKind::Verbs)
                && !self.steering.is_on_shm
                && self.failure.is_none(),
        };
        (self.transfers.get_or_insert_default(), terms)
    }

    pub(super) fn way(&self) -> Way {
        match self.active.as_ref().map(|path| (path.is_card, path.main.live_id())) {
            Some((false, Ok(queue))) => Way::Shm(queue),
            Some(_) => Way::Card,
            None => Way::Stream,
        }
    }

    #[inline(never)]
    pub(super) fn on_transfer_frame(&mut self, env: &mut Env<'_>, payload: &[u8]) -> Result<()> {
        let (way, mut events) = (self.way(), Vec::new());
        let (transfers, terms) = self.transfers();
        transfers.on_frame(env, (terms, way), payload, &mut events)?;
        for event in events {
            match event {
                MessageEvent::Taken => self.sender.finish_striped(),
                MessageEvent::Fetch(lease) => {
                    let Some(parts) = self.sender.start_striped()? else { continue };
                    self.transfers().0.send_message(env.io, lease, parts)?;
                }
            }
        }
        // The peer's next slice need not wait until this end has copied all that it has.
        if self.carrier == Carrier::Queue {
            while self.stage_transfer_frame(env, |transfers, _| transfers.next_records())? {}
        }
        Ok(())
    }

    /// Sends a copy of the frame that `next` makes, if the carrier takes one now. Says whether it did.
    pub(super) fn stage_transfer_frame(
        &mut self,
        env: &mut Env<'_>,
        next: impl for<'a> FnOnce(&'a mut Transfers, &mut Io) -> Option<&'a mut Outgoing>,
    ) -> Result<bool> {
        let has_room = match (&self.active, &self.stream) {
            (Some(path), _) => path.main.is_ready() && path.main.sends.room() > 0,
            (None, stream) => stream.as_ref().is_some_and(|stream| stream.can_write()),
        };
        // Where registering pins memory, a short pool gives a buffer that must be copied again.
        let may_bounce = self.active.is_some() && env.io.allocator.locks_memory();
        let is_due = has_room && self.transfers().0.has_frames() && self.can_stage(env);
        if !is_due || (may_bounce && !self.can_bounce(env)) {
            return Ok(false);
        }
        let Some(frame) = next(self.transfers().0, env.io) else { return Ok(false) };
        let payload = frame.copy_to_buffer(&env.io.allocator)?;
        self.stage(env, Frame::Transfer, [payload.freeze()].into_iter().collect());
        self.ring_doorbell(env);
        Ok(true)
    }

    /// Has the next announced message written over several rails, if that is worth it. Says whether it is.
    pub(super) fn fetch_striped(&mut self, env: &mut Env<'_>, len: usize) -> bool {
        let may_gain = len > STRIPED_ABOVE && self.settings.members.len() > 1 && {
            let (transfers, terms) = self.transfers();
            terms.members(env.io).count() > 1 && transfers.can_stripe()
        };
        let Some(buffer) = may_gain.then(|| env.io.allocator.take_spare(len)).flatten() else {
            return false;
        };
        let is_asked = self.transfers().0.fetch_message(env.io, buffer).is_ok();
        if is_asked {
            self.receiver.fetches.start_striped();
            self.update_charges(env);
        }
        is_asked
    }
}
