//! The virtual machine's devices and programs.

use crate::support::{self, Outcome, is_emulated, pause};
use std::{
    io::Read,
    net::{IpAddr, Ipv4Addr},
    process::{Child, Command, Stdio},
};
use verbline::{
    Device, ErrorKind,
    queue::{CmListener, ConnectOptions, QueuePair, Rc},
};

/// The addresses of `rxe0`, and of `rxe1`.
pub const NEAR: [&str; 2] = ["192.0.2.1", "2001:db8::1"];
pub const FAR: [&str; 2] = ["192.0.2.2", "2001:db8::2"];

fn require_machine() {
    assert!(is_emulated(), "run this in scripts/softroce-vm");
}

pub fn run(body: impl Future<Output = Outcome>) {
    require_machine();
    support::run(body);
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Whether this is the calling test's own process. If not, runs the test in one as `user`.
pub fn in_own_process(user: u32) -> bool {
    require_machine();
    support::in_own_process(Some(user))
}

/// Another program, killed if the test ends first.
pub struct Program(Child);

impl Program {
    pub fn start(line: &str) -> Self {
        require_machine();
        let mut words = line.split(' ');
        let mut command = Command::new(words.next().unwrap());
        let child = command.args(words).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        Self(child.unwrap_or_else(|cause| panic!("cannot run `{line}`: {cause}")))
    }

    pub fn has_ended(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some()
    }

    /// Waits for it to succeed, and returns what it printed.
    pub async fn finish(mut self) -> String {
        while !self.has_ended() {
            pause(50).await;
        }
        let mut printed = String::new();
        let (out, errors) = (self.0.stdout.take().unwrap(), self.0.stderr.take().unwrap());
        out.chain(errors).read_to_string(&mut printed).unwrap();
        assert!(self.0.wait().unwrap().success(), "{printed}");
        printed
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.0.kill();
    }
}

pub async fn execute(line: &str) {
    Program::start(line).finish().await;
}

/// One end of a new cable, which its test is free to break.
pub struct End {
    pub device: Device,
    pub interface: String,
    pub ip: IpAddr,
}

/// Makes two devices that are joined to each other. Each test has a `number` of its own.
pub async fn new_cable(number: u8) -> verbline::Result<[End; 2]> {
    let name = |side: u8| format!("cable{number}end{side}");
    let ip = |side: u8| IpAddr::from(Ipv4Addr::new(198, 51, 100, number * 4 + side));
    execute(&format!("ip link add {} type veth peer name {}", name(1), name(2))).await;
    for side in [1, 2] {
        let interface = name(side);
        execute(&format!("ip address add {}/30 dev {interface}", ip(side))).await;
        execute(&format!("ip link set {interface} up")).await;
        execute(&format!("rdma link add rxe_{interface} type rxe netdev {interface}")).await;
    }
    let open = async |side| loop {
        // The kernel brings up the port and fills its GID table in its own time.
        match Device::builder().name(format!("rxe_{}", name(side))).address(ip(side)).open() {
            Err(error) if matches!(error.kind(), ErrorKind::PortDown | ErrorKind::NotFound) => {
                pause(50).await
            }
            opened => {
                break opened.map(|device| End { device, interface: name(side), ip: ip(side) });
            }
        }
    };
    Ok([open(1).await?, open(2).await?])
}

/// Like [`new_cable`], ready for [`impair`]. Adding a queueing discipline refuses packets for a
/// moment, which stops a queue pair that sends just then; changing one does not.
pub async fn new_impairable_cable(number: u8) -> verbline::Result<[End; 2]> {
    let cable = new_cable(number).await?;
    for End { interface, .. } in &cable {
        execute(&format!("tc qdisc add dev {interface} root netem")).await;
    }
    Ok(cable)
}

/// Gives what leaves by each of `ends` the `faults` of netem.
pub async fn impair(ends: &[End], faults: &str) {
    for End { interface, .. } in ends {
        execute(&format!("tc qdisc change dev {interface} root netem {faults}")).await;
    }
}

pub fn receiver(device: &Device) -> verbline::Result<QueuePair<Rc>> {
    device.queue_pair::<Rc>().receive_ring(256).receive_depth(8).build()
}

/// Connects two new queue pairs through rdma_cm, by `ip`, which is an address of `server`.
pub async fn connect(
    client: &Device,
    server: &Device,
    ip: IpAddr,
) -> verbline::Result<[QueuePair<Rc>; 2]> {
    let listener = CmListener::<Rc>::bind(server, (ip, 0)).await?;
    let (pairs, options) = ([receiver(client)?, receiver(server)?], ConnectOptions::new());
    let accepting = async { listener.accept().await?.accept(&pairs[1], &[]).await };
    futures::try_join!(pairs[0].connect_to(listener.local_addr(), &options), accepting)?;
    Ok(pairs)
}

/// Shows that a message passes each way.
pub async fn exchange([one, other]: &[QueuePair<Rc>; 2]) -> verbline::Result<()> {
    for (from, to) in [(one, other), (other, one)] {
        from.send(from.device().pool().copy_from_slice(b"over").await?).await?;
        assert_eq!(&to.recv().await?[..], b"over");
    }
    Ok(())
}
