//! One connection: its main queue pair, the frames on it, and the credits that it grants.

use super::{
    Around, LinkKey, ListenerKey, ending::Ending, inbox::Inbox, lane::Lane, outbox::Outbox,
    stock::Stock,
};
use crate::{
    Error, Result,
    address::{Psn, QueuePairAddress},
    connection::{
        ConnectionCounters,
        protocol::{FRAME_SIZE, Frame, Header, Hello, MAX_DEPTH, Violation, Window},
    },
    fabric::CmAddresses,
    memory::{Buffer, Gather},
    poller::{Arrival, Engine, Owner, QueueKey, QueueSettings, Receiving, RingOwner},
    queue::Message,
};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// The deepest ring of a queue pair's own. What it has posted, no other connection can use.
const OWN_RING_DEPTH: usize = 24;
/// The peer's credits bound the data frames that have yet to reach it, and this end's bound the
/// frames that grant them. That leaves ample room for the rest.
const MOST_UNDELIVERED: u64 = 3 * MAX_DEPTH as u64;
/// A peer that has heard nothing yet has cause for one control frame of each kind at most.
const MOST_EARLY_CONTROL_FRAMES: usize = 16;

/// A connection's settings, checked against its device.
#[derive(Clone, Debug)]
pub(in crate::connection) struct Terms {
    pub main: Arc<QueueSettings>,
    pub lane: Arc<QueueSettings>,
    /// The deepest shared receive queue, if the device has them.
    pub shared_depth: Option<usize>,
    pub plain: bool,
    pub depth: usize,
    pub max_message_size: usize,
    pub device_message_size: usize,
    pub tick_interval: Duration,
    pub peer_timeout: Duration,
    pub handshake_timeout: Duration,
    pub backlog: usize,
}

/// Who looks after a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// `connect`, which has not seen the peer's hello yet.
    Dialling,
    Accepting {
        listener: ListenerKey,
        deadline: Instant,
    },
    /// Its listener, until `accept` takes it.
    Waiting,
    /// One or both of its halves.
    Held,
    /// Nobody: it delivers what is left.
    Lingering,
}

pub(in crate::connection) struct Link {
    pub(super) key: LinkKey,
    pub(super) phase: Phase,
    pub main: QueueKey,
    /// Requests given to the main queue pair.
    pub(super) posted: u64,
    pub(super) inbox: Inbox,
    pub(super) outbox: Outbox,
    pub(super) lane: Lane,
    pub(super) ending: Ending,
    pub(super) window: Window,
    /// `None` with a shared receive queue.
    own_stock: Option<Stock>,
    /// Why nothing more is sent or arrives.
    pub(super) failure: Option<Error>,

    /// Headers trail the payload, and large messages go in pieces.
    pub(super) plain: bool,
    /// A plain link's accepting side may not send before it has received.
    pub(super) muted: bool,
    /// And so the connecting side must send something.
    must_speak: bool,
    /// A plain link's buffer for the next header.
    trailer: Option<Buffer>,

    pub(super) due: bool,
    pub(super) starved: bool,
    /// The handle that is at work turns the poller next.
    pub wants_turn: bool,
    pub(super) tick_interval: Duration,
    pub(super) next_tick: Instant,
    pub(super) peer_timeout: Duration,
    pub addresses: CmAddresses,
    pub(super) counters: ConnectionCounters,
}

/// Makes a queue pair with a first sequence number of its own.
pub(super) fn create_queue(
    around: &mut Around<'_>,
    key: LinkKey,
    mut settings: QueueSettings,
) -> Result<QueueKey> {
    settings.spec.psn = Psn::new(u32::from_ne_bytes(crate::random::bytes()?));
    let queue = around.engine.create_queue(settings)?;
    around.engine.set_owner(queue, Owner { agent: around.commons.agent, token: key.0 });
    Ok(queue)
}

