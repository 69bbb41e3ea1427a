//! Messages that wait for a receive, the room that they take, and receives that wait for them.

use super::{
    super::{
        Filter, Peer,
        matching::{Label, Posted, Unexpected},
        protocol::PeerIndex,
    },
    contacts::Contacts,
    parts::Kept,
};
use crate::{
    Result,
    memory::{Allocator, Buffer, BufferList},
    poller::{Engine, WaitList},
};
use slab::Slab;

/// What an entry of the queue counts for, beside its bytes.
const ENTRY_CHARGE: usize = 128;
/// A peer with no more than this waiting is not paused, however full others have made the queue.
const ALLOWANCE: u32 = 16 << 10;

/// One or more messages of one peer and one tag.
pub struct Item {
    pub source: Peer,
    pub tag: u64,
    /// The place of its first message among all that have arrived.
    pub order: u64,
    pub content: Content,
}

pub enum Content {
    /// `count` messages of `len` bytes each.
    Run { bytes: Kept, len: u32, count: u16 },
    /// A large message, by its key among the [`Transfers`](super::incoming::Transfers).
    Offer(usize),
}

impl Item {
    #[inline]
    fn label(&self) -> Label {
        Label { source: self.source.index.0, tag: self.tag }
    }

    #[inline]
    pub fn count(&self) -> u16 {
        if let Content::Run { count, .. } = self.content { count } else { 1 }
    }

    #[inline]
    fn byte_len(&self) -> usize {
        if let Content::Run { bytes, .. } = &self.content { bytes.len() } else { 0 }
    }

    /// Takes the first `most` messages off, if it has more.
    #[inline]
    fn split_front(&mut self, most: usize) -> Option<Self> {
        let Content::Run { bytes, len, count } = &mut self.content else { return None };
        let taken = u16::try_from(most).ok().filter(|most| most < count)?;
        let front = bytes.split_to(most * *len as usize);
        let content = Content::Run { bytes: front, len: *len, count: taken };
        *count -= taken;
        self.order += u64::from(taken);
        Some(Self {
            source: self.source,
            tag: self.tag,
            order: self.order - u64::from(taken),
            content,
        })
    }
}

/// A receive that was not served at once.
#[derive(Default)]
pub struct Receive {
    pub outcome: Option<Result<Item>>,
    /// The caller's buffers, unless a transfer has them.
    pub own: Option<BufferList>,
    pub waiters: WaitList,
}

/// A pool buffer that waiting messages keep from its pool.
pub struct Pin {
    pub size: usize,
    key: Option<usize>,
}

impl Pin {
    #[inline]
    pub fn new(size: usize) -> Self {
        Self { size, key: None }
    }
}

/// Counts pinned buffers, each once however many messages share it.
pub struct Pins {
    /// The users and the size of each.
    buffers: Slab<(u32, usize)>,
    room: usize,
    /// A receive has found the pool spent, and none has been served from it since.
    closed: bool,
}

impl Pins {
    /// Counts the buffer, unless there is no room for it. `pin` must then be [released](Self::release).
    #[inline]
    pub fn reserve(&mut self, pin: &mut Pin) -> Option<usize> {
        if self.closed {
            return None;
        }
        if pin.key.is_none() {
            self.room = self.room.checked_sub(pin.size)?;
            pin.key = Some(self.buffers.insert((1, pin.size)));
        }
        pin.key
    }

    #[inline]
    pub fn release(&mut self, pin: Pin) {
        self.leave(pin.key);
    }

    #[inline]
    fn leave(&mut self, key: Option<usize>) {
        let Some(key) = key else { return };
        self.buffers[key].0 -= 1;
        if self.buffers[key].0 == 0 {
            self.room += self.buffers.remove(key).1;
        }
    }
}

pub struct Inbox {
    pub posted: Posted<Receive>,
    /// Each with the key of its pin.
    unexpected: Unexpected<(Item, Option<usize>)>,
    pub pins: Pins,
    /// The messages that have arrived so far.
    pub arrived: u64,
    /// What the unexpected messages count for.
    pub charged: usize,
    limit: usize,
    paused: Vec<PeerIndex>,
    /// Receives that were just given a large message.
    pub offered: Vec<usize>,
}

impl Inbox {
    /// Waiting messages keep `pool_share` bytes of the pool at most.
    pub fn new(limit: usize, pool_share: usize) -> Self {
        let (posted, unexpected, paused, offered) = Default::default();
        let pins = Pins { buffers: Slab::new(), room: pool_share, closed: false };
        Self { posted, unexpected, pins, arrived: 0, charged: 0, limit, paused, offered }
    }

    /// Takes new messages, which lie in the buffer of `pin`.
    #[inline]
    pub fn arrive(
        &mut self,
        (index, tag): (PeerIndex, u64),
        content: Content,
        pin: &mut Pin,
        contacts: &mut Contacts,
        engine: &mut Engine,
    ) {
        let item = Item { source: contacts.handle(index), tag, order: self.arrived, content };
        self.arrived += u64::from(item.count());
        let Some(mut item) = self.serve_posted(item, contacts, engine) else { return };
        let mut pinned = None;
        if let Content::Run { bytes: bytes @ Kept::Pool(_), .. } = &mut item.content {
            pinned = self.pins.reserve(pin);
            match pinned {
                Some(key) => self.pins.buffers[key].0 += 1,
                None => bytes.move_to_heap(),
            }
        }
        self.charge(&item, contacts);
        self.unexpected.push(item.label(), item.order, (item, pinned));
    }

