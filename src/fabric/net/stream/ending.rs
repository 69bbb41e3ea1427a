//! How channels and links end.

use super::{
    super::{receives::Common, sockets::Sockets},
    Streams,
    channel::Phase,
    errors::lost,
    frame::Reason,
};
use crate::{Error, ErrorKind, fabric::Status};
use rustix::{
    io::Errno,
    net::{Shutdown, shutdown},
};
use std::time::{Duration, Instant};

/// The longest that dropping a driver waits for sends that have completed to reach their peers.
const LAST_WAIT: Duration = Duration::from_secs(1);

impl Streams {
    /// Moves a channel to the error state.
    pub fn stop_flushed(&mut self, key: usize, common: &mut Common) {
        self.stop(key, Status::FLUSHED, Reason::Stopped, common);
    }

    /// Ends the oldest request with `status`, flushes all else, and gives the peer `reason`.
    pub(super) fn stop(&mut self, key: usize, status: Status, reason: Reason, common: &mut Common) {
        self.leave_link(key, Some(reason));
        let channel = &mut self.channels[key];
        channel.phase = Phase::Stopped;
        channel.requester.stop(status, channel.address.number, &mut common.outbox);
        channel.responder.stop(channel.id, common);
    }

    /// Ends a channel for a cause that no completion tells. The poller answers by stopping it.
    pub(super) fn fail(
        &mut self,
        key: usize,
        error: Error,
        tell_peer: Option<Reason>,
        common: &mut Common,
    ) {
        if !matches!(self.channels[key].phase, Phase::Failed(_) | Phase::Stopped) {
            self.leave_link(key, tell_peer);
            self.channels[key].phase = Phase::Failed(Some(error));
            self.review(key, common);
        }
    }

    /// Ends a channel whose peer asked for what cannot be done, as a card does.
    pub(super) fn refuse(&mut self, key: usize, reason: Reason, common: &mut Common) {
        let error = match reason {
            Reason::AccessDenied => Error::new(
                ErrorKind::RemoteAccess,
                "the queue pair failed: the peer used a wrong or revoked key, \
                 or went beyond a window's bounds or rights",
            ),
            Reason::InvalidRequest | Reason::Stopped => Error::new(
                ErrorKind::RemoteOperation,
                "the queue pair failed: the peer sent a misaligned atomic, \
                 or a message larger than the shared receives",
            ),
        };
        self.fail(key, error, Some(reason), common);
    }

    /// Afterwards the link points to none of the channel's memory.
    pub(super) fn leave_link(&mut self, key: usize, tell_peer: Option<Reason>) {
        let channel = &mut self.channels[key];
        let Some((link_key, _)) = channel.link.take() else { return };
        let link = &mut self.links[link_key];
        if let Some(output) = link.output.as_mut().filter(|_| link.in_output.contains(&key)) {
            output.detach();
        }
        link.channels.retain(|&other| other != key);
        link.queued.retain(|&other| other != key);
        link.in_output.retain(|&other| other != key);
        if let Some(reason) = tell_peer {
            link.close_notices.extend(channel.close_notice(reason));
            link.health.owes_delivery |= !channel.requester.is_acknowledged();
        }
        if link.channels.is_empty() {
            link.health.abandon();
        }
        self.schedule_checks(link_key);
        self.mark_dirty(link_key);
    }

    /// The socket's input has ended.
    pub fn ended(
        &mut self,
        key: usize,
        cause: Option<Errno>,
        sockets: &mut Sockets,
        common: &mut Common,
    ) {
        let error = if cause.is_none() && !self.links[key].inbound.is_between_frames() {
            let message = "the connection to the peer is lost: it ended in the middle of a frame";
            Error::new(ErrorKind::PeerLost, message)
        } else {
            lost(cause)
        };
        self.end_link(key, &error, sockets, common);
    }

    /// Closes a link, and fails the channels that are still on it.
    pub(super) fn end_link(
        &mut self,
        key: usize,
        error: &Error,
        sockets: &mut Sockets,
        common: &mut Common,
    ) {
        self.links[key].output = None;
        while let Some(&channel) = self.links[key].channels.last() {
            self.leave_link(channel, None);
            self.fail(channel, error.clone(), None, common);
        }
        let link = self.links.remove(key);
        self.dirty.retain(|&other| other != key);
        self.checked.retain(|&other| other != key);
        // A child that is about to `exec` may hold the socket open for a while yet.
        let _ = shutdown(sockets.fd(link.socket), Shutdown::Write);
        sockets.close(link.socket);
    }

    /// Closes a link that has no channel and nothing to write, once the peer's kernel has it all.
    /// Sooner, the peer's next frame would draw a reset, which discards what is still unsent.
    pub(super) fn hang_up(&mut self, key: usize, sockets: &mut Sockets, common: &mut Common) {
        let link = &self.links[key];
        if link.mute || link.health.has_delivered(sockets.fd(link.socket)) {
            self.end_link(key, &lost(None), sockets, common);
        }
    }

    /// Says goodbye on every link, for a driver that is being dropped.
    pub fn close_all(&mut self, sockets: &mut Sockets, common: &mut Common) {
        for key in self.channels.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            self.stop_flushed(key, common);
        }
        let start = Instant::now();
        loop {
            self.write(sockets, common);
            let owing = self.links.iter().any(|(_, link)| {
                link.health.owes_delivery
                    && !link.mute
                    && !link.health.has_delivered(sockets.fd(link.socket))
            });
            if !owing || start.elapsed() >= LAST_WAIT {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        for key in self.links.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            self.end_link(key, &lost(None), sockets, common);
        }
    }
}
