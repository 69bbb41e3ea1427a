//! Tells a provider that the poller's lock guards some queues, so that it drops locks of its own.

use super::{
    context::Context,
    handle::{Owned, Plain},
    sys::*,
};

/// Dropped in this order.
pub(super) struct ThreadDomain {
    /// It stands for the protection domain, and has the same keys.
    pub parent: Owned<ibv_pd>,
    _domain: Owned<ibv_td>,
}

impl ThreadDomain {
    /// `None` if the card has none, or no more. The caller drops it before `context`.
    pub fn new(context: &Context) -> Option<Self> {
        let card = context.handle.as_ptr();
        // SAFETY: the context and the protection domain are live, and both objects are new.
        unsafe {
            let domain =
                Owned::new(ibv_alloc_td(card, &mut ibv_td_init_attr { comp_mask: 0 })).ok()?;
            let (pd, td) = (context.domain.as_ptr(), domain.as_ptr());
            let mut wish = ibv_parent_domain_init_attr { pd, td, ..Plain::zeroed() };
            let parent = Owned::new(ibv_alloc_parent_domain(card, &mut wish)).ok()?;
            Some(Self { parent, _domain: domain })
        }
    }

    /// A completion queue that takes no lock, if the card makes one.
    ///
    /// # Safety
    /// This and the channel outlive the queue.
    pub unsafe fn create_cq(&self, wish: ibv_cq_init_attr_ex) -> Option<Owned<ibv_cq>> {
        use ibv_cq_init_attr_mask as Mask;
        let mut wish = ibv_cq_init_attr_ex {
            comp_mask: (Mask::IBV_CQ_INIT_ATTR_MASK_FLAGS | Mask::IBV_CQ_INIT_ATTR_MASK_PD).0,
            flags: ibv_create_cq_attr_flags::IBV_CREATE_CQ_ATTR_SINGLE_THREADED.0,
            parent_domain: self.parent.as_ptr(),
            ..wish
        };
        // SAFETY: the caller's promise. An extended queue begins with a plain one.
        unsafe { Owned::new(ibv_create_cq_ex((*wish.parent_domain).context, &mut wish).cast()) }
            .ok()
    }
}
