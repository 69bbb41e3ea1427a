//! What the calls that receive do under the lock.

use super::{
    super::{Filter, Peer, Received, protocol::PeerIndex},
    Shell,
    inbox::{Content, Item, Receive},
    incoming::Stage,
    parts::Kept,
};
use crate::{
    Error, ErrorKind, Result,
    error::ByteSize,
    memory::{Buffer, BufferList},
    poller::Engine,
};

/// Messages of one peer, one tag and one length, in one buffer.
pub struct Run {
    pub source: Peer,
    pub tag: u64,
    order: u64,
    pub len: u32,
    pub count: u16,
    pub buffer: Buffer,
}

impl Run {
    #[inline]
    fn of(Item { source, tag, order, content }: Item) -> Option<Self> {
        let Content::Run { bytes: Kept::Pool(buffer), len, count } = content else { return None };
        Some(Self { source, tag, order, len, count, buffer })
    }

    #[inline]
    fn wrapper(&self) -> impl Fn(Buffer) -> Received + use<> {
        let Self { source, tag, len, .. } = *self;
        move |buffers| Received { buffers, source, tag, sent_len: len, truncated: false }
    }

    /// Its one message.
    #[inline]
    pub fn into_message(mut self) -> Received {
        self.buffer.limit(self.len as usize);
        self.wrapper()(self.buffer)
    }

    /// Takes off the first of several messages.
    #[inline]
    pub fn split_first(&mut self) -> Received {
        self.count -= 1;
        self.order += 1;
        self.wrapper()(self.buffer.split_to(self.len as usize))
    }

    #[inline]
    pub fn append_to(mut self, messages: &mut Vec<Received>) {
        if self.count > 1 {
            let wrap = self.wrapper();
            messages.extend(self.buffer.split_run(self.len as usize, self.count - 1).map(wrap));
        }
        messages.push(self.into_message());
    }
}

/// What a receive has got.
pub enum Collected {
    Run(Run),
    /// A large message of `len` bytes lies in the caller's buffers.
    Placed {
        source: Peer,
        tag: u64,
        len: u32,
    },
}

#[inline]
fn is_ready(content: &Content) -> bool {
    matches!(content, Content::Run { bytes: Kept::Pool(_), .. })
}

impl Shell {
    /// Up to `most` waiting messages, if the oldest that `filter` takes can be had at once.
    #[inline]
    pub fn take_ready(&mut self, filter: &Filter, most: usize, engine: &mut Engine) -> Option<Run> {
        let office = &mut self.office;
        if filter.source.is_some_and(|peer| office.contacts.get(peer).is_none())
            || engine.aborted().is_some()
        {
            return None;
        }
        let item = office.inbox.take(filter, most, is_ready, &mut office.contacts)?;
        self.wake_if_due(engine);
        Run::of(item)
    }

    #[inline]
    fn wake_if_due(&self, engine: &mut Engine) {
        let Self { office, key, .. } = self;
        if !(office.contacts.touched.is_empty() && office.contacts.resumed.is_empty()) {
            engine.wake_agent(*key);
        }
    }

    /// Posts a receive, perhaps with the caller's `own` buffers, and gives its key.
    #[inline]
    pub fn post(&mut self, filter: &Filter, own: Option<BufferList>, engine: &mut Engine) -> usize {
        if engine.aborted().is_some() {
            // `collect` does not look at the key then.
            return 0;
        }
        let office = &mut self.office;
        let source = filter.source.map(|peer| office.contacts.check(peer));
        let gone = source.transpose().map(|found| found.filter(|it| it.gone).map(|it| it.ending));
        let outcome = match gone {
            Err(error) => Some(Err(error)),
            Ok(gone) => match office.inbox.take(filter, 1, |_| true, &mut office.contacts) {
                Some(item) => Some(Ok(item)),
                None => {
                    office.refusal.clone().or(gone.map(|ending| office.error_of(ending))).map(Err)
                }
            },
        };
        let settled = outcome.is_some();
        let key = office
            .inbox
            .posted
            .post(filter.pattern(), Receive { outcome, own, ..Receive::default() });
        if settled {
            office.inbox.posted.retire(key);
            // A failure shows again when the receive is collected.
            _ = self.fetch(key, engine);
        } else if let Some(peer) = filter.source {
            office.contacts[peer.index].awaited += 1;
            self.protocol.touch(peer.index);
            engine.wake_agent(self.key);
        }
        self.wake_if_due(engine);
        key
    }

    /// Starts on the large messages that posted receives were given, whether or not they are polled.
    #[inline]
    pub(super) fn fetch_offered(&mut self, engine: &mut Engine) {
        let mut offered = std::mem::take(&mut self.office.inbox.offered);
        offered.drain(..).for_each(|key| _ = self.fetch(key, engine));
        self.office.inbox.offered = offered;
    }

    /// If the receive has a large message that is not on its way, sees to that, memory permitting.
    fn fetch(&mut self, key: usize, engine: &mut Engine) -> Result<()> {
        let office = &mut self.office;
        let receive = office.inbox.posted.state(key);
        let Some(Ok(Item { content: Content::Offer(offer), .. })) = receive.outcome else {
            return Ok(());
        };
        let transfer = &mut office.transfers.all[offer];
        if transfer.stage == Stage::Landed && transfer.is_truncated() && !transfer.lent {
            // A cancelled receive's buffers were too short for it.
            (transfer.stage, transfer.buffers) = (Stage::Offered, BufferList::new());
        }
        if transfer.stage != Stage::Offered || transfer.ending.is_some() {
            return Ok(());
        }
        let len = transfer.len as usize;
        transfer.lent = receive.own.is_some();
        let buffers = match receive.own.take() {
            Some(own) => own,
            None if len > self.largest_alloc => return Err(too_large(len, self.largest_alloc)),
            None => match office.inbox.claim_buffer(len, engine.allocator())? {
                Some(buffer) => BufferList::from_iter([buffer]),
                None => {
                    engine.enlist_for_notice();
                    return Ok(());
                }
            },
        };
        office.transfers.fetch(offer, buffers, &mut office.contacts, engine);
        engine.wake_agent(self.key);
        Ok(())
    }

