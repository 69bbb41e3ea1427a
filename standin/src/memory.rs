//! Protection domains, registered memory, and the card's access to it.

use crate::{
    abi::{Context, Mr, Pd, Sge, access},
    handle::Handle,
    rules::{Rule, require},
    world::{Outcome, Report, World, call, destroy, ensure, errno},
};
use std::{fs, ptr};

pub struct Region {
    domain: Handle<Pd>,
    start: u64,
    len: u64,
    pub rights: u32,
    /// Where a dma-buf is mapped. Its `start` is only a name.
    mapping: Option<u64>,
}

impl World {
    /// `sge` with its address in this process, if its lkey opens all of it with `rights`.
    fn translate(&self, domain: Handle<Pd>, sge: Sge, rights: u32) -> Option<Sge> {
        let region = &self.regions[*self.keys.get(&sge.lkey)?];
        let offset = sge.addr.checked_sub(region.start)?;
        let opens = region.domain == domain
            && region.rights & rights == rights
            && offset.checked_add(sge.length.into())? <= region.len;
        opens.then(|| Sge { addr: region.mapping.unwrap_or(region.start) + offset, ..sge })
    }

    /// The memory of a request, if its keys open it. Deregistering cuts requests off from it.
    pub fn reach(&self, domain: Handle<Pd>, sges: &[Sge], rights: u32) -> Option<Buffers> {
        let translated = sges
            .iter()
            .filter(|sge| sge.length > 0)
            .map(|&sge| self.translate(domain, sge, rights));
        translated.collect::<Option<_>>().map(Buffers)
    }

    fn register(&mut self, region: Region) -> Outcome<Handle<Mr>> {
        let Region { domain, start, len, rights, .. } = region;
        let context = self.domains[domain];
        self.working_card(context)?;
        let changed_remotely = rights & (access::REMOTE_WRITE | access::REMOTE_ATOMIC) != 0;
        ensure(len > 0 && (!changed_remotely || rights & access::LOCAL_WRITE != 0), libc::EINVAL)?;
        ensure(region.is_mapped(), libc::EFAULT)?;
        self.keys_made += 1;
        let lkey = self.keys_made << 8;
        let handle = Handle::new(Mr {
            context,
            pd: domain,
            addr: start,
            length: len,
            handle: 0,
            lkey,
            rkey: lkey + 1,
        });
        self.keys.insert(lkey, handle);
        self.regions.insert(handle, region);
        Ok(handle)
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

    pub fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0[0].addr as usize)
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

fn page_size() -> u64 {
    // SAFETY: it takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

impl Region {
    /// The start of its first page, and the length from there.
    fn pages(&self) -> (*mut libc::c_void, usize) {
        let start = self.mapping.unwrap_or(self.start);
        let lead = start % page_size();
        (ptr::with_exposed_provenance_mut((start - lead) as usize), (lead + self.len) as usize)
    }

    fn is_mapped(&self) -> bool {
        let (start, len) = self.pages();
        // SAFETY: an asynchronous `msync` touches no memory, and only checks the range.
        unsafe { libc::msync(start, len, libc::MS_ASYNC) == 0 }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.mapping.is_some() {
            let (start, len) = self.pages();
            // SAFETY: the mapping is the region's own.
            unsafe { libc::munmap(start, len) };
        }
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
        if world.parents.contains_key(&domain) {
            let in_use = world.queue_pairs.values().any(|queue| queue.parent == domain)
                || world.shared_queues.values().any(|queue| queue.parent == domain)
                || world.completion_queues.values().any(|queue| queue.parent == domain);
            world.check_unused(in_use, domain.read().context, "the parent domain")?;
            world.parents.take(domain);
            return Ok(());
        }
        let in_use = world.parents.values().any(|parent| parent.pd == domain)
            || world.regions.values().any(|region| region.domain == domain)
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
        world.register(Region { domain, start, len, rights, mapping: None })
    })
    .or_value(Handle::NULL)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova2(
    domain: Handle<Pd>,
    start: u64,
    len: u64,
    iova: u64,
    rights: u32,
) -> Handle<Mr> {
    let is_ordered = rights & access::RELAXED_ORDERING == 0 || rights & access::REMOTE_WRITE == 0;
    require!(is_ordered, Rule::OrderedWindows, "rights {rights:#x}");
    ensure(iova == start, libc::EOPNOTSUPP)
        .map(|()| ibv_reg_mr(domain, start, len, rights))
        .or_value(Handle::NULL)
}

/// A memfd named `dma-buf` stands in for a dma-buf.
#[unsafe(no_mangle)]
extern "C" fn ibv_reg_dmabuf_mr(
    domain: Handle<Pd>,
    offset: u64,
    len: u64,
    start: u64,
    fd: i32,
    rights: u32,
) -> Handle<Mr> {
    call(c"ibv_reg_dmabuf_mr", |world| {
        let path = format!("/proc/self/fd/{fd}");
        let is_dmabuf = fs::read_link(&path)
            .is_ok_and(|name| name.to_string_lossy().starts_with("/memfd:dma-buf"));
        let fits = fs::metadata(&path).is_ok_and(|file| offset.saturating_add(len) <= file.len());
        let lead = offset % page_size();
        ensure(is_dmabuf && fits && start % page_size() == lead, libc::EINVAL)?;
        let (protection, first_page) = (libc::PROT_READ | libc::PROT_WRITE, (offset - lead) as _);
        // SAFETY: the kernel picks a free address.
        let pages = unsafe {
            libc::mmap(
                ptr::null_mut(),
                (lead + len) as usize,
                protection,
                libc::MAP_SHARED,
                fd,
                first_page,
            )
        };
        ensure(pages != libc::MAP_FAILED, errno())?;
        let mapping = Some(pages.expose_provenance() as u64 + lead);
        world.register(Region { domain, start, len, rights, mapping })
    })
    .or_value(Handle::NULL)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dereg_mr(region: Handle<Mr>) -> i32 {
    destroy(c"ibv_dereg_mr", region, |world| {
        const RULE: Rule = Rule::MemoryOutlivesRequest;
        let has_window = world.has_window(Handle::NULL, region);
        world.check_unused(has_window, region.read().context, "the region")?;
        let is_mapped = world.regions.take(region).is_mapped();
        let Mr { context, lkey, .. } = region.read();
        world.keys.remove(&lkey);
        require!(is_mapped, RULE, "memory was unmapped while it was registered");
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
