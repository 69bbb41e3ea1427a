//! The optional verbs: thread domains with their completion queues, and ECE.

use crate::{
    abi::{Context, Cq, CqAttr, Ece, ParentAttr, Pd, Qp, Td, extended},
    completion::ibv_create_cq,
    handle::Handle,
    profile::Profile,
    world::{Outcome, Report, World, call, destroy, ensure, lock},
};
use std::mem::MaybeUninit;

const WORDS: usize = extended::ALLOC_PARENT_DOMAIN;

/// What precedes the context of a card with thread domains.
pub fn operations() -> [usize; WORDS] {
    let functions: [(usize, *const ()); 4] = [
        (extended::ALLOC_PARENT_DOMAIN, alloc_parent_domain as _),
        (extended::DEALLOC_TD, dealloc_td as _),
        (extended::ALLOC_TD, alloc_td as _),
        (extended::CREATE_CQ, create_cq as _),
    ];
    let mut words = [0; WORDS];
    for (place, function) in functions {
        words[WORDS - place] = function.expose_provenance();
    }
    words[WORDS - extended::SIZE] = size_of_val(&words) + size_of::<Context>();
    words
}

extern "C" fn alloc_td(context: Handle<Context>, _wish: usize) -> Handle<Td> {
    call(c"ibv_alloc_td", |world| {
        world.working_card(context)?;
        let handle = Handle::new(Td { context });
        world.thread_domains.insert(handle, ());
        Ok(handle)
    })
    .or_value(Handle::NULL)
}

extern "C" fn dealloc_td(handle: Handle<Td>) -> i32 {
    destroy(c"ibv_dealloc_td", handle, |world| {
        let in_use = world.parents.values().any(|parent| parent.td == handle);
        world.check_unused(in_use, handle.read().context, "the thread domain")?;
        world.thread_domains.take(handle);
        Ok(())
    })
    .or_errno()
}

extern "C" fn alloc_parent_domain(context: Handle<Context>, wish: &ParentAttr) -> Handle<Pd> {
    call(c"ibv_alloc_parent_domain", |world| {
        world.working_card(context)?;
        let is_live = world.thread_domains.contains_key(&wish.td);
        ensure(is_live && world.domains[wish.pd] == context && wish.comp_mask == 0, libc::EINVAL)?;
        let handle = Handle::new(Pd { context, handle: 0 });
        world.parents.insert(handle, *wish);
        Ok(handle)
    })
    .or_value(Handle::NULL)
}

extern "C" fn create_cq(context: Handle<Context>, wish: &CqAttr) -> Handle<Cq> {
    const FLAGS_AND_DOMAIN: u32 = 3;
    const SINGLE_THREADED: u32 = 1;
    let CqAttr { cqe, cq_context, channel, comp_vector, parent_domain, .. } = *wish;
    let is_known = (wish.comp_mask, wish.flags) == (FLAGS_AND_DOMAIN, SINGLE_THREADED)
        && lock().parents.contains_key(&parent_domain);
    let created = ensure(is_known, libc::EINVAL)
        .map(|()| ibv_create_cq(context, cqe, cq_context, channel, comp_vector as i32));
    let handle = created.or_value(Handle::NULL);
    if !handle.is_null() {
        lock().completion_queues[handle].parent = parent_domain;
    }
    handle
}

/// These calls stay within the provider, so no fault is planned for them.
fn infallibly(body: impl FnOnce(&mut World) -> Outcome) -> Outcome {
    body(&mut lock())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_ece(handle: Handle<Qp>, out: &mut MaybeUninit<Ece>) -> i32 {
    infallibly(|world| {
        let queue = &world.queue_pairs[handle];
        let offered = queue.profile().ece.ok_or(libc::EOPNOTSUPP)?;
        let options = queue.ece.unwrap_or(offered);
        out.write(Ece { vendor_id: queue.profile().vendor, options, comp_mask: 0 });
        Ok(())
    })
    .or_errno()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_set_ece(handle: Handle<Qp>, wish: &Ece) -> i32 {
    infallibly(|world| {
        let queue = &mut world.queue_pairs[handle];
        let &Profile { ece, vendor, .. } = queue.profile();
        let offered = ece.ok_or(libc::EOPNOTSUPP)?;
        ensure(wish.vendor_id == vendor && wish.comp_mask == 0, libc::EINVAL)?;
        queue.ece = Some(wish.options & offered);
        Ok(())
    })
    .or_errno()
}
