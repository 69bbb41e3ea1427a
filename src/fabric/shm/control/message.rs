use super::super::{errors::broken_protocol, ring::Fault};
use crate::{
    Error, Result,
    address::{Gid, LocalKey, QueuePairNumber},
};
use rustix::{
    io::Errno,
    net::{
        self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    },
};
use std::{
    io::{IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Duration,
};
use zerocopy::IntoBytes;

/// `VLSHM`, and the version of these messages and of all shared memory.
const MAGIC: u64 = u64::from_le_bytes(*b"VLSHM\x04\0\0");
const MOST_DESCRIPTORS: usize = 4;
type Wire = [u64; 7];

/// What one end of a link does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in super::super) enum Role {
    Reliable = 1,
    Unreliable = 2,
    DatagramSender = 3,
    DatagramReceiver = 4,
}

impl Role {
    /// The role of the other end.
    pub fn opposite(self) -> Self {
        match self {
            Self::DatagramSender => Self::DatagramReceiver,
            Self::DatagramReceiver => Self::DatagramSender,
            connected => connected,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in super::super) struct End {
    pub number: QueuePairNumber,
    /// A connected queue pair's PSN, or a datagram sender's serial number for the link.
    pub proof: u32,
}

/// A link, as one of its ends sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in super::super) struct Pairing {
    pub role: Role,
    pub local: End,
    pub remote: End,
}

impl Pairing {
    /// The link as the other end sees it.
    pub fn mirrored(self) -> Self {
        Self { role: self.role.opposite(), local: self.remote, remote: self.local }
    }

    fn encode(self) -> [u64; 3] {
        let end = |end: End| u64::from(end.proof) << 32 | u64::from(end.number.get());
        [self.role as u64, end(self.local), end(self.remote)]
    }

    fn decode([role, local, remote]: [u64; 3]) -> Result<Self, Fault> {
        let end =
            |word| End { number: QueuePairNumber::new(word as u32), proof: (word >> 32) as u32 };
        let roles =
            [Role::Reliable, Role::Unreliable, Role::DatagramSender, Role::DatagramReceiver];
        let role = roles.into_iter().find(|&known| known as u64 == role);
        Ok(Self {
            role: role.ok_or("a link's role is unknown")?,
            local: end(local),
            remote: end(remote),
        })
    }
}

/// What follows if the hearer cannot map an arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in super::super) enum Need {
    /// Its links to the sender end.
    Required = 0,
    /// It declines, and the bytes come another way.
    Optional = 1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in super::super) enum Message {
    /// The first. With the sender's bell, its table of windows, the hearer's visitor word, and the
    /// eventfd that wakes the sender.
    Hello(Gid),
    /// With the sender's half of a link, which has this slot in its bell.
    Offer {
        pairing: Pairing,
        slot: u32,
        rnr_delay: Duration,
    },
    /// The sender will not take up an offer.
    Refuse(Pairing),
    /// With an arena, which starts at `address` in the sender's process.
    Lend {
        key: LocalKey,
        address: u64,
        len: u64,
        need: Need,
    },
    Recall(LocalKey),
    /// The sender cannot map an arena that is optional.
    Decline(LocalKey),
    /// The sender hangs up for want of descriptors or memory. It also travels from the end that
    /// was dialled.
    Exhausted,
    /// For the same want, the sender cannot make its half of this link.
    ExhaustedFor(Pairing),
    /// The sender hangs up because the hearer has said `Exhausted`, perhaps to a caller whose name
    /// it never learnt. It travels only from the end that was dialled.
    TurnedAway,
}

