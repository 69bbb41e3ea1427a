//! The receiver's side of a large message: it chooses the way, and tries another if that fails.

use super::{
    super::{
        protocol::{Ending, PeerIndex, Time},
        record::{Claim, Record, Way},
    },
    channels::{Channel, Channels, Turn},
    contacts::Contacts,
};
use crate::{
    address::QueuePairAddress,
    memory::{Buffer, BufferList, Scattered},
    poller::{Engine, OperationKey, WaitList},
};
use slab::Slab;
use std::collections::VecDeque;

/// After so many failures on RC, a message goes in pieces.
const MOST_FAILURES: u8 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Nothing is on its way.
    Offered,
    Queued,
    /// A channel has it.
    Direct,
    /// This many bytes are missing.
    Pieces(u32),
    Landed,
}

pub struct Transfer {
    index: PeerIndex,
    claim: Claim,
    pub len: u32,
    wanted: u32,
    pub stage: Stage,
    failures: u8,
    /// Empty while they are posted.
    pub buffers: BufferList,
    /// The buffers are those of the receive that has it now.
    pub lent: bool,
    /// The sender has it no more.
    pub ending: Option<Ending>,
    /// It counts among what is awaited from the peer.
    awaited: bool,
    pub waiters: WaitList,
}

impl Transfer {
    pub fn is_truncated(&self) -> bool {
        self.wanted < self.len
    }

    fn accept(&self, way: Way, contacts: &mut Contacts) {
        contacts
            .send_control(self.index, Record::Accept { claim: self.claim, len: self.wanted, way });
    }

    fn go_in_pieces(&mut self, contacts: &mut Contacts) {
        self.claim.attempt = self.claim.attempt.wrapping_add(1);
        self.stage = Stage::Pieces(self.wanted);
        self.buffers.iter_mut().for_each(Buffer::clear);
        self.accept(Way::Pieces, contacts);
    }

    /// A truncated one stays with its sender until it is taken, as its receive may be cancelled.
    fn land(&mut self, contacts: &mut Contacts, engine: &mut Engine) {
        self.stage = Stage::Landed;
        if !self.is_truncated() {
            self.release_sender(contacts);
        }
        engine.notify(&mut self.waiters);
    }

    fn release_sender(&mut self, contacts: &mut Contacts) {
        if std::mem::take(&mut self.awaited) {
            contacts[self.index].awaited -= 1;
            let (offer, declined) = (self.claim.offer, self.stage != Stage::Landed);
            contacts.send_control(self.index, Record::Done { offer, declined });
        }
    }
}

pub struct Job {
    transfer: usize,
    receive: Option<OperationKey>,
    connecting: bool,
}

pub struct Transfers {
    pub all: Slab<Transfer>,
    pub channels: Channels<Job>,
    waiting: VecDeque<usize>,
    /// How many have landed through a channel, and in pieces.
    pub direct: u64,
    pub in_pieces: u64,
}

impl Transfers {
    pub fn new(channels: Channels<Job>) -> Self {
        Self { all: Slab::new(), channels, waiting: VecDeque::new(), direct: 0, in_pieces: 0 }
    }

    pub fn add(
        &mut self,
        index: PeerIndex,
        offer: u64,
        len: u32,
        contacts: &mut Contacts,
    ) -> usize {
        contacts[index].awaited += 1;
        self.all.insert(Transfer {
            index,
            claim: Claim { offer, transfer: self.all.vacant_key() as u32, attempt: 0 },
            len,
            wanted: len,
            stage: Stage::Offered,
            failures: 0,
            buffers: BufferList::new(),
            lent: false,
            ending: None,
            awaited: true,
            waiters: WaitList::default(),
        })
    }

