//! What a call can be made with: buffers, or bytes to copy.

use super::outgoing::{Outgoing, Route};
use crate::{Result, buffers::Gather, proto::Suffix};

/// Up to here, borrowed bytes are copied straight into their frame, under the poller's lock.
const COPIED_UNDER_LOCK: usize = 2 << 10;

pub(super) trait Body: Send + Sized {
    /// See [`Route::send`].
    fn send(
        body: &mut Option<Self>,
        suffix: &(impl Suffix + Copy),
        route: Route<'_>,
    ) -> Result<Option<Box<Outgoing>>>;
}

impl<B: Gather> Body for B {
    #[inline]
    fn send(
        body: &mut Option<B>,
        suffix: &(impl Suffix + Copy),
        route: Route<'_>,
    ) -> Result<Option<Box<Outgoing>>> {
        route.send(body, suffix)
    }
}

impl Body for &[u8] {
    #[inline]
    fn send(
        body: &mut Option<Self>,
        suffix: &(impl Suffix + Copy),
        route: Route<'_>,
    ) -> Result<Option<Box<Outgoing>>> {
        let bytes = body.take().unwrap_or_default();
        route.check_len(bytes.len(), suffix.byte_len())?;
        if bytes.len() <= COPIED_UNDER_LOCK {
            return route.send(&mut Some(()), &(bytes, *suffix));
        }
        // With room for the suffix, the request is one buffer.
        let pool = &route.connection.device().pool().allocator;
        let mut copy = pool.take_for_copy(bytes.len() + suffix.byte_len())?;
        copy.extend_from_slice(bytes);
        route.send(&mut Some(copy), suffix)
    }
}
