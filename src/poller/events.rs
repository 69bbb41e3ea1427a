//! Handing the driver's events to the owners that they concern.

use super::{
    cm::Recipient,
    core::Core,
    owner::QueueEvent,
    table::{Tag, Target},
};
use crate::{
    Error,
    fabric::{CmEvent, CmId, Event},
    info::DeviceEvent,
};

impl Core {
    pub(super) fn notify(&mut self, queue: Tag, event: QueueEvent) {
        if let Some(Target { owner, token }) = self.io.queues.target(queue)
            && let Some(owner) = self.owners.any(owner).filter(|_| !self.is_aborted)
        {
            owner.on_event(&mut self.io, token, event);
        }
    }

    #[cold]
    pub(super) fn handle_events(&mut self) {
        // The completions that came before an event are handled before it.
        self.poll_backlog();
        // A queue is found now, as an earlier event may destroy it and its id may be reused.
        let queues = &self.io.queues;
        let find = |event: Event| match event {
            Event::QueueFailed(id, _) | Event::LastReceiveTaken(id) => (queues.of_pair(id), event),
            Event::SharedQueueFailed(id, _) => (queues.of_shared(id), event),
            _ => (None, event),
        };
        for found in self.io.events.drain(..).map(find).collect::<Vec<_>>() {
            match found {
                (_, Event::Device(event)) => self.handle_device_event(event),
                (_, Event::MemberFailed(member, cause)) => self.fail_member(member, &cause),
                (_, Event::MemberPortDown(member, port)) => self.fail_port(member, port),
                (_, Event::Cm(id, event)) => self.handle_cm_event(id, event),
                (Some(queue), Event::QueueFailed(_, why) | Event::SharedQueueFailed(_, why)) => {
                    self.notify(queue, QueueEvent::Failed(why));
                }
                (Some(queue), Event::LastReceiveTaken(_)) => {
                    self.notify(queue, QueueEvent::LastReceive);
                }
                (None, _) => {}
            }
        }
    }

    fn handle_cm_event(&mut self, id: CmId, event: CmEvent) {
        match self.io.cm().handle(id, event) {
            Some(Recipient::Queue(queue, outcome)) => {
                let connected = |established| QueueEvent::Connected(Some(established));
                self.notify(queue, outcome.map_or_else(QueueEvent::Failed, connected));
            }
            Some(Recipient::Owner(Target { owner, token })) => {
                self.owners
                    .any(owner)
                    .into_iter()
                    .for_each(|it| it.on_request(&mut self.io, token));
            }
            None => {}
        }
    }

    fn handle_device_event(&mut self, event: DeviceEvent) {
        crate::log::info!(?event, "device event");
        match &event {
            DeviceEvent::DeviceFailed(_) if self.io.device_failure.is_some() => return,
            DeviceEvent::DeviceFailed(cause) => {
                self.io.device_failure = Some(cause.clone());
                self.fail_member(0, cause);
            }
            &DeviceEvent::PortDown(port) => self.fail_port(0, port),
            // The port's addresses may have changed.
            DeviceEvent::PortActive(_) | DeviceEvent::PortChanged(_) => {
                self.io.routes = Default::default();
            }
            DeviceEvent::QueuePairFailed(..) | DeviceEvent::Missed(_) => {}
        }
        self.device_events.push(event);
        self.io.waiters.notify(&mut self.device_events.waiters);
    }

    fn fail_member(&mut self, member: u8, cause: &Error) {
        for queue in self.io.queues.on_port(member, None) {
            self.notify(queue, QueueEvent::Failed(cause.clone()));
        }
        for id in self.io.cm().ids_of(member) {
            self.handle_cm_event(id, CmEvent::Failed(cause.clone()));
        }
    }

    /// Left alone, a receive on a fallen port would wait for ever.
    fn fail_port(&mut self, member: u8, port: u8) {
        let cause = self.io.with_member(member, |io| io.port_down(port));
        for queue in self.io.queues.on_port(member, Some(port)) {
            self.notify(queue, QueueEvent::Failed(cause.clone()));
        }
    }
}
