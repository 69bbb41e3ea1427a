//! Work requests, linked once, so that a post writes only the fields that change.

use super::sys::{ibv_wr_opcode::*, *};
use super::{
    handle::{Plain, check},
    memory::remote_rights,
};
use crate::fabric::{Binding, ReceiveRequest, SendRequest, Sge, Verb, WorkId};
use std::{
    ffi::c_int,
    io,
    mem::offset_of,
    ptr::{self, null_mut},
};

const _: () = {
    assert!(size_of::<Sge>() == size_of::<ibv_sge>() && align_of::<Sge>() == align_of::<ibv_sge>());
    assert!(offset_of!(Sge, address) == offset_of!(ibv_sge, addr));
    assert!(offset_of!(Sge, len) == offset_of!(ibv_sge, length));
    assert!(offset_of!(Sge, key) == offset_of!(ibv_sge, lkey));
    assert!(SendRequest::FENCE as u32 == ibv_send_flags::IBV_SEND_FENCE.0);
    assert!(SendRequest::SIGNALLED as u32 == ibv_send_flags::IBV_SEND_SIGNALED.0);
    assert!(SendRequest::SOLICITED as u32 == ibv_send_flags::IBV_SEND_SOLICITED.0);
    assert!(SendRequest::INLINE as u32 == ibv_send_flags::IBV_SEND_INLINE.0);
};

/// MANA's doorbell counts a chain's receives in eight bits.
const LONGEST_RECEIVE_CHAIN: usize = 128;

/// A post that failed.
pub(super) struct Refused {
    /// How many requests went in, unless the provider did not say.
    pub posted: Option<usize>,
    pub cause: io::Error,
}

pub(super) trait Link: Plain {
    fn blank() -> Self {
        Self::zeroed()
    }

    fn next(&mut self) -> &mut *mut Self;
}

impl Link for ibv_send_wr {
    #[inline]
    fn next(&mut self) -> &mut *mut Self {
        &mut self.next
    }
}

impl Link for ibv_recv_wr {
    fn blank() -> Self {
        Self { num_sge: 1, ..Self::zeroed() }
    }

    #[inline]
    fn next(&mut self) -> &mut *mut Self {
        &mut self.next
    }
}

/// Requests of which each points to the next. They are reached only through the vector's pointer,
/// never through a slice, so that those links stay valid.
pub(super) struct Chain<T>(Vec<T>);

// SAFETY: between posts the only pointers that are used again lead into the vector itself.
unsafe impl<T: Link> Send for Chain<T> {}

impl<T: Link> Chain<T> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    /// Makes room for chains of `len` requests.
    #[inline]
    pub fn reserve(&mut self, len: usize) {
        if len > self.0.len() {
            self.grow(len);
        }
    }

    #[cold]
    fn grow(&mut self, len: usize) {
        self.0.resize_with(len, T::blank);
        let first = self.0.as_mut_ptr();
        for index in 0..len {
            // SAFETY: both places are within the vector, or just past its end.
            unsafe { *(*first.add(index)).next() = first.add(index + 1) };
        }
    }

    /// Fills a link for each of `requests` and gives the chain to `post`, with a place for the
    /// first link that it refuses.
    #[inline(always)]
    fn post<R>(
        &mut self,
        requests: &[R],
        mut fill: impl FnMut(&mut T, &R),
        post: impl FnOnce(*mut T, *mut *mut T) -> c_int,
    ) -> Result<(), Refused> {
        if requests.is_empty() {
            return Ok(());
        }
        self.reserve(requests.len());
        let first = self.0.as_mut_ptr();
        let (mut end, mut refused) = (first, null_mut());
        // SAFETY: the vector has a link for each request, and there is at least one.
        let status = unsafe {
            for request in requests {
                fill(&mut *end, request);
                end = end.add(1);
            }
            *(*end.sub(1)).next() = null_mut();
            let status = post(first, &mut refused);
            *(*end.sub(1)).next() = end;
            status
        };
        check(status).map_err(|cause| {
            let is_ours = (first..end).contains(&refused);
            Refused {
                posted: is_ours.then(|| (refused.addr() - first.addr()) / size_of::<T>()),
                cause,
            }
        })
    }
}

impl Chain<ibv_send_wr> {
    /// With `ARE_ONE_SIDED` it is laid out for reads and writes, and otherwise for sends.
    ///
    /// # Safety
    /// `queue_pair` is live, and the terms of `Driver::post_sends` hold.
    #[inline(always)]
    pub unsafe fn post_sends<const ARE_ONE_SIDED: bool>(
        &mut self,
        queue_pair: *mut ibv_qp,
        mut id: WorkId,
        requests: &[SendRequest],
        sges: &[Sge],
    ) -> Result<(), Refused> {
        debug_assert!(
            requests.iter().map(|r| usize::from(r.segments)).sum::<usize>() <= sges.len()
        );
        let mut sges = sges.as_ptr().cast::<ibv_sge>().cast_mut();
        let fill = |link: &mut ibv_send_wr, request: &SendRequest| {
            link.wr_id = id.0;
            link.sg_list = sges;
            link.num_sge = request.segments.into();
            link.send_flags = request.flags.into();
            link.opcode = IBV_WR_SEND;
            match request.verb {
                Verb::Write { address, key } | Verb::Read { address, key }
                    if ARE_ONE_SIDED && request.flags & SendRequest::IMMEDIATE == 0 =>
                {
                    let is_write = matches!(request.verb, Verb::Write { .. });
                    link.send_flags &= u32::from(SendRequest::IMMEDIATE - 1);
                    link.opcode = if is_write { IBV_WR_RDMA_WRITE } else { IBV_WR_RDMA_READ };
                    link.wr.rdma = rdma_t { remote_addr: address.get(), rkey: key.get() };
                }
                Verb::Send if request.flags < SendRequest::IMMEDIATE => {}
                _ => {
                    crate::sync::unlikely();
                    // SAFETY: the caller keeps each request's route or binding alive.
                    unsafe { fill_verb(link, request) };
                }
            }
            id = id.after(1);
            sges = sges.wrapping_add(request.segments.into());
        };
        // SAFETY: the caller's promise. Providers only read the chain and its SGEs.
        self.post(requests, fill, |chain, refused| unsafe {
            ibv_post_send(queue_pair, chain, refused)
        })
    }
}

