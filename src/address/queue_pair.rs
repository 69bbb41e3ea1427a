use super::{Gid, Lid, Mtu, Psn, QKey, QueuePairNumber};
use crate::{Error, ErrorKind, info::FabricKind};
use std::{fmt, str::FromStr};

/// All that a peer needs to connect to a queue pair, or to send it datagrams.
///
/// Pass it as text through any channel. The digit after the fabric's name is the format's version.
///
/// ```
/// # use verbline::address::QueuePairAddress;
/// let text = "verbs1://[::ffff:192.0.2.1]:0/17?psn=5&mtu=1024&qkey=0&reads=16";
/// let address: QueuePairAddress = text.parse()?;
/// assert_eq!(address.number().get(), 17);
/// assert_eq!(address.to_string(), text);
/// # Ok::<(), verbline::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct QueuePairAddress {
    pub(crate) fabric: FabricKind,
    pub(crate) gid: Gid,
    pub(crate) lid: Lid,
    pub(crate) number: QueuePairNumber,
    pub(crate) psn: Psn,
    pub(crate) mtu: Mtu,
    pub(crate) qkey: QKey,
    pub(crate) max_reads: u8,
}

impl QueuePairAddress {
    pub(crate) const WIRE_LEN: usize = 32;

    /// The address of a queue pair on a card, from the fields that a C program would exchange.
    ///
    /// InfiniBand needs the LID, and a GID only across subnets; RoCE needs the GID alone. It starts
    /// with PSN 0, Q_Key 0, the largest MTU and one outstanding READ.
    pub fn new(lid: Lid, gid: Gid, number: QueuePairNumber) -> Self {
        let (psn, qkey) = Default::default();
        Self { fabric: FabricKind::Verbs, gid, lid, number, psn, mtu: Mtu::MAX, qkey, max_reads: 1 }
    }

    /// The same address with another queue pair of the same port.
    #[must_use]
    pub fn with_number(self, number: QueuePairNumber) -> Self {
        Self { number, ..self }
    }

    /// The same address with another first packet sequence number.
    #[must_use]
    pub fn with_psn(self, psn: Psn) -> Self {
        Self { psn, ..self }
    }

    /// The same address with another MTU.
    #[must_use]
    pub fn with_mtu(self, mtu: Mtu) -> Self {
        Self { mtu, ..self }
    }

    /// The same address with another Q_Key.
    #[must_use]
    pub fn with_qkey(self, qkey: QKey) -> Self {
        Self { qkey, ..self }
    }

    /// The same address with another limit on READs and atomics.
    #[must_use]
    pub fn with_max_reads(self, max_reads: u8) -> Self {
        Self { max_reads, ..self }
    }

    /// The fabric that the queue pair is on.
    pub fn fabric(&self) -> FabricKind {
        self.fabric
    }

    /// The port's GID.
    pub fn gid(&self) -> Gid {
        self.gid
    }

    /// The port's LID.
    pub fn lid(&self) -> Lid {
        self.lid
    }

    /// The queue pair's number.
    pub fn number(&self) -> QueuePairNumber {
        self.number
    }

    /// The sequence number of the first packet that it sends.
    pub fn psn(&self) -> Psn {
        self.psn
    }

    /// The largest MTU that it takes. A connection uses the smaller of the two ends'.
    pub fn mtu(&self) -> Mtu {
        self.mtu
    }

    /// The Q_Key that datagrams to it must carry.
    pub fn qkey(&self) -> QKey {
        self.qkey
    }

    /// How many READs and atomics it serves at once.
    pub fn max_reads(&self) -> u8 {
        self.max_reads
    }

    /// The form inside other protocols' headers, which carry the version.
    pub(crate) fn to_wire(self) -> [u8; Self::WIRE_LEN] {
        let mut wire = [0; Self::WIRE_LEN];
        wire[..16].copy_from_slice(&self.gid.to_bytes());
        wire[16..20].copy_from_slice(&self.number.get().to_le_bytes());
        wire[20..24].copy_from_slice(&self.psn.get().to_le_bytes());
        wire[24..28].copy_from_slice(&self.qkey.get().to_le_bytes());
        wire[28..30].copy_from_slice(&self.lid.get().to_le_bytes());
        wire[30] = (self.fabric as u8) << 4 | self.mtu.code();
        wire[31] = self.max_reads;
        wire
    }

