//! A forked child shares its parent's kernel objects, and must leave them alone.
#![allow(unsafe_code)]

use crate::machine::{FAR, connect, exchange, in_own_process, ip, run};
use verbline::{Device, memory::Access, queue::CmListener, queue::Rc};

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn a_child_that_drops_every_handle_takes_nothing_from_its_parent() {
    if !in_own_process(0) {
        return;
    }
    run(async {
        let (near, far) = (Device::open("rxe0")?, Device::open("rxe1")?);
        let pairs = connect(&near, &far, ip(FAR[0])).await?;
        let listener = CmListener::<Rc>::bind(&far, (ip(FAR[0]), 0)).await?;
        let window =
            far.pool().open_window(far.pool().copy_from_slice(b"open").await?, Access::READ)?;
        // Its completion waits in a queue that the child has mapped too.
        pairs[0].send(near.pool().copy_from_slice(b"early").await?).await?;

        // SAFETY: the child only drops handles and exits, and the parent only waits for it.
        unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                libc::alarm(60);
                drop((window, listener, pairs, near, far));
                libc::_exit(0);
            }
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }

        assert_eq!(&pairs[1].recv().await?[..], b"early");
        exchange(&pairs).await?;
        let copy =
            pairs[0].read(near.pool().copy_from_slice(&[0; 4]).await?, window.remote()).await?;
        assert_eq!(copy, b"open");
        assert!(CmListener::<Rc>::bind(&far, listener.local_addr()).await.is_err());
        // This needs both pollers' descriptors to be still watched.
        Ok(exchange(&connect(&near, &far, ip(FAR[0])).await?).await?)
    });
}
