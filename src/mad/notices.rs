//! Subscriptions to the subnet administrator, and the notices that it then reports.

use super::{AttributeId, Mad, Method, TrapNumber};
use crate::address::{Gid, Lid, QueuePairNumber};
use bytes::{Buf, BufMut};

/// Which events to be told of; see [`MadAgent::subscribe`](super::MadAgent::subscribe).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct InformInfo {
    /// The port whose events are wanted. If it is unspecified, the LIDs tell.
    pub gid: Gid,
    /// The lowest LID whose events are wanted; 0xffff is every port.
    pub first_lid: Lid,
    /// The highest such LID; 0 is the first one alone.
    pub last_lid: Lid,
    /// Whether the events are the standard's, rather than a vendor's.
    pub generic: bool,
    /// Whether it starts the subscription, or ends it.
    pub subscribe: bool,
    /// The [severity](Notice::severity) that is wanted; 0xffff is any.
    pub severity: u16,
    /// The event that is wanted.
    pub trap: TrapNumber,
    /// The subscriber's queue pair.
    pub queue_pair: QueuePairNumber,
    /// The subscriber answers a report within 4.096 µs times 2 to this power, from 0 to 31.
    pub response_time: u8,
    /// The [producer](Notice::producer) that is wanted; 0xffffff is any.
    pub producer: u32,
}

impl InformInfo {
    /// A subscription to one of the standard's events, from any port, with about a second to answer.
    pub fn generic(trap: TrapNumber) -> Self {
        Self {
            gid: Gid::UNSPECIFIED,
            first_lid: Lid::new(0xffff),
            last_lid: Lid::new(0),
            generic: true,
            subscribe: true,
            severity: 0xffff,
            trap,
            queue_pair: QueuePairNumber::default(),
            response_time: 18,
            producer: 0xff_ffff,
        }
    }

    /// The Set that carries it.
    pub fn to_mad(&self) -> Mad {
        let mut record = [0; 36];
        let mut fields = &mut record[..];
        fields.put_slice(&self.gid.to_bytes());
        fields.put_u16(self.first_lid.get());
        fields.put_u16(self.last_lid.get());
        fields.put_slice(&[0, 0, self.generic.into(), self.subscribe.into()]);
        fields.put_u16(self.severity);
        fields.put_u16(self.trap.get());
        fields.put_uint(self.queue_pair.get().into(), 3);
        fields.put_slice(&[self.response_time.min(31), 0]);
        fields.put_uint(self.producer.into(), 3);
        Mad::administration(Method::SET, AttributeId::INFORM_INFO, 0, &record)
    }

    /// The one in `mad`, if that is what it carries.
    pub fn from_mad(mad: &Mad) -> Option<Self> {
        let mut fields = record_of(mad, AttributeId::INFORM_INFO)?;
        // A field that is read wider than it is kept has reserved bits before it.
        Some(Self {
            gid: Gid::from_bytes(fields.get_u128().to_be_bytes()),
            first_lid: Lid::new(fields.get_u16()),
            last_lid: Lid::new(fields.get_u16()),
            generic: fields.get_uint(3) as u8 != 0,
            subscribe: fields.get_u8() != 0,
            severity: fields.get_u16(),
            trap: TrapNumber::new(fields.get_u16()),
            queue_pair: QueuePairNumber::new(fields.get_uint(3) as u32),
            response_time: fields.get_u8() & 0x1f,
            producer: fields.get_u32() & 0xff_ffff,
        })
    }
}

