//! What to open.

use super::spec::Path;
use crate::address::PKey;
use std::net::IpAddr;

/// The user's choices; each fabric picks for itself what is `None`.
#[derive(Clone, Debug, Default)]
pub(crate) struct OpenOptions {
    pub name: Option<String>,
    /// The cards that the default device may use, best first.
    pub cards: Option<Vec<String>>,
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
    /// The local IP address: it picks the GID on RoCE, and is all that the net fabric binds.
    pub address: Option<IpAddr>,
    pub site: Site,
}

/// What a site demands of its cards, and of all traffic on them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Site {
    pub pkey: Option<PKey>,
    pub service_level: Option<u8>,
    pub traffic_class: Option<u8>,
    pub relaxed_ordering: Option<bool>,
    pub completion_vector: Option<u16>,
}

impl OpenOptions {
    /// Whether they ask something of a card, so that going without one would overrule the user.
    pub fn narrow_the_choice(&self) -> bool {
        let picks = [self.cards.is_some(), self.port.is_some(), self.gid_index.is_some()];
        picks.contains(&true) || self.address.is_some() || self.site.pkey.is_some()
    }

    /// These, and `other` where they say nothing.
    pub fn or(&self, other: &Self) -> Self {
        // An index means nothing on another port, and an address picks both.
        let takes_port = self.address.is_none();
        let takes_index = takes_port && self.port.is_none_or(|port| Some(port) == other.port);
        Self {
            name: self.name.clone().or(other.name.clone()),
            cards: self.cards.clone().or(other.cards.clone()),
            port: self.port.or(other.port.filter(|_| takes_port)),
            gid_index: self.gid_index.or(other.gid_index.filter(|_| takes_index)),
            address: self.address.or(other.address),
            site: Site {
                pkey: self.site.pkey.or(other.site.pkey),
                service_level: self.site.service_level.or(other.site.service_level),
                traffic_class: self.site.traffic_class.or(other.site.traffic_class),
                relaxed_ordering: self.site.relaxed_ordering.or(other.site.relaxed_ordering),
                completion_vector: self.site.completion_vector.or(other.site.completion_vector),
            },
        }
    }
}

impl Site {
    /// How packets travel unless their queue pair is told otherwise.
    pub fn path(&self) -> Path {
        let service_level = self.service_level.unwrap_or(0);
        let traffic_class = self.traffic_class.unwrap_or(0);
        Path { service_level, traffic_class, hop_limit: 64, ..Path::default() }
    }
}