    pub(crate) fn from_wire(wire: &[u8; Self::WIRE_LEN]) -> Option<Self> {
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| wire[at + i]));
        Some(Self {
            fabric: FabricKind::ALL.into_iter().find(|&kind| kind as u8 == wire[30] >> 4)?,
            gid: Gid::from_bytes(*wire.first_chunk()?),
            lid: Lid::new(word(28) as u16),
            number: QueuePairNumber::new(word(16)),
            psn: Psn::new(word(20)),
            mtu: Mtu::from_code(wire[30] & 0xf)?,
            qkey: QKey::new(word(24)),
            max_reads: wire[31],
        })
    }

    /// Fails, with the likely cause, if the address is not of `fabric`.
    pub(crate) fn expect_fabric(&self, fabric: FabricKind) -> Result<(), Error> {
        expect_same_fabric(self.fabric, fabric)
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        let (scheme, rest) = text.split_once("://[").ok_or("it lacks `://[`")?;
        let name = scheme.strip_suffix('1').ok_or("its format version is not 1")?;
        let fabric = FabricKind::ALL.into_iter().find(|kind| kind.name() == name);
        let (gid, rest) = rest.split_once("]:").ok_or("it lacks `]:` after the GID")?;
        let (lid, rest) = rest.split_once('/').ok_or("it lacks `/` after the LID")?;
        let (number, rest) = rest.split_once('?').ok_or("it lacks `?` after the number")?;
        let mut fields = rest.split('&');
        let mut field = |name: &str| fields.next()?.strip_prefix(name)?.parse::<u32>().ok();
        let fits_24_bits = |value: &u32| *value < 1 << 24;
        let number = number.parse().ok().filter(fits_24_bits);
        let address = Self {
            fabric: fabric.ok_or("its fabric is unknown")?,
            gid: gid.parse().map_err(|_| "its GID is malformed")?,
            lid: Lid::new(lid.parse().map_err(|_| "its LID is malformed")?),
            number: QueuePairNumber::new(number.ok_or("its number is malformed")?),
            psn: Psn::new(field("psn=").filter(fits_24_bits).ok_or("its psn is malformed")?),
            mtu: field("mtu=").and_then(|n| Mtu::new(n as usize).ok()).ok_or("its mtu is wrong")?,
            qkey: QKey::new(field("qkey=").ok_or("its qkey is malformed")?),
            max_reads: field("reads=")
                .and_then(|n| n.try_into().ok())
                .ok_or("its reads is wrong")?,
        };
        fields.next().map_or(Ok(address), |_| Err("it has a field too many"))
    }
}

/// Fails, with the likely cause, if a peer is on another fabric than this end.
pub(crate) fn expect_same_fabric(peer: FabricKind, own: FabricKind) -> Result<(), Error> {
    if peer == own {
        return Ok(());
    }
    let message = format!(
        "the peer is on the {peer} fabric and this end is on {own}. \
             Open the same kind of device on both ends (see VERBLINE_DEVICE)"
    );
    Err(Error::new(ErrorKind::InvalidAddress, message))
}

impl fmt::Display for QueuePairAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { fabric, gid, lid, number, psn, mtu, qkey, max_reads } = self;
        write!(f, "{fabric}1://[{gid}]:{}/{}", lid.get(), number.get())?;
        write!(f, "?psn={}&mtu={mtu}&qkey={}&reads={max_reads}", psn.get(), qkey.get())
    }
}

impl fmt::Debug for QueuePairAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for QueuePairAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text.trim()).map_err(|reason| {
            let message = format!("{text:?} is not a queue pair's address: {reason}");
            Error::new(ErrorKind::InvalidAddress, message)
        })
    }
}

super::serde_as_text!(QueuePairAddress);

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "shm1://[fe80::1]:7/16777215?psn=9&mtu=512&qkey=4294967295&reads=255";

    #[test]
    fn an_address_survives_its_text_and_its_wire_form() {
        let address: QueuePairAddress = TEXT.parse().unwrap();
        assert_eq!(address.to_string(), TEXT);
        assert_eq!(QueuePairAddress::from_wire(&address.to_wire()), Some(address));
    }

    #[test]
    fn a_malformed_address_names_its_fault() {
        for (from, to, fault) in [
            ("shm1", "shm2", "version"),
            ("shm1", "tcp1", "fabric"),
            ("fe80::1", "fe80", "GID"),
            (":7/", ":65536/", "LID"),
            ("16777215", "16777216", "number"),
            ("512", "500", "mtu"),
            ("reads=255", "reads=256", "reads"),
            ("reads=255", "reads=1&x=1", "too many"),
        ] {
            let error = TEXT.replace(from, to).parse::<QueuePairAddress>().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidAddress);
            assert!(error.to_string().rsplit(": ").next().unwrap().contains(fault), "{error}");
        }
    }
}
