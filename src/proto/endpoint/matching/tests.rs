use super::*;
use fastrand::Rng;

impl Message for (u64, Label) {
    fn label(&self) -> Label {
        self.1
    }

    fn order(&self) -> u64 {
        self.0
    }
}

fn any_label(random: &mut Rng) -> Label {
    Label { source: random.u32(..3), tag: random.u64(..6) }
}

fn any_pattern(random: &mut Rng) -> Pattern {
    let Label { source, tag } = any_label(random);
    let mask = if random.u8(..5) == 0 { random.u64(..4) } else { u64::MAX };
    Pattern { source: random.bool().then_some(source), tag, mask }
}

#[test]
fn the_unexpected_queue_agrees_with_a_plain_list() {
    let mut random = Rng::with_seed(1);
    let (mut queue, mut list, mut taken) = (Unexpected::default(), Vec::new(), Vec::new());
    for order in 0..20_000 {
        match random.u8(..10) {
            0..=3 => {
                let label = any_label(&mut random);
                queue.push((order, label));
                list.push((order, label));
            }
            4 if !taken.is_empty() => {
                let (order, label) = taken.swap_remove(random.usize(..taken.len()));
                queue.restore((order, label));
                list.insert(list.partition_point(|(other, _)| *other < order), (order, label));
            }
            _ => {
                let pattern = any_pattern(&mut random);
                let expected = list.iter().position(|(_, label)| pattern.matches(*label));
                let expected = expected.map(|place| list.remove(place));
                let found = queue.find(&pattern, |_| true).map(|key| queue.remove(key));
                assert_eq!(found, expected);
                taken.extend(expected);
            }
        }
    }
}

#[test]
fn posted_receives_agree_with_a_plain_list() {
    let mut random = Rng::with_seed(2);
    let (mut posted, mut list) = (Posted::default(), Vec::<(usize, Pattern)>::new());
    for _ in 0..20_000 {
        match random.u8(..10) {
            0..=3 => {
                let pattern = any_pattern(&mut random);
                let key = posted.insert(pattern, ());
                posted.post(key);
                list.push((key, pattern));
            }
            4 if !list.is_empty() => {
                let (key, _) = list.remove(random.usize(..list.len()));
                assert!(posted.retire(key));
                posted.all.remove(key);
            }
            _ => {
                let label = any_label(&mut random);
                let expected = list.iter().position(|(_, pattern)| pattern.matches(label));
                let expected = expected.map(|place| list.remove(place).0);
                assert_eq!(posted.find(label), expected);
                expected.into_iter().for_each(|key| _ = posted.retire(key));
            }
        }
    }
}
