//! What to open.

use std::net::IpAddr;

/// The user's choices; each fabric picks for itself what is `None`.
#[derive(Clone, Debug, Default)]
pub(crate) struct OpenOptions {
    pub name: Option<String>,
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
    /// The local IP address: it picks the GID on RoCE, and is all that the net fabric binds.
    pub address: Option<IpAddr>,
}

impl OpenOptions {
    /// Whether they ask something of a card, so that going without one would overrule the user.
    pub fn narrow_the_choice(&self) -> bool {
        self.port.is_some() || self.gid_index.is_some() || self.address.is_some()
    }
}
