// Generated from rdma-sys by `cargo xtask bindings`. Do not edit.

record! { struct _ibv_device_ops {
    _dummy1: Option<unsafe extern "C" fn(*mut ibv_device, c_int) -> *mut ibv_context>,
    _dummy2: Option<unsafe extern "C" fn(*mut ibv_context)>,
}}

record! { union addr_union_t {
    ibaddr: rdma_ib_addr,
}}

record! { struct atomic_t {
    remote_addr: u64,
    compare_add: u64,
    swap: u64,
    rkey: u32,
}}

record! { struct bind_mw_t {
    mw: *mut ibv_mw,
    rkey: u32,
    bind_info: ibv_mw_bind_info,
}}

record! { union bind_mw_tso_union_t {
    bind_mw: bind_mw_t,
    tso: tso_t,
}}

record! { union dst_addr_union_t {
    dst_addr: sockaddr,
    dst_sin: sockaddr_in,
    dst_sin6: sockaddr_in6,
    dst_storage: sockaddr_storage,
}}

constants! { mod ib_uverbs_advise_mr_advice: c_uint {
    IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH = 0,
    IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE = 1,
    IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT = 2,
}}

constants! { flags ibv_access_flags: c_uint {
    IBV_ACCESS_LOCAL_WRITE = 1,
    IBV_ACCESS_REMOTE_WRITE = 2,
    IBV_ACCESS_REMOTE_READ = 4,
    IBV_ACCESS_REMOTE_ATOMIC = 8,
    IBV_ACCESS_MW_BIND = 16,
    IBV_ACCESS_ZERO_BASED = 32,
    IBV_ACCESS_ON_DEMAND = 64,
    IBV_ACCESS_HUGETLB = 128,
    IBV_ACCESS_FLUSH_GLOBAL = 256,
    IBV_ACCESS_FLUSH_PERSISTENT = 512,
    IBV_ACCESS_RELAXED_ORDERING = 1048576,
}}

record! { struct ibv_ah {
    context: *mut ibv_context,
    pd: *mut ibv_pd,
    handle: u32,
}}

record! { struct ibv_ah_attr {
    grh: ibv_global_route,
    dlid: u16,
    sl: u8,
    src_path_bits: u8,
    static_rate: u8,
    is_global: u8,
    port_num: u8,
}}

record! { struct ibv_async_event {
    element: ibv_async_event_element_t,
    event_type: ibv_event_type,
}}

record! { union ibv_async_event_element_t {
    cq: *mut ibv_cq,
    qp: *mut ibv_qp,
    srq: *mut ibv_srq,
    wq: *mut ibv_wq,
    port_num: c_int,
}}

constants! { mod ibv_atomic_cap: c_uint {
    IBV_ATOMIC_NONE = 0,
    IBV_ATOMIC_HCA = 1,
    IBV_ATOMIC_GLOB = 2,
}}

record! { struct ibv_comp_channel {
    context: *mut ibv_context,
    fd: c_int,
    refcnt: c_int,
}}

record! { struct ibv_context {
    device: *mut ibv_device,
    ops: ibv_context_ops,
    cmd_fd: c_int,
    async_fd: c_int,
    num_comp_vectors: c_int,
    mutex: pthread_mutex_t,
    abi_compat: *mut c_void,
}}

record! { struct ibv_context_ops {
    _compat_query_device: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_device_attr) -> c_int>,
    _compat_query_port: Option<unsafe extern "C" fn(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int>,
    _compat_alloc_pd: Option<unsafe extern "C" fn() -> *mut c_void>,
    _compat_dealloc_pd: Option<unsafe extern "C" fn() -> *mut c_void>,
    _compat_reg_mr: Option<unsafe extern "C" fn() -> *mut c_void>,
    _compat_rereg_mr: Option<unsafe extern "C" fn() -> *mut c_void>,
    _compat_dereg_mr: Option<unsafe extern "C" fn() -> *mut c_void>,
    alloc_mw: Option<unsafe extern "C" fn(*mut ibv_pd, ibv_mw_type::Type) -> *mut ibv_mw>,
    bind_mw: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_mw, *mut ibv_mw_bind) -> c_int>,
    dealloc_mw: Option<unsafe extern "C" fn(*mut ibv_mw) -> c_int>,
    _compat_create_cq: Option<unsafe extern "C" fn() -> *mut c_void>,
    poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
    req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
    _compat_cq_event: Option<unsafe extern "C" fn() -> *mut c_void>,
    _compat_resize_cq: Option<unsafe extern "C" fn() -> *mut c_void>,
    _compat_destroy_cq: Option<unsafe extern "C" fn() -> *mut c_void>,
    _compat_create_srq: Option<unsafe extern "C" fn() -> *mut c_void>,
    _compat_modify_srq: Option<unsafe extern "C" fn() -> *mut c_void>,
    _compat_query_srq: Option<unsafe extern "C" fn() -> *mut c_void>,
    _compat_destroy_srq: Option<unsafe extern "C" fn() -> *mut c_void>,
    post_srq_recv: Option<unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int>,
    _compat_create_qp: Option<unsafe extern "C" fn() -> *mut c_void>,
    _compat_query_qp: Option<unsafe extern "C" fn() -> *mut c_void>,
    _compat_modify_qp: Option<unsafe extern "C" fn() -> *mut c_void>,
    _compat_destroy_qp: Option<unsafe extern "C" fn() -> *mut c_void>,
    post_send: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int>,
    post_recv: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int>,
    _compat_create_ah: Option<unsafe extern "C" fn() -> *mut c_void>,
    _compat_destroy_ah: Option<unsafe extern "C" fn() -> *mut c_void>,
    _compat_attach_mcast: Option<unsafe extern "C" fn() -> *mut c_void>,
    _compat_detach_mcast: Option<unsafe extern "C" fn() -> *mut c_void>,
    _compat_async_event: Option<unsafe extern "C" fn() -> *mut c_void>,
}}

