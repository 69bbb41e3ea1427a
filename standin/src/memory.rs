//! Protection domains, registered memory, and the card's access to it.

use crate::{
    abi::{Context, Mr, Pd, Sge, access},
    handle::Handle,
    rules::{Rule, require},
    world::{Report, World, call, destroy, ensure},
};
use std::ptr;

pub struct Region {
    domain: Handle<Pd>,
    start: u64,
    len: u64,
    rights: u32,
}

impl World {
    /// Whether the lkey of `sge` opens all of it, in `domain`, with `rights`.
    pub fn opens(&self, domain: Handle<Pd>, sge: Sge, rights: u32) -> bool {
        self.keys.get(&sge.lkey).map(|&region| &self.regions[region]).is_some_and(|region| {
            let offset = sge.addr.wrapping_sub(region.start);
            region.domain == domain
                && region.rights & rights == rights
                && offset.checked_add(sge.length.into()).is_some_and(|end| end <= region.len)
        })
    }

    /// The memory of a request, if its keys open it.
    pub fn reach(&self, domain: Handle<Pd>, sges: &[Sge], rights: u32) -> Option<Buffers> {
        sges.iter().all(|&sge| self.opens(domain, sge, rights)).then(|| {
            // SAFETY: it is registered. Deregistering cuts requests off from it.
            unsafe { Buffers::new(sges) }
        })
    }

    /// The memory that a peer names. An empty access needs no key.
    pub fn reach_remotely(
        &self,
        domain: Handle<Pd>,
        addr: u64,
        len: usize,
        rkey: u32,
        rights: u32,
    ) -> Option<Buffers> {
        let sge = Sge { addr, length: len as u32, lkey: rkey.wrapping_sub(1) };
        self.reach(domain, &[sge][..len.min(1)], rights)
    }
}

/// Memory that the card may touch.
#[derive(Clone)]
pub struct Buffers(Vec<Sge>);

impl Buffers {
    /// # Safety
    /// The memory is mapped whenever a method is called, and writable for [`Self::scatter`].
    pub unsafe fn new(sges: &[Sge]) -> Self {
        Self(sges.to_vec())
    }

    pub fn len(&self) -> usize {
        total_len(&self.0)
    }

    pub fn uses(&self, lkey: u32) -> bool {
        self.0.iter().any(|sge| sge.lkey == lkey)
    }

    pub fn gather(&self) -> Vec<u8> {
        self.read(usize::MAX)
    }

    /// The first bytes of each buffer, which change if it is reused.
    pub fn sample(&self) -> Vec<u8> {
        self.read(64)
    }

    fn read(&self, most_of_each: usize) -> Vec<u8> {
        let mut bytes = Vec::<u8>::new();
        for sge in &self.0 {
            let len = most_of_each.min(sge.length as usize);
            bytes.reserve(len);
            // SAFETY: the source is mapped, as `new` demands, and the room was just reserved.
            unsafe {
                let source = ptr::with_exposed_provenance(sge.addr as usize);
                bytes.as_mut_ptr().add(bytes.len()).copy_from(source, len);
                bytes.set_len(bytes.len() + len);
            }
        }
        bytes
    }

    pub fn scatter(&self, mut bytes: &[u8]) {
        for sge in &self.0 {
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(sge.length as usize));
            let target = ptr::with_exposed_provenance_mut::<u8>(sge.addr as usize);
            // SAFETY: the target is writable, as `new` demands, and no shorter than the part.
            unsafe { target.copy_from(part.as_ptr(), part.len()) };
        }
    }
}

pub fn total_len(sges: &[Sge]) -> usize {
    sges.iter().map(|sge| sge.length as usize).sum()
}

fn is_mapped(start: u64, len: u64) -> bool {
    // SAFETY: neither call touches memory: an asynchronous `msync` only checks the range.
    unsafe {
        let lead = start % libc::sysconf(libc::_SC_PAGESIZE) as u64;
        let page = ptr::without_provenance_mut((start - lead) as usize);
        libc::msync(page, (lead + len) as usize, libc::MS_ASYNC) == 0
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: Handle<Context>) -> Handle<Pd> {
    call(c"ibv_alloc_pd", |world| {
        world.working_card(context)?;
        let domain = Handle::new(Pd { context, handle: 0 });
        world.domains.insert(domain, context);
        Ok(domain)
    })
    .or_value(Handle::NULL)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(domain: Handle<Pd>) -> i32 {
    destroy(c"ibv_dealloc_pd", domain, |world| {
        let in_use = world.regions.values().any(|region| region.domain == domain)
            || world.routes.values().any(|&(owner, _)| owner == domain)
            || world.queue_pairs.values().any(|queue| queue.domain == domain)
            || world.shared_queues.keys().any(|queue| queue.read().pd == domain);
        world.check_unused(in_use, domain.read().context, "the protection domain")?;
        let context = world.domains.take(domain);
        world.destroyed(context)
    })
    .or_errno()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr(domain: Handle<Pd>, start: u64, len: u64, rights: u32) -> Handle<Mr> {
    call(c"ibv_reg_mr", |world| {
        let context = world.domains[domain];
        world.working_card(context)?;
        let changed_remotely = rights & (access::REMOTE_WRITE | access::REMOTE_ATOMIC) != 0;
        ensure(len > 0 && (!changed_remotely || rights & access::LOCAL_WRITE != 0), libc::EINVAL)?;
        ensure(is_mapped(start, len), libc::EFAULT)?;
        world.keys_made += 1;
        let lkey = world.keys_made << 8;
        let region = Handle::new(Mr {
            context,
            pd: domain,
            addr: start,
            length: len,
            handle: 0,
            lkey,
            rkey: lkey + 1,
        });
        world.keys.insert(lkey, region);
        world.regions.insert(region, Region { domain, start, len, rights });
        Ok(region)
    })
    .or_value(Handle::NULL)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dereg_mr(region: Handle<Mr>) -> i32 {
    destroy(c"ibv_dereg_mr", region, |world| {
        const RULE: Rule = Rule::MemoryOutlivesRequest;
        let Region { start, len, .. } = world.regions.take(region);
        let Mr { context, lkey, .. } = region.read();
        world.keys.remove(&lkey);
        require!(is_mapped(start, len), RULE, "memory was unmapped while it was registered");
        let excused = world.working_card(context).is_err() || world.faults.excuses(context);
        require!(
            world.cut_off(lkey) == 0 || excused,
            RULE,
            "memory was deregistered under an outstanding request"
        );
        world.destroyed(context)
    })
    .or_errno()
}
