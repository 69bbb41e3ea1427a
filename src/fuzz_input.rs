//! A fuzzer's bytes, read as a series of choices. Past their end, every choice is 0.

pub(crate) struct Input<'a>(&'a [u8]);

/// Gives an input to the product, and panics if a property fails. True if the product accepted it.
pub(crate) type Check = fn(&mut Input<'_>) -> bool;

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The next `len` bytes, or as many as are left.
    pub fn bytes(&mut self, len: usize) -> &'a [u8] {
        let front;
        (front, self.0) = self.0.split_at(len.min(self.0.len()));
        front
    }

    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        let (mut array, bytes) = ([0; N], self.bytes(N));
        array[..bytes.len()].copy_from_slice(bytes);
        array
    }

    pub fn byte(&mut self) -> u8 {
        self.array::<1>()[0]
    }

    /// A number below `bound`, which is at most 65,536.
    pub fn below(&mut self, bound: usize) -> usize {
        let wide = bound > 256;
        usize::from(if wide { u16::from_le_bytes(self.array()) } else { self.byte().into() })
            % bound
    }

    pub fn flag(&mut self) -> bool {
        self.below(2) == 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Any number, but mostly a small one or one near a power of two.
    pub fn number(&mut self) -> u64 {
        match self.byte() {
            small @ ..160 => (small % 4).into(),
            160..200 => self.byte().into(),
            200..240 => (1u64 << self.below(64)).wrapping_add_signed(self.pick(&[0, -1, 1, -2])),
            240.. => u64::from_le_bytes(self.array()),
        }
    }

    /// Any bytes, but mostly `sound` ones with a few edits, which get past magic numbers.
    pub fn like(&mut self, sound: &[u8]) -> Vec<u8> {
        if self.below(8) == 7 {
            return self.bytes(usize::MAX).to_vec();
        }
        let mut bytes = sound.to_vec();
        self.edit(&mut bytes);
        bytes
    }

    pub fn edit(&mut self, bytes: &mut Vec<u8>) {
        for _ in 0..self.pick(&[0, 1, 1, 1, 2, 4, 16]) {
            let (at, len) = (self.below(bytes.len() + 1), self.pick(&[1, 1, 2, 4, 8]));
            let end = bytes.len().min(at + len);
            match self.below(8) {
                0 => bytes.truncate(at),
                1 => drop(bytes.drain(at..end)),
                2 => drop(bytes.splice(at..at, self.bytes(len).iter().copied())),
                3 | 4 => bytes[at..end].iter_mut().for_each(|byte| *byte ^= self.byte()),
                5 => bytes[at..end].iter_mut().take(1).for_each(|it| *it = it.wrapping_add(1)),
                _ => bytes[at..end].copy_from_slice(&self.number().to_le_bytes()[..end - at]),
            }
        }
    }
}

/// Checks that text like `sound`, if it parses, is written in a form that parses to the same.
pub(crate) fn check_text<T>(input: &mut Input<'_>, sound: &str) -> Option<T>
where
    T: std::str::FromStr<Err = crate::Error> + ToString + PartialEq + std::fmt::Debug,
{
    let parsed = String::from_utf8_lossy(&input.like(sound.as_bytes())).parse::<T>();
    let value = parsed
        .inspect_err(|error| assert_eq!(error.kind(), crate::ErrorKind::InvalidAddress))
        .ok()?;
    assert_eq!(value.to_string().parse::<T>().unwrap(), value);
    Some(value)
}

/// Polls a future once. Checks drive their poller by hand, so nothing needs waking.
pub(crate) fn poll_once<F: Future + ?Sized>(future: std::pin::Pin<&mut F>) -> Option<F::Output> {
    match future.poll(&mut std::task::Context::from_waker(std::task::Waker::noop())) {
        std::task::Poll::Ready(output) => Some(output),
        std::task::Poll::Pending => None,
    }
}
