//! One io_uring loop that reads a file into registered buffers and sends them, with no copy between
//! the two and no other thread. It sends its own executable, or the file that you name.

mod support;

use bytes::BufMut;
use futures::{FutureExt, StreamExt, stream::FuturesOrdered, task::ArcWake};
use io_uring::{IoUring, opcode, squeue, types};
use std::{
    error::Error,
    fs::File,
    io,
    os::fd::AsRawFd,
    pin::pin,
    process::ExitCode,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll},
    time::Instant,
};
use verbline::{Device, Poller, Wait, memory::Buffer};

const CHUNK: usize = 4096;
/// Enough to show the idea, also on an emulated device.
const MOST_BYTES: u64 = 1 << 20;
const MOST_SENDS: usize = 16;
const FILE_READ: u64 = 0;
const POLLER_READY: u64 = 1;

struct Woken(AtomicBool);

impl ArcWake for Woken {
    fn wake_by_ref(woken: &Arc<Self>) {
        woken.0.store(true, Ordering::Release);
    }
}

/// The ring, with the buffer that the kernel may be reading into.
struct Ring {
    ring: IoUring,
    reading: Option<Buffer>,
    watching: bool,
}

impl Ring {
    fn start_read(&mut self, file: &File, offset: u64, mut buffer: Buffer) -> io::Result<()> {
        let room = buffer.chunk_mut();
        let read =
            opcode::Read::new(types::Fd(file.as_raw_fd()), room.as_mut_ptr(), room.len() as u32);
        self.reading = Some(buffer);
        // SAFETY: `reading` keeps the buffer until the read completes, and leaks it otherwise.
        unsafe { self.push(read.offset(offset).build().user_data(FILE_READ)) }
    }

    /// Submits, sleeps if allowed to, and gives the buffer of a read that has finished.
    fn turn(&mut self, poller: &Poller, may_sleep: bool) -> io::Result<Option<Buffer>> {
        let sleeps = may_sleep && poller.arm();
        if sleeps && !std::mem::replace(&mut self.watching, true) {
            let poll = opcode::PollAdd::new(types::Fd(poller.as_raw_fd()), libc::POLLIN as u32);
            // SAFETY: a poll names no memory.
            unsafe { self.push(poll.build().user_data(POLLER_READY)) }?;
        }
        let left = poller
            .deadline()
            .map(|at| types::Timespec::from(at.saturating_duration_since(Instant::now())));
        let arguments = types::SubmitArgs::new();
        let arguments = left.as_ref().map_or(arguments, |left| arguments.timespec(left));
        if let Err(error) = self.ring.submitter().submit_with_args(sleeps.into(), &arguments)
            && !matches!(error.raw_os_error(), Some(libc::ETIME | libc::EINTR))
        {
            return Err(error);
        }
        let mut filled = None;
        for completion in self.ring.completion() {
            if completion.user_data() == POLLER_READY {
                self.watching = false;
            } else if let Some(mut buffer) = self.reading.take() {
                let len = usize::try_from(completion.result())
                    .map_err(|_| io::Error::from_raw_os_error(-completion.result()))?;
                // SAFETY: the kernel wrote that many bytes.
                unsafe { buffer.advance_mut(len) };
                filled = Some(buffer);
            }
        }
        Ok(filled)
    }

    /// # Safety
    /// The memory that `entry` names stays valid until it completes.
    unsafe fn push(&mut self, entry: squeue::Entry) -> io::Result<()> {
        // SAFETY: the caller's terms.
        unsafe { self.ring.submission().push(&entry) }.map_err(io::Error::other)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        std::mem::forget(self.reading.take());
    }
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let mut ring = match IoUring::new(8) {
        Ok(ring) => Ring { ring, reading: None, watching: false },
        Err(error) => {
            eprintln!("this example needs io_uring, which is not available here: {error}");
            return Ok(ExitCode::from(77));
        }
    };
    let path =
        std::env::args_os().nth(1).map_or_else(std::env::current_exe, |path| Ok(path.into()))?;
    let file = File::open(&path)?;
    let device = Device::builder().hosted().wait(Wait::Sleep).open()?;
    let poller = device.poller();
    let (sender, receiver) = poller.block_on(support::connected_pair(&device))?;

    // An empty message ends the file.
    let mut receiving = pin!(async {
        let mut content = Vec::new();
        loop {
            match &receiver.recv().await?[..] {
                [] => return Ok::<_, verbline::Error>(content),
                chunk => content.extend_from_slice(chunk),
            }
        }
    });
    let mut sends = FuturesOrdered::new();
    let mut next_offset = Some(0);
    let woken = Arc::new(Woken(AtomicBool::new(true)));
    let waker = futures::task::waker(woken.clone());
    let mut cx = Context::from_waker(&waker);

    let received = loop {
        if let Some(offset) =
            next_offset.filter(|_| ring.reading.is_none() && sends.len() < MOST_SENDS)
        {
            let room = CHUNK.min((MOST_BYTES - offset) as usize);
            ring.start_read(&file, offset, device.pool().try_alloc(room)?)?;
        }
        if let Some(chunk) = ring.turn(poller, !woken.0.swap(false, Ordering::Acquire))? {
            next_offset =
                next_offset.filter(|_| !chunk.is_empty()).map(|at| at + chunk.len() as u64);
            sends.push_back(sender.send(chunk));
        }
        poller.turn(256);
        while let Poll::Ready(Some(sent)) = sends.poll_next_unpin(&mut cx) {
            sent?;
        }
        if let Poll::Ready(content) = receiving.poll_unpin(&mut cx) {
            break content?;
        }
    };

    let mut expected = Vec::new();
    io::Read::read_to_end(&mut io::Read::take(file, MOST_BYTES), &mut expected)?;
    assert!(received == expected, "the file arrived changed");
    println!("sent {} bytes of {} on {}", received.len(), path.display(), device.name());
    Ok(ExitCode::SUCCESS)
}
