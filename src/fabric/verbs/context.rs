//! An open card with its protection domain, which every other object keeps alive.

use super::{
    handle::{Object, Owned, Plain, check, is_unsupported, set_nonblocking, text},
    mailbox::Notices,
    numa::Node,
    quirks::Quirks,
    snapshot::Known,
    sys::*,
};
use crate::{
    Error, ErrorKind, Result,
    error::ByteSize,
    fabric::{descriptor::CloseOnFork, locked_memory_limit},
};
use std::{
    fmt::Display,
    io,
    os::fd::BorrowedFd,
    ptr::NonNull,
    sync::{Arc, Once, Weak},
};

pub(super) struct Context {
    pub name: String,
    pub attributes: ibv_device_attr,
    pub is_iwarp: bool,
    /// It makes memory windows of type 2.
    pub has_windows: bool,
    pub quirks: Quirks,
    pub notices: Notices,
    pub ports: Box<[Known]>,
    /// The NUMA node that it is plugged into, on a host that has several.
    pub node: Option<Node>,
    pub this: Weak<Self>,
    // Dropped in this order.
    pub domain: Owned<ibv_pd>,
    _commands: CloseOnFork,
    pub handle: Owned<ibv_context>,
}

impl Context {
    /// # Safety
    /// `device` is in a list that has not been freed.
    pub unsafe fn open(device: NonNull<ibv_device>) -> Result<Arc<Self>> {
        prepare_for_fork();
        // SAFETY: the caller's promise; the library never changes these fields.
        let (name, transport) =
            unsafe { (text(&device.as_ref().name), device.as_ref().transport_type) };
        let failed = |cause| Error::os(format_args!("open {name}"), cause);
        // SAFETY: the device is live, and the context is new.
        let handle = unsafe { Owned::new(ibv_open_device(device.as_ptr())) }.map_err(|cause| {
            if cause.kind() != io::ErrorKind::PermissionDenied {
                return failed(cause);
            }
            let message = format!(
                "cannot open {name}: this user may not use /dev/infiniband/uverbs*. Install \
                 rdma-core's udev rules, or in Docker pass `--device /dev/infiniband`"
            );
            Error::new(ErrorKind::PermissionDenied, message)
        })?;
        let mut attributes = ibv_device_attr::zeroed();
        // SAFETY: the context is live.
        check(unsafe { ibv_query_device(handle.as_ptr(), &mut attributes) }).map_err(failed)?;
        // SAFETY: the context is live, and the domain is new.
        let domain = unsafe { Owned::new(ibv_alloc_pd(handle.as_ptr())) }.map_err(failed)?;
        let is_iwarp = transport == ibv_transport_type::IBV_TRANSPORT_IWARP;
        // SAFETY: as for the name.
        let folder = unsafe { text(&device.as_ref().ibdev_path) };
        let context = Arc::new_cyclic(|this| Self {
            name: name.clone(),
            attributes,
            has_windows: has_windows(&attributes, &domain),
            is_iwarp,
            quirks: Quirks::of(attributes.vendor_id, is_iwarp),
            notices: Notices::default(),
            ports: (0..attributes.phys_port_cnt).map(|_| Known::default()).collect(),
            node: Node::of_card(folder.as_ref()),
            this: this.clone(),
            domain,
            // SAFETY: the context is live, and keeps the descriptor open for longer.
            _commands: unsafe { CloseOnFork::new((*handle.as_ptr()).cmd_fd) },
            handle,
        });
        if let Some(fd) = context.event_fd() {
            set_nonblocking(fd).map_err(failed)?;
        }
        Ok(context)
    }