impl Link {
    pub(super) fn new(key: LinkKey, terms: &Terms, around: &mut Around<'_>) -> Result<Self> {
        let mut settings = QueueSettings::clone(&terms.main);
        let (main, own_stock, depth) = if let Some(most) = terms.shared_depth {
            settings.receiving =
                Receiving::Shared(around.commons.join_shared(around.engine, most)?);
            let main = create_queue(around, key, settings);
            (main.inspect_err(|_| around.commons.leave_shared(around.engine))?, None, terms.depth)
        } else {
            let ring = around.commons.ring(OWN_RING_DEPTH);
            (settings.receiving, settings.spec.receive_depth) = (Receiving::Ring(ring), ring.depth);
            let main = create_queue(around, key, settings)?;
            let depth = terms.depth.min(ring.depth - Stock::reserve_of(ring.depth));
            (main, Some(Stock::new(RingOwner::Queue(main), ring.depth)), depth)
        };
        // Taken now, as the first large message may find the pool spent by its like.
        let address = around.engine.allocator().take(QueuePairAddress::WIRE_LEN).ok().flatten();
        Ok(Self {
            key,
            phase: Phase::Dialling,
            main,
            posted: 0,
            inbox: Inbox::new(terms.max_message_size),
            outbox: Outbox::new(terms, around.engine.allocator().domain()),
            lane: Lane::new(terms.lane.clone(), address),
            ending: Ending::default(),
            window: Window::new(depth, &mut around.commons.budget),
            own_stock,
            failure: None,
            plain: terms.plain,
            muted: false,
            must_speak: false,
            trailer: None,
            due: false,
            starved: false,
            wants_turn: false,
            tick_interval: terms.tick_interval,
            next_tick: Instant::now() + terms.tick_interval,
            peer_timeout: terms.peer_timeout,
            addresses: CmAddresses::default(),
            counters: ConnectionCounters::default(),
        })
    }

    /// This end's hello, with its first credits.
    pub fn hello(&mut self, around: &mut Around<'_>) -> Hello {
        self.refill(around, self.window.due());
        Hello {
            plain: self.plain,
            lends: self.own_stock.is_none(),
            credits: self.grant(around),
            max_message_size: self.inbox.max_message_size as u32,
        }
    }

    pub(super) fn meet(&mut self, peer: Hello, dialled: bool) {
        self.plain |= peer.plain;
        (self.muted, self.must_speak) = (self.plain && !dialled, self.plain && dialled);
        self.outbox.meet(peer, FRAME_SIZE - if self.plain { Header::LEN } else { 0 }, self.plain);
    }

    /// Ends the handshake of the connecting side.
    pub fn open(&mut self, around: &mut Around<'_>, peer: Hello, addresses: CmAddresses) {
        self.meet(peer, true);
        (self.phase, self.addresses) = (Phase::Held, addresses);
        self.wake(around);
        self.wants_turn = true;
    }

    pub(super) fn destroy(mut self, around: &mut Around<'_>) {
        self.discard_outbox(around);
        self.discard_inbox(around);
        self.lane.destroy(around.engine);
        around.engine.close_queue(self.main);
        if self.own_stock.is_none() {
            around.commons.leave_shared(around.engine);
        }
    }

    /// Has the hub run it in the next turn.
    #[inline]
    pub(super) fn wake(&mut self, around: &mut Around<'_>) {
        if !std::mem::replace(&mut self.due, true) {
            around.commons.due.push(self.key);
            around.engine.wake_agent(around.commons.agent);
        }
    }

    /// Has the hub run it when memory has come back.
    #[cold]
    pub(super) fn starve(&mut self, around: &mut Around<'_>) {
        if !std::mem::replace(&mut self.starved, true) {
            around.commons.starved.push(self.key);
        }
        around.commons.run_dry(around.engine);
    }