record! { struct ibv_cq {
    context: *mut ibv_context,
    channel: *mut ibv_comp_channel,
    cq_context: *mut c_void,
    handle: u32,
    cqe: c_int,
    mutex: pthread_mutex_t,
    cond: pthread_cond_t,
    comp_events_completed: u32,
    async_events_completed: u32,
}}

record! { struct ibv_cq_init_attr_ex {
    cqe: u32,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    comp_vector: u32,
    wc_flags: u64,
    comp_mask: u32,
    flags: u32,
    parent_domain: *mut ibv_pd,
}}

constants! { flags ibv_cq_init_attr_mask: c_uint {
    IBV_CQ_INIT_ATTR_MASK_FLAGS = 1,
    IBV_CQ_INIT_ATTR_MASK_PD = 2,
}}

constants! { flags ibv_create_cq_attr_flags: c_uint {
    IBV_CREATE_CQ_ATTR_SINGLE_THREADED = 1,
    IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN = 2,
}}

record! { struct ibv_device {
    _ops: _ibv_device_ops,
    node_type: ibv_node_type::Type,
    transport_type: ibv_transport_type::Type,
    name: [c_char; 64],
    dev_name: [c_char; 64],
    dev_path: [c_char; 256],
    ibdev_path: [c_char; 256],
}}

record! { struct ibv_device_attr {
    fw_ver: [c_char; 64],
    node_guid: u64,
    sys_image_guid: u64,
    max_mr_size: u64,
    page_size_cap: u64,
    vendor_id: u32,
    vendor_part_id: u32,
    hw_ver: u32,
    max_qp: c_int,
    max_qp_wr: c_int,
    device_cap_flags: c_uint,
    max_sge: c_int,
    max_sge_rd: c_int,
    max_cq: c_int,
    max_cqe: c_int,
    max_mr: c_int,
    max_pd: c_int,
    max_qp_rd_atom: c_int,
    max_ee_rd_atom: c_int,
    max_res_rd_atom: c_int,
    max_qp_init_rd_atom: c_int,
    max_ee_init_rd_atom: c_int,
    atomic_cap: ibv_atomic_cap::Type,
    max_ee: c_int,
    max_rdd: c_int,
    max_mw: c_int,
    max_raw_ipv6_qp: c_int,
    max_raw_ethy_qp: c_int,
    max_mcast_grp: c_int,
    max_mcast_qp_attach: c_int,
    max_total_mcast_qp_attach: c_int,
    max_ah: c_int,
    max_fmr: c_int,
    max_map_per_fmr: c_int,
    max_srq: c_int,
    max_srq_wr: c_int,
    max_srq_sge: c_int,
    max_pkeys: u16,
    local_ca_ack_delay: u8,
    phys_port_cnt: u8,
}}

