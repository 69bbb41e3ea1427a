//! The io_uring engine: a multishot receive on each quiet socket, and one submission for all the
//! writes of a turn.
//!
//! Any thread may call, so the ring has no single issuer. The kernel cancels the requests of a
//! thread that exits; like any other watch that ends unasked, those are simply armed again.

use super::{
    Delivery, Engine, Notice, SocketId, WatchId,
    buffers::{GROUP, ProvidedBuffers},
};
use crate::{
    Error, Result,
    fabric::{
        Interest, Selector,
        net::message::{Message, SEND_FLAGS},
    },
};
use io_uring::{EnterFlags, IoUring, Probe, cqueue, opcode, squeue, types::Fd};
use rustix::io::Errno;
use slab::Slab;
use std::{
    collections::VecDeque,
    io,
    mem::ManuallyDrop,
    os::fd::{AsRawFd, BorrowedFd, RawFd},
};

const SUBMISSIONS: u32 = 128;
const COMPLETIONS: u32 = 1024;
/// User data: a watch's key, or this bit and a message's index, or [`CANCELLATION`].
const SEND: u64 = 1 << 62;
const CANCELLATION: u64 = 1 << 63;

pub(super) struct Uring {
    ring: IoUring,
    buffers: ManuallyDrop<ProvidedBuffers>,
    watches: Slab<Watch>,
    /// Watches' completions, taken off the ring and not yet turned into notices.
    reaped: VecDeque<Reaped>,
    /// The buffer that the last notice showed.
    lent: Option<u16>,
    /// Why the ring cannot be entered. It is never tried again, as it may hold stale entries.
    broken: Option<Errno>,
    process: u32,
}

struct Watch {
    fd: RawFd,
    socket: SocketId,
    delivery: Delivery,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Armed,
    Releasing,
    Forgotten,
    /// No request is in the kernel, and the owner has yet to forget it.
    Ended,
}

struct Reaped {
    key: usize,
    result: i32,
    flags: u32,
}

impl Uring {
    pub fn new() -> io::Result<Self> {
        // Interrupting a spinning thread for each arrival costs more than its own look at a flag.
        let ring = IoUring::builder()
            .setup_coop_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_cqsize(COMPLETIONS)
            .build(SUBMISSIONS)?;
        // SAFETY: `drop` unregisters the buffers before it frees them.
        let buffers = ManuallyDrop::new(unsafe { ProvidedBuffers::register(&ring.submitter()) }?);
        Ok(Self {
            ring,
            buffers,
            watches: Slab::new(),
            reaped: VecDeque::with_capacity(SUBMISSIONS as usize),
            lent: None,
            broken: None,
            process: std::process::id(),
        })
    }

    /// Whether this process may use a ring with all that the engine needs.
    pub fn probe() -> io::Result<()> {
        let mut engine = Self::new()?;
        let mut probe = Probe::new();
        engine.ring.submitter().register_probe(&mut probe)?;
        // Multishot receive is a flag, which cannot be probed. This opcode came with it.
        if !probe.is_supported(opcode::SendZc::CODE) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        engine.enter();
        engine.broken.map_or(Ok(()), |cause| Err(cause.into()))
    }

