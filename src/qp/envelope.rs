use crate::{
    address::{Lid, QueuePairNumber},
    buffers::Buffer,
    fabric::Completion,
};

/// A message in a pool buffer. A datagram's buffer still starts with its GRH.
#[derive(Debug)]
pub(crate) struct Arrival<B = Buffer> {
    pub buffer: B,
    pub envelope: Envelope,
}

/// What a completion says about a message.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(8))]
pub(crate) struct Envelope {
    len: u32,
    immediate: u32,
    pub(crate) source_number: QueuePairNumber,
    /// The low bytes of the completion's fields, which have all that matters.
    flags: u8,
    opcode: u8,
    pub(crate) source_lid: Lid,
}

impl Envelope {
    #[inline]
    pub(crate) fn of(completion: &Completion) -> Self {
        Self {
            len: completion.len,
            immediate: completion.immediate,
            source_number: completion.source_number,
            flags: completion.flags as u8,
            opcode: completion.opcode as u8,
            source_lid: completion.source_lid,
        }
    }

    #[inline]
    pub(crate) fn immediate(&self) -> Option<u32> {
        (u32::from(self.flags) & Completion::HAS_IMMEDIATE != 0)
            .then(|| u32::from_be(self.immediate))
    }

    /// Likewise, unless it came with a WRITE.
    #[inline]
    pub(crate) fn immediate_of_send(&self) -> Option<u32> {
        self.immediate().filter(|_| self.written().is_none())
    }

    #[inline]
    pub(crate) fn has_grh(&self) -> bool {
        u32::from(self.flags) & Completion::HAS_GRH != 0
    }

    /// The length of the WRITE with immediate that used up this receive.
    #[inline]
    pub(crate) fn written(&self) -> Option<usize> {
        (u32::from(self.opcode) == Completion::WRITTEN).then_some(self.len as usize)
    }

    /// The bytes that the device put into the receive's buffers.
    #[inline]
    pub(super) fn received_len(&self) -> usize {
        if self.written().is_some() { 0 } else { self.len as usize }
    }
}
