//! The agent that runs all connections and listeners of one poller, under its lock.

mod accepting;
mod commons;
mod ending;
mod inbox;
mod lane;
mod link;
mod outbox;
mod stock;

pub(super) use accepting::ListenerKey;
pub(super) use commons::Around;
pub(super) use ending::Mark;
pub(super) use link::{Link, Terms};
pub(super) use outbox::Copied;

use crate::{
    Poller, Result,
    poller::{Agent, AgentKey, Core, Engine, Flow},
};
use accepting::Listening;
use commons::Commons;
use link::Phase;
use slab::Slab;
use std::{convert::Infallible, time::Instant};

/// Also the token under which the engine reports a link's news.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LinkKey(u32);

pub(super) struct Hub {
    links: Slab<Box<Link>>,
    listeners: Slab<Listening>,
    commons: Commons,
    next_tick: Option<Instant>,
    /// Swapped with the list of due links, so that neither allocates.
    running: Vec<LinkKey>,
}

/// Where a handle finds its link.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    hub: AgentKey,
    link: LinkKey,
}

impl Place {
    #[inline]
    pub fn find(self, core: &mut Core) -> (&mut Link, Around<'_>) {
        let (hub, engine) = core.agent::<Hub>(self.hub);
        (&mut hub.links[self.link.0 as usize], Around { engine, commons: &mut hub.commons })
    }

