//! Holds every size, offset, field type, constant and signature to rdma-sys's. The compiler makes
//! the checks, so they need not run on the architecture that they are for.

use super::types as ours;
use libc::{
    pthread_cond_t, pthread_mutex_t, sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage,
};
use rdma_sys::*;
use std::{
    ffi::{c_char, c_int, c_uint, c_void},
    mem::offset_of,
};

macro_rules! same {
    ($ours:expr, $theirs:expr) => {
        const _: () = assert!($ours == $theirs, concat!(stringify!($ours), " is not rdma-sys's"));
    };
}

macro_rules! same_layout {
    ($ours:ty, $theirs:ty) => {
        same!(size_of::<$ours>(), size_of::<$theirs>());
        same!(align_of::<$ours>(), align_of::<$theirs>());
    };
}

// Below, a bare name is rdma-sys's, so a type that is spelt as in our declarations must be theirs.

macro_rules! record {
    ($keyword:tt $name:ident { $($field:ident: $type:ty,)* }) => {
        same_layout!(ours::$name, $name);
        $(
            same!(offset_of!(ours::$name, $field), offset_of!($name, $field));
            #[allow(unused_unsafe, reason = "only a union's field needs it")]
            // SAFETY: it is never called.
            const _: fn(&$name) -> *const $type = |it| unsafe { &raw const it.$field };
        )*
    };
}

macro_rules! opaque {
    ($($name:ident,)*) => {};
}

macro_rules! constants {
    (type $name:ident: $type:ty { $($constant:ident = $value:literal,)* }) => {
        $(same!(ours::$constant, $constant);)*
    };
    (mod $name:ident: $type:ty { $($constant:ident = $value:literal,)* }) => {
        $(same!(ours::$name::$constant, $name::$constant);)*
    };
    (enum $name:ident: $type:ty { $($constant:ident = $value:literal,)* }) => {
        same_layout!(ours::$name, $name);
        $(same!(ours::$name::$constant as $type, $name::$constant as $type);)*
    };
    (flags $name:ident: $type:ty { $($constant:ident = $value:literal,)* }) => {
        $(same!(ours::$name::$constant.0, $name::$constant.0);)*
    };
}

macro_rules! library {
    ($library:ident in $file:literal {
        $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)? $(= $symbol:literal)?;)*
    }) => {
        $(const _: unsafe extern "C" fn($($type),*) $(-> $output)? = $name;)*
    };
}

include!("generated/types.rs");
include!("generated/functions.rs");
