//! One end of each layer, behind one interface, so that a fault is written once for all of them.

use super::{Ends, Outcome, Tested, pattern, patterned, work::*};
use futures::{
    channel::oneshot,
    future::{join_all, try_join},
};
use std::{
    any::Any,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::atomic::{AtomicU8, Ordering},
    time::Duration,
};
use verbline::{
    Connection, Device, Endpoint, ErrorKind,
    endpoint::{self, Filter},
    mad::*,
    memory::{Access, RemoteWindow},
    queue::*,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    /// RC, connected by address, with a ring and one-sided requests.
    Rc,
    /// RC, connected through rdma_cm, with `recv_into`.
    Managed,
    /// RC on a shared receive queue.
    Shared,
    Uc,
    /// UD, in a multicast group if the device has those.
    Ud,
    Connection,
    Endpoint,
    Mad,
}

/// How long a silent peer is waited for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Temper {
    Patient,
    Hasty,
}

/// One end of a layer.
pub struct Side {
    pub layer: Layer,
    pub party: Box<dyn Party>,
    /// Further handles that were made with it or from it.
    pub dependants: Vec<Box<dyn Any + Send + Sync>>,
}

pub trait Party: Send + Sync {
    /// Calls that all succeed if the other end makes its own.
    fn calls(&self) -> Vec<Call<'_>>;
}

/// Too long to go inline, and short enough for any MTU.
const SMALL: usize = 900;
/// Above the eager limits of connections and endpoints.
const LARGE: usize = 40_000;
/// More than a send queue and the peer's receives hold together.
const BURST: u64 = 10;

impl Layer {
    /// Those that `device` offers to this user.
    pub fn all_on(device: &Device) -> Vec<Self> {
        let has = device.capabilities();
        let is_denied = |error: verbline::Error| error.kind() == ErrorKind::PermissionDenied;
        let has_mad = has.datagram_sources && !device.mad_agent().build().is_err_and(is_denied);
        // Their bursts wait for receives, which iWARP's would not.
        let has_rc = Rc::is_in(has) && has.rnr_retry;
        let layers = [
            (Self::Rc, has_rc),
            (Self::Managed, has_rc),
            (Self::Shared, has_rc && has.shared_receive_queues),
            (Self::Uc, Uc::is_in(has)),
            (Self::Ud, Ud::is_in(has)),
            (Self::Connection, has.reliable_connected),
            (Self::Endpoint, Ud::is_in(has)),
            (Self::Mad, has_mad),
        ];
        layers.into_iter().filter_map(|(layer, present)| present.then_some(layer)).collect()
    }

    pub fn outlives_its_port(self) -> bool {
        matches!(self, Self::Connection | Self::Endpoint)
    }

    pub fn listens(self) -> bool {
        matches!(self, Self::Managed | Self::Connection)
    }

