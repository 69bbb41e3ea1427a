//! A small verbs program on the bindings alone, for the tests of the stand-in itself to spoil.
#![allow(unsafe_op_in_unsafe_fn, reason = "all of it is C calls on the stand-in")]

use rdma_sys::*;
use std::{mem::zeroed, ptr::null_mut};

pub const DEPTH: u32 = 4;
pub const SIGNALLED: u32 = ibv_send_flags::IBV_SEND_SIGNALED.0;
pub const INLINE: u32 = ibv_send_flags::IBV_SEND_INLINE.0;
pub const SEND: u32 = ibv_wr_opcode::IBV_WR_SEND;
pub const READ: u32 = ibv_wr_opcode::IBV_WR_RDMA_READ;
pub const RC: u32 = ibv_qp_type::IBV_QPT_RC;
pub const UD: u32 = ibv_qp_type::IBV_QPT_UD;
const MEMORY_LEN: usize = 8192;

/// One queue pair with all that it needs, on port 1 of a card.
pub struct End {
    pub context: *mut ibv_context,
    pub domain: *mut ibv_pd,
    pub region: *mut ibv_mr,
    pub memory: *mut u8,
    pub channel: *mut ibv_comp_channel,
    pub completions: *mut ibv_cq,
    pub queue: *mut ibv_qp,
}

impl End {
    /// The completion queue has room for one receive less than the queue pair.
    pub unsafe fn open(card: usize, qp_type: u32) -> Self {
        let context = ibv_open_device(*ibv_get_device_list(null_mut()).add(card));
        let domain = ibv_alloc_pd(context);
        let memory = vec![0u8; MEMORY_LEN].leak().as_mut_ptr();
        let region = ibv_reg_mr(domain, memory.cast(), MEMORY_LEN, 7);
        let channel = ibv_create_comp_channel(context);
        let completions = ibv_create_cq(context, 2 * DEPTH as i32 - 1, null_mut(), channel, 0);
        let cap = ibv_qp_cap {
            max_send_wr: DEPTH,
            max_recv_wr: DEPTH,
            max_send_sge: 2,
            max_recv_sge: 1,
            max_inline_data: 16,
        };
        let mut asked = ibv_qp_init_attr {
            send_cq: completions,
            recv_cq: completions,
            cap,
            qp_type,
            ..zeroed()
        };
        let queue = ibv_create_qp(domain, &mut asked);
        Self { context, domain, region, memory, channel, completions, queue }
    }

    /// The way to `peer`, by LID and by the IPv4 RoCE v2 GID if there is one.
    pub unsafe fn route(&self, peer: &Self) -> ibv_ah_attr {
        let best_gid = |end: &Self| {
            let mut entries: [ibv_gid_entry; 8] = zeroed();
            ibv_query_gid_table(end.context, entries.as_mut_ptr(), entries.len(), 0);
            *entries
                .iter()
                .find(|entry| entry.gid_type == 2 && entry.gid.raw[0] == 0)
                .unwrap_or(&entries[0])
        };
        let mut port: ibv_port_attr = zeroed();
        ibv_query_port(peer.context, 1, &mut port);
        let grh = ibv_global_route {
            dgid: best_gid(peer).gid,
            sgid_index: best_gid(self).gid_index as u8,
            hop_limit: 64,
            ..zeroed()
        };
        ibv_ah_attr { grh, dlid: port.lid, is_global: 1, port_num: 1, ..zeroed() }
    }

    /// Takes the queue pair to RTS, with attributes that `spoil` may change.
    pub unsafe fn connect(&self, peer: &Self, spoil: impl FnOnce(&mut ibv_qp_attr)) {
        let mut attributes = ibv_qp_attr {
            path_mtu: ibv_mtu::IBV_MTU_1024,
            dest_qp_num: (*peer.queue).qp_num,
            qp_access_flags: 7,
            ah_attr: self.route(peer),
            max_rd_atomic: 2,
            max_dest_rd_atomic: 2,
            min_rnr_timer: 1,
            port_num: 1,
            timeout: 8,
            rnr_retry: 7,
            ..zeroed()
        };
        spoil(&mut attributes);
        let masks = if (*self.queue).qp_type == RC {
            [0x39, 0x12_9181, 0x1_2e01]
        } else {
            [0x71, 1, 0x1_0001]
        };
        for (state, mask) in (1..).zip(masks) {
            attributes.qp_state = state;
            assert_eq!(ibv_modify_qp(self.queue, &mut attributes, mask), 0);
        }
    }

    pub unsafe fn enter(&self, qp_state: u32) {
        assert_eq!(ibv_modify_qp(self.queue, &mut ibv_qp_attr { qp_state, ..zeroed() }, 1), 0);
    }

    /// Posts a request over buffers of the given lengths, aimed at `peer`'s memory or queue pair.
    pub unsafe fn post(
        &self,
        peer: &Self,
        opcode: u32,
        send_flags: u32,
        lens: &[u32],
    ) -> *mut ibv_ah {
        let sge = |&length| ibv_sge { addr: self.memory as u64, length, lkey: (*self.region).lkey };
        let mut sges: Vec<_> = lens.iter().map(sge).collect();
        let mut request = ibv_send_wr {
            wr_id: 1,
            sg_list: sges.as_mut_ptr(),
            num_sge: sges.len() as i32,
            opcode,
            send_flags,
            ..zeroed()
        };
        let mut ah = null_mut();
        if (*self.queue).qp_type == UD {
            ah = ibv_create_ah(self.domain, &mut self.route(peer));
            request.wr.ud = ud_t { ah, remote_qpn: (*peer.queue).qp_num, remote_qkey: 0 };
        } else {
            request.wr.rdma = rdma_t { remote_addr: peer.memory as u64, rkey: (*peer.region).rkey };
        }
        assert_eq!(ibv_post_send(self.queue, &mut request, &mut null_mut()), 0);
        ah
    }

    /// Posts a receive into the `place`th 128 bytes of the memory's second half, which it returns.
    pub unsafe fn receive(&self, place: usize) -> *mut [u8; 128] {
        let buffer = self.memory.add(MEMORY_LEN / 2 + 128 * place);
        let mut sge = ibv_sge { addr: buffer as u64, length: 128, lkey: (*self.region).lkey };
        let mut request = ibv_recv_wr { wr_id: 2, next: null_mut(), sg_list: &mut sge, num_sge: 1 };
        assert_eq!(ibv_post_recv(self.queue, &mut request, &mut null_mut()), 0);
        buffer.cast()
    }

    /// The next completion, once the cards have done all the work that is due.
    pub unsafe fn poll(&self) -> Option<ibv_wc> {
        crate::standin::release();
        let mut completion = zeroed();
        (ibv_poll_cq(self.completions, 1, &mut completion) == 1).then_some(completion)
    }

    /// Makes the completion channel readable.
    pub unsafe fn cause_event(&self, peer: &Self) {
        ibv_req_notify_cq(self.completions, 0);
        self.post(peer, READ, SIGNALLED, &[8]);
        assert!(self.poll().is_some());
    }

    pub unsafe fn take_event(&self) -> i32 {
        ibv_get_cq_event(self.channel, &mut null_mut(), &mut null_mut())
    }
}

/// Two ends on the two cards, ready to send to each other.
pub unsafe fn pair(qp_type: u32) -> (End, End) {
    let (a, b) = (End::open(0, qp_type), End::open(1, qp_type));
    a.connect(&b, |_| {});
    b.connect(&a, |_| {});
    (a, b)
}