    /// The descriptor of asynchronous events, which a few providers lack.
    pub fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the context is live, and keeps the descriptor open.
        unsafe {
            let fd = (*self.handle.as_ptr()).async_fd;
            (fd >= 0).then(|| BorrowedFd::borrow_raw(fd))
        }
    }

    /// How many there are, which is at least 1.
    pub fn completion_vectors(&self) -> usize {
        // SAFETY: the context is live.
        unsafe { (*self.handle.as_ptr()).num_comp_vectors }.max(1) as usize
    }

    pub fn has_atomics(&self) -> bool {
        self.attributes.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE
    }

    /// A failed call on this card. `attempt` completes the words "cannot …".
    #[cold]
    pub fn error(&self, attempt: impl Display, cause: io::Error) -> Error {
        let attempt = format!("{attempt} on {}", self.name);
        self.read_events();
        match self.notices.failure() {
            Some(failure) => Error::new(failure.kind(), format!("cannot {attempt}: {failure}")),
            None if is_unsupported(&cause) => {
                Error::os(attempt, io::Error::from_raw_os_error(libc::EOPNOTSUPP))
            }
            None => Error::os(attempt, cause),
        }
    }

    /// The same for a post. An iWARP card may refuse one because the connection has ended.
    #[cold]
    pub fn posting_error(&self, what: &str, cause: io::Error) -> Error {
        let may_have_ended =
            matches!(cause.raw_os_error(), Some(libc::EINVAL | libc::ENOTCONN | libc::EIO));
        let error = self.error(format_args!("post {what}"), cause);
        if !(self.is_iwarp && may_have_ended) || self.notices.failure().is_some() {
            return error;
        }
        Error::new(ErrorKind::Disconnected, format!("the connection has ended: {error}"))
    }

    /// The same for a call that pins memory, as registering and making queues do.
    #[cold]
    pub fn pinning_error(&self, attempt: impl Display, cause: io::Error) -> Error {
        match (cause.raw_os_error(), locked_memory_limit()) {
            (Some(libc::ENOMEM), Some(limit)) | (Some(libc::EPERM), Some(limit @ 0)) => {
                let message = format!(
                    "cannot {attempt} on {}: the locked-memory limit is {}. Raise it (`ulimit -l`, \
                     or `--ulimit memlock=-1` in Docker), or lower the pool's limit",
                    self.name,
                    ByteSize(limit)
                );
                Error::new(ErrorKind::LockedMemoryLimit, message)
            }
            _ => self.error(attempt, cause),
        }
    }

    /// Destroys the object in `slot`, or leaves it there for another try.
    pub fn destroy<T: Object>(&self, slot: &mut Option<Owned<T>>, attempt: &str) -> Result<()> {
        let Err(cause) = Owned::destroy(slot) else { return Ok(()) };
        let may_be_gone = cause.raw_os_error() == Some(libc::EIO);
        let error = self.error(attempt, cause);
        if !may_be_gone || error.kind() != ErrorKind::DeviceFailed {
            return Err(error);
        }
        // Removing the device destroyed it, and the card can no longer reach any memory.
        std::mem::forget(slot.take());
        Ok(())
    }
}

/// Before Linux 5.12, a fork would move registered pages away from under the card.
fn prepare_for_fork() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: the handler makes only calls that are safe in a child after `fork`.
        unsafe { libc::pthread_atfork(None, None, Some(super::fork::drop_mappings)) };
        // SAFETY: neither call has a precondition.
        let outcome = unsafe {
            if ibv_is_fork_initialized() == IBV_FORK_DISABLED { ibv_fork_init() } else { 0 }
        };
        if let Err(cause) = check(outcome) {
            crate::log::warn!(%cause, "ibv_fork_init failed, so this process must not fork");
        }
    });
}

/// A limit as the card reports it.
pub(super) fn limit(value: i32) -> usize {
    usize::try_from(value).unwrap_or(0)
}

/// Some drivers advertise windows that their provider cannot make. Only a refusal counts as no.
fn has_windows(card: &ibv_device_attr, domain: &Owned<ibv_pd>) -> bool {
    let type_2 = ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2A.0
        | ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2B.0;
    // SAFETY: the domain outlives the new window.
    let trial = || unsafe { Owned::new(ibv_alloc_mw(domain.as_ptr(), ibv_mw_type::IBV_MW_TYPE_2)) };
    card.device_cap_flags & type_2 != 0 && !trial().is_err_and(|cause| is_unsupported(&cause))
}