constants! { flags ibv_device_cap_flags: c_uint {
    IBV_DEVICE_RESIZE_MAX_WR = 1,
    IBV_DEVICE_BAD_PKEY_CNTR = 2,
    IBV_DEVICE_BAD_QKEY_CNTR = 4,
    IBV_DEVICE_RAW_MULTI = 8,
    IBV_DEVICE_AUTO_PATH_MIG = 16,
    IBV_DEVICE_CHANGE_PHY_PORT = 32,
    IBV_DEVICE_UD_AV_PORT_ENFORCE = 64,
    IBV_DEVICE_CURR_QP_STATE_MOD = 128,
    IBV_DEVICE_SHUTDOWN_PORT = 256,
    IBV_DEVICE_INIT_TYPE = 512,
    IBV_DEVICE_PORT_ACTIVE_EVENT = 1024,
    IBV_DEVICE_SYS_IMAGE_GUID = 2048,
    IBV_DEVICE_RC_RNR_NAK_GEN = 4096,
    IBV_DEVICE_SRQ_RESIZE = 8192,
    IBV_DEVICE_N_NOTIFY_CQ = 16384,
    IBV_DEVICE_MEM_WINDOW = 131072,
    IBV_DEVICE_UD_IP_CSUM = 262144,
    IBV_DEVICE_XRC = 1048576,
    IBV_DEVICE_MEM_MGT_EXTENSIONS = 2097152,
    IBV_DEVICE_MEM_WINDOW_TYPE_2A = 8388608,
    IBV_DEVICE_MEM_WINDOW_TYPE_2B = 16777216,
    IBV_DEVICE_RC_IP_CSUM = 33554432,
    IBV_DEVICE_RAW_IP_CSUM = 67108864,
    IBV_DEVICE_MANAGED_FLOW_STEERING = 536870912,
}}

record! { struct ibv_ece {
    vendor_id: u32,
    options: u32,
    comp_mask: u32,
}}

constants! { enum ibv_event_type: u32 {
    IBV_EVENT_CQ_ERR = 0,
    IBV_EVENT_QP_FATAL = 1,
    IBV_EVENT_QP_REQ_ERR = 2,
    IBV_EVENT_QP_ACCESS_ERR = 3,
    IBV_EVENT_COMM_EST = 4,
    IBV_EVENT_SQ_DRAINED = 5,
    IBV_EVENT_PATH_MIG = 6,
    IBV_EVENT_PATH_MIG_ERR = 7,
    IBV_EVENT_DEVICE_FATAL = 8,
    IBV_EVENT_PORT_ACTIVE = 9,
    IBV_EVENT_PORT_ERR = 10,
    IBV_EVENT_LID_CHANGE = 11,
    IBV_EVENT_PKEY_CHANGE = 12,
    IBV_EVENT_SM_CHANGE = 13,
    IBV_EVENT_SRQ_ERR = 14,
    IBV_EVENT_SRQ_LIMIT_REACHED = 15,
    IBV_EVENT_QP_LAST_WQE_REACHED = 16,
    IBV_EVENT_CLIENT_REREGISTER = 17,
    IBV_EVENT_GID_CHANGE = 18,
    IBV_EVENT_WQ_FATAL = 19,
    IBV_EVENT_DEVICE_SPEED_CHANGE = 20,
}}

constants! { type ibv_fork_status: c_uint {
    IBV_FORK_DISABLED = 0,
    IBV_FORK_ENABLED = 1,
    IBV_FORK_UNNEEDED = 2,
}}

record! { union ibv_gid {
    raw: [u8; 16],
    global: ibv_gid_global_t,
}}

record! { struct ibv_gid_entry {
    gid: ibv_gid,
    gid_index: u32,
    port_num: u32,
    gid_type: u32,
    ndev_ifindex: u32,
}}

record! { struct ibv_gid_global_t {
    subnet_prefix: u64,
    interface_id: u64,
}}

constants! { type ibv_gid_type: c_uint {
    IBV_GID_TYPE_IB = 0,
    IBV_GID_TYPE_ROCE_V1 = 1,
    IBV_GID_TYPE_ROCE_V2 = 2,
}}

constants! { type ibv_gid_type_sysfs: c_uint {
    IBV_GID_TYPE_SYSFS_IB_ROCE_V1 = 0,
    IBV_GID_TYPE_SYSFS_ROCE_V2 = 1,
}}

record! { struct ibv_global_route {
    dgid: ibv_gid,
    flow_label: u32,
    sgid_index: u8,
    hop_limit: u8,
    traffic_class: u8,
}}

constants! { mod ibv_mig_state: c_uint {
    IBV_MIG_MIGRATED = 0,
    IBV_MIG_REARM = 1,
    IBV_MIG_ARMED = 2,
}}

record! { struct ibv_mr {
    context: *mut ibv_context,
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    handle: u32,
    lkey: u32,
    rkey: u32,
}}

constants! { mod ibv_mtu: c_uint {
    IBV_MTU_256 = 1,
    IBV_MTU_512 = 2,
    IBV_MTU_1024 = 3,
    IBV_MTU_2048 = 4,
    IBV_MTU_4096 = 5,
}}

record! { struct ibv_mw {
    context: *mut ibv_context,
    pd: *mut ibv_pd,
    rkey: u32,
    handle: u32,
    type_: ibv_mw_type::Type,
}}

record! { struct ibv_mw_bind {
    wr_id: u64,
    send_flags: c_uint,
    bind_info: ibv_mw_bind_info,
}}

record! { struct ibv_mw_bind_info {
    mr: *mut ibv_mr,
    addr: u64,
    length: u64,
    mw_access_flags: c_uint,
}}

