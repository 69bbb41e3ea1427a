//! A connected queue pair: both its halves, and how far it has come with its peer.

use super::{
    answers::{Answers, Revoked},
    frame::{Frame, Header, Reason},
    requester::Requester,
    responder::Responder,
};
use crate::{
    Error,
    address::{QueuePairAddress, QueuePairNumber},
    fabric::{
        QueueId, QueueSpec, TransportKind,
        net::{output::Output, receives::Common},
    },
};
use std::time::{Duration, Instant};

/// How long a UC message waits for a receive before it is dropped.
const UNRELIABLE_PATIENCE: Duration = Duration::from_millis(100);

pub(super) struct Channel {
    pub id: QueueId,
    pub address: QueuePairAddress,
    pub spec: QueueSpec,
    pub peer: Option<QueuePairAddress>,
    pub phase: Phase,
    /// Its link's key and serial number, while it is greeting or open.
    pub link: Option<(usize, u64)>,
    /// It is in its link's list of those with something to write.
    pub queued: bool,
    /// A hello to send, and whether that answers the peer's.
    pub hello: Option<bool>,
    pub requester: Requester,
    pub responder: Responder,
    /// When to tell a starved peer that there is no receive, unless the credits have moved on.
    pub refusal_due: Option<(Instant, u32)>,
    /// The credits at the last such refusal, and whether it is still to be sent.
    pub refused: Option<(u32, bool)>,
    /// Alternates, so that neither answers nor requests starve the other.
    pub requests_first: bool,
}

pub(super) enum Phase {
    Unlinked,
    /// On a link, until the peer's hello.
    Greeting,
    Open,
    /// Off its link. The error is reported once the stash is delivered; then the poller stops it.
    Failed(Option<Error>),
    Stopped,
}

/// What a channel still has to say when it leaves its link.
pub(super) struct CloseNotice {
    pub channel: QueuePairNumber,
    pub answers: Answers,
    pub status: Option<Frame>,
    pub reason: Reason,
}

impl Channel {
    pub fn new(id: QueueId, address: QueuePairAddress, spec: QueueSpec) -> Self {
        Self {
            id,
            address,
            peer: None,
            phase: Phase::Unlinked,
            link: None,
            queued: false,
            hello: None,
            requester: Requester::new(&spec),
            responder: Responder::new(address.number, &spec),
            refusal_due: None,
            refused: None,
            requests_first: false,
            spec,
        }
    }

    pub fn is_reliable(&self) -> bool {
        self.spec.transport == TransportKind::ReliableConnected
    }

    #[inline]
    pub fn is_on(&self, serial: u64) -> bool {
        self.link.is_some_and(|(_, own)| own == serial)
    }

    /// The hello that this end sends, or with `incoming` the one that it expects.
    pub fn hello_frame(&self, answer: bool, incoming: bool) -> Option<Frame> {
        let (own, peer) = (self.address, self.peer?);
        let (from, to) = if incoming { (peer, own) } else { (own, peer) };
        let reliable = self.is_reliable();
        Some(Frame::Hello {
            from: from.number,
            from_psn: from.psn,
            to_psn: to.psn,
            reliable,
            answer,
        })
    }

    #[inline]
    fn has_traffic(&self) -> bool {
        !self.responder.answers.is_empty()
            || matches!(self.refused, Some((_, true)))
            || (matches!(self.phase, Phase::Open) && self.requester.has_frames())
    }

    #[inline]
    pub fn wants_to_write(&self, common: &Common) -> bool {
        self.has_traffic() || self.hello.is_some() || self.responder.owes_status(common)
    }

    /// Frames what it has to say, until the output is full.
    #[inline]
    pub fn write(&mut self, output: &mut Output, common: &Common) -> Result<(), Revoked> {
        let Some(QueuePairAddress { number: to, .. }) = self.peer else { return Ok(()) };
        if let Some(hello) = self.hello.take().and_then(|answer| self.hello_frame(answer, false)) {
            Header::bare(to, hello).encode(output.own());
            // The peer ignored any status that came before it was on the link.
            self.responder.ask_for_report();
        }
        if self.responder.has_news(common) {
            Header::bare(to, self.responder.status(common)).encode(output.own());
        }
        if !matches!(self.phase, Phase::Open) {
            return Ok(());
        }
        self.requests_first = !self.requests_first;
        if self.requests_first {
            self.requester.write(to, output);
        }
        self.responder.answers.write(to, output)?;
        self.requester.write(to, output);
        if let Some((credits, unsent @ true)) = &mut self.refused {
            *unsent = false;
            Header::bare(to, Frame::NotReady { credits: *credits }).encode(output.own());
        }
        Ok(())
    }

    /// The peer has no credit, and waits for `retries` of this end's pauses.
    pub fn on_starved(&mut self, retries: u8) {
        let credits = &self.responder.credits;
        if credits.outstanding() > 0 {
            return;
        }
        let patience = match self.refused {
            _ if self.is_reliable() => self.spec.rnr_delay.saturating_mul(retries.into()),
            Some((refused_at, _)) if refused_at == credits.granted => Duration::ZERO,
            _ => UNRELIABLE_PATIENCE,
        };
        let due = Instant::now().checked_add(patience);
        self.refusal_due = due.map(|due| (due, credits.granted));
    }

    /// Queues the refusal if it is due. A credit granted meanwhile makes the peer ignore it.
    pub fn refuse_if_due(&mut self, now: Instant) {
        if let Some((_, credits)) = self.refusal_due.take_if(|(due, _)| *due <= now)
            && credits == self.responder.credits.granted
        {
            self.refused = Some((credits, true));
        }
    }

    pub fn close_notice(&mut self, reason: Reason) -> Option<CloseNotice> {
        // A fault is that of the oldest unfinished request, so those before it get their answers.
        let answers = std::mem::take(&mut self.responder.answers);
        let answers = if reason == Reason::Stopped { Answers::default() } else { answers };
        let status = matches!(self.phase, Phase::Open).then(|| self.responder.acknowledgement(0));
        Some(CloseNotice { channel: self.peer?.number, answers, status, reason })
    }
}

impl CloseNotice {
    /// Turns down a hello from `channel`.
    pub fn refusal(channel: QueuePairNumber) -> Self {
        Self { channel, answers: Answers::default(), status: None, reason: Reason::Stopped }
    }

    /// Frames as much as fits. Returns whether that was all.
    pub fn write(&mut self, output: &mut Output) -> bool {
        if self.answers.write(self.channel, output).is_err() {
            self.reason = Reason::AccessDenied;
        }
        if self.answers.is_empty() {
            for frame in self.status.into_iter().chain([Frame::Close(self.reason)]) {
                Header::bare(self.channel, frame).encode(output.own());
            }
        }
        self.answers.is_empty()
    }
}
