//! Fuzz checks of an endpoint's address, and of a whole endpoint.

use super::{
    EndpointAddress, Filter,
    address::{MAX_RAILS, RailAddress},
    shell::{Fetched, fetch},
};
use crate::{
    address::{QueuePairAddress, fuzz::sound_address},
    device::fuzz::{assert_all_buffers_return, finish, open, turn},
    fuzz_input::{Input, check_text, poll_once},
    proto::endpoint::{Record, Request},
    queue::Rc,
};
use std::{collections::VecDeque, pin::pin};

const LENGTHS: [usize; 6] = [0, 1, 100, 600, 2000, 9000];

pub(crate) fn address_text(input: &mut Input<'_>) -> bool {
    let sound = "ep1+shm://ff.1a@[fe80::1]:7/16777215/512,[fe80::2]:8/3/4096";
    let Some(EndpointAddress { rails, .. }) = check_text(input, sound) else { return false };
    assert_eq!(RailAddress::from_wire(&RailAddress::to_wire(&rails)), Some(rails));
    true
}

pub(crate) fn address_wire(input: &mut Input<'_>) -> bool {
    let sound = vec![RailAddress::of(sound_address()); input.below(MAX_RAILS + 2)];
    let wire = input.like(&RailAddress::to_wire(&sound));
    let Some(rails) = RailAddress::from_wire(&wire) else { return false };
    let again = RailAddress::to_wire(&rails);
    assert!((1..=MAX_RAILS).contains(&rails.len()) && again.len() == wire.len());
    assert_eq!(RailAddress::from_wire(&again), Some(rails));
    true
}

/// A record, and how many bytes it calls for. Its `address` is the check's own, so that nothing
/// else is dialled.
fn any_record(input: &mut Input<'_>, address: QueuePairAddress) -> (Record, usize) {
    let (id, tag, channel) = (input.number(), input.below(2) as u64, input.below(3) as u32);
    let request = Request { id, transfer: input.number() as u32, attempt: input.number() as u32 };
    let (some, count) = (input.pick(&LENGTHS), input.number() as u8);
    let len = if input.below(8) == 7 { input.number() as u32 } else { some as u32 };
    match input.below(14) {
        0..3 => (Record::Run { count, len: len as u16, tag }, usize::from(count) * some),
        3 => (Record::First { len, tag }, input.pick(&LENGTHS)),
        4 => (Record::Next, some),
        5 | 6 => (Record::Rts { len, tag, id, direct: input.flag() }, 0),
        7 => (Record::Cts { request, len, channel }, 0),
        8 => (Record::Connect { channel, address }, 0),
        9 => (Record::Accept { channel, address }, 0),
        10 => (Record::Disconnect { channel }, 0),
        11 => (Record::Fragment { request }, some),
        12 => (Record::Pause { tag, paused: input.flag() }, 0),
        _ => (Record::Fin { id, declined: false }, 0),
    }
}

/// Any records come in good packets, while the program sends, receives and cancels. Messages hold
/// only the bytes that were sent, and when the peer is forgotten all buffers come back.
pub(crate) fn records(input: &mut Input<'_>) -> bool {
    let device = open();
    let pool = device.pool();
    let settings = device.endpoint().receive_depth(16).eager_limit(512);
    let settings = settings.data_queue_pairs(input.below(2));
    let (endpoint, other) = (settings.build().unwrap(), settings.build().unwrap());
    let stranger = device.queue_pair::<Rc>().build().unwrap();
    let peer = endpoint.peer(other.address()).unwrap();
    finish(&device, endpoint.ping(peer)).unwrap();
    let (mut receives, mut delivered) = (VecDeque::new(), false);
    for _ in 0..32 {
        match input.below(10) {
            _ if input.is_empty() => break,
            0 => _ = poll_once(pin!(endpoint.send_copy(peer, 0, &vec![7; input.pick(&LENGTHS)]))),
            1 => drop(receives.pop_front()),
            2..5 => {
                let filter =
                    input.pick(&[Filter::any(), Filter::tag(1), Filter::any().source(peer)]);
                let (endpoint, own) = (&endpoint, input.flag().then(|| input.pick(&LENGTHS)));
                receives.push_back(Box::pin(async move {
                    let Some(len) = own else {
                        return endpoint.recv(filter).await.ok().map(|it| it.into_buffers());
                    };
                    let buffer = pool.try_alloc(len).ok()?;
                    endpoint.recv_into(filter, buffer).await.ok().map(|it| it.into_buffers())
                }));
            }
            _ => {
                let (record, len) = any_record(input, stranger.address());
                let mut packet = Vec::new();
                record.write(&mut packet);
                packet.resize((packet.len() + len).min(4096), 7);
                let packet = finish(&device, pool.copy_from_slice(&packet)).unwrap();
                let sound =
                    endpoint.with(|shell, io| shell.deliver(io, peer.index, packet, 0).is_some());
                if !sound {
                    break;
                }
            }
        }
        receives.retain_mut(|receive| {
            let Some(outcome) = poll_once(receive.as_mut()) else { return true };
            assert!(outcome.iter().all(|message| message.iter().all(|&byte| byte == 7)));
            delivered |= outcome.is_some();
            false
        });
        turn(&device);
    }
    endpoint.forget(peer);
    turn(&device);
    drop(receives);
    assert!(endpoint.with(|shell, _| shell.peers.work(peer.index).assembly.is_none()));
    drop((endpoint, other, stranger));
    assert_all_buffers_return(&device);
    delivered
}

/// No more is copied for a reference than its packets would have brought, whatever it says.
pub(crate) fn reference(input: &mut Input<'_>) -> bool {
    const MTU: usize = 4096;
    let device = open();
    let endpoint = device.endpoint().receive_depth(16).build().unwrap();
    let peer = endpoint.peer(endpoint.address()).unwrap();
    finish(&device, endpoint.ping(peer)).unwrap();
    turn(&device);
    // Either is three packets' worth.
    let (len, count) = input.pick(&[(9000, 1), (500, 24)]);
    let message = finish(&device, device.pool().copy_from_slice(&vec![7; len])).unwrap().freeze();
    finish(&device, endpoint.send_batch(peer, 0, &mut vec![message; count])).unwrap();
    let packets = input.pick(&[3, 3, 2, 1, 64]);
    let fetched = endpoint.with(|shell, io| {
        let way = shell.rails.way_to(&mut shell.peers[peer.index]).unwrap();
        fetch(io, way, &input.like(&shell.references.prepared), (packets, MTU))
    });
    let copied = fetched.map(|fetched| match fetched {
        Fetched::Run { len, count, bytes, .. } => {
            assert!(count > 0 && bytes.len() == len as usize * usize::from(count));
            bytes.len()
        }
        Fetched::Packs(packs) => packs.iter().flatten().map(|pack| pack.len()).sum(),
    });
    assert!(copied <= Some(packets * MTU));
    drop(endpoint);
    assert_all_buffers_return(&device);
    copied.is_some()
}
