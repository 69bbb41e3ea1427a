//! Memory windows of type 2B: each opens a range of a region to the peer of one queue pair.

use crate::{
    abi::{BindMw, Mr, Mw, Pd, Qp, Sge, access, status},
    handle::Handle,
    memory::Buffers,
    profile::CARDS,
    rules::{Rule, require},
    wire::Setback,
    world::{Report, World, call, destroy, ensure},
};

/// Set in the key of a window, and in no region's.
const IS_WINDOW: u32 = 1 << 31;
const TYPE_2: u32 = 2;

pub struct Window {
    domain: Handle<Pd>,
    key: u32,
    bound: Option<(Handle<Qp>, BindMw)>,
}

impl World {
    /// Whether a window is bound to this queue pair, or to this region.
    pub fn has_window(&self, queue: Handle<Qp>, region: Handle<Mr>) -> bool {
        let mut bound = self.windows.values().filter_map(|window| window.bound);
        bound.any(|(to, bind)| to == queue || bind.bind_info.mr == region)
    }

    pub fn bind(&mut self, queue: Handle<Qp>, bind: BindMw) -> Result<(), Setback> {
        let (window, info) = (&self.windows[bind.mw], bind.bind_info);
        let region = info.mr.read();
        let writes = info.mw_access_flags & access::REMOTE_WRITE != 0;
        let rights = access::MW_BIND | if writes { access::LOCAL_WRITE } else { 0 };
        let is_fit = window.bound.is_none()
            && window.key == bind.mw.read().rkey
            && window.key >> 8 == bind.rkey >> 8
            && (window.domain, region.pd) == (self.queue_pairs[queue].domain, window.domain)
            && self.regions[info.mr].rights & rights == rights
            && (1..=1 << 31).contains(&info.length)
            && info.addr >= region.addr
            && info.addr + info.length <= region.addr + region.length;
        require!(is_fit, Rule::WindowBinding, "{} bytes under key {:#x}", info.length, bind.rkey);
        let window = &mut self.windows[bind.mw];
        (window.key, window.bound) = (bind.rkey, Some((queue, bind)));
        Ok(())
    }

    pub fn invalidate(&mut self, queue: Handle<Qp>, key: u32) -> Result<(), Setback> {
        let is_it = |it: &&mut Window| it.key == key && it.bound.is_some_and(|to| to.0 == queue);
        let window = self.windows.values_mut().find(is_it);
        window.map(|window| window.bound = None).ok_or(Setback::Failed(status::LOCAL_PROTECTION))
    }

    /// The memory that the peer of `queue` names, by a window's key or by a region's.
    pub fn reach_through(
        &self,
        queue: Handle<Qp>,
        (addr, len): (u64, usize),
        rkey: u32,
        right: u32,
    ) -> Option<Buffers> {
        let domain = self.queue_pairs[queue].domain;
        if rkey & IS_WINDOW == 0 || len == 0 {
            return self.reach_remotely(domain, addr, len, rkey, right);
        }
        let (to, bind) = self.windows.values().find(|window| window.key == rkey)?.bound?;
        let info = bind.bind_info;
        let opens = to == queue
            && info.mw_access_flags & right != 0
            && addr.checked_sub(info.addr)? + len as u64 <= info.length;
        let sge = Sge { addr, length: len as u32, lkey: info.mr.read().lkey };
        opens.then(|| self.reach(domain, &[sge], 0))?
    }
}

pub extern "C" fn allocate(domain: Handle<Pd>, kind: u32) -> Handle<Mw> {
    call(c"ibv_alloc_mw", |world| {
        let context = world.domains[domain];
        ensure(CARDS[world.working_card(context)?].windows && kind == TYPE_2, libc::EOPNOTSUPP)?;
        world.keys_made += 1;
        let key = IS_WINDOW | world.keys_made << 8;
        let handle = Handle::new(Mw { context, pd: domain, rkey: key, handle: 0, type_: kind });
        world.windows.insert(handle, Window { domain, key, bound: None });
        Ok(handle)
    })
    .or_value(Handle::NULL)
}

pub extern "C" fn deallocate(window: Handle<Mw>) -> i32 {
    destroy(c"ibv_dealloc_mw", window, |world| {
        world.windows.take(window);
        world.destroyed(window.read().context)
    })
    .or_errno()
}
