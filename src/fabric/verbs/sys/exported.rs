//! rdma-core's exported functions, loaded on first use, so that a program starts without them.

use super::types::*;
use libc::sockaddr;
use libloading::Library;
use std::{
    ffi::{c_int, c_uint, c_void},
    fs::File,
    ptr::null_mut,
    sync::OnceLock,
};

/// What a function returns when it is missing.
pub(super) trait Failure {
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
pub(super) fn fail<T: Failure>(errno: c_int) -> T {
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
                        // SAFETY: `reference` checks the signature, and the library is kept beside
                        // the pointer.
                        unsafe { library.get(symbol.as_bytes()) }.ok().map(|function| *function)
                    },)*
                    _library: library,
                };
                Ok(LOADED.get_or_init(|| loaded))
            }
        }

        $(
            pub unsafe fn $name($($argument: $type),*) $(-> $output)? {
                match $library::get().and_then(|loaded| loaded.$name.ok_or(libc::EOPNOTSUPP)) {
                    // SAFETY: the caller keeps the C function's contract.
                    Ok(function) => unsafe { function($($argument),*) },
                    Err(errno) => fail(errno),
                }
            }
        )*
    };
}

include!("generated/functions.rs");

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Error;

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
        assert_eq!(unsafe { absent::ibv_fork_init() }, -1);
        assert_eq!(Error::last_os_error().raw_os_error(), Some(libc::EOPNOTSUPP));
    }

    #[test]
    fn a_function_that_the_library_lacks_is_unsupported() {
        // SAFETY: the call has no precondition.
        assert!(unsafe { lacking::ibv_get_device_list(null_mut()) }.is_null());
        assert_eq!(Error::last_os_error().raw_os_error(), Some(libc::EOPNOTSUPP));
    }
}