    /// Makes one end. Only the far one has an address to listen at, if the layer [`listens`]. `swap`
    /// tells the other end a line, and gives the one that it told.
    ///
    /// [`listens`]: Self::listens
    pub async fn open(
        self,
        device: &Device,
        listen_at: Option<SocketAddr>,
        temper: Temper,
        swap: impl AsyncFnOnce(String) -> Outcome<String>,
    ) -> Outcome<Side> {
        let hasty = temper == Temper::Hasty;
        let timeout = Duration::from_secs(match (hasty, super::is_emulated()) {
            (true, false) => 2,
            (true, true) => 5,
            (false, _) => 200,
        });
        let reliable = || {
            let builder = device.queue_pair::<Rc>().send_depth(4).receive_depth(2);
            // Soft-RoCE's retries are the processor's work.
            let builder = if super::is_emulated() {
                builder.rnr_delay(Duration::from_millis(30))
            } else {
                builder
            };
            if hasty { builder.ack_timeout(timeout / 8).retries(3) } else { builder }
        };
        let mut dependants = Vec::<Box<dyn Any + Send + Sync>>::new();
        let party: Box<dyn Party> = match self {
            Self::Rc | Self::Shared => {
                let pair = if self == Self::Shared {
                    let shared = device.shared_receive_queue(SMALL, 2)?;
                    dependants.push(Box::new(shared.clone()));
                    reliable().shared_receives(&shared).build()?
                } else {
                    reliable().receive_ring(SMALL).build()?
                };
                let open = patterned(device.pool(), 0, SMALL).await?;
                let window = device.pool().open_window(open, Access::READ | Access::WRITE)?;
                let line = swap(format!("{} {}", pair.address(), window.remote())).await?;
                let (address, remote) = line.split_once(' ').ok_or("no window")?;
                pair.connect(&address.parse()?).await?;
                dependants.push(Box::new(window));
                Box::new(Reliable { pair, window: Some(remote.parse()?) })
            }
            Self::Managed => {
                let pair = reliable().build()?;
                if let Some(address) = listen_at {
                    let listener = CmListener::<Rc>::bind(device, address).await?;
                    swap(listener.local_addr().to_string()).await?;
                    listener.accept().await?.accept(&pair, &[]).await?;
                    dependants.push(Box::new(listener));
                } else {
                    pair.connect_to(swap(String::new()).await?, &ConnectOptions::new()).await?;
                }
                Box::new(Reliable { pair, window: None })
            }
            Self::Uc => {
                let pair =
                    device.queue_pair::<Uc>().receive_ring(SMALL).receive_depth(8).build()?;
                pair.connect(&swap(pair.address().to_string()).await?.parse()?).await?;
                Box::new(Unreliable { pair, routes: vec![()] })
            }
            Self::Ud => {
                let pair =
                    device.queue_pair::<Ud>().receive_ring(SMALL).receive_depth(8).build()?;
                let peer = swap(pair.address().to_string()).await?.parse()?;
                let mut routes = vec![pair.address_handle(&peer).await?];
                if device.capabilities().multicast {
                    let membership = pair.join(new_group()).await?;
                    routes.push(membership.address_handle().clone());
                    dependants.push(Box::new(membership));
                }
                Box::new(Unreliable { pair, routes })
            }
            Self::Connection => {
                let builder = device.connection().receive_depth(2);
                let builder = if hasty { builder.peer_timeout(timeout) } else { builder };
                Box::new(if let Some(address) = listen_at {
                    let listener = builder.listen(address).await?;
                    swap(listener.local_addr().to_string()).await?;
                    let connection = listener.accept().await?;
                    connection.send_copy(b"accepted").await?;
                    dependants.push(Box::new(listener));
                    connection
                } else {
                    let connection = builder.connect(swap(String::new()).await?).await?;
                    // A listener passes over a caller whose handshake fails, so this end must tell.
                    connection.recv().await?;
                    connection
                })
            }
            Self::Endpoint => {
                let endpoint = device.endpoint().peer_timeout(timeout).receive_depth(32).build()?;
                let peer = endpoint.peer(&swap(endpoint.address().to_string()).await?.parse()?)?;
                dependants.push(Box::new((endpoint.events(), endpoint.messages(u64::MAX))));
                Box::new((endpoint, peer))
            }
            Self::Mad => {
                let builder = device.mad_agent().timeout(timeout).retries(0).max_requests(2);
                let agent = builder.backlog(8).build()?;
                let peer = swap(agent.address().to_string()).await?.parse()?;
                let to = agent.address_handle(&peer).await?;
                dependants.push(Box::new(agent.messages()));
                Box::new((agent, to))
            }
        };
        Ok(Side { layer: self, party, dependants })
    }
}

impl Ends {
    pub fn layers(&self) -> Vec<Layer> {
        Layer::all_on(&self.near)
    }

    /// The near and the far end of each of `layers`.
    pub async fn sides(&self, layers: &[Layer], temper: Temper) -> Outcome<[Vec<Side>; 2]> {
        let (mut near_sides, mut far_sides) = (Vec::new(), Vec::new());
        for layer in layers {
            let ((to_far, from_near), (to_near, from_far)) =
                (oneshot::channel(), oneshot::channel());
            let open = |device, listen_at, to: oneshot::Sender<_>, from: oneshot::Receiver<_>| {
                layer.open(device, listen_at, temper, async |line| {
                    to.send(line)?;
                    Ok(from.await?)
                })
            };
            let address = layer.listens().then(|| self.listen_address());
            let near = open(&self.near, None, to_far, from_far);
            let (near, far) = try_join(near, open(&self.far, address, to_near, from_near)).await?;
            near_sides.push(near);
            far_sides.push(far);
        }
        Ok([near_sides, far_sides])
    }
}

/// A multicast group that no other test of this machine is in.
pub fn new_group() -> IpAddr {
    static NEXT: AtomicU8 = AtomicU8::new(0);
    let ([.., top, high, low], test) =
        (std::process::id().to_be_bytes(), NEXT.fetch_add(1, Ordering::Relaxed));
    Ipv4Addr::new(239, 128 | (top & 7) << 4 | test & 15, high, low).into()
}

struct Reliable {
    pair: QueuePair<Rc>,
    /// Without one, it has no ring either.
    window: Option<RemoteWindow>,
}

