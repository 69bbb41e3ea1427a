//! Fuzz checks of a connection's formats, of its credits, and of a whole one.

use crate::{
    Device,
    address::QueuePairAddress,
    device::fuzz::{assert_all_buffers_return, finish, open, turn, turn_until},
    fuzz_input::{Input, poll_once},
    memory::Buffer,
    proto::{
        Packer,
        connection::{
            Budget, FRAME_SIZE, Frame, Header, Hello, MAX_DEPTH, MAX_MESSAGE_SIZE, Refusal,
            Unpacker, Window,
        },
    },
    queue::{ConnectOptions, Message, Rc},
};
use std::pin::pin;

const HELLO: Hello = Hello { plain: false, lends: true, credits: 8, max_message_size: 1 << 20 };
const PACK: &[u8] = b"\x02\0\x02\0abcd\0\0\x03\0\x01\0\x01\0e";

pub(crate) fn header(input: &mut Input<'_>) -> bool {
    let bits = u32::from_le_bytes(input.array());
    let Ok(header) = Header::decode(bits) else { return false };
    assert_eq!(header.encode(), bits);
    if let Frame::Rts { len, .. } = header.frame {
        assert!((1..=MAX_MESSAGE_SIZE).contains(&(len as usize)));
    }
    true
}

/// The private data of a request, an acceptance or a rejection.
pub(crate) fn handshake(input: &mut Input<'_>) -> bool {
    let sound = if input.flag() { HELLO.encode() } else { Refusal::BacklogFull.encode() };
    let bytes = input.like(&sound);
    match Refusal::decode(&bytes) {
        Some(version @ Refusal::Version(_)) => assert_eq!(Hello::decode(&bytes), Err(version)),
        Some(refusal) => assert!(bytes.starts_with(&refusal.encode())),
        None => {}
    }
    let Ok(hello) = Hello::decode(&bytes) else { return false };
    assert!(usize::from(hello.credits) <= MAX_DEPTH);
    assert!(hello.max_message_size as usize <= MAX_MESSAGE_SIZE);
    assert_eq!(Hello::decode(&hello.encode()), Ok(hello));
    true
}

pub(crate) fn pack(input: &mut Input<'_>) -> bool {
    thread_local!(static DEVICE: Device = open());
    fn unpack(mut pack: Unpacker, at_once: usize) -> Vec<Buffer> {
        let mut messages = Vec::new();
        while !pack.is_empty() {
            match at_once {
                0 => messages.push(pack.take()),
                _ => _ = pack.take_many(at_once, &mut messages),
            }
        }
        messages
    }

    let pool = DEVICE.with(|device| device.pool().clone());
    let (longest, at_once) = (input.pick(&[FRAME_SIZE, 2, 0]), input.byte().into());
    let mut bytes = input.like(PACK);
    bytes.truncate(FRAME_SIZE);
    let mut frame = pool.try_alloc(FRAME_SIZE).unwrap();
    frame.extend_from_slice(&bytes);
    let within = frame.as_ptr_range();
    let Ok(pack) = Unpacker::new(frame, longest) else { return false };
    let (messages, mut packer) =
        (unpack(pack, at_once), Packer::new(pool.try_alloc(FRAME_SIZE).unwrap()));
    let mut free = within.start;
    for message in &messages {
        // Each may be written to, so none may overlap another.
        let range = message.as_ptr_range();
        assert!(message.len() <= longest && free <= range.start && range.end <= within.end);
        free = range.start.wrapping_add(message.capacity());
        packer
            .add((), message.len())
            .expect("room for what was in one pack")
            .copy_from_slice(message);
    }
    assert_eq!(unpack(Unpacker::new(packer.finish(), longest).unwrap(), 0), messages);
    drop(messages);
    assert_eq!(pool.usage().in_use, 0);
    true
}

/// Whatever their peers send or give back, connections are promised no more than there is.
pub(crate) fn credits(input: &mut Input<'_>) -> bool {
    let (total, depth) = (input.below(100), 1 + input.below(40));
    let mut budget = Budget::new(total);
    let mut windows = [(); 3].map(|()| {
        let mut window = Window::new(depth, &mut budget);
        let promised = window.due();
        window.grant(promised, &mut budget);
        (window, promised)
    });
    while !input.is_empty() {
        let (window, promised) = &mut windows[input.below(3)];
        let used = match input.below(8) {
            0 => {
                let credits = usize::from(input.number() as u16);
                (window.on_return(credits, &mut budget).is_ok(), credits)
            }
            1..4 => (window.on_arrival(&mut budget).is_ok(), 1),
            4 => (true, 0),
            _ if window.unread() > 0 => {
                window.on_read(&mut budget);
                (true, 0)
            }
            _ => {
                window.widen(&mut budget);
                (true, 0)
            }
        };
        assert_eq!(used.0, used.1 <= *promised);
        if !used.0 {
            return false;
        }
        *promised = *promised - used.1 + window.due();
        window.grant(window.due(), &mut budget);
        let held = windows.each_ref().map(|(window, promised)| promised + window.unread());
        assert!(held.iter().all(|frames| (1..=depth).contains(frames)), "{held:?}");
        assert!(held.iter().sum::<usize>() <= total + held.len());
    }
    true
}

