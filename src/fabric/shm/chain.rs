use crate::fabric::{SendRequest, Sge, Verb};

/// A posted chain in either of the seam's forms. The send path is compiled once for each.
pub(super) trait Chain: Copy {
    fn len(self) -> usize;

    fn request(self, index: usize) -> SendRequest;
}

impl Chain for &[SendRequest] {
    #[inline(always)]
    fn len(self) -> usize {
        <[_]>::len(self)
    }

    #[inline(always)]
    fn request(self, index: usize) -> SendRequest {
        self[index]
    }
}

/// Sends of one SGE each, of which the last is signalled.
#[derive(Clone, Copy)]
pub(super) struct Plain<'a> {
    pub flags: u8,
    pub sges: &'a [Sge],
}

impl Chain for Plain<'_> {
    #[inline(always)]
    fn len(self) -> usize {
        self.sges.len()
    }

    #[inline(always)]
    fn request(self, index: usize) -> SendRequest {
        let last = if index + 1 == self.sges.len() { SendRequest::SIGNALLED } else { 0 };
        let (len, flags) = (self.sges[index].len, self.flags | last);
        SendRequest { len, segments: 1, flags, immediate: 0, verb: Verb::Send }
    }
}
