//! Calls that lend the caller's memory.

use super::*;
use futures::{FutureExt, StreamExt, future::ready};
use std::{pin::pin, time::Duration};
use verbline::{
    Connection,
    transfer::{Access, Pages, Region, Ticket},
};

const LEN: usize = 300_000;

async fn lending(
    client: &Client,
    method: u32,
    region: &Region,
) -> Outcome<verbline::call::Call<()>> {
    let lease = client.connection().lend(region, .., Access::READ | Access::WRITE).await?;
    Ok(client.call(method, ()).lease(lease))
}

async fn write_ones(connection: &Connection, ticket: &Ticket) -> verbline::Result<()> {
    let ones = connection.device().register(vec![1; LEN]);
    connection.write(ticket, &ones, &Pages::contiguous(0..LEN, 0)?).await
}

#[test]
fn a_handler_reads_and_writes_the_callers_memory() {
    run(async {
        let server = Server::new(async |request| {
            let (ticket, caller) = (request.ticket().ok_or("no lease")?, request.connection());
            let (own, all) =
                (caller.device().register(vec![0; LEN]), Pages::contiguous(0..LEN, 0)?);
            caller.read(ticket, &own, &all).await?;
            own.bytes_mut(..).await?.reverse();
            Ok(caller.write(ticket, &own, &all).await?)
        });
        let (client, _serving) = connect(&Ends::open(), &server).await?;
        let reversed = async |seed| {
            let region = client.connection().device().register(pattern(seed, LEN));
            lending(&client, 0, &region).await?.timeout(PATIENCE).await?;
            // Nothing else holds the region any more.
            let bytes: Vec<u8> = region.into_memory().map_err(|_| "the region is still in use")?;
            assert!(bytes.into_iter().rev().eq(pattern(seed, LEN)));
            Outcome::Ok(())
        };
        futures::future::try_join_all((0..4).map(reversed)).await?;
        assert_fails!(client.call(0, ()).await, RemoteOperation, "no lease");
        Ok(())
    });
}

#[test]
fn a_lease_ends_with_its_call_however_that_ends() {
    const FAIL: u32 = 10;
    const PANIC: u32 = 11;
    run(async {
        // Each handler uses its lease, and then hands its request on to be misused.
        let (keep, kept) = smol::channel::unbounded();
        let server = Server::new(move |request| {
            let keep = keep.clone();
            async move {
                write_ones(request.connection(), request.ticket().ok_or("no lease")?).await?;
                let method = request.method();
                keep.try_send(request)?;
                match method {
                    ECHO => Ok(()),
                    FAIL => Err("on purpose".into()),
                    PANIC => panic!("a handler panics, on purpose"),
                    _ => std::future::pending().await,
                }
            }
        });
        let (client, serving) = connect(&Ends::open(), &server).await?;
        let region = client.connection().device().register(vec![0; LEN]);
        let expect_ended = async |request: Request| {
            let mut bytes = region.bytes_mut(..).await?;
            assert!(bytes.iter().all(|&byte| byte == 1));
            bytes.fill(0);
            assert!(write_ones(request.connection(), request.ticket().unwrap()).await.is_err());
            assert!(bytes.iter().all(|&byte| byte == 0));
            Outcome::Ok(())
        };
        for method in [ECHO, FAIL, PANIC] {
            assert_eq!(lending(&client, method, &region).await?.await.is_ok(), method == ECHO);
            expect_ended(kept.recv().await?).await?;
        }

        let mut call = lending(&client, NEVER, &region).await?;
        let request = during(&mut call, kept.recv()).await?;
        assert_fails!(region.bytes_mut(..).await, Busy);
        drop(call);
        expect_ended(request).await?;

        // On a busy machine a handler can miss its deadline, and even hand its request on after it.
        let request_of = |method| kept.clone().filter(move |it| ready(it.method() == method));
        for milliseconds in (0..).map(|doublings| 20 << doublings) {
            let call = lending(&client, milliseconds, &region).await?;
            assert_fails!(call.timeout(Duration::from_millis(milliseconds.into())).await, TimedOut);
            if let Some(Some(request)) = pin!(request_of(milliseconds)).next().now_or_never() {
                expect_ended(request).await?;
                break;
            }
        }

        let mut call = lending(&client, NEVER, &region).await?;
        let request =
            during(&mut call, pin!(request_of(NEVER)).next()).await.ok_or("no request")?;
        serving.cancel().await;
        assert_fails!(call.await, Disconnected);
        expect_ended(request).await
    });
}
