use super::limits::Violation;

/// What one send on the main queue pair is, or one frame on TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    /// Clear to send: so many more receives are posted on the bulk queue pair.
    Cts(u16),
    /// Clear to send the oldest announced message in fragments.
    FragmentCts,
    Message,
    Pack,
    /// The next bytes of a large message that does not go over the bulk queue pair.
    Fragment,
    /// The address of the sender's bulk queue pair.
    BulkAddress,
    /// No more messages follow.
    Fin,
    /// The sender reads no more. If it had read all that came, this counts those frames.
    Stop(Option<u16>),
    /// Credits that the sender gives back unused.
    Return(u16),
    /// A step of putting the connection on a path.
    Resume,
    /// On TCP: the address of a queue pair on the first card's path, in the attempt with this number.
    Rejoin(u16),
    /// On TCP, only something for the peer's kernel to acknowledge. On iWARP, only a count of receives.
    Ping,
    /// A frame of the transfer protocol.
    Transfer,
    /// Ready to send: the next message is large. In parts, it takes more than one send on the bulk queue pair.
    Rts {
        len: u32,
        in_parts: bool,
    },
}

/// The 32 bits that describe a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub frame: Frame,
    /// Credits granted. `Rts` has no room for them.
    pub credits: u16,
}

const LARGE: u32 = 1 << 31;
const IN_PARTS: u32 = 1 << 30;
const READ_ALL: u16 = 1 << 15;

impl Frame {
    /// It carries credits. With or without any, it also shows that its sender is still reading.
    pub const CREDITS_ONLY: Self = Self::Cts(0);

    /// The `Stop` of a reader that has read all of so many frames.
    pub fn stop_after(frames: u64) -> Self {
        Self::Stop(Some(frames as u16 & !READ_ALL))
    }

    /// How many of `sent` frames the sender of this `Stop` has had, if it says.
    pub fn frames_had(self, sent: u64) -> Option<u64> {
        let Self::Stop(Some(had)) = self else { return None };
        Some(sent.saturating_sub(((sent as u16).wrapping_sub(had) & !READ_ALL).into()))
    }

    /// Whether it uses up a credit.
    #[inline]
    pub fn is_data(self) -> bool {
        matches!(self, Self::Message | Self::Pack | Self::Fragment | Self::Rts { .. })
    }
}

impl Header {
    /// Its length where it trails the payload, for want of immediate data.
    pub const LEN: usize = 4;

    #[inline]
    pub fn encode(self) -> u32 {
        let (kind, argument) = match self.frame {
            Frame::Cts(count) => (0, count),
            Frame::Message => (1, 0),
            Frame::Pack => (2, 0),
            Frame::Fragment => (3, 0),
            Frame::BulkAddress => (4, 0),
            Frame::Fin => (5, 0),
            Frame::Stop(frames) => (6, frames.map_or(0, |frames| frames | READ_ALL)),
            Frame::Return(credits) => (7, credits),
            Frame::FragmentCts => (8, 0),
            Frame::Resume => (9, 0),
            Frame::Rejoin(attempt) => (10, attempt),
            Frame::Ping => (11, 0),
            Frame::Transfer => (12, 0),
            Frame::Rts { len, in_parts } => {
                return LARGE | if in_parts { IN_PARTS } else { 0 } | (len - 1);
            }
        };
        kind << 27 | u32::from(self.credits) << 16 | u32::from(argument)
    }

    /// A shortcut of [`Self::decode`] for the frame of a lone message, whose latency counts.
    #[inline(always)]
    pub fn credits_of_message(bits: u32) -> Option<u16> {
        let bare = Self { frame: Frame::Message, credits: 0 }.encode();
        (bits & !(0x7ff << 16) == bare).then_some((bits >> 16) as u16 & 0x7ff)
    }

    #[inline]
    pub fn decode(bits: u32) -> Result<Self, Violation> {
        if bits & LARGE != 0 {
            let len = (bits & (IN_PARTS - 1)) + 1;
            return Ok(Self {
                frame: Frame::Rts { len, in_parts: bits & IN_PARTS != 0 },
                credits: 0,
            });
        }
        let frame = match (bits >> 27, bits as u16) {
            (0, count) => Frame::Cts(count),
            (1, 0) => Frame::Message,
            (2, 0) => Frame::Pack,
            (3, 0) => Frame::Fragment,
            (4, 0) => Frame::BulkAddress,
            (5, 0) => Frame::Fin,
            (6, 0) => Frame::Stop(None),
            (6, frames @ READ_ALL..) => Frame::stop_after(frames.into()),
            (7, credits) => Frame::Return(credits),
            (8, 0) => Frame::FragmentCts,
            (9, 0) => Frame::Resume,
            (10, attempt) => Frame::Rejoin(attempt),
            (11, 0) => Frame::Ping,
            (12, 0) => Frame::Transfer,
            _ => return Err(Violation("an unknown kind of frame")),
        };
        Ok(Self { frame, credits: (bits >> 16) as u16 & 0x7ff })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bits_that_decode_encode_to_themselves() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut decoded = 0;
        for _ in 0..100_000 {
            let bits = random.u32(..) & if random.bool() { !0 } else { !0xffff };
            let message = Header::decode(bits).ok().filter(|header| header.frame == Frame::Message);
            assert_eq!(Header::credits_of_message(bits), message.map(|header| header.credits));
            if let Ok(header) = Header::decode(bits) {
                assert_eq!(header.encode(), bits, "{header:?}");
                decoded += 1;
            }
        }
        assert!((50_000..100_000).contains(&decoded));
    }

    #[test]
    fn the_largest_message_and_the_most_credits_fit() {
        let large =
            Frame::Rts { len: super::super::limits::MAX_MESSAGE_SIZE as u32, in_parts: false };
        for (frame, credits) in [(large, 0), (Frame::Pack, super::super::limits::MAX_DEPTH as u16)]
        {
            let header = Header { frame, credits };
            assert_eq!(Header::decode(header.encode()), Ok(header));
        }
    }
}
