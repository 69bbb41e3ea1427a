//! What went wrong, and the buffers of the operation that it ended.

use std::{borrow::Cow, fmt, io, sync::Arc};

/// A result whose error is [`Error`] unless stated.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure: its [kind](ErrorKind) for programs, and for people a message that says what was
/// tried, why it failed and, where there is one, the remedy. The words may change in later releases.
///
/// `?` turns it into an [`io::Error`] of the [nearest kind](ErrorKind#as-an-ioerror), which still
/// holds it:
///
/// ```
/// use {std::io, verbline::{Device, Error, ErrorKind}};
/// let error = io::Error::from(Device::open("no such card").unwrap_err());
/// assert_eq!(error.kind(), io::ErrorKind::NotFound);
/// assert_eq!(error.downcast::<Error>().unwrap().kind(), ErrorKind::NotFound);
/// ```
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    message: Cow<'static, str>,
    os_code: Option<i32>,
    rejection: Option<Box<[u8]>>,
}

/// The causes that a program may want to tell apart. Each call's "Errors" names its own.
///
/// # As an `io::Error`
///
/// | [`io::ErrorKind`] | from |
/// |---|---|
/// | `NotFound`, `Unsupported`, `NotConnected`, `TimedOut` | the kind of that name |
/// | `InvalidInput` | `InvalidInput`, `InvalidAddress`, `ForeignBuffer`, `TooManySegments`, `TooLarge`, `OutOfBounds`, `Misaligned` |
/// | `AddrInUse` | `AddressInUse` |
/// | `PermissionDenied` | `PermissionDenied`, `RemoteAccess` |
/// | `OutOfMemory` | `LockedMemoryLimit`, `PoolExhausted`, `OutOfResources` |
/// | `InvalidData` | `ReceiveTooSmall`, `Protocol` |
/// | `ResourceBusy` | `ReceiverNotReady`, `Busy` |
/// | `ConnectionRefused` | `Rejected` |
/// | `ConnectionReset` | `PeerLost`, `RemoteOperation` |
/// | `BrokenPipe` | `Disconnected` |
/// | `ConnectionAborted` | `Closed` |
/// | `NetworkDown` | `PortDown`, `DeviceFailed` |
/// | `Other` | `Other` |
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no such device, port, GID or host.
    NotFound,
    /// The device or the transport lacks the feature that the message names.
    Unsupported,
    /// An argument or setting is out of range, or the call does not fit the queue's state.
    InvalidInput,
    /// An address is malformed, or belongs to another fabric.
    InvalidAddress,
    /// Something else already listens on the address.
    AddressInUse,
    /// The process lacks a privilege.
    PermissionDenied,
    /// The locked-memory limit (`ulimit -l`) is spent.
    LockedMemoryLimit,
    /// The pool has no room at this moment.
    PoolExhausted,
    /// The system or the device ran out of memory, descriptors or queues.
    OutOfResources,
    /// A buffer is registered with another device.
    ForeignBuffer,
    /// A list has more buffers than the queue pair takes in one request.
    TooManySegments,
    /// A message or an allocation is above a limit: the MTU, the pool's or the peer's.
    TooLarge,
    /// A message did not fit into the buffers posted for it.
    ReceiveTooSmall,
    /// A range lies outside its window, lease or region.
    OutOfBounds,
    /// Bytes of a region are lent, in a transfer, or borrowed by the program.
    Busy,
    /// An atomic operation's address is not a multiple of 8.
    Misaligned,
    /// The peer refused a one-sided access: a wrong or revoked key, its bounds or its rights.
    RemoteAccess,
    /// The peer could not carry out a request, such as a send larger than its receive, or a call.
    RemoteOperation,
    /// The peer had no receive posted, and the retries ran out.
    ReceiverNotReady,
    /// The queue pair is not connected yet.
    NotConnected,
    /// The peer rejected the connection or the call, or nothing listens there.
    Rejected,
    /// The peer does not answer: it died, or the path to it is cut.
    PeerLost,
    /// The peer closed its end.
    Disconnected,
    /// This end was closed, aborted or reset before the operation finished.
    Closed,
    /// A deadline passed.
    TimedOut,
    /// The peer sent something that breaks the protocol.
    Protocol,
    /// The port is not active.
    PortDown,
    /// The device reported a fatal error, or was removed.
    DeviceFailed,
    /// Any other failure. Later releases may give some of these a kind of their own.
    Other,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self(Arc::new(Details { kind, message: message.into(), os_code: None, rejection: None }))
    }

    /// A failed system or library call. `attempt` completes the words "cannot …".
    #[cold]
    pub(crate) fn os(attempt: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let os_code = cause.raw_os_error();
        let (kind, remedy) = match os_code.unwrap_or(0) {
            libc::EPERM | libc::EACCES => (ErrorKind::PermissionDenied, ""),
            libc::EMFILE | libc::ENFILE => {
                (ErrorKind::OutOfResources, ". Raise the limit on descriptors (`ulimit -n`)")
            }
            libc::ENOMEM | libc::ENOSPC | libc::ENOBUFS => (ErrorKind::OutOfResources, ""),
            libc::EOPNOTSUPP | libc::ENOSYS => (ErrorKind::Unsupported, ""),
            libc::EADDRINUSE => (ErrorKind::AddressInUse, ""),
            libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT => (ErrorKind::InvalidAddress, ""),
            libc::ENOENT | libc::ENODEV => (ErrorKind::NotFound, ""),
            libc::EINVAL => (ErrorKind::InvalidInput, ""),
            libc::ETIMEDOUT => (ErrorKind::TimedOut, ""),
            libc::ECONNREFUSED => (ErrorKind::Rejected, ""),
            libc::ECONNRESET | libc::EPIPE | libc::EHOSTUNREACH | libc::ENETUNREACH => {
                (ErrorKind::PeerLost, "")
            }
            libc::ENETDOWN => (ErrorKind::PortDown, ""),
            _ => (ErrorKind::Other, ""),
        };
        let message = format!("cannot {attempt}: {cause}{remedy}").into();
        Self(Arc::new(Details { kind, message, os_code, rejection: None }))
    }

    #[cold]
    pub(crate) fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    #[cold]
    pub(crate) fn unsupported(device: &str, feature: &str) -> Self {
        Self::new(ErrorKind::Unsupported, format!("{feature}: unsupported on {device}"))
    }

    #[cold]
    pub(crate) fn foreign_buffer() -> Self {
        let message = "a buffer is not registered with this device: it is another device's, or was \
                       put into ordinary memory as the pool was short. Copy it into this one's pool";
        Self::new(ErrorKind::ForeignBuffer, message)
    }

    /// The same error, carrying the private data of the peer's rejection.
    pub(crate) fn with_rejection(&self, private_data: Vec<u8>) -> Self {
        let Details { kind, ref message, os_code, .. } = *self.0;
        let rejection = Some(private_data.into());
        Self(Arc::new(Details { kind, message: message.clone(), os_code, rejection }))
    }

    /// The private data with which a peer rejected a connection, which may be padded with zeros. For a
    /// call, the text of its handler's error.
    pub fn rejection_data(&self) -> Option<&[u8]> {
        self.0.rejection.as_deref()
    }

    /// The cause, for matching on.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The `errno` behind this error, if a system or library call gave one.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.os_code
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {}

