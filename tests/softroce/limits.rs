//! What a user with no privileges runs into.

use crate::machine::{FAR, connect, exchange, in_own_process, ip, run};
use crate::support::{
    Ends, NOBODY, assert_fails, eventually, expect_patterns, pattern, pause, transfer,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use verbline::{
    Device, DeviceBuilder, ErrorKind, Wait,
    address::QKey,
    memory::Access,
    queue::{Rc, Ud},
};

const MIB: usize = 1 << 20;

fn limit(resource: Resource, value: usize) {
    setrlimit(resource, Rlimit { current: Some(value as u64), ..getrlimit(resource) }).unwrap();
}

/// The descriptors that are open, and the memory that is pinned.
fn holdings() -> (usize, String) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let pinned = status.lines().find(|line| line.starts_with("VmPin")).unwrap().to_owned();
    (std::fs::read_dir("/proc/self/fd").unwrap().count(), pinned)
}

async fn converse() -> verbline::Result<()> {
    converse_on(Device::builder).await
}

async fn converse_on(builder: impl Fn() -> DeviceBuilder) -> verbline::Result<()> {
    let (near, far) = (builder().name("rxe0").open()?, builder().name("rxe1").open()?);
    exchange(&connect(&near, &far, ip(FAR[0])).await?).await
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn the_defaults_work_within_8_mib_of_locked_memory() {
    if !in_own_process(NOBODY) {
        return;
    }
    limit(Resource::Memlock, 8 * MIB);
    run(async {
        converse().await?;
        let device = Device::open("rxe0")?;
        let _pair = device.queue_pair::<Rc>().receive_ring(4096).build()?;
        let mut buffers = Vec::new();
        let error = loop {
            match device.pool().try_alloc(64 << 10) {
                Ok(buffer) => buffers.push(buffer),
                Err(error) => break error,
            }
        };
        assert_eq!(error.kind(), ErrorKind::PoolExhausted, "{error}");
        assert!(buffers.len() >= 16, "only {} buffers", buffers.len());
        Ok(())
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn default_devices_share_8_mib_of_locked_memory_and_carry_more_than_that() {
    if !in_own_process(NOBODY) {
        return;
    }
    limit(Resource::Memlock, 8 * MIB);
    crate::support::run(async {
        let ends = Ends { near: Device::open("rxe0")?, far: Device::open("rxe1")? };
        // Each in turn takes nearly all, from what the other has left unused.
        for device in [&ends.near, &ends.far, &ends.near] {
            drop(device.pool().try_alloc(5 * MIB)?);
        }
        let (_deaf, stalled) = ends.connections().await?;
        stalled.send_copy(&vec![0; 5 * MIB]).await?;
        let ((near, far), sizes) = (ends.connections().await?, [3 * MIB, 64, 7 * MIB / 2]);
        for end in [&near, &far] {
            end.send(end.device().pool().copy_from_slice(&pattern(0, sizes[0])).await?).await?;
            end.send_copy(&pattern(1, sizes[1])).await?;
            end.send_copy(&pattern(2, sizes[2])).await?;
        }
        futures::try_join!(expect_patterns(&near, &sizes), expect_patterns(&far, &sizes))?;
        assert!(ends.far.pool().usage().overflows > 0);
        transfer(&far, &near, &[512 << 10; 4]).await
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn a_spent_locked_memory_limit_is_named_and_the_buffer_comes_back() {
    if !in_own_process(NOBODY) {
        return;
    }
    limit(Resource::Memlock, 8 * MIB);
    run(async {
        let device = Device::builder().name("rxe0").pool_limit(256 * MIB).open()?;

        let words = "cannot register 64 MiB on rxe0: the locked-memory limit is 8 MiB";
        assert_fails!(device.pool().alloc(64 * MIB).await, LockedMemoryLimit, words);

        // A window pins its pages a second time.
        let buffer = device.pool().copy_from_slice(&vec![9; 5 * MIB]).await?;
        let opened = device.pool().open_window(buffer, Access::READ);
        let buffer = assert_fails!(opened, LockedMemoryLimit, "ulimit -l").into_buffers();
        assert!(buffer.len() == 5 * MIB && buffer.iter().all(|&byte| byte == 9));
        Ok(())
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn a_privileged_qkey_names_the_capability_that_it_needs() {
    let build = || Device::open("rxe0")?.queue_pair::<Ud>().qkey(QKey::new(0x8001_0000)).build();
    if in_own_process(NOBODY) {
        assert_fails!(build(), PermissionDenied, "CAP_NET_RAW");
        let agent = Device::open("rxe0").unwrap().mad_agent().build();
        assert_fails!(agent, PermissionDenied, "CAP_NET_RAW");
    } else {
        build().unwrap();
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn running_out_of_descriptors_at_any_step_is_named_and_leaks_nothing() {
    if !in_own_process(0) {
        return;
    }
    run(async {
        // async-io and librdmacm keep what they open on first use. Hosted pollers let go of
        // everything before their drop returns.
        pause(1).await;
        converse_on(|| Device::builder().hosted().wait(Wait::Spin)).await?;
        let before = holdings();
        for spare in 0.. {
            limit(Resource::Nofile, before.0 - 1 + spare);
            let outcome = converse().await;
            limit(Resource::Nofile, 1024);
            // A reactor's thread may be the last to let go.
            eventually("all is given back", || holdings() == before).await;
            if outcome.is_ok() && spare > 0 {
                break;
            }
            assert_fails!(outcome, OutOfResources, "ulimit -n");
        }
        Ok(())
    });
}
