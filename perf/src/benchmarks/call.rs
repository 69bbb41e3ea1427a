//! `call-lat` and `call-rate`: calls of a handler that echoes.

use super::{connection::connections, lanes::on_each};
use crate::{
    control::HungUp,
    measure::{Leg, Meter, Workload},
    payload::{Pattern, Payloads},
    session::Session,
};
use anyhow::Result;
use futures_util::future::{LocalBoxFuture, poll_immediate};
use std::{
    cell::RefCell,
    future::{poll_fn, ready},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::Poll,
};
use verbline::{
    Connection,
    call::{Call, Client, Server},
    memory::SharedBuffer,
};

const ECHO: u32 = 0;
/// Tells the server that the client has all replies of a leg.
const END_OF_LEG: u32 = 1;
/// The most memory for the replies that are under way.
const REPLY_BYTES: usize = 64 << 20;

pub async fn run(session: &mut Session<'_>, size: usize) -> Result<()> {
    let (settings, connections) = (session.settings, connections(session).await?);
    let depth = match settings.is_latency() {
        true => 1,
        false => session.affordable(settings.send_depth(), size, REPLY_BYTES),
    };
    session.report.note("Callers", depth);
    if settings.is_client() {
        let payloads = Payloads::new(session.device.pool(), size, settings.flags.verify).await?;
        let clients = connections.into_iter().map(Client::new).collect();
        let callers = Callers { clients, payloads, depth };
        session.measure(size, &callers).await?;
        session.conclude().await
    } else {
        let echoes = Echoes(connections.into_iter().map(Echo::new).collect());
        session.measure(size, &echoes).await?;
        session.conclude().await
    }
}

struct Callers {
    clients: Vec<Client>,
    payloads: Payloads,
    /// The calls under way on each connection.
    depth: usize,
}

impl Workload for Callers {
    async fn run(&self, leg: &Leg<'_>) -> Result<()> {
        on_each(&self.clients, async |lane, client| {
            match self.depth {
                1 => self.one_by_one(client, lane, leg).await?,
                _ => self.pipeline(client, lane, leg).await?,
            }
            Ok(client.call(END_OF_LEG, ()).await.map(drop)?)
        })
        .await
    }
}

impl Callers {
    async fn one_by_one(&self, client: &Client, lane: usize, leg: &Leg<'_>) -> Result<()> {
        let mut stopwatch = leg.meter.stopwatch();
        stopwatch.lap();
        for pattern in leg.patterns(lane) {
            let reply = client.call(ECHO, self.payloads.message(pattern).await?).await?;
            stopwatch.lap();
            self.accept(pattern, &reply, leg.meter)?;
        }
        Ok(())
    }

    /// Each place of a ring starts its next call as soon as its last has ended.
    async fn pipeline(&self, client: &Client, lane: usize, leg: &Leg<'_>) -> Result<()> {
        let mut ring: Vec<Option<(Pattern, Call<SharedBuffer>)>> =
            Vec::from_iter((0..self.depth).map(|_| None));
        let (mut patterns, mut under_way) = (leg.patterns(lane), 0);
        loop {
            for place in &mut ring {
                if let Some((pattern, call)) = place {
                    self.accept(*pattern, &call.await?, leg.meter)?;
                    (*place, under_way) = (None, under_way - 1);
                }
                let Some(pattern) = patterns.next() else { continue };
                let message = self.payloads.message(pattern).await?;
                let (_, call) = place.insert((pattern, client.call(ECHO, message)));
                match poll_immediate(call).await {
                    None => under_way += 1,
                    Some(reply) => {
                        self.accept(pattern, &reply?, leg.meter)?;
                        *place = None;
                    }
                }
            }
            if under_way == 0 && patterns.size_hint().0 == 0 {
                return Ok(());
            }
        }
    }

    #[inline]
    fn accept(&self, pattern: Pattern, reply: &[u8], meter: &Meter) -> Result<()> {
        meter.count_sent(1);
        self.payloads.check(pattern, reply)
    }
}

struct Echoes(Vec<Echo>);

/// The server of one connection, which lasts from leg to leg.
struct Echo {
    serving: RefCell<LocalBoxFuture<'static, verbline::Result<()>>>,
    tally: Arc<Tally>,
}

/// What the handler has seen since the server was last polled.
#[derive(Default)]
struct Tally {
    calls: AtomicUsize,
    is_leg_over: AtomicBool,
}

impl Echo {
    fn new(connection: Connection) -> Self {
        let tally = Arc::<Tally>::default();
        let shared = tally.clone();
        let server = Server::new(move |request| {
            match request.method() {
                ECHO => _ = shared.calls.fetch_add(1, Relaxed),
                _ => shared.is_leg_over.store(true, Relaxed),
            }
            ready(Ok(request.into_body()))
        });
        // The client's -t is the bound.
        let serving = server.max_calls_per_connection(usize::MAX).serve_connection(connection);
        Self { serving: RefCell::new(Box::pin(serving)), tally }
    }

    async fn serve(&self, meter: &Meter) -> Result<()> {
        poll_fn(|cx| {
            if self.serving.borrow_mut().as_mut().poll(cx)?.is_ready() {
                return Poll::Ready(Err(HungUp.into()));
            }
            meter.count_received(self.tally.calls.swap(0, Relaxed));
            let is_over = self.tally.is_leg_over.swap(false, Relaxed);
            if is_over { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .await
    }
}

impl Workload for Echoes {
    async fn run(&self, leg: &Leg<'_>) -> Result<()> {
        on_each(&self.0, |_, echo| echo.serve(leg.meter)).await
    }
}