    /// Takes in what has arrived, and sends what can go.
    #[inline]
    pub(super) fn run(&mut self, around: &mut Around<'_>) {
        if self.phase == Phase::Dialling {
            return self.check_early_frames(around.engine);
        }
        if self.failure.is_none() {
            self.take_arrivals(around);
            if around.engine.failure(self.main).is_some() {
                self.end(around);
            }
        }
        if self.lane.is_in_use() {
            self.run_lane(around);
        }
        if self.failure.is_none() {
            self.run_outbox(around);
            if self.ending.has_begun() {
                self.say_goodbye(around);
            }
            if self.window.is_urgent() || self.must_speak {
                self.send_credits(around);
            }
            if self.own_stock.is_some() {
                self.refill(around, 0);
            }
        }
        self.notify_senders(around);
    }

    /// Frames are left unread until `connect` is polled again, which may be never.
    #[cold]
    fn check_early_frames(&self, engine: &mut Engine) {
        if engine.arrivals(self.main) > self.window.promised() + MOST_EARLY_CONTROL_FRAMES {
            engine.fail(self.main, Violation("a frame without a credit").into());
        }
    }

    #[inline(always)]
    pub(super) fn take_arrivals(&mut self, around: &mut Around<'_>) {
        while let Some(arrival) = around.engine.next_arrival(self.main) {
            if let Err(violation) = self.on_frame(around, arrival) {
                return self.fail(around, violation.into());
            }
        }
    }

    #[inline]
    fn on_frame(&mut self, around: &mut Around<'_>, arrival: Arrival) -> Result<(), Violation> {
        let Arrival { mut buffer, envelope } = arrival;
        let bits = match envelope.immediate() {
            Some(bits) if envelope.written().is_none() && !self.plain => bits,
            _ => self.take_trailer(&mut buffer)?,
        };
        if let Some(credits) = Header::credits_of_message(bits) {
            self.outbox.on_credits(credits)?;
            return self.on_data(around, Frame::Message, buffer);
        }
        self.on_other_frame(around, bits, buffer)
    }

    #[inline(never)]
    fn on_other_frame(
        &mut self,
        around: &mut Around<'_>,
        bits: u32,
        buffer: Buffer,
    ) -> Result<(), Violation> {
        let Header { frame, credits } = Header::decode(bits)?;
        self.outbox.on_credits(credits)?;
        if frame.is_data() {
            return self.on_data(around, frame, buffer);
        }
        self.on_control(around, frame, &buffer)
    }

    #[cold]
    fn take_trailer(&mut self, frame: &mut Buffer) -> Result<u32, Violation> {
        let trailer = frame.last_chunk().filter(|_| self.plain);
        let bits = u32::from_le_bytes(*trailer.ok_or(Violation("a frame without a header"))?);
        frame.truncate(frame.len() - Header::LEN);
        self.muted = false;
        Ok(bits)
    }