    pub fn wake_through(self, selector: &Selector, token: u64) -> Result<Box<dyn Engine>> {
        // SAFETY: the ring owns the descriptor, and outlives this call.
        let ring = unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) };
        selector.add(ring, token, Interest::IN)?;
        Ok(Box::new(self))
    }

    /// Submits what is queued and runs this thread's pending completions, without waiting.
    fn enter(&mut self) {
        while self.broken.is_none() {
            let queued = self.ring.submission().len() as u32;
            let flags = EnterFlags::GETEVENTS.bits();
            // SAFETY: there is no argument, and `push` vouches for the entries.
            let entered = unsafe { self.ring.submitter().enter::<()>(queued, 0, flags, None) };
            match entered.map_err(|cause| Errno::from_io_error(&cause).unwrap_or(Errno::IO)) {
                Ok(_) if self.ring.submission().is_empty() => return,
                Ok(_) | Err(Errno::INTR) => {}
                Err(cause) => self.give_up(cause),
            }
        }
    }

    #[cold]
    fn give_up(&mut self, cause: Errno) {
        crate::log::error!(%cause, "io_uring refused a submission: its connections end");
        self.broken = Some(cause);
        let result = -cause.raw_os_error();
        self.reaped.extend(self.watches.iter().map(|(key, _)| Reaped { key, result, flags: 0 }));
    }

    /// # Safety
    /// What the entry points to stays valid until it completes, or the ring is broken.
    unsafe fn push(&mut self, entry: &squeue::Entry) {
        // SAFETY: the caller's promise.
        while self.broken.is_none() && unsafe { self.ring.submission().push(entry) }.is_err() {
            self.enter();
        }
    }

    fn arm(&mut self, key: usize) {
        let Watch { fd, delivery, .. } = self.watches[key];
        let entry = match delivery {
            Delivery::Bytes => opcode::RecvMulti::new(Fd(fd), GROUP).build(),
            // One shot, armed again after each notice, behaves as level-triggered.
            Delivery::Readiness => opcode::PollAdd::new(Fd(fd), libc::POLLIN as u32).build(),
        };
        // SAFETY: neither request points to memory.
        unsafe { self.push(&entry.user_data(key as u64)) };
    }

    /// Submits at once: the socket may be closed next, and its number must not be left queued.
    fn cancel(&mut self, key: usize) {
        let entry = opcode::AsyncCancel::new(key as u64).build().user_data(CANCELLATION);
        // SAFETY: the request points to no memory.
        unsafe { self.push(&entry) };
        self.enter();
    }

    /// Empties the completion ring. Returns how many of `messages` got their outcome.
    fn reap(&mut self, messages: &mut [Message]) -> usize {
        let mut sent = 0;
        for entry in self.ring.completion() {
            let (data, result) = (entry.user_data(), entry.result());
            if data < SEND {
                self.reaped.push_back(Reaped { key: data as usize, result, flags: entry.flags() });
            } else if let Some(message) = messages.get_mut((data - SEND) as usize) {
                message.outcome = usize::try_from(result).map_err(|_| errno_of(result));
                sent += 1;
            }
        }
        sent
    }

    fn wants_entering(&mut self) -> bool {
        let queue = self.ring.submission();
        self.broken.is_none() && (!queue.is_empty() || queue.taskrun() || queue.cq_overflow())
    }

    /// Deals with the end of a watch's request, and says what its owner must hear of it.
    fn finish(&mut self, key: usize, result: i32) -> Option<Notice<'static>> {
        let watch = &mut self.watches[key];
        let passing = [libc::ENOBUFS, libc::ECANCELED, libc::EINTR, libc::EAGAIN];
        let notice = match watch.phase {
            Phase::Ended => return None,
            Phase::Forgotten => None,
            Phase::Releasing if result >= 0 || passing.contains(&-result) => Some(Notice::Released),
            Phase::Armed if self.broken.is_none() && (result > 0 || passing.contains(&-result)) => {
                let readable = watch.delivery == Delivery::Readiness && result > 0;
                self.arm(key);
                return readable.then_some(Notice::Readable);
            }
            Phase::Armed | Phase::Releasing => {
                watch.phase = Phase::Ended;
                return Some(Notice::Ended(self.broken.or((result < 0).then(|| errno_of(result)))));
            }
        };
        self.watches.remove(key);
        notice
    }
}

fn errno_of(result: i32) -> Errno {
    Errno::from_raw_os_error(-result)
}

