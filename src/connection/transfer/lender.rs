//! Answers the peer's slices that come in frames. Each is checked against its lease and copied under
//! the poller's lock, so a lease that has ended gets nothing more.

use super::{
    leases::{Leases, Lent},
    payload::{Outgoing, Way, first_bytes, place},
};
use crate::{
    buffers::Buffer,
    fabric::Access,
    poller::Io,
    proto::{
        connection::Violation,
        transfer::{Channel, Frame, LeaseId, Record, SliceId, Source, Stretch, Stretches},
    },
};
use std::collections::VecDeque;

struct Get {
    id: SliceId,
    lease: LeaseId,
    stretches: Vec<Stretch>,
}

#[derive(Default)]
pub(super) struct Lender {
    /// The peer's reads that wait for an answer, and the answers that it has yet to copy.
    gets: VecDeque<Get>,
    served: VecDeque<(SliceId, LeaseId, Option<Buffer>)>,
}

impl Lender {
    pub fn has_frames(&self) -> bool {
        !self.gets.is_empty()
    }

    /// Makes the frame that answers the peer's oldest read, if there is one.
    pub fn serve(
        &mut self,
        io: &mut Io,
        way: Way,
        leases: &Leases,
        channel: &mut Channel,
        out: &mut Outgoing,
    ) -> Option<()> {
        loop {
            let Get { id, lease, stretches } = self.gets.pop_front()?;
            let Some(lent) = allowed(leases, lease, Access::READ, stretches.iter().copied()) else {
                channel.push(Record::Refused(id));
                continue;
            };
            let may_share = self.served.len() < 2 * Frame::MOST_SLICES;
            for (most_bytes, most) in [Frame::SLICE, Frame::SMALL_SLICE] {
                let front = first_bytes(stretches.iter().copied().take(most), most_bytes as u32);
                let (len, remote) = (
                    front.clone().map(|it| it.len as usize).sum(),
                    front.map(|it| (it.remote, it.len)),
                );
                let way = if may_share { way } else { Way::Card };
                let Some((source, staged)) = out.take((io, way), (lent.memory, lent.start), remote)
                else {
                    continue;
                };
                if !matches!(source, Source::Inline(_)) {
                    self.served.push_back((id, lease, staged));
                }
                Frame::got(&mut out.head, id, len, source);
                return Some(());
            }
        }
    }

    pub fn on_put(
        io: &mut Io,
        way: Way,
        leases: &Leases,
        (id, lease): (SliceId, LeaseId),
        (stretches, source): (Stretches<'_>, Source<'_>),
    ) -> Record {
        let placed = allowed(leases, lease, Access::WRITE, stretches.iter()).and_then(|lent| {
            let stretches = stretches.iter().map(|it| (lent.start + it.remote, it.local, it.len));
            // SAFETY: the lease has a claim for writing these bytes, and the frame holds as many.
            unsafe { place(io, way, source, lent.memory, stretches) }
        });
        if placed.is_some() { Record::Done(id) } else { Record::Refused(id) }
    }

    pub fn on_get(
        &mut self,
        id: SliceId,
        lease: LeaseId,
        stretches: Stretches<'_>,
    ) -> Result<(), Violation> {
        self.gets.push_back(Get { id, lease, stretches: stretches.iter().collect() });
        if self.gets.len() > Frame::MOST_SLICES {
            Err(Violation("too many reads at once"))
        } else {
            Ok(())
        }
    }

    pub fn on_copied(&mut self, id: SliceId, leases: &Leases, channel: &mut Channel) {
        let found = self.served.iter().position(|served| served.0 == id);
        if let Some((_, lease, staged)) = found.and_then(|at| self.served.remove(at)) {
            let is_intact = staged.is_some() || leases.open(lease, Access::READ).is_some();
            channel.push(if is_intact { Record::Done(id) } else { Record::Refused(id) });
        }
    }
}

/// The lease, if it allows this to all of the stretches.
fn allowed(
    leases: &Leases,
    lease: LeaseId,
    access: Access,
    mut stretches: impl Iterator<Item = Stretch>,
) -> Option<Lent<'_>> {
    let lent = leases.open(lease, access)?;
    let fits =
        |it: Stretch| it.remote.checked_add(it.len.into()).is_some_and(|end| end <= lent.len);
    stretches.all(fits).then_some(lent)
}
