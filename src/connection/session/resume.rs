//! The steps that put a session on a path. [`Resume`] describes them.

use super::{
    super::{
        queue_path::QueuePath,
        resources::{Env, ON_STREAM},
    },
    state::{Carrier, Phase, Session},
    steering::{CardPath, Stage, Way},
    transmit::payload_of,
};
use crate::{
    Error, ErrorKind, Result,
    proto::connection::{Frame, Header, MAX_DEPTH, Medium, Resume, Step, Violation},
};
use std::sync::Arc;

/// On a card the first steps are padded beyond the largest packet, so a path that drops those fails
/// before it carries anything.
const PADDED_LEN: usize = 4200;
/// A credit on TCP sets nothing aside, and must cover a longer way.
const STREAM_DEPTH_FACTOR: usize = 8;

pub(super) fn left() -> Error {
    Error::new(ErrorKind::Closed, "the connection has taken another path")
}

impl Session {
    /// Sends no more on the carrier, and starts fencing it.
    pub(super) fn pause(&mut self, env: &mut Env<'_>) {
        self.confirm();
        if self.carrier == Carrier::Stream {
            self.steering.streamed = self.sender.frames();
        }
        if self.carrier != Carrier::None {
            self.steering.changed_at = env.io.now();
        }
        self.set_carrier(env, Carrier::None);
        self.sender.resend_fin();
        self.ending.fin_posted = None;
        self.active.iter_mut().for_each(|path| path.fail(env.io, &left()));
    }

    /// Gives up the change that is under way for one to `way`.
    fn begin_change(&mut self, env: &mut Env<'_>, way: Way, stage: Stage, epoch: u32) {
        self.pause(env);
        if let Some((Way::Queue(slot), _)) = self.steering.change.filter(|&(old, _)| old != way) {
            self.path_in(slot).into_iter().for_each(|path| path.fail(env.io, &left()));
        }
        (self.steering.change, self.steering.epoch) = (Some((way, stage)), epoch);
    }

    pub(super) fn propose(&mut self, env: &mut Env<'_>, way: Way) -> Result<()> {
        if way != Way::Stream && !self.can_bounce(env) {
            return Ok(());
        }
        self.begin_change(env, way, Stage::Proposed, self.steering.epoch + 1);
        self.send_step(env, way, Resume { step: Step::Propose, ..Resume::default() })
    }

    /// On a queue pair, the caller has checked [`Self::can_bounce`].
    pub(super) fn send_step(&mut self, env: &mut Env<'_>, way: Way, step: Resume) -> Result<()> {
        let (epoch, streamed) = (self.steering.epoch, self.steering.streamed);
        let mut bytes = Resume { epoch, streamed, ..step }.encode();
        let Way::Queue(slot) = way else {
            return payload_of(env, &bytes).map(|payload| self.tell(env, Frame::Resume, payload));
        };
        let Some(path) = self.path_in(slot) else { return Ok(()) };
        if path.is_card && step.step != Step::Commit {
            bytes.resize(PADDED_LEN, 0);
        }
        let payload = payload_of(env, &bytes)?;
        path.stage(env, Header { frame: Frame::Resume, credits: 0 }, payload);
        path.main.ring_doorbell(env.io);
        Ok(())
    }

    /// Takes a step that has come over `way`. One of an earlier epoch is ignored.
    pub(super) fn on_step(&mut self, env: &mut Env<'_>, way: Way, payload: &[u8]) -> Result<()> {
        let (peer, epoch, change) =
            (Resume::decode(payload)?, self.steering.epoch, self.steering.change);
        let is_active = self.active.as_ref().is_some_and(|path| way == Way::Queue(path.slot));
        match (peer.step, self.steering.has_dialled()) {
            (Step::Propose, false) if peer.epoch <= epoch => {}
            (Step::Propose, false) if !is_active && (way != Way::Stream || self.may_use_tcp()) => {
                self.begin_change(env, way, Stage::Fencing(peer), peer.epoch);
            }
            (Step::Accept | Step::Lost, true) | (Step::Commit, false) if peer.epoch < epoch => {}
            (Step::Accept, true) if change == Some((way, Stage::Proposed)) => {
                self.steering.change = Some((way, Stage::Fencing(peer)));
            }
            // Its path has failed meanwhile.
            (Step::Accept, true) if change.is_none() && self.carrier != Carrier::Stream => {}
            (Step::Commit, false) if change == Some((way, Stage::Accepted)) => {
                self.start_sending(env, &peer)?
            }
            (Step::Lost, true) => {
                let cause =
                    Error::new(ErrorKind::PeerLost, "the path has failed at the peer's end");
                let slot = if let Some((Way::Queue(slot), _)) = change { Some(slot) } else { None };
                let slot = slot.or(self.active.as_ref().map(|path| path.slot));
                slot.and_then(|slot| self.path_in(slot))
                    .into_iter()
                    .for_each(|it| it.fail(env.io, &cause));
            }
            _ => return Err(Violation("a step of a change of path that was not due").into()),
        }
        Ok(())
    }

