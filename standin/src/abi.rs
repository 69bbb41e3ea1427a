//! The C layouts and constants of rdma-core, under their C field names.
//!
//! They are declared here because the bindings bring `ibv_*` symbols of their own. A test holds
//! each layout against the bindings'.

use crate::handle::Handle;
use libc::{pthread_cond_t, pthread_mutex_t, sockaddr, sockaddr_storage};
use std::mem::MaybeUninit;

/// Declares `Name = c_name { fields }`. After `c_name`, `..` marks a prefix of the C struct.
macro_rules! layouts {
    ($($name:ident = $c_name:ident $(, $prefix:tt)? { $($field:ident: $type:ty),* })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: it holds only integers and raw pointers.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[test]
        fn every_layout_is_that_of_the_bindings() {
            use std::mem::offset_of;
            $(
                $(assert_eq!(
                    offset_of!($name, $field),
                    offset_of!(rdma_sys::$c_name, $field),
                    stringify!($c_name.$field)
                );)*
                let (ours, theirs) = (size_of::<$name>(), size_of::<rdma_sys::$c_name>());
                let is_prefix = stringify!($($prefix)?) == "..";
                assert!(ours == theirs || (is_prefix && ours < theirs), stringify!($c_name));
            )*
        }
    };
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C, align(8))]
pub struct Gid(pub [u8; 16]);