/// An event in the subnet, as a Report tells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Notice {
    /// Whether the event is one of the standard's, rather than a vendor's.
    pub generic: bool,
    /// 0 is fatal, 1 urgent, 2 security, 3 subnet management and 4 informational. It has 7 bits.
    pub severity: u8,
    /// 1 is a channel adapter, 2 a switch, 3 a router and 4 a class manager; or else a vendor's id.
    /// It has 24 bits.
    pub producer: u32,
    /// What happened.
    pub trap: TrapNumber,
    /// The LID of the port that raised it.
    pub issuer_lid: Lid,
    /// The toggle bit and the 15-bit count of a port's queue of notices; 0 in a Report.
    pub toggle_and_count: u16,
    /// What the event defines. For traps 64 to 67, bytes 6 to 21 are the port's or group's GID.
    pub details: [u8; 54],
    /// The GID of the port that raised it.
    pub issuer_gid: Gid,
}

impl Notice {
    /// A class manager's informational notice of one of the standard's events. The rest is zeros.
    pub fn generic(trap: TrapNumber) -> Self {
        Self {
            generic: true,
            severity: 4,
            producer: 4,
            trap,
            issuer_lid: Lid::default(),
            toggle_and_count: 0,
            details: [0; 54],
            issuer_gid: Gid::UNSPECIFIED,
        }
    }

    /// The Report that carries it.
    pub fn to_mad(&self) -> Mad {
        let mut record = [0; 80];
        let mut fields = &mut record[..];
        fields.put_u8(u8::from(self.generic) << 7 | self.severity & 0x7f);
        fields.put_uint(self.producer.into(), 3);
        fields.put_u16(self.trap.get());
        fields.put_u16(self.issuer_lid.get());
        fields.put_u16(self.toggle_and_count);
        fields.put_slice(&self.details);
        fields.put_slice(&self.issuer_gid.to_bytes());
        Mad::administration(Method::REPORT, AttributeId::NOTICE, 0, &record)
    }

    /// The one in `mad`, if that is what it carries.
    pub fn from_mad(mad: &Mad) -> Option<Self> {
        let mut fields = record_of(mad, AttributeId::NOTICE)?;
        let first = fields.get_u8();
        Some(Self {
            generic: first & 0x80 != 0,
            severity: first & 0x7f,
            producer: fields.get_uint(3) as u32,
            trap: TrapNumber::new(fields.get_u16()),
            issuer_lid: Lid::new(fields.get_u16()),
            toggle_and_count: fields.get_u16(),
            details: std::array::from_fn(|_| fields.get_u8()),
            issuer_gid: Gid::from_bytes(fields.get_u128().to_be_bytes()),
        })
    }
}

fn record_of(mad: &Mad, attribute_id: AttributeId) -> Option<&[u8]> {
    Some(mad.record().filter(|_| mad.header.attribute_id == attribute_id)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subscription_has_the_standards_layout() {
        let mut info = InformInfo::generic(TrapNumber::GROUP_CREATED);
        (info.gid, info.queue_pair) = (Gid::from_bytes([7; 16]), QueuePairNumber::new(0x0a_0b0c));
        let bytes = info.to_mad().to_bytes();
        assert_eq!((bytes[1], bytes[3], bytes[17]), (3, 2, 3));
        assert_eq!(bytes[56..72], [7; 16]);
        assert_eq!(bytes[72..84], [0xff, 0xff, 0, 0, 0, 0, 1, 1, 0xff, 0xff, 0, 66]);
        assert_eq!(bytes[84..93], [0x0a, 0x0b, 0x0c, 18, 0, 0xff, 0xff, 0xff, 0]);
    }

    #[test]
    fn a_notice_has_the_standards_layout() {
        let mut notice = Notice::generic(TrapNumber::LINK_STATE_CHANGED);
        (notice.issuer_lid, notice.issuer_gid) = (Lid::new(0x0102), Gid::from_bytes([7; 16]));
        notice.details = [9; 54];
        let bytes = notice.to_mad().to_bytes();
        assert_eq!((bytes[1], bytes[3], bytes[17]), (3, 6, 2));
        assert_eq!(bytes[56..66], [0x84, 0, 0, 4, 0, 128, 1, 2, 0, 0]);
        assert!(bytes[66..120] == [9; 54] && bytes[120..136] == [7; 16]);
    }
}
