//! Fuzz checks of a connection's formats, of its credits, and of a whole one.

mod transfers;

pub(crate) use transfers::transfers;

use crate::{
    Connection, Device, Listener,
    address::{Mtu, QueuePairAddress},
    device::fuzz::{assert_all_buffers_return, finish, open, turn, turn_until},
    fuzz_input::{Input, poll_once},
    info::FabricKind,
    memory::Buffer,
    proto::{
        Packer,
        connection::{
            Budget, Candidate, FRAME_SIZE, Frame, Header, Hello, Join, MAX_DEPTH, MAX_MESSAGE_SIZE,
            Refusal, Resume, Step, Unpacker, Window,
        },
    },
    queue::{ConnectOptions, Message, Rc},
};
use std::{
    io::{Read, Write},
    net::TcpStream,
    pin::pin,
};

const LIMIT: usize = 20_000;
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

fn hello_on(fabric: FabricKind, plain: bool) -> Hello {
    let fabrics = [fabric].into_iter().collect();
    Hello { plain, fabrics, max_message_size: 1 << 20, secret: [7; 16], candidates: Vec::new() }
}

fn step(step: Step, credits: u16) -> Resume {
    Resume { step, epoch: 1, credits, window: 8, ..Resume::default() }
}

/// The first bytes on a socket: what one part of them is taken for, the whole is too.
pub(crate) fn hello(input: &mut Input<'_>) -> bool {
    let card =
        Candidate { fabric: FabricKind::Verbs, address: ([192, 0, 2, 1], 7).into(), mtu: Mtu::MAX };
    let sound =
        Hello { candidates: vec![card; input.below(3)], ..hello_on(FabricKind::Net, false) };
    let sound =
        if input.below(4) > 0 { sound.encode() } else { Refusal::Fabrics(sound.fabrics).encode() };
    let bytes = input.like(&sound);
    let (part, whole) =
        (Hello::decode(&bytes[..input.below(bytes.len() + 1)]), Hello::decode(&bytes));
    assert!(part == Ok(None) || part == whole);
    assert!(whole != Ok(None) || bytes.len() < Hello::MAX_LEN);
    let Ok(Some(hello)) = whole else { return false };
    assert!(hello.max_message_size as usize <= MAX_MESSAGE_SIZE);
    assert_eq!(Hello::decode(&hello.encode()), Ok(Some(hello)));
    true
}

pub(crate) fn join(input: &mut Input<'_>) -> bool {
    let bytes = input.like(&Join { secret: [7; 16], mtu: Mtu::MAX }.encode());
    Join::decode(&bytes).inspect(|join| assert!(bytes.starts_with(&join.encode()))).is_some()
}

