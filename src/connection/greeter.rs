//! A listener's socket, and the callers whose hellos have yet to come.

use crate::{
    Error, Result, defer,
    fabric::{Completion, Interest, tcp::Socket},
    poller::{Flow, Io, Owner, OwnerId, QueueEvent, Target},
    proto::connection::{Hello, Refusal},
};
use rustix::io::Errno;
use std::{
    collections::BTreeMap,
    io::IoSlice,
    sync::Arc,
    time::{Duration, Instant},
};

/// The most callers that may owe their hello. Then the oldest makes way, and dials again if it is ours.
const MOST_CALLERS: usize = 256;
const ACCEPTS_A_TURN: usize = 64;
/// How long callers stay in the kernel's queue when there is no descriptor for them.
const PAUSE: Duration = Duration::from_millis(10);
const LISTENER: u32 = 0;

/// Takes a caller that has said hello. It is called outside the poller's lock.
pub(super) type Admit = Arc<dyn Fn(Socket, Hello) + Send + Sync>;

struct Caller {
    socket: Socket,
    bytes: Vec<u8>,
    deadline: Instant,
}

pub(super) struct Greeter {
    id: OwnerId,
    /// `None` once the listener is dropped.
    socket: Option<Socket>,
    /// The kernel may have more callers, although no edge will say so.
    is_behind: bool,
    has_warned: bool,
    /// By their tokens, and so oldest first, but for a moment when those wrap.
    callers: BTreeMap<u32, Caller>,
    last_token: u32,
    patience: Duration,
    admit: Admit,
}

/// Reads more of a hello into `bytes`. The outer error is the socket's: `None` is its end.
pub(super) fn read_hello(
    socket: &Socket,
    bytes: &mut Vec<u8>,
) -> Result<Result<Option<Hello>, Refusal>, Option<Errno>> {
    let mut room = [0; Hello::MAX_LEN];
    match socket.recv(&mut [], &mut room[bytes.len()..]) {
        Ok(0) => return Err(None),
        Ok(len) => bytes.extend(&room[..len]),
        Err(Errno::AGAIN) => {}
        Err(cause) => return Err(Some(cause)),
    }
    Ok(Hello::decode(bytes))
}

pub(super) fn refuse(socket: &Socket, refusal: Refusal) {
    // A caller that is gone needs no answer.
    let _ = socket.send(&[IoSlice::new(&refusal.encode())]);
    socket.hang_up();
}

impl Greeter {
    pub fn new(
        io: &mut Io,
        id: OwnerId,
        socket: Socket,
        patience: Duration,
        admit: Admit,
    ) -> Result<Self> {
        socket.defer_accept(patience);
        io.sockets.watch(&socket, Target { owner: id, token: LISTENER })?;
        let (is_behind, has_warned, callers, last_token) = Default::default();
        Ok(Self {
            id,
            socket: Some(socket),
            is_behind,
            has_warned,
            callers,
            last_token,
            patience,
            admit,
        })
    }

    /// Closes its sockets now, and is removed in the next turn.
    pub fn close(&mut self, io: &mut Io) {
        let callers = std::mem::take(&mut self.callers).into_values().map(|caller| caller.socket);
        for socket in callers.chain(self.socket.take()) {
            io.sockets.unwatch(&socket);
            // A child that is about to `exec` would keep the port taken.
            let _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Both);
        }
        io.run_soon(self.id);
    }

    fn accept(&mut self, io: &mut Io) {
        self.is_behind = true;
        for _ in 0..ACCEPTS_A_TURN {
            match self.socket.as_ref().map_or(Err(Errno::AGAIN), Socket::accept) {
                Ok(socket) => self.greet(io, socket),
                Err(Errno::AGAIN) => return self.is_behind = false,
                Err(Errno::INTR | Errno::CONNABORTED) => {}
                // Callers that say nothing must not use up the descriptors of those that would.
                Err(_) if !self.callers.is_empty() => self.drop_oldest(io),
                Err(cause) => {
                    if !std::mem::replace(&mut self.has_warned, true) {
                        let error = Error::os("take a peer's call", cause);
                        crate::log::warn!(%error, "callers are kept waiting");
                    }
                    return io.run_by(self.id, io.now() + PAUSE);
                }
            }
        }
        io.run_soon(self.id);
    }

    fn greet(&mut self, io: &mut Io, socket: Socket) {
        let caller = Caller { socket, bytes: Vec::new(), deadline: io.now() + self.patience };
        let Some(caller) = self.hear(caller, |_| {}) else { return };
        self.last_token = self.last_token.wrapping_add(1).max(LISTENER + 1);
        if io
            .sockets
            .watch(&caller.socket, Target { owner: self.id, token: self.last_token })
            .is_ok()
        {
            io.run_by(self.id, caller.deadline);
            self.callers.insert(self.last_token, caller);
        }
        if self.callers.len() > MOST_CALLERS {
            self.drop_oldest(io);
        }
    }

    fn drop_oldest(&mut self, io: &mut Io) {
        self.callers.pop_first().inspect(|(_, oldest)| io.sockets.unwatch(&oldest.socket));
    }

    /// Gives the caller back if its hello is not whole yet, and otherwise calls `leave` first.
    fn hear(&self, mut caller: Caller, leave: impl FnOnce(&Socket)) -> Option<Caller> {
        let heard = read_hello(&caller.socket, &mut caller.bytes);
        if let Ok(Ok(None)) = heard {
            return Some(caller);
        }
        leave(&caller.socket);
        match heard {
            Ok(Ok(Some(hello))) => {
                let admit = self.admit.clone();
                defer::until_unlocked(move || admit(caller.socket, hello));
            }
            Ok(Err(refusal)) => {
                crate::log::info!(peer = ?caller.socket.addresses().peer, %refusal, "refused a caller");
                refuse(&caller.socket, Refusal::NotVerbline);
            }
            _ => {}
        }
        None
    }
}

impl Owner for Greeter {
    fn complete(&mut self, _: &mut Io, _: u32, _: &[Completion]) -> usize {
        1
    }

    fn on_event(&mut self, _: &mut Io, _: u32, _: QueueEvent) {}

    fn on_ready(&mut self, io: &mut Io, token: u32, _: Interest) {
        if token == LISTENER {
            self.accept(io);
        } else if let Some(caller) = self.callers.remove(&token)
            && let Some(caller) = self.hear(caller, |socket| io.sockets.unwatch(socket))
        {
            self.callers.insert(token, caller);
        }
    }

    fn run(&mut self, io: &mut Io) -> Flow {
        while let Some(oldest) = self.callers.first_entry() {
            if oldest.get().deadline > io.now() {
                io.run_by(self.id, oldest.get().deadline);
                break;
            }
            io.sockets.unwatch(&oldest.remove().socket);
        }
        if self.is_behind {
            self.accept(io);
        }
        if self.socket.is_some() { Flow::Continue } else { Flow::Finished }
    }

    unsafe fn abort(&mut self, _: &Error) {
        (self.socket, self.callers) = Default::default();
    }
}
