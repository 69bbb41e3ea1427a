//! The one frame that each end of a handshake sends. `docs/wire/handshake.md` has the layout.

use crate::{
    Error, ErrorKind, Result,
    address::{Psn, QueuePairAddress, QueuePairNumber},
    fabric::TransportKind,
    info::FabricKind,
};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

pub(super) const FRAME_LEN: usize = 256;
const MAGIC: &[u8; 4] = b"VLMT";
const VERSION: u8 = 2;
const ADDRESS_AT: usize = 16;
const DATA_LEN_AT: usize = ADDRESS_AT + QueuePairAddress::WIRE_LEN;
const DATA_AT: usize = DATA_LEN_AT + 1;
const CLIENT_AT: usize = FRAME_LEN - 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// Asks a listener for an RC connection.
    Connect = 1,
    /// Asks a listener for a UD queue pair's address.
    LookUp = 2,
    /// Asks a driver for the queue pair that `target` names.
    Direct = 3,
    Accept = 4,
    Reject = 5,
    /// Answers a look-up.
    Found = 6,
}

impl Purpose {
    const ALL: [Self; 6] =
        [Self::Connect, Self::LookUp, Self::Direct, Self::Accept, Self::Reject, Self::Found];

    /// The limits of rdma_cm, so that a program moves to a card unchanged.
    fn private_data_limit(self) -> usize {
        match self {
            Self::Connect | Self::Direct => 56,
            Self::LookUp => 180,
            Self::Found => 136,
            Self::Accept => 196,
            Self::Reject => 148,
        }
    }
}

const TRANSPORTS: [TransportKind; 3] = [
    TransportKind::ReliableConnected,
    TransportKind::UnreliableConnected,
    TransportKind::UnreliableDatagram,
];

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Frame {
    pub purpose: Purpose,
    /// The queue pair of the sending end, if it has one.
    pub sender: Option<(QueuePairAddress, TransportKind)>,
    pub target: (QueuePairNumber, Psn),
    pub private_data: Vec<u8>,
    /// In an answer: the loopback address that the listener gave a client that has none.
    pub client: Option<SocketAddr>,
}

impl Frame {
    pub fn new(purpose: Purpose, sender: Option<(QueuePairAddress, TransportKind)>) -> Self {
        Self { purpose, sender, target: Default::default(), private_data: Vec::new(), client: None }
    }

    pub fn with_private_data(self, data: &[u8]) -> Result<Self> {
        let (len, limit) = (data.len(), self.purpose.private_data_limit());
        if len > limit {
            let message =
                format!("{len} bytes of private data are too many: this step takes {limit}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(Self { private_data: data.to_vec(), ..self })
    }

    pub fn encode(&self, fabric: FabricKind) -> [u8; FRAME_LEN] {
        let mut wire = [0; FRAME_LEN];
        wire[..4].copy_from_slice(MAGIC);
        wire[4..7].copy_from_slice(&[VERSION, fabric as u8, self.purpose as u8]);
        wire[8..12].copy_from_slice(&self.target.0.get().to_le_bytes());
        wire[12..16].copy_from_slice(&self.target.1.get().to_le_bytes());
        if let Some((address, transport)) = self.sender {
            wire[7] = transport as u8 + 1;
            wire[ADDRESS_AT..DATA_LEN_AT].copy_from_slice(&address.to_wire());
        }
        wire[DATA_LEN_AT] = self.private_data.len() as u8;
        wire[DATA_AT..][..self.private_data.len()].copy_from_slice(&self.private_data);
        if let Some(client) = self.client {
            wire[CLIENT_AT] = if client.is_ipv4() { 4 } else { 6 };
            wire[CLIENT_AT + 1..].copy_from_slice(&client.port().to_le_bytes());
        }
        wire
    }

    /// Reads what has come so far: `None` if more is needed. Junk shows with its first byte.
    pub fn decode(wire: &[u8], fabric: FabricKind) -> Result<Option<Self>, &'static str> {
        if wire.iter().zip(MAGIC).any(|(got, wanted)| got != wanted) {
            return Err("it does not speak verbline's protocol");
        }
        if wire.get(4).is_some_and(|&version| version != VERSION) {
            return Err("it speaks another version of verbline's protocol");
        }
        let Some(wire) = wire.first_chunk::<FRAME_LEN>() else { return Ok(None) };
        if wire[5] != fabric as u8 {
            return Err("it is on another fabric");
        }
        let purpose = Purpose::ALL.into_iter().find(|&purpose| purpose as u8 == wire[6]);
        let purpose = purpose.ok_or("its frame is of an unknown kind")?;
        let address = QueuePairAddress::from_wire(&std::array::from_fn(|i| wire[ADDRESS_AT + i]));
        let transport = TRANSPORTS.into_iter().find(|&transport| transport as u8 + 1 == wire[7]);
        let sender = address.filter(|address| address.fabric == fabric).zip(transport);
        if sender.is_none() && !matches!(purpose, Purpose::LookUp | Purpose::Reject) {
            return Err("its queue pair's address is malformed");
        }
        let len = usize::from(wire[DATA_LEN_AT]);
        if len > purpose.private_data_limit() {
            return Err("its private data is too long");
        }
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| wire[at + i]));
        let target = (QueuePairNumber::new(word(8)), Psn::new(word(12)));
        let port = u16::from_le_bytes([wire[CLIENT_AT + 1], wire[CLIENT_AT + 2]]);
        let client = matches!(wire[CLIENT_AT], 4 | 6).then(|| loopback(wire[CLIENT_AT] == 4, port));
        Ok(Some(Self {
            purpose,
            sender,
            target,
            client,
            private_data: wire[DATA_AT..][..len].to_vec(),
        }))
    }
}

pub(super) fn loopback(is_ipv4: bool, port: u16) -> SocketAddr {
    let ip: IpAddr = if is_ipv4 { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    SocketAddr::new(ip, port)
}
