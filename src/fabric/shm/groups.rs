//! Who is in a multicast group, with no file and no process in charge.
//!
//! A member holds a socket whose name says so, and the kernel lists the names. A driver that sends
//! to groups holds one too, on which members knock when they come or go.

use super::control::{Names, bind, dial};
use crate::{
    Error, Result,
    address::{Gid, QueuePairNumber},
    fabric::Descriptor,
};
use rustix::net::{RecvFlags, SendFlags, SocketType, recv, send};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

/// A UD queue pair anywhere on the host.
pub(super) type Destination = (Gid, QueuePairNumber);

fn hex(gid: Gid) -> String {
    format!("{:x}", u128::from_be_bytes(gid.to_bytes()))
}

/// The rest of each socket name that starts with `prefix`.
fn list(prefix: &str) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    // The kernel may skip a line when sockets are closed during a read, so two reads are merged.
    for _ in 0..2 {
        let table = std::fs::read("/proc/thread-self/net/unix")
            .map_err(|cause| Error::os("list a multicast group's sockets in /proc", cause))?;
        let table = String::from_utf8_lossy(&table);
        let listed = table.lines().filter_map(|line| line.split_once(" @")?.1.strip_prefix(prefix));
        names.extend(listed.map(str::to_owned));
    }
    Ok(names)
}

/// A queue pair's place in a group, for as long as it is kept.
pub(super) struct Membership {
    pub group: Gid,
    _name: Descriptor,
}

impl Membership {
    pub fn join(names: &Names, group: Gid, (gid, number): Destination) -> Result<Self> {
        let name = names.of(format_args!("in/{}/{}/{:x}", hex(group), hex(gid), number.get()));
        let name = bind(&name, SocketType::DGRAM)
            .map_err(|cause| Error::os(format_args!("join the group {group}"), cause))?;
        tell_senders(names)?;
        Ok(Self { group, _name: name })
    }
}

/// Makes every sender list its groups' members again.
pub(super) fn tell_senders(names: &Names) -> Result<()> {
    let prefix = names.of("sender/");
    for sender in list(&prefix)? {
        // One that has gone, or has many knocks waiting, needs no other.
        let _ = dial(&format!("{prefix}{sender}"), SocketType::DGRAM)
            .and_then(|socket| send(socket, &[0], SendFlags::NOSIGNAL));
    }
    Ok(())
}

/// The members of the groups that a driver sends to.
#[derive(Default)]
pub(super) struct Directory {
    door: Option<Descriptor>,
    groups: BTreeMap<Gid, Arc<[Destination]>>,
}

impl Directory {
    /// Forgets what may have changed, at the cost of a system call.
    pub fn refresh(&mut self) {
        let Some(door) = &self.door else { return };
        while recv(door, &mut [0], RecvFlags::empty()).is_ok() {
            self.groups.clear();
        }
    }

    /// Forgets all members, as one may have gone without a word.
    pub fn forget(&mut self) {
        self.groups.clear();
    }

    pub fn members(&mut self, names: &Names, own: Gid, group: Gid) -> Result<Arc<[Destination]>> {
        if let Some(members) = self.groups.get(&group) {
            return Ok(members.clone());
        }
        if self.door.is_none() {
            let door = bind(&names.of(format_args!("sender/{}", hex(own))), SocketType::DGRAM);
            self.door = Some(door.map_err(|cause| Error::os("send to a group", cause))?);
        }
        let parse = |name: &String| {
            let (gid, number) = name.split_once('/')?;
            let gid = Gid::from_bytes(u128::from_str_radix(gid, 16).ok()?.to_be_bytes());
            Some((gid, QueuePairNumber::new(u32::from_str_radix(number, 16).ok()?)))
        };
        let listed = list(&names.of(format_args!("in/{}/", hex(group))))?;
        let members: BTreeSet<_> = listed.iter().filter_map(parse).collect();
        Ok(self.groups.entry(group).or_insert(members.into_iter().collect()).clone())
    }
}
