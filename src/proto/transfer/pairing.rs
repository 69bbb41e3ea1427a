//! Which card of this host goes with which of the peer's.

use super::record::Card;
use std::{cmp::Reverse, collections::HashMap};

/// This end's member of its device, and the peer's.
pub(crate) type CardPair = (u8, u8);

#[derive(Default)]
pub(crate) struct Pairing {
    /// How often a pair has failed to connect since it last did.
    failures: HashMap<CardPair, u32>,
}

impl Pairing {
    pub fn on_outcome(&mut self, pair: CardPair, has_connected: bool) {
        let failures = self.failures.entry(pair).or_default();
        *failures = if has_connected { 0 } else { failures.saturating_add(1) };
    }

    /// The pairs to try beside those `in_use`, so that each card of both ends has one. Two cards that
    /// are both free come first, and among those the nearest by address.
    pub fn choose(&self, own: &[Card], peer: &[Card], in_use: &[CardPair]) -> Vec<CardPair> {
        let mut pairs = in_use.to_vec();
        loop {
            let mut best = None;
            for (place, here) in own.iter().enumerate() {
                for (peer_place, there) in peer.iter().enumerate() {
                    let pair = (here.member, there.member);
                    let is_free = [
                        pairs.iter().all(|it| it.0 != pair.0),
                        pairs.iter().all(|it| it.1 != pair.1),
                    ];
                    let bits = |card: &Card| u128::from_be_bytes(card.gid.to_bytes());
                    let nearness = (bits(here) ^ bits(there)).leading_zeros();
                    let rank = (
                        self.failures.get(&pair).copied().unwrap_or(0),
                        Reverse((is_free == [true; 2], here.is_home && there.is_home, nearness)),
                        place.abs_diff(peer_place),
                    );
                    if is_free != [false; 2] && best.is_none_or(|(best, _)| rank < best) {
                        best = Some((rank, pair));
                    }
                }
            }
            match best {
                Some((_, pair)) => pairs.push(pair),
                None => return pairs.split_off(in_use.len()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::IpAddr;

    fn cards(addresses: &[&str]) -> Vec<Card> {
        let card = |(member, ip): (u8, &&str)| Card {
            member,
            gid: ip.parse::<IpAddr>().unwrap().into(),
            is_home: false,
        };
        (0..).zip(addresses).map(card).collect()
    }

    #[test]
    fn cards_pair_up_by_subnet_and_none_is_left_out() {
        let (own, peer) = (cards(&["10.1.0.5", "10.2.0.5"]), cards(&["10.2.0.9", "10.1.0.9"]));
        let pairing = Pairing::default();
        assert_eq!(pairing.choose(&own, &peer, &[]), [(0, 1), (1, 0)]);
        assert_eq!(pairing.choose(&own, &peer, &[(0, 1)]), [(1, 0)]);
        assert_eq!(pairing.choose(&own[..1], &peer, &[]), [(0, 1), (0, 0)]);
        assert_eq!(pairing.choose(&own, &[], &[]), []);
    }

    #[test]
    fn pairs_that_did_not_connect_make_way_for_the_others() {
        let (own, peer) = (cards(&["10.0.0.1", "10.0.0.1"]), cards(&["10.0.0.9", "10.0.0.9"]));
        let mut pairing = Pairing::default();
        let first = pairing.choose(&own, &peer, &[]);
        assert_eq!(first, [(0, 0), (1, 1)]);
        first.into_iter().for_each(|pair| pairing.on_outcome(pair, false));
        assert_eq!(pairing.choose(&own, &peer, &[]), [(0, 1), (1, 0)]);
    }
}
