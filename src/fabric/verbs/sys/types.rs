//! rdma-core's structures and constants.
#![allow(non_camel_case_types, non_snake_case, reason = "the names are C's")]
#![allow(dead_code, reason = "a layout needs all of its fields, and an enum is kept whole")]

use libc::{
    pthread_cond_t, pthread_mutex_t, sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage,
};
use std::ffi::{c_char, c_int, c_uint, c_void};

macro_rules! record {
    ($keyword:tt $name:ident { $($field:ident: $type:ty,)* }) => {
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub $keyword $name {
            $(pub $field: $type,)*
        }
    };
}

/// Types that are only pointed to.
macro_rules! opaque {
    ($($name:ident,)*) => {$(
        #[repr(C)]
        pub struct $name([u8; 0]);
    )*};
}

macro_rules! constants {
    (type $name:ident: $type:ty { $($constant:ident = $value:literal,)* }) => {
        pub type $name = $type;
        $(pub const $constant: $name = $value;)*
    };
    (mod $name:ident: $type:ident { $($constant:ident = $value:literal,)* }) => {
        pub mod $name {
            pub type Type = std::ffi::$type;
            $(pub const $constant: Type = $value;)*
        }
    };
    (enum $name:ident: $type:ident { $($constant:ident = $value:literal,)* }) => {
        #[repr($type)]
        #[derive(Clone, Copy)]
        pub enum $name {
            $($constant = $value,)*
        }
    };
    (flags $name:ident: $type:ty { $($constant:ident = $value:literal,)* }) => {
        #[repr(transparent)]
        #[derive(Clone, Copy)]
        pub struct $name(pub $type);

        impl $name {
            $(pub const $constant: Self = Self($value);)*
        }

        impl std::ops::BitOr for $name {
            type Output = Self;

            fn bitor(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }
        }

        impl std::ops::BitOrAssign for $name {
            fn bitor_assign(&mut self, other: Self) {
                self.0 |= other.0;
            }
        }
    };
}

include!("generated/types.rs");
