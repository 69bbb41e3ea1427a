//! Protocols run inside the poller's turn, so that acks, credits and timers go on whichever futures
//! are polled, and while the program computes.

use super::{Core, Engine, timers::Alarm};
use slab::Slab;
use std::{any::Any, collections::VecDeque, time::Instant};

/// A protocol's state, kept under the poller's lock.
///
/// It must hold no `Poller`, `Pool` or `Device`, which would keep the poller alive for ever.
pub(crate) trait Agent: Any + Send {
    /// Does a bounded amount of work. It is called in the turn after one of its queues had news
    /// ([`Engine::next_news`]), its time came, or it was woken.
    fn run(&mut self, engine: &mut Engine) -> Flow;

    /// Whether it is delivering what was accepted through a handle that is gone. That ends within
    /// a [bounded time](super::Linger).
    fn is_lingering(&self, _: &Engine) -> bool {
        false
    }

    /// The process is exiting: it is to linger as if all its handles were dropped.
    fn begin_exit(&mut self, _: &mut Engine) {}

    /// The poller has failed. From now on every call gives `cause`, whatever state it was left in.
    fn abort(&mut self, _cause: &crate::Error) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    Continue,
    /// The agent is dropped. It has closed what it owned.
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AgentKey(usize);

/// The agent that hears of a queue's or a listener's news, and its own name for the source.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner {
    pub agent: AgentKey,
    pub token: u32,
}

#[derive(Default)]
struct Entry {
    ready: bool,
    wants_notice: bool,
    due: Option<Instant>,
    news: VecDeque<u32>,
}

/// Which agents are to run, and why.
#[derive(Default)]
pub(super) struct Agenda {
    entries: Slab<Entry>,
    ready: VecDeque<AgentKey>,
}

impl Agenda {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ready.is_empty()
    }

    #[inline]
    fn wake(&mut self, agent: AgentKey) {
        if let Some(entry) = self.entries.get_mut(agent.0)
            && !std::mem::replace(&mut entry.ready, true)
        {
            self.ready.push_back(agent);
        }
    }

    #[inline(always)]
    pub fn tell(&mut self, owner: Option<Owner>) {
        if let Some(owner) = owner {
            self.tell_owner(owner);
        }
    }

    #[inline(never)]
    fn tell_owner(&mut self, Owner { agent, token }: Owner) {
        if let Some(entry) = self.entries.get_mut(agent.0) {
            if entry.news.back() != Some(&token) {
                entry.news.push_back(token);
            }
            self.wake(agent);
        }
    }

    pub fn clear(&mut self) {
        self.ready.clear();
    }

    pub fn is_due_at(&self, agent: AgentKey, at: Instant) -> bool {
        self.entries.get(agent.0).is_some_and(|entry| entry.due == Some(at))
    }

    pub fn ring(&mut self, agent: AgentKey, at: Instant) {
        if self.is_due_at(agent, at) {
            self.entries[agent.0].due = None;
            self.wake(agent);
        }
    }

    pub fn pass_on_notice(&mut self) {
        for (key, entry) in &mut self.entries {
            if std::mem::take(&mut entry.wants_notice) && !std::mem::replace(&mut entry.ready, true)
            {
                self.ready.push_back(AgentKey(key));
            }
        }
    }
}

impl Engine {
    /// Runs the agent in the next turn. The poller does not sleep before that.
    #[inline]
    pub fn wake_agent(&mut self, agent: AgentKey) {
        self.agenda.wake(agent);
    }

    /// Runs the agent no later than `at`. Only the earliest wish is kept, so the agent repeats a
    /// later one each time that it runs.
    #[inline]
    pub fn wake_agent_by(&mut self, agent: AgentKey, at: Instant) {
        let due = &mut self.agenda.entries[agent.0].due;
        if due.is_none_or(|due| at < due) {
            *due = Some(at);
            self.set_alarm(at, Alarm::Agent(agent));
        }
    }

    /// Runs the agent once when memory has come back to a spent pool, or an offloaded job is done.
    pub fn wake_agent_on_notice(&mut self, agent: AgentKey) {
        self.agenda.entries[agent.0].wants_notice = true;
    }

    /// Whether the notice that the agent asked for is still to come.
    #[inline]
    pub fn awaits_notice(&self, agent: AgentKey) -> bool {
        self.agenda.entries[agent.0].wants_notice
    }

    /// The next [`Owner::token`] with news. Tokens may repeat, or be of something since closed.
    #[inline]
    pub fn next_news(&mut self, agent: AgentKey) -> Option<u32> {
        self.agenda.entries[agent.0].news.pop_front()
    }
}

impl Core {
    /// Adds the agent that `make` builds, unless that fails.
    pub fn add_agent<A: Agent, E>(
        &mut self,
        make: impl FnOnce(&mut Engine, AgentKey) -> Result<A, E>,
    ) -> Result<AgentKey, E> {
        let key = AgentKey(self.engine.agenda.entries.insert(Entry::default()));
        let agent = make(&mut self.engine, key).inspect_err(|_| self.forget_agent(key))?;
        if self.agents.len() <= key.0 {
            self.agents.resize_with(key.0 + 1, || None);
        }
        self.agents[key.0] = Some(Box::new(agent));
        Ok(key)
    }

    /// The first agent of type `A`, for those of which a poller has one.
    pub fn find_agent<A: Agent>(&self) -> Option<AgentKey> {
        let is_wanted = |agent: &dyn Any| agent.is::<A>();
        self.agents
            .iter()
            .position(|agent| agent.as_deref().is_some_and(|a| is_wanted(a)))
            .map(AgentKey)
    }

    /// An agent and the engine together.
    ///
    /// # Panics
    /// If the agent has finished: it must outlive the handles that have its key.
    #[inline]
    pub fn agent<A: Agent>(&mut self, key: AgentKey) -> (&mut A, &mut Engine) {
        let agent = self.agents[key.0].as_deref_mut().map(|agent| agent as &mut dyn Any);
        (agent.and_then(|agent| agent.downcast_mut()).expect("a live agent"), &mut self.engine)
    }

    pub(super) fn is_lingering(&self) -> bool {
        !self.engine.is_aborted
            && self.agents.iter().flatten().any(|agent| agent.is_lingering(&self.engine))
    }

    pub(super) fn begin_exit(&mut self) {
        if !self.engine.is_aborted {
            self.agents.iter_mut().flatten().for_each(|agent| agent.begin_exit(&mut self.engine));
            self.drain_sinks();
        }
    }

    /// Runs each agent that is ready now, once.
    pub(super) fn run_agents(&mut self) {
        for _ in 0..self.engine.agenda.ready.len() {
            let Some(key) = self.engine.agenda.ready.pop_front() else { return };
            self.engine.agenda.entries[key.0].ready = false;
            let Some(agent) = &mut self.agents[key.0] else { continue };
            if !self.engine.is_aborted && agent.run(&mut self.engine) == Flow::Finished {
                self.agents[key.0] = None;
                self.forget_agent(key);
            }
        }
    }

    fn forget_agent(&mut self, key: AgentKey) {
        self.engine.agenda.entries.remove(key.0);
        self.engine.agenda.ready.retain(|&ready| ready != key);
    }
}
