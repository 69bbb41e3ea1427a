//! The bindings' types, constants and inline functions, with rdma-core's exported functions
//! loaded on first use.
//!
//! The bindings' own C loader is under the GPL, and the linker takes it in as soon as one of its
//! functions is called. So each exported function that the fabric needs is listed below, which
//! hides the bindings' function of that name. A test of `verbline-perf` fails if one is left out.

pub(super) use rdma_sys::*;

use libc::sockaddr;
use libloading::Library;
use std::{
    ffi::{c_int, c_uint, c_void},
    fs::File,
    ptr::null_mut,
    sync::OnceLock,
};

/// What a function returns when it is missing.
trait Failure {
    const VALUE: Self;
}

impl Failure for () {
    const VALUE: Self = ();
}

impl Failure for c_int {
    const VALUE: Self = -1;
}

impl Failure for isize {
    const VALUE: Self = -1;
}

impl<T> Failure for *mut T {
    const VALUE: Self = null_mut();
}

impl Failure for ibv_fork_status {
    const VALUE: Self = IBV_FORK_DISABLED;
}

#[cold]
fn fail<T: Failure>(errno: c_int) -> T {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = errno };
    T::VALUE
}

/// Opens a library, or gives an `errno`: `EOPNOTSUPP` if it is absent.
#[cold]
fn open(file: &str) -> Result<Library, c_int> {
    // SAFETY: rdma-core's constructors have no precondition.
    let library = unsafe { Library::new(file) };
    // `dlopen` sets no `errno`, and a lack of descriptors must not pass for a missing library.
    library.map_err(|_| match File::open("/").err().and_then(|cause| cause.raw_os_error()) {
        Some(errno @ (libc::EMFILE | libc::ENFILE)) => errno,
        _ => libc::EOPNOTSUPP,
    })
}

/// Defines each function as a call into `$file`. Where an older library lacks it, it fails with
/// `EOPNOTSUPP`.
macro_rules! library {
    ($library:ident in $file:literal {
        $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)? $(= $symbol:literal)?;)*
    }) => {
        struct $library {
            $($name: Option<unsafe extern "C" fn($($type),*) $(-> $output)?>,)*
            _library: Library,
        }

        impl $library {
            /// A failure is not remembered, since its cause may pass.
            fn get() -> Result<&'static Self, c_int> {
                static LOADED: OnceLock<$library> = OnceLock::new();
                if let Some(loaded) = LOADED.get() {
                    return Ok(loaded);
                }
                let library = open($file)?;
                let loaded = Self {
                    $($name: {
                        let symbol = [$($symbol,)? stringify!($name)][0];
                        // SAFETY: the signature is checked below, and the library is kept beside
                        // the pointer.
                        unsafe { library.get(symbol.as_bytes()) }.ok().map(|function| *function)
                    },)*
                    _library: library,
                };
                Ok(LOADED.get_or_init(|| loaded))
            }
        }

        $(
            // Holds the signature to the C header's. An unnamed constant links nothing.
            const _: unsafe extern "C" fn($($type),*) $(-> $output)? = rdma_sys::$name;

            pub(super) unsafe fn $name($($argument: $type),*) $(-> $output)? {
                match $library::get().and_then(|loaded| loaded.$name.ok_or(libc::EOPNOTSUPP)) {
                    // SAFETY: the caller keeps the C function's contract.
                    Ok(function) => unsafe { function($($argument),*) },
                    Err(errno) => fail(errno),
                }
            }
        )*
    };
}

