//! The stand-in itself: it catches a breach of each rule, and is as unkind as it claims to be.

use crate::{raw::*, standin};
use rdma_sys::*;
use std::{mem::zeroed, os::unix::process::ExitStatusExt};

/// Tests that run `$body` on a connected pair, and expect it to break `$rule` or else to pass.
macro_rules! cases {
    ($($name:ident: $profile:literal, $transport:ident, $rule:expr, |$a:ident, $b:ident| $body:block)*) => {$(
        #[test]
        fn $name() {
            // SAFETY: the calls go to the stand-in, which checks each handle and key.
            let body = || unsafe {
                let ($a, $b) = pair($transport);
                $body
            };
            expect($profile, $rule, body);
        }
    )*};
}

const NO_BREACH: &str = "";

fn expect(profile: &str, rule: &str, body: impl Fn()) {
    if rule == NO_BREACH {
        return standin::on(&[profile], body);
    }
    let Some(output) = standin::rerun(profile, body) else { return };
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(complaint.contains(&format!("broken rule {rule}:")), "{complaint}");
    assert_eq!(output.status.signal(), Some(libc::SIGABRT));
}

cases! {
    a_destroyed_queue_pair_cannot_be_used: "roce", RC, "LiveHandles", |a, b| {
        ibv_destroy_qp(a.queue);
        a.post(&b, SEND, 0, &[8]);
    }
    a_completion_queue_outlives_its_queue_pairs: "roce", RC, "DestroyInOrder", |a, _b| {
        ibv_destroy_cq(a.completions);
    }
    the_channel_must_not_be_read_directly: "roce", RC, "EventsThroughLibrary", |a, b| {
        a.cause_event(&b);
        libc::read((*a.channel).fd, [0u8; 8].as_mut_ptr().cast(), 8);
        ibv_req_notify_cq(a.completions, 0);
    }
    a_blocking_channel_must_not_be_asked_on_the_off_chance: "roce", RC, "NeverBlock", |a, _b| {
        a.take_event();
    }
    an_event_is_acknowledged_before_its_queue_goes: "roce", RC, "AcknowledgeEvents", |a, b| {
        a.cause_event(&b);
        assert_eq!(a.take_event(), 0);
        ibv_destroy_qp(a.queue);
        ibv_destroy_cq(a.completions);
    }
    a_completed_send_holds_its_slot_until_polled: "roce", RC, "SlotsFreedByPolling", |a, b| {
        for _ in 0..=DEPTH {
            a.post(&b, READ, SIGNALLED, &[8]);
            standin::release();
        }
    }
    unsignalled_sends_need_room_for_completions: "roce", RC, "CompletionQueueRoom", |a, b| {
        for place in 0..DEPTH {
            a.receive(place as usize);
            a.post(&b, SEND, 0, &[8]);
        }
    }
    a_posted_buffer_must_not_change: "roce", RC, "MemoryOutlivesRequest", |a, b| {
        b.receive(0);
        a.post(&b, SEND, SIGNALLED, &[8]);
        standin::release();
        *a.memory = 1;
        a.poll();
    }
    posted_memory_must_stay_registered: "roce", RC, "MemoryOutlivesRequest", |a, _b| {
        a.receive(0);
        ibv_dereg_mr(a.region);
    }
    an_address_handle_outlives_its_send: "roce", UD, "AddressOutlivesRequest", |a, b| {
        ibv_destroy_ah(a.post(&b, SEND, SIGNALLED, &[8]));
    }
    a_queue_pair_leaves_its_groups_first: "roce", UD, "DetachBeforeDestroy", |a, _b| {
        assert_eq!(ibv_attach_mcast(a.queue, &ibv_gid { raw: [0xff; 16] }, 0), 0);
        ibv_destroy_qp(a.queue);
    }
    a_step_needs_all_its_attributes: "roce", RC, "TransitionAttributes", |a, _b| {
        a.enter(ibv_qp_state::IBV_QPS_RESET);
        a.enter(ibv_qp_state::IBV_QPS_INIT);
    }
    nothing_is_sent_before_rts: "roce", RC, "PostInState", |a, b| {
        a.enter(ibv_qp_state::IBV_QPS_RESET);
        a.post(&b, SEND, 0, &[8]);
    }
    roce_needs_a_global_route: "roce", UD, "Addressing", |a, b| {
        ibv_create_ah(a.domain, &mut ibv_ah_attr { is_global: 0, ..a.route(&b) });
    }
    roce_needs_a_hop_limit_above_one: "roce", RC, "Addressing", |_a, b| {
        End::open(0, RC).connect(&b, |attributes| attributes.ah_attr.grh.hop_limit = 1);
    }
    infiniband_needs_a_lid: "infiniband", UD, "Addressing", |a, b| {
        ibv_create_ah(a.domain, &mut ibv_ah_attr { dlid: 0, ..a.route(&b) });
    }
    a_datagram_fits_the_mtu: "roce", UD, "Mtu", |a, b| {
        a.post(&b, SEND, 0, &[1025]);
    }
    the_path_mtu_fits_the_ports: "roce", RC, "Mtu", |_a, b| {
        End::open(0, RC).connect(&b, |attributes| attributes.path_mtu = ibv_mtu::IBV_MTU_2048);
    }
    inline_data_fits_the_grant: "roce", RC, "InlineLimit", |a, b| {
        a.post(&b, SEND, INLINE, &[17]);
    }
    a_read_has_a_segment_limit_of_its_own: "small", RC, "SegmentLimit", |a, b| {
        a.post(&b, READ, 0, &[8, 8]);
    }
    no_segment_is_empty: "roce", RC, "NoEmptySegment", |a, b| {
        a.post(&b, SEND, 0, &[0]);
    }
    reads_stay_within_what_the_peer_serves: "roce", RC, "ResponderResources", |a, b| {
        a.enter(ibv_qp_state::IBV_QPS_RESET);
        a.connect(&b, |attributes| attributes.max_rd_atomic = 3);
        a.post(&b, READ, 0, &[8]);
        a.poll();
    }
    a_card_without_atomics_takes_none: "small", RC, "SupportedRequest", |a, b| {
        a.post(&b, ibv_wr_opcode::IBV_WR_ATOMIC_FETCH_AND_ADD, 0, &[8]);
    }
    the_datagram_card_wants_every_send_signalled: "datagram", UD, "SignalEverySend", |a, b| {
        a.post(&b, SEND, 0, &[8]);
    }

    a_datagram_over_ipv4_has_junk_before_its_header: "roce", UD, NO_BREACH, |a, b| {
        let buffer = b.receive(0);
        *a.memory = 42;
        a.post(&b, SEND, SIGNALLED, &[1]);
        assert_eq!(b.poll().unwrap().byte_len, 41);
        let buffer = *buffer;
        assert_eq!(buffer[..20], [0x6b; 20]);
        assert_eq!((buffer[20], &buffer[32..36], buffer[40]), (0x45, &[127, 77, 0, 1][..], 42));
    }
    a_flush_has_junk_in_its_other_fields: "roce", RC, NO_BREACH, |a, _b| {
        a.receive(0);
        a.enter(ibv_qp_state::IBV_QPS_ERR);
        let ibv_wc { wr_id, status, opcode, byte_len, .. } = a.poll().unwrap();
        assert_eq!((wr_id, status, opcode, byte_len), (2, 5, 0x6b6b_6b6b, 0x6b6b_6b6b));
    }
    a_request_posted_after_the_error_state_never_completes: "roce", RC, NO_BREACH, |a, b| {
        a.enter(ibv_qp_state::IBV_QPS_ERR);
        a.post(&b, SEND, SIGNALLED, &[8]);
        assert!(a.poll().is_none());
    }
    destroying_a_queue_pair_deletes_its_completions: "roce", RC, NO_BREACH, |a, b| {
        a.post(&b, READ, SIGNALLED, &[8]);
        standin::release();
        ibv_destroy_qp(a.queue);
        assert!(a.poll().is_none());
    }
    a_completion_just_before_the_arming_raises_no_event: "roce", RC, NO_BREACH, |a, b| {
        libc::fcntl((*a.channel).fd, libc::F_SETFL, libc::O_NONBLOCK);
        standin::hold_until_arming();
        a.post(&b, READ, SIGNALLED, &[8]);
        assert_eq!(ibv_poll_cq(a.completions, 1, &mut zeroed()), 0);
        ibv_req_notify_cq(a.completions, 0);
        assert_eq!(ibv_poll_cq(a.completions, 1, &mut zeroed()), 1);
        assert_eq!(a.take_event(), -1);
    }
    a_roce_v1_gid_does_not_reach_the_other_card: "roce", RC, NO_BREACH, |a, b| {
        a.enter(ibv_qp_state::IBV_QPS_RESET);
        a.connect(&b, |attributes| attributes.ah_attr.grh.sgid_index -= 1);
        a.post(&b, READ, SIGNALLED, &[8]);
        let completion = std::iter::repeat_with(|| a.poll()).flatten().next().unwrap();
        assert_eq!(completion.status, ibv_wc_status::IBV_WC_RETRY_EXC_ERR);
    }
    the_null_card_completes_at_once_and_counts: "null", RC, NO_BREACH, |a, b| {
        a.post(&b, SEND, 0, &[8]);
        a.post(&b, SEND, SIGNALLED, &[8]);
        a.receive(0);
        assert_eq!([(); 3].map(|()| a.poll().map(|completion| completion.wr_id)), [Some(1), Some(2), None]);
        let traffic = standin::traffic();
        assert_eq!((traffic.doorbells, traffic.messages), (2, 2));
    }
}
