//! A queue pair's state machine, with the attributes that each step needs and allows.

use crate::{
    abi::{
        Qp, QpAttr,
        mask::*,
        state::{ERR, INIT, RESET, RTR, RTS},
        transport::{RC, UC, UD},
    },
    address::{Destination, Route},
    handle::Handle,
    port::Port,
    queue::QueuePair,
    rules::{Rule, require},
    world::{Outcome, Report, World, call, ensure},
};

/// The required and the optional attributes of a step, if there is such a step.
fn masks(transport: u32, from: u32, to: u32) -> Option<(u32, u32)> {
    const PATH: u32 = AV | PATH_MTU | DEST_QPN | RQ_PSN;
    const RETRIES: u32 = TIMEOUT | RETRY_CNT | RNR_RETRY;
    let rights = if transport == UD { QKEY } else { ACCESS_FLAGS };
    let running = CUR_STATE | rights | if transport == RC { MIN_RNR_TIMER } else { 0 };
    Some(match (from, to, transport) {
        (_, RESET, _) | (INIT.., ERR, _) => (0, 0),
        (RESET, INIT, _) => (PKEY_INDEX | PORT | rights, 0),
        (INIT, INIT, _) => (0, PKEY_INDEX | PORT | rights),
        (INIT, RTR, RC) => (PATH | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER, PKEY_INDEX | rights),
        (INIT, RTR, UC) => (PATH, PKEY_INDEX | rights),
        (INIT, RTR, _) => (0, PKEY_INDEX | rights),
        (RTR, RTS, RC) => (SQ_PSN | RETRIES | MAX_QP_RD_ATOMIC, running),
        (RTR, RTS, _) => (SQ_PSN, running),
        (RTS, RTS, _) => (0, running),
        _ => return None,
    })
}

/// The queue pair's attributes with those that `mask` picks from `given`.
fn merged(queue: &QueuePair, given: &QpAttr, mask: u32) -> QpAttr {
    let mut attributes = queue.attributes;
    macro_rules! take {
        ($($bit:ident: $field:ident $(in $range:expr)?;)*) => {$(
            if mask & $bit != 0 {
                $(require!(
                    $range.contains(&given.$field),
                    Rule::TransitionAttributes,
                    "{} is {}, outside {:?}", stringify!($field), given.$field, $range
                );)?
                attributes.$field = given.$field;
            }
        )*};
    }
    let reads = queue.profile().max_reads;
    take! {
        ACCESS_FLAGS: qp_access_flags in 0..16;
        PKEY_INDEX: pkey_index;
        PORT: port_num;
        QKEY: qkey;
        AV: ah_attr;
        PATH_MTU: path_mtu in 1..=5;
        TIMEOUT: timeout in 0..32;
        RETRY_CNT: retry_cnt in 0..8;
        RNR_RETRY: rnr_retry in 0..8;
        MIN_RNR_TIMER: min_rnr_timer in 0..32;
        RQ_PSN: rq_psn in 0..1 << 24;
        SQ_PSN: sq_psn in 0..1 << 24;
        DEST_QPN: dest_qp_num in 0..1 << 24;
        MAX_QP_RD_ATOMIC: max_rd_atomic in 0..=reads;
        MAX_DEST_RD_ATOMIC: max_dest_rd_atomic in 0..=reads;
    }
    attributes
}

fn advance(queue: &mut QueuePair, to: u32, given: &QpAttr, mask: u32) -> Outcome {
    let attributes = QpAttr { qp_state: to, ..merged(queue, given, mask) };
    let port = Port::new(queue.card, attributes.port_num).ok_or(libc::EINVAL)?;
    let has_pkey = usize::from(attributes.pkey_index) < port.pkeys().len();
    ensure(has_pkey || queue.profile().is_iwarp(), libc::EINVAL)?;
    if mask & AV != 0 {
        let route = Route::new(queue.card, attributes.ah_attr)?;
        require!(route.from == port, Rule::Addressing, "the route leaves by another port");
        let carried = match route.to {
            Destination::Port(peer) => port.mtu().min(peer.mtu()),
            _ => port.mtu(),
        };
        require!(attributes.path_mtu <= carried, Rule::Mtu, "the path MTU is above a port's");
        queue.route = Some(route);
    }
    queue.attributes = attributes;
    Ok(())
}

impl World {
    /// Moves a queue pair to the error state. Its requests are flushed a little later.
    pub fn stop(&mut self, handle: Handle<Qp>) {
        let queue = &mut self.queue_pairs[handle];
        if queue.state() != ERR {
            queue.attributes.qp_state = ERR;
            queue.owes_last_event = !queue.shared.is_null();
            self.schedule(handle);
            self.close_stream(handle);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(handle: Handle<Qp>, given: &QpAttr, mask: u32) -> i32 {
    call(c"ibv_modify_qp", |world| {
        world.working_card(handle.read().context)?;
        let queue = &mut world.queue_pairs[handle];
        let from = queue.state();
        let to = if mask & STATE != 0 { given.qp_state } else { from };
        let profile = queue.profile();
        if to == RESET && !profile.resets {
            // It neither forgets its requests nor deletes their completions.
            world.stop(handle);
            return Ok(());
        } else if profile.is_iwarp() {
            // Only the connection manager takes it further than INIT.
            match (from, to) {
                (_, ERR) => world.stop(handle),
                (RESET | INIT, INIT) => advance(queue, to, given, mask)?,
                // siw and eRDMA say nothing of a step that they do not take.
                _ => {}
            }
            return Ok(());
        }
        // The card may have stopped the queue pair meanwhile, so a wrong step breaks no rule.
        let (required, optional) = masks(queue.transport, from, to).ok_or(libc::EINVAL)?;
        let (missing, extra) = (required & !mask, mask & !(STATE | required | optional));
        require!(
            missing | extra == 0,
            Rule::TransitionAttributes,
            "from state {from} to {to}, the mask lacks {missing:#x} and has {extra:#x} too much"
        );
        match to {
            ERR => world.stop(handle),
            RESET => {
                queue.attributes = QpAttr::default();
                (queue.route, queue.established, queue.owes_last_event) = (None, false, false);
                queue.ece = None;
                world.forget_requests(handle);
            }
            _ => advance(queue, to, given, mask)?,
        }
        handle.update(|public| public.state = to);
        Ok(())
    })
    .or_errno()
}
