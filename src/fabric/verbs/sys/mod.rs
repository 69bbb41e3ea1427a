//! rdma-core's interface, which takes no C tools to build and no library to link.
//!
//! `generated/` holds the declarations, as calls of macros. `types` and `exported` define those
//! macros to declare each item, and `reference` defines them again to check it against rdma-sys.

mod exported;
mod inline;
#[cfg(all(test, feature = "rdma-sys"))]
mod reference;
mod types;

pub(super) use {exported::*, inline::*, types::*};
