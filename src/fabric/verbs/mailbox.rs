//! The queues in which a context's asynchronous events wait for each of its drivers.

use crate::{Error, ErrorKind, fabric::Selector, info::DeviceEvent, sync::Mutex};
use slab::Slab;
use std::{
    ffi::c_void,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

/// The most port events that wait for a driver that is not serviced.
pub(super) const MAX_UNREAD: usize = 256;

/// Names a queue in its events: a serial number, and below it the mailbox of its driver.
///
/// It is a number and not a pointer, because mail can outlive its queue, and because queues that a
/// user makes through the raw handles carry anything in this place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tag(pub usize);

impl Tag {
    pub const MAILBOX_BITS: u32 = 16;

    pub fn as_context(self) -> *mut c_void {
        std::ptr::without_provenance_mut(self.0)
    }

    fn mailbox(self) -> usize {
        self.0 % (1 << Self::MAILBOX_BITS)
    }
}

pub(super) enum Notice {
    Device(DeviceEvent),
    QueuePairFailed(Tag, ErrorKind, &'static str),
    /// A completion queue or a shared receive queue, which takes its queue pairs with it.
    SupportFailed(Tag, &'static str),
    LastReceiveTaken(Tag),
}

#[derive(Default)]
pub(super) struct Notices(pub Mutex<Mailboxes>);

#[derive(Default)]
pub(super) struct Mailboxes {
    pub by_driver: Slab<Mailbox>,
    pub failure: Option<Error>,
}

pub(super) struct Mailbox {
    pub notices: Vec<Notice>,
    pub missed: u64,
    pub has_mail: Arc<AtomicBool>,
    pub selector: Arc<Selector>,
}

impl Notices {
    /// Why the device is gone for good, if it is.
    pub fn failure(&self) -> Option<Error> {
        self.0.lock().failure.clone()
    }
}

impl Mailbox {
    fn deliver(&mut self, notice: Notice) {
        self.notices.push(notice);
        if !self.has_mail.swap(true, Ordering::AcqRel) {
            self.selector.ring();
        }
    }
}

impl Mailboxes {
    pub fn deliver(&mut self, notice: Notice) {
        match notice {
            Notice::Device(event) => {
                for (_, mailbox) in &mut self.by_driver {
                    if mailbox.notices.len() < MAX_UNREAD {
                        mailbox.deliver(Notice::Device(event.clone()));
                    } else {
                        mailbox.missed += 1;
                    }
                }
            }
            Notice::QueuePairFailed(tag, ..)
            | Notice::SupportFailed(tag, _)
            | Notice::LastReceiveTaken(tag) => {
                if let Some(mailbox) = self.by_driver.get_mut(tag.mailbox()) {
                    mailbox.deliver(notice);
                }
            }
        }
    }

    pub fn fail(&mut self, device: &str, reason: &str) {
        if self.failure.is_none() {
            let message =
                format!("{device} {reason}. Drop what was made from it, and open it anew");
            let error = self.failure.insert(Error::new(ErrorKind::DeviceFailed, message));
            for (_, mailbox) in &mut self.by_driver {
                mailbox.deliver(Notice::Device(DeviceEvent::DeviceFailed(error.clone())));
            }
        }
    }
}
