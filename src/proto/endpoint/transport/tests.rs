use super::{
    simulation::{Impairments, MILLISECOND, Network, SETTINGS},
    *,
};
use std::collections::HashMap;

const SECOND: Time = 1_000 * MILLISECOND;
const STORM: Impairments =
    Impairments { loss: 0.2, duplication: 0.1, delay: 20_000, jitter: 100_000, stragglers: 0.002 };

fn pair(impairments: Impairments) -> Network {
    Network::new(2, SETTINGS, impairments, 1)
}

/// Checks that each session's messages came once and in order, as far as they came, and that all
/// came which were acknowledged. A session that has not ended must have delivered everything.
#[track_caller]
fn check_deliveries(network: &Network, seed: u64) {
    let mut arrived = HashMap::<u64, u64>::new();
    for &(session, serial) in network.nodes.iter().flat_map(|node| &node.world.delivered) {
        let next = arrived.entry(session).or_default();
        assert_eq!(serial, std::mem::replace(next, *next + 1), "seed {seed}");
    }
    let arrived = |session| arrived.get(&session).copied().unwrap_or(0);
    for node in &network.nodes {
        for &(session, acknowledged) in &node.world.ended {
            assert!(arrived(session) >= acknowledged, "seed {seed}");
        }
        for link in &node.world.links {
            let counts = (link.queued, link.acknowledged, arrived(link.session));
            assert_eq!(counts, (0, link.sent, link.sent), "seed {seed}");
        }
        assert_eq!((node.transport.actives.len(), node.transport.credits.held), (0, 0));
    }
}

#[test]
fn loss_duplication_and_reordering_lose_no_message_and_no_peer() {
    for seed in 0..40 {
        let impairments = Impairments { loss: (seed % 5) as f64 * 0.05, ..STORM };
        let mut network = Network::new(3, SETTINGS, impairments, seed);
        let mut sent = 0;
        for _ in 0..20 {
            let random = &mut network.random;
            let (from, to, count) = (random.usize(..3), random.usize(..3), random.u64(1..100));
            network.send(from, to, count);
            network.run_for(MILLISECOND);
            sent += count as usize;
        }
        assert!(network.run_for(60 * SECOND), "seed {seed}: it comes to rest");
        check_deliveries(&network, seed);
        assert!(network.nodes.iter().all(|node| node.endings().is_empty()), "seed {seed}");
        assert_eq!(
            network.nodes.iter().map(|node| node.world.delivered.len()).sum::<usize>(),
            sent
        );
    }
}

#[test]
fn with_partitions_and_restarts_each_message_comes_once_in_order_or_its_peer_is_reported() {
    let mut endings = Vec::new();
    for seed in 0..150 {
        let settings = Settings { peer_timeout: 300 * MILLISECOND, ring_depth: 64, ..SETTINGS };
        let mut network =
            Network::new(3, settings, Impairments { stragglers: 0.05, ..STORM }, seed);
        for _ in 0..60 {
            let (one, other) = (network.random.usize(..3), network.random.usize(..3));
            let node = &mut network.nodes[one];
            match network.random.u8(..20) {
                0 => network.restart(one),
                1 => node.cut_off = true,
                2..=4 => node.cut_off = false,
                5 => {
                    let index = node.index_of(other);
                    node.transport.leave(index, network.now, &mut node.world);
                    network.wake(one, 0);
                }
                count => network.send(one, other, count.into()),
            }
            let duration = 1 << network.random.u8(12..29);
            network.run_for(duration);
        }
        network.nodes.iter_mut().for_each(|node| node.cut_off = false);
        assert!(network.run_for(60 * SECOND), "seed {seed}: it comes to rest");
        check_deliveries(&network, seed);
        endings.extend(network.nodes.iter().flat_map(|node| node.endings()));

        // Whatever each believes now, a second try gets through.
        network.impairments = Impairments::NONE;
        for (from, to) in (0..3).flat_map(|from| (0..3).map(move |to| (from, to))) {
            let before = network.nodes[to].world.delivered.len();
            for _ in 0..2 {
                network.send(from, to, 1);
                assert!(network.run_for(SECOND));
            }
            assert!(network.nodes[to].world.delivered.len() > before, "seed {seed}");
        }
        check_deliveries(&network, seed);
    }
    for ending in [Ending::Silent, Ending::Reset, Ending::Goodbye, Ending::Restarted] {
        assert!(endings.contains(&ending), "{ending:?} was never tried");
    }
}

