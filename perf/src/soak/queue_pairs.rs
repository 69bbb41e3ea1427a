//! Sessions on a pair of RC queue pairs: sends both ways, or READs and WRITEs on a window.

use super::{
    choices::{self, Choices, LARGEST},
    ends::Ends,
    stream::Stream,
    tasks::{Task, run_tasks},
};
use crate::payload::Pattern;
use anyhow::{Context, Result, bail, ensure};
use futures_util::future::try_join;
use std::{cell::RefCell, collections::HashSet};
use verbline::{
    Device,
    memory::{Access, Buffer, Pool},
    queue::{Message, QueuePair, Rc},
};

const LARGEST_IN_A_RING: usize = 64 << 10;

async fn connect(
    ends: &Ends,
    ring: Option<usize>,
    choices: &mut Choices<'_>,
) -> Result<[QueuePair<Rc>; 2]> {
    let mut build = |device: &Device| {
        let builder = device.queue_pair::<Rc>().send_depth(1 << choices.random.u32(..8));
        let builder = builder.receive_depth(2 << choices.random.u32(..6));
        ring.into_iter().fold(builder, |builder, size| builder.receive_ring(size)).build()
    };
    let (near, far) = (build(&ends.near)?, build(&ends.far)?);
    try_join(near.connect(&far.address()), far.connect(&near.address())).await?;
    Ok([near, far])
}

/// The numbers of the messages whose sends were cancelled. Each comes whole or not at all.
type InDoubt = RefCell<HashSet<u64>>;

pub async fn sends(ends: &Ends, mut choices: Choices<'_>) -> Result<()> {
    let ring = choices.one_in(2).then(|| choices.random.usize(1..=LARGEST_IN_A_RING));
    let [near, far] = connect(ends, ring, &mut choices).await?;
    let (in_doubt, mut tasks) = (<[InDoubt; 2]>::default(), Vec::<Task<'_>>::new());
    for ((from, to), in_doubt) in [(&near, &far), (&far, &near)].into_iter().zip(&in_doubt) {
        let stream = Stream::new(&mut choices, ring.unwrap_or(LARGEST));
        tasks.push(Box::pin(send(from, stream, in_doubt, choices.fork())));
        tasks.push(Box::pin(receive(to, ring.is_some(), stream, in_doubt, choices.fork())));
    }
    run_tasks(tasks, choices.one_in(4)).await
}

async fn send(
    pair: &QueuePair<Rc>,
    stream: Stream,
    in_doubt: &InDoubt,
    mut choices: Choices<'_>,
) -> Result<()> {
    let mut next = 0;
    while next < stream.count {
        let batch = stream.batch(next, choices.random.u64(1..=16), pair.device().pool()).await?;
        let posts: Vec<_> = (batch.into_iter().zip(next..))
            .map(|(buffer, number)| {
                (number, pair.post(Message::new(buffer).immediate(number as u32)))
            })
            .collect();
        for (number, post) in posts {
            next = number + 1;
            // The receiver waits for the last.
            if next == stream.count {
                post.await.map_err(verbline::Error::from)?;
            } else if let Some(outcome) = choices.may_cancel(post).await {
                outcome.map_err(verbline::Error::from)?;
            } else {
                in_doubt.borrow_mut().insert(number);
            }
        }
    }
    Ok(())
}

async fn receive(
    pair: &QueuePair<Rc>,
    has_ring: bool,
    stream: Stream,
    in_doubt: &InDoubt,
    mut choices: Choices<'_>,
) -> Result<()> {
    let mut next = 0;
    while next < stream.count {
        let message = if has_ring {
            choices.may_cancel(pair.recv()).await.transpose()?
        } else {
            let buffer = pair.device().pool().alloc(stream.largest).await?;
            let outcome = choices.may_cancel(pair.recv_into(buffer)).await;
            outcome.transpose().map_err(verbline::Error::from)?
        };
        let Some(message) = message else { continue };
        let number = message.immediate().context("a message lost its immediate")?.into();
        ensure!(number >= next, "message {number} came again, or too late");
        if let Some(lost) = (next..number).find(|number| !in_doubt.borrow().contains(number)) {
            bail!("message {lost} was lost");
        }
        stream.check(number, &message, &choices)?;
        next = number + 1;
    }
    Ok(())
}

async fn filled(pool: &Pool, pattern: Pattern, len: usize) -> Result<Buffer> {
    let mut buffer = pool.alloc(len).await?;
    pattern.fill(&mut buffer, len);
    Ok(buffer)
}

/// Reads and writes parts of a window, and compares them with a model of it.
pub async fn windows(ends: &Ends, mut choices: Choices<'_>) -> Result<()> {
    let [near, _far] = connect(ends, None, &mut choices).await?;
    let (pool, most) = (ends.near.pool(), LARGEST >> choices.random.u32(..16));
    let size = choices.random.usize(1..=most);
    let pattern = |number| Pattern { lane: size % (1 << 16), number };
    let mut model = filled(pool, pattern(0), size).await?;
    let bytes = filled(ends.far.pool(), pattern(0), size).await?;
    let window = ends.far.pool().open_window(bytes, Access::READ | Access::WRITE);
    let window = window.map_err(verbline::Error::from)?;

    for number in 1..=choices.count() {
        let len = choices::size(&mut choices.random, size);
        let at = choices.random.usize(..=size - len);
        let (remote, model) =
            (window.remote().slice(at as u64, len as u64)?, &mut model[at..][..len]);
        let (new, mut may_be_new) = (filled(pool, pattern(number), len).await?.freeze(), false);
        match choices.random.u8(..4) {
            0 => {}
            1 => {
                window.write(at, &new)?;
                model.copy_from_slice(&new);
            }
            _ => match choices.may_cancel(near.write(new.clone(), remote)).await {
                None => may_be_new = true,
                Some(outcome) => {
                    outcome.map_err(verbline::Error::from)?;
                    model.copy_from_slice(&new);
                }
            },
        }
        let found = loop {
            if let Some(outcome) =
                choices.may_cancel(near.read(pool.alloc(len).await?, remote)).await
            {
                break outcome.map_err(verbline::Error::from)?;
            }
        };
        if may_be_new && found == new {
            model.copy_from_slice(&new);
        }
        ensure!(found == *model, "READ {number}, of {len} bytes at {at}, gave other bytes");
        choices.tally.note_checked(len);
    }

    if choices.one_in(4) {
        // All is dropped with a WRITE under way.
        drop(near.write(model, window.remote()));
        return Ok(());
    }
    ensure!(window.revoke().await? == model, "the revoked window holds other bytes");
    Ok(())
}
