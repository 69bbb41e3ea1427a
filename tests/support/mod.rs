//! What the test binaries share: the two ends' devices, linked queue pairs, and a way to run.
//!
//! | variable | meaning | default |
//! |---|---|---|
//! | `VERBLINE_DEVICE` | the near end's device | the library's choice |
//! | `VERBLINE_TEST_PEER_DEVICE` | the far end's device | the near one, opened again |
//! | `VERBLINE_TEST_PEER_ADDRESS` | the far end's IP address | read from its GID |

// Each test binary uses a part of this.
#![allow(dead_code, unused_imports, unused_macros)]

mod census;
mod connections;
mod ends;
mod layers;
mod link;
mod payload;
mod process;
mod run;
pub mod standin;
mod transfers;
mod work;

pub use census::Census;
pub use connections::{expect_patterns, mixed_sizes, send_patterns, transfer};
pub use ends::{Ends, Feature, any_address, far_builder, near_builder, needs, open_device};
pub use layers::{Layer, Side, Temper, new_group};
pub use link::{End, Tested, link};
pub use payload::{numbered, numbered_batch, pattern, patterned, serial_of};
pub use process::{NOBODY, Peer, in_own_process, in_two_processes};
pub use run::{
    Outcome, PATIENCE, WakeFlag, block_on, block_on_long, eventually, is_emulated, pause,
    poll_once, require, run, scaled, skip, skippable,
};
pub use transfers::{expect_transfers, open_rails, race_transfers};
pub use work::{Work, converse, is_loss};

/// Makes a test of `async fn NAME<T: Tested>() -> Outcome` for each transport that is listed.
macro_rules! on_transports {
    ($($test:ident: $($name:ident $transport:ident),+;)+) => {$(
        mod $test {$(
            #[test]
            fn $name() {
                crate::support::run(super::$test::<verbline::queue::$transport>());
            }
        )+}
    )+};
}
pub(crate) use on_transports;

/// [`on_transports`] for RC, UC and UD.
macro_rules! on_each_transport {
    ($($test:ident),+ $(,)?) => {
        crate::support::on_transports! { $($test: rc Rc, uc Uc, ud Ud;)+ }
    };
}
pub(crate) use on_each_transport;

/// Asserts that a `Result` failed with this `ErrorKind`, and perhaps that its message has these
/// words. Gives the error.
macro_rules! assert_fails {
    ($result:expr, $kind:ident $(, $words:expr)* $(,)?) => {{
        let Err(error) = $result else { panic!("{} succeeded", stringify!($result)) };
        assert_eq!(error.kind(), verbline::ErrorKind::$kind, "{error}");
        $(assert!(error.to_string().contains($words), "{:?} is not in: {error}", $words);)*
        error
    }};
}
pub(crate) use assert_fails;