#[derive(Clone, Copy)]
#[repr(C)]
pub union Target {
    pub rdma: Rdma,
    pub atomic: Atomic,
    pub ud: Ud,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union Param {
    pub conn: ConnParam,
    pub ud: UdParam,
}

layouts! {
    Device = ibv_device {
        _ops: [usize; 2], node_type: i32, transport_type: i32, name: [u8; 64], dev_name: [u8; 64],
        dev_path: [u8; 256], ibdev_path: [u8; 256]
    }
    Context = ibv_context {
        device: Handle<Device>, ops: [usize; 32], cmd_fd: i32, async_fd: i32, num_comp_vectors: i32,
        mutex: pthread_mutex_t, abi_compat: usize
    }
    DeviceAttr = ibv_device_attr {
        fw_ver: [u8; 64], node_guid: u64, sys_image_guid: u64, max_mr_size: u64, page_size_cap: u64,
        vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: u32, max_qp_wr: u32,
        device_cap_flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32,
        max_mr: u32, max_pd: u32, max_qp_rd_atom: u32, max_ee_rd_atom: u32, max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32, max_ee_init_rd_atom: u32, atomic_cap: u32, max_ee: u32,
        max_rdd: u32, max_mw: u32, max_raw_ipv6_qp: u32, max_raw_ethy_qp: u32, max_mcast_grp: u32,
        max_mcast_qp_attach: u32, max_total_mcast_qp_attach: u32, max_ah: u32, max_fmr: u32,
        max_map_per_fmr: u32, max_srq: u32, max_srq_wr: u32, max_srq_sge: u32, max_pkeys: u16,
        local_ca_ack_delay: u8, phys_port_cnt: u8
    }
    PortAttr = ibv_port_attr, .. {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: u32, port_cap_flags: u32,
        max_msg_sz: u32, bad_pkey_cntr: u32, qkey_viol_cntr: u32, pkey_tbl_len: u16, lid: u16,
        sm_lid: u16, lmc: u8, max_vl_num: u8, sm_sl: u8, subnet_timeout: u8, init_type_reply: u8,
        active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8, flags: u8
    }
    GidEntry = ibv_gid_entry {
        gid: Gid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32
    }
    AsyncEvent = ibv_async_event { element: usize, event_type: u32 }
    Td = ibv_td { context: Handle<Context> }
    ParentAttr = ibv_parent_domain_init_attr, .. { pd: Handle<Pd>, td: Handle<Td>, comp_mask: u32 }
    CqAttr = ibv_cq_init_attr_ex {
        cqe: u32, cq_context: usize, channel: Handle<CompChannel>, comp_vector: u32, wc_flags: u64,
        comp_mask: u32, flags: u32, parent_domain: Handle<Pd>
    }
    Ece = ibv_ece { vendor_id: u32, options: u32, comp_mask: u32 }
    Pd = ibv_pd { context: Handle<Context>, handle: u32 }
    Mr = ibv_mr {
        context: Handle<Context>, pd: Handle<Pd>, addr: u64, length: u64, handle: u32, lkey: u32,
        rkey: u32
    }
    Mw = ibv_mw { context: Handle<Context>, pd: Handle<Pd>, rkey: u32, handle: u32, type_: u32 }
    BindInfo = ibv_mw_bind_info { mr: Handle<Mr>, addr: u64, length: u64, mw_access_flags: u32 }
    BindMw = bind_mw_t { mw: Handle<Mw>, rkey: u32, bind_info: BindInfo }
    Ah = ibv_ah { context: Handle<Context>, pd: Handle<Pd>, handle: u32 }
    CompChannel = ibv_comp_channel { context: Handle<Context>, fd: i32, refcnt: i32 }
    Cq = ibv_cq {
        context: Handle<Context>, channel: Handle<CompChannel>, cq_context: usize, handle: u32,
        cqe: u32, mutex: pthread_mutex_t, cond: pthread_cond_t, comp_events_completed: u32,
        async_events_completed: u32
    }
    Srq = ibv_srq {
        context: Handle<Context>, srq_context: usize, pd: Handle<Pd>, handle: u32,
        mutex: pthread_mutex_t, cond: pthread_cond_t, events_completed: u32
    }
    SrqAttr = ibv_srq_attr { max_wr: u32, max_sge: u32, srq_limit: u32 }
    SrqInitAttr = ibv_srq_init_attr { srq_context: usize, attr: SrqAttr }
    Qp = ibv_qp {
        context: Handle<Context>, qp_context: usize, pd: Handle<Pd>, send_cq: Handle<Cq>,
        recv_cq: Handle<Cq>, srq: Handle<Srq>, handle: u32, qp_num: u32, state: u32, qp_type: u32,
        mutex: pthread_mutex_t, cond: pthread_cond_t, events_completed: u32
    }
    QpCap = ibv_qp_cap {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32
    }
    QpInitAttr = ibv_qp_init_attr {
        qp_context: usize, send_cq: Handle<Cq>, recv_cq: Handle<Cq>, srq: Handle<Srq>, cap: QpCap,
        qp_type: u32, sq_sig_all: i32
    }
    GlobalRoute = ibv_global_route {
        dgid: Gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8
    }
    AhAttr = ibv_ah_attr {
        grh: GlobalRoute, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8,
        port_num: u8
    }
    QpAttr = ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32,
        rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, cap: QpCap,
        ah_attr: AhAttr, alt_ah_attr: AhAttr, pkey_index: u16, alt_pkey_index: u16,
        en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, rate_limit: u32
    }
    Sge = ibv_sge { addr: u64, length: u32, lkey: u32 }
    RecvWr = ibv_recv_wr { wr_id: u64, next: *const RecvWr, sg_list: *const Sge, num_sge: u32 }
    SendWr = ibv_send_wr {
        wr_id: u64, next: *const SendWr, sg_list: *const Sge, num_sge: u32, opcode: u32,
        send_flags: u32, imm_data_invalidated_rkey_union: MaybeUninit<u32>, wr: Target,
        qp_type: MaybeUninit<u32>, bind_mw_tso_union: MaybeUninit<BindMw>
    }
    Rdma = rdma_t { remote_addr: u64, rkey: u32 }
    Atomic = atomic_t { remote_addr: u64, compare_add: u64, swap: u64, rkey: u32 }
    Ud = ud_t { ah: Handle<Ah>, remote_qpn: u32, remote_qkey: u32 }
    Wc = ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32,
        imm_data_invalidated_rkey_union: u32, qp_num: u32, src_qp: u32, wc_flags: u32,
        pkey_index: u16, slid: u16, sl: u8, dlid_path_bits: u8
    }
    EventChannel = rdma_event_channel { fd: i32 }
    PathRecord = ibv_sa_path_rec {
        dgid: Gid, sgid: Gid, dlid: u16, slid: u16, raw_traffic: i32, flow_label: u32,
        hop_limit: u8, traffic_class: u8, reversible: i32, numb_path: u8, pkey: u16, sl: u8,
        mtu_selector: u8, mtu: u8, rate_selector: u8, rate: u8, packet_life_time_selector: u8,
        packet_life_time: u8, preference: u8
    }
    IbAddr = rdma_ib_addr { sgid: Gid, dgid: Gid, pkey: u16 }
    CmAddr = rdma_addr {
        src_addr_union: sockaddr_storage, dst_addr_union: sockaddr_storage, addr: IbAddr
    }
    CmRoute = rdma_route { addr: CmAddr, path_rec: Handle<PathRecord>, num_paths: i32 }
    CmId = rdma_cm_id {
        verbs: Handle<Context>, channel: Handle<EventChannel>, context: usize, qp: usize,
        route: CmRoute, ps: u32, port_num: u8, event: usize, send_cq_channel: usize, send_cq: usize,
        recv_cq_channel: usize, recv_cq: usize, srq: usize, pd: usize, qp_type: u32
    }
    ConnParam = rdma_conn_param {
        private_data: usize, private_data_len: u8, responder_resources: u8, initiator_depth: u8,
        flow_control: u8, retry_count: u8, rnr_retry_count: u8, srq: u8, qp_num: u32
    }
    UdParam = rdma_ud_param {
        private_data: usize, private_data_len: u8, ah_attr: AhAttr, qp_num: u32, qkey: u32
    }
    CmEvent = rdma_cm_event {
        id: Handle<CmId>, listen_id: Handle<CmId>, event: u32, status: i32, param: Param
    }
    JoinAttr = rdma_cm_join_mc_attr_ex { comp_mask: u32, join_flags: u32, addr: *const sockaddr }
}

