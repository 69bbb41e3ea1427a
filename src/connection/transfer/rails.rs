//! Making a connection's rails, and replacing those that fail.
//!
//! They are joined by addresses that go over the connection, so a card needs no IP address of its own.

use super::{
    super::{
        queue_path::Probe,
        resources::Env,
        settings::Settings,
        token::{PathId, Token},
    },
    rail::{MOST_REQUESTS, Rail, Stage},
};
use crate::{
    Error, ErrorKind, Result,
    address::QueuePairAddress,
    memory::Memory,
    poller::Io,
    proto::transfer::{Card, CardPair, Channel, Pairing, RailId, Record},
    qp::{QueuePair, QueueSettings},
};
use std::time::{Duration, Instant};

const DEPTH: usize = 2 * MOST_REQUESTS;
/// Longer than a connection's, as a rail's own slices queue ahead of each other.
const ACK_TIMEOUT: Duration = Duration::from_millis(16);
/// The first and the longest pause between two looks for more rails.
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(30)];

/// What rails need to know of their connection.
#[derive(Clone, Copy)]
pub(in crate::connection) struct RailTerms<'a> {
    pub session: u32,
    pub settings: &'a Settings,
    /// The card that carries it, and how that leaves this host.
    pub home: Option<(u8, &'a QueueSettings)>,
    pub has_dialled: bool,
    pub may_use_cards: bool,
}

