//! Finds the cards, or the reason why there is none.

use super::sys::{ibv_device, ibv_free_device_list, ibv_get_device_list};
use super::{context::Context, handle::text};
use crate::{Error, ErrorKind, Result};
use std::{fs, io, path::Path, ptr::NonNull, sync::Arc};

/// libibverbs' list of devices.
pub(super) struct Cards {
    list: NonNull<*mut ibv_device>,
    count: usize,
}

impl Cards {
    /// Fails, saying what is missing, unless there is at least one.
    pub fn find() -> Result<Self> {
        let mut count = 0;
        // SAFETY: the call has no precondition.
        let Some(list) = NonNull::new(unsafe { ibv_get_device_list(&mut count) }) else {
            let cause = io::Error::last_os_error();
            return Err(match cause.raw_os_error() {
                // The answer when the library could not be loaded.
                Some(libc::EOPNOTSUPP) => absent(
                    "libibverbs.so.1 is not installed. Install rdma-core \
                     (on Debian and Ubuntu: libibverbs1, librdmacm1 and ibverbs-providers)",
                ),
                Some(libc::ENOSYS) => explain_absence(Path::new("/")),
                _ => Error::os("list the RDMA devices", cause),
            });
        };
        let cards = Self { list, count: count.try_into().unwrap_or(0) };
        if cards.count == 0 { Err(explain_absence(Path::new("/"))) } else { Ok(cards) }
    }

    /// Opens each card whose name is `wanted`.
    pub fn open(&self, wanted: impl Fn(&str) -> bool) -> Vec<Result<Arc<Context>>> {
        // SAFETY: the list has `count` entries.
        let devices = unsafe { std::slice::from_raw_parts(self.list.as_ptr(), self.count) };
        let open = |device: NonNull<ibv_device>| {
            // SAFETY: the list keeps its devices alive.
            unsafe { wanted(&text(&device.as_ref().name)).then(|| Context::open(device)) }
        };
        devices.iter().filter_map(|&device| open(NonNull::new(device)?)).collect()
    }
}

impl Drop for Cards {
    fn drop(&mut self) {
        // SAFETY: the list is ours. Devices that were opened outlive it.
        unsafe { ibv_free_device_list(self.list.as_ptr()) }
    }
}

fn absent(reason: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("no RDMA card: {reason}"))
}

/// libibverbs leaves out what it cannot use without saying why, so this asks the kernel.
fn explain_absence(root: &Path) -> Error {
    // It also finds nothing when it has no descriptors to look with.
    let spare: io::Result<Vec<_>> = (0..4).map(|_| fs::read_dir(root)).collect();
    let lack = spare.err().map(|cause| Error::os("list the RDMA devices", cause));
    if let Some(lack) = lack.filter(|error| error.kind() == ErrorKind::OutOfResources) {
        return lack;
    }
    let entries = fs::read_dir(root.join("sys/class/infiniband")).into_iter().flatten().flatten();
    let names: Vec<_> = entries.map(|entry| entry.file_name().display().to_string()).collect();
    let names = names.join(", ");
    if names.is_empty() {
        return absent(
            "the kernel has no RDMA device. Load the card's driver, or make a Soft-RoCE one \
             (`rdma link add rxe0 type rxe netdev eth0`)",
        );
    }
    match fs::read_dir(root.join("dev/infiniband")) {
        Ok(_) => absent(&format!(
            "the kernel has {names}, but libibverbs has no provider for it. \
             Install ibverbs-providers, or the vendor's"
        )),
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => Error::new(
            ErrorKind::PermissionDenied,
            format!("cannot use {names}: this user may not enter /dev/infiniband. Change its mode"),
        ),
        Err(_) => absent(&format!(
            "the kernel has {names}, but /dev/infiniband is missing. \
             Run `modprobe ib_uverbs`, or in Docker pass `--device /dev/infiniband`"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_list_is_traced_to_the_first_missing_part() {
        let root = std::env::temp_dir().join(format!("verbline-absence-{}", std::process::id()));
        for (folder, words) in [
            ("sys/class/infiniband", "the kernel has no RDMA device"),
            ("sys/class/infiniband/mlx5_0", "mlx5_0, but /dev/infiniband is missing"),
            ("dev/infiniband", "no provider"),
        ] {
            fs::create_dir_all(root.join(folder)).unwrap();
            let message = explain_absence(&root).to_string();
            assert!(message.contains(words), "{message}");
        }
        fs::remove_dir_all(root).unwrap();
    }
}