impl Engine for Uring {
    fn watch(
        &mut self,
        fd: BorrowedFd<'_>,
        socket: SocketId,
        delivery: Delivery,
    ) -> Result<WatchId> {
        if let Some(cause) = self.broken {
            return Err(Error::os("use io_uring (VERBLINE_IO_URING=0 does without)", cause));
        }
        let watch = Watch { fd: fd.as_raw_fd(), socket, delivery, phase: Phase::Armed };
        let key = self.watches.insert(watch);
        self.arm(key);
        Ok(WatchId(key))
    }

    fn release(&mut self, fd: BorrowedFd<'_>, id: WatchId) -> bool {
        let watch = &mut self.watches[id.0];
        if watch.delivery == Delivery::Readiness || watch.phase == Phase::Ended {
            self.forget(fd, id);
            return true;
        }
        watch.phase = Phase::Releasing;
        self.cancel(id.0);
        false
    }

    fn forget(&mut self, _: BorrowedFd<'_>, id: WatchId) {
        match std::mem::replace(&mut self.watches[id.0].phase, Phase::Forgotten) {
            Phase::Armed => self.cancel(id.0),
            Phase::Ended => drop(self.watches.remove(id.0)),
            Phase::Releasing | Phase::Forgotten => {}
        }
    }

    fn gather(&mut self) -> bool {
        if self.wants_entering() {
            self.enter();
        }
        self.reap(&mut []);
        self.ring.submission().cq_overflow()
    }

    fn next(&mut self) -> Option<(SocketId, Notice<'_>)> {
        loop {
            if let Some(id) = self.lent.take() {
                self.buffers.give_back(id);
            }
            let Reaped { key, result, flags } = self.reaped.pop_front()?;
            self.lent = cqueue::buffer_select(flags);
            let Some(&Watch { socket, phase, .. }) = self.watches.get(key) else { continue };
            let last = !cqueue::more(flags);
            if let Some(id) = self.lent.filter(|_| result > 0 && phase != Phase::Forgotten) {
                if last {
                    self.reaped.push_front(Reaped { key, result: -libc::ECANCELED, flags: 0 });
                }
                // SAFETY: this completion handed the buffer over; the next call gives it back.
                let bytes = unsafe { self.buffers.filled(id, result as usize) };
                return Some((socket, Notice::Bytes(bytes)));
            }
            if last && let Some(notice) = self.finish(key, result) {
                return Some((socket, notice));
            }
        }
    }

    fn settle(&mut self) -> bool {
        if self.wants_entering() {
            self.enter();
        }
        !self.reaped.is_empty()
    }

    unsafe fn send(&mut self, messages: &mut [Message]) {
        if messages.len() <= 1 || self.broken.is_some() {
            // SAFETY: the caller's promise.
            return messages.iter_mut().for_each(|message| unsafe { message.send() });
        }
        for (index, message) in messages.iter_mut().enumerate() {
            let entry = opcode::SendMsg::new(Fd(message.fd), message.header());
            let entry = entry.flags(SEND_FLAGS as u32).build().user_data(SEND + index as u64);
            // SAFETY: the message and its memory outlive the loop below.
            unsafe { self.push(&entry) };
        }
        // With MSG_DONTWAIT a send completes inside the call that submits it.
        let mut left = messages.len();
        loop {
            self.enter();
            // Also if the ring broke above: bytes that went before that must not go again.
            left -= self.reap(messages);
            if left == 0 || self.broken.is_some() {
                return;
            }
        }
    }
}

impl Drop for Uring {
    fn drop(&mut self) {
        // Closing a ring cancels in the background, so the buffers are withdrawn first. A forked
        // child shares the ring, and must leave it to the parent.
        let forked = self.process != std::process::id();
        if forked || self.ring.submitter().unregister_buf_ring(GROUP).is_ok() {
            // SAFETY: no receive can reach this process's buffers now, and they are not used again.
            unsafe { ManuallyDrop::drop(&mut self.buffers) };
        }
    }
}
