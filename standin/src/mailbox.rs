//! A queue of events behind a descriptor, which is readable while any wait.

use crate::{
    rules::{Rule, require},
    world::{Outcome, errno},
};
use std::{
    collections::VecDeque,
    fs::File,
    io::{Read, Write},
    os::fd::{AsRawFd, FromRawFd},
};

pub struct Mailbox<T> {
    /// An eventfd whose count is the number of events.
    counter: File,
    events: VecDeque<T>,
}

impl<T> Mailbox<T> {
    pub fn new() -> Outcome<Self> {
        // SAFETY: it takes no pointer.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_SEMAPHORE) };
        if fd < 0 {
            return Err(errno());
        }
        // SAFETY: the descriptor is new, and ours.
        Ok(Self { counter: unsafe { File::from_raw_fd(fd) }, events: VecDeque::new() })
    }

    pub fn fd(&self) -> i32 {
        self.counter.as_raw_fd()
    }

    pub fn push(&mut self, event: T) {
        let written = self.counter.write_all(&1u64.to_ne_bytes());
        require!(written.is_ok(), Rule::EventsThroughLibrary, "the descriptor was closed");
        self.events.push_back(event);
    }

    pub fn take(&mut self) -> Outcome<T> {
        if self.events.is_empty() {
            // SAFETY: it takes no pointer.
            let flags = unsafe { libc::fcntl(self.fd(), libc::F_GETFL) };
            require!(flags & libc::O_NONBLOCK != 0, Rule::NeverBlock, "no event is waiting");
            return Err(libc::EAGAIN);
        }
        Ok(self.remove(0))
    }

    /// Takes out the waiting events that `unwanted` picks, as the kernel does on a destruction.
    pub fn withdraw(&mut self, unwanted: impl Fn(&T) -> bool) -> Vec<T> {
        let mut withdrawn = Vec::new();
        while let Some(index) = self.events.iter().position(&unwanted) {
            withdrawn.push(self.remove(index));
        }
        withdrawn
    }

    pub fn holds(&self, wanted: impl Fn(&T) -> bool) -> bool {
        self.check_unread();
        self.events.iter().any(wanted)
    }

    fn remove(&mut self, index: usize) -> T {
        self.check_unread();
        self.counter.read_exact(&mut [0; 8]).expect("it is readable");
        self.events.remove(index).expect("the caller found it")
    }

    fn check_unread(&self) {
        let mut entry = libc::pollfd { fd: self.fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the pointer is to one entry.
        let silent = !self.events.is_empty() && unsafe { libc::poll(&mut entry, 1, 0) } == 0;
        require!(!silent, Rule::EventsThroughLibrary, "the descriptor was read directly");
    }
}
