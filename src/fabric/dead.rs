use super::{
    CmAddresses, CmId, Completion, ConnectionManager, Driver, Event, Job, PartlyPosted, Polled,
    Posted, QueueGrant, QueueId, QueueSpec, Ready, ReceiveRequest, ReceiveTarget, SendRequest,
    Service, Sge, SharedQueueId, WorkId,
};
use crate::{
    Error, Result,
    address::{Gid, Lid, Psn, QueuePairAddress},
};
use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

/// Takes the place of a driver that had to be destroyed. Every call fails with the cause.
pub(crate) struct DeadDriver(pub Error);

macro_rules! failing {
    ($(fn $name:ident($($argument:ty),*) -> $output:ty;)*) => {$(
        fn $name(&mut self, $(_: $argument),*) -> Result<$output> {
            Err(self.0.clone())
        }
    )*};
}

impl Driver for DeadDriver {
    failing! {
        fn create_queue(&QueueSpec) -> (QueueId, QueueGrant);
        fn connect(QueueId, &QueuePairAddress) -> Option<Job>;
        fn stop_queue(QueueId) -> ();
        fn reset_queue(QueueId, Psn) -> QueuePairAddress;
        fn destroy_queue(QueueId) -> ();
        fn create_shared_queue(usize, usize) -> SharedQueueId;
        fn destroy_shared_queue(SharedQueueId) -> ();
        fn attach(QueueId, Gid, Lid) -> ();
        fn detach(QueueId, Gid, Lid) -> ();
    }

    unsafe fn post_sends(
        &mut self,
        _: QueueId,
        _: WorkId,
        _: &[SendRequest],
        _: &[Sge],
    ) -> Result<Posted, PartlyPosted> {
        Err((0, self.0.clone()))
    }

    unsafe fn post_receives(
        &mut self,
        _: ReceiveTarget,
        _: &[ReceiveRequest],
    ) -> Result<(), PartlyPosted> {
        Err((0, self.0.clone()))
    }

    unsafe fn post_scatter(&mut self, _: QueueId, _: WorkId, _: &[Sge]) -> Result<()> {
        Err(self.0.clone())
    }

    fn poll(&mut self, _: &mut [Completion], _: &mut Vec<Event>) -> Polled {
        Polled::default()
    }

    fn arm(&mut self) -> Result<()> {
        Ok(())
    }

    fn service(&mut self, _: &[Ready], _: Instant, _: &mut Vec<Event>) {}

    fn deadline(&self) -> Option<Instant> {
        None
    }
}

impl ConnectionManager for DeadDriver {
    failing! {
        fn cm_listen(SocketAddr, Service, usize) -> CmId;
        fn cm_resolve(SocketAddr, Service, Duration) -> CmId;
        fn cm_connect(CmId, Option<QueueId>, &[u8]) -> ();
        fn cm_accept(CmId, QueueId, &[u8]) -> ();
        fn cm_reject(CmId, &[u8]) -> ();
        fn cm_join(IpAddr, bool, Duration) -> CmId;
    }

    fn cm_addresses(&self, _: CmId) -> CmAddresses {
        CmAddresses::default()
    }

    fn cm_close(&mut self, _: CmId) {}
}
