//! Buffers that do not come from the pool: those of `--mr_per_qp` and `--mmap`.

use crate::{payload::Payloads, session::Session};
use anyhow::{Context, Result, ensure};
use memmap2::{MmapMut, MmapOptions};
use std::{cell::RefCell, fs::File, path::Path};
use verbline::{
    Error,
    memory::{Buffer, Pool},
};

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

/// What buffers are for. A file has the sources first, and the targets after them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Source,
    Target,
}

/// Where one lane's READs or atomics land.
pub struct Targets {
    pool: Pool,
    size: usize,
    /// Those of its own that are not under way. Without any, the pool serves.
    spare: Option<RefCell<Vec<Buffer>>>,
}

impl Targets {
    /// An empty buffer.
    #[inline]
    pub async fn take(&self) -> Result<Buffer> {
        match &self.spare {
            None => Ok(self.pool.alloc(self.size).await?),
            Some(spare) => spare.borrow_mut().pop().context("all of a lane's buffers are in use"),
        }
    }

    #[inline]
    pub fn put_back(&self, mut buffer: Buffer) {
        if let Some(spare) = &self.spare {
            buffer.clear();
            spare.borrow_mut().push(buffer);
        }
    }
}

impl Session<'_> {
    /// `count` empty buffers of `size` bytes for one lane, or `None` if the pool serves.
    pub fn own_buffers(
        &self,
        purpose: Use,
        size: usize,
        count: usize,
    ) -> Result<Option<Vec<Buffer>>> {
        let (memory, size) = (&self.settings.flags.memory, size.max(1));
        let register = |map: MmapMut| self.device.pool().register(map).map_err(Error::from);
        let mut buffers = Vec::new();
        if let Some(path) = &memory.mmap {
            let skipped =
                if purpose == Use::Target { size.next_multiple_of(self.control.page) } else { 0 };
            let offset = memory.mmap_offset.saturating_add(skipped as u64);
            // As in perftest, all buffers lie on the same bytes, so that a small device will do.
            for _ in 0..count {
                let map = map_file(path, offset, size).and_then(|map| Ok(register(map)?));
                buffers
                    .push(map.with_context(|| format!("--mmap: cannot use {}", path.display()))?);
            }
        } else if memory.mr_per_qp {
            let stride = size.next_multiple_of(CACHE_LINE);
            let mut region = register(map_anonymous(stride * count, memory.use_hugepages)?)?;
            buffers.extend((0..count).map(|_| region.split_to(stride).split_to(size)));
        } else {
            return Ok(None);
        }
        buffers.iter_mut().for_each(Buffer::clear);
        Ok(Some(buffers))
    }

    /// For each lane, room for `depth` requests of `size` bytes.
    pub fn targets(&self, size: usize, depth: usize) -> Result<Vec<Targets>> {
        let (settings, pool) = (self.settings, self.device.pool());
        let depth = if settings.is_latency() { 1 } else { depth };
        if settings.sends() && !settings.has_own_memory() {
            // The pool grows now, and not while the clock runs.
            pool.try_alloc_batch(size, depth * settings.lanes(), &mut Vec::new())?;
        }
        let lanes = (0..settings.lanes()).map(|_| {
            let spare =
                if settings.sends() { self.own_buffers(Use::Target, size, depth)? } else { None };
            Ok(Targets { pool: pool.clone(), size, spare: spare.map(RefCell::new) })
        });
        lanes.collect()
    }

    /// The messages of `size` bytes that the lanes send.
    pub async fn payloads(&self, size: usize) -> Result<Payloads> {
        let mut payloads =
            Payloads::new(self.device.pool(), size, self.settings.flags.verify).await?;
        if self.settings.sends() && !payloads.are_verified() {
            let sources =
                (0..self.settings.lanes()).map(|_| self.own_buffers(Use::Source, size, 1));
            let sources = sources.collect::<Result<Option<Vec<_>>>>()?;
            sources.into_iter().for_each(|sources| payloads.move_to(sources.into_iter().flatten()));
        }
        Ok(payloads)
    }
}

fn map_anonymous(len: usize, is_huge: bool) -> Result<MmapMut> {
    if !is_huge {
        return MmapMut::map_anon(len).with_context(|| format!("cannot map {len} bytes"));
    }
    let len = len.next_multiple_of(HUGE_PAGE);
    MmapOptions::new().len(len).huge(Some(HUGE_PAGE.ilog2() as u8)).map_anon().with_context(|| {
        format!("--use_hugepages: cannot map {len} bytes of huge pages. Raise vm.nr_hugepages")
    })
}

#[allow(unsafe_code, reason = "no safe call maps a file")]
fn map_file(path: &Path, offset: u64, len: usize) -> Result<MmapMut> {
    let file = File::options().read(true).write(true).open(path)?;
    let (facts, needed) = (file.metadata()?, offset.saturating_add(len as u64));
    // Touching a page beyond the end would kill the process.
    ensure!(
        !facts.is_file() || facts.len() >= needed,
        "it has {} bytes and needs {needed}",
        facts.len()
    );
    // SAFETY: the user has given the file up for this run. Its bytes are filler that the device may
    // change at any time, and nothing is decided by them but through a window's atomic reads.
    Ok(unsafe { MmapOptions::new().offset(offset).len(len).map_mut(&file) }?)
}
