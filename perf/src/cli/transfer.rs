//! The flags of `transfer-bw`.

use super::values::parse_count;
use clap::Args;

#[derive(Clone, Debug, Args)]
pub struct TransferFlags {
    /// Pages in each transfer of transfer-bw, scattered over twice as many [default: 2000]
    #[arg(long, value_name = "COUNT", value_parser = parse_count, help_heading = "Transfers")]
    pub pages: Option<usize>,
    /// Read the pages instead of writing them
    #[arg(long = "read-pages", help_heading = "Transfers")]
    pub read: bool,
    /// Keep this end's pages in a Vec, which a peer on this host cannot map
    #[arg(long, help_heading = "Transfers")]
    pub vec: bool,
}

impl TransferFlags {
    pub fn page_count(&self) -> usize {
        self.pages.unwrap_or(2000)
    }

    pub fn are_given(&self) -> bool {
        self.pages.is_some() || self.read || self.vec
    }
}