pub(crate) fn resume(input: &mut Input<'_>) -> bool {
    let sound =
        Resume { stop: input.flag().then(|| Frame::stop_after(3)), ..step(Step::Accept, 8) };
    let Ok(resume) = Resume::decode(&input.like(&sound.encode())) else { return false };
    assert!(usize::from(resume.credits) <= MAX_DEPTH);
    assert_eq!(Resume::decode(&resume.encode()), Ok(resume));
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
        let mut window = Window::new();
        window.join(depth, false, &mut budget);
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
            1..4 => (window.on_arrival(1, &mut budget).is_ok(), 1),
            4 => (true, 0),
            _ if window.unread() > 0 => {
                window.on_read(1, &mut budget);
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

/// A listener on `device`, a caller that has said hello, and the answer to that.
fn meet(device: &Device, input: &mut Input<'_>, plain: bool) -> (Listener, TcpStream, Hello) {
    let settings = device.connection().max_message_size(LIMIT).receive_depth(input.pick(&[8, 1]));
    let listener = finish(device, settings.listen("127.0.0.1:0")).unwrap();
    let mut socket = TcpStream::connect(listener.local_addr()).unwrap();
    socket.write_all(&hello_on(device.fabric(), plain).encode()).unwrap();
    socket.set_nonblocking(true).and(socket.set_nodelay(true)).unwrap();
    let mut bytes = [0; Hello::MAX_LEN];
    let len = turn_until(device, "the listener answered", || socket.read(&mut bytes).ok());
    (listener, socket, Hello::decode(&bytes[..len]).unwrap().unwrap())
}

/// The next frame that a peer sends, if it does not leave the turn to the connection's program.
fn any_frame(input: &mut Input<'_>, len: usize, address: &[u8]) -> Option<(Header, Vec<u8>)> {
    let (frame, payload) = match input.below(17) {
        0 | 1 => (Frame::Message, vec![7; len]),
        2 => (Frame::Pack, input.like(PACK)),
        3 => (Frame::Fragment, vec![7; len]),
        4 => (Frame::Rts { len: len.max(1) as u32, in_parts: input.flag() }, vec![]),
        5 => (Frame::BulkAddress, address.to_vec()),
        6 => (Frame::Cts(input.number() as u16), vec![]),
        7 => (Frame::Return(input.number() as u16), vec![]),
        8 => (input.pick(&[Frame::Fin, Frame::Stop(None), Frame::stop_after(1)]), vec![]),
        // It is never as long as an address, so nothing outside this check is dialled.
        9 => {
            (Header::decode(u32::from_le_bytes(input.array())).ok()?.frame, vec![0; input.below(4)])
        }
        10 => {
            let sound = step(input.pick(&[Step::Propose, Step::Commit, Step::Lost]), 8);
            let [epoch, arrived, landed] = [(); 3].map(|()| input.below(3) as u64);
            (
                Frame::Resume,
                input.like(&Resume { epoch: epoch as u32, arrived, landed, ..sound }.encode()),
            )
        }
        _ => return None,
    };
    Some((Header { frame, credits: input.number() as u16 & 0x7ff }, payload))
}

/// The program at the other end of a peer that sends any frames.
struct Program {
    connection: Connection,
    has_received: bool,
}

impl Program {
    fn act(&mut self, input: &mut Input<'_>, len: usize) {
        match input.below(5) {
            0 => _ = poll_once(pin!(self.connection.send_copy(&vec![7; len]))),
            1 => _ = poll_once(pin!(self.connection.flush())),
            2 if input.below(4) == 3 => _ = poll_once(pin!(self.connection.shutdown())),
            _ => _ = self.receive(),
        }
    }

    /// Gives something at the connection's end.
    fn receive(&mut self) -> Option<()> {
        let Ok(Some(message)) = poll_once(pin!(self.connection.recv()))? else { return Some(()) };
        assert!(message.len() <= LIMIT);
        self.has_received = true;
        None
    }

    /// The connection ends with its peer, and all buffers come back.
    fn end(mut self, device: &Device) -> bool {
        turn_until(device, "the connection ended", || self.receive());
        drop(self.connection);
        assert_all_buffers_return(device);
        self.has_received
    }
}

fn any_len(input: &mut Input<'_>) -> usize {
    input.pick(&[0, 1, 100, FRAME_SIZE - Header::LEN, 9000, LIMIT, LIMIT + 1])
}

/// A plain queue pair sends any frames to a connection, whose program reads and writes meanwhile.
pub(crate) fn frames(input: &mut Input<'_>) -> bool {
    let (device, plain) = (open(), input.below(4) == 3);
    let (listener, socket, answer) = meet(&device, input, plain);
    let queue_pair = || device.queue_pair::<Rc>().receive_depth(8).receive_ring(LIMIT).build();
    let (pair, bulk) = (queue_pair().unwrap(), queue_pair().unwrap());
    let options =
        ConnectOptions::new().private_data(Join { secret: answer.secret, mtu: Mtu::MAX }.encode());
    finish(&device, pair.connect_to(("127.0.0.1", answer.candidates[0].address.port()), &options))
        .unwrap();
    let copy = |bytes: &[u8]| finish(&device, device.pool().copy_from_slice(bytes)).unwrap();
    let send = |header: Header, mut payload: Vec<u8>| {
        payload.extend(header.encode().to_le_bytes().iter().filter(|_| plain));
        _ = poll_once(pin!(pair.post(Message::new(copy(&payload)).immediate(header.encode()))));
        turn(&device);
    };
    let header = Header { frame: Frame::Resume, credits: 0 };
    send(header, step(Step::Propose, 0).encode());
    drop(finish(&device, pair.recv()).unwrap());
    send(header, step(Step::Commit, input.below(MAX_DEPTH) as u16).encode());
    let mut program =
        Program { connection: finish(&device, listener.accept()).unwrap(), has_received: false };

    for _ in 0..32 {
        let len = any_len(input);
        match any_frame(input, len, &bulk.address().to_wire()) {
            _ if input.is_empty() => break,
            Some((header, payload)) => send(header, payload),
            None if input.below(4) > 0 => program.act(input, len),
            None => _ = (poll_once(pin!(bulk.send(copy(&vec![7; len])))), bulk.try_recv()),
        }
        turn(&device);
        while let Ok(Some(frame)) = pair.try_recv() {
            let kind = frame.immediate().map(|bits| Header::decode(bits).unwrap().frame);
            if kind == Some(Frame::BulkAddress) {
                let address = QueuePairAddress::from_wire(frame[..].try_into().unwrap()).unwrap();
                _ = poll_once(pin!(bulk.connect(&address)));
            }
        }
    }
    drop((pair, bulk, socket, listener));
    program.end(&device)
}

/// A socket that has made a connection to a listener on `net`.
struct Caller {
    device: Device,
    socket: TcpStream,
}

impl Caller {
    fn connect(input: &mut Input<'_>) -> (Self, Program) {
        let device = Device::builder().name("net").pool_limit(8 << 20).hosted().open().unwrap();
        let (listener, socket, _) = meet(&device, input, false);
        let (mut caller, header) =
            (Self { device, socket }, Header { frame: Frame::Resume, credits: 0 });
        caller.send(header, &step(Step::Propose, 0).encode(), 0);
        (0..3).for_each(|_| turn(&caller.device));
        caller.send(header, &step(Step::Commit, input.below(MAX_DEPTH) as u16).encode(), 0);
        let connection = finish(&caller.device, listener.accept()).unwrap();
        (caller, Program { connection, has_received: false })
    }

    /// Writes a frame in two pieces.
    fn send(&mut self, header: Header, payload: &[u8], cut: usize) {
        let len = payload.len() as u32;
        let bytes = [&header.encode().to_le_bytes()[..], &len.to_le_bytes(), payload].concat();
        for piece in <[_; 2]>::from(bytes.split_at(cut.min(bytes.len()))) {
            _ = self.socket.write_all(piece);
            turn(&self.device);
        }
    }
}

/// Likewise a socket, whose bytes may come in any pieces.
pub(crate) fn stream(input: &mut Input<'_>) -> bool {
    let (mut caller, mut program) = Caller::connect(input);
    for _ in 0..32 {
        let len = any_len(input);
        match any_frame(input, len, &[]) {
            _ if input.is_empty() => break,
            Some((header, payload)) => caller.send(header, &payload, input.below(20)),
            None => program.act(input, len),
        }
    }
    drop(caller.socket);
    program.end(&caller.device)
}
