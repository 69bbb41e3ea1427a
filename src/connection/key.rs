//! How a handle reaches its session, under the poller's lock.

use super::{owner::Connections, resources::Env, session::Session};
use crate::{
    Poller,
    poller::{Core, Key},
};

#[derive(Clone, Copy, Debug)]
pub(super) struct SessionKey {
    pub owner: Key<Connections>,
    pub index: u32,
}

impl SessionKey {
    /// Does `work` on the session, and then the poll that it asks for, if any.
    #[inline]
    pub fn call<T>(self, core: &mut Core, work: impl FnOnce(&mut Session, &mut Env<'_>) -> T) -> T {
        let (connections, io) = core.owner(self.owner);
        let (session, mut env) = connections.session(io, self.index);
        let outcome = work(session, &mut env);
        if core.io.wants_poll {
            self.poll(core);
        }
        outcome
    }

    #[inline(never)]
    fn poll(self, core: &mut Core) {
        core.poll();
        let (connections, _) = core.owner(self.owner);
        connections.get(self.index).into_iter().for_each(|session| session.burst.resume());
    }

    /// Lets go of one half with `release`. With both gone, the session winds down by itself.
    pub fn release(self, poller: &Poller, release: fn(&mut Session, &mut Env<'_>)) {
        poller.0.clean_up(|core| {
            self.call(core, |session, env| {
                release(session, env);
                session.lose_handle(env);
            });
            // The last frames leave in the first turn, and most devices flush in the next.
            (0..3).for_each(|_| _ = core.turn());
        });
    }

    /// Ends a session that has no handle.
    pub fn close(self, poller: &Poller) {
        poller.0.clean_up(|core| {
            self.call(core, Session::close);
            (0..2).for_each(|_| _ = core.turn());
        });
    }
}
