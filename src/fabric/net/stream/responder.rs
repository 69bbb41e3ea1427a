//! The half of a channel that serves the peer's requests, each as it arrives. It does no I/O.

use super::{
    super::{
        receives::{Common, Posting, Receives, received},
        windows::Permit,
    },
    answers::{Answer, Answers},
    credits::Credits,
    frame::{Frame, MAX_READS, Place, REQUEST_COST, Reason, Transfer, Violation},
    sink::Sink,
};
use crate::{
    address::QueuePairNumber,
    fabric::{
        Access, Completion, QueueId, QueueSpec, Status, TransportKind,
        soft::{Cursor, Landing},
    },
};
use std::{
    collections::VecDeque,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

pub(super) struct Responder {
    number: QueuePairNumber,
    reliable: bool,
    pub receives: Receives,
    pub credits: Credits,
    pub answers: Answers,
    /// How far requests are served, and how much of that the peer has been told.
    position: u64,
    reported: u64,
    report_asked: bool,
    arriving: Option<Arriving>,
    landing: Landing,
    /// Messages that found the shared queue empty. A WRITE's notice has no bytes.
    stash: VecDeque<(Transfer, Option<Vec<u8>>)>,
}

struct Arriving {
    transfer: Transfer,
    left: usize,
    target: Target,
}

enum Target {
    Landing,
    Stash(Vec<u8>),
    /// An empty WRITE has no permit.
    Window(Option<Permit>, Cursor),
    /// A forbidden WRITE on UC, which is dropped in silence.
    Nowhere,
}

/// Why a request was not served.
pub(super) enum Refusal {
    /// It ends the whole connection.
    Violation(Violation),
    /// It ends this channel.
    Fault(Reason),
    /// Likewise, and a receive's completion has said so.
    ReceiveTooSmall,
}

impl From<Violation> for Refusal {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

const DENIED: Refusal = Refusal::Fault(Reason::AccessDenied);
const INVALID: Refusal = Refusal::Fault(Reason::InvalidRequest);

impl Responder {
    pub fn new(number: QueuePairNumber, spec: &QueueSpec) -> Self {
        Self {
            number,
            reliable: spec.transport == TransportKind::ReliableConnected,
            receives: Receives::new(spec),
            credits: Credits::default(),
            answers: Answers::default(),
            position: 0,
            reported: 0,
            report_asked: false,
            arriving: None,
            landing: Landing::default(),
            stash: VecDeque::new(),
        }
    }

    #[inline]
    pub fn post(&mut self, posting: Posting<'_>) {
        if let Receives::Own(queue) = &mut self.receives {
            let before = queue.len();
            self.credits.note_posted(posting.add_to(queue), before);
        }
    }

    pub fn has_stash(&self) -> bool {
        !self.stash.is_empty()
    }

    #[inline]
    fn spare_credits(&self, common: &Common) -> u32 {
        let arriving = self.arriving.as_ref().is_some_and(|arriving| match arriving.target {
            Target::Stash(_) => true,
            Target::Window(..) => arriving.transfer.immediate.is_some(),
            Target::Landing | Target::Nowhere => false,
        });
        self.credits.spare(&self.receives, &common.shared, self.stash.len() + usize::from(arriving))
    }

    /// Whether a status is worth a packet of its own: the peer waits for it, or soon will.
    #[inline]
    pub fn owes_status(&self, common: &Common) -> bool {
        self.report_asked || self.spare_credits(common) >= self.credits.outstanding().max(1)
    }

    /// Whether a status would tell the peer anything.
    #[inline]
    pub fn has_news(&self, common: &Common) -> bool {
        self.report_asked || self.position != self.reported || self.spare_credits(common) > 0
    }

    #[inline]
    pub fn status(&mut self, common: &Common) -> Frame {
        self.credits.granted = self.credits.granted.wrapping_add(self.spare_credits(common));
        self.acknowledgement(self.credits.fits(&self.receives, &common.shared))
    }

    /// A status that grants nothing new.
    #[inline]
    pub fn acknowledgement(&mut self, fits: u32) -> Frame {
        (self.reported, self.report_asked) = (self.position, false);
        Frame::Status { position: self.position, credits: self.credits.granted, fits }
    }

    pub fn ask_for_report(&mut self) {
        self.report_asked = true;
    }

    /// Takes a SEND that is all there, if the next receive is a plain one that holds it.
    #[inline]
    pub fn try_whole_send(&mut self, send: Transfer, bytes: &[u8], common: &mut Common) -> bool {
        if self.arriving.is_some() || self.has_stash() || self.credits.outstanding() == 0 {
            return false;
        }
        let queue = self.receives.queue(&mut common.shared);
        let Some(receive) = queue.take_plain(bytes.len()) else { return false };
        // SAFETY: the receive was posted and holds that many bytes.
        unsafe { receive.sge.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        let _ = self.credits.spend();
        self.credits.note_taken();
        common.outbox.push(received(receive.id, self.number, send.len, send.immediate));
        self.served(send);
        true
    }

    #[inline]
    fn served(&mut self, transfer: Transfer) {
        self.position += REQUEST_COST + u64::from(transfer.len);
        self.report_asked |= transfer.acknowledge;
    }

    fn expect_no_transfer(&self) -> Result<(), Violation> {
        self.arriving.as_ref().map_or(Ok(()), |_| Err(Violation("a request inside another")))
    }

    /// Takes the next receive into the landing, unless earlier messages wait for it.
    fn take_receive(&mut self, common: &mut Common) -> bool {
        let taken =
            !self.has_stash() && self.receives.queue(&mut common.shared).take(&mut self.landing);
        if taken {
            self.credits.note_taken();
        }
        taken
    }

    pub fn on_send(&mut self, transfer: Transfer, common: &mut Common) -> Result<(), Refusal> {
        self.expect_no_transfer()?;
        self.credits.spend()?;
        let left = transfer.len as usize;
        let target = if !self.take_receive(common) {
            if transfer.len > self.credits.fits(&self.receives, &common.shared) {
                return Err(INVALID);
            }
            Target::Stash(Vec::new())
        } else if left <= self.landing.capacity {
            Target::Landing
        } else {
            common.outbox.end(self.number, self.landing.id, Status::LOCAL_LENGTH);
            return Err(Refusal::ReceiveTooSmall);
        };
        self.arriving = Some(Arriving { transfer, left, target });
        Ok(())
    }

    pub fn on_write(
        &mut self,
        transfer: Transfer,
        place: Place,
        common: &Common,
    ) -> Result<(), Refusal> {
        self.expect_no_transfer()?;
        if transfer.immediate.is_some() {
            self.credits.spend()?;
        }
        let target = match permit(place, transfer.len, Access::WRITE, common) {
            Ok(permit) => Target::Window(permit, Cursor::default()),
            Err(refusal) if self.reliable => return Err(refusal),
            Err(_) => Target::Nowhere,
        };
        self.arriving = Some(Arriving { transfer, left: transfer.len as usize, target });
        Ok(())
    }

    /// Checks that the transfer under way has `len` bytes to come.
    pub fn on_more(&self, len: usize) -> Result<(), Violation> {
        match &self.arriving {
            Some(arriving) if len <= arriving.left => Ok(()),
            _ => Err(Violation("more bytes than a request announced")),
        }
    }

    /// Where the transfer's next bytes go.
    pub fn sink(&mut self) -> Sink<'_> {
        let Some(Arriving { target, .. }) = &mut self.arriving else { return Sink::Nowhere };
        match target {
            Target::Landing => {
                let Landing { sges, cursor, .. } = &mut self.landing;
                Sink::Memory { sges, cursor, guard: None }
            }
            Target::Stash(bytes) => Sink::Stash(bytes),
            Target::Window(Some(permit), cursor) => match permit.enter() {
                None => Sink::Revoked,
                guard => Sink::Memory { sges: std::slice::from_ref(&permit.span), cursor, guard },
            },
            Target::Window(None, _) | Target::Nowhere => Sink::Nowhere,
        }
    }

    /// The window of the WRITE under way was revoked.
    pub fn on_revoked(&mut self) -> Result<(), Reason> {
        if let Some(arriving) = &mut self.arriving {
            arriving.target = Target::Nowhere;
        }
        if self.reliable { Err(Reason::AccessDenied) } else { Ok(()) }
    }

    /// Notes that `len` bytes went into [`Self::sink`].
    pub fn arrived(&mut self, len: usize, common: &mut Common) {
        let finished = self.arriving.take_if(|arriving| {
            arriving.left -= len;
            arriving.left == 0
        });
        let Some(Arriving { transfer, target, .. }) = finished else { return };
        self.served(transfer);
        match target {
            Target::Landing => self.complete(transfer, false, common),
            Target::Stash(bytes) => self.stash.push_back((transfer, Some(bytes))),
            Target::Window(..) if transfer.immediate.is_some() => match self.take_receive(common) {
                true => self.complete(transfer, true, common),
                false => self.stash.push_back((transfer, None)),
            },
            Target::Window(..) | Target::Nowhere => {}
        }
        self.deliver_stash(common);
    }

    fn complete(&self, transfer: Transfer, written: bool, common: &mut Common) {
        let completion = received(self.landing.id, self.number, transfer.len, transfer.immediate);
        let opcode = if written { Completion::WRITTEN } else { completion.opcode };
        common.outbox.push(Completion { opcode, ..completion });
    }

    /// Moves stashed messages into what the shared queue has now.
    pub fn deliver_stash(&mut self, common: &mut Common) {
        // While there is a stash no transfer uses the landing, as later ones are stashed too.
        while self.has_stash()
            && self.receives.queue(&mut common.shared).take(&mut self.landing)
            && let Some((transfer, bytes)) = self.stash.pop_front()
        {
            if let Some(bytes) = &bytes {
                // SAFETY: the receive was just taken.
                unsafe { self.landing.write(bytes.as_ptr(), bytes.len()) };
            }
            self.complete(transfer, bytes.is_none(), common);
        }
    }

    fn expect_room_for_answer(&self) -> Result<(), Refusal> {
        self.expect_no_transfer()?;
        if self.answers.len() >= MAX_READS.into() {
            return Err(Violation("more READs and atomics at once than the limit").into());
        }
        if self.reliable { Ok(()) } else { Err(INVALID) }
    }

    fn answer(&mut self, answer: Answer) {
        self.answers.push(answer);
        self.position += REQUEST_COST;
    }

    pub fn on_read(&mut self, len: u32, place: Place, common: &Common) -> Result<(), Refusal> {
        self.expect_room_for_answer()?;
        self.answer(permit(place, len, Access::READ, common)?.map_or(Answer::NoData, Answer::Data));
        Ok(())
    }

    /// Applies `change`, which gives the word's new value if it is to have one.
    pub fn on_atomic(
        &mut self,
        place: Place,
        change: impl FnMut(u64) -> Option<u64>,
        common: &Common,
    ) -> Result<(), Refusal> {
        self.expect_room_for_answer()?;
        if !place.address.get().is_multiple_of(8) {
            return Err(INVALID);
        }
        let permit = permit(place, 8, Access::ATOMIC, common)?.ok_or(DENIED)?;
        let _guard = permit.enter().ok_or(DENIED)?;
        // SAFETY: the word is in an open window, and aligned as its remote address is.
        let word = unsafe { AtomicU64::from_ptr(permit.span.as_ptr().cast()) };
        let (Ok(old) | Err(old)) = word.fetch_update(SeqCst, SeqCst, change);
        self.answer(Answer::Value(old));
        Ok(())
    }

    /// Flushes every receive that this end holds.
    pub fn stop(&mut self, queue: QueueId, common: &mut Common) {
        if let Some(Arriving { target: Target::Landing, .. }) = self.arriving.take() {
            common.outbox.end(self.number, self.landing.id, Status::FLUSHED);
        }
        self.stash = VecDeque::new();
        self.receives.stop(queue, self.number, &mut common.outbox);
    }
}

/// As on a card, an empty access names no window and is always allowed.
fn permit(
    place: Place,
    len: u32,
    access: Access,
    common: &Common,
) -> Result<Option<Permit>, Refusal> {
    if len == 0 {
        return Ok(None);
    }
    common.windows.permit(place.address, place.key, len, access).map(Some).ok_or(DENIED)
}
