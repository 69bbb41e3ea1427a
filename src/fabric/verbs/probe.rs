//! Works out what a card can do. Verbs has no query for transports, so each is tried.

use super::sys::{ibv_qp_type::*, *};
use super::{
    context::{Context, limit},
    handle::{Owned, Plain, is_unsupported, text},
    port::Port,
};
use crate::{
    Result,
    info::{Capabilities, DeviceInfo, FabricKind},
};
use std::ptr::null_mut;

pub(super) fn describe(context: &Context) -> Result<DeviceInfo> {
    let (card, quirks) = (&context.attributes, &context.quirks);
    let ports = Port::all(context)?;
    let [reliable, unreliable, datagram] =
        if context.is_iwarp { [true, false, false] } else { try_transports(context) };
    let max_segments = limit(card.max_sge).min(u8::MAX.into());
    let max_reads = limit(card.max_qp_rd_atom.min(card.max_qp_init_rd_atom));
    let largest_message = ports.iter().map(Port::max_message_size).filter(|&size| size > 0).min();
    let capabilities = Capabilities {
        reliable_connected: reliable,
        unreliable_connected: unreliable,
        unreliable_datagram: datagram,
        connect_by_address: !context.is_iwarp,
        immediate_data: quirks.immediate_data,
        rnr_retry: !context.is_iwarp,
        acknowledged_sends: !context.is_iwarp,
        ack_timeout: quirks.times_out,
        reset_in_place: quirks.resets,
        atomics: reliable && context.has_atomics(),
        memory_windows: reliable && context.has_windows,
        multicast: datagram && card.max_mcast_grp > 0,
        shared_receive_queues: card.max_srq > 0 && card.max_srq_wr > 0,
        // The cards that lack RC, such as EFA, are those that want every send signalled.
        selective_signalling: reliable && !quirks.need_adapter(),
        // Nor do they put a GRH before a datagram.
        datagram_sources: datagram && reliable,
        locks_memory: true,
        max_message_size: largest_message.unwrap_or(1 << 30),
        // Both queues of a pair must fit into one completion queue.
        max_queue_depth: limit(card.max_qp_wr.min(card.max_cqe / 2)),
        max_shared_queue_depth: limit(card.max_srq_wr.min(card.max_cqe)),
        max_segments: max_segments.max(quirks.least_send_segments),
        max_receive_segments: max_segments,
        max_read_segments: match quirks.posted_reads.is_some() || quirks.reads_land_as_writes {
            true => 1,
            false => limit(card.max_sge_rd).max(1).min(max_segments),
        },
        max_reads: max_reads.try_into().unwrap_or(u8::MAX),
    };
    Ok(DeviceInfo {
        name: context.name.clone(),
        fabric: FabricKind::Verbs,
        description: description(context),
        ports: ports.iter().map(Port::info).collect(),
        capabilities,
    })
}

fn description(context: &Context) -> String {
    let card = &context.attributes;
    let unknown = || format!("vendor {:#x},", card.vendor_id);
    let vendor = context.quirks.vendor.map_or_else(unknown, String::from);
    if context.quirks.is_emulated {
        return format!("{vendor}, emulated by the kernel");
    }
    let protocol = if context.is_iwarp { ", iWARP" } else { "" };
    format!("{vendor} part {}, firmware {}{protocol}", card.vendor_part_id, text(&card.fw_ver))
}

/// Whether the card has RC, UC and UD. Only a refusal counts as no: a lack of resources is
/// reported, with its remedy, when a queue pair is really wanted.
fn try_transports(context: &Context) -> [bool; 3] {
    // SAFETY: the context is live, and the queue is new.
    let completions =
        unsafe { Owned::new(ibv_create_cq(context.handle.as_ptr(), 2, null_mut(), null_mut(), 0)) };
    let Ok(completions) = completions else { return [true; 3] };
    [IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD].map(|qp_type| {
        let mut wish = ibv_qp_init_attr {
            send_cq: completions.as_ptr(),
            recv_cq: completions.as_ptr(),
            cap: ibv_qp_cap {
                max_send_wr: 1,
                max_recv_wr: 1,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type,
            sq_sig_all: 1,
            ..Plain::zeroed()
        };
        // SAFETY: the domain and the completion queue outlive the new queue pair.
        let trial = unsafe { Owned::new(ibv_create_qp(context.domain.as_ptr(), &mut wish)) };
        !trial.is_err_and(|cause| {
            is_unsupported(&cause) || cause.raw_os_error() == Some(libc::EINVAL)
        })
    })
}
