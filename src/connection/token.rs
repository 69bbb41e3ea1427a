use crate::poller::{OwnerId, Target};

/// One of a session's paths over queue pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PathId {
    pub session: u32,
    /// Below [`Self::SLOTS`].
    pub slot: u8,
}

impl PathId {
    pub const SLOTS: u8 = 32;
}

/// What the poller's completions and events are about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token {
    /// That of this member of the device.
    SharedRing(u8),
    Main(PathId),
    Bulk(PathId),
    /// Rails have slots of their own.
    Rail(PathId),
    /// A session's TCP socket, or a route that it is resolving.
    Session(u32),
    /// The listeners at which queue pairs join.
    Offers,
}

impl Token {
    #[inline]
    pub fn encode(self) -> u32 {
        let (kind, slot, session) = match self {
            Self::SharedRing(member) => (0, 0, member.into()),
            Self::Main(path) => (1, path.slot, path.session),
            Self::Bulk(path) => (2, path.slot, path.session),
            Self::Session(session) => (3, 0, session),
            Self::Offers => (4, 0, 0),
            Self::Rail(rail) => (5, rail.slot, rail.session),
        };
        session << 8 | u32::from(slot) << 3 | kind
    }

    pub fn target(self, owner: OwnerId) -> Target {
        Target { owner, token: self.encode() }
    }

    #[inline]
    pub fn decode(token: u32) -> Self {
        match token & 7 {
            0 => Self::SharedRing((token >> 8) as u8),
            1 => Self::Main(Self::path(token)),
            2 => Self::Bulk(Self::path(token)),
            3 => Self::Session(token >> 8),
            4 => Self::Offers,
            _ => Self::Rail(Self::path(token)),
        }
    }

    #[inline]
    pub fn path(token: u32) -> PathId {
        PathId { session: token >> 8, slot: token as u8 >> 3 }
    }
}
