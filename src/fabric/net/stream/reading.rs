//! From a socket to frames and payloads.
//!
//! Small messages are read many at a time into a staging buffer, and copied to their receives.
//! A large payload is read straight into its place, with only the next header after it.

use super::{
    super::{message::header_of, receives::Common, sockets::Sockets},
    Streams,
    errors::violated,
    frame::{Frame, Violation},
    inbound::Recipient,
    sink::Sink,
};
use crate::fabric::tcp::length_or_errno;
use libc::iovec;
use rustix::{
    io::Errno,
    net::{RecvFlags, recv},
};
use smallvec::SmallVec;
use std::os::fd::AsRawFd;

const STAGING: usize = 64 << 10;
/// From here a payload is worth a read of its own.
const LARGE: usize = 16 << 10;
/// What is staged after a large payload, in the expectation of another.
const PEEK: usize = 128;
const MOST_PARTS: usize = 16;
const READS_A_TURN: usize = 4;

impl Streams {
    /// Reads a bounded amount from a link's socket. Returns whether there was anything.
    pub fn read(&mut self, key: usize, sockets: &mut Sockets, common: &mut Common) -> bool {
        let mut staging = std::mem::take(&mut self.staging);
        staging.resize(STAGING, 0);
        let (mut any, mut outcome) = (false, Ok(()));
        for _ in 0..READS_A_TURN {
            let (len, direct, full) = match self.receive(key, &mut staging, sockets) {
                Err(Errno::AGAIN | Errno::INTR) => break,
                Ok(read @ (1.., ..)) => read,
                ended => {
                    self.staging = staging;
                    self.ended(key, ended.err(), sockets, common);
                    return true;
                }
            };
            any = true;
            if direct > 0 {
                self.payload_arrived(key, direct, common);
            }
            outcome = self.feed(key, &staging[..len - direct], common);
            if outcome.is_err() || !full || !common.outbox.is_empty() {
                break;
            }
        }
        self.staging = staging;
        if any {
            self.fed(key, outcome, sockets, common);
        }
        any
    }

    /// One system call. Gives how much came, how much of that went straight to its place, and
    /// whether more may be waiting.
    fn receive(
        &mut self,
        key: usize,
        staging: &mut [u8],
        sockets: &Sockets,
    ) -> Result<(usize, usize, bool), Errno> {
        let link = &self.links[key];
        let (fd, left, bulk) = (sockets.fd(link.socket), link.inbound.left, link.inbound.bulk);
        let sink = if bulk && left > 0 { self.sink(key) } else { Sink::Nowhere };
        let Sink::Memory { sges, cursor, guard: _guard } = sink else {
            let room = if bulk && left == 0 { PEEK } else { staging.len() };
            let (len, _) = recv(fd, &mut staging[..room], RecvFlags::empty())?;
            return Ok((len, 0, len == room));
        };
        let (mut parts, mut ahead, mut room) = (SmallVec::<[iovec; MOST_PARTS]>::new(), *cursor, 0);
        while parts.len() < MOST_PARTS - 1
            && let Some(stretch) = ahead.advance(sges, left - room)
        {
            parts.push(iovec { iov_base: stretch.as_ptr().cast(), iov_len: stretch.len as usize });
            room += stretch.len as usize;
        }
        let peek = if room == left { PEEK } else { 0 };
        parts.push(iovec { iov_base: staging.as_mut_ptr().cast(), iov_len: peek });
        // SAFETY: a sink's memory is the driver's to write, and a window's is being visited.
        let len = length_or_errno(unsafe {
            libc::recvmsg(fd.as_raw_fd(), &mut header_of(&parts[..]), 0)
        })?;
        cursor.skip(sges, len.min(room));
        Ok((len, len.min(room), len == room + peek))
    }

