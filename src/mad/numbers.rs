//! The numbered fields of a MAD. Each takes any value, and names the common ones.

use crate::address::number;

number! {
    /// The manager or service that a MAD is for.
    Class(u8)
}
number! {
    /// What a MAD asks for, or answers.
    Method(u8)
}
number! {
    /// How a request went. The low byte is common to all classes, and the high one is the class's.
    Status(u16)
}
number! {
    /// What a MAD's data is, within its class.
    AttributeId(u16)
}
number! {
    /// What ties a response to its request.
    TransactionId(u64)
}
number! {
    /// The event that a generic [`Notice`](super::Notice) tells of, or a vendor's device id.
    TrapNumber(u16)
}

macro_rules! named {
    ($type:ident: $($(#[$doc:meta])+ $name:ident = $value:literal,)+) => {
        impl $type {$(
            $(#[$doc])+
            pub const $name: Self = Self::new($value);
        )+}
    };
}

named! { Class:
    /// Subnet administration (SA).
    SUBNET_ADMINISTRATION = 0x03,
    /// Performance management: a port's counters.
    PERFORMANCE = 0x04,
    /// Device management.
    DEVICE = 0x06,
    /// Communication management (CM).
    COMMUNICATION = 0x07,
}

named! { Method:
    /// Reads an attribute.
    GET = 0x01,
    /// Writes an attribute.
    SET = 0x02,
    /// A message that has no response.
    SEND = 0x03,
    /// A port tells its manager of an event.
    TRAP = 0x05,
    /// A manager tells a subscriber of an event.
    REPORT = 0x06,
    /// The response to [`TRAP`](Self::TRAP).
    TRAP_REPRESS = 0x07,
    /// The response to [`GET`](Self::GET) and to [`SET`](Self::SET).
    GET_RESPONSE = 0x81,
    /// The response to [`REPORT`](Self::REPORT).
    REPORT_RESPONSE = 0x86,
}

named! { Status:
    /// The request was carried out.
    SUCCESS = 0,
    /// The request was discarded; try again later.
    BUSY = 0x01,
    /// The class is served elsewhere, as the ClassPortInfo in the data tells.
    REDIRECT = 0x02,
    /// The responder lacks this version of the class.
    BAD_VERSION = 0x04,
    /// The responder lacks the method.
    UNSUPPORTED_METHOD = 0x08,
    /// The responder lacks the method for this attribute.
    UNSUPPORTED_ATTRIBUTE = 0x0c,
    /// A field of the attribute, or its modifier, is out of range.
    INVALID_VALUE = 0x1c,
}

named! { AttributeId:
    /// A class's version and capabilities. Every class has it.
    CLASS_PORT_INFO = 0x01,
    /// A [`Notice`](super::Notice).
    NOTICE = 0x02,
    /// An [`InformInfo`](super::InformInfo).
    INFORM_INFO = 0x03,
}

named! { TrapNumber:
    /// A port has come into the subnet.
    GID_IN_SERVICE = 64,
    /// A port has left the subnet.
    GID_OUT_OF_SERVICE = 65,
    /// A multicast group was made.
    GROUP_CREATED = 66,
    /// A multicast group was deleted.
    GROUP_DELETED = 67,
    /// A link of a switch went up or down.
    LINK_STATE_CHANGED = 128,
    /// In a subscription: every event.
    ALL = 0xffff,
}

impl Method {
    const RESPONSE_BIT: u8 = 0x80;

    /// Whether it answers another MAD.
    pub fn is_response(self) -> bool {
        self.get() & Self::RESPONSE_BIT != 0 || self == Self::TRAP_REPRESS
    }

    /// The method that answers this one, if any does.
    pub fn response(self) -> Option<Self> {
        match self {
            Self::SEND => None,
            Self::SET => Some(Self::GET_RESPONSE),
            Self::TRAP => Some(Self::TRAP_REPRESS),
            _ if self.is_response() => None,
            _ => Some(Self::new(self.get() | Self::RESPONSE_BIT)),
        }
    }
}
