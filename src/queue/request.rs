use super::{Connected, Transport};
use crate::{
    buffers::Gather,
    fabric::Verb,
    qp::{Chain, Keeper, Refusal, Staged},
};

/// Something to [post](super::QueuePair::post): buffers to send, a [`Message`], a
/// [`Datagram`](super::Datagram), a [`Write`](super::Write), a [`Read`](super::Read) or an
/// [`Atomic`](super::Atomic). It owns its buffers until it has completed. The trait is sealed.
pub trait Request: Staged + Send + 'static {
    /// The buffers that it was made of.
    type Buffers;

    /// Takes the buffers out, as of a finished batch.
    fn into_buffers(self) -> Self::Buffers;
}

/// A [`Request`] that transport `T` can carry.
#[diagnostic::on_unimplemented(message = "a `{T}` queue pair cannot post `{Self}`")]
pub trait RequestOn<T: Transport>: Request {}

impl<B: Gather> Request for B {
    type Buffers = B;

    #[inline]
    fn into_buffers(self) -> B {
        self
    }
}

impl<T: Connected, B: Gather> RequestOn<T> for B {}

/// What a request carries beside its payload.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Extras {
    pub flags: u8,
    pub immediate: u32,
}

/// The methods that set a request's [`Extras`].
macro_rules! extras {
    (immediate) => {
        /// Carries 32 bits beside the payload, which the receiver finds in
        /// [`Received::immediate`](super::Received::immediate).
        #[inline]
        pub fn immediate(mut self, value: u32) -> Self {
            self.extras.flags |= crate::fabric::SendRequest::IMMEDIATE;
            self.extras.immediate = value;
            self
        }

        /// Wakes a receiver that sleeps on solicited completions only, as some C programs do.
        #[inline]
        pub fn solicited(mut self) -> Self {
            self.extras.flags |= crate::fabric::SendRequest::SOLICITED;
            self
        }
    };
    (fence) => {
        /// Starts only once the queue pair's earlier READs and atomics have finished.
        #[inline]
        pub fn fenced(mut self) -> Self {
            self.extras.flags |= crate::fabric::SendRequest::FENCE;
            self
        }
    };
}
pub(super) use extras;

/// Gives a request with a field `buffers` its [`Request`] impl.
macro_rules! request {
    ($name:ident: $bound:ident) => {
        impl<B: $bound> super::Request for $name<B> {
            type Buffers = B;

            #[inline]
            fn into_buffers(self) -> B {
                self.buffers
            }
        }
    };
}
pub(super) use request;

/// A send with more than a payload: immediate data, a fence or a solicited event.
///
/// ```
#[doc = include_str!("example_pair.txt")]
/// client.post(Message::new(()).immediate(7)).await?;
/// assert_eq!(server.recv().await?.immediate(), Some(7));
/// # Ok::<(), verbline::Error>(()) }).unwrap();
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Message<B> {
    buffers: B,
    extras: Extras,
}

impl<B: Gather> Message<B> {
    /// A plain send of `buffers`.
    #[inline]
    pub fn new(buffers: B) -> Self {
        Self { buffers, extras: Extras::default() }
    }

    extras!(immediate);
    extras!(fence);
}

// SAFETY: as for the buffers alone.
unsafe impl<B: Gather> Staged for Message<B> {
    #[inline]
    fn stage(&self, chain: &mut Chain) -> Result<(), Refusal> {
        chain.gather(&self.buffers, Verb::Send, self.extras.flags, self.extras.immediate)
    }

    #[inline]
    fn keep(self, keeper: &mut Keeper<'_>) {
        keeper.buffers(self.buffers);
    }
}

request!(Message: Gather);
impl<T: Connected, B: Gather> RequestOn<T> for Message<B> {}
