//! Probes, their backoff, and the verdict on a silent peer. Only active peers have a timer.

use super::{
    Ending, Host, PeerIndex, Time, Transport, Want,
    peer::{ActiveKey, Phase},
};
use std::cmp::Reverse;

/// A silent peer gets at least so many probes before it counts as lost.
const PROBES_A_TIMEOUT: Time = 16;
const LONGEST_PROBE_DELAY: Time = 1_000_000_000;
/// An unanswered goodbye is repeated so often.
const GOODBYE_REPEATS: u8 = 4;

impl<P, K: AsRef<[u8]>> Transport<P, K> {
    /// When [`Self::expire`] is next due.
    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.timers.peek().map(|Reverse((at, _))| *at)
    }

    /// Handles the timers that are due. Probes wait for [`Self::flush`].
    #[inline]
    pub fn expire(&mut self, now: Time, host: &mut impl Host<P, K>) {
        self.read_acks(host);
        while let Some(&Reverse((at, key))) = self.timers.peek()
            && at <= now
        {
            self.timers.pop();
            let active = &mut self.actives[key];
            if active.timer.take_if(|timer| *timer == at).is_some()
                && let Some(index) = active.watch.peer
            {
                self.check_on(index, key, now, host);
            }
            if self.timers.is_empty() && self.actives.len() == 0 {
                self.actives.shrink();
                self.timers.shrink_to(64);
                self.due.shrink_to(64);
                self.deferred.shrink_to(64);
            }
        }
    }

    #[cold]
    fn check_on(
        &mut self,
        index: PeerIndex,
        key: ActiveKey,
        now: Time,
        host: &mut impl Host<P, K>,
    ) {
        self.settle(index, now, host);
        if self.peers[index.get()].active.is_none() || self.probe_time(index, key) > now {
            return;
        }
        let (peer, timeout) = (&self.peers[index.get()], self.settings.peer_timeout);
        let watch = &mut self.actives[key].watch;
        if peer.phase == Phase::Open && peer.heard_at >= watch.counted_at {
            (watch.silence, watch.counted_at) = (0, peer.heard_at);
        }
        // The wait may have begun on a stale clock, so it counts from the first probe.
        if watch.urgent && watch.probes == 0 && peer.phase == Phase::Open {
            watch.counted_at = now;
        }
        // If this end was not running for long, the peer had no chance to be heard.
        watch.silence += now.saturating_sub(watch.counted_at).min(timeout / 4);
        if watch.leaving && watch.probes >= GOODBYE_REPEATS {
            return self.end(index, Ending::Dismissed, host);
        }
        if watch.silence >= timeout {
            return self.end(index, Ending::Silent, host);
        }
        watch.probes = watch.probes.saturating_add(1);
        (watch.probe_due, watch.since, watch.counted_at) = (true, now, now);
        self.touch(index);
        self.settle(index, now, host);
    }

    /// Frees a peer's active state if nothing is awaited from it, and otherwise sees to its timer.
    #[inline]
    pub(super) fn settle(&mut self, index: PeerIndex, now: Time, host: &mut impl Host<P, K>) {
        let peer = &mut self.peers[index.get()];
        let Some(key) = peer.active else { return };
        let (want, active) = (host.want(index), &mut self.actives[key]);
        let watch = &mut active.watch;
        let busy = !active.flight.is_empty() || watch.ping.is_some() || watch.leaving;
        if !busy && want == Want::Nothing && active.reorder.held() == 0 {
            peer.active = None;
            self.actives.remove(key);
            return host.idle(index);
        }
        watch.urgent = busy || want >= Want::Send || peer.phase != Phase::Open;
        let at = self.probe_time(index, key).max(now + 1);
        let timer = &mut self.actives[key].timer;
        if timer.is_none_or(|timer| at < timer) {
            *timer = Some(at);
            if self.timers.len() == self.timers.capacity() {
                // A timer that was brought forward leaves an entry that may be due seconds later.
                self.timers.retain(|&Reverse((at, key))| self.actives[key].timer == Some(at));
                self.timers.reserve(self.timers.len());
            }
            self.timers.push(Reverse((at, key)));
        }
    }

    #[inline]
    fn probe_time(&self, index: PeerIndex, key: ActiveKey) -> Time {
        let (peer, watch) = (&self.peers[index.get()], &self.actives[key].watch);
        let timeout = self.settings.peer_timeout;
        let silence = if peer.heard_at >= watch.counted_at { 0 } else { watch.silence };
        let longest = (timeout / PROBES_A_TIMEOUT).min(timeout.saturating_sub(silence));
        if watch.urgent {
            let delay = peer.path.probe_delay() << watch.probes.min(16);
            watch.since + delay.min(LONGEST_PROBE_DELAY).min(longest)
        } else {
            watch.since.max(peer.heard_at) + longest
        }
    }
}