constants! { mod ibv_mw_type: c_uint {
    IBV_MW_TYPE_1 = 1,
    IBV_MW_TYPE_2 = 2,
}}

constants! { mod ibv_node_type: c_int {
    IBV_NODE_UNKNOWN = -1,
    IBV_NODE_CA = 1,
    IBV_NODE_SWITCH = 2,
    IBV_NODE_ROUTER = 3,
    IBV_NODE_RNIC = 4,
    IBV_NODE_USNIC = 5,
    IBV_NODE_USNIC_UDP = 6,
    IBV_NODE_UNSPECIFIED = 7,
}}

record! { struct ibv_parent_domain_init_attr {
    pd: *mut ibv_pd,
    td: *mut ibv_td,
    comp_mask: u32,
    alloc: Option<unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, usize, u64) -> *mut c_void>,
    free: Option<unsafe extern "C" fn(*mut ibv_pd, *mut c_void, *mut c_void, u64)>,
    pd_context: *mut c_void,
}}

record! { struct ibv_pd {
    context: *mut ibv_context,
    handle: u32,
}}

record! { struct ibv_port_attr {
    state: ibv_port_state::Type,
    max_mtu: ibv_mtu::Type,
    active_mtu: ibv_mtu::Type,
    gid_tbl_len: c_int,
    port_cap_flags: u32,
    max_msg_sz: u32,
    bad_pkey_cntr: u32,
    qkey_viol_cntr: u32,
    pkey_tbl_len: u16,
    lid: u16,
    sm_lid: u16,
    lmc: u8,
    max_vl_num: u8,
    sm_sl: u8,
    subnet_timeout: u8,
    init_type_reply: u8,
    active_width: u8,
    active_speed: u8,
    phys_state: u8,
    link_layer: u8,
    flags: u8,
    port_cap_flags2: u16,
    active_speed_ex: u32,
}}

constants! { mod ibv_port_state: c_uint {
    IBV_PORT_NOP = 0,
    IBV_PORT_DOWN = 1,
    IBV_PORT_INIT = 2,
    IBV_PORT_ARMED = 3,
    IBV_PORT_ACTIVE = 4,
    IBV_PORT_ACTIVE_DEFER = 5,
}}

record! { struct ibv_qp {
    context: *mut ibv_context,
    qp_context: *mut c_void,
    pd: *mut ibv_pd,
    send_cq: *mut ibv_cq,
    recv_cq: *mut ibv_cq,
    srq: *mut ibv_srq,
    handle: u32,
    qp_num: u32,
    state: ibv_qp_state::Type,
    qp_type: ibv_qp_type::Type,
    mutex: pthread_mutex_t,
    cond: pthread_cond_t,
    events_completed: u32,
}}

record! { struct ibv_qp_attr {
    qp_state: ibv_qp_state::Type,
    cur_qp_state: ibv_qp_state::Type,
    path_mtu: ibv_mtu::Type,
    path_mig_state: ibv_mig_state::Type,
    qkey: u32,
    rq_psn: u32,
    sq_psn: u32,
    dest_qp_num: u32,
    qp_access_flags: c_uint,
    cap: ibv_qp_cap,
    ah_attr: ibv_ah_attr,
    alt_ah_attr: ibv_ah_attr,
    pkey_index: u16,
    alt_pkey_index: u16,
    en_sqd_async_notify: u8,
    sq_draining: u8,
    max_rd_atomic: u8,
    max_dest_rd_atomic: u8,
    min_rnr_timer: u8,
    port_num: u8,
    timeout: u8,
    retry_cnt: u8,
    rnr_retry: u8,
    alt_port_num: u8,
    alt_timeout: u8,
    rate_limit: u32,
}}

constants! { flags ibv_qp_attr_mask: c_uint {
    IBV_QP_STATE = 1,
    IBV_QP_CUR_STATE = 2,
    IBV_QP_EN_SQD_ASYNC_NOTIFY = 4,
    IBV_QP_ACCESS_FLAGS = 8,
    IBV_QP_PKEY_INDEX = 16,
    IBV_QP_PORT = 32,
    IBV_QP_QKEY = 64,
    IBV_QP_AV = 128,
    IBV_QP_PATH_MTU = 256,
    IBV_QP_TIMEOUT = 512,
    IBV_QP_RETRY_CNT = 1024,
    IBV_QP_RNR_RETRY = 2048,
    IBV_QP_RQ_PSN = 4096,
    IBV_QP_MAX_QP_RD_ATOMIC = 8192,
    IBV_QP_ALT_PATH = 16384,
    IBV_QP_MIN_RNR_TIMER = 32768,
    IBV_QP_SQ_PSN = 65536,
    IBV_QP_MAX_DEST_RD_ATOMIC = 131072,
    IBV_QP_PATH_MIG_STATE = 262144,
    IBV_QP_CAP = 524288,
    IBV_QP_DEST_QPN = 1048576,
    IBV_QP_RATE_LIMIT = 33554432,
}}

