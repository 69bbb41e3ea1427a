//! The messages of one direction of a session. Each one's length and bytes follow from its number,
//! so one that is lost, repeated or out of order fails the check of the next.

use super::choices::{self, Choices};
use crate::payload::Pattern;
use anyhow::{Result, ensure};
use verbline::memory::{Buffer, Pool};

#[derive(Clone, Copy, Debug)]
pub struct Stream {
    pub id: u64,
    pub count: u64,
    pub largest: usize,
}

impl Stream {
    pub fn new(choices: &mut Choices<'_>, largest: usize) -> Self {
        Self { id: choices.random.u64(..), count: choices.count(), largest }
    }

    fn len(&self, number: u64) -> usize {
        // Half of the streams have runs of equal lengths, which protocols pack in their own way.
        let run = if self.id.is_multiple_of(2) { number } else { number / 8 };
        choices::size(&mut fastrand::Rng::with_seed(self.id ^ run), self.largest)
    }

    fn pattern(&self, number: u64) -> Pattern {
        Pattern { lane: usize::from(self.id as u16), number }
    }

    pub async fn message(&self, number: u64, pool: &Pool) -> Result<Buffer> {
        let mut buffer = pool.alloc(self.len(number)).await?;
        self.pattern(number).fill(&mut buffer, self.len(number));
        Ok(buffer)
    }

    /// Up to `most` messages from `first` on, which hold little enough of the pool.
    pub async fn batch(&self, first: u64, most: u64, pool: &Pool) -> Result<Vec<Buffer>> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for number in first..self.count.min(first + most) {
            if bytes < 1 << 20 {
                batch.push(self.message(number, pool).await?);
                bytes += self.len(number);
            }
        }
        Ok(batch)
    }

    pub fn check(&self, number: u64, bytes: &[u8], choices: &Choices<'_>) -> Result<()> {
        let (Self { count, .. }, found, len) = (self, bytes.len(), self.len(number));
        ensure!(number < *count, "a message came after the last of {count}");
        ensure!(found == len, "{found} bytes came in place of message {number}, which has {len}");
        self.pattern(number).check(bytes)?;
        choices.tally.note_checked(len);
        Ok(())
    }
}
