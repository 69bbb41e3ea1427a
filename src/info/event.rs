use crate::{Error, address::QueuePairNumber};

/// Something that happened to a device, apart from completions.
///
/// The fatal ones have already failed the operations that they touch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum DeviceEvent {
    /// The port with this number became active.
    PortActive(u8),
    /// The port with this number went down.
    PortDown(u8),
    /// The LID, a GID, a P_Key or the subnet manager of the port with this number changed.
    PortChanged(u8),
    /// A queue pair, or a completion queue or shared receive queue behind it, failed for good.
    QueuePairFailed(QueuePairNumber, Error),
    /// The device failed for good, or was removed.
    DeviceFailed(Error),
    /// So many events were discarded because the stream was not read.
    Missed(u64),
}