    /// Does `work` on the link, and then the turn that it asks for, if any.
    #[inline]
    pub fn drive<T>(
        self,
        core: &mut Core,
        work: impl FnOnce(&mut Link, &mut Around<'_>) -> T,
    ) -> T {
        let (link, mut around) = self.find(core);
        let outcome = work(link, &mut around);
        if link.wants_turn {
            self.turn(core);
        }
        outcome
    }

    /// Like [`Self::drive`], for an attempt. One that fails is made again after its turn, which may
    /// have brought what it waits for.
    #[inline]
    pub fn drive_until<T>(
        self,
        core: &mut Core,
        mut attempt: impl FnMut(&mut Link, &mut Around<'_>) -> Option<T>,
    ) -> Option<T> {
        loop {
            let (link, mut around) = self.find(core);
            let outcome = attempt(link, &mut around);
            if !link.wants_turn {
                return outcome;
            }
            self.turn(core);
            if outcome.is_some() {
                return outcome;
            }
        }
    }

    fn turn(self, core: &mut Core) {
        core.turn();
        self.find(core).0.end_own_turn();
    }

    /// Lets go of a half of the link with `release`. With both gone, it winds down by itself.
    pub fn release(self, poller: &Poller, release: fn(&mut Link, &mut Around<'_>)) {
        let Some(mut core) = poller.lock_to_drop() else { return };
        let (link, mut around) = self.find(&mut core);
        release(link, &mut around);
        link.lose_handle(around.engine);
        link.wake(&mut around);
        // The first stages and posts the last frames, and a fabric may send them only in the second.
        core.turn();
        core.turn();
    }

    /// Destroys a link that no handle has seen.
    pub fn abort(self, core: &mut Core) {
        let (hub, engine) = core.agent::<Hub>(self.hub);
        hub.remove(engine, self.link);
    }
}

impl Hub {
    /// The poller's hub, which is made on first use and stays.
    fn of(core: &mut Core) -> AgentKey {
        core.find_agent::<Self>().unwrap_or_else(|| {
            let Ok(key) = core.add_agent(|engine, key| {
                Ok::<_, Infallible>(Self {
                    links: Slab::new(),
                    listeners: Slab::new(),
                    commons: Commons::new(key, engine.allocator().limit()),
                    next_tick: None,
                    running: Vec::new(),
                })
            });
            key
        })
    }

    /// Makes a link for the caller to connect, and then [open](Link::open) or [abort](Place::abort).
    pub fn dial(core: &mut Core, terms: &Terms) -> Result<Place> {
        let key = Self::of(core);
        let (hub, engine) = core.agent::<Self>(key);
        Ok(Place { hub: key, link: hub.add(engine, terms)? })
    }

    fn add(&mut self, engine: &mut Engine, terms: &Terms) -> Result<LinkKey> {
        let key = LinkKey(self.links.vacant_key() as u32);
        let link = Link::new(key, terms, &mut Around { engine, commons: &mut self.commons })?;
        self.tick_by(engine, link.next_tick);
        self.links.insert(Box::new(link));
        Ok(key)
    }

    fn remove(&mut self, engine: &mut Engine, key: LinkKey) {
        let link = self.links.remove(key.0 as usize);
        link.destroy(&mut Around { engine, commons: &mut self.commons });
    }

    #[inline]
    fn run_link(&mut self, engine: &mut Engine, key: LinkKey) {
        let Some(link) = self.links.get_mut(key.0 as usize) else { return };
        link.run(&mut Around { engine, commons: &mut self.commons });
        if link.phase != Phase::Held || link.ending.linger.is_some() {
            self.review(engine, key);
        }
    }

    /// Looks after a link that has no handle, or whose process is exiting.
    #[cold]
    fn review(&mut self, engine: &mut Engine, key: LinkKey) {
        let link = &mut self.links[key.0 as usize];
        if let Some(deadline) =
            link.check_linger(&mut Around { engine, commons: &mut self.commons })
        {
            self.tick_by(engine, deadline);
        }
        let link = &self.links[key.0 as usize];
        match link.phase {
            Phase::Accepting { listener, deadline } => {
                self.review_handshake(engine, key, listener, deadline)
            }
            Phase::Lingering if link.is_spent(engine) => self.remove(engine, key),
            _ => {}
        }
    }

    fn tick_by(&mut self, engine: &mut Engine, at: Instant) {
        let at = self.next_tick.map_or(at, |next| next.min(at));
        self.next_tick = Some(at);
        engine.wake_agent_by(self.commons.agent, at);
    }

    #[cold]
    fn tick(&mut self, engine: &mut Engine) {
        if !self.commons.starved.is_empty() {
            let (connections, pool) = (self.commons.starved.len(), engine.allocator().usage());
            crate::log::debug!(connections, ?pool, "connections wait for the pool");
        }
        // The system may have memory again although no buffer came back.
        self.feed_starved();
        self.next_tick = None;
        let around = &mut Around { engine, commons: &mut self.commons };
        if let Some(next) = self.links.iter_mut().map(|(_, link)| link.tick(around)).min() {
            self.tick_by(engine, next);
        }
    }

    #[cold]
    fn feed_starved(&mut self) {
        self.commons.dry = false;
        for key in self.commons.starved.drain(..) {
            if let Some(link) = self.links.get_mut(key.0 as usize) {
                link.starved = false;
                self.commons.due.push(key);
            }
        }
    }
}

impl Agent for Hub {
    fn run(&mut self, engine: &mut Engine) -> Flow {
        let agent = self.commons.agent;
        if self.commons.dry && !engine.awaits_notice(agent) {
            self.feed_starved();
        }
        if self.next_tick.is_some_and(|at| engine.now() >= at) {
            self.tick(engine);
        }
        std::mem::swap(&mut self.running, &mut self.commons.due);
        while let Some(token) = engine.next_news(agent) {
            match ListenerKey::of_token(token) {
                Some(listener) => self.answer_requests(engine, listener),
                None => self.run_link(engine, LinkKey(token)),
            }
        }
        for index in 0..self.running.len() {
            let key = self.running[index];
            if let Some(link) = self.links.get_mut(key.0 as usize) {
                link.due = false;
                self.run_link(engine, key);
            }
        }
        self.running.clear();
        self.commons.refill_shared(engine);
        Flow::Continue
    }

    fn is_lingering(&self, engine: &Engine) -> bool {
        self.links.iter().any(|(_, link)| link.ending.linger.is_some() && !link.is_spent(engine))
    }

    fn begin_exit(&mut self, engine: &mut Engine) {
        let around = &mut Around { engine, commons: &mut self.commons };
        self.links.iter_mut().for_each(|(_, link)| link.begin_exit(around));
    }

    fn abort(&mut self, cause: &crate::Error) {
        self.links.iter_mut().for_each(|(_, link)| link.abort(cause));
        self.listeners.iter_mut().for_each(|(_, listener)| listener.abort(cause));
    }
}
