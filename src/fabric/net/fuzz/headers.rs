//! Fuzz checks of the net fabric's headers.

use super::super::{
    datagram::header,
    stream::frame::{Header, HeaderReader, MAX_HEADER, MAX_PAYLOAD, VERSION, Violation},
};
use crate::fuzz_input::Input;

/// The headers of a stream without payloads that arrives in pieces, and what ended it.
fn read_in_pieces(stream: &[u8], piece: usize) -> (Vec<Header>, Option<Violation>) {
    let (mut reader, mut headers) = (HeaderReader::new(), Vec::new());
    for mut bytes in stream.chunks(piece) {
        while !bytes.is_empty() {
            match reader.read(&mut bytes) {
                Ok(header) => headers.extend(header),
                Err(violation) => return (headers, Some(violation)),
            }
        }
    }
    (headers, None)
}

pub(crate) fn stream(input: &mut Input<'_>) -> bool {
    let (piece, mut sound) = (1 + input.below(2 * MAX_HEADER), Vec::new());
    for _ in 0..input.below(4) {
        let mut bytes = [0; MAX_HEADER];
        (bytes[0], bytes[8]) = (input.below(16) as u8, VERSION);
        sound.extend(&bytes[..Header::decode(&bytes).ok().flatten().map_or(1, |(_, len)| len)]);
    }
    let stream = input.like(&sound);
    let (headers, violation) = read_in_pieces(&stream, usize::MAX);
    assert_eq!(read_in_pieces(&stream, piece), (headers.clone(), violation));
    let mut again = Vec::new();
    for header in &headers {
        assert!(header.payload as usize <= MAX_PAYLOAD);
        header.encode(&mut again);
    }
    assert!(again.len() <= stream.len());
    assert_eq!(read_in_pieces(&again, piece), (headers, None));
    violation.is_none()
}

pub(crate) fn datagram(input: &mut Input<'_>) -> bool {
    let datagram = input.like(b"VD\x01\x01dest\x02\0\0\0qkeyimmdpayload");
    let Some((header, payload)) = header::Header::decode(&datagram) else { return false };
    assert_eq!(payload, &datagram[header::LEN..]);
    let mut again = Vec::new();
    header.encode(&mut again);
    assert_eq!(header::Header::decode(&again), Some((header, &[][..])));
    true
}