record! { struct ibv_qp_cap {
    max_send_wr: u32,
    max_recv_wr: u32,
    max_send_sge: u32,
    max_recv_sge: u32,
    max_inline_data: u32,
}}

record! { struct ibv_qp_init_attr {
    qp_context: *mut c_void,
    send_cq: *mut ibv_cq,
    recv_cq: *mut ibv_cq,
    srq: *mut ibv_srq,
    cap: ibv_qp_cap,
    qp_type: ibv_qp_type::Type,
    sq_sig_all: c_int,
}}

constants! { mod ibv_qp_state: c_uint {
    IBV_QPS_RESET = 0,
    IBV_QPS_INIT = 1,
    IBV_QPS_RTR = 2,
    IBV_QPS_RTS = 3,
    IBV_QPS_SQD = 4,
    IBV_QPS_SQE = 5,
    IBV_QPS_ERR = 6,
    IBV_QPS_UNKNOWN = 7,
}}

constants! { mod ibv_qp_type: c_uint {
    IBV_QPT_RC = 2,
    IBV_QPT_UC = 3,
    IBV_QPT_UD = 4,
    IBV_QPT_RAW_PACKET = 8,
    IBV_QPT_XRC_SEND = 9,
    IBV_QPT_XRC_RECV = 10,
    IBV_QPT_DRIVER = 255,
}}

record! { struct ibv_recv_wr {
    wr_id: u64,
    next: *mut ibv_recv_wr,
    sg_list: *mut ibv_sge,
    num_sge: c_int,
}}

record! { struct ibv_sa_path_rec {
    dgid: ibv_gid,
    sgid: ibv_gid,
    dlid: u16,
    slid: u16,
    raw_traffic: c_int,
    flow_label: u32,
    hop_limit: u8,
    traffic_class: u8,
    reversible: c_int,
    numb_path: u8,
    pkey: u16,
    sl: u8,
    mtu_selector: u8,
    mtu: u8,
    rate_selector: u8,
    rate: u8,
    packet_life_time_selector: u8,
    packet_life_time: u8,
    preference: u8,
}}

constants! { flags ibv_send_flags: c_uint {
    IBV_SEND_FENCE = 1,
    IBV_SEND_SIGNALED = 2,
    IBV_SEND_SOLICITED = 4,
    IBV_SEND_INLINE = 8,
    IBV_SEND_IP_CSUM = 16,
}}

record! { struct ibv_send_wr {
    wr_id: u64,
    next: *mut ibv_send_wr,
    sg_list: *mut ibv_sge,
    num_sge: c_int,
    opcode: ibv_wr_opcode::Type,
    send_flags: c_uint,
    imm_data_invalidated_rkey_union: imm_data_invalidated_rkey_union_t,
    wr: wr_t,
    qp_type: qp_type_t,
    bind_mw_tso_union: bind_mw_tso_union_t,
}}

record! { struct ibv_sge {
    addr: u64,
    length: u32,
    lkey: u32,
}}

record! { struct ibv_srq {
    context: *mut ibv_context,
    srq_context: *mut c_void,
    pd: *mut ibv_pd,
    handle: u32,
    mutex: pthread_mutex_t,
    cond: pthread_cond_t,
    events_completed: u32,
}}

record! { struct ibv_srq_attr {
    max_wr: u32,
    max_sge: u32,
    srq_limit: u32,
}}

record! { struct ibv_srq_init_attr {
    srq_context: *mut c_void,
    attr: ibv_srq_attr,
}}

record! { struct ibv_td {
    context: *mut ibv_context,
}}

record! { struct ibv_td_init_attr {
    comp_mask: u32,
}}

constants! { mod ibv_transport_type: c_int {
    IBV_TRANSPORT_UNKNOWN = -1,
    IBV_TRANSPORT_IB = 0,
    IBV_TRANSPORT_IWARP = 1,
    IBV_TRANSPORT_USNIC = 2,
    IBV_TRANSPORT_USNIC_UDP = 3,
    IBV_TRANSPORT_UNSPECIFIED = 4,
}}

record! { struct ibv_wc {
    wr_id: u64,
    status: ibv_wc_status::Type,
    opcode: ibv_wc_opcode::Type,
    vendor_err: u32,
    byte_len: u32,
    imm_data_invalidated_rkey_union: imm_data_invalidated_rkey_union_t,
    qp_num: u32,
    src_qp: u32,
    wc_flags: c_uint,
    pkey_index: u16,
    slid: u16,
    sl: u8,
    dlid_path_bits: u8,
}}

