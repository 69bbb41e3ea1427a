//! `verbline-perf doctor`: what stands between this machine and a message, and how to mend it.

use crate::{payload::Pattern, report::print};
use anyhow::{Context, Result, ensure};
use async_io::Timer;
use futures_util::future::{Either, select, try_join};
use rustix::process::{Resource, geteuid, getrlimit};
use std::{fs, pin::pin, time::Duration};
use verbline::{
    Device, Error,
    address::Mtu,
    info::{DeviceInfo, FabricKind, GidKind, LinkLayer, PortInfo, PortState},
    memory::Buffer,
    queue::{Rc, Ud},
    reactor,
};

/// Below this, a card's pool and queues are cramped.
const AMPLE_LOCKED_MEMORY: u64 = 256 << 20;
const LOOPBACK_PATIENCE: Duration = Duration::from_secs(10);
const LOOPBACK_SIZE: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Health {
    Ok,
    /// It works, but something is absent or slower than it could be.
    Note,
    Fault,
}

#[derive(Debug)]
struct Finding {
    health: Health,
    subject: String,
    text: String,
}

fn finding(health: Health, subject: impl Into<String>, text: impl Into<String>) -> Finding {
    Finding { health, subject: subject.into(), text: text.into() }
}

pub fn run() -> Result<()> {
    let found = Device::list();
    let has_card = found.devices.iter().any(|device| device.fabric == FabricKind::Verbs);
    let mut faults = 0;
    let mut tell = |Finding { health, subject, text }| {
        faults += usize::from(health == Health::Fault);
        let health = format!("{health:?}").to_lowercase();
        print(format_args!("{health:5}  {subject:18} {text}"))
    };
    if has_card {
        tell(finding(Health::Ok, "rdma-core", "libibverbs loads, and finds a card"))?;
        tell(connection_manager())?;
    }
    for problem in &found.problems {
        tell(finding(Health::Note, "rdma-core", problem.to_string()))?;
    }
    for device in &found.devices {
        examine(device).into_iter().try_for_each(&mut tell)?;
    }
    tell(locked_memory(getrlimit(Resource::Memlock).current, has_card && !geteuid().is_root()))?;
    tell(huge_pages())?;
    tell(io_uring())?;
    tell(match Device::open_default() {
        Ok(device) => finding(Health::Ok, "default device", device.name()),
        Err(error) => finding(Health::Fault, "default device", error.to_string()),
    })?;
    ensure!(faults == 0, "faults found: {faults}");
    Ok(())
}

/// Prints the path that a connection to `host` takes.
pub fn trace(host: &str) -> Result<()> {
    futures_executor::block_on(async {
        let connection = Device::open_default()?.connect(host).await?;
        print(format_args!("{}", connection.path()))
    })
}

fn examine(device: &DeviceInfo) -> Vec<Finding> {
    let mut findings = vec![finding(Health::Ok, &device.name, &device.description)];
    let is_active = |port: &PortInfo| port.state == PortState::Active;
    let is_usable = device.ports.iter().any(is_active);
    for port in device.ports.iter().filter(|_| device.fabric == FabricKind::Verbs) {
        let subject = format!("{} port {}", device.name, port.number);
        // A card often has a port that nobody means to use.
        let when_down = if is_usable { Health::Note } else { Health::Fault };
        let (health, text) = match is_active(port) {
            true => (Health::Ok, "active".to_owned()),
            false => (when_down, why_inactive(port)),
        };
        findings.push(finding(health, &subject, text));
        if is_active(port) {
            let checks = [addresses(port), mtu(port)];
            findings.extend(checks.map(|(health, text)| finding(health, &subject, text)));
        }
    }
    let subject = format!("{} loopback", device.name);
    if is_usable
        && device.capabilities.reliable_connected
        && !device.capabilities.connect_by_address
    {
        let text = "not tried, as iWARP connects only by IP address. Run `selftest --address IP`";
        findings.push(finding(Health::Note, subject, text));
    } else if is_usable {
        findings.push(match loopback(&device.name) {
            Ok(()) => finding(Health::Ok, subject, "a message came back whole"),
            Err(error) => finding(Health::Fault, subject, format!("{error:#}")),
        });
    }
    findings
}

fn interface(port: &PortInfo) -> &str {
    port.gids.iter().find_map(|entry| entry.interface.as_deref()).unwrap_or("INTERFACE")
}

fn why_inactive(port: &PortInfo) -> String {
    match (port.state, port.link_layer) {
        (PortState::Initializing, _) => {
            "linked, but no subnet manager has set it up. Start opensm on one host".to_owned()
        }
        (_, LinkLayer::Ethernet) => {
            format!("down. Check the cable, and run `ip link set {} up`", interface(port))
        }
        _ => "down. Check the cable and the switch's port".to_owned(),
    }
}

