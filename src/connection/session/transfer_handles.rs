//! What the handles of leases and transfers ask of a session.

use super::{
    super::{
        path::Rail,
        resources::Env,
        transfer::{JobId, Order, Outcome},
    },
    state::Session,
};
use crate::{
    Error, ErrorKind, Result,
    fabric::Access,
    memory::Claim,
    proto::{
        connection::Secret,
        transfer::{LeaseId, Ticket},
    },
};
use std::ops::Range;

impl Session {
    /// What tickets call this end, or else the peer. It tells nothing of either secret.
    fn lender(&self, is_own: bool) -> u64 {
        let word = |secret: Secret| (u128::from_le_bytes(secret) >> 64) as u64;
        let has_dialled = self.steering.has_dialled() == is_own;
        word(self.steering.secret) ^ word(self.steering.peer_secret) ^ u64::from(has_dialled)
    }

    /// The new lease is a handle of the session.
    pub fn lend(&mut self, claim: Claim, range: Range<u64>, access: Access) -> Result<Ticket> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let (len, is_on_device) = (range.end - range.start, claim.memory.is_on_device);
        let lease = self.transfers().0.lend(claim, range, access);
        self.add_handle();
        Ok(Ticket { lender: self.lender(true), lease, len, access, is_on_device })
    }

    pub fn revoke(&mut self, env: &mut Env<'_>, lease: LeaseId) {
        let Some(transfers) = &mut self.transfers else { return };
        transfers.revoke(env.io, lease);
        if transfers.has_records() || transfers.has_rails() {
            self.progress(env, false);
        }
    }

    /// Whether nothing can reach a lease any more. If not, the future that is being polled waits.
    pub fn is_reclaimed(&mut self, env: &mut Env<'_>, lease: LeaseId) -> bool {
        self.transfers.as_mut().is_none_or(|transfers| transfers.is_reclaimed(env.io, lease))
    }

    pub fn start_transfer(
        &mut self,
        env: &mut Env<'_>,
        lender: u64,
        order: Order,
        claim: Claim,
    ) -> Result<JobId> {
        self.failure.clone().map_or(Ok(()), Err)?;
        if lender != self.lender(false) {
            let message = "the ticket is not from this connection's peer: a lease is open only to the \
                           other end of the connection that it was lent on";
            return Err(Error::new(ErrorKind::RemoteAccess, message));
        }
        let job = self.transfers().0.start(order, claim);
        self.progress(env, false);
        Ok(job)
    }

    pub fn stop_transfer(&mut self, env: &mut Env<'_>, job: JobId, cause: Error) {
        let Some(transfers) = &mut self.transfers else { return };
        transfers.stop(job, cause);
        self.progress(env, false);
    }

    /// Stops one whose outcome nobody wants.
    pub fn abandon_transfer(&mut self, env: &mut Env<'_>, job: JobId, cause: Error) {
        let Some(transfers) = &mut self.transfers else { return };
        transfers.abandon(job, cause);
        self.progress(env, false);
    }

    /// Without one, the future that is being polled waits.
    pub fn transfer_outcome(&mut self, env: &mut Env<'_>, job: JobId) -> Option<Outcome> {
        let (transfers, _) = self.transfers();
        match transfers.has_job(job) {
            true => transfers.take_outcome(env.io, job),
            // The poller has been aborted.
            false => self.failure.clone().map(Outcome::Lost),
        }
    }

    /// The next notification, or `None` at the end. Without an outcome, the future that is being polled waits.
    pub fn notification(&mut self, env: &mut Env<'_>) -> Option<Result<Option<u64>>> {
        let (transfers, _) = self.transfers();
        if let Some(value) = transfers.take_notification(env.io) {
            if transfers.has_records() {
                self.run_soon(env);
            }
            return Some(Ok(Some(value)));
        }
        let failure = self.failure.clone()?;
        Some(if self.receiver.has_finished() { Ok(None) } else { Err(failure) })
    }

    pub fn rails(&self, env: &Env<'_>) -> Vec<Rail> {
        self.transfers.as_ref().map_or_else(Vec::new, |transfers| transfers.describe_rails(env.io))
    }
}
