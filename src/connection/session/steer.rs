//! Keeping a session on the best path that works.

use super::{
    super::{
        queue_path::{Joining, QueuePath},
        resources::Env,
        stream::lost,
    },
    resume::left,
    routes::{Attempt, Rank, Route, Routes},
    state::{Carrier, Phase, Session},
    steering::Way,
};
use crate::{
    Error, ErrorKind, Result,
    info::FabricKind,
    proto::{
        Parts,
        connection::{Frame, Liveness, Resume, Step},
    },
};
use std::time::Duration;

/// How long a new connection waits for something better than TCP. It can still move afterwards.
const FALLBACK: Duration = Duration::from_millis(800);

impl Session {
    #[inline]
    pub(super) fn needs_steering(&self) -> bool {
        self.must_steer
            || self.carrier == Carrier::None
            || !self.spares.is_empty()
            || self.active.as_ref().is_some_and(|path| path.failure().is_some())
    }

    #[cold]
    pub(super) fn steer(&mut self, env: &mut Env<'_>) -> Result<()> {
        self.must_steer = false;
        self.review_active(env)?;
        self.review_spares(env)?;
        self.answer_step(env)?;
        if self.steering.greeting.is_none() {
            self.try_routes(env);
            self.choose(env)?;
        }
        self.check_stranded(env)
    }

    fn review_active(&mut self, env: &mut Env<'_>) -> Result<()> {
        let Some(path) = &mut self.active else { return Ok(()) };
        let Some(cause) = path.failure().cloned() else { return Ok(()) };
        path.fail(env.io, &cause);
        // Until it has stopped, frames that came before its failure may still be polled.
        let (has_stopped, is_card, now) = (path.has_stopped(), path.is_card, env.io.now());
        if (self.carrier == Carrier::Queue && !is_card) || self.is_final(env, &cause) {
            return match cause.kind() {
                _ if !has_stopped => Ok(()),
                ErrorKind::Disconnected => Err(lost(None)),
                _ => Err(cause),
            };
        }
        if self.carrier == Carrier::Queue {
            crate::log::info!(peer = ?self.addresses.peer, %cause, "a connection's path has failed");
            let lasted = now - self.steering.changed_at;
            self.steering.routes.iter_mut().for_each(|routes| routes.on_loss(lasted, now));
            self.steering.loss = Some(cause);
            self.pause(env);
        }
        if has_stopped {
            self.run_bulk(env)?;
            let path = self.active.take().expect("it was there above");
            let is_news = self.steering.change.is_none();
            self.retire(env, path, is_news)?;
        }
        Ok(())
    }

    /// Whether no other path could mend the failure of this one.
    fn is_final(&self, env: &Env<'_>, cause: &Error) -> bool {
        use ErrorKind::*;
        // A peer that closes its socket and then its path is gone. A socket may also end by itself.
        let is_just_now = |(_, at): &(Error, _)| env.io.now() < *at + Liveness::CARD_INTERVAL * 3;
        let is_over = !self.receiver.is_open() && self.sender.stopped_by_peer().is_some();
        match cause.kind() {
            _ if is_over || self.steering.stream_end.as_ref().is_some_and(is_just_now) => true,
            Protocol | ReceiveTooSmall | RemoteOperation | RemoteAccess | TooLarge
            | ForeignBuffer => true,
            DeviceFailed | OutOfResources => {
                !self.may_use_tcp() && self.settings.members.len() == 1
            }
            _ => false,
        }
    }

    fn review_spares(&mut self, env: &mut Env<'_>) -> Result<()> {
        for at in (0..self.spares.len()).rev() {
            self.advance_spare(env, at);
            let path = &mut self.spares[at];
            // Once it is proposed the card watches it, if it can.
            let is_watched = path.times_out && self.steering.is_changing_to(Way::Queue(path.slot));
            let deadline = path.deadline;
            if !is_watched && env.io.now() >= deadline {
                path.fail(
                    env.io,
                    &Error::new(ErrorKind::TimedOut, "the peer does not answer there"),
                );
            }
            if path.has_stopped() {
                let path = self.spares.swap_remove(at);
                self.spares.shrink_to_fit();
                self.retire(env, path, false)?;
            } else if !is_watched && env.io.now() < deadline && self.phase != Phase::Meeting {
                self.run_by(env, deadline);
            }
        }
        Ok(())
    }

    /// Destroys a path that has stopped. If that `is_news`, or ends a change, the dialling end must hear.
    fn retire(&mut self, env: &mut Env<'_>, path: QueuePath, is_news: bool) -> Result<()> {
        let ends_change =
            self.steering.change.take_if(|(way, _)| *way == Way::Queue(path.slot)).is_some();
        let (route, cause) = (path.route, path.failure().cloned().unwrap_or_else(left));
        if let (Joining::Rejoining(attempt), false) = (path.joining, self.steering.has_dialled()) {
            self.tell(env, Frame::Rejoin(attempt), Parts::new());
        }
        self.destroy_path(env, path);
        match &mut self.steering.routes {
            Some(routes) => {
                routes.on_failure(route, cause, self.carrier == Carrier::None, env.io.now())
            }
            None if is_news || ends_change => {
                self.send_step(env, Way::Stream, Resume { step: Step::Lost, ..Resume::default() })?;
            }
            None => {}
        }
        Ok(())
    }

