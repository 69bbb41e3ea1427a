//! The key that perftest trades for each queue pair. The crate in `fuzz/` includes this file.

use verbline::{
    address::{Gid, Lid, Psn, QueuePairAddress, QueuePairNumber, RemoteAddress, RemoteKey},
    memory::RemoteWindow,
};

/// How a [`Key`] travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyForm {
    /// Hexadecimal text, within one InfiniBand subnet.
    Text,
    TextWithGid,
    /// Big-endian fields, with `-R`.
    Binary,
}

impl KeyForm {
    pub fn len(self) -> usize {
        match self {
            Self::Text => 59,
            Self::TextWithGid => 108,
            Self::Binary => 56,
        }
    }
}

/// A queue pair, and the start of the memory that goes with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Key {
    lid: u32,
    reads: u32,
    number: u32,
    psn: u32,
    remote_key: u32,
    remote_address: u64,
    gid: [u8; 16],
}

impl Key {
    pub fn new(address: &QueuePairAddress, window: Option<RemoteWindow>) -> Self {
        Self {
            lid: address.lid().get().into(),
            reads: address.max_reads().into(),
            number: address.number().get(),
            psn: address.psn().get(),
            remote_key: window.map_or(0, |window| window.key().get()),
            remote_address: window.map_or(0, |window| window.address().get()),
            gid: address.gid().to_bytes(),
        }
    }

    /// The address, with the MTU and Q_Key of `local`, which a key does not carry.
    pub fn address(&self, local: &QueuePairAddress) -> QueuePairAddress {
        let (lid, number) = (Lid::new(self.lid as u16), QueuePairNumber::new(self.number));
        QueuePairAddress::new(lid, Gid::from_bytes(self.gid), number)
            .with_psn(Psn::new(self.psn))
            .with_max_reads(self.reads.try_into().unwrap_or(u8::MAX))
            .with_mtu(local.mtu())
            .with_qkey(local.qkey())
    }

    pub fn window(&self, len: u64) -> RemoteWindow {
        let address = RemoteAddress::new(self.remote_address);
        RemoteWindow::new(address, len, RemoteKey::new(self.remote_key))
    }

    pub fn encode(&self, form: KeyForm) -> Vec<u8> {
        let Self { lid, reads, number, psn, remote_key, remote_address, gid } = *self;
        let text = format!(
            "{lid:04x}:{reads:04x}:{number:06x}:{psn:06x}:{remote_key:08x}:{remote_address:016x}:"
        );
        // Each form ends with the number of an XRC receive queue, which is never used here.
        match form {
            KeyForm::Text => format!("{text}00000000\0").into_bytes(),
            KeyForm::TextWithGid => {
                let gid = gid.map(|byte| format!("{byte:02x}")).join(":");
                format!("{text}{gid}:00000000:\0").into_bytes()
            }
            KeyForm::Binary => {
                let words = [lid, reads, number, psn, remote_key, 0].map(u32::to_be_bytes);
                [words.as_flattened(), &remote_address.to_be_bytes(), &gid, &[0; 8]].concat()
            }
        }
    }

    pub fn decode(bytes: &[u8], form: KeyForm) -> Option<Self> {
        match form {
            KeyForm::Binary => Self::from_binary(bytes),
            KeyForm::Text | KeyForm::TextWithGid => Self::from_text(bytes, form),
        }
    }

    fn from_binary(bytes: &[u8]) -> Option<Self> {
        let word = |index: usize| Some(u32::from_be_bytes(*bytes.get(4 * index..)?.first_chunk()?));
        Some(Self {
            lid: word(0)?,
            reads: word(1)?,
            number: word(2)?,
            psn: word(3)?,
            remote_key: word(4)?,
            remote_address: u64::from_be_bytes(*bytes.get(24..)?.first_chunk()?),
            gid: *bytes.get(32..)?.first_chunk()?,
        })
    }

    fn from_text(bytes: &[u8], form: KeyForm) -> Option<Self> {
        let mut fields = str::from_utf8(bytes).ok()?.strip_suffix('\0')?.split(':');
        let mut field = || u64::from_str_radix(fields.next()?, 16).ok();
        let mut word = || field()?.try_into().ok();
        let (lid, reads, number, psn, remote_key) = (word()?, word()?, word()?, word()?, word()?);
        let (remote_address, mut gid) = (field()?, [0; 16]);
        if form == KeyForm::TextWithGid {
            for byte in &mut gid {
                *byte = field()?.try_into().ok()?;
            }
        }
        Some(Self { lid, reads, number, psn, remote_key, remote_address, gid })
    }
}

/// Lays `edits` over a sound key of each form. What is still a key survives writing and reading.
#[cfg(any(test, fuzzing))]
pub fn fuzz(edits: &[u8]) -> usize {
    let local = QueuePairAddress::new(Lid::new(1), Gid::UNSPECIFIED, QueuePairNumber::new(2));
    let is_key = |&form: &KeyForm| {
        let mut bytes = Key::new(&local, None).encode(form);
        edits.as_chunks().0.iter().for_each(|&[at, to]| bytes[usize::from(at) % form.len()] = to);
        let Some(key) = Key::decode(&bytes, form) else { return false };
        assert_eq!(Key::decode(&key.encode(form), form), Some(key));
        let again = Key::new(&key.address(&local), Some(key.window(1)));
        assert_eq!(again.encode(form).len(), form.len());
        true
    };
    [KeyForm::Text, KeyForm::TextWithGid, KeyForm::Binary].into_iter().filter(is_key).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As `ib_send_bw` wrote it to its socket.
    const CAPTURED: &[u8] = b"0000:0001:000012:229e34:000003fe:00005557b317f000:\
        00:00:00:00:00:00:00:00:00:00:ff:ff:c0:00:02:01:00000000:\0";

    #[test]
    fn a_stock_key_is_read_and_written_back_unchanged() {
        let key = Key::decode(CAPTURED, KeyForm::TextWithGid).unwrap();
        assert_eq!((key.number, key.psn, key.remote_key), (0x12, 0x22_9e34, 0x3fe));
        assert_eq!(Gid::from_bytes(key.gid).to_ip().to_string(), "192.0.2.1");
        assert_eq!(key.encode(KeyForm::TextWithGid), CAPTURED);
    }

    #[test]
    fn each_form_has_its_length_and_refuses_a_cut_key() {
        let key = Key { gid: [0; 16], ..Key::decode(CAPTURED, KeyForm::TextWithGid).unwrap() };
        for form in [KeyForm::Text, KeyForm::TextWithGid, KeyForm::Binary] {
            let bytes = key.encode(form);
            assert_eq!(bytes.len(), form.len());
            assert_eq!(Key::decode(&bytes, form).unwrap(), key);
            assert!(Key::decode(&bytes[..40], form).is_none());
        }
    }

    #[test]
    fn an_edited_key_is_refused_or_survives_writing_and_reading() {
        let mut random = fastrand::Rng::with_seed(1);
        let keys: usize = (0..500).map(|_| fuzz(&[random.u8(..), random.u8(b'0'..=b'f')])).sum();
        assert!((501..1500).contains(&keys), "{keys}");
    }
}
