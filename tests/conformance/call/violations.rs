//! Peers that speak another protocol, or break this one.

use super::*;

const CLIENT_HELLO: &[u8] = b"VLRP\x01\0\0";
const SERVER_HELLO: &[u8] = b"VLRP\x01\x04\0";

fn message(body: &[u8], kind: u8, argument: u32, index: u16) -> Vec<u8> {
    [body, &argument.to_le_bytes(), &index.to_le_bytes(), &[1, kind]].concat()
}

#[test]
fn a_client_fails_its_calls_on_what_no_server_may_send() {
    let cases = [
        (vec![b"VLRP\x02 and more".to_vec()], "version 2"),
        (vec![CLIENT_HELLO.to_vec()], "no server"),
        (vec![b"HTTP/1.1 400".to_vec()], "another protocol"),
        (vec![SERVER_HELLO.to_vec(), b"short".to_vec()], "cut short"),
        (vec![SERVER_HELLO.to_vec(), message(b"", 2, 0, 3)], "no call"),
        (vec![SERVER_HELLO.to_vec(), message(b"", 1, 0, 0)], "a request"),
        (vec![SERVER_HELLO.to_vec(), message(b"", 5, u32::MAX, 0)], "above the agreed limit"),
        (vec![SERVER_HELLO.to_vec(), message(b"abc", 5, 2, 0)], "does not fit"),
        (vec![SERVER_HELLO.to_vec(), message(b"a", 5, 9, 0), message(b"b", 2, 0, 0)], "add up"),
    ];
    run(async {
        let ends = Ends::open();
        for (messages, words) in cases {
            let (near, far) = ends.connections().await?;
            let client = Client::new(near);
            let mut call = client.call(ECHO, ());
            assert!(poll_once(&mut call).is_pending());
            for message in messages {
                far.send_copy(&message).await?;
            }
            assert_fails!(call.await, Protocol, words);
            assert_fails!(client.call(ECHO, ()).await, Protocol, words);
            far.closed().await?;
        }
        Ok(())
    });
}

#[test]
fn a_server_ends_a_connection_on_what_no_client_may_send() {
    let hello = || CLIENT_HELLO.to_vec();
    let mut again = message(b"", 1, ECHO, 0);
    again[6] = 2;
    let cases = [
        (vec![b"VLRP\x00".to_vec()], "version 0"),
        (vec![SERVER_HELLO.to_vec()], "a server too"),
        (vec![hello(), message(b"", 1, ECHO, 4)], "more calls"),
        (vec![hello(), message(b"", 1, NEVER, 0), again], "not answered"),
        (vec![hello(), message(b"", 1, NEVER, 0), message(b"", 1, NEVER, 0)], "already"),
        (vec![hello(), message(b"", 0x11, ECHO, 0)], "cut short"),
        (vec![hello(), message(&[0; 26], 0x21, ECHO, 0)], "malformed ticket"),
        (vec![hello(), message(b"", 2, 0, 0)], "an answer"),
        (vec![hello(), message(b"", 9, 0, 0)], "do not have"),
    ];
    run(async {
        let (ends, (server, handlers)) = (Ends::open(), Handlers::server());
        let server = server.max_calls_per_connection(4);
        for (messages, words) in cases {
            let (near, far) = ends.connections().await?;
            for message in messages {
                near.send_copy(&message).await?;
            }
            assert_fails!(server.serve_connection(far).await, Protocol, words);
            assert_eq!(near.recv().await?.unwrap(), SERVER_HELLO);
            assert!(near.recv().await?.is_none() && handlers.alive.load(SeqCst) == 0);
        }
        Ok(())
    });
}