library!(Verbs in "libibverbs.so.1" {
    fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(list: *mut *mut ibv_device);
    fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(context: *mut ibv_context) -> c_int;
    fn ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int;
    fn ibv_ack_async_event(event: *mut ibv_async_event);
    fn ibv_query_device(context: *mut ibv_context, out: *mut ibv_device_attr) -> c_int;
    fn ibv_query_port_compat(
        context: *mut ibv_context, port: u8, out: *mut _compat_ibv_port_attr
    ) -> c_int = "ibv_query_port";
    fn ibv_query_gid(context: *mut ibv_context, port: u8, index: c_int, gid: *mut ibv_gid) -> c_int;
    fn _ibv_query_gid_ex(
        context: *mut ibv_context, port: u32, gid_index: u32, entry: *mut ibv_gid_entry, flags: u32,
        entry_size: usize
    ) -> c_int;
    fn _ibv_query_gid_table(
        context: *mut ibv_context, entries: *mut ibv_gid_entry, max_entries: usize, flags: u32,
        entry_size: usize
    ) -> isize;
    fn ibv_query_pkey(context: *mut ibv_context, port: u8, index: c_int, pkey: *mut u16) -> c_int;
    fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int;
    fn ibv_reg_mr(pd: *mut ibv_pd, addr: *mut c_void, length: usize, access: c_int) -> *mut ibv_mr;
    fn ibv_reg_mr_iova2(
        pd: *mut ibv_pd, addr: *mut c_void, length: usize, iova: u64, access: c_uint
    ) -> *mut ibv_mr;
    fn ibv_reg_dmabuf_mr(
        pd: *mut ibv_pd, offset: u64, length: usize, iova: u64, fd: c_int, access: c_int
    ) -> *mut ibv_mr;
    fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int;
    fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
    fn ibv_create_cq(
        context: *mut ibv_context, cqe: c_int, cq_context: *mut c_void,
        channel: *mut ibv_comp_channel, comp_vector: c_int
    ) -> *mut ibv_cq;
    fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int;
    fn ibv_get_cq_event(
        channel: *mut ibv_comp_channel, cq: *mut *mut ibv_cq, cq_context: *mut *mut c_void
    ) -> c_int;
    fn ibv_ack_cq_events(cq: *mut ibv_cq, nevents: c_uint);
    fn ibv_create_srq(pd: *mut ibv_pd, wish: *mut ibv_srq_init_attr) -> *mut ibv_srq;
    fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int;
    fn ibv_create_qp(pd: *mut ibv_pd, wish: *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int;
    fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int;
    fn ibv_query_ece(qp: *mut ibv_qp, ece: *mut ibv_ece) -> c_int;
    fn ibv_set_ece(qp: *mut ibv_qp, ece: *mut ibv_ece) -> c_int;
    fn ibv_create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah;
    fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int;
    fn ibv_attach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> c_int;
    fn ibv_detach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> c_int;
    fn ibv_fork_init() -> c_int;
    fn ibv_is_fork_initialized() -> ibv_fork_status;
    fn ibv_query_gid_type(
        context: *mut ibv_context, port: u8, index: c_uint, kind: *mut ibv_gid_type_sysfs
    ) -> c_int;
});

library!(ConnectionManager in "librdmacm.so.1" {
    fn rdma_create_event_channel() -> *mut rdma_event_channel;
    fn rdma_destroy_event_channel(channel: *mut rdma_event_channel);
    fn rdma_create_id(
        channel: *mut rdma_event_channel, id: *mut *mut rdma_cm_id, context: *mut c_void,
        ps: rdma_port_space::Type
    ) -> c_int;
    fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int;
    fn rdma_bind_addr(id: *mut rdma_cm_id, addr: *mut sockaddr) -> c_int;
    fn rdma_resolve_addr(
        id: *mut rdma_cm_id, from: *mut sockaddr, to: *mut sockaddr, millis: c_int
    ) -> c_int;
    fn rdma_resolve_route(id: *mut rdma_cm_id, millis: c_int) -> c_int;
    fn rdma_connect(id: *mut rdma_cm_id, offer: *mut rdma_conn_param) -> c_int;
    fn rdma_establish(id: *mut rdma_cm_id) -> c_int;
    fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int;
    fn rdma_accept(id: *mut rdma_cm_id, offer: *mut rdma_conn_param) -> c_int;
    fn rdma_reject(id: *mut rdma_cm_id, data: *const c_void, len: u8) -> c_int;
    fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int;
    fn rdma_leave_multicast(id: *mut rdma_cm_id, addr: *mut sockaddr) -> c_int;
    fn rdma_join_multicast_ex(
        id: *mut rdma_cm_id, wish: *mut rdma_cm_join_mc_attr_ex, context: *mut c_void
    ) -> c_int;
    fn rdma_get_cm_event(channel: *mut rdma_event_channel, event: *mut *mut rdma_cm_event) -> c_int;
    fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int;
    fn rdma_set_option(
        id: *mut rdma_cm_id, level: c_int, name: c_int, value: *mut c_void, len: usize
    ) -> c_int;
    fn rdma_set_local_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> c_int;
    fn rdma_get_remote_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> c_int;
    fn rdma_get_devices(count: *mut c_int) -> *mut *mut ibv_context;
    fn rdma_free_devices(list: *mut *mut ibv_context);
    fn rdma_init_qp_attr(id: *mut rdma_cm_id, attr: *mut ibv_qp_attr, mask: *mut c_int) -> c_int;
});

// The header defines these three inline, on top of exported functions.

/// Fills the fields up to `flags`, and leaves the later ones as they are.
pub(super) unsafe fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: the caller's promise; the old structure is the start of today's.
    unsafe { ibv_query_port_compat(context, port, out.cast()) }
}

pub(super) unsafe fn ibv_query_gid_ex(
    context: *mut ibv_context,
    port: u32,
    index: u32,
    entry: *mut ibv_gid_entry,
    flags: u32,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { _ibv_query_gid_ex(context, port, index, entry, flags, size_of::<ibv_gid_entry>()) }
}

pub(super) unsafe fn ibv_query_gid_table(
    context: *mut ibv_context,
    entries: *mut ibv_gid_entry,
    len: usize,
    flags: u32,
) -> isize {
    // SAFETY: the caller's promise.
    unsafe { _ibv_query_gid_table(context, entries, len, flags, size_of::<ibv_gid_entry>()) }
}

#[cfg(test)]
mod tests {
    use super::super::handle::{check, is_unsupported};
    use super::*;

    mod absent {
        use super::*;

        library!(Absent in "libverbline-absent.so" {
            fn ibv_fork_init() -> c_int;
        });
    }

    mod lacking {
        use super::*;

        library!(Lacking in "libc.so.6" {
            fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device;
        });
    }

    #[test]
    fn a_call_into_an_absent_library_is_unsupported() {
        // SAFETY: the call has no precondition.
        assert!(is_unsupported(&check(unsafe { absent::ibv_fork_init() }).unwrap_err()));
    }

    #[test]
    fn a_function_that_the_library_lacks_is_unsupported() {
        // SAFETY: the call has no precondition.
        assert!(unsafe { lacking::ibv_get_device_list(null_mut()) }.is_null());
        assert!(is_unsupported(&std::io::Error::last_os_error()));
    }
}
