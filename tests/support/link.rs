//! Two queue pairs that reach each other, on any transport.

use super::{Ends, Outcome};
use std::ops::Deref;
use verbline::{
    Result,
    address::QueuePairAddress,
    info::Capabilities,
    memory::{Gather, Pool},
    queue::*,
};

/// What differs between the transports, so that one test serves all.
pub trait Tested: Transport + Sized {
    const NAME: &str;
    const RELIABLE: bool = false;
    const DATAGRAMS: bool = false;

    /// What a send needs beside its buffers.
    type Route: Clone + Send + Sync;
    type Send<B: Gather>: RequestOn<Self> + Request<Buffers = B>;

    fn is_in(capabilities: &Capabilities) -> bool;

    async fn route(from: &QueuePair<Self>, to: &QueuePairAddress) -> Result<Self::Route>;

    /// Connects the two by IP address, on a device that has no other way.
    async fn connect_managed(_: &QueuePair<Self>, _: &QueuePair<Self>) -> Result<Self::Route> {
        unreachable!("only RC has a connection manager")
    }

    fn message<B: Gather>(route: &Self::Route, buffers: B) -> Self::Send<B>;

    fn immediate<B: Gather>(message: Self::Send<B>, value: u32) -> Self::Send<B>;
}

macro_rules! connected {
    ($transport:ident, $name:literal, $capability:ident, reliable: $reliable:literal $(, $managed:item)?) => {
        impl Tested for $transport {
            const NAME: &str = $name;
            const RELIABLE: bool = $reliable;

            type Route = ();
            type Send<B: Gather> = Message<B>;

            fn is_in(capabilities: &Capabilities) -> bool {
                capabilities.$capability
            }

            $($managed)?

            async fn route(from: &QueuePair<Self>, to: &QueuePairAddress) -> Result<()> {
                from.connect(to).await
            }

            fn message<B: Gather>((): &(), buffers: B) -> Message<B> {
                Message::new(buffers)
            }

            fn immediate<B: Gather>(message: Message<B>, value: u32) -> Message<B> {
                message.immediate(value)
            }
        }
    };
}
connected!(Rc, "RC", reliable_connected, reliable: true,
    async fn connect_managed(near: &QueuePair<Rc>, far: &QueuePair<Rc>) -> Result<()> {
        let ends = Ends { near: near.device().clone(), far: far.device().clone() };
        let listener = CmListener::<Rc>::bind(&ends.far, ends.listen_address()).await?;
        let accept = async { listener.accept().await?.accept(far, &[]).await };
        let options = ConnectOptions::new();
        futures::try_join!(near.connect_to(listener.local_addr(), &options), accept).map(drop)
    }
);
connected!(Uc, "UC", unreliable_connected, reliable: false);

impl Tested for Ud {
    const NAME: &str = "UD";
    const DATAGRAMS: bool = true;

    type Route = AddressHandle;
    type Send<B: Gather> = Datagram<B>;

    fn is_in(capabilities: &Capabilities) -> bool {
        capabilities.unreliable_datagram
    }

    async fn route(from: &QueuePair<Self>, to: &QueuePairAddress) -> Result<AddressHandle> {
        from.address_handle(to).await
    }

    fn message<B: Gather>(to: &AddressHandle, buffers: B) -> Datagram<B> {
        Datagram::new(buffers, to)
    }

    fn immediate<B: Gather>(message: Datagram<B>, value: u32) -> Datagram<B> {
        message.immediate(value)
    }
}

/// A queue pair, which it derefs to, and its way to the other end.
pub struct End<T: Tested> {
    pub pair: QueuePair<T>,
    pub route: T::Route,
}

impl<T: Tested> End<T> {
    pub fn pool(&self) -> &Pool {
        self.pair.device().pool()
    }

    /// A send of `buffers` to the other end, to post.
    pub fn message<B: Gather>(&self, buffers: B) -> T::Send<B> {
        T::message(&self.route, buffers)
    }

    /// Sends `buffers` to the other end.
    pub fn tell<B: Gather>(&self, buffers: B) -> Post<'_, T::Send<B>> {
        self.pair.post(self.message(buffers))
    }

    /// Sends each of `buffers` to the other end, as one batch.
    pub fn tell_each<B: Gather>(&self, buffers: Vec<B>) -> PostBatch<'_, T::Send<B>> {
        self.pair.post_batch(buffers.into_iter().map(|buffers| self.message(buffers)).collect())
    }
}

impl<T: Tested> Clone for End<T> {
    fn clone(&self) -> Self {
        Self { pair: self.pair.clone(), route: self.route.clone() }
    }
}

impl<T: Tested> Deref for End<T> {
    type Target = QueuePair<T>;

    fn deref(&self) -> &QueuePair<T> {
        &self.pair
    }
}

/// Connects two new queue pairs, or on UD gives each a handle for the other.
pub async fn link<T: Tested>(near: QueuePair<T>, far: QueuePair<T>) -> Result<(End<T>, End<T>)> {
    if !near.device().capabilities().connect_by_address {
        let route = T::connect_managed(&near, &far).await?;
        return Ok((End { pair: near, route: route.clone() }, End { pair: far, route }));
    }
    let addresses = (near.address(), far.address());
    let routes = futures::try_join!(T::route(&near, &addresses.1), T::route(&far, &addresses.0))?;
    Ok((End { pair: near, route: routes.0 }, End { pair: far, route: routes.1 }))
}

impl Ends {
    /// Builders for the near and the far end. Skips the test if the devices lack the transport.
    #[track_caller]
    pub fn builders<T: Tested>(&self) -> (QueuePairBuilder<T>, QueuePairBuilder<T>) {
        self.require(T::NAME, T::is_in);
        (self.near.queue_pair(), self.far.queue_pair())
    }

    /// The near and the far end of a link, each with its own settings.
    pub async fn link<T: Tested>(
        &self,
        near: impl FnOnce(QueuePairBuilder<T>) -> QueuePairBuilder<T>,
        far: impl FnOnce(QueuePairBuilder<T>) -> QueuePairBuilder<T>,
    ) -> Outcome<(End<T>, End<T>)> {
        let builders = self.builders::<T>();
        Ok(link(near(builders.0).build()?, far(builders.1).build()?).await?)
    }

    /// A link whose ends both receive into rings of 256 buffers of 1 KiB.
    pub async fn rings<T: Tested>(&self) -> Outcome<(End<T>, End<T>)> {
        self.link(|near| near.receive_ring(1024), |far| far.receive_ring(1024)).await
    }

    /// A link whose ends both receive with `recv_into`.
    pub async fn lists<T: Tested>(&self) -> Outcome<(End<T>, End<T>)> {
        self.link(|near| near, |far| far).await
    }
}
