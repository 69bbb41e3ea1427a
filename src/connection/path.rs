//! What carries a connection: a main queue pair for frames, and a bulk one for large messages.

use super::{resources::Env, settings::Settings, token::Token};
use crate::{
    Error, Result,
    address::{RemoteAddress, RemoteKey},
    buffers::{Buffer, Gather, Gathered},
    fabric::{SendRequest, Verb},
    poller::Io,
    proto::{
        Parts,
        connection::{Header, Level, MAX_DEPTH, MAX_FETCHES, Supply, Violation},
    },
    qp::{Arrival, Chain, Keeper, QueuePair, QueueSettings, ReceiveId, Receiving, Refusal, Staged},
};
use std::collections::VecDeque;

/// The deepest ring of a queue pair's own. What it has posted, no other connection can use.
const OWN_RING_DEPTH: usize = 24;
const SHARED_RING_DEPTH: usize = 4096;
/// The peer's credits bound the data frames that have yet to reach it, and this end's bound the
/// frames that grant them. That leaves ample room for the rest.
const MOST_UNDELIVERED: u64 = 3 * MAX_DEPTH as u64;

/// A frame whose header is the immediate data.
struct WithHeader<B>(B, u32);

// SAFETY: as for the buffers alone.
unsafe impl<B: Gather> Staged for WithHeader<B> {
    #[inline]
    fn stage(&self, chain: &mut Chain) -> Result<(), Refusal> {
        chain.gather(&self.0, Verb::Send, SendRequest::IMMEDIATE, self.1)
    }

    #[inline]
    fn keep(self, keeper: &mut Keeper<'_>) {
        keeper.buffers(self.0);
    }
}

/// An empty RDMA WRITE. It needs no key, no receive and no code of the peer's, and its
/// acknowledgement says that all before it has arrived.
struct Probe;

// SAFETY: it names no memory.
unsafe impl Staged for Probe {
    fn stage(&self, chain: &mut Chain) -> Result<(), Refusal> {
        let (address, key) = (RemoteAddress::new(0), RemoteKey::new(0));
        chain.gather(&(), Verb::Write { address, key }, 0, 0)
    }

    fn keep(self, _: &mut Keeper<'_>) {}
}

/// The state of a plain path, which has no immediate data and no bulk queue pair, as on iWARP.
pub(super) struct Plain {
    /// The accepting side may not send before it has received.
    pub muted: bool,
    /// And so the connecting side must send something.
    pub must_speak: bool,
    /// The most buffers in one request, of which the header takes one.
    segments: usize,
}

pub(super) struct Path {
    pub main: QueuePair,
    /// It is made for the first large message.
    pub bulk: Option<Box<Bulk>>,
    pub plain: Option<Plain>,
    pub supply: Supply,
}

impl Path {
    pub fn new(env: &mut Env<'_>, session: u32, settings: &Settings) -> Result<Self> {
        let mut main = settings.main.clone();
        let depth = settings.shared_depth.map_or(OWN_RING_DEPTH, |it| it.min(SHARED_RING_DEPTH));
        let ring = env.shared.ring_settings(depth);
        if settings.shared_depth.is_some() {
            main.spec.shared_receives = Some(env.shared_ring(ring)?.id());
            main.receiving = Receiving::Shared;
        } else {
            (main.receiving, main.spec.receive_depth) = (Receiving::Ring(ring), ring.depth);
        }
        let target = Token::Main(session).target(env.shared.owner);
        let main = QueuePair::with_new_psn(env.io, main, target);
        let main = main.inspect_err(|_| env.leave_shared_ring(session))?;
        env.shared.ring.iter_mut().for_each(|ring| ring.join(main.address().number, session));
        if env.io.allocator.locks_memory() {
            env.fill_bounce_reserve();
        }
        Ok(Self { main, bulk: None, plain: None, supply: Supply::new(ring.depth) })
    }

    pub fn make_plain(&mut self, dialled: bool, segments: usize) {
        self.plain = Some(Plain { muted: !dialled, must_speak: dialled, segments });
    }

    /// Whether [`Self::post_now`] would put a frame on the wire within the call.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.plain.is_none() && self.main.is_ready() && self.main.sends.room() > 0
    }

    /// Posts a frame and rings the doorbell, on a path that [has room](Self::has_room).
    #[inline]
    pub fn post_now(&mut self, io: &mut Io, header: Header, payload: impl Gather) {
        if let Err(failed) = self.main.send_now(io, WithHeader(payload, header.encode())) {
            self.main.fail(io, failed.into());
        }
    }

    /// Stages a frame for the next doorbell. On a plain path, or with unregistered memory, the caller
    /// has checked [`Env::has_bounce_frame`].
    pub fn stage(&mut self, env: &mut Env<'_>, header: Header, mut payload: Parts) {
        let (bits, mut trailer) = (header.encode(), &[][..]);
        let (bytes, mut is_registered) =
            (bits.to_le_bytes(), payload.is_of(env.io.allocator.domain()));
        if let Some(plain) = &mut self.plain {
            plain.must_speak = false;
            match env
                .try_alloc(Header::LEN)
                .filter(|_| is_registered && payload.len() < plain.segments)
            {
                Some(mut buffer) => {
                    buffer.extend_from_slice(&bytes);
                    payload.push(buffer.freeze());
                }
                None => (trailer, is_registered) = (&bytes, false),
            }
        }
        if !is_registered {
            let frame = env.bounce(payload.iter().map(|part| &part[..]).chain([trailer]));
            payload = [frame].into_iter().collect();
        }
        let io = &mut *env.io;
        let staged = match self.plain {
            None => self.main.send(io, WithHeader(payload, bits)).map_err(Error::from),
            Some(_) => self.main.send(io, payload).map_err(Error::from),
        };
        // Frames wait here for as long as the peer posts no receive, so one that acts as if it had
        // got them could have them pile up without end.
        let piled_up = self.main.sends.outstanding() > MOST_UNDELIVERED;
        let violation = piled_up.then_some(Violation("credits for frames that it does not take"));
        if let Some(error) = staged.err().or(violation.map(Error::from)) {
            self.main.fail(io, error);
        }
    }

