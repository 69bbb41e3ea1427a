//! Listeners. The hub does their handshakes side by side, whether or not anybody calls `accept`.

use super::{Around, Hub, LinkKey, Place, Terms, link::Phase};
use crate::{
    Result,
    connection::protocol::{Hello, Refusal},
    fabric::{CmEvent, CmId, Service},
    poller::{AgentKey, Core, Engine, Owner, WaitList},
};
use std::{collections::VecDeque, net::SocketAddr, time::Instant};

/// Tells a listener's token from a link's.
const LISTENER: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::connection) struct ListenerKey {
    index: u32,
}

impl ListenerKey {
    #[inline]
    pub(super) fn of_token(token: u32) -> Option<Self> {
        (token & LISTENER != 0).then_some(Self { index: token & !LISTENER })
    }
}

pub(super) struct Listening {
    id: CmId,
    terms: Terms,
    /// Handshakes under way, oldest first.
    shaking: VecDeque<LinkKey>,
    ready: VecDeque<LinkKey>,
    failure: Option<crate::Error>,
    waiters: WaitList,
}

impl Listening {
    pub fn abort(&mut self, cause: &crate::Error) {
        self.ready.clear();
        self.failure = Some(cause.clone());
    }
}

impl Hub {
    pub fn listen(
        core: &mut Core,
        address: SocketAddr,
        terms: Terms,
    ) -> Result<(AgentKey, ListenerKey, SocketAddr)> {
        let agent = Self::of(core);
        let (hub, engine) = core.agent::<Self>(agent);
        let id = engine.cm_listen(address, Service::Connected, terms.backlog.max(1024))?;
        let (shaking, ready, failure, waiters) = Default::default();
        let index =
            hub.listeners.insert(Listening { id, terms, shaking, ready, failure, waiters }) as u32;
        engine.cm_set_owner(id, Owner { agent, token: LISTENER | index });
        Ok((agent, ListenerKey { index }, engine.cm_addresses(id).local.unwrap_or(address)))
    }

    /// The oldest connection that is ready. If there is none, the future that is parking waits.
    pub fn accept(&mut self, engine: &mut Engine, key: ListenerKey) -> Option<Result<Place>> {
        let listener = &mut self.listeners[key.index as usize];
        let Some(link) = listener.ready.pop_front() else {
            engine.enlist(&mut listener.waiters);
            return listener.failure.clone().map(Err);
        };
        self.links[link.0 as usize].phase = Phase::Held;
        Some(Ok(Place { hub: self.commons.agent, link }))
    }

    pub fn stop_listening(&mut self, engine: &mut Engine, key: ListenerKey) {
        let listener = self.listeners.remove(key.index as usize);
        engine.cm_close(listener.id);
        for link in listener.shaking.into_iter().chain(listener.ready) {
            self.remove(engine, link);
        }
    }

    #[cold]
    pub(super) fn answer_requests(&mut self, engine: &mut Engine, key: ListenerKey) {
        while let Some(listener) = self.listeners.get_mut(key.index as usize)
            && let Some(event) = engine.cm_next(listener.id)
        {
            match event {
                Ok(CmEvent::Request { id, private_data }) => {
                    if let Err(refusal) = self.admit(engine, key, id, &private_data) {
                        let peer = engine.cm_addresses(id).peer;
                        crate::log::warn!(?peer, %refusal, "refused a connection");
                        // Closing rejects it too, only without the reason.
                        let _ = engine.cm_reject(id, &refusal.encode());
                        engine.cm_close(id);
                    }
                }
                Ok(_) => {}
                Err(error) => {
                    listener.failure = Some(error);
                    return engine.notify(&mut listener.waiters);
                }
            }
        }
    }

    fn admit(
        &mut self,
        engine: &mut Engine,
        key: ListenerKey,
        id: CmId,
        private_data: &[u8],
    ) -> Result<(), Refusal> {
        let hello = Hello::decode(private_data)?;
        let listener = &mut self.listeners[key.index as usize];
        let terms = listener.terms.clone();
        if listener.shaking.len() + listener.ready.len() >= terms.backlog {
            // Peers that stay silent must not keep others out: the oldest makes way.
            let oldest = listener.shaking.pop_front().ok_or(Refusal::BacklogFull)?;
            self.remove(engine, oldest);
        }
        let out_of_resources = |error: crate::Error| {
            crate::log::warn!(%error, "cannot accept a connection");
            Refusal::OutOfResources
        };
        let link_key = self.add(engine, &terms).map_err(out_of_resources)?;
        let link = &mut self.links[link_key.0 as usize];
        link.addresses = engine.cm_addresses(id);
        link.meet(hello, false);
        let answer = link.hello(&mut Around { engine, commons: &mut self.commons });
        if let Err(error) = engine.cm_accept(id, link.main, &answer.encode()) {
            self.remove(engine, link_key);
            return Err(out_of_resources(error));
        }
        let deadline = Instant::now() + terms.handshake_timeout;
        link.phase = Phase::Accepting { listener: key, deadline };
        self.listeners[key.index as usize].shaking.push_back(link_key);
        self.tick_by(engine, deadline);
        Ok(())
    }

    pub(super) fn review_handshake(
        &mut self,
        engine: &mut Engine,
        key: LinkKey,
        listener: ListenerKey,
        deadline: Instant,
    ) {
        let link = &mut self.links[key.0 as usize];
        let established = !link.muted && matches!(engine.connected(link.main), Some(Ok(())));
        if !established && link.failure.is_none() && engine.now() < deadline {
            return;
        }
        let listener = &mut self.listeners[listener.index as usize];
        listener.shaking.retain(|other| *other != key);
        if established {
            crate::log::debug!(peer = ?link.addresses.peer, "accepted a connection");
            link.phase = Phase::Waiting;
            listener.ready.push_back(key);
            engine.notify(&mut listener.waiters);
        } else {
            crate::log::debug!(peer = ?link.addresses.peer, cause = ?link.failure, "a handshake did not finish");
            self.remove(engine, key);
        }
    }
}