constants! { flags ibv_wc_flags: c_uint {
    IBV_WC_GRH = 1,
    IBV_WC_WITH_IMM = 2,
    IBV_WC_IP_CSUM_OK = 4,
    IBV_WC_WITH_INV = 8,
    IBV_WC_TM_SYNC_REQ = 16,
    IBV_WC_TM_MATCH = 32,
    IBV_WC_TM_DATA_VALID = 64,
}}

constants! { mod ibv_wc_opcode: c_uint {
    IBV_WC_SEND = 0,
    IBV_WC_RDMA_WRITE = 1,
    IBV_WC_RDMA_READ = 2,
    IBV_WC_COMP_SWAP = 3,
    IBV_WC_FETCH_ADD = 4,
    IBV_WC_BIND_MW = 5,
    IBV_WC_LOCAL_INV = 6,
    IBV_WC_TSO = 7,
    IBV_WC_FLUSH = 8,
    IBV_WC_ATOMIC_WRITE = 9,
    IBV_WC_RECV = 128,
    IBV_WC_RECV_RDMA_WITH_IMM = 129,
    IBV_WC_TM_ADD = 130,
    IBV_WC_TM_DEL = 131,
    IBV_WC_TM_SYNC = 132,
    IBV_WC_TM_RECV = 133,
    IBV_WC_TM_NO_TAG = 134,
    IBV_WC_DRIVER1 = 135,
    IBV_WC_DRIVER2 = 136,
    IBV_WC_DRIVER3 = 137,
}}

constants! { mod ibv_wc_status: c_uint {
    IBV_WC_SUCCESS = 0,
    IBV_WC_LOC_LEN_ERR = 1,
    IBV_WC_LOC_QP_OP_ERR = 2,
    IBV_WC_LOC_EEC_OP_ERR = 3,
    IBV_WC_LOC_PROT_ERR = 4,
    IBV_WC_WR_FLUSH_ERR = 5,
    IBV_WC_MW_BIND_ERR = 6,
    IBV_WC_BAD_RESP_ERR = 7,
    IBV_WC_LOC_ACCESS_ERR = 8,
    IBV_WC_REM_INV_REQ_ERR = 9,
    IBV_WC_REM_ACCESS_ERR = 10,
    IBV_WC_REM_OP_ERR = 11,
    IBV_WC_RETRY_EXC_ERR = 12,
    IBV_WC_RNR_RETRY_EXC_ERR = 13,
    IBV_WC_LOC_RDD_VIOL_ERR = 14,
    IBV_WC_REM_INV_RD_REQ_ERR = 15,
    IBV_WC_REM_ABORT_ERR = 16,
    IBV_WC_INV_EECN_ERR = 17,
    IBV_WC_INV_EEC_STATE_ERR = 18,
    IBV_WC_FATAL_ERR = 19,
    IBV_WC_RESP_TIMEOUT_ERR = 20,
    IBV_WC_GENERAL_ERR = 21,
    IBV_WC_TM_ERR = 22,
    IBV_WC_TM_RNDV_INCOMPLETE = 23,
}}

constants! { mod ibv_wr_opcode: c_uint {
    IBV_WR_RDMA_WRITE = 0,
    IBV_WR_RDMA_WRITE_WITH_IMM = 1,
    IBV_WR_SEND = 2,
    IBV_WR_SEND_WITH_IMM = 3,
    IBV_WR_RDMA_READ = 4,
    IBV_WR_ATOMIC_CMP_AND_SWP = 5,
    IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
    IBV_WR_LOCAL_INV = 7,
    IBV_WR_BIND_MW = 8,
    IBV_WR_SEND_WITH_INV = 9,
    IBV_WR_TSO = 10,
    IBV_WR_DRIVER1 = 11,
    IBV_WR_FLUSH = 14,
    IBV_WR_ATOMIC_WRITE = 15,
}}

record! { union imm_data_invalidated_rkey_union_t {
    imm_data: u32,
    invalidated_rkey: u32,
}}

record! { union param_t {
    conn: rdma_conn_param,
    ud: rdma_ud_param,
}}

record! { union qp_type_t {
    xrc: xrc_t,
}}

record! { struct rdma_addr {
    src_addr_union: src_addr_union_t,
    dst_addr_union: dst_addr_union_t,
    addr: addr_union_t,
}}

record! { struct rdma_cm_event {
    id: *mut rdma_cm_id,
    listen_id: *mut rdma_cm_id,
    event: rdma_cm_event_type::Type,
    status: c_int,
    param: param_t,
}}