    /// Stages a request whose success shows that all frames before it have arrived.
    pub fn probe(&mut self, io: &mut Io) {
        // Only a queue pair that has failed refuses it, and that is noticed anyway.
        let _ = self.main.send(io, Probe);
    }

    /// The bits of a frame's header. Its buffer is left with the payload.
    #[inline]
    pub fn take_header(
        &mut self,
        Arrival { buffer, envelope }: &mut Arrival,
    ) -> Result<u32, Violation> {
        let missing = Violation("a frame without a header");
        let Some(plain) = &mut self.plain else {
            let bits = envelope.immediate().filter(|_| envelope.written().is_none());
            return bits.ok_or(missing);
        };
        let bits = u32::from_le_bytes(*buffer.last_chunk().ok_or(missing)?);
        buffer.truncate(buffer.len() - Header::LEN);
        plain.muted = false;
        Ok(bits)
    }

    /// The state of the ring that its frames land in. `promised` is its own share of the credits.
    #[inline]
    pub fn level(&self, env: &Env<'_>, promised: usize) -> Level {
        match &env.shared.ring {
            Some(ring) => Level { posted: ring.posted(), promised: env.shared.budget.promised() },
            None => Level { posted: self.main.receives_posted(), promised },
        }
    }

    /// Posts `count` receives to that ring, and says whether the pool had them all.
    pub fn post_receives(&mut self, env: &mut Env<'_>, count: usize) -> bool {
        let posted = match &mut env.shared.ring {
            Some(ring) => ring.post(env.io, count),
            None => self.main.post_receives(env.io, count),
        };
        env.note_frames_posted(count);
        posted.is_ok_and(|posted| posted == count)
    }

    pub fn repost(&mut self, env: &mut Env<'_>, frame: Buffer) {
        match &mut env.shared.ring {
            Some(ring) => ring.repost(env.io, frame),
            None => self.main.repost(env.io, frame),
        }
        env.note_frames_posted(1);
    }

    pub fn queue_pairs(&self) -> impl Iterator<Item = &QueuePair> {
        [&self.main].into_iter().chain(self.bulk.iter().map(|bulk| &bulk.queue_pair))
    }

    pub fn queue_pairs_mut(&mut self) -> impl Iterator<Item = &mut QueuePair> {
        [&mut self.main].into_iter().chain(self.bulk.iter_mut().map(|bulk| &mut bulk.queue_pair))
    }

    /// How many requests the bulk queue pair was given, and how many of them have succeeded.
    pub fn bulk_sends(&self) -> (u64, u64) {
        self.bulk.as_ref().map_or((0, 0), |bulk| (bulk.sends, bulk.queue_pair.sends.succeeded()))
    }

    /// Whether a buffer is posted on the bulk queue pair.
    pub fn is_fetching(&self) -> bool {
        self.bulk.as_ref().is_some_and(|bulk| !bulk.receives.is_empty())
    }
}

/// The queue pair for large messages. Each goes from the sender's buffers into one that the receiver
/// has posted for it, so no remote key is involved.
pub(super) struct Bulk {
    pub queue_pair: QueuePair,
    receives: VecDeque<ReceiveId>,
    /// Those that the queue pair refused count too.
    sends: u64,
    most_undelivered: u64,
    pub is_address_sent: bool,
}

impl Bulk {
    pub fn new(
        env: &mut Env<'_>,
        session: u32,
        settings: &QueueSettings,
        main: &QueuePair,
    ) -> Result<Self> {
        let mut settings = settings.clone();
        settings.spec.beside = Some(main.live_id()?);
        // Those on the device may have arrived without this end knowing yet.
        let most_undelivered = (MAX_FETCHES + settings.spec.send_depth) as u64;
        let target = Token::Bulk(session).target(env.shared.owner);
        let queue_pair = QueuePair::with_new_psn(env.io, settings, target)?;
        Ok(Self {
            queue_pair,
            receives: VecDeque::new(),
            sends: 0,
            most_undelivered,
            is_address_sent: false,
        })
    }

    pub fn send(&mut self, io: &mut Io, parts: Parts) -> Result<(), Violation> {
        if self.sends - self.queue_pair.sends.succeeded() >= self.most_undelivered {
            return Err(Violation("a CTS for messages that it does not take"));
        }
        self.sends += 1;
        if let Err(failed) = self.queue_pair.send(io, parts) {
            self.queue_pair.fail(io, failed.into());
        }
        Ok(())
    }

    /// Posts a buffer, and says whether the queue pair took it.
    pub fn receive_into(&mut self, io: &mut Io, buffer: Buffer) -> bool {
        let posted = self.queue_pair.receive_into(io, None, [buffer].into_iter().collect());
        posted.map(|receive| self.receives.push_back(receive)).is_ok()
    }

    /// The oldest buffer that has been filled. Those whose receives failed are freed.
    pub fn next_landed(&mut self) -> Option<Buffer> {
        loop {
            let mut landed = self.queue_pair.lists.take(*self.receives.front()?)?;
            self.receives.pop_front();
            if landed.outcome.is_ok() {
                return landed.buffers.pop();
            }
        }
    }
}
