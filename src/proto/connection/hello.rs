//! The first bytes on a connection's TCP socket, and those with which a queue pair joins it.

use super::limits::MAX_MESSAGE_SIZE;
use crate::{
    address::{Gid, Mtu},
    info::FabricKind,
};
use bytes::{Buf, BufMut};
use std::{fmt, net::SocketAddr};

const MAGIC: &[u8; 4] = b"VLCN";
const VERSION: u8 = 3;
const PLAIN: u8 = 1;
const FIXED_LEN: usize = 29;
const CANDIDATE_LEN: usize = 20;

/// Random bytes that only the two ends of one connection know.
pub(crate) type Secret = [u8; 16];

/// A set of fabrics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Fabrics(u8);

impl Fabrics {
    pub fn has(self, fabric: FabricKind) -> bool {
        self.0 & 1 << fabric as u8 != 0
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn iter(self) -> impl Iterator<Item = FabricKind> {
        FabricKind::ALL.into_iter().filter(move |&fabric| self.has(fabric))
    }

    pub fn is_empty(self) -> bool {
        self.iter().next().is_none()
    }
}

impl FromIterator<FabricKind> for Fabrics {
    fn from_iter<I: IntoIterator<Item = FabricKind>>(fabrics: I) -> Self {
        Self(fabrics.into_iter().fold(0, |bits, fabric| bits | 1 << fabric as u8))
    }
}

impl fmt::Display for Fabrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.iter().map(FabricKind::name).collect();
        f.write_str(&if names.is_empty() { "no fabric".into() } else { names.join(" or ") })
    }
}

/// Where the accepting end's connection manager listens for queue pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Candidate {
    pub fabric: FabricKind,
    /// An unspecified IP address stands for the one that was dialled.
    pub address: SocketAddr,
    pub mtu: Mtu,
}

/// What each end says about itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    /// Its queue pairs have neither immediate data nor a second one beside them, as on iWARP.
    pub plain: bool,
    pub fabrics: Fabrics,
    pub max_message_size: u32,
    pub secret: Secret,
    pub candidates: Vec<Candidate>,
}

/// Why a handshake fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    NotVerbline,
    /// The other end speaks this version.
    Version(u8),
    BacklogFull,
    OutOfResources,
    /// The listener takes only these, and the caller has none of them.
    Fabrics(Fabrics),
}

impl Hello {
    pub const MOST_CANDIDATES: usize = 16;
    pub const MAX_LEN: usize = FIXED_LEN + Self::MOST_CANDIDATES * CANDIDATE_LEN;

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend([VERSION, 0, self.fabrics.0, if self.plain { PLAIN } else { 0 }]);
        bytes.put_u32_le(self.max_message_size);
        bytes.extend(self.secret);
        bytes.push(self.candidates.len() as u8);
        for Candidate { fabric, address, mtu } in &self.candidates {
            bytes.extend([*fabric as u8, mtu.code()]);
            bytes.put_u16_le(address.port());
            bytes.extend(Gid::from(address.ip()).to_bytes());
        }
        bytes
    }

    /// Reads what has come so far: `None` if more is needed. Junk shows with its first byte.
    /// Unknown flags and fabrics are ignored.
    pub fn decode(bytes: &[u8]) -> Result<Option<Self>, Refusal> {
        if bytes.iter().zip(MAGIC).any(|(got, wanted)| got != wanted) {
            return Err(Refusal::NotVerbline);
        }
        let (fabrics, flags) = match *bytes.get(MAGIC.len()..).unwrap_or_default() {
            [version, ..] if version != VERSION => return Err(Refusal::Version(version)),
            [_, 0, fabrics, flags, ..] if bytes.len() >= FIXED_LEN => (Fabrics(fabrics), flags),
            [_, 2, ..] => return Err(Refusal::BacklogFull),
            [_, 3, ..] => return Err(Refusal::OutOfResources),
            [_, 4, fabrics, ..] => return Err(Refusal::Fabrics(Fabrics(fabrics))),
            [_, 1 | 5.., ..] => return Err(Refusal::NotVerbline),
            _ => return Ok(None),
        };
        let mut rest = &bytes[8..];
        let max_message_size = rest.get_u32_le().min(MAX_MESSAGE_SIZE as u32);
        let (secret, count) = (rest.get_u128().to_be_bytes(), usize::from(rest.get_u8()));
        if count > Self::MOST_CANDIDATES {
            return Err(Refusal::NotVerbline);
        }
        let Some(candidates) = rest.as_chunks().0.get(..count) else { return Ok(None) };
        let read = |&[fabric, mtu, low, high, ip @ ..]: &[u8; CANDIDATE_LEN]| {
            Some(Candidate {
                fabric: FabricKind::ALL.into_iter().find(|&known| known as u8 == fabric)?,
                address: (Gid::from_bytes(ip).to_ip(), u16::from_le_bytes([low, high])).into(),
                mtu: Mtu::from_code(mtu)?,
            })
        };
        let candidates = candidates.iter().filter_map(read).collect();
        Ok(Some(Self { plain: flags & PLAIN != 0, fabrics, max_message_size, secret, candidates }))
    }
}

