//! A running server and a running client, whose peers send any messages.

use super::{Client, Request, Server};
use crate::{
    Connection, Device,
    device::fuzz::{assert_all_buffers_return, finish, open, turn, turn_until},
    fuzz_input::{Input, poll_once},
    proto::{
        Suffix,
        call::{CallId, Failure, Hello, Kind, Options, Trailer},
    },
};
use std::{
    num::NonZeroU16,
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

const WINDOW: u16 = 3;
/// The methods that answer, and that never do. Any other fails.
const ECHO: u32 = 0;
const NEVER: u32 = 1;

/// The program's end, and that of a peer which has said `hello`.
fn connect(device: &Device, hello: Hello) -> (Connection, Connection) {
    let listener = finish(device, device.listen("127.0.0.1:0")).unwrap();
    let peer = finish(device, device.connect(listener.local_addr())).unwrap();
    finish(device, peer.send_copy(&hello.encode())).unwrap();
    (finish(device, listener.accept()).unwrap(), peer)
}

/// A message that is mostly of the `usual` kind.
fn any_message(input: &mut Input<'_>, usual: Kind) -> Vec<u8> {
    let id = CallId::new(input.pick(&[0, 0, 1, 1, 2, 2, 0, WINDOW]), input.pick(&[1, 1, 2, 3]));
    let timeout = input.pick(&[None, None, Some(Duration::ZERO), Some(Duration::MAX)]);
    let mut options = Options { ticket: None, timeout };
    let (kind, len) = match input.below(10) {
        0 => (Kind::Cancel { messages: input.below(3) as u32 }, 0),
        1 => (Kind::Piece { total: input.pick(&[100, 200, u32::MAX]) }, 100),
        2 => input.pick(&[(Kind::Failure(Failure::Error), 5), (Kind::Drained, 0)]),
        _ => (usual, input.pick(&[0, 100, 20_000])),
    };
    let kind = match kind {
        Kind::Request { method, .. } => Kind::Request { method, flags: options.flags() },
        other => {
            options.timeout = None;
            other
        }
    };
    let mut message = (&vec![7; len][..], (options, Trailer { id, kind })).to_vec();
    if input.below(16) == 15 {
        input.edit(&mut message);
    }
    message
}

/// A server keeps to its window, answers only what was asked, and drops every handler in the end.
pub(crate) fn server(input: &mut Input<'_>) -> bool {
    let (device, alive) = (open(), Arc::new(()));
    let (own, peer) = connect(&device, Hello::Client);
    let counted = Arc::downgrade(&alive);
    let server = Server::new(move |request: Request| {
        let counted = counted.upgrade();
        async move {
            let _counted = counted;
            match request.method() {
                ECHO => Ok(request.into_body()),
                NEVER => std::future::pending().await,
                _ => Err("no such method".into()),
            }
        }
    });
    let server = server.max_calls_per_connection(WINDOW.into()).max_calls(input.pick(&[1, 9]));
    let mut serving = Some(Box::pin(server.serve_connection(own)));
    let mut serve =
        || serving.take_if(|it| poll_once(it.as_mut()).is_some()).is_some() | serving.is_none();
    let (mut asked, mut has_replied) = (Vec::new(), false);
    while !input.is_empty() && asked.len() < 32 && !serve() {
        let method = input.below(3) as u32;
        let message = any_message(input, Kind::Request { method, flags: 0 });
        asked.push(Trailer::decode(&mut &message[..]).map(|trailer| trailer.id).ok());
        _ = poll_once(pin!(peer.send_copy(&message)));
        turn(&device);
        assert!(Arc::strong_count(&alive) <= 1 + usize::from(WINDOW));
        while let Some(Ok(Some(answer))) = poll_once(pin!(peer.recv())) {
            if Hello::of_server(&answer).is_err() {
                let Trailer { id, kind } = Trailer::decode(&mut &answer[..]).unwrap();
                assert!(asked.contains(&Some(id)), "{kind:?} to {id:?}");
                has_replied |= kind == Kind::Reply;
            }
        }
    }
    drop(peer);
    turn_until(&device, "the server ended", || serve().then_some(()));
    assert_eq!(Arc::strong_count(&alive), 1);
    assert_all_buffers_return(&device);
    has_replied
}

/// Each call of a client ends, and with no more replies than the peer has sent.
pub(crate) fn client(input: &mut Input<'_>) -> bool {
    let device = open();
    let (own, peer) = connect(&device, Hello::Server(NonZeroU16::new(WINDOW).unwrap()));
    let (client, mut calls, mut replies) = (Client::new(own), Vec::new(), 0);
    let mut poll_all = |calls: &mut Vec<super::Call<()>>| {
        calls.retain_mut(|call| {
            let outcome = poll_once(Pin::new(call));
            replies += usize::from(matches!(outcome, Some(Ok(_))));
            outcome.is_none()
        });
        calls.is_empty().then_some(())
    };
    let mut sent = 0;
    while !input.is_empty() && sent < 32 {
        match input.below(8) {
            0..4 => calls.push(client.call(ECHO, ())),
            4 if !calls.is_empty() => drop(calls.swap_remove(input.below(calls.len()))),
            _ => {
                _ = poll_once(pin!(peer.send_copy(&any_message(input, Kind::Reply))));
                sent += 1;
            }
        }
        turn(&device);
        poll_all(&mut calls);
    }
    drop(peer);
    turn_until(&device, "all calls ended", || poll_all(&mut calls));
    assert!(replies <= sent);
    drop((calls, client));
    assert_all_buffers_return(&device);
    replies > 0
}
