//! A path on a card or on shm: a main queue pair for frames, and a bulk one for large messages.

use super::{
    resources::{Env, Receives},
    token::{PathId, Token},
};
use crate::{
    Error, ErrorKind, Result,
    address::{QueuePairAddress, RemoteAddress, RemoteKey},
    buffers::{Buffer, Gather, Gathered},
    fabric::{SendRequest, Verb},
    info::FabricKind,
    poller::Io,
    proto::{
        Parts,
        connection::{Header, Level, MAX_DEPTH, MAX_FETCHES, Pacing, Supply, Violation},
    },
    qp::{Chain, Keeper, QueuePair, QueueSettings, ReceiveId, Receiving, Refusal, Staged},
};
use std::{collections::VecDeque, time::Instant};

/// The deepest ring of a queue pair's own. What it has posted, no other connection can use.
const OWN_RING_DEPTH: usize = 24;
/// The deepest shared ring on a card, and on a software fabric, where a frame that finds no receive
/// only waits for one.
const SHARED_RING_DEPTHS: [usize; 2] = [4096, 1024];
/// The peer's credits bound the data frames that have yet to reach it, and this end's bound the
/// frames that grant them. That leaves ample room for the rest.
const MOST_UNDELIVERED: u64 = 3 * MAX_DEPTH as u64;

const NO_HEADER: Violation = Violation("a frame without a header");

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
pub(super) struct Probe;

// SAFETY: it names no memory.
unsafe impl Staged for Probe {
    fn stage(&self, chain: &mut Chain) -> Result<(), Refusal> {
        let (address, key) = (RemoteAddress::new(0), RemoteKey::new(0));
        chain.gather(&(), Verb::Write { address, key }, 0, 0)
    }

    fn keep(self, _: &mut Keeper<'_>) {}
}

/// How far a path that does not carry the connection has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Joining {
    /// Through the connection manager.
    Managed,
    /// By address, in the attempt with this number.
    Rejoining(u16),
    /// By address, and connected. The dialling end has sent a probe.
    Rejoined,
    Joined,
}

pub(super) struct QueuePath {
    pub main: QueuePair,
    /// It is made for the first large message.
    pub bulk: Option<Box<Bulk>>,
    pub supply: Supply,
    pub slot: u8,
    pub member: u8,
    pub is_card: bool,
    /// It has no immediate data and no bulk queue pair, as on iWARP.
    pub is_plain: bool,
    /// On a card that does not retry a frame for which the peer has no receive.
    pub pacing: Option<Pacing>,
    /// The card fails a request soon if the peer is lost.
    pub times_out: bool,
    pub joining: Joining,
    /// When it is given up unless it has been proposed.
    pub deadline: Instant,
    /// At the end that dialled: the route that it is on.
    pub route: usize,
    session: u32,
    settings: Box<QueueSettings>,
}

impl QueuePath {
    pub fn new(
        env: &mut Env<'_>,
        id: PathId,
        member: u8,
        settings: QueueSettings,
        is_plain: bool,
        deadline: Instant,
    ) -> Result<Self> {
        let device = env.io.allocator.fabric().member(member).info();
        let (is_card, has) = (device.fabric == FabricKind::Verbs, &device.capabilities);
        let deepest = SHARED_RING_DEPTHS[usize::from(!is_card)];
        let (pacing, times_out) = ((!has.rnr_retry).then(Pacing::new), has.ack_timeout);
        // No peer can count on the receives of a shared ring.
        let may_share = has.shared_receive_queues && pacing.is_none();
        let shared_depth = may_share.then(|| has.max_shared_queue_depth.min(deepest));
        let ring = env.shared.ring_settings(shared_depth.unwrap_or(OWN_RING_DEPTH));
        let (token, owner, mut main) = (Token::Main(id), env.shared.owner, settings.clone());
        let made = match shared_depth {
            Some(_) => {
                env.shared_ring(member, ring).map(|ring| (Receiving::Shared, Some(ring.id())))
            }
            None => Ok((Receiving::Ring(ring), None)),
        };
        let made = made.and_then(|receiving| {
            ((main.receiving, main.spec.shared_receives), main.spec.receive_depth) =
                (receiving, ring.depth.min(OWN_RING_DEPTH));
            env.io.with_member(member, |io| QueuePair::with_new_psn(io, main, token.target(owner)))
        });
        let main = made.inspect_err(|_| env.leave_shared_ring(member, token))?;
        if let Some(ring) = &mut env.shared.receives_of(member).ring {
            ring.join(main.address().number, token.encode());
        }
        if env.io.allocator.locks_memory() {
            env.fill_bounce_reserve();
        }
        Ok(Self {
            main,
            bulk: None,
            supply: Supply::new(ring.depth),
            slot: id.slot,
            member,
            is_card,
            is_plain,
            pacing,
            times_out,
            joining: Joining::Managed,
            deadline,
            route: 0,
            session: id.session,
            settings: Box::new(settings),
        })
    }