    pub(super) fn may_use_tcp(&self) -> bool {
        let fabrics = self.settings.fabrics.and(self.steering.peer_fabrics);
        fabrics.has(crate::info::FabricKind::Net) && self.stream.is_some()
    }

    /// Answers the peer's step, once the old path has brought all that it will.
    pub(super) fn answer_step(&mut self, env: &mut Env<'_>) -> Result<()> {
        let Some((way, Stage::Fencing(peer))) = self.steering.change else { return Ok(()) };
        let is_fenced = self.active.is_none() && self.receiver.arrived() >= peer.streamed;
        if !is_fenced || (way != Way::Stream && !self.can_bounce(env)) {
            return Ok(());
        }
        let own = self.start_receiving(env, way);
        if self.steering.has_dialled() {
            self.send_step(env, way, Resume { step: Step::Commit, ..own })?;
            return self.start_sending(env, &peer);
        }
        self.steering.change = Some((way, Stage::Accepted));
        self.send_step(env, way, Resume { step: Step::Accept, ..own })
    }

    fn start_receiving(&mut self, env: &mut Env<'_>, way: Way) -> Resume {
        self.receiver.leave_path(env.budget(self.place));
        let spare = self.spares.iter().position(|path| way == Way::Queue(path.slot));
        self.active = spare.map(|at| self.spares.swap_remove(at));
        self.spares.shrink_to_fit();
        self.reads_stream = self.active.is_none();
        self.place = self.active.as_ref().map_or(ON_STREAM, QueuePath::place);
        let depth = match &self.active {
            Some(path) => self.settings.depth.min(path.supply.capacity()),
            None => MAX_DEPTH.min(self.settings.depth * STREAM_DEPTH_FACTOR),
        };
        let own = self.receiver.restart(depth, self.reads_stream, env.budget(self.place));
        self.refill(env, self.receiver.window.due());
        Resume {
            credits: self.grant(env),
            lends: env.shared.receives[self.place].ring.is_some(),
            ..own
        }
    }

    fn start_sending(&mut self, env: &mut Env<'_>, peer: &Resume) -> Result<()> {
        let (medium, carrier) = match &self.active {
            Some(path) if path.is_card => (Medium::Card, Carrier::Queue),
            Some(_) => (Medium::Shm, Carrier::Queue),
            None => (Medium::Stream, Carrier::Stream),
        };
        let resent = self.sender.frames().saturating_sub(peer.arrived);
        self.sender.resume(peer, medium, |bytes| {
            let mut copy = env.io.allocator.take_for_copy(bytes.len())?;
            copy.extend_from_slice(bytes);
            Ok(copy)
        })?;
        self.set_carrier(env, carrier);
        self.transfers.iter_mut().for_each(|transfers| transfers.restart());
        self.note_path(env, medium);
        self.open_account(env, medium, resent);
        if self.phase == Phase::Meeting {
            self.phase = Phase::Waiting;
            // The handshake does not count.
            let counts = self.counts();
            self.past_counts = [0, 1].map(|at| self.past_counts[at].wrapping_sub(counts[at]));
            self.steering.on_settled.take().into_iter().for_each(|tell| tell(true));
        } else {
            crate::log::info!(peer = ?self.addresses.peer, path = %self.path(env), "a connection has moved");
        }
        match (medium, &mut self.stream) {
            (Medium::Card, Some(stream)) => stream.stand_by(),
            // shm lasts as long as both processes do. The dialling end closes when it sees this.
            (Medium::Shm, _) if !self.steering.has_dialled() => self.close_stream(env),
            _ => {}
        }
        Ok(())
    }

    fn note_path(&mut self, env: &mut Env<'_>, medium: Medium) {
        let (steering, now) = (&mut *self.steering, env.io.now());
        (steering.change, steering.changed_at, steering.heard_at) = (None, now, now);
        (steering.card, steering.is_on_shm, self.must_steer) = (None, medium == Medium::Shm, true);
        let Some(path) = self.active.as_ref().filter(|path| path.is_card) else { return };
        let settings = path.settings_alike(env.io);
        let gid = env.shared.offers.card(env.io, path.member).gid_at(settings.spec.port);
        steering.card = Some(Arc::new(CardPath { member: path.member, settings, gid }));
        if steering.home.is_none() && !path.is_plain {
            steering.home = steering.card.clone();
        }
        steering
            .routes
            .iter_mut()
            .for_each(|routes| routes.on_carrying(path.route, !path.is_plain, now));
    }
}