impl From<ErrorKind> for io::ErrorKind {
    fn from(kind: ErrorKind) -> Self {
        use {ErrorKind::*, io::ErrorKind as Io};
        match kind {
            NotFound => Io::NotFound,
            Unsupported => Io::Unsupported,
            InvalidInput | InvalidAddress | ForeignBuffer | TooManySegments | TooLarge
            | OutOfBounds | Misaligned => Io::InvalidInput,
            AddressInUse => Io::AddrInUse,
            PermissionDenied | RemoteAccess => Io::PermissionDenied,
            LockedMemoryLimit | PoolExhausted | OutOfResources => Io::OutOfMemory,
            ReceiveTooSmall | Protocol => Io::InvalidData,
            NotConnected => Io::NotConnected,
            Rejected => Io::ConnectionRefused,
            ReceiverNotReady | Busy => Io::ResourceBusy,
            PeerLost | RemoteOperation => Io::ConnectionReset,
            Disconnected => Io::BrokenPipe,
            Closed => Io::ConnectionAborted,
            TimedOut => Io::TimedOut,
            PortDown | DeviceFailed => Io::NetworkDown,
            Other => Io::Other,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        io::Error::new(error.kind().into(), error)
    }
}

/// A failed operation: the [`Error`], and the buffers that the operation was given.
///
/// `?` turns it into an [`Error`] or an [`io::Error`], and the buffers go back to their pool.
pub struct Failed<B> {
    error: Error,
    buffers: B,
    completed: usize,
}

impl<B> Failed<B> {
    pub(crate) fn new(error: Error, buffers: B) -> Self {
        Self { error, buffers, completed: 0 }
    }

    pub(crate) fn after(self, completed: usize) -> Self {
        Self { completed, ..self }
    }

    pub(crate) fn map<C>(self, convert: impl FnOnce(B) -> C) -> Failed<C> {
        Failed { error: self.error, buffers: convert(self.buffers), completed: self.completed }
    }

    /// How many requests at the front of a batch are known to have succeeded; on a card, later
    /// ones may have too. It is 0 for a single operation.
    pub fn completed(&self) -> usize {
        self.completed
    }

    /// Why the operation failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The kind of [`error`](Self::error).
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// Takes the buffers back. The device no longer touches them.
    pub fn into_buffers(self) -> B {
        self.buffers
    }

    /// Takes both the error and the buffers.
    pub fn into_parts(self) -> (Error, B) {
        (self.error, self.buffers)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> From<Failed<B>> for io::Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error.into()
    }
}

/// A byte count as a message shows it.
pub(crate) struct ByteSize(pub usize);

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (shift, unit) in [(30, "GiB"), (20, "MiB"), (10, "KiB")] {
            if self.0 != 0 && self.0.trailing_zeros() >= shift {
                return write!(f, "{} {unit}", self.0 >> shift);
            }
        }
        write!(f, "{} bytes", self.0)
    }
}