/// A plain queue pair sends any frames to a connection, whose program reads and writes meanwhile.
/// No message exceeds the limit, the connection ends with its peer, and all buffers come back.
pub(crate) fn frames(input: &mut Input<'_>) -> bool {
    const LIMIT: usize = 20_000;
    let device = open();
    let pool = device.pool();
    let settings = device.connection().max_message_size(LIMIT).receive_depth(input.pick(&[8, 1]));
    let listener = finish(&device, settings.listen("127.0.0.1:0")).unwrap();
    let queue_pair = || device.queue_pair::<Rc>().receive_depth(8).receive_ring(LIMIT).build();
    let (pair, bulk) = (queue_pair().unwrap(), queue_pair().unwrap());
    let hello = Hello { plain: input.below(4) == 3, credits: input.number() as u16, ..HELLO };
    let options = ConnectOptions::new().private_data(hello.encode());
    finish(&device, pair.connect_to(listener.local_addr(), &options)).unwrap();
    let copy = |bytes: &[u8]| finish(&device, pool.copy_from_slice(bytes)).unwrap();
    if hello.plain {
        // Such a caller speaks first.
        let nothing = Header { frame: Frame::Cts(0), credits: 0 }.encode().to_le_bytes();
        finish(&device, pair.send(copy(&nothing))).unwrap();
    }
    let connection = finish(&device, listener.accept()).unwrap();
    let mut delivered = false;
    let mut receive = || {
        let message = poll_once(pin!(connection.recv()))?;
        let Ok(Some(message)) = message else { return Some(()) };
        assert!(message.len() <= LIMIT);
        delivered = true;
        None
    };

    for _ in 0..32 {
        let len = input.pick(&[0, 1, 100, FRAME_SIZE - Header::LEN, 9000, LIMIT, LIMIT + 1]);
        let (frame, mut payload) = match input.below(16) {
            _ if input.is_empty() => break,
            0 | 1 => (Frame::Message, vec![7; len]),
            2 => (Frame::Pack, input.like(PACK)),
            3 => (Frame::Fragment, vec![7; len]),
            4 => (Frame::Rts { len: len.max(1) as u32, in_parts: input.flag() }, vec![]),
            5 => (Frame::BulkAddress, bulk.address().to_wire().to_vec()),
            6 => (Frame::Cts(input.number() as u16), vec![]),
            7 => (Frame::Return(input.number() as u16), vec![]),
            8 => (input.pick(&[Frame::Fin, Frame::Stop(None), Frame::stop_after(1)]), vec![]),
            9 => match Header::decode(u32::from_le_bytes(input.array())) {
                // It is never as long as an address, so nothing outside this check is dialled.
                Ok(Header { frame, .. }) => (frame, vec![0; input.below(4)]),
                Err(_) => continue,
            },
            action => {
                match action {
                    10 => _ = poll_once(pin!(connection.send(copy(&vec![7; len])))),
                    11 => _ = poll_once(pin!(bulk.send(copy(&vec![7; len])))),
                    12 => _ = (bulk.try_recv(), poll_once(pin!(connection.flush()))),
                    13 if input.below(4) == 3 => _ = poll_once(pin!(connection.shutdown())),
                    _ => _ = receive(),
                }
                turn(&device);
                continue;
            }
        };
        let bits = Header { frame, credits: input.number() as u16 & 0x7ff }.encode();
        payload.extend(bits.to_le_bytes().iter().filter(|_| hello.plain));
        _ = poll_once(pin!(pair.post(Message::new(copy(&payload)).immediate(bits))));
        turn(&device);
        while let Ok(Some(frame)) = pair.try_recv() {
            let kind = frame.immediate().map(|bits| Header::decode(bits).unwrap().frame);
            if kind == Some(Frame::BulkAddress) {
                let address = QueuePairAddress::from_wire(frame[..].try_into().unwrap()).unwrap();
                _ = poll_once(pin!(bulk.connect(&address)));
            }
        }
    }
    drop((pair, bulk));
    turn_until(&device, "the connection ended", receive);
    drop((connection, listener));
    assert_all_buffers_return(&device);
    delivered
}