    /// Follows [`Self::feed`], once the bytes are no longer borrowed.
    fn fed(
        &mut self,
        key: usize,
        outcome: Result<(), Violation>,
        sockets: &mut Sockets,
        common: &mut Common,
    ) {
        if let Err(violation) = outcome {
            return self.end_link(key, &violated(violation), sockets, common);
        }
        let link = &self.links[key];
        sockets.note_arrival(link.socket);
        if link.output.is_some() {
            // A peer that speaks has probably read, too.
            self.mark_dirty(key);
        }
    }

    /// Takes in the next bytes of a link's stream, all of them.
    fn feed(&mut self, key: usize, mut bytes: &[u8], common: &mut Common) -> Result<(), Violation> {
        // Reviewed when its run of frames ends, not after each.
        let mut touched = None;
        while !bytes.is_empty() {
            let inbound = &mut self.links[key].inbound;
            if inbound.left > 0 {
                let payload;
                (payload, bytes) = bytes.split_at(inbound.left.min(bytes.len()));
                self.copy_payload(key, payload, common);
                continue;
            }
            let Some(header) = inbound.headers.read(&mut bytes)? else { break };
            let payload = header.payload as usize;
            if payload > 0 && !matches!(header.frame, Frame::More) {
                inbound.bulk = payload >= LARGE;
            }
            let channel = self.open_channel(header.channel, self.links[key].serial);
            if touched != channel
                && let Some(previous) = std::mem::replace(&mut touched, channel)
            {
                self.review(previous, common);
            }
            if let (Some(channel), Frame::Send(send)) = (channel, header.frame)
                && let Some((whole, rest)) = bytes.split_at_checked(payload)
                && send.len == header.payload
                && self.channels[channel].responder.try_whole_send(send, whole, common)
            {
                bytes = rest;
                continue;
            }
            let recipient = self.serve(key, channel, header, common)?;
            let inbound = &mut self.links[key].inbound;
            (inbound.left, inbound.recipient) = (payload, recipient);
            if payload == 0 && recipient.is_some() {
                self.payload_arrived(key, 0, common);
            }
        }
        if let Some(channel) = touched {
            self.review(channel, common);
        }
        Ok(())
    }

    fn recipient(&self, key: usize) -> Option<Recipient> {
        let link = &self.links[key];
        link.inbound.recipient.filter(|to| self.open_channel(to.number, link.serial).is_some())
    }

    fn sink(&mut self, key: usize) -> Sink<'_> {
        match self.recipient(key) {
            Some(to) if to.answer => self.channels[to.key].requester.answer_sink(),
            Some(to) => self.channels[to.key].responder.sink(),
            None => Sink::Nowhere,
        }
    }

    fn copy_payload(&mut self, key: usize, payload: &[u8], common: &mut Common) {
        let revoked = match self.sink(key) {
            Sink::Memory { sges, cursor, guard: Some(guard) } => {
                if let Some(stretch) = cursor.advance(sges, payload.len()) {
                    guard.write(stretch.address, &payload[..stretch.len as usize]);
                }
                false
            }
            Sink::Memory { sges, cursor, guard: None } => {
                // SAFETY: a sink's memory is the driver's to write.
                unsafe { cursor.scatter(sges, payload.as_ptr(), payload.len()) };
                false
            }
            Sink::Stash(bytes) => {
                bytes.extend_from_slice(payload);
                false
            }
            Sink::Nowhere => false,
            Sink::Revoked => true,
        };
        if revoked
            && let Some(to) = self.recipient(key)
            && let Err(reason) = self.channels[to.key].responder.on_revoked()
        {
            self.refuse(to.key, reason, common);
        }
        self.payload_arrived(key, payload.len(), common);
    }

    fn payload_arrived(&mut self, key: usize, len: usize, common: &mut Common) {
        self.links[key].inbound.left -= len;
        let Some(to) = self.recipient(key) else { return };
        let channel = &mut self.channels[to.key];
        match to.answer {
            true => channel.requester.answer_arrived(len),
            false => channel.responder.arrived(len, common),
        }
        if self.links[key].inbound.left == 0 {
            self.review(to.key, common);
        }
    }
}
