use super::{
    model::Node,
    simulation::{Impairments, MILLISECOND, Network, SETTINGS},
    *,
};

const SECOND: Time = 1_000 * MILLISECOND;
const STORM: Impairments =
    Impairments { loss: 0.2, duplication: 0.1, delay: 20_000, jitter: 100_000, stragglers: 0.002 };

fn pair(impairments: Impairments) -> Network {
    Network::new(2, SETTINGS, impairments, 1)
}

fn endings(node: &Node) -> Vec<Ending> {
    let ending = |(_, change): &_| if let &Change::Ended(how) = change { Some(how) } else { None };
    node.changes.iter().filter_map(ending).collect()
}

/// Checks that each session which has not ended has delivered everything. The nodes themselves check
/// that messages come once and in order, and before their acks.
#[track_caller]
fn check_deliveries(network: &Network, seed: u64) {
    let arrived = |session| network.ledger.borrow().delivered.get(&session).copied().unwrap_or(0);
    for Node { transport, .. } in &network.nodes {
        for link in transport.indices().map(|index| &transport[index]) {
            let counts = (link.queued, link.acknowledged, arrived(link.session));
            assert_eq!(counts, (0, link.sent, link.sent), "seed {seed}");
        }
        assert!(transport.is_idle() && transport.common.credits.held == 0, "seed {seed}");
    }
}

#[test]
fn loss_duplication_and_reordering_lose_no_message_and_no_peer() {
    for seed in 0..60 {
        let impairments = Impairments { loss: (seed % 5) as f64 * 0.05, ..STORM };
        let mut network = Network::new(3, SETTINGS, impairments, seed);
        network.ledger.borrow_mut().fragments = [0, 5, MAX_REFERENCED as u64][seed as usize % 3];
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
        assert!(network.nodes.iter().all(|node| endings(node).is_empty()), "seed {seed}");
        assert_eq!(network.nodes.iter().map(|node| node.delivered).sum::<usize>(), sent);
    }
}

#[test]
fn with_partitions_and_restarts_each_message_comes_once_in_order_or_its_peer_is_reported() {
    let mut seen = Vec::new();
    for seed in 0..150 {
        let settings = Settings { peer_timeout: 300 * MILLISECOND, ring_depth: 64, ..SETTINGS };
        let mut network =
            Network::new(3, settings, Impairments { stragglers: 0.05, ..STORM }, seed);
        network.ledger.borrow_mut().fragments = seed % 2 * 5;
        for _ in 0..60 {
            let (one, other) = (network.random.usize(..3), network.random.usize(..3));
            match network.random.u8(..20) {
                0 => network.nodes[one].restart(network.now),
                1 => network.hosts[one].cut_off = true,
                2..=4 => network.hosts[one].cut_off = false,
                5 => {
                    network.nodes[one].with_peer(other, network.now, Transport::leave);
                    network.wake(one, 0);
                }
                count => network.send(one, other, count.into()),
            }
            let duration = 1 << network.random.u8(12..29);
            network.run_for(duration);
        }
        network.hosts.iter_mut().for_each(|host| host.cut_off = false);
        assert!(network.run_for(60 * SECOND), "seed {seed}: it comes to rest");
        check_deliveries(&network, seed);
        seen.extend(network.nodes.iter().flat_map(endings));

        // Whatever each believes now, a second try gets through.
        network.impairments = Impairments::NONE;
        for (from, to) in (0..3).flat_map(|from| (0..3).map(move |to| (from, to))) {
            let before = network.nodes[to].delivered;
            for _ in 0..2 {
                network.send(from, to, 1);
                assert!(network.run_for(SECOND));
            }
            assert!(network.nodes[to].delivered > before, "seed {seed}");
        }
        check_deliveries(&network, seed);
    }
    for ending in [Ending::Silent, Ending::Reset, Ending::Goodbye, Ending::Restarted] {
        assert!(seen.contains(&ending), "{ending:?} was never tried");
    }
}

#[test]
fn sequence_numbers_tokens_and_stamps_wrap() {
    let mut network = pair(STORM);
    network.nodes.iter_mut().for_each(|node| node.transport.last_token = u32::MAX - 100);
    network.now = (state::STAMP_UNIT << 32) - MILLISECOND;
    network.send(0, 1, 1000);
    network.send(1, 0, 1000);
    assert!(network.run_for(60 * SECOND));
    check_deliveries(&network, 1);
    assert!(network.nodes[0].transport.table[0].0.next_sequence < 1000);

    network.nodes[0].transport.last_token = u32::MAX;
    network.nodes[0].with_peer(1, network.now, |it, index| it.end(index, Ending::Silent));
    network.send(0, 1, 5);
    assert!(network.run_for(60 * SECOND));
    assert_eq!(network.nodes[1].delivered, 1005);
}

