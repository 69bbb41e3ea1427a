//! Management datagrams between two agents. `tests/softroce` has the kernel answer them.

use crate::support::*;
use futures::{StreamExt, future::try_join_all, join, try_join};
use std::{pin::pin, time::Duration};
use verbline::{
    ErrorKind,
    address::{Gid, Lid},
    info::{FabricKind, LinkLayer},
    mad::*,
    queue::{AddressHandle, Ud},
};

struct Agents {
    ends: Ends,
    client: MadAgent,
    server: MadAgent,
    to_server: AddressHandle,
}

/// Unless `set` says otherwise, no request is ever sent again.
async fn agents(set: impl Fn(MadAgentBuilder) -> MadAgentBuilder) -> Outcome<Agents> {
    let ends = Ends::open();
    ends.require("source addresses", |has| has.datagram_sources);
    // Limited members of the default partition reach the subnet's managers, but not each other.
    let full = ends.near.info().ports[0].pkeys.iter().find(|pkey| pkey.get() & 0x8000 != 0);
    let pkey = *full.ok_or("the port is a full member of no partition")?;
    let set = |agent: MadAgentBuilder| set(agent.queue_pair(|pair| pair.pkey(pkey)));
    let client = match set(ends.near.mad_agent().timeout(Duration::MAX)).build() {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => skip(error),
        built => built?,
    };
    let server = set(ends.far.mad_agent().timeout(Duration::MAX)).build()?;
    let to_server = client.address_handle(&server.address()).await?;
    Ok(Agents { ends, client, server, to_server })
}

fn query(modifier: u32) -> Mad {
    let mut mad = Mad::new(Class::PERFORMANCE, Method::GET, AttributeId::new(0x12));
    mad.header.attribute_modifier = modifier;
    mad
}

/// Answers with data that tells the request's modifier.
async fn answer(server: &MadAgent, request: &Received) -> verbline::Result<()> {
    let data = [request.header.attribute_modifier as u8; Mad::DATA_LEN];
    server.respond(request, Status::SUCCESS, &data).await
}

#[test]
fn a_subscriber_gets_a_report_and_its_answer_reaches_the_administrator() {
    run(async {
        let Agents { client, server, to_server, .. } = agents(|both| both).await?;
        let info = InformInfo::generic(TrapNumber::GROUP_CREATED);
        let mut notice = Notice::generic(TrapNumber::GROUP_CREATED);
        notice.details[6..22].fill(0xff);
        let subscriber = async {
            client.subscribe(&to_server, info).await?;
            let report = client.messages().next().await.expect("the agent works")?;
            assert_eq!(
                (report.header.method, Notice::from_mad(&report)),
                (Method::REPORT, Some(notice))
            );
            client.respond(&report, Status::SUCCESS, &report.data).await?;
            client.unsubscribe(&to_server, info).await
        };
        let administrator = async {
            let request = server.recv().await?;
            let asked = InformInfo::from_mad(&request).expect("it is a subscription");
            assert!(asked.subscribe && asked.trap == TrapNumber::GROUP_CREATED);
            assert_eq!(asked.queue_pair, client.address().number());
            server.respond(&request, Status::SUCCESS, &request.data).await?;

            let back = server.address_handle(request.source()).await?;
            let response = server.request(&back, notice.to_mad()).await?;
            assert_eq!(response.header.method, Method::REPORT_RESPONSE);

            let request = server.recv().await?;
            assert_eq!(InformInfo::from_mad(&request).map(|asked| asked.subscribe), Some(false));
            server.respond(&request, Status::SUCCESS, &request.data).await
        };
        try_join!(subscriber, administrator)?;
        Ok(())
    });
}

#[test]
fn a_refused_subscription_tells_the_status() {
    run(async {
        let Agents { client, server, to_server, .. } = agents(|both| both).await?;
        let refuse = async {
            let request = server.recv().await?;
            server.respond(&request, Status::new(0x0200), &request.data).await
        };
        let subscribe = client.subscribe(&to_server, InformInfo::generic(TrapNumber::ALL));
        assert_fails!(try_join!(subscribe, refuse), Rejected, "0x200");
        Ok(())
    });
}

#[test]
fn many_requests_are_matched_though_answered_out_of_order_and_the_rest_wait() {
    run(async {
        let Agents { client, server, to_server, .. } = agents(|both| both.max_requests(20)).await?;
        let requests =
            try_join_all((0..100).map(|serial| client.request(&to_server, query(serial))));
        let serve = async {
            for round in 1..=5 {
                let batch = try_join_all((0..20).map(|_| server.recv())).await?;
                pause(5).await;
                assert!(poll_once(&mut server.messages().next()).is_pending(), "round {round}");
                for request in batch.iter().rev() {
                    answer(&server, request).await?;
                }
            }
            Ok(())
        };
        let (responses, ()) = try_join!(requests, serve)?;
        assert!(responses.iter().map(|response| response.data[231]).eq(0..100));
        Ok(())
    });
}