impl Refusal {
    /// What a listener sends in the place of its hello.
    pub fn encode(self) -> Vec<u8> {
        let (verdict, detail) = match self {
            Self::NotVerbline | Self::Version(_) => (1, 0),
            Self::BacklogFull => (2, 0),
            Self::OutOfResources => (3, 0),
            Self::Fabrics(fabrics) => (4, fabrics.0),
        };
        [&MAGIC[..], &[VERSION, verdict, detail]].concat()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotVerbline => f.write_str(
                "the peer does not speak this release's connection protocol: it is another kind of \
                 server, or an older verbline",
            ),
            Self::Version(theirs) => write!(
                f,
                "the peer speaks version {theirs} of the connection protocol, and this end \
                 {VERSION}. Upgrade the older one"
            ),
            Self::BacklogFull => f.write_str("too many connections wait to be accepted"),
            Self::OutOfResources => {
                f.write_str("the listener is out of memory, descriptors or queue pairs")
            }
            Self::Fabrics(theirs) => write!(
                f,
                "the two ends have no fabric in common, as the listener takes only {theirs} (see \
                 VERBLINE_DEVICE and VERBLINE_FABRICS)"
            ),
        }
    }
}

/// The private data with which a queue pair joins a connection, and that of the answer. Each end
/// shows the other's secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Join {
    pub secret: Secret,
    pub mtu: Mtu,
}

impl Join {
    pub fn encode(self) -> Vec<u8> {
        [&MAGIC[..], &[VERSION, self.mtu.code()], &self.secret].concat()
    }

    /// Ignores bytes after its end, as a card pads them.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let &[VERSION, mtu, secret @ ..] = bytes.strip_prefix(MAGIC)?.first_chunk::<18>()? else {
            return None;
        };
        Some(Self { secret, mtu: Mtu::from_code(mtu)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hello_is_read_only_when_whole_and_is_refused_if_foreign_or_of_another_version() {
        let candidate = |address: &str| Candidate {
            fabric: FabricKind::Verbs,
            address: address.parse().unwrap(),
            mtu: Mtu::MIN,
        };
        let hello = Hello {
            plain: true,
            fabrics: [FabricKind::Verbs, FabricKind::Net].into_iter().collect(),
            max_message_size: 1 << 30,
            secret: std::array::from_fn(|at| at as u8),
            candidates: ["0.0.0.0:7", "192.0.2.1:8", "[2001:db8::1]:9"].map(candidate).into(),
        };
        let mut bytes = hello.encode();
        assert!((0..bytes.len()).all(|len| Hello::decode(&bytes[..len]) == Ok(None)));
        assert_eq!(Hello::decode(&bytes), Ok(Some(hello.clone())));
        bytes[4] = 9;
        assert_eq!(Hello::decode(&bytes), Err(Refusal::Version(9)));
        assert_eq!(Hello::decode(b"G"), Err(Refusal::NotVerbline));
        for refusal in [Refusal::BacklogFull, Refusal::Fabrics(hello.fabrics)] {
            assert_eq!(Hello::decode(&refusal.encode()), Err(refusal));
        }
    }
}
