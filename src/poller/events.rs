//! What the driver reports apart from completions, and the log that event streams read.

use super::{Engine, QueueKey};
use crate::{
    Error, ErrorKind, Result,
    fabric::{Event, QueueId},
    info::DeviceEvent,
};

pub(super) const EVENTS_KEPT: usize = 256;

impl Engine {
    /// The place of the next event, where a new stream starts.
    pub fn event_cursor(&self) -> u64 {
        self.log.cursor()
    }

    /// The event at `cursor`. If there is none yet, the future that is parking waits for it.
    pub fn next_event(&mut self, cursor: &mut u64) -> Option<DeviceEvent> {
        self.waiters.enlist(&mut self.log.waiters);
        self.log.next(cursor, DeviceEvent::Missed)
    }

    /// Fails if the device has.
    pub fn check_device(&self) -> Result<()> {
        self.device_failure.clone().map_or(Ok(()), Err)
    }

    #[cold]
    pub(super) fn handle_events(&mut self) {
        // The completions that came before an event are handled before it.
        self.reap_backlog();
        for event in std::mem::take(&mut self.events) {
            match event {
                Event::Device(event) => self.handle_device_event(event),
                Event::QueueFailed(id, cause) => {
                    self.queue_with(id).into_iter().for_each(|key| self.fail(key, cause.clone()));
                }
                Event::SharedQueueFailed(id, cause) => self.fail_shared(id, cause),
                Event::LastReceiveTaken(id) => {
                    self.queue_with(id).into_iter().for_each(|key| self.note_last_receive(key));
                }
                Event::Cm(id, event) => self.handle_cm_event(id, event),
            }
        }
    }

    fn queue_with(&self, id: QueueId) -> Option<QueueKey> {
        self.queues.keys_where(|queue| queue.id == Some(id)).pop()
    }

    pub(super) fn port_down(&self, port: u8) -> Error {
        let device = &self.allocator.fabric().info().name;
        Error::new(ErrorKind::PortDown, format!("port {port} of {device} went down"))
    }

    fn handle_device_event(&mut self, event: DeviceEvent) {
        crate::log::info!(?event, "device event");
        match &event {
            DeviceEvent::DeviceFailed(_) if self.device_failure.is_some() => return,
            DeviceEvent::DeviceFailed(cause) => {
                self.device_failure = Some(cause.clone());
                self.queues
                    .keys_where(|_| true)
                    .into_iter()
                    .for_each(|key| self.fail(key, cause.clone()));
                self.fail_meetings(cause);
                self.wake_shared_readers();
            }
            // Left alone, a receive on a fallen port would wait for ever.
            DeviceEvent::PortDown(port) => {
                let cause = self.port_down(*port);
                let touched = self.queues.keys_where(|queue| queue.port == *port);
                touched.into_iter().for_each(|key| self.fail(key, cause.clone()));
            }
            DeviceEvent::PortActive(_) | DeviceEvent::PortChanged(_) => self.routes.clear(),
            DeviceEvent::QueuePairFailed(..) | DeviceEvent::Missed(_) => {}
        }
        self.log.push(event);
        self.waiters.notify(&mut self.log.waiters);
    }
}
