//! Probes, their backoff, and the verdict on a silent peer. Only active peers have a timer.

use super::{
    Ending, Link, PeerIndex, Time, Transport, Want,
    peer::{Active, Phase},
    state::ActivePeer,
};
use std::cmp::Reverse;

/// A silent peer gets at least so many probes before it counts as lost.
const PROBES_A_TIMEOUT: Time = 16;
const LONGEST_PROBE_DELAY: Time = 1_000_000_000;
/// An unanswered goodbye is repeated so often.
const GOODBYE_REPEATS: u8 = 4;
/// The memory for so many active peers stays while they are idle.
const KEPT: usize = 128;

impl<L: Link> Transport<L> {
    /// When [`Self::expire`] is next due.
    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.timers.peek().map(|Reverse((at, _))| *at)
    }

    /// Whether no peer is active, and so nothing is left to send.
    pub fn is_idle(&self) -> bool {
        self.spare.len() == self.actives.len()
    }

    /// Handles the timers that are due. Probes wait for [`Self::flush`].
    pub fn expire(&mut self) {
        self.read_acks();
        while let Some(&Reverse((at, key))) = self.timers.peek()
            && at <= self.now()
        {
            self.timers.pop();
            let active = &mut self.actives[key as usize];
            let is_current = active.timer.take_if(|timer| *timer == at).is_some();
            let Some(index) = active.peer.filter(|_| is_current) else { continue };
            let mut it = self.activate(index);
            if it.is_idle() {
                self.touch(index);
            } else if it.probe_time() > it.common.now {
                self.set_timer(index);
            } else if let Some(ending) = it.count_silence() {
                self.end(index, ending);
            } else {
                self.touch(index);
                self.set_timer(index);
            }
        }
        self.shrink();
    }

    /// Frees what a burst to many peers has left, once the last of them is idle.
    pub(super) fn shrink(&mut self) {
        if self.actives.len() > KEPT && self.timers.is_empty() && self.is_idle() {
            (self.actives, self.spare, self.timers, self.due, self.last_packets) =
                Default::default();
            self.deferred.shrink_to(KEPT);
            self.changes.shrink_to(KEPT);
        }
    }

    /// Brings the timer of an active peer forward to its next probe.
    #[inline]
    pub(super) fn set_timer(&mut self, index: PeerIndex) {
        let it = self.activate(index);
        let at = it.probe_time().max(it.common.now + 1);
        let is_sooner = it.active.timer.is_none_or(|timer| at < timer);
        if let Some(key) = it.peer.active.filter(|_| is_sooner) {
            it.active.timer = Some(at);
            if self.timers.len() == self.timers.capacity() {
                // A timer that was brought forward leaves an entry that may be due seconds later.
                self.timers
                    .retain(|&Reverse((at, key))| self.actives[key as usize].timer == Some(at));
                self.timers.reserve(self.timers.len());
            }
            self.timers.push(Reverse((at, key)));
        }
    }
}

impl<L: Link> ActivePeer<'_, L> {
    #[inline]
    pub fn want(&self) -> Want {
        self.link.want(&self.active.work)
    }

    #[inline]
    fn owes_answer(&self) -> bool {
        let Active { flight, watch, .. } = &*self.active;
        !flight.packets.is_empty() || watch.ping.is_some() || watch.leaving
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        !self.owes_answer() && self.want() == Want::Nothing && self.active.reorder.held() == 0
    }

    /// Whether an answer is due within a round trip, and not merely some day.
    #[inline]
    fn is_urgent(&self) -> bool {
        self.owes_answer() || self.want() >= Want::Send || self.peer.phase != Phase::Open
    }

    #[inline]
    fn probe_time(&self) -> Time {
        let (peer, watch) = (&*self.peer, &self.active.watch);
        let timeout = self.common.settings.peer_timeout;
        let silence = if peer.heard_at >= watch.counted_at { 0 } else { watch.silence };
        let longest = (timeout / PROBES_A_TIMEOUT).min(timeout.saturating_sub(silence));
        if self.is_urgent() {
            let delay = peer.path.probe_delay() << watch.probes.min(16);
            watch.since + delay.min(LONGEST_PROBE_DELAY).min(longest)
        } else {
            watch.since.max(peer.heard_at) + longest
        }
    }

    /// Has it probed, or says why its session is over.
    #[cold]
    fn count_silence(&mut self) -> Option<Ending> {
        let (now, timeout) = (self.common.now, self.common.settings.peer_timeout);
        let (is_urgent, is_open) = (self.is_urgent(), self.peer.phase == Phase::Open);
        let watch = &mut self.active.watch;
        if is_open && self.peer.heard_at >= watch.counted_at {
            (watch.silence, watch.counted_at) = (0, self.peer.heard_at);
        }
        // The wait may have begun on a stale clock, so it counts from the first probe.
        if is_open && is_urgent && watch.probes == 0 {
            watch.counted_at = now;
        }
        // If this end was not running for long, the peer had no chance to be heard.
        watch.silence += now.saturating_sub(watch.counted_at).min(timeout / 4);
        if watch.leaving && watch.probes >= GOODBYE_REPEATS {
            return Some(Ending::Dismissed);
        } else if watch.silence >= timeout {
            return Some(Ending::Silent);
        }
        watch.probes = watch.probes.saturating_add(1);
        (watch.probe_due, watch.since, watch.counted_at) = (true, now, now);
        None
    }
}
