//! What a queue pair's sink has taken is sent, also if the queue pair is dropped or the process exits.

use super::{Agent, AgentKey, Core, Engine, Flow, Linger, Owner, QueueKey, linger};
use std::convert::Infallible;

/// Waits for a queue pair's sends.
struct Drain {
    agent: AgentKey,
    queue: QueueKey,
    linger: Linger,
}

impl Agent for Drain {
    fn run(&mut self, engine: &mut Engine) -> Flow {
        while engine.next_news(self.agent).is_some() {}
        let is_ours = |owner: Owner| owner.agent == self.agent;
        if !engine.queues.get(self.queue).is_some_and(|queue| queue.owner.is_some_and(is_ours)) {
            return Flow::Finished;
        }
        if engine.owes_sink(self.queue)
            && !self.linger.has_expired(engine.sends_retired(self.queue), engine.now())
        {
            engine.wake_agent_by(self.agent, self.linger.deadline);
            return Flow::Continue;
        }
        engine.queues[self.queue].owner = None;
        if engine.queues[self.queue].dropped {
            engine.close_queue(self.queue);
        }
        Flow::Finished
    }

    fn is_lingering(&self, _: &Engine) -> bool {
        true
    }
}

impl Engine {
    pub fn note_sink(&mut self, queue: QueueKey) {
        self.queues[queue].has_sink = true;
    }

    fn owes_sink(&self, key: QueueKey) -> bool {
        let queue = &self.queues[key];
        queue.has_sink && queue.failure().is_none() && !queue.sends.is_idle()
    }
}

impl Core {
    /// Closes a queue pair whose last handle is gone.
    pub fn drop_queue(&mut self, queue: QueueKey) {
        self.engine.queues[queue].dropped = true;
        if self.engine.owes_sink(queue) {
            self.work();
        }
        if !self.drain_sink(queue) {
            self.engine.close_queue(queue);
            // Most devices flush at once, and then the buffers are back before this returns.
            self.engine.reap_backlog();
        }
    }

    pub(super) fn drain_sinks(&mut self) {
        for queue in self.engine.queues.keys_where(|queue| !queue.dropped) {
            self.drain_sink(queue);
        }
    }

    fn drain_sink(&mut self, queue: QueueKey) -> bool {
        self.engine.owes_sink(queue) && {
            let Ok(_) = self.add_agent(|engine, agent| {
                engine.set_owner(queue, Owner { agent, token: 0 });
                engine.wake_agent(agent);
                let linger = Linger::new(linger::DEFAULT_PATIENCE, engine.sends_retired(queue));
                Ok::<_, Infallible>(Drain { agent, queue, linger })
            });
            true
        }
    }
}
