use std::{collections::VecDeque, mem::ManuallyDrop};

/// A `VecDeque` that moves runs of entries with loops over plain slices, which takes half the
/// instructions of its iterators.
pub(super) struct Fifo<T>(VecDeque<ManuallyDrop<T>>);

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> std::ops::Deref for Fifo<T> {
    type Target = VecDeque<ManuallyDrop<T>>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> Fifo<T> {
    #[inline]
    pub fn push_back(&mut self, entry: T) {
        self.0.push_back(ManuallyDrop::new(entry));
    }

    #[inline]
    pub fn fill_from(&mut self, entries: impl Iterator<Item = T>) {
        self.0.extend(entries.map(ManuallyDrop::new));
    }

    #[inline]
    pub fn pop_front(&mut self) -> Option<T> {
        self.0.pop_front().map(ManuallyDrop::into_inner)
    }

    #[inline]
    pub fn back_mut(&mut self) -> Option<&mut T> {
        self.0.back_mut().map(|entry| &mut **entry)
    }

    pub fn insert(&mut self, index: usize, entry: T) {
        self.0.insert(index, ManuallyDrop::new(entry));
    }

    pub fn remove(&mut self, index: usize) -> Option<T> {
        self.0.remove(index).map(ManuallyDrop::into_inner)
    }

    pub fn truncate(&mut self, len: usize) {
        self.0.drain(len..).for_each(|entry| drop(ManuallyDrop::into_inner(entry)));
    }

    /// The entries from `start` on, as far as they lie together; at least one if there is any.
    #[inline]
    pub fn from(&mut self, start: usize) -> &mut [ManuallyDrop<T>] {
        let (front, back) = self.0.as_mut_slices();
        if start < front.len() { &mut front[start..] } else { &mut back[start - front.len()..] }
    }

    /// The entry at `index`, if there is one.
    #[inline]
    pub fn only(&mut self, index: usize) -> &mut [ManuallyDrop<T>] {
        self.0.get_mut(index).map_or(&mut [], std::slice::from_mut)
    }

    /// Moves the first `count` entries out, in up to two runs. Those that `take` leaves are leaked.
    #[inline]
    pub fn take_front(&mut self, count: usize, mut take: impl FnMut(Run<'_, T>)) {
        /// Forgets the entries also if `take` panics, as some have been moved out by then.
        struct Moved<'a, T>(&'a mut VecDeque<ManuallyDrop<T>>, usize);
        impl<T> Drop for Moved<'_, T> {
            #[inline]
            fn drop(&mut self) {
                self.0.drain(..self.1);
            }
        }

        let count = count.min(self.len());
        let moved = Moved(&mut self.0, count);
        let (front, back) = moved.0.as_mut_slices();
        let first = count.min(front.len());
        for part in [&mut front[..first], &mut back[..count - first]] {
            take(Run(part.iter_mut()));
        }
    }
}

/// Entries that their [`Fifo`] then removes without dropping them.
pub(super) struct Run<'a, T>(std::slice::IterMut<'a, ManuallyDrop<T>>);

impl<T> Run<'_, T> {
    #[inline]
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> impl Iterator<Item = U> {
        // SAFETY: each entry is taken once, and is not dropped in its place.
        self.0.map(move |entry| convert(unsafe { ManuallyDrop::take(entry) }))
    }
}

impl<T> Drop for Fifo<T> {
    fn drop(&mut self) {
        self.truncate(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::rc::Rc;

    #[test]
    fn entries_keep_their_order_across_the_wrap_and_are_dropped_once() {
        let (token, mut fifo, mut out) = (Rc::new(()), Fifo::default(), Vec::new());
        for round in 0..20 {
            fifo.fill_from((round * 5..round * 5 + 5).map(|serial| (serial, token.clone())));
            assert_eq!(fifo.from(fifo.len() - 1)[0].0, round * 5 + 4);
            fifo.take_front(if round == 0 { 2 } else { 5 }, |run| out.extend(run.map(|it| it.0)));
        }
        assert!(out.into_iter().eq(0..97));
        assert_eq!(Rc::strong_count(&token), 4);
        drop(fifo);
        assert_eq!(Rc::strong_count(&token), 1);
    }
}