/// # Safety
/// The request's route or binding, if it has one, is live.
#[inline]
unsafe fn fill_verb(link: &mut ibv_send_wr, request: &SendRequest) {
    link.send_flags &= u32::from(SendRequest::IMMEDIATE - 1);
    link.imm_data_invalidated_rkey_union.imm_data = request.immediate.to_be();
    let either = |plain, with_immediate| match request.flags & SendRequest::IMMEDIATE {
        0 => plain,
        _ => with_immediate,
    };
    link.opcode = match request.verb {
        Verb::Send => either(IBV_WR_SEND, IBV_WR_SEND_WITH_IMM),
        Verb::SendTo { route, number, qkey } => {
            // SAFETY: the caller's promise.
            let ah = ptr::with_exposed_provenance_mut(unsafe { route.as_ref() }.token);
            link.wr.ud = ud_t { ah, remote_qpn: number.get(), remote_qkey: qkey.get() };
            either(IBV_WR_SEND, IBV_WR_SEND_WITH_IMM)
        }
        Verb::Write { address, key } => {
            link.wr.rdma = rdma_t { remote_addr: address.get(), rkey: key.get() };
            either(IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM)
        }
        Verb::Read { address, key } => {
            link.wr.rdma = rdma_t { remote_addr: address.get(), rkey: key.get() };
            IBV_WR_RDMA_READ
        }
        Verb::CompareSwap { address, key, expected, new } => {
            let (remote_addr, rkey) = (address.get(), key.get());
            link.wr.atomic = atomic_t { remote_addr, compare_add: expected, swap: new, rkey };
            IBV_WR_ATOMIC_CMP_AND_SWP
        }
        Verb::FetchAdd { address, key, add } => {
            let (remote_addr, rkey) = (address.get(), key.get());
            link.wr.atomic = atomic_t { remote_addr, compare_add: add, swap: 0, rkey };
            IBV_WR_ATOMIC_FETCH_AND_ADD
        }
        Verb::Bind(binding) => {
            // SAFETY: the caller's promise.
            let Binding { window, region, address, len, access } = unsafe { binding.read() };
            let bind_info = ibv_mw_bind_info {
                mr: ptr::with_exposed_provenance_mut(region.0),
                addr: address,
                length: len,
                mw_access_flags: remote_rights(access).0,
            };
            let mw = ptr::with_exposed_provenance_mut::<ibv_mw>(window.handle.0);
            // SAFETY: the window lasts as long as its queue pair. Providers name it by this key, and
            // leave it to the program to keep that up to date.
            unsafe { (*mw).rkey = window.key.get() };
            link.bind_mw_tso_union.bind_mw =
                bind_mw_t { mw, rkey: window.next_key().get(), bind_info };
            IBV_WR_BIND_MW
        }
        Verb::Invalidate(key) => {
            link.imm_data_invalidated_rkey_union.invalidated_rkey = key.get();
            IBV_WR_LOCAL_INV
        }
    };
}

impl Chain<ibv_recv_wr> {
    /// `post` is `ibv_post_recv` or `ibv_post_srq_recv`, bound to its queue.
    #[inline]
    pub fn post_receives(
        &mut self,
        requests: &[ReceiveRequest],
        mut post: impl FnMut(*mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
    ) -> Result<(), Refused> {
        let fill = |link: &mut ibv_recv_wr, request: &ReceiveRequest| {
            link.wr_id = request.id.0;
            link.sg_list = ptr::from_ref(&request.sge).cast_mut().cast();
        };
        for (index, chain) in requests.chunks(LONGEST_RECEIVE_CHAIN).enumerate() {
            self.post(chain, fill, &mut post).map_err(|Refused { posted, cause }| Refused {
                posted: posted.map(|posted| index * LONGEST_RECEIVE_CHAIN + posted),
                cause,
            })?;
        }
        Ok(())
    }
}

/// # Safety
/// `queue_pair` is live, and the terms of `Driver::post_scatter` hold.
#[inline]
pub(super) unsafe fn post_scatter(
    queue_pair: *mut ibv_qp,
    id: WorkId,
    sges: &[Sge],
) -> io::Result<()> {
    let mut request = ibv_recv_wr {
        wr_id: id.0,
        next: null_mut(),
        sg_list: sges.as_ptr().cast_mut().cast(),
        num_sge: sges.len() as c_int,
    };
    // SAFETY: the caller's promise. Providers only read the request and its SGEs.
    check(unsafe { ibv_post_recv(queue_pair, &mut request, &mut null_mut()) })
}
