//! The fuzz check of a whole endpoint.

use super::{
    super::{
        Filter,
        protocol::wire::DATA_HEADER_LEN,
        record::{Claim, Record, Way},
    },
    parts::Kept,
};
use crate::{
    address::QueuePairAddress,
    device::fuzz::{assert_all_buffers_return, finish, open, turn},
    fuzz_input::{Input, poll_once},
    queue::Rc,
};
use std::{collections::VecDeque, pin::pin};

const LENGTHS: [usize; 6] = [0, 1, 100, 600, 2000, 9000];

/// A record, and how many bytes it calls for. Its `address` is the check's own, so that nothing
/// else is dialled.
fn any_record(input: &mut Input<'_>, address: QueuePairAddress) -> (Record, usize) {
    let (offer, tag) = (input.number(), input.below(2) as u64);
    let claim = Claim { offer, transfer: input.number() as u32, attempt: input.number() as u32 };
    let (some, count) = (input.pick(&LENGTHS), input.number() as u8);
    let len = if input.below(8) == 7 { input.number() as u32 } else { some as u32 };
    let way = input.pick(&[Way::Pieces, Way::Unlinked(address), Way::Linked(address)]);
    match input.below(12) {
        0..3 => (Record::Run { count, len: len as u16, tag }, usize::from(count) * some),
        3 => (Record::Start { len, tag }, input.pick(&LENGTHS)),
        4 => (Record::More, some),
        5 | 6 => (Record::Offer { len, tag, offer }, 0),
        7 => (Record::Accept { claim, len, way }, 0),
        8 => (Record::Link { claim, address }, 0),
        9 => (Record::Refuse { claim, for_good: input.flag() }, 0),
        10 => (Record::Piece { claim }, some),
        _ => (Record::Done { offer, declined: false }, 0),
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
    let lane = device.queue_pair::<Rc>().build().unwrap();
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
                let (record, len) = any_record(input, lane.address());
                let mut packet = vec![0; DATA_HEADER_LEN];
                record.write(&mut packet);
                packet.resize((packet.len() + len).min(4096), 7);
                let packet = Kept::Pool(finish(&device, pool.copy_from_slice(&packet)).unwrap());
                let sound = endpoint.with(|shell, engine| {
                    engine.wake_agent(shell.key);
                    let sound = shell.office.deliver(peer.index, packet, engine);
                    // As a turn does, before the lock is left.
                    shell.fetch_offered(engine);
                    sound
                });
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
    assert!(endpoint.with(|shell, _| shell.office.assemblies.is_empty()));
    drop((endpoint, other, lane));
    assert_all_buffers_return(&device);
    delivered
}
