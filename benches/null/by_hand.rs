//! The same work as a C programmer would write it: raw handles, requests linked once, a free list.

use crate::{BATCH, PAYLOAD, library, sys::*};
use std::{hint::black_box, mem::zeroed, ptr::null_mut};
use verbline::{
    Result,
    queue::{QueuePair, Rc},
};

/// The library's default depth.
const DEPTH: usize = 256;

type Slot = [u8; PAYLOAD.len()];

/// A queue pair that the library made and does not use, and registered slots for it.
struct Raw {
    queue: *mut ibv_qp,
    completions: *mut ibv_cq,
    region: *mut ibv_mr,
    free: Vec<u64>,
    _slots: Vec<Slot>,
    _pair: QueuePair<Rc>,
}

impl Raw {
    fn new(pair: QueuePair<Rc>) -> Self {
        let (handles, mut slots) = (pair.raw().unwrap(), vec![PAYLOAD; DEPTH]);
        let domain = pair.device().raw().unwrap().protection_domain.as_ptr().cast();
        let first = slots.as_mut_ptr();
        // SAFETY: the domain is live, and the slots outlive the region.
        let region = unsafe { ibv_reg_mr(domain, first.cast(), size_of::<[Slot; DEPTH]>(), 1) };
        assert!(!region.is_null());
        Self {
            queue: handles.queue_pair.as_ptr().cast(),
            completions: handles.send_completions.as_ptr().cast(),
            region,
            free: (0..DEPTH).map(|index| first.wrapping_add(index) as u64).collect(),
            _slots: slots,
            _pair: pair,
        }
    }

    fn blank_sge(&self) -> ibv_sge {
        // SAFETY: the region is live.
        ibv_sge { addr: 0, length: PAYLOAD.len() as u32, lkey: unsafe { (*self.region).lkey } }
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        // SAFETY: the region is live, and the null device holds no request.
        unsafe { ibv_dereg_mr(self.region) };
    }
}

/// A device whose poller nothing drives, so that it takes no completion away.
fn unused_pair() -> Result<QueuePair<Rc>> {
    library::connected(verbline::Device::builder().name("standin0").hosted().open()?.queue_pair())
}

pub fn send<const CHAIN: usize>(count: usize) -> Result<()> {
    unused_pair().map(|pair| send_on::<CHAIN>(&mut Raw::new(pair), count))
}

pub fn send_on_two_threads(count: usize) -> Result<()> {
    crate::on_two_threads(count, |shares| {
        let mut raw = Raw::new(unused_pair()?);
        shares.for_each(|share| send_on::<BATCH>(&mut raw, share));
        Ok(())
    })
}

/// Inline sends in chains, of which only the last is signalled.
fn send_on<const CHAIN: usize>(raw: &mut Raw, count: usize) {
    let mut sges = [raw.blank_sge(); CHAIN];
    // SAFETY: zeros are valid for the C structs; the links stay within the two arrays; each address
    // is of a slot that was free; and the handles are live.
    unsafe {
        let (mut requests, mut completion): ([ibv_send_wr; CHAIN], ibv_wc) = zeroed();
        let (requests, sges) = (requests.as_mut_ptr(), sges.as_mut_ptr());
        for index in 0..CHAIN {
            let (request, is_last) = (&mut *requests.add(index), index + 1 == CHAIN);
            request.next = if is_last { null_mut() } else { requests.add(index + 1) };
            (request.sg_list, request.num_sge) = (sges.add(index), 1);
            request.opcode = ibv_wr_opcode::IBV_WR_SEND;
            request.send_flags = ibv_send_flags::IBV_SEND_INLINE.0;
        }
        (*requests.add(CHAIN - 1)).send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        for _ in 0..count / CHAIN {
            for index in 0..CHAIN {
                let slot = raw.free.pop().unwrap();
                (slot as *mut Slot).write(PAYLOAD);
                (*sges.add(index)).addr = slot;
                (*requests.add(index)).wr_id = slot;
            }
            assert_eq!(ibv_post_send(raw.queue, requests, &mut null_mut()), 0);
            while ibv_poll_cq(raw.completions, 1, &mut completion) == 0 {}
            assert_eq!(completion.status, ibv_wc_status::IBV_WC_SUCCESS);
            raw.free.extend((0..CHAIN).map(|index| (*sges.add(index)).addr));
        }
    }
}

/// Keeps the queue full: polls a batch, looks at each message, frees it, and reposts in a chain.
pub fn receive(count: usize) -> Result<()> {
    let mut raw = Raw::new(unused_pair()?);
    let mut sges = [raw.blank_sge(); BATCH];
    // SAFETY: as in `send_on`.
    unsafe {
        let (mut requests, mut completions): ([ibv_recv_wr; BATCH], [ibv_wc; BATCH]) = zeroed();
        let (requests, sges) = (requests.as_mut_ptr(), sges.as_mut_ptr());
        for index in 0..BATCH {
            let next = if index + 1 == BATCH { null_mut() } else { requests.add(index + 1) };
            *requests.add(index) =
                ibv_recv_wr { wr_id: 0, next, sg_list: sges.add(index), num_sge: 1 };
        }
        let mut received = 0;
        while received < count {
            while raw.free.len() >= BATCH {
                for index in 0..BATCH {
                    let slot = raw.free.pop().unwrap();
                    (*sges.add(index)).addr = slot;
                    (*requests.add(index)).wr_id = slot;
                }
                assert_eq!(ibv_post_recv(raw.queue, requests, &mut null_mut()), 0);
            }
            let polled = ibv_poll_cq(raw.completions, BATCH as i32, completions.as_mut_ptr());
            for completion in &completions[..polled as usize] {
                assert_eq!(completion.status, ibv_wc_status::IBV_WC_SUCCESS);
                black_box(std::slice::from_raw_parts(
                    completion.wr_id as *const u8,
                    completion.byte_len as usize,
                ));
                raw.free.push(completion.wr_id);
            }
            received += polled as usize;
        }
    }
    Ok(())
}

pub fn allocate(count: usize) -> Result<()> {
    (0..count).for_each(|_| drop(black_box(Vec::<u8>::with_capacity(black_box(PAYLOAD.len())))));
    Ok(())
}
