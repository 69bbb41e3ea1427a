//! The counters through the `metrics` crate.

mod support;

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};
use support::*;
use verbline::queue::Rc;

/// Each value by its name and its labels' values, with spaces between.
#[derive(Default)]
struct Values(Mutex<HashMap<String, Arc<AtomicU64>>>);

impl Values {
    fn of(&self, key: &Key) -> Arc<AtomicU64> {
        let words = [key.name()].into_iter().chain(key.labels().map(|label| label.value()));
        self.0.lock().unwrap().entry(Vec::from_iter(words).join(" ")).or_default().clone()
    }

    fn get(&self, name: &str) -> Option<u64> {
        self.0.lock().unwrap().get(name).map(|value| value.load(Relaxed))
    }
}

impl Recorder for Values {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.of(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.of(key))
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

#[test]
fn a_device_publishes_its_counters_again_and_again() {
    let values = Values::default();
    let _recording = metrics::set_default_local_recorder(&values);
    run(async {
        let ends = Ends::open();
        let (near, far) = ends.connections().await?;
        let (device, path) = (ends.near.name(), near.path());
        let of_path =
            |name| values.get(&format!("{name} {device} {} {}", path.fabric, path.device));
        let publishing =
            async { match ends.near.publish_metrics(Duration::from_millis(1)).await {} };
        let checking = async {
            for round in 1..=3 {
                transfer(&near, &far, &[100]).await?;
                let is_current = || of_path("verbline_path_bytes_sent_total") == Some(round * 100);
                eventually("the bytes are published", is_current).await;
            }
            assert_eq!(of_path("verbline_path_connections").map(f64::from_bits), Some(1.0));
            let limit = values.get(&format!("verbline_pool_limit {device}")).map(f64::from_bits);
            assert_eq!(limit, Some(ends.near.pool().usage().limit as f64));
            Ok(())
        };
        smol::future::or(publishing, checking).await
    });
}

#[test]
fn a_connection_and_a_queue_pair_are_recorded_under_the_users_labels() {
    let values = Values::default();
    let _recording = metrics::set_default_local_recorder(&values);
    run(async {
        let ends = Ends::open();
        let ((near, far), (pair, _peer)) = (ends.connections().await?, ends.rings::<Rc>().await?);
        transfer(&near, &far, &[100]).await?;
        pair.tell(patterned(pair.pool(), 0, 30).await?).await?;
        far.counters().record(&[("peer", "db1")]);
        pair.pair.counters().record(&[("lane", "7")]);
        assert_eq!(values.get("verbline_connection_bytes_received_total db1"), Some(100));
        assert_eq!(values.get("verbline_queue_pair_request_bytes_total 7"), Some(30));
        Ok(())
    });
}
