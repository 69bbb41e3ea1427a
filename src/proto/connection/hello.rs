//! The handshake, which rides in the connection manager's private data.

use super::limits::{MAX_DEPTH, MAX_MESSAGE_SIZE};

const MAGIC: &[u8; 4] = b"VLCN";
const VERSION: u8 = 2;
const PLAIN: u8 = 1;
const LENDS: u8 = 2;

/// What each end says about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    /// It has neither immediate data nor a second queue pair, as on iWARP.
    pub plain: bool,
    /// It wants credits back when they lie idle.
    pub lends: bool,
    pub credits: u16,
    pub max_message_size: u32,
}

/// Why a handshake fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    NotVerbline,
    /// The other end speaks this version.
    Version(u8),
    BacklogFull,
    OutOfResources,
}

impl Hello {
    pub fn encode(self) -> Vec<u8> {
        let flags = if self.plain { PLAIN } else { 0 } | if self.lends { LENDS } else { 0 };
        let (credits, size) = (self.credits.to_le_bytes(), self.max_message_size.to_le_bytes());
        [&MAGIC[..], &[VERSION, flags], &credits, &size].concat()
    }

    /// Ignores unknown flags, and bytes after its end.
    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        match bytes.strip_prefix(MAGIC) {
            Some(&[VERSION, flags, c0, c1, s0, s1, s2, s3, ..]) => Ok(Self {
                plain: flags & PLAIN != 0,
                lends: flags & LENDS != 0,
                credits: u16::from_le_bytes([c0, c1]).min(MAX_DEPTH as u16),
                max_message_size: u32::from_le_bytes([s0, s1, s2, s3]).min(MAX_MESSAGE_SIZE as u32),
            }),
            Some(&[version, ..]) if version != VERSION => Err(Refusal::Version(version)),
            _ => Err(Refusal::NotVerbline),
        }
    }
}

impl Refusal {
    /// The private data of a listener's rejection.
    pub fn encode(self) -> Vec<u8> {
        let reason = match self {
            Self::NotVerbline | Self::Version(_) => 1,
            Self::BacklogFull => 2,
            Self::OutOfResources => 3,
        };
        [&MAGIC[..], &[VERSION, reason]].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        match bytes.strip_prefix(MAGIC)? {
            [VERSION, 2, ..] => Some(Self::BacklogFull),
            [VERSION, 3, ..] => Some(Self::OutOfResources),
            [version, ..] if *version != VERSION => Some(Self::Version(*version)),
            _ => None,
        }
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::NotVerbline => {
                f.write_str("the peer does not speak verbline's connection protocol")
            }
            Self::Version(theirs) => write!(
                f,
                "the peer speaks version {theirs} of the connection protocol, and this end \
                 {VERSION}. Upgrade the older one"
            ),
            Self::BacklogFull => f.write_str("too many connections wait to be accepted"),
            Self::OutOfResources => {
                f.write_str("the listener is out of memory, descriptors or queue pairs")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hello_survives_padding_and_is_refused_when_cut_or_of_another_version() {
        let hello = Hello { plain: true, lends: false, credits: 8, max_message_size: 1 << 30 };
        let mut bytes = hello.encode();
        for len in 0..bytes.len() {
            assert_eq!(Hello::decode(&bytes[..len]), Err(Refusal::NotVerbline));
        }
        bytes.resize(56, 0);
        assert_eq!(Hello::decode(&bytes), Ok(hello));
        bytes[4] = 9;
        assert_eq!(Hello::decode(&bytes), Err(Refusal::Version(9)));
        assert_eq!(Refusal::decode(&Refusal::BacklogFull.encode()), Some(Refusal::BacklogFull));
    }
}
