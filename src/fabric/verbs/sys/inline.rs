//! The functions that rdma-core's headers define inline, and that its libraries therefore lack.
//!
//! Each has the contract of the C function of its name.

use super::{exported::*, types::*};
use libc::EOPNOTSUPP;
use std::{ffi::c_int, mem::offset_of};

/// Defines calls through the context's table, for operations that every provider has.
macro_rules! required {
    ($(fn $name:ident($object:ident: $kind:ty $(, $argument:ident: $type:ty)*) = $op:ident;)*) => {$(
        #[inline]
        pub unsafe fn $name($object: $kind $(, $argument: $type)*) -> c_int {
            // SAFETY: the caller's promise. libibverbs fills each of these entries, with a stub
            // that fails where the provider has none.
            unsafe { (*(*$object).context).ops.$op.unwrap_unchecked()($object $(, $argument)*) }
        }
    )*};
}

required! {
    fn ibv_poll_cq(cq: *mut ibv_cq, room: c_int, out: *mut ibv_wc) = poll_cq;
    fn ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) = req_notify_cq;
    fn ibv_post_send(qp: *mut ibv_qp, first: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) = post_send;
    fn ibv_post_recv(qp: *mut ibv_qp, first: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) = post_recv;
    fn ibv_post_srq_recv(
        srq: *mut ibv_srq, first: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr
    ) = post_srq_recv;
}

/// Calls an entry of the extended table, or fails with `EOPNOTSUPP` if the provider has none.
///
/// That table lies before the context and grows downwards, so an older library's lacks the first
/// fields of ours. `sz` tells how much of it there is.
macro_rules! extended {
    ($context:expr, $op:ident($($argument:expr),*)) => {{
        let context: *mut ibv_context = $context;
        let table = context.wrapping_byte_sub(offset_of!(verbs_context, context));
        let table = table.cast::<verbs_context>();
        let least = size_of::<verbs_context>() - offset_of!(verbs_context, $op);
        // The table's start may lie outside the allocation, so no place is formed from it.
        let size = table.wrapping_byte_add(offset_of!(verbs_context, sz)).cast::<usize>();
        let is_there = (*context).abi_compat.addr() == usize::MAX && *size >= least;
        let entry = table.wrapping_byte_add(offset_of!(verbs_context, $op));
        match is_there.then(|| read_as(entry.cast(), |table| table.$op)).flatten() {
            Some(function) => function($($argument),*),
            None => fail(EOPNOTSUPP),
        }
    }};
}

/// Reads a value that has the type of a field of the extended table.
unsafe fn read_as<T>(entry: *const T, _field: fn(&verbs_context) -> T) -> T {
    // SAFETY: the caller's promise.
    unsafe { entry.read() }
}

pub unsafe fn ibv_create_cq_ex(
    context: *mut ibv_context,
    wish: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the caller's promise.
    unsafe { extended!(context, create_cq_ex(context, wish)) }
}

pub unsafe fn ibv_alloc_td(context: *mut ibv_context, wish: *mut ibv_td_init_attr) -> *mut ibv_td {
    // SAFETY: the caller's promise.
    unsafe { extended!(context, alloc_td(context, wish)) }
}

pub unsafe fn ibv_dealloc_td(domain: *mut ibv_td) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { extended!((*domain).context, dealloc_td(domain)) }
}

pub unsafe fn ibv_alloc_parent_domain(
    context: *mut ibv_context,
    wish: *mut ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    // SAFETY: the caller's promise.
    unsafe { extended!(context, alloc_parent_domain(context, wish)) }
}

#[allow(dead_code, reason = "no window is bound yet")]
pub unsafe fn ibv_alloc_mw(domain: *mut ibv_pd, kind: ibv_mw_type::Type) -> *mut ibv_mw {
    // SAFETY: the caller's promise.
    unsafe {
        (*(*domain).context).ops.alloc_mw.map_or_else(|| fail(EOPNOTSUPP), |op| op(domain, kind))
    }
}

#[allow(dead_code, reason = "no window is bound yet")]
pub unsafe fn ibv_dealloc_mw(window: *mut ibv_mw) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { (*(*window).context).ops.dealloc_mw.map_or_else(|| fail(EOPNOTSUPP), |op| op(window)) }
}

/// Fills the fields up to `flags`, and leaves the later ones as they are.
pub unsafe fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: the caller's promise; the old structure is the start of today's.
    unsafe { ibv_query_port_compat(context, port, out.cast()) }
}

pub unsafe fn ibv_query_gid_ex(
    context: *mut ibv_context,
    port: u32,
    index: u32,
    entry: *mut ibv_gid_entry,
    flags: u32,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { _ibv_query_gid_ex(context, port, index, entry, flags, size_of::<ibv_gid_entry>()) }
}

pub unsafe fn ibv_query_gid_table(
    context: *mut ibv_context,
    entries: *mut ibv_gid_entry,
    len: usize,
    flags: u32,
) -> isize {
    // SAFETY: the caller's promise.
    unsafe { _ibv_query_gid_table(context, entries, len, flags, size_of::<ibv_gid_entry>()) }
}