#[test]
fn sequence_numbers_tokens_and_stamps_wrap() {
    let mut network = pair(STORM);
    network.nodes.iter_mut().for_each(|node| node.transport.last_token = u32::MAX - 100);
    network.now = (output::STAMP_UNIT << 32) - MILLISECOND;
    network.send(0, 1, 1000);
    network.send(1, 0, 1000);
    assert!(network.run_for(60 * SECOND));
    check_deliveries(&network, 1);
    assert!(network.nodes[0].transport.peers[0].next_sequence < 1000);

    network.nodes[0].transport.last_token = u32::MAX;
    let node = &mut network.nodes[0];
    node.transport.end(PeerIndex(0), Ending::Silent, &mut node.world);
    network.send(0, 1, 5);
    assert!(network.run_for(60 * SECOND));
    assert_eq!(network.nodes[1].world.delivered.len(), 1005);
}

#[test]
fn a_dead_peer_is_lost_at_the_deadline_whether_it_owes_an_ack_or_a_message() {
    for sending in [true, false] {
        let mut network = pair(Impairments::NONE);
        network.send(0, 1, 1);
        network.run_for(SECOND);
        network.nodes[1].cut_off = true;
        network.now += 10 * SECOND;
        network.with_link(0, 1, |link| (link.queued, link.awaited) = (sending.into(), !sending));
        network.run_for(SETTINGS.peer_timeout - MILLISECOND);
        assert_eq!(network.nodes[0].endings(), []);
        // Silence counts from the first probe.
        assert!(network.run_for(3 * MILLISECOND));
        assert_eq!(network.nodes[0].endings(), [Ending::Silent]);
        assert!(network.nodes[0].transport.counters().sent < 70, "the probes back off");
    }
}

#[test]
fn a_peer_that_computes_for_a_minute_is_not_lost_and_does_not_lose_its_own_peers() {
    let mut network =
        Network::new(2, Settings { peer_timeout: 90 * SECOND, ..SETTINGS }, Impairments::NONE, 1);
    network.with_link(1, 0, |link| link.awaited = true);
    network.run_for(MILLISECOND);
    network.nodes[1].stopped = true;
    network.send(0, 1, 500);
    network.run_for(60 * SECOND);
    network.nodes[1].stopped = false;
    network.wake(1, 0);
    network.run_for(SECOND);
    assert_eq!(network.nodes[1].world.delivered.len(), 500);
    assert_eq!(network.nodes[0].transport.counters().resent, 0);

    // Its own absence, however long, is not the other's silence.
    network.nodes[1].stopped = true;
    network.run_for(SECOND);
    network.now += 1000 * SECOND;
    network.nodes[1].stopped = false;
    network.with_link(1, 0, |_| {});
    network.run_for(200 * SECOND);
    assert!(network.nodes.iter().all(|node| node.endings().is_empty()));
}

#[test]
fn a_restart_is_noticed_long_before_the_time_out() {
    let mut network = pair(Impairments::NONE);
    network.send(0, 1, 1);
    network.run_for(SECOND);
    network.restart(1);
    network.send(0, 1, 1);
    network.run_for(20 * MILLISECOND);
    assert_eq!(network.nodes[0].endings(), [Ending::Restarted]);
    assert_eq!(network.nodes[1].world.delivered.len(), 1);
}

#[test]
fn a_pause_holds_the_sender_and_a_lost_end_of_it_is_found_by_a_probe() {
    let mut network = pair(Impairments::NONE);
    network.send(0, 1, 1);
    network.run_for(SECOND);
    network.with_link(1, 0, |link| link.pausing = true);
    network.send(0, 1, 1000);
    network.run_for(10 * SECOND);
    assert!(network.nodes[1].world.delivered.len() <= 1 + MAX_WINDOW);
    network.with_link(1, 0, |link| link.pausing = false);
    assert!(network.run_for(SECOND));
    assert_eq!(network.nodes[1].world.delivered.len(), 1001);
}