    /// Starts fetching an offered message into `buffers`, as far as it fits.
    pub fn fetch(
        &mut self,
        key: usize,
        buffers: BufferList,
        contacts: &mut Contacts,
        engine: &mut Engine,
    ) {
        let transfer = &mut self.all[key];
        transfer.wanted = buffers.byte_capacity().min(transfer.len as usize) as u32;
        (transfer.buffers, transfer.failures) = (buffers, 0);
        if transfer.wanted == 0 {
            transfer.land(contacts, engine);
        } else if self.channels.can_carry(transfer.buffers.byte_capacity(), transfer.buffers.len())
        {
            transfer.stage = Stage::Queued;
            self.waiting.push_back(key);
        } else {
            transfer.go_in_pieces(contacts);
        }
    }

    /// Takes out one that is offered or has landed.
    pub fn remove(&mut self, key: usize, contacts: &mut Contacts) -> Transfer {
        let mut transfer = self.all.remove(key);
        transfer.release_sender(contacts);
        transfer
    }

    fn claimed(&mut self, index: PeerIndex, claim: Claim) -> Option<&mut Transfer> {
        let transfer = self.all.get_mut(claim.transfer as usize);
        transfer.filter(|found| found.awaited && (found.index, found.claim) == (index, claim))
    }

    /// The channel on which this attempt has its receive posted.
    fn channel_of(&mut self, index: PeerIndex, claim: Claim) -> Option<&mut Channel<Job>> {
        self.claimed(index, claim)?;
        let has_it = |job: &Job| job.transfer == claim.transfer as usize && job.receive.is_some();
        self.channels.of_peer(index).filter(|channel| channel.job.as_ref().is_some_and(has_it))
    }

    pub fn link(
        &mut self,
        index: PeerIndex,
        claim: Claim,
        to: QueuePairAddress,
        engine: &mut Engine,
    ) {
        let Some(channel) = self.channel_of(index, claim) else { return };
        if engine.connect(channel.queue, &to).is_err() {
            return channel.abort(engine);
        }
        channel.remote = Some(to);
        channel.job.iter_mut().for_each(|job| job.connecting = true);
    }

    pub fn refused(&mut self, index: PeerIndex, claim: Claim, for_good: bool, engine: &mut Engine) {
        let Some(channel) = self.channel_of(index, claim) else { return };
        channel.abort(engine);
        if for_good {
            self.all[claim.transfer as usize].failures = MOST_FAILURES;
        }
    }

    /// Says whether the piece was in order. One of an earlier attempt is dropped.
    pub fn piece(
        &mut self,
        (index, claim): (PeerIndex, Claim),
        mut bytes: &[u8],
        contacts: &mut Contacts,
        engine: &mut Engine,
    ) -> bool {
        let Some(transfer) = self.claimed(index, claim) else { return true };
        let Stage::Pieces(missing) = transfer.stage else { return false };
        let Some(missing) = missing.checked_sub(bytes.len() as u32) else { return false };
        for buffer in transfer.buffers.iter_mut() {
            let (now, later) = bytes.split_at(bytes.len().min(buffer.capacity() - buffer.len()));
            buffer.extend_from_slice(now);
            bytes = later;
        }
        transfer.stage = Stage::Pieces(missing);
        if missing == 0 {
            transfer.land(contacts, engine);
            self.in_pieces += 1;
        }
        true
    }

    /// Gives up what has not landed of a peer's messages, and says whether it had any. With
    /// `decline`, the peer is told that it may free them.
    pub fn end_peer(
        &mut self,
        (index, ending): (PeerIndex, Ending),
        decline: bool,
        contacts: &mut Contacts,
        engine: &mut Engine,
    ) -> bool {
        self.channels.of_peer(index).into_iter().for_each(|channel| channel.abort(engine));
        if contacts[index].awaited == 0 {
            return false;
        }
        self.waiting.retain(|&key| self.all[key].index != index);
        let mut any = false;
        for (_, transfer) in self.all.iter_mut().filter(|(_, it)| it.index == index && it.awaited) {
            if decline {
                transfer.release_sender(contacts);
            }
            contacts[index].awaited -= u32::from(std::mem::take(&mut transfer.awaited));
            transfer.ending = Some(ending);
            if matches!(transfer.stage, Stage::Queued | Stage::Pieces(_)) {
                transfer.stage = Stage::Offered;
            }
            engine.notify(&mut transfer.waiters);
            any = true;
        }
        any
    }

