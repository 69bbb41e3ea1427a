//! What the public interface promises as a whole: its traits, its documentation and its layers.

mod documentation;
mod imports;
mod layers;
mod manual;
mod source;
mod traits;