impl Message {
    pub fn encode(self) -> Wire {
        let (kind, [a, b, c], [d, e]) = match self {
            Self::Hello(gid) => {
                let gid = u128::from_le_bytes(gid.to_bytes());
                (1, [gid as u64, (gid >> 64) as u64, 0], [0; 2])
            }
            Self::Offer { pairing, slot, rnr_delay } => {
                (2, pairing.encode(), [slot.into(), rnr_delay.as_micros() as u64])
            }
            Self::Refuse(pairing) => (3, pairing.encode(), [0; 2]),
            Self::Lend { key, address, len, need } => {
                (4, [key.get().into(), address, len], [need as u64, 0])
            }
            Self::Recall(key) => (5, [key.get().into(), 0, 0], [0; 2]),
            Self::Decline(key) => (6, [key.get().into(), 0, 0], [0; 2]),
            Self::Exhausted => (7, [0; 3], [0; 2]),
            Self::ExhaustedFor(pairing) => (8, pairing.encode(), [0; 2]),
            Self::TurnedAway => (9, [0; 3], [0; 2]),
        };
        [MAGIC, kind, a, b, c, d, e]
    }

    pub fn decode([magic, kind, a, b, c, d, e]: Wire) -> Result<Self, Fault> {
        if magic != MAGIC {
            return Err("it speaks another version of the protocol");
        }
        Ok(match kind {
            1 => Self::Hello(Gid::from_bytes((u128::from(b) << 64 | u128::from(a)).to_le_bytes())),
            2 => Self::Offer {
                pairing: Pairing::decode([a, b, c])?,
                slot: d as u32,
                rnr_delay: Duration::from_micros(e.min(u32::MAX.into())),
            },
            3 => Self::Refuse(Pairing::decode([a, b, c])?),
            4 => {
                let need = if d == 0 { Need::Required } else { Need::Optional };
                Self::Lend { key: LocalKey::new(a as u32), address: b, len: c, need }
            }
            5 => Self::Recall(LocalKey::new(a as u32)),
            6 => Self::Decline(LocalKey::new(a as u32)),
            7 => Self::Exhausted,
            8 => Self::ExhaustedFor(Pairing::decode([a, b, c])?),
            9 => Self::TurnedAway,
            _ => return Err("a control message is of an unknown kind"),
        })
    }

    /// Whether it is the next message in `socket`, where it stays.
    pub fn waits_in(self, socket: impl AsFd) -> bool {
        let mut wire = Wire::default();
        let mut peek = || net::recv(&socket, wire.as_mut_bytes(), RecvFlags::PEEK).map(drop);
        // A peer that left input unread causes one error, ahead of what it had sent.
        peek().or_else(|_| peek()).is_ok() && wire == self.encode()
    }

    pub fn send(self, socket: impl AsFd, descriptors: &[BorrowedFd<'_>]) -> Result<(), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        let wire = self.encode();
        net::sendmsg(socket, &[IoSlice::new(wire.as_bytes())], &mut control, SendFlags::NOSIGNAL)
            .map(drop)
    }
}

pub(in super::super) enum Incoming {
    Message(Message, Vec<OwnedFd>),
    Nothing,
    HangUp,
}

pub(in super::super) fn hear(socket: impl AsFd) -> Result<Incoming> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut wire = Wire::default();
    let into = &mut [IoSliceMut::new(wire.as_mut_bytes())];
    let received = match net::recvmsg(socket, into, &mut control, RecvFlags::CMSG_CLOEXEC) {
        Ok(received) if received.bytes > 0 => received,
        Ok(_) | Err(Errno::CONNRESET) => return Ok(Incoming::HangUp),
        Err(Errno::AGAIN | Errno::INTR) => return Ok(Incoming::Nothing),
        Err(cause) => return Err(Error::os("hear from a peer", cause)),
    };
    let mut descriptors = Vec::new();
    for item in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = item {
            descriptors.extend(rights);
        }
    }
    let message = Message::decode(wire).map_err(broken_protocol)?;
    let is_optional = matches!(message, Message::Lend { need: Need::Optional, .. });
    if received.flags.contains(ReturnFlags::CTRUNC) && !is_optional {
        return Err(Error::os("take a peer's shared memory", Errno::MFILE));
    }
    Ok(Incoming::Message(message, descriptors))
}
