//! The timer that checks the [health](super::health) of busy links.

use super::{
    super::{receives::Common, sockets::Sockets},
    Streams,
};
use crate::{Error, ErrorKind, fabric::tcp::TcpInfo};
use std::time::{Duration, Instant};

pub(super) const CHECK_PERIOD: Duration = Duration::from_millis(200);

impl Streams {
    /// As `Driver::has_undelivered`. Nothing can be done for a link whose peer is gone.
    pub fn has_undelivered(&self, sockets: &Sockets) -> bool {
        let mut links = self.links.iter();
        links.any(|(_, link)| !link.mute && link.health.is_in_debt(sockets.fd(link.socket)))
    }

    /// The peer's kernel has all that was written to the link.
    fn on_delivered(&mut self, key: usize, common: &mut Common) {
        // Backwards, as a review may take its channel off the link.
        for index in (0..self.links[key].channels.len()).rev() {
            if let Some(&channel) = self.links[key].channels.get(index) {
                self.channels[channel].requester.on_delivered();
                self.review(channel, common);
            }
        }
    }

    /// Has a link checked for as long as anything on it is outstanding.
    #[inline]
    pub(super) fn schedule_checks(&mut self, key: usize) {
        if !std::mem::replace(&mut self.links[key].health.checked, true) {
            self.checked.push(key);
            self.next_check.get_or_insert_with(|| Instant::now() + CHECK_PERIOD);
        }
    }

    pub(super) fn check_links(&mut self, now: Instant, sockets: &mut Sockets, common: &mut Common) {
        for index in (0..self.checked.len()).rev() {
            let key = self.checked[index];
            let info = TcpInfo::of(sockets.fd(self.links[key].socket));
            // A reset drains a socket too.
            if info.is_drained() && info.is_established() {
                self.on_delivered(key, common);
            }
            let link = &mut self.links[key];
            if link.health.has_given_up(&info, now) {
                let message = format!(
                    "the peer has not answered for {:.1?}: its host is down or out of reach",
                    link.health.timeout
                );
                self.end_link(key, &Error::new(ErrorKind::PeerLost, message), sockets, common);
            } else if link.health.is_abandoned() {
                self.mark_dirty(key);
            } else if !info.is_drained() {
                // The kernel is retrying, which shows whether anybody answers.
            } else if link.channels.iter().all(|&key| self.channels[key].requester.is_idle()) {
                link.health.checked = false;
                self.checked.swap_remove(index);
            } else {
                link.health.ping = true;
                self.mark_dirty(key);
            }
        }
        self.next_check = (!self.checked.is_empty()).then_some(now + CHECK_PERIOD);
    }
}
