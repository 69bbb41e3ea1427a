//! From channels to sockets: one write for each link, and one submission for all of them.

use super::{
    super::{message::Message, receives::Common, sockets::Sockets},
    Streams,
    errors::lost,
    frame::{Frame, Header, Reason},
    link::Link,
};
use crate::address::QueuePairNumber;
use rustix::io::Errno;

/// A full socket is tried this often before the selector is asked to say when it has room.
const MOST_REFUSED_WRITES: u8 = 64;
const MOST_SPARE_OUTPUTS: usize = 1024;

impl Streams {
    /// Writes once to each link that has something to say. Returns whether there was any.
    #[inline]
    pub fn write(&mut self, sockets: &mut Sockets, common: &mut Common) -> bool {
        let any = !self.dirty.is_empty();
        if any {
            self.write_dirty(sockets, common);
        }
        any
    }

    fn write_dirty(&mut self, sockets: &mut Sockets, common: &mut Common) {
        let mut writing = std::mem::take(&mut self.writing);
        std::mem::swap(&mut writing, &mut self.dirty);
        self.messages.clear();
        writing.retain(|&key| {
            self.links[key].dirty = false;
            self.fill(key, common);
            let link = &self.links[key];
            let Some(output) = link.output.as_ref().filter(|output| !output.parts().is_empty())
            else {
                self.drained(key, sockets, common);
                return false;
            };
            self.messages.push(Message::new(sockets.fd(link.socket), output.parts()));
            true
        });
        // SAFETY: no socket or output that the messages name has been touched since.
        unsafe { sockets.send(&mut self.messages) };
        for (index, key) in writing.drain(..).enumerate() {
            self.written(key, self.messages[index].outcome, sockets, common);
        }
        self.writing = writing;
        while let Some(key) = self.revoked.pop() {
            self.refuse(key, Reason::AccessDenied, common);
        }
    }

    /// Gives the link an output, unless the last is still unsent.
    fn fill(&mut self, key: usize, common: &Common) {
        let link = &mut self.links[key];
        if link.output.is_some() || link.mute {
            return;
        }
        let output = link.output.insert(self.spare_outputs.pop().unwrap_or_default());
        if link.health.take_ping() {
            Header::bare(QueuePairNumber::default(), Frame::Ping).encode(output.own());
        }
        while !output.is_full()
            && link.close_notices.front_mut().is_some_and(|last| last.write(output))
        {
            link.close_notices.pop_front();
        }
        while !output.is_full()
            && let Some(key) = link.queued.pop_front()
        {
            let channel = &mut self.channels[key];
            channel.queued = false;
            if channel.write(output, common).is_err() {
                self.revoked.push(key);
            }
            link.in_output.push(key);
        }
        output.seal();
    }

    fn written(
        &mut self,
        key: usize,
        outcome: Result<usize, Errno>,
        sockets: &mut Sockets,
        common: &mut Common,
    ) {
        self.schedule_checks(key);
        let Link { output: Some(output), refused_writes, socket, mute, health, .. } =
            &mut self.links[key]
        else {
            return;
        };
        match outcome {
            Ok(len) => {
                output.consume(len);
                health.note_written(len);
                *refused_writes = 0;
            }
            Err(Errno::AGAIN | Errno::INTR) => *refused_writes = refused_writes.saturating_add(1),
            // The peer is gone, but what it sent first is still to be read, and then the end.
            Err(Errno::PIPE | Errno::CONNRESET) => {
                *mute = true;
                self.links[key].output = None;
                return;
            }
            Err(cause) => {
                return self.end_link(key, &lost(Some(cause)), sockets, common);
            }
        }
        if output.parts().is_empty() {
            return self.drained(key, sockets, common);
        }
        output.leave_windows();
        if *refused_writes < MOST_REFUSED_WRITES || !sockets.await_room(*socket) {
            self.mark_dirty(key);
        }
    }

    /// The kernel has all of the link's output.
    fn drained(&mut self, key: usize, sockets: &mut Sockets, common: &mut Common) {
        if let Some(mut output) = self.links[key].output.take() {
            output.clear();
            if self.spare_outputs.len() < MOST_SPARE_OUTPUTS {
                self.spare_outputs.push(output);
            }
            self.links[key].in_output.reverse();
            while let Some(channel) = self.links[key].in_output.pop() {
                self.channels[channel].requester.hand_over();
                self.review(channel, common);
            }
        }
        let link = &self.links[key];
        if !link.mute && (!link.queued.is_empty() || !link.close_notices.is_empty()) {
            self.mark_dirty(key);
        } else if link.health.is_abandoned() {
            self.hang_up(key, sockets, common);
        }
    }
}
