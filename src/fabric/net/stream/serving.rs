//! What each frame from the peer does.

use super::{
    super::receives::Common,
    Streams,
    channel::{CloseNotice, Phase},
    frame::{Frame, Header, Reason, Violation},
    inbound::Recipient,
    responder::Refusal,
};
use crate::{Error, ErrorKind, address::QueuePairNumber, fabric::Status};

/// A peer that causes more refusals than this, and does not read them, is cut off.
const MOST_FAREWELLS: usize = 4096;

impl Streams {
    /// The channel of that number, if it is open on the link with that serial number.
    #[inline]
    pub(super) fn open_channel(&self, number: QueuePairNumber, serial: u64) -> Option<usize> {
        self.find(number).filter(|&key| {
            let channel = &self.channels[key];
            channel.is_on(serial) && matches!(channel.phase, Phase::Open)
        })
    }

    /// Acts on a header for the `open` channel that it names. Returns who takes its payload.
    pub(super) fn serve(
        &mut self,
        link: usize,
        open: Option<usize>,
        header: Header,
        common: &mut Common,
    ) -> Result<Option<Recipient>, Violation> {
        let key = match (header.frame, open) {
            (Frame::Hello { .. }, _) => return self.on_hello(link, header, common).map(|()| None),
            (Frame::Close(reason), _) => {
                self.on_close(link, header.channel, reason, common);
                return Ok(None);
            }
            (_, Some(key)) => key,
            // It was sent before the peer heard that this channel had closed.
            (_, None) => return Ok(None),
        };
        match self.serve_open(key, header, common) {
            Ok(()) => {
                let answer = match header.frame {
                    Frame::Send(_) | Frame::Write(..) | Frame::More => false,
                    Frame::Data => true,
                    _ => return Ok(None),
                };
                return Ok(Some(Recipient { key, number: header.channel, answer }));
            }
            Err(Refusal::Violation(violation)) => return Err(violation),
            Err(Refusal::Fault(reason)) => self.refuse(key, reason, common),
            Err(Refusal::ReceiveTooSmall) => {
                self.stop(key, Status::FLUSHED, Reason::InvalidRequest, common);
            }
        }
        Ok(None)
    }

    fn serve_open(
        &mut self,
        key: usize,
        header: Header,
        common: &mut Common,
    ) -> Result<(), Refusal> {
        let channel = &mut self.channels[key];
        let (requester, responder) = (&mut channel.requester, &mut channel.responder);
        match header.frame {
            Frame::Send(transfer) => responder.on_send(transfer, common)?,
            Frame::Write(transfer, place) => responder.on_write(transfer, place, common)?,
            Frame::More => responder.on_more(header.payload as usize)?,
            Frame::Read { len, place } => responder.on_read(len, place, common)?,
            Frame::CompareSwap { place, expected, new } => {
                responder.on_atomic(place, |old| (old == expected).then_some(new), common)?;
            }
            Frame::FetchAdd { place, add } => {
                responder.on_atomic(place, |old| Some(old.wrapping_add(add)), common)?;
            }
            Frame::Data => requester.on_data(header.payload as usize)?,
            Frame::Value(value) => requester.on_value(value)?,
            Frame::Status { position, credits, fits } => {
                requester.on_status(position, credits, fits)?;
            }
            Frame::Starved { retries } => {
                channel.on_starved(retries);
                if !self.refusing.contains(&key) {
                    self.refusing.push(key);
                }
            }
            Frame::NotReady { credits } => requester.on_not_ready(credits),
            Frame::Ping => responder.ask_for_report(),
            Frame::Hello { .. } | Frame::Close(_) => {}
        }
        Ok(())
    }

    fn on_hello(
        &mut self,
        link: usize,
        header: Header,
        common: &mut Common,
    ) -> Result<(), Violation> {
        let Frame::Hello { from, answer, .. } = header.frame else { return Ok(()) };
        if let Some(key) = self.find(header.channel) {
            let channel = &mut self.channels[key];
            if channel.is_on(self.links[link].serial)
                && channel.hello_frame(answer, true) == Some(header.frame)
            {
                channel.phase = Phase::Open;
                channel.hello = if answer { channel.hello } else { Some(true) };
                self.review(key, common);
                return Ok(());
            }
            if let Phase::Unlinked = channel.phase {
                // It sends a hello of its own when it connects, and that one is answered.
                return Ok(());
            }
        }
        if self.links[link].close_notices.len() >= MOST_FAREWELLS {
            return Err(Violation("hellos to queue pairs that are not there"));
        }
        self.links[link].close_notices.push_back(CloseNotice::refusal(from));
        self.mark_dirty(link);
        Ok(())
    }

    fn on_close(
        &mut self,
        link: usize,
        number: QueuePairNumber,
        reason: Reason,
        common: &mut Common,
    ) {
        let serial = self.links[link].serial;
        let Some(key) = self.find(number).filter(|&key| self.channels[key].is_on(serial)) else {
            return;
        };
        // Off the link its memory is no longer lent, so all that the peer has served can complete.
        self.leave_link(key, None);
        let channel = &mut self.channels[key];
        channel.requester.hand_over();
        channel.requester.retire(number, &mut common.outbox);
        let status = match reason {
            Reason::InvalidRequest if channel.is_reliable() => Status::REMOTE_INVALID_REQUEST,
            Reason::AccessDenied if channel.is_reliable() => Status::REMOTE_ACCESS,
            _ => {
                let error = Error::new(ErrorKind::Disconnected, "the peer closed its queue pair");
                return self.fail(key, error, None, common);
            }
        };
        if channel.requester.has_begun() {
            self.stop(key, status, Reason::Stopped, common);
        } else {
            self.fail(key, status.to_error(false, 0), None, common);
        }
    }
}