    fn id(&self) -> PathId {
        PathId { session: self.session, slot: self.slot }
    }

    /// Its place among the poller's receives.
    pub fn place(&self) -> usize {
        1 + usize::from(self.member)
    }

    /// The settings of a queue pair that goes the way of the main one, once that is connected.
    pub fn settings_alike(&self, io: &Io) -> QueueSettings {
        let mut settings = (*self.settings).clone();
        self.main
            .live_id()
            .into_iter()
            .for_each(|main| io.driver.copy_path(main, &mut settings.spec));
        settings
    }

    /// Connects the main queue pair by address.
    pub fn connect(&mut self, io: &mut Io, peer: &QueuePairAddress) {
        if let Err(error) = io.with_member(self.member, |io| self.main.connect(io, peer)) {
            self.main.fail(io, error);
        }
    }

    /// Why it cannot go on.
    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        let bulk = || self.bulk.as_ref()?.queue_pair.failure();
        // A peer on shm that leaves closes both queue pairs, and the main one may have more to deliver.
        let is_final =
            |cause: &&Error| !matches!(cause.kind(), ErrorKind::Disconnected | ErrorKind::PeerLost);
        self.main.failure().or_else(|| bulk().filter(|cause| self.is_card || is_final(cause)))
    }

    pub fn fail(&mut self, io: &mut Io, cause: &Error) {
        self.queue_pairs_mut().for_each(|pair| pair.fail(io, cause.clone()));
    }

    /// Whether it brings nothing more, and the device has let go of its buffers.
    pub fn has_stopped(&self) -> bool {
        self.queue_pairs().all(|pair| pair.stopped().is_some())
    }

    /// Destroys one that [has stopped](Self::has_stopped).
    pub fn destroy(mut self, env: &mut Env<'_>) {
        self.queue_pairs_mut().for_each(|pair| pair.destroy(env.io));
        env.leave_shared_ring(self.member, Token::Main(self.id()));
    }

    /// How many requests of its two queue pairs have succeeded.
    #[inline]
    pub fn succeeded(&self) -> [u64; 2] {
        let bulk = self.bulk.as_ref().map_or(0, |bulk| bulk.queue_pair.sends.succeeded());
        [self.main.sends.succeeded(), bulk]
    }

    /// Its requests and doorbells so far.
    pub fn counts(&self) -> [u64; 2] {
        let sends = || self.queue_pairs().map(|pair| &pair.sends);
        [sends().map(|it| it.queued()).sum(), sends().map(|it| it.doorbells()).sum()]
    }

    /// Whether [`Self::post_now`] would put a frame on the wire within the call.
    #[inline]
    pub fn has_room(&self) -> bool {
        !self.is_plain && self.main.is_ready() && self.main.sends.room() > 0
    }

    /// Posts a frame and rings the doorbell, on a path that [has room](Self::has_room).
    #[inline(always)]
    pub fn post_now(&mut self, io: &mut Io, header: Header, payload: impl Gather) {
        if let Err(failed) = self.main.send_now(io, WithHeader(payload, header.encode())) {
            self.main.fail(io, failed.into());
        }
    }

    /// Stages a frame for the next doorbell. On a plain path, or with unregistered memory, the caller
    /// has checked [`Env::has_bounce_frame`].
    pub fn stage(&mut self, env: &mut Env<'_>, header: Header, mut payload: Parts) {
        let (bits, mut trailer) = (header.encode(), &[][..]);
        let mut is_registered = payload.is_of(env.io.allocator.domain());
        let mut room = [0; Pacing::LEN + Header::LEN];
        if self.is_plain {
            let Some(bytes) = self.write_trailer(bits, &mut room) else {
                let overrun = Violation("more steps than it has receives for");
                return self.main.fail(env.io, overrun.into());
            };
            match env
                .try_alloc(bytes.len())
                .filter(|_| is_registered && payload.len() < self.settings.spec.send_segments)
            {
                Some(mut buffer) => {
                    buffer.extend_from_slice(bytes);
                    payload.push(buffer.freeze());
                }
                None => (trailer, is_registered) = (bytes, false),
            }
        }
        if !is_registered {
            let frame = env.bounce(payload.iter().map(|part| &part[..]).chain([trailer]));
            payload = [frame].into_iter().collect();
        }
        let io = &mut *env.io;
        let staged = match self.is_plain {
            false => self.main.send(io, WithHeader(payload, bits)).map_err(Error::from),
            true => self.main.send(io, payload).map_err(Error::from),
        };
        // Frames wait here for as long as the peer posts no receive, so one that acts as if it had
        // got them could have them pile up without end.
        let piled_up = self.main.sends.outstanding() > MOST_UNDELIVERED;
        let violation = piled_up.then_some(Violation("credits for frames that it does not take"));
        if let Some(error) = staged.err().or(violation.map(Error::from)) {
            self.main.fail(io, error);
        }
    }

    /// The end of a plain frame, unless the peer has no receive for it.
    fn write_trailer<'a>(&mut self, bits: u32, room: &'a mut [u8]) -> Option<&'a [u8]> {
        let posted = self.receives_held();
        room[Pacing::LEN..].copy_from_slice(&bits.to_le_bytes());
        let Some(pacing) = &mut self.pacing else { return Some(&room[Pacing::LEN..]) };
        room[..Pacing::LEN].copy_from_slice(&pacing.on_send(posted)?.to_le_bytes());
        Some(room)
    }

    /// The receives of its own ring whose frames it has not taken yet.
    fn receives_held(&self) -> usize {
        self.main.receives_posted() + self.main.arrivals()
    }

    /// Whether the peer has a receive for another frame, or need not have one.
    pub fn may_send(&self) -> bool {
        self.pacing.as_ref().is_none_or(|pacing| pacing.may_send(self.receives_held()))
    }

    /// Whether the peer must soon hear of the receives that are posted.
    #[inline]
    pub fn owes_count(&self) -> bool {
        self.pacing.as_ref().is_some_and(|pacing| pacing.owes_count(self.receives_held()))
    }

    /// Stages a request whose success shows that all frames before it have arrived.
    pub fn probe(&mut self, io: &mut Io) {
        // Only a queue pair that has failed refuses it, and that is noticed anyway.
        let _ = self.main.send(io, Probe);
    }

    /// The bits of a frame's header. Its buffer is left with the payload.
    pub fn take_header(
        &mut self,
        buffer: &mut Buffer,
        immediate: Option<u32>,
    ) -> Result<u32, Violation> {
        if !self.is_plain {
            return immediate.ok_or(NO_HEADER);
        }
        let bits = u32::from_le_bytes(*buffer.last_chunk().ok_or(NO_HEADER)?);
        buffer.truncate(buffer.len() - Header::LEN);
        if let Some(pacing) = &mut self.pacing {
            pacing.on_arrival(u16::from_le_bytes(*buffer.last_chunk().ok_or(NO_HEADER)?))?;
            buffer.truncate(buffer.len() - Pacing::LEN);
        }
        Ok(bits)
    }

    /// The state of the ring that its frames land in. `promised` is its own share of the credits.
    #[inline]
    pub fn level(&self, receives: &Receives, promised: usize) -> Level {
        match &receives.ring {
            Some(ring) => Level { posted: ring.posted(), promised: receives.budget.promised() },
            None => Level { posted: self.main.receives_posted(), promised },
        }
    }

    /// Posts the receives that are missing for `credits` more, and says whether the pool had them.
    #[inline]
    pub fn refill(&mut self, env: &mut Env<'_>, promised: usize, credits: usize) -> bool {
        let level = self.level(env.shared.receives_of(self.member), promised);
        self.supply.shortfall(level, credits).is_none_or(|count| self.post_receives(env, count))
    }

    fn posted(&self, env: &Env<'_>) -> usize {
        self.level(&env.shared.receives[self.place()], 0).posted
    }

    fn post_receives(&mut self, env: &mut Env<'_>, count: usize) -> bool {
        let is_dry = env.shared.is_dry();
        let posted = match &mut env.shared.receives_of(self.member).ring {
            _ if is_dry => Ok(0),
            Some(ring) => ring.post(env.io, count),
            None => self.main.post_receives(env.io, count),
        };
        env.note_frames_posted(count);
        posted.is_ok_and(|posted| posted == count) || self.on_failed_refill(env)
    }

    /// From here on frames go straight back into the ring, so a few are enough.
    #[cold]
    fn on_failed_refill(&mut self, env: &mut Env<'_>) -> bool {
        env.shared.is_short = true;
        while let posted = self.posted(env)
            && self.supply.is_low(posted)
            && let Some(frame) = env.vital_frame()
        {
            self.repost(env, frame);
            if self.posted(env) == posted {
                break;
            }
        }
        let is_too_few = self.pacing.is_some() && self.receives_held() < Pacing::LEAST;
        if is_too_few || self.posted(env) == 0 {
            let message = "cannot receive on this path: the device takes none of the pool's memory";
            self.main.fail(env.io, Error::new(ErrorKind::OutOfResources, message));
        }
        false
    }

    pub fn repost(&mut self, env: &mut Env<'_>, frame: Buffer) {
        match &mut env.shared.receives_of(self.member).ring {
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
    /// One that goes the way of the main queue pair of `path`.
    pub fn new(env: &mut Env<'_>, path: &QueuePath, parts: usize) -> Result<Self> {
        let mut settings = path.settings_alike(env.io);
        (settings.spec.send_segments, settings.spec.inline_limit) = (parts, 0);
        // Those on the device may have arrived without this end knowing yet.
        let most_undelivered = (MAX_FETCHES + settings.spec.send_depth) as u64;
        let target = Token::Bulk(path.id()).target(env.shared.owner);
        let queue_pair =
            env.io.with_member(path.member, |io| QueuePair::with_new_psn(io, settings, target))?;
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