    /// Takes back what a cancelled receive had been given.
    pub fn restore(&mut self, item: Item, contacts: &mut Contacts, engine: &mut Engine) {
        if let Some(item) = self.serve_posted(item, contacts, engine) {
            self.charge(&item, contacts);
            self.unexpected.restore(item.label(), item.order, (item, None));
        }
    }

    /// Gives a message to each receive that waits for one, and returns the rest.
    #[inline]
    fn serve_posted(
        &mut self,
        mut item: Item,
        contacts: &mut Contacts,
        engine: &mut Engine,
    ) -> Option<Item> {
        while let Some(key) = self.posted.find(item.label()) {
            let Some(first) = item.split_front(1) else {
                if let Content::Offer(_) = item.content {
                    self.offered.push(key);
                }
                self.settle(key, Ok(item), contacts, engine);
                return None;
            };
            self.settle(key, Ok(first), contacts, engine);
        }
        Some(item)
    }

    /// Ends the wait of a posted receive.
    #[inline]
    pub fn settle(
        &mut self,
        key: usize,
        outcome: Result<Item>,
        contacts: &mut Contacts,
        engine: &mut Engine,
    ) {
        let (pattern, receive) = self.posted.retire(key);
        if let Some(source) = pattern.source {
            contacts[PeerIndex(source)].awaited -= 1;
        }
        receive.outcome = Some(outcome);
        engine.notify(&mut receive.waiters);
    }

    /// The oldest waiting messages that `filter` takes, up to `most`, if they are `wanted`.
    #[inline]
    pub fn take(
        &mut self,
        filter: &Filter,
        most: usize,
        wanted: impl FnOnce(&Content) -> bool,
        contacts: &mut Contacts,
    ) -> Option<Item> {
        let key = self.unexpected.find(&filter.pattern())?;
        let (order, (item, _)) = self.unexpected.get(key);
        wanted(&item.content).then_some(())?;
        let Some(front) = item.split_front(most) else { return Some(self.remove(key, contacts)) };
        *order = item.order;
        self.discharge(front.source, front.byte_len(), contacts);
        Some(front)
    }

    #[inline]
    fn remove(&mut self, key: usize, contacts: &mut Contacts) -> Item {
        let (item, pinned) = self.unexpected.remove(key);
        self.pins.leave(pinned);
        self.discharge(item.source, item.byte_len() + ENTRY_CHARGE, contacts);
        item
    }

    /// A buffer for a message that a receive has been given, or `None` if it has to wait. Messages
    /// that came later must not be what it waits for, so they leave a spent pool for the heap.
    pub fn claim_buffer(&mut self, len: usize, pool: &Allocator) -> Result<Option<Buffer>> {
        let mut taken = pool.take(len);
        if !matches!(taken, Ok(Some(_))) && !self.pins.closed {
            for (item, pinned) in self.unexpected.items() {
                if let Content::Run { bytes, .. } = &mut item.content {
                    bytes.move_to_heap();
                    self.pins.leave(pinned.take());
                }
            }
            taken = pool.take(len);
        }
        self.pins.closed = matches!(taken, Ok(None));
        taken
    }

    /// Moves the `len` bytes that a receive has been given from the heap to the pool, if it has room.
    pub fn move_to_pool(&mut self, key: usize, len: usize, pool: &Allocator) -> Result<bool> {
        let Some(mut buffer) = self.claim_buffer(len, pool)? else { return Ok(false) };
        if let Some(Ok(Item { content: Content::Run { bytes, .. }, .. })) =
            &mut self.posted.state(key).outcome
        {
            buffer.extend_from_slice(bytes.as_ref());
            *bytes = Kept::Pool(buffer);
        }
        Ok(true)
    }

    /// Takes out the waiting messages that are `unwanted`.
    pub fn purge(
        &mut self,
        unwanted: impl Fn(&Item) -> bool,
        contacts: &mut Contacts,
    ) -> Vec<Item> {
        let keys = self.unexpected.keys(|(item, _)| unwanted(item));
        keys.into_iter().map(|key| self.remove(key, contacts)).collect()
    }

    #[inline]
    fn charge(&mut self, item: &Item, contacts: &mut Contacts) {
        let charge = item.byte_len() + ENTRY_CHARGE;
        self.charged += charge;
        let Some(contact) = contacts.get(item.source) else { return };
        contact.waiting += charge as u32;
        if self.charged > self.limit && contact.waiting > ALLOWANCE && contact.pause.is_none() {
            contact.pause = Some(0);
            if !std::mem::replace(&mut contact.on_paused_list, true) {
                self.paused.push(item.source.index);
            }
        }
    }

    #[inline]
    fn discharge(&mut self, source: Peer, charge: usize, contacts: &mut Contacts) {
        self.charged -= charge;
        if let Some(contact) = contacts.get(source) {
            contact.waiting -= charge as u32;
            if contact.waiting <= ALLOWANCE && contact.pause.take().is_some() {
                contacts.resumed.push(source.index);
            }
        }
        while self.charged <= self.limit
            && let Some(index) = self.paused.pop()
        {
            contacts[index].on_paused_list = false;
            if contacts[index].pause.take().is_some() {
                contacts.resumed.push(index);
            }
        }
    }
}
