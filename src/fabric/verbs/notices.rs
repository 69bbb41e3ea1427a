//! Asynchronous events. They belong to the context, which several drivers share, so whichever
//! reads one acknowledges it and mails it to those concerned.

use super::{
    context::Context,
    handle::{check, is_empty},
    mailbox::{Mailbox, Notice, Tag},
    sys::{ibv_ack_async_event, ibv_async_event, ibv_event_type as Type, ibv_get_async_event},
};
use crate::{Error, ErrorKind, fabric::Selector, info::DeviceEvent};
use std::{
    mem::MaybeUninit,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

impl Context {
    /// Tells every driver, once, that the device is gone. `reason` follows its name.
    pub fn fail(&self, reason: &str) {
        self.notices.0.lock().fail(&self.name, reason);
    }

    fn note_port(&self, notice: &Notice) {
        match *notice {
            Notice::Device(DeviceEvent::PortDown(port)) => self.note_change(port, true),
            Notice::Device(DeviceEvent::PortActive(port) | DeviceEvent::PortChanged(port)) => {
                self.note_change(port, false);
            }
            _ => {}
        }
    }

    /// Mails the events that are waiting. When it returns, so are those that others were reading.
    pub fn read_events(&self) {
        if self.event_fd().is_none() || self.handle.is_inherited() {
            return;
        }
        let mut mailboxes = self.notices.0.lock();
        loop {
            let mut space = MaybeUninit::<ibv_async_event>::zeroed();
            let event = space.as_mut_ptr();
            // SAFETY: the context is live.
            match check(unsafe { ibv_get_async_event(self.handle.as_ptr(), event) }) {
                Ok(()) => {}
                Err(cause) if is_empty(&cause) => return,
                Err(cause) => return mailboxes.fail(&self.name, &format!("was removed ({cause})")),
            }
            // SAFETY: the event has just been read, and is acknowledged after its last use.
            unsafe {
                match interpret(event) {
                    Interpreted::Notice(notice) => {
                        self.note_port(&notice);
                        mailboxes.deliver(notice);
                    }
                    Interpreted::Fatal => mailboxes.fail(&self.name, "has failed, or was removed"),
                    Interpreted::Nothing => {}
                }
                ibv_ack_async_event(event);
            }
        }
    }
}

enum Interpreted {
    Notice(Notice),
    Fatal,
    Nothing,
}

/// # Safety
/// `event` has been read and not yet acknowledged, which keeps the object that it names alive.
unsafe fn interpret(event: *const ibv_async_event) -> Interpreted {
    // SAFETY: the type is read as an integer, because newer libraries have more than the enum.
    let (code, element) =
        unsafe { (*(&raw const (*event).event_type).cast::<u32>(), &(*event).element) };
    let is = |known: Type| code == known as u32;
    // SAFETY: each of these is called only for the types whose element is of that kind.
    let (port, queue_pair, completions, shared) = unsafe {
        (
            || element.port_num as u8,
            || Tag((*element.qp).qp_context.addr()),
            || Tag((*element.cq).cq_context.addr()),
            || Tag((*element.srq).srq_context.addr()),
        )
    };
    let changes = [
        Type::IBV_EVENT_LID_CHANGE,
        Type::IBV_EVENT_PKEY_CHANGE,
        Type::IBV_EVENT_GID_CHANGE,
        Type::IBV_EVENT_SM_CHANGE,
        Type::IBV_EVENT_CLIENT_REREGISTER,
    ];
    Interpreted::Notice(if is(Type::IBV_EVENT_PORT_ACTIVE) {
        Notice::Device(DeviceEvent::PortActive(port()))
    } else if is(Type::IBV_EVENT_PORT_ERR) {
        Notice::Device(DeviceEvent::PortDown(port()))
    } else if changes.into_iter().any(is) {
        Notice::Device(DeviceEvent::PortChanged(port()))
    } else if is(Type::IBV_EVENT_QP_LAST_WQE_REACHED) {
        Notice::LastReceiveTaken(queue_pair())
    } else if is(Type::IBV_EVENT_QP_FATAL) {
        let reason = "the device reported a fatal error on it";
        Notice::QueuePairFailed(queue_pair(), ErrorKind::DeviceFailed, reason)
    } else if is(Type::IBV_EVENT_QP_REQ_ERR) {
        let reason = "the peer made an invalid request, such as a misaligned atomic";
        Notice::QueuePairFailed(queue_pair(), ErrorKind::Protocol, reason)
    } else if is(Type::IBV_EVENT_QP_ACCESS_ERR) {
        let reason = "the peer tried an access that no window's key, bounds and rights allow";
        Notice::QueuePairFailed(queue_pair(), ErrorKind::RemoteAccess, reason)
    } else if is(Type::IBV_EVENT_CQ_ERR) {
        Notice::SupportFailed(completions(), "its completion queue failed")
    } else if is(Type::IBV_EVENT_SRQ_ERR) {
        Notice::SupportFailed(shared(), "its shared receive queue failed")
    } else if is(Type::IBV_EVENT_DEVICE_FATAL) {
        return Interpreted::Fatal;
    } else {
        return Interpreted::Nothing;
    })
}

/// A driver's mailbox.
pub(super) struct Subscription {
    context: Arc<Context>,
    index: usize,
    /// Spares a driver with no mail the lock that all of them share.
    has_mail: Arc<AtomicBool>,
}

impl Subscription {
    pub fn new(context: &Arc<Context>, selector: Arc<Selector>) -> Result<Self, Error> {
        let mut mailboxes = context.notices.0.lock();
        if let Some(failure) = &mailboxes.failure {
            return Err(failure.clone());
        }
        if mailboxes.by_driver.len() >> Tag::MAILBOX_BITS != 0 {
            let message = format!("{} has too many pollers: use one for each core", context.name);
            return Err(Error::new(ErrorKind::OutOfResources, message));
        }
        let has_mail = Arc::<AtomicBool>::default();
        let mailbox =
            Mailbox { notices: Vec::new(), missed: 0, has_mail: has_mail.clone(), selector };
        Ok(Self {
            context: Arc::clone(context),
            index: mailboxes.by_driver.insert(mailbox),
            has_mail,
        })
    }

    /// A small number that no other live driver of the context has.
    pub fn index(&self) -> usize {
        self.index
    }

    pub fn new_tag(&self) -> Tag {
        static SERIAL: AtomicUsize = AtomicUsize::new(1);
        Tag(SERIAL.fetch_add(1, Ordering::Relaxed) << Tag::MAILBOX_BITS | self.index)
    }

    pub fn take(&self) -> Vec<Notice> {
        if !self.has_mail.load(Ordering::Acquire) {
            return Vec::new();
        }
        let mut mailboxes = self.context.notices.0.lock();
        self.has_mail.store(false, Ordering::Release);
        let mailbox = &mut mailboxes.by_driver[self.index];
        let mut notices = std::mem::take(&mut mailbox.notices);
        if mailbox.missed > 0 {
            notices.push(Notice::Device(DeviceEvent::Missed(std::mem::take(&mut mailbox.missed))));
        }
        notices
    }

    /// Drops what has been said so far about a queue pair, as it begins a new life.
    pub fn forget(&self, queue_pair: Tag) {
        self.context.read_events();
        self.context.notices.0.lock().by_driver[self.index].notices.retain(|notice| {
            !matches!(notice, Notice::QueuePairFailed(tag, ..) | Notice::LastReceiveTaken(tag)
                if *tag == queue_pair)
        });
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // In a forked child, a thread that no longer exists may hold the lock.
        if !self.context.handle.is_inherited() {
            self.context.notices.0.lock().by_driver.remove(self.index);
        }
    }
}
