//! Queue pair ids and numbers. Each names its slot, so a frame finds its queue pair at once.

use crate::{Error, ErrorKind, Result, address::QueuePairNumber, fabric::QueueId};

const ID_BITS: u32 = 18;
/// The bits above the id make a reused slot's number new. Without all zeros and all ones, no
/// number is a special queue pair's or the multicast one.
const GENERATIONS: u32 = (1 << (24 - ID_BITS)) - 2;

#[derive(Clone, Copy, Debug)]
pub(super) enum Slot {
    Connected(usize),
    Datagram(usize),
}

impl Slot {
    #[inline]
    pub fn of(id: QueueId) -> Self {
        if id.0 & 1 == 0 { Self::Connected(id.0 >> 1) } else { Self::Datagram(id.0 >> 1) }
    }

    fn id(self) -> QueueId {
        QueueId(match self {
            Self::Connected(key) => key << 1,
            Self::Datagram(key) => key << 1 | 1,
        })
    }
}

#[inline]
pub(super) fn slot_of(number: QueuePairNumber) -> Slot {
    Slot::of(QueueId(number.get() as usize % (1 << ID_BITS)))
}

pub(super) struct Numbers {
    generation: u32,
}

impl Numbers {
    pub fn new() -> Result<Self> {
        Ok(Self { generation: u32::from_ne_bytes(crate::random::bytes()?) % GENERATIONS })
    }

    pub fn next(&mut self, slot: Slot) -> Result<(QueueId, QueuePairNumber)> {
        let id = slot.id();
        if id.0 >> ID_BITS != 0 {
            let most = 1 << (ID_BITS - 1);
            let message = format!("cannot create a queue pair: a poller on net has {most} at most");
            return Err(Error::new(ErrorKind::OutOfResources, message));
        }
        self.generation = self.generation % GENERATIONS + 1;
        Ok((id, QueuePairNumber::new(self.generation << ID_BITS | id.0 as u32)))
    }
}
