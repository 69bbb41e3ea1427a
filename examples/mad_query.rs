//! Asks for the ClassPortInfo of performance management, with a management datagram.
//!
//!     mad_query LID    a port on InfiniBand
//!     mad_query GID    a port on RoCE, such as 192.0.2.2
//!     mad_query        a second agent in this program, which works on any device
//!
//! On a card it needs `CAP_NET_RAW`.

use futures::{executor::block_on, try_join};
use verbline::{
    Device, Result,
    address::{Gid, Lid},
    mad::{AttributeId, Class, Mad, MadAgent, Method, Status},
};

mod support;

fn main() -> std::process::ExitCode {
    support::exit_code(block_on(run(std::env::args().nth(1))))
}

async fn run(port: Option<String>) -> Result<()> {
    let device = Device::open_default()?;
    let agent = device.mad_agent().build()?;
    let query = Mad::new(Class::PERFORMANCE, Method::GET, AttributeId::CLASS_PORT_INFO);

    let response = if let Some(port) = port {
        let (lid, gid) = match port.parse() {
            Ok(lid) => (lid, Gid::UNSPECIFIED),
            Err(_) => (Lid::default(), port.parse()?),
        };
        agent.request(&agent.general_services(lid, gid).await?, query).await?
    } else {
        let responder = device.mad_agent().build()?;
        let to = agent.address_handle(&responder.address()).await?;
        try_join!(agent.request(&to, query), answer_one(&responder))?.0
    };

    match response.header.status {
        // This class's attribute starts 40 bytes into the data.
        Status::SUCCESS => println!("class version {}", response.data[41]),
        Status::UNSUPPORTED_ATTRIBUTE => println!("the port answers, but does not serve this"),
        status => println!("the port answers with status {status}"),
    }
    Ok(())
}

async fn answer_one(agent: &MadAgent) -> Result<()> {
    let request = agent.recv().await?;
    let mut data = [0; Mad::DATA_LEN];
    data[40..42].copy_from_slice(&[1, request.header.class_version]);
    agent.respond(&request, Status::SUCCESS, &data).await
}