impl Party for Reliable {
    fn calls(&self) -> Vec<Call<'_>> {
        let (pair, pool) = (&self.pair, self.pair.device().pool());
        // On net, a send does not wait for the peer's shared receive queue, so none is sure to.
        let send = Call::new("send", Awaits::Nobody, async move {
            let mut sends = Vec::new();
            for serial in 0..BURST {
                sends.push(pair.send(patterned(pool, serial, SMALL).await?));
            }
            let mut failure = None;
            for (serial, outcome) in (0..).zip(join_all(sends).await) {
                let buffer = outcome.unwrap_or_else(|failed| {
                    failure.get_or_insert(failed.error().clone());
                    failed.into_buffers()
                });
                assert!(buffer == pattern(serial, SMALL), "send {serial} gives another buffer");
            }
            failure.map_or(Ok(()), |error| Err(error.into()))
        });
        let receive = Call::new("recv", Awaits::Peer, async move {
            for serial in 0..BURST {
                let expected = pattern(serial, SMALL);
                assert!(match self.window {
                    Some(_) => pair.recv().await?[..] == expected,
                    None => pair.recv_into(pool.alloc(SMALL).await?).await?[..] == expected,
                });
            }
            Ok(())
        });
        let visit = self.window.map(|window| {
            Call::new("write and read", Awaits::Nobody, async move {
                pair.write(patterned(pool, 0, SMALL).await?, window).await?;
                assert!(
                    pair.read(patterned(pool, 1, SMALL).await?, window).await? == pattern(0, SMALL)
                );
                Ok(())
            })
        });
        let flush = Call::new("flush", Awaits::Nobody, async move { Ok(pair.flush().await?) });
        [send, receive].into_iter().chain(visit).chain([flush]).collect()
    }
}

struct Unreliable<T: Tested> {
    pair: QueuePair<T>,
    /// Each end sends one message on each, and so gets as many.
    routes: Vec<T::Route>,
}

impl<T: Tested> Party for Unreliable<T> {
    fn calls(&self) -> Vec<Call<'_>> {
        let Self { pair, routes } = self;
        let send = Call::new("send", Awaits::Nobody, async move {
            for route in routes {
                let message = T::message(route, patterned(pair.device().pool(), 0, SMALL).await?);
                pair.post(message).await.map_err(verbline::Error::from)?;
            }
            Ok(())
        });
        let receive = Call::new("recv", Awaits::Anybody, async move {
            for _ in routes {
                assert!(pair.recv().await?[..] == pattern(0, SMALL));
            }
            Ok(())
        });
        vec![send, receive]
    }
}

impl Party for Connection {
    fn calls(&self) -> Vec<Call<'_>> {
        // Together they are also more than the peer has room for on TCP.
        let messages =
            || (0..).zip([64, LARGE, 4 * LARGE].into_iter().chain([5000; BURST as usize]));
        let send = Call::new("send and flush", Awaits::Peer, async move {
            for (serial, len) in messages() {
                self.send(patterned(self.device().pool(), serial, len).await?).await?;
            }
            Ok(self.flush().await?)
        });
        let receive = Call::new("recv", Awaits::Peer, async move {
            for (serial, len) in messages() {
                let end = || Cause::new(ErrorKind::Disconnected, "the stream has ended");
                assert!(self.recv().await?.ok_or_else(end)? == pattern(serial, len));
            }
            Ok(())
        });
        vec![send, receive]
    }
}

impl Party for (Endpoint, endpoint::Peer) {
    fn calls(&self) -> Vec<Call<'_>> {
        const LENGTHS: [usize; 3] = [64, 5000, LARGE];
        let (endpoint, peer) = (&self.0, self.1);
        let expect = move |filter: Filter, len| async move {
            assert!(*endpoint.recv(filter).await? == pattern(0, len));
            Ok(())
        };
        let send = Call::new("send and flush", Awaits::Peer, async move {
            for (tag, len) in (0..).zip(LENGTHS) {
                endpoint
                    .send(peer, tag, patterned(endpoint.device().pool(), 0, len).await?)
                    .await?;
            }
            Ok(endpoint.flush(peer).await?)
        });
        let named = |tag| expect(Filter::tag(tag).source(peer), LENGTHS[tag as usize]);
        vec![
            send,
            Call::new("recv from anybody", Awaits::Anybody, expect(Filter::tag(0), LENGTHS[0])),
            Call::new("recv", Awaits::Peer, named(1)),
            Call::new("large recv", Awaits::Peer, named(2)),
            Call::new(
                "ping",
                Awaits::Nobody,
                async move { Ok(endpoint.ping(peer).await.map(drop)?) },
            ),
        ]
    }
}

impl Party for (MadAgent, AddressHandle) {
    fn calls(&self) -> Vec<Call<'_>> {
        let (agent, to) = self;
        let request = || {
            Call::new("request", Awaits::Peer, async move {
                let query = Mad::new(Class::PERFORMANCE, Method::GET, AttributeId::CLASS_PORT_INFO);
                assert_eq!(agent.request(to, query).await?.data[0], 7);
                Ok(())
            })
        };
        let serve = Call::new("recv and respond", Awaits::Anybody, async move {
            for _ in 0..2 {
                agent.respond(&agent.recv().await?, Status::SUCCESS, &[7; Mad::DATA_LEN]).await?;
            }
            Ok(())
        });
        vec![request(), request(), serve]
    }
}