constants! { mod rdma_cm_event_type: c_uint {
    RDMA_CM_EVENT_ADDR_RESOLVED = 0,
    RDMA_CM_EVENT_ADDR_ERROR = 1,
    RDMA_CM_EVENT_ROUTE_RESOLVED = 2,
    RDMA_CM_EVENT_ROUTE_ERROR = 3,
    RDMA_CM_EVENT_CONNECT_REQUEST = 4,
    RDMA_CM_EVENT_CONNECT_RESPONSE = 5,
    RDMA_CM_EVENT_CONNECT_ERROR = 6,
    RDMA_CM_EVENT_UNREACHABLE = 7,
    RDMA_CM_EVENT_REJECTED = 8,
    RDMA_CM_EVENT_ESTABLISHED = 9,
    RDMA_CM_EVENT_DISCONNECTED = 10,
    RDMA_CM_EVENT_DEVICE_REMOVAL = 11,
    RDMA_CM_EVENT_MULTICAST_JOIN = 12,
    RDMA_CM_EVENT_MULTICAST_ERROR = 13,
    RDMA_CM_EVENT_ADDR_CHANGE = 14,
    RDMA_CM_EVENT_TIMEWAIT_EXIT = 15,
}}

record! { struct rdma_cm_id {
    verbs: *mut ibv_context,
    channel: *mut rdma_event_channel,
    context: *mut c_void,
    qp: *mut ibv_qp,
    route: rdma_route,
    ps: rdma_port_space::Type,
    port_num: u8,
    event: *mut rdma_cm_event,
    send_cq_channel: *mut ibv_comp_channel,
    send_cq: *mut ibv_cq,
    recv_cq_channel: *mut ibv_comp_channel,
    recv_cq: *mut ibv_cq,
    srq: *mut ibv_srq,
    pd: *mut ibv_pd,
    qp_type: ibv_qp_type::Type,
}}

record! { struct rdma_cm_join_mc_attr_ex {
    comp_mask: u32,
    join_flags: u32,
    addr: *mut sockaddr,
}}

constants! { flags rdma_cm_join_mc_attr_mask: c_uint {
    RDMA_CM_JOIN_MC_ATTR_ADDRESS = 1,
    RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS = 2,
    RDMA_CM_JOIN_MC_ATTR_RESERVED = 4,
}}

constants! { flags rdma_cm_mc_join_flags: c_uint {
    RDMA_MC_JOIN_FLAG_FULLMEMBER = 0,
    RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER = 1,
    RDMA_MC_JOIN_FLAG_RESERVED = 2,
}}

record! { struct rdma_conn_param {
    private_data: *const c_void,
    private_data_len: u8,
    responder_resources: u8,
    initiator_depth: u8,
    flow_control: u8,
    retry_count: u8,
    rnr_retry_count: u8,
    srq: u8,
    qp_num: u32,
}}

record! { struct rdma_event_channel {
    fd: c_int,
}}

record! { struct rdma_ib_addr {
    sgid: ibv_gid,
    dgid: ibv_gid,
    pkey: u16,
}}

constants! { mod rdma_port_space: c_uint {
    RDMA_PS_IPOIB = 2,
    RDMA_PS_TCP = 262,
    RDMA_PS_UDP = 273,
    RDMA_PS_IB = 319,
}}

record! { struct rdma_route {
    addr: rdma_addr,
    path_rec: *mut ibv_sa_path_rec,
    num_paths: c_int,
}}

record! { struct rdma_t {
    remote_addr: u64,
    rkey: u32,
}}

record! { struct rdma_ud_param {
    private_data: *const c_void,
    private_data_len: u8,
    ah_attr: ibv_ah_attr,
    qp_num: u32,
    qkey: u32,
}}

record! { union src_addr_union_t {
    src_addr: sockaddr,
    src_sin: sockaddr_in,
    src_sin6: sockaddr_in6,
    src_storage: sockaddr_storage,
}}

record! { struct tso_t {
    hdr: *mut c_void,
    hdr_sz: u16,
    mss: u16,
}}

record! { struct ud_t {
    ah: *mut ibv_ah,
    remote_qpn: u32,
    remote_qkey: u32,
}}

