use crate::{Poller, info::DeviceEvent, poller::Waiting};
use futures_core::Stream;
use std::{
    pin::Pin,
    task::{Context, Poll},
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
///
/// # Cancel safety
/// Cancelling `next` loses no event.
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct DeviceEvents {
    waiting: Waiting<Poller>,
    cursor: u64,
}

impl DeviceEvents {
    pub(super) fn new(poller: Poller) -> Self {
        let cursor = poller.inspect(|core| core.engine.event_cursor());
        Self { waiting: Waiting::new(poller), cursor }
    }
}

impl Stream for DeviceEvents {
    type Item = DeviceEvent;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<DeviceEvent>> {
        let Self { waiting, cursor } = self.get_mut();
        waiting.poll(cx, |core| match core.engine.next_event(cursor) {
            None => core.engine.check_device().is_err().then_some(None),
            event => Some(event),
        })
    }
}
