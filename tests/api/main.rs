//! What the public interface promises as a whole: its traits, and its documentation.

mod documentation;
mod source;
mod traits;
