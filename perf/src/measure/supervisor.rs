//! Watching over a leg without slowing it: between two ticks, a poll costs one extra load.

use super::{Meter, leg::Tally, ticker::TICK};
use crate::{
    control::{HungUp, News},
    session::Session,
};
use anyhow::{Result, bail};
use std::{
    future::poll_fn,
    pin::Pin,
    task::Poll,
    time::{Duration, Instant},
};

/// A stock `ib_write_lat` leaves without waiting for this end to see its last message.
const HANG_UP_GRACE: Duration = Duration::from_millis(500);
/// The silence after which the rest counts as lost, once the peer has said that it sent all.
const STRAGGLER_PATIENCE: Duration = Duration::from_millis(500);
/// The silence after which a message counts as lost otherwise.
const LOSS_PATIENCE: Duration = Duration::from_secs(5);

/// What the ticks of one leg have seen.
struct Watch {
    /// The last tick, and the messages delivered until then.
    sample: (Instant, u64),
    peak_rate: f64,
    moved: u64,
    /// These two add up ticks, so that time in which this process did not run is not the peer's.
    silence: Duration,
    since_hang_up: Duration,
}

impl Session<'_> {
    /// Runs `work` until it ends, `deadline` has passed, or its last messages are plainly lost.
    pub(super) async fn supervise(
        &mut self,
        mut work: Pin<&mut dyn Future<Output = Result<()>>>,
        meter: &Meter,
        deadline: Option<Instant>,
    ) -> Result<Tally> {
        self.ticker.wake_me().await;
        let (sent, received) = (meter.sent.get(), meter.received.get());
        meter.last_arrival.set(None);
        let started = Instant::now();
        let mut watch = Watch {
            sample: (started, self.delivered(meter)),
            peak_rate: 0.0,
            moved: sent + received,
            silence: Duration::ZERO,
            since_hang_up: Duration::ZERO,
        };
        let ended = poll_fn(|cx| {
            if let Poll::Ready(outcome) = work.as_mut().poll(cx) {
                return Poll::Ready(outcome.map(|()| Instant::now()));
            } else if !self.ticker.has_ticked() {
                return Poll::Pending;
            } else if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Poll::Ready(Ok(Instant::now()));
            }
            match self.is_rest_lost(&mut watch, meter) {
                Ok(false) => Poll::Pending,
                lost => Poll::Ready(lost.map(|_| meter.last_arrival.get().unwrap_or(started))),
            }
        });
        let nanoseconds = (ended.await? - started).as_nanos() as u64;
        let (sent, received) = (meter.sent.get() - sent, meter.received.get() - received);
        Ok(Tally {
            sent,
            received,
            nanoseconds,
            peak_rate: watch.peak_rate,
            ports: meter.take_ports(started),
        })
    }

    /// The messages that this end knows to have been delivered. A stock receiver tells of none.
    fn delivered(&self, meter: &Meter) -> u64 {
        let counts_sends =
            self.settings.is_one_sided() || (self.control.is_stock && !self.settings.peer_sends());
        if counts_sends { meter.sent.get() } else { meter.received.get() }
    }

    /// Takes stock at a tick.
    #[cold]
    fn is_rest_lost(&mut self, watch: &mut Watch, meter: &Meter) -> Result<bool> {
        let (settings, flags) = (self.settings, &self.settings.flags);
        let (now, delivered) = (Instant::now(), self.delivered(meter));
        if now - watch.sample.0 >= TICK / 2 {
            let rate = (delivered - watch.sample.1) as f64 / (now - watch.sample.0).as_secs_f64();
            (watch.sample, watch.peak_rate) = ((now, delivered), watch.peak_rate.max(rate));
        }
        let (sent, received) = (meter.sent.get(), meter.received.get());
        let is_silent = std::mem::replace(&mut watch.moved, sent + received) == sent + received;
        watch.silence = if is_silent { watch.silence + TICK } else { Duration::ZERO };
        self.report.show_progress(sent.max(received));

        let news = self.control.channel.news();
        if news == News::HungUp {
            watch.since_hang_up += TICK;
            if watch.since_hang_up > HANG_UP_GRACE {
                bail!(HungUp);
            }
            return Ok(false);
        }
        let (silence, peer_is_done) = (watch.silence, news == News::Wrote);
        if settings.is_lossy() && settings.is_latency() && silence >= LOSS_PATIENCE {
            bail!("a message was lost, after {received} round trips");
        } else if settings.is_lossy() && settings.peer_sends() && !settings.is_one_sided() {
            let hurries = peer_is_done && !flags.verify && !settings.is_latency();
            let is_waiting_for_start = received == 0 && !peer_is_done && !flags.bidirectional;
            let patience = if hurries { STRAGGLER_PATIENCE } else { LOSS_PATIENCE };
            if silence >= patience && !is_waiting_for_start {
                return Ok(true);
            }
        } else if self.control.is_stock && peer_is_done && silence >= LOSS_PATIENCE {
            bail!("the peer finished early: give both ends the same -n, -s and -q");
        }
        if silence >= flags.timeout {
            bail!(
                "nothing has moved for {:?}, after {} messages",
                flags.timeout,
                sent.max(received)
            );
        }
        Ok(false)
    }
}

impl Session<'_> {
    /// Awaits a step of the set-up that needs the peer, unless that hangs up or takes too long.
    pub async fn while_peer_lives<T>(
        &mut self,
        step: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.ticker.wake_me().await;
        let (mut step, mut waited) = (std::pin::pin!(step), Duration::ZERO);
        poll_fn(|cx| {
            let outcome = step.as_mut().poll(cx);
            if outcome.is_pending() && self.ticker.has_ticked() {
                waited += TICK;
                if self.control.channel.news() == News::HungUp {
                    return Poll::Ready(Err(HungUp.into()));
                } else if waited >= self.settings.flags.timeout {
                    return Poll::Ready(Err(anyhow::anyhow!("no connection came in {waited:?}")));
                }
            }
            outcome
        })
        .await
    }
}
