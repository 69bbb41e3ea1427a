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

#[cfg(test)]
mod tests {
    use crate::{Device, ErrorKind, Wait, queue::Rc};
    use futures::{FutureExt, StreamExt, executor::block_on, future::LocalBoxFuture};
    use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

    #[test]
    fn a_panic_under_the_lock_ends_every_operation_with_an_error_and_tells_the_peers() {
        for name in ["shm", "net"] {
            block_on(panic_with_work_in_flight(name)).unwrap();
        }
    }

    async fn panic_with_work_in_flight(name: &str) -> crate::Result<()> {
        let open = || Device::builder().name(name).wait(Wait::Sleep).pool_limit(8 << 20).open();
        let (device, other) = (open()?, open()?);
        let (pair, far) = (device.queue_pair::<Rc>().build()?, other.queue_pair::<Rc>().build()?);
        futures::try_join!(async { pair.connect(&far.address()).await }, async {
            far.connect(&pair.address()).await
        })?;
        let listener = device.listen("127.0.0.1:0").await?;
        let (client, server) =
            futures::try_join!(other.connect(listener.local_addr()), listener.accept())?;
        let (endpoint, absent) = (device.endpoint().build()?, other.endpoint().build()?);
        let peer = endpoint.peer(absent.address())?;
        endpoint.send_copy(peer, 1, &[1; 64 << 10]).await?;
        let mut events = device.events();

        let buffer = || device.pool().try_alloc(64);
        let (first, second, third) = (buffer()?, buffer()?, buffer()?);
        fn kind<'a, T, E: Into<crate::Error>>(
            call: impl Future<Output = Result<T, E>> + 'a,
        ) -> LocalBoxFuture<'a, Option<ErrorKind>> {
            call.map(|outcome| outcome.err().map(|error| error.into().kind())).boxed_local()
        }
        let mut calls = futures::future::join_all([
            kind(pair.send(first)),
            kind(pair.send(second)),
            kind(pair.recv_into(third)),
            kind(pair.flush()),
            kind(listener.accept()),
            kind(server.recv()),
            kind(endpoint.recv(1)),
            kind(endpoint.flush(peer)),
        ]);
        assert!(futures::poll!(&mut calls).is_pending());

        let unwound = catch_unwind(AssertUnwindSafe(|| {
            let _core = device.poller().lock();
            resume_unwind(Box::new(()))
        }));
        assert!(unwound.is_err());

        let later = [
            kind(server.send_copy(b"late")),
            kind(server.shutdown()),
            kind(endpoint.send_copy(peer, 1, b"late")),
            kind(endpoint.close()),
            kind(pair.send(())),
            kind(pair.reset()),
            kind(device.connect("127.0.0.1:1")),
        ];
        let outcomes = [calls.await, futures::future::join_all(later).await].concat();
        assert_eq!(outcomes, [Some(ErrorKind::DeviceFailed); 15]);
        assert!(matches!(events.next().await, Some(crate::info::DeviceEvent::DeviceFailed(_))));
        assert_eq!(client.recv().await.unwrap_err().kind(), ErrorKind::PeerLost);
        Ok(())
    }
}
