use crate::{Error, Result};
use std::{fmt, str::FromStr};

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($int:ty) $(& $mask:literal)?) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(transparent)]
        pub struct $name($int);

        impl $name {
            /// Wraps a raw value, keeping the bits that the wire carries.
            pub const fn new(value: $int) -> Self {
                Self(value $(& $mask)?)
            }

            /// The raw value.
            pub const fn get(self) -> $int {
                self.0
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, concat!(stringify!($name), "({:#x})"), self.0)
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&format!("{:#x}", self.0))
            }
        }

        /// Takes decimal, or hexadecimal after `0x`.
        impl std::str::FromStr for $name {
            type Err = crate::Error;

            fn from_str(text: &str) -> crate::Result<Self> {
                let most = Self::new(<$int>::MAX).0;
                let value = crate::address::parse_number(text, stringify!($name), most.into())?;
                Ok(Self(value as $int))
            }
        }
    };
}
pub(crate) use number;

pub(crate) fn parse_number(text: &str, name: &str, most: u64) -> Result<u64> {
    let (digits, radix) = text.strip_prefix("0x").map_or((text, 10), |digits| (digits, 16));
    u64::from_str_radix(digits, radix).ok().filter(|&value| value <= most).ok_or_else(|| {
        Error::invalid(format!("{text:?} is no {name}, which is a number from 0 to {most:#x}"))
    })
}

number! {
    /// The key (lkey) under which the local device knows a buffer's memory.
    LocalKey(u32)
}
number! {
    /// The key (rkey) with which a peer opens a window.
    RemoteKey(u32)
}
number! {
    /// An address in a peer's window.
    RemoteAddress(u64)
}
number! {
    /// The 24-bit number of a queue pair on its device.
    QueuePairNumber(u32) & 0xff_ffff
}
number! {
    /// A 24-bit packet sequence number.
    Psn(u32) & 0xff_ffff
}
number! {
    /// The key that a datagram must carry for a queue pair to take it.
    QKey(u32)
}
number! {
    /// The key of an InfiniBand partition.
    PKey(u16)
}
number! {
    /// A port's address within an InfiniBand subnet. It is 0 on RoCE.
    Lid(u16)
}

impl PKey {
    /// Full membership of the default partition.
    pub(crate) const DEFAULT: Self = Self::new(0xffff);
    const FULL_MEMBER: u16 = 0x8000;

    /// The key without its membership bit. An empty place in a port's table has 0.
    pub(crate) const fn partition(self) -> u16 {
        self.get() & !Self::FULL_MEMBER
    }

    pub(crate) const fn is_full_member(self) -> bool {
        self.get() & Self::FULL_MEMBER != 0
    }

    pub(crate) const fn is_of_default_partition(self) -> bool {
        self.partition() == Self::DEFAULT.partition()
    }
}

/// The most payload that one packet carries, and so the largest datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mtu(u16);

impl Mtu {
    /// 256 bytes, the smallest.
    pub const MIN: Self = Self(256);
    /// 4,096 bytes, the largest.
    pub const MAX: Self = Self(4096);

    /// The MTU of so many bytes.
    ///
    /// # Errors
    /// `InvalidInput` unless `bytes` is 256, 512, 1024, 2048 or 4096.
    pub fn new(bytes: usize) -> Result<Self> {
        if bytes.is_power_of_two() && (256..=4096).contains(&bytes) {
            return Ok(Self(bytes as u16));
        }
        Err(Error::invalid(format!("an MTU is 256, 512, 1024, 2048 or 4096 bytes, not {bytes}")))
    }

    /// The size in bytes.
    pub const fn bytes(self) -> usize {
        self.0 as usize
    }

    /// InfiniBand's encoding, 1 to 5.
    pub(crate) fn code(self) -> u8 {
        self.0.trailing_zeros() as u8 - 7
    }

    pub(crate) fn from_code(code: u8) -> Option<Self> {
        (1..=5).contains(&code).then(|| Self(128 << code))
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Mtu {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::new(parse_number(text, "MTU", Self::MAX.0.into())? as usize)
    }
}