#[test]
fn the_places_of_the_operations_are_those_of_the_bindings() {
    use rdma_sys::ibv_context_ops as Ops;
    use std::mem::offset_of;
    let ours = [
        op::ALLOC_MW,
        op::DEALLOC_MW,
        op::POLL_CQ,
        op::REQ_NOTIFY_CQ,
        op::POST_SRQ_RECV,
        op::POST_SEND,
        op::POST_RECV,
    ];
    let theirs = [
        offset_of!(Ops, alloc_mw),
        offset_of!(Ops, dealloc_mw),
        offset_of!(Ops, poll_cq),
        offset_of!(Ops, req_notify_cq),
        offset_of!(Ops, post_srq_recv),
        offset_of!(Ops, post_send),
        offset_of!(Ops, post_recv),
    ];
    assert_eq!(ours.map(|place| place * size_of::<usize>()), theirs);
}

/// Places in `ibv_context_ops`.
pub mod op {
    pub const ALLOC_MW: usize = 7;
    pub const DEALLOC_MW: usize = 9;
    pub const POLL_CQ: usize = 11;
    pub const REQ_NOTIFY_CQ: usize = 12;
    pub const POST_SRQ_RECV: usize = 20;
    pub const POST_SEND: usize = 25;
    pub const POST_RECV: usize = 26;
}

#[test]
fn the_places_of_the_extended_operations_are_those_of_the_bindings() {
    use rdma_sys::verbs_context as Ops;
    use std::mem::offset_of;
    let ours = [
        extended::ALLOC_PARENT_DOMAIN,
        extended::DEALLOC_TD,
        extended::ALLOC_TD,
        extended::CREATE_CQ,
        extended::SIZE,
    ];
    let theirs = [
        offset_of!(Ops, alloc_parent_domain),
        offset_of!(Ops, dealloc_td),
        offset_of!(Ops, alloc_td),
        offset_of!(Ops, create_cq_ex),
        offset_of!(Ops, sz),
    ];
    let before = theirs.map(|offset| (offset_of!(Ops, context) - offset) / size_of::<usize>());
    assert_eq!(ours, before);
}

/// Places in `verbs_context`, in words before the `ibv_context` that ends it.
pub mod extended {
    pub const ALLOC_PARENT_DOMAIN: usize = 26;
    pub const DEALLOC_TD: usize = 25;
    pub const ALLOC_TD: usize = 24;
    pub const CREATE_CQ: usize = 15;
    pub const SIZE: usize = 1;
}

/// `ibv_qp_type`.
pub mod transport {
    pub const RC: u32 = 2;
    pub const UC: u32 = 3;
    pub const UD: u32 = 4;
}

/// `ibv_qp_state`.
pub mod state {
    pub const RESET: u32 = 0;
    pub const INIT: u32 = 1;
    pub const RTR: u32 = 2;
    pub const RTS: u32 = 3;
    pub const ERR: u32 = 6;
}

/// `ibv_qp_attr_mask`.
pub mod mask {
    pub const STATE: u32 = 1;
    pub const CUR_STATE: u32 = 1 << 1;
    pub const ACCESS_FLAGS: u32 = 1 << 3;
    pub const PKEY_INDEX: u32 = 1 << 4;
    pub const PORT: u32 = 1 << 5;
    pub const QKEY: u32 = 1 << 6;
    pub const AV: u32 = 1 << 7;
    pub const PATH_MTU: u32 = 1 << 8;
    pub const TIMEOUT: u32 = 1 << 9;
    pub const RETRY_CNT: u32 = 1 << 10;
    pub const RNR_RETRY: u32 = 1 << 11;
    pub const RQ_PSN: u32 = 1 << 12;
    pub const MAX_QP_RD_ATOMIC: u32 = 1 << 13;
    pub const MIN_RNR_TIMER: u32 = 1 << 15;
    pub const SQ_PSN: u32 = 1 << 16;
    pub const MAX_DEST_RD_ATOMIC: u32 = 1 << 17;
    pub const DEST_QPN: u32 = 1 << 20;
}

