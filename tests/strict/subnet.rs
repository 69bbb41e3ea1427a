//! The subnet administrator and its groups, on the stand-in and with OpenSM behind it.

use crate::{opensm::OpenSm, rig::*, standin, support};
use futures::{FutureExt, try_join};
use std::time::Duration;
use verbline::{Result, mad::*, queue::Ud};

const SUBNETS: &[&str] = &["infiniband", "virtual", "managed"];

#[test]
fn the_administrator_is_reached_on_its_service_level_in_the_default_partition_and_by_gid() {
    on(SUBNETS, async |a, b| {
        let (agent, manager) = (a.mad_agent().build()?, b.mad_agent().build()?);
        let to = agent.subnet_administrator().await?;
        let query = Mad::administration(Method::GET, AttributeId::CLASS_PORT_INFO, 0, &[]);
        let answer =
            async { manager.respond(&manager.recv().await?, Status::BUSY, &query.data).await };
        let (response, ()) = try_join!(agent.request(&to, query.clone()), answer)?;
        assert_eq!(response.header.status, Status::BUSY);
        Ok(())
    });
}

#[test]
fn a_group_is_sent_to_with_the_service_level_rate_and_class_of_its_join() {
    on(&["infiniband", "virtual"], async |a, b| {
        let group = [239, 1, 2, 3].into();
        let sender = a.queue_pair::<Ud>().service_level(5).build()?;
        let sending = sender.join_send_only(group).await?;
        let member =
            b.queue_pair::<Ud>().qkey(sending.group().qkey()).receive_ring(LONG).build()?;
        let _membership = member.join(group).await?;
        sender.send_to(message(a, 4)?, sending.address_handle()).await?;
        assert_eq!(member.recv().await?[..], [4; LONG]);
        Ok(())
    });
}

const PATH_RECORD: AttributeId = AttributeId::new(0x35);
const GROUP_MEMBER_RECORD: AttributeId = AttributeId::new(0x38);

/// A join as a full member that makes the group `gid`.
fn creating_join(gid: [u8; 16], port_gid: [u8; 16]) -> Mad {
    let mut record = [0; 52];
    record[..32].copy_from_slice(&[gid, port_gid].concat());
    (record[35], record[40], record[41], record[48]) = (1, 0xff, 0xff, 0x21);
    // The two GIDs, Q_Key, traffic class, P_Key, service level, flow label and join state.
    Mad::administration(Method::SET, GROUP_MEMBER_RECORD, 0x1_30c7, &record)
}

async fn talk_to_opensm(agent: &MadAgent, own_lid: u16) -> Result<()> {
    let to = agent.subnet_administrator().await?;
    let ask = async |mad| agent.request(&to, mad).await;
    let class = ask(Mad::administration(Method::GET, AttributeId::CLASS_PORT_INFO, 0, &[])).await?;
    assert_eq!(
        (class.header.status, &class.record().unwrap()[..2]),
        (Status::SUCCESS, &[1, 2][..])
    );

    // The path from this port to itself, by its two LIDs, tells its GID.
    let mut path = [0; 64];
    path[40..44].copy_from_slice(&[own_lid.to_be_bytes(); 2].concat());
    let path = ask(Mad::administration(Method::GET, PATH_RECORD, 0x30, &path)).await?;
    assert_eq!(path.header.status, Status::SUCCESS);
    let port_gid = *path.record().unwrap()[24..].first_chunk().unwrap();
    assert_eq!(port_gid[..2], [0xfe, 0x80]);

    let subscription = InformInfo::generic(TrapNumber::GROUP_CREATED);
    agent.subscribe(&to, subscription).await?;
    let group = (0xff12_0077_u128 << 96 | 77).to_be_bytes();
    assert_eq!(ask(creating_join(group, port_gid)).await?.header.status, Status::SUCCESS);
    let report = agent.recv().await?;
    let notice = Notice::from_mad(&report).expect("a notice");
    assert_eq!((notice.trap, &notice.details[6..22]), (TrapNumber::GROUP_CREATED, &group[..]));
    agent.respond(&report, Status::SUCCESS, &report.data).await?;
    agent.unsubscribe(&to, subscription).await?;
    // So the first has found the subscription.
    support::assert_fails!(agent.unsubscribe(&to, subscription).await, Rejected);
    Ok(())
}

#[test]
#[ignore = "needs opensm and ibsim: run scripts/test"]
fn opensm_answers_queries_takes_a_subscription_and_reports() {
    let opensm = (!standin::is_loaded()).then(OpenSm::start);
    let prepare = |command: &mut _| opensm.as_ref().unwrap().attach(command);
    standin::on_with("infiniband", prepare, || {
        let ([a, b], port) = (open().unwrap(), crate::opensm::Port::open());
        let agent = a.mad_agent().timeout(Duration::from_secs(5)).build().unwrap();
        let manager = b.mad_agent().build().unwrap();
        let relay = async {
            let to_agent = manager.address_handle(&agent.address()).await?;
            // A port of the kernel's kind takes the upper half of a request's transaction id for itself.
            let mut upper_half = [0; 4];
            loop {
                while let Some(mad) = manager.recv().now_or_never().transpose()? {
                    if !mad.header.method.is_response() {
                        upper_half.copy_from_slice(&mad.to_bytes()[8..12]);
                    }
                    let mut bytes = mad.to_bytes();
                    if let Some(info) = InformInfo::from_mad(&mad) {
                        // OpenSM goes by the queue pair that it hears from, which is the port's QP1.
                        assert_eq!(info.queue_pair, agent.address().number());
                        bytes[84..87].copy_from_slice(&[0, 0, 1]);
                    }
                    port.send(&bytes);
                }
                let Some(mut bytes) = port.try_recv() else {
                    support::pause(1).await;
                    continue;
                };
                if Method::new(bytes[3]).is_response() {
                    bytes[8..12].copy_from_slice(&upper_half);
                }
                manager.send(&to_agent, &Mad::from_bytes(&bytes)?).await?;
            }
        };
        support::block_on(smol::future::or(talk_to_opensm(&agent, crate::opensm::LID), relay))
            .unwrap();
    });
}