fn addresses(port: &PortInfo) -> (Health, String) {
    if port.gids.iter().any(|entry| entry.kind == GidKind::Other) {
        return (Health::Ok, format!("{} GIDs", port.gids.len()));
    }
    if port.link_layer != LinkLayer::Ethernet {
        return (Health::Ok, format!("LID {}, {} GIDs", port.lid, port.gids.len()));
    }
    let routable = port.gids.iter().find(|entry| {
        let is_link_local = entry.gid.to_bytes().starts_with(&[0xfe, 0x80]);
        entry.kind == GidKind::RoceV2 && !is_link_local
    });
    let mend = format!("Run `ip address add ADDRESS/PREFIX dev {}`", interface(port));
    match routable {
        Some(entry) => {
            (Health::Ok, format!("RoCE v2 GID {} is {}", entry.index, entry.gid.to_ip()))
        }
        None if port.gids.is_empty() => (Health::Fault, format!("it has no GID. {mend}")),
        None => (Health::Note, format!("no RoCE v2 GID has a routable address. {mend}")),
    }
}

fn mtu(port: &PortInfo) -> (Health, String) {
    let mtu = port.active_mtu;
    if mtu == Mtu::MAX || port.link_layer != LinkLayer::Ethernet {
        return (Health::Ok, format!("MTU {mtu}"));
    }
    let mend = format!("`ip link set {} mtu 9000`, and the same on the switch", interface(port));
    (Health::Note, format!("MTU {mtu}. For {}, run {mend}", Mtu::MAX))
}

fn connection_manager() -> Finding {
    match fs::OpenOptions::new().write(true).open("/dev/infiniband/rdma_cm") {
        Ok(_) => finding(Health::Ok, "rdma_cm", "connecting by IP address is possible"),
        Err(error) => {
            let mend = "Run `modprobe rdma_ucm`, and pass /dev/infiniband into a container";
            finding(Health::Note, "rdma_cm", format!("cannot open its device: {error}. {mend}"))
        }
    }
}

fn locked_memory(limit: Option<u64>, applies: bool) -> Finding {
    let subject = "locked memory";
    let Some(bytes) = limit else { return finding(Health::Ok, subject, "unlimited") };
    let size = format!("{} KiB", bytes >> 10);
    if bytes >= AMPLE_LOCKED_MEMORY {
        finding(Health::Ok, subject, size)
    } else if applies {
        let mend = "Raise it (`ulimit -l`, or `--ulimit memlock=-1` in Docker)";
        finding(Health::Note, subject, format!("{size}, which bounds a card's pool. {mend}"))
    } else {
        finding(
            Health::Ok,
            subject,
            format!("{size}; it binds only users other than root on a card"),
        )
    }
}

fn huge_pages() -> Finding {
    const SWITCH: &str = "/sys/kernel/mm/transparent_hugepage/enabled";
    let modes = fs::read_to_string(SWITCH).unwrap_or_default();
    let (health, text) = match modes.split(['[', ']']).nth(1) {
        Some("never") => {
            (Health::Note, format!("off, which slows large pools. Write madvise to {SWITCH}"))
        }
        Some(mode) => (Health::Ok, format!("transparent, in mode {mode}")),
        None => (Health::Note, "this kernel has no transparent ones".to_owned()),
    };
    finding(health, "huge pages", text)
}

fn io_uring() -> Finding {
    match Device::builder().name("shm").reactor(reactor::IoUring::new()).open() {
        Ok(_) => finding(Health::Ok, "io_uring", "allowed"),
        Err(error) => {
            let mend = "To allow it, set the sysctl kernel.io_uring_disabled to 0, and let Docker's \
                        seccomp profile pass the io_uring calls";
            finding(Health::Note, "io_uring", format!("{error}. net works without it. {mend}"))
        }
    }
}

fn loopback(name: &str) -> Result<()> {
    let device = Device::open(name)?;
    let pattern = Pattern { lane: 0, number: 1 };
    let mut message = device.pool().try_alloc(LOOPBACK_SIZE)?;
    pattern.fill(&mut message, LOOPBACK_SIZE);
    let (passing, limit) = (pin!(pass(&device, message)), Timer::after(LOOPBACK_PATIENCE));
    let arrived = match device.poller().block_on(select(passing, limit)) {
        Either::Left((outcome, _)) => Some(outcome?),
        Either::Right(_) => None,
    };
    let arrived = arrived.context("no message came. Check that no firewall drops UDP port 4791")?;
    ensure!(arrived.len() == LOOPBACK_SIZE && pattern.check(&arrived).is_ok(), "it came damaged");
    Ok(())
}

/// Passes `message` between two queue pairs of `device`, by whichever way that has.
async fn pass(device: &Device, message: Buffer) -> Result<Buffer, Error> {
    if !device.capabilities().reliable_connected {
        let pair = device.queue_pair::<Ud>().receive_ring(LOOPBACK_SIZE).build()?;
        pair.send_to(message, &pair.address_handle(&pair.address()).await?).await?;
        return Ok(pair.recv().await?.into_buffers());
    }
    let builder = device.queue_pair::<Rc>().receive_ring(LOOPBACK_SIZE).receive_depth(2);
    let (sender, receiver) = (builder.build()?, builder.build()?);
    try_join(sender.connect(&receiver.address()), receiver.connect(&sender.address())).await?;
    sender.send(message).await?;
    Ok(receiver.recv().await?.into_buffers())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_locked_memory_limit_is_noted_only_where_it_binds() {
        let cramped = locked_memory(Some(8 << 20), true);
        assert_eq!(cramped.health, Health::Note);
        assert!(cramped.text.contains("ulimit -l"));
        assert_eq!(locked_memory(Some(8 << 20), false).health, Health::Ok);
        assert_eq!(locked_memory(None, true).health, Health::Ok);
    }
}
