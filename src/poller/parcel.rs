use std::{any::TypeId, mem::MaybeUninit};

/// Room for a one-sided request over a `BufferList`, the largest of the usual ones.
const WORDS: usize = 18;

/// Holds a value of any type while the device uses its buffers. Only an unusually large one is
/// put on the heap.
pub(super) struct Parcel {
    label: Option<&'static Label>,
    words: MaybeUninit<[u64; WORDS]>,
}

struct Label {
    type_id: fn() -> TypeId,
    drop: unsafe fn(*mut ()),
}

#[inline(always)]
fn label_of<T: 'static>() -> &'static Label {
    // SAFETY: `clear` calls `drop` once, on the words that hold the `T`.
    &const { Label { type_id: TypeId::of::<T>, drop: |place| drop(unsafe { read::<T>(place) }) } }
}

const fn fits<T>() -> bool {
    size_of::<T>() <= WORDS * 8 && align_of::<T>() <= 8
}

/// # Safety
/// `place` holds a `T` as [`Parcel::put`] stored it, which is not used again.
#[inline]
unsafe fn read<T>(place: *mut ()) -> T {
    // SAFETY: the caller's terms.
    unsafe { if fits::<T>() { place.cast::<T>().read() } else { *place.cast::<Box<T>>().read() } }
}

impl Parcel {
    pub const EMPTY: Self = Self { label: None, words: MaybeUninit::uninit() };

    /// Stores `value`. What it held before is leaked, which is the safe thing for posted memory.
    #[inline]
    pub fn put<T: Send + 'static>(&mut self, value: T) {
        let place = self.words.as_mut_ptr();
        // SAFETY: what is written fits the words' size and alignment.
        unsafe {
            if fits::<T>() {
                place.cast::<T>().write(value);
            } else {
                place.cast::<Box<T>>().write(Box::new(value));
            }
        }
        self.label = Some(label_of::<T>());
    }

    /// # Panics
    /// Unless it holds a `T`.
    #[inline(always)]
    pub fn take<T: 'static>(&mut self) -> T {
        #[cold]
        fn check(label: Option<&Label>, wanted: &Label) {
            let same = label.is_some_and(|label| (label.type_id)() == (wanted.type_id)());
            assert!(same, "an operation's buffers are taken once, as the type they had");
        }
        // One type may have several labels, but two types never share one.
        let (label, wanted) = (self.label.take(), label_of::<T>());
        if !label.is_some_and(|label| std::ptr::eq(label, wanted)) {
            check(label, wanted);
        }
        // SAFETY: the label said that it is a `T`, and is gone now.
        unsafe { read(self.words.as_mut_ptr().cast()) }
    }

    #[inline]
    pub fn clear(&mut self) {
        if let Some(label) = self.label.take() {
            // SAFETY: the label is that of the value, and is gone now.
            unsafe { (label.drop)(self.words.as_mut_ptr().cast()) };
        }
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        self.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Arc;

    #[test]
    fn a_value_of_any_size_is_dropped_or_returned_exactly_once() {
        let token = Arc::new(());
        let mut parcel = Parcel::EMPTY;
        parcel.put((token.clone(), [7u64; 40]));
        assert_eq!(parcel.take::<(Arc<()>, [u64; 40])>().1, [7; 40]);
        parcel.put((token.clone(), [7u64; 40]));
        parcel.clear();
        parcel.put(token.clone());
        assert_eq!(Arc::strong_count(&token), 2);
        drop(parcel);
        assert_eq!(Arc::strong_count(&token), 1);
    }
}
