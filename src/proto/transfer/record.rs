//! What the two ends tell each other about leases, slices and rails.

use crate::{
    address::{Gid, QueuePairAddress, RemoteKey},
    fabric::Access,
};
use bytes::{Buf, BufMut};

/// The lender counts its leases, and never uses a number again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LeaseId(pub u64);

/// Likewise for the slices that go in frames, which their initiator counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SliceId(pub u64);

/// Likewise for rails, which the end that dialled counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RailId(pub u32);

/// A card that can carry a rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Card {
    pub member: u8,
    pub gid: Gid,
    /// It carries the connection.
    pub is_home: bool,
}

/// What opens a lease on one rail. With no key, it is not open there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Keys {
    pub address: u64,
    pub len: u64,
    pub access: Access,
    /// Each opens the requests that start within its [stride](Self::STRIDE).
    pub keys: Vec<RemoteKey>,
}

impl Keys {
    pub const STRIDE: u64 = 1 << 30;
    /// So that they fit into one frame.
    pub const MOST: usize = 1024;
    pub const NONE: Self = Self { address: 0, len: 0, access: Access(0), keys: Vec::new() };
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Record {
    /// The lender has placed a slice, or vouches for one that was copied from shared memory.
    Done(SliceId),
    /// The lender has no such lease, or that does not allow the slice.
    Refused(SliceId),
    /// The initiator has copied a slice out of the lender's shared memory.
    Copied(SliceId),
    Notify(u64),
    /// The program has read so many more notifications.
    NotificationsRead(u32),
    AskKeys(LeaseId, RailId),
    Keys(LeaseId, RailId, Keys),
    /// The lease has ended, and its windows are about to close.
    Revoke(LeaseId),
    /// No request is under way on its windows, and none will be.
    Released(LeaseId),
    AskCards,
    Cards(Vec<Card>),
    /// The dialling end has offered all the rails that those cards allow.
    Paired,
    /// An offer of a rail to this member of the hearer's device, and whether it goes the way of the
    /// connection.
    Join(RailId, (u8, bool), QueuePairAddress),
    Joined(RailId, QueuePairAddress),
    Up(RailId),
    /// The sender's end of the rail has stopped, so nothing more lands through it.
    Down(RailId),
    /// The oldest announced message is to be written into this lease.
    Fetch(LeaseId),
    /// It has been, and the lease is released.
    Filled(LeaseId),
    /// The receiver has that message.
    Taken,
}

impl Record {
    pub fn encode(&self, to: &mut Vec<u8>) {
        let mut start = |kind: u8, word: u64| {
            to.put_u8(kind);
            to.put_u64_le(word);
        };
        match self {
            Self::Done(slice) => start(1, slice.0),
            Self::Refused(slice) => start(2, slice.0),
            Self::Copied(slice) => start(3, slice.0),
            Self::Notify(value) => start(4, *value),
            Self::NotificationsRead(count) => start(5, (*count).into()),
            Self::AskKeys(lease, rail) => {
                start(6, lease.0);
                to.put_u32_le(rail.0);
            }
            Self::Keys(lease, rail, Keys { address, len, access, keys }) => {
                start(7, lease.0);
                to.put_u32_le(rail.0);
                to.put_u64_le(*address);
                to.put_u64_le(*len);
                to.put_u8(access.0);
                to.put_u16_le(keys.len() as u16);
                keys.iter().for_each(|key| to.put_u32_le(key.get()));
            }
            Self::Revoke(lease) => start(8, lease.0),
            Self::Released(lease) => start(9, lease.0),
            Self::AskCards => start(10, 0),
            Self::Cards(cards) => {
                start(11, cards.len() as u64);
                for Card { member, gid, is_home } in cards {
                    to.put_slice(&[*member, (*is_home).into()]);
                    to.put_slice(&gid.to_bytes());
                }
            }
            Self::Paired => start(12, 0),
            Self::Join(rail, (member, is_home), address) => {
                start(13, rail.0.into());
                to.put_slice(&[*member, (*is_home).into()]);
                to.put_slice(&address.to_wire());
            }
            Self::Joined(rail, address) => {
                start(14, rail.0.into());
                to.put_slice(&address.to_wire());
            }
            Self::Up(rail) => start(15, rail.0.into()),
            Self::Down(rail) => start(16, rail.0.into()),
            Self::Fetch(lease) => start(17, lease.0),
            Self::Filled(lease) => start(18, lease.0),
            Self::Taken => start(19, 0),
        }
    }

