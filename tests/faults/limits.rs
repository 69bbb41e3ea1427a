//! Descriptors and locked memory that run out at each step, for a user with no privileges.

use crate::{support::*, without_leaks};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::pin::pin;
use verbline::info::FabricKind;

/// Opens two devices, and makes and uses both ends of `layer`. An error may hold buffers, so only
/// its words are kept.
async fn use_layer(layer: Layer) -> Result<(), String> {
    let attempt = async {
        let ends = Ends { near: near_builder().open()?, far: far_builder().open()? };
        converse(&ends.sides(&[layer], Temper::Patient).await?).await
    };
    attempt.await.map_err(|error| error.to_string())
}

/// Gives `None` if `future` is still pending after a while under the limit.
async fn limited<T>(
    (resource, limit): (Resource, usize),
    milliseconds: u64,
    future: impl Future<Output = T>,
) -> Outcome<Option<T>> {
    let ample = getrlimit(resource);
    setrlimit(resource, Rlimit { current: Some(limit as u64), ..ample })?;
    let stalled = async {
        pause(milliseconds).await;
        None
    };
    let output = smol::future::or(async { Some(future.await) }, stalled).await;
    setrlimit(resource, ample)?;
    Ok(output)
}

const FOR_EVER: u64 = u32::MAX as u64;

fn run_unprivileged(body: impl AsyncFn(&Census, Layer, FabricKind) -> Outcome) {
    // The stand-in's library may lie where that user cannot read it.
    if in_own_process((!standin::is_in_use()).then_some(NOBODY)) {
        run(without_leaks(async |census| {
            let (layers, fabric) = (Ends::open().layers(), open_device().fabric());
            census.returns_but_for_threads("opening").await;
            for layer in layers {
                body(census, layer, fabric).await?;
            }
            Ok(())
        }));
    }
}

#[test]
fn running_out_of_descriptors_at_any_step_is_named_or_outlasted() {
    run_unprivileged(async |census, layer, fabric| {
        // In software, a listener keeps its callers waiting, and shm drops datagrams.
        let drops = fabric == FabricKind::Shm && matches!(layer, Layer::Ud | Layer::Mad);
        let retries = fabric == FabricKind::Shm && layer == Layer::Endpoint;
        let may_stall = drops || retries || (fabric != FabricKind::Verbs && layer.listens());
        for spare in 0..100 {
            let limit = (Resource::Nofile, census.descriptors() + spare);
            let outcome = {
                let mut attempt = pin!(use_layer(layer));
                match limited(limit, if may_stall { 30 } else { FOR_EVER }, &mut attempt).await? {
                    Some(Ok(())) if spare > 0 => return Ok(()),
                    Some(outcome) => Err(outcome.expect_err("it takes descriptors")),
                    None if drops => Ok(()),
                    None => attempt.await,
                }
            };
            if let Err(error) = outcome {
                // A listener logs a handshake that fails and waits on, so only its caller tells.
                let is_effect = layer == Layer::Connection && error.contains("gave up on this end");
                assert!(error.contains("descriptors") || is_effect, "{layer:?}, {spare}: {error}");
            }
            census.returns_but_for_threads((layer, spare)).await;
        }
        Err(format!("{layer:?} works under no limit").into())
    });
}

#[test]
fn running_out_of_locked_memory_at_any_step_is_named_or_does_no_harm() {
    run_unprivileged(async |census, layer, fabric| {
        let most = getrlimit(Resource::Memlock).maximum.unwrap_or(u64::MAX) as usize;
        for limit in [0, 64, 128, 256, 512, 1024, 2048, 4096, 8192].map(|kib| most.min(kib << 10)) {
            let outcome = limited((Resource::Memlock, limit), FOR_EVER, use_layer(layer)).await?;
            census.returns_but_for_threads((layer, limit)).await;
            let Err(error) = outcome.ok_or("it stalls")? else { return Ok(()) };
            let is_named = fabric == FabricKind::Verbs && error.contains("ulimit -l");
            assert!(is_named, "{layer:?} with {limit} bytes: {error}");
        }
        Err(format!("{layer:?} works under no limit").into())
    });
}
