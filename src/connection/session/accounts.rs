//! What a session has sent and received is booked to the path that it is on: when it leaves that, and
//! when somebody asks. No message pays for it.

use super::{
    super::{counters::PathCounters, resources::Env},
    state::Session,
};
use crate::{info::FabricKind, proto::connection::Medium};

impl Session {
    /// Brings its path's counters up to date, and gives them.
    pub fn book<'a>(&mut self, env: &'a mut Env<'_>) -> Option<&'a mut PathCounters> {
        let (account, booked) = self.steering.account.as_mut()?;
        let (path, own) = (&mut env.shared.paths[*account], &self.counters);
        let now = [own.messages_sent, own.bytes_sent, own.messages_received, own.bytes_received];
        let [a, b, c, d] = std::mem::replace(booked, now);
        path.messages_sent += now[0] - a;
        path.bytes_sent += now[1] - b;
        path.messages_received += now[2] - c;
        path.bytes_received += now[3] - d;
        Some(path)
    }

    /// It has taken a path, on which it sends `resent` frames again.
    pub(super) fn open_account(&mut self, env: &mut Env<'_>, medium: Medium, resent: u64) {
        if let Some(old) = self.book(env) {
            old.left += 1;
            self.counters.path_changes += 1;
        }
        let (fabric, device) = match (medium, &self.active) {
            (Medium::Card, Some(path)) => {
                (FabricKind::Verbs, &*env.io.allocator.fabric().member(path.member).info().name)
            }
            (Medium::Shm, _) => (FabricKind::Shm, FabricKind::Shm.name()),
            _ => (FabricKind::Net, FabricKind::Net.name()),
        };
        let paths = &mut env.shared.paths;
        let account = paths.iter().position(|path| path.device == device).unwrap_or_else(|| {
            paths.push(PathCounters::new(fabric, device));
            paths.len() - 1
        });
        let have_cards =
            self.settings.fabrics.and(self.steering.peer_fabrics).has(FabricKind::Verbs);
        let fallbacks = u64::from(fabric == FabricKind::Net && have_cards);
        let (path, own) = (&mut paths[account], &mut self.counters);
        (path.taken, path.fallbacks) = (path.taken + 1, path.fallbacks + fallbacks);
        (own.fallbacks, own.frames_resent) =
            (own.fallbacks + fallbacks, own.frames_resent + resent);
        path.frames_resent += resent;
        self.steering.account.get_or_insert_default().0 = account;
    }
}
