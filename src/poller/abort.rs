//! Failing a whole poller after our own code has unwound under its lock.
//!
//! Its state may be half updated, so nothing here follows a list or trusts a count.

use super::{Core, Engine, operations::Stage, queue::State};
use crate::{Error, ErrorKind, fabric::DeadDriver, info::DeviceEvent};

impl Core {
    #[cold]
    pub(super) fn abort(&mut self) {
        let cause = Error::new(
            ErrorKind::DeviceFailed,
            "the poller has stopped after a panic inside verbline. Open the device again, and \
             please report the panic's message",
        );
        self.engine.abort(&cause);
        self.agents.iter_mut().flatten().for_each(|agent| agent.abort(&cause));
    }
}

impl Engine {
    /// Why the poller as a whole has failed. Its agents then never run again.
    #[inline]
    pub fn aborted(&self) -> Option<&Error> {
        self.device_failure.as_ref().filter(|_| self.is_aborted)
    }

    fn abort(&mut self, cause: &Error) {
        // Once the driver is gone nothing touches posted memory, so that can be given back.
        self.driver.abort();
        self.driver = Box::new(DeadDriver(cause.clone()));
        (self.device_failure, self.is_aborted) = (Some(cause.clone()), true);
        self.timers.clear();
        self.doorbells_due.clear();
        self.refills_due.clear();
        self.starved.clear();
        self.connecting.clear();
        self.events.clear();
        self.agenda.clear();
        let lone = self.queues.iter_mut().map(|queue| {
            (queue.state, queue.id) = (State::Stopped(cause.clone()), None);
            queue.inbox.entries.truncate(0);
            queue.inbox.arrived = 0;
            queue.sends.abort()
        });
        for operation in lone.chain(self.operations.iter_mut()) {
            match operation.stage {
                Stage::Detached => operation.clear(),
                Stage::Running => {
                    (operation.stage, operation.error) = (Stage::Done, Some(cause.clone()))
                }
                Stage::Done | Stage::Vacant => {}
            }
        }
        self.meetings.clear();
        self.log.push(DeviceEvent::DeviceFailed(cause.clone()));
        self.waiters.end_parking();
        self.waiters.wake_everyone();
    }
}
