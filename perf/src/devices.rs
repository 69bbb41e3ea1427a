//! `verbline-perf devices`.

use crate::report::{FORMAT, print};
use anyhow::Result;
use serde_json::{Value, json};
use verbline::{
    Device,
    info::{Capabilities, DeviceInfo, LinkLayer, PortInfo},
};

pub fn list(as_json: bool) -> Result<()> {
    let found = Device::list();
    let default = Device::open_default();
    for device in &found.devices {
        let is_default = default.as_ref().is_ok_and(|default| default.name() == device.name);
        if as_json { print(object(device, is_default)) } else { describe(device, is_default) }?;
    }
    found.problems.iter().chain(default.as_ref().err()).try_for_each(|problem| match as_json {
        true => print(json!({ "format": FORMAT, "problem": problem.to_string() })),
        false => print(format_args!("note: {problem}")),
    })
}

fn features(has: &Capabilities) -> Vec<&'static str> {
    let all = [
        ("RC", has.reliable_connected),
        ("UC", has.unreliable_connected),
        ("UD", has.unreliable_datagram),
        ("atomics", has.atomics),
        ("multicast", has.multicast),
        ("SRQ", has.shared_receive_queues),
    ];
    all.into_iter().filter_map(|(name, present)| present.then_some(name)).collect()
}

fn limits(has: &Capabilities) -> [(&'static str, usize); 6] {
    [
        ("message_bytes", has.max_message_size),
        ("queue_depth", has.max_queue_depth),
        ("shared_queue_depth", has.max_shared_queue_depth),
        ("segments", has.max_segments),
        ("read_segments", has.max_read_segments),
        ("outstanding_reads", has.max_reads.into()),
    ]
}

pub fn describe(device: &DeviceInfo, is_default: bool) -> Result<()> {
    let DeviceInfo { name, fabric, description, ports, capabilities, .. } = device;
    let mark = if is_default { ", the default" } else { "" };
    print(format_args!("{name} ({fabric}{mark}): {description}"))?;
    print(format_args!("  features: {}", features(capabilities).join(", ")))?;
    let limits =
        limits(capabilities).map(|(name, most)| format!("{} {most}", name.replace('_', " ")));
    print(format_args!("  limits: {}", limits.join(", ")))?;
    for port in ports {
        let link = match port.link_layer {
            LinkLayer::InfiniBand => format!(", InfiniBand, LID {}", port.lid),
            LinkLayer::Ethernet => ", Ethernet".to_owned(),
            _ => String::new(),
        };
        let PortInfo { number, state, active_mtu, .. } = port;
        print(format_args!("  port {number}: {state}{link}, MTU {active_mtu}"))?;
        for entry in &port.gids {
            let interface = entry.interface.as_ref().map(|name| format!(" on {name}"));
            let (index, gid, interface) = (entry.index, entry.gid, interface.unwrap_or_default());
            print(format_args!("    GID {index}: {gid} ({}{interface})", entry.kind))?;
        }
    }
    Ok(())
}

fn object(device: &DeviceInfo, is_default: bool) -> Value {
    let ports = device.ports.iter().map(|port| {
        let gids = port.gids.iter().map(|entry| {
            json!({
                "index": entry.index,
                "gid": entry.gid.to_string(),
                "kind": entry.kind.to_string(),
                "interface": entry.interface,
            })
        });
        json!({
            "number": port.number,
            "state": port.state.to_string(),
            "link_layer": port.link_layer.to_string(),
            "mtu": port.active_mtu.bytes(),
            "lid": port.lid.get(),
            "gids": Value::from_iter(gids),
        })
    });
    json!({
        "format": FORMAT,
        "device": device.name,
        "fabric": device.fabric.to_string(),
        "description": device.description,
        "default": is_default,
        "features": features(&device.capabilities),
        "limits": Value::from_iter(limits(&device.capabilities)),
        "ports": Value::from_iter(ports),
    })
}
