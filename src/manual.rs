//! The manual's pages that have code, so that the documentation's tests compile it.

macro_rules! pages {
    ($($name:ident $path:literal,)+) => {$(
        #[doc = include_str!(concat!("../", $path))]
        struct $name;
    )+};
}

pages! {
    Readme "README.md",
    Calls "docs/calls.md",
    Connections "docs/connections.md",
    Counters "docs/counters.md",
    Embedding "docs/embedding.md",
    Endpoints "docs/endpoints.md",
    FromC "docs/from-c.md",
    Management "docs/management.md",
    Memory "docs/memory.md",
    Transfers "docs/transfers.md",
}
