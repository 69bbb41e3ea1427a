//! What a stock perftest says after the greeting, and in which order.

use crate::{cli::Operation, settings::Settings};

/// One thing that both ends do together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The first queue pair's key again.
    Barrier,
    /// Each queue pair's key again.
    Keys,
    /// Bandwidth figures.
    Report,
    /// The last barrier, and the word "done".
    Done,
    /// No word at all: the peer leaves when it has its last message.
    Linger,
}

/// Where in a run the steps stand.
#[derive(Clone, Copy, Debug)]
pub enum Moment {
    Connected,
    BeforeSize,
    AfterSize,
    End,
}

/// The steps of the stock twin of this test.
pub fn steps(settings: &Settings, moment: Moment) -> &'static [Step] {
    use Moment::{AfterSize, BeforeSize, Connected, End};
    use Step::{Barrier, Done, Keys, Linger, Report};
    let flags = &settings.flags;
    let (both, all, latency) = (flags.bidirectional, flags.all, settings.is_latency());
    let operation = settings.test.operation;
    match (settings.is_one_sided(), moment) {
        (false, Connected) => &[Barrier, Keys],
        (false, BeforeSize) => &[Barrier],
        (false, AfterSize) => match (both && flags.duration.is_none(), all && !latency) {
            (true, true) => &[Report, Barrier],
            (true, false) => &[Report],
            (false, true) => &[Barrier],
            (false, false) => &[],
        },
        (true, Connected) if latency => &[Barrier, Barrier, Barrier],
        (true, Connected) => &[Keys, Barrier],
        (true, BeforeSize) if both => &[Barrier],
        (true, AfterSize) if both && all => &[Barrier, Report],
        (true, AfterSize) if both => &[Report],
        (true, BeforeSize | AfterSize) => &[],
        (true, End) if latency && operation == Operation::Write => &[Linger],
        (true, End) if !latency && !both => &[Barrier, Report, Done],
        (_, End) => &[Done],
    }
}