impl RailTerms<'_> {
    /// The members that can carry rails.
    pub fn members(self, io: &Io) -> impl Iterator<Item = u8> {
        let is_allowed = move |member: &u8| {
            self.may_use_cards && self.settings.members.iter().any(|it| it.0 == *member)
        };
        Memory::cards(&**io.allocator.fabric()).map(|(member, _)| member).filter(is_allowed)
    }

    /// How a rail leaves a member, and whether that is the connection's own way.
    fn way_out(self, env: &mut Env<'_>, member: u8) -> (QueueSettings, bool) {
        match self.home {
            Some((home, settings)) if home == member => (settings.clone(), true),
            _ => {
                let mtu = env.shared.offers.card(env.io, member).mtu;
                (self.settings.main_queue(env.io.allocator.fabric().member(member), mtu), false)
            }
        }
    }

    fn cards(self, env: &mut Env<'_>) -> Vec<Card> {
        let members: Vec<_> = self.members(env.io).collect();
        let card = |member| {
            let (settings, is_home) = self.way_out(env, member);
            let gid = env.shared.offers.card(env.io, member).gid_at(settings.spec.port)?.gid;
            Some(Card { member, gid, is_home })
        };
        members.into_iter().filter_map(card).collect()
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Demand {
    #[default]
    None,
    /// Rails would be faster.
    Wanted,
    /// A transfer cannot do without one.
    Needed,
}

#[derive(Default)]
pub(super) struct Rails {
    pub list: Vec<Rail>,
    pairing: Pairing,
    made: u32,
    demand: Demand,
    /// The ends are comparing their cards.
    is_looking: bool,
    next_look: Option<Instant>,
    pause: Duration,
    /// One has come up or gone, or a look has ended.
    pub has_changed: bool,
}

impl Rails {
    pub fn find(&mut self, id: RailId) -> Option<&mut Rail> {
        self.list.iter_mut().find(|rail| rail.id == id)
    }

    pub fn ask_for(&mut self, demand: Demand) {
        self.demand = self.demand.max(demand);
    }

    pub fn has_demand(&self) -> bool {
        self.demand != Demand::None
    }

    /// Whether another may come up without a new look.
    pub fn are_coming(&self) -> bool {
        self.demand == Demand::Needed || self.is_looking || self.list.iter().any(|it| !it.is_up())
    }

    /// Starts a look for more rails, if they are asked for and a card has none.
    pub fn look(&mut self, env: &mut Env<'_>, terms: RailTerms<'_>, channel: &mut Channel) {
        let (demand, now) = (std::mem::take(&mut self.demand), env.io.now());
        self.has_changed |= demand == Demand::Needed;
        let is_due = demand == Demand::Needed || self.next_look.is_none_or(|at| at <= now);
        let is_idle = |member| self.list.iter().all(|rail| rail.member() != member);
        if demand == Demand::None
            || !is_due
            || self.is_looking
            || !terms.members(env.io).any(is_idle)
        {
            return;
        }
        self.pause = (self.pause * 2).clamp(PAUSES[0], PAUSES[1]);
        (self.is_looking, self.next_look) = (true, Some(now + self.pause));
        channel.push(if terms.has_dialled {
            Record::AskCards
        } else {
            Record::Cards(terms.cards(env))
        });
    }

    /// Takes a record about rails. One that does not fit their state is of a rail that has just gone.
    pub fn on_record(
        &mut self,
        env: &mut Env<'_>,
        terms: RailTerms<'_>,
        channel: &mut Channel,
        record: Record,
    ) {
        match (record, terms.has_dialled) {
            (Record::AskCards, false) => _ = channel.push(Record::Cards(terms.cards(env))),
            (Record::Cards(peer), true) => self.offer(env, terms, channel, &peer),
            (Record::Paired, false) => (self.is_looking, self.has_changed) = (false, true),
            (Record::Join(id, (member, is_home), address), false) => {
                match self.add(env, terms, id, (member, 0), is_home) {
                    Ok(rail) => connect(env.io, rail, &address),
                    Err(_) => _ = channel.push(Record::Down(id)),
                }
            }
            (Record::Joined(id, address), true) => {
                let offered = self.find(id).filter(|rail| rail.stage == Stage::Offered);
                offered.into_iter().for_each(|rail| connect(env.io, rail, &address));
            }
            (Record::Up(id), false) => {
                self.find(id).into_iter().for_each(|rail| rail.stage = Stage::Up);
                self.has_changed = true;
            }
            (Record::Down(id), _) => {
                let Some(rail) = self.find(id) else { return };
                rail.peer_has_stopped = true;
                let cause =
                    Error::new(ErrorKind::PeerLost, "the rail has failed at the peer's end");
                rail.queue.fail(env.io, cause);
            }
            _ => {}
        }
    }

    fn offer(
        &mut self,
        env: &mut Env<'_>,
        terms: RailTerms<'_>,
        channel: &mut Channel,
        peer: &[Card],
    ) {
        let (own, peer) = (terms.cards(env), &peer[..peer.len().min(PathId::SLOTS.into())]);
        let in_use: Vec<_> = self.list.iter().map(|rail| rail.cards).collect();
        let is_home =
            |cards: &[Card], member| cards.iter().any(|it| it.member == member && it.is_home);
        for cards in self.pairing.choose(&own, peer, &in_use) {
            self.made = self.made.wrapping_add(1);
            let (id, is_home) =
                (RailId(self.made), is_home(&own, cards.0) && is_home(peer, cards.1));
            match self.add(env, terms, id, cards, is_home) {
                Ok(rail) => {
                    _ = channel.push(Record::Join(id, (cards.1, is_home), rail.queue.address()))
                }
                Err(_) => self.pairing.on_outcome(cards, false),
            }
        }
        channel.push(Record::Paired);
        (self.is_looking, self.has_changed) = (false, true);
    }

    fn add(
        &mut self,
        env: &mut Env<'_>,
        terms: RailTerms<'_>,
        id: RailId,
        cards @ (member, _): CardPair,
        is_home: bool,
    ) -> Result<&mut Rail> {
        let is_fit = terms.members(env.io).any(|it| it == member) && self.find(id).is_none();
        let slot =
            (0..PathId::SLOTS).find(|&slot| is_fit && self.list.iter().all(|it| it.slot != slot));
        let slot = slot.ok_or_else(|| Error::invalid("the connection takes no rail there"))?;
        let (mut settings, _) = terms.way_out(env, member);
        let deepest = env.io.allocator.fabric().member(member).info().capabilities.max_queue_depth;
        settings.doorbell_batch = MOST_REQUESTS;
        settings.signal_interval = if settings.signal_interval > 1 { MOST_REQUESTS } else { 1 };
        let spec = &mut settings.spec;
        (spec.send_depth, spec.send_segments, spec.inline_limit) = (DEPTH.min(deepest), 1, 0);
        // What two cards have agreed on holds only between those two.
        (spec.receive_depth, spec.ack_timeout, spec.ece) =
            (1, ACK_TIMEOUT, spec.ece.filter(|_| is_home));
        let target = Token::Rail(PathId { session: terms.session, slot }).target(env.shared.owner);
        let queue = env.io.with_member(member, |io| QueuePair::with_new_psn(io, settings, target));
        let queue = queue.inspect_err(|error| crate::log::info!(%error, "cannot make a rail"))?;
        self.list.push(Rail::new(id, slot, cards, queue, Stage::Offered));
        Ok(self.list.last_mut().expect("it was just added"))
    }

    /// Takes a rail's joining one step further.
    pub fn advance(&mut self, io: &mut Io, at: usize, has_dialled: bool, channel: &mut Channel) {
        let rail = &mut self.list[at];
        match (rail.stage, has_dialled) {
            _ if !rail.queue.is_ready() => {}
            (Stage::Connecting, false) => {
                rail.stage = Stage::Probing;
                channel.push(Record::Joined(rail.id, rail.queue.address()));
            }
            (Stage::Connecting, true) => {
                rail.stage = Stage::Probing;
                // Only a queue pair that has failed refuses it.
                let _ = rail.queue.send(io, Probe);
            }
            (Stage::Probing, true) if rail.queue.sends.succeeded() > 0 => {
                (rail.stage, self.has_changed) = (Stage::Up, true);
                self.pairing.on_outcome(rail.cards, true);
                channel.push(Record::Up(rail.id));
            }
            _ => {}
        }
    }

    /// Destroys a rail that has stopped, with its windows, and tells the peer.
    pub fn retire(&mut self, io: &mut Io, at: usize, channel: &mut Channel) -> Rail {
        let mut rail = self.list.remove(at);
        if let Some(cause) = rail.queue.failure().filter(|it| it.kind() != ErrorKind::Closed) {
            let card = &io.allocator.fabric().member(rail.member()).info().name;
            crate::log::info!(card, %cause, "a rail has failed");
        }
        rail.queue.destroy(io);
        channel.push(Record::Down(rail.id));
        if rail.stage != Stage::Up {
            self.pairing.on_outcome(rail.cards, false);
        } else if rail.has_worked {
            self.pause = PAUSES[0];
        }
        (self.next_look, self.has_changed) = (Some(io.now() + self.pause), true);
        rail
    }
}

fn connect(io: &mut Io, rail: &mut Rail, peer: &QueuePairAddress) {
    rail.stage = Stage::Connecting;
    if let Err(error) = io.with_member(rail.member(), |io| rail.queue.connect(io, peer)) {
        rail.queue.fail(io, error);
    }
}