    fn on_control(
        &mut self,
        around: &mut Around<'_>,
        frame: Frame,
        payload: &[u8],
    ) -> Result<(), Violation> {
        match frame {
            Frame::Lane => self.on_lane_address(around, payload),
            _ if !payload.is_empty() => Err(Violation("a control frame with a payload")),
            Frame::Pull(count) => {
                self.ending.signs_of_reading += 1;
                (0..count).try_for_each(|_| self.on_pull(around))
            }
            Frame::Finish => self.on_finish(around),
            Frame::Stop(_) => {
                self.on_stop(around, frame);
                Ok(())
            }
            Frame::Return(credits) if self.inbox.is_open() => {
                self.window.on_return(credits.into(), &mut around.commons.budget)?;
                self.redeem(around, credits.into());
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Whether [`Self::post`] may be called now. If not, the link is run again when it may.
    #[inline]
    pub(super) fn can_post(&mut self, around: &mut Around<'_>) -> bool {
        !self.plain || self.prepare_trailer(around)
    }

    #[cold]
    fn prepare_trailer(&mut self, around: &mut Around<'_>) -> bool {
        if self.trailer.is_none() {
            self.trailer = around.engine.allocator().take(Header::LEN).ok().flatten();
        }
        if self.trailer.is_none() {
            self.starve(around);
        }
        self.trailer.is_some() && !self.muted
    }

    /// Stages a frame, with the credits that are due, for the next doorbell.
    #[inline]
    pub(super) fn post(&mut self, around: &mut Around<'_>, frame: Frame, payload: impl Gather) {
        let credits = if let Frame::Large { .. } = frame { 0 } else { self.grant(around) };
        let bits = Header { frame, credits }.encode();
        self.posted += 1;
        if self.posted.is_multiple_of(MAX_DEPTH as u64) {
            self.check_undelivered(around.engine);
        }
        let staged = if self.plain {
            self.post_with_trailer(around.engine, bits, payload)
        } else {
            let request = Message::new(payload).immediate(bits);
            around.engine.send_detached(self.main, request).map_err(Error::from)
        };
        if let Err(error) = staged {
            around.engine.fail(self.main, error);
        }
    }

    /// Frames wait in the poller for as long as the peer posts no receive, so one that acts as if
    /// it had got them could have them pile up without end.
    #[cold]
    fn check_undelivered(&self, engine: &mut Engine) {
        if self.posted - engine.sends_succeeded(self.main) > MOST_UNDELIVERED {
            engine.fail(self.main, Violation("credits for frames that it does not take").into());
        }
    }

    #[cold]
    fn post_with_trailer(
        &mut self,
        engine: &mut Engine,
        bits: u32,
        payload: impl Gather,
    ) -> Result<()> {
        let mut trailer = self.trailer.take().expect("`can_post` comes first");
        trailer.extend_from_slice(&bits.to_le_bytes());
        self.must_speak = false;
        Ok(engine.send_detached(self.main, (payload, trailer))?)
    }

    #[inline]
    fn stock<'a>(own: &'a mut Option<Stock>, shared: &'a mut Option<Stock>) -> &'a mut Stock {
        own.as_mut().or(shared.as_mut()).expect("a link has a ring or shares one")
    }

    /// Grants the credits that are due and have a receive.
    #[inline]
    fn grant(&mut self, around: &mut Around<'_>) -> u16 {
        if self.window.due() == 0 || !self.inbox.is_open() {
            return 0;
        }
        let stock = Self::stock(&mut self.own_stock, &mut around.commons.shared);
        let credits = stock.can_promise(around.engine, self.window.due());
        stock.promised += credits;
        self.window.grant(credits);
        credits as u16
    }

    /// Notes that credits were used, given back or made void.
    #[inline]
    pub(super) fn redeem(&mut self, around: &mut Around<'_>, credits: usize) {
        Self::stock(&mut self.own_stock, &mut around.commons.shared).promised -= credits;
    }

    fn refill(&mut self, around: &mut Around<'_>, credits: usize) {
        let stock = Self::stock(&mut self.own_stock, &mut around.commons.shared);
        if around.commons.dry || !stock.refill(around.engine, credits) {
            self.starve(around);
        }
    }

    /// Sends credits in a frame of their own, unless the pool has no receive for any.
    #[inline(never)]
    pub(super) fn send_credits(&mut self, around: &mut Around<'_>) -> bool {
        if !self.inbox.is_open() || !self.can_post(around) {
            return false;
        }
        self.refill(around, self.window.due());
        let stock = Self::stock(&mut self.own_stock, &mut around.commons.shared);
        let backed = stock.can_promise(around.engine, self.window.due()) > 0;
        if backed || self.must_speak {
            self.post(around, Frame::Pull(0), ());
        }
        backed
    }

    pub fn counters(&self, engine: &Engine) -> ConnectionCounters {
        let lane = self.lane.queue.map_or(0, |lane| engine.doorbells(lane));
        ConnectionCounters {
            requests: self.posted + self.lane.posted,
            doorbells: engine.doorbells(self.main) + lane,
            pool_bytes: self.outbox.queued_bytes
                + self.inbox.pool_bytes()
                + self.lane.fetched_bytes,
            ..self.counters
        }
    }
}
