//! Puts the completions of each queue back into the order of its requests.
//!
//! Every request is signalled, and goes to the card under a number of its own.

use super::memory::Registration;
use crate::fabric::{Completion, QueueId, Status, WorkId};
use std::collections::VecDeque;

/// What a request's success shows of those before it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Proof {
    /// It may be reported as soon as they have completed.
    Enough,
    /// It has only left, and waits for a later request to show that it arrived.
    Awaited,
    /// That request was refused, so it counts as flushed.
    Lost,
}

pub(super) struct Request {
    /// `None` for one that the driver has added.
    pub id: Option<WorkId>,
    pub proof: Proof,
    /// A READ's buffer, open to the peer until it completes.
    pub sink: Option<Registration>,
    pub outcome: Option<Completion>,
}

/// The outstanding requests of one send or receive queue.
pub(super) struct Window {
    queue: QueueId,
    /// What their ids have in common.
    base: WorkId,
    /// The place in the first one's id.
    first: u32,
    pub requests: VecDeque<Request>,
}

#[derive(Default)]
pub(super) struct Reorder {
    /// Sorted by `base`.
    windows: Vec<Window>,
    pub ready: VecDeque<Completion>,
}

impl Request {
    pub fn new(id: Option<WorkId>, proof: Proof) -> Self {
        Self { id, proof, sink: None, outcome: None }
    }
}

impl Window {
    /// The id under which the next request goes to the card.
    pub fn next_id(&self) -> WorkId {
        self.base.after(self.first as usize + self.requests.len())
    }

    /// Moves the completions that are settled to `ready`.
    fn release(&mut self, ready: &mut VecDeque<Completion>) {
        while let Some((last, has_arrived)) = self.first_settling() {
            self.first = self.first.wrapping_add(last as u32 + 1);
            for request in self.requests.drain(..=last) {
                let (Some(id), Some(mut outcome)) = (request.id, request.outcome) else { continue };
                if !has_arrived && outcome.status == Status::SUCCESS {
                    outcome.status = Status::FLUSHED;
                }
                ready.push_back(Completion { id, ..outcome });
            }
        }
    }

    /// The first request that settles itself and all before it, and whether they succeeded.
    fn first_settling(&self) -> Option<(usize, bool)> {
        let ended = self.requests.iter().map_while(|it| Some((it.outcome?.status, it.proof)));
        ended.enumerate().find_map(|(at, (status, proof))| match (status, proof) {
            (Status::SUCCESS, Proof::Awaited) => None,
            _ => Some((at, status == Status::SUCCESS && proof == Proof::Enough)),
        })
    }
}

impl Reorder {
    fn find(&self, id: WorkId) -> Result<usize, usize> {
        self.windows.binary_search_by_key(&id.base().0, |window| window.base.0)
    }

    /// That of the queue in which `id` is a request.
    pub fn window(&mut self, queue: QueueId, id: WorkId) -> &mut Window {
        let at = self.find(id).unwrap_or_else(|at| {
            let window = Window { queue, base: id.base(), first: 0, requests: VecDeque::new() };
            self.windows.insert(at, window);
            at
        });
        &mut self.windows[at]
    }

    /// Takes what the card has given. A shared queue's completions pass as they are.
    pub fn take(&mut self, completion: &Completion) {
        let Ok(at) = self.find(completion.id) else { return self.ready.push_back(*completion) };
        let window = &mut self.windows[at];
        let place = completion.id.place().wrapping_sub(window.first);
        if let Some(request) = window.requests.get_mut(place as usize) {
            (request.outcome, request.sink) = (Some(*completion), None);
            window.release(&mut self.ready);
        }
    }

    /// Forgets the requests of a queue pair that the card has let go of.
    pub fn forget(&mut self, queue: QueueId) {
        self.windows.retain(|window| window.queue != queue);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Completes `outcomes` in turn, and gives the places and statuses that are ready after each.
    fn run(proofs: &[Proof], outcomes: &[(usize, Status)]) -> Vec<Vec<(u32, Status)>> {
        let (mut reorder, base) = (Reorder::default(), WorkId(5));
        let window = reorder.window(QueueId(0), base);
        window.first = u32::MAX;
        let first = window.next_id();
        let requests = proofs.iter().enumerate();
        window.requests.extend(requests.map(|(at, &it)| Request::new(Some(base.after(at)), it)));
        let complete = |&(at, status)| {
            reorder.take(&Completion { id: first.after(at), status, ..Completion::default() });
            reorder.ready.drain(..).map(|ready| (ready.id.place(), ready.status)).collect()
        };
        outcomes.iter().map(complete).collect()
    }

    const OK: Status = Status::SUCCESS;

    #[test]
    fn a_completion_waits_for_those_before_it() {
        let ready = run(&[Proof::Enough; 3], &[(2, OK), (0, OK), (1, OK)]);
        assert_eq!(ready, [vec![], vec![(0, OK)], vec![(1, OK), (2, OK)]]);
    }

    #[test]
    fn a_send_succeeds_only_with_the_read_behind_it() {
        let proofs = [Proof::Awaited, Proof::Enough];
        for status in [OK, Status::FLUSHED] {
            assert_eq!(
                run(&proofs, &[(0, OK), (1, status)]),
                [vec![], vec![(0, status), (1, status)]]
            );
        }
        assert_eq!(run(&[Proof::Lost], &[(0, OK)]), [[(0, Status::FLUSHED)]]);
    }
}
