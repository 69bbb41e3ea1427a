use super::{Transport, pair::QueuePair};

/// What a [`QueuePair`] has done since it was built, and what it holds now.
///
/// A card retries by itself, and counts that only for a whole
/// [port](crate::Device::card_counters).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueuePairCounters {
    /// Sends and one-sided requests that it has taken.
    pub requests: u64,
    /// The bytes that they send, write or read.
    pub request_bytes: u64,
    /// The chains in which they were posted.
    pub doorbells: u64,
    /// Those of them that are not known to have succeeded.
    pub outstanding: u64,
    /// Messages that have arrived.
    pub messages_received: u64,
    /// The bytes in them. A datagram's header of 40 bytes counts too.
    pub bytes_received: u64,
    /// Those of them that wait for a receive call.
    pub unread: usize,
}

impl<T: Transport> QueuePair<T> {
    /// What it has done so far.
    pub fn counters(&self) -> QueuePairCounters {
        self.handle.inspect(|pair, _| QueuePairCounters {
            requests: pair.qp.sends.queued(),
            request_bytes: pair.qp.sends.bytes(),
            doorbells: pair.qp.sends.doorbells(),
            outstanding: pair.qp.sends.outstanding(),
            messages_received: pair.received.messages,
            bytes_received: pair.received.bytes,
            unread: pair.qp.arrivals(),
        })
    }
}
