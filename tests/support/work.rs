//! The calls that are in flight when a fault strikes, and how they must end.

use super::{Ends, Layer, Outcome, Side, Temper, pause};
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use std::{
    fmt,
    task::{Context, Waker},
};
use verbline::{Error, ErrorKind, Failed};

/// Whose calls a call cannot succeed without.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaits {
    /// It may be done before the fault.
    Nobody,
    Peer,
    /// It names no peer, so it may outlast one.
    Anybody,
}

pub struct Call<'a> {
    name: &'static str,
    awaits: Awaits,
    future: BoxFuture<'a, Result<(), Cause>>,
}

impl<'a> Call<'a> {
    pub fn new(
        name: &'static str,
        awaits: Awaits,
        future: impl Future<Output = Result<(), Cause>> + Send + 'a,
    ) -> Self {
        Self { name, awaits, future: future.boxed() }
    }
}

/// Why a call failed.
#[derive(Debug)]
pub struct Cause {
    kind: ErrorKind,
    message: String,
}

impl Cause {
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }
}

impl From<Error> for Cause {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error)
    }
}

impl<B> From<Failed<B>> for Cause {
    fn from(failed: Failed<B>) -> Self {
        Error::from(failed).into()
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Label(Layer, &'static str, Awaits);

impl fmt::Debug for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {:?}", self.1, self.0)
    }
}

type Ending = (Label, Result<(), Cause>);

/// The calls of some sides. Each has a waker of its own, so a lost wake-up is a hang.
pub struct Work<'a> {
    running: FuturesUnordered<BoxFuture<'a, Ending>>,
    pending: Vec<Label>,
    ended: Vec<Ending>,
}

impl<'a> Work<'a> {
    pub fn of(sides: impl IntoIterator<Item = &'a Side>) -> Self {
        Self::with_wakers(sides, Waker::clone)
    }

    /// The library is given what `wrap` makes of each waker.
    pub fn with_wakers(
        sides: impl IntoIterator<Item = &'a Side>,
        wrap: fn(&Waker) -> Waker,
    ) -> Self {
        let mut work = Self { running: FuturesUnordered::new(), pending: vec![], ended: vec![] };
        for side in sides {
            for Call { name, awaits, mut future } in side.party.calls() {
                let label = Label(side.layer, name, awaits);
                let call = std::future::poll_fn(move |cx| {
                    let polled = future.poll_unpin(&mut Context::from_waker(&wrap(cx.waker())));
                    polled.map(|outcome| (label, outcome))
                });
                work.running.push(call.boxed());
                work.pending.push(label);
            }
        }
        work
    }

    /// Starts the calls while the other end makes none, and checks that those wait which must.
    pub async fn in_flight(sides: &'a [Side], milliseconds: u64) -> Self {
        let mut work = Self::of(sides);
        work.run_for(milliseconds).await;
        for (label, outcome) in &work.ended {
            assert!(label.2 == Awaits::Nobody && outcome.is_ok(), "{label:?} gave {outcome:?}");
        }
        work
    }

    pub async fn run_for(&mut self, milliseconds: u64) {
        let run = async { while self.advance().await {} };
        smol::future::or(run, pause(milliseconds)).await;
    }

    /// Waits for the next call to end, if any is left.
    async fn advance(&mut self) -> bool {
        let Some(ending) = self.running.next().await else { return false };
        self.pending.remove(self.pending.iter().position(|&label| label == ending.0).unwrap());
        self.ended.push(ending);
        true
    }

    /// Waits for every call to succeed. After a failure, it gives those that soon follow too, as
    /// one end may see the effect before the other reports the cause.
    pub async fn finish(mut self) -> Outcome {
        while self.ended.iter().all(|ending| ending.1.is_ok()) {
            if !self.advance().await {
                return Ok(());
            }
        }
        self.run_for(500).await;
        self.ended.retain(|ending| ending.1.is_err());
        Err(format!("{:?}", self.ended).into())
    }

    /// After a fault at this end: every call ends, as `kind` and with `words` unless it was done.
    pub async fn expect_failure(mut self, kind: ErrorKind, words: &str) {
        while self.advance().await {}
        self.check(|_, cause| cause.kind == kind && cause.message.contains(words));
    }

    /// After the loss of the peer: every call that names it ends, with a cause that `fits`.
    pub async fn expect_loss(mut self, fits: impl Fn(Layer, ErrorKind) -> bool) {
        while self.pending.iter().any(|label| label.2 != Awaits::Anybody) {
            self.advance().await;
        }
        self.check(|layer, cause| fits(layer, cause.kind));
    }

    fn check(&self, fits: impl Fn(Layer, &Cause) -> bool) {
        let is_wrong = |(label, outcome): &&Ending| match outcome {
            Ok(()) => label.2 != Awaits::Nobody,
            Err(cause) => !fits(label.0, cause),
        };
        let wrong: Vec<_> = self.ended.iter().filter(is_wrong).collect();
        assert!(wrong.is_empty(), "{wrong:?}");
    }
}

impl Drop for Work<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() && !self.pending.is_empty() {
            eprintln!("these had not ended: {:?}", self.pending);
        }
    }
}

/// How each layer reports a peer that is dead or cut off.
pub fn is_loss(layer: Layer, kind: ErrorKind) -> bool {
    match layer {
        Layer::Mad => kind == ErrorKind::TimedOut,
        // rdma_cm disconnects in the name of a process that has ended.
        Layer::Managed => matches!(kind, ErrorKind::PeerLost | ErrorKind::Disconnected),
        _ => kind == ErrorKind::PeerLost,
    }
}

/// Makes the calls of both ends, which must all succeed.
pub async fn converse([near, far]: &[Vec<Side>; 2]) -> Outcome {
    Work::of(near.iter().chain(far)).finish().await
}

impl Ends {
    /// Runs `fault` on the far device while every layer has work in flight there. All of it must
    /// fail as `kind` with `words`, and so must later calls. The layers that outlive a port are left out
    /// of its fall.
    pub async fn strike(&self, fault: impl AsyncFnOnce(), kind: ErrorKind, words: &str) -> Outcome {
        let mut layers = self.layers();
        layers.retain(|layer| kind != ErrorKind::PortDown || !layer.outlives_its_port());
        let sides = self.sides(&layers, Temper::Patient).await?;
        converse(&sides).await?;
        let work = Work::in_flight(&sides[1], 20).await;
        fault().await;
        work.expect_failure(kind, words).await;
        let mut later = Work::of(&sides[1]);
        while later.advance().await {}
        assert!(later.ended.iter().all(|ending| ending.1.is_err()), "{:#?}", later.ended);
        later.expect_failure(kind, words).await;
        Ok(())
    }

    /// Runs `cut` while every layer has work in flight at the near end, which must find its peer lost.
    pub async fn cut_off(&self, cut: impl AsyncFnOnce()) -> Outcome {
        let sides = self.sides(&self.layers(), Temper::Hasty).await?;
        converse(&sides).await?;
        let work = Work::in_flight(&sides[0], 20).await;
        cut().await;
        work.expect_loss(is_loss).await;
        Ok(())
    }
}
