//! The rules whose breach ends the process.
//!
//! A real card answers these with a bare `EINVAL`, a hang or corrupted data. Whatever a program may
//! rightly probe for, or cannot rule out, gets the card's errno or error completion instead.

#[derive(Clone, Copy, Debug)]
pub enum Rule {
    /// No object is used after it was destroyed.
    LiveHandles,
    /// No object is destroyed before those that depend on it.
    DestroyInOrder,
    /// Events are taken through the library's calls, never by reading the descriptor.
    EventsThroughLibrary,
    /// A descriptor is non-blocking before an event is asked of it that may not be there.
    NeverBlock,
    /// Each event taken is acknowledged once, before its object is destroyed.
    AcknowledgeEvents,
    /// A queue's slot is free only once a completion that covers it has been polled.
    SlotsFreedByPolling,
    /// A completion queue has room for every outstanding request, signalled or not.
    CompletionQueueRoom,
    /// Memory stays registered, mapped and unchanged until its completion is polled.
    MemoryOutlivesRequest,
    /// An address handle lives until its completion is polled.
    AddressOutlivesRequest,
    /// A queue pair leaves its groups before it is destroyed.
    DetachBeforeDestroy,
    /// A state change gives the attributes that it needs, no others, and each within its range.
    TransitionAttributes,
    /// Receives are posted from INIT on, and sends from RTS on.
    PostInState,
    /// RoCE goes by a global route with a hop limit above 1, and InfiniBand by LID.
    Addressing,
    /// The subnet administrator, and a group that was joined, are reached on the path that was given.
    SubnetPaths,
    /// A datagram fits the MTU, and both ends of a connection use one that both ports carry.
    Mtu,
    /// Inline data fits what the queue pair was granted, and is only sent or written.
    InlineLimit,
    /// A request has no more SGEs than its queue was granted, or than a READ may have.
    SegmentLimit,
    /// No SGE is empty: some cards read a length of 0 as 2 GiB.
    NoEmptySegment,
    /// No more READs and atomics can be outstanding than the peer serves.
    ResponderResources,
    /// A request is one that the card and the transport have.
    SupportedRequest,
    /// Memory that peers write to has no relaxed ordering, under which a later WRITE may land first.
    OrderedWindows,
    /// A free window, whose struct has its present key, is bound to at most 2 GiB within a region that
    /// allows it, all in one domain.
    WindowBinding,
    /// Both ends of a connection have the same options of enhanced connection establishment.
    AgreedOptions,
    /// A chain of receives is no longer than the card's doorbell can count.
    ChainLength,
    /// Some cards take only signalled sends.
    SignalEverySend,
}

/// Names the rule and aborts. Nothing can catch it, and it shows where test output is captured.
macro_rules! broken {
    ($rule:expr, $($detail:tt)*) => {{
        eprintln!("stand-in device: broken rule {:?}: {}", $rule, format_args!($($detail)*));
        eprintln!("{}", std::backtrace::Backtrace::capture());
        std::process::abort()
    }};
}

macro_rules! require {
    ($condition:expr, $rule:expr, $($detail:tt)*) => {{
        let holds: bool = $condition;
        if !holds {
            $crate::rules::broken!($rule, $($detail)*)
        }
    }};
}

pub(crate) use {broken, require};