record! { struct verbs_context {
    dm_export_dmabuf_fd: Option<unsafe extern "C" fn(*mut ibv_dm) -> c_int>,
    reg_mr_ex: Option<unsafe extern "C" fn(*mut ibv_pd, *mut ibv_mr_init_attr) -> *mut ibv_mr>,
    dealloc_dmah: Option<unsafe extern "C" fn(*mut ibv_dmah) -> c_int>,
    alloc_dmah: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_dmah_init_attr) -> *mut ibv_dmah>,
    query_port: Option<unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int>,
    advise_mr: Option<unsafe extern "C" fn(*mut ibv_pd, ib_uverbs_advise_mr_advice::Type, u32, *mut ibv_sge, u32) -> c_int>,
    alloc_null_mr: Option<unsafe extern "C" fn(*mut ibv_pd) -> *mut ibv_mr>,
    read_counters: Option<unsafe extern "C" fn(*mut ibv_counters, *mut u64, u32, u32) -> c_int>,
    attach_counters_point_flow: Option<unsafe extern "C" fn(*mut ibv_counters, *mut ibv_counter_attach_attr, *mut ibv_flow) -> c_int>,
    create_counters: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_counters_init_attr) -> *mut ibv_counters>,
    destroy_counters: Option<unsafe extern "C" fn(*mut ibv_counters) -> c_int>,
    reg_dm_mr: Option<unsafe extern "C" fn(*mut ibv_pd, *mut ibv_dm, u64, usize, c_uint) -> *mut ibv_mr>,
    alloc_dm: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_alloc_dm_attr) -> *mut ibv_dm>,
    free_dm: Option<unsafe extern "C" fn(*mut ibv_dm) -> c_int>,
    modify_flow_action_esp: Option<unsafe extern "C" fn(*mut ibv_flow_action, *mut ibv_flow_action_esp_attr) -> c_int>,
    destroy_flow_action: Option<unsafe extern "C" fn(*mut ibv_flow_action) -> c_int>,
    create_flow_action_esp: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_flow_action_esp_attr) -> *mut ibv_flow_action>,
    modify_qp_rate_limit: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_qp_rate_limit_attr) -> c_int>,
    alloc_parent_domain: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_parent_domain_init_attr) -> *mut ibv_pd>,
    dealloc_td: Option<unsafe extern "C" fn(*mut ibv_td) -> c_int>,
    alloc_td: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_td_init_attr) -> *mut ibv_td>,
    modify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, *mut ibv_modify_cq_attr) -> c_int>,
    post_srq_ops: Option<unsafe extern "C" fn(*mut ibv_srq, *mut ibv_ops_wr, *mut *mut ibv_ops_wr) -> c_int>,
    destroy_rwq_ind_table: Option<unsafe extern "C" fn(*mut ibv_rwq_ind_table) -> c_int>,
    create_rwq_ind_table: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_rwq_ind_table_init_attr) -> *mut ibv_rwq_ind_table>,
    destroy_wq: Option<unsafe extern "C" fn(*mut ibv_wq) -> c_int>,
    modify_wq: Option<unsafe extern "C" fn(*mut ibv_wq, *mut ibv_wq_attr) -> c_int>,
    create_wq: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_wq_init_attr) -> *mut ibv_wq>,
    query_rt_values: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_values_ex) -> c_int>,
    create_cq_ex: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex>,
    priv_: *mut verbs_ex_private,
    query_device_ex: Option<unsafe extern "C" fn(*mut ibv_context, *const ibv_query_device_ex_input, *mut ibv_device_attr_ex, usize) -> c_int>,
    ibv_destroy_flow: Option<unsafe extern "C" fn(*mut ibv_flow) -> c_int>,
    ABI_placeholder2: Option<unsafe extern "C" fn()>,
    ibv_create_flow: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_flow_attr) -> *mut ibv_flow>,
    ABI_placeholder1: Option<unsafe extern "C" fn()>,
    open_qp: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_qp_open_attr) -> *mut ibv_qp>,
    create_qp_ex: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp>,
    get_srq_num: Option<unsafe extern "C" fn(*mut ibv_srq, *mut u32) -> c_int>,
    create_srq_ex: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_srq_init_attr_ex) -> *mut ibv_srq>,
    open_xrcd: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_xrcd_init_attr) -> *mut ibv_xrcd>,
    close_xrcd: Option<unsafe extern "C" fn(*mut ibv_xrcd) -> c_int>,
    _ABI_placeholder3: u64,
    sz: usize,
    context: ibv_context,
}}

record! { union wr_t {
    rdma: rdma_t,
    atomic: atomic_t,
    ud: ud_t,
}}

record! { struct xrc_t {
    remote_srqn: u32,
}}

opaque! {
    _compat_ibv_port_attr,
    ibv_alloc_dm_attr,
    ibv_counter_attach_attr,
    ibv_counters,
    ibv_counters_init_attr,
    ibv_cq_ex,
    ibv_device_attr_ex,
    ibv_dm,
    ibv_dmah,
    ibv_dmah_init_attr,
    ibv_flow,
    ibv_flow_action,
    ibv_flow_action_esp_attr,
    ibv_flow_attr,
    ibv_modify_cq_attr,
    ibv_mr_init_attr,
    ibv_ops_wr,
    ibv_qp_init_attr_ex,
    ibv_qp_open_attr,
    ibv_qp_rate_limit_attr,
    ibv_query_device_ex_input,
    ibv_rwq_ind_table,
    ibv_rwq_ind_table_init_attr,
    ibv_srq_init_attr_ex,
    ibv_values_ex,
    ibv_wq,
    ibv_wq_attr,
    ibv_wq_init_attr,
    ibv_xrcd,
    ibv_xrcd_init_attr,
    verbs_ex_private,
}
