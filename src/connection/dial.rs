//! Connecting to a host, at whichever of its addresses answers first.

use super::{
    handle::{Handle, Unclaimed},
    owner::Connections,
    session::{Dialled, Session},
    settings::Settings,
};
use crate::{Device, Error, ErrorKind, Result, fabric::tcp::Socket, queue::timed_out};
use std::{
    collections::VecDeque,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

/// How long an address may stay silent before the next is tried beside it, as in RFC 8305.
const HEAD_START: Duration = Duration::from_millis(250);
/// A listener that is flooded hangs up on a caller whose hello is late, so that one dials again.
const MOST_REDIALS: usize = 3;

fn start(device: &Device, settings: &Arc<Settings>, peer: SocketAddr) -> Result<Unclaimed> {
    let source = device.seam().source().filter(|source| source.is_ipv4() == peer.is_ipv4());
    let key = device.poller().0.with(|core| core.singleton_on_any_member(Connections::new));
    let (owner, socket) = (key?, Socket::dial(peer, source).map_err(|error| explain(peer, error))?);
    let index = device.poller().0.with(|core| {
        let (connections, io) = core.owner(owner);
        connections.dial(io, settings.clone(), socket, peer)
    })?;
    Ok(Unclaimed::new(Handle { device: device.clone(), owner, index }))
}

pub(super) async fn dial(
    device: &Device,
    settings: &Arc<Settings>,
    addresses: &[SocketAddr],
) -> Result<Unclaimed> {
    let deadline = Instant::now() + settings.handshake_timeout;
    let mut untried: VecDeque<_> = addresses.iter().copied().collect();
    let (mut attempts, mut redials) = (Vec::<(SocketAddr, Unclaimed)>::new(), 0);
    let mut failure = None::<Error>;
    // An answer tells more than an address at which nothing is.
    let mut note = |error: Error| {
        let is_vague = |error: &Error| {
            error.raw_os_error().is_some() || error.to_string().contains(NOTHING_LISTENS)
        };
        failure =
            failure.take().filter(|first| !is_vague(first) || is_vague(&error)).or(Some(error));
    };
    loop {
        while let Some(peer) = untried.pop_front() {
            match start(device, settings, peer) {
                Ok(attempt) => {
                    attempts.push((peer, attempt));
                    break;
                }
                Err(error) => note(error),
            }
        }
        if attempts.is_empty() {
            return Err(failure.expect("a host has at least one address"));
        }
        let next_at =
            if untried.is_empty() { deadline } else { deadline.min(Instant::now() + HEAD_START) };
        let ended = device.poller().0.until(|core| {
            let mut is_answered = false;
            for (at, (_, attempt)) in attempts.iter().enumerate() {
                match attempt.handle().call(core, Session::dialled) {
                    Dialled::Calling => {}
                    Dialled::Answered => is_answered = true,
                    ended => return Some(Some((at, ended))),
                }
            }
            core.io.is_past(if is_answered { deadline } else { next_at }).then_some(None)
        });
        match ended.await.map(|(at, dialled)| (attempts.remove(at), dialled)) {
            Some(((_, attempt), Dialled::Connected)) => return Ok(attempt),
            Some(((peer, _), Dialled::HungUp(_))) if redials < MOST_REDIALS => {
                untried.push_front(peer);
                redials += 1;
            }
            Some(((peer, _), Dialled::HungUp(error) | Dialled::Failed(error))) => {
                note(explain(peer, error))
            }
            _ if Instant::now() >= deadline => {
                return Err(timed_out(format!("connect to {}", attempts[0].0)));
            }
            _ => {}
        }
    }
}

const NOTHING_LISTENS: &str = "nothing listens there";

fn explain(peer: SocketAddr, error: Error) -> Error {
    match error.raw_os_error() {
        Some(libc::ECONNREFUSED) => {
            Error::new(ErrorKind::Rejected, format!("cannot connect to {peer}: {NOTHING_LISTENS}"))
        }
        Some(_) => error,
        None => Error::new(error.kind(), format!("cannot connect to {peer}: {error}")),
    }
}