    /// Hands out channels and follows their work. Says when it is next due.
    #[inline]
    pub fn advance(
        &mut self,
        now: Time,
        contacts: &mut Contacts,
        engine: &mut Engine,
    ) -> Option<Time> {
        if self.all.is_empty() {
            return None;
        }
        (0..self.channels.all.len()).for_each(|place| self.step(place, contacts, engine));
        let mut taken = false;
        self.waiting.retain(|&key| {
            let transfer = &mut self.all[key];
            match self.channels.ask(transfer.index, now, engine) {
                Turn::Wait => return true,
                Turn::Never => transfer.go_in_pieces(contacts),
                Turn::Take(channel) => {
                    channel.job = Some(Job { transfer: key, receive: None, connecting: false });
                    (transfer.stage, taken) = (Stage::Direct, true);
                }
            }
            false
        });
        if taken {
            // A transfer that fails at once is back in the queue, and nothing would announce that.
            return self.advance(now, contacts, engine);
        }
        self.channels.deadline(!self.waiting.is_empty())
    }

    fn step(&mut self, place: usize, contacts: &mut Contacts, engine: &mut Engine) {
        let channel = &mut self.channels.all[place];
        let Some(key) = channel.job.as_ref().map(|job| job.transfer) else { return };
        let transfer = &mut self.all[key];
        let Some(landed) = work(channel, transfer, contacts, engine) else { return };
        channel.job = None;
        if landed {
            self.direct += 1;
            return transfer.land(contacts, engine);
        }
        channel.abort(engine);
        transfer.failures += 1;
        if transfer.ending.is_some() {
            transfer.stage = Stage::Offered;
            engine.notify(&mut transfer.waiters);
        } else if transfer.failures >= MOST_FAILURES {
            transfer.go_in_pieces(contacts);
        } else {
            transfer.stage = Stage::Queued;
            self.waiting.push_front(key);
        }
    }
}

/// Takes a channel's job as far as it goes now. At its end, says whether the message has landed.
fn work(
    channel: &mut Channel<Job>,
    transfer: &mut Transfer,
    contacts: &mut Contacts,
    engine: &mut Engine,
) -> Option<bool> {
    let (queue, warm) = (channel.queue, channel.is_warm(engine));
    let Some(receive) = channel.job.as_ref()?.receive else {
        if transfer.ending.is_some() || (!warm && channel.renew(engine)?.is_err()) {
            return Some(false);
        }
        match engine.receive_into(queue, None, std::mem::take(&mut transfer.buffers)) {
            Ok(receive) => channel.job.as_mut()?.receive = Some(receive),
            Err(failed) => {
                transfer.buffers = failed.into_buffers();
                return Some(false);
            }
        }
        transfer.claim.attempt = transfer.claim.attempt.wrapping_add(1);
        let address = engine.address(queue);
        transfer.accept(if warm { Way::Linked(address) } else { Way::Unlinked(address) }, contacts);
        return None;
    };
    // The sender waits for this, as a card would drop what came before, and retry only much later.
    let job = channel.job.as_mut()?;
    if job.connecting && warm && engine.connected(queue).is_some() {
        job.connecting = false;
        transfer.accept(Way::Linked(engine.address(queue)), contacts);
    }
    let outcome = engine.take_received::<BufferList>(receive)?;
    let received = outcome.is_ok();
    transfer.buffers = outcome.map_or_else(|failed| failed.into_buffers(), |landed| landed.buffers);
    Some(received && transfer.buffers.total_len() == transfer.wanted as usize)
}