/// `ibv_access_flags`.
pub mod access {
    pub const LOCAL_WRITE: u32 = 1;
    pub const REMOTE_WRITE: u32 = 2;
    pub const REMOTE_READ: u32 = 4;
    pub const REMOTE_ATOMIC: u32 = 8;
    pub const MW_BIND: u32 = 16;
    pub const RELAXED_ORDERING: u32 = 1 << 20;
}

/// `ibv_wr_opcode`.
pub mod verb {
    pub const WRITE: u32 = 0;
    pub const WRITE_WITH_IMM: u32 = 1;
    pub const SEND: u32 = 2;
    pub const SEND_WITH_IMM: u32 = 3;
    pub const READ: u32 = 4;
    pub const COMPARE_SWAP: u32 = 5;
    pub const FETCH_ADD: u32 = 6;
    pub const INVALIDATE: u32 = 7;
    pub const BIND: u32 = 8;
}

/// `ibv_send_flags`.
pub mod send_flag {
    pub const FENCE: u32 = 1;
    pub const SIGNALED: u32 = 2;
    pub const SOLICITED: u32 = 4;
    pub const INLINE: u32 = 8;
}

/// `ibv_wc_status`.
pub mod status {
    pub const SUCCESS: u32 = 0;
    pub const LOCAL_LENGTH: u32 = 1;
    pub const LOCAL_PROTECTION: u32 = 4;
    pub const FLUSHED: u32 = 5;
    pub const REMOTE_INVALID_REQUEST: u32 = 9;
    pub const REMOTE_ACCESS: u32 = 10;
    pub const REMOTE_OPERATION: u32 = 11;
    pub const RETRIES_EXCEEDED: u32 = 12;
    pub const RNR_RETRIES_EXCEEDED: u32 = 13;
}

/// `ibv_wc_opcode`.
pub mod completed {
    pub const SEND: u32 = 0;
    pub const WRITE: u32 = 1;
    pub const READ: u32 = 2;
    pub const COMPARE_SWAP: u32 = 3;
    pub const FETCH_ADD: u32 = 4;
    pub const BIND: u32 = 5;
    pub const INVALIDATE: u32 = 6;
    pub const RECEIVE: u32 = 128;
    pub const RECEIVE_WRITTEN: u32 = 129;
}

/// `ibv_wc_flags`.
pub mod wc_flag {
    pub const GRH: u32 = 1;
    pub const WITH_IMM: u32 = 2;
    pub const IP_CSUM_OK: u32 = 4;
}

/// `ibv_event_type`.
pub mod event {
    pub const CQ_ERR: u32 = 0;
    pub const QP_FATAL: u32 = 1;
    pub const QP_REQ_ERR: u32 = 2;
    pub const QP_ACCESS_ERR: u32 = 3;
    pub const COMM_EST: u32 = 4;
    pub const PATH_MIG_ERR: u32 = 7;
    pub const DEVICE_FATAL: u32 = 8;
    pub const PORT_ACTIVE: u32 = 9;
    pub const PORT_ERR: u32 = 10;
    pub const SRQ_ERR: u32 = 14;
    pub const SRQ_LIMIT_REACHED: u32 = 15;
    pub const LAST_WQE_REACHED: u32 = 16;
}

/// `rdma_cm_event_type`.
pub mod cm_event {
    pub const ADDR_RESOLVED: u32 = 0;
    pub const ADDR_ERROR: u32 = 1;
    pub const ROUTE_RESOLVED: u32 = 2;
    pub const CONNECT_REQUEST: u32 = 4;
    pub const CONNECT_RESPONSE: u32 = 5;
    pub const UNREACHABLE: u32 = 7;
    pub const REJECTED: u32 = 8;
    pub const ESTABLISHED: u32 = 9;
    pub const DISCONNECTED: u32 = 10;
    pub const DEVICE_REMOVAL: u32 = 11;
    pub const MULTICAST_JOIN: u32 = 12;
    pub const TIMEWAIT_EXIT: u32 = 15;
}