#[test]
fn acks_ride_on_replies() {
    let mut network = pair(Impairments::NONE);
    network.send(0, 1, 1);
    network.run_for(MILLISECOND / 2);
    let [one, other] = &mut network.nodes[..] else { unreachable!() };
    let (mut from, mut to) = (one, other);
    for _ in 0..100 {
        from.world.links[0].queued = 1;
        from.transport.touch(PeerIndex(0));
        from.transport.flush(network.now, &mut from.world);
        from.transport.release_acks();
        from.transport.flush(network.now, &mut from.world);
        let [(_, packet)] =
            std::mem::take(&mut from.world.outgoing).try_into().expect("one packet");
        to.transport.receive(packet, network.now, &mut to.world);
        to.transport.flush(network.now, &mut to.world);
        (from, to) = (to, from);
    }
    assert_eq!(from.world.links[0].acknowledged, 51);
}

#[test]
fn many_senders_do_not_collapse_one_receiver() {
    let mut network = Network::new(257, SETTINGS, Impairments::NONE, 1);
    (1..=256).for_each(|sender| network.send(sender, 0, 150));
    assert!(network.run_for(SECOND));
    check_deliveries(&network, 1);
    assert!(network.resent_share() < 0.05, "{}", network.resent_share());
}

#[test]
fn a_loss_in_a_hundred_costs_little_time_and_few_packets() {
    let time_with = |loss| {
        let mut network = pair(Impairments { loss, ..Impairments::NONE });
        network.send(0, 1, 20_000);
        while network.nodes[1].world.delivered.len() < 20_000 {
            network.run_for(MILLISECOND / 10);
        }
        assert!(network.resent_share() <= 1.5 * loss);
        network.now as f64
    };
    assert!(time_with(0.0) / time_with(0.01) > 0.7);
}

#[test]
fn a_ping_gives_the_round_trip() {
    let mut network = pair(Impairments { delay: 300_000, ..Impairments::NONE });
    let index = network.nodes[0].index_of(1);
    network.nodes[0].transport.ping(index, 0);
    network.wake(0, 0);
    assert!(network.run_for(SECOND));
    let answer = network.nodes[0].world.changes.last();
    assert!(matches!(answer, Some((1, Change::Answered(599_000..602_000)))), "{answer:?}");
}

#[test]
fn idle_peers_have_no_timer_and_borrow_nothing() {
    let mut network = Network::new(300, SETTINGS, Impairments::NONE, 1);
    (1..300).for_each(|peer| network.send(0, peer, 3));
    assert!(network.run_for(SECOND));
    check_deliveries(&network, 1);
    assert_eq!(network.nodes[0].transport.deadline(), None);
}

#[test]
fn mangled_packets_never_panic_and_the_protocol_comes_to_rest() {
    for seed in 0..60 {
        let settings = Settings { max_peers: 4, ..SETTINGS };
        let mut network = Network::new(2, settings, Impairments::NONE, seed);
        network.send(0, 1, 100);
        network.send(1, 0, 100);
        for step in 0..200 {
            let [one, other] = network.nodes.get_disjoint_mut([step % 2, 1 - step % 2]).unwrap();
            network.now += network.random.u64(..MILLISECOND);
            one.transport.release_acks();
            one.transport.expire(network.now, &mut one.world);
            one.transport.flush(network.now, &mut one.world);
            for (_, packet) in one.world.outgoing.drain(..) {
                let (mut mangled, random) = (packet.clone(), &mut network.random);
                match random.u8(..8) {
                    0 => mangled.truncate(random.usize(..packet.len())),
                    _ => mangled[random.usize(..packet.len())] ^= 1 << random.u8(..8),
                }
                other.transport.receive(mangled, network.now, &mut other.world);
                other.transport.receive(packet, network.now, &mut other.world);
            }
        }
        (0..2).for_each(|node| network.wake(node, 0));
        assert!(network.run_for(60 * SECOND), "seed {seed}");
        assert!(network.nodes.iter().all(|node| node.transport.peers.len() <= 4));
    }
}
