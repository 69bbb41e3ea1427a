use crate::{
    Poller,
    info::DeviceEvent,
    poller::{PollerRef, Waiting},
};
use futures_core::{FusedStream, Stream};
use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

/// The events of a device, from [`Device::events`](super::Device::events). Each stream gets all.
/// It ends after [`DeviceEvent::DeviceFailed`].
///
/// ```no_run
/// # futures::executor::block_on(async {
/// use futures::StreamExt;
/// let mut events = verbline::Device::open_default()?.events();
/// while let Some(event) = events.next().await {
///     println!("{event:?}");
/// }
/// # Ok::<(), verbline::Error>(()) }).unwrap();
/// ```
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct DeviceEvents {
    waiting: Waiting<Arc<PollerRef>>,
    cursor: u64,
    ended: bool,
}

impl DeviceEvents {
    pub(super) fn new(poller: &Poller) -> Self {
        let cursor = poller.0.inspect(|core| core.device_events.cursor());
        Self { waiting: Waiting::in_background(poller.0.clone()), cursor, ended: false }
    }
}

impl Stream for DeviceEvents {
    type Item = DeviceEvent;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<DeviceEvent>> {
        let Self { waiting, cursor, ended } = self.get_mut();
        let next = ready!(waiting.poll(cx, |core| {
            core.io.waiters.register(&mut core.device_events.waiters);
            let event = core.device_events.next(cursor, DeviceEvent::Missed);
            (event.is_some() || core.io.check_device().is_err()).then_some(event)
        }));
        *ended = next.is_none();
        Poll::Ready(next)
    }
}

impl FusedStream for DeviceEvents {
    fn is_terminated(&self) -> bool {
        self.ended
    }
}