    /// Tries the routes that would be better than the carrier, and gives up the others.
    fn try_routes(&mut self, env: &mut Env<'_>) {
        let (rank, now, has_stream) = (self.rank(), env.io.now(), self.stream.is_some());
        let is_wanted =
            |route: &Route| route.rank < rank && (route.address.is_some() || has_stream);
        let Some(routes) = &mut self.steering.routes else { return };
        // The session stays the dialling end meanwhile.
        let mut routes = std::mem::replace(routes, Routes::new(Vec::new(), now));
        for index in 0..routes.list.len() {
            let route = &mut routes.list[index];
            let is_wanted = is_wanted(route);
            match route.attempt {
                Attempt::Resolving(id) if !is_wanted => {
                    env.io.cm().close(id);
                    route.attempt = Attempt::NotBefore(now);
                }
                Attempt::Made if !is_wanted => {
                    let spares = self.spares.iter_mut().filter(|path| path.route == index);
                    spares.for_each(|path| path.fail(env.io, &left()));
                }
                _ if !is_wanted => {}
                Attempt::NotBefore(at) if at > now => {}
                _ => match self.try_route(env, index, route) {
                    Ok(attempt) => route.attempt = attempt,
                    Err(cause) => routes.on_failure(index, cause, rank == Rank::Nothing, now),
                },
            }
        }
        for route in routes.list.iter().filter(|route| is_wanted(route)) {
            self.must_steer |= matches!(route.attempt, Attempt::Resolving(_));
            if let Attempt::NotBefore(at) = route.attempt {
                self.run_by(env, at);
            }
        }
        self.steering.routes = Some(routes);
        if self.spares.iter().any(QueuePath::has_stopped) {
            self.run_soon(env);
        }
    }

    /// Proposes the best path that has joined, or else TCP.
    fn choose(&mut self, env: &mut Env<'_>) -> Result<()> {
        let Some(routes) = &self.steering.routes else { return Ok(()) };
        let joined =
            self.spares.iter().filter(|it| it.joining == Joining::Joined && it.failure().is_none());
        let best = joined.map(|path| (routes.list[path.route].rank, path.route, path.slot)).min();
        let fallback_at = self.steering.changed_at + FALLBACK;
        let is_patient = self.phase == Phase::Meeting && !routes.have_all_failed();
        match (self.steering.change, best) {
            (Some((Way::Queue(_), _)), _) => Ok(()),
            (_, Some((rank, _, slot))) if rank < self.rank() => self.propose(env, Way::Queue(slot)),
            (Some(_), _) => Ok(()),
            _ if self.carrier != Carrier::None => Ok(()),
            _ if is_patient && env.io.now() < fallback_at => {
                self.run_by(env, fallback_at);
                Ok(())
            }
            _ if self.may_use_tcp() => self.propose(env, Way::Stream),
            _ if is_patient || self.phase != Phase::Meeting => Ok(()),
            _ => Err(self.no_path(env)),
        }
    }

    fn no_path(&self, env: &Env<'_>) -> Error {
        let mut failures =
            self.steering.routes.iter().flat_map(|it| &it.list).flat_map(|it| &it.failure);
        let kind = failures.next().map_or(ErrorKind::NotFound, Error::kind);
        let fabrics = self.settings.fabrics.and(self.steering.peer_fabrics).iter();
        let reasons =
            fabrics.filter(|&it| it != FabricKind::Net).flat_map(|it| self.why_not(env, it));
        let reasons: Vec<_> =
            reasons.map(|it| format!("not {}: {}", it.fabric, it.reason)).collect();
        Error::new(kind, format!("no path works, and TCP may not be used ({})", reasons.join("; ")))
    }

    /// Fails a session that has no path, once it has no hope of one. On TCP, the kernel tells that.
    fn check_stranded(&mut self, env: &mut Env<'_>) -> Result<()> {
        let (steering, Liveness { silence, grace, .. }) = (&self.steering, self.settings.liveness);
        if self.carrier != Carrier::None
            || self.active.as_ref().is_some_and(|it| it.failure().is_some())
        {
            return Ok(());
        }
        if let Some((cause, at)) = &steering.stream_end
            && self.active.is_none()
            && *at >= steering.changed_at
        {
            return Err(cause.clone());
        }
        if self.may_use_tcp() || self.phase == Phase::Meeting {
            return Ok(());
        }
        let deadline = (steering.heard_at + silence).max(steering.changed_at + grace);
        if env.io.now() < deadline {
            self.run_by(env, deadline);
            return Ok(());
        }
        let cause = steering.loss.clone().unwrap_or_else(|| lost(None));
        let kind =
            if cause.kind() == ErrorKind::PortDown { cause.kind() } else { ErrorKind::PeerLost };
        Err(Error::new(
            kind,
            format!(
                "no path to the peer has worked for {:.1?}: {cause}",
                deadline - steering.heard_at
            ),
        ))
    }
}
