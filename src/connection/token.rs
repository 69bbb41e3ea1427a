use crate::poller::{OwnerId, Target};

/// What the poller's completions and events are about. The numbers index sessions and listeners.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token {
    SharedRing,
    Main(u32),
    Bulk(u32),
    Listener(u32),
}

impl Token {
    pub fn target(self, owner: OwnerId) -> Target {
        let token = match self {
            Self::SharedRing => 0,
            Self::Main(index) => index << 2 | 1,
            Self::Bulk(index) => index << 2 | 2,
            Self::Listener(index) => index << 2 | 3,
        };
        Target { owner, token }
    }

    #[inline]
    pub fn decode(token: u32) -> Self {
        match token & 3 {
            0 => Self::SharedRing,
            1 => Self::Main(token >> 2),
            2 => Self::Bulk(token >> 2),
            _ => Self::Listener(token >> 2),
        }
    }
}