#[test]
fn a_request_is_sent_again_under_the_same_id_and_a_second_response_is_dropped() {
    run(async {
        let impatient =
            |both: MadAgentBuilder| both.timeout(Duration::from_millis(20)).retries(u32::MAX);
        let Agents { client, server, to_server, .. } = agents(impatient).await?;
        let serve = async {
            let (first, second) = (server.recv().await?, server.recv().await?);
            assert_eq!(*first, *second);
            answer(&server, &second).await?;
            answer(&server, &first).await
        };
        let (response, ()) = try_join!(client.request(&to_server, query(7)), serve)?;
        assert_eq!(response.data[0], 7);
        eventually("the second is dropped", || client.counters().unmatched == 1).await;
        assert!(client.counters().retries >= 1);
        Ok(())
    });
}

#[test]
fn an_unanswered_request_times_out_after_its_retries() {
    run(async {
        let impatient = |both: MadAgentBuilder| both.timeout(Duration::from_millis(5)).retries(2);
        let Agents { client, server, to_server, .. } = agents(impatient).await?;
        assert_fails!(client.request(&to_server, query(1)).await, TimedOut, "3 tries");
        client.send(&to_server, &query(2)).await?;
        for modifier in [1, 1, 1, 2] {
            assert_eq!(server.recv().await?.header.attribute_modifier, modifier);
        }
        assert_eq!(client.counters().retries, 2);
        Ok(())
    });
}

#[test]
fn the_response_to_a_cancelled_request_does_not_reach_the_next_in_its_place() {
    run(async {
        let Agents { client, server, to_server, .. } = agents(|both| both.max_requests(1)).await?;
        let stale = {
            let request = pin!(client.request(&to_server, query(1)));
            match futures::future::select(request, pin!(server.recv())).await {
                futures::future::Either::Left((ended, _)) => panic!("it ended: {ended:?}"),
                futures::future::Either::Right((request, _)) => request?,
            }
        };
        let serve = async {
            let request = server.recv().await?;
            answer(&server, &stale).await?;
            // The right id is not enough either.
            let mut stray = Mad::new(Class::DEVICE, Method::GET_RESPONSE, AttributeId::NOTICE);
            stray.header.transaction_id = request.header.transaction_id;
            server.send(&server.address_handle(request.source()).await?, &stray).await?;
            answer(&server, &request).await
        };
        let (response, ()) = try_join!(client.request(&to_server, query(2)), serve)?;
        assert_eq!((response.data[0], client.counters().unmatched), (2, 2));
        Ok(())
    });
}

#[test]
fn junk_and_an_unread_backlog_hold_up_no_response() {
    run(async {
        let Agents { ends, client, server, to_server } = agents(|both| both.backlog(4)).await?;
        let stranger = ends.far.queue_pair::<Ud>().qkey(MadAgent::QKEY).build()?;
        let to_client = stranger.address_handle(&client.address()).await?;
        for len in [0, 255, 256, 257, stranger.address().mtu().bytes()] {
            stranger
                .send_to(ends.far.pool().copy_from_slice(&vec![9; len]).await?, &to_client)
                .await?;
        }
        for serial in 0..10 {
            let unsolicited = ends.far.pool().copy_from_slice(&query(serial).to_bytes()).await?;
            stranger.send_to(unsolicited, &to_client).await?;
        }
        let dropped = || (client.counters().malformed, client.counters().overflowed);
        eventually("all have arrived", || dropped() == (5, 6)).await;

        let serve = async { answer(&server, &server.recv().await?).await };
        assert_eq!(try_join!(client.request(&to_server, query(3)), serve)?.0.data[0], 3);
        for serial in 0..4 {
            assert_eq!(*client.recv().await?, query(serial));
        }
        drop((client, server));
        ends.all_buffers_return().await;
        Ok(())
    });
}

#[test]
fn a_method_without_a_response_is_neither_awaited_nor_answered() {
    run(async {
        let Agents { ends, client, server, to_server } = agents(|both| both).await?;
        let mad = Mad::new(Class::DEVICE, Method::SEND, AttributeId::NOTICE);
        assert_fails!(client.request(&to_server, mad.clone()).await, InvalidInput, "`send`");
        let (sent, received) = join!(client.send(&to_server, &mad), server.recv());
        sent?;
        assert_fails!(answer(&server, &received?).await, InvalidInput, "no response");
        assert_fails!(ends.near.mad_agent().max_requests(0).build(), InvalidInput, "max requests");
        Ok(())
    });
}

#[test]
fn only_cards_have_general_services_and_only_infiniband_an_administrator() {
    run(async {
        let Agents { ends, client, server, .. } = agents(|both| both).await?;
        let (lid, gid): (Lid, Gid) = (server.address().lid(), server.address().gid());
        let services = client.general_services(lid, gid).await;
        if ends.near.fabric() == FabricKind::Verbs {
            services?;
        } else {
            assert_fails!(services, Unsupported, "QP1");
        }
        let administrator = client.subnet_administrator().await;
        if ends.near.info().ports[0].link_layer == LinkLayer::InfiniBand {
            administrator?;
        } else {
            assert_fails!(administrator, Unsupported, "subnet administrator");
        }
        Ok(())
    });
}
