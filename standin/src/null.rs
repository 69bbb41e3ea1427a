//! The null card's data path: work completes as it is posted, and no byte moves.
//!
//! It takes no lock, so a completion queue and its queue pairs are for one thread at a time.

use crate::{
    abi::{Cq, Qp, RecvWr, SendWr, Srq, Wc, completed, send_flag, transport},
    address::GRH_LEN,
    control::Counters,
    handle::{Handle, Tailed},
    world::lock,
};

/// The length of each message that arrives, if its buffer has the room.
const MESSAGE_LEN: u32 = 64;

#[derive(Default)]
pub struct Completions {
    entries: Vec<Success>,
    /// How many of `entries` have been polled.
    polled: usize,
    armed: bool,
}

struct Success {
    wr_id: u64,
    opcode: u32,
    byte_len: u32,
    qp_num: u32,
}

/// # Safety
/// `handle` is a completion queue that nothing else uses meanwhile.
unsafe fn completions<'a>(handle: Handle<Cq>) -> &'a mut Completions {
    // SAFETY: every completion queue is made with this tail.
    unsafe { &mut (*handle.as_ptr().cast::<Tailed<Cq, Completions>>()).tail }
}

/// # Safety
/// As for [`completions`].
pub unsafe fn delete_completions(handle: Handle<Cq>, queue_number: u32) {
    // SAFETY: the caller's promise.
    let queue = unsafe { completions(handle) };
    queue.entries.drain(..std::mem::take(&mut queue.polled));
    queue.entries.retain(|entry| entry.qp_num != queue_number);
}

#[cold]
fn notify(handle: Handle<Cq>, queue: &mut Completions) {
    if queue.polled < queue.entries.len() {
        queue.armed = false;
        lock().notify(handle);
    }
}

pub unsafe extern "C" fn send(handle: Handle<Qp>, mut next: *const SendWr, _refused: usize) -> i32 {
    // SAFETY: the contract of `ibv_post_send`, and the module's.
    unsafe {
        let &Qp { send_cq, qp_num, .. } = &*handle.as_ptr();
        let queue = completions(send_cq);
        let mut messages = 0;
        while let Some(request) = next.as_ref() {
            if request.send_flags & send_flag::SIGNALED != 0 {
                queue.entries.push(Success {
                    wr_id: request.wr_id,
                    opcode: completed::SEND,
                    byte_len: 0,
                    qp_num,
                });
            }
            messages += 1;
            next = request.next;
        }
        Counters::of(handle).ring(messages);
        if queue.armed {
            notify(send_cq, queue);
        }
    }
    0
}

pub unsafe extern "C" fn receive(
    handle: Handle<Qp>,
    mut next: *const RecvWr,
    _refused: usize,
) -> i32 {
    // SAFETY: the contract of `ibv_post_recv`, and the module's.
    unsafe {
        let &Qp { recv_cq, qp_num, qp_type, .. } = &*handle.as_ptr();
        let queue = completions(recv_cq);
        let len = MESSAGE_LEN + if qp_type == transport::UD { GRH_LEN as u32 } else { 0 };
        while let Some(request) = next.as_ref() {
            let byte_len =
                if request.num_sge == 0 { 0 } else { len.min((*request.sg_list).length) };
            queue.entries.push(Success {
                wr_id: request.wr_id,
                opcode: completed::RECEIVE,
                byte_len,
                qp_num,
            });
            next = request.next;
        }
        if queue.armed {
            notify(recv_cq, queue);
        }
    }
    0
}

/// Completes the receives on one of the shared queue's queue pairs. With none, it refuses them.
pub unsafe extern "C" fn receive_shared(
    handle: Handle<Srq>,
    first: *const RecvWr,
    refused: *mut *const RecvWr,
) -> i32 {
    let users = lock().queue_pairs.select(|queue| queue.shared == handle);
    // SAFETY: the contract of `ibv_post_srq_recv`, and the module's.
    unsafe {
        refused.write(first);
        users.first().map_or(libc::EOPNOTSUPP, |&user| receive(user, first, 0))
    }
}

pub unsafe extern "C" fn poll(handle: Handle<Cq>, room: i32, out: *mut Wc) -> i32 {
    // SAFETY: the module's contract.
    let queue = unsafe { completions(handle) };
    let waiting = &queue.entries[queue.polled..];
    let count = waiting.len().min(room as usize);
    if count == 0 {
        return 0;
    }
    for (index, &Success { wr_id, opcode, byte_len, qp_num }) in waiting[..count].iter().enumerate()
    {
        // SAFETY: the caller has room for `room` completions.
        unsafe { out.add(index).write(Wc { wr_id, opcode, byte_len, qp_num, ..Wc::default() }) };
    }
    queue.polled += count;
    if queue.polled == queue.entries.len() {
        queue.entries.clear();
        queue.polled = 0;
    } else if queue.polled > 8 * (queue.entries.len() - queue.polled) {
        queue.entries.drain(..std::mem::take(&mut queue.polled));
    }
    count as i32
}

pub unsafe extern "C" fn arm(handle: Handle<Cq>, _solicited_only: i32) -> i32 {
    // SAFETY: the module's contract.
    unsafe { completions(handle) }.armed = true;
    0
}