    /// Takes one off the front.
    pub fn decode(from: &mut &[u8]) -> Option<Self> {
        let (kind, word) = (from.try_get_u8().ok()?, from.try_get_u64_le().ok()?);
        let (slice, lease, rail) = (SliceId(word), LeaseId(word), word.try_into().ok().map(RailId));
        Some(match kind {
            1 => Self::Done(slice),
            2 => Self::Refused(slice),
            3 => Self::Copied(slice),
            4 => Self::Notify(word),
            5 => Self::NotificationsRead(word.try_into().ok()?),
            6 => Self::AskKeys(lease, RailId(from.try_get_u32_le().ok()?)),
            7 => {
                let rail = RailId(from.try_get_u32_le().ok()?);
                let (address, len) = (from.try_get_u64_le().ok()?, from.try_get_u64_le().ok()?);
                let (access, count) =
                    (Access(from.try_get_u8().ok()?), from.try_get_u16_le().ok()?);
                let keys = (0..count).map(|_| from.try_get_u32_le().ok().map(RemoteKey::new));
                let keys: Vec<_> = keys.collect::<Option<_>>()?;
                (keys.len() as u64 == len.div_ceil(Keys::STRIDE)).then_some(())?;
                Self::Keys(lease, rail, Keys { address, len, access, keys })
            }
            8 => Self::Revoke(lease),
            9 => Self::Released(lease),
            10 => Self::AskCards,
            11 => {
                let card = |_| {
                    let [member, is_home] = take(from)?;
                    Some(Card { member, is_home: is_home != 0, gid: Gid::from_bytes(take(from)?) })
                };
                Self::Cards((0..u8::try_from(word).ok()?).map(card).collect::<Option<_>>()?)
            }
            12 => Self::Paired,
            13 => {
                let [member, is_home] = take(from)?;
                Self::Join(
                    rail?,
                    (member, is_home != 0),
                    QueuePairAddress::from_wire(&take(from)?)?,
                )
            }
            14 => Self::Joined(rail?, QueuePairAddress::from_wire(&take(from)?)?),
            15 => Self::Up(rail?),
            16 => Self::Down(rail?),
            17 => Self::Fetch(lease),
            18 => Self::Filled(lease),
            19 => Self::Taken,
            _ => return None,
        })
    }
}

fn take<const N: usize>(from: &mut &[u8]) -> Option<[u8; N]> {
    from.split_off(..N)?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::{Lid, QueuePairNumber};

    #[test]
    fn each_record_survives_the_wire_and_none_is_read_from_a_part() {
        let (slice, lease, rail, gid) =
            (SliceId(1), LeaseId(2), RailId(3), Gid::from_bytes([4; 16]));
        let address = QueuePairAddress::new(Lid::new(5), gid, QueuePairNumber::new(6));
        let keys = vec![RemoteKey::new(7), RemoteKey::new(8)];
        let keys = Keys { address: 9, len: Keys::STRIDE + 1, access: Access::READ, keys };
        for record in [
            Record::Done(slice),
            Record::Refused(slice),
            Record::Copied(slice),
            Record::Notify(u64::MAX),
            Record::NotificationsRead(10),
            Record::AskKeys(lease, rail),
            Record::Keys(lease, rail, keys),
            Record::Keys(lease, rail, Keys::NONE),
            Record::Revoke(lease),
            Record::Released(lease),
            Record::AskCards,
            Record::Cards(vec![Card { member: 1, gid, is_home: true }; 2]),
            Record::Paired,
            Record::Join(rail, (2, true), address),
            Record::Joined(rail, address),
            Record::Up(rail),
            Record::Down(rail),
            Record::Fetch(lease),
            Record::Filled(lease),
            Record::Taken,
        ] {
            let mut bytes = Vec::new();
            record.encode(&mut bytes);
            let mut rest = &bytes[..];
            assert_eq!((Record::decode(&mut rest), rest.len()), (Some(record), 0));
            assert!((0..bytes.len()).all(|len| Record::decode(&mut &bytes[..len]).is_none()));
        }
    }
}