#[test]
fn a_dead_peer_is_lost_at_the_deadline_whether_it_owes_an_ack_or_a_message() {
    for sending in [true, false] {
        let mut network = pair(Impairments::NONE);
        network.send(0, 1, 1);
        network.run_for(SECOND);
        network.hosts[1].cut_off = true;
        network.now += 10 * SECOND;
        network.with_link(0, 1, |link| (link.queued, link.awaited) = (sending.into(), !sending));
        network.run_for(SETTINGS.peer_timeout - MILLISECOND);
        assert_eq!(endings(&network.nodes[0]), []);
        // Silence counts from the first probe.
        assert!(network.run_for(3 * MILLISECOND));
        assert_eq!(endings(&network.nodes[0]), [Ending::Silent]);
        assert!(network.nodes[0].transport.common.counters.sent < 70, "the probes back off");
    }
}

#[test]
fn a_peer_that_computes_for_a_minute_is_not_lost_and_does_not_lose_its_own_peers() {
    let mut network =
        Network::new(2, Settings { peer_timeout: 90 * SECOND, ..SETTINGS }, Impairments::NONE, 1);
    network.with_link(1, 0, |link| link.awaited = true);
    network.run_for(MILLISECOND);
    network.hosts[1].stopped = true;
    network.send(0, 1, 500);
    network.run_for(60 * SECOND);
    network.hosts[1].stopped = false;
    network.wake(1, 0);
    network.run_for(SECOND);
    assert_eq!(network.nodes[1].delivered, 500);
    assert_eq!(network.nodes[0].transport.common.counters.resent, 0);

    // Its own absence, however long, is not the other's silence.
    network.hosts[1].stopped = true;
    network.run_for(SECOND);
    network.now += 1000 * SECOND;
    network.hosts[1].stopped = false;
    network.with_link(1, 0, |_| {});
    network.run_for(200 * SECOND);
    assert!(network.nodes.iter().all(|node| endings(node).is_empty()));
}

#[test]
fn a_restart_is_noticed_long_before_the_time_out() {
    let mut network = pair(Impairments::NONE);
    network.send(0, 1, 1);
    network.run_for(SECOND);
    network.nodes[1].restart(network.now);
    network.send(0, 1, 1);
    network.run_for(20 * MILLISECOND);
    assert_eq!(endings(&network.nodes[0]), [Ending::Restarted]);
    assert_eq!(network.nodes[1].delivered, 1);
}

#[test]
fn a_pause_holds_the_sender_and_a_lost_end_of_it_is_found_by_a_probe() {
    let mut network = pair(Impairments::NONE);
    network.send(0, 1, 1);
    network.run_for(SECOND);
    network.with_link(1, 0, |link| link.pausing = true);
    network.send(0, 1, 1000);
    network.run_for(10 * SECOND);
    assert!(network.nodes[1].delivered <= 1 + MAX_WINDOW);
    network.with_link(1, 0, |link| link.pausing = false);
    assert!(network.run_for(SECOND));
    assert_eq!(network.nodes[1].delivered, 1001);
}

#[test]
fn acks_ride_on_replies() {
    let mut network = pair(Impairments::NONE);
    network.send(0, 1, 1);
    network.run_for(MILLISECOND / 2);
    let [one, other] = &mut network.nodes[..] else { unreachable!() };
    let (mut from, mut to) = (one, other);
    for _ in 0..100 {
        from.transport[PeerIndex(0)].queued = 1;
        from.transport.touch(PeerIndex(0));
        let mut packets = from.flush(network.now, usize::MAX);
        from.transport.release_acks();
        packets.extend(from.flush(network.now, usize::MAX));
        let [(_, packet)] = packets.try_into().expect("one packet");
        to.receive(packet, network.now);
        assert_eq!(to.flush(network.now, usize::MAX), []);
        (from, to) = (to, from);
    }
    assert_eq!(from.transport[PeerIndex(0)].acknowledged, 51);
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
        while network.nodes[1].delivered < 20_000 {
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
    network.nodes[0].with_peer(1, 0, Transport::ping);
    network.wake(0, 0);
    assert!(network.run_for(SECOND));
    let answer = network.nodes[0].changes.last();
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
        network.ledger.borrow_mut().forged = true;
        network.send(0, 1, 100);
        network.send(1, 0, 100);
        for step in 0..200 {
            let [one, other] = network.nodes.get_disjoint_mut([step % 2, 1 - step % 2]).unwrap();
            network.now += network.random.u64(..MILLISECOND);
            one.transport.release_acks();
            for (_, packet) in one.flush(network.now, usize::MAX) {
                let (mut mangled, random) = (packet.clone(), &mut network.random);
                match random.u8(..8) {
                    0 => mangled.truncate(random.usize(..packet.len())),
                    _ => mangled[random.usize(..packet.len())] ^= 1 << random.u8(..8),
                }
                other.receive(mangled, network.now);
                other.receive(packet, network.now);
            }
        }
        (0..2).for_each(|node| network.wake(node, 0));
        assert!(network.run_for(60 * SECOND), "seed {seed}");
        assert!(network.nodes.iter().all(|node| node.transport.table.len() <= 4));
    }
}
