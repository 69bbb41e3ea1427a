//! A MAD and its 256 bytes.

use super::{AttributeId, Class, Method, Status, TransactionId};
use crate::{Error, ErrorKind, Result};
use bytes::{Buf, BufMut};

const BASE_VERSION: u8 = 1;
const HEADER_LEN: usize = Mad::LEN - Mad::DATA_LEN;

/// In subnet administration's data: an RMPP header, the SM_Key and the record's size come first.
const COMPONENT_MASK_AT: usize = 24;
const RECORD_AT: usize = Mad::DATA_LEN - Mad::RECORD_LEN;

/// The header that all classes share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Header {
    /// The manager or service that the MAD is for.
    pub class: Class,
    /// The version of that class's protocol.
    pub class_version: u8,
    /// What it asks for, or answers.
    pub method: Method,
    /// In a response, how the request went.
    pub status: Status,
    /// A field that is the class's own.
    pub class_specific: u16,
    /// [`MadAgent::request`](super::MadAgent::request) sets it, and the response repeats it.
    pub transaction_id: TransactionId,
    /// What the data is.
    pub attribute_id: AttributeId,
    /// Which one of that attribute, as its class defines.
    pub attribute_modifier: u32,
}

/// A management datagram.
///
/// ```
/// use verbline::mad::*;
/// let mad = Mad::new(Class::PERFORMANCE, Method::GET, AttributeId::CLASS_PORT_INFO);
/// assert_eq!(mad.to_bytes()[..4], [1, 4, 1, 1]);
/// assert_eq!(Mad::from_bytes(&mad.to_bytes())?, mad);
/// # Ok::<(), verbline::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Mad {
    /// What it is.
    pub header: Header,
    /// All that follows the header: the class's own headers, then the attribute.
    pub data: [u8; Self::DATA_LEN],
}

impl Mad {
    /// The size of every MAD.
    pub const LEN: usize = 256;
    /// The size of its [`data`](Self::data).
    pub const DATA_LEN: usize = 232;
    /// The room for a [`record`](Self::record).
    pub const RECORD_LEN: usize = 200;

    /// A MAD whose data is zeros. Its class version is 2 for subnet administration and
    /// communication management, else 1.
    pub fn new(class: Class, method: Method, attribute_id: AttributeId) -> Self {
        let second = matches!(class, Class::SUBNET_ADMINISTRATION | Class::COMMUNICATION);
        let header = Header {
            class,
            class_version: if second { 2 } else { 1 },
            method,
            status: Status::SUCCESS,
            class_specific: 0,
            transaction_id: TransactionId::default(),
            attribute_id,
            attribute_modifier: 0,
        };
        Self { header, data: [0; Self::DATA_LEN] }
    }

    /// A MAD for the subnet administrator. `component_mask` tells which fields of `record` a query
    /// goes by. A record above [`RECORD_LEN`](Self::RECORD_LEN) does not compile.
    pub fn administration<const LEN: usize>(
        method: Method,
        attribute_id: AttributeId,
        component_mask: u64,
        record: &[u8; LEN],
    ) -> Self {
        const { assert!(LEN <= Self::RECORD_LEN, "a record has at most 200 bytes") };
        let mut mad = Self::new(Class::SUBNET_ADMINISTRATION, method, attribute_id);
        let mut fields = &mut mad.data[COMPONENT_MASK_AT..];
        fields.put_u64(component_mask);
        fields.put_slice(record);
        mad
    }

    /// The attribute of a subnet administration MAD; `None` for any other class.
    pub fn record(&self) -> Option<&[u8; Self::RECORD_LEN]> {
        let administration = self.header.class == Class::SUBNET_ADMINISTRATION;
        self.data[RECORD_AT..].first_chunk().filter(|_| administration)
    }

    /// Its form on the wire.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let (header, mut bytes) = (&self.header, [0; Self::LEN]);
        let mut fields = &mut bytes[..];
        let (class, method) = (header.class.get(), header.method.get());
        fields.put_slice(&[BASE_VERSION, class, header.class_version, method]);
        fields.put_u16(header.status.get());
        fields.put_u16(header.class_specific);
        fields.put_u64(header.transaction_id.get());
        fields.put_u16(header.attribute_id.get());
        fields.put_u16(0);
        fields.put_u32(header.attribute_modifier);
        fields.put_slice(&self.data);
        bytes
    }

    /// Reads the form on the wire.
    ///
    /// # Errors
    /// `Protocol` unless there are 256 bytes, of base version 1.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::decode(bytes).ok_or_else(|| {
            let message = "these bytes are not a MAD: it has 256, and the first is 1";
            Error::new(ErrorKind::Protocol, message)
        })
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let (mut fields, data) = bytes.split_at_checked(HEADER_LEN)?;
        let data = data.try_into().ok().filter(|_| fields.get_u8() == BASE_VERSION)?;
        let header = Header {
            class: Class::new(fields.get_u8()),
            class_version: fields.get_u8(),
            method: Method::new(fields.get_u8()),
            status: Status::new(fields.get_u16()),
            class_specific: fields.get_u16(),
            transaction_id: TransactionId::new(fields.get_u64()),
            attribute_id: AttributeId::new(fields.get_u16()),
            // Two reserved bytes come before it.
            attribute_modifier: fields.get_uint(6) as u32,
        };
        Some(Self { header, data })
    }
}

#[cfg(test)]
mod tests {
    use super::{super::*, *};

    #[test]
    fn each_field_has_its_place_in_network_order() {
        let mut mad = Mad::administration(Method::SET, AttributeId::new(0x35), 0xc, &[0xaa, 0xbb]);
        mad.header.status = Status::new(0x0102);
        mad.header.class_specific = 0x0304;
        mad.header.transaction_id = TransactionId::new(0x1112_1314_1516_1718);
        mad.header.attribute_modifier = 0x2122_2324;
        let mut expected = [0; 256];
        expected[..8].copy_from_slice(&[1, 3, 2, 2, 1, 2, 3, 4]);
        expected[8..16].copy_from_slice(&[0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x17, 0x18]);
        expected[16..24].copy_from_slice(&[0, 0x35, 0, 0, 0x21, 0x22, 0x23, 0x24]);
        expected[55..58].copy_from_slice(&[0xc, 0xaa, 0xbb]);
        assert_eq!(mad.to_bytes(), expected);
        assert_eq!(Mad::from_bytes(&expected).unwrap(), mad);
        assert_eq!(mad.record().unwrap()[..3], [0xaa, 0xbb, 0]);
    }

    #[test]
    fn random_bytes_are_refused_or_survive_reading_and_writing() {
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..3000 {
            let mut bytes = vec![0; if round % 2 == 0 { 256 } else { random.usize(..300) }];
            random.fill(&mut bytes);
            if bytes.len() >= HEADER_LEN {
                bytes[..2].copy_from_slice(&[random.u8(1..3), random.u8(3..5)]);
                bytes[16..20].copy_from_slice(&[0, random.u8(2..4), 0, 0]);
            }
            let mad = Mad::from_bytes(&bytes);
            assert_eq!(mad.is_ok(), bytes.len() == 256 && bytes[0] == 1);
            let Ok(mad) = mad else { continue };
            assert_eq!(mad.to_bytes()[..], bytes);
            let (notice, info) = (Notice::from_mad(&mad), InformInfo::from_mad(&mad));
            assert_eq!(notice.is_some() != info.is_some(), mad.record().is_some());
            assert_eq!(notice.and_then(|notice| Notice::from_mad(&notice.to_mad())), notice);
            assert_eq!(info.and_then(|info| InformInfo::from_mad(&info.to_mad())), info);
        }
    }
}
