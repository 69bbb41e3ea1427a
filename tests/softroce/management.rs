//! Management datagrams that the other device's kernel answers.

use crate::{machine::run, support::assert_fails};
use futures::future::try_join_all;
use verbline::{Device, address::Lid, mad::*};

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn the_kernel_answers_each_of_many_requests_to_its_general_services() {
    run(async {
        let agent = Device::open("rxe0")?.mad_agent().max_requests(16).build()?;
        for port in ["192.0.2.2", "2001:db8::2"] {
            let to = agent.general_services(Lid::default(), port.parse()?).await?;
            let requests = (0..40).map(|serial| {
                let mut query =
                    Mad::new(Class::PERFORMANCE, Method::GET, AttributeId::CLASS_PORT_INFO);
                query.header.attribute_modifier = serial;
                agent.request(&to, query)
            });
            for (response, serial) in try_join_all(requests).await?.into_iter().zip(0..) {
                let Header { method, status, attribute_modifier, .. } = response.header;
                // Soft-RoCE has no performance agent, and its kernel says so.
                assert_eq!((method, status), (Method::GET_RESPONSE, Status::UNSUPPORTED_ATTRIBUTE));
                assert_eq!(attribute_modifier, serial);
            }
            let subscribed = agent.subscribe(&to, InformInfo::generic(TrapNumber::ALL)).await;
            assert_fails!(subscribed, Rejected, "0xc");
        }
        Ok(())
    });
}
