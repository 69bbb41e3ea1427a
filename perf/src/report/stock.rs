//! The heading and the JSON file of a stock tool. Scripts find their lines by label or by position,
//! so the labels, their order and the white space are perftest's.

use super::{
    columns::{self, Column},
    setup::{End, Setup},
    table::RULE,
};
use crate::{
    cli::{Operation, spelling},
    measure::{Extras, Outcome},
    settings::{Settings, device::port_of},
};
use anyhow::{Context, Result};
use serde_json::{Map, Value, json};
use verbline::info::LinkLayer;

fn title(settings: &Settings) -> String {
    let flags = &settings.flags;
    let verb = match settings.test.operation {
        Operation::Send => "Send".to_owned(),
        Operation::Write => "RDMA_Write".to_owned(),
        Operation::Read => "RDMA_Read".to_owned(),
        Operation::Atomic => format!("Atomic {}", spelling(flags.atomic_type)),
        _ => settings.test.name.to_owned(),
    };
    let both = if flags.bidirectional { " Bidirectional" } else { "" };
    let lists = if flags.post_list > Some(1) { " Post List" } else { "" };
    let metric = if settings.is_latency() { "Latency" } else { "BW" };
    let multicast = if flags.path.multicast { " Multicast" } else { "" };
    format!("{verb}{both}{lists} {metric}{multicast} Test")
}

fn tells_gid(setup: &Setup<'_>) -> bool {
    port_of(setup.device).is_ok_and(|port| setup.settings.goes_by_gid(port))
}

/// Each label with its value, in the order of the heading.
fn fields(setup: &Setup<'_>) -> Vec<(&'static str, String)> {
    let Setup { settings, device, .. } = setup;
    let (flags, is_bandwidth) = (&settings.flags, !settings.is_latency());
    let text = |value: &dyn ToString| Some(value.to_string());
    let switch = |on| text(&if on { "ON" } else { "OFF" });
    let noted =
        |label| setup.details.iter().find(|(name, _)| *name == label).map(|it| it.1.clone());
    let list = |size: Option<usize>| text(&size.filter(|&size| size > 1)?);
    let link = port_of(device).map_or(LinkLayer::Other, |port| port.link_layer);
    let (leads, both) = (settings.leads(), flags.bidirectional);
    let fetches = matches!(settings.test.operation, Operation::Read | Operation::Atomic);
    // A window is never relaxed.
    let watches_window = settings.is_one_sided() && settings.is_ping_pong();
    let reads = flags.outs.unwrap_or(device.capabilities().max_reads);
    let fields = [
        ("Dual-port", switch(flags.path.dualport)),
        ("Device", text(&device.name())),
        ("Number of qps", text(&settings.lanes())),
        (
            "Transport type",
            text(&if device.capabilities().connect_by_address { "IB" } else { "IW" }),
        ),
        ("Connection type", text(&spelling(flags.connection))),
        ("Using SRQ", switch(flags.use_srq)),
        ("PCIe relax order", switch(!flags.memory.disable_pcie_relaxed && !watches_window)),
        ("ibv_wr* API", switch(false)),
        ("TX depth", text(&settings.send_depth()).filter(|_| leads || both)),
        ("Post List", list(flags.post_list)),
        ("Recv Post List", list(flags.recv_post_list)),
        ("RX depth", noted("RX depth").filter(|_| !leads || both)),
        ("CQ Moderation", text(&settings.signal_interval()).filter(|_| is_bandwidth)),
        ("Mtu", Some(format!("{}[B]", setup.mtu.bytes()))),
        ("Link type", text(&if link == LinkLayer::InfiniBand { "IB" } else { "Ethernet" })),
        ("GID index", text(&device.gid_index()).filter(|_| tells_gid(setup))),
        ("Max inline data", noted("Max inline data").filter(|_| !fetches).map(|it| it + "[B]")),
        ("Outstand reads", text(&reads).filter(|_| fetches)),
        ("rdma_cm QPs", switch(flags.rdma_cm)),
        ("Data ex. method", text(&if settings.meets_by_cm() { "rdma_cm" } else { "Ethernet" })),
        ("TOS", flags.path.tos.map(|tos| tos.to_string())),
    ];
    fields.into_iter().filter_map(|(label, value)| Some((label, value?))).collect()
}

fn address(setup: &Setup<'_>, side: &str, (address, window): &End) -> String {
    let (lid, operation) = (address.lid().get(), setup.settings.test.operation);
    let lid = if lid == 0 { "0000".to_owned() } else { format!("{lid:#04x}") };
    let (number, psn) = (address.number().get(), address.psn().get());
    let mut text = format!(" {side} address: LID {lid} QPN {number:#06x} PSN {psn:#06x}");
    let tells_keys = !setup.settings.meets_by_cm();
    if tells_keys && operation == Operation::Read {
        text += &format!(" OUT {:#04x}", address.max_reads());
    }
    if let Some(window) = window.filter(|_| tells_keys && operation != Operation::Atomic) {
        text +=
            &format!(" RKey {:#08x} VAddr {:#016x}", window.key().get(), window.address().get());
    }
    if tells_gid(setup) {
        let bytes = address.gid().to_bytes().map(|byte| format!("{byte:02}"));
        text += &format!("\n GID: {}", bytes.join(":"));
    }
    text
}

/// All that comes before the titles of the columns.
pub fn heading(setup: &Setup<'_>) -> String {
    let mut text = format!("{RULE}\n{:20}{}", "", title(setup.settings));
    for (label, value) in fields(setup) {
        text += &match label {
            "Device" | "Transport type" | "Using SRQ" => format!("\t\t{label:15}: {value}"),
            "TOS" => format!(" \t{label:7}: {value}"),
            "rdma_cm QPs" => format!("\n {label}\t : {value}"),
            _ => format!("\n {label:16}: {value}"),
        };
    }
    let sides = ["local", "remote"].into_iter().zip(&setup.ends);
    let lines =
        sides.flat_map(|(side, ends)| ends.iter().map(move |end| address(setup, side, end)));
    format!("{text}\n{RULE}\n{}\n{RULE}", lines.collect::<Vec<_>>().join("\n"))
}

/// Replaces the file of `--out_json`.
pub fn write_file(setup: &Setup<'_>, outcome: &Outcome, extras: &Extras) -> Result<()> {
    let key = |label: &str| {
        let words = label.split(|letter: char| !letter.is_ascii_alphanumeric());
        words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_")
    };
    let value =
        |text: &str| text.trim_end_matches("[B]").parse().map_or(json!(text), Value::Number);
    let mut info: Map<_, _> =
        fields(setup).iter().map(|(label, text)| (key(label), value(text))).collect();
    info.insert("test".into(), key(&title(setup.settings)).into());
    let cells = Column::all(setup.settings).into_iter().zip(columns::cells(setup, outcome, extras));
    let results: Map<_, _> =
        cells.map(|(column, cell)| (column.key.to_owned(), value(&cell))).collect();
    let (path, object) = (
        &setup.settings.flags.output.out_json_file,
        json!({ "test_info": info, "results": results }),
    );
    std::fs::write(path, format!("{object:#}\n"))
        .with_context(|| format!("--out_json: cannot write {}", path.display()))
}
