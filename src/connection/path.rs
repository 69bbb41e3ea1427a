use crate::{address::Gid, info::FabricKind};
use std::fmt;

/// What carries a [`Connection`](super::Connection), from [`Connection::path`](super::Connection::path).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// `Net` stands for TCP.
    pub fabric: FabricKind,
    /// The card, or else the fabric's name.
    pub device: String,
    /// On a card, its port.
    pub port: Option<u8>,
    /// On a card, the GID that packets come from.
    pub gid: Option<Gid>,
    /// False while the connection waits for this path to return or for another, and after its end.
    pub is_up: bool,
    /// The ways that would have been better, and why each is not taken.
    pub passed_over: Vec<PassedOver>,
}

/// A way to the peer that a connection does not take.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PassedOver {
    /// The fabric of that way.
    pub fabric: FabricKind,
    /// The cause, in words.
    pub reason: String,
}

/// A pair of cards that carries a connection's [transfers](crate::transfer), from
/// [`Connection::rails`](super::Connection::rails).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rail {
    /// This end's card.
    pub device: String,
    /// The GID that packets come from.
    pub gid: Gid,
    /// The GID that they go to.
    pub peer_gid: Gid,
    /// What this end has written and read over it.
    pub bytes: u64,
}

/// One line for the path, and one for each that was passed over.
impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.fabric, self.port.zip(self.gid)) {
            (FabricKind::Net, _) => f.write_str("net (TCP)")?,
            (fabric, None) => write!(f, "{fabric}")?,
            (fabric, Some((port, gid))) => {
                write!(f, "{fabric} ({}, port {port}, GID {gid})", self.device)?
            }
        }
        f.write_str(if self.is_up { "" } else { ", which is down" })?;
        self.passed_over.iter().try_for_each(|it| write!(f, "\nnot {}: {}", it.fabric, it.reason))
    }
}