    /// The outcome of the receive under `key`, with the caller's buffers. It is then gone. A receive
    /// from any peer whose large message has vanished with its sender gets a new key.
    #[inline]
    pub fn collect(
        &mut self,
        key: &mut usize,
        filter: &Filter,
        engine: &mut Engine,
    ) -> Option<(Result<Collected>, Option<BufferList>)> {
        if let Some(cause) = engine.aborted() {
            return Some((Err(cause.clone()), None));
        }
        let receive = self.office.inbox.posted.state(*key);
        match &receive.outcome {
            None => {
                engine.enlist(&mut receive.waiters);
                return None;
            }
            Some(Ok(item)) if !is_ready(&item.content) => {
                return self.collect_slowly(key, filter, engine);
            }
            Some(_) => {}
        }
        let Receive { outcome, own, .. } = self.office.inbox.posted.remove(*key);
        Some((outcome?.map(Run::of).transpose()?.map(Collected::Run), own))
    }

    /// [`Self::collect`], for a message that is with its sender or on the heap.
    fn collect_slowly(
        &mut self,
        key: &mut usize,
        filter: &Filter,
        engine: &mut Engine,
    ) -> Option<(Result<Collected>, Option<BufferList>)> {
        if let Err(error) = self.fetch(*key, engine) {
            return Some((Err(error), self.cancel(*key, engine)));
        }
        let office = &mut self.office;
        let Some(Ok(item)) = &mut office.inbox.posted.state(*key).outcome else { return None };
        let offer = match &mut item.content {
            Content::Offer(offer) => *offer,
            Content::Run { bytes, .. } => {
                let len = bytes.len();
                return match office.inbox.move_to_pool(*key, len, engine.allocator()) {
                    Ok(true) => self.collect(key, filter, engine),
                    Ok(false) => {
                        engine.enlist_for_notice();
                        None
                    }
                    Err(error) => Some((Err(error), self.cancel(*key, engine))),
                };
            }
        };
        let transfer = &mut office.transfers.all[offer];
        let vanished = transfer.ending.filter(|_| transfer.stage == Stage::Offered);
        if transfer.stage != Stage::Landed && vanished.is_none() {
            engine.enlist(&mut transfer.waiters);
            return None;
        }
        let mut transfer = office.transfers.remove(offer, &mut office.contacts);
        engine.wake_agent(self.key);
        let (source, tag, len) = (item.source, item.tag, transfer.len);
        if vanished.is_none() && !transfer.lent {
            let bytes = match transfer.buffers.len() {
                1 => Kept::Pool(transfer.buffers.pop()?),
                _ => Kept::Heap(
                    transfer.buffers.iter().flat_map(|part| part.iter().copied()).collect(),
                ),
            };
            item.content = Content::Run { bytes, len, count: 1 };
            return self.collect(key, filter, engine);
        }
        let own =
            office.inbox.posted.remove(*key).own.or(transfer.lent.then_some(transfer.buffers));
        match vanished {
            None => Some((Ok(Collected::Placed { source, tag, len }), own)),
            Some(ending) if filter.source.is_some() => Some((Err(office.error_of(ending)), own)),
            Some(_) => {
                *key = self.post(filter, own, engine);
                self.collect(key, filter, engine)
            }
        }
    }

    /// Withdraws a receive. A message that it was given goes to the next, and its transfer goes on.
    pub fn cancel(&mut self, key: usize, engine: &mut Engine) -> Option<BufferList> {
        let office = &mut self.office;
        let source = office.inbox.posted.retire(key).0.source;
        let Receive { outcome, own, .. } = office.inbox.posted.remove(key);
        match (outcome, source) {
            (Some(Ok(item)), _) => self.restore(item, engine),
            (None, Some(source)) => office.contacts[PeerIndex(source)].awaited -= 1,
            _ => {}
        }
        own
    }

    /// Takes back messages that a dropped receive or stream has not handed out.
    pub fn put_back(&mut self, run: Run, engine: &mut Engine) {
        let Run { source, tag, order, len, count, buffer } = run;
        let content = Content::Run { bytes: Kept::Pool(buffer), len, count };
        self.restore(Item { source, tag, order, content }, engine);
    }

    fn restore(&mut self, item: Item, engine: &mut Engine) {
        if let Content::Offer(offer) = item.content {
            self.office.transfers.all[offer].lent = false;
        }
        self.office.inbox.restore(item, &mut self.office.contacts, engine);
        self.fetch_offered(engine);
    }
}

#[cold]
fn too_large(len: usize, largest: usize) -> Error {
    let (len, largest) = (ByteSize(len), ByteSize(largest));
    let message = format!(
        "cannot receive a message of {len}: the pool can spare {largest} at most. It stays for the \
         next receive. Raise the pool's limit, or take it, or its start, with `recv_into`"
    );
    Error::new(ErrorKind::TooLarge, message)
}
