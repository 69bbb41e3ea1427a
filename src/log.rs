//! `tracing`'s event macros, for use under a lock. The subscriber is the user's code, so the fields
//! are copied and the event is [deferred](crate::defer). Keep them off the steady path.

macro_rules! event {
    ($level:ident [$($field:tt)*] $message:literal) => {
        $crate::defer::until_unlocked(move || {
            $crate::defer::contain(|| tracing::event!(tracing::Level::$level, $($field)* $message))
        })
    };
    ($level:ident [$($field:tt)*] $name:ident = %$value:expr, $($rest:tt)*) => {{
        let $name = $value.to_string();
        $crate::log::event!($level [$($field)* %$name,] $($rest)*)
    }};
    ($level:ident $fields:tt $name:ident = ?$value:expr, $($rest:tt)*) => {
        $crate::log::event!($level $fields $name = %format_args!("{:?}", $value), $($rest)*)
    };
    ($level:ident [$($field:tt)*] $name:ident = $value:expr, $($rest:tt)*) => {{
        let $name = $value.to_owned();
        $crate::log::event!($level [$($field)* $name,] $($rest)*)
    }};
    ($level:ident $fields:tt $name:ident, $($rest:tt)*) => {
        $crate::log::event!($level $fields $name = $name, $($rest)*)
    };
    ($level:ident $fields:tt $sigil:tt $name:ident, $($rest:tt)*) => {
        $crate::log::event!($level $fields $name = $sigil $name, $($rest)*)
    };
}

macro_rules! debug { ($($all:tt)*) => { $crate::log::event!(DEBUG [] $($all)*) } }
macro_rules! info { ($($all:tt)*) => { $crate::log::event!(INFO [] $($all)*) } }
macro_rules! warning { ($($all:tt)*) => { $crate::log::event!(WARN [] $($all)*) } }
macro_rules! error { ($($all:tt)*) => { $crate::log::event!(ERROR [] $($all)*) } }

// A macro that is defined as `warn` would clash with the attribute.
pub(crate) use {debug, error, event, info, warning as warn};
