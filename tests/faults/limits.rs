//! Descriptors and locked memory that run out at each step, for a user with no privileges.

use crate::{support::*, without_leaks};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::pin::pin;
use verbline::info::FabricKind;

/// Opens two devices, and makes and uses both ends of `layer` if there is one. An error may hold buffers, so only
/// its words are kept.
async fn use_layer(layer: Option<Layer>) -> Result<(), String> {
    let attempt = async {
        let ends = Ends { near: near_builder().open()?, far: far_builder().open()? };
        converse(&ends.sides(layer.as_slice(), Temper::Patient).await?).await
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

/// Raises a limit through `steps` until `works` says that opening does, and from that step on does
/// the same for each layer.
fn sweep(
    steps: impl FnOnce(&Census) -> Vec<usize>,
    works: impl AsyncFn(Option<Layer>, FabricKind, usize) -> Outcome<bool>,
) {
    // The stand-in's library may lie where that user cannot read it.
    if !in_own_process((!standin::is_in_use()).then_some(NOBODY)) {
        return;
    }
    run(without_leaks(async |census| {
        let (layers, fabric) = (Ends::open().layers(), open_device().fabric());
        census.returns_but_for_threads("opening").await;
        let steps = steps(census);
        let first_that_works = async |layer, from| -> Outcome<usize> {
            for (step, &limit) in steps.iter().enumerate().skip(from) {
                let worked = works(layer, fabric, limit).await?;
                census.returns_but_for_threads((layer, limit)).await;
                if worked {
                    return Ok(step);
                }
            }
            Err(format!("{layer:?} works under no limit").into())
        };
        let opens = first_that_works(None, 0).await?;
        // Emulation is slow, and these two make most kinds of object.
        let is_protocol = |layer: &Layer| matches!(layer, Layer::Connection | Layer::Endpoint);
        for layer in layers.into_iter().filter(|layer| !is_emulated() || is_protocol(layer)) {
            first_that_works(Some(layer), opens).await?;
        }
        Ok(())
    }));
}

#[test]
fn running_out_of_descriptors_at_any_step_is_named_or_outlasted() {
    let steps = |census: &Census| (census.descriptors()..).take(100).collect();
    sweep(steps, async |layer, fabric, limit| {
        // In software, a listener keeps its callers waiting, and shm drops datagrams.
        let drops = fabric == FabricKind::Shm && matches!(layer, Some(Layer::Ud | Layer::Mad));
        let retries = fabric == FabricKind::Shm && layer == Some(Layer::Endpoint);
        let waits = fabric != FabricKind::Verbs && layer.is_some_and(Layer::listens);
        let patience = if drops || retries || waits { 30 } else { FOR_EVER };
        let mut attempt = pin!(use_layer(layer));
        let outcome = match limited((Resource::Nofile, limit), patience, &mut attempt).await? {
            Some(Ok(())) => return Ok(true),
            Some(failure) => failure,
            None if drops => Ok(()),
            None => attempt.await,
        };
        if let Err(error) = outcome {
            // A listener logs a handshake that fails and waits on, so only its caller tells.
            let is_effect =
                layer == Some(Layer::Connection) && error.contains("gave up on this end");
            assert!(error.contains("descriptors") || is_effect, "{layer:?}, {limit}: {error}");
        }
        Ok(false)
    });
}

#[test]
fn running_out_of_locked_memory_at_any_step_is_named_or_does_no_harm() {
    let most = getrlimit(Resource::Memlock).maximum.unwrap_or(u64::MAX) as usize;
    let steps = [0, 64, 128, 256, 512, 2048, 8192].map(|kib| most.min(kib << 10));
    sweep(
        |_| steps.into(),
        async |layer, fabric, limit| {
            let outcome = limited((Resource::Memlock, limit), 50_000, use_layer(layer)).await?;
            let Err(error) = outcome.ok_or(format!("{layer:?} stalls at {limit}"))? else {
                return Ok(true);
            };
            let is_named = fabric == FabricKind::Verbs && error.contains("ulimit -l");
            assert!(is_named, "{layer:?} with {limit} bytes: {error}");
            Ok(false)
        },
    );
}
