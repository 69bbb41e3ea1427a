use super::{
    EndpointAddress, EndpointCounters, Peer,
    shell::{Settings, Shell},
};
use crate::{
    Device, Result,
    address::expect_same_fabric,
    poller::{Core, Io, Key, PollerRef},
};
use std::{fmt, sync::Arc};

/// One end of reliable tagged messaging. See the [module](super) for an example.
///
/// Clones share it, from any task or thread. Dropping the last one [closes](Self::close) it in the
/// background, and so does a normal exit of the process. That gives up when no peer has taken
/// anything for [`peer_timeout`](super::EndpointBuilder::peer_timeout).
///
/// A port that falls or a datagram queue pair that fails stops it. All that is outstanding, and each
/// later call, then fails with that cause; messages that had arrived can still be received.
#[derive(Clone)]
pub struct Endpoint(Arc<Handle>);

struct Handle {
    device: Device,
    key: Key<Shell>,
    address: EndpointAddress,
}

impl Endpoint {
    pub(super) fn open(device: Device, settings: Settings) -> Result<Self> {
        let fabric = device.fabric();
        let (key, address) = device.poller().0.with(|core| {
            let key = core.add_owner(|io, id| Ok(Shell::new(io, id, settings)))?;
            let (shell, _) = core.owner(key);
            let (name, rails) = (shell.peers.common.settings.name, shell.rails.addresses.clone());
            shell.check_running().inspect_err(|_| abandon(core, key))?;
            Ok::<_, crate::Error>((key, EndpointAddress { fabric, name, rails }))
        })?;
        Ok(Self(Arc::new(Handle { device, key, address })))
    }

    /// The device that it is on.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// What a peer needs in order to reach it.
    pub fn address(&self) -> &EndpointAddress {
        &self.0.address
    }

    /// The handle of the endpoint at `address`, which may be this one. Nothing is sent yet, and the
    /// same peer always gives the same handle.
    ///
    /// Calls that name a peer which is lost or has said goodbye fail at once, until it is heard from
    /// again or passed to this.
    ///
    /// # Errors
    /// `InvalidAddress` if it is on another fabric; `OutOfResources` if the table of peers is full;
    /// `Closed`, or what stopped the endpoint.
    pub fn peer(&self, address: &EndpointAddress) -> Result<Peer> {
        expect_same_fabric(address.fabric, self.address().fabric)?;
        self.with(|shell, io| shell.add_peer(io, address))
    }

    /// A peer's [identity](super::EndpointBuilder::identity), unless the handle is invalid.
    pub fn identity_of(&self, peer: Peer) -> Option<u64> {
        let (name, generation) = self.with(|shell, _| shell.peers.identify(peer.index))?;
        (generation == peer.generation).then_some(name.identity)
    }

    /// Says goodbye to a peer and lets a full table reuse its place. What is under way with it fails
    /// as `Closed`.
    pub fn forget(&self, peer: Peer) {
        self.with(|shell, io| shell.forget(io, peer));
    }

    /// What it has done so far.
    pub fn counters(&self) -> EndpointCounters {
        self.with(|shell, _| shell.counters())
    }

    /// Delivers all that was sent, says goodbye to each peer, and frees the queue pairs' buffers.
    ///
    /// From the start, other calls fail as `Closed` and messages that nobody has received are
    /// dropped. A large message holds this up until its peer receives it, closes or is lost.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// client.send_copy(to_server, 0, b"last words").await?;
    /// client.close().await?;
    /// assert_eq!(*server.recv(0).await?, b"last words");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// If any peer may lack messages, the cause: as for [`flush`](Self::flush). It is closed anyway.
    ///
    /// # Cancel safety
    /// Once polled, closing goes on whether or not this is cancelled.
    pub async fn close(&self) -> Result<()> {
        self.until(Shell::close).await
    }

    #[inline]
    pub(super) fn poller(&self) -> &Arc<PollerRef> {
        &self.0.device.poller().0
    }

    /// Runs `call` under the poller's lock.
    #[inline]
    pub(super) fn with<T>(&self, call: impl FnOnce(&mut Shell, &mut Io) -> T) -> T {
        self.poller().with(|core| Shell::enter(core, self.0.key, call))
    }

    /// Like [`Self::with`], in a `Drop`.
    pub(super) fn clean_up(&self, call: impl FnOnce(&mut Shell, &mut Io)) {
        self.poller().clean_up(|core| Shell::enter(core, self.0.key, call));
    }

    /// An attempt for the poller that reaches the shell.
    #[inline]
    pub(super) fn attempt<T, F>(&self, mut call: F) -> impl FnMut(&mut Core) -> T + use<T, F>
    where
        F: FnMut(&mut Shell, &mut Io) -> T,
    {
        let key = self.0.key;
        move |core| Shell::enter(core, key, &mut call)
    }

    /// Like [`Self::until`], for a call that sends.
    #[inline]
    pub(super) fn until_sent<T>(
        &self,
        mut call: impl FnMut(&mut Shell, &mut Io) -> Option<T>,
    ) -> impl Future<Output = T> {
        let key = self.0.key;
        self.poller().until(move |core| {
            // One that goes on waiting gets its turns anyway.
            let (outcome, wants_turn) =
                Shell::enter(core, key, |shell, io| Some((call(shell, io)?, shell.wants_turn())))?;
            if wants_turn {
                core.turn();
            } else if core.io.wants_poll {
                core.poll();
            }
            Some(outcome)
        })
    }

    /// Drives the poller until `call` gives a value.
    #[inline]
    pub(super) fn until<T>(
        &self,
        call: impl FnMut(&mut Shell, &mut Io) -> Option<T>,
    ) -> impl Future<Output = T> {
        self.poller().until(self.attempt(call))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.device.poller().0.clean_up(|core| abandon(core, self.key));
    }
}

/// Leaves a shell to close by itself.
fn abandon(core: &mut Core, key: Key<Shell>) {
    let (shell, io) = core.owner(key);
    shell.closing.is_abandoned = true;
    shell.begin_lingering(io);
    // One turn posts the last packets, and one sees them out.
    core.turn();
    core.turn();
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(self.address()).finish()
    }
}
