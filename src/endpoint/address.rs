use crate::{
    Error, ErrorKind,
    address::{Gid, Lid, Mtu, QueuePairAddress, QueuePairNumber},
    info::FabricKind,
    proto::endpoint::transport::Name,
};
use std::{fmt, str::FromStr};

/// The most datagram queue pairs of one endpoint.
pub(super) const MAX_RAILS: usize = 4;

/// Where one of an endpoint's datagram queue pairs is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RailAddress {
    pub gid: Gid,
    pub number: QueuePairNumber,
    pub lid: Lid,
    pub mtu: Mtu,
}

impl RailAddress {
    const WIRE_LEN: usize = 23;

    pub fn of(QueuePairAddress { gid, number, lid, mtu, .. }: QueuePairAddress) -> Self {
        Self { gid, number, lid, mtu }
    }

    /// The form inside a hello.
    pub fn to_wire(rails: &[Self]) -> Vec<u8> {
        let mut wire = Vec::with_capacity(rails.len() * Self::WIRE_LEN);
        for rail in rails {
            wire.extend(rail.gid.to_bytes());
            wire.extend(rail.number.get().to_le_bytes());
            wire.extend(rail.lid.get().to_le_bytes());
            wire.push(rail.mtu.code());
        }
        wire
    }

    pub fn from_wire(wire: &[u8]) -> Option<Vec<Self>> {
        let (rails, []) = wire.as_chunks::<{ Self::WIRE_LEN }>() else { return None };
        let read = |&[gid @ .., n0, n1, n2, n3, l0, l1, mtu]: &[u8; Self::WIRE_LEN]| {
            Some(Self {
                gid: Gid::from_bytes(gid),
                number: QueuePairNumber::new(u32::from_le_bytes([n0, n1, n2, n3])),
                lid: Lid::new(u16::from_le_bytes([l0, l1])),
                mtu: Mtu::from_code(mtu)?,
            })
        };
        (1..=MAX_RAILS).contains(&rails.len()).then(|| rails.iter().map(read).collect())?
    }

    fn parse(text: &str) -> Option<Self> {
        let (gid, rest) = text.strip_prefix('[')?.split_once("]:")?;
        let (lid, rest) = rest.split_once('/')?;
        let (number, mtu) = rest.split_once('/')?;
        Some(Self {
            gid: gid.parse().ok()?,
            number: QueuePairNumber::new(number.parse().ok().filter(|number| *number < 1 << 24)?),
            lid: Lid::new(lid.parse().ok()?),
            mtu: Mtu::new(mtu.parse().ok()?).ok()?,
        })
    }
}

/// All that a peer needs to reach an [`Endpoint`](super::Endpoint): a short URI, to be passed as
/// text through any launcher. The digit in its scheme is the format's version.
///
/// ```
/// # use verbline::endpoint::EndpointAddress;
/// let text = "ep1+verbs://7.18f0c2a95e31b400@[::ffff:192.0.2.1]:0/17/1024";
/// let address: EndpointAddress = text.parse()?;
/// assert_eq!(address.identity(), 7);
/// assert_eq!(address.to_string(), text);
/// # Ok::<(), verbline::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct EndpointAddress {
    pub(super) fabric: FabricKind,
    pub(super) name: Name,
    pub(super) rails: Vec<RailAddress>,
}

impl EndpointAddress {
    /// The fabric that the endpoint is on.
    pub fn fabric(&self) -> FabricKind {
        self.fabric
    }

    /// The number that peers know it by; see
    /// [`EndpointBuilder::identity`](super::EndpointBuilder::identity).
    pub fn identity(&self) -> u64 {
        self.name.identity
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        let (scheme, rest) = text.split_once("://").ok_or("it lacks `://`")?;
        let fabric = scheme.strip_prefix("ep1+").ok_or("it does not start with `ep1+`")?;
        let fabric = FabricKind::ALL.into_iter().find(|kind| kind.name() == fabric);
        let (name, rails) = rest.split_once('@').ok_or("it lacks `@` after the name")?;
        let name = name.split_once('.').and_then(|(identity, incarnation)| {
            let number = |text| u64::from_str_radix(text, 16).ok();
            Some(Name { identity: number(identity)?, incarnation: number(incarnation)? })
        });
        let rails: Option<Vec<_>> = rails.split(',').map(RailAddress::parse).collect();
        Ok(Self {
            fabric: fabric.ok_or("its fabric is unknown")?,
            name: name.ok_or("its name is malformed")?,
            rails: Some(rails.ok_or("a queue pair is not `[GID]:LID/number/MTU`")?)
                .filter(|rails| rails.len() <= MAX_RAILS)
                .ok_or("it has too many queue pairs")?,
        })
    }
}

impl fmt::Display for EndpointAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ep1+{}://{:x}.{:x}", self.fabric, self.name.identity, self.name.incarnation)?;
        for (place, RailAddress { gid, number, lid, mtu }) in self.rails.iter().enumerate() {
            let separator = if place == 0 { '@' } else { ',' };
            write!(f, "{separator}[{gid}]:{}/{}/{mtu}", lid.get(), number.get())?;
        }
        Ok(())
    }
}

impl fmt::Debug for EndpointAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

impl FromStr for EndpointAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let explain = |reason| format!("{text:?} is not an endpoint's address: {reason}");
        Self::parse(text.trim()).map_err(|why| Error::new(ErrorKind::InvalidAddress, explain(why)))
    }
}

crate::address::serde_as_text!(EndpointAddress);

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "ep1+shm://ff.1a@[fe80::1]:7/16777215/512,[fe80::2]:8/3/4096";

    #[test]
    fn an_address_survives_its_text_and_its_wire_form() {
        let address: EndpointAddress = TEXT.parse().unwrap();
        assert_eq!(address.to_string(), TEXT);
        let wire = RailAddress::to_wire(&address.rails);
        assert_eq!(RailAddress::from_wire(&wire), Some(address.rails));
        assert_eq!(RailAddress::from_wire(&wire[1..]), None);
        assert_eq!(RailAddress::from_wire(&[]), None);
    }

    #[test]
    fn a_malformed_address_names_its_fault() {
        let faults = [
            (TEXT.replace("ep1", "ep2"), "does not start"),
            (TEXT.replace("shm", "tcp"), "fabric"),
            (TEXT.replace("ff.", "fg."), "name is malformed"),
            (TEXT.replace("16777215", "16777216"), "LID/number"),
            (TEXT.replace("512", "500"), "LID/number"),
            (TEXT.to_owned() + &",[::1]:0/1/256".repeat(3), "too many"),
        ];
        for (text, fault) in faults {
            let error = text.parse::<EndpointAddress>().unwrap_err();
            assert!(error.kind() == ErrorKind::InvalidAddress && error.to_string().contains(fault));
        }
    }
}
